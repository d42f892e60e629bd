//! Starts a thread for each rank, and makes sure that the others hear of it however it ends.

use std::any::Any;
use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::sync::Arc;

use super::Group;
use crate::distributed::{Rank, World};
use crate::runtime::Runtime;
use crate::tensor::keys::next_sample_key;
use crate::tensor::seed;
use crate::trace::{context, finish_step};
use crate::types::{Error, Result};

/// That of a main thread on Linux, so that code which runs there runs on a rank.
pub(super) const STACK_BYTES: usize = 8 << 20;

/// Whatever a job fails with. `?` converts any error to it.
pub type JobError = Box<dyn std::error::Error + Send + Sync>;

/// Runs `job` once on each of `devices`, all at the same time, and returns the results in rank order.
///
/// The job may borrow from the caller. A step is marked, and waited for, before the jobs start and as each one ends.
/// Each rank's [`seed`](crate::seed) is the same one, drawn from the caller's generator.
///
/// With the cargo feature `mpi` and under `mpirun`, every process makes the same calls in the same order, each
/// with devices of its own. The world then spans them all, and each gets the results of its own ranks. A `spawn`
/// inside a job stays within its process.
///
/// # Errors
/// If a device does not exist or is listed twice, or as [`mark_step`](crate::mark_step) does. Or, once every rank has
/// ended, if one failed or panicked, or left work running that then failed; the error names the first.
#[track_caller]
pub fn spawn<T: Send>(
    devices: impl IntoIterator<Item = usize>,
    job: impl Fn(&Group) -> Result<T, JobError> + Sync,
) -> Result<Vec<T>> {
    let (runtime, site) = (Runtime::current()?, Location::caller());
    let devices = checked("spawn", &runtime, devices)?;
    // Otherwise each rank would compute for itself what the caller has pending. A rank also relies on nothing else being
    // queued on its device while it joins a collective.
    finish_step()?;
    let shared_seed = next_sample_key();
    let is_outermost = context::with(|it| it.rank.is_none() && it.job.is_none());
    let world = Arc::new(World::new(runtime.clone(), devices, is_outermost)?);
    let run = |rank: usize| {
        let _span = tracing::info_span!("rank", rank, %site).entered();
        let _device = context::scoped(|it| &mut it.device, world.device(rank));
        let _rank = context::scoped(|it| &mut it.rank, Some(Rank { world: world.clone(), index: rank }));
        seed(shared_seed);
        let finish = |result| Ok(finish_step().map(|()| result)?);
        let outcome =
            catch_unwind(AssertUnwindSafe(|| runtime.enter(|| job(&super::group::world()).and_then(finish))));
        let outcome = outcome
            .map_err(|panic| format!("panicked: {}", panic_text(&*panic)))
            .and_then(|result| result.map_err(|error| format!("failed: {error}")));
        let result = outcome.map_err(|why| world.leave(rank, why)).ok();
        world.end(rank);
        result
    };
    let results: Vec<Option<T>> = std::thread::scope(|scope| {
        let run = &run;
        let start = |rank| {
            let builder = std::thread::Builder::new().name(format!("rank {rank}")).stack_size(STACK_BYTES);
            let started = builder.spawn_scoped(scope, move || run(rank));
            started.inspect_err(|error| {
                world.leave(rank, format!("could not start: {error}"));
                world.end(rank);
            })
        };
        let threads: Vec<_> = world.local.clone().map(start).collect();
        world.listen();
        threads.into_iter().map(|thread| thread.ok()?.join().ok()?).collect()
    });
    world.outcome()?;
    Ok(results.into_iter().map(|result| result.expect("a rank without a result has failed")).collect())
}

pub(super) fn checked(
    user: &str,
    runtime: &Runtime,
    devices: impl IntoIterator<Item = usize>,
) -> Result<Vec<usize>> {
    let mut listed = Vec::new();
    for device in devices {
        if listed.contains(&runtime.check_device(device)?) {
            return Err(Error::Device(format!("device {device} is listed twice")));
        }
        listed.push(device);
    }
    if listed.is_empty() { Err(Error::Device(format!("{user} needs at least one"))) } else { Ok(listed) }
}

pub(super) fn panic_text(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("with no message")
}
