//! Which tensors a whole step holds at its peak.

use rustc_hash::FxHashMap;

use super::footprint::{self, Footprint, Held};
use crate::passes::segment::{Invocation, Slot};
use crate::runtime::Runtime;
use crate::runtime::plan::{Plan, RECENT_PLANS, Runnable};
use crate::types::Error;

pub fn total_bytes<'a>(tensors: impl IntoIterator<Item = &'a Held>) -> usize {
    tensors.into_iter().fold(0, |total, held| total.saturating_add(held.ty.bytes()))
}

/// What waits between a plan's invocations, beside the step's inputs.
#[derive(Default)]
struct Waiting<'a> {
    slots: FxHashMap<Slot, &'a Held>,
    bytes: usize,
}

impl<'a> Waiting<'a> {
    fn after(&mut self, plan: &Plan, invocation: &Invocation, footprint: Option<&'a Footprint>) {
        let mut freed = FxHashMap::default();
        for (number, input) in invocation.inputs.iter().enumerate().filter(|(_, input)| input.last) {
            freed.extend(self.slots.remove(&input.slot).map(|held| (number, held)));
        }
        self.bytes -= total_bytes(freed.values().copied());
        let (Runnable::Program(program), Some(footprint)) = (&plan.runnables[invocation.segment], footprint)
        else {
            return;
        };
        for ((&slot, output), held) in invocation.outputs.iter().zip(&program.outputs).zip(&footprint.outputs)
        {
            // One that overwrites an input of the step is counted as that.
            if output.overwrites.is_none_or(|input| freed.contains_key(&input)) {
                self.slots.insert(slot, held);
                self.bytes += held.ty.bytes();
            }
        }
    }
}

/// `footprint` gives that of the segment with some number, unless it is a collective.
pub fn tensors_at_peak<'a>(plan: &'a Plan, footprint: impl Fn(usize) -> Option<&'a Footprint>) -> Vec<Held> {
    let invocations = &plan.cut.invocations;
    let inner = |invocation: &Invocation| footprint(invocation.segment).into_iter().flat_map(|it| &it.inner);
    let mut waiting = Waiting::default();
    let mut totals = Vec::new();
    for invocation in invocations {
        totals.push(waiting.bytes.saturating_add(total_bytes(inner(invocation))));
        waiting.after(plan, invocation, footprint(invocation.segment));
    }
    let inputs = plan.outline.inputs.iter().zip(&plan.outline.input_origins);
    let mut held = Vec::from_iter(inputs.map(|(ty, &origin)| Held { ty: ty.clone(), origin }));
    if let Some(peak) = (0..totals.len()).max_by_key(|&number| totals[number]) {
        let mut waiting = Waiting::default();
        for invocation in &invocations[..peak] {
            waiting.after(plan, invocation, footprint(invocation.segment));
        }
        held.extend(waiting.slots.into_values().chain(inner(&invocations[peak])).cloned());
    }
    held
}

impl Runtime {
    /// If memory has run out, adds what the largest of the latest steps holds. The device may say so after later steps have been queued.
    pub(crate) fn with_largest_tensors(&self, error: Error) -> Error {
        if !matches!(error, Error::OutOfMemory(_)) {
            return error;
        }
        let plans = Vec::from_iter(
            self.0.caches.plans.lock().iter().take(RECENT_PLANS).map(|(_, plan)| plan.clone()),
        );
        let peaks = plans.iter().map(|plan| {
            tensors_at_peak(plan, |segment| match &plan.runnables[segment] {
                Runnable::Program(program) => Some(&program.footprint),
                Runnable::Collective => None,
            })
        });
        footprint::with_largest(error, peaks.max_by_key(|held| total_bytes(held)).unwrap_or_default())
    }
}
