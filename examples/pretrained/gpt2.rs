//! Generates text with a published GPT-2.

use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;
use markstep::Runtime;
use markstep::models::LanguageModel;
use markstep::nn::Sampler;

/// Continues a prompt, and prints both on stdout.
#[derive(Parser)]
struct Options {
    /// The text to continue
    #[arg(long, default_value = "The meaning of life is", allow_hyphen_values = true)]
    prompt: String,
    /// The most tokens to add
    #[arg(long, default_value_t = 40)]
    tokens: usize,
    /// Always take the likeliest token, instead of sampling
    #[arg(long)]
    greedy: bool,
    /// Higher values sample more freely
    #[arg(long, default_value_t = 0.8)]
    temperature: f64,
    /// Search for the likeliest text with so many beams, instead of sampling
    #[arg(long, default_value = "1")]
    beams: std::num::NonZeroUsize,
    /// Seeds the sampling
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// A folder, or a model on huggingface.co
    #[arg(long, default_value = "distilbert/distilgpt2")]
    model: String,
}

fn main() -> Result<()> {
    let options = Options::parse();
    ensure!(
        options.temperature > 0.0 && options.temperature.is_finite(),
        "the temperature must be above 0; use --greedy for the likeliest tokens"
    );
    let model = LanguageModel::load(&options.model)?;
    let sampler = Sampler::new().temperature(if options.greedy { 0.0 } else { options.temperature });
    let generation =
        model.generation().sampler(sampler).beams(options.beams.get()).max_new_tokens(options.tokens);

    markstep::seed(options.seed);
    let mut times = vec![Instant::now()];
    let ending = model.stream(&options.prompt, &generation, |_| {
        times.push(Instant::now());
        true
    })?;
    println!("{}{ending}", options.prompt);

    let mut seconds = Vec::from_iter(times.windows(2).map(|pair| (pair[1] - pair[0]).as_secs_f64()));
    seconds.sort_by(f64::total_cmp);
    if let Some(median) = seconds.get(seconds.len() / 2).filter(|_| options.beams.get() == 1) {
        let metrics = Runtime::current()?.metrics();
        eprintln!(
            "{:.1} tokens a second; {} programs compiled, {} loaded",
            median.recip(),
            metrics.compiles,
            metrics.disk_hits
        );
    }
    Ok(())
}
