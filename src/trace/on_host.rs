//! Reads a mask that only compares a few numbers, without a launch.
//!
//! A loop over experts asks for `gate.eq(expert)` in each iteration, and cannot go on without its count. The gate is read once, and the
//! host works out every mask from that.

use std::sync::{Arc, Weak};

use super::capture::{Captured, capture};
use super::{Handle, context, evaluate, stored};
use crate::interpret::mask::{self, Numbers, is_supported, numbers_of};
use crate::runtime::Trigger;
use crate::transform::inline;
use crate::types::Result;

/// The host takes as long over this many as a launch and a wait do.
const MAX_ELEMENTS: usize = 1 << 18;

/// The row-major position of each flag that holds.
#[track_caller]
pub fn true_positions(flags: &Handle, trigger: Trigger) -> Result<Vec<i64>> {
    Ok(match on_host(flags, trigger)? {
        Some(flags) => (0..).zip(&*flags).filter(|&(_, &flag)| flag != 0.0).map(|it| it.0).collect(),
        None => (0..)
            .zip(evaluate::read(flags, trigger)?.bytes())
            .filter(|&(_, &flag)| flag != 0)
            .map(|it| it.0)
            .collect(),
    })
}

#[track_caller]
fn on_host(flags: &Handle, trigger: Trigger) -> Result<Option<Numbers>> {
    let is_boundary = |array: &Handle| !is_supported(&array.kind().op, array.kind().ty.dtype);
    let Captured { graph, arrays, scalars, .. } = capture(&[], &[flags], &[], false, is_boundary);
    let graph = inline(&graph, &|_| false);
    let elements = graph.iter().map(|(_, node)| node.ty.elements()).fold(0, usize::saturating_add);
    // Those are never stored, so cannot be read as they are.
    let has_quantized = arrays.iter().any(|array| array.kind().op.dequantizes().is_some());
    if has_quantized || elements > MAX_ELEMENTS || graph.len() == arrays.len() {
        return Ok(None);
    }
    let earlier = context::with(|context| std::mem::take(&mut context.mask_operands));
    let mut places = Vec::new();
    let mut operands = Vec::new();
    for array in &arrays {
        let place = if array.is_pending() { Weak::new() } else { Arc::downgrade(&stored::settled(array)?) };
        let numbers = match earlier.iter().find(|(known, _)| known.ptr_eq(&place)) {
            Some((_, numbers)) => Some(numbers.clone()),
            None => numbers_of(&*evaluate::read(array, trigger)?),
        };
        let Some(numbers) = numbers else { return Ok(None) };
        places.push(Arc::downgrade(&stored::settled(array)?));
        operands.push(numbers);
    }
    let flags = mask::evaluate(&graph, &operands, &scalars);
    context::with(|context| context.mask_operands = places.into_iter().zip(operands).collect());
    Ok(flags)
}
