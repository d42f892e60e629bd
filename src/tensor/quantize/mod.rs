//! Weights that are stored as blocks of small integers.
//!
//! Such a tensor is a call that decodes its blocks, and that stays pending for good. So it is an `f32` tensor to all other
//! code, while each step takes only the blocks, and a kernel can read those in place.

mod decode;
mod encode;

use super::{Tensor, require};
use crate::runtime::Runtime;
use crate::types::{DType, Literal, Quantization, Result, Shape, Type};

/// Quantization.
impl Tensor {
    /// The nearest `f32` tensor that `format` can store, stored that way. It reads this one.
    ///
    /// The result is a tensor like any other, and whatever is computed from it is an ordinary one. Products and
    /// [`index_select`](Tensor::index_select) read its blocks as they are, and a checkpoint holds its `f32` values.
    ///
    /// ```
    /// use markstep::{Quantization, prelude::*};
    ///
    /// let mut layer = Linear::new(64, 8);
    /// layer.weight = layer.weight.quantize(Quantization::Q4_0)?;
    /// assert_eq!(layer.forward(&Tensor::ones(64)).to_vec::<f32>()?.len(), 8);
    /// # Ok::<(), markstep::Error>(())
    /// ```
    ///
    /// A block with a NaN or an infinity, or whose scale is past the range of `f16`, holds no finite weight afterwards.
    ///
    /// # Panics
    /// Unless it has floats, and its last axis is a multiple of the format's [`block_len`](Quantization::block_len).
    #[track_caller]
    pub fn quantize(&self, format: Quantization) -> Result<Tensor> {
        self.require_float("quantize");
        let len = format.block_len();
        let fits = self.shape().last().is_some_and(|size| size.is_multiple_of(len));
        require!(fits, [self], "quantize: {format:?} needs a last axis that is a multiple of {len}");
        if self.quantization() == Some(format) {
            return Ok(self.clone());
        }
        let mut blocks = Literal::zeros(Tensor::blocks_type(format, self.shape()))?;
        // A dry run has no values to encode.
        if !Runtime::current()?.is_dry_run() {
            encode::encode(format, &*self.read("quantize")?, blocks.bytes_mut());
        }
        let mut quantized = self.clone();
        quantized.assign(Tensor::from_blocks(format, blocks, self.shape()));
        Ok(quantized)
    }

    /// With its first axis in this order, which is done on the host. A quantized matrix stays so.
    #[cfg(feature = "models")]
    #[track_caller]
    pub(crate) fn with_rows_in(&self, order: &[usize]) -> Result<Tensor> {
        let stored = match self.quantization() {
            Some(_) => Tensor::plain(self.handle.recipe().expect("it stays pending").operands[0].clone()),
            None => self.clone(),
        };
        let old = stored.read("reordering rows")?;
        let mut new = Literal::zeros(old.ty().clone())?;
        let row_bytes = old.bytes().len() / order.len();
        for (to, &row) in new.bytes_mut().chunks_exact_mut(row_bytes).zip(order) {
            to.copy_from_slice(&old.bytes()[row * row_bytes..][..row_bytes]);
        }
        Ok(match self.quantization() {
            Some(format) => Tensor::from_blocks(format, new, self.shape()),
            None => Tensor::from_literal(new),
        })
    }

    /// That of the blocks which store a tensor of this shape.
    pub(crate) fn blocks_type(format: Quantization, shape: &[usize]) -> Type {
        let (last, rows) = shape.split_last().expect("a block lies along an axis");
        Type::new(DType::U8, &[rows.iter().product(), last / format.block_len(), format.block_bytes()])
    }

    #[track_caller]
    pub(crate) fn from_blocks(format: Quantization, blocks: Literal, shape: &[usize]) -> Tensor {
        decode::call(format, &Tensor::from_literal(blocks), Shape::from_slice(shape))
    }
}
