//! How a cached plan learns that its step would now be padded in another way.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// A plan holds a clone, and is made again once that has ended.
#[derive(Clone, Default)]
pub struct Lease(Arc<AtomicBool>);

impl Lease {
    /// For a plan that serves only once.
    pub(super) fn ended() -> Lease {
        Lease(Arc::new(true.into()))
    }

    pub fn has_ended(&self) -> bool {
        self.0.load(Relaxed)
    }

    pub(super) fn end(&self) {
        self.0.store(true, Relaxed);
    }

    /// Ends it for those who hold it now.
    pub(super) fn renew(&mut self) {
        std::mem::take(self).end();
    }
}
