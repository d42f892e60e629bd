//! Builds a model from a folder, a GGUF file or the hub, in a format of the user's choice.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use markstep::Quantization;
use markstep::checkpoint::Weights;
use markstep::nn::{RmsNorm, Setting};
use markstep::prelude::*;

use super::super::hub::{model_config, model_file};
use super::config::Config;
use super::model::{Layer, Llama, Projection};
use super::text::Text;

#[derive(Args)]
pub struct Source {
    /// A GGUF file, a folder, or a model on huggingface.co
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    pub model: String,
    /// How to store the weights [default: as the file does]
    #[arg(long)]
    pub format: Option<Format>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Format {
    F32,
    F16,
    Bf16,
    Q8_0,
    Q4_0,
    Q4K,
    Q6K,
}

impl Format {
    /// As in llama.cpp, the tables of tokens keep more bits, and so do rows that are not whole blocks.
    fn store(self, matrix: &Tensor, is_table: bool) -> markstep::Result<Tensor> {
        let wanted = match self {
            Format::F32 => return widened(matrix),
            Format::F16 => return Ok(matrix.cast(DType::F16)),
            Format::Bf16 => return Ok(matrix.cast(DType::BF16)),
            Format::Q8_0 => Quantization::Q8_0,
            Format::Q4_0 if !is_table => Quantization::Q4_0,
            Format::Q4K if !is_table => Quantization::Q4K,
            _ => Quantization::Q6K,
        };
        let fits = |format: &Quantization| matrix.size(-1).is_multiple_of(format.block_len());
        [wanted, Quantization::Q8_0]
            .into_iter()
            .find(fits)
            .map_or(Ok(matrix.clone()), |it| matrix.quantize(it))
    }
}

/// On the host, which compiles nothing.
fn widened(tensor: &Tensor) -> markstep::Result<Tensor> {
    if tensor.dtype() == DType::F32 && tensor.quantization().is_none() {
        return Ok(tensor.clone());
    }
    Ok(Tensor::from_slice(&tensor.to_vec::<f32>()?, tensor.shape()))
}

/// GGUF's name for each part of a name, and then `transformers`'.
const NAMES: [(&str, &str); 15] = [
    ("blk", "model.layers"),
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
];

fn renamed(name: &str) -> Option<String> {
    let part = |part| NAMES.iter().find(|names| names.0 == part).map_or(part, |names| names.1);
    Some(Vec::from_iter(name.split('.').map(part)).join("."))
}

impl Source {
    fn is_gguf(&self) -> bool {
        Path::new(&self.model).is_file() || self.model.to_lowercase().ends_with(".gguf")
    }

    pub fn open(&self) -> Result<Weights> {
        if self.is_gguf() || Path::new(&self.model).is_dir() {
            return Ok(Weights::open(&self.model)?);
        }
        let whole = model_file(&self.model, "model.safetensors");
        Ok(Weights::open(whole.or_else(|error| self.download_shards().map_err(|_| error))?)?)
    }

    fn download_shards(&self) -> Result<PathBuf> {
        let index = model_file(&self.model, "model.safetensors.index.json")?;
        let json: serde_json::Value = serde_json::from_slice(&std::fs::read(&index)?)?;
        for shard in
            json["weight_map"].as_object().into_iter().flatten().filter_map(|(_, shard)| shard.as_str())
        {
            ensure!(!shard.contains(['/', '\\']), "the shard {shard:?} is not in the model's folder");
            model_file(&self.model, shard)?;
        }
        Ok(index)
    }

    pub fn text(&self, weights: &Weights) -> Result<Text> {
        if self.is_gguf() { Text::from_gguf(weights.metadata()) } else { Text::from_files(&self.model) }
    }

