//! Seeing inside a step: NaNs, printing, activations and profiles.

mod activations;
mod nan;
mod printing;
mod profile;

use std::cell::Cell;
use std::panic::Location;

use markstep::prelude::*;
use markstep::{Error, Runtime, cond, recompute, scan, vmap, while_loop};

use crate::helpers::*;

thread_local! {
    static MARK: Cell<Option<&'static Location<'static>>> = const { Cell::new(None) };
}

/// Marks the caller's line as the one that a report must name.
#[track_caller]
fn marked<T>(value: T) -> T {
    MARK.set(Some(Location::caller()));
    value
}

/// As `file:line`.
fn marked_line() -> String {
    let mark = MARK.get().expect("a line is marked");
    format!("{}:{}", mark.file(), mark.line())
}
