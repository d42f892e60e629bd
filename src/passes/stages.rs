//! Which ops can share a fused kernel, and which values are in memory in any case.

use crate::ir::{Binary, Graph, Id, Op, PerNode};
use crate::target::Target;

/// Whether its operands and its result are all in memory.
fn is_opaque(op: &Op) -> bool {
    match op {
        Op::Dot(dot) => !dot.contract[0].is_empty(),
        Op::Conv(_) | Op::Kernel(_) | Op::Result(..) | Op::Argsort { .. } | Op::Barrier => true,
        op => !op.functions().is_empty() && !op.is_view(),
    }
}

/// Whether what reads the node is in another kernel than what it reads: a product and the like, or a large reduction that is not
/// one of short rows.
fn is_boundary(graph: &Graph, id: Id, target: &Target) -> bool {
    let node = &graph[id];
    let Op::Reduce(_, axes) = node.op else { return is_opaque(&node.op) };
    let terms = &graph[node.operands[0]].ty;
    let is_of_rows = axes.iter().all(|axis| axis >= node.ty.rank());
    let is_held = is_of_rows && terms.elements() <= target.max_held_row * node.ty.elements();
    !is_held && terms.bytes() >= target.min_fused_bytes
}

/// Whether it costs less than its own traffic.
pub fn is_cheap(op: &Op) -> bool {
    match op {
        Op::Binary(Binary::Threefry) => false,
        Op::Transpose(_) | Op::Slice { .. } | Op::DynamicSlice { .. } => true,
        op => op.is_elementwise() || op.is_view(),
    }
}

/// The longest path to a node, by its boundaries.
#[derive(Clone, Copy, Default)]
pub struct Stage {
    pub depth: usize,
    /// The last one on that path.
    pub boundary: Option<Id>,
}

pub struct Stages {
    pub own: PerNode<Stage>,
    /// The least depth at which something needs the value.
    pub first_needed: PerNode<usize>,
    /// Whether it is in memory, whatever this pass does.
    pub is_stored: PerNode<bool>,
}

impl Stages {
    pub fn of(graph: &Graph, target: &Target) -> Stages {
        let mut own = PerNode::<Stage>::with_capacity(graph.len());
        for (id, node) in graph.iter() {
            let latest = node
                .operands
                .iter()
                .map(|&operand| own[operand])
                .max_by_key(|stage| (stage.depth, stage.boundary));
            let latest = latest.unwrap_or_default();
            let next = Stage { depth: latest.depth + 1, boundary: Some(id) };
            own.push(if is_boundary(graph, id, target) { next } else { latest });
        }
        let mut stages =
            Stages { own, first_needed: graph.per_node(usize::MAX), is_stored: graph.per_node(false) };
        graph.outputs.iter().for_each(|&output| stages.is_stored[output] = true);
        for (id, node) in graph.iter().rev() {
            // A product reads through these.
            let passes_on = stages.is_stored[id] && matches!(node.op, Op::Reshape(_) | Op::Transpose(_));
            stages.is_stored[id] |= is_opaque(&node.op) || matches!(node.op, Op::Input(..));
            if stages.is_stored[id] || !is_cheap(&node.op) {
                stages.first_needed[id] = stages.running_depth(id);
            }
            for &operand in &node.operands {
                stages.first_needed[operand] = stages.first_needed[operand].min(stages.first_needed[id]);
                stages.is_stored[operand] |= passes_on || is_opaque(&node.op);
            }
        }
        stages
    }

    /// That of the kernel which computes the node. A boundary's own depth is that of its readers.
    pub fn running_depth(&self, id: Id) -> usize {
        self.own[id].depth - usize::from(self.own[id].boundary == Some(id))
    }

    /// The latest boundary that a fused reader waits for, and its operand does not.
    pub fn boundary_between(&self, operand: Id, reader: Id) -> Option<Id> {
        let stage = self.own[reader];
        stage.boundary.filter(|&boundary| boundary != reader && self.own[operand].depth < stage.depth)
    }
}
