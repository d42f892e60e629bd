//! Arrays that take up room on a described device, and almost none on the host.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::backend::{Producer, Storage};
use crate::types::{Literal, Result, Type};

/// That of one device.
#[derive(Default)]
pub struct Memory {
    live_bytes: AtomicUsize,
    peak_bytes: AtomicUsize,
}

impl Memory {
    /// Notes that `extra` bytes are briefly needed on top of the live ones.
    pub fn touch(&self, extra: usize) {
        self.peak_bytes.fetch_max(self.live_bytes.load(Relaxed) + extra, Relaxed);
    }

    /// The peak since the last call.
    pub fn take_peak(&self) -> usize {
        self.peak_bytes.swap(0, Relaxed)
    }
}

/// Gives `literal` back. Zeros take no room, since those that a dry run has read may return, as a quantized model's weights do.
pub fn copier(literal: &Literal) -> Arc<Producer> {
    static ZEROS: [u8; 4096] = [0; _];
    let is_zero = literal.bytes().chunks(ZEROS.len()).all(|chunk| *chunk == ZEROS[..chunk.len()]);
    let kept = (!is_zero).then(|| literal.clone());
    Arc::new(move |ty| kept.clone().map_or_else(|| Literal::zeros(ty.clone()), Ok))
}

pub struct Array {
    /// What was uploaded, or a dry run would destroy the tensors that it is given. A result has none, and reads as zeros.
    pub given: Option<Arc<Producer>>,
    pub memory: Arc<Memory>,
    bytes: AtomicUsize,
}

impl Array {
    pub fn new(given: Option<Arc<Producer>>, bytes: usize, memory: &Arc<Memory>) -> Array {
        memory.live_bytes.fetch_add(bytes, Relaxed);
        memory.touch(0);
        Array { given, memory: memory.clone(), bytes: bytes.into() }
    }

    /// The outputs of a run, of these sizes.
    pub fn results(sizes: &[usize], memory: &Arc<Memory>) -> impl ExactSizeIterator<Item = Array> {
        memory.live_bytes.fetch_add(sizes.iter().sum(), Relaxed);
        sizes.iter().map(|&bytes| Array { given: None, memory: memory.clone(), bytes: bytes.into() })
    }

    pub fn of(storage: &dyn Storage) -> Option<&Array> {
        storage.downcast()
    }

    /// Frees their memory, for a run's outputs to take. Nothing else refers to them.
    pub fn release_all<'a>(arrays: impl Iterator<Item = &'a Array>) {
        let arrays = Vec::from_iter(arrays);
        for on_one_device in arrays.chunk_by(|a, b| Arc::ptr_eq(&a.memory, &b.memory)) {
            let mut bytes = 0;
            for array in on_one_device {
                bytes += array.bytes.load(Relaxed);
                array.bytes.store(0, Relaxed);
            }
            on_one_device[0].memory.live_bytes.fetch_sub(bytes, Relaxed);
        }
    }
}

/// Whether a dry run was given this array, so that it holds true values.
pub fn is_uploaded(storage: &dyn Storage) -> bool {
    Array::of(storage).is_some_and(|array| array.given.is_some())
}

impl Storage for Array {
    fn download(&self, ty: &Type) -> Result<Literal> {
        self.given.as_ref().map_or_else(|| Literal::zeros(ty.clone()), |produce| produce(ty))
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }
}

impl Drop for Array {
    fn drop(&mut self) {
        let bytes = *self.bytes.get_mut();
        if bytes > 0 {
            self.memory.live_bytes.fetch_sub(bytes, Relaxed);
        }
    }
}
