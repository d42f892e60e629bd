//! Stores the values that XLA's CPU backend would fuse into a loop which LLVM could then not vectorise. No result changes.

use std::borrow::Cow;

use rustc_hash::FxHashMap;

use crate::ir::{Graph, Id, Op};
use crate::target::Target;

/// Stores what a loop's body splits into parts, such as the gates of a recurrent cell. XLA would make a function of a value that one
/// kernel reads at several places, and in it load the number of the iteration anew for each element.
pub fn store_split<'a>(body: &'a Graph, target: &Target) -> Cow<'a, Graph> {
    if !target.is_host {
        return Cow::Borrowed(body);
    }
    let mut parts = body.per_node(0);
    for (_, node) in body.iter().filter(|(_, node)| matches!(node.op, Op::Slice { .. })) {
        parts[node.operands[0]] += 1;
    }
    Cow::Owned(body.map_nodes(|new, id, renamed| {
        let copy = new.push_renamed(&body[id], renamed);
        if parts[id] > 1 && body[id].op.is_elementwise() { new.push_unfused(copy, &[]) } else { copy }
    }))
}

/// Stores a small array that repeats its elements along its last axis, such as a group norm's statistics, before it is broadcast.
/// The large loop would have to divide each index.
pub fn store_repeated<'a>(graph: &'a Graph, target: &Target) -> Cow<'a, Graph> {
    if !target.is_host {
        return Cow::Borrowed(graph);
    }
    // Whether neighbours along the last axis come from one element, by way of ops that fuse.
    let mut repeats = graph.per_node(false);
    for (id, node) in graph.iter() {
        repeats[id] = match node.op {
            Op::Reshape(_) if merges_copies(graph, id) => true,
            Op::Reshape(_) => repeats[node.operands[0]],
            _ => node.op.is_elementwise() && node.operands.iter().any(|&operand| repeats[operand]),
        };
    }
    let is_slow = |id: Id| {
        let node = &graph[id];
        let Op::Broadcast { axes, .. } = node.op else { return false };
        let keeps_last_axis = axes.iter().any(|axis| axis + 1 == node.ty.rank());
        keeps_last_axis && repeats[node.operands[0]] && node.ty.bytes() >= target.min_fused_bytes
    };
    if !graph.iter().any(|(id, _)| is_slow(id)) {
        return Cow::Borrowed(graph);
    }
    let mut stored = FxHashMap::default();
    Cow::Owned(graph.map_nodes(|new, id, renamed| {
        let node = &graph[id];
        if !is_slow(id) {
            return new.push_renamed(node, renamed);
        }
        let small = renamed[node.operands[0]];
        let small = *stored.entry(small).or_insert_with(|| new.push_unfused(small, &[]));
        new.push(node.op.clone(), &[small])
    }))
}

/// Whether the reshape merges an axis with the copies that a broadcast has put behind it.
fn merges_copies(graph: &Graph, id: Id) -> bool {
    let copies = &graph[graph[id].operands[0]];
    let Op::Broadcast { axes, .. } = copies.op else { return false };
    let is_last_new = !axes.is_empty() && !axes.contains(copies.ty.rank() - 1);
    is_last_new && graph[id].ty.shape.last() > copies.ty.shape.last()
}
