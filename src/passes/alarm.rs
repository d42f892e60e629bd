//! Gives a step one more output, which is not finite if any of its results is not.
//!
//! It is only a sum of their sums, so it pads and shards as they do. A sum may also overflow, and that false alarm costs time.

use crate::ir::{Binary, Comparison, Graph, Id, Op, Reduction};
use crate::types::{Axes, DType, Type};

/// What raises the alarm in one result.
#[derive(Clone, Copy, PartialEq, Hash)]
pub enum Watch {
    NanOrInfinity,
    /// For one that is known to hold infinities on purpose.
    Nan,
    Nothing,
}

pub(super) fn push_alarm(graph: &mut Graph, watched: &[(Id, Watch)]) -> Id {
    let mut total = graph.push(Op::Constant(0, Type::scalar(DType::F32)), &[]);
    for &(value, watch) in watched {
        let ty = graph[value].ty.clone();
        if watch == Watch::Nothing || !ty.dtype.is_float() {
            continue;
        }
        let mut terms = graph.convert(value, ty.dtype.widened());
        if watch == Watch::Nan {
            let is_nan = graph.push(Op::Compare(Comparison::Ne), &[terms, terms]);
            let zeros = graph.push(Op::Constant(0, graph[terms].ty.clone()), &[]);
            terms = graph.push(Op::Select, &[is_nan, terms, zeros]);
        }
        let mut sum = graph.push(Op::Reduce(Reduction::Sum, Axes::all(ty.rank())), &[terms]);
        if ty.dtype == DType::F64 {
            // It may be finite and still too large for `f32`.
            sum = graph.push(Op::Binary(Binary::Sub), &[sum, sum]);
        }
        let sum = graph.convert(sum, DType::F32);
        total = graph.push(Op::Binary(Binary::Add), &[total, sum]);
    }
    total
}
