//! Reads a mask that only compares a few numbers, without a launch.
//!
//! A loop over experts asks for `gate.eq(expert)` in each iteration, and cannot go on without its count. The gate is read once, and the
//! host works out every mask from that.

use std::sync::{Arc, Weak};

use super::capture::{Captured, capture};
use super::{Handle, context, evaluate, stored};
use crate::interpret;
use crate::ir::{Binary, Op, Reduction, Unary};
use crate::runtime::Trigger;
use crate::types::{Literal, Result};

/// The interpreter takes about a millisecond over this many, which is the least that a step and a wait cost a busy accelerator.
const MAX_ELEMENTS: usize = 1 << 18;

#[track_caller]
pub fn read_mask(mask: &Handle, trigger: Trigger) -> Result<Arc<Literal>> {
    let Captured { graph, arrays, scalars, .. } = capture(&[], &[mask], &[], |it| !is_exact(&it.kind().op));
    let elements = graph.iter().map(|(_, node)| node.ty.elements()).fold(0, usize::saturating_add);
    if elements > MAX_ELEMENTS || graph.len() == arrays.len() {
        drop(arrays);
        return evaluate::read(mask, trigger);
    }
    let earlier = context::with(|context| std::mem::take(&mut context.mask_operands));
    let mut operands = Vec::new();
    for array in &arrays {
        let stored = if array.is_pending() { Weak::new() } else { Arc::downgrade(&stored::settled(array)?) };
        let literal = match earlier.iter().find(|(known, _)| known.ptr_eq(&stored)) {
            Some((_, literal)) => literal.clone(),
            None => evaluate::read(array, trigger)?,
        };
        operands.push((Arc::downgrade(&stored::settled(array)?), literal));
    }
    let literals = Vec::from_iter(operands.iter().map(|(_, literal)| &**literal));
    let mask = interpret::evaluate(&graph, &literals, &scalars)?.remove(0);
    context::with(|context| context.mask_operands = operands);
    Ok(mask.into())
}

/// Whether the op only moves or compares elements, so that the host and every device agree on its result.
fn is_exact(op: &Op) -> bool {
    match op {
        Op::Scalar(..) | Op::Constant(..) | Op::Iota(..) | Op::Broadcast { .. } | Op::Reshape(_) => true,
        Op::Transpose(_) | Op::Slice { .. } | Op::DynamicSlice { .. } => true,
        Op::Compare(_) | Op::Unary(Unary::Not) | Op::Binary(Binary::And | Binary::Or) => true,
        Op::Reduce(Reduction::Max | Reduction::Min, _) => true,
        Op::Call(function) => {
            let mut ops = function.body.iter().map(|(_, node)| &node.op);
            ops.all(|op| matches!(op, Op::Input(..)) || is_exact(op))
        }
        _ => false,
    }
}
