//! Normalisation without the learned scale and shift, which the layers add.

use super::{Autocast, Ints, Tensor, composite, lit, require};
use crate::types::{Axes, DType};

/// The result of [`Tensor::standardized`], in at least `f32`.
pub struct Standardized {
    pub values: Tensor,
    pub mean: Tensor,
    /// Without correction.
    pub variance: Tensor,
    /// What the centred values were multiplied by, for each statistic.
    scale: Tensor,
    axes: Axes,
    /// How many neighbouring channels share their statistics.
    group_size: usize,
}

impl Standardized {
    /// `values * weight + bias`, where `x` is what was standardized and the other two have an element for each
    /// statistic. Their gradients are then the very sums that the gradient of `x` needs.
    #[track_caller]
    pub fn affine(self, [x, weight, bias]: [&Tensor; 3]) -> Tensor {
        let Standardized { values, scale, axes, group_size, .. } = self;
        composite!("affine", (axes, group_size), [x, weight, bias, values, scale], {
            let y = values * weight.spread(axes, x.shape()) + bias.spread(axes, x.shape());
            let [values, weight, scale] = [values, weight, scale].map(Tensor::clone);
            y.with_grad([x, &weight.clone(), bias], move |grad, y| {
                let [for_weight, for_bias] = [&(grad * &values), grad].map(|terms| terms.summed(axes));
                let spread = |statistic: Tensor| statistic.spread(axes, y.shape());
                let mean = |sum: &Tensor| {
                    let own = sum * &weight * lit(1.0 / y.count(axes));
                    spread(own.pooled(group_size, Tensor::averaged) * &scale)
                };
                let for_x = grad * spread(&weight * &scale) - mean(&for_bias) - &values * mean(&for_weight);
                [for_x, for_weight, for_bias]
            })
        })
    }
}

/// Normalisation. Statistics are taken in at least `f32`.
impl Tensor {
    /// Gives mean 0 and variance 1 over the last axes, which must have the sizes `shape`.
    #[track_caller]
    pub fn layer_norm(&self, shape: impl Ints, eps: f64) -> Tensor {
        let x = Autocast::F32.apply(self);
        x.layer_normalized(shape, &x.setting(eps)).cast(x.dtype())
    }

    /// Divides by the root mean square over the last axes, which must have the sizes `shape`.
    #[track_caller]
    pub fn rms_norm(&self, shape: impl Ints, eps: f64) -> Tensor {
        let x = Autocast::F32.apply(self);
        x.rms_normalized(shape, &x.setting(eps)).cast(x.dtype())
    }

    /// For `[batch, channels, ..]`, gives mean 0 and variance 1 within each of `groups` runs of channels.
    #[track_caller]
    pub fn group_norm(&self, groups: usize, eps: f64) -> Tensor {
        let x = Autocast::F32.apply(self);
        x.standardized_in_groups(groups, &x.setting(eps)).values.cast(x.dtype())
    }

    /// A number as a run-time scalar, in the dtype of this tensor's statistics.
    #[track_caller]
    pub(crate) fn setting(&self, number: f64) -> Tensor {
        Tensor::run_time_scalar(number, if self.dtype() == DType::F64 { DType::F64 } else { DType::F32 })
    }

    /// In at least `f32`.
    #[track_caller]
    pub(crate) fn layer_normalized(&self, shape: impl Ints, eps: &Tensor) -> Tensor {
        self.standardized(self.last_axes("layer_norm", &shape.list()), eps).values
    }

    /// In at least `f32`.
    #[track_caller]
    pub(crate) fn rms_normalized(&self, shape: impl Ints, eps: &Tensor) -> Tensor {
        let (axes, x) = (self.last_axes("rms_norm", &shape.list()), self.widened());
        &x * inverse_root(&(x.square().averaged(axes) + eps)).spread(axes, x.shape())
    }

    /// Its statistics are `[batch, channels]`.
    #[track_caller]
    pub(crate) fn standardized_in_groups(&self, groups: usize, eps: &Tensor) -> Standardized {
        self.require_float("group_norm");
        let divides = self.rank() >= 2 && groups > 0 && self.shape()[1].is_multiple_of(groups);
        require!(divides, [self], "group_norm: axis 1 must divide into {groups} groups");
        // Statistics are taken for each channel first, so the large array needs no reshape, and may lie in any order.
        self.standardized_in(self.shape()[1] / groups, (2..self.rank()).collect(), eps)
    }

    #[track_caller]
    fn last_axes(&self, op: &str, shape: &[i64]) -> Axes {
        self.require_float(op);
        let matches = self.rank() >= shape.len()
            && self.shape().iter().rev().zip(shape.iter().rev()).all(|(&a, &b)| a as i64 == b);
        require!(matches, [self], "{op}: the last axes must be {shape:?}");
        (self.rank() - shape.len()..self.rank()).collect()
    }

    #[track_caller]
    pub(crate) fn standardized(&self, axes: Axes, eps: &Tensor) -> Standardized {
        self.standardized_in(1, axes, eps)
    }

    /// These statistics of `[batch, channels]`, each replaced by what `combine` makes of its group's.
    #[track_caller]
    fn pooled(self, group_size: usize, combine: fn(&Tensor, Axes) -> Tensor) -> Tensor {
        if group_size <= 1 {
            return self;
        }
        let (grouped, members) =
            (self.with_axes_resized(1..2, &[self.shape()[1] / group_size, group_size]), [2].into());
        combine(&grouped, members).spread(members, grouped.shape()).reshaped(self.shape())
    }

    #[track_caller]
    fn standardized_in(&self, group_size: usize, axes: Axes, eps: &Tensor) -> Standardized {
        let x = self.widened();
        let pivot = x.pivot(axes).pooled(group_size, Tensor::pivot);
        let shifted = &x - pivot.spread(axes, x.shape());
        // Both sums read the same array, so the pivot adds no pass over it.
        let offset = shifted.averaged(axes).pooled(group_size, Tensor::averaged);
        let variance = shifted.square().averaged(axes).pooled(group_size, Tensor::averaged) - offset.square();
        let (centered, mean) = (shifted - offset.spread(axes, x.shape()), pivot + offset);
        let scale = inverse_root(&(&variance + eps));
        let values = composite!("standardize", (axes, group_size), [x, centered, scale], {
            let scale = scale.spread(axes, x.shape());
            // The closed form needs two sums where the chain rule takes four.
            (centered * &scale).with_grad([x], move |grad, y| {
                let mean = |terms: &Tensor| {
                    let own = terms.summed(axes) * lit(1.0 / y.count(axes));
                    own.pooled(group_size, Tensor::averaged).spread(axes, y.shape())
                };
                [(grad - mean(grad) - y * mean(&(grad * y))) * &scale]
            })
        });
        Standardized { values, mean, variance, scale, axes, group_size }
    }
}

/// NaN if the squares have overflowed, where `rsqrt` would turn every element into a plausible 0. Scaling them first would take
/// another pass over the array.
#[track_caller]
fn inverse_root(mean_square: &Tensor) -> Tensor {
    composite!("inverse_root", (), [mean_square], mean_square.rsqrt().nan_unless(&mean_square.isfinite()))
}
