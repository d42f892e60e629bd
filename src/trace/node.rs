//! A recorded op, and the handles to its results.
//!
//! Counts of handles say which values a program can still ask for. For an op with one result that is the node's own reference
//! count. A tuple has a count for each result, and one more for its [`List`].

use std::mem::ManuallyDrop;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use smallvec::SmallVec;

use super::Kind;
use super::progress::Progress;
use super::results::{Results, Stored};
use crate::ir::Op;
use crate::runtime::Buffer;
use crate::types::{Sharding, Site};

pub(super) type Operands = SmallVec<[Handle; 3]>;

/// Set in the clock of each node of a body, which so comes after whatever any thread has recorded outside one.
pub(super) const IN_BODY: u64 = 1 << 63;

pub struct Node {
    pub kind: Arc<Kind>,
    pub site: Site,
    /// Greater than that of every operand, and of every node recorded earlier on the same thread. That of data is 0,
    /// or 1 if it was made in the body of a function.
    pub clock: u64,
    /// The node's place in the snapshot that reached it first, or 0.
    pub(super) place: AtomicU64,
    /// Only a tuple has them.
    pub(super) counts: Option<Box<Counts>>,
    state: Mutex<State>,
}

/// A node's value is the same whenever it is read, whatever has panicked.
impl UnwindSafe for Node {}
impl RefUnwindSafe for Node {}

pub(super) struct Counts {
    pub lists: AtomicU32,
    pub results: Box<[Count]>,
}

pub(super) struct Count {
    pub handles: AtomicU32,
    /// A hint for the snapshot that holds the node's place: which of its inputs the result is.
    pub input: AtomicU32,
}

pub(super) enum State {
    Pending(Work),
    Single(Stored),
    Tuple(Box<Tuple>),
}

/// A tuple that a step has taken on.
pub(super) struct Tuple {
    pub results: Results,
    /// Kept while a result that was not stored has a handle, since another thread may be about to need that.
    pub work: Option<Work>,
}

#[derive(Clone)]
pub(super) enum Work {
    Op(Operands),
    /// The bits of a run-time scalar.
    Scalar(u64),
}

impl Work {
    #[inline(always)]
    pub fn of<'a>(operands: impl Iterator<Item = &'a Handle>) -> Work {
        let mut own = Operands::new();
        operands.for_each(|operand| own.push(operand.clone()));
        Work::Op(own)
    }

    #[inline]
    pub fn operands(&self) -> &[Handle] {
        match self {
            Work::Op(operands) => operands,
            Work::Scalar(_) => &[],
        }
    }

    #[inline]
    pub fn scalar(&self) -> Option<u64> {
        if let Work::Scalar(bits) = self { Some(*bits) } else { None }
    }
}

impl Tuple {
    #[inline]
    pub fn take_unneeded_work(&mut self) -> Option<Work> {
        if self.results.has_pending() { None } else { self.work.take() }
    }
}

impl State {
    /// What is needed to compute the node, unless nothing more can be asked of it.
    #[inline]
    pub fn work(&self) -> Option<&Work> {
        match self {
            State::Pending(work) => Some(work),
            State::Single(_) => None,
            State::Tuple(tuple) => tuple.work.as_ref(),
        }
    }

    pub fn into_work(self) -> Option<Work> {
        if let State::Pending(work) = self { Some(work) } else { None }
    }

    #[inline]
    fn operands_mut(&mut self) -> Option<&mut Operands> {
        let work = match self {
            State::Pending(work) => work,
            State::Single(_) => return None,
            State::Tuple(tuple) => tuple.work.as_mut()?,
        };
        if let Work::Op(operands) = work { Some(operands) } else { None }
    }

    #[inline]
    fn progress(&self) -> Option<&Arc<Progress>> {
        match self {
            State::Single(Stored::Running(progress, _)) => Some(progress),
            State::Tuple(tuple) => tuple.results.progress(),
            _ => None,
        }
    }
}

impl Node {
    #[inline(always)]
    pub(super) fn new(kind: Arc<Kind>, site: Site, clock: u64, state: State) -> Node {
        let counts = (!kind.results.is_empty()).then(|| Counts::for_new_handles(&kind));
        Node { kind, site, clock, place: AtomicU64::new(0), counts, state: state.into() }
    }

