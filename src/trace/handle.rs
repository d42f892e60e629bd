//! What keeps an array alive.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Kind;
use super::cursor::LogCursor;
use super::node::{IN_BODY, Node, PartId, Reference};
use super::results::ResultState;
use crate::ir::Op;
use crate::ir::Origin;
use crate::types::{Sharding, Site};

/// An array that may not have been computed yet: a node's only result, or one of a tuple's.
pub struct Handle {
    pub(super) at: Reference,
    /// So that its type can be read without a lock.
    kind: NonNull<Kind>,
}

// SAFETY: the pointer stands for a shared reference to a `Kind`, which is `Sync`.
unsafe impl Send for Handle where Kind: Sync {}
// SAFETY: as above.
unsafe impl Sync for Handle where Kind: Sync {}
impl std::panic::UnwindSafe for Handle {}
impl std::panic::RefUnwindSafe for Handle {}

/// One handle to all of a tuple's results from its kind's `first_listed` on.
#[derive(Clone)]
pub struct List(pub(super) Handle);

/// How a pending array is to be computed.
pub struct Recipe {
    /// That of the whole op, if the array is a tuple's.
    pub kind: Arc<Kind>,
    pub operands: Vec<Handle>,
    pub scalar: Option<u64>,
    pub origin: Origin,
    pub clock: u64,
}

impl Handle {
    /// Counts one more reference to a part of `node`, which lies `at`.
    #[inline(always)]
    pub(super) fn new(at: Reference, node: &mut Node) -> Handle {
        node.count(at.part);
        let kind: &Kind = node.kind.results.get(at.part as usize).unwrap_or(&*node.kind);
        Handle { at, kind: kind.into() }
    }

    /// That of the op which made it, or for a tuple's result one with its type.
    #[inline]
    pub fn kind(&self) -> &Kind {
        // SAFETY: this handle keeps its node alive, and a node never lets go of its kind, nor a kind of its results'.
        unsafe { self.kind.as_ref() }
    }

    #[inline]
    pub fn id(&self) -> PartId {
        self.at.id()
    }

    #[inline(always)]
    pub(super) fn with_node<R>(&self, body: impl FnOnce(&mut Node) -> R) -> R {
        body(self.at.log.lock().get(self.at.index).expect("a handle keeps its node alive"))
    }

    /// That of the op which made it.
    pub fn shared_kind(&self) -> Arc<Kind> {
        self.with_node(|node| Arc::clone(&node.kind))
    }

    pub fn site(&self) -> Site {
        self.origin().site
    }

    pub fn origin(&self) -> Origin {
        self.with_node(|node| node.origin)
    }

    pub fn clock(&self) -> u64 {
        self.with_node(|node| node.clock)
    }

    /// Whether it belongs to a traced function, and so has no value.
    pub fn is_in_a_body(&self) -> bool {
        self.clock() >= IN_BODY
    }

    pub fn is_data_made_in_a_body(&self) -> bool {
        self.clock() == 1 && matches!(self.kind().op, Op::Input(..))
    }

    pub(super) fn has_other_references(&self) -> bool {
        self.with_node(|node| node.references_to(self.at.result()) > 1)
    }

    pub fn is_pending(&self) -> bool {
        self.with_node(|node| node.is_pending(self.at.part))
    }

    /// How the array is spread over devices, or will be if that is known.
    #[inline]
    pub fn sharding(&self) -> Option<Arc<Sharding>> {
        if Sharding::has_been_made() { self.find_sharding() } else { None }
    }

    fn find_sharding(&self) -> Option<Arc<Sharding>> {
        let declared = || self.kind().sharding.clone();
        let state = self.with_node(|node| Some(node.results.as_ref()?.state(self.at.result()).clone()));
        match state {
            Some(ResultState::Whole(buffer, _)) => buffer.sharding().cloned(),
            Some(ResultState::Own(stored)) => {
                stored.lock().buffer().map_or_else(declared, |it| it.sharding().cloned())
            }
            _ => declared(),
        }
    }

