//! Runs pending nodes, and reads the results.
//!
//! No lock is held across a step. Two threads may evaluate the same node at once; both get the same value, and
//! the first to promise it stores it.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::current::with_largest_tensors;
use super::cursor::{LogCursor, Releases};
use super::dynamic::{self, Outcome};
use super::node::{PartId, Reference};
use super::plans::{known_plan, new_plan, restore_resumed};
use super::promise::Promise;
use super::recorder::PendingNode;
use super::snapshot::Snapshot;
use super::{Handle, context, jobs, refuse_in_a_body, stored};
use super::{finite, launch};
use crate::distributed::Rank;
use crate::runtime::{Runtime, Trigger};
use crate::types::Error;
use crate::types::{Literal, Result};

/// Evaluates those of `nodes`, given in recorded order, that are still in use.
pub fn all(nodes: Vec<PendingNode>, trigger: Trigger) -> Result<()> {
    evaluate(|| &nodes, &|_| true, trigger)
}

/// Evaluates `roots` and nothing that they do not need. A collective needs those recorded before it, and a tuple gives
/// all of its results that are in use.
pub fn only<'a>(roots: impl Iterator<Item = &'a Handle>, trigger: Trigger) -> Result<()> {
    with_collectives(&Handle::pending_among(roots), 0, trigger)
}

/// As [`only`], but with the collectives recorded until `clock` as well.
fn with_collectives(roots: &[Handle], clock: u64, trigger: Trigger) -> Result<()> {
    let wanted = FxHashSet::from_iter(roots.iter().map(|root| root.at.whole().id()));
    let cone = || {
        let mut cone = Cone { nodes: Vec::new(), seen: FxHashSet::default(), last_collective: clock };
        cone.add(roots.iter().map(|root| root.at).collect());
        cone.add(context::with(|context| context.collectives.until(cone.last_collective)));
        cone.nodes.sort_by_key(|node| node.clock);
        cone
    };
    evaluate(cone, &|node| wanted.contains(&node.id()), trigger)
}

/// The pending nodes that some others need, each pinned.
struct Cone {
    nodes: Vec<PendingNode>,
    seen: FxHashSet<PartId>,
    /// The greatest clock of a collective among them.
    last_collective: u64,
}

impl Cone {
    /// The caller keeps the roots alive.
    fn add(&mut self, mut stack: Vec<Reference>) {
        let mut cursor = LogCursor::default();
        while let Some(at) = stack.pop() {
            let node = cursor.node(at);
            if node.is_pending(at.part) && self.seen.insert(at.whole().id()) {
                node.pins += 1;
                stack.extend(node.operands());
                self.nodes.push(PendingNode { at: at.whole(), clock: node.clock });
                if node.kind.op.is_collective() {
                    self.last_collective = self.last_collective.max(node.clock);
                }
            }
        }
    }
}

impl AsRef<[PendingNode]> for Cone {
    fn as_ref(&self) -> &[PendingNode] {
        &self.nodes
    }
}

impl Drop for Cone {
    fn drop(&mut self) {
        let mut cursor = LogCursor::default();
        let mut releases = Releases::default();
        for node in &self.nodes {
            cursor.unpin(node.at, &mut releases);
        }
        cursor.finish(releases);
    }
}

/// It first makes the thread's [deliveries](super::deliveries), whose arrays are computed in the same step.
#[track_caller]
pub fn read(array: &Handle, trigger: Trigger) -> Result<Arc<Literal>> {
    refuse_in_a_body(trigger.action);
    let mut roots = context::with(|context| Vec::from_iter(context.deliveries.arrays().cloned()));
    if roots.is_empty() {
        return read_alone(array, trigger);
    }
    roots.push(array.clone());
    let evaluated = apart(roots.iter(), trigger);
    let delivered = deliver(usize::MAX, trigger);
    evaluated.and(delivered).and_then(|()| read_alone(array, trigger))
}

fn read_alone(array: &Handle, trigger: Trigger) -> Result<Arc<Literal>> {
    if array.is_pending() {
        apart([array].into_iter(), trigger)?;
    }
    let _span = tracing::debug_span!("read").entered();
    stored::to_host(array).map_err(with_largest_tensors)
}

/// As [`only`], for a caller who reports this work's failure itself, so that none of it is kept.
fn apart<'a>(roots: impl Iterator<Item = &'a Handle>, trigger: Trigger) -> Result<()> {
    let _apart = context::scoped(|context| &mut context.in_flight, Default::default());
    only(roots, trigger)
}

/// Makes the first `count` of the thread's deliveries, and gives the first failure.
pub(super) fn deliver(count: usize, trigger: Trigger) -> Result<()> {
    let mut outcome = Ok(());
    for _ in 0..count {
        let first = context::with(|context| Some(context.deliveries.queue.front()?.arrays.clone()));
        let Some(arrays) = first else { break };
        // They are still pending if their step has failed.
        let values = apart(arrays.iter(), trigger)
            .and_then(|()| arrays.iter().map(|array| read_alone(array, trigger)).collect());
        let delivery = context::with(|context| context.deliveries.take_first());
        outcome = outcome.and((delivery.recipient)(values));
    }
    outcome
}

