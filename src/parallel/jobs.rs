//! Many independent jobs, whose steps run as one wherever they match.

use std::io::IsTerminal;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::spawn::{JobError, STACK_BYTES, checked, panic_text};
use crate::runtime::Runtime;
use crate::tensor::keys::next_sample_key;
use crate::tensor::seed;
use crate::trace::jobs::{Attendance, Meeting, attend, serve};
use crate::trace::{context, finish_step};
use crate::types::threefry::block;
use crate::types::{Error, Result};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);

/// Runs `job` on each of `items`, and returns their outcomes in order. It is [`Jobs::run`] with the defaults.
///
/// ```
/// use markstep::parallel::jobs;
/// use markstep::prelude::*;
///
/// let (x, y) = (Tensor::randn([32, 4]), Tensor::randint(0..3, 32));
/// let losses = jobs([1e-3, 1e-2, 1e-1], |rate| {
///     let (mut model, mut optimizer) = (Linear::new(4, 3), AdamW::new(rate));
///     for _ in 0..20 {
///         let (_, grads) = value_and_grad(&mut model, |model| cross_entropy(&model.forward(&x), &y));
///         optimizer.step(&mut model, grads);
///         mark_step()?;
///     }
///     Ok(cross_entropy(&model.forward(&x), &y).item::<f32>()?)
/// })?;
/// assert!(losses.iter().all(Result::is_ok));
/// # Ok::<(), markstep::Error>(())
/// ```
#[track_caller]
pub fn jobs<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    job: impl Fn(I) -> Result<T, JobError> + Sync,
) -> Result<Vec<Result<T, JobError>>> {
    Jobs::new().run(items, job)
}

/// How to run many independent jobs, such as folds or settings to try.
#[derive(Clone, Debug)]
#[must_use]
pub struct Jobs {
    devices: Option<Vec<usize>>,
    at_once: usize,
    shows_progress: bool,
}

/// How far a run of [`Jobs`] has got. It prints as one line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct JobsProgress {
    /// How many jobs there are.
    pub total: usize,
    /// How many have ended, those that failed included.
    pub ended: usize,
    /// How many have failed or panicked.
    pub failed: usize,
    /// The steps that all of them have taken.
    pub steps: usize,
    /// The time since the first started.
    pub elapsed: Duration,
}

impl std::fmt::Display for JobsProgress {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let JobsProgress { total, ended, failed, steps, elapsed } = self;
        write!(f, "{ended} of {total} jobs have ended, {failed} failed; {steps} steps in {elapsed:.0?}")
    }
}

impl Default for Jobs {
    fn default() -> Jobs {
        Jobs { devices: None, at_once: 256, shows_progress: std::io::stderr().is_terminal() }
    }
}

impl Jobs {
    /// On this thread's device, 256 at once, with a line of progress if standard error is a terminal.
    pub fn new() -> Jobs {
        Jobs::default()
    }

    /// Spreads the jobs over these devices.
    pub fn on(self, devices: impl IntoIterator<Item = usize>) -> Jobs {
        Jobs { devices: Some(devices.into_iter().collect()), ..self }
    }

    /// How many run on each device at a time. Each holds its model meanwhile, and another starts as it ends.
    #[track_caller]
    pub fn at_once(self, count: usize) -> Jobs {
        assert!(count > 0, "at_once: at least one job must run");
        Jobs { at_once: count, ..self }
    }

    /// Whether [`run`](Jobs::run) shows its progress on standard error.
    pub fn show_progress(self, shows_progress: bool) -> Jobs {
        Jobs { shows_progress, ..self }
    }

    /// Runs `job` on each of `items`, each on a thread of its own, and returns their outcomes in order. Steps of several jobs that have the
    /// same ops and shapes run as one batch, and any other runs alone.
    ///
    /// A job may borrow from the caller. Its [`seed`](crate::seed) follows from the caller's generator and its position. One that fails or
    /// panics has that as its outcome, and the others go on. A step is marked, and waited for, before the jobs start and as each one ends.
    ///
    /// # Errors
    /// If a device does not exist or is listed twice, if a thread cannot start, or as [`mark_step`](crate::mark_step) does.
    #[track_caller]
    pub fn run<I: Send, T: Send>(
        &self,
        items: impl IntoIterator<Item = I>,
        job: impl Fn(I) -> Result<T, JobError> + Sync,
    ) -> Result<Vec<Result<T, JobError>>> {
        let show = |progress: JobsProgress| {
            if self.shows_progress {
                eprint!(
                    "\rmarkstep: {progress}{}",
                    if progress.ended == progress.total { "\n" } else { "  " }
                );
            }
        };
        self.run_watched(items, job, show)
    }

