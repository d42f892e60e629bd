//! Writes down speech with Whisper.

use std::path::PathBuf;

use clap::Parser;
use markstep::models::{Audio, Whisper};

/// Prints what is said in a recording.
#[derive(Parser)]
struct Options {
    /// A WAV file
    recording: PathBuf,
    /// A code such as en or fr [default: what it hears]
    #[arg(long)]
    language: Option<String>,
    /// A folder, or a model on huggingface.co
    #[arg(long, default_value = "openai/whisper-tiny")]
    model: String,
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let audio = Audio::open(&options.recording)?;
    let model = Whisper::load(&options.model)?;
    println!("{}", model.transcribe_with(&audio, options.language.as_deref(), &model.generation())?);
    Ok(())
}
