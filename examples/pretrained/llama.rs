//! Chats with a model of the Llama family, from its `config.json` and safetensors or from a GGUF file.

mod hub;
#[path = "../models/llama/mod.rs"]
mod llama;
#[path = "../support/mod.rs"]
mod support;

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Parser, ValueEnum};
use llama::{Format, Llama, Source, Text, read_text};
use markstep::checkpoint::Weights;
use markstep::nn::{KvCache, Sampler, Trainable};
use markstep::prelude::*;
use serde_json::json;

/// Answers each line of stdin on stdout, or one --prompt.
#[derive(Parser)]
struct Options {
    #[command(flatten)]
    source: Source,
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
    /// The most tokens in the conversation
    #[arg(long, default_value_t = 2048)]
    context: usize,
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
    /// Print tokens a second as JSON, by the method of llama-bench
    #[arg(long, value_name = "FORMAT", conflicts_with = "format")]
    bench: Option<Format>,
}

/// Tokens go in as pieces of these lengths, or singly, so that no prompt needs a program of its own.
const PIECES: [usize; 2] = [128, 32];

struct Conversation<'a> {
    model: &'a Llama,
    caches: Vec<KvCache>,
    /// What the caches hold.
    tokens: Vec<u32>,
    context: usize,
}

impl Conversation<'_> {
    fn new(model: &Llama, context: usize) -> Conversation<'_> {
        let caches = vec![KvCache::new(context + PIECES[1]); model.layers.len()];
        Conversation { model, caches, tokens: Vec::new(), context }
    }

    fn truncate(&mut self, len: usize) {
        self.tokens.truncate(len);
        self.caches.iter_mut().for_each(|cache| cache.truncate(len));
    }

    /// The logits after `tokens`. Only those that differ from the last call's are run.
    fn logits_after(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let (len, context) = (tokens.len(), self.context);
        ensure!(len > 0, "the prompt is empty");
        ensure!(len <= context, "the text has {len} tokens, past the context of {context}; see --context");
        self.truncate(self.tokens.iter().zip(&tokens[..len - 1]).take_while(|(a, b)| a == b).count());
        loop {
            let rest = &tokens[self.tokens.len()..];
            let padded = if rest.len() == 1 { 1 } else { PIECES[usize::from(rest.len() < PIECES[0])] };
            let mut piece = Vec::from_iter(rest.iter().take(padded).map(|&token| i64::from(token)));
            let last = piece.len() - 1;
            self.tokens.extend(&tokens[self.tokens.len()..][..piece.len()]);
            piece.resize(padded, 0);
            let state = self.model.states(&Tensor::new([piece]), &mut self.caches).narrow(1, last, 1);
            self.truncate(self.tokens.len());
            if padded > 1 {
                mark_step()?;
            }
            if self.tokens.len() == len {
                return Ok(self.model.logits(&state).reshape(-1));
            }
        }
    }

    /// Gives `each` the next `count` tokens after `prompt`, or as many as it returns `true` for.
    fn generate(
        &mut self,
        prompt: &[u32],
        count: usize,
        sampler: Sampler,
        mut each: impl FnMut(u32) -> Result<bool>,
    ) -> Result<()> {
        let mut sampled = sampler.sample(&self.logits_after(prompt)?);
        mark_step()?;
        for left in (0..count).rev() {
            // The next step is recorded and queued while this token's still runs.
            let next = (left > 0 && self.tokens.len() < self.context).then(|| {
                let state = self.model.states(&sampled.reshape([1, 1]), &mut self.caches);
                sampler.sample(&self.model.logits(&state).reshape(-1))
            });
            mark_step()?;
            let token = sampled
                .item::<i64>()?
                .try_into()
                .context("the model gave NaN; its weights may be damaged")?;
            self.tokens.extend(next.is_some().then_some(token));
            if !each(token)? || left == 0 {
                break;
            }
            sampled = next.with_context(|| {
                format!("the text has filled the context of {}; see --context", self.context)
            })?;
        }
        Ok(())
    }

    /// Prints it as it comes.
    fn answer(&mut self, prompt: &[u32], text: &Text, options: &Options) -> Result<String> {
        let sampler =
            Sampler::new().temperature(options.temperature).top_k(options.top_k).top_p(options.top_p);
        let (mut stream, mut answer) = (text.tokenizer.decode_stream(true), String::new());
        self.generate(prompt, options.tokens, sampler, |token| {
            if text.stops.contains(&token) {
                return Ok(false);
            }
            let piece = stream.step(token).map_err(|error| anyhow!(error))?.unwrap_or_default();
            write!(std::io::stdout(), "{piece}").and_then(|()| std::io::stdout().flush())?;
            answer += &piece;
            Ok(true)
        })?;
        writeln!(std::io::stdout())?;
        Ok(answer)
    }
}

