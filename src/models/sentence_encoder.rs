//! A vector for each text.

use std::path::Path;

use serde_json::json;

use super::documents::{Documents, list};
use super::networks::bert::Bert;
use super::published::{self, WeightFile, renamed};
use super::sentence_files::{INPUT_SETTINGS, MODULES, POOLING, PROMPT_SETTINGS};
use super::{Source, Tokenizer, Tokens, refuse};
use crate::module;
use crate::nn::{Frozen, Linear, Setting};
use crate::tensor::{Keep, Tensor, lit};
use crate::types::Result;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Pooling {
    Mean,
    First,
    Max,
}

module! {
    /// BERT, RoBERTa, XLM-RoBERTa or DistilBERT, which gives a vector for each text. It pools and normalises as the files of
    /// `sentence-transformers` say, and without those takes the mean of the tokens.
    ///
    /// ```no_run
    /// # use markstep::models::SentenceEncoder;
    /// let encoder = SentenceEncoder::load("sentence-transformers/all-MiniLM-L6-v2")?;
    /// let vectors = encoder.embed(&["A cat sat.", "A kitten rested.", "Prices rose."])?;
    /// println!("{}", vectors.matmul(&vectors.t()));
    /// # Ok::<(), markstep::Error>(())
    /// ```
    #[derive(Clone, Debug)]
    pub struct SentenceEncoder {
        encoder: Bert,
        /// It is not used, but `transformers` expects it back.
        pooler: Frozen<Option<Linear>>,
        pooling: Setting<Pooling>,
        normalizes: bool,
        tokenizer: Setting<Tokenizer>,
        documents: Setting<Documents>,
    }
}

impl SentenceEncoder {
    /// From a name on the hub or a folder.
    pub fn load(source: impl Into<Source>) -> Result<SentenceEncoder> {
        source.into().sure_of(MODULES).load(|mut documents, weights| {
            let encoder = Bert::new(&documents.config()?)?;
            let file = WeightFile::new(weights);
            let limit = documents.json(INPUT_SETTINGS)?.size_or("max_seq_length", usize::MAX)?;
            if documents.json(PROMPT_SETTINGS)?["default_prompt_name"].is_string() {
                return refuse("it has a default_prompt_name, which is not supported");
            }
            documents.change_config(
                json!({ "architectures": [format!("{}Model", encoder.family.class_prefix())] }),
            )?;
            let mut model = SentenceEncoder {
                pooler: Frozen(
                    file.contains("pooler.dense.weight")
                        .then(|| Linear::new(encoder.width(), encoder.width())),
                ),
                pooling: Setting(pooling(&documents)?),
                normalizes: normalizes(&documents)?,
                tokenizer: Setting(Tokenizer::new(&documents, Some(limit.min(encoder.max_len())))?),
                documents: Setting(documents),
                encoder,
            };
            let naming = model.naming();
            file.fill(&mut model, |name| Some(naming(name)))?;
            Ok(model)
        })
    }

    /// Writes a folder that `transformers`, `sentence-transformers` and [`load`](SentenceEncoder::load) read.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        published::save(folder.as_ref(), &self.documents, published::tensors(self, self.naming()))
    }

    fn naming(&self) -> impl Fn(&str) -> String + use<> {
        let parts = self.encoder.family.parts(&[("encoder", ""), ("pooler", "pooler.dense")]);
        move |name| renamed(name, &parts)
    }

    /// Its tokenizer, which cuts a text to the most tokens that the model takes.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// `[texts, width]`, for any number of texts. It has no gradient.
    #[track_caller]
    pub fn embed(&self, texts: &[impl AsRef<str>]) -> Result<Tensor> {
        self.tokenizer.in_batches(texts, self.encoder.width(), |tokens| self.forward(tokens))
    }

    /// `[batch, width]`, to train with.
    #[track_caller]
    pub fn forward(&self, tokens: &Tokens) -> Tensor {
        let mask = tokens.mask.unsqueeze(-1);
        let pooled = match *self.pooling {
            Pooling::Mean => mask.if_else(self.states(tokens), lit(0)).sum(1) / mask.sum(1).maximum(lit(1)),
            Pooling::First => self.encoder.forward_first(tokens),
            Pooling::Max => mask.if_else(self.states(tokens), lit(f64::NEG_INFINITY)).max(1),
        };
        if self.normalizes { &pooled / pooled.norm(Keep(-1)).clamp_min(lit(1e-12)) } else { pooled }
    }

    /// The last layer's `[batch, length, width]`, for a head of your own.
    #[track_caller]
    pub fn states(&self, tokens: &Tokens) -> Tensor {
        self.encoder.forward(tokens)
    }
}

fn pooling(documents: &Documents) -> Result<Pooling> {
    let settings = documents.json(POOLING)?;
    // Older files have a flag for each mode.
    let flags = settings.json.as_object().into_iter().flatten().filter(|(_, is_on)| **is_on == true);
    let flagged = flags.filter_map(|(key, _)| key.strip_prefix("pooling_mode_"));
    let named = list(&settings["pooling_mode"]).iter().filter_map(|mode| mode.as_str());
    match Vec::from_iter(flagged.chain(named))[..] {
        [] | ["mean" | "mean_tokens"] => Ok(Pooling::Mean),
        ["cls" | "cls_token"] => Ok(Pooling::First),
        ["max" | "max_tokens"] => Ok(Pooling::Max),
        ref modes => {
            refuse(format!("it pools by {}, and this takes one of mean, cls and max", modes.join(" and ")))
        }
    }
}

fn normalizes(documents: &Documents) -> Result<bool> {
    let modules = documents.json(MODULES)?;
    let mut normalizes = false;
    for module in modules.json.as_array().into_iter().flatten() {
        match module["type"].as_str().and_then(|path| path.rsplit('.').next()) {
            Some("Transformer") => {}
            Some("Pooling") => _ = documents.require(POOLING)?,
            Some("Normalize") => normalizes = true,
            _ => return refuse(format!("its module {} is not supported", module["type"])),
        }
    }
    Ok(normalizes)
}
