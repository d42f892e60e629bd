//! Each thread's collectives that have not run yet.
//!
//! Other ranks wait for them, so they run exactly once and in recorded order, whatever this rank reads or drops.
//! The queue keeps them alive, and a step takes them only from its front.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Handle;
use super::node::Reference;
use crate::distributed::Request;
use crate::types::{Error, Result};

#[derive(Default)]
pub struct Collectives {
    /// Each with its clock.
    queue: VecDeque<(Handle, u64)>,
    /// How many this rank has recorded in each group. Members that agree so far agree on this.
    counts: FxHashMap<Arc<[usize]>, u64>,
}

impl Collectives {
    pub fn next_number(&mut self, request: &Request) -> u64 {
        let count = self.counts.entry(request.ranks.clone()).or_default();
        std::mem::replace(count, *count + 1)
    }

    pub fn push(&mut self, node: Handle) {
        let clock = node.clock();
        self.queue.push_back((node, clock));
    }

    /// Those recorded no later than `clock`.
    pub fn until(&self, clock: u64) -> Vec<Reference> {
        self.queue.iter().take_while(|(_, own)| *own <= clock).map(|(node, _)| node.at).collect()
    }

    /// Removes a step's next collective, and returns its request.
    pub fn take(&mut self, node: &Handle) -> Result<Arc<Request>> {
        let is_next = self.queue.front().is_some_and(|(front, _)| front.id() == node.id());
        let request = node.kind().request.clone().filter(|_| is_next).ok_or_else(|| {
            Error::Replica(format!(
                "the collective at {} has failed, or is another thread's. Call mark_step() before you share its result",
                node.site()
            ))
        })?;
        self.queue.pop_front();
        Ok(request)
    }

    /// Gives their numbers back too.
    pub fn discard_after(&mut self, clock: u64) {
        let later = self.queue.split_off(self.queue.partition_point(|(_, own)| *own <= clock));
        for (node, _) in later.iter().rev() {
            if let (Some(request), Some(number)) = (&node.kind().request, node.kind().number) {
                self.counts.insert(request.ranks.clone(), number);
            }
        }
    }

    /// After a failure, none of them can run in its turn.
    pub fn clear(&mut self) {
        self.queue.clear();
    }
}
