//! How much memory the iterations of a map hold together.

use crate::ir::{Graph, Node, Op};
use crate::target::Target;
use crate::types::Type;

/// With each size rounded up to a power of two. A map is divided before its sizes are padded, and all the sizes of a bucket should
/// divide it alike.
pub fn rounded_bytes(ty: &Type) -> usize {
    let sizes = ty.shape.iter().map(|&size| if size == 0 { 0 } else { size.next_power_of_two() });
    sizes.fold(ty.dtype.size(), usize::saturating_mul)
}

/// The most that the graph holds at once beside its inputs and outputs, in its own order and with nothing fused.
pub fn peak_bytes(graph: &Graph, target: &Target) -> usize {
    // What each node frees. A view keeps what it is a view of.
    let mut freed = graph.per_node(0usize);
    let mut last_readers = graph.per_node(None);
    let mut is_output = graph.per_node(false);
    graph.outputs.iter().for_each(|&output| is_output[output] = true);
    let mut held = graph.per_node(0);
    for (id, node) in graph.iter().rev() {
        let last_reader = last_readers[id].unwrap_or(id);
        for &operand in &node.operands {
            let until = if node.op.is_view() { last_reader } else { id };
            last_readers[operand] = last_readers[operand].max(Some(until));
            is_output[operand] |= node.op.is_view() && is_output[id];
        }
        if !is_output[id] && !node.op.is_view() && !matches!(node.op, Op::Input(..)) {
            held[id] = rounded_bytes(&node.ty);
            freed[last_reader] = freed[last_reader].saturating_add(held[id]);
        }
    }
    let mut live = 0usize;
    let mut peak = 0;
    for (id, node) in graph.iter() {
        live = live.saturating_add(held[id]);
        peak = peak.max(live.saturating_add(inner_bytes(node, target)));
        live = live.saturating_sub(freed[id]);
    }
    peak
}

/// What a loop or a call holds while it runs. A kernel keeps its function's values out of memory.
fn inner_bytes(node: &Node, target: &Target) -> usize {
    let bodies = node.op.functions().iter().filter(|it| !node.op.is_view() && !target.offers(&it.name));
    bodies.map(|function| peak_bytes(&function.body, target)).max().unwrap_or(0)
}
