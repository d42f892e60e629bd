//! Runs pending nodes, and reads the results.
//!
//! No lock is held across a step. Two threads may evaluate the same node at once; both get the same value, and
//! the first to promise it stores it.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::inputs::Gatherer;
use super::node::{Handle, Node};
use super::promise::Promise;
use super::results::Stored;
use super::snapshot::Snapshot;
use super::{context, plan_for, refuse_in_a_body, stored};
use crate::distributed::{self, Rank, Request};
use crate::runtime::{Execution, Runtime, Trigger};
use crate::types::{Literal, Result};

/// Evaluates those of `nodes`, given in recorded order, that are still in use.
pub fn all(nodes: impl Iterator<Item = Arc<Node>>, trigger: Trigger) -> Result<()> {
    evaluate(nodes, &|_| true, trigger)
}

/// Evaluates `roots` and nothing that they do not need. A collective needs those recorded before it, and a tuple gives
/// all of its results that are in use.
pub fn only<'a>(roots: impl Iterator<Item = &'a Handle>, trigger: Trigger) -> Result<()> {
    with_collectives(roots.filter(|root| root.is_pending()).map(Handle::node), 0, trigger)
}

/// As [`only`], but with the collectives recorded until `clock` as well.
fn with_collectives<'a>(
    roots: impl Iterator<Item = &'a Arc<Node>>,
    mut clock: u64,
    trigger: Trigger,
) -> Result<()> {
    let roots: Vec<Arc<Node>> = roots.filter(|root| root.is_pending()).cloned().collect();
    let wanted: FxHashSet<*const Node> = roots.iter().map(Arc::as_ptr).collect();
    let (mut seen, mut nodes) = (FxHashSet::default(), Vec::new());
    let mut gather = |mut stack: Vec<Arc<Node>>, nodes: &mut Vec<Arc<Node>>| {
        while let Some(node) = stack.pop() {
            if seen.insert(Arc::as_ptr(&node))
                && let Some(work) = node.state().work()
            {
                stack.extend(work.operands().iter().map(|operand| operand.node().clone()));
                nodes.push(node.clone());
            }
        }
    };
    gather(roots, &mut nodes);
    clock = nodes
        .iter()
        .filter(|node| node.kind.op.is_collective())
        .fold(clock, |clock, node| clock.max(node.clock));
    gather(context::with(|context| context.collectives.until(clock)), &mut nodes);
    nodes.sort_by_key(|node| node.clock);
    evaluate(nodes.into_iter(), &|node| wanted.contains(&Arc::as_ptr(node)), trigger)
}

#[track_caller]
pub fn read(array: &Handle, trigger: Trigger) -> Result<Arc<Literal>> {
    refuse_in_a_body(trigger.action);
    if array.is_pending() {
        // The read itself reports this work's failure, so none of it is kept.
        let _apart = context::scoped(|context| &mut context.in_flight, Default::default());
        only([array].into_iter(), trigger)?;
    }
    let _span = tracing::debug_span!("read").entered();
    stored::to_host(array)
}

/// Evaluates `roots`, and waits for them and for all else that this thread has left running.
#[track_caller]
pub fn wait<'a>(mut roots: impl Iterator<Item = &'a Handle> + Clone, trigger: Trigger) -> Result<()> {
    refuse_in_a_body(trigger.action);
    let outcome = only(roots.clone(), trigger);
    context::with(|context| context.in_flight.wait()).and(outcome)?;
    // Another thread may have computed one, or its failure may have been reported already.
    roots.try_for_each(|root| {
        let (buffer, suspect) = match &*stored::settled(root)? {
            Stored::Device(copies, suspect) => (copies[0].clone(), suspect.clone()),
            _ => return Ok(()),
        };
        buffer.storage().wait()?;
        suspect.map_or(Ok(()), |suspect| suspect.judge())
    })
}

fn evaluate(
    nodes: impl Iterator<Item = Arc<Node>>,
    wanted: &dyn Fn(&Arc<Node>) -> bool,
    trigger: Trigger,
) -> Result<()> {
    let mut nodes = nodes.peekable();
    if nodes.peek().is_none() {
        return Ok(());
    }
    let _span = tracing::info_span!("step", action = trigger.action, site = %trigger.site).entered();
    let runtime = Runtime::current()?;
    let snapshot = runtime.timing_hash(|| Snapshot::of(nodes, wanted));
    let last_collective = snapshot.collectives().last().map(|node| node.clock);
    // Every later step meets these as inputs. Computing them apart makes this step the same as those.
    let initial = snapshot.initial_values();
    let outcome = if initial.is_empty() {
        run(snapshot, &runtime, trigger)
    } else {
        let outputs: Vec<Arc<Node>> = snapshot.givers().cloned().collect();
        drop(snapshot);
        let outcome = with_collectives(initial.iter(), 0, trigger);
        drop(initial);
        outcome.and_then(|()| with_collectives(outputs.iter(), last_collective.unwrap_or(0), trigger))
    };
    if let (Err(error), Some(_)) = (&outcome, last_collective) {
        context::with(|context| context.collectives.clear());
        // The other ranks must not wait for this one, which has lost its place in the order of collectives.
        if let Some(Rank { world, index }) = context::with(|context| context.rank.clone()) {
            world.leave(index, format!("failed: {error}"));
        }
    }
    outcome
}

fn run(mut snapshot: Snapshot, runtime: &Runtime, trigger: Trigger) -> Result<()> {
    let take = |node| context::with(|context| context.collectives.take(node));
    let requests = snapshot.collectives().map(take).collect::<Result<Vec<_>>>()?;
    if snapshot.outputs.is_empty() && requests.is_empty() {
        return Ok(());
    }
    let device = runtime.check_device(context::device())?;
    let plan = plan_for(runtime, snapshot.key(), trigger, || snapshot.to_step())?;
    let mut evidence = plan.blank_evidence();
    evidence.sites = std::mem::take(&mut snapshot.check_sites);
    let inputs = Gatherer { snapshot: &snapshot, plan: &plan, runtime, device }.gather(&mut evidence)?;
    evidence.judge_loops()?;
    let scalars = std::mem::take(&mut snapshot.scalars);
    let moved = &mut |number, row| stored::replace_copy(&snapshot.input(number), row, runtime);
    let execution = Execution::new(runtime.clone(), plan, device, inputs, scalars, evidence, moved)?;
    let mut promise = Promise::new(snapshot.step_outputs());
    // This frees the recorded ops, and with them the last other handle to each donatable input.
    drop(snapshot);
    let execution = advance(execution, &requests, &promise).inspect_err(|error| promise.fail(error))?;
    let queued = promise.keep(execution);
    context::with(|context| context.in_flight.add(queued));
    Ok(())
}

/// `requests` are for each of the step's collectives in turn.
fn advance(mut execution: Execution, requests: &[Arc<Request>], promise: &Promise) -> Result<Execution> {
    let mut requests = requests.iter();
    while let Some(part) = execution.run()? {
        let request = requests.next().expect("each collective has its request");
        let join = |has_met| distributed::join(context::with(|it| it.rank.clone()), request, part, has_met);
        let result;
        (execution, result) = promise.progress.held_up(execution, join);
        execution.resume(result?);
    }
    Ok(execution)
}
