//! Slicing. Offsets are passed as data, so a moving window does not recompile.

use std::borrow::Cow;
use std::ops::{Bound, Range, RangeBounds, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};

use super::arguments::wrap;
use super::operand::Value;
use super::{Autocast, Int, Operand, Tensor, lit, one_op, require};
use crate::ir::{Op, Requirement};
use crate::types::{DType, Number, Type};

mod sealed {
    pub enum Choice<'a> {
        One(i64),
        /// A start, and an end that is excluded, or the end of the axis.
        Range(i64, Option<i64>),
        Listed(&'a super::Tensor),
    }

    pub trait Index {
        fn choice(&self) -> Choice<'_>;
    }

    pub trait Indices {
        fn choices(&self) -> smallvec::SmallVec<[Choice<'_>; 4]>;
    }
}
use sealed::Choice;

impl Choice<'_> {
    /// How many axes it takes.
    fn axes(&self) -> usize {
        if let Choice::Listed(tensor) = self { tensor.indexed_axes() } else { 1 }
    }
}

/// What [`Tensor::i`] takes for one axis: an [`Int`], a range of them, an integer tensor or a mask.
pub trait Index: sealed::Index {}
impl<T: sealed::Index> Index for T {}

/// An [`Index`] for the first axis, or a tuple of them for the first few.
pub trait Indices: sealed::Indices {}
impl<T: sealed::Indices> Indices for T {}

fn range_choice<I: Int>(range: &impl RangeBounds<I>) -> Choice<'static> {
    let start = if let Bound::Included(start) = range.start_bound() { start.get() } else { 0 };
    let end = match range.end_bound() {
        Bound::Excluded(end) => Some(end.get()),
        Bound::Included(last) => last.get().checked_add(1).filter(|&end| end != 0),
        Bound::Unbounded => None,
    };
    Choice::Range(start, end)
}

macro_rules! indices {
    ($([$($int:ident)?] $index:ty => |$this:ident| $choice:expr;)*) => {$(
        impl$(<$int: Int>)? sealed::Index for $index {
            fn choice(&self) -> Choice<'_> {
                let $this = self;
                $choice
            }
        }
    )*};
}
indices! {
    [I] I => |position| Choice::One(position.get());
    [I] Range<I> => |range| range_choice(range);
    [I] RangeFrom<I> => |range| range_choice(range);
    [I] RangeTo<I> => |range| range_choice(range);
    [I] RangeInclusive<I> => |range| range_choice(range);
    [I] RangeToInclusive<I> => |range| range_choice(range);
    [] RangeFull => |range| range_choice::<i64>(range);
    [] &Tensor => |tensor| Choice::Listed(tensor);
}

impl<I: Index> sealed::Indices for I {
    fn choices(&self) -> smallvec::SmallVec<[Choice<'_>; 4]> {
        smallvec::smallvec![self.choice()]
    }
}

macro_rules! tuples {
    ($(($($index:ident $field:tt),*))*) => {$(
        impl<$($index: Index),*> sealed::Indices for ($($index,)*) {
            fn choices(&self) -> smallvec::SmallVec<[Choice<'_>; 4]> {
                smallvec::smallvec![$(self.$field.choice()),*]
            }
        }
    )*};
}
tuples!((A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4) (A 0, B 1, C 2, D 3, E 4, F 5));

/// Slicing.
impl Tensor {
    /// Indexes as Python does: `x.i((.., -1))` is `x[:, -1]`, and `x.i(&rows)` is `x[rows]`.
    ///
    /// An integer removes its axis, and panics if it is out of range. A range is clipped to the axis.
    ///
    /// Integer tensors broadcast together, and their axes take the place of those that they index. If those are not neighbours, they come
    /// first. An entry out of range is an [`Error::Data`](crate::Error::Data). A `bool` tensor is a mask for as many axes as it has, and
    /// stands for the positions where it holds. It waits for their count, as [`nonzero`](Tensor::nonzero) does.
    ///
    /// ```
    /// # use markstep::Tensor;
    /// let x = Tensor::new([[1, 2], [3, 4], [5, 6]]);
    /// assert_eq!(x.i(&x.gt(4)).to_vec::<i32>()?, [5, 6]);
    /// assert_eq!(x.i((&Tensor::new([0, 2]), &Tensor::new([1, 0]))).to_vec::<i32>()?, [2, 5]);
    /// # Ok::<(), markstep::Error>(())
    /// ```
    #[track_caller]
    pub fn i(&self, indices: impl Indices) -> Tensor {
        let choices = indices.choices();
        let mut axis: usize = choices.iter().map(Choice::axes).sum();
        assert!(axis <= self.rank(), "index: {axis} indices are too many for {}", self.ty());
        let mut x = Cow::Borrowed(self);
        // Each with the axis that it starts at, once the integers have removed theirs.
        let mut listed = Vec::new();
        for choice in choices.iter().rev() {
            axis -= choice.axes();
            match *choice {
                Choice::One(position) => {
                    let Some(position) = wrap(position, self.shape()[axis]) else {
                        panic!("index: {position} is out of range for axis {axis} of {}", self.ty());
                    };
                    x = Cow::Owned(x.at(axis, position));
                    for (later, _) in &mut listed {
                        *later -= 1;
                    }
                }
                Choice::Range(start, end) => {
                    let size = self.shape()[axis];
                    let clip = |bound: i64| {
                        (if bound < 0 { bound + size as i64 } else { bound }).clamp(0, size as i64) as usize
                    };
                    let len = end.map_or(size, clip).saturating_sub(clip(start));
                    x = Cow::Owned(x.window(axis, clip(start), len));
                }
                Choice::Listed(tensor) => listed.insert(0, (axis, tensor)),
            }
        }
        if listed.is_empty() { x.into_owned() } else { x.at_places(&listed) }
    }

