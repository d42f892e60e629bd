//! Makes a thread's nodes, and lists the pending ones.

use std::any::Any;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::cursor::LogCursor;
use super::node::{Counts, IN_BODY, Log, Node, Reference, Work};
use super::results::{NodeValues, Stored};
use super::{ExtraHandles, Handle, Kind, List};
use crate::ir::Fingerprint;
use crate::ir::Origin;
use crate::types::Site;

/// The list is first swept at this length, and after that whenever it has doubled.
const FIRST_SWEEP: usize = 1 << 10;

#[derive(Default)]
pub struct Frame {
    pub(super) id: u64,
    pub transform: &'static str,
    /// Whether every line that records the same op will use this one body.
    pub is_shared: bool,
    /// Whether its graph says where each op was recorded. That would be wrong in a body that is, or is part of, one that lines share.
    pub keeps_origins: bool,
    pub collectives: Vec<Handle>,
    /// Of the layers made in it. The host draws them once, however often the body runs, so it may only replace them.
    pub initial_weights: Vec<Handle>,
    /// Kept for the tapes, of which this module knows nothing.
    pub imports: Option<Box<dyn Any>>,
    /// Likewise, what it prints and asserts, until the transform takes that.
    pub effects: Option<Box<dyn Any>>,
}

#[derive(Default)]
pub struct Recorder {
    /// What is recorded is the body of a function. It will not be evaluated, so it is not listed.
    pub frame: Option<Frame>,
    /// No macro is made, so that a test has something to compare them with.
    pub is_op_by_op: bool,
    /// How many custom gradients are being traced, one inside another.
    pub rule_depth: usize,
    /// Which derivatives each loop and branch in the outermost body was found to have.
    pub settled: FxHashMap<Fingerprint, Vec<bool>>,
    /// Less than the clock of whatever is recorded next, and no less than that of anything so far.
    pub clock: u64,
    pub(super) attribution: Attribution,
    /// In the code of a kernel, which can capture no data, `zeros` and its kin are ops.
    pub fills_are_ops: bool,
    pub(super) has_warned: bool,
    /// In recorded order.
    pending: Vec<PendingNode>,
    sweep_at: usize,
    log: OwnLog,
}

/// What the [origins](Origin) of new nodes depend on.
#[derive(Clone, Copy, Default)]
pub struct Attribution {
    /// Stands in for the caller's line.
    pub(super) site: Option<Site>,
    /// In a backward pass, the [repeat](Origin::repeat) of the op whose gradient is being recorded.
    pub(super) backward: Option<u32>,
}

impl Attribution {
    #[inline(always)]
    fn origin(self, caller: Site) -> Origin {
        Origin {
            site: self.site.unwrap_or(caller),
            is_backward: self.backward.is_some(),
            repeat: self.backward.unwrap_or(0),
        }
    }
}

/// A node that was pending. Being listed does not keep it alive, so its clock tells it from a later one in its place.
#[derive(Clone, Copy)]
pub struct PendingNode {
    pub at: Reference,
    pub clock: u64,
}

impl PendingNode {
    /// The node, if it is still in use and pending.
    #[inline]
    pub fn pending<'a>(&self, cursor: &'a mut LogCursor) -> Option<&'a mut Node> {
        let node = cursor.lock(self.at.log).get(self.at.index)?;
        (node.clock == self.clock && node.references > 0 && node.results.is_none()).then_some(node)
    }

    pub fn any_is_pending(nodes: &[PendingNode]) -> bool {
        let mut cursor = LogCursor::default();
        nodes.iter().any(|node| node.pending(&mut cursor).is_some())
    }
}

/// The logs of threads that have ended. Tensors that have outlived them may still lie there.
static SPARE_LOGS: Mutex<Vec<&Log>> = Mutex::new(Vec::new());

/// Taken on first use.
#[derive(Default)]
struct OwnLog(Option<&'static Log>);

impl OwnLog {
    #[inline]
    fn get(&mut self) -> &'static Log {
        self.0.get_or_insert_with(|| SPARE_LOGS.lock().pop().unwrap_or_else(|| Box::leak(Box::default())))
    }
}

impl Drop for OwnLog {
    fn drop(&mut self) {
        SPARE_LOGS.lock().extend(self.0);
    }
}

