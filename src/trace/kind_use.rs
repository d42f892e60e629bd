//! How a node keeps its kind alive.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Kind;

/// A node's reference to its kind. All those in the kind's home log share one count of the `Arc`, which saves each op two atomic updates.
pub struct KindUse(ManuallyDrop<Arc<Kind>>);

impl KindUse {
    /// # Safety
    /// The caller holds the lock of the log at this address, and will again when it calls [`end`](KindUse::end).
    #[inline(always)]
    pub(super) unsafe fn new(kind: &Arc<Kind>, log: usize) -> KindUse {
        let home = kind.home.load(Relaxed);
        if home == log || (home == 0 && kind.home.compare_exchange(0, log, Relaxed, Relaxed).is_ok()) {
            let uses = kind.uses_at_home.load(Relaxed);
            kind.uses_at_home.store(uses + 1, Relaxed);
            if uses > 0 {
                // SAFETY: the first use took a count, which only the last gives back.
                return KindUse(ManuallyDrop::new(unsafe { std::ptr::read(kind) }));
            }
        }
        KindUse(ManuallyDrop::new(kind.clone()))
    }

    /// # Safety
    /// `log` is the address that it was made with, and the caller holds that lock. It is not used again.
    #[inline(always)]
    pub(super) unsafe fn end(&mut self, log: usize) {
        if self.home.load(Relaxed) == log {
            let uses = self.uses_at_home.load(Relaxed) - 1;
            self.uses_at_home.store(uses, Relaxed);
            if uses > 0 {
                return;
            }
        }
        // SAFETY: this use has a count of its own, or is the last of those that share one.
        unsafe { ManuallyDrop::drop(&mut self.0) }
    }
}

impl Deref for KindUse {
    type Target = Arc<Kind>;

    #[inline]
    fn deref(&self) -> &Arc<Kind> {
        &self.0
    }
}
