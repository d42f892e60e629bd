//! Ops that rearrange one tensor's elements.

use super::arguments::sizes;
use super::operand::broadcast_shapes;
use super::{Int, Ints, ReduceAxes, Tensor, require};
use crate::ir::Op;
use crate::types::{Axes, MAX_RANK, Shape, Type, are_distinct};

/// Shape ops.
impl Tensor {
    /// The same elements in another shape. One size may be -1, to be worked out.
    #[track_caller]
    pub fn reshape(&self, shape: impl Ints) -> Tensor {
        let mut listed = shape.list();
        if let Some(unknown) = listed.iter().position(|&size| size == -1) {
            let others = listed.iter().fold(-1i64, |product, &size| product.saturating_mul(size));
            let divides = others > 0 && self.numel() as i64 % others == 0;
            assert!(divides, "reshape: cannot work out the -1 in {listed:?} for {}", self.ty());
            listed[unknown] = self.numel() as i64 / others;
        }
        self.reshaped(&sizes("reshape", &listed))
    }

    /// Merges the axes from `first` to `last`, inclusive.
    #[track_caller]
    pub fn flatten(&self, first: impl Int, last: impl Int) -> Tensor {
        let (x, first) = self.with_axis("flatten", first);
        let last = x.axis("flatten", last);
        assert!(first <= last, "flatten: axis {first} comes after axis {last} of {}", self.ty());
        x.with_axes_resized(first..last + 1, &[x.shape()[first..=last].iter().product()])
    }

    /// Splits one axis into several. One of `sizes` may be -1.
    #[track_caller]
    pub fn unflatten(&self, axis: impl Int, sizes: impl Ints) -> Tensor {
        let axis = self.axis("unflatten", axis);
        let mut shape: Vec<i64> = self.shape().iter().map(|&size| size as i64).collect();
        shape.splice(axis..=axis, sizes.list());
        self.reshape(shape)
    }

    /// Removes those of `axes` that have size 1. Pass `..` for all axes.
    #[track_caller]
    pub fn squeeze(&self, axes: impl ReduceAxes) -> Tensor {
        let (axes, keep) = self.reduced_axes("squeeze", &axes);
        assert!(!keep, "squeeze: Keep is for reductions; name the axes to remove without it");
        let kept = (0..self.rank()).filter(|&axis| !axes.contains(axis) || self.shape()[axis] != 1);
        self.reshaped(&kept.collect::<Axes>().sizes(self.shape()))
    }

    /// Inserts an axis of size 1.
    #[track_caller]
    pub fn unsqueeze(&self, axis: impl Int) -> Tensor {
        let axis = self.axis_among("unsqueeze", axis, self.rank() + 1);
        self.with_axes_resized(axis..axis, &[1])
    }

    /// Axis `i` of the result is axis `order[i]` of this tensor.
    #[track_caller]
    pub fn permute(&self, order: impl Ints) -> Tensor {
        let (listed, mut axes) = (order.list(), Shape::new());
        for &axis in &listed {
            axes.push(self.axis("permute", axis));
        }
        let is_permutation = axes.len() == self.rank() && are_distinct(axes.iter().copied(), MAX_RANK);
        assert!(is_permutation, "permute: {listed:?} must list each axis of {} once", self.ty());
        self.transposed(axes.into_iter().collect())
    }

    /// Swaps two axes.
    #[track_caller]
    pub fn transpose(&self, a: impl Int, b: impl Int) -> Tensor {
        let count = self.rank().max(1);
        let (a, b) = (self.axis_among("transpose", a, count), self.axis_among("transpose", b, count));
        let mut order: Shape = (0..count).collect();
        order.swap(a, b);
        self.transposed(order.into_iter().collect())
    }

    /// Swaps the last two axes.
    #[track_caller]
    pub fn t(&self) -> Tensor {
        if self.rank() < 2 { self.clone() } else { self.transpose(-2, -1) }
    }

    /// Moves one axis to a new place, keeping the order of the others.
    #[track_caller]
    pub fn movedim(&self, from: impl Int, to: impl Int) -> Tensor {
        let (from, to) = (self.axis("movedim", from), self.axis("movedim", to));
        let mut order: Shape = (0..self.rank()).filter(|&axis| axis != from).collect();
        order.insert(to, from);
        self.transposed(order.into_iter().collect())
    }

    /// Broadcasts to `shape` without storing the copies, unless the result is still in use at `mark_step`.
    /// A size of -1 keeps the present one.
    #[track_caller]
    pub fn expand(&self, shape: impl Ints) -> Tensor {
        let mut listed = shape.list();
        for (size, &present) in listed.iter_mut().rev().zip(self.shape().iter().rev()) {
            *size = if *size == -1 { present as i64 } else { *size };
        }
        let shape = sizes("expand", &listed);
        assert!(self.broadcasts_to(&shape), "expand: {} does not broadcast to {shape:?}", self.ty());
        self.broadcast_to(&shape)
    }

