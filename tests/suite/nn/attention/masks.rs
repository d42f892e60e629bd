//! Windows, documents, biases and dropout: their numbers, and that no pass holds all the scores.

use markstep::internals::padding_with_nan;
use markstep::nn::KvCache;
use markstep::prelude::*;
use markstep::{Runtime, scan, vmap};

use super::{mask, with_gradients};
use crate::helpers::*;

/// More than two of the kernel's blocks, and no whole number of vectors.
const LEN: usize = 77;

/// Four heads of queries, and two of keys and of values.
pub fn operands(len: usize, width: usize) -> Vec<Tensor> {
    vec![wave(0.0, &[2, 4, len, width]), wave(1.0, &[2, 2, len, width]), wave(2.0, &[2, 2, len, width])]
}

/// How far each key lies behind each query.
pub fn distances(len: usize) -> Tensor {
    Tensor::arange(len).unsqueeze(1) - Tensor::arange(len)
}

/// Two rows of documents. In the second, one comes back after another.
pub fn ids(len: usize) -> Tensor {
    let positions = Tensor::arange(len);
    Tensor::stack([positions.floor_div(30), positions.floor_div(19) % 3], 0)
}

pub fn same_document(len: usize) -> Tensor {
    ids(len).reshape([2, 1, len, 1]).eq(ids(len).reshape([2, 1, 1, len]))
}

/// In `f64`. `bias` is `-inf` where it hides.
pub fn written_out(x: &[Tensor], bias: &Tensor) -> Tensor {
    let [query, key, value] =
        [0, 1, 2].map(|i| x[i].cast(DType::F64).repeat_interleave(x[0].size(1) / x[i].size(1), 1));
    let powers = (query.matmul(&key.t()) / (key.size(-1) as f64).sqrt() + bias.cast(DType::F64)).exp();
    (&powers / powers.sum(Keep(-1)).clamp_min(1e-100)).matmul(&value).cast(DType::F32)
}

pub fn additive(is_visible: &Tensor) -> Tensor {
    is_visible.if_else(0f32, f32::NEG_INFINITY)
}

/// A way to hide pairs, with the pairs that it leaves.
type Way = (Attention, Tensor);

pub fn ways_to_hide(len: usize) -> Vec<Way> {
    let is_early = distances(len).ge(0);
    let is_near = distances(len).abs().lt(20);
    let is_kept = mask(2, len).ne(0);
    let is_asking = (Tensor::arange(len) % 3).ne(0).unsqueeze(1);
    let all = &is_early & &is_near & same_document(len) & is_kept.reshape([2, 1, 1, len]);
    let for_each_head = wave(3.0, &[4, len, len]).gt(0.5);
    vec![
        (Attention::new().causal(true).window(20), &is_early & &is_near),
        (Attention::new().window(20), is_near.clone()),
        (Attention::new().documents(&ids(len)), same_document(len)),
        (Attention::new().causal(true).window(20).documents(&ids(len)).key_mask(&is_kept), all.clone()),
        (Attention::new().mask(&same_document(len)), same_document(len)),
        (Attention::new().mask(&additive(&all)), all),
        (Attention::new().mask(&additive(&is_near).cast(DType::BF16)), is_near),
        (Attention::new().mask(&for_each_head).causal(true), for_each_head & is_early),
        (Attention::new().mask(&is_asking), is_asking),
    ]
}

fn without_kernels<R>(test: impl FnOnce() -> R) -> R {
    on_xla_with(|config| config.kernels = false, |_| test())
}

#[test]
fn every_way_to_hide_pairs_equals_attention_written_out() {
    let x = operands(LEN, 4);
    let each = |attend: fn(&Way, &[Tensor]) -> Tensor| {
        Tensor::cat(ways_to_hide(LEN).iter().map(|way| with_gradients(&x, |x| attend(way, x))), 0)
    };
    let expected = on_interpreter(|| values(&each(|way, x| written_out(x, &additive(&way.1)))));
    let check = || assert_close(&each(|way, x| way.0.attend(&x[0], &x[1], &x[2])), &expected, 2e-5);
    on_interpreter(check);
    unit_runtimes().iter().for_each(|unit| unit.enter(check));
}

#[test]
fn a_bias_of_any_shape_gets_its_gradient() {
    let len = 40;
    let shapes: [&[usize]; 6] =
        [&[2, 4, len, len], &[4, len, len], &[len, len], &[2, 1, 1, len], &[len, 1], &[]];
    let each = |attend: &dyn Fn(&[Tensor]) -> Tensor| {
        let of_shape =
            |shape: &[usize]| with_gradients(&[operands(len, 4), vec![wave(3.0, shape)]].concat(), attend);
        Tensor::cat(shapes.map(of_shape), 0)
    };
    let expected =
        on_interpreter(|| values(&each(&|x| written_out(x, &(&x[3] + additive(&distances(len).ge(0)))))));
    let attend = |x: &[Tensor]| Attention::new().causal(true).mask(&x[3]).attend(&x[0], &x[1], &x[2]);
    on_both(|| assert_close(&each(&attend), &expected, 5e-5));
}