/// A new node, and what its recorder must see to once the context is free again.
pub(super) struct Pushed {
    pub handle: Handle,
    pub extras: ExtraHandles,
    pub site: Site,
    /// It reads a tensor of a body, but is not in one.
    pub has_strayed: bool,
    pub is_sweep_due: bool,
}

impl Recorder {
    /// A body is traced anew each time, so a macro would save nothing there.
    #[inline]
    pub fn makes_macros(&self) -> bool {
        self.frame.is_none() && !self.is_op_by_op
    }

    /// An op, or with `scalar` a run-time scalar. The handle is to the whole node.
    #[inline(always)]
    pub(super) fn push<'a>(
        &mut self,
        kind: &Arc<Kind>,
        operands: impl Iterator<Item = &'a Handle> + Clone,
        scalar: Option<u64>,
        extras: u32,
        site: Site,
    ) -> Pushed {
        let log = self.log.get();
        let origin = self.attribution.origin(site);
        let mut cursor = LogCursor::starting_at(log);
        let mut clock = self.clock;
        let mut count = 0;
        operands.clone().for_each(|&Handle { at, .. }| {
            let operand = cursor.node(at);
            operand.count(at.part);
            clock = clock.max(operand.clock);
            count += 1;
        });
        clock += 1;
        let (at, node) = cursor.lock(log).insert(kind, origin, clock);
        // They are written in place, because moving what was just written piece by piece stalls the processor.
        let blank = || scalar.map_or_else(|| Work::Op(SmallVec::new()), Work::Scalar);
        if let Work::Op(own) = node.work.get_or_insert_with(blank) {
            own.reserve_exact(count);
            operands.for_each(|operand| own.push(operand.at));
        }
        let handle = Handle::new(at, node);
        let extras = ExtraHandles::new(&handle, node, extras);
        drop(cursor);

        let has_strayed = self.frame.is_none() && clock >= IN_BODY;
        // The caller refuses such a node, which must leave no trace here.
        if !has_strayed {
            self.clock = clock;
            self.pending.extend(self.frame.is_none().then_some(PendingNode { at, clock }));
        }
        Pushed {
            handle,
            extras,
            site: origin.site,
            has_strayed,
            is_sweep_due: self.pending.len() >= self.sweep_at.max(FIRST_SWEEP),
        }
    }

    /// A node that has its value.
    pub(super) fn push_data(&mut self, kind: &Arc<Kind>, stored: Stored, clock: u64, site: Site) -> Handle {
        let results = Box::new(NodeValues::of_data(stored));
        let mut log = self.log.get().lock();
        let (at, node) = log.insert(kind, self.attribution.origin(site), clock);
        node.results = Some(results);
        Handle::new(at, node)
    }

    /// Forgets the nodes that were dropped or evaluated, and returns whether `limit` or more are left.
    pub(super) fn sweep(&mut self, limit: usize) -> bool {
        let mut cursor = LogCursor::starting_at(self.log.get());
        self.pending.retain(|node| node.pending(&mut cursor).is_some());
        let len = self.pending.len();
        self.sweep_at = (2 * len).min(limit.max(len + len / 8));
        len >= limit
    }

    /// Some may have been dropped or evaluated since.
    pub fn pending_count(&self) -> usize {
        self.pending.len()
    }

    pub(super) fn is_long(&self) -> bool {
        self.pending_count() > FIRST_SWEEP
    }

    /// In recorded order. With a `limit`, recording as much again needs no sweep.
    pub(super) fn take_pending(&mut self, limit: Option<usize>) -> Vec<PendingNode> {
        let len = self.pending.len();
        self.sweep_at = limit.map_or(self.sweep_at, |limit| limit.min(2 * len));
        std::mem::replace(&mut self.pending, Vec::with_capacity(len))
    }
}

/// A handle to each separate result of a new tuple, and one to the listed ones.
pub(super) fn parts_of(tuple: &Handle) -> (Vec<Handle>, Option<List>) {
    let kind = tuple.kind();
    let results = std::iter::repeat_n(0, kind.results.len()).collect();
    let counts = Counts { list: 0, results, unreferenced: SmallVec::new(), inputs: SmallVec::new() };
    tuple.with_node(|node| {
        node.counts = Some(counts.into());
        let mut handle = |part| Handle::new(Reference { part, ..tuple.at }, node);
        let separate = (0..kind.first_listed as u32).map(&mut handle).collect();
        (separate, (kind.first_listed < kind.results.len()).then(|| List(handle(Reference::LIST))))
    })
}
