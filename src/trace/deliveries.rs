//! What a thread is to do on the host once some arrays have been computed, such as printing them.
//!
//! The queue holds those arrays, so they are outputs of the next step like any that are in use, and no pass need know of them.

use std::collections::VecDeque;
use std::sync::Arc;

use super::handle::Handle;
use crate::types::{Literal, Result};

/// Is given the values of the arrays, or the reason that there are none.
pub type Recipient = Box<dyn FnOnce(Result<Vec<Arc<Literal>>>) -> Result<()>>;

pub struct Delivery {
    pub arrays: Vec<Handle>,
    pub recipient: Recipient,
}

#[derive(Default)]
pub struct Deliveries {
    /// In recorded order.
    pub(super) queue: VecDeque<Delivery>,
    /// How many of the first belong to steps that have been queued.
    pub(super) queued: usize,
    /// Makes the rest, as the thread ends.
    pub(super) flush: Option<fn()>,
}

impl Deliveries {
    pub(super) fn arrays(&self) -> impl Iterator<Item = &Handle> {
        self.queue.iter().flat_map(|delivery| &delivery.arrays)
    }

    pub(super) fn take_first(&mut self) -> Delivery {
        self.queued = self.queued.saturating_sub(1);
        self.queue.pop_front().expect("there is one")
    }
}
