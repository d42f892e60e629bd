//! Which line of the user's program the ops that are being recorded belong to.
//!
//! That is usually the caller's. But the library also records through closures, which hide it, and on behalf of earlier lines.

use std::panic::Location;

use super::context::{self, Scope};
use super::recorder::Attribution;
use crate::ir::Origin;
use crate::types::Site;

fn scoped(attribution: Attribution) -> Scope<Attribution> {
    context::scoped(|context| &mut context.recorder.attribution, attribution)
}

impl Attribution {
    pub fn current() -> Attribution {
        context::with(|context| context.recorder.attribution)
    }

    /// Runs `body` with this in force again, as a transform does its user's closure.
    pub fn apply<R>(self, body: impl FnOnce() -> R) -> R {
        let _scope = scoped(self);
        body()
    }
}

/// Until the result is dropped, whatever this thread records is the caller's, unless it is some outer caller's already.
#[track_caller]
pub fn attribute_to_caller() -> Scope<Attribution> {
    attribute_to_line(Location::caller())
}

/// As [`attribute_to_caller`], for a function that the standard library calls.
pub fn attribute_to_line(site: Site) -> Scope<Attribution> {
    let outer = Attribution::current();
    scoped(Attribution { site: outer.site.or(Some(site)), ..outer })
}

/// Likewise, each op is that of its own line, as in a closure of the user's.
pub fn attribute_to_own_lines() -> Scope<Attribution> {
    scoped(Attribution { site: None, ..Attribution::current() })
}

/// Likewise, ops are from this origin. Those of a backward pass stay so.
pub fn attribute_to(origin: Origin) -> Scope<Attribution> {
    let backward = Attribution::current().backward.or(origin.is_backward.then_some(origin.repeat));
    scoped(Attribution { site: Some(origin.site), backward })
}
