//! Every pass, in order.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::canonicalize::canonicalize;
use super::choose::Notes;
use super::donate::donate;
use super::epilogue::fuse_epilogues;
use super::hoist::hoist;
use super::in_place::{read_before_updating, store_lookups};
use super::pad::{Decision, Dependence, History, Learning, Padded, pad};
use super::quotients::round_exactly;
use super::rematerialize::rematerialize;
use super::rewrite::{Report, RewriteLevel, rewrite};
use super::roll::roll;
use super::rows::fuse_rows;
use super::schedule::schedule;
use super::segment::Cut;
use super::select::{is_claimed, replace_early_calls, select_kernels};
use super::split::{Hints, by_sizes, splice, split};
use super::tile::tile;
use crate::ir::{Fingerprint, Function, Graph, Id, Op, PerNode};
use crate::target::{Routine, Target};
use crate::transform::{Legend, inline, lower_checks, prune};
use crate::types::{Sharding, Site};

/// Everything that decides a plan, and where each node was recorded.
pub struct Step {
    pub graph: Graph,
    /// For each input, whether nothing will be able to read it after the step.
    pub donatable: Vec<bool>,
    /// For each input. It is empty if none is sharded.
    pub shardings: Vec<Option<Arc<Sharding>>>,
    pub sites: PerNode<Site>,
    /// For each recorded op that is or holds a check, the node after the last that it became. Passes do not keep these up.
    pub check_ends: Vec<Id>,
    /// Stands for the types of the weights that its layers and optimizers use. Where those differ, the model is another one, and not
    /// this one at other sizes.
    pub weights: Fingerprint,
}

impl Step {
    /// With every input alike, and every node from one line.
    pub fn new(graph: Graph, is_donatable: bool, site: Site) -> Step {
        Step {
            donatable: vec![is_donatable; graph.inputs().len()],
            shardings: Vec::new(),
            sites: graph.per_node(site),
            check_ends: Vec::new(),
            weights: Fingerprint(0),
            graph,
        }
    }

    /// How many devices it is spread over.
    fn devices(&self) -> usize {
        let of_inputs = self.shardings.iter().flatten().map(|sharding| sharding.devices().len());
        of_inputs.chain(self.graph.meshes().iter().map(|mesh| mesh.len())).max().unwrap_or(1)
    }

    /// Gives the legend of each report, which is one more output.
    fn lower_checks(&mut self) -> Vec<Legend> {
        if !self.graph.has_checks() {
            return Vec::new();
        }
        let lowered = lower_checks(&self.graph);
        self.replace((lowered.graph, lowered.origins));
        lowered.legends
    }

    pub fn inline(&mut self, keeps: &dyn Fn(&Function) -> bool) {
        self.replace(inline(&self.graph, keeps));
        // The cutter skips any other dead node itself.
        if has_control_flow(&self.graph) {
            self.replace(prune(&self.graph));
        }
    }

    fn replace(&mut self, (graph, origins): (Graph, PerNode<Id>)) {
        (self.graph, self.sites) = (graph, origins.values().map(|&origin| self.sites[origin]).collect());
    }
}

fn has_control_flow(graph: &Graph) -> bool {
    graph.iter().any(|(_, node)| node.op.is_control_flow())
}

pub struct Pipeline<'a> {
    target: &'a Target,
    level: RewriteLevel,
    pub rewrite_time: Duration,
    pub cut_time: Duration,
    repeats: Notes,
    /// Without one, nothing is padded.
    pub history: Option<(&'a History, Learning<'a>)>,
    /// For the last step, if it could have been padded.
    pub padding: Option<Decision>,
}

/// Evaluates `$pass` inside a tracing span, and adds its duration to `$total`.
macro_rules! timed {
    ($total:expr, $name:literal, $pass:expr) => {{
        let (_span, start) = (tracing::debug_span!($name).entered(), Instant::now());
        let result = $pass;
        $total += start.elapsed();
        result
    }};
}

