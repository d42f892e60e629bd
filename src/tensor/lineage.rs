//! Which parameter a tensor is, so that an optimizer knows it again after it has moved or been clamped.
//!
//! Tensors never change, so a parameter is a succession of them. They share an identity, which an op passes on if it keeps the
//! elements in their places. An identity holds no value, so it never stops a donation, and it ends with the last such tensor.

use std::sync::{Arc, Weak};

use crate::ir::Op;
use crate::trace::Kind;

/// Only its address tells it from another.
#[derive(Debug)]
pub struct Identity {
    /// Whether the parameter took the place of another, so that what is kept under its name is its own.
    goes_by_name: bool,
    /// That of the parameter of which this began as a clone.
    original: Weak<Identity>,
}

/// The default is that of a tensor which no parameter went into.
#[derive(Clone, Debug, Default)]
pub struct Lineage {
    identity: Option<Arc<Identity>>,
    /// How often the parameter had been updated. It tells a snapshot from the model that has trained on.
    pub updates: u32,
    /// Made from several parameters, or from rearranged elements of one. It then has no identity.
    is_mixed: bool,
    /// How many of its first axes count the members of a [`stack`](crate::stack).
    pub stacked_axes: u8,
}

impl Lineage {
    /// Of a tensor for which only its name can say which parameter it is.
    pub const MIXED: Lineage = Lineage { identity: None, updates: 0, is_mixed: true, stacked_axes: 0 };

    #[inline]
    pub(super) fn of_result<'a>(
        result: &Kind,
        operands: impl Iterator<Item = (&'a Kind, &'a Lineage)>,
    ) -> Lineage {
        // A parameter that is divided by a norm of all of them is still itself.
        if matches!(result.op, Op::Broadcast { .. }) {
            return Lineage::default();
        }
        let mut identity = None;
        let mut merged = Lineage::default();
        for (operand, lineage) in operands {
            merged.is_mixed |= lineage.is_mixed;
            if lineage.stacked_axes > merged.stacked_axes && operand.ty.shape == result.ty.shape {
                merged.stacked_axes = lineage.stacked_axes;
            }
            if let Some(own) = lineage.identity.as_ref().filter(|_| !merged.is_mixed) {
                merged.is_mixed =
                    identity.is_some_and(|other| !Arc::ptr_eq(own, other)) || !keeps_places(operand, result);
                merged.updates = merged.updates.max(lineage.updates);
                identity = Some(own);
            }
        }
        if merged.is_mixed {
            merged.updates = 0;
        } else {
            merged.identity = identity.cloned();
        }
        merged
    }

    pub fn identity(&self) -> Option<*const Identity> {
        self.identity.as_ref().map(Arc::as_ptr)
    }

    /// The identity of the parameter of which this began as a clone.
    pub fn original(&self) -> Option<*const Identity> {
        self.identity.as_ref().map(|identity| identity.original.as_ptr())
    }

    /// The identity, without keeping it alive.
    pub fn weak_identity(&self) -> Option<Weak<Identity>> {
        self.identity.as_ref().map(Arc::downgrade)
    }

    pub fn is_mixed(&self) -> bool {
        self.is_mixed
    }

    pub fn goes_by_name(&self) -> bool {
        self.identity.as_ref().map_or(self.is_mixed, |identity| identity.goes_by_name)
    }

    /// Makes this a parameter, unless it is one.
    #[inline]
    pub fn identify(&mut self) {
        if self.identity.is_none() {
            self.identity = Some(Arc::new(Identity { goes_by_name: self.is_mixed, original: Weak::new() }));
            self.is_mixed = false;
        }
    }

    /// Makes this a parameter apart from its clones. Whoever knew it before can still find it.
    pub fn fork(&mut self) {
        let original = self.weak_identity().unwrap_or_default();
        self.identity = Some(Arc::new(Identity { goes_by_name: true, original }));
        self.is_mixed = false;
    }
}

fn keeps_places(operand: &Kind, result: &Kind) -> bool {
    let rearranges =
        matches!(result.op, Op::Transpose(_) | Op::Reverse(_) | Op::Gather(_) | Op::Dot(_) | Op::Conv(_));
    !rearranges && operand.ty.shape == result.ty.shape
}
