//! Single steps of recurrent layers.

use std::borrow::Cow;

use super::activations::{may_be_observed, observed};
use super::{for_input, init};
use crate::module;
use crate::module::{Module, Path, replaced, tensors_of};
use crate::tensor::{Autocast, Tensor, is_autocasting, require};

/// The hidden state and the cell state.
pub type LstmState = (Tensor, Tensor);

pub trait Cell: Module {
    /// That of its layer.
    const NAME: &str;
    type State: Module + Clone;

    /// The same tensor for each part.
    fn state_of(part: Tensor) -> Self::State;

    /// What a step needs of its input. It can be computed for all steps at once.
    fn project(&self, x: &Tensor) -> Tensor;

    /// The first part of a state is the output.
    fn advance(&self, projected: &Tensor, state: &Self::State) -> Self::State;
}

#[track_caller]
pub fn require_state(layer: &str, state: &impl Module, shape: &[usize]) {
    let parts = tensors_of(state);
    for part in &parts {
        require!(
            part.shape() == shape,
            [part],
            "{layer}: the state must be {}{shape:?}",
            ["", "two "][parts.len() - 1]
        );
    }
}

/// Under autocast a recurrence runs in half precision, its state included.
#[track_caller]
pub fn autocast_inputs<'a, S: Module + Clone>(x: &'a Tensor, state: &'a S) -> (Cow<'a, Tensor>, Cow<'a, S>) {
    if !is_autocasting() {
        return (Cow::Borrowed(x), Cow::Borrowed(state));
    }
    let _site = crate::trace::attribute_to_caller();
    let mut state = state.clone();
    state.visit_mut(&mut Path::default(), &mut |_, part| *part = Autocast::Half.apply(part));
    (Cow::Owned(Autocast::Half.apply(x)), Cow::Owned(state))
}

macro_rules! cells {
    ($($(#[$doc:meta])* $cell:ident: $gates:literal, $state:ty $(, $option:ident)?;)*) => {$(
        module! {
            $(#[$doc])*
            #[derive(Clone, Debug)]
            #[non_exhaustive]
            pub struct $cell {
                #[doc = concat!("`[", $gates, " * hidden, inputs]`")]
                pub weight_ih: Tensor,
                #[doc = concat!("`[", $gates, " * hidden, hidden]`")]
                pub weight_hh: Tensor,
                #[doc = concat!("`[", $gates, " * hidden]`")]
                pub bias_ih: Tensor,
                #[doc = concat!("`[", $gates, " * hidden]`")]
                pub bias_hh: Tensor,
                $($option: bool,)?
            }
        }

        impl $cell {
            /// A cell with `hidden` units.
            #[track_caller]
            pub fn new(inputs: usize, hidden: usize) -> $cell {
                let gates = hidden.saturating_mul($gates);
                $cell {
                    weight_ih: init::for_fan_in([gates, inputs], hidden),
                    weight_hh: init::for_fan_in([gates, hidden], hidden),
                    bias_ih: init::for_fan_in(gates, hidden),
                    bias_hh: init::for_fan_in(gates, hidden),
                    $($option: false,)?
                }
            }

            /// From `[batch, inputs]` and a state whose tensors are `[batch, hidden]` to the next state.
            #[track_caller]
            pub fn forward(&self, x: &Tensor, state: &$state) -> $state {
                let name = stringify!($cell);
                require_state(name, state, &x.ty().with_size(x.axis(name, -1), self.weight_hh.size(1)).shape);
                let _site = crate::trace::attribute_to_caller();
                let (input, state) = autocast_inputs(x, state);
                let next = self.advance(&self.project(&input), &state);
                if !may_be_observed() {
                    return next;
                }
                let mut parts = tensors_of(&next);
                parts[0] = observed(&self.weight_ih, x, parts[0].clone());
                replaced(next, parts)
            }
        }
    )*};
}

cells! {
    /// One step of an LSTM. The gates are stacked as input, forget, cell and output.
    LstmCell: 4, LstmState;
    /// One step of a GRU. The gates are stacked as reset, update and new.
    GruCell: 3, Tensor;
    /// One step of an Elman network, with `tanh`.
    RnnCell: 1, Tensor, uses_relu;
}

#[track_caller]
fn linear<C: Cell>(x: &Tensor, weight: &Tensor, bias: &Tensor) -> Tensor {
    x.linear(&for_input(C::NAME, weight, x), Some(&for_input(C::NAME, bias, x)))
}

impl Cell for LstmCell {
    const NAME: &str = "Lstm";
    type State = LstmState;

    fn state_of(part: Tensor) -> LstmState {
        (part.clone(), part)
    }

    #[track_caller]
    fn project(&self, x: &Tensor) -> Tensor {
        linear::<Self>(x, &self.weight_ih, &(&self.bias_ih + &self.bias_hh))
    }

    #[track_caller]
    fn advance(&self, projected: &Tensor, (hidden, cell): &LstmState) -> LstmState {
        let recurrent = hidden.linear(&for_input(Self::NAME, &self.weight_hh, hidden), None);
        let gates = (projected.widened() + recurrent).chunk(4, -1);
        let next = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
        ((gates[3].sigmoid() * next.tanh()).cast(hidden.dtype()), next.cast(cell.dtype()))
    }
}

impl Cell for GruCell {
    const NAME: &str = "Gru";
    type State = Tensor;

    fn state_of(part: Tensor) -> Tensor {
        part
    }

    #[track_caller]
    fn project(&self, x: &Tensor) -> Tensor {
        linear::<Self>(x, &self.weight_ih, &self.bias_ih)
    }

    #[track_caller]
    fn advance(&self, projected: &Tensor, hidden: &Tensor) -> Tensor {
        let given = projected.widened().chunk(3, -1);
        let own = linear::<Self>(hidden, &self.weight_hh, &self.bias_hh).chunk(3, -1);
        let new = (&given[2] + (&given[0] + &own[0]).sigmoid() * &own[2]).tanh();
        ((hidden - &new) * (&given[1] + &own[1]).sigmoid() + new).cast(hidden.dtype())
    }
}

impl RnnCell {
    /// The cell with `relu` instead.
    pub fn with_relu(self) -> RnnCell {
        RnnCell { uses_relu: true, ..self }
    }
}

impl Cell for RnnCell {
    const NAME: &str = "Rnn";
    type State = Tensor;

    fn state_of(part: Tensor) -> Tensor {
        part
    }

    #[track_caller]
    fn project(&self, x: &Tensor) -> Tensor {
        linear::<Self>(x, &self.weight_ih, &(&self.bias_ih + &self.bias_hh))
    }

    #[track_caller]
    fn advance(&self, projected: &Tensor, hidden: &Tensor) -> Tensor {
        let sum = projected.widened() + hidden.linear(&for_input(Self::NAME, &self.weight_hh, hidden), None);
        if self.uses_relu { sum.relu() } else { sum.tanh() }.cast(hidden.dtype())
    }
}