#[test]
fn threads_that_share_one_head_of_keys_add_up_its_gradients() {
    let x = [wave(0.0, &[3, 2, 100, 32]), wave(1.0, &[1, 1, 120, 32]), wave(2.0, &[1, 1, 120, 32])];
    let results = || with_gradients(&x, |x| Attention::new().attend(&x[0], &x[1], &x[2]));
    let expected = without_kernels(|| values(&results()));
    on_xla(|_| assert_close(&results(), &expected, 1e-4));
}

#[test]
fn dropout_keeps_each_weight_on_its_own_and_follows_the_seed() {
    on_xla(|_| {
        // With equal scores, and values that are the identity, the result is the weights.
        let zeros = Tensor::zeros([2, 64, 1]);
        let weights = |p: f64| Attention::new().dropout(p).attend(&zeros, &zeros, &Tensor::eye(64)) * 64.0;
        markstep::seed(1);
        let [first, second] = [(); 2].map(|()| weights(0.25));
        assert!(values(&first).iter().all(|&it| it == 0.0 || (it - 4.0 / 3.0).abs() < 1e-6));
        let is_kept = first.ne(0);
        let share = |flags: Tensor| value(&flags.cast(DType::F32).mean(..));
        assert!((share(is_kept.clone()) - 0.75).abs() < 0.02);
        let neighbours = [is_kept.roll(1, 0), is_kept.roll(1, 1), second.ne(0)];
        for other in neighbours.into_iter().chain([1, 2, 3, 4].map(|shift| is_kept.roll(shift, 2))) {
            assert!((share(&is_kept & other) - 0.5625).abs() < 0.025);
        }
        markstep::seed(1);
        assert_eq!(values(&weights(0.25)), values(&first));
        assert_eq!(values(&weights(1.0)), [0.0; 2 * 64 * 64]);
    });
}

#[test]
fn the_kernel_drops_the_weights_that_the_body_drops() {
    let x = [operands(LEN, 4), vec![wave(3.0, &[LEN, LEN])]].concat();
    let results = || {
        markstep::seed(2);
        let attention = Attention::new().causal(true).window(40).dropout(0.3);
        with_gradients(&x, |x| attention.clone().mask(&x[3]).attend(&x[0], &x[1], &x[2]))
    };
    let expected = on_interpreter(|| values(&results()));
    without_kernels(|| assert_close(&results(), &expected, 2e-5));
    unit_runtimes().iter().for_each(|unit| unit.enter(|| assert_close(&results(), &expected, 2e-5)));
}

#[test]
fn the_gradient_with_dropout_is_that_of_the_weights_that_were_kept() {
    on_interpreter(|| {
        let x = operands(9, 4);
        let attend = |x: &[Tensor], value: &Tensor| {
            markstep::seed(3);
            Attention::new().dropout(0.5).attend(&x[0], &x[1], value)
        };
        let is_kept = attend(&x, &Tensor::eye(9)).ne(0);
        let expected = with_gradients(&x, |x| {
            let [key, value] = [1, 2].map(|i| x[i].repeat_interleave(2, 1));
            ((x[0].matmul(&key.t()) / 2.0).softmax(-1) * &is_kept * 2.0).matmul(&value)
        });
        assert_close(&with_gradients(&x, |x| attend(x, &x[2])), &values(&expected), 1e-5);
    });
}

/// No value that is pending has the scores of `LEN` queries and keys for more than one head.
fn assert_holds_no_scores() {
    let programs = pending_programs();
    assert!(programs.contains("name=markstep_attention_gradients"), "{programs}");
    let scores = format!(" 2, {LEN}, {LEN}]");
    assert!(!programs.contains(&scores) && !programs.contains(&scores.replace(" 2", " 4")), "{programs}");
}

#[test]
fn no_mask_and_no_dropout_makes_a_pass_hold_the_scores() {
    on_xla(|_| {
        let mut ways = ways_to_hide(LEN);
        // Its mask has an element for each score.
        drop(ways.remove(7));
        for (attention, _) in ways {
            let attention = attention.dropout(0.1);
            let _kept = with_gradients(&operands(LEN, 4), |x| attention.attend(&x[0], &x[1], &x[2]));
            assert_holds_no_scores();
        }
    });
}

#[test]
fn a_batched_call_keeps_its_kernels() {
    let x = operands(LEN, 4);
    let results = || {
        markstep::seed(4);
        let attention = Attention::new().mask(&additive(&distances(LEN).abs().lt(9))).dropout(0.2);
        let batched = [x[0].unsqueeze(1), x[1].i(..1), x[2].i(..1)];
        let outside =
            with_gradients(&batched, |x| vmap(&x[0], |query| attention.attend(query, &x[1], &x[2])));
        let inside = vmap(&x[2], |value| {
            with_gradients(&[x[0].i(0), x[1].i(0), value.clone()], |x| attention.attend(&x[0], &x[1], &x[2]))
        });
        Tensor::cat([outside, inside.reshape(-1)], 0)
    };
    let expected = on_interpreter(|| values(&results()));
    on_xla(|_| {
        let actual = results();
        assert_holds_no_scores();
        assert_close(&actual, &expected, 2e-5);
    });
}

