//! Update rules that users write.

use super::optimizer::{Optimizer, REMAINDER};
use super::rule::{Settings, Update, unpack};
use super::schedule::Schedule;
use crate::module::Structure;
use crate::tensor::{Tensor, require};

/// An update rule of your own. [`Optimizer::custom`] gives it schedules, groups, master weights and checkpoints.
///
/// ```
/// use markstep::optim::{CustomRule, Optimizer, Step};
/// use markstep::prelude::*;
///
/// #[derive(Clone, PartialEq)]
/// struct Adagrad;
///
/// impl CustomRule for Adagrad {
///     const STATE: &[&str] = &["sum"];
///
///     fn update(&self, step: &Step, state: &mut [Tensor]) -> Tensor {
///         state[0] += step.gradient.square();
///         step.parameter - step.gradient * step.learning_rate / (state[0].sqrt() + 1e-10)
///     }
/// }
///
/// let (mut x, mut optimizer) = (Tensor::new(3f32), Optimizer::custom(Adagrad, 0.5));
/// let (_, gradients) = value_and_grad(&mut x, |x| x.square());
/// optimizer.step(&mut x, gradients);
/// assert_eq!(x.item::<f32>()?, 2.5);
/// # Ok::<(), markstep::Error>(())
/// ```
pub trait CustomRule: Clone + PartialEq + Send + Sync + 'static {
    /// The names of the tensors to keep for each parameter. They start as zeros, in at least `f32`.
    const STATE: &[&str];

    /// The shape of the state with this position in [`STATE`](CustomRule::STATE). By default it is the parameter's.
    fn state_shape(&self, _part: usize, parameter: &[usize]) -> Vec<usize> {
        parameter.to_vec()
    }

    /// The new parameter. It also replaces the tensors of `state`, by ones of the same shapes.
    fn update(&self, step: &Step, state: &mut [Tensor]) -> Tensor;
}

/// What a [`CustomRule`] is told of one parameter. The numbers are scalar tensors, so that their changes compile nothing, and all
/// tensors have one dtype of at least `f32`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Step<'a> {
    /// The parameter's name.
    pub name: &'a str,
    /// Its value.
    pub parameter: &'a Tensor,
    /// Its gradient.
    pub gradient: &'a Tensor,
    /// That of its group, at this step.
    pub learning_rate: &'a Tensor,
    /// That of its group. It is for the rule to apply.
    pub weight_decay: &'a Tensor,
    /// How many updates it has had, this one included.
    pub count: &'a Tensor,
}

impl<R: CustomRule> Optimizer<R> {
    /// Takes a learning rate or a [`Schedule`]. There is no weight decay by default.
    ///
    /// # Panics
    /// If a name in the rule's `STATE` is repeated, has a dot, or is `steps` or `remainder`, which checkpoints use.
    #[track_caller]
    pub fn custom(rule: R, rate: impl Into<Schedule>) -> Self {
        for (part, name) in R::STATE.iter().enumerate() {
            let is_free = !(name.contains('.')
                || ["steps", REMAINDER].contains(name)
                || R::STATE[..part].contains(name));
            assert!(
                is_free,
                "Optimizer::custom: the state's name {name:?} is repeated, reserved or has a dot"
            );
        }
        Optimizer::with_rule(rule, rate.into(), 0.0)
    }
}

impl<R: CustomRule> Update for R {
    fn describe(&self, structure: &mut Structure) {
        structure.setting(self.clone());
    }

    fn state_names(&self) -> &'static [&'static str] {
        R::STATE
    }

    fn shape_of_part(&self, _: &str, part: usize, parameter: &[usize]) -> Option<Vec<usize>> {
        Some(self.state_shape(part, parameter))
    }

    fn coefficients(&self, Settings { learning_rate, weight_decay, step }: Settings) -> Vec<f64> {
        vec![learning_rate, weight_decay, step as f64]
    }

    fn update(
        &self,
        name: &str,
        [parameter, gradient, coefficients]: [&Tensor; 3],
        state: &mut [Tensor],
        _: bool,
    ) -> Tensor {
        let [learning_rate, weight_decay, count] = &unpack(coefficients, &[]);
        let step = Step { name, parameter, gradient, learning_rate, weight_decay, count };
        let before = Vec::from_iter(state.iter().chain([parameter]).map(|tensor| tensor.ty().clone()));
        let updated = CustomRule::update(self, &step, state);
        for (new, old) in state.iter().chain([&updated]).zip(before) {
            require!(
                *new.ty() == old,
                [new],
                "step: the rule must keep the type {old} for {name:?} or its state"
            );
        }
        updated
    }
}
