//! Where a tensor's elements lie.

use std::sync::Arc;

use super::Tensor;
use crate::ir::Op;
use crate::trace;
use crate::types::Sharding;

impl Tensor {
    /// The shape of the part that each device holds. A [sharded](Tensor::shard) step chooses that for most of its results, so ask
    /// after it has run.
    pub fn shard_shape(&self) -> Vec<usize> {
        self.sharding().map_or(self.shape().to_vec(), |sharding| sharding.tile(self.ty()).shape.to_vec())
    }

    #[inline]
    pub(crate) fn sharding(&self) -> Option<Arc<Sharding>> {
        self.handle.sharding()
    }

    /// The sharding fits. A quantized tensor stays whole, since its shards would be stored decoded.
    #[track_caller]
    pub(crate) fn sharded(&self, sharding: &Arc<Sharding>) -> Tensor {
        let present = self.sharding();
        if present.as_ref() == Some(sharding) || self.quantization().is_some() {
            return self.clone();
        }
        let has_value =
            if trace::is_tracing() { self.handle.is_data_made_in_a_body() } else { !self.is_pending() };
        if has_value && !self.is_watched() && present.is_none_or(|it| it.devices() != sharding.devices()) {
            self.moved(Some(sharding.clone()))
        } else {
            Tensor::apply(Op::Shard(sharding.clone()), &[self])
        }
    }

    /// This tensor, which is not pending, by way of the host. No tape watches the result.
    #[track_caller]
    pub(crate) fn moved(&self, sharding: Option<Arc<Sharding>>) -> Tensor {
        Tensor::from_handle(trace::placed(&self.handle, sharding), &[self])
    }
}
