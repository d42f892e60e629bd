//! What a thread keeps while its steps are checked for NaN: the updates that it may have to undo, and the names of parameters.

use std::fmt;
use std::sync::{Arc, OnceLock};

use compact_str::CompactString;
use rustc_hash::FxHashMap;

use super::handle::Handle;
use super::node::PartId;

#[derive(Default)]
pub struct UndoLog {
    /// Those that are still pending, in recorded order.
    pub(super) updates: Vec<Update>,
    pub(super) labels: FxHashMap<PartId, (Handle, Label)>,
}

/// Some state of a model, before and after an op.
pub(super) struct Update {
    pub new: Vec<Handle>,
    pub old: Vec<Handle>,
    pub receipt: Receipt,
}

/// Tells what became of an update.
#[derive(Clone, Debug, Default)]
pub struct Receipt(pub(super) Arc<OnceLock<Fate>>);

#[derive(Debug, PartialEq)]
pub(super) enum Fate {
    Kept,
    Undone,
}

impl Receipt {
    pub fn is_kept(&self) -> bool {
        self.0.get() == Some(&Fate::Kept)
    }

    pub fn is_undone(&self) -> bool {
        self.0.get() == Some(&Fate::Undone)
    }
}

/// What a report calls an array.
pub enum Label {
    Parameter(CompactString),
    /// An optimizer's, for the parameter of this name.
    State(CompactString),
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Label::Parameter(name) => write!(f, "`{name}`"),
            Label::State(name) => write!(f, "the optimizer's state for `{name}`"),
        }
    }
}
