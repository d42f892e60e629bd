//! Layers of cells that read sequences.

use super::Dropout;
use super::activations::{may_be_observed, observed};
use super::cells::{Cell, GruCell, LstmCell, LstmState, RnnCell, autocast_inputs, require_state};
use crate::func::{scan, scan_reverse};
use crate::ir::Requirement;
use crate::module::{Module, Path, Structure, replaced, tensors_of};
use crate::tensor::{Tensor, lit, require};

#[derive(Clone, Debug)]
struct Layers<C> {
    /// Layer by layer, each forward and then, if bidirectional, in reverse.
    cells: Vec<C>,
    hidden: usize,
    directions: usize,
    dropout: Dropout,
}

impl<C: Cell> Layers<C> {
    #[track_caller]
    fn new(
        cell: fn(usize, usize) -> C,
        [inputs, hidden, layers]: [usize; 3],
        directions: usize,
    ) -> Layers<C> {
        assert!(layers > 0 && hidden > 0, "{}: needs at least one layer and one unit", C::NAME);
        let _site = crate::trace::attribute_to_caller();
        let width = |index: usize| if index < directions { inputs } else { hidden * directions };
        let cells = (0..layers * directions).map(|index| cell(width(index), hidden)).collect();
        Layers { cells, hidden, directions, dropout: Dropout::new(0.0) }
    }

    #[track_caller]
    fn forward(&self, x: &Tensor, lengths: Option<&Tensor>, state: Option<&C::State>) -> (Tensor, C::State) {
        require!(
            x.rank() == 3 && x.size(1) > 0,
            [x],
            "{}: needs [batch, length, inputs] with a length",
            C::NAME
        );
        let shape = [self.cells.len(), x.size(0), self.hidden];
        let state = match state {
            Some(state) => state.clone(),
            None => C::state_of(x.new_zeros(shape)),
        };
        require_state(C::NAME, &state, &shape);
        let (x, state) = autocast_inputs(x, &state);
        let state = state.into_owned();
        let (mut sequence, mut is_within) = (x.transpose(0, 1), None);
        if let Some(lengths) = lengths {
            let fits = lengths.shape() == [x.size(0)] && lengths.dtype().is_integer();
            require!(fits, [x, lengths], "{}: needs an integer length for each sequence", C::NAME);
            let lengths = lengths.checked(C::NAME, Requirement::UpTo { noun: "a length", most: x.size(1) });
            let mask = is_within.insert(Tensor::iota(0, &[x.size(1), 1]).lt(lengths).unsqueeze(-1));
            sequence = mask.if_else(sequence, lit(0));
        }
        let _site = crate::trace::attribute_to_caller();
        let initial = Vec::from_iter(tensors_of(&state).iter().map(|part| part.unbind(0)));
        let mut last = vec![Vec::new(); initial.len()];
        for (depth, layer) in self.cells.chunks(self.directions).enumerate() {
            let input = if depth > 0 { self.dropout.forward(&sequence) } else { sequence };
            let mut outputs = Vec::new();
            for (direction, cell) in layer.iter().enumerate() {
                let own = initial.iter().map(|part| part[depth * self.directions + direction].clone());
                let (start, steps) =
                    (replaced(state.clone(), own), (cell.project(&input), is_within.clone()));
                let advance = |state, (projected, is_within)| step(cell, state, &projected, is_within);
                let (end, steps) = if direction == 0 {
                    scan(&start, &steps, advance)
                } else {
                    scan_reverse(&start, &steps, advance)
                };
                outputs.push(steps);
                last.iter_mut().zip(tensors_of(&end)).for_each(|(all, part)| all.push(part));
            }
            sequence = Tensor::cat(outputs, -1);
        }
        let mut outputs = sequence.transpose(0, 1);
        if may_be_observed() {
            outputs = observed(&tensors_of(&self.cells[0])[0], &x, outputs);
        }
        (outputs, replaced(state, last.into_iter().map(|all| Tensor::stack(all, 0))))
    }
}

