//! What a mask hides reaches no result and no derivative, even if it is not finite.

use markstep::nn::KvCache;
use markstep::parallel::Mesh;
use markstep::prelude::*;
use markstep::{jit, jvp, vjp, vmap};

use super::{with_gradients, written_out};
use crate::helpers::*;

const INF: f64 = f64::INFINITY;
const NAN: f64 = f64::NAN;
/// Enough for the kernel, and for more than one of its blocks.
const LEN: usize = 36;

/// On the kernels, on XLA's own code and on the interpreter.
fn on_every_path(test: impl Fn()) {
    on_both(&test);
    on_xla_with(|config| config.kernels = false, |_| test());
}

/// Queries with two heads, and keys and values with one.
fn operands() -> [Tensor; 3] {
    [wave(0.0, &[1, 2, LEN, 4]), wave(1.0, &[1, 1, LEN, 4]), wave(2.0, &[1, 1, LEN, 4])]
}

fn positions() -> Tensor {
    Tensor::arange(LEN)
}

/// With NaN, both infinities and a number whose products overflow, at the positions that `is_spoilt` marks.
fn spoilt(x: &Tensor, is_spoilt: &Tensor) -> Tensor {
    let garbage = Tensor::new([f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX]);
    is_spoilt.unsqueeze(1).if_else(garbage, x)
}

fn additive(is_visible: &Tensor) -> Tensor {
    is_visible.if_else(0f32, f32::NEG_INFINITY)
}

#[test]
fn a_masked_value_does_not_reach_the_result() {
    on_both(|| {
        let (ones, values) = (Tensor::ones([2, 1]), Tensor::new([[f32::NAN], [2.0]]));
        let attention = Attention::new().mask(&Tensor::new([false, true]));
        assert_close(&attention.attend(&ones.i(..1), &ones, &values), &[2.0], 0.0);
    });
}

#[test]
fn keys_that_no_query_sees_change_nothing() {
    on_every_path(|| {
        let is_kept = (positions() % 5).ne(0);
        let [query, key, value] = operands();
        let dirty = [query, spoilt(&key, &!&is_kept), spoilt(&value, &!&is_kept)];
        let masks = [
            Attention::new().key_mask(&is_kept.unsqueeze(0)),
            Attention::new().mask(&is_kept.expand([LEN, LEN])),
            Attention::new().mask(&additive(&is_kept)).causal(true),
            Attention::new().key_mask(&is_kept.unsqueeze(0)).dropout(0.5),
        ];
        let results = |x: &[Tensor]| {
            markstep::seed(0);
            let each = masks.iter().map(|mask| with_gradients(x, |x| mask.attend(&x[0], &x[1], &x[2])));
            Tensor::cat(each, 0)
        };
        assert_close(&results(&dirty), &values(&results(&operands())), 1e-5);
    });
}

/// The result and the gradients of the sum of its squares, one above the other.
fn rows_with_gradients(attention: &Attention, x: &[Tensor]) -> Tensor {
    let (result, pull) = vjp(x, |x| attention.attend(&x[0], &x[1], &x[2]));
    Tensor::cat([pull(&result), vec![result]].concat(), 1)
}

#[test]
fn packed_sequences_do_not_spoil_each_other() {
    on_every_path(|| {
        let is_second = positions().ge(20);
        let is_visible = is_second.unsqueeze(1).eq(&is_second);
        let dirty = operands().map(|x| spoilt(&x, &is_second));
        for mask in [additive(&is_visible), is_visible] {
            let attention = Attention::new().mask(&mask);
            let actual = rows_with_gradients(&attention, &dirty);
            let expected = rows_with_gradients(&attention, &operands());
            assert_close(&actual.narrow(2, 0, 20), &values(&expected.narrow(2, 0, 20)), 1e-5);
            assert!(values(&actual.narrow(2, 20, LEN - 20)).iter().all(|it| it.is_nan()));
        }
    });
}

#[test]
fn causal_attention_hides_later_keys_from_queries_and_earlier_queries_from_keys() {
    on_every_path(|| {
        let attention = Attention::new().causal(true);
        let [query, key, value] = operands();
        let expected = rows_with_gradients(&attention, &operands());

        let is_late = positions().ge(20);
        let dirty = [query.clone(), spoilt(&key, &is_late), spoilt(&value, &is_late)];
        let of_queries = |all: &Tensor| all.index_select(1, &Tensor::new([0, 1, 4, 5])).narrow(2, 0, 20);
        let actual = rows_with_gradients(&attention, &dirty);
        assert_close(&of_queries(&actual), &values(&of_queries(&expected)), 1e-5);

        let actual = rows_with_gradients(&attention, &[spoilt(&query, &!is_late), key, value]);
        assert_close(&actual.narrow(2, 20, LEN - 20), &values(&expected.narrow(2, 20, LEN - 20)), 1e-5);
        assert!(values(&actual.narrow(2, 0, 20)).iter().all(|it| it.is_nan()));
    });
}

