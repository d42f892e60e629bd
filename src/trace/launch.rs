//! Starts a plan on a snapshot's inputs, and takes it through its collectives.

use std::sync::Arc;

use super::inputs::Gatherer;
use super::promise::Promise;
use super::snapshot::Snapshot;
use super::{context, stored};
use crate::distributed::{self, Request};
use crate::runtime::{Buffer, Execution, Plan, Queued, Runtime};
use crate::types::Result;

#[inline]
pub fn prepare(
    snapshot: &mut Snapshot,
    plan: &Arc<Plan>,
    runtime: &Runtime,
    device: usize,
) -> Result<Execution> {
    let mut evidence = plan.blank_evidence();
    evidence.sites = std::mem::take(&mut snapshot.check_sites);
    let inputs = Gatherer { snapshot, plan, runtime, device }.gather(&mut evidence)?;
    evidence.judge_loops()?;
    let scalars = std::mem::take(&mut snapshot.scalars);
    let moved = &mut |number, row| stored::replace_copy(&snapshot.input(number), row, runtime);
    Execution::new(runtime.clone(), device, inputs, scalars, evidence, moved)
}

/// `requests` are for each of the step's collectives in turn, whose results are shown to `received`.
#[inline]
pub fn advance(
    mut execution: Execution,
    requests: &[Arc<Request>],
    promise: &Promise,
    received: &mut dyn FnMut(&Buffer),
) -> Result<Execution> {
    let mut requests = requests.iter();
    execution.profiler = context::with(|context| context.profiler.clone());
    while let Some(part) = execution.run()? {
        let request = requests.next().expect("each collective has its request");
        let join = |has_met| distributed::join(context::with(|it| it.rank.clone()), request, part, has_met);
        let result;
        (execution, result) = promise.progress.held_up(execution, join);
        let result = result?;
        received(&result);
        execution.resume(result);
    }
    Ok(execution)
}

/// Keeps the launches for their failures.
#[inline]
pub fn leave_running(queued: Queued) {
    context::with(|context| match context.is_in_machine {
        true => context.in_flight.add_early(queued),
        false => context.in_flight.add(queued),
    });
}
