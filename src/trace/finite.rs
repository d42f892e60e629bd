//! Runs a step that is [checked for NaN](crate::Config::check_nan).
//!
//! It runs as any other does, but with an [alarm](crate::passes::alarm), and its tensors get their values only once that has stayed quiet.
//! Otherwise its recorded ops are still there, to be replayed one by one, and each update can be given its old value back.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::current::with_largest_tensors;
use super::handle::Handle;
use super::plans::plan_for;
use super::promise::{Promise, StepOutputs};
use super::snapshot::Snapshot;
use super::undo::{Fate, Label, Receipt, Update};
use super::{context, dynamic, launch, stored};
use crate::distributed::Request;
use crate::ir::Fingerprint;
use crate::passes::alarm::Watch;
use crate::runtime::{Buffer, Finding, Runtime, Suspicion, Trigger};
use crate::types::{DType, Error, Result, Type};

/// Says that the arrays in `new` take the places of those in `old`, which a failed check is to put back.
pub fn note_update<'a>(
    new: impl IntoIterator<Item = &'a Handle>,
    old: impl IntoIterator<Item = &'a Handle>,
) -> Receipt {
    let receipt = Receipt::default();
    let update = Update {
        new: new.into_iter().cloned().collect(),
        old: old.into_iter().cloned().collect(),
        receipt: receipt.clone(),
    };
    // The arrays of a traced function never get values.
    if !super::frame::is_tracing() {
        context::with(|context| context.undo.updates.push(update));
    }
    receipt
}

/// Has reports call the array so, for as long as it is in use.
pub fn label(array: &Handle, label: Label) {
    if !super::frame::is_tracing() {
        let array = array.clone();
        context::with(|context| context.undo.labels.insert(array.id(), (array, label)));
    }
}

pub(super) fn run(
    mut snapshot: Snapshot,
    requests: &[Arc<Request>],
    runtime: &Runtime,
    device: usize,
    trigger: Trigger,
) -> Result<()> {
    let watches = watches(&snapshot, runtime);
    let plan = plan_for(runtime, Fingerprint::of(&(snapshot.key(), &watches)), trigger, || {
        let mut step = snapshot.to_step();
        step.add_alarm(&watches);
        step
    })?;
    let scalars = snapshot.scalars.clone();
    let execution = launch::prepare(&mut snapshot, &plan, runtime, device)?;
    let mut received = Vec::new();
    let nothing = Promise::new(StepOutputs::default());
    let execution =
        launch::advance(execution, requests, &nothing, &mut |result| received.push(result.clone()));
    let (mut outputs, queued) = execution.map_err(with_largest_tensors)?.finish();
    let alarm = outputs.take(watches.len());
    let alarm = outputs.rows.buffer(alarm).storage().download(&Type::scalar(DType::F32));
    // Bad data, or a failure of the device, is reported as it is in any step.
    let has_rung = alarm.is_ok_and(|sum| !sum.number(0).as_f64().is_finite());
    if has_rung && queued.iter().all(|(_, launch)| launch.wait().is_ok()) {
        investigate(&snapshot, &watches, scalars, received, runtime, device)?;
    }
    Promise::new(snapshot.step_outputs()).keep(outputs);
    launch::leave_running(queued);
    Ok(())
}

/// For each output.
fn watches(snapshot: &Snapshot, runtime: &Runtime) -> Vec<Watch> {
    let printed = context::with(|context| FxHashSet::from_iter(context.deliveries.arrays().map(Handle::id)));
    let masking_lines = runtime.masking_lines();
    if printed.is_empty() && masking_lines.is_empty() {
        return vec![Watch::NanOrInfinity; snapshot.outputs.len()];
    }
    let watch = |output: &Handle| match output {
        _ if printed.contains(&output.id()) => Watch::Nothing,
        _ if masking_lines.contains(&output.site()) => Watch::Nan,
        _ => Watch::NanOrInfinity,
    };
    snapshot.output_arrays().iter().map(watch).collect()
}

/// Fails unless it was a false alarm.
fn investigate(
    snapshot: &Snapshot,
    watches: &[Watch],
    scalars: Vec<u64>,
    received: Vec<Buffer>,
    runtime: &Runtime,
    device: usize,
) -> Result<()> {
    let inputs = snapshot.handles_to_inputs(&Vec::from_iter(0..snapshot.inputs.len()));
    let outputs = snapshot.output_arrays();
    let labels = |arrays: &[Handle]| {
        let label = |array: &Handle| context::with(|it| Some(it.undo.labels.get(&array.id())?.1.to_string()));
        Vec::from_iter(arrays.iter().map(label))
    };
    let suspicion = Suspicion {
        graph: snapshot.to_counted_graph(),
        input: &|number| stored::to_host(&inputs[number]),
        scalars,
        received,
        watches,
        input_labels: labels(&inputs),
        output_labels: labels(&outputs),
    };
    match runtime.investigate(suspicion, device)? {
        Finding::Fault(report) => Err(Error::NotFinite(report)),
        Finding::Harmless { masked_outputs } => {
            runtime.add_masking_lines(masked_outputs.into_iter().map(|number| outputs[number].site()));
            Ok(())
        }
    }
}

/// Gives each pending update the value that it was to replace. Returns what a report is to say of that.
pub(super) fn undo_updates(evaluate: &dyn Fn(&Handle) -> Result<()>) -> &'static str {
    let updates = context::with(|context| std::mem::take(&mut context.undo.updates));
    for Update { new, old, receipt } in &updates {
        // An old value may be pending too, as a weight is that was clamped after the update before.
        let value = |old| evaluate(old).and_then(|()| stored::settled(old)).ok();
        let pairs = Vec::from_iter(new.iter().zip(old).filter_map(|(new, old)| Some((new, value(old)?))));
        dynamic::give(pairs.into_iter());
        let _ = receipt.0.set(Fate::Undone);
    }
    if updates.is_empty() { "" } else { "\n  the model and the optimizer are as they were before the step" }
}

/// After a step.
pub(super) fn forget_what_has_ended() {
    let mut log = context::with(|context| std::mem::take(&mut context.undo));
    let is_pending = |update: &Update| !Handle::pending_among(update.new.iter()).is_empty();
    for update in log.updates.extract_if(.., |update| !is_pending(update)) {
        let _ = update.receipt.0.set(Fate::Kept);
    }
    log.labels.retain(|_, (array, _)| array.has_other_references());
    context::with(|context| context.undo = log);
}
