//! What the passes start from.

use std::sync::Arc;

use super::alarm::{Watch, push_alarm};
use crate::ir::{Fingerprint, Function, Graph, Id, Origin};
use crate::transform::{Legend, inline, lower_checks, prune};
use crate::types::{Sharding, Site};

/// Everything that decides a plan.
pub struct Step {
    pub graph: Graph,
    /// For each input, whether nothing will be able to read it after the step.
    pub donatable: Vec<bool>,
    /// For each input. It is empty if none is sharded.
    pub shardings: Vec<Option<Arc<Sharding>>>,
    /// For each output before the [alarm](super::alarm). It is empty if there is no alarm.
    pub watches: Vec<Watch>,
    /// For each recorded op that is or holds a check, the node after the last that it became. Passes do not keep these up.
    pub check_ends: Vec<Id>,
    /// Stands for the types of the weights that its layers and optimizers use. Where those differ, the model is another one, and not
    /// this one at other sizes.
    pub weights: Fingerprint,
}

impl Step {
    /// `watches` are for the step's outputs. No input is donated, since the step may have to be replayed or undone.
    pub fn add_alarm(&mut self, watches: &[Watch]) {
        self.donatable.fill(false);
        self.watches = watches.to_vec();
        let watched = Vec::from_iter(self.graph.outputs.iter().copied().zip(watches.iter().copied()));
        self.graph.attribute_to(None);
        let alarm = push_alarm(&mut self.graph, &watched);
        self.graph.outputs.push(alarm);
    }

    /// With every input alike, and from this line each node that has no origin.
    pub fn new(graph: Graph, is_donatable: bool, site: Site) -> Step {
        let graph = graph.map_nodes(|new, id, renamed| {
            new.attribute_to(Some(Origin::at(site)));
            new.push_renamed(&graph[id], renamed)
        });
        Step {
            donatable: vec![is_donatable; graph.inputs().len()],
            shardings: Vec::new(),
            watches: Vec::new(),
            check_ends: Vec::new(),
            weights: Fingerprint(0),
            graph,
        }
    }

    /// How many devices it is spread over.
    pub(super) fn devices(&self) -> usize {
        let of_inputs = self.shardings.iter().flatten().map(|sharding| sharding.devices().len());
        of_inputs.chain(self.graph.meshes().iter().map(|mesh| mesh.len())).max().unwrap_or(1)
    }

    /// Gives the legend of each report, which is one more output.
    pub(super) fn lower_checks(&mut self) -> Vec<Legend> {
        if !self.graph.has_checks() {
            return Vec::new();
        }
        let lowered = lower_checks(&self.graph);
        self.graph = lowered.graph;
        lowered.legends
    }

    pub fn inline(&mut self, keeps: &dyn Fn(&Function) -> bool) {
        self.graph = inline(&self.graph, keeps);
        // The cutter skips any other dead node itself.
        if self.graph.has_control_flow() {
            self.graph = prune(&self.graph).0;
        }
    }

    pub fn site(&self, id: Id) -> Option<Site> {
        Some(self.graph[id].origin?.site)
    }
}
