//! Attention as two named functions, for which a target may have kernels. `target/kernel/attention.rs` says what they take.
//!
//! No scores pass from the forward function to the backward one, and each treats every query on its own but for sums over
//! them. So where no kernel applies, they can run on a block of queries at a time. The bodies merge no axes and have no number
//! that follows from a size, so padding can resize them.

use super::visibility::{Visibility, pairwise, pairwise_gradients, summed_to};
use crate::ir::{Attributes, Binary, Op, Reduction};
use crate::target::kernel::attention::{DROPOUT_BITS, Flag, KEYS_PER_BLOCK, Masks, Operands, Options};
use crate::target::kernel::{ATTENTION, ATTENTION_GRADIENTS};
use crate::tensor::{Keep, Tensor, keys, lit};
use crate::types::DType;

/// The place of the mask among the operands, and of its gradient among the gradients.
const MASK: usize = 3;

#[track_caller]
pub fn attend(options: Options, operands: &Operands<Tensor>) -> Tensor {
    let options = operands.noted_in(options);
    let list = operands.list();
    let mut detached = Vec::with_capacity(list.len());
    for operand in &list {
        detached.push(operand.detach());
    }
    let results =
        Tensor::composite_of_lists("attention", options, &Vec::from_iter(&detached), |options, x| {
            Tensor::claimable(ATTENTION, options.attributes(), &Vec::from_iter(x), |x| forward(options, x))
        });
    let results = [results[0].detach(), results[1].detach()];
    let attended = results[0].clone();
    let saved = Vec::from_iter(list.iter().copied().cloned());
    attended.with_rule(&list[..MASK + usize::from(bias(&operands.masks).is_some())], move |gradient, _| {
        let operands = Vec::from_iter(saved.iter().chain([gradient]).chain(&results));
        let gradients =
            Tensor::composite_of_lists("attention_gradients", options, &operands, |options, x| {
                let attributes = options.attributes().with(Attributes::SUMMED_RESULT, MASK);
                Tensor::claimable(ATTENTION_GRADIENTS, attributes, &Vec::from_iter(x), |x| {
                    backward(options, x)
                })
            });
        gradients.into_iter().map(Some).collect()
    })
}

/// The weights that [`attend`] never holds, before any dropout.
pub fn weights(options: Options, x: &Operands<Tensor>) -> Tensor {
    let visibility = visibility(options, &x.masks, [x.query.size(-2), x.key.size(-2)]);
    let [weights, _] = softmax(&scores(options, x, &visibility));
    weights
}

fn forward(options: Options, list: &[Tensor]) -> Vec<Tensor> {
    let x = Operands::take(options, &mut list.iter().cloned()).expect("the options list them");
    let visibility = visibility(options, &x.masks, [x.query.size(-2), x.key.size(-2)]);
    let [weights, log_sums] = softmax(&scores(options, &x, &visibility));
    let weights = dropped(&weights, &x);
    let value = x.value.widened();
    vec![visibility.weighted_sum(&weights.cast(value.dtype()), &value).cast(x.value.dtype()), log_sums]
}

/// It takes the softmax again. Weights from the forward log-sum-exp would be wrong where scores are so large that it has
/// absorbed the logarithm.
fn backward(options: Options, list: &[Tensor]) -> Vec<Tensor> {
    let mut list = list.iter().cloned();
    let x = Operands::take(options, &mut list).expect("the options list them");
    let gradient = list.next().expect("it follows the operands").widened();
    let visibility = visibility(options, &x.masks, [x.query.size(-2), x.key.size(-2)]);
    let [weights, _] = softmax(&scores(options, &x, &visibility));
    let kept = dropped(&weights, &x).cast(gradient.dtype());
    let [of_kept, of_value] = visibility.weighted_sum_gradients(&gradient, [&kept, &x.value.widened()]);
    let of_weights = dropped(&of_kept.cast(weights.dtype()), &x);
    let of_scores = &weights * (&of_weights - (&of_weights * &weights).sum(Keep(-1)));
    let of_scores = visibility.mask().if_else(of_scores, lit(0));
    let [of_query, of_key] = pairwise_gradients(&(&of_scores * lit(options.scale())), [&x.query, &x.key]);
    let mut gradients = vec![of_query, of_key, of_value.cast(x.value.dtype())];
    gradients.extend(bias(&x.masks).map(|bias| summed_to(&of_scores, bias)));
    gradients
}

