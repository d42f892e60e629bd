//! Computes a huge product, and all that reads it, a block of rows at a time. It reorders sums.
//!
//! The logits of a language model and the scores of attention are far larger than what they are made from, and than what is
//! made of them. Such a product is a *seed*. One of its axes is followed through the ops that read it ([`place`]), as far as the
//! *exits*, where the values are small again ([`region`]). A scan then computes the exits block by block ([`recipe`], [`scan`]), and the
//! huge values are left unread.
//!
//! The graph holds the backward pass too, so a loss and its gradients share one scan. An exit that must wait for the whole of
//! another gets a later scan, which computes the seed again.

mod block;
mod gathers;
mod place;
mod recipe;
mod region;
mod scan;
mod trim;

use place::{Axis, Place};
use recipe::Recipe;
use region::{MAX_SCANS, MIN_GROWTH, Region};

use crate::ir::{EntityRef, Graph, Id, Op, greatest_common_divisor};
use crate::target::Target;
use crate::transform::prune;
use crate::types::Type;

/// A seed is computed more than once only if it would take one part in this many of the memory.
const MEMORY_SHARE: usize = 256;

/// `None` if nothing is tiled. The graph must be inlined, and runs on this many `devices` together.
pub fn tile(graph: &Graph, target: &Target, devices: usize) -> Option<Graph> {
    let tiler = Tiler {
        block_bytes: target.block_bytes.saturating_mul(devices),
        max_repeated_ratio: target.max_repeated_ratio,
        recomputed_bytes: target.memory_bytes.map_or(usize::MAX, |bytes| bytes / MEMORY_SHARE * devices),
        alignment: target.alignment,
        devices,
    };
    tiler.has_seed(graph).then(|| tiler.tile(graph))
}

struct Tiler {
    block_bytes: usize,
    max_repeated_ratio: usize,
    /// The least that is worth computing again.
    recomputed_bytes: usize,
    alignment: usize,
    devices: usize,
}

/// What comes of tiling a seed along one axis.
struct Candidate {
    scans: usize,
    /// Of the largest block of the seed.
    held_bytes: usize,
    /// What the iterations together read or add to, apart from their own blocks.
    repeated_bytes: usize,
    /// With the number of its nodes that came before the seed. `None` if one block would be the whole seed.
    tiled: Option<(Graph, usize)>,
}

/// A rewritten graph without its dead nodes, and what became of one node of it.
struct Pruned {
    graph: Graph,
    /// How many nodes come before it.
    before: usize,
    is_read: bool,
}

impl Pruned {
    fn around(graph: &Graph, id: Id) -> Pruned {
        let (graph, sources) = prune(graph);
        let before = sources.values().take_while(|&&source| source < id).count();
        Pruned { graph, before, is_read: sources.get(Id::new(before)) == Some(&id) }
    }
}

/// Takes each graph that `rewrite` offers for a node, if `array` of that node is no longer read there.
fn trim_all(
    mut graph: Graph,
    array: impl Fn(&Graph, Id) -> Id,
    rewrite: impl Fn(&Graph, Id) -> Option<Graph>,
) -> Graph {
    let mut next = 0;
    while next < graph.len() {
        let id = Id::new(next);
        next += 1;
        let Some(trimmed) = rewrite(&graph, id) else { continue };
        let trimmed = Pruned::around(&trimmed, array(&graph, id));
        if !trimmed.is_read {
            graph = trimmed.graph;
            next = trimmed.before;
        }
    }
    graph
}

impl Tiler {
    fn is_huge(&self, ty: &Type) -> bool {
        ty.bytes() / 2 > self.block_bytes
    }

    /// The last axis is never trimmed. It is the vocabulary, which is padded to make the products quicker.
    fn trim(&self, graph: Graph) -> Graph {
        let array = |graph: &Graph, id: Id| match graph[id].op {
            Op::DynamicSlice { .. } => graph[id].operands[0],
            _ => id,
        };
        let is_trimmed = |graph: &Graph, id: Id| match graph[id].op {
            Op::DynamicSlice { axis, .. } | Op::DynamicUpdate(axis) => {
                axis + 1 < graph[id].ty.rank() && self.is_huge(&graph[array(graph, id)].ty)
            }
            _ => false,
        };
        // A gradient may read the array that is sliced, so it goes first.
        let graph = trim_all(graph, array, |graph, id| {
            is_trimmed(graph, id).then(|| trim::without_zeros(graph, id))?
        });
        trim_all(graph, array, |graph, id| {
            is_trimmed(graph, id).then(|| trim::without_slice(graph, id, |it| self.is_seed(graph, it)))?
        })
    }

