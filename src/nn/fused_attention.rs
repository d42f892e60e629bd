//! Attention as two named functions, for which a target may have kernels that never hold all the scores.
//!
//! | Operand | Type | |
//! |---|---|---|
//! | `query` | `f32[heads, group, queries, width]` | already scaled; `group` heads of queries share each head of keys |
//! | `key`, `value` | `[heads, keys, width]` | in `f32` or half precision; their widths may differ |
//! | `is_kept` | `bool[heads, keys]` | the keys that may be seen at all |
//! | `ends` | `i64[queries]` | each query sees only the keys before its end |
//!
//! The bodies merge no axes and have no number that follows from a size, so padding can resize them.

use super::visibility::{Visibility, pairwise, pairwise_gradients};
use crate::ir::{Function, Op};
use crate::target::kernel::{ATTENTION, ATTENTION_GRADIENTS};
use crate::tensor::{Keep, Tensor, Traced, composite, lit};
use crate::trace::checked;

#[track_caller]
pub fn attend([query, key, value, is_kept, ends]: [&Tensor; 5]) -> Tensor {
    composite!("attention", (), [query, key, value, is_kept, ends], {
        let attended = composite!(ATTENTION, (), [query, key, value, is_kept, ends], {
            let visibility = visibility(is_kept, ends);
            let weights = weights(query, &for_group(key), &visibility.mask());
            visibility.weighted_sum(&weights, &for_group(value))
        });
        let operands = [query, key, value, is_kept, ends].map(Tensor::clone);
        attended.with_rule(&[query, key, value], move |gradient, _| {
            let wide = gradients(&Vec::from_iter(operands.iter().chain([gradient])));
            wide.iter()
                .zip(&operands)
                .map(|(gradient, operand)| Some(gradient.cast(operand.dtype())))
                .collect()
        })
    })
}

/// Of the query, the key and the value, all in `f32`. The last operand is the result's gradient.
fn gradients(operands: &[&Tensor]) -> Vec<Tensor> {
    let traced = Traced::of("", &Vec::from_iter(operands.iter().map(|it| it.ty())), |operands| {
        let [query, key, value, is_kept, ends, gradient] = operands else { unreachable!("there are six") };
        let [key, value] = [key, value].map(for_group);
        let visibility = visibility(is_kept, ends);
        let is_visible = visibility.mask();
        let weights = weights(query, &key, &is_visible);
        let [of_weights, of_value] = visibility.weighted_sum_gradients(gradient, [&weights, &value]);
        let of_scores = &weights * (&of_weights - (&of_weights * &weights).sum(Keep(-1)));
        let [of_query, of_key] = pairwise_gradients(&is_visible.if_else(of_scores, lit(0)), [query, &key]);
        vec![of_query, of_key.squeeze(1), of_value.squeeze(1)]
    });
    let function = checked(Function::new(ATTENTION_GRADIENTS, traced.into_body(), None));
    checked(Tensor::apply_tuple(Op::Call(function), operands))
}

/// Keys or values in `f32`, with an axis that broadcasts to the group.
fn for_group(rows: &Tensor) -> Tensor {
    rows.widened().unsqueeze(1)
}

fn visibility(is_kept: &Tensor, ends: &Tensor) -> Visibility {
    Visibility::up_to(ends, is_kept.size(1)).and(&is_kept.with_axes_resized(1..1, &[1, 1]))
}

/// `[heads, group, queries, keys]`
fn weights(query: &Tensor, key: &Tensor, is_visible: &Tensor) -> Tensor {
    softmax_or_zeros(&is_visible.if_else(pairwise(query, key), lit(f64::NEG_INFINITY)))
}

/// Over the last axis. A row of nothing but `-inf` gives zeros.
#[track_caller]
pub fn softmax_or_zeros(scores: &Tensor) -> Tensor {
    let is_blind =
        scores.eq(lit(f64::NEG_INFINITY)).all(-1).spread([scores.rank() - 1].into(), scores.shape());
    is_blind.if_else(lit(0), is_blind.if_else(lit(0), scores).softmax(-1))
}
