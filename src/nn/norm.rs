//! Normalisation layers.

use super::activations::observed;
use super::{Frozen, Training, for_input};
use crate::module;
use crate::tensor::{Autocast, Ints, Tensor, lit, one_op, require};
use crate::trace;
use crate::types::Axes;

module! {
    /// Normalises the last axes, then scales and shifts them.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct LayerNorm {
        /// The scale, in the shape of the normalised axes.
        pub weight: Tensor,
        /// The shift.
        pub bias: Option<Tensor>,
        /// Added to the variance; 1e-5 at first.
        pub eps: f64,
    }

    /// Divides the last axes by their root mean square, then scales them.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct RmsNorm {
        /// The scale, in the shape of the normalised axes.
        pub weight: Tensor,
        /// Added to the mean square; `f32::EPSILON` at first.
        pub eps: f64,
    }

    /// Normalises groups of channels, then scales and shifts each channel.
    #[derive(Clone, Debug)]
    pub struct GroupNorm {
        /// `[channels]`
        pub weight: Tensor,
        /// `[channels]`
        pub bias: Tensor,
        /// Added to the variance; 1e-5 at first.
        pub eps: f64,
        groups: usize,
    }

    /// Normalises each channel over the batch and the spatial axes: PyTorch's `BatchNorm1d`, `2d` and `3d`.
    #[derive(Clone, Debug)]
    pub struct BatchNorm {
        /// `[channels]`
        pub weight: Tensor,
        /// `[channels]`
        pub bias: Tensor,
        /// The mean that evaluation uses.
        pub running_mean: Frozen<Tensor>,
        /// The variance that evaluation uses.
        pub running_var: Frozen<Tensor>,
        /// How many batches those have seen, as an `i64`.
        pub num_batches_tracked: Frozen<Tensor>,
        /// The weight of each new batch in the running statistics; 0.1 at first.
        pub momentum: f64,
        /// Added to the variance; 1e-5 at first.
        pub eps: f64,
        training: Training,
    }
}

macro_rules! with_eps {
    ($($layer:ident),*) => {$(
        impl $layer {
            /// The layer with another `eps`.
            pub fn with_eps(self, eps: f64) -> $layer {
                $layer { eps, ..self }
            }
        }
    )*};
}
with_eps!(LayerNorm, RmsNorm, GroupNorm, BatchNorm);

impl LayerNorm {
    /// For last axes of this shape.
    #[track_caller]
    pub fn new(shape: impl Ints) -> LayerNorm {
        let weight = Tensor::ones(shape);
        LayerNorm { bias: Some(weight.zeros_like()), weight, eps: 1e-5 }
    }

    /// The layer without its bias.
    pub fn without_bias(self) -> LayerNorm {
        LayerNorm { bias: None, ..self }
    }

    /// Keeps the shape.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let y =
            one_op!((), [x, weight = self.weight, eps = x.setting(self.eps)], [bias = self.bias.as_ref()], {
                let x = &Autocast::F32.apply(x);
                let wide = x.widened();
                let mut y =
                    wide.layer_normalized(weight.shape(), eps) * for_input("LayerNorm", weight, &wide);
                if let Some(bias) = bias {
                    y += for_input("LayerNorm", bias, &wide);
                }
                y.cast(x.dtype())
            });
        observed(&self.weight, x, y)
    }
}

impl RmsNorm {
    /// For last axes of this shape.
    #[track_caller]
    pub fn new(shape: impl Ints) -> RmsNorm {
        RmsNorm { weight: Tensor::ones(shape), eps: f32::EPSILON.into() }
    }

    /// Keeps the shape.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let y = one_op!((), [x, weight = self.weight, eps = x.setting(self.eps)], [], {
            let x = &Autocast::F32.apply(x);
            let wide = x.widened();
            (wide.rms_normalized(weight.shape(), eps) * for_input("RmsNorm", weight, &wide)).cast(x.dtype())
        });
        observed(&self.weight, x, y)
    }
}

impl GroupNorm {
    /// `groups` must divide `channels`.
    #[track_caller]
    pub fn new(groups: usize, channels: usize) -> GroupNorm {
        assert!(
            groups > 0 && channels.is_multiple_of(groups),
            "GroupNorm: {channels} channels do not divide into {groups} groups"
        );
        GroupNorm { weight: Tensor::ones(channels), bias: Tensor::zeros(channels), eps: 1e-5, groups }
    }

