//! A kernel's tasks, which its caller and any helpers take one at a time.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::cores::{self, Core};
use super::kernels::Pace;
use super::tuning;

/// How long a helper waits for the next batch of a burst. XLA cannot use its thread meanwhile.
const LINGER: Duration = Duration::from_micros(50);
/// A shorter wait is over before the system would have answered a yield.
const SPIN: Duration = Duration::from_micros(5);

/// The latest batch of a burst, its address for helpers to watch, and how many of those there are.
static LATEST: Mutex<Option<Arc<Batch>>> = Mutex::new(None);
static LATEST_ADDRESS: AtomicUsize = AtomicUsize::new(0);
static LINGERING: AtomicUsize = AtomicUsize::new(0);

impl Pace {
    /// Yielding lets the thread that records the next step have the core, at a moment when this one holds no task.
    fn pause(self, waited: Duration) {
        if self == Pace::Burst && waited < SPIN { std::hint::spin_loop() } else { std::thread::yield_now() }
    }
}

/// A helper that starts late finds no task left, and so never touches `task`.
pub struct Batch {
    task: *const (dyn Fn(usize) + Sync),
    count: usize,
    pace: Pace,
    callers_core: Core,
    taken: AtomicUsize,
    finished: AtomicUsize,
}

// SAFETY: the task is `Sync`, and is used only while `run` waits.
unsafe impl Send for Batch {}
// SAFETY: as above.
unsafe impl Sync for Batch {}

impl Batch {
    /// Returns when all tasks have ended. `summon` should have another thread call [`Batch::help`], but need not succeed:
    /// the caller works too, and waits only for tasks that have started, so it cannot deadlock.
    pub fn run(count: usize, pace: Pace, task: &(dyn Fn(usize) + Sync), summon: impl Fn(Arc<Batch>)) {
        // SAFETY: only the lifetime changes, and this function outlasts every use of the pointer.
        let task =
            unsafe { std::mem::transmute::<&(dyn Fn(usize) + Sync), *const (dyn Fn(usize) + Sync)>(task) };
        let (callers_core, [taken, finished]) = (Core::current(), Default::default());
        let (batch, mut present) = (Arc::new(Batch { task, count, pace, callers_core, taken, finished }), 1);
        if pace == Pace::Burst {
            let mut latest = LATEST.lock();
            *latest = Some(batch.clone());
            LATEST_ADDRESS.store(Arc::as_ptr(&batch).addr(), Relaxed);
            present += LINGERING.load(Relaxed);
        }
        let missing = present..cores::count().min(count);
        if !missing.is_empty() {
            missing.for_each(|_| summon(batch.clone()));
            // A helper that was woken on this core must run for a moment, to leave it.
            std::thread::yield_now();
        }
        batch.work();
        let start = Instant::now();
        while batch.finished.load(Acquire) < count {
            pace.pause(start.elapsed());
        }
    }

    pub fn help(self: Arc<Batch>) {
        if self.taken.load(Relaxed) >= self.count {
            return;
        }
        tuning::leave_core(self.callers_core);
        if self.pace == Pace::Single {
            return self.work();
        }
        LINGERING.fetch_add(1, Relaxed);
        let mut next = Some(self);
        while let Some(batch) = next {
            batch.work();
            next = batch.successor();
        }
        LINGERING.fetch_sub(1, Relaxed);
    }

    /// The next batch of a burst, if one comes soon from another core.
    fn successor(&self) -> Option<Arc<Batch>> {
        let start = Instant::now();
        while LATEST_ADDRESS.load(Relaxed) == std::ptr::from_ref(self).addr() {
            Pace::Burst.pause(Some(start.elapsed()).filter(|&waited| waited <= LINGER)?);
        }
        LATEST.lock().clone().filter(|next| next.callers_core != Core::current())
    }

    fn work(&self) {
        while let Some(index) = Some(self.taken.fetch_add(1, Relaxed)).filter(|&index| index < self.count) {
            // SAFETY: `run` does not return until this task has been counted as finished.
            unsafe { (*self.task)(index) };
            self.finished.fetch_add(1, Release);
        }
    }
}
