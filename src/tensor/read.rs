//! Bringing values to the host.

use std::sync::Arc;

use super::Tensor;
use crate::ir::Op;
use crate::runtime::Trigger;
use crate::trace;
use crate::types::{Element, Error, Literal, Quantization, Result};

/// Reading. It evaluates what the tensor needs, and waits for the result.
impl Tensor {
    /// The elements in row-major order. `T` must be able to hold every value of the tensor's dtype.
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.read("to_vec")?.to_vec()
    }

    /// The only element. `T` must be able to hold every value of the tensor's dtype.
    #[track_caller]
    pub fn item<T: Element>(&self) -> Result<T> {
        if self.numel() != 1 {
            return Err(Error::Read(format!("item needs exactly one element, got {}", self.ty())));
        }
        Ok(self.read("item")?.to_vec()?[0])
    }

    #[track_caller]
    pub(crate) fn read(&self, action: &'static str) -> Result<Arc<Literal>> {
        trace::read(&self.storable().handle, Trigger::here(action))
    }

    /// This tensor, or a copy if it is quantized and must stay so.
    #[track_caller]
    pub(super) fn storable(&self) -> Tensor {
        if self.quantization().is_some() { Tensor::apply(Op::StopGradient, &[self]) } else { self.clone() }
    }

    /// The format that this tensor is stored in, if it is [quantized](Tensor::quantize).
    pub fn quantization(&self) -> Option<Quantization> {
        self.kind().op.dequantizes()
    }

    pub(crate) fn is_pending(&self) -> bool {
        self.handle.is_pending()
    }

    /// Queues the pending ones among `tensors` as one step, unless this is the body of a function.
    #[track_caller]
    pub(crate) fn evaluate<'a>(
        tensors: impl IntoIterator<Item = &'a Tensor>,
        action: &'static str,
    ) -> Result<()> {
        if trace::is_tracing() {
            return Ok(());
        }
        trace::evaluate_only(tensors.into_iter().map(|tensor| &tensor.handle), Trigger::here(action))
    }
}
