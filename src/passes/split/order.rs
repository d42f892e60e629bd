//! Orders the work so that each independent branch of a model is finished before the next begins.
//!
//! An ensemble is recorded as all forward passes, then all backward passes, then all updates. Here every node
//! joins the latest branch that it depends on, which gathers a member's three parts into one stretch. Equal
//! members then read alike, and a member's activations die before the next one starts. Within a branch the
//! recorded order stands, so a model that is a single chain keeps it throughout.

use crate::ir::{Id, Op, PerNode};
use crate::passes::flow::Flow;

/// Branches are numbered from 1. Work on the step's inputs alone belongs to none.
const NO_BRANCH: u32 = 0;

#[derive(Clone, Copy, Default)]
struct Place {
    branch: u32,
    /// The newest branch when the node was recorded.
    recorded_in: u32,
    /// The latest layer that the node depends on. A layer is a dot, convolution, gather or loop on new weights.
    layer: Option<Id>,
    /// Until there is a layer, the latest input that the node is made from.
    input: Option<Id>,
}

pub fn by_branch(flow: &Flow) -> Vec<Id> {
    let mut places = earliest_places(flow);
    delay_cheap_work(flow, &mut places);
    postpone_totals(flow, &mut places);
    let mut order = flow.work.clone();
    order.sort_by_key(|&id| places[id].branch);
    order
}

/// Moves to the front what the step's single numbers, its `reports` and its collectives need, and gives how much that is.
pub fn numbers_first(flow: &Flow, reports: &[usize], order: &mut [Id]) -> usize {
    let (graph, mut is_early) = (flow.graph, flow.graph.per_node(false));
    graph.outputs.iter().for_each(|&output| is_early[output] = graph[output].ty.rank() == 0);
    reports.iter().for_each(|&report| is_early[graph.outputs[report]] = true);
    for (id, node) in graph.iter().rev() {
        is_early[id] |= node.op.is_collective();
        if is_early[id] {
            node.operands.iter().for_each(|&operand| is_early[operand] = true);
        }
    }
    order.sort_by_key(|&id| !is_early[id]);
    order.partition_point(|&id| is_early[id])
}

fn earliest_places(flow: &Flow) -> PerNode<Place> {
    let graph = flow.graph;
    let mut places = graph.per_node(Place::default());
    graph.inputs().iter().for_each(|&input| places[input].input = Some(input));
    // An input is taken once a layer has read it, and a layer once another has followed it.
    let mut taken = graph.per_node(false);
    let mut take = |id: Id| !std::mem::replace(&mut taken[id], true);
    let (mut newest, mut latest_collective) = (NO_BRANCH, NO_BRANCH);
    for &id in &flow.work {
        let sources = flow.producers(id).map(|source| places[source]);
        let mut branch = sources.clone().map(|source| source.branch).max().unwrap_or(NO_BRANCH);
        let mut layer = sources.clone().filter_map(|source| source.layer).max();
        let inputs = sources.filter_map(|source| source.input);
        let may_be_layer =
            matches!(graph[id].op, Op::Dot(_) | Op::Conv(_) | Op::Gather(_)) || graph[id].op.is_tuple();
        if may_be_layer && inputs.clone().filter(|&input| take(input)).count() > 0 {
            if !layer.is_some_and(&mut take) {
                newest += 1;
                branch = newest;
            }
            layer = Some(id);
        }
        if graph[id].op.is_collective() {
            branch = branch.max(latest_collective);
            latest_collective = branch;
        }
        let input = if layer.is_none() { inputs.max() } else { None };
        places[id] = Place { branch, recorded_in: newest, layer, input };
    }
    places
}

/// Running work early saves nothing if it is elementwise, or reads only values that stay alive anyway. Such work
/// waits for its first reader, though no longer than where it was recorded.
fn delay_cheap_work(flow: &Flow, places: &mut PerNode<Place>) {
    let reads_only_shared = reads_only_shared(flow, places);
    let mut needed_by = flow.graph.per_node(u32::MAX);
    for &id in flow.work.iter().rev() {
        let place = &mut places[id];
        let op = &flow.graph[id].op;
        if !flow.is_output(id) && !op.is_collective() && (reads_only_shared[id] || op.is_elementwise()) {
            place.branch = needed_by[id].min(place.recorded_in);
        }
        for source in flow.producers(id) {
            needed_by[source] = needed_by[source].min(place.branch);
        }
    }
}

/// A total of single numbers from several branches, such as their losses, would chain the branches together. It is
/// left until all of them are done, so that they stay independent.
fn postpone_totals(flow: &Flow, places: &mut PerNode<Place>) {
    let (graph, mut is_total) = (flow.graph, flow.graph.per_node(false));
    for &id in &flow.work {
        let branch = places[id].branch;
        let is_other = |source: Id| ![NO_BRANCH, branch].contains(&places[source].branch);
        is_total[id] = graph[id].op.is_elementwise()
            && graph[id].ty.elements() == 1
            && flow.producers(id).any(|source| is_total[source] || is_other(source));
    }
    for &id in flow.work.iter().rev() {
        if is_total[id] {
            places[id].branch = u32::MAX;
        } else {
            flow.producers(id).for_each(|source| is_total[source] = false);
        }
    }
}

/// For each node but the layers, whether it is made only from the step's inputs and from values that several
/// other branches read, such as a batch's labels.
fn reads_only_shared(flow: &Flow, places: &PerNode<Place>) -> PerNode<bool> {
    let (mut is_shared, mut other_reader) = (flow.graph.per_node(false), flow.graph.per_node(None));
    flow.graph.inputs().iter().for_each(|&input| is_shared[input] = true);
    for &id in &flow.work {
        let branch = places[id].branch;
        for source in flow.producers(id).filter(|&source| places[source].branch != branch) {
            is_shared[source] |= *other_reader[source].get_or_insert(branch) != branch;
        }
    }
    let mut only_shared = flow.graph.per_node(false);
    for &id in flow.work.iter().filter(|&&id| places[id].layer != Some(id)) {
        only_shared[id] = flow.producers(id).all(|source| is_shared[source] || only_shared[source]);
    }
    only_shared
}