/// The next state, and the output. Past a sequence's end, the state waits.
fn step<C: Cell>(
    cell: &C,
    state: C::State,
    projected: &Tensor,
    is_within: Option<Tensor>,
) -> (C::State, Tensor) {
    let Some(is_within) = is_within else {
        let next = cell.advance(projected, &state);
        let output = tensors_of(&next).remove(0);
        return (next, output);
    };
    let old = tensors_of(&state);
    // The gradients of the weights multiply the state of a step that is discarded too.
    let read = old.iter().map(|part| is_within.if_else(part, lit(0)));
    let next = cell.advance(projected, &replaced(state, read));
    let new = tensors_of(&next);
    let kept = new.iter().zip(old).map(|(new, old)| is_within.if_else(new, old));
    (replaced(next, kept), is_within.if_else(&new[0], lit(0)))
}

fn name(field: &str, index: usize, directions: usize) -> String {
    format!("{field}_l{}{}", index / directions, if index % directions == 1 { "_reverse" } else { "" })
}

macro_rules! layers {
    ($($layer:ident($cell:ident, $state:ty) = $torch:literal;)*) => {$(
        #[doc = concat!("PyTorch's `", $torch, "` with `batch_first`, under its names: `weight_ih_l0`, `weight_hh_l0_reverse` and so on.")]
        #[derive(Clone, Debug)]
        pub struct $layer(Layers<$cell>);

        impl $layer {
            /// `layers` layers that read the sequence forward.
            #[track_caller]
            pub fn new(inputs: usize, hidden: usize, layers: usize) -> $layer {
                $layer(Layers::new($cell::new, [inputs, hidden, layers], 1))
            }

            /// `layers` layers that read the sequence in both directions and join the results.
            #[track_caller]
            pub fn bidirectional(inputs: usize, hidden: usize, layers: usize) -> $layer {
                $layer(Layers::new($cell::new, [inputs, hidden, layers], 2))
            }

            /// Applies dropout between the layers in training.
            pub fn with_dropout(self, p: f64) -> $layer {
                $layer(Layers { dropout: Dropout::new(p), ..self.0 })
            }

            /// From `[batch, length, inputs]` to the last layer's outputs, `[batch, length, directions * hidden]`, and the final
            /// state. A state's tensors are `[layers * directions, batch, hidden]`, and start as zeros by default.
            #[track_caller]
            pub fn forward(&self, x: &Tensor, state: Option<&$state>) -> (Tensor, $state) {
                self.0.forward(x, None, state)
            }

            /// As [`forward`](Self::forward), for sequences that end after `lengths`, as if they were packed. What follows an end
            /// is not read, and its outputs are zeros. A length past the end of `x` is an [`Error::Data`](crate::Error::Data).
            #[track_caller]
            pub fn forward_padded(&self, x: &Tensor, lengths: &Tensor, state: Option<&$state>) -> (Tensor, $state) {
                self.0.forward(x, Some(lengths), state)
            }
        }

        impl Module for $layer {
            fn visit(&self, path: &mut Path, visitor: &mut dyn FnMut(&Path, &Tensor)) {
                for (index, cell) in self.0.cells.iter().enumerate() {
                    cell.visit(&mut Path::default(), &mut |field, tensor| {
                        path.enter(name(field.name(), index, self.0.directions), |path| visitor(path, tensor));
                    });
                }
            }

            fn visit_mut(&mut self, path: &mut Path, visitor: &mut dyn FnMut(&Path, &mut Tensor)) {
                for (index, cell) in self.0.cells.iter_mut().enumerate() {
                    cell.visit_mut(&mut Path::default(), &mut |field, tensor| {
                        path.enter(name(field.name(), index, self.0.directions), |path| visitor(path, tensor));
                    });
                }
            }

            fn set_training(&mut self, training: bool) {
                self.0.dropout.set_training(training);
            }

            fn describe(&self, structure: &mut Structure) {
                self.0.cells.describe(structure);
                self.0.directions.describe(structure);
                self.0.dropout.describe(structure);
            }
        }
    )*};
}

layers! {
    Lstm(LstmCell, LstmState) = "LSTM";
    Gru(GruCell, Tensor) = "GRU";
    Rnn(RnnCell, Tensor) = "RNN";
}

impl Rnn {
    /// The layers with `relu` in place of `tanh`.
    pub fn with_relu(self) -> Rnn {
        Rnn(Layers { cells: self.0.cells.into_iter().map(RnnCell::with_relu).collect(), ..self.0 })
    }
}
