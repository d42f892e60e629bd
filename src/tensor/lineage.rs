//! Which parameter a tensor is, so that an optimizer knows it again after it has moved or been clamped.
//!
//! Tensors never change, so a parameter is a succession of them. They share an identity, which an op passes on if it keeps the
//! elements in their places. An identity holds no value, so it never stops a donation, and it ends with the last such tensor.

use std::sync::{Arc, Weak};

use crate::ir::Op;
use crate::trace::Kind;

/// Only its address tells it from another.
#[derive(Debug)]
pub struct Identity(Origin);

/// What a parameter was made from, which says whose state it may take over.
#[derive(Debug)]
enum Origin {
    Nothing,
    /// Parameters that are no longer known.
    Mix,
    Clone(Weak<Identity>),
    Rearrangement(Weak<Identity>),
    /// This parameter and others.
    Blend(Weak<Identity>),
    Row {
        stack: Weak<Identity>,
        row: usize,
    },
}

/// How a tensor comes from the parameter whose identity it holds, from the closest to the furthest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Descent {
    /// It is that parameter.
    #[default]
    Same,
    /// From that parameter alone, but reshaped, transposed or multiplied by a matrix.
    Rearranged,
    /// From that parameter and others, element by element.
    Blended,
    /// From parameters in any other way, as activations are. It holds no identity, so that ops on it count no references.
    Mixed,
}

/// The default is that of a tensor which no parameter went into.
#[derive(Clone, Debug, Default)]
pub struct Lineage {
    identity: Option<Arc<Identity>>,
    /// How often the parameter had been updated. It tells a snapshot from the model that has trained on.
    pub updates: u32,
    descent: Descent,
    /// How many of its first axes count the members of a [`stack`](crate::stack).
    pub stacked_axes: u8,
}

// Every tensor has one.
const _: () = assert!(size_of::<Lineage>() <= 16);

impl Lineage {
    /// Of a tensor for which only its name can say which parameter it is.
    pub const MIXED: Lineage =
        Lineage { identity: None, updates: 0, descent: Descent::Mixed, stacked_axes: 0 };

