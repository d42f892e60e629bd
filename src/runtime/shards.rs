//! Arrays that are spread over several devices. A stack of them is a stack on each device, and its rows are made of those stacks' rows.

use std::sync::Arc;

use super::Runtime;
use super::buffer::{Buffer, Sharded};
use super::plan::Output;
use crate::backend::Storage;
use crate::types::{Literal, Result, Sharding, Type, strided_offsets};

impl Storage for Sharded {
    fn download(&self, ty: &Type) -> Result<Literal> {
        let (Sharded { sharding, shards }, mut whole) = (self, Literal::zeros(ty.clone())?);
        for &device in sharding.holders().iter().step_by(sharding.replicas()) {
            let shard = &shards[sharding.partition_of(device)];
            let bytes = shard.storage().host_bytes(&sharding.tile(ty))?;
            let (len, starts) = runs(sharding, ty, device);
            for (run, start) in bytes.chunks(len).zip(starts) {
                whole.bytes_mut()[start..][..len].copy_from_slice(run);
            }
        }
        Ok(whole)
    }

    fn wait(&self) -> Result<()> {
        self.shards.iter().try_for_each(|shard| shard.storage().wait())
    }

    fn can_be_donated(&self) -> bool {
        self.shards.iter().all(|shard| shard.is_sole_handle() && shard.storage().can_be_donated())
    }
}

/// A device's tile, as runs of bytes in the whole array: their length, and where each starts.
fn runs(sharding: &Sharding, whole: &Type, device: usize) -> (usize, Vec<usize>) {
    let (tile, place) = (sharding.tile(whole).shape, sharding.place_of(device));
    let stride = |axis: usize| whole.shape[axis + 1..].iter().product::<usize>() * whole.dtype.size();
    let Some(last) = sharding.parts().iter().rposition(|&parts| parts > 1).filter(|_| whole.elements() > 0)
    else {
        return (whole.bytes().max(1), vec![0]);
    };
    let first = (0..=last).map(|axis| place[axis] * tile[axis] * stride(axis)).sum();
    (tile[last] * stride(last), strided_offsets(first, (0..last).map(|axis| (tile[axis], stride(axis)))))
}

impl Runtime {
    /// Each device gets only its own tile.
    pub(crate) fn upload_shards(&self, whole: &Literal, sharding: &Arc<Sharding>) -> Result<Buffer> {
        let shard = |&device: &usize| {
            let mut tile = Literal::zeros(sharding.tile(whole.ty()))?;
            let (len, starts) = runs(sharding, whole.ty(), device);
            for (run, start) in tile.bytes_mut().chunks_mut(len).zip(starts) {
                run.copy_from_slice(&whole.bytes()[start..][..len]);
            }
            self.upload(&tile, device)
        };
        Ok(self.joined(sharding, sharding.devices().iter().map(shard).collect::<Result<_>>()?))
    }

    /// `copies` are of one array, on each of `devices`.
    pub(crate) fn replicated(&self, copies: Vec<Buffer>, ty: &Type, devices: &[usize]) -> Buffer {
        self.joined(&Sharding::replicated(ty.rank(), devices), copies)
    }

    /// A stack of `rows`, which may be sharded. `stack` is given each device's parts of them, and the type of its own stack.
    pub(super) fn on_each_device<E>(
        &self,
        rows: &[Buffer],
        ty: &Type,
        stack: impl Fn(&[Buffer], &Type) -> Result<Buffer, E>,
    ) -> Result<Buffer, E> {
        let Some(sharding) = rows[0].sharding().map(|it| it.stacked()) else { return stack(rows, ty) };
        let own_stack = |position: usize| {
            stack(&Vec::from_iter(rows.iter().map(|row| row.shards()[position].clone())), &sharding.tile(ty))
        };
        let stacks = (0..sharding.devices().len()).map(own_stack).collect::<Result<_, E>>()?;
        Ok(self.joined(&sharding, stacks))
    }

    /// A buffer for each row of a stack, which may be sharded.
    pub(super) fn rows_of(&self, whole: Buffer, ty: &Type) -> Vec<Buffer> {
        let Some(sharding) = whole.sharding() else { return self.0.stacks.rows_of(whole, ty) };
        let own_rows = |shard: &Buffer| self.0.stacks.rows_of(shard.clone(), &sharding.tile(ty));
        let by_device = Vec::from_iter(whole.shards().iter().map(own_rows));
        let of_rows = sharding.row();
        let row =
            |index: usize| self.joined(&of_rows, by_device.iter().map(|it| it[index].clone()).collect());
        (0..ty.shape[0]).map(row).collect()
    }

    /// `arrays` are listed device by device.
    pub(super) fn sharded_outputs(&self, arrays: Vec<Box<dyn Storage>>, outputs: &[Output]) -> Vec<Buffer> {
        let mut arrays = Vec::from_iter(arrays.into_iter().map(Some));
        let join = |(number, Output { ty, sharding, .. }): (usize, &Output)| {
            let sharding = sharding.as_ref().expect("a partitioned program shards every output");
            let bytes = sharding.tile(ty).bytes();
            let own = arrays[number..].iter_mut().step_by(outputs.len()).filter_map(Option::take);
            let shard = |(array, &device)| Buffer::new(array, device, bytes, &self.0.gauge);
            self.joined(sharding, own.zip(sharding.devices().iter()).map(shard).collect())
        };
        outputs.iter().enumerate().map(join).collect()
    }

    pub(super) fn joined(&self, sharding: &Arc<Sharding>, shards: Vec<Buffer>) -> Buffer {
        let sharded = Sharded { sharding: sharding.clone(), shards };
        Buffer::new(Box::new(sharded), sharding.devices()[0], 0, &self.0.gauge)
    }
}
