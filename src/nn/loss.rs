//! Losses that are plain functions.

use crate::ir::Requirement;
use crate::tensor::{Tensor, composite, lit, one_op, require};
use crate::types::Axes;
use crate::types::DType;

/// How the losses of single elements are combined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// Not at all.
    None,
    /// By their mean.
    #[default]
    Mean,
    /// By their sum.
    Sum,
}

impl Reduction {
    #[track_caller]
    pub(super) fn apply(self, losses: Tensor) -> Tensor {
        match self {
            Reduction::None => losses,
            Reduction::Mean => losses.mean(..),
            Reduction::Sum => losses.sum(..),
        }
    }
}

/// Broadcasting a prediction against its target is nearly always a mistake, and gives a plausible wrong loss.
#[track_caller]
pub(super) fn require_same_shape(loss: &str, input: &Tensor, target: &Tensor) {
    require!(input.shape() == target.shape(), [input, target], "{loss}: the shapes must be equal");
}

/// Up to its sign, with floats in at least `f32`, and without the wrapping of unsigned integers.
#[track_caller]
fn difference(input: &Tensor, target: &Tensor) -> Tensor {
    use DType::{U8, U32, U64};
    match (input.dtype(), target.dtype()) {
        (U8 | U32, U8 | U32) => input.cast(DType::I64) - target,
        (U8 | U32 | U64, U8 | U32 | U64) => input.maximum(target) - input.minimum(target),
        _ => input.widened() - target,
    }
}

/// The squared error.
#[track_caller]
pub fn mse_loss(input: &Tensor, target: &Tensor, reduction: Reduction) -> Tensor {
    one_op!((reduction), [input, target], [], {
        require_same_shape("mse_loss", input, target);
        reduction.apply(difference(input, target).square())
    })
}

/// The absolute error.
#[track_caller]
pub fn l1_loss(input: &Tensor, target: &Tensor, reduction: Reduction) -> Tensor {
    one_op!((reduction), [input, target], [], {
        require_same_shape("l1_loss", input, target);
        reduction.apply(difference(input, target).abs())
    })
}

/// Half the squared error up to `delta`, and linear beyond it.
#[track_caller]
pub fn huber_loss(input: &Tensor, target: &Tensor, delta: f64, reduction: Reduction) -> Tensor {
    require_same_shape("huber_loss", input, target);
    let (error, is_small, small) = errors_below(delta, input, target);
    reduction.apply(is_small.if_else(&small * lit(0.5) * &small, (error - 0.5 * delta) * delta))
}

/// The Huber loss divided by `beta`, and the absolute error if that is 0.
#[track_caller]
pub fn smooth_l1_loss(input: &Tensor, target: &Tensor, beta: f64, reduction: Reduction) -> Tensor {
    require_same_shape("smooth_l1_loss", input, target);
    if beta == 0.0 {
        return l1_loss(input, target, reduction);
    }
    let (error, is_small, small) = errors_below(beta, input, target);
    reduction.apply(is_small.if_else(&small / beta * lit(0.5) * &small, error - 0.5 * beta))
}

/// The absolute errors, where they are below `limit`, and those alone. An infinite error in the branch that is not
/// taken would still make the gradient NaN. The small ones keep their sign, as `abs` has no curvature at 0.
#[track_caller]
fn errors_below(limit: f64, input: &Tensor, target: &Tensor) -> (Tensor, Tensor, Tensor) {
    let error = difference(input, target).to_float();
    let size = error.abs();
    let is_small = size.lt(limit);
    let small = is_small.if_else(&error, lit(0));
    (size, is_small, small)
}

/// Binary cross-entropy from probabilities, with each logarithm kept above -100 and the gradient's divisor,
/// `p * (1 - p)`, above 1e-12. A probability or a target that is not from 0 to 1 is an
/// [`Error::Data`](crate::Error::Data). [`BceWithLogits`](super::BceWithLogits) is more accurate.
#[track_caller]
pub fn binary_cross_entropy(input: &Tensor, target: &Tensor, reduction: Reduction) -> Tensor {
    require_same_shape("binary_cross_entropy", input, target);
    let dtype = difference(input, target).to_float().dtype();
    let p = input.cast(dtype).checked("binary_cross_entropy", Requirement::Probability);
    let target = target.cast(dtype).checked("binary_cross_entropy", Requirement::Probability);
    reduction.apply(composite!("binary_cross_entropy", (), [p, target], {
        let (log_p, log_rest) = (p.log(), (-p).log1p());
        let losses = (target - lit(1)) * log_rest.maximum(lit(-100)) - target * log_p.maximum(lit(-100));
        let (variance, error) = (p * (-p + lit(1)), p - target);
        let divisor = variance.clamp_min(lit(1e-12f32));
        losses.with_grad([p, target], move |grad, _| [grad * &error / &divisor, grad * (&log_rest - &log_p)])
    }))
}

/// Minus the log-probability of each label, for `[batch, classes, ..]` and `[batch, ..]`. A label out of range
/// is an [`Error::Data`](crate::Error::Data); [`CrossEntropy`](super::CrossEntropy) can ignore or weight labels.
#[track_caller]
pub fn nll_loss(log_probabilities: &Tensor, labels: &Tensor, reduction: Reduction) -> Tensor {
    let (x, y) = (log_probabilities.ty(), labels.ty());
    let fits = x.rank() >= 2 && Axes::from([1]).complement(x.rank()).sizes(&x.shape) == y.shape;
    assert!(fits, "nll_loss: the labels must have the input's shape without axis 1, got {x} and {y}");
    reduction.apply(-log_probabilities.widened().gather_as("nll_loss", 1, &labels.unsqueeze(1)).squeeze(1))
}

/// The terms `target * (log(target) - log_input)` of the Kullback-Leibler divergence.
#[track_caller]
pub fn kl_div(log_input: &Tensor, target: &Tensor, reduction: Reduction) -> Tensor {
    require_same_shape("kl_div", log_input, target);
    let target = &target.widened();
    let is_zero = target.eq(lit(0));
    reduction.apply(target * is_zero.if_else(lit(0), is_zero.if_else(lit(1), target).log() - log_input))
}
