//! The thread that takes each round of a meeting, and decides which of its steps run together.

use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use indexmap::IndexMap;
use lru::LruCache;

use super::batch::{Batcher, Job, Launch, decline};
use crate::ir::Fingerprint;
use crate::runtime::{InFlight, Runtime};
use crate::trace::meeting::Meeting;

/// A job has a few kinds of step, and there may be a few kinds of job.
const KEPT_STEPS: NonZeroUsize = NonZeroUsize::new(64).unwrap();
/// Each size of a step is another key.
const KEPT_KEYS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// Once this many steps have been batched, another must come twice. Until then each job runs it alone, and so notices if its wiring keeps
/// changing.
const BATCHED_AT_FIRST_SIGHT: usize = 8;

struct Launcher<'a> {
    runtime: &'a Runtime,
    device: usize,
    batchers: LruCache<Fingerprint, Batcher>,
    seen: LruCache<Fingerprint, ()>,
}

/// Launches the meeting's steps on `device`, until it ends, and counts them in `steps`.
pub fn serve(meeting: &Meeting, runtime: &Runtime, device: usize, steps: &AtomicUsize) {
    let mut launcher =
        Launcher { runtime, device, batchers: LruCache::new(KEPT_STEPS), seen: LruCache::new(KEPT_KEYS) };
    // Each job hears of its own failures.
    let mut in_flight = InFlight::default();
    for number in 0.. {
        let Some(round) = meeting.next_round(|| _ = in_flight.wait()) else { return };
        steps.fetch_add(round.len(), Relaxed);
        let mut by_key = IndexMap::<Fingerprint, Vec<Job>>::new();
        for job in round {
            by_key.entry(job.0.key).or_default().push(job);
        }
        // Those that run alone need not wait for a batch to compile.
        by_key.sort_by_key(|_, jobs| jobs.len());
        let mut launches = Vec::new();
        for (key, jobs) in by_key {
            // A panic here reaches the jobs of this step, and no others.
            let _ = catch_unwind(AssertUnwindSafe(|| launches.extend(launcher.launch(key, jobs, number))));
        }
        for Launch { queued, answers } in launches {
            in_flight.add(queued);
            // The jobs would only take the cores from their own step, and wake twice to read their losses.
            if runtime.target().is_host {
                let _ = in_flight.wait();
            }
            answers.into_iter().for_each(|(reply, answer)| reply.send(answer));
        }
    }
}

impl Launcher<'_> {
    fn launch(&mut self, key: Fingerprint, jobs: Vec<Job>, round: u64) -> Vec<Launch> {
        let is_new = self.seen.put(key, ()).is_none();
        if jobs.len() == 1 || (is_new && self.batchers.len() >= BATCHED_AT_FIRST_SIGHT) {
            decline(jobs);
            return Vec::new();
        }
        let batcher =
            self.batchers.get_or_insert_mut(key, || Batcher::new(self.runtime, self.device, &jobs[0].0));
        let mut launches = Vec::new();
        for jobs in batcher.parties(jobs) {
            match jobs.len() {
                1 => decline(jobs),
                _ => launches.extend(batcher.launch(jobs, round)),
            }
        }
        launches
    }
}
