//! Brings an array that is no longer pending to where it is needed.

use std::sync::Arc;

use smallvec::smallvec;

use super::results::{SharedStored, Stored};
use super::{Handle, context, plan_for};
use crate::backend::filler;
use crate::ir::{Fingerprint, Id};
use crate::passes::step::Step;
use crate::runtime::{Buffer, Execution, Inputs, Recomputation, Runtime, Suspect, Trigger};
use crate::types::{Error, Literal, Result, Sharding, Site, Type};

/// Where the array is. It waits while another thread is launching the step that computes it.
pub fn settled(array: &Handle) -> Result<SharedStored> {
    let result = array.at.result();
    loop {
        let found =
            array.with_node(|node| node.results.as_mut().expect("it was evaluated").on_its_own(result));
        let (progress, output) = match found {
            Ok(stored) => {
                if let Stored::Failed(error) = &*stored.lock() {
                    return Err(Error::clone(error));
                }
                return Ok(stored);
            }
            Err(running) => running,
        };
        let Some(apart) = progress.when_held_up(|it| it.recomputation(output, &array.kind().ty)) else {
            continue;
        };
        let apart = apart.ok_or_else(|| {
            Error::Replica(format!(
                "the tensor made at {} needs another thread's collective, which is waiting for its members. Call \
                 mark_step() before you share its result",
                array.site()
            ))
        })?;
        let stored =
            SharedStored::new(Stored::Device(smallvec![recompute(apart, array.site())?], None).into());
        array.with_node(|node| node.results.as_mut().expect("it was evaluated").offer(result, &stored));
    }
}

/// Returns once the step that computes the array has been queued, or is held up at a collective.
pub fn wait_for_launch(array: &Handle) {
    if let Some(progress) = array.with_node(|node| node.results.as_ref()?.progress().cloned()) {
        progress.when_held_up(|_| ());
    }
}

impl Handle {
    /// Whether its value is a dry run's zeros.
    pub fn is_uncomputed(&self) -> bool {
        !self.is_pending()
            && settled(self).is_ok_and(|it| it.lock().buffer().is_some_and(Buffer::is_uncomputed))
    }
}

/// Runs on this thread's device, if the runtime has it, and waits for the result.
fn recompute(recomputation: Recomputation, site: Site) -> Result<Buffer> {
    let Recomputation { runtime, graph, inputs, scalars, judgement } = recomputation;
    let results = if graph.outputs == graph.inputs() {
        inputs
    } else {
        let device = runtime.check_device(context::device()).unwrap_or(0);
        let key = Fingerprint::of(&("recompute", &graph));
        let trigger = Trigger { action: "a shared tensor", site };
        let plan = plan_for(&runtime, key, trigger, || Step::new(graph.clone(), false, site))?;
        let moved = |(input, &id): (Buffer, &Id)| runtime.transfer(input, &graph[id].ty, device);
        let inputs = inputs.into_iter().zip(graph.inputs()).map(moved).collect::<Result<_>>()?;
        let evidence = plan.blank_evidence();
        Execution::new(runtime, device, Inputs::of(plan, inputs), scalars, evidence, &mut |_, _| {})?
            .run_alone()?
            .0
    };
    judgement.of(results)
}

/// The buffer in which the array was computed, unless it is on the host.
pub fn on_device(stored: &SharedStored) -> Option<(Buffer, Option<Suspect>)> {
    let Stored::Device(copies, suspect) = &*stored.lock() else { return None };
    Some((copies[0].clone(), suspect.clone()))
}

pub fn to_host(array: &Handle) -> Result<Arc<Literal>> {
    let stored = settled(array)?;
    let state = stored.lock();
    match &*state {
        Stored::Host(literal) => Ok(literal.clone()),
        Stored::Deferred(produce) => {
            let produce = produce.clone();
            drop(state);
            produce(&array.kind().ty).map(Arc::new)
        }
        &Stored::Filled(bits) => filler(bits)(&array.kind().ty).map(Arc::new),
        Stored::Device(copies, suspect) => {
            let buffer = copies[0].clone();
            let suspect = suspect.clone();
            drop(state);
            let literal = buffer.storage().download(&array.kind().ty)?;
            suspect.map_or(Ok(()), |suspect| suspect.judge())?;
            Ok(Arc::new(literal))
        }
        Stored::Failed(error) => Err(Error::clone(error)),
    }
}

/// What a step does with an input.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    Plain,
    /// The step has run before, so is likely to ask for the same again.
    Recurring,
    /// It is stacked or padded. Host data goes up only in that form, for [`replace_copy`].
    Rearranged,
}

