//! Reading at positions that a tensor gives.

use super::{Int, Tensor, lit, require};
use crate::ir::{Indexing, Op};
use crate::types::{Axes, DType, Shape, Type};

/// Gathering. An index that is negative or too large is an [`Error::Data`](crate::Error::Data) for all that depends on it.
impl Tensor {
    /// The slices along `axis` at `indices`, whose axes take the place of that one. With axis 0 this is an
    /// embedding lookup.
    #[track_caller]
    pub fn index_select(&self, axis: impl Int, indices: &Tensor) -> Tensor {
        let (x, axis) = self.with_axis("index_select", axis);
        let picked = x.gathered(axis, 0, &indices.indices_below("index_select", x.shape()[axis]));
        if self.rank() == 0 && picked.numel() == 1 { picked.reshaped(&[]) } else { picked }
    }

    /// For axis 1, `result[i][j] = self[i][indices[i][j]]`, and likewise for the others.
    #[track_caller]
    pub fn gather(&self, axis: impl Int, indices: &Tensor) -> Tensor {
        self.gather_as("gather", axis, indices)
    }

    /// As [`gather`](Tensor::gather), under another name in messages.
    #[track_caller]
    pub(crate) fn gather_as(&self, op: &'static str, axis: impl Int, indices: &Tensor) -> Tensor {
        let (x, axis) = self.with_axis(op, axis);
        if indices.numel() == 0 {
            return Tensor::constant(0.0, Type::new(self.dtype(), indices.shape()));
        }
        let positions = x.positions_in(op, axis, indices);
        let last = x.rank() - 1;
        let rows = x.cropped_to(positions.shape(), Some(axis)).movedim(axis, last);
        let picked = rows.gathered(last, last, &positions.movedim(axis, last)).movedim(last, axis);
        picked.reshaped(indices.shape())
    }

    /// Adds an axis of `classes` `f32`s that are 1 at each index and 0 elsewhere.
    #[track_caller]
    pub fn one_hot(&self, classes: usize) -> Tensor {
        let indices = self.indices_below("one_hot", classes);
        let mut shape = Shape::from_slice(self.shape());
        shape.push(classes);
        let last = Axes::from([self.rank()]);
        indices.spread(last, &shape).eq(Tensor::iota(self.rank(), &shape)).cast(DType::F32)
    }

    /// Checks indices for an elementwise gather along `axis`.
    #[track_caller]
    pub(super) fn positions_in(&self, op: &'static str, axis: usize, indices: &Tensor) -> Tensor {
        let (positions, _) = indices.indices_below(op, self.shape()[axis]).with_axis(op, 0);
        let within = |other: usize| other == axis || positions.shape()[other] <= self.shape()[other];
        let fits = positions.rank() == self.rank() && (0..self.rank()).all(within);
        require!(fits, [self, indices], "{op}: the indices may be larger only on axis {axis}");
        positions
    }

    #[track_caller]
    pub(super) fn cropped_to(&self, shape: &[usize], except: Option<usize>) -> Tensor {
        let mut cropped = self.clone();
        for axis in (0..self.rank()).filter(|&axis| Some(axis) != except) {
            cropped = cropped.sliced(axis, 0, shape[axis], 1);
        }
        cropped
    }

    /// The primitive, which clamps its indices.
    #[track_caller]
    pub(crate) fn gathered(&self, axis: usize, batch: usize, indices: &Tensor) -> Tensor {
        Tensor::apply(Op::Gather(Indexing { axis, batch }), &[self, indices])
    }

    /// Where these indices lie in `0..count`.
    #[track_caller]
    pub(crate) fn is_below(&self, count: usize) -> Tensor {
        self.cast(DType::U64).lt(lit(count as f64))
    }
}