    /// Waits while another thread is computing the node. It is still running only if a collective holds that one up.
    #[inline]
    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        loop {
            let state = self.state.lock();
            let Some(progress) = state.progress().cloned() else { return state };
            drop(state);
            if progress.when_held_up(|_| ()).is_some() {
                return self.state.lock();
            }
        }
    }

    /// Does not wait.
    #[inline]
    pub(super) fn state_now(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Whether it belongs to a traced function, and so has no value.
    #[inline]
    pub fn is_in_a_body(&self) -> bool {
        self.clock >= IN_BODY
    }

    pub fn is_data_made_in_a_body(&self) -> bool {
        self.clock == 1 && matches!(self.kind.op, Op::Input(..))
    }

    pub fn is_pending(&self) -> bool {
        self.state.lock().work().is_some()
    }

    /// Whether the node has its values, or its error, for good.
    #[inline]
    pub(super) fn is_settled(&self) -> bool {
        let state = self.state.lock();
        state.work().is_none() && state.progress().is_none()
    }

    /// Whether a tuple's result has a handle, or is in a list that has.
    #[inline]
    pub(super) fn is_held(&self, result: usize) -> bool {
        let counts = self.counts.as_ref().expect("it is a tuple");
        // A list can give a handle and then be dropped, so it is looked at first.
        (result >= self.kind.first_listed && counts.lists.load(SeqCst) > 0)
            || counts.results[result].handles.load(SeqCst) > 0
    }
}

impl Counts {
    fn for_new_handles(kind: &Kind) -> Box<Counts> {
        let count =
            |result| Count { handles: AtomicU32::new((result < kind.first_listed).into()), input: 0.into() };
        let has_list = kind.first_listed < kind.results.len();
        Box::new(Counts {
            lists: AtomicU32::new(has_list.into()),
            results: (0..kind.results.len()).map(count).collect(),
        })
    }
}

/// An array that may not have been computed yet: a node's only result, or one of a tuple's.
pub struct Handle {
    node: Arc<Node>,
    /// The result's number in a tuple, or else one of the two constants below.
    part: u32,
}

const ONLY_RESULT: u32 = u32::MAX;
/// Only a [`List`] and the operands that it becomes have this part.
const LISTED_RESULTS: u32 = u32::MAX - 1;

pub(super) enum Part {
    Only,
    Result(usize),
    List,
}

/// Tells an array from any other that is alive.
pub type HandleId = (*const Node, u32);

/// One handle to all of a tuple's results from its kind's `first_listed` on.
#[derive(Clone)]
pub struct List(Handle);

impl List {
    pub fn kind(&self) -> &Kind {
        &self.0.node.kind
    }

    pub fn handles(&self) -> impl ExactSizeIterator<Item = Handle> {
        let results = self.kind().first_listed..self.kind().results.len();
        results.map(|result| Handle::counted(&self.0.node, result as u32))
    }

    /// It stands for each of its arrays in turn. Only a macro takes such an operand.
    pub fn to_operand(&self) -> Handle {
        self.0.clone()
    }
}

impl Handle {
    #[inline]
    pub(super) fn of_single(node: Arc<Node>) -> Handle {
        Handle { node, part: ONLY_RESULT }
    }

    /// The handles that a new tuple's counts start with.
    pub(super) fn of_tuple(node: Arc<Node>) -> (Vec<Handle>, Option<List>) {
        let handle = |part| Handle { node: node.clone(), part };
        let separate = (0..node.kind.first_listed as u32).map(handle).collect();
        (separate, (node.kind.first_listed < node.kind.results.len()).then(|| List(handle(LISTED_RESULTS))))
    }

    /// Another handle to a result that has one. That of a node with only one is 0.
    pub(super) fn to_result(node: &Arc<Node>, result: u32) -> Handle {
        Handle::counted(node, if node.counts.is_some() { result } else { ONLY_RESULT })
    }

    #[inline]
    fn counted(node: &Arc<Node>, part: u32) -> Handle {
        let handle = Handle { node: node.clone(), part };
        if let Some(count) = handle.count() {
            count.fetch_add(1, SeqCst);
        }
        handle
    }

    #[inline]
    fn count(&self) -> Option<&AtomicU32> {
        match self.part() {
            Part::Only => None,
            Part::Result(result) => Some(&self.node.counts.as_ref()?.results[result].handles),
            Part::List => Some(&self.node.counts.as_ref()?.lists),
        }
    }

    #[inline]
    pub(super) fn part(&self) -> Part {
        match self.part {
            ONLY_RESULT => Part::Only,
            LISTED_RESULTS => Part::List,
            result => Part::Result(result as usize),
        }
    }

    #[inline]
    pub fn node(&self) -> &Arc<Node> {
        &self.node
    }

    #[inline]
    pub fn id(&self) -> HandleId {
        (Arc::as_ptr(&self.node), self.part)
    }

