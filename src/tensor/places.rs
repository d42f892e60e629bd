//! The places that tensors name together, as in Python's `x[a, b]`: reading them, and writing to them.

use std::borrow::Borrow;

use super::operand::{Value, broadcast_shapes};
use super::{Autocast, Operand, Tensor, composite, lit, require};
use crate::ir::{Function, Op, Requirement};
use crate::types::{Axes, DType, Type};

/// Row-major positions in some neighbouring axes of an array.
struct Places {
    positions: Tensor,
    /// How many axes those are.
    axes: usize,
}

impl Places {
    /// The `indices` are for the first of `sizes`. An integer tensor takes one axis, and a mask as many as it has.
    #[track_caller]
    fn of(op: &'static str, indices: &[&Tensor], sizes: &[usize]) -> Places {
        let mut positions: Option<Tensor> = None;
        let mut axes = 0;
        for index in indices {
            let own = sizes.get(axes..axes + index.indexed_axes());
            require!(own.is_some(), [index], "{op}: needs an axis for each index, but has only {sizes:?}");
            let own = own.unwrap_or_default();
            let inner = if index.dtype() == DType::Bool {
                require!(
                    index.shape() == own,
                    [index],
                    "{op}: a mask must have the sizes {own:?} of its axes"
                );
                index.true_positions(op)
            } else {
                let size = own[0];
                index
                    .as_indices(op)
                    .checked(op, Requirement::SignedIndex { size })
                    .counted_from_the_start(size)
            };
            positions = Some(match positions {
                Some(outer) => {
                    let fits = broadcast_shapes(outer.shape(), inner.shape()).is_some();
                    require!(fits, [outer, inner], "{op}: the indices must broadcast together");
                    outer * lit(own.iter().product::<usize>() as f64) + inner
                }
                None => inner,
            });
            axes += own.len();
        }
        Places {
            positions: positions.unwrap_or_else(|| Tensor::constant(0.0, Type::scalar(DType::I64))),
            axes,
        }
    }
}

/// Writing at the places that tensors name.
impl Tensor {
    /// Python's `x[a, b] = values`, or with `accumulate` a sum, for tensors that index the first axes as those of [`i`](Tensor::i) do.
    /// Repeated places are as for [`scatter`](Tensor::scatter). One value for all of a single mask's places waits for no count.
    #[track_caller]
    pub fn index_put(
        &self,
        indices: impl IntoIterator<Item = impl Borrow<Tensor>>,
        values: impl Operand,
        accumulate: bool,
    ) -> Tensor {
        if let Value::Tensor(values) = values.value()
            && let Some([x, values]) = Autocast::Widest.cast([self, values])
        {
            return x.index_put(indices, &values, accumulate);
        }
        let values = match values.value() {
            Value::Tensor(values) => values.cast(self.dtype()),
            number => self.number("index_put", number),
        };
        let indices = Vec::from_iter(indices);
        let indices = Vec::from_iter(indices.iter().map(Borrow::<Tensor>::borrow));
        if let [mask] = indices[..]
            && mask.dtype() == DType::Bool
            && let Some(rest) = self.shape().strip_prefix(mask.shape())
            && values.broadcasts_to(rest)
        {
            let mask = mask.spread(Axes::all(mask.rank()).complement(self.rank()), self.shape());
            return mask.if_else(if accumulate { self + values } else { values }, self);
        }
        let Places { positions, axes } = Places::of("index_put", &indices, self.shape());
        let shape = [positions.shape(), &self.shape()[axes..]].concat();
        require!(values.broadcasts_to(&shape), [values], "index_put: the values must broadcast to {shape:?}");
        let rows = self.with_axes_resized(0..axes, &[self.shape()[..axes].iter().product()]);
        let values = values.broadcast_to(&shape).with_axes_resized(0..positions.rank(), &[positions.numel()]);
        let positions = positions.reshaped(&[positions.numel()]);
        let written = if accumulate {
            let dtype = if self.dtype() == DType::Bool { DType::I64 } else { self.dtype() };
            rows.cast(dtype).added_at(0, &positions, &values.cast(dtype)).cast(self.dtype())
        } else {
            composite!(Function::PUT_ROWS, (), [rows, positions, values], rows.with_rows(positions, values))
        };
        written.reshaped(self.shape())
    }

    /// The body of [`Function::PUT_ROWS`].
    fn with_rows(&self, positions: &Tensor, values: &Tensor) -> Tensor {
        if values.numel() == 0 || self.numel() == 0 {
            // The values still have a gradient.
            return self.added_at(0, positions, values);
        }
        if positions.numel() == 1 {
            // This touches only that row, as a loop that fills an array needs.
            return Tensor::apply(Op::DynamicUpdate(0), &[self, values, &positions.reshaped(&[])]);
        }
        let writers = Tensor::arange(self.size(0)).last_writers(positions);
        let is_kept = writers.lt(lit(0)).spread(Axes::from([0]).complement(self.rank()), self.shape());
        is_kept.if_else(self, values.rows_at(&writers))
    }

    /// How many axes of an array this tensor takes, as an index.
    pub(super) fn indexed_axes(&self) -> usize {
        if self.dtype() == DType::Bool { self.rank() } else { 1 }
    }

    /// What lies at the places that `indices` name, each with the first of its axes. The axes of the places stand where those were if
    /// they are neighbours, and otherwise first.
    #[track_caller]
    pub(super) fn at_places(&self, indices: &[(usize, &Tensor)]) -> Tensor {
        let chosen =
            Axes::from_iter(indices.iter().flat_map(|&(axis, index)| axis..axis + index.indexed_axes()));
        let are_neighbours = indices.windows(2).all(|pair| pair[0].0 + pair[0].1.indexed_axes() == pair[1].0);
        let (x, first) = match are_neighbours {
            true => (self.clone(), indices[0].0),
            false => (self.transposed(chosen.then(chosen.complement(self.rank()))), 0),
        };
        let indices = Vec::from_iter(indices.iter().map(|&(_, index)| index));
        let Places { positions, axes } = Places::of("index", &indices, &x.shape()[first..]);
        let merged = first..first + axes;
        x.with_axes_resized(merged.clone(), &[x.shape()[merged].iter().product()])
            .gathered(first, 0, &positions)
    }
}
