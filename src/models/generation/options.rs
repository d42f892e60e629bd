//! How to generate.

use crate::models::documents::{Config, Documents, token_ids};
use crate::models::refuse;
use crate::nn::Sampler;
use crate::types::Result;

const MAX_NEW_TOKENS: usize = 512;
/// `transformers` samples among so many unless it is told otherwise.
const TOP_K: f64 = 50.0;

/// The settings that markstep lacks, each with the number that turns it off, if it takes one.
const UNSUPPORTED: [(&str, f64); 9] = [
    ("min_p", 0.0),
    ("typical_p", 1.0),
    ("min_length", 0.0),
    ("penalty_alpha", 0.0),
    ("num_beam_groups", 1.0),
    ("bad_words_ids", f64::NAN),
    ("sequence_bias", f64::NAN),
    ("stop_strings", f64::NAN),
    ("forced_eos_token_id", f64::NAN),
];

/// How to choose tokens, and when to stop. Start from a model's own `generation()`, which follows its `generation_config.json`.
///
/// ```no_run
/// # use markstep::{models::LanguageModel, nn::Sampler};
/// # let model = LanguageModel::load("distilbert/distilgpt2")?;
/// let options = model.generation().sampler(Sampler::new().temperature(0.7)).repetition_penalty(1.2).max_new_tokens(40);
/// let endings = model.generate(&["Once upon a time", "The"], &options)?;
/// # Ok::<(), markstep::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Generation {
    pub(super) max_new_tokens: usize,
    pub(super) min_new_tokens: usize,
    pub(super) sampler: Sampler,
    pub(super) beams: usize,
    pub(super) length_penalty: f64,
    /// Whether a beam search ends as soon as enough answers have, though a later one might be better.
    pub(super) stops_early: bool,
    pub(super) repetition_penalty: f64,
    pub(super) presence_penalty: f64,
    pub(super) frequency_penalty: f64,
    pub(super) no_repeat_ngram_size: usize,
    pub(super) stop_tokens: Vec<u32>,
    pub(super) suppress_tokens: Vec<u32>,
    /// Those that an answer cannot start with.
    pub(super) begin_suppress_tokens: Vec<u32>,
    /// What the model asks for that markstep lacks.
    pub(super) unsupported: Vec<&'static str>,
}

impl Generation {
    /// Older models have these settings in their `config.json`.
    pub(in crate::models) fn settings_of(documents: &Documents) -> Result<Config> {
        const NAME: &str = "generation_config.json";
        if documents.text(NAME).is_some() { documents.json(NAME) } else { documents.config() }
    }

    /// `end` is the tokenizer's last token, which stops an answer too.
    pub(in crate::models) fn of(documents: &Documents, end: Option<u32>) -> Result<Generation> {
        let settings = Generation::settings_of(documents)?;
        let temperature =
            if settings["do_sample"] == true { settings.number("temperature", 1.0) } else { 0.0 };
        let repetition_penalty = settings.number("repetition_penalty", 1.0);
        if temperature < 0.0 || repetition_penalty <= 0.0 {
            return refuse("its temperature must be at least 0, and its repetition_penalty above 0");
        }
        let sampler = Sampler::new().temperature(temperature).top_k(settings.number("top_k", TOP_K) as usize);
        let mut stop_tokens = token_ids(&settings["eos_token_id"]);
        if stop_tokens.is_empty() {
            stop_tokens = token_ids(&documents.config()?["eos_token_id"]);
        }
        stop_tokens.extend(end);
        stop_tokens.sort_unstable();
        stop_tokens.dedup();
        let is_asked_for =
            |&(key, off): &(&str, f64)| !settings[key].is_null() && settings[key].as_f64() != Some(off);
        Ok(Generation {
            unsupported: UNSUPPORTED.into_iter().filter(is_asked_for).map(|(key, _)| key).collect(),
            max_new_tokens: settings.size_or("max_new_tokens", MAX_NEW_TOKENS)?,
            min_new_tokens: settings.number("min_new_tokens", 0.0) as usize,
            sampler: sampler.top_p(settings.probability("top_p", 1.0)?),
            beams: settings.size_or("num_beams", 1)?,
            length_penalty: settings.number("length_penalty", 1.0),
            stops_early: settings["early_stopping"] == true,
            repetition_penalty,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            no_repeat_ngram_size: settings.number("no_repeat_ngram_size", 0.0) as usize,
            stop_tokens,
            suppress_tokens: token_ids(&settings["suppress_tokens"]),
            begin_suppress_tokens: token_ids(&settings["begin_suppress_tokens"]),
        })
    }

    /// The most tokens of an answer; 512 unless the model says otherwise. An answer also ends when the model's context is full.
    pub fn max_new_tokens(self, max_new_tokens: usize) -> Generation {
        Generation { max_new_tokens, ..self }
    }

    /// No token stops an answer before it has so many.
    pub fn min_new_tokens(self, min_new_tokens: usize) -> Generation {
        Generation { min_new_tokens, ..self }
    }

    /// How to draw each token. The draws follow [`seed`](crate::seed).
    pub fn sampler(self, sampler: Sampler) -> Generation {
        Generation { sampler, ..self }
    }

    /// Goes without any setting of the model's that markstep lacks, such as `min_p`. Otherwise generating is an error that names it.
    pub fn ignore_unsupported(self) -> Generation {
        Generation { unsupported: Vec::new(), ..self }
    }

    /// Always takes the likeliest token.
    pub fn greedy(self) -> Generation {
        self.sampler(Sampler::new().temperature(0.0))
    }

    /// With more than one, it searches for the likeliest answer, keeping so many at each step, and draws nothing.
    #[track_caller]
    pub fn beams(self, beams: usize) -> Generation {
        assert!(beams > 0, "Generation: needs at least one beam");
        Generation { beams, ..self }
    }

    /// A beam search divides an answer's log-probability by this power of its length; 1 by default.
    #[track_caller]
    pub fn length_penalty(self, length_penalty: f64) -> Generation {
        assert!(length_penalty.is_finite(), "Generation: the length penalty must be finite");
        Generation { length_penalty, ..self }
    }

    /// Makes each token of the prompt or the answer less likely, by dividing its logit, or multiplying a negative one. 1 does nothing.
    #[track_caller]
    pub fn repetition_penalty(self, repetition_penalty: f64) -> Generation {
        assert!(repetition_penalty > 0.0, "Generation: the repetition penalty must be above 0");
        Generation { repetition_penalty, ..self }
    }

    /// Is taken from the logit of each token that the answer has.
    pub fn presence_penalty(self, presence_penalty: f64) -> Generation {
        Generation { presence_penalty, ..self }
    }

    /// Is taken from a token's logit for each time that the answer has it.
    pub fn frequency_penalty(self, frequency_penalty: f64) -> Generation {
        Generation { frequency_penalty, ..self }
    }

    /// No run of so many tokens comes twice, counting the prompt. 0 allows any.
    pub fn no_repeat_ngram_size(self, no_repeat_ngram_size: usize) -> Generation {
        Generation { no_repeat_ngram_size, ..self }
    }

    /// The tokens that end an answer, in place of the model's own.
    pub fn stop_tokens(self, stop_tokens: Vec<u32>) -> Generation {
        Generation { stop_tokens, ..self }
    }

    /// The tokens that are never chosen, in place of the model's own.
    pub fn suppress_tokens(self, suppress_tokens: Vec<u32>) -> Generation {
        Generation { suppress_tokens, ..self }
    }
}
