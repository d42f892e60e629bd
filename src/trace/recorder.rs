//! Makes a thread's nodes, and lists the pending ones.

use std::any::Any;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;

use super::Kind;
use super::node::{Node, Spare, State, Work, preload};
use crate::ir::Fingerprint;
use crate::types::Site;

/// The list is first swept at this length, and after that whenever it has doubled.
const FIRST_SWEEP: usize = 1 << 10;

#[derive(Default)]
pub struct Frame {
    pub(super) id: u64,
    pub(super) transform: &'static str,
    pub collectives: Vec<Arc<Node>>,
    /// Of the layers made in it. The host draws them once, however often the body runs, so it may only replace them.
    pub initial_weights: Vec<Arc<Node>>,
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
    pub(super) spare: Spare,
    pub(super) has_warned: bool,
    /// In recorded order. Weak, so that being listed keeps nothing alive.
    pending: Vec<Weak<Node>>,
    sweep_at: usize,
}

pub trait Nodes<'a>: ExactSizeIterator<Item = &'a Arc<Node>> + Clone {}
impl<'a, I: ExactSizeIterator<Item = &'a Arc<Node>> + Clone> Nodes<'a> for I {}

impl Recorder {
    /// A new node, and whether the list is due for a sweep.
    #[inline(always)]
    pub(super) fn push<'a>(
        &mut self,
        kind: &Arc<Kind>,
        operands: impl Nodes<'a>,
        scalar: Option<u64>,
        site: Site,
    ) -> (Arc<Node>, bool) {
        let clock = 1 + operands.clone().fold(self.clock, |clock, operand| clock.max(operand.clock));
        let node = self.spare.node(kind, self.site.unwrap_or(site), clock, |blank| match (blank, scalar) {
            (blank, Some(bits)) => *blank = State::Pending(Work::Scalar(bits)),
            (State::Pending(Work::Op(own)), None) => operands.for_each(|operand| own.push(operand.clone())),
            _ => unreachable!("a blank node is an op"),
        });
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
        let mut pending = std::mem::replace(&mut self.pending, Vec::with_capacity(len)).into_iter();
        (0..len).filter_map(move |_| {
            preload(pending.len(), pending.as_slice().iter(), Weak::strong_count);
            pending.next()?.upgrade()
        })
    }
}
