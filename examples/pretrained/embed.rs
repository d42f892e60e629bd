//! Searches the lines of a file by their meaning.

mod common;

use std::path::PathBuf;

use clap::Parser;
use markstep::Order;
use markstep::models::SentenceEncoder;

/// Prints the five lines of a file that are nearest to a query.
#[derive(Parser)]
struct Options {
    /// The text to search
    file: PathBuf,
    /// What to look for
    query: String,
    /// A folder, or a model on huggingface.co
    #[arg(long, default_value = "sentence-transformers/all-MiniLM-L6-v2")]
    model: String,
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let text = common::read_text(&options.file)?;
    let lines = Vec::from_iter(text.lines().filter(|line| !line.trim().is_empty()));
    let encoder = SentenceEncoder::load(&options.model)?;
    let similarities = encoder.embed(&[&options.query])?.matmul(&encoder.embed(&lines)?.t());
    let (scores, rows) = similarities.topk(lines.len().min(5), -1, Order::Descending);
    for (score, row) in scores.to_vec::<f32>()?.into_iter().zip(rows.to_vec::<i64>()?) {
        println!("{score:.3}  {}", lines[row as usize]);
    }
    Ok(())
}
