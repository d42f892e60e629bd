//! Recorded ops, and the logs that they lie in. They share a file because each refers to the other.
//!
//! Each thread records into a log of its own. One lock guards all of a log's nodes, so an op allocates nothing, and counts its
//! references with plain arithmetic. Any thread may take that lock, which is how tensors are shared.

use std::num::NonZeroU32;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use smallvec::SmallVec;
use spin::relax::Yield;

use super::Kind;
use super::kind_use::KindUse;
use super::parts::Parts;
use super::results::NodeValues;
use super::slab::Slab;
use crate::ir::Origin;

/// Taking it costs one atomic instruction, where a lock that can put a waiter to sleep needs a second to release it. It suits what is
/// taken for every op, is seldom wanted by two threads, and is never held while anything waits.
pub type QuickLock<T> = spin::mutex::SpinMutex<T, Yield>;
pub type QuickGuard<T> = spin::mutex::SpinMutexGuard<'static, T, Yield>;

/// Logs are never freed, so a reference to one needs no count. That of a thread that has ended goes to a later thread.
#[derive(Default)]
#[repr(align(128))]
pub struct Log(QuickLock<Slab<Node>>);

/// A log whose lock is held.
pub struct LockedLog {
    pub log: &'static Log,
    nodes: QuickGuard<Slab<Node>>,
}

impl Log {
    #[inline(always)]
    pub fn lock(&'static self) -> LockedLog {
        LockedLog { log: self, nodes: self.0.lock() }
    }
}

impl LockedLog {
    #[inline(always)]
    pub fn get(&mut self, index: u32) -> Option<&mut Node> {
        self.nodes.get_mut(index)
    }

    /// A node that has no work, no value and no reference yet.
    #[inline(always)]
    pub fn insert(&mut self, kind: &Arc<Kind>, origin: Origin, clock: u64) -> (Reference, &mut Node) {
        // SAFETY: this holds the lock, and only `remove` takes the node out again.
        let kind = unsafe { KindUse::new(kind, std::ptr::from_ref(self.log).addr()) };
        let new = || Node {
            kind,
            origin,
            clock,
            references: 0,
            pins: 0,
            visit: None,
            work: None,
            counts: None,
            results: None,
        };
        let (index, node) = self.nodes.insert_with(new);
        (Reference { log: self.log, index, part: Reference::WHOLE }, node)
    }

    /// The new kind must keep the old one alive, and have its type.
    pub fn set_kind(&mut self, index: u32, kind: &Arc<Kind>) {
        let log = std::ptr::from_ref(self.log).addr();
        let node = self.nodes.get_mut(index).expect("the index is in use");
        // SAFETY: this holds the lock, as `insert` did, and the old use is dropped next.
        unsafe { std::mem::replace(&mut node.kind, KindUse::new(kind, log)).end(log) };
    }

    #[inline(always)]
    pub fn remove(&mut self, index: u32) {
        let node = self.nodes.get_mut(index).expect("the index is in use");
        // SAFETY: `insert` made it under this lock, and the node is dropped next.
        unsafe { node.kind.end(std::ptr::from_ref(self.log).addr()) };
        self.nodes.remove(index);
    }
}

/// A node's value is the same whenever it is read, whatever has panicked.
impl RefUnwindSafe for Log {}

/// Set in the clock of each node of a body, which so comes after whatever any thread has recorded outside one.
pub const IN_BODY: u64 = 1 << 63;

pub struct Node {
    pub kind: KindUse,
    pub origin: Origin,
    /// Greater than that of every operand, and of every node recorded earlier on the same thread. That of data is 0,
    /// or 1 if it was made in the body of a function.
    pub clock: u64,
    /// The handles and the operands that refer to any part of it.
    pub references: u32,
    /// The walks that are reading it. It keeps its work until they end, and so its operands live that long too.
    pub pins: u32,
    /// Of the snapshot that reached it first.
    pub visit: Option<Visit>,
    /// `None` once nothing more can be asked of it.
    pub work: Option<Work>,
    /// Only a tuple has them.
    pub counts: Option<Box<Counts>>,
    /// `None` until a step takes it on.
    pub results: Option<Box<NodeValues>>,
}

