//! Turns a step that missed the cache into a plan: it is cut, and each segment gets its program.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{Scope, ScopedJoinHandle};
use std::time::Instant;

use super::diagnostics::explain::{Outline, Recompile, Trigger};
use super::plan::RECENT_PLANS;
use super::plan::{Plan, Runnable};
use super::programs::{Devices, REFUSAL, is_refusal};
use super::verdict::Dependences;
use super::{KEPT_REPORTS, Runtime, Shared};
use crate::backend::cpu::{cores, tuning};
use crate::ir::{Fingerprint, Graph, Id};
use crate::passes::pad::{Decision, Declaration, Learning, Padder};
use crate::passes::picture::graphviz;
use crate::passes::segment::{Cut, Segment};
use crate::passes::split::Sharing;
use crate::passes::step::Step;
use crate::types::{Error, Result, Site};

impl Runtime {
    /// Keeps the plan under `key`, and says why it was needed. A step that is part of a `declaration` keeps
    /// its programs in memory for good.
    pub(crate) fn compile(
        &self,
        key: Fingerprint,
        step: Step,
        trigger: Trigger,
        declaration: Option<&Declaration>,
    ) -> Result<(Arc<Plan>, Recompile)> {
        let learning = match declaration {
            Some(declaration) => Learning::Declaring(declaration),
            None if self.0.allows_compiles.load(Ordering::Relaxed) => Learning::On,
            None => Learning::Off,
        };
        // An earlier plan of this very step would leave the report nothing to compare.
        self.0.caches.plans.lock().pop(&key);
        let (plan, report) = self.0.build_plan(step, trigger, learning, Sharing::AcrossLines)?;
        if declaration.is_some() {
            self.0.caches.pin(plan.programs());
        }
        self.0.caches.plans.lock().put(key, plan.clone());
        Ok((plan, report))
    }

    /// A plan that keeps its segments, each with its own lines. It is not cached.
    pub(crate) fn plan_to_profile(&self, step: Step, trigger: Trigger) -> Result<Arc<Plan>> {
        Ok(self.0.build_plan(step, trigger, Learning::Off, Sharing::WithinLines)?.0)
    }
}

impl Shared {
    fn build_plan(
        &self,
        mut step: Step,
        trigger: Trigger,
        learning: Learning,
        sharing: Sharing,
    ) -> Result<(Arc<Plan>, Recompile)> {
        let mesh = self.mesh_of(&step)?;
        let mut dependences = Dependences::of(&step);
        let target = if mesh.is_some() { self.target.on_a_mesh() } else { self.target };
        let (mut cut, loops, padding) = self.run_passes(&target, |passes| {
            passes.sharing = sharing;
            let padder = Padder { history: &self.caches.sizes, learning, cuts: &self.caches.cuts };
            passes.padder = (self.config.pads() && mesh.is_none()).then_some(padder);
            (passes.on_step(&mut step), passes.repeats(), passes.padding.take())
        });
        let form = padding.as_ref().map(|decision| decision.form);
        let (lease, padding) =
            padding.map_or_else(Default::default, |Decision { lease, outcome, .. }| (lease, outcome));
        dependences.set_legends(std::mem::take(&mut cut.legends), self.config.dry_run.is_some());
        self.check_sizes(&step, &cut)?;
        let key = step.graph.fingerprint();
        self.dump(key, "step.ir", || step.graph.to_string().into())?;
        self.dump(key, "step.dot", || graphviz(&cut, &trigger.to_string(), &target).into())?;
        let compiles_start = Instant::now();
        let runnables = match &mesh {
            Some(devices) => on_large_stack(|| self.partitioned_runnables(&mut cut, &step, devices))?,
            None => self.runnables_for(&cut, Devices::AnyOne),
        };
        let outline = Outline::of(&step);
        let runnables = runnables.map_err(|error| self.with_cause(error, &step, &outline, trigger));
        let (runnables, summaries): (Vec<_>, Vec<_>) = runnables?.into_iter().unzip();
        self.dump_launches(key, &cut, &runnables)?;
        if summaries.iter().any(Option::is_some) {
            tuning::trim_heap(compiles_start.elapsed());
        }
        // A padded step that compiles nothing can come at every iteration, and must be quick.
        let is_routine = padding.is_some() && summaries.iter().all(Option::is_none);
        let (difference, location) =
            self.difference(&step, &outline, if is_routine { RECENT_PLANS } else { usize::MAX });
        let report = Recompile {
            trigger: trigger.to_string(),
            difference,
            location,
            loops,
            padding: padding.as_ref().map(|outcome| match outcome {
                Ok(sizes) if sizes.is_empty() => {
                    "its offsets or constants keep changing, so they became data".into()
                }
                Ok(sizes) => format!("its sizes keep changing, so they were padded: {sizes}"),
                Err(reason) => format!("its sizes keep changing, but were not padded: {reason}"),
            }),
            programs: summaries.into_iter().flatten().collect(),
        };
        let is_profiled = matches!(sharing, Sharing::WithinLines);
        if !is_profiled {
            self.keep(&report);
        }
        let counts = self.count(&step, &cut, &runnables, trigger).map(Box::new);
        let compiled_share = compiled_share(&step.graph, &cut);
        if !is_profiled && !cut.segments.iter().any(Segment::is_collective) {
            cut.segments = Vec::new();
        }
        let plan = Plan {
            counts,
            compiled_share,
            lease,
            form,
            is_padded: matches!(padding, Some(Ok(_))),
            ..Plan::new(&step.graph, cut, runnables, outline, dependences, mesh)
        };
        Ok((plan.into(), report))
    }

