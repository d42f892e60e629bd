//! Whisper's encoder and decoder (Radford and others, 2022).

use super::block::{Activation, Block, BlockOptions, Heads, encode, head_width};
use crate::models::documents::Config;
use crate::models::generation::Decoder;
use crate::models::published::Parts;
use crate::module;
use crate::nn::{Attention, Conv, Dropout, Embedding, Frozen, KvCache, LayerNorm};
use crate::tensor::{ConvOptions, Tensor, require};
use crate::types::Result;

pub const PARTS: &Parts = &[
    ("encoder", "model.encoder"),
    ("decoder", "model.decoder"),
    ("tokens", "embed_tokens"),
    ("positions", "embed_positions"),
    ("norm", "layer_norm"),
    ("block", ""),
    ("attention", "self_attn"),
    ("attention_norm", "self_attn_layer_norm"),
    ("cross", "encoder_attn"),
    ("cross_norm", "encoder_attn_layer_norm"),
    ("query", "q_proj"),
    ("key", "k_proj"),
    ("value", "v_proj"),
    ("output", "out_proj"),
    ("up", "fc1"),
    ("down", "fc2"),
    ("mlp_norm", "final_layer_norm"),
];

module! {
    #[derive(Clone, Debug)]
    pub struct AudioEncoder {
        conv1: Conv,
        conv2: Conv,
        positions: Frozen<Embedding>,
        dropout: Dropout,
        layers: Vec<Block>,
        norm: LayerNorm,
    }

    #[derive(Clone, Debug)]
    pub struct TextDecoder { tokens: Embedding, positions: Embedding, dropout: Dropout, layers: Vec<Layer>, norm: LayerNorm }

    #[derive(Clone, Debug)]
    struct Layer { block: Block, cross: Heads, cross_norm: LayerNorm }
}

/// `side` is `encoder` or `decoder`.
fn options(config: &Config, side: &str) -> Result<BlockOptions> {
    let width = config.size("d_model")?;
    Ok(BlockOptions {
        width,
        head_width: head_width(width, config.size(&format!("{side}_attention_heads"))?)?,
        inner: config.size(&format!("{side}_ffn_dim"))?,
        activation: Activation::of(config, "activation_function")?,
        eps: 1e-5,
        dropout: config.probability("dropout", 0.0)?,
        attention_dropout: config.probability("attention_dropout", 0.0)?,
        norm_first: true,
    })
}

/// Whisper's keys have no bias.
fn block(options: &BlockOptions) -> Block {
    let mut block = Block::new(options);
    block.attention.key.bias = None;
    block
}

impl AudioEncoder {
    pub fn new(config: &Config) -> Result<AudioEncoder> {
        let options = options(config, "encoder")?;
        let width = options.width;
        Ok(AudioEncoder {
            conv1: Conv::new(config.size("num_mel_bins")?, width, [3], ConvOptions::new().padding(1)),
            conv2: Conv::new(width, width, [3], ConvOptions::new().stride(2).padding(1)),
            positions: Frozen(Embedding::new(config.size("max_source_positions")?, width)),
            dropout: Dropout::new(options.dropout),
            layers: (0..config.small_size("encoder_layers")?).map(|_| block(&options)).collect(),
            norm: options.norm(),
        })
    }

    /// The mel bins and the frames of a clip.
    pub fn input_shape(&self) -> [usize; 2] {
        [self.conv1.weight.size(1), 2 * self.positions.weight.size(0)]
    }

    #[track_caller]
    pub fn forward(&self, features: &Tensor) -> Tensor {
        let [bins, frames] = self.input_shape();
        let fits = features.rank() == 3 && features.shape()[1..] == [bins, frames];
        require!(fits, [features], "the model takes [batch, {bins}, {frames}]");
        let x = self.conv2.forward(&self.conv1.forward(features).gelu()).gelu().t();
        let x = self.dropout.forward(&(x + &self.positions.weight));
        self.norm.forward(&encode(&self.layers, x, &Attention::new()))
    }
}

impl TextDecoder {
    pub fn new(config: &Config) -> Result<TextDecoder> {
        config.require_flag("scale_embedding", false)?;
        config.require_flag("tie_word_embeddings", true)?;
        let options = options(config, "decoder")?;
        let layer = |_| Layer {
            block: block(&options),
            cross: block(&options).attention,
            cross_norm: options.norm(),
        };
        Ok(TextDecoder {
            tokens: Embedding::new(config.size("vocab_size")?, options.width),
            positions: Embedding::new(config.size("max_target_positions")?, options.width),
            dropout: Dropout::new(options.dropout),
            layers: (0..config.small_size("decoder_layers")?).map(layer).collect(),
            norm: options.norm(),
        })
    }

    /// `encoded` has a row for each row of tokens, or one for all.
    pub fn listening_to(&self, encoded: &Tensor) -> Listener<'_> {
        Listener {
            decoder: self,
            audio: self.layers.iter().map(|layer| layer.cross.keys_and_values(encoded)).collect(),
        }
    }
}

/// The decoder, with the audio that it attends to.
pub struct Listener<'a> {
    decoder: &'a TextDecoder,
    /// Each layer's keys and values.
    pub audio: Vec<[Tensor; 2]>,
}

impl Decoder for Listener<'_> {
    fn vocabulary(&self) -> usize {
        self.decoder.tokens.weight.size(0)
    }

    fn context(&self) -> usize {
        self.decoder.positions.weight.size(0)
    }

    fn windows(&self) -> Vec<Option<usize>> {
        vec![None; self.audio.len()]
    }

    fn states(
        &self,
        tokens: &Tensor,
        positions: &Tensor,
        attention: &Attention,
        caches: &mut [KvCache],
    ) -> Tensor {
        let decoder = self.decoder;
        let mut caches = caches.iter_mut();
        let mut x =
            decoder.dropout.forward(&(decoder.tokens.forward(tokens) + decoder.positions.forward(positions)));
        for (Layer { block, cross, cross_norm }, audio) in decoder.layers.iter().zip(&self.audio) {
            x = block.after_attention(&x, attention, caches.next());
            x = block.residual(&x, cross_norm, |x| cross.attend(x, audio, &Attention::new(), None));
            x = block.after_mlp(&x);
        }
        x
    }

    fn logits(&self, states: &Tensor) -> Tensor {
        self.decoder.norm.forward(states).linear(&self.decoder.tokens.weight, None)
    }
}
