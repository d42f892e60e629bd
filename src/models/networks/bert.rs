//! BERT (Devlin and others, 2019), and its relatives RoBERTa, XLM-RoBERTa and DistilBERT.

use super::block::{Activation, Block, BlockOptions, encode, encode_first, head_width};
use crate::models::Tokens;
use crate::models::documents::Config;
use crate::models::published::Parts;
use crate::module;
use crate::nn::{Attention, Dropout, Embedding, LayerNorm, Setting};
use crate::tensor::{Tensor, require};
use crate::types::Result;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    Bert,
    Roberta,
    XlmRoberta,
    DistilBert,
}

const EMBEDDINGS: &Parts = &[
    ("words", "embeddings.word_embeddings"),
    ("positions", "embeddings.position_embeddings"),
    ("segments", "embeddings.token_type_embeddings"),
    ("norm", "embeddings.LayerNorm"),
];

const BERT_BLOCKS: &Parts = &[
    ("blocks", "encoder.layer"),
    ("query", "self.query"),
    ("key", "self.key"),
    ("value", "self.value"),
    ("output", "output.dense"),
    ("attention_norm", "attention.output.LayerNorm"),
    ("up", "intermediate.dense"),
    ("down", "output.dense"),
    ("mlp_norm", "output.LayerNorm"),
];

const DISTILBERT_BLOCKS: &Parts = &[
    ("blocks", "transformer.layer"),
    ("query", "q_lin"),
    ("key", "k_lin"),
    ("value", "v_lin"),
    ("output", "out_lin"),
    ("attention_norm", "sa_layer_norm"),
    ("up", "ffn.lin1"),
    ("down", "ffn.lin2"),
    ("mlp_norm", "output_layer_norm"),
];

impl Family {
    /// The tables for [`renamed`](crate::models::published::renamed), after those of a `head`.
    pub fn parts(self, head: &Parts) -> [&Parts; 3] {
        [head, EMBEDDINGS, if self == Family::DistilBert { DISTILBERT_BLOCKS } else { BERT_BLOCKS }]
    }

    /// What the names of its classes in `transformers` start with.
    pub fn class_prefix(self) -> &'static str {
        match self {
            Family::Bert => "Bert",
            Family::Roberta => "Roberta",
            Family::XlmRoberta => "XLMRoberta",
            Family::DistilBert => "DistilBert",
        }
    }
}

module! {
    #[derive(Clone, Debug)]
    pub struct Bert {
        words: Embedding,
        positions: Embedding,
        segments: Option<Embedding>,
        norm: LayerNorm,
        pub dropout: Dropout,
        blocks: Vec<Block>,
        /// The row of `positions` that a text starts at.
        first_position: usize,
        pub family: Setting<Family>,
    }
}

impl Bert {
    pub fn new(config: &Config) -> Result<Bert> {
        let family = match config.model_type(&["bert", "roberta", "xlm-roberta", "distilbert"])? {
            "bert" => Family::Bert,
            "roberta" => Family::Roberta,
            "xlm-roberta" => Family::XlmRoberta,
            _ => Family::DistilBert,
        };
        config.one_of("position_embedding_type", &["absolute"])?;
        config.require_flag("is_decoder", false)?;
        let is_distilled = family == Family::DistilBert;
        let options =
            if is_distilled { distilbert_options(config)? } else { BlockOptions::of(config, 0.1, false)? };
        let layers = config.small_size(if is_distilled { "n_layers" } else { "num_hidden_layers" })?;
        let segments = if is_distilled { None } else { Some(config.size_or("type_vocab_size", 2)?) };
        let width = options.width;
        let first_position = match family {
            Family::Roberta | Family::XlmRoberta => config.size_or("pad_token_id", 1)? + 1,
            Family::Bert | Family::DistilBert => 0,
        };
        Ok(Bert {
            words: Embedding::new(config.size("vocab_size")?, width),
            positions: Embedding::new(config.size("max_position_embeddings")?, width),
            segments: segments.map(|count| Embedding::new(count, width)),
            norm: options.norm(),
            dropout: Dropout::new(options.dropout),
            blocks: (0..layers).map(|_| Block::new(&options)).collect(),
            first_position,
            family: Setting(family),
        })
    }

    pub fn width(&self) -> usize {
        self.words.weight.size(1)
    }

    /// The most tokens of a text.
    pub fn max_len(&self) -> usize {
        self.positions.weight.size(0).saturating_sub(self.first_position)
    }

    /// `[batch, length, width]`
    #[track_caller]
    pub fn forward(&self, tokens: &Tokens) -> Tensor {
        encode(&self.blocks, self.embedded(tokens), &Attention::new().key_mask(&tokens.mask))
    }

    /// The `[batch, width]` of each text's first token.
    #[track_caller]
    pub fn forward_first(&self, tokens: &Tokens) -> Tensor {
        encode_first(&self.blocks, self.embedded(tokens), &Attention::new().key_mask(&tokens.mask))
    }

    #[track_caller]
    fn embedded(&self, tokens: &Tokens) -> Tensor {
        let most = self.max_len();
        require!(
            tokens.ids.rank() == 2 && tokens.ids.size(1) <= most,
            [tokens.ids],
            "the model takes [batch, length], up to {most} long"
        );
        let positions = self.positions.weight.narrow(0, self.first_position, tokens.ids.size(1));
        let mut x = self.words.forward(&tokens.ids) + positions;
        match &self.segments {
            Some(segments) if segments.weight.size(0) == 1 => x += &segments.weight,
            Some(segments) => x += segments.forward(&tokens.segments),
            None => {}
        }
        self.dropout.forward(&self.norm.forward(&x))
    }
}

fn distilbert_options(config: &Config) -> Result<BlockOptions> {
    let width = config.size("dim")?;
    Ok(BlockOptions {
        width,
        head_width: head_width(width, config.size("n_heads")?)?,
        inner: config.size("hidden_dim")?,
        activation: Activation::of(config, "activation")?,
        eps: 1e-12,
        dropout: config.probability("dropout", 0.1)?,
        attention_dropout: config.probability("attention_dropout", 0.1)?,
        norm_first: false,
    })
}
