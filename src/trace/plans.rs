//! Finds a step's plan, and lets a test insist that it is in the cache.

use std::sync::Arc;

use super::context;
use crate::ir::Fingerprint;
use crate::passes::pipeline::Step;
use crate::runtime::{Occasion, Plan, Runtime, Trigger};
use crate::types::Result;

/// `step` is called only on a miss, or when a padded plan is revised.
pub fn plan_for(
    runtime: &Runtime,
    key: Fingerprint,
    trigger: Trigger,
    step: impl FnOnce() -> Step,
) -> Result<Arc<Plan>> {
    let cached = runtime.cached_plan(key);
    // The step is warm, so a test that insists on that must not see it compile.
    let expects_warm = || context::with(|context| context.recompiles.is_some());
    let revision = cached.as_ref().and_then(|it| it.probation.as_ref()?.review()).filter(|_| !expects_warm());
    let occasion = match (cached, revision) {
        (_, Some(revision)) => Occasion::Revised(revision),
        (Some(plan), None) => return Ok(plan),
        (None, None) if expects_warm() => Occasion::ExpectedWarm,
        (None, None) => Occasion::New,
    };
    let (plan, report) = runtime.compile(key, step(), trigger, occasion)?;
    if plan.probation.is_none() || !report.programs.is_empty() {
        context::with(|context| context.recompiles.as_mut().map(|met| met.push(report)));
    }
    Ok(plan)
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
