//! The one number that says whether a check has passed, and if not, on which element.

use crate::ir::{Binary, Comparison, Graph, Id, Op, Reduction, Requirement};
use crate::types::{Axes, DType, Number, Type};

pub const PASSED: f64 = f64::NEG_INFINITY;

/// The bad element that a status holds, if any. NaN and the infinities have each moved inwards by one place, to leave room for
/// `PASSED`, and so that no maximum can lose them.
pub fn bad_element(status: f64) -> Option<f64> {
    match status {
        PASSED => None,
        f64::MIN => Some(f64::NEG_INFINITY),
        f64::MAX => Some(f64::INFINITY),
        f64::INFINITY => Some(f64::NAN),
        element => Some(element),
    }
}

/// What a check has left to be judged.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Subject {
    Elements(Id),
    /// From inside a loop or a branch.
    Status(Id),
}

pub fn constant(graph: &mut Graph, value: f64, shape: &[usize]) -> Id {
    graph.push(Op::constant(Number::Float(value), Type::new(DType::F64, shape)), &[])
}

pub fn status(graph: &mut Graph, subject: Subject, requirement: Requirement) -> Id {
    let given = match subject {
        Subject::Elements(given) => given,
        Subject::Status(status) => return status,
    };
    let Type { dtype, shape } = graph[given].ty.clone();
    let elements = graph.push(Op::Convert(DType::F64), &[given]);
    let with_constant = |graph: &mut Graph, op: Op, x: Id, value: f64| {
        let value = constant(graph, value, &shape);
        graph.push(op, &[x, value])
    };
    let mut statuses = elements;
    if dtype.is_float() {
        statuses = with_constant(graph, Op::Binary(Binary::Max), statuses, f64::MIN);
        statuses = with_constant(graph, Op::Binary(Binary::Min), statuses, f64::MAX);
        let is_nan = graph.push(Op::Compare(Comparison::Ne), &[elements, elements]);
        let infinity = constant(graph, f64::INFINITY, &shape);
        statuses = graph.push(Op::Select, &[is_nan, infinity, statuses]);
    }
    for range in requirement.ranges() {
        let is_above = with_constant(graph, Op::Compare(Comparison::Ge), elements, *range.start());
        let is_below = with_constant(graph, Op::Compare(Comparison::Le), elements, *range.end());
        let is_good = graph.push(Op::Binary(Binary::And), &[is_above, is_below]);
        let passed = constant(graph, PASSED, &shape);
        statuses = graph.push(Op::Select, &[is_good, passed, statuses]);
    }
    graph.push(Op::Reduce(Reduction::Max, Axes::all(shape.len())), &[statuses])
}

/// Whether a status says that all is well.
pub fn has_passed(graph: &mut Graph, status: Id) -> Id {
    let passed = constant(graph, PASSED, &[]);
    graph.push(Op::Compare(Comparison::Eq), &[status, passed])
}
