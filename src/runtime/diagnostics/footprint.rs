//! Which tensors a program holds when it holds the most, counted from their shapes in the order of its ops.

use std::fmt::Write;

use indexmap::IndexMap;

use super::profile::HeldTensors;
use crate::ir::{Graph, Id, Op, Origin};
use crate::passes::storage;
use crate::types::{Error, Type};

/// How many an error lists.
const SHOWN_TENSORS: usize = 5;

#[derive(Clone)]
pub struct Held {
    pub ty: Type,
    pub origin: Option<Origin>,
}

pub struct Footprint {
    /// What it holds at its peak, beside its inputs.
    pub inner: Vec<Held>,
    pub outputs: Vec<Held>,
}

impl Footprint {
    pub fn of(graph: &Graph, donations: &[(usize, usize)]) -> Footprint {
        let sources = storage::sources(graph);
        let is_needed = graph.needed();
        let mut takes_memory = storage::stored(graph, &sources);
        for (id, node) in graph.iter() {
            takes_memory[id] &= is_needed[id] && !node.op.is_tuple() && !matches!(node.op, Op::Input(..));
        }
        for &(_, output) in donations {
            takes_memory[sources[graph.outputs[output]]] = false;
        }
        // A value that is not stored is computed inside its readers, which so read its operands.
        let mut last_uses = graph.per_node(0);
        graph.outputs.iter().for_each(|&output| last_uses[output] = graph.len());
        for (position, (id, node)) in graph.iter().enumerate().rev().filter(|(_, (id, _))| is_needed[*id]) {
            let is_fused = !takes_memory[id] && !storage::is_kernel(&node.op);
            let runs_at = if is_fused { last_uses[id].max(position) } else { position };
            node.operands.iter().for_each(|&operand| last_uses[operand] = last_uses[operand].max(runs_at));
        }
        let stored = || graph.iter().enumerate().filter(|(_, (id, _))| takes_memory[*id]);
        let mut changes = vec![0i128; graph.len() + 2];
        for (position, (id, node)) in stored() {
            changes[position] += node.ty.bytes() as i128;
            changes[last_uses[id].max(position) + 1] -= node.ty.bytes() as i128;
        }
        for position in 1..changes.len() {
            changes[position] += changes[position - 1];
        }
        let peak = (0..changes.len()).max_by_key(|&position| changes[position]).unwrap_or(0);
        let at_peak = stored().filter(|&(position, (id, _))| (position..=last_uses[id]).contains(&peak));
        Footprint {
            inner: at_peak.map(|(_, (id, _))| held(graph, id)).collect(),
            outputs: graph.outputs.iter().map(|&output| held(graph, output)).collect(),
        }
    }
}

/// What a loop stacks has the line of its rows.
fn held(graph: &Graph, id: Id) -> Held {
    let node = &graph[id];
    let mut origin = node.origin;
    if let Op::Result(number, _) = node.op
        && let Some(function) = graph[node.operands[0]].op.functions().last()
    {
        origin = function.body[function.body.outputs[number]].origin.or(origin);
    }
    Held { ty: node.ty.clone(), origin }
}

/// Those of one type from one line together, largest first.
pub fn grouped(tensors: Vec<Held>) -> Vec<HeldTensors> {
    let mut counts = IndexMap::<_, usize>::new();
    for Held { ty, origin } in tensors {
        if let Some(Origin { site, is_backward, .. }) = origin {
            *counts.entry((site.file(), site.line(), is_backward, ty)).or_default() += 1;
        }
    }
    let group = |((file, line, is_backward, ty), count): ((_, _, _, Type), usize)| HeldTensors {
        file,
        line,
        is_backward,
        count,
        dtype: ty.dtype,
        shape: ty.shape.to_vec(),
        bytes: ty.bytes().saturating_mul(count),
    };
    let mut groups = Vec::from_iter(counts.into_iter().map(group));
    groups.sort_by_key(|group| std::cmp::Reverse(group.bytes));
    groups
}

const HEADING: &str = "\nThe largest tensors at the peak:";

/// If memory has run out, adds the largest of `tensors` to the message, unless it has some.
pub fn with_largest(error: Error, tensors: Vec<Held>) -> Error {
    match error {
        Error::OutOfMemory(mut message) if !message.contains(HEADING) && !tensors.is_empty() => {
            message += HEADING;
            for group in grouped(tensors).iter().take(SHOWN_TENSORS) {
                _ = write!(message, "\n{group}");
            }
            Error::OutOfMemory(message)
        }
        other => other,
    }
}