    /// What lies at a position along `axis`, without that axis.
    #[track_caller]
    fn at(&self, axis: usize, position: usize) -> Tensor {
        if self.shape()[axis] == 1 {
            return self.with_axes_resized(axis..axis + 1, &[]);
        }
        one_op!((axis), [x = self, start = Tensor::offset(position)], [], {
            Tensor::apply(Op::DynamicSlice { axis, len: 1 }, &[x, start])
                .with_axes_resized(axis..axis + 1, &[])
        })
    }

    /// `len` elements along `axis`, from `start`: an integer, or an integer tensor of one element. A negative
    /// start counts from the end. Out of range, an integer panics, and a tensor is an
    /// [`Error::Data`](crate::Error::Data).
    #[track_caller]
    pub fn narrow(&self, axis: impl Int, start: impl Operand, len: usize) -> Tensor {
        let axis = self.axis("narrow", axis);
        let start = self.start("narrow", axis, start.value(), len);
        Tensor::apply(Op::DynamicSlice { axis, len }, &[self, &start])
    }

    /// A copy with `update` written along `axis` from `start`, as for a KV cache. It reuses this tensor's memory
    /// if nothing else holds it. `start` is as for [`narrow`](Tensor::narrow).
    #[track_caller]
    pub fn slice_update(&self, axis: impl Int, start: impl Operand, update: &Tensor) -> Tensor {
        if let Some([x, update]) = Autocast::First.cast([self, update]) {
            return x.slice_update(axis, start, &update);
        }
        let axis = self.axis("slice_update", axis);
        let fits =
            update.rank() == self.rank() && update.ty().with_size(axis, self.shape()[axis]) == *self.ty();
        require!(fits, [self, update], "slice_update: the types may differ only on axis {axis}");
        let start = self.start("slice_update", axis, start.value(), update.shape()[axis]);
        Tensor::apply(Op::DynamicUpdate(axis), &[self, update, &start])
    }

    /// Every `step`th element along `axis`, from the first.
    #[track_caller]
    pub fn step_by(&self, axis: impl Int, step: usize) -> Tensor {
        let axis = self.axis("step_by", axis);
        assert!(step > 0, "step_by: the step must be at least 1");
        self.sliced(axis, 0, self.shape()[axis].div_ceil(step), step)
    }

    /// The start as a tensor.
    #[track_caller]
    fn start(&self, op: &'static str, axis: usize, start: Value, len: usize) -> Tensor {
        let size = self.shape()[axis];
        assert!(len <= size, "{op}: {len} elements do not fit on axis {axis} of {}", self.ty());
        match start {
            Value::Data(Number::Int(given), _) => {
                let start = if given < 0 { given + size as i128 } else { given };
                let fits = (0..=(size - len) as i128).contains(&start);
                assert!(fits, "{op}: {len} elements from {given} do not fit on axis {axis} of {}", self.ty());
                Tensor::offset(start as usize)
            }
            Value::Tensor(start) if start.numel() == 1 => {
                let start = start.as_indices(op).reshaped(&[]);
                start.checked(op, Requirement::Start { size, len }).counted_from_the_start(size)
            }
            other => panic!("{op}: the start must be one integer, got {other}"),
        }
    }

    /// These positions on an axis of `size`, of which the negative ones count from its end.
    #[track_caller]
    pub(super) fn counted_from_the_start(&self, size: usize) -> Tensor {
        self.lt(lit(0)).if_else(self + lit(size as f64), self)
    }

    #[track_caller]
    fn offset(start: usize) -> Tensor {
        Tensor::splat(start as u64, &Type::scalar(DType::I64))
    }

    /// A slice whose start is data.
    #[track_caller]
    pub(crate) fn window(&self, axis: usize, start: usize, len: usize) -> Tensor {
        if len == self.shape()[axis] {
            return self.clone();
        }
        Tensor::apply(Op::DynamicSlice { axis, len }, &[self, &Tensor::offset(start)])
    }

    /// A slice whose start is compiled in.
    #[track_caller]
    pub(crate) fn sliced(&self, axis: usize, start: usize, len: usize, stride: usize) -> Tensor {
        if len == self.shape()[axis] {
            return self.clone();
        }
        Tensor::apply(Op::Slice { axis, start, len, stride: if len > 1 { stride } else { 1 } }, &[self])
    }
}
