//! Chooses the ops of each kernel, backwards from its last.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::matrix::Matrix;
use crate::ir::{Graph, Id, Op, PerNode, Readers};
use crate::passes::stages::Stages;
use crate::target::{FusionLimits, Target};
use crate::types::DType;

pub struct Region {
    pub matrix: Matrix,
    pub members: BTreeSet<Id>,
    /// The last member.
    pub root: Id,
    /// The members that another kernel computes too.
    shared: BTreeSet<Id>,
}

impl Region {
    fn owns(&self, id: Id) -> bool {
        self.members.contains(&id) && !self.shared.contains(&id)
    }
}

pub struct Finder<'a> {
    graph: &'a Graph,
    stages: Stages,
    max_ops: usize,
    readers: Readers,
    /// For a reduction of rows, and for what follows from one by cheap ops, the matrix that was reduced.
    reduced: PerNode<Option<Matrix>>,
    is_taken: PerNode<bool>,
}

impl<'a> Finder<'a> {
    pub fn new(graph: &'a Graph, target: &Target, limits: FusionLimits) -> Finder<'a> {
        let mut reduced = graph.per_node(None);
        for (id, node) in graph.iter() {
            let suits =
                |it: &Matrix| it.len <= target.max_held_row && (it.rows == 1 || it.len >= limits.min_row);
            let of_operands = node.operands.iter().filter_map(|&operand| reduced[operand]);
            let mut candidates = Matrix::reduced_by(graph, id).filter(suits).into_iter().chain(of_operands);
            reduced[id] = candidates.find(|it| it.fits(graph, id));
        }
        Finder {
            graph,
            stages: Stages::of(graph, target),
            max_ops: target.max_fused_ops,
            readers: graph.readers(),
            reduced,
            is_taken: graph.per_node(false),
        }
    }

    /// By their last members.
    pub fn regions(mut self) -> FxHashMap<Id, Region> {
        let mut regions = FxHashMap::default();
        for (root, node) in self.graph.iter().rev() {
            let matrix = self.reduced[root].filter(|it| it.fills(&node.ty) && node.op.is_elementwise());
            let Some(matrix) = matrix.filter(|_| !self.is_taken[root]) else { continue };
            let region = self.region(root, matrix);
            if self.pays(&region) {
                region.members.iter().for_each(|&member| self.is_taken[member] |= region.owns(member));
                regions.insert(root, region);
            }
        }
        regions
    }

    fn region(&self, root: Id, matrix: Matrix) -> Region {
        let graph = self.graph;
        let mut region = Region { matrix, members: [root].into(), root, shared: BTreeSet::new() };
        let mut candidates = BTreeSet::from_iter(graph[root].operands.iter().copied());
        while let Some(id) = candidates.pop_last().filter(|_| region.members.len() < self.max_ops) {
            if self.is_taken[id] || !matrix.fits(graph, id) || self.may_be_of_all_rows(id, matrix) {
                continue;
            }
            if !self.readers[id].iter().all(|reader| reader.is_some_and(|it| region.owns(it))) {
                if !self.is_computed_twice(id, root, matrix) {
                    continue;
                }
                region.shared.insert(id);
            }
            region.members.insert(id);
            candidates.extend(&graph[id].operands);
        }
        region
    }

    /// Whether each row reads the whole vector, in a square matrix. It may then hold the statistics of all rows, as when a graph's
    /// adjacency matrix is scaled by degrees on both sides, and each block of threads would reduce the whole matrix.
    fn may_be_of_all_rows(&self, id: Id, matrix: Matrix) -> bool {
        let graph = self.graph;
        let repeats_it = |&reader: &Id| match graph[reader].op {
            Op::Broadcast { axes, .. } => {
                matrix.flat_axes(&graph[id].ty, axes, &graph[reader].ty) == Some([1].into())
            }
            _ => false,
        };
        matrix.rows == matrix.len && self.readers[id].iter().flatten().any(repeats_it)
    }

    /// Whether that spares a wide array, as for the normalized values that the gradient of a norm's weight reads too.
    fn is_computed_twice(&self, id: Id, root: Id, matrix: Matrix) -> bool {
        let node = &self.graph[id];
        let runs_with_root =
            |&reader: &Id| self.stages.running_depth(reader) == self.stages.running_depth(root);
        let is_spared = node.ty.dtype == DType::F32 && self.readers[id].iter().flatten().all(runs_with_root);
        matrix.rows > 1
            && matrix.fills(&node.ty)
            && !self.stages.is_stored[id]
            && (is_spared || node.op.is_view() || self.graph.widens(id))
    }

    /// Whether it reduces anything, and no matrix would be written just for it.
    fn pays(&self, region: &Region) -> bool {
        let graph = self.graph;
        let operands = region.members.iter().flat_map(|&member| graph[member].operands.iter().copied());
        let inputs =
            operands.filter(|id| !region.members.contains(id) && region.matrix.fills(&graph[*id].ty));
        let inputs =
            Vec::from_iter(inputs.filter(|&id| !graph[id].operands.is_empty() || self.stages.is_stored[id]));
        let is_in_memory = |&id: &Id| {
            let has_other_reader =
                self.readers[id].iter().flatten().any(|reader| !region.members.contains(reader));
            self.stages.is_stored[id] || (has_other_reader && !graph[id].op.is_view())
        };
        let root = region.root;
        let widens = inputs.iter().all(|&id| graph[id].ty.bytes() < graph[root].ty.bytes());
        let moves_no_more = inputs.iter().all(is_in_memory) && (self.stages.is_stored[root] || !widens);
        region.members.iter().any(|&member| matches!(graph[member].op, Op::Reduce(..)))
            && (region.matrix.rows == 1 || moves_no_more)
    }
}
