//! Which of a graph's values are in memory once XLA has fused its ops. It is a model for reports, and no pass acts on it.

use crate::ir::{Graph, Id, Op, PerNode};

/// For each node, the one whose memory it is read from.
pub fn sources(graph: &Graph) -> PerNode<Id> {
    let mut sources = PerNode::<Id>::with_capacity(graph.len());
    for (id, node) in graph.iter() {
        let is_view = node.op.is_view() || matches!(node.op, Op::Transpose(_) | Op::Barrier | Op::Shard(_));
        let source = node.operands.first().filter(|_| is_view).map_or(id, |&operand| sources[operand]);
        sources.push(source);
    }
    sources
}

/// For each node, whether it is in memory, rather than computed inside its readers.
pub fn stored(graph: &Graph, sources: &PerNode<Id>) -> PerNode<bool> {
    let mut is_stored = graph.per_node(false);
    for (id, node) in graph.iter() {
        is_stored[id] = is_kernel(&node.op) || matches!(node.op, Op::Input(..) | Op::Result(..));
        // A reduction computes its operand as it goes.
        if is_kernel(&node.op) && !matches!(node.op, Op::Reduce(..)) {
            node.operands.iter().for_each(|&operand| is_stored[sources[operand]] = true);
        }
    }
    graph.outputs.iter().for_each(|&output| is_stored[sources[output]] = true);
    is_stored
}

/// Whether the op ends a fusion.
pub fn is_kernel(op: &Op) -> bool {
    let is_heavy =
        matches!(op, Op::Dot(_) | Op::Conv(_) | Op::Reduce(..) | Op::Cumsum(_) | Op::Argsort { .. });
    let is_call = matches!(op, Op::Kernel(_)) || (!op.functions().is_empty() && !op.is_view());
    is_heavy || is_call || op.is_update() || op.is_collective()
}