impl Pipeline<'_> {
    pub fn new(target: &Target, level: RewriteLevel) -> Pipeline<'_> {
        Pipeline {
            target,
            level,
            rewrite_time: Duration::ZERO,
            cut_time: Duration::ZERO,
            repeats: Notes::new(),
            history: None,
            padding: None,
        }
    }

    /// The passes for each new step. It is left inlined, which is how reports show it.
    pub fn on_step(&mut self, step: &mut Step) -> Cut {
        let keeps = |function: &Function| {
            function.dequantizes.is_some()
                || Routine::named(&function.name).is_some()
                || is_claimed(function, self.target)
        };
        let own_outputs = step.graph.outputs.len();
        let legends = timed!(self.rewrite_time, "checks", step.lower_checks());
        timed!(self.rewrite_time, "inline", step.inline(&keeps));
        let may_reorder = self.level >= RewriteLevel::Default;
        let rolled = || roll(&step.graph, &step.sites, self.target, &mut self.repeats);
        let rolled = timed!(self.cut_time, "roll", may_reorder.then(rolled).flatten());
        let has_parts = rolled.as_ref().is_some_and(|it| it.has_parts);
        let (mut graph, layout) = match rolled {
            Some(rolled) => (Cow::Owned(prune(&rolled.graph).0), Some(rolled.layout)),
            None => (Cow::Borrowed(&step.graph), None),
        };
        // Such a step may take longer to record than to run, so the next should be recorded meanwhile.
        let is_mostly_loops =
            2 * (graph.len() - graph.inputs().len()) < step.graph.len() - step.graph.inputs().len();
        if may_reorder && has_control_flow(&graph) {
            graph = Cow::Owned(timed!(self.rewrite_time, "hoist", hoist(&graph, self.target)));
        }
        let padded = timed!(self.rewrite_time, "pad", self.pad(&graph, step.weights));
        let latest = padded.as_ref().map_or(&*graph, |(padded, _)| &padded.graph);
        let stretches =
            padded.as_ref().and_then(|(_, it)| timed!(self.cut_time, "sizes", by_sizes(latest, it)));
        let mut cut = if let Some(outer) = &stretches {
            let inner = outer.segments.iter().map(|it| self.cut(&it.graph, step.devices(), Hints::default()));
            splice(outer, inner.collect(), latest.inputs().len())
        } else {
            let reports = (own_outputs..step.graph.outputs.len())
                .map(|it| layout.as_ref().map_or(it, |layout| layout.output(it)));
            // The loss needs the forward pass of every part, whose activations would then all be held.
            let hints =
                Hints { gives_numbers_early: is_mostly_loops && !has_parts, reports: reports.collect() };
            self.cut(latest, step.devices(), hints)
        };
        timed!(self.cut_time, "schedule", schedule(&mut cut));
        donate(
            &mut cut,
            layout.as_ref().map(|it| it.donatable(&step.donatable)).as_ref().unwrap_or(&step.donatable),
        );
        padded.iter().for_each(|(padded, _)| padded.connect(&graph, &mut cut));
        layout.into_iter().for_each(|layout| layout.connect(&mut cut));
        Cut { legends, ..cut }
    }

    fn pad(&mut self, graph: &Graph, weights: Fingerprint) -> Option<(Padded, PerNode<Dependence>)> {
        let (padded, decision) = pad(graph, weights, self.history?, self.target);
        self.padding = Some(decision);
        padded
    }

    /// The cut, and the passes before it that weigh sizes, and so must see the padded ones.
    fn cut(&mut self, graph: &Graph, devices: usize, hints: Hints) -> Cut {
        let graph = timed!(self.rewrite_time, "early kernels", replace_early_calls(graph, self.target));
        let graph = timed!(self.rewrite_time, "canonicalize", canonicalize(&graph, self.level, self.target));
        let may_reorder = self.level >= RewriteLevel::Default;
        let tiled =
            may_reorder.then(|| timed!(self.rewrite_time, "tile", tile(&graph, self.target, devices)));
        let graph = tiled.flatten().map_or(graph, Cow::Owned);
        timed!(self.cut_time, "split", split(&graph, self.target, hints, &mut self.repeats))
    }

    /// What became of the repeats of the steps so far.
    pub fn repeats(&self) -> Vec<String> {
        let line = |(note, &count): (&String, &usize)| {
            if count == 1 { note.clone() } else { format!("{note} (×{count})") }
        };
        self.repeats.iter().map(line).collect()
    }

    /// The passes for each new segment. They keep its inputs, scalar numbers and outputs.
    pub fn on_segment(&mut self, graph: &Graph) -> (Graph, Report) {
        let (graph, report) = timed!(self.rewrite_time, "rewrite", rewrite(graph, self.level, self.target));
        let graph = round_exactly(graph, self.target);
        let mut graph = select_kernels(&graph, self.target);
        if self.target.is_bound_by_memory && self.level > RewriteLevel::Off {
            graph = timed!(self.rewrite_time, "rematerialize", rematerialize(&graph, self.target));
            graph = store_lookups(&graph);
        }
        if let Some(min_side) = self.target.min_fused_side {
            graph = timed!(self.rewrite_time, "epilogues", fuse_epilogues(&graph, min_side));
        }
        if let Some(max_len) = self.target.max_fused_row {
            graph =
                timed!(self.rewrite_time, "rows", fuse_rows(&graph, max_len, self.target.min_fused_bytes));
        }
        let graph = graph.map_nodes(|new, id, renamed| {
            let node = &graph[id];
            let op = if node.op.is_control_flow() { self.on_bodies(&node.op) } else { node.op.clone() };
            new.push(op, &Vec::from_iter(node.operands.iter().map(|&operand| renamed[operand])))
        });
        (graph, report)
    }

    /// The body of a loop or a branch is never cut, and otherwise goes through the same passes.
    fn on_bodies(&mut self, op: &Op) -> Op {
        op.map_functions(|it| {
            let (body, _) = self.on_segment(&canonicalize(&it.body, self.level, self.target));
            it.with_body(read_before_updating(&body))
        })
    }
}
