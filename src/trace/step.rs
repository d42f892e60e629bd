//! Evaluates all that a thread has pending.

use super::context::Context;
use super::current::max_pending;
use super::current::with_largest_tensors;
use super::deliveries::{Delivery, Recipient};
use super::handle::Handle;
use super::recorder::PendingNode;
use super::{context, evaluate, refuse_in_a_body};
use crate::runtime::Trigger;
use crate::types::{Result, Site};

/// Evaluates every tensor that this thread has recorded and that is still in use, and returns once the work is
/// queued and this thread's earlier steps on the same device have ended. It also waits for the other members of a
/// collective, for loops that are shared among the CPU's cores, and for room in the device's queue. Call
/// it at the end of each training step.
///
/// # Errors
/// If the backend cannot start, a segment does not compile or a value cannot fit in memory. Nothing has run
/// then: each tensor can still be read, and later steps evaluate it only if they need it.
///
/// With [`Config::check_nan`](crate::Config::check_nan), if a NaN or an infinity reaches a result.
///
/// Or if an [assertion](crate::Tensor::assert), or work, has failed that an earlier step had queued. That is reported here once, and by whatever reads or uses its
/// results.
#[track_caller]
pub fn mark_step() -> Result<()> {
    refuse_in_a_body("mark_step");
    // Waiting only after this step is queued keeps the device busy.
    let mut earlier = context::with(|context| context.in_flight.take_on(context.device));
    let due = context::with(|context| context.deliveries.queued);
    let outcome = queue_step();
    // This step has probably failed with them, which must not be reported again after the caller has recovered.
    let ended = earlier.wait().inspect_err(|_| _ = context::with(|context| context.in_flight.wait()));
    // What this step has to print may say why it has failed.
    let due = if outcome.is_ok() { due } else { usize::MAX };
    let delivered = evaluate::deliver(due, Trigger::here("mark_step"));
    ended.and(outcome).map_err(with_largest_tensors).and(delivered)
}

/// As [`mark_step`], but leaves earlier steps running, and their failures for later.
#[track_caller]
pub fn queue_step() -> Result<()> {
    let outcome = evaluate::all(take_pending(), Trigger::here("mark_step"));
    context::with(|Context { in_flight, deliveries, .. }| {
        in_flight.end_step();
        deliveries.queued = deliveries.queue.len();
    });
    outcome
}

/// As [`mark_step`], but also waits for this step to end.
#[track_caller]
pub fn finish_step() -> Result<()> {
    let outcome = queue_step();
    let ended = context::with(|context| context.in_flight.wait());
    let delivered = evaluate::deliver(usize::MAX, Trigger::here("mark_step"));
    ended.and(outcome).map_err(with_largest_tensors).and(delivered)
}

/// Has `recipient` called when this thread next waits for the step that computes the arrays, or else as the thread ends.
pub fn deliver_later(arrays: Vec<Handle>, recipient: Recipient) {
    fn flush() {
        if let Err(error) = evaluate::deliver(usize::MAX, Trigger::here("the end of a thread")) {
            eprintln!("markstep: {error}");
        }
    }
    context::with(|Context { deliveries, .. }| {
        deliveries.queue.push_back(Delivery { arrays, recipient });
        deliveries.flush = Some(flush);
    });
}

/// Until the result is dropped, no delivery that this thread asks for is made.
pub fn discard_deliveries() -> impl Drop {
    context::scoped(|context| &mut context.deliveries, Default::default())
}

pub fn take_pending() -> Vec<PendingNode> {
    let limit = context::with(|context| context.recorder.is_long()).then(max_pending);
    context::with(|context| context.recorder.take_pending(limit))
}

/// Shortens the list of pending nodes, and evaluates them if there are still too many.
#[cold]
pub fn sweep(site: Site) {
    let limit = max_pending();
    if !context::with(|context| context.recorder.sweep(limit)) {
        return;
    }
    if !context::with(|context| std::mem::replace(&mut context.recorder.has_warned, true)) {
        eprintln!(
            "markstep: warning: over {limit} ops are pending at {site}, so they are evaluated now. Call mark_step() \
             after each step, or raise MARKSTEP_MAX_PENDING"
        );
    }
    // The tensors stay pending if this fails, so reading one reports the error.
    let _ = evaluate::all(take_pending(), Trigger { action: "too many pending ops", site });
}
