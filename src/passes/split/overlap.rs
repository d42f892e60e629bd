//! Moves collectives ahead of the work that they do not need, so that the two overlap.
//!
//! Launches only queue work, while a collective holds up its thread. So each goes where the next one's operand is ready: its own
//! is then in an earlier segment, and the device has another to run meanwhile.

use crate::ir::{Id, Op};
use crate::passes::flow::Flow;

pub fn overlap_collectives(flow: &Flow, order: &mut [Id]) {
    let graph = flow.graph;
    let collectives = Vec::from_iter(order.iter().copied().filter(|&id| graph[id].op.is_collective()));
    if collectives.len() < 2 {
        return;
    }
    // For each node: its place in the line, and the last place of the work that it must follow. Packing counts as no work.
    let (mut places, mut ready) = (graph.per_node(0), graph.per_node(0));
    let is_packing = |id: Id| matches!(graph[id].op, Op::Concat(_) | Op::Convert(_) | Op::Reshape(_));
    let mut products_until = vec![0];
    for (place, &id) in (1..).zip(&*order) {
        let follows = flow.producers(id).map(|source| ready[source]).max().unwrap_or(0);
        (places[id], ready[id]) = (place, if is_packing(id) { follows } else { place });
        let is_product =
            matches!(graph[id].op, Op::Dot(_) | Op::Conv(_)) || !graph[id].op.functions().is_empty();
        products_until.push(products_until[place - 1] + usize::from(is_product));
    }
    let operand_ready = |id: Id| flow.producers(id).map(|source| ready[source]).max().unwrap_or(0);
    let mut earliest = 0;
    for (number, &collective) in collectives.iter().enumerate() {
        let next = collectives.get(number + 1).map_or(usize::MAX, |&next| operand_ready(next));
        earliest = earliest.max(operand_ready(collective)).max(next).min(places[collective]);
        // Passing only scraps of work would gain nothing, and cut them into more programs.
        if products_until[earliest] == products_until[places[collective]] {
            earliest = places[collective];
            continue;
        }
        places[collective] = earliest;
        let mut packing = Vec::from_iter(flow.producers(collective));
        while let Some(id) = packing.pop() {
            if is_packing(id) && places[id] > ready[id] {
                places[id] = ready[id];
                packing.extend(flow.producers(id));
            }
        }
    }
    // What has moved shares a place with the work that it follows, and stays behind that.
    order.sort_by_key(|&id| places[id]);
}
