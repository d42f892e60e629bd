//! What the examples that run a language model share.

// Each example uses a part of this.
#![allow(dead_code)]

use std::path::Path;

use anyhow::{Context, Result, bail};
use clap::{Args, ValueEnum};
use markstep::models::{LanguageModel, Storage};
use markstep::{DType, Quantization};

#[derive(Args)]
pub struct Choice {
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
    Q4_1,
    Q5_0,
    Q5_1,
    Q4K,
    Q5K,
    Q6K,
}

impl Format {
    fn storage(self) -> Storage {
        match self {
            Format::F32 => Storage::Floats(DType::F32),
            Format::F16 => Storage::Floats(DType::F16),
            Format::Bf16 => Storage::Floats(DType::BF16),
            Format::Q8_0 => Storage::Quantized(Quantization::Q8_0),
            Format::Q4_0 => Storage::Quantized(Quantization::Q4_0),
            Format::Q4_1 => Storage::Quantized(Quantization::Q4_1),
            Format::Q5_0 => Storage::Quantized(Quantization::Q5_0),
            Format::Q5_1 => Storage::Quantized(Quantization::Q5_1),
            Format::Q4K => Storage::Quantized(Quantization::Q4K),
            Format::Q5K => Storage::Quantized(Quantization::Q5K),
            Format::Q6K => Storage::Quantized(Quantization::Q6K),
        }
    }
}

impl Choice {
    pub fn load(&self) -> Result<LanguageModel> {
        let mut model = LanguageModel::load(&self.model)?;
        if let Some(format) = self.format {
            model.store_as(format.storage())?;
        }
        Ok(model)
    }
}

/// A text file, in UTF-8 or, with its byte order mark, in UTF-16.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        bail!("{} is not UTF-8; save it as that", path.display());
    }
    Ok(text.replace("\r\n", "\n"))
}
