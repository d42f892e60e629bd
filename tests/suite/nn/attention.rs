//! Fused attention against attention written out, and the cache of keys and values.

mod blocks;
mod gpu;
mod hidden;
mod masks;

use markstep::internals::padding_with_nan;
use markstep::nn::{KvCache, Rotary};
use markstep::prelude::*;
use proptest::prelude::*;

use crate::helpers::*;

/// In `f64`, for `[batch, heads, length, width]`. `visible` broadcasts to the scores.
fn written_out(x: &[Tensor], visible: &Tensor) -> Tensor {
    let [query, key, value] =
        [0, 1, 2].map(|i| x[i].cast(DType::F64).repeat_interleave(x[0].size(1) / x[i].size(1), 1));
    let powers = visible.if_else((query.matmul(&key.t()) / (key.size(-1) as f64).sqrt()).exp(), 0.0);
    (&powers / powers.sum(Keep(-1)).clamp_min(1e-100)).matmul(&value).cast(DType::F32)
}

fn with_gradients(x: &[Tensor], f: impl FnOnce(&[Tensor]) -> Tensor) -> Tensor {
    let (result, pull) = markstep::vjp(x, f);
    let all = [pull(&wave(7.0, result.shape())), vec![result]].concat();
    Tensor::cat(all.iter().map(|it| it.reshape(-1)), 0)
}

fn mask(rows: usize, len: usize) -> Tensor {
    Tensor::from_slice(&Vec::from_iter((0..rows * len).map(|i| i64::from(i * i % 7 > 1))), [rows, len])
}

#[test]
fn the_kernels_and_their_bodies_equal_attention_written_out() {
    let units = unit_runtimes();
    let lens = || prop_oneof![1..4usize, 4..120usize];
    let shapes = (1..3usize, 1..4usize, [lens(), lens()], [1..70usize, 1..70], [any::<bool>(); 2]);
    type Case = (usize, usize, [usize; 2], [usize; 2], [bool; 2]);
    let check = |(heads, group, [queries, keys], [width, value_width], [is_causal, is_masked]): Case| {
        let shapes =
            [[2, heads * group, queries, width], [2, heads, keys, width], [2, heads, keys, value_width]];
        let x = [0, 1, 2].map(|i| wave(i as f64, &shapes[i]));
        let kept = || if is_masked { mask(2, keys) } else { Tensor::ones([2, keys]) };
        let attention = || {
            let attention = Attention::new().causal(is_causal);
            if is_masked { attention.key_mask(&kept()) } else { attention }
        };
        let fused = || with_gradients(&x, |x| attention().attend(&x[0], &x[1], &x[2]));
        let [expected, body] = on_xla_with(
            |config| config.kernels = false,
            |_| {
                let early = Tensor::ones([queries, keys]).tril(if is_causal { 0 } else { keys });
                [
                    with_gradients(&x, |x| written_out(x, &(early * kept().reshape([2, 1, 1, keys])).ne(0))),
                    fused(),
                ]
                .map(|it| values(&it))
            },
        );
        on_interpreter(|| assert_close(&Tensor::new(body), &expected, 2e-5));
        units.iter().for_each(|unit| unit.enter(|| assert_close(&fused(), &expected, 2e-5)));
    };
    for_cases(effort(2, 8), shapes, check);
    // A few queries with whole vectors of features, as in decoding.
    check((2, 3, [1, 117], [64, 32], [false, true]));
    check((1, 2, [2, 5], [32, 96], [true, false]));
}

#[test]
fn neither_pass_holds_the_scores() {
    on_xla(|_| {
        let x = [[1, 4, 77, 8], [1, 2, 77, 8], [1, 2, 77, 8]].map(|shape| wave(0.0, &shape));
        let attention = Attention::new().causal(true).mask(&mask(1, 77).ne(0).reshape([1, 1, 1, 77]));
        let _kept = with_gradients(&x, |x| attention.attend(&x[0], &x[1], &x[2]));
        let programs = pending_programs();
        assert!(
            programs.contains("markstep_attention_gradients") && !programs.contains("77, 77"),
            "{programs}"
        );
    });
}

#[test]
fn a_loop_of_long_attention_is_not_batched_into_all_its_scores() {
    on_xla(|_| {
        let queries = Tensor::zeros([16, 1, 2048, 4]);
        let _kept =
            markstep::scan(&(), &queries, |(), query| ((), Attention::new().attend(&query, &query, &query)));
        let programs = pending_programs();
        assert!(
            programs.contains("name=markstep_attention ") && !programs.contains("2048, 2048"),
            "{programs}"
        );
    });
}

#[test]
fn extreme_scores_and_half_precision_give_what_the_body_gives() {
    let compute = || {
        let [query, key, value] = [0.0, 1.0, 2.0].map(|seed| wave(seed, &[2, 20, 16]));
        let poisoned = key.slice_update(1, 9, &Tensor::full([2, 1, 16], f32::NAN));
        let mut cases =
            vec![[&query * 1e4, key.clone(), value.clone()], [query.clone(), poisoned, value.clone()]];
        cases.extend(
            [DType::F16, DType::BF16].map(|dtype| [query.clone(), key.cast(dtype), value.cast(dtype)]),
        );
        let attend = |[query, key, value]: &[Tensor; 3]| {
            Attention::new().causal(true).attend(query, key, value).cast(DType::F32)
        };
        Tensor::stack(cases.iter().map(attend), 0)
    };
    let expected = on_interpreter(|| values(&compute()));
    assert_eq!(expected.iter().filter(|it| it.is_nan()).count(), 2 * 11 * 16);
    // A sum that rounds the other way is a whole step of `bf16`.
    unit_runtimes().iter().for_each(|unit| unit.enter(|| assert_close(&compute(), &expected, 4e-3)));
}