    #[inline]
    pub(super) fn of_result<'a>(
        result: &Kind,
        operands: impl Iterator<Item = (&'a Kind, &'a Lineage)>,
    ) -> Lineage {
        // A parameter that is divided by a norm of all of them is still itself.
        if matches!(result.op, Op::Broadcast { .. }) {
            return Lineage::default();
        }
        let mut first = None;
        let mut merged = Lineage::default();
        for (operand, lineage) in operands {
            if lineage.stacked_axes > merged.stacked_axes && keeps_axes(operand, result) {
                merged.stacked_axes = lineage.stacked_axes;
            }
            if lineage.descent == Descent::Mixed || merged.descent == Descent::Mixed {
                merged.descent = Descent::Mixed;
            } else if let Some(own) = &lineage.identity {
                let through_op = descent_through(operand, result);
                let descent = lineage.descent.max(through_op);
                merged.descent = match first {
                    None => descent,
                    Some(first) if Arc::ptr_eq(own, first) => merged.descent.with_more_of_itself(descent),
                    Some(_) if through_op == Descent::Same => Descent::Blended,
                    Some(_) => Descent::Mixed,
                };
                merged.updates = merged.updates.max(lineage.updates);
                first = first.or(Some(own));
            }
        }
        if reorders(result, merged.stacked_axes) {
            return Lineage { stacked_axes: merged.stacked_axes, ..Lineage::default() };
        }
        if merged.descent == Descent::Mixed {
            merged.updates = 0;
        } else {
            merged.identity = first.cloned();
        }
        merged
    }

    /// Of a member that [`unstack`](crate::unstack) takes from this.
    pub fn of_row(&self, row: usize) -> Lineage {
        let origin = Origin::Row { stack: self.weak_identity().unwrap_or_default(), row };
        let identity = Some(Arc::new(Identity(origin)));
        Lineage { identity, stacked_axes: self.stacked_axes.saturating_sub(1), ..Lineage::default() }
    }

    /// A stack is a new parameter, unless it puts the rows of another back in their order.
    pub fn of_stack(members: &[&Lineage]) -> Lineage {
        let stack_of = |index: usize| match members[index].origin() {
            Some(Origin::Row { stack, row }) if *row == index => Some(stack),
            _ => None,
        };
        let has_all_rows = |first: &&Weak<_>| {
            (1..members.len()).all(|index| stack_of(index).is_some_and(|it| it.ptr_eq(first)))
        };
        let source = stack_of(0).filter(has_all_rows);
        let identity = source.map(|source| Arc::new(Identity(Origin::Rearrangement(source.clone()))));
        Lineage { identity, stacked_axes: members[0].stacked_axes + 1, ..Lineage::default() }
    }

    #[inline]
    fn own(&self) -> Option<&Arc<Identity>> {
        self.identity.as_ref().filter(|_| self.descent == Descent::Same)
    }

    fn origin(&self) -> Option<&Origin> {
        self.own().map(|identity| &identity.0)
    }

    #[inline]
    pub fn identity(&self) -> Option<*const Identity> {
        self.own().map(Arc::as_ptr)
    }

    /// The identity as a number for a key, or 0.
    #[inline]
    pub fn address(&self) -> usize {
        self.identity().map_or(0, |identity| identity.addr())
    }

    /// The identity, without keeping it alive.
    pub fn weak_identity(&self) -> Option<Weak<Identity>> {
        self.own().map(Arc::downgrade)
    }

    /// The identity of the parameter of which this began as a clone.
    pub fn original(&self) -> Option<*const Identity> {
        match self.origin()? {
            Origin::Clone(original) => Some(original.as_ptr()),
            _ => None,
        }
    }

    /// The identity of the parameter that was rearranged, or blended with others, to make this.
    pub fn source(&self) -> Option<*const Identity> {
        match self.origin() {
            Some(Origin::Rearrangement(source) | Origin::Blend(source)) => Some(source.as_ptr()),
            Some(_) => None,
            None => self.identity.as_ref().map(Arc::as_ptr),
        }
    }

    /// The source, if no other parameter went into this.
    pub fn only_source(&self) -> Option<*const Identity> {
        let is_blend = self.descent == Descent::Blended || matches!(self.origin(), Some(Origin::Blend(_)));
        self.source().filter(|_| !is_blend)
    }

    /// Whether this has become a parameter, and its source still is one too.
    pub fn has_living_source(&self) -> bool {
        matches!(self.origin(), Some(Origin::Rearrangement(it) | Origin::Blend(it)) if it.strong_count() > 0)
    }

    /// Whether it was made from parameters, and is none of them.
    pub fn is_mixed(&self) -> bool {
        self.descent != Descent::Same
    }

    /// Whether it may have taken the place of another parameter, so that what is kept under its name is its own.
    pub fn goes_by_name(&self) -> bool {
        self.origin().map_or(self.is_mixed(), |origin| !matches!(origin, Origin::Nothing))
    }

    /// Makes this a parameter, unless it is one.
    #[inline]
    pub fn identify(&mut self) {
        if self.own().is_some() {
            return;
        }
        let source = self.identity.as_ref().map(Arc::downgrade).unwrap_or_default();
        self.start(match self.descent {
            Descent::Same => Origin::Nothing,
            Descent::Rearranged => Origin::Rearrangement(source),
            Descent::Blended => Origin::Blend(source),
            Descent::Mixed => Origin::Mix,
        });
    }

    /// Makes this a parameter apart from its clones. Whoever knew it before can still find it.
    pub fn fork(&mut self) {
        self.fork_from(self.weak_identity().unwrap_or_default());
    }

    /// Makes this a parameter that began as a clone of `original`.
    pub fn fork_from(&mut self, original: Weak<Identity>) {
        self.start(Origin::Clone(original));
    }

    fn start(&mut self, origin: Origin) {
        self.identity = Some(Arc::new(Identity(origin)));
        self.descent = Descent::Same;
    }
}

impl Descent {
    /// Of a result whose two operands hold one identity. `w + w.t()` is still `w`.
    fn with_more_of_itself(self, other: Descent) -> Descent {
        if self.max(other) == Descent::Rearranged { self.min(other) } else { self.max(other) }
    }
}

fn descent_through(operand: &Kind, result: &Kind) -> Descent {
    let rearranges = matches!(result.op, Op::Transpose(_) | Op::Dot(_) | Op::Conv(_));
    if operand.ty.shape == result.ty.shape {
        if rearranges { Descent::Rearranged } else { Descent::Same }
    } else if matches!(result.op, Op::Transpose(_) | Op::Reshape(_)) {
        Descent::Rearranged
    } else {
        Descent::Mixed
    }
}

/// Whether rows may have changed places, so that no state fits them. A flat concatenation is how collectives pack parameters.
fn reorders(result: &Kind, stacked_axes: u8) -> bool {
    match result.op {
        Op::Reverse(_) | Op::Gather(_) => true,
        Op::Concat(axis) => axis < stacked_axes.into() && result.ty.rank() > 1,
        _ => false,
    }
}

fn keeps_axes(operand: &Kind, result: &Kind) -> bool {
    match result.op {
        Op::Slice { .. } | Op::DynamicSlice { .. } | Op::Gather(_) | Op::Concat(_) | Op::Pad { .. } => {
            operand.ty.rank() == result.ty.rank()
        }
        _ => operand.ty.shape == result.ty.shape,
    }
}
