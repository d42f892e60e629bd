//! One output of an execution that is waiting at a collective, computed apart for another thread.
//!
//! The collective may be waiting for that very thread. The step has given up its recorded ops, and has perhaps overwritten
//! their inputs, so the output is rebuilt from the invocations that are left and the values that they would read.

use rustc_hash::{FxHashMap, FxHashSet};

use super::rows::{RowOf, Source};
use super::{Buffer, Evidence, Execution, Plan, Runtime};
use crate::ir::{Graph, Id, Op, Operands, PerNode};
use crate::passes::segment::{Invocation, Slot};
use crate::types::{Result, Type};

pub struct Recomputation {
    pub runtime: Runtime,
    /// It gives the output, and then the reports that have not been launched. It only passes on what the execution has already.
    pub graph: Graph,
    pub inputs: Vec<Buffer>,
    pub scalars: Vec<u64>,
    pub judgement: Judgement,
}

/// Tells whether the output depends on bad data.
pub struct Judgement {
    evidence: Evidence,
    value: Id,
    /// The number of each report that the graph gives.
    reports: Vec<usize>,
}

impl Judgement {
    /// Waits for the graph's results, and gives the output if it is good.
    pub fn of(mut self, mut results: Vec<Buffer>) -> Result<Buffer> {
        let output = results.remove(0);
        output.storage().wait()?;
        self.evidence.reports.extend(self.reports.into_iter().zip(results));
        self.evidence.judge(self.value).map(|()| output)
    }
}

impl Execution {
    /// Only while stopped at a collective. `None` if the output depends on that one or a later one.
    pub fn recomputation(&self, output: usize, ty: &Type) -> Option<Recomputation> {
        let Execution { runtime, plan, slots, next, .. } = self;
        let first = *next;
        let (slot, stored, row) = match plan.output_rows.of_output[output] {
            Source::Row(RowOf { stack, index }) => {
                let stack = &plan.cut.stacked_outputs[stack as usize];
                (stack.slot, &stack.ty, Some(index as usize))
            }
            Source::Slot { .. } => (plan.cut.outputs[output], ty, None),
        };
        let mut wanted = vec![slot];
        let mut reports = Vec::new();
        for (number, &slot) in self.report_slots().iter().enumerate() {
            // A report that waits for a collective is on no check that the output depends on.
            if slots.get(slot).is_none() && needed(plan, first, &[slot]).is_some() {
                wanted.push(slot);
                reports.push(number);
            }
        }

        let mut graph = Graph::default();
        let mut inputs = Vec::new();
        let mut scalars = Vec::new();
        let mut values: FxHashMap<Slot, Id> = FxHashMap::default();
        if let Some(buffer) = slots.get(wanted[0]) {
            inputs.push(buffer.clone());
            values.insert(wanted[0], graph.push_input(stored.clone()));
        }
        for (invocation, is_needed) in needed(plan, first, &wanted)?.into_iter().rev() {
            let segment = &plan.cut.segments[invocation.segment].graph;
            let mut ids: FxHashMap<Id, Id> = FxHashMap::default();
            for (id, node) in segment.iter().filter(|&(id, _)| is_needed[id]) {
                let copy = match &node.op {
                    Op::Input(number, ty) => {
                        let slot = invocation.inputs[*number].slot;
                        *values.entry(slot).or_insert_with(|| {
                            inputs.push(slots.get(slot).expect("a later invocation reads it").clone());
                            graph.push_input(ty.clone())
                        })
                    }
                    Op::Scalar(number, ty) => {
                        scalars.push(self.scalars[invocation.scalars[*number]]);
                        graph.push(Op::Scalar(scalars.len() - 1, ty.clone()), &[])
                    }
                    Op::Scalars(first, ty) => {
                        let numbers = &invocation.scalars[*first..][..ty.elements()];
                        scalars.extend(numbers.iter().map(|&number| self.scalars[number]));
                        graph.push(Op::Scalars(scalars.len() - numbers.len(), ty.clone()), &[])
                    }
                    op => {
                        graph.push(op.clone(), &node.operands.iter().map(|it| ids[it]).collect::<Operands>())
                    }
                };
                ids.insert(id, copy);
            }
            let given = invocation.outputs.iter().zip(&segment.outputs);
            values.extend(given.filter_map(|(&slot, id)| Some((slot, *ids.get(id)?))));
        }
        graph.outputs = wanted.iter().map(|slot| values[slot]).collect();
        if let Some(start) = row {
            let row = graph.push(Op::Slice { axis: 0, start, len: 1, stride: 1 }, &[graph.outputs[0]]);
            graph.outputs[0] = graph.push(Op::Reshape(ty.shape.clone()), &[row]);
        }
        let judgement =
            Judgement { evidence: self.evidence.clone(), value: plan.dependences.outputs[output], reports };
        Some(Recomputation { runtime: runtime.clone(), graph, inputs, scalars, judgement })
    }
}

/// The invocations from `first` on that `wanted` depend on, last first, each with the nodes that it needs of them. A segment may hold other
/// work that does depend on a collective.
fn needed<'a>(plan: &'a Plan, first: usize, wanted: &[Slot]) -> Option<Vec<(&'a Invocation, PerNode<bool>)>> {
    let (mut slots, mut found) = (FxHashSet::from_iter(wanted.iter().copied()), Vec::new());
    for invocation in plan.cut.invocations[first..].iter().rev() {
        if !invocation.outputs.iter().any(|slot| slots.contains(slot)) {
            continue;
        }
        let segment = &plan.cut.segments[invocation.segment].graph;
        let mut is_needed = segment.per_node(false);
        for (slot, &id) in invocation.outputs.iter().zip(&segment.outputs) {
            is_needed[id] |= slots.contains(slot);
        }
        for (id, node) in segment.iter().rev() {
            match node.op {
                _ if !is_needed[id] => {}
                Op::Collective(_) => return None,
                Op::Input(number, _) => _ = slots.insert(invocation.inputs[number].slot),
                _ => node.operands.iter().for_each(|&operand| is_needed[operand] = true),
            }
        }
        found.push((invocation, is_needed));
    }
    Some(found)
}
