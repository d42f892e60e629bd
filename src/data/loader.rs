//! Makes batches on worker threads, ahead of the steps that use them.
//!
//! A batch depends only on its position in the run. So the workers take the positions in turn, each with a queue of its own, and
//! neither their number nor their speed changes a result.

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Batcher;
use crate::module::{Module, tensors_of};
use crate::runtime::Runtime;
use crate::tensor::Tensor;
use crate::tensor::random::RandomStream;
use crate::trace::{self, context};
use crate::types::{Error, Type, threefry};

/// What a [`Loader`] asks for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Selection {
    /// The batch's rows of the data set.
    pub rows: Vec<usize>,
    /// The epoch's number, from 0.
    pub epoch: u64,
    /// For a random generator of your own. Random tensors already follow it.
    pub seed: u64,
}

type Make<B, E> = dyn Fn(&Selection) -> Result<B, E> + Send + Sync;

/// Makes the batches of a [`Batcher`] on worker threads, and puts them on the device while earlier steps run.
///
/// ```
/// use markstep::data::{Batcher, Loader};
/// use markstep::prelude::*;
///
/// let loader = Loader::new(Batcher::new(100, 10).shuffled(0), |selection| {
///     let x = Tensor::new(Vec::from_iter(selection.rows.iter().map(|&row| [row as f32])));
///     Ok::<_, markstep::Error>((&x + x.randn_like(), x * 2.0))
/// });
/// let (mut model, mut optimizer) = (Linear::new(1, 1), AdamW::new(1e-2));
/// // After `checkpoint::resume`, this goes on where the run stopped.
/// for batch in loader.batches(optimizer.steps()..3 * loader.batches_per_epoch()) {
///     let (x, y) = batch?;
///     let (_, grads) = value_and_grad(&mut model, |model| mse_loss(&model.forward(&x), &y, Reduction::Mean));
///     optimizer.step(&mut model, grads);
///     mark_step()?;
/// }
/// assert_eq!(optimizer.steps(), 30);
/// # Ok::<(), markstep::Error>(())
/// ```
pub struct Loader<B, E = Error> {
    batcher: Batcher,
    make: Arc<Make<B, E>>,
    workers: usize,
    prefetch: usize,
    seed: u64,
}

impl<B: Module + Send + 'static, E: From<Error> + Send + 'static> Loader<B, E> {
    /// `make` gives a batch as any module, such as a tuple of tensors. It may read files, record ops and draw random tensors.
    pub fn new(batcher: Batcher, make: impl Fn(&Selection) -> Result<B, E> + Send + Sync + 'static) -> Self {
        Loader { batcher, make: Arc::new(make), workers: 2, prefetch: 2, seed: 0 }
    }

    /// How many threads make batches; 2 by default.
    #[track_caller]
    pub fn workers(self, workers: usize) -> Self {
        assert!(workers > 0, "Loader: needs at least one worker");
        Loader { workers, ..self }
    }

    /// How many batches each worker may be ahead; 2 by default.
    #[track_caller]
    pub fn prefetch(self, prefetch: usize) -> Self {
        assert!(prefetch > 0, "Loader: a worker needs room for one batch");
        Loader { prefetch, ..self }
    }

    /// That of the random numbers in `make`; 0 by default. Each batch of each shard draws its own.
    pub fn seed(self, seed: u64) -> Self {
        Loader { seed, ..self }
    }

    /// How many positions an epoch has.
    pub fn batches_per_epoch(&self) -> u64 {
        self.batcher.batches_per_epoch() as u64
    }

    /// The batches of one epoch.
    pub fn epoch(&self, epoch: u64) -> Batches<B, E> {
        self.batches(epoch * self.batches_per_epoch()..(epoch + 1) * self.batches_per_epoch())
    }

    /// The batches at these positions, which count on from one epoch into the next. They go to the calling thread's device.
    ///
    /// # Panics
    /// If there are positions, and an epoch has no batch.
    #[track_caller]
    pub fn batches(&self, positions: Range<u64>) -> Batches<B, E> {
        assert!(
            positions.is_empty() || self.batches_per_epoch() > 0,
            "Loader: the data set has too few rows for a batch"
        );
        let plan = Arc::new(Plan {
            batcher: self.batcher.clone(),
            make: self.make.clone(),
            seed: threefry::block(self.seed, self.batcher.shard as u64),
            runtime: Runtime::current(),
            device: context::device(),
            latest: Mutex::default(),
        });
        let start_worker = |number: usize| {
            let (sender, queue) = sync_channel(self.prefetch - 1);
            let own = positions.clone().skip(number).step_by(self.workers);
            let plan = plan.clone();
            Worker { queue, thread: std::thread::spawn(move || plan.work(own, &sender)) }
        };
        let workers = (0..self.workers).map(start_worker).collect();
        Batches {
            workers,
            left: positions.end.saturating_sub(positions.start),
            next_worker: 0,
            waited: Duration::ZERO,
        }
    }
}