    /// That of the op which made it, or for a tuple's result the one that reads it.
    #[inline]
    pub fn kind(&self) -> &Arc<Kind> {
        self.node.kind.results.get(self.part as usize).unwrap_or(&self.node.kind)
    }

    /// This handle, or one for each array if it is a list's.
    pub fn arrays(&self) -> SmallVec<[Handle; 1]> {
        match self.part() {
            Part::List => List(self.clone()).handles().collect(),
            _ => [self.clone()].into(),
        }
    }

    pub fn is_pending(&self) -> bool {
        match &*self.node.state.lock() {
            State::Pending(_) => true,
            State::Single(_) => false,
            State::Tuple(tuple) => tuple.results.is_pending(self.part as usize),
        }
    }

    /// Waits as [`Node::state`] does. The array must not be pending.
    #[inline]
    pub(super) fn stored(&self) -> MappedMutexGuard<'_, Stored> {
        MutexGuard::map(self.node.state(), |state| match state {
            State::Single(stored) => stored,
            State::Tuple(tuple) => tuple.results.on_its_own(self.part as usize),
            State::Pending(_) => unreachable!("the node has been evaluated"),
        })
    }

    /// How the array is spread over devices, or will be if that is known.
    #[inline]
    pub fn sharding(&self) -> Option<Arc<Sharding>> {
        if !Sharding::has_been_made() {
            return None;
        }
        let state = self.node.state.lock();
        let buffer = match &*state {
            State::Pending(_) => None,
            State::Single(stored) => stored.buffer(),
            State::Tuple(tuple) => tuple.results.buffer(self.part as usize),
        };
        buffer.map_or(self.kind().sharding.as_ref(), Buffer::sharding).cloned()
    }

    /// Whether its value is a dry run's zeros.
    pub fn is_uncomputed(&self) -> bool {
        !self.is_pending() && self.stored().buffer().is_some_and(Buffer::is_uncomputed)
    }

    /// Takes this handle out of a tuple's counts, and frees the results that then have none. Gives the tuple's work if that is no
    /// longer needed, for the caller to drop outside the lock.
    #[inline]
    fn uncount(&self) -> Option<Work> {
        if self.count()?.fetch_sub(1, SeqCst) > 1 || Arc::strong_count(&self.node) == 1 {
            return None;
        }
        let node = &*self.node;
        let State::Tuple(tuple) = &mut *node.state.lock() else { return None };
        match self.part() {
            Part::Result(result) if node.is_held(result) => {}
            Part::Result(result) => tuple.results.release(result),
            _ => {
                let listed = node.kind.first_listed..node.kind.results.len();
                tuple.results.release_all(listed.filter(|&result| !node.is_held(result)));
            }
        }
        tuple.take_unneeded_work()
    }

    /// Drops the handle, but adds to `orphans` the handles that would be dropped with it.
    #[inline]
    fn drop_into(self, orphans: &mut Operands) {
        if let Some(Work::Op(mut operands)) = self.uncount() {
            orphans.append(&mut operands);
        }
        let uncounted = ManuallyDrop::new(self);
        // SAFETY: `uncounted` is never used or dropped again, so this moves its one reference out.
        let node = unsafe { std::ptr::read(&uncounted.node) };
        if let Some(mut node) = Arc::into_inner(node)
            && let Some(operands) = node.state.get_mut().operands_mut()
        {
            orphans.append(operands);
        }
    }
}

impl From<Node> for Handle {
    fn from(node: Node) -> Handle {
        Handle::of_single(Arc::new(node))
    }
}

impl Clone for Handle {
    #[inline]
    fn clone(&self) -> Handle {
        Handle::counted(&self.node, self.part)
    }
}

impl Drop for Handle {
    #[inline]
    fn drop(&mut self) {
        if let Some(Work::Op(operands)) = self.uncount() {
            drop_all(operands);
        }
    }
}

/// A long chain would overflow the stack if each node dropped its own operands.
impl Drop for Node {
    #[inline]
    fn drop(&mut self) {
        if let Some(operands) = self.state.get_mut().operands_mut().filter(|it| !it.is_empty()) {
            drop_all(std::mem::take(operands));
        }
    }
}

fn drop_all(mut orphans: Operands) {
    while let Some(handle) = orphans.pop() {
        handle.drop_into(&mut orphans);
    }
}

impl Count {
    #[inline]
    pub fn hint(&self) -> usize {
        self.input.load(Relaxed) as usize
    }

    #[inline]
    pub fn set_hint(&self, input: usize) {
        self.input.store(input as u32, Relaxed);
    }
}