    /// For `[batch, channels, ..]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let y = one_op!(
            (self.groups),
            [x, weight = self.weight, bias = self.bias, eps = x.setting(self.eps)],
            [],
            {
                let x = &Autocast::F32.apply(x);
                let wide = x.widened();
                let weight = for_channels("GroupNorm", weight, &wide).broadcast_to(&x.shape()[..2]);
                let bias = for_channels("GroupNorm", bias, &wide).broadcast_to(&x.shape()[..2]);
                wide.standardized_in_groups(self.groups, eps).affine([&wide, &weight, &bias]).cast(x.dtype())
            }
        );
        observed(&self.weight, x, y)
    }
}

impl BatchNorm {
    /// Starts in training.
    #[track_caller]
    pub fn new(channels: usize) -> BatchNorm {
        BatchNorm {
            weight: Tensor::ones(channels),
            bias: Tensor::zeros(channels),
            running_mean: Frozen(Tensor::zeros(channels)),
            running_var: Frozen(Tensor::ones(channels)),
            num_batches_tracked: Frozen(Tensor::new(0i64)),
            momentum: 0.1,
            eps: 1e-5,
            training: Training(true),
        }
    }

    /// For `[batch, channels, ..]`. In training it uses the batch's statistics and updates the running ones.
    #[track_caller]
    pub fn forward(&mut self, x: &Tensor) -> Tensor {
        if self.training.0 {
            let y = self.normalize_batch(x);
            return observed(&self.weight, x, y);
        }
        let BatchNorm { weight, bias, running_mean: Frozen(mean), running_var: Frozen(variance), .. } =
            &*self;
        let y = one_op!((), [x, weight, bias, mean, variance, eps = x.setting(self.eps)], [], {
            let wide = x.widened();
            let weight = per_channel("BatchNorm", weight, &wide);
            let bias = per_channel("BatchNorm", bias, &wide);
            let scale = (variance.cast(wide.dtype()) + eps).rsqrt();
            let normalized = (&wide - per_channel("BatchNorm", &mean.cast(wide.dtype()), &wide))
                * per_channel("BatchNorm", &scale, &wide);
            (normalized * weight + bias).cast(x.dtype())
        });
        observed(&self.weight, x, y)
    }

    #[track_caller]
    fn normalize_batch(&mut self, x: &Tensor) -> Tensor {
        let BatchNorm { weight, bias, running_mean: Frozen(mean), running_var: Frozen(variance), .. } =
            &*self;
        let batches = &self.num_batches_tracked.0;
        let eps = x.setting(self.eps);
        let kept = x.setting(1.0 - self.momentum);
        let added = x.setting(self.momentum);
        let [y, mean, variance, batches] =
            one_op!((), [x, weight, bias, mean, variance, batches, eps, kept, added], [], {
                let wide = &x.widened();
                let weight = for_channels("BatchNorm", weight, wide);
                let bias = for_channels("BatchNorm", bias, wide);
                let axes = Axes::from([1]).complement(x.rank());
                let count = x.count(axes);
                require!(
                    count != 1.0,
                    [wide],
                    "BatchNorm: training needs more than one value for each channel"
                );
                let batch = wide.standardized(axes, eps);
                let blend = |running: &Tensor, observed: Tensor| {
                    running.rounded_once(|old| old * kept + observed * added)
                };
                let [mean, variance] = if count > 0.0 {
                    let unbiased = batch.variance.detach() * lit(count / (count - 1.0));
                    [blend(mean, batch.mean.detach()), blend(variance, unbiased)]
                } else {
                    [mean.clone(), variance.clone()]
                };
                let batches = batches + lit(1);
                [batch.affine([wide, &weight, &bias]).cast(x.dtype()), mean, variance, batches]
            });
        if trace::checks_nan() {
            let old = [&self.running_mean.0, &self.running_var.0, &self.num_batches_tracked.0];
            trace::note_update([&mean, &variance, &batches].map(Tensor::handle), old.map(Tensor::handle));
        }
        self.running_mean.0 = mean;
        self.running_var.0 = variance;
        self.num_batches_tracked.0 = batches;
        y
    }
}

/// A vector repeated along every axis of `x` but the channels.
#[track_caller]
fn per_channel(layer: &str, vector: &Tensor, x: &Tensor) -> Tensor {
    for_channels(layer, vector, x).spread(Axes::from([1]).complement(x.rank()), x.shape())
}

/// A vector with an element for each channel of `x`, in its dtype.
#[track_caller]
fn for_channels(layer: &str, vector: &Tensor, x: &Tensor) -> Tensor {
    let fits = x.rank() >= 2 && vector.shape() == [x.shape()[1]];
    require!(fits, [x, vector], "{layer}: axis 1 of the input must match the layer's channels");
    for_input(layer, vector, x)
}
