//! Makes and changes nodes from inside an evaluation. Unlike [`record`](crate::trace::record), it never starts another.

use std::iter::empty;
use std::sync::Arc;

use indexmap::IndexMap;

use super::dataflow::{Dataflow, Source};
use crate::ir::Op;
use crate::ir::Origin;
use crate::trace::attribute_to;
use crate::trace::cursor::{LogCursor, Releases};
use crate::trace::node::Work;
use crate::trace::recorder::parts_of;
use crate::trace::results::{NodeValues, SharedStored, Stored};
use crate::trace::{Handle, Kind, context, stored};
use crate::types::{Error, Literal, Result, Site, Type};

pub fn data(stored: Stored, ty: Type, site: Site) -> Handle {
    context::with(|context| {
        let kind = context.kinds.of_op(&Op::Input(0, ty), empty()).expect("it is within the limits");
        context.recorder.push_data(kind, stored, 0, site)
    })
}

pub fn host(literal: Literal, site: Site) -> Handle {
    let ty = literal.ty().clone();
    data(Stored::Host(literal.into()), ty, site)
}

impl Dataflow {
    /// The elements of a value that [is data](Dataflow::is_data).
    pub(super) fn literal(&self, value: usize) -> Result<Arc<Literal>> {
        match self.values[value].source {
            Source::Number(bits) => Literal::from_bits(self.ty(value).clone(), [bits]).map(Arc::new),
            _ => stored::to_host(self.handle(value).expect("it is from outside")),
        }
    }

    /// A handle to a value that needs none of the calls, or that was recorded as an array.
    pub(super) fn array(&self, value: usize, site: Site) -> Result<Handle> {
        match self.values[value].source {
            Source::Number(_) => Ok(host(Arc::unwrap_or_clone(self.literal(value)?), site)),
            _ => self.handle(value).cloned().ok_or_else(|| Error::Compile("a value has no array".into())),
        }
    }
}

/// The results of a call. The operands are known to suit the kind.
pub fn call<'a>(
    kind: &Arc<Kind>,
    operands: impl Iterator<Item = &'a Handle> + Clone,
    site: Site,
) -> Vec<Handle> {
    let _site = attribute_to(Origin::at(site));
    let node = context::with(|context| context.recorder.push(kind, operands, None, 0, site)).handle;
    if kind.has_parts() { parts_of(&node).0 } else { vec![node] }
}

/// Gives pending arrays the values that have been computed for them in another way.
pub fn give<'a>(values: impl Iterator<Item = (&'a Handle, SharedStored)>) {
    let mut by_node = IndexMap::<_, (&Handle, Vec<(usize, SharedStored)>)>::new();
    for (array, stored) in values {
        let (node, result) = array.producer();
        by_node.entry(node).or_insert((array, Vec::new())).1.push((result, stored));
    }
    let mut cursor = LogCursor::default();
    let mut releases = Releases::default();
    for (array, values) in by_node.values() {
        let node = cursor.node(array.at);
        // Another thread may have come first.
        if node.results.is_none() {
            let count = node.kind.results.len().max(1);
            node.results =
                Some(NodeValues::given(count, values, |result| node.references_to(result) > 0).into());
            // The end of a pin frees its operands.
            node.pins += 1;
            cursor.unpin(array.at, &mut releases);
        }
    }
    cursor.finish(releases);
}

/// Has a pending array computed as `kind` of `operands`, which gives the same value. Returns false if a walk is reading its node.
pub fn redefine(array: &Handle, mut kind: Kind, operands: Vec<Handle>) -> bool {
    // Handles point to the old kind.
    kind.replaced = Some(array.shared_kind());
    let kind = Arc::new(kind);
    let mut log = array.at.log.lock();
    let node = log.get(array.at.index).expect("a handle keeps its node alive");
    let has_value = node.results.is_some();
    if has_value || node.pins > 0 {
        drop(log);
        return has_value;
    }
    let old = node.work.replace(Work::Op(operands.into_iter().map(Handle::into_reference).collect()));
    log.set_kind(array.at.index, &kind);
    drop(log);
    if let Some(Work::Op(operands)) = old {
        LogCursor::default().release_all(operands.into_iter());
    }
    true
}