fn chat(model: &Llama, text: &Text, options: &Options) -> Result<()> {
    let mut conversation = Conversation::new(model, options.context.min(model.context));
    let mut messages =
        Vec::from_iter(options.system.iter().map(|it| json!({ "role": "system", "content": it })));
    let mut answer = |line: &str| {
        messages.push(json!({ "role": "user", "content": line }));
        let tokens = if options.raw { text.plain(line)? } else { text.chat(&messages)? };
        messages
            .push(json!({ "role": "assistant", "content": conversation.answer(&tokens, text, options)? }));
        Ok(())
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
fn perplexity(model: &Llama, text: &Text, file: &Path) -> Result<()> {
    let tokens = text.plain(&read_text(file)?)?;
    ensure!(tokens.len() > 1, "{} needs at least two tokens", file.display());
    let (window, mut total) = (model.context.min(512), 0.0);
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
fn bench(model: &Llama, name: String) -> Result<()> {
    let tokens = Vec::from_iter((0..512).map(|index| (index * 7919 % model.vocabulary()) as u32));
    let (mut conversation, greedy) =
        (Conversation::new(model, tokens.len()), Sampler::new().temperature(0.0));
    let mut rate = |prompt: usize, count: usize| {
        let mut rates = [0.0; 4];
        for rate in &mut rates {
            conversation.truncate(0);
            let start = Instant::now();
            conversation.generate(&tokens[..prompt], count, greedy, |_| Ok(true))?;
            *rate = prompt.max(count) as f64 / start.elapsed().as_secs_f64();
        }
        rates[1..].sort_by(f64::total_cmp);
        anyhow::Ok((rates[2] * 10.0).round() / 10.0)
    };
    let (prefill, decode) = (rate(512, 1)?, rate(1, 128)?);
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
    // Prompts are cut into pieces of known lengths, and a single token should never be padded.
    let mut config = markstep::Config::from_env()?;
    config.padding = false;
    options.source.format = options.bench.or(options.source.format);
    // As in llama.cpp, unless the model is asked for in full precision.
    let is_chosen = std::env::var_os("MARKSTEP_MATMUL_PRECISION").is_some_and(|it| !it.is_empty());
    if !is_chosen && options.source.format != Some(Format::F32) {
        config.matmul_precision = markstep::MatmulPrecision::Int8;
    }
    markstep::Runtime::new(config)?.make_default();
    let weights = options.source.open()?;
    if let Some(format) = options.bench {
        let name = options.source.model.rsplit('/').find(|part| !part.is_empty()).unwrap_or_default();
        let family = name.split(['-', '.']).next().unwrap_or_default().to_lowercase();
        let format = format.to_possible_value().expect("none is skipped");
        return bench(&options.source.model(weights)?, format!("{family}-{}", format.get_name()));
    }
    let text = options.source.text(&weights)?;
    let mut model = options.source.model(weights)?;
    if let Some(path) = &options.adapters {
        let adapters = Weights::open(path)?;
        model.add_adapters(adapters.require("layers.0.q_proj.lora.down.weight")?.size(0));
        adapters.load_into(&mut Trainable(&mut model))?;
    }
    markstep::seed(options.seed);
    match &options.perplexity {
        Some(file) => perplexity(&model, &text, file),
        None => chat(&model, &text, &options),
    }
}
