//! Requirements on data. They are checked on the device, and a failure becomes the error of all that depends on the data.

use std::panic::Location;

use super::{Tensor, require};
use crate::ir::{Check, Op, Requirement};
use crate::trace::context;
use crate::types::DType;

impl Tensor {
    /// This tensor, for an op to use in its place. Not for the body of a composite, which all lines share.
    #[track_caller]
    pub(crate) fn checked(&self, op: &'static str, requirement: Requirement) -> Tensor {
        // Outside a body, and in one that lines share, the node that is recorded in the end knows the line.
        let has_own_line =
            context::with(|it| it.recorder.frame.as_ref().is_some_and(|frame| !frame.is_shared));
        let site = has_own_line.then_some(Location::caller());
        Tensor::apply(Op::Check(Check { op, requirement, site }), &[self])
    }

    /// These integers as `i64`s, each of which must be in `0..size`.
    #[track_caller]
    pub(crate) fn indices_below(&self, op: &'static str, size: usize) -> Tensor {
        self.as_indices(op).checked(op, Requirement::Index { size })
    }

    #[track_caller]
    pub(crate) fn as_indices(&self, op: &str) -> Tensor {
        require!(self.dtype().is_integer(), [self], "{op}: indices must be integers");
        self.cast(DType::I64)
    }
}