/// Puts an array that is on the host on this thread's device, ahead of the step that needs it.
pub fn upload(array: &Handle) -> Result<()> {
    let stored = settled(array)?;
    let is_on_host = matches!(*stored.lock(), Stored::Host(_));
    if is_on_host {
        to_device(&stored, &array.kind().ty, &Runtime::current()?, super::context::device(), Need::Plain)?;
    }
    Ok(())
}

/// The value then stays on `device`.
pub fn to_device(
    stored: &SharedStored,
    ty: &Type,
    runtime: &Runtime,
    device: usize,
    need: Need,
) -> Result<Buffer> {
    let is_rearranged = need == Need::Rearranged;
    let mut state = stored.lock();
    // Host data goes up under the lock, so that threads which share it make one copy between them.
    let uploaded = match &*state {
        Stored::Device(copies, _) if runtime.owns(&copies[0]) && copies[0].sharding().is_none() => {
            let nearest = copies.iter().find(|copy| copy.device() == device).unwrap_or(&copies[0]).clone();
            drop(state);
            if nearest.device() == device {
                return Ok(nearest);
            }
            return runtime.transfer(nearest, ty, device).inspect(|copy| keep_copy(stored, copy, runtime));
        }
        Stored::Device(copies, _) => runtime.adopt(&copies[0], ty, device)?,
        Stored::Host(literal) if is_rearranged => return Ok(runtime.staged(literal.clone(), device)),
        // A dry run makes no initial weights, which may be more than the host can hold.
        Stored::Deferred(_) | Stored::Filled(_) if is_rearranged && runtime.is_dry_run() => {
            return Ok(runtime.staged(Literal::zeros(ty.clone())?.into(), device));
        }
        Stored::Deferred(produce) if is_rearranged => return Ok(runtime.staged(produce(ty)?.into(), device)),
        &Stored::Filled(bits) => match need {
            Need::Plain => runtime.upload_deferred(&filler(bits), ty, device)?,
            Need::Recurring => runtime.shared_fill(bits, ty, device)?,
            Need::Rearranged => return Ok(runtime.staged(filler(bits)(ty)?.into(), device)),
        },
        Stored::Host(literal) => runtime.upload(literal, device)?,
        Stored::Deferred(produce) => runtime.upload_deferred(produce, ty, device)?,
        Stored::Failed(error) => return Err(Error::clone(error)),
    };
    let suspect = if let Stored::Device(_, suspect) = &mut *state { suspect.take() } else { None };
    *state = Stored::Device(smallvec![uploaded.clone()], suspect);
    Ok(uploaded)
}

/// For a step on `mesh`. A value with no sharding is copied to all of its devices.
pub fn to_mesh(
    array: &Handle,
    runtime: &Runtime,
    mesh: &[usize],
    sharding: Option<&Arc<Sharding>>,
) -> Result<Buffer> {
    let stored = settled(array)?;
    let Some(sharding) = sharding else {
        let copies =
            mesh.iter().map(|&device| to_device(&stored, &array.kind().ty, runtime, device, Need::Plain));
        return Ok(runtime.replicated(copies.collect::<Result<_>>()?, &array.kind().ty, mesh));
    };
    if let Some((buffer, _)) = on_device(&stored) {
        if buffer.sharding() == Some(sharding) && runtime.owns(&buffer) {
            return Ok(buffer);
        }
        runtime.check_is_real(&buffer)?;
    }
    let shards = match runtime.is_dry_run() {
        true => runtime.blank_shards(&array.kind().ty, sharding)?,
        false => runtime.upload_shards(&*to_host(array)?, sharding)?,
    };
    *stored.lock() = Stored::Device(smallvec![shards.clone()], None);
    Ok(shards)
}

/// Has the array keep `buffer`, which holds the same value, in place of its copy on that device.
pub fn replace_copy(array: &Handle, buffer: Buffer, runtime: &Runtime) {
    let Ok(stored) = settled(array) else { return };
    match &mut *stored.lock() {
        Stored::Device(copies, _) => {
            // An array that a mesh has replicated for itself stays unsharded.
            let is_sharded = copies[0].sharding().is_some();
            for new in if is_sharded { std::slice::from_ref(&buffer) } else { buffer.shards() } {
                let own = copies.iter_mut().find(|copy| copy.device() == new.device() && runtime.owns(copy));
                if let Some(copy) = own {
                    *copy = new.clone();
                }
            }
        }
        state => *state = Stored::Device(smallvec![buffer], None),
    }
}

fn keep_copy(stored: &SharedStored, copy: &Buffer, runtime: &Runtime) {
    if let Stored::Device(copies, _) = &mut *stored.lock()
        && runtime.owns(&copies[0])
        && copies.iter().all(|other| other.device() != copy.device())
    {
        copies.push(copy.clone());
    }
}
