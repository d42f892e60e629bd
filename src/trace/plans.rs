//! Finds a step's plan, and lets a test insist that it is in the cache.

use std::sync::Arc;

use super::{context, current};
use crate::ir::Fingerprint;
use crate::passes::pad::Variations;
use crate::passes::step::Step;
use crate::runtime::{Plan, Runtime, Trigger};
use crate::types::Result;

/// `step` is called only if the plan has to be made.
pub fn plan_for(
    runtime: &Runtime,
    key: Fingerprint,
    trigger: Trigger,
    step: impl FnOnce() -> Step,
) -> Result<Arc<Plan>> {
    restore_resumed(runtime);
    known_plan(runtime, key).map_or_else(|| new_plan(runtime, key, trigger, step()), Ok)
}

pub(super) fn known_plan(runtime: &Runtime, key: Fingerprint) -> Option<Arc<Plan>> {
    if context::with(|context| context.needs_new_plans()) { None } else { runtime.cached_plan(key) }
}

/// Before each step.
pub(super) fn restore_resumed(runtime: &Runtime) {
    if let Some(variations) = context::with(|context| context.resumed.take()) {
        runtime.history().restore(variations);
    }
}

pub(super) fn new_plan(
    runtime: &Runtime,
    key: Fingerprint,
    trigger: Trigger,
    step: Step,
) -> Result<Arc<Plan>> {
    if context::with(|context| context.profiler.is_some()) {
        return runtime.plan_to_profile(step, trigger);
    }
    let declaration = context::with(|context| context.probe.as_ref().map(|probe| probe.declaration.clone()));
    let (plan, report) = runtime.compile(key, step, trigger, declaration.as_deref())?;
    context::with(|context| {
        if let Some(probe) = &mut context.probe {
            probe.programs.extend(plan.programs().map(|program| program.key));
            probe.leases.push(plan.lease.clone());
        }
        if let Some(met) = &mut context.recompiles
            && (!plan.is_padded || !report.programs.is_empty())
        {
            met.push(report);
        }
    });
    Ok(plan)
}

/// Which sizes vary, as this thread's next step would find it. No backend is started.
pub fn variations() -> Variations {
    let mut variations = current::started().map(|runtime| runtime.history().variations()).unwrap_or_default();
    // Of two for one form, the later is restored.
    variations.extend(context::with(|context| context.resumed.clone()).into_iter().flatten());
    variations
}

/// They take effect at this thread's next step, since only then is its runtime known.
pub fn resume_variations(variations: Variations) {
    context::with(|context| context.resumed = Some(variations));
}

/// Runs `body`, for a test that expects every step in it to be warm.
///
/// # Panics
/// If this thread evaluated a step that was not in the cache, unless padding let cached programs serve it. The message says what differed, and where.
#[track_caller]
pub fn assert_no_recompile<R>(body: impl FnOnce() -> R) -> R {
    let _watching = context::scoped(|context| &mut context.recompiles, Some(Vec::new()));
    let result = body();
    let met = context::with(|context| context.recompiles.take());
    let met: Vec<String> = met.iter().flatten().map(ToString::to_string).collect();
    assert!(met.is_empty(), "expected no recompile, but {}", met.join("\nand "));
    result
}