    /// An operating system that overcommits would grant a hopeless allocation and later kill the process.
    fn check_sizes(&self, step: &Step, cut: &Cut) -> Result<()> {
        // Another device refuses it cleanly, and may hold only a shard of the value, or fuse it away.
        if !self.target.is_host {
            return Ok(());
        }
        // The step's graph knows the user's lines, but still has the arrays that were tiled away.
        let held = |graph| stored(graph).map(|id| graph[id].ty.bytes());
        let largest = cut.segments.iter().flat_map(|segment| held(&segment.graph)).max().unwrap_or(0);
        let graph = &step.graph;
        stored(graph).filter(|&id| graph[id].ty.bytes() <= largest).try_for_each(|id| {
            let node = &graph[id];
            self.check_fits(node.ty.bytes(), || {
                let place = node.origin.map(|origin| format!(" {origin}")).unwrap_or_default();
                format!("{} {}{place}", node.op.name(), node.ty)
            })
        })
    }

    /// Each segment's runnable, with a summary if it is new. New programs compile in parallel.
    pub(super) fn runnables_for(
        &self,
        cut: &Cut,
        devices: Devices,
    ) -> Result<Vec<(Runnable, Option<String>)>> {
        let segments = &cut.segments;
        let results = Vec::from_iter(
            segments
                .iter()
                .map(|it| self.ready(it, devices).map_or_else(OnceLock::new, |it| Ok((it, None)).into())),
        );
        let mut largest_first = Vec::from_iter((0..segments.len()).filter(|&it| results[it].get().is_none()));
        largest_first.sort_by_key(|&index| std::cmp::Reverse(segments[index].graph.len()));
        let (next, span) = (AtomicUsize::new(0), tracing::Span::current());
        let work = || {
            while let Some(&index) = largest_first.get(next.fetch_add(1, Ordering::Relaxed)) {
                results[index].get_or_init(|| span.in_scope(|| self.runnable_for(&segments[index], devices)));
            }
        };
        let workers = cores::count().min(largest_first.len());
        std::thread::scope(|scope| (0..workers).try_for_each(|_| start_compiler(scope, work).map(drop)))?;
        results
            .into_iter()
            .map(|result| result.into_inner().expect("the workers visit every segment"))
            .collect()
    }

    /// `None` if it needs the compiler.
    fn ready(&self, segment: &Segment, devices: Devices) -> Option<Runnable> {
        if segment.is_collective() {
            return Some(Runnable::Collective);
        }
        let program = self.caches.ready_program(devices.key(segment))?;
        self.metrics.lock().segment_hits += 1;
        Some(Runnable::Program(program))
    }

    fn runnable_for(&self, segment: &Segment, devices: Devices) -> Result<(Runnable, Option<String>)> {
        let (compiled, summary) = self.program_for(segment, devices)?;
        Ok((Runnable::Program(compiled), summary))
    }

    /// Adds to a refusal to compile what made the step a new one.
    fn with_cause(&self, error: Error, step: &Step, outline: &Outline, trigger: Trigger) -> Error {
        if !is_refusal(&error) {
            return error;
        }
        let (difference, location) = self.difference(step, outline, usize::MAX);
        let location = location.map(|site| format!(" (made at {site})")).unwrap_or_default();
        Error::Compile(format!("{REFUSAL}, and {trigger} met a new step: {difference}{location}"))
    }

    /// From the most similar of the `latest` plans to be used.
    fn difference(&self, step: &Step, outline: &Outline, latest: usize) -> (String, Option<Site>) {
        let cached = Vec::from_iter(self.caches.plans.lock().iter().take(latest).map(|it| it.1.clone()));
        outline.difference(step, cached.iter().rev().map(|plan| &plan.outline))
    }

    fn keep(&self, report: &Recompile) {
        tracing::info!("{report}");
        if self.config.explain {
            eprintln!("markstep: {report}");
        }
        let mut reports = self.recompiles.lock();
        if reports.len() == KEPT_REPORTS {
            reports.pop_front();
        }
        reports.push_back(report.clone());
    }
}

fn compiled_share(step: &Graph, cut: &Cut) -> f64 {
    let ops = |graph: &Graph| graph.len() - graph.inputs().len();
    let compiled: usize = cut.segments.iter().map(|segment| ops(&segment.graph)).sum();
    compiled.min(ops(step)) as f64 / ops(step).max(1) as f64
}

/// The nodes whose values take memory.
fn stored(graph: &Graph) -> impl Iterator<Item = Id> {
    let computed = graph.iter().filter(|(_, node)| !node.op.is_view()).map(|(id, _)| id);
    computed.chain(graph.outputs.iter().copied())
}

/// XLA's passes recurse, so they never run on the caller's stack, which may be small.
fn start_compiler<'a, T: Send + 'a>(
    scope: &'a Scope<'a, '_>,
    work: impl FnOnce() -> T + Send + 'a,
) -> Result<ScopedJoinHandle<'a, T>> {
    let started = std::thread::Builder::new().stack_size(256 << 20).spawn_scoped(scope, work);
    started.map_err(|error| Error::Compile(format!("cannot start a thread: {error}")))
}

pub(super) fn on_large_stack<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T> {
    std::thread::scope(|scope| {
        Ok(start_compiler(scope, work)?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