    fn is_seed(&self, graph: &Graph, id: Id) -> bool {
        let node = &graph[id];
        matches!(node.op, Op::Dot(_))
            && self.is_huge(&node.ty)
            && node.ty.elements() > MIN_GROWTH * graph[node.operands[0]].ty.elements()
    }

    fn has_seed(&self, graph: &Graph) -> bool {
        graph.iter().any(|(id, node)| {
            let mut bodies = node.op.functions().iter().filter(|_| node.op.is_control_flow());
            self.is_seed(graph, id) || bodies.any(|function| self.has_seed(&function.body))
        })
    }

    fn tile(&self, graph: &Graph) -> Graph {
        let graph = prune(graph).0;
        let is_recomputed = |id: Id| self.is_seed(&graph, id) && graph[id].ty.bytes() > self.recomputed_bytes;
        let picked = gathers::without_gathers(&graph, is_recomputed);
        // The first wins a tie, since the second computes more.
        let choices = [Some(graph), picked].into_iter().flatten().map(|it| self.tile_seeds(it));
        let graph = choices.min_by_key(|it| self.held_bytes(it)).expect("the graph itself is one");
        // A block that is still too large may have another axis.
        graph.map_nodes(|new, id, renamed| {
            let mut node = graph[id].clone();
            if node.op.is_control_flow() {
                node.op = node.op.map_functions(|it| it.with_body(self.tile(&it.body)));
            }
            new.push_renamed(&node, renamed)
        })
    }

    /// Of the seeds that are left, outside loops and branches.
    fn held_bytes(&self, graph: &Graph) -> usize {
        graph.iter().filter(|&(id, _)| self.is_seed(graph, id)).map(|(_, node)| node.ty.bytes()).sum()
    }

    fn tile_seeds(&self, graph: Graph) -> Graph {
        let mut graph = self.trim(graph);
        let mut next = 0;
        while let Some(seed) = (next..graph.len()).map(Id::new).find(|&id| self.is_seed(&graph, id)) {
            let candidates = (0..graph[seed].ty.rank()).filter_map(|axis| self.along(&graph, seed, axis));
            let best = candidates
                .min_by_key(|it| (it.scans, it.held_bytes.max(self.block_bytes), it.repeated_bytes));
            match best.and_then(|it| it.tiled) {
                Some(tiled) => (graph, next) = tiled,
                None => next = seed.index() + 1,
            }
        }
        graph
    }

    /// `None` if the seed would be held all the same.
    fn along(&self, graph: &Graph, mut seed: Id, axis: usize) -> Option<Candidate> {
        let bytes = graph[seed].ty.bytes();
        let size = graph[seed].ty.shape[axis];
        // If the axis is split among the devices, each then has its own share of every block.
        let outer = greatest_common_divisor(size, self.devices);
        let tiled_axis = Axis { length: size / outer };
        if tiled_axis.length == 1 {
            return None;
        }
        let mut candidate = Candidate { scans: 0, held_bytes: 0, repeated_bytes: 0, tiled: None };
        let mut is_whole = false;
        let max_scans = if bytes > self.recomputed_bytes { MAX_SCANS } else { 1 };
        while candidate.scans < max_scans {
            let latest = candidate.tiled.as_ref().map_or(graph, |(graph, _)| graph);
            let places = tiled_axis.through(latest, seed, None, Place { axis, outer })?;
            let region = Region::of(latest, seed, tiled_axis, places)?;
            let recipe = Recipe::new(latest, &region);
            let repeated_bytes = recipe.repeated_bytes();
            let block_bytes = self.block_bytes.max(repeated_bytes / self.max_repeated_ratio);
            let length = tiled_axis.block_length(bytes.div_ceil(block_bytes), self.alignment);
            is_whole |= length == tiled_axis.length;
            candidate.scans += 1;
            candidate.held_bytes = candidate.held_bytes.max(bytes / tiled_axis.length * length);
            candidate.repeated_bytes += repeated_bytes.saturating_mul(tiled_axis.length.div_ceil(length));

            let Pruned { graph: tiled, before, is_read } = Pruned::around(&recipe.scanned(length), seed);
            candidate.tiled = Some((tiled, before));
            if !is_read {
                return Some(Candidate { tiled: candidate.tiled.filter(|_| !is_whole), ..candidate });
            }
            seed = Id::new(before);
        }
        None
    }
}
