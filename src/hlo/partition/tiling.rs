//! A sharding, taken apart by axis. No mesh is named, so the shardings of two meshes on the same devices can meet.

use std::sync::Arc;

use crate::types::{Sharding, Type};

/// How a range is cut into equal parts, and which of them each device has. Devices are numbered from 0.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Split {
    parts: usize,
    /// For each device. It is empty if there is one part.
    places: Arc<[usize]>,
}

impl Split {
    pub fn whole() -> Split {
        Split { parts: 1, places: Arc::default() }
    }

    fn new(parts: usize, places: impl Iterator<Item = usize>) -> Split {
        if parts == 1 { Split::whole() } else { Split { parts, places: places.collect() } }
    }

    pub fn parts(&self) -> usize {
        self.parts
    }

    pub fn places(&self) -> &[usize] {
        &self.places
    }

    pub fn is_whole(&self) -> bool {
        self.parts == 1
    }

    fn place(&self, device: usize) -> usize {
        if self.is_whole() { 0 } else { self.places[device] }
    }

    /// Each part, cut again by `inner`.
    pub fn then(&self, inner: &Split) -> Split {
        let devices = 0..self.places.len().max(inner.places.len());
        Split::new(self.parts * inner.parts, devices.map(|it| self.place(it) * inner.parts + inner.place(it)))
    }

    pub fn joined<'a>(splits: impl IntoIterator<Item = &'a Split>) -> Split {
        splits.into_iter().fold(Split::whole(), |outer, inner| outer.then(inner))
    }

    /// The splits that this one cuts further, from itself to the whole.
    pub fn prefixes(&self) -> impl Iterator<Item = Split> {
        let merged = (1..=self.parts).filter(|&count| self.parts.is_multiple_of(count));
        merged.map(|count| Split::new(self.parts / count, self.places.iter().map(|place| place / count)))
    }

    pub fn starts_with(&self, prefix: &Split) -> bool {
        self.prefixes().any(|it| it == *prefix)
    }

    /// How it cuts each part of one of its prefixes.
    pub fn after(&self, prefix: &Split) -> Split {
        let parts = self.parts / prefix.parts;
        Split::new(parts, self.places.iter().map(|place| place % parts))
    }

    pub fn common_prefix(&self, other: &Split) -> Split {
        self.prefixes().find(|it| other.starts_with(it)).expect("both start with the whole")
    }

    /// Whether every combination of their parts is on as many devices as any other.
    pub fn are_independent(splits: &[Split]) -> bool {
        let Some(devices) = splits.iter().map(|it| it.places.len()).find(|&count| count > 0) else {
            return true;
        };
        let tiles = splits.iter().fold(1usize, |tiles, it| tiles.saturating_mul(it.parts));
        if !devices.is_multiple_of(tiles) {
            return false;
        }
        let mut holders = vec![0; tiles];
        for &tile in Split::joined(splits).places() {
            holders[tile] += 1;
        }
        holders.iter().all(|&count| count == devices / tiles)
    }

    /// The devices in groups that agree on their part of `shared`. A group has a holder of each of this split's parts, in order.
    pub fn groups(&self, shared: &Split) -> Vec<Vec<usize>> {
        let both = shared.then(self);
        let copies = both.places.len() / both.parts;
        let mut groups = vec![vec![0; self.parts]; shared.parts * copies];
        let mut seen = vec![0; both.parts];
        for (device, &tile) in both.places.iter().enumerate() {
            groups[shared.place(device) * copies + seen[tile]][self.place(device)] = device;
            seen[tile] += 1;
        }
        groups
    }
}

/// A split for each axis of an array. They are independent.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tiling(pub Vec<Split>);

impl Tiling {
    pub fn whole(rank: usize) -> Tiling {
        Tiling(vec![Split::whole(); rank])
    }

    pub fn of(sharding: &Sharding) -> Tiling {
        let places = Vec::from_iter(sharding.devices().iter().map(|&device| sharding.place_of(device)));
        let split = |(axis, &parts): (usize, &usize)| Split::new(parts, places.iter().map(|it| it[axis]));
        Tiling(sharding.parts().iter().enumerate().map(split).collect())
    }

    pub fn sharding(&self, devices: &[usize]) -> Arc<Sharding> {
        let tiles = Split::joined(&self.0);
        let mut holders = Vec::from_iter(0..devices.len());
        holders.sort_by_key(|&device| tiles.place(device));
        let holders = holders.into_iter().map(|it| devices[it]).collect();
        Sharding::new(self.0.iter().map(Split::parts).collect(), holders).expect("the splits are independent")
    }

    pub fn tiles(&self) -> usize {
        self.0.iter().map(Split::parts).product()
    }

    pub fn tile(&self, whole: &Type) -> Type {
        let shape = whole.shape.iter().zip(&self.0).map(|(size, split)| size / split.parts).collect();
        Type { dtype: whole.dtype, shape }
    }

    pub fn with(&self, axis: usize, split: Split) -> Tiling {
        let mut changed = self.clone();
        changed.0[axis] = split;
        changed
    }

    /// As much like `other` as each device can make it by slicing its own tile.
    pub fn refined_by(&self, other: &Tiling) -> Tiling {
        let mut refined = self.clone();
        for (axis, wanted) in other.0.iter().enumerate().filter(|(axis, it)| **it != self.0[*axis]) {
            let finer = wanted.prefixes().filter(|it| it.starts_with(&self.0[axis]));
            let possible = finer.map(|it| refined.with(axis, it)).find(|it| Split::are_independent(&it.0));
            refined = possible.unwrap_or(refined);
        }
        refined
    }

    /// The finest of which they are all slices, if there are any.
    pub fn common(tilings: &[Tiling]) -> Option<Tiling> {
        let both =
            |a: Tiling, b: Tiling| Tiling(a.0.iter().zip(&b.0).map(|(a, b)| a.common_prefix(b)).collect());
        tilings.iter().cloned().reduce(both)
    }

    /// With a new first axis, which is whole.
    pub fn stacked(&self) -> Tiling {
        Tiling([&[Split::whole()], &self.0[..]].concat())
    }

    pub fn row(&self) -> Tiling {
        Tiling(self.0[1..].to_vec())
    }
}
