//! Between text and tokens.

pub(super) mod added_token;
mod chat_template;
mod word_piece;

use std::fmt;
use std::sync::Arc;

use chat_template::ChatTemplate;
pub use chat_template::Message;
use serde_json::{Value, json};
use tokenizers::normalizers::{Lowercase, Sequence};
use tokenizers::{EncodeInput, Encoding, TruncationParams};

use super::documents::{Config, Documents};
use super::{refuse, sentence_files};
use crate::module;
use crate::tensor::Tensor;
use crate::types::{Error, Result};

/// The rows that [`Tokenizer::in_batches`] runs together.
const BATCH: usize = 32;

module! {
    /// A batch of texts, each padded at its end to the longest. Every tensor is `[batch, length]`.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Tokens {
        /// The tokens, as `i64`s.
        pub ids: Tensor,
        /// False at the padding.
        pub mask: Tensor,
        /// For a pair of texts, which of them each token is of.
        pub segments: Tensor,
    }
}

/// A model's tokenizer and its chat template. It is cheap to clone.
#[derive(Clone)]
pub struct Tokenizer {
    inner: Arc<tokenizers::Tokenizer>,
    template: Arc<ChatTemplate>,
}

fn failed(cause: impl fmt::Display) -> Error {
    Error::Model(format!("the tokenizer failed: {cause}"))
}

fn is_of_llama(settings: &Config) -> bool {
    settings["tokenizer_class"].as_str().is_some_and(|class| class.starts_with("LlamaTokenizer"))
        && settings["legacy"] != true
}

/// An older `tokenizer.json` of Llama's puts a space after every special token. `transformers` corrects it to one at the start.
fn with_one_leading_space(text: &str) -> String {
    match serde_json::from_str::<Value>(text) {
        Ok(mut json) if json["normalizer"]["normalizers"][0]["type"] == "Prepend" => {
            json["normalizer"] = Value::Null;
            json["pre_tokenizer"] =
                json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false });
            json.to_string()
        }
        _ => text.into(),
    }
}

impl Tokenizer {
    /// With a `limit`, it cuts longer texts to so many tokens.
    pub(super) fn new(documents: &Documents, limit: Option<usize>) -> Result<Tokenizer> {
        let settings = documents.json("tokenizer_config.json")?;
        let mut inner: tokenizers::Tokenizer =
            match (documents.text("tokenizer.json"), documents.text("vocab.txt")) {
                (None, Some(vocabulary)) => {
                    word_piece::description(vocabulary, &settings)?.to_string().parse()
                }
                (Some(text), _) if is_of_llama(&settings) => with_one_leading_space(text).parse(),
                _ => documents.require("tokenizer.json")?.parse(),
            }
            .or_else(|cause| refuse(format!("its tokenizer.json cannot be read: {cause}")))?;
        if documents.json(sentence_files::INPUT_SETTINGS)?["do_lower_case"] == true {
            let steps = [Lowercase.into()].into_iter().chain(inner.get_normalizer().cloned()).collect();
            inner.with_normalizer(Some(Sequence::new(steps)));
        }
        let marks = inner
            .get_post_processor()
            .map_or(0, |marker| tokenizers::PostProcessor::added_tokens(marker, true));
        if limit.is_some_and(|limit| limit <= marks) {
            return refuse("its longest input leaves no room for text");
        }
        let truncation =
            limit.map(|max_length| TruncationParams { max_length, ..TruncationParams::default() });
        inner.with_padding(None).with_truncation(truncation).map_err(failed)?;
        Ok(Tokenizer { inner: Arc::new(inner), template: Arc::new(ChatTemplate::new(documents, &settings)) })
    }

    /// The most tokens that it leaves a text, if it cuts any.
    pub fn max_len(&self) -> Option<usize> {
        self.inner.get_truncation().map(|truncation| truncation.max_length)
    }

