//! What sets one optimizer apart from another.

use crate::module::Structure;
use crate::tensor::Tensor;

/// An update rule, for code that takes any [`Optimizer`](super::Optimizer). For one of your own, implement
/// [`CustomRule`](super::CustomRule).
pub trait Rule: Update {}
impl<T: Update> Rule for T {}

pub trait Update {
    /// Adds the rule's own settings to a description of the optimizer.
    fn describe(&self, structure: &mut Structure);

    /// The names of the tensors kept for each parameter.
    fn state_names(&self) -> &'static [&'static str];

    /// The shape of one of them, unless it is the parameter's.
    fn shape_of_part(&self, _name: &str, _part: usize, _parameter: &[usize]) -> Option<Vec<usize>> {
        None
    }

    /// The numbers that `update` needs.
    fn coefficients(&self, settings: Settings) -> Vec<f64>;

    /// The new parameter, from the old one, its gradient and a vector of those numbers. `decays` says whether its group
    /// has weight decay.
    fn update(&self, name: &str, operands: [&Tensor; 3], state: &mut [Tensor], decays: bool) -> Tensor;
}

/// Each coefficient, repeated to fill `shape`.
pub fn unpack<const N: usize>(coefficients: &Tensor, shape: &[usize]) -> [Tensor; N] {
    std::array::from_fn(|index| coefficients.sliced(0, index, 1, 1).reshaped(&[]).broadcast_to(shape))
}

/// What one parameter's update depends on.
#[derive(Clone, Copy)]
pub struct Settings {
    pub learning_rate: f64,
    pub weight_decay: f64,
    /// Counts from 1.
    pub step: u64,
}