#[test]
fn a_visible_value_that_is_not_finite_shows_in_its_own_column() {
    on_every_path(|| {
        let zeros = Tensor::zeros([LEN, 4]);
        let rows = Tensor::new([[INF, -INF, 0.0, 0.0], [0.0, INF, NAN, 0.0]]).cast(DType::F32);
        let value = zeros.slice_update(0, 1, &rows);
        let is_early = Tensor::ones([LEN, LEN]).tril(0).ne(0);
        for attention in [Attention::new().causal(true), Attention::new().mask(&is_early)] {
            let expected = [[0.0; 4], [INF, -INF, 0.0, 0.0], [INF, NAN, NAN, 0.0]];
            assert_close(&attention.attend(&zeros, &zeros, &value).i(..3), expected.as_flattened(), 0.0);
        }
    });
}

#[test]
fn transforms_keep_it_hidden() {
    on_interpreter(|| {
        let is_late = positions().ge(20);
        let is_early = Tensor::ones([LEN, LEN]).tril(0).ne(0);
        for attention in [Attention::new().causal(true), Attention::new().mask(&is_early)] {
            let results = |x: &Tensor| {
                let query = wave(0.0, &[LEN, 4]);
                let attend = |query: &Tensor, x: &Tensor| attention.attend(query, x, x);
                let of_query = |x: &Tensor| grad(&query, |query| attend(query, x).sum(..));
                let all = [
                    jvp(x, x, |x| attend(&query, x)).1,
                    vmap(&x.unsqueeze(0), of_query).i(0),
                    jit(of_query)(x),
                ];
                Tensor::stack(all, 0).narrow(1, 0, 20)
            };
            let x = wave(1.0, &[LEN, 4]);
            assert_close(&results(&spoilt(&x, &is_late)), &values(&results(&x)), 1e-5);
        }
    });
}

#[test]
fn a_truncated_cache_forgets_what_was_not_finite() {
    on_every_path(|| {
        let [query, key, value] = operands().map(|x| x.narrow(2, 0, 1));
        let mut cache = KvCache::new(LEN);
        let garbage = Tensor::full([1, 1, 3, 4], f32::NAN);
        _ = cache.attend(&Attention::new(), &query, &garbage, &garbage);
        cache.truncate(0);
        let attended = cache.attend(&Attention::new(), &query, &key, &value);
        assert_close(&attended, &values(&value).repeat(2), 1e-6);
    });
}

#[test]
fn hidden_memory_does_not_reach_the_gradients_of_the_projections() {
    on_interpreter(|| {
        let layer = MultiheadAttention::new(4, 2);
        let is_kept = positions().lt(20);
        let masks = [
            Attention::new().key_mask(&is_kept.unsqueeze(0)),
            Attention::new().mask(&additive(&is_kept)),
            Attention::new().causal(true),
        ];
        for attention in masks {
            let gradient = |memory: &Tensor| {
                let query = wave(0.0, &[1, 3, 4]);
                let loss = |it: &mut MultiheadAttention| it.cross(&query, memory, memory, &attention).sum(..);
                value_and_grad(&mut layer.clone(), loss).1["in_proj_weight"].clone()
            };
            let memory = wave(1.0, &[1, LEN, 4]);
            assert_close(&gradient(&spoilt(&memory, &!&is_kept)), &values(&gradient(&memory)), 1e-6);
        }
    });
}

#[test]
fn shared_heads_and_batches_add_up_their_gradients_also_on_a_mesh() {
    let x = [wave(0.0, &[2, 4, 6, 4]), wave(1.0, &[1, 2, 6, 4]), wave(2.0, &[1, 2, 6, 4])];
    let is_last = Tensor::arange(6).eq(5);
    let is_visible = || wave(3.0, &[2, 4, 6, 6]).gt(-0.5) & Tensor::arange(6).lt(5);
    let expected = on_interpreter(|| values(&with_gradients(&x, |x| written_out(x, &is_visible()))));
    on_devices(|_| {
        let mesh = Mesh::new([("data", 2), ("model", 2)]).unwrap();
        let dirty = [x[0].clone(), spoilt(&x[1], &is_last), spoilt(&x[2], &is_last)];
        let attention = Attention::new().mask(&additive(&is_visible()));
        let alone = with_gradients(&dirty, |x| attention.attend(&x[0], &x[1], &x[2]));
        assert_close(&alone, &expected, 2e-5);
        let sharded = with_gradients(&dirty, |x| {
            attention.attend(
                &x[0].shard(&mesh, &["data", "model"]),
                &x[1],
                &x[2].shard(&mesh, &["_", "model"]),
            )
        });
        assert_close(&sharded, &expected, 2e-5);
    });
}
