//! A snapshot as a graph for the compiler. Only a step that is planned needs one.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Kind;
use super::cursor::LogCursor;
use super::snapshot::Snapshot;
use crate::ir::{EntityRef, Fingerprint, Graph, Id, Op, Operands, PerNode};
use crate::passes::step::Step;
use crate::transform::{Origin, expand_macros};
use crate::types::Site;

impl Snapshot {
    pub fn to_step(&self) -> Step {
        let ops = self.ops();
        let (graph, makers) = self.to_graph(&ops);
        let (graph, origins) = expand_macros(&graph);
        let site = |&Origin { node, within }: &Origin| {
            let (kind, site) = &ops[makers[node]];
            within.and_then(|id| kind.sites.get(id)).unwrap_or(site).to_owned()
        };
        let entry_of_node = Vec::from_iter(origins.values().map(|origin| origin.node));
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
        let sites = origins.values().map(site).collect();
        let is_op = |&(index, _): &(usize, _)| self.entries[index].is_op;
        // Each counts once, however many iterations a loop over its layer has.
        let weights = BTreeSet::from_iter(
            ops.iter().enumerate().filter(is_op).filter_map(|(_, (kind, _))| kind.weights),
        );
        let weights = Fingerprint::of(&weights);
        Step { graph, donatable, shardings: self.shardings.clone(), sites, check_ends, weights }
    }

    /// The kind and the line of each entry.
    pub(super) fn ops(&self) -> Vec<(Arc<Kind>, Site)> {
        let mut cursor = LogCursor::default();
        let op = |at| {
            let node = cursor.node(at);
            (Arc::clone(&node.kind), node.site)
        };
        self.entries.iter().map(|entry| entry.at).map(op).collect()
    }

    /// Also gives, for each node, the entry that it comes from.
    fn to_graph(&self, ops: &[(Arc<Kind>, Site)]) -> (Graph, PerNode<usize>) {
        let mut graph = Graph::default();
        let mut makers = Vec::new();
        // By the snapshot's numbers, which count up as these are pushed.
        let mut ids = Vec::<Id>::new();
        let mut inputs = self.inputs.iter().peekable();
        for (index, entry) in self.entries.iter().enumerate().filter(|(_, entry)| entry.is_op) {
            while let Some(input) = inputs.next_if(|input| input.number < entry.numbers.start) {
                let (kind, _) = &ops[input.entry as usize];
                let kind = kind.results.get(input.result as usize).unwrap_or(kind);
                ids.push(graph.push_input(kind.ty.clone()));
                makers.push(input.entry as usize);
            }
            let (kind, _) = &ops[index];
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