    /// Tiles the tensor `counts[i]` times along axis `i`. Extra counts add leading axes.
    #[track_caller]
    pub fn repeat(&self, counts: impl Ints) -> Tensor {
        let counts = sizes("repeat", &counts.list());
        let fits = counts.len() >= self.rank();
        assert!(fits, "repeat: {counts:?} needs a count for each axis of {}", self.ty());
        let mut tiled = self.with_axes_resized(0..0, &vec![1; counts.len() - self.rank()]);
        for (axis, &count) in counts.iter().enumerate() {
            tiled = tiled.repeat_along(axis, axis, count);
        }
        tiled
    }

    /// Broadcasts along a new axis at `position`, next to `axis`, and merges the two.
    #[track_caller]
    pub(super) fn repeat_along(&self, axis: usize, position: usize, count: usize) -> Tensor {
        if count == 1 {
            return self.clone();
        }
        let mut shape = Shape::from_slice(self.shape());
        shape.insert(position, count);
        self.spread([position].into(), &shape).flatten(axis, axis + 1)
    }

    /// Reverses the order along `axes`.
    #[track_caller]
    pub fn flip(&self, axes: impl Ints) -> Tensor {
        Tensor::apply(Op::Reverse(self.axis_set("flip", &axes.list())), &[self])
    }

    /// Moves elements `shift` places along `axis`, wrapping around.
    #[track_caller]
    pub fn roll(&self, shift: impl Int, axis: impl Int) -> Tensor {
        let (x, axis) = self.with_axis("roll", axis);
        let size = x.shape()[axis];
        let start = size as i64 - shift.get().rem_euclid(size.max(1) as i64);
        Tensor::cat([&x, &x], axis).window(axis, start as usize, size).reshaped(self.shape())
    }

    /// Zeroes what lies above a diagonal of the last two axes. 0 is the main diagonal, and 1 the next above.
    #[track_caller]
    pub fn tril(&self, diagonal: impl Int) -> Tensor {
        self.diagonal_numbers("tril").le(diagonal.get()).if_else(self, self.filled(0.0))
    }

    /// Zeroes what lies below a diagonal of the last two axes.
    #[track_caller]
    pub fn triu(&self, diagonal: impl Int) -> Tensor {
        self.diagonal_numbers("triu").ge(diagonal.get()).if_else(self, self.filled(0.0))
    }

    #[track_caller]
    fn diagonal_numbers(&self, op: &str) -> Tensor {
        require!(self.rank() >= 2, [self], "{op}: needs at least two axes");
        let matrix = &self.shape()[self.rank() - 2..];
        Tensor::iota(1, matrix) - Tensor::iota(0, matrix)
    }

    /// The main diagonal of the last two axes.
    #[track_caller]
    pub fn diagonal(&self) -> Tensor {
        require!(self.rank() >= 2, [self], "diagonal: needs at least two axes");
        let rows = self.rank() - 2;
        let square = self.sliced(rows, 0, self.size(-2).min(self.size(-1)), 1);
        square.gathered(rows + 1, rows + 1, &Tensor::iota(rows, &square.shape()[..=rows]))
    }

    #[track_caller]
    pub(crate) fn reshaped(&self, shape: &[usize]) -> Tensor {
        if self.shape() == shape { self.clone() } else { Tensor::apply(Op::Reshape(shape.into()), &[self]) }
    }

    /// Reshapes so that `sizes` take the place of `axes`.
    #[track_caller]
    pub(crate) fn with_axes_resized(&self, axes: std::ops::Range<usize>, sizes: &[usize]) -> Tensor {
        let mut shape = Shape::from_slice(&self.shape()[..axes.start]);
        shape.extend_from_slice(sizes);
        shape.extend_from_slice(&self.shape()[axes.end..]);
        self.reshaped(&shape)
    }

    #[track_caller]
    pub(crate) fn transposed(&self, order: Axes) -> Tensor {
        if order.is_increasing() { self.clone() } else { Tensor::apply(Op::Transpose(order), &[self]) }
    }

    /// Undoes a reduction: repeats this tensor along the `new` axes of `shape`.
    #[track_caller]
    pub(crate) fn spread(&self, new: Axes, shape: &[usize]) -> Tensor {
        if let Err(rule) = Type::new(self.dtype(), shape).check_limits() {
            panic!("broadcast: {rule}");
        }
        let broadcast = Op::Broadcast { axes: new.complement(shape.len()), shape: shape.into() };
        if new.is_empty() { self.clone() } else { Tensor::apply(broadcast, &[self]) }
    }

    pub(crate) fn broadcasts_to(&self, shape: &[usize]) -> bool {
        broadcast_shapes(self.shape(), shape).is_some_and(|common| *common == *shape)
    }

    /// The shapes are known to broadcast.
    #[track_caller]
    pub(crate) fn broadcast_to(&self, shape: &[usize]) -> Tensor {
        if self.shape() == shape {
            return self.clone();
        }
        let added = shape.len() - self.rank();
        let axes: Axes =
            (added..shape.len()).filter(|&axis| self.shape()[axis - added] == shape[axis]).collect();
        Tensor::apply(Op::Broadcast { axes, shape: shape.into() }, &[&self.reshaped(&axes.sizes(shape))])
    }
}
