//! Stochastic gradient descent.

use std::borrow::Cow;

use super::rule::{Layout, Rule, Settings, Step, unpack};
use super::{Optimizer, Schedule};
use crate::tensor::{Tensor, composite};

/// Stochastic gradient descent, with no momentum and no weight decay by default.
pub type Sgd = Optimizer<SgdRule>;

/// The rule of [`Sgd`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SgdRule {
    momentum: f64,
    dampening: f64,
    nesterov: bool,
}

impl Sgd {
    /// Takes a learning rate or a [`Schedule`].
    pub fn new(rate: impl Into<Schedule>) -> Sgd {
        Optimizer::with_rule(SgdRule::default(), rate.into(), 0.0)
    }

    /// How much of the previous direction each step keeps.
    pub fn momentum(mut self, momentum: f64) -> Sgd {
        self.policy.rule.momentum = momentum;
        self
    }

    /// How much of each gradient after the first is left out of the momentum.
    pub fn dampening(mut self, dampening: f64) -> Sgd {
        self.policy.rule.dampening = dampening;
        self
    }

    /// Looks ahead along the momentum.
    pub fn nesterov(mut self, nesterov: bool) -> Sgd {
        self.policy.rule.nesterov = nesterov;
        self
    }
}

impl Rule for SgdRule {
    const STATE: &[&str] = &["momentum_buffer"];

    fn __state_names(&self) -> &'static [&'static str] {
        if self.momentum == 0.0 { &[] } else { Self::STATE }
    }

    fn __state_shape<'a>(&self, _: usize, parameter: Layout<'a>) -> Cow<'a, [usize]> {
        parameter.shape.into()
    }

    fn __form(&self) -> Option<[bool; 2]> {
        Some([self.nesterov, false])
    }

    fn __coefficients(&self, Settings { learning_rate, weight_decay, step }: Settings) -> Vec<f64> {
        vec![-learning_rate, weight_decay, self.momentum, if step == 1 { 1.0 } else { 1.0 - self.dampening }]
    }

    fn update(&self, step: &Step, state: &mut [Tensor]) -> Tensor {
        let &Step { parameter, gradient, coefficients, decays, .. } = step;
        // `a + b * coefficients[index]`
        let add_scaled = |a: &Tensor, b: &Tensor, index: usize| {
            composite!("add_scaled", (index), [a, b, coefficients], {
                a + b * &unpack::<4>(coefficients, a.shape())[index]
            })
        };
        let [minus_rate, decay, momentum] = [0, 1, 2];
        let mut direction = if decays { add_scaled(gradient, parameter, decay) } else { gradient.clone() };
        if let [velocity] = state {
            *velocity = composite!("momentum", (), [velocity, direction, coefficients], {
                let [_, _, momentum, share] = unpack(coefficients, velocity.shape());
                velocity * momentum + direction * share
            });
            direction =
                if self.nesterov { add_scaled(&direction, velocity, momentum) } else { velocity.clone() };
        }
        add_scaled(parameter, &direction, minus_rate)
    }
}
