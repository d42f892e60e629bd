//! Dense layers.

use super::activations::observed;
use super::{for_input, init, optional_for_input};
use crate::module;
use crate::tensor::{Autocast, Tensor, one_op};

module! {
    /// `y = x @ weight.T + bias`
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Linear {
        /// `[outputs, inputs]`
        pub weight: Tensor,
        /// `[outputs]`
        pub bias: Option<Tensor>,
    }
}

impl Linear {
    /// A layer with a bias.
    #[track_caller]
    pub fn new(inputs: usize, outputs: usize) -> Linear {
        let weight = init::for_fan_in([outputs, inputs], inputs);
        Linear { weight, bias: Some(init::for_fan_in(outputs, inputs)) }
    }

    /// The layer without its bias.
    pub fn without_bias(self) -> Linear {
        Linear { bias: None, ..self }
    }

    /// From `[.., inputs]` to `[.., outputs]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let y = one_op!(weight: self.weight, (), [x, weight = self.weight], [bias = self.bias.as_ref()], {
            let x = &Autocast::Half.apply(x);
            x.linear(&for_input("Linear", weight, x), optional_for_input("Linear", bias, x).as_ref())
        });
        observed(&self.weight, x, y)
    }
}