#[derive(Clone, Copy)]
pub struct Visit {
    /// Tells one snapshot from another.
    pub stamp: NonZeroU32,
    /// The node's index there.
    pub entry: u32,
}

pub enum Work {
    Op(SmallVec<[Reference; 3]>),
    /// The bits of a run-time scalar.
    Scalar(u64),
}

/// The references to each part of a tuple.
pub struct Counts {
    pub list: u32,
    pub results: Parts<u32>,
    /// The parts that have lost their last, and whose memory is yet to be released.
    pub unreferenced: SmallVec<[u32; 4]>,
    /// Hints for the snapshot that reached it first: which of its inputs each result is. Empty once `results` has shrunk.
    pub inputs: SmallVec<[u32; 4]>,
}

/// A part of a node. It is valid while it is counted among the node's references, or the node is pinned.
#[derive(Clone, Copy)]
pub struct Reference {
    pub log: &'static Log,
    pub index: u32,
    /// The number of a tuple's result, or one of the two constants.
    pub part: u32,
}

impl Reference {
    /// The node itself, which is the only array of any but a tuple.
    pub const WHOLE: u32 = u32::MAX;
    /// All of a tuple's results from its kind's `first_listed` on.
    pub const LIST: u32 = u32::MAX - 1;

    #[inline]
    pub fn whole(self) -> Reference {
        Reference { part: Reference::WHOLE, ..self }
    }

    #[inline]
    pub fn id(self) -> PartId {
        PartId(std::ptr::from_ref(self.log).addr(), self.index, self.part)
    }

    /// Its number among the node's arrays.
    #[inline]
    pub fn result(self) -> usize {
        if self.part == Reference::WHOLE { 0 } else { self.part as usize }
    }
}

/// Tells a part of a node from any other that is alive.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PartId(usize, u32, u32);

impl Node {
    #[inline]
    pub fn operands(&self) -> &[Reference] {
        if let Some(Work::Op(operands)) = &self.work { operands } else { &[] }
    }

    #[inline]
    pub fn scalar(&self) -> Option<u64> {
        if let Some(Work::Scalar(bits)) = self.work { Some(bits) } else { None }
    }

    /// Whether some array of it can still be asked for, and has not been taken on by a step.
    #[inline]
    pub fn needs_work(&self) -> bool {
        self.results.as_ref().is_none_or(|results| results.has_pending())
    }

    /// Whether a step would have to compute this part.
    #[inline]
    pub fn is_pending(&self, part: u32) -> bool {
        let Some(results) = &self.results else { return true };
        results.has_pending()
            && match part {
                Reference::WHOLE => false,
                Reference::LIST => {
                    (self.kind.first_listed..self.kind.results.len()).any(|it| results.is_pending(it))
                }
                result => results.is_pending(result as usize),
            }
    }

    /// The references to one of its arrays, those to its list included.
    #[inline(always)]
    pub fn references_to(&self, result: usize) -> u32 {
        let Some(counts) = &self.counts else { return self.references };
        counts.results[result] + if result >= self.kind.first_listed { counts.list } else { 0 }
    }

    #[inline]
    pub fn count(&mut self, part: u32) {
        self.add_references(1);
        if let Some(count) = self.count_of(part) {
            *count += 1;
        }
    }

    /// A count that wrapped round would free a node that has handles.
    #[inline]
    pub fn add_references(&mut self, count: u32) {
        self.references = self.references.checked_add(count).unwrap_or_else(|| std::process::abort());
    }

    #[inline]
    pub fn count_of(&mut self, part: u32) -> Option<&mut u32> {
        match part {
            Reference::WHOLE => None,
            Reference::LIST => Some(&mut self.counts.as_mut()?.list),
            result => Some(&mut self.counts.as_mut()?.results[result as usize]),
        }
    }
}
