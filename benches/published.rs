//! Runs one published model, and leaves what `benches/peers/torch_published.py` needs to check it against `transformers`.
//!
//! Its folder gets the model as saved, and a file of its inputs and outputs. The last line is JSON with its text and its time.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use markstep::checkpoint;
use markstep::models::{
    Audio, Image, ImageClassifier, LanguageModel, SentenceEncoder, TextClassifier, Whisper,
};
use markstep::prelude::*;
use serde_json::{Value, json};

const PROMPT: &str = "The history of the bicycle begins in the early nineteenth century, when";
const NEW_TOKENS: usize = 64;
const PICTURES: usize = 8;

#[derive(Clone, Copy, ValueEnum)]
enum Task {
    Embed,
    Classify,
    Generate,
    Transcribe,
    Recognize,
}

#[derive(Parser)]
struct Options {
    /// With none, it does nothing.
    #[arg(requires = "folder")]
    task: Option<Task>,
    model: Option<String>,
    folder: Option<PathBuf>,
    /// The WAV file to transcribe.
    #[arg(long)]
    audio: Option<PathBuf>,
    /// Cargo passes it.
    #[arg(long, hide = true)]
    bench: bool,
}

/// The median of five runs, after three.
fn milliseconds<T>(mut run: impl FnMut() -> markstep::Result<T>) -> Result<f64> {
    let mut times = [0.0; 8];
    for time in &mut times {
        let start = Instant::now();
        run()?;
        *time = start.elapsed().as_secs_f64() * 1e3;
    }
    Ok(*times[3..].select_nth_unstable_by(2, f64::total_cmp).1)
}

/// 32 of them, of 5 to 36 words.
fn sentences() -> Vec<String> {
    let words =
        "a quiet river ran past the old mill, where nobody had worked since the terrible winter of 1947"
            .split(' ');
    (0..32).map(|row| Vec::from_iter(words.clone().cycle().skip(row).take(5 + row)).join(" ")).collect()
}

fn record<const N: usize>(folder: &Path, tensors: [(&str, Tensor); N]) -> Result<()> {
    Ok(checkpoint::save(folder.join("run.safetensors"), &BTreeMap::from(tensors))?)
}

fn run(task: Task, name: &str, folder: &Path, audio: Option<&Path>) -> Result<Value> {
    let texts = sentences();
    Ok(match task {
        Task::Embed => {
            let model = SentenceEncoder::load(name)?;
            model.save(folder)?;
            record(folder, [("output", model.embed(&texts)?)])?;
            json!({ "texts": texts, "ms": milliseconds(|| model.embed(&texts))? })
        }
        Task::Classify => {
            let model = TextClassifier::load(name)?;
            model.save(folder)?;
            record(folder, [("output", model.forward(&model.tokenizer().encode_batch(&texts)?))])?;
            json!({ "texts": texts, "ms": milliseconds(|| model.classify(&texts))? })
        }
        Task::Generate => {
            let model = LanguageModel::load(name)?;
            model.save(folder)?;
            let prompt = [model.tokenizer().encode(PROMPT)?];
            record(folder, [("output", model.forward(&Tensor::new(&prompt)))])?;
            let greedy = model.generation().greedy().max_new_tokens(NEW_TOKENS);
            json!({
                "texts": [PROMPT],
                "ms": milliseconds(|| model.generate(&[PROMPT], &greedy))?,
                "greedy": model.generate_tokens(&prompt, &greedy)?[0],
                "beams": model.generate_tokens(&prompt, &greedy.beams(4).max_new_tokens(16))?[0],
            })
        }
        Task::Transcribe => {
            let model = Whisper::load(name)?;
            model.save(folder)?;
            let audio = Audio::open(audio.context("it needs --audio")?)?;
            let text = model.transcribe(&audio)?;
            let tokens = Tensor::new([model.target(&text, "en")?]).cast(DType::I64);
            let logits = model.forward(&model.features(std::slice::from_ref(&audio))?, &tokens);
            record(
                folder,
                [("input", Tensor::new(audio.samples())), ("tokens", tokens), ("output", logits)],
            )?;
            json!({ "text": text, "ms": milliseconds(|| model.transcribe(&audio))? })
        }
        Task::Recognize => {
            let mut model = ImageClassifier::load(name)?;
            model.save(folder)?;
            let picture = |number: usize| {
                Image::from_rgb(320, 240, (0..320 * 240 * 3).map(|at| (at / (7 + number)) as u8).collect())
            };
            let input = model.prepare(&Vec::from_iter((0..PICTURES).map(picture)));
            record(folder, [("output", model.forward(&input)), ("input", input.clone())])?;
            json!({ "ms": milliseconds(|| model.forward(&input).to_vec::<f32>())? })
        }
    })
}

fn main() -> Result<()> {
    if let Options { task: Some(task), model: Some(model), folder: Some(folder), audio, .. } =
        Options::parse()
    {
        println!("{}", run(task, &model, &folder, audio.as_deref())?);
    }
    Ok(())
}
