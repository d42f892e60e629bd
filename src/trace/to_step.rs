//! A snapshot as a graph for the compiler. Only a step that is planned needs one.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Kind;
use super::cursor::LogCursor;
use super::snapshot::Snapshot;
use crate::ir::Origin;
use crate::ir::Repeats;
use crate::ir::{EntityRef, Fingerprint, Graph, Id, Op, Operands, PerNode};
use crate::passes::step::Step;
use crate::transform::expand_macros;

impl Snapshot {
    pub fn to_step(&self) -> Step {
        let ops = self.ops();
        let (graph, makers) = self.to_graph(&ops);
        let (graph, sources) = expand_macros(&graph);
        let entry_of_node = Vec::from_iter(sources.values().copied());
        let last_nodes = makers.iter().filter(|&(id, &index)| {
            let is_last = makers.get(Id::new(id.index() + 1)) != Some(&index);
            is_last && self.entries[index].is_op && ops[index].0.has_checks
        });
        let check_ends =
            last_nodes.map(|(last, _)| Id::new(entry_of_node.partition_point(|&id| id <= last))).collect();
        let mut donatable = vec![true; self.inputs.len()];
        for &position in &self.kept_inputs {
            donatable[position as usize] = false;
        }

        let is_op = |&(index, _): &(usize, _)| self.entries[index].is_op;
        // Each counts once, however many iterations a loop over its layer has.
        let weights = BTreeSet::from_iter(
            ops.iter().enumerate().filter(is_op).filter_map(|(_, (kind, _))| kind.weights),
        );
        let weights = Fingerprint::of(&weights);
        Step { graph, donatable, shardings: self.shardings.clone(), watches: Vec::new(), check_ends, weights }
    }

    /// The step's graph, in which each origin has its [repeat](Origin::repeat).
    pub fn to_counted_graph(&self) -> Graph {
        let mut ops = self.ops();
        let mut repeats = Repeats::default();
        for ((kind, origin), entry) in ops.iter_mut().zip(&self.entries) {
            if entry.is_op && !origin.is_backward {
                origin.repeat = repeats.count(origin.site, &kind.op);
            }
        }
        expand_macros(&self.to_graph(&ops).0).0
    }

    /// The kind and the origin of each entry.
    pub(super) fn ops(&self) -> Vec<(Arc<Kind>, Origin)> {
        let mut cursor = LogCursor::default();
        let op = |at| {
            let node = cursor.node(at);
            (Arc::clone(&node.kind), node.origin)
        };
        self.entries.iter().map(|entry| entry.at).map(op).collect()
    }

    /// Also gives, for each node, the entry that it comes from.
    fn to_graph(&self, ops: &[(Arc<Kind>, Origin)]) -> (Graph, PerNode<usize>) {
        let mut graph = Graph::default();
        let mut makers = Vec::new();
        // By the snapshot's numbers, which count up as these are pushed.
        let mut ids = Vec::<Id>::new();
        let mut inputs = self.inputs.iter().peekable();
        for (index, entry) in self.entries.iter().enumerate().filter(|(_, entry)| entry.is_op) {
            while let Some(input) = inputs.next_if(|input| input.number < entry.numbers.start) {
                let (kind, origin) = &ops[input.entry as usize];
                graph.attribute_to(Some(*origin));
                let kind = kind.results.get(input.result as usize).unwrap_or(kind);
                ids.push(graph.push_input(kind.ty.clone()));
                makers.push(input.entry as usize);
            }
            let (kind, origin) = &ops[index];
            graph.attribute_to(Some(*origin));
            let operands: Operands = self.operands_of(index).iter().map(|&it| ids[it as usize]).collect();
            let id = graph.push(kind.op_with_scalars_from(graph.scalar_count()), &operands);
            for (number, result) in kind.results.iter().enumerate() {
                ids.push(graph.push(Op::Result(number, result.ty.clone()), &[id]));
            }
            if !kind.has_parts() {
                ids.push(if kind.op.is_tuple() {
                    graph.push(Op::Result(0, kind.ty.clone()), &[id])
                } else {
                    id
                });
            }
            makers.resize(graph.len(), index);
        }
        graph.outputs = self.outputs.iter().map(|&number| ids[number as usize]).collect();
        (graph, makers.into())
    }
}
