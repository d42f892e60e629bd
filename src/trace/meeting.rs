//! Where the jobs of one device hand in their steps, and how long those wait for each other.
//!
//! Jobs that are let go together are a *round*, and are expected back together. One that keeps the others waiting is left behind, and joins
//! whichever round is gathering when it comes.

use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustc_hash::FxHashMap;

use super::promise::Promise;
use super::results::SharedStored;
use super::snapshot::Snapshot;
use crate::ir::Fingerprint;
use crate::runtime::{BatchOutputs, Evidence, Place, Seat, Suspect, Trigger};
use crate::types::Result;

/// The system may take a core from any thread for about this long.
const PATIENCE: Duration = Duration::from_millis(5);
/// Before their first steps, jobs make their models and load their data. No round waits longer.
const MAX_PATIENCE: Duration = Duration::from_millis(100);

pub enum Input {
    /// An earlier batch left it there. Most are so, and never get a buffer.
    Row(Seat),
    Other(SharedStored),
}

/// One job's step.
pub struct Submission {
    pub snapshot: Snapshot,
    pub key: Fingerprint,
    pub inputs: Vec<Input>,
    /// The inputs that may depend on bad data, by their numbers.
    pub suspects: Vec<(usize, Suspect)>,
    pub trigger: Trigger,
}

impl Input {
    /// Tells its array from any other that is alive.
    pub fn identity(&self) -> [usize; 2] {
        match self {
            Input::Row(seat) => [seat.stack(), seat.row],
            Input::Other(stored) => [Arc::as_ptr(stored).addr(), 0],
        }
    }
}

pub enum Answer {
    /// It was the member in this row of a batch, and the job is to keep its own promise.
    Launched { promise: Promise, evidence: Evidence, batch: Result<Arc<BatchOutputs>>, row: usize },
    /// The job is to run it alone.
    Declined(Box<Snapshot>),
}

/// An answer, unless the launch has panicked, and the round.
type Letter = (Option<Answer>, u64);

/// Its job goes on once this is dropped.
pub struct Reply {
    sender: SyncSender<Letter>,
    round: u64,
    answer: Option<Answer>,
}

impl Reply {
    pub fn send(mut self, answer: Answer) {
        self.answer = Some(answer);
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        // Its job waits for nothing else.
        let _ = self.sender.send((self.answer.take(), self.round));
    }
}

pub struct Meeting {
    pub place: Place,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    waiting: Vec<(Submission, SyncSender<Letter>)>,
    /// For each round, how many of its jobs have not come back.
    away: FxHashMap<u64, usize>,
    /// The rounds of the waiting jobs.
    expected: Vec<u64>,
    /// The least that a waiting job would give the others.
    patience: Duration,
    last_arrival: Instant,
    rounds: u64,
}

impl State {
    fn is_complete(&self) -> bool {
        self.expected.iter().all(|round| !self.away.contains_key(round))
    }

    fn come_back(&mut self, round: u64) {
        match self.away.get_mut(&round) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = self.away.remove(&round),
        }
    }
}

impl Meeting {
    /// With an attendance for each of `count` threads. It ends when all of those have been dropped.
    pub fn new(place: Place, count: usize) -> (Arc<Meeting>, Vec<Attendance>) {
        let state = State {
            waiting: Vec::new(),
            away: FxHashMap::from_iter((count > 0).then_some((0, count))),
            expected: Vec::new(),
            patience: Duration::MAX,
            last_arrival: Instant::now(),
            rounds: 0,
        };
        let meeting = Arc::new(Meeting { place, state: state.into(), changed: Condvar::new() });
        let attendance = |_| Attendance { meeting: meeting.clone(), round: 0, since: Instant::now() };
        let attendances = (0..count).map(attendance).collect();
        (meeting, attendances)
    }

    /// Waits for the next round's steps, or gives `None` once the meeting has ended. Jobs that are away may only be waiting for their last
    /// steps, so none is left behind before `wait_for_device` has returned.
    pub fn next_round(&self, wait_for_device: impl FnOnce()) -> Option<Vec<(Submission, Reply)>> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| state.waiting.is_empty() && !state.away.is_empty());
        if state.waiting.is_empty() {
            return None;
        }
        if !state.is_complete() {
            parking_lot::MutexGuard::unlocked(&mut state, wait_for_device);
            state.last_arrival = Instant::now();
        }
        while !state.is_complete() && state.last_arrival.elapsed() < state.patience {
            let deadline = state.last_arrival + state.patience;
            self.changed.wait_until(&mut state, deadline);
        }
        state.rounds += 1;
        let round = state.rounds;
        let waiting = std::mem::take(&mut state.waiting);
        state.away.insert(round, waiting.len());
        state.expected.clear();
        state.patience = Duration::MAX;
        Some(
            waiting
                .into_iter()
                .map(|(submission, sender)| (submission, Reply { sender, round, answer: None }))
                .collect(),
        )
    }
}

/// One thread's part in a meeting.
pub struct Attendance {
    pub meeting: Arc<Meeting>,
    round: u64,
    /// When it was let go.
    since: Instant,
}

impl Attendance {
    /// Waits until the step has been launched or declined. `None` if its launch has panicked.
    pub fn submit(&mut self, submission: Submission) -> Option<Answer> {
        let (sender, receiver) = sync_channel(1);
        // Jobs that take long between steps also come back further apart.
        let patience = match self.round {
            0 => MAX_PATIENCE,
            _ => (self.since.elapsed() / 2).clamp(PATIENCE, MAX_PATIENCE),
        };
        let mut state = self.meeting.state.lock();
        state.waiting.push((submission, sender));
        state.come_back(self.round);
        if !state.expected.contains(&self.round) {
            state.expected.push(self.round);
        }
        // The launcher may be asleep until a much later time.
        let is_more_urgent = patience < state.patience;
        state.patience = state.patience.min(patience);
        state.last_arrival = Instant::now();
        if is_more_urgent || state.is_complete() {
            self.meeting.changed.notify_one();
        }
        drop(state);
        let answer;
        (answer, self.round) = receiver.recv().expect("each submission gets a reply");
        self.since = Instant::now();
        answer
    }
}

impl Drop for Attendance {
    fn drop(&mut self) {
        self.meeting.state.lock().come_back(self.round);
        self.meeting.changed.notify_one();
    }
}
