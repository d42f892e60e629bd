//! Samples of the gamma distribution at a rate of 1, and their gradients.

use crate::func::scan;
use crate::tensor::{Tensor, lit};
use crate::trace;
use crate::types::DType;

/// Each is accepted 19 times in 20 or more, so all fail more rarely than a uniform `f32` takes any one value. A fixed number needs
/// no loop, for whose end a GPU's host would wait.
const TRIES: usize = 6;
/// Above this concentration, the first two terms of the gradient's expansion are within 1e-3 of it.
const LARGE: f64 = 100.0;
/// Up to there, these many terms of its series are enough for any sample.
const TERMS: usize = 200;

/// The logarithm of a sample for each concentration. The sample itself may be too small for a float.
#[track_caller]
pub fn log_sample(concentration: &Tensor) -> Tensor {
    let _site = trace::attribute_to_caller();
    let own = concentration.clone();
    draw(&concentration.detach()).with_grad([concentration], move |grad, log_sample| {
        let slope = slope(&own.cast(DType::F64), &log_sample.cast(DType::F64));
        [grad * slope.cast(grad.dtype())]
    })
}

/// By the method of Marsaglia and Tsang (2000).
fn draw(concentration: &Tensor) -> Tensor {
    let log_uniform = || (-concentration.rand_like()).log1p();
    // It needs a concentration of at least 1, and a power of a uniform sample then takes the added 1 off again.
    let is_small = concentration.lt(lit(1));
    let centre = concentration + &is_small - lit(1.0 / 3.0);
    let spread = (&centre * lit(9)).rsqrt();
    let mut log_ratio = centre.filled(0.0);
    for _ in 0..TRIES {
        let normal = centre.randn_like();
        let step = &normal * &spread;
        let is_positive = step.gt(lit(-1));
        let proposed = is_positive.if_else(step, lit(0)).log1p() * lit(3);
        let bound = normal.square() * lit(0.5) + &centre * (&proposed - proposed.expm1());
        log_ratio = (is_positive & log_uniform().lt(bound)).if_else(proposed, log_ratio);
    }
    centre.log() + log_ratio + is_small.if_else(log_uniform() / concentration, lit(0))
}

/// How the sample's logarithm moves with the concentration while its quantile stays (Figurnov and others, 2018).
fn slope(concentration: &Tensor, log_sample: &Tensor) -> Tensor {
    let is_large = concentration.gt(lit(LARGE));
    let by_series =
        slope_by_series(&is_large.if_else(lit(1), concentration), &is_large.if_else(lit(0), log_sample));
    let log_ratio = is_large.if_else(log_sample - concentration.log(), lit(0));
    let is_central = log_ratio.abs().lt(lit(1e-6));
    let off_centre = is_central.if_else(lit(1), &log_ratio);
    let leading = is_central.if_else(log_ratio * lit(-0.5) + lit(1), &off_centre / off_centre.expm1());
    is_large.if_else(leading * ((concentration * lit(6)).reciprocal() + lit(1)) / concentration, by_series)
}

/// For a concentration `a`, the sum of `x^n (digamma(a + n + 1) - ln x) / (a (a + 1) .. (a + n))`.
fn slope_by_series(concentration: &Tensor, log_sample: &Tensor) -> Tensor {
    let sample = log_sample.exp();
    let first_gap = (concentration + lit(1)).digamma() - log_sample;
    let start = (sample.filled(0.0), concentration.reciprocal(), first_gap);
    let numbers = Tensor::arange(TERMS).cast(DType::F64) + lit(1);
    let ((sum, _, _), ()) = scan(&start, &numbers, |(sum, weight, gap), number| {
        let step = (concentration + number).reciprocal();
        ((sum + &weight * &gap, weight * &sample * &step, gap + step), ())
    });
    sum
}
