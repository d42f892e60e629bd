//! Records ops instead of running them, and evaluates them in steps.
//!
//! A pending node owns its operands and gives them up when it gets a value, so memory follows the tensors that
//! a program still holds. No walk recurses, `Drop` included. Of gradients, this module only stores some
//! state for each thread.

mod attribution;
mod capture;
mod collectives;
pub mod context;
mod current;
mod cursor;
mod deliveries;
pub mod dynamic;
mod evaluate;
mod finite;
mod frame;
mod generator;
mod handle;
mod inputs;
pub mod jobs;
mod kind;
mod kind_use;
mod kinds;
mod launch;
mod meeting;
pub mod memo;
mod node;
mod on_host;
mod parts;
mod plans;
mod precompile;
mod profile;
mod progress;
mod promise;
mod record;
mod recorder;
mod results;
mod slab;
mod snapshot;
mod step;
mod stored;
mod to_step;
mod undo;

pub use attribution::{attribute_to, attribute_to_caller, attribute_to_line, attribute_to_own_lines};
pub use capture::{Captured, capture};
pub use current::{checks_nan, is_dry_run};
pub use evaluate::{only as evaluate_only, read, wait};
pub use finite::{label, note_update};
pub use frame::{Tracing, frame_id, is_tracing, makes_macros, refuse_in_a_body, refuse_outside_its_body};
pub use generator::{Draws, Generator};
pub use handle::{ExtraHandles, Handle, List};
pub use kind::Kind;
pub use kinds::Signature;
pub use node::{PartId, QuickGuard, QuickLock};
pub use on_host::true_positions;
pub use plans::{assert_no_recompile, plan_for, resume_variations, variations};
pub use precompile::precompile;
pub use profile::profile;
pub use record::{
    KindSource, checked, collective, deferred, discard_collectives_on_panic, failed, filled, host, placed,
    placeholder, record, record_op, record_results, scalar,
};
pub use recorder::{Attribution, Frame};
pub use step::{deliver_later, discard_deliveries, finish_step, mark_step, queue_step};
pub use stored::upload;
pub use undo::{Label, Receipt};

/// The step that `mark_step` would run now. This thread then forgets its pending ops.
#[cfg(feature = "internals")]
pub fn pending_step() -> crate::passes::step::Step {
    let mut snapshot = snapshot::Snapshot::of(&step::take_pending(), |_| true);
    snapshot.find_shardings();
    snapshot.to_step()
}
