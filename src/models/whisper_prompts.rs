//! The tokens that tell Whisper its language and its task.

use std::ops::Range;

use super::documents::{Documents, list};
use super::generation::Decoder;
use super::whisper_languages;
use super::{Generation, Tokenizer, refuse};
use crate::tensor::Tensor;
use crate::types::{Error, Result};

/// A model of English alone has one token fewer.
const MULTILINGUAL_VOCABULARY: usize = 51_865;

#[derive(Clone, Debug, PartialEq)]
pub struct Prompts {
    start: u32,
    /// The tokens of the languages, and that of the task. A model of English alone is told neither.
    choices: Option<(Range<u32>, u32)>,
    no_timestamps: u32,
    pub end: u32,
    /// The one that the model was published for.
    pub language: Option<String>,
}

/// `fr` for `<|fr|>`.
fn without_brackets(token: &str) -> String {
    token.trim_matches(['<', '|', '>']).into()
}

impl Prompts {
    pub fn of(documents: &Documents, tokenizer: &Tokenizer) -> Result<Prompts> {
        let token = |name: &str| {
            tokenizer
                .token_id(&format!("<|{name}|>"))
                .ok_or_else(|| Error::Model(format!("it has no token <|{name}|>")))
        };
        let settings = Generation::settings_of(documents)?;
        // Older models give the tokens of their prompt by position.
        let forced = |position: u32| {
            let pair = list(&settings["forced_decoder_ids"]).iter().find(|pair| pair[0] == position)?;
            tokenizer.token_text(pair[1].as_u64()?.try_into().ok()?)
        };
        let setting = |key: &str, position| {
            let text = settings[key].as_str().map(String::from).or_else(|| forced(position))?;
            Some(without_brackets(&text))
        };
        let start = token("startoftranscript")?;
        let mut prompts = Prompts {
            start,
            choices: None,
            no_timestamps: token("notimestamps")?,
            end: token("endoftext")?,
            language: None,
        };
        let has_room = documents.config()?.size("vocab_size")? >= MULTILINGUAL_VOCABULARY;
        if settings["is_multilingual"].as_bool().unwrap_or(has_room) {
            let task = if setting("task", 2).is_some_and(|task| task == "translate") {
                "translate"
            } else {
                "transcribe"
            };
            prompts.choices = Some((start + 1..token("translate")?, token(task)?));
            prompts.language = setting("language", 1);
        }
        Ok(prompts)
    }

    pub fn in_language(&self, name_or_code: &str, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        let code = whisper_languages::code_of(name_or_code).unwrap_or(name_or_code);
        match (&self.choices, tokenizer.token_id(&format!("<|{code}|>"))) {
            (Some((languages, task)), Some(language)) if languages.contains(&language) => {
                Ok(vec![self.start, language, *task, self.no_timestamps])
            }
            (None, _) if code == "en" => Ok(vec![self.start, self.no_timestamps]),
            _ => refuse(format!(
                "the model does not know the language {name_or_code:?}; give transcribe_with or target one of these codes: {}",
                self.codes(tokenizer).join(", ")
            )),
        }
    }

    /// Those of the model's languages, in alphabetical order.
    fn codes(&self, tokenizer: &Tokenizer) -> Vec<String> {
        let Some((languages, _)) = &self.choices else { return vec!["en".into()] };
        let tokens = languages.clone().filter_map(|id| tokenizer.token_text(id));
        let mut codes = Vec::from_iter(tokens.map(|token| without_brackets(&token)));
        codes.sort();
        codes
    }

    pub fn in_likeliest_language(&self, listener: &dyn Decoder) -> Result<Vec<u32>> {
        let Some((languages, task)) = &self.choices else { return Ok(vec![self.start, self.no_timestamps]) };
        let logits = listener.logits(&listener.read(&Tensor::new([[self.start]]))).to_vec::<f32>()?;
        let scores = languages.clone().zip(logits.into_iter().skip(languages.start as usize));
        match scores.max_by(|a, b| a.1.total_cmp(&b.1)) {
            Some((language, _)) => Ok(vec![self.start, language, *task, self.no_timestamps]),
            None => refuse("the model has no token for any language"),
        }
    }
}
