//! The transformer block of BERT, ViT and Whisper.

use crate::models::documents::Config;
use crate::models::refuse;
use crate::module;
use crate::nn::{Attention, Dropout, KvCache, LayerNorm, Linear, Setting};
use crate::tensor::Tensor;
use crate::types::Result;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Gelu,
    GeluTanh,
    Relu,
    Silu,
}

impl Activation {
    pub fn of(config: &Config, key: &str) -> Result<Activation> {
        let known = ["gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu", "silu", "swish"];
        Ok(match config.one_of(key, &known)? {
            "gelu" => Activation::Gelu,
            "relu" => Activation::Relu,
            "silu" | "swish" => Activation::Silu,
            _ => Activation::GeluTanh,
        })
    }

    pub fn apply(self, x: &Tensor) -> Tensor {
        match self {
            Activation::Gelu => x.gelu(),
            Activation::GeluTanh => x.gelu_tanh(),
            Activation::Relu => x.relu(),
            Activation::Silu => x.silu(),
        }
    }
}

/// From `[batch, length, heads * width]` to `[batch, heads, length, width]`.
pub fn split_heads(x: &Tensor, width: usize) -> Tensor {
    x.unflatten(-1, (-1, width)).transpose(1, 2)
}

/// Attends with or without a cache, and joins the heads again.
pub fn attend(
    attention: &Attention,
    [query, key, value]: [&Tensor; 3],
    cache: Option<&mut KvCache>,
) -> Tensor {
    let attended = match cache {
        Some(cache) => cache.attend(attention, query, key, value),
        None => attention.attend(query, key, value),
    };
    attended.transpose(1, 2).flatten(2, 3)
}

pub fn head_width(width: usize, heads: usize) -> Result<usize> {
    if width.is_multiple_of(heads) {
        Ok(width / heads)
    } else {
        refuse(format!("its {heads} heads do not divide its width of {width}"))
    }
}

pub struct BlockOptions {
    pub width: usize,
    pub head_width: usize,
    pub inner: usize,
    pub activation: Activation,
    pub eps: f64,
    pub dropout: f64,
    pub attention_dropout: f64,
    /// Whether a norm comes before each branch, and not after its sum.
    pub norm_first: bool,
}

impl BlockOptions {
    /// By the keys that BERT and ViT share.
    pub fn of(config: &Config, default_dropout: f64, norm_first: bool) -> Result<BlockOptions> {
        let width = config.size("hidden_size")?;
        Ok(BlockOptions {
            width,
            head_width: head_width(width, config.size("num_attention_heads")?)?,
            inner: config.size("intermediate_size")?,
            activation: Activation::of(config, "hidden_act")?,
            eps: config.number("layer_norm_eps", 1e-12),
            dropout: config.probability("hidden_dropout_prob", default_dropout)?,
            attention_dropout: config.probability("attention_probs_dropout_prob", default_dropout)?,
            norm_first,
        })
    }

    pub fn norm(&self) -> LayerNorm {
        LayerNorm::new(self.width).with_eps(self.eps)
    }
}

module! {
    #[derive(Clone, Debug)]
    pub struct Heads { query: Linear, pub key: Linear, value: Linear, output: Linear, dropout: Dropout, width: usize }

    #[derive(Clone, Debug)]
    pub struct Block {
        pub attention: Heads,
        attention_norm: LayerNorm,
        up: Linear,
        down: Linear,
        mlp_norm: LayerNorm,
        dropout: Dropout,
        activation: Setting<Activation>,
        norm_first: bool,
    }
}

impl Heads {
    pub fn new(options: &BlockOptions) -> Heads {
        let [query, key, value, output] = [(); 4].map(|()| Linear::new(options.width, options.width));
        Heads {
            query,
            key,
            value,
            output,
            dropout: Dropout::new(options.attention_dropout),
            width: options.head_width,
        }
    }

    pub fn keys_and_values(&self, x: &Tensor) -> [Tensor; 2] {
        [&self.key, &self.value].map(|layer| split_heads(&layer.forward(x), self.width))
    }

    pub fn attend(
        &self,
        x: &Tensor,
        [key, value]: &[Tensor; 2],
        attention: &Attention,
        cache: Option<&mut KvCache>,
    ) -> Tensor {
        let query = split_heads(&self.query.forward(x), self.width);
        self.output.forward(&attend(
            &attention.clone().dropout(self.dropout.active_p()),
            [&query, key, value],
            cache,
        ))
    }
}

impl Block {
    pub fn new(options: &BlockOptions) -> Block {
        Block {
            attention: Heads::new(options),
            attention_norm: options.norm(),
            up: Linear::new(options.width, options.inner),
            down: Linear::new(options.inner, options.width),
            mlp_norm: options.norm(),
            dropout: Dropout::new(options.dropout),
            activation: Setting(options.activation),
            norm_first: options.norm_first,
        }
    }

    fn forward(&self, x: &Tensor, attention: &Attention) -> Tensor {
        self.after_mlp(&self.after_attention(x, attention, None))
    }

    /// The first position of [`forward`](Block::forward)'s result, for a small part of its work.
    fn forward_first(&self, x: &Tensor, attention: &Attention) -> Tensor {
        let seen = if self.norm_first { self.attention_norm.forward(x) } else { x.clone() };
        let keys_and_values = self.attention.keys_and_values(&seen);
        let attend = |first: &Tensor| self.attention.attend(first, &keys_and_values, attention, None);
        self.after_mlp(&self.residual(&x.narrow(1, 0, 1), &self.attention_norm, attend)).squeeze(1)
    }

    pub fn after_attention(&self, x: &Tensor, attention: &Attention, cache: Option<&mut KvCache>) -> Tensor {
        self.residual(x, &self.attention_norm, |x| {
            self.attention.attend(x, &self.attention.keys_and_values(x), attention, cache)
        })
    }

    pub fn after_mlp(&self, x: &Tensor) -> Tensor {
        self.residual(x, &self.mlp_norm, |x| self.down.forward(&self.activation.apply(&self.up.forward(x))))
    }

    pub fn residual(&self, x: &Tensor, norm: &LayerNorm, branch: impl FnOnce(&Tensor) -> Tensor) -> Tensor {
        if self.norm_first {
            x + self.dropout.forward(&branch(&norm.forward(x)))
        } else {
            norm.forward(&(x + self.dropout.forward(&branch(x))))
        }
    }
}

/// `x` after each of the blocks.
pub fn encode(blocks: &[Block], x: Tensor, attention: &Attention) -> Tensor {
    blocks.iter().fold(x, |x, block| block.forward(&x, attention))
}

/// The first position of that, as `[batch, width]`.
pub fn encode_first(blocks: &[Block], x: Tensor, attention: &Attention) -> Tensor {
    let (last, others) = blocks.split_last().expect("a config has at least one layer");
    last.forward_first(&encode(others, x, attention), attention)
}
