//! Profiles the steps of a closure.

use std::sync::Arc;

use super::context;
use super::frame::refuse_in_a_body;
use super::step::finish_step;
use crate::runtime::{Profile, Profiler, Runtime};
use crate::types::{Error, Result};

/// Runs `body` and then [`mark_step`](crate::mark_step), and says which of your lines took the device's time and memory in the steps of this
/// thread. They give the same results as without it.
///
/// ```
/// # use markstep::prelude::*;
/// let (layer, x) = (Linear::new(256, 256), Tensor::ones([256, 256]));
/// let (y, profile) = markstep::profile(|| layer.forward(&x).relu())?;
/// println!("{profile}");
/// assert_eq!(profile.lines[0].line, line!() - 2);
/// # Ok::<(), markstep::Error>(())
/// ```
///
/// It compiles each part of a step on its own and runs it several times, so it takes seconds. Call it once the step is warm.
///
/// # Errors
/// As `mark_step` does, and in a [dry run](crate::Config::dry_run), which has no times.
#[track_caller]
pub fn profile<R>(body: impl FnOnce() -> R) -> Result<(R, Profile)> {
    refuse_in_a_body("profile");
    if Runtime::current()?.is_dry_run() {
        return Err(Error::Config("a dry run has no times to profile; it reports its own counts".into()));
    }
    // Whatever is pending or running is no part of it.
    finish_step()?;
    let profiler = Arc::new(Profiler::default());
    let _profiling = context::scoped(|context| &mut context.profiler, Some(profiler.clone()));
    let result = body();
    finish_step()?;
    Ok((result, profiler.finish()))
}
