//! How an array is spread over several devices.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::{Shape, Type};

static HAS_BEEN_MADE: AtomicBool = AtomicBool::new(false);

/// Each axis is cut into equal parts. That gives a grid of tiles, and as many devices hold each tile as any other.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Sharding {
    parts: Shape,
    /// Tile by tile in row-major order, and within a tile in increasing order.
    holders: Vec<usize>,
    devices: Arc<[usize]>,
}

impl Sharding {
    /// `holders` lists the devices tile by tile. `None` unless they are distinct, and go evenly into the tiles.
    pub fn new(parts: Shape, mut holders: Vec<usize>) -> Option<Arc<Sharding>> {
        let tiles = parts.iter().try_fold(1usize, |tiles, &count| tiles.checked_mul(count))?;
        let mut devices = holders.clone();
        devices.sort_unstable();
        if holders.is_empty() || !holders.len().is_multiple_of(tiles) || !devices.is_sorted_by(|a, b| a < b) {
            return None;
        }
        holders.chunks_mut(devices.len() / tiles).for_each(<[usize]>::sort_unstable);
        HAS_BEEN_MADE.store(true, Relaxed);
        Some(Arc::new(Sharding { parts, holders, devices: devices.into() }))
    }

    /// The whole array on each of some distinct devices.
    pub fn replicated(rank: usize, devices: &[usize]) -> Arc<Sharding> {
        Sharding::new(Shape::from_elem(1, rank), devices.to_vec()).expect("one tile takes any devices")
    }

    /// Until then, a step need not ask each of its thousands of tensors for one.
    pub fn has_been_made() -> bool {
        HAS_BEEN_MADE.load(Relaxed)
    }

    /// For each axis.
    pub fn parts(&self) -> &[usize] {
        &self.parts
    }

    pub fn holders(&self) -> &[usize] {
        &self.holders
    }

    /// In increasing order.
    pub fn devices(&self) -> &Arc<[usize]> {
        &self.devices
    }

    /// The position of one of the [devices](Sharding::devices) among them.
    pub fn partition_of(&self, device: usize) -> usize {
        self.devices.partition_point(|&other| other < device)
    }

    /// How many devices hold each tile.
    pub fn replicas(&self) -> usize {
        self.holders.len() / self.parts.iter().product::<usize>()
    }

    pub fn is_replicated(&self) -> bool {
        self.replicas() == self.holders.len()
    }

    pub fn fits(&self, shape: &[usize]) -> bool {
        shape.len() == self.parts.len()
            && shape.iter().zip(&self.parts).all(|(size, parts)| size % parts == 0)
    }

    /// `whole` fits.
    pub fn tile(&self, whole: &Type) -> Type {
        Type { dtype: whole.dtype, shape: whole.shape.iter().zip(&self.parts).map(|(a, b)| a / b).collect() }
    }

    /// For each axis, which of its parts one of the devices holds.
    pub fn place_of(&self, device: usize) -> Shape {
        let position = self.holders.iter().position(|&it| it == device).expect("it is one of the devices");
        let (mut rest, mut place) = (position / self.replicas(), self.parts.clone());
        for part in place.iter_mut().rev() {
            (*part, rest) = (rest % *part, rest / *part);
        }
        place
    }

    /// Without the first axis, which must be whole.
    pub fn row(&self) -> Arc<Sharding> {
        let parts = self.parts[1..].into();
        Arc::new(Sharding { parts, holders: self.holders.clone(), devices: self.devices.clone() })
    }

    /// With a new first axis, which is whole.
    pub fn stacked(&self) -> Arc<Sharding> {
        let parts = std::iter::once(1).chain(self.parts.iter().copied()).collect();
        Arc::new(Sharding { parts, holders: self.holders.clone(), devices: self.devices.clone() })
    }
}
