//! What generation needs of a network.

use crate::nn::{Attention, KvCache};
use crate::tensor::{Tensor, require};

/// A network that predicts each token from those before it.
pub trait Decoder {
    fn vocabulary(&self) -> usize;

    /// The most positions that it can tell apart.
    fn context(&self) -> usize;

    /// For each layer, the window that it attends within, if it has one.
    fn windows(&self) -> Vec<Option<usize>>;

    /// From `[batch, length]` tokens to `[batch, length, width]`. The positions broadcast to the tokens. There is a cache for each
    /// layer, or none.
    fn states(
        &self,
        tokens: &Tensor,
        positions: &Tensor,
        attention: &Attention,
        caches: &mut [KvCache],
    ) -> Tensor;

    fn logits(&self, states: &Tensor) -> Tensor;

    /// The states of whole texts, with no cache.
    #[track_caller]
    fn read(&self, tokens: &Tensor) -> Tensor {
        let most = self.context();
        require!(
            tokens.rank() == 2 && tokens.size(1) <= most,
            [tokens],
            "the model takes [batch, length], up to {most} long"
        );
        self.states(tokens, &Tensor::arange(tokens.size(1)), &Attention::new().causal(true), &mut [])
    }
}
