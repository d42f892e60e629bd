//! Joining, splitting and padding.

use std::borrow::Borrow;

use super::operand::promote;
use super::{Int, Ints, Operand, Tensor, require};
use crate::ir::Op;
use crate::types::Type;

/// Up to this many parts, such as query, key and value, have their offsets compiled in, which runs fastest.
/// More are likely the steps of a loop, and take them as data so that all steps compile alike.
const MAX_FIXED_PARTS: usize = 8;

/// What [`Tensor::pad`] puts beyond the edges.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Padding {
    /// This value.
    Constant(f64),
    /// The mirror image, without repeating the edge.
    Reflect,
    /// The edge.
    Replicate,
    /// The other end.
    Circular,
}

/// Joining, splitting and padding.
impl Tensor {
    /// Joins tensors along an axis that they have.
    #[track_caller]
    pub fn cat(tensors: impl IntoIterator<Item = impl Borrow<Tensor>>, axis: impl Int) -> Tensor {
        let mut parts: Vec<Tensor> = tensors.into_iter().map(|tensor| tensor.borrow().clone()).collect();
        assert!(!parts.is_empty(), "cat: needs at least one tensor");
        // As in PyTorch, an empty vector joins anything.
        if parts.iter().any(|part| part.rank() > 1) {
            parts.retain(|part| part.shape() != [0]);
        }
        let (first, axis) = (parts[0].ty().clone(), parts[0].axis("cat", axis));
        let mut dtype = first.dtype;
        for part in &parts {
            let agrees = |(i, (a, b))| i == axis || a == b;
            let fits =
                part.rank() == first.rank() && part.shape().iter().zip(&first.shape).enumerate().all(agrees);
            assert!(fits, "cat: the shapes may differ only on axis {axis}, got {first} and {}", part.ty());
            dtype = promote("cat", dtype, part.dtype());
        }
        for part in parts.iter_mut().filter(|part| part.dtype() != dtype) {
            *part = part.cast(dtype);
        }
        match &parts[..] {
            [only] => only.clone(),
            _ => Tensor::apply(Op::Concat(axis), &parts.iter().collect::<Vec<_>>()),
        }
    }

    /// Joins tensors of one shape along a new axis.
    #[track_caller]
    pub fn stack(tensors: impl IntoIterator<Item = impl Borrow<Tensor>>, axis: impl Int) -> Tensor {
        let tensors: Vec<_> = tensors.into_iter().collect();
        assert!(!tensors.is_empty(), "stack: needs at least one tensor");
        let first: &Tensor = tensors[0].borrow();
        let axis = first.axis_among("stack", axis, first.rank() + 1);
        let mut parts = Vec::with_capacity(tensors.len());
        for tensor in tensors.iter().map(Borrow::<Tensor>::borrow) {
            require!(tensor.shape() == first.shape(), [first, tensor], "stack: the shapes must be equal");
            parts.push(tensor.unsqueeze(axis));
        }
        Tensor::cat(parts, axis)
    }

    /// Splits `axis` into parts of these sizes.
    #[track_caller]
    pub fn split_with_sizes(&self, lens: impl Ints, axis: impl Int) -> Vec<Tensor> {
        let (axis, lens) = (self.axis("split", axis), lens.list());
        let total = lens.iter().try_fold(0i64, |total, &len| total.checked_add(len).filter(|_| len >= 0));
        let fits = total == Some(self.shape()[axis] as i64);
        assert!(fits, "split: {lens:?} must add up to axis {axis} of {}", self.ty());
        self.parts(axis, &lens.iter().map(|&len| len as usize).collect::<Vec<_>>())
    }

    /// Splits `axis` into parts of `len`. The last may be shorter.
    #[track_caller]
    pub fn split(&self, len: usize, axis: impl Int) -> Vec<Tensor> {
        let axis = self.axis("split", axis);
        let size = self.shape()[axis];
        assert!(len > 0 || size == 0, "split: parts of size 0 cannot cover {}", self.ty());
        let lens: Vec<usize> =
            (0..size.max(1)).step_by(len.max(1)).map(|start| len.min(size - start)).collect();
        self.parts(axis, &lens)
    }

    /// Splits `axis` into at most `count` parts of equal size. The last may be shorter.
    #[track_caller]
    pub fn chunk(&self, count: usize, axis: impl Int) -> Vec<Tensor> {
        assert!(count > 0, "chunk: needs at least one part");
        match self.shape()[self.axis("chunk", axis)] {
            0 => vec![self.clone(); count],
            size => self.split(size.div_ceil(count), axis),
        }
    }

    /// Exactly `count` parts along `axis`. The first ones are longer by one, if it does not divide evenly.
    #[track_caller]
    pub fn tensor_split(&self, count: usize, axis: impl Int) -> Vec<Tensor> {
        assert!(count > 0, "tensor_split: needs at least one part");
        let axis = self.axis("tensor_split", axis);
        let len = self.shape()[axis];
        let lens = Vec::from_iter((0..count).map(|part| len / count + usize::from(part < len % count)));
        self.split_with_sizes(lens, axis)
    }

