//! Layers and losses. Their tensors have PyTorch's names, layouts and initial distributions, so its checkpoints
//! load as they are.
//!
//! A layer computes in the dtype of its input. Give it `bf16` inputs, or use [`autocast`](crate::autocast), to compute in `bf16`
//! while the weights, their gradients and the optimizer's state stay `f32`. An `f64` input needs `f64` weights, and the reverse.
//! Losses are computed and returned in at least `f32`.
//!
//! ```
//! use markstep::{nn::Gru, prelude::*};
//!
//! let (table, gru, head) = (Embedding::new(100, 8), Gru::new(8, 16, 1), Linear::new(16, 3));
//! let (tokens, lengths) = (Tensor::new([[5, 7, 9], [4, 0, 0]]), Tensor::new([3, 1]));
//! let (_, last) = gru.forward_padded(&table.forward(&tokens), &lengths, None);
//! let loss = cross_entropy(&head.forward(&last.i(0)), &Tensor::new([2, 0]));
//! assert!(loss.item::<f32>()? > 0.0);
//! # Ok::<(), markstep::Error>(())
//! ```

mod activations;
mod attention;
mod cells;
mod conv;
mod cross_entropy;
mod ctc;
mod dropout;
mod embedding;
mod embedding_bag;
mod fused_attention;
mod heads;
pub mod init;
mod kv_cache;
mod linear;
mod loss;
mod multihead;
mod norm;
mod recurrent;
mod rotary;
mod sampler;
mod summary;
mod transformer;
mod upsample;
mod visibility;

pub use activations::{Activations, Probe};
pub use attention::Attention;
pub use cells::{GruCell, LstmCell, LstmState, RnnCell};
pub use conv::Conv;
pub use cross_entropy::{BceWithLogits, CrossEntropy, cross_entropy};
pub use ctc::CtcLoss;
pub use dropout::{Dropout, Training};
pub use embedding::Embedding;
pub use embedding_bag::EmbeddingBag;
pub use kv_cache::KvCache;
pub use linear::Linear;
pub use loss::{
    Reduction, binary_cross_entropy, huber_loss, kl_div, l1_loss, mse_loss, nll_loss, smooth_l1_loss,
};
pub use multihead::MultiheadAttention;
pub use norm::{BatchNorm, GroupNorm, LayerNorm, RmsNorm};
pub use recurrent::{Gru, Lstm, Rnn};
pub use rotary::{Rotary, Rotation};
pub use sampler::Sampler;
pub use summary::summary;
pub use transformer::{TransformerDecoderLayer, TransformerEncoderLayer};
pub use upsample::Upsample;

#[doc(hidden)]
pub use crate::module::Skipped;
pub use crate::module::{Frozen, Path, Setting, Structure, Trainable};
use crate::tensor::{Tensor, require};
use crate::types::DType;

/// A layer's tensor in the dtype of the layer's input.
#[track_caller]
fn for_input(layer: &str, tensor: &Tensor, input: &Tensor) -> Tensor {
    input.require_float(layer);
    // Rust reads a bare `1.0` as `f64`, so such an input is nearly always a slip, and would slow all that follows it.
    let fits = (input.dtype() == DType::F64) == (tensor.dtype() == DType::F64);
    require!(
        fits,
        [input, tensor],
        "{layer}: the input and the weights must both be f64, or neither; use cast or cast_floats"
    );
    tensor.cast(input.dtype())
}

#[track_caller]
fn optional_for_input(layer: &str, tensor: Option<&Tensor>, input: &Tensor) -> Option<Tensor> {
    Some(for_input(layer, tensor?, input))
}
