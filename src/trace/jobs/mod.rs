//! Runs the steps of many jobs as one. Each job records on a thread of its own, and hands its snapshots to the [meeting](super::meeting)
//! of its device. One more thread launches those that have the same key as a [batch].

mod batch;
mod seats;

use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use batch::{Batcher, Job};
use indexmap::IndexMap;
use lru::LruCache;

use super::meeting::{Answer, Submission};
pub use super::meeting::{Attendance, Meeting};
use super::snapshot::Snapshot;
use super::{context, stored};
use crate::ir::Fingerprint;
use crate::runtime::{InFlight, Place, Runtime, Trigger};
use crate::types::Result;

/// A job has a few kinds of step, and there may be a few kinds of job.
const KEPT_STEPS: NonZeroUsize = NonZeroUsize::new(64).unwrap();

/// Until the result is dropped, this thread's steps go to the meeting.
pub fn attend(attendance: Attendance) -> impl Drop {
    context::scoped(|context| &mut context.job, Some(attendance))
}

/// Gives the snapshot back unless it has been launched in a batch. It has no collective.
pub(super) fn offer(
    snapshot: Snapshot,
    key: Fingerprint,
    place: Place,
    trigger: Trigger,
) -> Result<Option<Snapshot>> {
    let attends = context::with(|it| it.job.as_ref().is_some_and(|job| job.meeting.place == place));
    if !attends || !snapshot.shardings.is_empty() {
        return Ok(Some(snapshot));
    }
    let handles = snapshot.handles_to_inputs(&Vec::from_iter(0..snapshot.inputs.len()));
    let inputs = handles.iter().map(stored::settled).collect::<Result<_>>()?;
    drop(handles);
    let mut attendance = context::with(|context| context.job.take()).expect("it attends");
    let answer = attendance.submit(Submission { snapshot, key, inputs, trigger });
    context::with(|context| context.job = Some(attendance));
    match answer {
        Answer::Launched(queued) => {
            queued.map(|queued| context::with(|it| it.in_flight.add(queued))).map(|()| None)
        }
        Answer::Declined(snapshot) => Ok(Some(*snapshot)),
    }
}

/// Launches the meeting's steps on `device`, until it ends, and counts them in `steps`.
pub fn serve(meeting: &Meeting, runtime: &Runtime, device: usize, steps: &AtomicUsize) {
    let mut batchers = LruCache::<Fingerprint, Batcher>::new(KEPT_STEPS);
    let mut in_flight = InFlight::default();
    let mut rounds = 0..;
    // Each job hears of its own failures.
    while let Some(round) = meeting.next_round(|| _ = in_flight.wait()) {
        let number = rounds.next().expect("it has no end");
        steps.fetch_add(round.len(), Relaxed);
        let mut groups = IndexMap::<Fingerprint, Vec<Job>>::new();
        for job in round {
            groups.entry(job.0.key).or_default().push(job);
        }
        // Those that run alone need not wait for a batch to compile.
        groups.sort_by_key(|_, jobs| jobs.len());
        for (key, jobs) in groups {
            if jobs.len() == 1 {
                batch::decline(jobs);
                continue;
            }
            // A panic here reaches the jobs of this step, and must not leave the others waiting.
            let _ = catch_unwind(AssertUnwindSafe(|| {
                let batcher = batchers.get_or_insert_mut(key, || Batcher::new(runtime, device, &jobs[0].0));
                batcher.launch(jobs, number, &mut in_flight);
            }));
        }
    }
}
