//! Makes a device run its collectives one at a time.
//!
//! On the CPU, XLA starts collectives in order, but goes on to the next as soon as a loop or a branch has started. Two that overlap
//! are taken for each other, which crashes, or they use up XLA's threads, which hangs. So in a program with control flow, a flag
//! is handed from each collective to the next, through every loop and branch. The operand is `select(flag, x, x)`, which an
//! accelerator's compiler simplifies away.

use crate::hlo::builder::{Builder, Value};
use crate::hlo::routine;
use crate::ir::Graph;
use crate::types::{DType, Type};

pub fn flag() -> Type {
    Type::scalar(DType::Bool)
}

/// Call this first in the entry computation.
pub fn begin(b: &mut Builder, graph: &Graph) {
    if has_control_flow(graph) {
        b.turn = Some(b.constant_bits(0, &flag()));
    }
}

fn has_control_flow(graph: &Graph) -> bool {
    let mut lowered = graph.callees().filter(|function| routine::of(function).is_none());
    graph.iter().any(|(_, node)| node.op.is_control_flow()) || lowered.any(|it| has_control_flow(&it.body))
}

/// `collective` of `x`, once the one before has ended. `types` are those of `x` and of the result, which are not empty.
pub fn in_turn(
    b: &mut Builder,
    x: Value,
    [operand, result]: [&Type; 2],
    collective: impl FnOnce(&mut Builder, Value) -> Value,
) -> Value {
    let Some(turn) = b.turn else { return collective(b, x) };
    let turn = b.splat(turn, &operand.with_dtype(DType::Bool));
    let x = b.emit("select", operand, &[turn, x, x]);
    let received = collective(b, x);

    let zero = b.constant_bits(0, &Type::scalar(DType::I32));
    let ones = vec![1; result.rank()];
    let corner = match result.rank() {
        0 => received,
        rank => b.dynamic_slice(received, &vec![zero; rank], &Type::new(result.dtype, &ones)),
    };
    let next = b.compare("eq", &ones, [corner, corner]);
    b.turn = Some(b.emit("reshape", &flag(), &[next]));
    received
}

/// The flag, to pass into or out of a body. It is negated, since XLA takes a carry that never changes out of its loop.
pub fn hand_on(b: &mut Builder) -> Value {
    let turn = b.turn.expect("a program with control flow takes turns");
    b.emit("not", &flag(), &[turn])
}