/// Evaluates `roots`, and waits for them and for all else that this thread has left running.
#[track_caller]
pub fn wait<'a>(mut roots: impl Iterator<Item = &'a Handle> + Clone, trigger: Trigger) -> Result<()> {
    refuse_in_a_body(trigger.action);
    let outcome = only(roots.clone(), trigger);
    context::with(|context| context.in_flight.wait()).and(outcome).map_err(with_largest_tensors)?;
    // Another thread may have computed one, or its failure may have been reported already.
    roots.try_for_each(|root| {
        let Some((buffer, suspect)) = stored::on_device(&stored::settled(root)?) else { return Ok(()) };
        buffer.storage().wait()?;
        suspect.map_or(Ok(()), |suspect| suspect.judge())
    })
}

/// What is left of a step after one try.
#[derive(PartialEq)]
enum Left {
    Nothing,
    /// It has changed, and is to be tried again.
    Changed,
    /// Whatever is still pending is to run as it was recorded.
    Rest,
}

/// `nodes` lists those that are pending, each time that it is called.
fn evaluate<N: AsRef<[PendingNode]>>(
    nodes: impl Fn() -> N,
    wanted: &dyn Fn(Reference) -> bool,
    trigger: Trigger,
) -> Result<()> {
    let mut left = Left::Changed;
    while left != Left::Nothing {
        left = try_step(nodes(), wanted, trigger, left == Left::Changed)?;
    }
    Ok(())
}

fn try_step(
    nodes: impl AsRef<[PendingNode]>,
    wanted: &dyn Fn(Reference) -> bool,
    trigger: Trigger,
    may_batch: bool,
) -> Result<Left> {
    if !PendingNode::any_is_pending(nodes.as_ref()) {
        return Ok(Left::Nothing);
    }
    let _span = tracing::info_span!("step", action = trigger.action, site = %trigger.site).entered();
    let runtime = Runtime::current()?;
    let mut snapshot = runtime.timing_hash(|| Snapshot::of(nodes.as_ref(), wanted));
    drop(nodes);
    let last_collective = snapshot.collectives().last().map(Handle::clock);
    // Every later step meets these as inputs. Computing them apart makes this step the same as those.
    let initial = snapshot.initial_values();
    let outcome = if initial.is_empty() {
        snapshot.find_shardings();
        run(snapshot, &runtime, trigger, may_batch)
    } else {
        let outputs = snapshot.output_nodes();
        drop(snapshot);
        let outcome = with_collectives(&initial, 0, trigger);
        drop(initial);
        outcome
            .and_then(|()| with_collectives(&outputs, last_collective.unwrap_or(0), trigger))
            .map(|()| Left::Nothing)
    };
    if runtime.checks_nan() {
        let evaluate = |array: &Handle| apart([array].into_iter(), trigger);
        if let Err(Error::NotFinite(report)) = outcome {
            // Its collectives have all run, so the rank keeps its place.
            return Err(Error::NotFinite(report + finite::undo_updates(&evaluate)));
        }
        finite::forget_what_has_ended();
    }
    if let (Err(error), Some(_)) = (&outcome, last_collective) {
        context::with(|context| context.collectives.clear());
        // The other ranks must not wait for this one, which has lost its place in the order of collectives.
        if let Some(Rank { world, index }) = context::with(|context| context.rank.clone()) {
            world.leave(index, format!("failed: {error}"));
        }
    }
    outcome
}

fn run(mut snapshot: Snapshot, runtime: &Runtime, trigger: Trigger, may_batch: bool) -> Result<Left> {
    let take = |node: &Handle| context::with(|context| context.collectives.take(node));
    let requests = snapshot.collectives().iter().map(take).collect::<Result<Vec<_>>>()?;
    if snapshot.outputs.is_empty() && requests.is_empty() {
        return Ok(Left::Nothing);
    }
    let device = runtime.check_device(context::device())?;
    let key = snapshot.key();
    restore_resumed(runtime);
    if runtime.checks_nan() {
        return finite::run(snapshot, &requests, runtime, device, trigger).map(|()| Left::Nothing);
    }
    let may_batch = may_batch && requests.is_empty() && !context::with(|context| context.is_in_machine);
    if may_batch {
        match jobs::offer(snapshot, key, runtime.place(device), trigger)? {
            Some(declined) => snapshot = declined,
            None => return Ok(Left::Nothing),
        }
    }
    let plan = match known_plan(runtime, key) {
        Some(plan) => plan,
        None if may_batch => {
            match dynamic::batch_step(snapshot, runtime, &|arrays| only(arrays.iter(), trigger)) {
                Outcome::Unchanged(unchanged) => snapshot = *unchanged,
                Outcome::Grouped => return Ok(Left::Changed),
                Outcome::Ran => return Ok(Left::Rest),
            }
            let plan = new_plan(runtime, key, trigger, snapshot.to_step())?;
            dynamic::note_plan(&snapshot, &plan, runtime);
            plan
        }
        None => new_plan(runtime, key, trigger, snapshot.to_step())?,
    };
    let execution = launch::prepare(&mut snapshot, &plan, runtime, device)?;
    let mut promise = Promise::new(snapshot.step_outputs());
    // This frees the recorded ops, and with them the last other handle to each donatable input.
    drop(snapshot);
    let execution = launch::advance(execution, &requests, &promise, &mut |_| {})
        .map_err(with_largest_tensors)
        .inspect_err(|error| promise.fail(error))?;
    let (outputs, queued) = execution.finish();
    promise.keep(outputs);
    launch::leave_running(queued);
    Ok(Left::Nothing)
}
