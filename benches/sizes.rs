//! What a user waits for when sizes keep changing, from a cold cache. The model is a sentence encoder of MiniLM's size.
//!
//! `cargo bench --bench sizes -- CASE` prints a line of JSON. `waits` are the numbers of the requests or steps that compiled.
//! `benches/peers/torch_sizes.py` has the same cases.

use std::time::Instant;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use markstep::nn::TransformerEncoderLayer;
use markstep::prelude::*;
use markstep::{Config, Runtime};

const VOCABULARY: usize = 30_522;
const WIDTH: usize = 384;

#[derive(Clone, Copy, ValueEnum)]
enum Case {
    /// 5,000 requests of 1 or 2 rows of 4 to 22 tokens, and then a restart that serves them in reverse order.
    Serve,
    /// The same requests, with their ranges declared.
    ServeDeclared,
    /// 20 steps of AdamW on 16 rows of 12 to 40 tokens.
    FineTune,
}

#[derive(Parser)]
struct Options {
    /// Without one, each runs in turn.
    case: Option<Case>,
    /// Cargo passes it.
    #[arg(long, hide = true)]
    bench: bool,
}

module! {
    struct Encoder { tokens: Embedding, positions: Tensor, norm: LayerNorm, layers: Vec<TransformerEncoderLayer> }
}

impl Encoder {
    fn new() -> Encoder {
        let layer = |_| TransformerEncoderLayer::new(WIDTH, 12, 4 * WIDTH).with_activation(Tensor::gelu);
        Encoder {
            tokens: Embedding::new(VOCABULARY, WIDTH),
            positions: Tensor::randn([512, WIDTH]),
            norm: LayerNorm::new(WIDTH),
            layers: (0..6).map(layer).collect(),
        }
    }

    fn embed(&self, [rows, length]: [usize; 2]) -> Tensor {
        let ids = Vec::from_iter((0..rows * length).map(|it| (it * 7919 % VOCABULARY) as i64));
        let words = self.tokens.forward(&Tensor::from_slice(&ids, [rows, length]));
        let x = self.norm.forward(&(words + self.positions.i(..length)));
        self.layers.iter().fold(x, |x, layer| layer.forward(&x, &Attention::new())).mean(1)
    }
}

fn requests() -> Vec<[usize; 2]> {
    (0..5_000).map(|it| [1 + it * it / 7 % 2, 4 + (it * 7 + it / 19 + 5) % 19]).collect()
}

/// Runs `work` for each of `sizes` in turn.
fn measure(
    sizes: &[[usize; 2]],
    mut work: impl FnMut([usize; 2]) -> markstep::Result<()>,
) -> Result<serde_json::Value> {
    mark_step()?;
    let runtime = Runtime::current()?;
    let before = runtime.metrics();
    let mut samples = Vec::new();
    let mut waits = Vec::new();
    for (number, &sizes) in sizes.iter().enumerate() {
        let compiles = runtime.metrics().compiles;
        let start = Instant::now();
        work(sizes)?;
        samples.push(start.elapsed().as_secs_f64());
        if runtime.metrics().compiles > compiles {
            waits.push(number + 1);
        }
    }
    samples.sort_by(f64::total_cmp);
    Ok(serde_json::json!({
        "total_s": samples.iter().sum::<f64>(),
        "median_ms": samples[samples.len() / 2] * 1e3,
        "compiles": runtime.metrics().compiles - before.compiles,
        "waits": waits,
    }))
}

fn serve(requests: &[[usize; 2]], declares: bool) -> Result<serde_json::Value> {
    let mut encoder = Encoder::new();
    encoder.set_training(false);
    let answer = |sizes| encoder.embed(sizes).to_vec::<f32>().map(drop);
    if declares {
        markstep::precompile([1..=2, 4..=22], answer)?;
    }
    measure(requests, answer)
}

fn fine_tune() -> Result<serde_json::Value> {
    let mut model = (Encoder::new(), Linear::new(WIDTH, 2));
    let mut optimizer = AdamW::new(2e-5);
    let labels = Tensor::new(Vec::from_iter((0..16i64).map(|row| row % 2)));
    measure(&Vec::from_iter((0..20).map(|step| [16, 12 + (step * 11 + 9) % 29])), |sizes| {
        let (loss, grads) = value_and_grad(&mut model, |(encoder, head)| {
            cross_entropy(&head.forward(&encoder.embed(sizes)), &labels)
        });
        optimizer.step(&mut model, grads);
        mark_step()?;
        loss.item::<f32>().map(drop)
    })
}

fn run(case: Case) -> Result<serde_json::Value> {
    let cache = tempfile::tempdir()?;
    let mut config = Config::from_env()?;
    config.cache_dir = Some(cache.path().into());
    let started = || Runtime::new(config.clone());
    let mut requests = requests();
    match case {
        Case::Serve => {
            let mut figures = started()?.enter(|| serve(&requests, false))?;
            requests.reverse();
            figures["reversed"] = started()?.enter(|| serve(&requests, false))?;
            Ok(figures)
        }
        Case::ServeDeclared => started()?.enter(|| serve(&requests, true)),
        Case::FineTune => started()?.enter(fine_tune),
    }
}

fn main() -> Result<()> {
    let chosen = Options::parse().case;
    for &case in chosen.as_ref().map_or(Case::value_variants(), std::slice::from_ref) {
        println!("{}", run(case)?);
    }
    Ok(())
}
