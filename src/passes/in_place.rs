//! Lets an array be updated in place although parts of its old value are read too, such as a carry in the gradient of `slice_update`.
//!
//! XLA would fuse such a read into its readers. They need not run before the update, so it would copy the whole array. In a
//! loop, the time would then grow as the square of its length. Here the read is stored, and the update waits for it.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Graph, Id, Op, PerNode};

pub fn read_before_updating(body: &Graph) -> Graph {
    let reads = reads_beside_updates(body);
    if reads.is_empty() {
        return body.clone();
    }
    let stored = reads.values().flatten().copied().collect();
    let mut copier = Copier { old: body, new: Graph::default(), renamed: body.per_node(None), stored };
    body.inputs().iter().for_each(|&input| copier.push(input, &[]));
    for (id, _) in body.iter() {
        let mut earlier = Vec::new();
        for &read in reads.get(&id).into_iter().flatten() {
            earlier.extend(copier.push_early(read));
        }
        copier.push(id, &earlier);
    }
    copier.new.outputs = body.outputs.iter().filter_map(|&output| copier.renamed[output]).collect();
    copier.new
}

/// Stores the rows that several ops read from a far larger input, such as an embedding's table. A GPU's compiler would look them up
/// again in each, and then copy the whole input if the program also overwrites it.
pub fn store_lookups(graph: &Graph) -> Graph {
    let readers = graph.reader_counts();
    graph.map_nodes(|new, id, renamed| {
        let node = &graph[id];
        let copy = new.push_renamed(node, renamed);
        let is_lookup = matches!(node.op, Op::Gather(_)) && {
            let table = &graph[node.operands[0]];
            matches!(table.op, Op::Input(..)) && table.ty.bytes() > 4 * node.ty.bytes()
        };
        if is_lookup && readers[id] > 1 { new.push_unfused(copy, &[]) } else { copy }
    })
}

/// For each update, the reads of its array that something else needs too.
fn reads_beside_updates(graph: &Graph) -> FxHashMap<Id, Vec<Id>> {
    let mut reads_of_arrays = FxHashMap::<Id, Vec<Id>>::default();
    for (id, node) in graph.iter().filter(|&(id, _)| graph.reads_a_part(id)) {
        reads_of_arrays.entry(node.operands[0]).or_default().push(id);
    }
    let mut found = FxHashMap::default();
    for (update, node) in graph.iter().filter(|(_, node)| node.op.is_update()) {
        let Some(reads) = reads_of_arrays.get(&node.operands[0]) else { continue };
        let is_needed = needed_apart_from(graph, update);
        let reads = Vec::from_iter(reads.iter().copied().filter(|&read| is_needed[read]));
        if !reads.is_empty() {
            found.insert(update, reads);
        }
    }
    found
}

/// For each node, whether an output depends on it by a path that avoids `update`.
fn needed_apart_from(graph: &Graph, update: Id) -> PerNode<bool> {
    let mut is_needed = graph.per_node(false);
    graph.outputs.iter().for_each(|&output| is_needed[output] = true);
    for (id, node) in graph.iter().rev() {
        if is_needed[id] && id != update {
            node.operands.iter().for_each(|&operand| is_needed[operand] = true);
        }
    }
    is_needed
}

struct Copier<'a> {
    old: &'a Graph,
    new: Graph,
    renamed: PerNode<Option<Id>>,
    stored: FxHashSet<Id>,
}

impl Copier<'_> {
    /// Copies a node unless that has been done. An update waits for the new nodes `earlier`, by way of its second operand.
    fn push(&mut self, id: Id, earlier: &[Id]) {
        if self.renamed[id].is_some() {
            return;
        }
        let node = &self.old[id];
        let mut operands = Vec::from_iter(node.operands.iter().filter_map(|&operand| self.renamed[operand]));
        if !earlier.is_empty() {
            operands[1] = self.new.push_unfused(operands[1], earlier);
        }
        let copy = self.new.push_copy(node, &operands);
        self.renamed[id] =
            Some(if self.stored.contains(&id) { self.new.push_unfused(copy, &[]) } else { copy });
    }

    /// Copies a read now, with what it needs, unless that takes an update which is still to come.
    fn push_early(&mut self, read: Id) -> Option<Id> {
        let mut missing = FxHashSet::default();
        let mut stack = vec![read];
        while let Some(id) = stack.pop() {
            if self.renamed[id].is_none() && missing.insert(id) {
                if self.old[id].op.is_update() {
                    return None;
                }
                stack.extend(&self.old[id].operands);
            }
        }
        let mut missing = Vec::from_iter(missing);
        missing.sort_unstable();
        missing.into_iter().for_each(|id| self.push(id, &[]));
        self.renamed[read]
    }
}
