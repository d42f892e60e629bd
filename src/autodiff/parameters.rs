//! Which parameters some gradients are for. A training loop has the same at every step, so they are listed once and shared.

use std::sync::{Arc, Weak};

use compact_str::CompactString;
use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use super::closed_tape::Reached;
use crate::ir::Fingerprint;
use crate::module::{Module, Path};
use crate::tensor::lineage::Identity;
use crate::trace::memo::{Remembered, remembered};

/// The parameter that a gradient was taken by, unless the user made the gradient.
#[derive(Clone, Debug, Default)]
pub struct Owner(pub Option<Weak<Identity>>);

impl Owner {
    pub fn identity(&self) -> Option<*const Identity> {
        self.0.as_ref().map(Weak::as_ptr)
    }

    pub fn has_been_dropped(&self) -> bool {
        self.0.as_ref().is_some_and(|owner| owner.strong_count() == 0)
    }
}

impl PartialEq for Owner {
    fn eq(&self, other: &Owner) -> bool {
        self.identity() == other.identity()
    }
}

/// The name and the owner of each gradient, in order.
#[derive(Clone, Debug, Default)]
pub struct Owners {
    pub by_name: IndexMap<CompactString, Owner, FxBuildHasher>,
    /// The model's other parameters, which tell a member that has moved from one that belongs to a copy.
    pub unreached: Vec<(CompactString, Owner)>,
}

impl Owners {
    /// Whether they are the same, in the same order.
    pub fn are(self: &Arc<Owners>, other: &Arc<Owners>) -> bool {
        Arc::ptr_eq(self, other)
            || (self.by_name.as_slice() == other.by_name.as_slice() && self.unreached == other.unreached)
    }
}

impl Remembered for Owners {
    fn size(&self) -> usize {
        self.by_name.len() + self.unreached.len()
    }
}

/// The tensors of a model that get gradients.
pub struct Parameters {
    key: Fingerprint,
    pub list: Vec<(CompactString, Owner)>,
}

impl Remembered for Parameters {
    fn size(&self) -> usize {
        self.list.len()
    }
}

impl Parameters {
    /// `key` covers their names and the addresses of their identities. The list keeps those addresses from being used again.
    pub fn of(model: &(impl Module + ?Sized), key: Fingerprint) -> Arc<Parameters> {
        remembered(key, || {
            let mut list = Vec::new();
            model.visit(&mut Path::default(), &mut |path, tensor| {
                if path.trains(tensor) {
                    list.push((path.name().into(), Owner(tensor.lineage.weak_identity())));
                }
            });
            Parameters { key, list }
        })
    }

    /// Of gradients for those that were `reached`. It has fewer names than that if the model repeats one.
    pub fn owners(&self, reached: &Reached) -> Arc<Owners> {
        remembered(Fingerprint::of(&(self.key, reached.key)), || {
            let mut reached = reached.numbers.iter().peekable();
            let mut owners = Owners::default();
            for (number, (name, owner)) in (0..).zip(self.list.iter().cloned()) {
                match reached.next_if_eq(&&number) {
                    Some(_) => _ = owners.by_name.insert(name, owner),
                    None => owners.unreached.push((name, owner)),
                }
            }
            owners
        })
    }
}