#[test]
fn transforms_pass_through_it() {
    let x = [0.0, 1.0, 2.0].map(|seed| wave(seed, &[2, 2, 9, 8]));
    let transformed = |f: &dyn Fn(&[Tensor]) -> Tensor| {
        let of_query = |query: &Tensor| f(&[query.clone(), x[1].clone(), query * &x[2]]);
        let first = |query: &Tensor| grad(query, |query| of_query(query).square().sum(..));
        let batched = markstep::vmap(&Tensor::stack(&x, 0), first);
        let others =
            [markstep::jvp(&x[0], &x[1], of_query).1, grad(&x[0], |query| first(query).square().sum(..))];
        Tensor::cat([batched, Tensor::stack(others, 0)], 0)
    };
    let expected = on_interpreter(|| values(&transformed(&|x| written_out(x, &Tensor::new(true)))));
    on_xla(|_| {
        assert_close(&transformed(&|x| Attention::new().attend(&x[0], &x[1], &x[2])), &expected, 1e-4)
    });
}

fn causal() -> Attention {
    Attention::new().causal(true)
}

fn cached(cache: &mut KvCache, attention: &Attention, x: &Tensor) -> Tensor {
    cache.attend(attention, x, &x.cos(), &x.sin())
}

#[test]
fn a_cache_remembers_a_tokenizers_mask_and_can_forget_and_reorder() {
    on_both(|| {
        let (x, kept) =
            (wave(0.0, &[3, 2, 7, 8]), Tensor::new([[0, 0, 1, 1, 1, 1, 1], [1, 1, 1, 0, 1, 1, 1], [1; 7]]));
        let whole = causal().key_mask(&kept).attend(&x, &x.cos(), &x.sin());
        let (mut cache, part) = (KvCache::new(9), |x: &Tensor, start: usize, len| x.narrow(2, start, len));
        let check = |cache: &mut KvCache, attention: Attention, [x, whole]: [&Tensor; 2], len: usize| {
            let start = cache.position();
            assert_close(
                &cached(cache, &attention, &part(x, start, len)),
                &values(&part(whole, start, len)),
                1e-5,
            );
        };
        check(&mut cache, causal().key_mask(&kept.i((.., ..3))), [&x, &whole], 3);
        check(&mut cache, causal().key_mask(&kept.i((.., ..4))), [&x, &whole], 1);
        _ = cached(&mut cache, &causal().key_mask(&Tensor::zeros([3, 5])), &wave(5.0, &[3, 2, 5, 8]));
        cache.truncate(4);
        check(&mut cache, causal(), [&x, &whole], 1);
        let rows = Tensor::new([1, 0]);
        cache.select_rows(&rows);
        check(&mut cache, causal(), [&x.index_select(0, &rows), &whole.index_select(0, &rows)], 2);
        let message =
            panic_message(|| cached(&mut cache, &causal().key_mask(&mask(2, 3)), &wave(0.0, &[2, 2, 1, 8])));
        assert!(message.contains("must be [2, 1] or [2, 8]"), "{message}");
    });
}

#[test]
fn prompts_of_new_lengths_compile_nothing_and_keep_their_kernels() {
    let (layer, folder) =
        (MultiheadAttention::grouped(32, 4, 2).with_rotary(Rotary::new(1e4)), tempfile::tempdir().unwrap());
    let answer = |len: usize| {
        let mut cache = KvCache::new(40);
        let outputs = [len, 1].map(|len| {
            let y = layer.forward_cached(&wave(0.0, &[1, len, 32]), &causal(), &mut cache);
            mark_step().unwrap();
            values(&y)
        });
        outputs.concat()
    };
    let settings = |config: &mut markstep::Config| {
        *config = padding_with_nan(config.clone());
        config.dump_dir = Some(folder.path().into());
    };
    on_xla_with(settings, |runtime| {
        [32, 17, 23].into_iter().for_each(|len| _ = answer(len));
        let (compiles, lens) = (runtime.metrics().compiles, [29, 18, 31]);
        let actual = lens.map(answer).concat();
        assert_eq!(runtime.metrics().compiles, compiles);
        let expected = on_xla_with(|config| config.padding = false, |_| lens.map(answer).concat());
        assert_close(&Tensor::new(actual), &expected, 1e-5);
    });
    let files = std::fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path());
    for file in files.filter(|file| file.to_string_lossy().ends_with("rewritten.ir")) {
        let program = std::fs::read_to_string(file).unwrap();
        assert!(!program.contains("32, 40]") || program.contains("markstep_attention"), "{program}");
    }
}

#[test]
fn rows_rotate_by_their_own_positions_in_either_pairing() {
    on_both(|| {
        let (x, rotary) = (wave(0.0, &[2, 3, 4, 6]), Rotary::new(100.0));
        let rotated =
            rotary.rotation(&Tensor::new([[0, 1, 2, 3], [5, 6, 7, 8]]), &rotary.frequencies(6)).apply(&x);
        assert_close(
            &rotated,
            &values(&Tensor::stack([rotary.apply(&x.i(0), 0), rotary.apply(&x.i(1), 5)], 0)),
            1e-6,
        );
        let paired = |x: &Tensor| x.index_select(-1, &Tensor::new([0, 3, 1, 4, 2, 5]));
        assert_close(
            &rotary.interleaved().apply(&paired(&x), 2),
            &values(&paired(&rotary.apply(&x, 2))),
            1e-6,
        );
    });
}
