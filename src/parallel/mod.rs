//! Many devices, threads and processes.
//!
//! [`spawn`] runs a closure on several devices at once, each on a thread of its own. Those are its *ranks*,
//! numbered from 0, and together its *world*. They work together through the
//! collectives of a [`Group`]. A rank is not a device's index, and the world's size is not [`device_count`]:
//! `spawn([4, 6], ..)` has ranks 0 and 1 on any machine that has those devices. A [`Mesh`] instead spreads one thread's
//! tensors over several devices, and [`jobs`] runs many independent ones as a batch.
//!
//! ```
//! use markstep::parallel::{ReduceOp, spawn};
//! use markstep::{Config, Runtime, Tensor};
//!
//! let mut config = Config::from_env()?;
//! config.cpu_devices = 4;
//! Runtime::new(config)?.make_default();
//!
//! let shared = Tensor::new([1, 2, 3, 4]);
//! let sums = spawn(0..4, |world| {
//!     let own = shared.i(world.rank());
//!     Ok(world.all_reduce(own, ReduceOp::Sum).item::<i32>()?)
//! })?;
//! assert_eq!(sums, [10; 4]);
//! # Ok::<(), markstep::Error>(())
//! ```

mod bucket;
mod group;
mod jobs;
mod mesh;
mod publish;
mod spawn;

pub use group::{Group, ReduceOp, world};
pub use jobs::{Jobs, JobsProgress, jobs};
pub use mesh::{Mesh, unshard};
pub use publish::{Published, Version};
pub use spawn::{JobError, spawn};

use crate::backend::processes;
use crate::runtime::Runtime;
use crate::trace::{context, queue_step};
use crate::types::Result;

/// How many devices this process can use. On the CPU that is [`Config::cpu_devices`](crate::Config).
pub fn device_count() -> Result<usize> {
    Ok(Runtime::current()?.device_count())
}

/// The index of the device that this thread computes on. It is 0 outside [`spawn`] and [`on_device`].
pub fn device() -> usize {
    context::device()
}

/// Runs `body` with this thread computing on device `index`. Entering and leaving each mark a step. Tensors
/// move between devices as needed.
#[track_caller]
pub fn on_device<R>(index: usize, body: impl FnOnce() -> R) -> Result<R> {
    Runtime::current()?.check_device(index)?;
    // Waiting for earlier steps would keep one thread from using several devices at once.
    queue_step()?;
    let _device = context::scoped(|context| &mut context.device, index);
    let result = body();
    queue_step()?;
    Ok(result)
}

/// How many processes `mpirun` started. It is 1 without `mpirun`, or without the cargo feature `mpi`.
pub fn process_count() -> Result<usize> {
    Ok(processes()?.1)
}

/// Which of those this process is, from 0.
pub fn process_index() -> Result<usize> {
    Ok(processes()?.0)
}
