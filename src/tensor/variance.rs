//! Variances that keep a small spread beside a large offset.

use super::{ReduceAxes, Tensor, composite, lit};
use crate::ir::{Attributes, Reduction};
use crate::target::kernel;
use crate::trace::context;
use crate::types::{Axes, Type};

/// A pivot is the mean of at least one element in this many. Its squared distance from the whole mean is then at
/// most this many variances, which bounds what a sum of squares about it can cancel.
const SAMPLE_RATIO: usize = 8;

/// Variances, over axes as for the other reductions.
impl Tensor {
    /// The variance, dividing by the count less `correction`. PyTorch's default correction is 1, NumPy's 0.
    #[track_caller]
    pub fn var(&self, axes: impl ReduceAxes, correction: impl Into<f64>) -> Tensor {
        self.dispersion("var", &axes, correction.into())
    }

    /// The square root of [`var`](Tensor::var). Where it is 0, so is its gradient, and its second derivative is NaN.
    #[track_caller]
    pub fn std(&self, axes: impl ReduceAxes, correction: impl Into<f64>) -> Tensor {
        self.dispersion("std", &axes, correction.into())
    }

    /// The deviations are taken in a `unit` whose squares neither overflow nor vanish.
    #[track_caller]
    fn dispersion(&self, op: &str, axes: &impl ReduceAxes, correction: f64) -> Tensor {
        let ((axes, keep), is_root) = (self.reduced_axes(op, axes), op == "std");
        let result = self.rounded_once(|x| {
            let freedom = Tensor::constant((x.count(axes) - correction).max(0.0), Type::scalar(x.dtype()));
            composite!(op, (axes, is_root), [x, freedom], {
                let (spread, freedom) =
                    (move |it: &Tensor, like: &Tensor| it.spread(axes, like.shape()), freedom.clone());
                // Dividing by a power of 2 is exact.
                let largest = x.detach().abs().reduced(Reduction::Max, axes);
                let (_, unit) = largest.eq(lit(0)).if_else(lit(1), &largest).nearest_power(2.0);
                let scaled = x / spread(&unit, x);
                let shifted = &scaled - spread(&scaled.pivot(axes), x);
                let each = &shifted - spread(&shifted.averaged(axes), x);
                let variance = each.square().summed(axes) / &freedom;
                if !is_root {
                    return (variance * &unit * &unit).with_grad([x], move |grad, _| {
                        [&each * (freedom.reciprocal() * lit(2)) * spread(&unit, &each) * spread(grad, &each)]
                    });
                }
                let is_zero = variance.eq(lit(0));
                let root = is_zero.if_else(lit(0), is_zero.if_else(lit(1), variance).sqrt());
                let input = x.clone();
                (&root * unit).with_grad([x], move |grad, _| {
                    let divisor = is_zero.if_else(lit(f64::INFINITY), &root * &freedom);
                    let gradient = &each / spread(&divisor, &each) * spread(grad, &each);
                    [gradient.at_apex(&input, &spread(&is_zero, &each))]
                })
            })
        });
        self.finish(result, axes, keep)
    }

    /// A value near the mean over `axes`, to subtract before summing so that the sums round the spread and not the
    /// offset. Of equal elements, it is that element. It has no gradient, as what is computed about it does not
    /// depend on it.
    #[track_caller]
    pub(super) fn pivot(&self, axes: Axes) -> Tensor {
        composite!("pivot", (axes), [x = self.detach()], {
            if x.numel() == 0 || axes.is_empty() {
                // The sum over no axis is `x`, and that of no element is 0.
                return x.reduced(Reduction::Sum, axes);
            }
            if axes != Axes::from([x.rank() - 1]) {
                return x.mean_of_sample(axes);
            }
            let attributes = Attributes::default().with_flag(Attributes::BROADCASTS, true);
            Tensor::claimable(kernel::PIVOT, attributes, &[x], |x| vec![x[0].mean_of_sample(axes)]).remove(0)
        })
    }

    fn mean_of_sample(&self, axes: Axes) -> Tensor {
        let longest = axes.iter().min_by_key(|&axis| std::cmp::Reverse(self.shape()[axis]));
        let longest = longest.expect("there are axes");
        let sample = match context::with(|context| context.sizes_vary) {
            true => self.clone(),
            false => self.sliced(longest, 0, self.shape()[longest].div_ceil(SAMPLE_RATIO), 1),
        };
        let kept = axes.complement(self.rank()).sizes(self.shape());
        let first = axes.iter().fold(self.clone(), |x, axis| x.sliced(axis, 0, 1, 1)).reshaped(&kept);
        (&sample - first.spread(axes, sample.shape())).averaged(axes) + first
    }
}