    /// The parts before, between and after `positions` along `axis`. Those count as in a Python slice.
    #[track_caller]
    pub fn tensor_split_at(&self, positions: impl Ints, axis: impl Int) -> Vec<Tensor> {
        let axis = self.axis("tensor_split_at", axis);
        let len = self.shape()[axis] as i64;
        let mut parts = Vec::new();
        let mut start = 0;
        for position in positions.list().into_iter().chain([len]) {
            let end = if position < 0 { position + len } else { position }.clamp(0, len) as usize;
            parts.push(self.sliced(axis, start, end.saturating_sub(start), 1));
            start = end;
        }
        parts
    }

    /// Each slice along `axis`, without that axis.
    #[track_caller]
    pub fn unbind(&self, axis: impl Int) -> Vec<Tensor> {
        let axis = self.axis("unbind", axis);
        let mut parts = self.parts(axis, &vec![1; self.shape()[axis]]);
        for part in &mut parts {
            *part = part.with_axes_resized(axis..axis + 1, &[]);
        }
        parts
    }

    #[track_caller]
    pub(crate) fn parts(&self, axis: usize, lens: &[usize]) -> Vec<Tensor> {
        let (mut parts, mut start) = (Vec::with_capacity(lens.len()), 0);
        for &len in lens {
            let is_fixed = lens.len() <= MAX_FIXED_PARTS;
            parts.push(if is_fixed {
                self.sliced(axis, start, len, 1)
            } else {
                self.window(axis, start, len)
            });
            start += len;
        }
        parts
    }

    /// Pads the last axes. As in PyTorch, `amounts` are pairs of before and after, starting from the last
    /// axis. A negative amount crops.
    #[track_caller]
    pub fn pad(&self, amounts: impl Ints, padding: Padding) -> Tensor {
        let amounts = amounts.list();
        let paired = amounts.len().is_multiple_of(2) && amounts.len() / 2 <= self.rank();
        assert!(paired, "pad: {amounts:?} must be pairs, at most one for each axis of {}", self.ty());
        let mut x = self.clone();
        for (axis, pair) in (0..self.rank()).rev().zip(amounts.chunks(2)) {
            let size = x.shape()[axis];
            let [low, high] = [pair[0], pair[1]].map(|amount| amount.max(0) as usize);
            let [crop_low, crop_high] =
                [pair[0], pair[1]].map(|amount| amount.min(0).unsigned_abs() as usize);
            let cropped = crop_low.saturating_add(crop_high);
            // Circular padding wraps what is left after cropping; the other kinds read the original.
            if padding == Padding::Circular && cropped <= size {
                x = x.sliced(axis, crop_low, size - cropped, 1).extended(axis, low, high, padding);
                continue;
            }
            x = x.extended(axis, low, high, padding);
            let fits = cropped <= x.shape()[axis];
            assert!(fits, "pad: {pair:?} crops more than axis {axis} of {} has", self.ty());
            x = x.sliced(axis, crop_low, x.shape()[axis] - cropped, 1);
        }
        x
    }

    #[track_caller]
    fn extended(&self, axis: usize, low: usize, high: usize, padding: Padding) -> Tensor {
        let (size, most) = (self.shape()[axis], low.max(high));
        if most == 0 {
            return self.clone();
        }
        let fits = match padding {
            Padding::Constant(_) => true,
            Padding::Reflect => most < size,
            Padding::Replicate => size > 0,
            Padding::Circular => most <= size,
        };
        assert!(fits, "pad: axis {axis} of {} is too short for {padding:?} padding of {most}", self.ty());
        let (before, after) = match padding {
            Padding::Constant(value) => return self.padded(axis, [low, high, 0], &self.number("pad", value)),
            Padding::Reflect => (
                self.sliced(axis, 1, low, 1).flip(axis),
                self.sliced(axis, size - 1 - high, high, 1).flip(axis),
            ),
            Padding::Replicate => (
                self.sliced(axis, 0, 1, 1).repeat_interleave(low, axis),
                self.sliced(axis, size - 1, 1, 1).repeat_interleave(high, axis),
            ),
            Padding::Circular => (self.sliced(axis, size - low, low, 1), self.sliced(axis, 0, high, 1)),
        };
        Tensor::cat([&before, self, &after], axis)
    }

    /// A run-time scalar of this tensor's dtype.
    #[track_caller]
    pub(crate) fn number(&self, op: &str, value: impl Operand) -> Tensor {
        value.value().to_type(op, &Type::scalar(self.dtype())).into_owned()
    }

    /// `amounts` are before, after and between the elements.
    #[track_caller]
    pub(crate) fn padded(&self, axis: usize, amounts: [usize; 3], fill: &Tensor) -> Tensor {
        let [low, high, interior] = amounts;
        let interior = if self.shape()[axis] > 1 { interior } else { 0 };
        if [low, high, interior] == [0; 3] {
            return self.clone();
        }
        Tensor::apply(Op::Pad { axis, low, high, interior }, &[self, fill])
    }

    #[track_caller]
    pub(crate) fn padded_with(&self, axis: usize, amounts: [usize; 3], value: f64) -> Tensor {
        self.padded(axis, amounts, &Tensor::constant(value, Type::scalar(self.dtype())))
    }
}
