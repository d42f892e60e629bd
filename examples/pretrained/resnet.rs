//! Classifies an image with a published ResNet or vision transformer.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;
use markstep::checkpoint;
use markstep::models::{Image, ImageClassifier};
use markstep::prelude::*;

/// Prints the five most likely ImageNet classes of an image.
#[derive(Parser)]
struct Options {
    /// A JPEG or PNG file
    image: PathBuf,
    /// A folder, or a model on huggingface.co, such as microsoft/resnet-50 or google/vit-base-patch16-224
    #[arg(long, default_value = "timm/resnet18.a1_in1k")]
    model: String,
    /// A text file with the name of each class on a line
    #[arg(long)]
    labels: Option<PathBuf>,
    /// Also write the network's input and its logits to this safetensors file
    #[arg(long)]
    save: Option<PathBuf>,
}

module! {
    struct Saved { input: Tensor, logits: Tensor }
}

fn main() -> Result<()> {
    let options = Options::parse();
    let image = Image::open(&options.image)?;
    let labels = options.labels.map(std::fs::read_to_string).transpose().context("cannot read the labels")?;
    let mut model = ImageClassifier::load(&options.model)?;
    for prediction in model.classify(&image)?.iter().take(5) {
        let label = labels
            .as_ref()
            .and_then(|labels| labels.lines().nth(prediction.class))
            .unwrap_or(&prediction.label);
        println!("{:5.1}%  class {:<4} {label}", 100.0 * prediction.probability, prediction.class);
    }
    if let Some(path) = options.save {
        let input = model.prepare(&[image]);
        checkpoint::save(path, &Saved { logits: model.forward(&input), input })?;
    }
    Ok(())
}