    /// As [`run`](Jobs::run), but gives the progress to `watch`, on the calling thread: twice a second, and at the end.
    #[track_caller]
    pub fn run_watched<I: Send, T: Send>(
        &self,
        items: impl IntoIterator<Item = I>,
        job: impl Fn(I) -> Result<T, JobError> + Sync,
        mut watch: impl FnMut(JobsProgress),
    ) -> Result<Vec<Result<T, JobError>>> {
        let runtime = Runtime::current()?;
        let devices = checked("jobs", &runtime, self.devices.clone().unwrap_or(vec![context::device()]))?;
        let items = Vec::from_iter(items);
        // Otherwise each job would compute for itself what the caller has pending.
        finish_step()?;
        let total = items.len();
        let workers = total.min(self.at_once.saturating_mul(devices.len()));
        let queue = Mutex::new(items.into_iter().enumerate());
        let first_seed = next_sample_key();
        let steps = AtomicUsize::new(0);
        let (sender, receiver) = channel();
        let work = |device: usize, attendance: Attendance, sender: std::sync::mpsc::Sender<_>| {
            let _device = context::scoped(|it| &mut it.device, device);
            let _attendance = attend(attendance);
            for (position, item) in std::iter::from_fn(|| queue.lock().next()) {
                seed(block(first_seed, position as u64));
                let _ = sender.send((position, runtime.enter(|| outcome_of(|| job(item)))));
            }
        };
        let start = Instant::now();
        std::thread::scope(|scope| {
            for (share, &device) in devices.iter().enumerate() {
                let (meeting, attendances) =
                    Meeting::new(runtime.place(device), (share..workers).step_by(devices.len()).len());
                let runtime = &runtime;
                let steps = &steps;
                let work = &work;
                start_thread(scope, "job launcher", move || serve(&meeting, runtime, device, steps))?;
                for attendance in attendances {
                    let sender = sender.clone();
                    start_thread(scope, "job", move || work(device, attendance, sender))
                        .inspect_err(|_| queue.lock().by_ref().for_each(drop))?;
                }
            }
            drop(sender);
            let mut outcomes = Vec::<(usize, Result<T, JobError>)>::with_capacity(total);
            let mut next_report = start + PROGRESS_INTERVAL;
            loop {
                let has_ended =
                    match receiver.recv_timeout(next_report.saturating_duration_since(Instant::now())) {
                        Ok(outcome) => {
                            outcomes.push(outcome);
                            continue;
                        }
                        Err(reason) => reason == RecvTimeoutError::Disconnected,
                    };
                let failed = outcomes.iter().filter(|(_, outcome)| outcome.is_err()).count();
                watch(JobsProgress {
                    total,
                    ended: outcomes.len(),
                    failed,
                    steps: steps.load(Relaxed),
                    elapsed: start.elapsed(),
                });
                next_report = Instant::now() + PROGRESS_INTERVAL;
                if has_ended {
                    outcomes.sort_by_key(|&(position, _)| position);
                    return Ok(outcomes.into_iter().map(|(_, outcome)| outcome).collect());
                }
            }
        })
    }
}

/// It leaves nothing pending or running, so the thread's next job inherits no failure.
fn outcome_of<T>(job: impl FnOnce() -> Result<T, JobError>) -> Result<T, JobError> {
    let finished = || {
        let outcome = catch_unwind(AssertUnwindSafe(job));
        let end = finish_step();
        outcome.map(|outcome| outcome.and_then(|result| Ok(end.map(|()| result)?)))
    };
    let outcome = catch_unwind(AssertUnwindSafe(finished)).and_then(|outcome| outcome);
    outcome.unwrap_or_else(|panic| Err(format!("the job panicked: {}", panic_text(&*panic)).into()))
}

fn start_thread<'a>(
    scope: &'a std::thread::Scope<'a, '_>,
    name: &str,
    work: impl FnOnce() + Send + 'a,
) -> Result<()> {
    let started =
        std::thread::Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn_scoped(scope, work);
    started.map(drop).map_err(|error| Error::Run(format!("cannot start a thread for a job: {error}")))
}