    pub fn model(&self, weights: Weights) -> Result<Llama> {
        let (config, weights) = match self.is_gguf() {
            true => (Config::from_gguf(&weights)?, weights.rename(renamed)),
            false => (Config::from_json(&model_config(&self.model)?)?, weights),
        };
        // Each tensor is freed as soon as it has been converted.
        let mut outcome = Ok(());
        let weights = weights.map(|name, tensor| {
            let stored = match (tensor.rank(), self.format) {
                _ if !tensor.dtype().is_float() => Ok(tensor.clone()),
                (2, Some(format)) => format.store(&tensor, !name.contains(".layers.")),
                (2, None) => Ok(tensor.clone()),
                _ => widened(&tensor),
            };
            stored.map_err(|error| outcome = Err(error)).unwrap_or(tensor)
        });
        outcome?;
        let model = build(config, &weights).with_context(|| format!("cannot load {}", self.model))?;
        mark_step()?;
        Ok(model)
    }
}

fn build(config: Config, weights: &Weights) -> Result<Llama> {
    let Config { width, heads, kv_heads, head_width, eps, .. } = config;
    ensure!(heads.is_multiple_of(kv_heads), "{kv_heads} heads of keys do not divide {heads} of queries");
    ensure!(
        head_width > 0 && head_width.is_multiple_of(2),
        "a head's width must be even, and is {head_width}"
    );
    let tensor = |name: &str, shape: &[usize]| {
        let tensor = weights.require(name)?;
        ensure!(
            tensor.shape() == shape,
            "{name} has the shape {:?}, and should have {shape:?}",
            tensor.shape()
        );
        Ok(tensor.clone())
    };
    let optional = |name: &str, len: usize| weights.get(name).map(|_| tensor(name, &[len])).transpose();
    let rows = |name: &str| anyhow::Ok(weights.require(name)?.shape().first().copied().unwrap_or(0));
    let norm_of = |weight: Tensor| {
        let mut norm = RmsNorm::new(weight.shape()).with_eps(eps);
        norm.weight = weight;
        norm
    };
    let norm = |name: &str| anyhow::Ok(Frozen(norm_of(tensor(&format!("{name}.weight"), &[width])?)));
    let projection = |name: &str, inputs: usize, outputs: usize| {
        let weight = Frozen(tensor(&format!("{name}.weight"), &[outputs, inputs])?);
        anyhow::Ok(Projection {
            weight,
            bias: Frozen(optional(&format!("{name}.bias"), outputs)?),
            lora: None,
        })
    };
    let layer = |number: usize| {
        let name = |part: &str| format!("model.layers.{number}.{part}");
        let inner = rows(&name("mlp.up_proj.weight"))?;
        Ok(Layer {
            input_layernorm: norm(&name("input_layernorm"))?,
            q_proj: projection(&name("self_attn.q_proj"), width, heads * head_width)?,
            k_proj: projection(&name("self_attn.k_proj"), width, kv_heads * head_width)?,
            v_proj: projection(&name("self_attn.v_proj"), width, kv_heads * head_width)?,
            o_proj: projection(&name("self_attn.o_proj"), heads * head_width, width)?,
            q_norm: Frozen(optional(&name("self_attn.q_norm.weight"), head_width)?.map(norm_of)),
            k_norm: Frozen(optional(&name("self_attn.k_norm.weight"), head_width)?.map(norm_of)),
            post_attention_layernorm: norm(&name("post_attention_layernorm"))?,
            gate_proj: projection(&name("mlp.gate_proj"), width, inner)?,
            up_proj: projection(&name("mlp.up_proj"), width, inner)?,
            down_proj: projection(&name("mlp.down_proj"), inner, width)?,
            head_width,
        })
    };
    let vocabulary = rows("model.embed_tokens.weight")?;
    // A head in a format that cannot be read must not pass for a tied one.
    let head = if weights.contains("lm_head.weight") { "lm_head" } else { "model.embed_tokens" };
    Ok(Llama {
        embed_tokens: Frozen(tensor("model.embed_tokens.weight", &[vocabulary, width])?),
        layers: (0..config.layers).map(layer).collect::<Result<_>>()?,
        norm: norm("model.norm")?,
        lm_head: projection(head, width, vocabulary)?,
        rotary: Setting(config.rotary),
        frequencies: Frozen(config.frequencies),
        context: config.context,
    })
}
