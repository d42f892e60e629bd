//! A step as a dataflow.

use smallvec::SmallVec;

use super::churn::Name;
use super::dataflow::{Dataflow, Operand};
use crate::ir::{Fingerprint, Graph, Op, PerNode};
use crate::trace::Handle;
use crate::trace::cursor::LogCursor;
use crate::trace::node::Reference;
use crate::trace::snapshot::Snapshot;
use crate::types::Site;

impl Dataflow {
    /// `None` if the step must run as it was recorded. A backward pass reads nearly every value, so is batched with its tape or not at all.
    pub(in crate::trace) fn of_snapshot(snapshot: &Snapshot) -> Option<Dataflow> {
        let ops = snapshot.ops();
        let calls = || ops.iter().zip(&snapshot.entries).enumerate().filter(|(_, (_, entry))| entry.is_op);
        let is_fixed = calls().any(|(_, ((kind, _), _))| kind.is_backward_pass || kind.is_spread());
        if is_fixed || !snapshot.shardings.is_empty() {
            return None;
        }
        let mut flow = Dataflow::default();
        let count = calls().next_back().map_or(0, |(_, (_, entry))| entry.numbers.end as usize);
        // By the snapshot's numbers.
        let mut values = vec![0; count];
        let inputs = snapshot.handles_to_inputs(&Vec::from_iter(0..snapshot.inputs.len()));
        for (input, handle) in snapshot.inputs.iter().zip(inputs) {
            values[input.number as usize] = flow.push_outside(handle);
        }
        let mut scalars = snapshot.scalars.iter();
        let mut outputs = snapshot.outputs.iter().peekable();
        let mut cursor = LogCursor::default();
        for (index, ((kind, origin), entry)) in calls() {
            let site = &origin.site;
            let operands = snapshot.operands_of(index).iter().map(|&number| values[number as usize]);
            let mut handle = |at: Reference| Handle::new(at, cursor.node(at));
            let results: SmallVec<[usize; 4]> = match &kind.op {
                Op::Scalar(..) => {
                    [flow.push_scalar(kind, *scalars.next().expect("each has its bits"), site)][..].into()
                }
                // Its readers must see its blocks.
                op if op.dequantizes().is_some() => [flow.push_outside(handle(entry.at))][..].into(),
                Op::Call(function) if kind.is_bulk() => {
                    let first = flow.calls.len();
                    let results = flow.push_body(&function.body, site, &Vec::from_iter(operands));
                    flow.opened.push((Name::of(kind, site), first..flow.calls.len()));
                    results.into()
                }
                _ => {
                    let results = flow.push_call(kind, site, operands.map(unwatched));
                    flow.values[results.start].handle = (!kind.has_parts()).then(|| handle(entry.at));
                    results.collect()
                }
            };
            for ((number, value), part) in entry.numbers.clone().zip(results).zip(0..) {
                values[number as usize] = value;
                if outputs.next_if_eq(&&number).is_some() {
                    let at = if kind.has_parts() { Reference { part, ..entry.at } } else { entry.at };
                    flow.wanted.push((handle(at), value));
                }
            }
        }
        drop(cursor);
        Some(flow)
    }

    /// The ops of an update or its like, whose set of parameters may be new at every step. Gives the outputs.
    fn push_body(&mut self, body: &Graph, site: Site, arguments: &[usize]) -> Vec<usize> {
        // That of a tuple is its first result's.
        let mut values = PerNode::<usize>::with_capacity(body.len());
        for (_, node) in body.iter() {
            let operands = node.operands.iter().map(|&operand| values[operand]);
            let value = match &node.op {
                Op::Input(number, _) => arguments[*number],
                Op::Result(number, _) => values[node.operands[0]] + number,
                op => {
                    let key = Fingerprint::of(&(op, body.types_of(&node.operands)));
                    let types = || match op.is_tuple() {
                        true => (0..).map_while(|number| op.result_type(number)).collect(),
                        false => vec![node.ty.clone()],
                    };
                    self.push_op(key, site, || (op.clone(), types(), None), operands.map(unwatched)).start
                }
            };
            values.push(value);
        }
        body.outputs.iter().map(|&output| values[output]).collect()
    }
}

fn unwatched(value: usize) -> Operand {
    Operand { value, is_watched: false }
}
