//! Hands the latest weights from a learner to whoever runs inference.

use std::ops::Deref;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::module::Module;
use crate::runtime::Trigger;
use crate::trace;
use crate::types::Result;

/// The latest version of a model, for any number of threads and devices to read.
///
/// Tensors never change, so a version is only a set of handles: publishing copies no data, and what a reader holds
/// stays whole however many steps follow. Neither side waits for the other's computation.
///
/// ```
/// use markstep::{parallel::Published, prelude::*};
///
/// let mut model = Linear::new(2, 1);
/// let weights = Published::new(&model)?;
/// let old = weights.latest();
/// model.weight += 1.0;
/// weights.publish(&model)?;
/// assert_eq!((old.number(), weights.latest().number()), (0, 1));
/// # Ok::<(), markstep::Error>(())
/// ```
#[derive(Debug)]
pub struct Published<M>(Mutex<Version<M>>);

/// A panic cannot leave a version half replaced.
impl<M> UnwindSafe for Published<M> {}
impl<M> RefUnwindSafe for Published<M> {}

/// A model as it was published. It dereferences to the model.
#[derive(Debug)]
pub struct Version<M> {
    number: u64,
    model: Arc<M>,
}

impl<M: Module + Clone> Published<M> {
    /// Starts with `model` as version 0.
    #[track_caller]
    pub fn new(model: &M) -> Result<Published<M>> {
        Ok(Published(Mutex::new(Version { number: 0, model: settled(model)? })))
    }

    /// Makes `model` the latest version, and returns its number. It first evaluates the model's pending tensors, and waits
    /// for the model and for this thread's earlier steps.
    ///
    /// # Errors
    /// If any of that has failed. The latest version then stays as it was.
    #[track_caller]
    pub fn publish(&self, model: &M) -> Result<u64> {
        let model = settled(model)?;
        let mut latest = self.0.lock();
        let number = latest.number + 1;
        let replaced = std::mem::replace(&mut *latest, Version { number, model });
        // Freeing a model takes a while, so readers are let in first.
        drop(latest);
        drop(replaced);
        Ok(number)
    }

    /// The version published last.
    pub fn latest(&self) -> Version<M> {
        self.0.lock().clone()
    }
}

#[track_caller]
fn settled<M: Module + Clone>(model: &M) -> Result<Arc<M>> {
    let (mut model, mut arrays) = (model.clone(), Vec::new());
    model.visit_mut(&mut Default::default(), &mut |_, tensor| {
        *tensor = tensor.detach();
        arrays.push(tensor.handle().clone());
    });
    trace::wait(arrays.iter(), Trigger::here("publish"))?;
    Ok(Arc::new(model))
}

impl<M> Version<M> {
    /// How many versions came before this one.
    pub fn number(&self) -> u64 {
        self.number
    }
}

impl<M> Clone for Version<M> {
    fn clone(&self) -> Self {
        Version { number: self.number, model: self.model.clone() }
    }
}

impl<M> Deref for Version<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.model
    }
}