    /// The tokens of a text, with those that the model expects around it.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, true).map_err(failed)?.get_ids().into())
    }

    /// With nothing around it.
    pub(super) fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, false).map_err(failed)?.get_ids().into())
    }

    /// As [`encode`](Tokenizer::encode), for a batch. An encoder's tokenizer cuts each text to the most tokens that the model takes.
    pub fn encode_batch(&self, texts: &[impl AsRef<str>]) -> Result<Tokens> {
        self.padded(texts.iter().map(|text| text.as_ref().into()))
    }

    /// For a model that compares two texts, such as a question and a passage.
    pub fn encode_pairs(&self, pairs: &[(impl AsRef<str>, impl AsRef<str>)]) -> Result<Tokens> {
        self.padded(pairs.iter().map(|(first, second)| (first.as_ref(), second.as_ref()).into()))
    }

    fn padded<'a>(&self, inputs: impl Iterator<Item = EncodeInput<'a>>) -> Result<Tokens> {
        let encodings = inputs
            .map(|input| self.inner.encode_fast(input, true).map_err(failed))
            .collect::<Result<Vec<_>>>()?;
        let Some(longest) = encodings.iter().map(Encoding::len).max() else {
            return refuse("a batch needs at least one text");
        };
        let or_zero = |row: &[u32], at: usize| row.get(at).map_or(0, |&number| i64::from(number));
        let mut ids = Vec::new();
        let mut mask = Vec::new();
        let mut segments = Vec::new();
        for text in &encodings {
            ids.extend((0..longest).map(|at| or_zero(text.get_ids(), at)));
            mask.extend((0..longest).map(|at| at < text.len()));
            segments.extend((0..longest).map(|at| or_zero(text.get_type_ids(), at)));
        }
        let shape = [encodings.len(), longest];
        Ok(Tokens {
            ids: Tensor::from_slice(&ids, shape),
            mask: Tensor::from_slice(&mask, shape),
            segments: Tensor::from_slice(&segments, shape),
        })
    }

    /// The tokens of a conversation by the model's chat template, up to where the next answer starts.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.encode_chat_with(messages, &[])
    }

    /// As [`encode_chat`](Tokenizer::encode_chat), with variables for the template, such as `("enable_thinking", false.into())`.
    pub fn encode_chat_with(&self, messages: &[Message], variables: &[(&str, Value)]) -> Result<Vec<u32>> {
        self.encode_bare(&self.template.render(messages, variables)?)
    }

    /// The text of some tokens, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, true).map_err(failed)
    }

    /// The number of the token that has this text.
    pub fn token_id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// The text of the token that has this number.
    pub fn token_text(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    /// The token that the settings name as a text's last.
    pub(super) fn end_token(&self) -> Option<u32> {
        self.token_id(self.template.end_token()?)
    }

    /// Takes the tokens after `prompt` one by one, and gives the text that each completes. A token's text may depend on those before it.
    pub(super) fn decoder_after(
        &self,
        prompt: &[u32],
    ) -> Result<impl FnMut(u32) -> Result<String> + use<'_>> {
        let mut stream = self.inner.decode_stream(true);
        let mut decode = move |token| Ok(stream.step(token).map_err(failed)?.unwrap_or_default());
        for &token in prompt {
            decode(token)?;
        }
        Ok(decode)
    }

    /// `[texts, width]`, from what `forward` gives for a few at a time. Those are of about one length, so that little is padding.
    #[track_caller]
    pub(super) fn in_batches(
        &self,
        texts: &[impl AsRef<str>],
        width: usize,
        forward: impl Fn(&Tokens) -> Tensor,
    ) -> Result<Tensor> {
        let mut order = Vec::from_iter(0..texts.len());
        order.sort_by_key(|&row| texts[row].as_ref().len());
        let mut results = vec![0f32; texts.len() * width];
        for rows in order.chunks(BATCH) {
            let tokens = self.encode_batch(&Vec::from_iter(rows.iter().map(|&row| texts[row].as_ref())))?;
            let batch = forward(&tokens).to_vec::<f32>()?;
            for (&row, result) in rows.iter().zip(batch.chunks(width)) {
                results[row * width..][..width].copy_from_slice(result);
            }
        }
        Ok(Tensor::from_slice(&results, [texts.len(), width]))
    }
}

/// Only clones are equal.
impl PartialEq for Tokenizer {
    fn eq(&self, other: &Tokenizer) -> bool {
        Arc::ptr_eq(&self.inner, &other.inner)
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").finish_non_exhaustive()
    }
}
