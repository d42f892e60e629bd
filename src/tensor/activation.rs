//! Activation functions.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::{Autocast, Int, Tensor, composite, lit, require};
use crate::ir::Reduction;
use crate::types::Axes;

/// Activations.
impl Tensor {
    /// `max(x, 0)`. The gradient at 0 is 0.
    #[track_caller]
    pub fn relu(&self) -> Tensor {
        // Reading the mask off the result spares the backward pass a second stored tensor.
        composite!("relu", (), [x = self], {
            x.maximum(lit(0)).with_rule(&[x], |grad, y| vec![Some(y.le(lit(0)).if_else(lit(0), grad))])
        })
    }

    /// `x` where it is positive, and `slope * x` elsewhere.
    #[track_caller]
    pub fn leaky_relu(&self, slope: f64) -> Tensor {
        self.gt(lit(0)).if_else(self, self * slope)
    }

    /// `x` where it is positive, and `alpha * (e^x - 1)` elsewhere.
    #[track_caller]
    pub fn elu(&self, alpha: f64) -> Tensor {
        self.rounded_once(|x| x.le(lit(0)).if_else(x.clamp_max(lit(0)).expm1() * alpha, x))
    }

    /// `1 / (1 + e^-x)`
    #[track_caller]
    pub fn sigmoid(&self) -> Tensor {
        composite!("sigmoid", (), [x = self], {
            x.rounded_once(|x| {
                ((-x).exp() + lit(1)).reciprocal().with_grad([x], |grad, y| [grad * y * (-y + lit(1))])
            })
        })
    }

    /// `log(sigmoid(x))`, without overflow.
    #[track_caller]
    pub fn log_sigmoid(&self) -> Tensor {
        composite!("log_sigmoid", (), [x = self], {
            x.rounded_once(|x| {
                let (y, negated) = (x.minimum(lit(0)) - (-x.abs()).exp().log1p(), -x);
                y.with_grad([x], move |grad, _| [grad * negated.sigmoid()])
            })
        })
    }

    /// `x * sigmoid(x)`
    #[track_caller]
    pub fn silu(&self) -> Tensor {
        composite!("silu", (), [x = self], {
            x.rounded_once(|x| {
                let (gate, input) = (x.sigmoid(), x.clone());
                // By the chain rule, `grad * x` could overflow before it meets a saturated gate's derivative.
                (x * &gate)
                    .with_grad([x], move |grad, _| [grad * (&gate * (&input * (-&gate + lit(1)) + lit(1)))])
            })
        })
    }

    /// `x / 6 + 1 / 2`, kept between 0 and 1.
    #[track_caller]
    pub fn hardsigmoid(&self) -> Tensor {
        composite!("hardsigmoid", (), [x = self], {
            x.rounded_once(|x| {
                x.le(lit(-3)).if_else(lit(0), x.ge(lit(3)).if_else(lit(1), (x + lit(3)) / lit(6)))
            })
        })
    }

    /// `x * hardsigmoid(x)`
    #[track_caller]
    pub fn hardswish(&self) -> Tensor {
        composite!("hardswish", (), [x = self], x.rounded_once(|x| x * x.hardsigmoid()))
    }

    /// The first half of `axis`, times the sigmoid of the second.
    #[track_caller]
    pub fn glu(&self, axis: impl Int) -> Tensor {
        let axis = self.axis("glu", axis);
        let len = self.shape()[axis];
        require!(len.is_multiple_of(2), [self], "glu: axis {axis} must have an even size");
        self.rounded_once(|x| x.sliced(axis, 0, len / 2, 1) * x.sliced(axis, len / 2, len / 2, 1).sigmoid())
    }

    /// `log(1 + e^(beta * x)) / beta`, or `x` where `beta * x` is above `threshold`. PyTorch's defaults are 1
    /// and 20.
    #[track_caller]
    pub fn softplus(&self, beta: f64, threshold: f64) -> Tensor {
        if let Some([x]) = Autocast::F32.cast([self]) {
            return x.softplus(beta, threshold);
        }
        self.rounded_once(|x| {
            let scaled = x * beta;
            scaled.gt(threshold).if_else(x, -(-&scaled).log_sigmoid() / beta)
        })
    }

    /// The Gaussian error linear unit.
    #[track_caller]
    pub fn gelu(&self) -> Tensor {
        self.rounded_once(|x| x * lit(0.5) * ((x * lit(FRAC_1_SQRT_2)).erf() + lit(1)))
    }

    /// GELU by the tanh approximation, as in GPT-2.
    #[track_caller]
    pub fn gelu_tanh(&self) -> Tensor {
        const SCALE: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
        const CUBIC: f64 = 0.044715 * SCALE;
        self.rounded_once(|x| {
            let tanh = (x * (x.square() * lit(CUBIC) + lit(SCALE))).tanh();
            // As an operand, the costly part is kept for the backward pass.
            composite!("gelu_tanh", (), [x, tanh], {
                let (gate, input, tanh) = (tanh * lit(0.5) + lit(0.5), x.clone(), tanh.clone());
                (x * &gate).with_grad([x], move |grad, _| {
                    let inner = input.square() * lit(1.5 * CUBIC) + lit(0.5 * SCALE);
                    [grad * (&input * (-tanh.square() + lit(1)) * inner + &gate)]
                })
            })
        })
    }

    /// `e^x`, scaled to sum to 1 along `axis`.
    #[track_caller]
    pub fn softmax(&self, axis: impl Int) -> Tensor {
        if let Some([x]) = Autocast::F32.cast([self]) {
            return x.softmax(axis);
        }
        let axis = self.softmax_axis("softmax", axis);
        composite!("softmax", (axis), [x = self], {
            x.rounded_once(|x| {
                let powers = x.below_peak(axis).exp();
                let y = &powers * powers.summed(axis).reciprocal().spread(axis, x.shape());
                y.with_grad([x], move |g, y| [y * (g - (g * y).summed(axis).spread(axis, y.shape()))])
            })
        })
    }

    /// The logarithm of [`softmax`](Tensor::softmax), without overflow.
    #[track_caller]
    pub fn log_softmax(&self, axis: impl Int) -> Tensor {
        if let Some([x]) = Autocast::F32.cast([self]) {
            return x.log_softmax(axis);
        }
        let axis = self.softmax_axis("log_softmax", axis);
        composite!("log_softmax", (axis), [x = self], {
            x.rounded_once(|x| {
                let shifted = x.below_peak(axis);
                let y = &shifted - shifted.exp().summed(axis).log().spread(axis, x.shape());
                y.with_grad([x], move |grad, y| [grad - y.exp() * grad.summed(axis).spread(axis, y.shape())])
            })
        })
    }

    /// A scalar has no axis, but may be named one.
    #[track_caller]
    fn softmax_axis(&self, op: &str, axis: impl Int) -> Axes {
        self.require_float(op);
        self.axis_set(op, &[axis.get()]).iter().filter(|&axis| axis < self.rank()).collect()
    }

    fn below_peak(&self, axis: Axes) -> Tensor {
        self - self.reduced(Reduction::Max, axis).spread(axis, self.shape())
    }
}
