//! Ends a segment before it would hold too much. Pieces are split greedily from their start, so that equal ones split alike.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::ir::{Id, Op};
use crate::passes::flow::Line;

/// A fused op may hold this many values of its own size, or the target's `max_fused_bytes` if that is more.
const MAX_HELD_VALUES: usize = 4;

/// XLA makes one loop of a chain of elementwise ops, so all that the chain reads exists at once. For a running total of many
/// products, that is every product.
pub fn split(line: &Line, piece: Range<usize>, max_bytes: usize) -> Vec<Range<usize>> {
    let (graph, mut parts, mut start) = (line.flow.graph, Vec::new(), piece.start);
    // For each value of this part, the bytes that die when it is last read.
    let mut held = FxHashMap::<Id, usize>::default();
    for position in piece.clone() {
        let id = line.nodes[position];
        let dying = line.flow.sources(id).filter(|&source| line.last_use(source) == position);
        let read = dying.filter_map(|source| held.remove(&source)).fold(0, usize::saturating_add);
        let (is_fused, own) = (graph[id].op.is_elementwise(), graph[id].ty.bytes());
        if is_fused && read > max_bytes.max(MAX_HELD_VALUES * own) {
            parts.push(std::mem::replace(&mut start, position + 1)..start);
            held.clear();
        } else {
            held.insert(id, if is_fused { read } else { own });
        }
    }
    parts.extend((start < piece.end).then_some(start..piece.end));
    parts
}

/// What passes between segments is allocated value by value, and what stays inside one as a single block. This splits only in
/// front of an op that fuses with nothing.
pub fn split_scratch(line: &Line, piece: Range<usize>, max_bytes: usize) -> Vec<Range<usize>> {
    let (graph, mut parts, mut start) = (line.flow.graph, Vec::new(), piece.start);
    let (mut held, mut total) = (FxHashMap::<Id, usize>::default(), 0);
    for position in piece.clone() {
        let id = &line.nodes[position];
        let is_scratch =
            |value: &&Id| line.last_use(**value) < piece.end && graph[**value].ty.bytes() <= max_bytes;
        let values = line.flow.values(id).iter().filter(is_scratch).map(|&it| (it, graph[it].ty.bytes()));
        let own: usize = values.clone().map(|(_, bytes)| bytes).sum();
        let op = &graph[*id].op;
        if total > 0 && total + own > max_bytes && (op.is_tuple() || matches!(op, Op::Dot(_) | Op::Conv(_))) {
            parts.push(std::mem::replace(&mut start, position)..position);
            (held, total) = Default::default();
        }
        let dying = line.flow.sources(*id).filter(|&source| line.last_use(source) == position);
        total = total + own - dying.filter_map(|source| held.remove(&source)).sum::<usize>();
        held.extend(values);
    }
    parts.extend((start < piece.end).then_some(start..piece.end));
    parts
}