#[test]
fn a_bias_that_a_batch_shares_has_its_gradient_summed_inside_the_call() {
    let x = [vec![wave(0.0, &[3, 2, 4, 20, 4])], operands(20, 4).split_off(1), vec![wave(3.0, &[4, 20, 20])]]
        .concat();
    let attend = |query: &Tensor, x: &[Tensor]| Attention::new().mask(&x[3]).attend(query, &x[1], &x[2]);
    let looped = |x: &[Tensor]| Tensor::stack((0..3).map(|row| attend(&x[0].i(row), x)), 0);
    let expected = on_interpreter(|| values(&with_gradients(&x, looped)));
    let batched = || with_gradients(&x, |x| vmap(&x[0], |query| attend(query, x)));
    on_interpreter(|| assert_close(&batched(), &expected, 2e-5));
    on_xla(|_| {
        let actual = batched();
        let programs = pending_programs();
        assert!(!programs.lines().any(|it| it.contains("[3, ") && it.ends_with("20, 20]")), "{programs}");
        assert_close(&actual, &expected, 2e-5);
    });
}

#[test]
fn the_gradient_of_a_scan_does_not_attend_again() {
    on_xla(|_| {
        let _kept = grad(&wave(0.0, &[2, LEN, 4]), |x| {
            let layer = |x: Tensor, gain: Tensor| ((Attention::new().attend(&x, &x, &x) * gain).sin(), ());
            scan(x, &wave(1.0, &[3]), layer).0.sum(..)
        });
        let programs = pending_programs();
        let is_forward = |line: &&str| line.contains("= kernel") && line.contains("name=markstep_attention ");
        assert_eq!(programs.lines().filter(is_forward).count(), 1, "{programs}");
    });
}

#[test]
fn padded_lengths_keep_the_kernels_and_the_numbers() {
    let results = |len: usize| {
        markstep::seed(5);
        let attention = Attention::new().window(7).documents(&ids(len)).dropout(0.2);
        let x = [operands(len, 4), vec![wave(3.0, &[len, len])]].concat();
        values(&with_gradients(&x, |x| attention.mask(&x[3]).attend(&x[0], &x[1], &x[2])))
    };
    let folder = tempfile::tempdir().unwrap();
    let settings = |config: &mut markstep::Config| {
        *config = padding_with_nan(config.clone());
        config.dump_dir = Some(folder.path().into());
    };
    let actual = on_xla_with(settings, |runtime: &Runtime| {
        [48, 33, 41].into_iter().for_each(|len| _ = results(len));
        let compiles = runtime.metrics().compiles;
        let actual = results(37);
        assert_eq!(runtime.metrics().compiles, compiles);
        actual
    });
    on_interpreter(|| assert_close(&Tensor::new(actual), &results(37), 2e-5));
    let files = std::fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path());
    for file in files.filter(|file| file.to_string_lossy().ends_with("rewritten.ir")) {
        let program = std::fs::read_to_string(file).unwrap();
        assert!(!program.contains("= exp "), "{program}");
    }
}

#[test]
fn a_cache_slides_its_window_and_keeps_documents_apart() {
    on_both(|| {
        for dtype in [DType::F32, DType::BF16] {
            let x = Vec::from_iter(operands(60, 32).iter().map(|it| it.cast(dtype)));
            let attention = Attention::new().causal(true).window(25).documents(&ids(60));
            let mut cache = KvCache::new(60);
            let parts = [0..50, 50..51, 51..54].map(|range| {
                let [query, key, value] = [0, 1, 2].map(|i| x[i].narrow(2, range.start, range.len()));
                cache.attend(&attention, &query, &key, &value)
            });
            let whole = attention.attend(&x[0], &x[1], &x[2]).narrow(2, 0, 54);
            assert_close(
                &Tensor::cat(parts, 2),
                &values(&whole),
                if dtype == DType::BF16 { 4e-3 } else { 1e-5 },
            );
        }
    });
}

#[test]
fn a_window_or_documents_that_make_no_sense_are_refused() {
    let x = wave(0.0, &[2, 1, 5, 4]);
    let attend = |ids: Tensor, query: &Tensor| Attention::new().documents(&ids).attend(query, &x, &x);
    assert!(panic_message(|| Attention::new().window(0)).contains("at least one position"));
    assert!(panic_message(|| attend(Tensor::zeros([2, 5]), &x)).contains("integers"));
    assert!(panic_message(|| attend(ids(4), &x)).contains("documents must be [batch, keys]"));
    assert!(panic_message(|| attend(ids(5), &x.narrow(2, 0, 3))).contains("a query for each new key"));
}
