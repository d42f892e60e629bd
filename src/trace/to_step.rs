//! A snapshot as a graph for the compiler. Only a step that misses the cache needs one.

use super::node::Node;
use super::snapshot::Snapshot;
use crate::ir::{EntityRef, Graph, Id, Op, Operands, PerNode};
use crate::passes::pipeline::Step;
use crate::transform::{Origin, expand_macros};

impl Snapshot {
    pub fn to_step(&self) -> Step {
        let (graph, makers) = self.to_graph();
        let (graph, origins) = expand_macros(&graph);
        let site = |&Origin { node, within }: &Origin| {
            let Node { kind, site, .. } = &*self.entries[makers[node]].node;
            within.and_then(|id| kind.sites.get(id)).unwrap_or(site).to_owned()
        };
        let entry_of_node = Vec::from_iter(origins.values().map(|origin| origin.node));
        let last_nodes = makers.iter().filter(|&(id, &index)| {
            let entry = &self.entries[index];
            let is_last = makers.get(Id::new(id.index() + 1)) != Some(&index);
            is_last && !entry.is_stored && entry.node.kind.has_checks
        });
        let check_ends =
            last_nodes.map(|(last, _)| Id::new(entry_of_node.partition_point(|&id| id <= last))).collect();
        let mut donatable = vec![true; self.inputs.len()];
        for &position in &self.kept_inputs {
            donatable[position as usize] = false;
        }
        let sites = origins.values().map(site).collect();
        Step { graph, donatable, shardings: self.shardings.clone(), sites, check_ends }
    }

    /// Also gives, for each node, the entry that it comes from.
    fn to_graph(&self) -> (Graph, PerNode<usize>) {
        let mut graph = Graph::default();
        let mut makers = Vec::new();
        // By the snapshot's numbers, which count up as these are pushed.
        let mut ids = Vec::<Id>::new();
        let mut inputs = self.inputs.iter().peekable();
        for (index, entry) in self.entries.iter().enumerate().filter(|(_, entry)| !entry.is_stored) {
            while let Some(input) = inputs.next_if(|input| input.number < entry.first) {
                let kind = &self.entries[input.entry as usize].node.kind;
                let kind = kind.results.get(input.result as usize).unwrap_or(kind);
                ids.push(graph.push_input(kind.ty.clone()));
                makers.push(input.entry as usize);
            }
            let kind = &entry.node.kind;
            let operands: Operands = self.operands_of(index).iter().map(|&it| ids[it as usize]).collect();
            let id = graph.push(kind.op_with_scalars_from(graph.scalar_count()), &operands);
            if kind.results.is_empty() {
                ids.push(id);
            }
            for (number, result) in kind.results.iter().enumerate() {
                ids.push(graph.push(Op::Result(number, result.ty.clone()), &[id]));
            }
            makers.resize(graph.len(), index);
        }
        graph.outputs = self.outputs.iter().map(|&number| ids[number as usize]).collect();
        (graph, makers.into())
    }
}
