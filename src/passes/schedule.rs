//! Orders the invocations so that memory is given back early.

use std::collections::BTreeSet;

use petgraph::Direction::{Incoming, Outgoing};
use petgraph::graph::{DiGraph, NodeIndex};

use super::segment::{Cut, Slot};

#[derive(Clone, Copy)]
pub struct Transfer {
    pub slot: Slot,
    pub bytes: usize,
}

/// A node for each invocation, with the invocation's index, and an edge for each value that one passes to another. An
/// empty transfer keeps each collective after the one before.
pub fn dependencies(cut: &Cut) -> DiGraph<(), Transfer> {
    let mut graph = DiGraph::new();
    let mut writers: Vec<Option<NodeIndex>> = vec![None; cut.slots];
    let mut latest_collective = None;
    for invocation in &cut.invocations {
        let (node, segment) = (graph.add_node(()), &cut.segments[invocation.segment].graph);
        for (input, &id) in invocation.inputs.iter().zip(segment.inputs()) {
            if let Some(writer) = writers[input.slot] {
                graph.add_edge(writer, node, Transfer { slot: input.slot, bytes: segment[id].ty.bytes() });
            }
        }
        if cut.segments[invocation.segment].is_collective()
            && let Some((previous, slot)) = latest_collective.replace((node, invocation.outputs[0]))
        {
            graph.add_edge(previous, node, Transfer { slot, bytes: 0 });
        }
        invocation.outputs.iter().for_each(|&slot| writers[slot] = Some(node));
    }
    graph
}

/// Keeps the order of the line, except that an invocation that frees more than it stores for later invocations runs as soon
/// as it can. So a layer's update follows its backward pass, and the gradients do not pile up. It must save over `min_bytes`.
pub fn schedule(cut: &mut Cut, min_bytes: usize) {
    let graph = dependencies(cut);
    let mut readers = vec![0usize; cut.slots];
    graph.edge_weights().for_each(|transfer| readers[transfer.slot] += 1);
    cut.outputs.iter().for_each(|&slot| readers[slot] += 1);
    let mut waiting: Vec<usize> =
        graph.node_indices().map(|invocation| graph.edges_directed(invocation, Incoming).count()).collect();
    let priority = |invocation: NodeIndex, readers: &[usize]| {
        let dying =
            graph.edges_directed(invocation, Incoming).filter(|edge| readers[edge.weight().slot] == 1);
        let freed: u128 = dying.map(|edge| edge.weight().bytes as u128).sum();
        let stored: u128 = graph.edges(invocation).map(|edge| edge.weight().bytes as u128).sum();
        (freed <= stored + min_bytes as u128, invocation)
    };
    let mut ready: BTreeSet<_> =
        graph.externals(Incoming).map(|invocation| priority(invocation, &readers)).collect();
    let mut unscheduled: Vec<_> = cut.invocations.drain(..).map(Some).collect();
    while let Some((_, invocation)) = ready.pop_first() {
        cut.invocations.extend(unscheduled[invocation.index()].take());
        graph.edges_directed(invocation, Incoming).for_each(|edge| readers[edge.weight().slot] -= 1);
        for reader in graph.neighbors_directed(invocation, Outgoing) {
            waiting[reader.index()] -= 1;
            if waiting[reader.index()] == 0 {
                ready.insert(priority(reader, &readers));
            }
        }
    }
    mark_last_uses(cut);
}

pub fn mark_last_uses(cut: &mut Cut) {
    let mut needed_later = vec![false; cut.slots];
    cut.outputs.iter().for_each(|&slot| needed_later[slot] = true);
    for input in cut.invocations.iter_mut().rev().flat_map(|invocation| &mut invocation.inputs) {
        input.last = !std::mem::replace(&mut needed_later[input.slot], true);
    }
}
