//! Chooses which values a device keeps in memory, and which it computes again. No result changes.
//!
//! No fused kernel spans a product, or a reduction over a batch. So a value that is read on both sides of one, as an activation's are by its gradient, is written
//! and read back: often in `f32`, although it follows from an array in half precision that is stored anyway. Where that moves more
//! bytes, the later reader gets its own copy of the ops. A barrier keeps XLA from merging the two copies again.

mod parts;
mod sources;

use rustc_hash::{FxHashMap, FxHashSet};
use sources::Sources;

use super::stages::Stages;
use crate::ir::{Graph, Id, Op, Operands, PerNode};
use crate::target::Target;
use crate::transform::prune;

pub fn rematerialize(graph: &Graph, target: &Target) -> Graph {
    let graph = &prune(&parts::fuse_parts(graph)).0;
    let stages = &Stages::of(graph, target);
    let mut copier = Copier::new(graph, stages, target);
    let copied = graph.map_nodes(|new, id, renamed| {
        let mut operands = Operands::new();
        for &operand in &graph[id].operands {
            operands.push(match stages.boundary_between(operand, id) {
                Some(boundary) if copier.is_shared(operand, boundary) => {
                    copier.copy(new, renamed, operand, boundary)
                }
                _ => renamed[operand],
            });
        }
        new.push(graph[id].op.clone(), &operands)
    });
    prune(&copied).0
}

struct Copier<'a> {
    graph: &'a Graph,
    stages: &'a Stages,
    /// Those that move the fewest bytes, for a kernel that reads nothing else.
    cheapest: PerNode<Sources>,
    /// Those from which the most is computed again, short of the arrays that such kernels read.
    farthest: PerNode<Sources>,
    /// Pairs of an array and a boundary, whose kernels read the array in any case.
    reads: FxHashSet<(Id, Id)>,
    /// By the node, and the boundary that the copy follows.
    copies: FxHashMap<(Id, Id), Id>,
}

impl<'a> Copier<'a> {
    fn new(graph: &'a Graph, stages: &'a Stages, target: &Target) -> Copier<'a> {
        let traffic = |&id: &Id| graph[id].ty.bytes() * if stages.is_stored[id] { 1 } else { 2 };
        let moves_less = |id: Id, arrays: &[Id]| {
            !stages.is_stored[id] && arrays.iter().map(traffic).sum::<usize>() < traffic(&id)
        };
        let cheapest = Sources::of_nodes(graph, &stages.first_needed, target, moves_less);
        let mut reads = FxHashSet::default();
        for (id, node) in graph.iter() {
            for &operand in node.operands.iter().filter(|&&operand| !cheapest[operand].is_kept()) {
                if let Some(boundary) = stages.boundary_between(operand, id) {
                    reads.extend(cheapest[operand].arrays.iter().map(|&array| (array, boundary)));
                }
            }
        }
        let is_read = FxHashSet::from_iter(reads.iter().map(|&(array, _)| array));
        let farthest = Sources::of_nodes(graph, &stages.first_needed, target, |id, _| !is_read.contains(&id));
        Copier { graph, stages, cheapest, farthest, reads, copies: FxHashMap::default() }
    }

    /// The mask of a ReLU, for one, follows from what the gradient of the norm before it reads.
    fn sources(&self, id: Id, boundary: Id) -> &Sources {
        let is_free =
            matches!(self.farthest[id].arrays[..], [array] if self.reads.contains(&(array, boundary)));
        if is_free { &self.farthest[id] } else { &self.cheapest[id] }
    }

    /// Whether an earlier kernel needs any of the ops. If none does, XLA itself leaves them to the later one.
    fn is_shared(&self, id: Id, boundary: Id) -> bool {
        self.sources(id, boundary).first_needed < self.stages.own[boundary].depth
    }

    /// It recurses no deeper than [`Target::max_fused_ops`] for each kind of source.
    fn copy(&mut self, new: &mut Graph, renamed: &PerNode<Id>, id: Id, boundary: Id) -> Id {
        if let Some(&copy) = self.copies.get(&(id, boundary)) {
            return copy;
        }
        let node = &self.graph[id];
        let sources = self.sources(id, boundary);
        let copy = if !sources.is_kept() {
            let operands: Operands =
                node.operands.iter().map(|&it| self.copy(new, renamed, it, boundary)).collect();
            new.push_copy(node, &operands)
        } else if sources.arrays.is_empty() {
            renamed[id]
        } else {
            // It waits for what a dot reads, which leaves the dot free to be fused with the copy.
            let after = if let Op::Dot(_) = self.graph[boundary].op {
                self.graph[boundary].operands[0]
            } else {
                boundary
            };
            new.push(Op::Barrier, &[renamed[id], renamed[after]])
        };
        self.copies.insert((id, boundary), copy);
        copy
    }
}
