//! All that a thread keeps.
//!
//! A user's thread-local may use tensors in its `Drop`, and Rust may have destroyed ours by then. So the context has no
//! destructor. It is emptied as the thread ends, and a later use starts it afresh.

use std::any::Any;
use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::rc::Rc;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::collectives::Collectives;
use super::deliveries::Deliveries;
use super::dynamic::memory::Memory;
use super::generator::{Draws, Generator};
use super::kinds::Kinds;
use super::meeting::Attendance;
use super::recorder::Recorder;
use super::results::Stored;
use super::undo::UndoLog;
use crate::distributed::Rank;
use crate::interpret::mask::Numbers;
use crate::ir::Fingerprint;
use crate::passes::pad::{Declaration, Lease, Variations};
use crate::runtime::Profiler;
use crate::runtime::{InFlight, Recompile, Runtime};
use crate::types::DType;

#[derive(Default)]
pub struct Context {
    /// The one that the thread has entered.
    pub runtime: Option<Runtime>,
    pub device: usize,
    pub rank: Option<Rank>,
    /// Only while the thread runs a job.
    pub job: Option<Attendance>,
    /// Seeded on first use.
    pub generator: Option<Generator>,
    pub draws: Option<Draws>,
    /// The half-precision dtype of the innermost `autocast`.
    pub autocast: Option<DType>,
    /// While an export records a function whose ops must be the same at any sizes.
    pub sizes_vary: bool,
    pub kinds: Kinds,
    pub recorder: Recorder,
    pub(super) collectives: Collectives,
    pub(super) in_flight: InFlight,
    pub(super) deliveries: Deliveries,
    /// Only while steps are checked for NaN.
    pub(super) undo: UndoLog,
    /// Only inside `profile`.
    pub(super) profiler: Option<Arc<Profiler>>,
    /// What takes the activations of layers, of which this module knows nothing.
    pub observers: Vec<Rc<dyn Any>>,
    /// Inside `assert_no_recompile`, the new steps that it has met.
    pub(super) recompiles: Option<Vec<Recompile>>,
    /// Only inside `precompile`.
    pub(super) probe: Option<Probe>,
    /// From a checkpoint, until the next step.
    pub(super) resumed: Option<Variations>,
    pub(super) dynamic: Option<Box<Memory>>,
    /// While dynamic batching launches its cells.
    pub(super) is_in_machine: bool,
    /// The arrays that the host made its last mask of, and their values.
    pub(super) mask_operands: Vec<(Weak<Mutex<Stored>>, Numbers)>,
    will_be_emptied: bool,
}

impl Context {
    /// A cached plan may be from before the step's sizes were declared. And a profile needs its segments, with this step's lines.
    #[inline]
    pub(super) fn needs_new_plans(&self) -> bool {
        self.probe.is_some() || self.profiler.is_some()
    }
}

/// What the steps of one run of the user's code have used.
#[derive(Default)]
pub(super) struct Probe {
    pub declaration: Arc<Declaration>,
    /// By their keys.
    pub programs: Vec<Fingerprint>,
    pub leases: Vec<Lease>,
}

/// Empties the context when it is destroyed. The generator stays, so that no number is drawn twice.
struct Emptier;

impl Drop for Emptier {
    fn drop(&mut self) {
        if let Some(flush) = CONTEXT.with(|context| context.borrow().deliveries.flush) {
            flush();
        }
        let generator = CONTEXT.with(|context| context.borrow().generator.clone());
        drop(CONTEXT.with(|context| context.replace(Context { generator, ..Context::default() })));
    }
}

thread_local! {
    static CONTEXT: ManuallyDrop<RefCell<Context>> = ManuallyDrop::default();
    // Each works once. As with POSIX's keys, four rounds of destructors are cleaned up after, and any more would leak.
    static FIRST: Emptier = const { Emptier };
    static SECOND: Emptier = const { Emptier };
    static THIRD: Emptier = const { Emptier };
    static FOURTH: Emptier = const { Emptier };
}

/// `body` must not come back here, so it runs no user's code.
#[inline(always)]
pub fn with<R>(body: impl FnOnce(&mut Context) -> R) -> R {
    CONTEXT.with(|context| {
        let mut context = context.borrow_mut();
        if !context.will_be_emptied {
            context.will_be_emptied = enlist_emptier();
        }
        body(&mut context)
    })
}

#[cold]
fn enlist_emptier() -> bool {
    [&FIRST, &SECOND, &THIRD, &FOURTH].iter().any(|emptier| emptier.try_with(|_| ()).is_ok())
}

/// Gives a field this value until the result is dropped, which a panic does too.
pub fn scoped<T>(field: fn(&mut Context) -> &mut T, value: T) -> Scope<T> {
    Scope { field, outer: with(|context| std::mem::replace(field(context), value)) }
}

#[must_use]
pub struct Scope<T> {
    field: fn(&mut Context) -> &mut T,
    outer: T,
}

impl<T> Drop for Scope<T> {
    fn drop(&mut self) {
        with(|context| std::mem::swap((self.field)(context), &mut self.outer));
    }
}

pub fn device() -> usize {
    with(|context| context.device)
}

/// 0 outside `spawn`.
pub fn rank() -> usize {
    with(|context| context.rank.as_ref().map_or(0, |rank| rank.index))
}

pub fn generator<R>(body: impl FnOnce(&mut Generator) -> R) -> R {
    with(|context| body(context.generator.get_or_insert_with(Generator::for_new_thread)))
}
