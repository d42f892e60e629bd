//! Every pass, in order.

use std::borrow::Cow;
use std::time::{Duration, Instant};

use super::canonicalize::canonicalize;
use super::choose::Notes;
use super::donate::donate;
use super::epilogue::fuse_epilogues;
use super::hoist::hoist;
use super::in_place::{read_before_updating, store_lookups};
use super::pad::{BucketCut, Decision, Form, Padder};
use super::quotients::round_exactly;
use super::rematerialize::rematerialize;
use super::rewrite::{Report, RewriteLevel, rewrite};
use super::roll::{Rolled, roll};
use super::rows::fuse_rows;
use super::schedule::schedule;
use super::segment::Cut;
use super::select::{is_claimed, replace_early_calls, select_kernels};
use super::split::Sharing;
use super::split::{Hints, by_sizes, for_scratch, splice, split};
use super::step::Step;
use super::tile::tile;
use super::vectorize::{store_repeated, store_split};
use crate::ir::{Function, Graph, Op};
use crate::target::{Routine, Target};
use crate::transform::{Legend, prune};

/// What a cut depends on, beside the graph.
#[derive(Hash)]
struct Surroundings {
    donatable: Vec<bool>,
    devices: usize,
    hints: Hints,
}

pub struct Pipeline<'a> {
    target: &'a Target,
    level: RewriteLevel,
    /// Off only to measure what equality saturation gains by itself.
    pub saturates: bool,
    pub sharing: Sharing,
    pub rewrite_time: Duration,
    pub cut_time: Duration,
    /// How many steps it has cut.
    pub cuts: u64,
    repeats: Notes,
    /// Without one, nothing is padded.
    pub padder: Option<Padder<'a>>,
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
            saturates: true,
            sharing: Sharing::default(),
            rewrite_time: Duration::ZERO,
            cut_time: Duration::ZERO,
            cuts: 0,
            repeats: Notes::new(),
            padder: None,
            padding: None,
        }
    }

    /// The passes for each new step. It is left inlined, which is how reports show it.
    pub fn on_step(&mut self, step: &mut Step) -> Cut {
        let own_outputs = step.graph.outputs.len();
        let legends = self.lower_calls(step);
        let form =
            timed!(self.rewrite_time, "form", self.padder.map(|_| Form::of(&step.graph, step.weights)));
        let rolled = timed!(self.cut_time, "roll", self.roll(step, form.as_ref()));
        let mut graph =
            rolled.as_ref().map_or(Cow::Borrowed(&step.graph), |it| Cow::Owned(prune(&it.graph).0));
        let surroundings = surroundings(step, own_outputs, rolled.as_ref(), &graph, self.sharing);
        if self.level >= RewriteLevel::Default && graph.has_control_flow() {
            graph = Cow::Owned(timed!(self.rewrite_time, "hoist", hoist(&graph, self.target)));
        }
        let form = form.map(|form| match &graph {
            Cow::Borrowed(_) => form,
            Cow::Owned(changed) => Form::of(changed, step.weights),
        });
        let padded = form.and_then(|form| self.padded_cut(&graph, &form, &surroundings));
        let mut cut = padded.unwrap_or_else(|| self.whole_cut(&graph, None, &surroundings));
        if let Some(rolled) = rolled {
            rolled.layout.connect(&mut cut);
        }
        Cut { legends, ..cut }
    }

    /// Lowers the step's checks and inlines its calls. Gives the legend of each report.
    pub fn lower_calls(&mut self, step: &mut Step) -> Vec<Legend> {
        let keeps = |function: &Function| {
            function.dequantizes.is_some()
                || function.is_opaque()
                || Routine::named(&function.name).is_some()
                || is_claimed(function, self.target)
        };
        let legends = timed!(self.rewrite_time, "checks", step.lower_checks());
        timed!(self.rewrite_time, "inline", step.inline(&keeps));
        legends
    }

    fn roll(&mut self, step: &Step, form: Option<&Form>) -> Option<Rolled> {
        let sized = self.padder.zip(form);
        if self.level < RewriteLevel::Default
            || sized.is_some_and(|(padder, form)| padder.stays_unrolled(form))
        {
            return None;
        }
        let rolled = roll(step, self.target, &mut self.repeats)?;
        if let Some((padder, form)) = sized {
            padder.note_rolled(form);
        }
        Some(rolled)
    }

    /// `None` if the step is to be exact. Only the first sizes in a bucket go through the passes.
    fn padded_cut(&mut self, graph: &Graph, form: &Form, surroundings: &Surroundings) -> Option<Cut> {
        let padder = self.padder?;
        let (choice, lease) = timed!(self.rewrite_time, "buckets", padder.choose(graph, form));
        self.padding = Some(Decision { form: form.hash, lease: lease.clone(), outcome: None });
        let choice = choice?;
        let shared = padder.cuts.get_or_make(choice.key(form, surroundings), || {
            let (padded, dependences) = timed!(self.rewrite_time, "pad", choice.apply(graph, self.target))?;
            let stretches =
                timed!(self.cut_time, "sizes", by_sizes(&padded.graph, &dependences, self.sharing));
            let earlier = std::mem::take(&mut self.repeats);
            let cut = self.whole_cut(&padded.graph, stretches, surroundings);
            Ok(BucketCut::new(padded, cut, std::mem::replace(&mut self.repeats, earlier)))
        });
        let outcome = shared.as_ref().map(|_| choice.describe()).map_err(String::clone);
        self.padding = Some(Decision { form: form.hash, lease, outcome: Some(outcome) });
        let shared = shared.ok()?;
        self.repeats.extend(shared.notes.clone());
        Some(shared.for_sizes(graph, &form.quantities))
    }

    /// Ready to run. Each of the `stretches` between sizes, if there are any, is cut apart.
    fn whole_cut(&mut self, graph: &Graph, stretches: Option<Cut>, surroundings: &Surroundings) -> Cut {
        let Surroundings { donatable, devices, hints } = surroundings;
        let mut cut = match stretches {
            Some(outer) => {
                let hints = Hints { sharing: self.sharing, ..Hints::default() };
                let inner = outer.segments.iter().map(|it| self.cut(&it.graph, *devices, &hints));
                splice(&outer, inner.collect(), graph.inputs().len(), self.sharing)
            }
            None => self.cut(graph, *devices, hints),
        };
        timed!(self.cut_time, "schedule", schedule(&mut cut, self.target.min_fused_bytes));
        donate(&mut cut, donatable);
        self.cuts += 1;
        cut
    }

    /// The cut, and the passes before it that weigh sizes, and so must see the padded ones.
    fn cut(&mut self, graph: &Graph, devices: usize, hints: &Hints) -> Cut {
        let graph = timed!(self.rewrite_time, "early kernels", replace_early_calls(graph, self.target));
        let graph = timed!(self.rewrite_time, "canonicalize", canonicalize(&graph, self.level, self.target));
        let may_reorder = self.level >= RewriteLevel::Default;
        let tiled =
            may_reorder.then(|| timed!(self.rewrite_time, "tile", tile(&graph, self.target, devices)));
        let graph = tiled.flatten().map_or(graph, Cow::Owned);
        let cut = timed!(self.cut_time, "split", split(&graph, self.target, hints, &mut self.repeats));
        let parts = cut.segments.iter().map(|segment| self.within_scratch(&segment.graph));
        splice(&cut, parts.collect(), graph.inputs().len(), self.sharing)
    }

    /// A segment that needs too much scratch memory is rewritten before it is split. No rule could match across its parts.
    fn within_scratch(&mut self, segment: &Graph) -> Cut {
        let parts = timed!(self.cut_time, "scratch", for_scratch(segment, self.target, self.sharing));
        if parts.invocations.len() == 1 {
            return parts;
        }
        let (rewritten, _) = self.rewrite(segment);
        timed!(self.cut_time, "scratch", for_scratch(&rewritten, self.target, self.sharing))
    }

    fn rewrite(&mut self, graph: &Graph) -> (Graph, Report) {
        let level = if self.saturates { self.level } else { RewriteLevel::Off };
        timed!(self.rewrite_time, "rewrite", rewrite(graph, level, self.target))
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
        let (graph, report) = self.rewrite(graph);
        let graph = round_exactly(graph, self.target);
        let mut graph = select_kernels(&store_repeated(&graph, self.target), self.target);
        if self.target.is_bound_by_memory && self.level > RewriteLevel::Off {
            graph = timed!(self.rewrite_time, "rematerialize", rematerialize(&graph, self.target));
            graph = store_lookups(&graph);
        }
        if let Some(limits) = self.target.fusion_limits {
            graph = timed!(self.rewrite_time, "epilogues", fuse_epilogues(&graph, self.target, limits));
            graph = timed!(self.rewrite_time, "rows", fuse_rows(&graph, self.target, limits));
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
            it.with_body(read_before_updating(&store_split(&body, self.target)))
        })
    }
}

/// `graph` is the step's, as it was `rolled`. The step's outputs after its `own_outputs` are reports on checks.
fn surroundings(
    step: &Step,
    own_outputs: usize,
    rolled: Option<&Rolled>,
    graph: &Graph,
    sharing: Sharing,
) -> Surroundings {
    let devices = step.devices();
    let reports = own_outputs..step.graph.outputs.len();
    let Some(Rolled { layout, has_parts, .. }) = rolled else {
        let hints = Hints { gives_numbers_early: false, reports: reports.collect(), sharing };
        return Surroundings { donatable: step.donatable.clone(), devices, hints };
    };
    let ops = |graph: &Graph| graph.len() - graph.inputs().len();
    // A step that is mostly loops may take longer to record than to run, so the next should be recorded meanwhile. But the loss of a
    // map in parts needs the forward pass of each, whose activations would then all be held.
    let gives_numbers_early = 2 * ops(graph) < ops(&step.graph) && !has_parts;
    let hints =
        Hints { gives_numbers_early, reports: reports.map(|it| layout.output(it)).collect(), sharing };
    Surroundings { donatable: layout.donatable(&step.donatable), devices, hints }
}
