//! The order of a data set's rows.

use crate::tensor::Tensor;
use crate::types::threefry;

/// Deals out the row numbers of a data set in batches. An epoch's order depends only on the seed and the epoch's
/// number, so a resumed run sees the same batches.
///
/// ```
/// # use markstep::{Tensor, data::Batcher};
/// let images = Tensor::zeros([100, 28, 28]);
/// for rows in Batcher::new(100, 32).shuffled(0).drop_last().epoch(0) {
///     assert_eq!(images.i(&rows).shape(), [32, 28, 28]);
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Batcher {
    rows: usize,
    pub(super) batch: usize,
    seed: Option<u64>,
    pub(super) shard: usize,
    shards: usize,
    pads_shards: bool,
    drops_last: bool,
}

impl Batcher {
    /// Batches of `batch` out of `rows` rows, in order. The last may be smaller.
    #[track_caller]
    pub fn new(rows: usize, batch: usize) -> Batcher {
        assert!(batch > 0, "Batcher: a batch needs at least one row");
        Batcher { rows, batch, seed: None, shard: 0, shards: 1, pads_shards: false, drops_last: false }
    }

    /// Shuffles the rows anew for each epoch.
    pub fn shuffled(self, seed: u64) -> Batcher {
        Batcher { seed: Some(seed), ..self }
    }

    /// Takes only part `shard` of `shards`. The parts are disjoint and equally long, so that replicas stay in
    /// step; fewer than `shards` rows are left out of each epoch.
    #[track_caller]
    pub fn shard(self, shard: usize, shards: usize) -> Batcher {
        assert!(shard < shards, "Batcher: shard {shard} is out of range for {shards} shards");
        Batcher { shard, shards, ..self }
    }

    /// Makes the [shards](Batcher::shard) equally long by repeating the epoch's first rows, as PyTorch's `DistributedSampler`
    /// does, so that none is left out.
    pub fn pad_shards(self) -> Batcher {
        Batcher { pads_shards: true, ..self }
    }

    /// Leaves out a smaller last batch, which would need a program of its own.
    pub fn drop_last(self) -> Batcher {
        Batcher { drops_last: true, ..self }
    }

    /// How many batches an epoch has.
    pub fn batches_per_epoch(&self) -> usize {
        if self.drops_last { self.own_rows() / self.batch } else { self.own_rows().div_ceil(self.batch) }
    }

    /// The batches of one epoch, each a vector of `i64` row numbers.
    pub fn epoch(&self, epoch: u64) -> impl ExactSizeIterator<Item = Tensor> + use<> {
        let order = self.order(epoch);
        let batcher = self.clone();
        (0..self.batches_per_epoch()).map(move |index| {
            Tensor::new(Vec::from_iter(batcher.rows_of(&order, index).iter().map(|&row| row as i64)))
        })
    }

    fn own_rows(&self) -> usize {
        if self.pads_shards { self.rows.div_ceil(self.shards) } else { self.rows / self.shards }
    }

    /// This shard's rows, as they come in that epoch.
    pub(super) fn order(&self, epoch: u64) -> Vec<usize> {
        let mut all = Vec::from_iter(0..self.rows);
        if let Some(key) = self.seed.map(|seed| threefry::block(seed, epoch)) {
            all.sort_by_cached_key(|&row| threefry::block(key, row as u64));
        }
        (0..self.own_rows()).map(|index| all[(index * self.shards + self.shard) % self.rows]).collect()
    }

    /// The batch with this index in an epoch's order.
    pub(super) fn rows_of<'a>(&self, order: &'a [usize], index: usize) -> &'a [usize] {
        let rest = &order[index * self.batch..];
        &rest[..rest.len().min(self.batch)]
    }
}
