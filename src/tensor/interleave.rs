//! Repeating each element in place.

use super::{Int, Tensor, lit, require};
use crate::ir::Requirement;
use crate::types::{DType, MAX_ELEMENTS, Type};

mod sealed {
    pub enum Counts<'a> {
        Same(usize),
        Each(&'a super::Tensor),
    }

    pub trait Repeats {
        fn counts(&self) -> Counts<'_>;
    }
}
use sealed::Counts;

/// How often [`Tensor::repeat_interleave`] repeats: a `usize`, or a tensor with a count for each position or one for all.
pub trait Repeats: sealed::Repeats {}
impl<T: sealed::Repeats> Repeats for T {}

impl sealed::Repeats for usize {
    fn counts(&self) -> Counts<'_> {
        Counts::Same(*self)
    }
}

impl sealed::Repeats for &Tensor {
    fn counts(&self) -> Counts<'_> {
        Counts::Each(self)
    }
}

/// Repeating in place. A negative count is an [`Error::Data`](crate::Error::Data).
impl Tensor {
    /// Repeats each element `count` times along `axis`. Given a tensor, it waits for the total, as [`nonzero`](Tensor::nonzero) does.
    #[track_caller]
    pub fn repeat_interleave(&self, count: impl Repeats, axis: impl Int) -> Tensor {
        const OP: &str = "repeat_interleave";
        let axis = self.axis(OP, axis);
        match count.counts() {
            Counts::Same(count) => self.repeat_along(axis, axis + 1, count),
            Counts::Each(counts) => {
                let counts = counts.as_counts(OP, self.shape()[axis]);
                let total = counts.sum(..).read_size(OP);
                self.gathered(axis, 0, &Tensor::of_size(total, |total| counts.repeated_positions(total)))
            }
        }
    }

    /// The first `size` positions of [`repeat_interleave`](Tensor::repeat_interleave). Any that are missing repeat the axis's last.
    #[track_caller]
    pub fn repeat_interleave_static(&self, counts: &Tensor, axis: impl Int, size: usize) -> Tensor {
        const OP: &str = "repeat_interleave_static";
        let axis = self.axis(OP, axis);
        let len = self.shape()[axis];
        require!(len > 0 || size == 0, [self], "{OP}: axis {axis} has nothing to repeat");
        self.gathered(axis, 0, &counts.as_counts(OP, len).repeated_positions(size))
    }

    /// As `i64[len]`.
    #[track_caller]
    fn as_counts(&self, op: &'static str, len: usize) -> Tensor {
        let fits = self.dtype().is_integer() && self.broadcasts_to(&[len]);
        require!(fits, [self], "{op}: the counts must be 1 or {len} integers");
        // Their total then has no more elements than a shape may.
        let most = MAX_ELEMENTS as usize / len.max(1);
        self.cast(DType::I64).checked(op, Requirement::UpTo { noun: "a count", most }).broadcast_to(&[len])
    }

    /// `i64[size]`: each position, as often as these counts say. A place's position is how many counts have ended before it.
    #[track_caller]
    fn repeated_positions(&self, size: usize) -> Tensor {
        let ends = self.cumsum(0);
        let none = Tensor::constant(0.0, Type::new(DType::I64, &[size]));
        none.added_at(0, &ends, &ends.filled(1.0)).cumsum(0).minimum(lit(self.numel() as f64 - 1.0))
    }
}
