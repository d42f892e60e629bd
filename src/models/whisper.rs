//! From speech to text.

use std::path::Path;

use super::audio::{HOP, RATE, log_mel, mel_filters};
use super::documents::Documents;
use super::generation::{Decoder, Session};
use super::networks::whisper::{AudioEncoder, PARTS, TextDecoder};
use super::published::{self, WeightFile, renamed};
use super::whisper_prompts::Prompts;
use super::{Audio, Generation, Source, Tokenizer, refuse};
use crate::module;
use crate::nn::Setting;
use crate::tensor::Tensor;
use crate::trace::mark_step;
use crate::types::Result;

module! {
    /// Whisper, which writes down speech.
    ///
    /// ```no_run
    /// # use markstep::models::{Audio, Whisper};
    /// println!("{}", Whisper::load("openai/whisper-tiny")?.transcribe(&Audio::open("clip.wav")?)?);
    /// # Ok::<(), markstep::Error>(())
    /// ```
    #[derive(Clone, Debug)]
    pub struct Whisper {
        encoder: AudioEncoder,
        decoder: TextDecoder,
        filters: Setting<Tensor>,
        prompts: Setting<Prompts>,
        generation: Setting<Generation>,
        tokenizer: Setting<Tokenizer>,
        documents: Setting<Documents>,
    }
}

fn published_name(name: &str) -> String {
    renamed(name, &[PARTS])
}

impl Whisper {
    /// From a name on the hub or a folder.
    pub fn load(source: impl Into<Source>) -> Result<Whisper> {
        source.into().load(|documents, weights| {
            let config = documents.config()?;
            config.model_type(&["whisper"])?;
            let tokenizer = Tokenizer::new(&documents, None)?;
            let mut model = Whisper {
                encoder: AudioEncoder::new(&config)?,
                decoder: TextDecoder::new(&config)?,
                filters: Setting(mel_filters(config.small_size("num_mel_bins")?)),
                prompts: Setting(Prompts::of(&documents, &tokenizer)?),
                generation: Setting(Generation::of(&documents, tokenizer.end_token())?),
                tokenizer: Setting(tokenizer),
                documents: Setting(documents),
            };
            WeightFile::new(weights).fill(&mut model, |name| Some(published_name(name)))?;
            Ok(model)
        })
    }

    /// Writes a folder that `transformers` and [`load`](Whisper::load) read.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        published::save(folder.as_ref(), &self.documents, published::tensors(self, published_name))
    }

    /// Its tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The settings that it was published with.
    pub fn generation(&self) -> Generation {
        self.generation.0.clone()
    }

    /// What is said, in the model's own language or else the one that its start is in. The model hears 30 s at a time, so a longer recording is cut at pauses.
    pub fn transcribe(&self, audio: &Audio) -> Result<String> {
        self.transcribe_with(audio, None, &self.generation)
    }

    /// As [`transcribe`](Whisper::transcribe), with these settings, and in a language if one is given, such as `"fr"` or `"french"`.
    pub fn transcribe_with(
        &self,
        audio: &Audio,
        language: Option<&str>,
        options: &Generation,
    ) -> Result<String> {
        let language = language.or(self.prompts.language.as_deref());
        let mut prompt = language.map(|code| self.prompts.in_language(code, &self.tokenizer)).transpose()?;
        let mut text = String::new();
        for clip in cut_at_pauses(audio.samples(), self.clip_len()) {
            let listener = self.decoder.listening_to(&self.encoder.forward(&self.features_of(&[clip])));
            mark_step()?;
            let prompt = match &prompt {
                Some(known) => known,
                None => prompt.insert(self.prompts.in_likeliest_language(&listener)?),
            };
            let answers =
                Session::new(&listener)
                    .generate(std::slice::from_ref(prompt), options, &mut |_, _| Ok(true))?;
            text += &self.tokenizer.decode(&answers[0])?;
        }
        Ok(text.trim().into())
    }

    /// The `[batch, bins, frames]` that [`forward`](Whisper::forward) takes.
    ///
    /// # Errors
    /// If a clip is longer than the model hears at once.
    pub fn features(&self, clips: &[Audio]) -> Result<Tensor> {
        if clips.iter().any(|clip| clip.samples().len() > self.clip_len()) {
            return refuse(format!("a clip may last at most {} s", self.clip_len() as f64 / f64::from(RATE)));
        }
        Ok(self.features_of(&Vec::from_iter(clips.iter().map(Audio::samples))))
    }

    /// All the tokens that the model should give for a clip with this text, from the first that [`forward`](Whisper::forward) takes.
    pub fn target(&self, text: &str, language: &str) -> Result<Vec<u32>> {
        let prompt = self.prompts.in_language(language, &self.tokenizer)?;
        Ok([prompt, self.tokenizer.encode_bare(text)?, vec![self.prompts.end]].concat())
    }

    /// The `[batch, length, vocabulary]` logits of the token after each of the `[batch, length]` `tokens`.
    #[track_caller]
    pub fn forward(&self, features: &Tensor, tokens: &Tensor) -> Tensor {
        let listener = self.decoder.listening_to(&self.encoder.forward(features));
        listener.logits(&listener.read(tokens))
    }

    fn clip_len(&self) -> usize {
        self.encoder.input_shape()[1] * HOP
    }

    fn features_of(&self, clips: &[&[f32]]) -> Tensor {
        let mut samples = vec![0f32; clips.len() * self.clip_len()];
        for (row, clip) in samples.chunks_mut(self.clip_len()).zip(clips) {
            row[..clip.len()].copy_from_slice(clip);
        }
        log_mel(&Tensor::from_slice(&samples, [clips.len(), self.clip_len()]), &self.filters)
    }
}

/// Clips of up to `most` samples. Each but the last ends in the quietest moment of its last sixth.
fn cut_at_pauses(mut samples: &[f32], most: usize) -> Vec<&[f32]> {
    // A fifth of a second, which is longer than the silence inside a word.
    let moment = (RATE as usize / 5).min(most / 12).max(2);
    let mut clips = Vec::new();
    while samples.len() > most {
        let energy =
            |start: &usize| samples[*start..][..moment].iter().map(|sample| sample * sample).sum::<f32>();
        let starts = (most - most / 6..=most - moment).step_by(moment / 2);
        let quietest =
            starts.min_by(|a, b| energy(a).total_cmp(&energy(b))).expect("a sixth has room for a moment");
        let (clip, rest) = samples.split_at(quietest + moment / 2);
        clips.push(clip);
        samples = rest;
    }
    clips.extend((!samples.is_empty()).then_some(samples));
    clips
}
