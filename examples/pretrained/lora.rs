//! Fine-tunes a model of the Llama family on a text file. Only small adapters train, so the weights may be quantized.

mod common;
#[path = "../support/mod.rs"]
mod support;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;
use common::{Choice, read_text};
use markstep::checkpoint;
use markstep::nn::Trainable;
use markstep::prelude::*;

/// Trains adapters for `llama --adapters`, and prints a summary as JSON.
#[derive(Parser)]
struct Options {
    /// The text to learn from
    text: PathBuf,
    #[command(flatten)]
    source: Choice,
    /// Where to save the adapters. If the file exists, training goes on from it
    #[arg(long, default_value = "adapters.safetensors")]
    output: PathBuf,
    /// How many steps there should have been by the end
    #[arg(long, default_value_t = 100)]
    steps: u64,
    /// The windows of text in a step
    #[arg(long, default_value = "4")]
    batch: NonZeroUsize,
    /// The tokens in a window
    #[arg(long, default_value = "128")]
    length: NonZeroUsize,
    /// That of each adapter
    #[arg(long, default_value = "8")]
    rank: NonZeroUsize,
    /// AdamW's learning rate
    #[arg(long, default_value_t = 1e-3)]
    rate: f64,
}

const STEPS_PER_SAVE: u64 = 50;

fn main() -> Result<()> {
    let options = Options::parse();
    let text = read_text(&options.text)?;
    let mut model = options.source.load()?;
    let tokens = model.tokenizer().encode(&text)?;
    let length = options.length.get();
    let count = tokens.len();
    ensure!(count > length, "{} has {count} tokens, and needs more than --length", options.text.display());
    ensure!(length <= model.context(), "--length is past the model's context of {}", model.context());
    markstep::seed(0);
    model.add_adapters(options.rank.get());
    let mut optimizer = AdamW::new(options.rate);
    if options.output.exists() {
        checkpoint::resume(&options.output, &mut Trainable(&mut model), &mut optimizer)?;
    } else {
        // A path that cannot be written should fail before the work is done.
        checkpoint::save_training(&options.output, &Trainable(&mut model), &optimizer)?;
    }

    let (tokens, mut losses, mut seconds) = (Tensor::new(tokens), Vec::new(), Vec::new());
    let progress = support::progress(options.steps as usize, "steps").with_position(optimizer.steps());
    while optimizer.steps() < options.steps {
        let start = Instant::now();
        let loss = {
            let starts = Tensor::randint(0..(count - length) as i64, [options.batch.get(), 1]);
            let windows = tokens.index_select(0, &(starts + Tensor::arange(length + 1)));
            let (loss, grads) = value_and_grad(&mut model, |model| model.loss(&windows));
            optimizer.step(&mut model, grads);
            loss
        };
        mark_step()?;
        let loss: f32 = loss.item()?;
        ensure!(loss.is_finite(), "the loss became {loss}; lower --rate");
        seconds.push(start.elapsed().as_secs_f64());
        losses.push(loss);
        progress.set_message(format!("loss {loss:.3}"));
        progress.inc(1);
        if optimizer.steps().is_multiple_of(STEPS_PER_SAVE) || optimizer.steps() == options.steps {
            checkpoint::save_training(&options.output, &Trainable(&mut model), &optimizer)?;
        }
    }
    progress.finish_and_clear();
    seconds.sort_by(f64::total_cmp);
    let summary = serde_json::json!({
        "steps": optimizer.steps(), "first_loss": losses.first(), "last_loss": losses.last(),
        "step_ms": seconds.get(seconds.len() / 2).map(|seconds| seconds * 1e3), "peak_mb": support::peak_mb(),
    });
    println!("{summary}");
    Ok(())
}
