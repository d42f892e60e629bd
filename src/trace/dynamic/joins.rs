//! Calls that take any number of operands: long concatenations, and long sums.
//!
//! A running total is recorded as one addition after another. As part of a cell, each would make its instance wait for the last.

use rustc_hash::FxHashMap;

use super::dataflow::{Dataflow, Operand};
use crate::ir::{Binary, Op};

/// A cell may have a sum or a concatenation of this many operands as its own.
const MAX_FIXED_OPERANDS: usize = 8;
/// Ops on larger arrays gain little by running together, and a table of them takes much memory.
pub const MAX_SMALL_BYTES: usize = 16 << 10;

pub struct Join {
    pub operands: Vec<usize>,
    pub how: How,
}

pub enum How {
    /// With the sign of each operand.
    Sum(Vec<i32>),
    Concat(usize),
}

/// The joins among `calls`, by their last call, and all of the calls but the additions that those take the place of.
pub fn find(flow: &Dataflow, calls: &[usize], is_wanted: &[bool]) -> (FxHashMap<usize, Join>, Vec<usize>) {
    let mut uses = Vec::from_iter(is_wanted.iter().map(|&is_wanted| u32::from(is_wanted)));
    calls.iter().flat_map(|&call| flow.operands(call)).for_each(|operand| uses[operand.value] += 1);
    // For each sum, how many terms it has.
    let mut terms = vec![0; flow.calls.len()];
    let partial_sum = |terms: &[usize], outer: usize, operand: &Operand| {
        let inner = flow.maker(operand.value).filter(|&call| terms[call] > 0 && uses[operand.value] == 1)?;
        (passes_gradient(flow, inner) == passes_gradient(flow, outer)).then_some(inner)
    };
    for &call in calls.iter().filter(|&&call| is_small_sum(flow, call)) {
        terms[call] = flow
            .operands(call)
            .iter()
            .map(|it| partial_sum(&terms, call, it).map_or(1, |sum| terms[sum]))
            .sum();
    }

    let mut joins = FxHashMap::default();
    let mut is_absorbed = vec![false; flow.calls.len()];
    for &call in calls.iter().rev() {
        if let Some(join) = concatenation(flow, call) {
            joins.insert(call, join);
        } else if terms[call] > MAX_FIXED_OPERANDS && !is_absorbed[call] {
            let mut operands = Vec::new();
            let mut signs = Vec::new();
            let mut stack = vec![(call, 1)];
            while let Some((sum, sign)) = stack.pop() {
                let second = if flow.statement(sum).op == Op::Binary(Binary::Sub) { -sign } else { sign };
                for (operand, sign) in flow.operands(sum).iter().zip([sign, second]) {
                    if let Some(inner) = partial_sum(&terms, sum, operand) {
                        is_absorbed[inner] = true;
                        stack.push((inner, sign));
                    } else {
                        operands.push(operand.value);
                        signs.push(sign);
                    }
                }
            }
            joins.insert(call, Join { operands, how: How::Sum(signs) });
        }
    }
    (joins, calls.iter().copied().filter(|&call| !is_absorbed[call]).collect())
}

pub fn passes_gradient(flow: &Dataflow, call: usize) -> bool {
    flow.operands(call).iter().any(|operand| operand.is_watched)
}

fn is_small_sum(flow: &Dataflow, call: usize) -> bool {
    matches!(flow.statement(call).op, Op::Binary(Binary::Add | Binary::Sub))
        && flow.ty(flow.calls[call].results.start).bytes() <= MAX_SMALL_BYTES
        && treats_operands_alike(flow, call)
}

fn concatenation(flow: &Dataflow, call: usize) -> Option<Join> {
    let (&Op::Concat(axis), operands) = (&flow.statement(call).op, flow.operands(call)) else { return None };
    let have_one_type =
        operands.iter().all(|it| flow.values[it.value].ty == flow.values[operands[0].value].ty);
    (operands.len() > MAX_FIXED_OPERANDS && have_one_type && treats_operands_alike(flow, call))
        .then(|| Join { operands: operands.iter().map(|it| it.value).collect(), how: How::Concat(axis) })
}

/// A join gives a gradient to all of its operands or to none, so none may have been detached from among the others.
fn treats_operands_alike(flow: &Dataflow, call: usize) -> bool {
    let operands = flow.operands(call);
    let is_detached = |it: &Operand| !it.is_watched && flow.values[it.value].is_watched;
    !passes_gradient(flow, call) || !operands.iter().any(is_detached)
}