    /// `None` unless the array is pending.
    pub fn recipe(&self) -> Option<Recipe> {
        let mut cursor = LogCursor::starting_at(self.at.log);
        let node = cursor.node(self.at);
        if !node.is_pending(self.at.part) {
            return None;
        }
        node.pins += 1;
        let (kind, scalar, origin, clock) = (Arc::clone(&node.kind), node.scalar(), node.origin, node.clock);
        let mut operands = Vec::new();
        for operand in node.operands().to_vec() {
            operands.extend(handles_to(operand, cursor.node(operand)));
        }
        let mut releases = Default::default();
        cursor.unpin(self.at, &mut releases);
        cursor.finish(releases);
        Some(Recipe { kind, operands, scalar, origin, clock })
    }

    /// The op that made it, and which of that op's arrays it is.
    pub fn producer(&self) -> (PartId, usize) {
        (self.at.whole().id(), self.at.result())
    }

    pub fn is_list(&self) -> bool {
        self.at.part == Reference::LIST
    }

    /// A clone of this handle, or one for each array if it is a list's.
    pub fn arrays(&self) -> Vec<Handle> {
        self.with_node(|node| handles_to(self.at, node).collect())
    }

    /// Clones of those that are pending.
    pub fn pending_among<'a>(handles: impl Iterator<Item = &'a Handle>) -> Vec<Handle> {
        let mut cursor = LogCursor::default();
        let mut pending = Vec::new();
        for handle in handles {
            let node = cursor.node(handle.at);
            if node.is_pending(handle.at.part) {
                pending.push(Handle::new(handle.at, node));
            }
        }
        pending
    }

    /// Under one lock.
    pub fn clone_all<'a>(handles: impl ExactSizeIterator<Item = &'a Handle>) -> SmallVec<[Handle; 4]> {
        let mut cursor = LogCursor::default();
        handles.map(|handle| Handle::new(handle.at, cursor.node(handle.at))).collect()
    }

    /// Drops them under one lock.
    pub fn drop_all(handles: Vec<Handle>) {
        LogCursor::default().release_all(handles.into_iter().map(Handle::into_reference));
    }

    /// The reference stays counted.
    #[inline]
    pub(super) fn into_reference(self) -> Reference {
        ManuallyDrop::new(self).at
    }
}

fn handles_to(at: Reference, node: &mut Node) -> impl Iterator<Item = Handle> {
    let parts = match at.part {
        Reference::LIST => node.kind.first_listed as u32..=node.kind.results.len() as u32 - 1,
        part => part..=part,
    };
    parts.map(move |part| Handle::new(Reference { part, ..at }, node))
}

/// More handles to a new node, which were counted under the lock that made it.
pub struct ExtraHandles {
    handle: ManuallyDrop<Handle>,
    count: u32,
    /// That of the node.
    pub site: Site,
}

impl ExtraHandles {
    /// `handle` is to the whole of `node`.
    #[inline(always)]
    pub(super) fn new(handle: &Handle, node: &mut Node, count: u32) -> ExtraHandles {
        node.add_references(count);
        ExtraHandles {
            handle: ManuallyDrop::new(Handle { at: handle.at, kind: handle.kind }),
            count,
            site: node.origin.site,
        }
    }
}

impl Iterator for ExtraHandles {
    type Item = Handle;

    #[inline(always)]
    fn next(&mut self) -> Option<Handle> {
        self.count = self.count.checked_sub(1)?;
        Some(Handle { at: self.handle.at, kind: self.handle.kind })
    }
}

impl Drop for ExtraHandles {
    #[inline(always)]
    fn drop(&mut self) {
        self.for_each(drop);
    }
}

impl List {
    pub fn kind(&self) -> &Kind {
        self.0.kind()
    }

    /// It stands for each of its [arrays](Handle::arrays) in turn. Only a macro takes such an operand.
    pub fn as_operand(&self) -> &Handle {
        &self.0
    }
}

impl Clone for Handle {
    #[inline]
    fn clone(&self) -> Handle {
        self.with_node(|node| node.count(self.at.part));
        Handle { at: self.at, kind: self.kind }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let part = self.at.part;
        // Most are not the last of their part, since an op has read them.
        let has_others = |node: &mut Node| {
            let has_others = node.references > 1 && node.count_of(part).is_none_or(|count| *count > 1);
            if has_others {
                node.references -= 1;
                node.count_of(part).into_iter().for_each(|count| *count -= 1);
            }
            has_others
        };
        if !self.with_node(has_others) {
            LogCursor::starting_at(self.at.log).release_all(std::iter::once(self.at));
        }
    }
}
