//! Which runtime a thread uses.

use parking_lot::Mutex;

use super::context;
use crate::runtime::{Config, Runtime};
use crate::types::{Error, Result};

static DEFAULT: Mutex<Option<Runtime>> = Mutex::new(None);

pub(super) fn started() -> Option<Runtime> {
    context::with(|context| context.runtime.clone()).or_else(|| DEFAULT.lock().clone())
}

/// The current [`Config::max_pending`], found without starting a backend. A bad setting is reported by the next evaluation.
pub fn max_pending() -> usize {
    started().map_or_else(|| Config::from_env().unwrap_or_default().max_pending, |it| it.config().max_pending)
}

/// Found in the same way.
pub fn is_dry_run() -> bool {
    started().map_or_else(|| Config::from_env().is_ok_and(|it| it.dry_run.is_some()), |it| it.is_dry_run())
}

/// Likewise. Every batch norm asks.
#[inline]
pub fn checks_nan() -> bool {
    Runtime::any_may_check_nan()
        && started().map_or_else(|| Config::from_env().is_ok_and(|it| it.checks_nan()), |it| it.checks_nan())
}

/// If memory has run out, adds what took it.
#[cold]
pub(super) fn with_largest_tensors(error: Error) -> Error {
    match started() {
        Some(runtime) => runtime.with_largest_tensors(error),
        None => error,
    }
}

impl Runtime {
    /// The runtime that this thread has [entered](Runtime::enter), or else the default one. Unless another
    /// was [made the default](Runtime::make_default), that starts from [`Config::from_env`] on first use.
    pub fn current() -> Result<Runtime> {
        if let Some(entered) = context::with(|context| context.runtime.clone()) {
            return Ok(entered);
        }
        match &mut *DEFAULT.lock() {
            Some(default) => Ok(default.clone()),
            none => Ok(none.insert(Runtime::new(Config::from_env()?)?).clone()),
        }
    }

    /// Makes this the runtime of every thread that has not entered another.
    pub fn make_default(&self) {
        *DEFAULT.lock() = Some(self.clone());
    }

    /// Runs `body` with this runtime evaluating the calling thread's tensors. Tensors move between runtimes
    /// as needed.
    pub fn enter<R>(&self, body: impl FnOnce() -> R) -> R {
        let _entered = context::scoped(|context| &mut context.runtime, Some(self.clone()));
        body()
    }
}
