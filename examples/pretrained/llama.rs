//! Chats with a model of the Llama family, from its `config.json` and safetensors or from a GGUF file.

mod common;
#[path = "../support/mod.rs"]
mod support;

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use common::{Choice, Format, read_text};
use markstep::checkpoint::Weights;
use markstep::models::LanguageModel;
use markstep::nn::{Sampler, Trainable};
use markstep::prelude::*;
use serde_json::json;

/// Answers each line of stdin on stdout, or one --prompt.
#[derive(Parser)]
struct Options {
    #[command(flatten)]
    source: Choice,
    /// Adapters that the `lora` example saved
    #[arg(long)]
    adapters: Option<PathBuf>,
    /// Answer this, and end
    #[arg(long, allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Continue the text, with no chat template
    #[arg(long)]
    raw: bool,
    /// The first message, which tells the model how to behave
    #[arg(long, conflicts_with = "raw")]
    system: Option<String>,
    /// The most tokens in an answer
    #[arg(long, default_value_t = 512)]
    tokens: usize,
    /// The most tokens that a conversation may come to before an answer [default: the model's context]
    #[arg(long)]
    context: Option<usize>,
    /// Higher values sample more freely, and 0 always takes the likeliest token
    #[arg(long, default_value_t = 0.7)]
    temperature: f64,
    /// Sample among only so many tokens; 0 is all
    #[arg(long, default_value_t = 40)]
    top_k: usize,
    /// Sample among only the tokens that make up this much probability
    #[arg(long, default_value_t = 0.95)]
    top_p: f64,
    /// Seeds the sampling
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Print the model's perplexity on a text file
    #[arg(long, value_name = "FILE")]
    perplexity: Option<PathBuf>,
    /// Print tokens a second as JSON, by the method of llama-bench [default: in the file's format]
    #[arg(long, value_name = "FORMAT", conflicts_with = "format")]
    bench: Option<Option<Format>>,
}

fn chat(model: &LanguageModel, options: &Options) -> Result<()> {
    let sampler = Sampler::new().temperature(options.temperature).top_k(options.top_k).top_p(options.top_p);
    let generation = model.generation().sampler(sampler).max_new_tokens(options.tokens);
    let mut chat = model.chat().options(generation.clone());
    if let Some(system) = &options.system {
        chat = chat.system(system);
    }
    let show =
        |piece: &str| write!(std::io::stdout(), "{piece}").and_then(|()| std::io::stdout().flush()).is_ok();
    let mut answer = |line: &str| {
        if let Some(most) = options.context.filter(|_| !chat.messages.is_empty()) {
            let len = model.tokenizer().encode_chat(&chat.messages)?.len();
            ensure!(len <= most, "the conversation has {len} tokens, past --context");
        }
        if options.raw {
            model.stream(line, &generation, show)?
        } else {
            chat.stream(line, show)?
        };
        Ok(writeln!(std::io::stdout())?)
    };
    if let Some(prompt) = &options.prompt {
        return answer(prompt);
    }
    let invite = || _ = std::io::stdin().is_terminal().then(|| eprint!("> "));
    invite();
    for line in std::io::stdin().lines() {
        Some(line?.trim()).filter(|line| !line.is_empty()).map(&mut answer).transpose()?;
        invite();
    }
    Ok(())
}

/// Over windows of 512 tokens, each of which starts afresh.
fn perplexity(model: &LanguageModel, file: &Path) -> Result<()> {
    let tokens = model.tokenizer().encode(&read_text(file)?)?;
    ensure!(tokens.len() > 1, "{} needs at least two tokens", file.display());
    let window = model.context().min(512);
    let mut total = 0.0;
    let starts = (0..tokens.len() - 1).step_by(window);
    for start in support::progress(starts.len(), "windows").wrap_iter(starts) {
        let window = &tokens[start..tokens.len().min(start + window + 1)];
        total += model.loss(&Tensor::new([window])).item::<f64>()? * (window.len() - 1) as f64;
    }
    println!(
        "{}",
        json!({ "tokens": tokens.len(), "perplexity": (total / (tokens.len() - 1) as f64).exp() })
    );
    Ok(())
}

/// A prompt of 512 tokens, and 128 tokens one by one, both from an empty context. Each is the median of three runs after a first.
fn bench(model: &LanguageModel, name: String) -> Result<()> {
    let tokens = Vec::from_iter((0..512).map(|index| (index * 7919 % model.vocabulary()) as u32));
    let endless = model.generation().greedy().stop_tokens(Vec::new());
    let rate = |prompt: usize, count: usize| {
        let options = endless.clone().max_new_tokens(count);
        let mut rates = [0.0; 4];
        for rate in &mut rates {
            let start = Instant::now();
            model.generate_tokens(&[tokens[..prompt].to_vec()], &options)?;
            *rate = prompt.max(count) as f64 / start.elapsed().as_secs_f64();
        }
        rates[1..].sort_by(f64::total_cmp);
        anyhow::Ok((rates[2] * 10.0).round() / 10.0)
    };
    let prefill = rate(512, 1)?;
    let decode = rate(1, 128)?;
    let line = json!({
        "peer": "markstep", "workload": name, "prefill_tok_s": prefill, "decode_tok_s": decode, "peak_mb": support::peak_mb(),
    });
    println!("{line}");
    Ok(())
}

fn main() -> Result<()> {
    let mut options = Options::parse();
    ensure!((0.0..f64::INFINITY).contains(&options.temperature), "--temperature must be at least 0");
    ensure!((0.0..=1.0).contains(&options.top_p), "--top-p must be from 0 to 1");
    let mut config = markstep::Config::from_env()?;
    options.source.format = options.bench.flatten().or(options.source.format);
    // As in llama.cpp, unless the model is asked for in full precision.
    let is_chosen = std::env::var_os("MARKSTEP_MATMUL_PRECISION").is_some_and(|it| !it.is_empty());
    if !is_chosen && options.source.format != Some(Format::F32) {
        config.matmul_precision = markstep::MatmulPrecision::Int8;
    }
    markstep::Runtime::new(config)?.make_default();
    let mut model = options.source.load()?;
    if let Some(format) = options.bench {
        let name = options.source.model.rsplit('/').find(|part| !part.is_empty()).unwrap_or_default();
        let family = name.split(['-', '.']).next().unwrap_or_default().to_lowercase();
        let format = format.and_then(|format| format.to_possible_value());
        return bench(&model, format.map_or(name.into(), |format| format!("{family}-{}", format.get_name())));
    }
    if let Some(path) = &options.adapters {
        let adapters = Weights::open(path)?;
        let first = adapters.iter().find(|(name, _)| name.ends_with(".lora.down.weight"));
        model.add_adapters(first.with_context(|| format!("{} holds no adapters", path.display()))?.1.size(0));
        adapters.load_into(&mut Trainable(&mut model))?;
    }
    markstep::seed(options.seed);
    match &options.perplexity {
        Some(file) => perplexity(&model, file),
        None => chat(&model, &options),
    }
}
