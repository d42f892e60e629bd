//! What sets one optimizer apart from another.

use std::borrow::Cow;

use super::group::Names;
use crate::tensor::Tensor;

/// An update rule. [`Optimizer::custom`](super::Optimizer::custom) gives one of your own schedules, groups, master weights and
/// checkpoints.
///
/// ```
/// use markstep::optim::{Optimizer, Rule, Step};
/// use markstep::prelude::*;
///
/// #[derive(Clone, PartialEq)]
/// struct Adagrad;
///
/// impl Rule for Adagrad {
///     const STATE: &[&str] = &["sum"];
///
///     fn update(&self, step: &Step, state: &mut [Tensor]) -> Tensor {
///         state[0] += step.gradient.square();
///         step.parameter - step.gradient * step.learning_rate / (state[0].sqrt() + 1e-10)
///     }
/// }
///
/// let mut x = Tensor::new(3f32);
/// let (_, gradients) = value_and_grad(&mut x, |x| x.square());
/// Optimizer::custom(Adagrad, 0.5).step(&mut x, gradients);
/// assert_eq!(x.item::<f32>()?, 2.5);
/// # Ok::<(), markstep::Error>(())
/// ```
pub trait Rule: Clone + PartialEq + Send + Sync + 'static {
    /// The names of the tensors to keep for each parameter. They start as zeros, in at least `f32`.
    const STATE: &[&str];

    /// The shape of the state with this position in [`STATE`](Rule::STATE). By default it is the parameter's.
    fn state_shape(&self, _part: usize, parameter: &[usize]) -> Vec<usize> {
        parameter.to_vec()
    }

    /// The new parameter. It also replaces the tensors of `state`, by ones of the same shapes.
    fn update(&self, step: &Step, state: &mut [Tensor]) -> Tensor;

    /// As much of `STATE` as the rule's settings need.
    #[doc(hidden)]
    fn __state_names(&self) -> &'static [&'static str] {
        Self::STATE
    }

    /// As `state_shape`, for a rule that needs to know more, or to allocate nothing.
    #[doc(hidden)]
    fn __state_shape<'a>(&self, part: usize, parameter: Layout<'a>) -> Cow<'a, [usize]> {
        self.state_shape(part, parameter.shape).into()
    }

    /// Numbers for `update` that are computed on the host, once for all the parameters that share their settings.
    #[doc(hidden)]
    fn __coefficients(&self, _: Settings) -> Vec<f64> {
        Vec::new()
    }

    /// The settings that decide which ops `update` records, for a rule that reads nothing else but its [`Step`]. A user's rule may
    /// read anything, so it runs at every step.
    #[doc(hidden)]
    fn __form(&self) -> Option<[bool; 2]> {
        None
    }

    /// A setting that is meant for some of the parameters, with its name.
    #[doc(hidden)]
    fn __selection(&self) -> Option<(&'static str, &Names)> {
        None
    }
}

/// What a [`Rule`] is told of one parameter. The numbers are scalar tensors, so that their changes compile nothing, and all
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
    pub(super) layout: Layout<'a>,
    /// A vector of the rule's own coefficients.
    pub(super) coefficients: &'a Tensor,
    /// Whether the weight decay is other than zero.
    pub(super) decays: bool,
}

/// What is known of a parameter without its value.
#[derive(Clone, Copy, Debug)]
pub struct Layout<'a> {
    pub shape: &'a [usize],
    /// How many of its first axes count the members of a stack.
    pub stacked_axes: usize,
    /// Whether it is a convolution's weight.
    pub is_kernel: bool,
    /// Whether the rule's own choice of names has it.
    pub is_selected: bool,
}

/// The numbers that one parameter's update depends on.
#[derive(Clone, Copy)]
pub struct Settings {
    pub learning_rate: f64,
    pub weight_decay: f64,
    /// Counts from 1.
    pub step: u64,
}

/// Each coefficient, repeated to fill `shape`.
pub fn unpack<const N: usize>(coefficients: &Tensor, shape: &[usize]) -> [Tensor; N] {
    std::array::from_fn(|index| coefficients.sliced(0, index, 1, 1).reshaped(&[]).broadcast_to(shape))
}