fn bias(masks: &Masks<Tensor>) -> Option<&Tensor> {
    masks.mask.as_ref().filter(|mask| mask.dtype().is_float())
}

/// Which of so many `queries` see which of so many `keys`.
#[track_caller]
pub fn visibility(options: Options, masks: &Masks<Tensor>, [queries, keys]: [usize; 2]) -> Visibility {
    let numbers = Tensor::iota(0, &[queries, 1]).cast(DType::I32);
    let places = Tensor::iota(1, &[1, keys]).cast(DType::I32);
    let [query_count, key_count] = &masks.lengths;
    let from_offset = |x: &Tensor| masks.offset.as_ref().map_or(x.clone(), |offset| x + offset);
    let positions = from_offset(&numbers);
    let mut ends = from_offset(key_count);
    if let Some(reach) = if options.has(Flag::Causal) { Some(1) } else { options.window() } {
        ends = ends.minimum(&positions + lit(reach));
    }
    let ends = numbers.lt(query_count).if_else(ends, lit(0));
    let mut visibility = Visibility::Ordered { ends, places: places.clone() };
    if let Some(is_kept) = &masks.key_mask {
        visibility = visibility.and(is_kept);
    }
    if let Some(mask) = &masks.mask {
        visibility = visibility.and(&if mask.dtype().is_float() {
            mask.ne(lit(f64::NEG_INFINITY))
        } else {
            mask.clone()
        });
    }
    if let Some(window) = options.window() {
        visibility = visibility.and(&places.gt(positions - lit(window)));
    }
    if let Some([of_queries, of_keys]) = &masks.documents {
        visibility = visibility.and(&of_queries.eq(of_keys));
    }
    visibility
}

/// In at least `f32`, with `-inf` for each hidden pair.
fn scores(options: Options, x: &Operands<Tensor>, visibility: &Visibility) -> Tensor {
    let scale = lit(options.scale());
    let mut scores = match x.query.dtype().is_half() {
        // Scaling the queries would round them.
        true => pairwise(&x.query, &x.key) * scale,
        false => pairwise(&(&x.query * scale), &x.key),
    };
    if let Some(bias) = bias(&x.masks) {
        scores += bias.widened();
    }
    visibility.mask().if_else(scores, lit(f64::NEG_INFINITY))
}

/// Over the last axis, with its log-sum-exp. A row of nothing but `-inf` gives zeros.
fn softmax(scores: &Tensor) -> [Tensor; 2] {
    let peak = scores.detach().reduced(Reduction::Max, [scores.rank() - 1].into()).unsqueeze(-1);
    // The total is 0 or at least 1. With selects in place of the maxima, XLA would not make one kernel of this for a GPU.
    let peak = peak.maximum(lit(if scores.dtype() == DType::F64 { f64::MIN } else { f32::MIN.into() }));
    let powers = (scores - &peak).exp();
    let total = powers.sum(Keep(-1));
    [powers / total.maximum(lit(0.5)), peak + total.log()]
}

/// `pairs`, which has an element for each query and key, with those that dropout leaves scaled and the others multiplied by 0.
fn dropped(pairs: &Tensor, x: &Operands<Tensor>) -> Tensor {
    let Some([seeds, probability]) = &x.dropout else { return pairs.clone() };
    let divided = |x: &Tensor, divisor: f64| Tensor::apply(Op::Binary(Binary::Div), &[x, &x.filled(divisor)]);
    let word = 2f64.powi(32);
    let field = 2f64.powi(DROPOUT_BITS as i32);
    let queries = Tensor::iota(0, &[pairs.size(-2), 1]).cast(DType::U64);
    let places = Tensor::iota(1, &[1, pairs.size(-1)]).cast(DType::U64);
    let counters = queries * lit(word) + divided(&places, KEYS_PER_BLOCK as f64);
    let blocks = keys::block(&[seeds.broadcast_to(pairs.shape()), counters.broadcast_to(pairs.shape())]);
    let has_bit = |bit: u32| (&places & lit(bit)).ne(lit(0));
    let words = has_bit(2).if_else(divided(&blocks, word), &blocks).cast(DType::U32);
    let bits = has_bit(1).if_else(divided(&words, field), &words) & lit(field - 1.0);
    let is_kept = bits.ge((probability * lit(field)).round().cast(DType::U32));
    pairs * is_kept.if_else((-probability + lit(1)).reciprocal(), lit(0))
}
