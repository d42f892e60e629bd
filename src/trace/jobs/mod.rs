//! Runs the steps of many jobs as one. Each job records on a thread of its own, and hands its snapshots to the [meeting](super::meeting)
//! of its device. One more thread, the [launcher], launches those that have the same key as a [batch].

mod batch;
mod launcher;
mod seats;

pub use launcher::serve;

use super::cursor::LogCursor;
use super::meeting::{Answer, Input, Submission};
pub use super::meeting::{Attendance, Meeting};
use super::results::ResultState;
use super::snapshot::Snapshot;
use super::{context, stored};
use crate::ir::Fingerprint;
use crate::runtime::{Place, Suspect, Trigger};
use crate::types::Result;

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
    if !attends || context::with(|context| context.needs_new_plans()) || !snapshot.shardings.is_empty() {
        return Ok(Some(snapshot));
    }
    let submission = submission(snapshot, key, place, trigger)?;
    let mut attendance = context::with(|context| context.job.take()).expect("it attends");
    let answer = attendance.submit(submission);
    context::with(|context| context.job = Some(attendance));
    match answer.expect("the thread that launches the jobs' steps has panicked") {
        Answer::Launched { mut promise, evidence, batch, row } => {
            let (outputs, queued) = batch.inspect_err(|error| promise.fail(error))?.of_member(row, evidence);
            promise.keep(outputs);
            context::with(|context| context.in_flight.add(queued));
            Ok(None)
        }
        Answer::Declined(snapshot) => Ok(Some(*snapshot)),
    }
}

/// The job's own thread finds its inputs, while it has their nodes in its cache.
fn submission(snapshot: Snapshot, key: Fingerprint, place: Place, trigger: Trigger) -> Result<Submission> {
    let mut suspects = Vec::new();
    let mut seats = Vec::with_capacity(snapshot.inputs.len());
    let mut cursor = LogCursor::default();
    for (number, input) in snapshot.inputs.iter().enumerate() {
        let node = cursor.node(snapshot.entries[input.entry as usize].at);
        let results = node.results.as_ref().expect("an input has been evaluated");
        seats.push(match (results.state(input.result as usize), &results.rows) {
            (&ResultState::Row(row, value), Some(rows)) if results.place == Some(place) => {
                let verdict = results.verdict.clone().filter(|verdict| !verdict.is_known_to_be_clean());
                suspects.extend(verdict.map(|verdict| (number, Suspect { verdict, value })));
                Some(rows.seat(row))
            }
            _ => None,
        });
    }
    drop(cursor);
    let mut inputs = Vec::with_capacity(seats.len());
    for (number, seat) in seats.into_iter().enumerate() {
        inputs.push(match seat {
            Some(seat) => Input::Row(seat),
            None => {
                let stored = stored::settled(&snapshot.input(number))?;
                suspects.extend(stored::on_device(&stored).and_then(|(_, suspect)| Some((number, suspect?))));
                Input::Other(stored)
            }
        });
    }
    Ok(Submission { snapshot, key, inputs, suspects, trigger })
}