struct Epoch {
    number: u64,
    order: Vec<usize>,
}

/// What the workers share.
struct Plan<B, E> {
    batcher: Batcher,
    make: Arc<Make<B, E>>,
    seed: u64,
    runtime: Result<Runtime, Error>,
    device: usize,
    /// The epoch that a worker last began.
    latest: Mutex<Option<Arc<Epoch>>>,
}

impl<B: Module, E: From<Error>> Plan<B, E> {
    fn work(&self, positions: impl Iterator<Item = u64>, queue: &SyncSender<Result<B, E>>) {
        let _device = context::scoped(|context| &mut context.device, self.device);
        let per_epoch = self.batcher.batches_per_epoch() as u64;
        let mut begun: Option<Arc<Epoch>> = None;
        let mut sizes = Sizes::default();
        for position in positions {
            let number = position / per_epoch;
            let epoch = begun.filter(|epoch| epoch.number == number).unwrap_or_else(|| self.epoch(number));
            let rows = self.batcher.rows_of(&epoch.order, (position % per_epoch) as usize).to_vec();
            let selection = Selection { rows, epoch: number, seed: threefry::block(self.seed, position) };
            let batch = match &self.runtime {
                Ok(runtime) => runtime.enter(|| self.batch(&selection, &mut sizes)),
                Err(error) => Err(error.clone().into()),
            };
            if queue.send(batch).is_err() {
                return;
            }
            begun = Some(epoch);
        }
    }

    fn epoch(&self, number: u64) -> Arc<Epoch> {
        let mut latest = self.latest.lock();
        latest.take_if(|epoch| epoch.number != number);
        latest.get_or_insert_with(|| Arc::new(Epoch { number, order: self.batcher.order(number) })).clone()
    }

    fn batch(&self, selection: &Selection, sizes: &mut Sizes) -> Result<B, E> {
        let batch = RandomStream::from_seed(selection.seed).enter(|| (self.make)(selection))?;
        let tensors = tensors_of(&batch);
        Tensor::evaluate(&tensors, "loading a batch")?;
        // Sizes that change are padded as they leave the host, which needs no program.
        if selection.rows.len() == self.batcher.batch && sizes.stay_with(&tensors) {
            for tensor in &tensors {
                trace::upload(tensor.handle())?;
            }
        }
        Ok(batch)
    }
}

/// Those of a worker's full batches.
#[derive(Default)]
struct Sizes {
    first: Option<Vec<Type>>,
    have_changed: bool,
}

impl Sizes {
    /// Whether this batch is like all before it, and there is one.
    fn stay_with(&mut self, batch: &[Tensor]) -> bool {
        let types = Vec::from_iter(batch.iter().map(|tensor| tensor.ty().clone()));
        let Some(first) = &self.first else {
            self.first = Some(types);
            return false;
        };
        self.have_changed |= *first != types;
        !self.have_changed
    }
}

struct Worker<T> {
    queue: Receiver<T>,
    thread: JoinHandle<()>,
}

/// A [`Loader`]'s batches, in order. An error in making one takes its place, and a panic goes on here. Dropping this stops the workers.
pub struct Batches<B, E = Error> {
    workers: Vec<Worker<Result<B, E>>>,
    left: u64,
    next_worker: usize,
    waited: Duration,
}

impl<B, E> Batches<B, E> {
    /// How long `next` has waited for the workers so far. If that is much of a run, add workers.
    pub fn waited(&self) -> Duration {
        self.waited
    }
}

impl<B, E> Iterator for Batches<B, E> {
    type Item = Result<B, E>;

    fn next(&mut self) -> Option<Result<B, E>> {
        self.left = self.left.checked_sub(1)?;
        let start = Instant::now();
        let Ok(batch) = self.workers[self.next_worker].queue.recv() else {
            self.left = 0;
            let ending = self.workers.swap_remove(self.next_worker).thread.join();
            std::panic::resume_unwind(ending.expect_err("only a panic ends a worker early"));
        };
        self.waited += start.elapsed();
        self.next_worker = (self.next_worker + 1) % self.workers.len();
        Some(batch)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left as usize, Some(self.left as usize))
    }
}

impl<B, E> ExactSizeIterator for Batches<B, E> {}

impl<B, E> Drop for Batches<B, E> {
    fn drop(&mut self) {
        let threads = Vec::from_iter(self.workers.drain(..).map(|worker| worker.thread));
        for thread in threads {
            // Nobody asked for the batch that it may have failed on.
            _ = thread.join();
        }
    }
}
