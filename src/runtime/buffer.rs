//! Shared handles to device arrays, and the count of the memory that they hold.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicUsize, fence};

use crate::backend::dry_run::memory::is_uploaded;
use crate::backend::{Lender, Storage};
use crate::passes::segment::{Slot, Use};
use crate::types::{Sharding, Type};

/// Each buffer holds a reference to it, which is how they are counted.
#[derive(Default)]
pub struct Gauge {
    pub bytes: AtomicUsize,
    pub peak_bytes: AtomicUsize,
    pub is_dry_run: bool,
}

impl Gauge {
    /// Notes that `extra` bytes are briefly needed on top of the live ones.
    pub fn touch(&self, extra: usize) {
        self.peak_bytes.fetch_max(self.bytes.load(Relaxed) + extra, Relaxed);
    }
}

/// A run may overwrite a buffer only when it holds the sole handle, so donation can never be observed.
#[derive(Clone)]
pub struct Buffer(Arc<Counted>);

struct Counted {
    storage: Box<dyn Storage>,
    device: usize,
    bytes: usize,
    /// Whether a program gave it, so that it is known to be no row and to have no padding.
    is_output: bool,
    gauge: Arc<Gauge>,
}

/// The storage of an array that is spread over several devices.
pub(super) struct Sharded {
    pub sharding: Arc<Sharding>,
    /// On each of its devices in turn.
    pub shards: Vec<Buffer>,
}

impl Sharded {
    pub fn of(buffer: &Buffer) -> Option<&Sharded> {
        (buffer.storage() as &dyn Any).downcast_ref()
    }
}

/// The storage of an array that keeps its padding, which the next step may well want.
pub(super) struct Cropped {
    pub whole: Buffer,
    pub padded: Type,
    pub exact: Type,
}

impl Cropped {
    pub fn of(buffer: &Buffer) -> Option<&Cropped> {
        (buffer.storage() as &dyn Any).downcast_ref()
    }
}

impl Buffer {
    pub(super) fn new(storage: Box<dyn Storage>, device: usize, bytes: usize, gauge: &Arc<Gauge>) -> Buffer {
        let bytes = if storage.is_borrowed() { 0 } else { bytes };
        gauge.bytes.fetch_add(bytes, Relaxed);
        Buffer(Arc::new(Counted { storage, device, bytes, is_output: false, gauge: gauge.clone() }))
    }

    /// What a launch gave, each with its size.
    pub(super) fn outputs(
        storages: Vec<Box<dyn Storage>>,
        sizes: impl Iterator<Item = usize> + Clone,
        device: usize,
        gauge: &Arc<Gauge>,
    ) -> impl Iterator<Item = Buffer> {
        gauge.bytes.fetch_add(sizes.clone().sum(), Relaxed);
        storages.into_iter().zip(sizes).map(move |(storage, bytes)| {
            Buffer(Arc::new(Counted { storage, device, bytes, is_output: true, gauge: gauge.clone() }))
        })
    }

    pub(super) fn is_output(&self) -> bool {
        self.0.is_output
    }

    pub fn sharding(&self) -> Option<&Arc<Sharding>> {
        Sharded::of(self).map(|it| &it.sharding)
    }

    /// Its part on each device that has one.
    pub fn shards(&self) -> &[Buffer] {
        Sharded::of(self).map_or(std::slice::from_ref(self), |it| &it.shards)
    }

    pub fn storage(&self) -> &dyn Storage {
        (*self.0).as_ref()
    }

    pub fn device(&self) -> usize {
        self.0.device
    }

    /// Whether it is a result of a dry run, and so holds zeros in place of its values.
    pub fn is_uncomputed(&self) -> bool {
        let whole = Cropped::of(self).map_or(self, |cropped| &cropped.whole);
        self.0.gauge.is_dry_run && !is_uploaded(whole.storage())
    }

    /// The same for all the handles to one array.
    pub fn address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub(super) fn lender(&self) -> Lender {
        self.0.clone()
    }

    pub(super) fn is_sole_handle(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    pub(super) fn is_expendable(&self) -> bool {
        let is_sole_handle = self.is_sole_handle();
        // Whatever another thread did with its handle comes before the overwriting.
        fence(Acquire);
        is_sole_handle && self.storage().can_be_donated()
    }
}

impl AsRef<dyn Storage> for Counted {
    fn as_ref(&self) -> &dyn Storage {
        &*self.storage
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.gauge.bytes.fetch_sub(self.bytes, Relaxed);
    }
}

/// The values that wait between invocations.
pub struct Slots(pub Vec<Option<Buffer>>);

impl Slots {
    pub fn get(&self, slot: Slot) -> Option<&Buffer> {
        self.0[slot].as_ref()
    }

    pub fn take(&mut self, input: &Use) -> Buffer {
        let buffer = if input.last { self.0[input.slot].take() } else { self.0[input.slot].clone() };
        buffer.expect("a slot is filled until its last use")
    }

    pub fn fill(&mut self, slots: &[Slot], buffers: impl IntoIterator<Item = Buffer>) {
        slots.iter().zip(buffers).for_each(|(&slot, buffer)| self.0[slot] = Some(buffer));
    }
}
