//! Adam (Kingma and Ba, 2015), and AdamW (Loshchilov and Hutter, 2019).

use std::borrow::Cow;

use super::rule::{Layout, Rule, Settings, Step, unpack};
use super::{Optimizer, Schedule};
use crate::tensor::{Tensor, composite};

/// Adam, with betas 0.9 and 0.999, epsilon 1e-8 and no weight decay.
pub type Adam = Optimizer<AdamRule>;

/// Adam with decoupled weight decay, 0.01 by default.
pub type AdamW = Optimizer<AdamRule<true>>;

/// The rule of [`Adam`], or with `DECOUPLED` of [`AdamW`].
#[derive(Clone, Debug, PartialEq)]
pub struct AdamRule<const DECOUPLED: bool = false> {
    pub(super) betas: (f64, f64),
    pub(super) eps: f64,
}

impl<const DECOUPLED: bool> Optimizer<AdamRule<DECOUPLED>> {
    /// Takes a learning rate or a [`Schedule`].
    pub fn new(rate: impl Into<Schedule>) -> Self {
        let weight_decay = if DECOUPLED { 0.01 } else { 0.0 };
        Optimizer::with_rule(AdamRule { betas: (0.9, 0.999), eps: 1e-8 }, rate.into(), weight_decay)
    }

    /// How slowly the averages of the gradient and of its square move.
    #[track_caller]
    pub fn betas(mut self, first: f64, second: f64) -> Self {
        assert!(
            [first, second].iter().all(|beta| (0.0..1.0).contains(beta)),
            "Adam: betas must be in [0, 1), got {first} and {second}"
        );
        self.policy.rule.betas = (first, second);
        self
    }

    /// Added to the denominator.
    pub fn eps(mut self, eps: f64) -> Self {
        self.policy.rule.eps = eps;
        self
    }
}

impl<const DECOUPLED: bool> Rule for AdamRule<DECOUPLED> {
    const STATE: &[&str] = &["exp_avg", "exp_avg_sq"];

    fn __state_shape<'a>(&self, _: usize, parameter: Layout<'a>) -> Cow<'a, [usize]> {
        parameter.shape.into()
    }

    fn __form(&self) -> Option<[bool; 2]> {
        Some([false; 2])
    }

    fn __coefficients(&self, Settings { learning_rate, weight_decay, step }: Settings) -> Vec<f64> {
        let (first, second) = self.betas;
        let decay = if DECOUPLED { 1.0 - learning_rate * weight_decay } else { weight_decay };
        // Both bias corrections fold into the step size and epsilon, which saves two passes on the device.
        let correction = (1.0 - second.powf(step as f64)).sqrt();
        let step_size = learning_rate * correction / (1.0 - first.powf(step as f64));
        vec![first, 1.0 - first, second, 1.0 - second, decay, step_size, self.eps * correction]
    }

    fn update(&self, step: &Step, state: &mut [Tensor]) -> Tensor {
        let &Step { parameter, gradient, coefficients, decays, .. } = step;
        let [mean, square] = state else { unreachable!("there are two names") };
        let mut gradient = gradient.clone();
        if decays && !DECOUPLED {
            gradient = composite!("weight_decay", (), [gradient, parameter, coefficients], {
                let [_, _, _, _, decay] = unpack(coefficients, parameter.shape());
                gradient + parameter * decay
            });
        }
        *mean = composite!("adam_mean", (), [mean, gradient, coefficients], {
            let [kept, added] = unpack(coefficients, mean.shape());
            mean * kept + gradient * added
        });
        *square = composite!("adam_square", (), [square, gradient, coefficients], {
            let [_, _, kept, added] = unpack(coefficients, square.shape());
            // In this order, the product overflows only if the average does.
            square * kept + gradient * added * gradient
        });
        let shrinks = decays && DECOUPLED;
        composite!("adam_step", (shrinks), [parameter, mean, square, coefficients], {
            let [_, _, _, _, decay, step_size, eps] = unpack(coefficients, parameter.shape());
            let change = mean * step_size / (square.sqrt() + eps);
            if shrinks { parameter * decay - change } else { parameter - change }
        })
    }
}
