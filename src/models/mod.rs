//! Published models. They need the feature `models`.
//!
//! Each loads from a [`Source`], such as a name on the hub or a folder, and starts in evaluation. It is a [`Module`](crate::Module),
//! so it trains as any other does, and `save` writes a folder that `transformers` loads.
//!
//! ```no_run
//! use markstep::models::{Audio, LanguageModel, SentenceEncoder, Whisper};
//!
//! let vectors = SentenceEncoder::load("sentence-transformers/all-MiniLM-L6-v2")?.embed(&["A cat sat."])?;
//! let text = Whisper::load("openai/whisper-tiny")?.transcribe(&Audio::open("clip.wav")?)?;
//! let answer = LanguageModel::load("HuggingFaceTB/SmolLM2-135M-Instruct")?.chat().say(&text)?;
//! # Ok::<(), markstep::Error>(())
//! ```

mod audio;
mod chat;
mod documents;
mod generation;
mod gguf;
mod hub;
mod image_classifier;
mod images;
mod labels;
mod language_model;
mod networks;
mod published;
mod sentence_encoder;
mod sentence_files;
mod source;
mod text_classifier;
mod tokenizer;
mod whisper;
mod whisper_languages;
mod whisper_prompts;

pub use audio::Audio;
pub use chat::Chat;
pub use generation::Generation;
pub use hub::Hub;
pub use image_classifier::ImageClassifier;
pub use images::Image;
pub use labels::Prediction;
pub use language_model::{LanguageModel, Storage};
pub use sentence_encoder::SentenceEncoder;
pub use source::Source;
pub use text_classifier::TextClassifier;
pub use tokenizer::{Message, Tokenizer, Tokens};
pub use whisper::Whisper;

use crate::types::{Error, Result};

fn refuse<T>(problem: impl Into<String>) -> Result<T> {
    Err(Error::Model(problem.into()))
}
