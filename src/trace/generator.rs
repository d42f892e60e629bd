//! The source of random keys.

use parking_lot::Mutex;

use super::Handle;
use crate::types::threefry::block;

/// Initial weights and samples come from separate streams, so drawing one kind never shifts the other. Each
/// rank has a stream of samples of its own, and all share that of weights.
#[derive(Clone)]
pub struct Generator {
    pub seed: u64,
    pub initialisations: u64,
    pub samples: u64,
    /// While a function is exported, its stream of samples: the program's key, or one split from that.
    pub exported_key: Option<Handle>,
}

/// Stands in for the generator in the body of a transform, which must draw other numbers each time that it runs.
pub struct Draws {
    pub stream: Handle,
    /// That of its first draw.
    pub counter: Handle,
    pub count: u64,
}

/// The seed of the next thread that draws without one. Threads take successive seeds, so no two draw the same numbers.
static NEXT_THREAD_SEED: Mutex<u64> = Mutex::new(1 << 63);

impl Generator {
    pub fn new(seed: u64) -> Generator {
        Generator { seed, initialisations: 0, samples: 0, exported_key: None }
    }

    pub(super) fn for_new_thread() -> Generator {
        Generator::new(take_and_increment(&mut NEXT_THREAD_SEED.lock()))
    }

    /// Makes the seeds of the threads that have yet to draw depend on this generator's state, and on `steps` of training.
    pub fn seed_new_threads(&self, steps: u64) {
        // No rank has this stream.
        let stream = block(self.seed, u64::MAX);
        *NEXT_THREAD_SEED.lock() = block(block(stream, self.samples), steps);
    }

    pub fn next_initialisation_key(&mut self) -> u64 {
        block(block(self.seed, 0), take_and_increment(&mut self.initialisations))
    }

    pub fn next_sample_key(&mut self, rank: usize) -> u64 {
        block(self.sample_stream(rank), take_and_increment(&mut self.samples))
    }

    pub fn sample_stream(&self, rank: usize) -> u64 {
        block(self.seed, 1 + rank as u64)
    }
}

fn take_and_increment(counter: &mut u64) -> u64 {
    let value = *counter;
    *counter = value.wrapping_add(1);
    value
}
