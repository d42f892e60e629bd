//! The vision transformer (Dosovitskiy and others, 2021).

use super::block::{Block, BlockOptions, encode_first};
use crate::models::documents::Config;
use crate::models::published::Parts;
use crate::module;
use crate::nn::{Attention, Conv, Dropout, LayerNorm};
use crate::tensor::{ConvOptions, Tensor, require};
use crate::types::Result;

pub const PARTS: &Parts = &[
    ("network", "vit"),
    ("class_token", "embeddings.cls_token"),
    ("positions", "embeddings.position_embeddings"),
    ("patches", "embeddings.patch_embeddings.projection"),
    ("blocks", "encoder.layer"),
    ("query", "attention.query"),
    ("key", "attention.key"),
    ("value", "attention.value"),
    ("output", "output.dense"),
    ("attention_norm", "layernorm_before"),
    ("up", "intermediate.dense"),
    ("down", "output.dense"),
    ("mlp_norm", "layernorm_after"),
    ("norm", "layernorm"),
];

const MAX_SIDE: usize = 1 << 12;

module! {
    #[derive(Clone, Debug)]
    pub struct Vit {
        class_token: Tensor,
        positions: Tensor,
        patches: Conv,
        dropout: Dropout,
        blocks: Vec<Block>,
        norm: LayerNorm,
        side: usize,
    }
}

impl Vit {
    pub fn new(config: &Config) -> Result<Vit> {
        config.require_flag("qkv_bias", true)?;
        let options = BlockOptions::of(config, 0.0, true)?;
        let side = config.bounded("image_size", &config["image_size"], MAX_SIDE)?;
        let patch = config.bounded("patch_size", &config["patch_size"], side)?;
        Ok(Vit {
            class_token: Tensor::zeros([1, 1, options.width]),
            positions: Tensor::zeros([1, 1 + (side / patch).pow(2), options.width]),
            patches: Conv::new(3, options.width, [patch; 2], ConvOptions::new().stride(patch)),
            dropout: Dropout::new(options.dropout),
            blocks: (0..config.small_size("num_hidden_layers")?).map(|_| Block::new(&options)).collect(),
            norm: options.norm(),
            side,
        })
    }

    pub fn width(&self) -> usize {
        self.class_token.size(2)
    }

    /// From `[batch, 3, side, side]` to `[batch, width]`.
    #[track_caller]
    pub fn forward(&self, images: &Tensor) -> Tensor {
        let side = self.side;
        require!(
            images.rank() == 4 && images.shape()[1..] == [3, side, side],
            [images],
            "the model takes [batch, 3, {side}, {side}]"
        );
        let patches = self.patches.forward(images).flatten(2, 3).t();
        let class_tokens = self.class_token.expand([images.size(0), 1, self.width()]);
        let x = self.dropout.forward(&(Tensor::cat([class_tokens, patches], 1) + &self.positions));
        self.norm.forward(&encode_first(&self.blocks, x, &Attention::new()))
    }
}
