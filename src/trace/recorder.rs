//! Makes a thread's nodes, and lists the pending ones.

use std::any::Any;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;

use super::Kind;
use super::node::{Handle, Node, State, Work};
use crate::ir::Fingerprint;
use crate::types::Site;

/// The list is first swept at this length, and after that whenever it has doubled.
const FIRST_SWEEP: usize = 1 << 10;

#[derive(Default)]
pub struct Frame {
    pub(super) id: u64,
    pub(super) transform: &'static str,
    pub collectives: Vec<Handle>,
    /// Of the layers made in it. The host draws them once, however often the body runs, so it may only replace them.
    pub initial_weights: Vec<Handle>,
    /// Kept for the tapes, of which this module knows nothing.
    pub imports: Option<Box<dyn Any>>,
}

#[derive(Default)]
pub struct Recorder {
    /// What is recorded is the body of a function. It will not be evaluated, so it is not listed.
    pub frame: Option<Frame>,
    /// How many custom gradients are being traced, one inside another.
    pub rule_depth: usize,
    /// Which derivatives each loop and branch in the outermost body was found to have.
    pub settled: FxHashMap<Fingerprint, Vec<bool>>,
    /// Less than the clock of whatever is recorded next, and no less than that of anything so far.
    pub clock: u64,
    /// Stands in for the caller's line while the library records through closures, which hide it.
    pub(super) site: Option<Site>,
    pub(super) has_warned: bool,
    /// In recorded order. Weak, so that being listed keeps nothing alive.
    pending: Vec<Weak<Node>>,
    sweep_at: usize,
}

impl Recorder {
    /// A new node, and whether the list is due for a sweep.
    #[inline(always)]
    pub(super) fn push(&mut self, kind: Arc<Kind>, work: Work, site: Site) -> (Arc<Node>, bool) {
        let clock = 1 + work.operands().iter().fold(self.clock, |clock, it| clock.max(it.node().clock));
        let node = Arc::new(Node::new(kind, self.site.unwrap_or(site), clock, State::Pending(work)));
        // The caller refuses a node that has strayed from its body, which must leave no trace here.
        if self.frame.is_some() {
            self.clock = clock;
        } else if !node.is_in_a_body() {
            self.clock = clock;
            self.pending.push(Arc::downgrade(&node));
        }
        (node, self.pending.len() >= self.sweep_at.max(FIRST_SWEEP))
    }

    /// Forgets the nodes that were dropped or evaluated, and returns whether `limit` or more are left.
    pub(super) fn sweep(&mut self, limit: usize) -> bool {
        self.pending.retain(|node| node.upgrade().is_some_and(|node| node.is_pending()));
        let len = self.pending.len();
        self.sweep_at = (2 * len).min(limit.max(len + len / 8));
        len >= limit
    }

    pub(super) fn is_long(&self) -> bool {
        self.pending.len() > FIRST_SWEEP
    }

    /// The nodes that are still alive, in recorded order. With a `limit`, recording as much again needs no sweep.
    pub(super) fn take_pending(&mut self, limit: Option<usize>) -> impl Iterator<Item = Arc<Node>> + use<> {
        let len = self.pending.len();
        self.sweep_at = limit.map_or(self.sweep_at, |limit| limit.min(2 * len));
        std::mem::replace(&mut self.pending, Vec::with_capacity(len))
            .into_iter()
            .filter_map(|node| node.upgrade())
    }
}
