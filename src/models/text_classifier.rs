//! A class for each text.

use std::path::Path;

use serde_json::json;

use super::documents::Documents;
use super::labels::Labels;
use super::networks::bert::{Bert, Family};
use super::published::{self, Parts, WeightFile, renamed};
use super::{Prediction, Source, Tokenizer, Tokens, refuse, sentence_files};
use crate::checkpoint::Weights;
use crate::module;
use crate::nn::{Dropout, Linear, Setting};
use crate::tensor::Tensor;
use crate::types::Result;

module! {
    /// BERT, RoBERTa, XLM-RoBERTa or DistilBERT, with a head that classifies a text or a pair of texts.
    ///
    /// ```no_run
    /// # use markstep::models::TextClassifier;
    /// let classifier = TextClassifier::load("distilbert/distilbert-base-uncased-finetuned-sst-2-english")?;
    /// assert_eq!(classifier.classify(&["What a fine film."])?[0].label, "POSITIVE");
    /// # Ok::<(), markstep::Error>(())
    /// ```
    #[derive(Clone, Debug)]
    pub struct TextClassifier {
        encoder: Bert,
        pooler: Linear,
        dropout: Dropout,
        classifier: Linear,
        labels: Setting<Labels>,
        tokenizer: Setting<Tokenizer>,
        documents: Setting<Documents>,
    }
}

fn head_parts(family: Family) -> &'static Parts {
    match family {
        Family::Bert => &[("encoder", "bert"), ("pooler", "bert.pooler.dense")],
        Family::DistilBert => &[("encoder", "distilbert"), ("pooler", "pre_classifier")],
        Family::Roberta | Family::XlmRoberta => {
            &[("encoder", "roberta"), ("pooler", "classifier.dense"), ("classifier", "classifier.out_proj")]
        }
    }
}

impl TextClassifier {
    /// One that has been trained to classify, from a name on the hub or a folder.
    pub fn load(source: impl Into<Source>) -> Result<TextClassifier> {
        source.into().load(|documents, weights| TextClassifier::build(documents, weights, false))
    }

    /// Any such encoder, to fine-tune on these classes. Its head is new and random, unless it has these labels already.
    pub fn load_with_labels(source: impl Into<Source>, labels: &[impl AsRef<str>]) -> Result<TextClassifier> {
        source.into().load(|mut documents, weights| {
            let has_head = weights.names().any(|name| name.starts_with("classifier."));
            let needs_head = Labels::replace(&mut documents, labels)? || !has_head;
            TextClassifier::build(documents, weights, needs_head)
        })
    }

    fn build(mut documents: Documents, weights: Weights, needs_head: bool) -> Result<TextClassifier> {
        let config = documents.config()?;
        let encoder = Bert::new(&config)?;
        let labels = Labels::of(&config)?;
        let dropout = match *encoder.family {
            Family::DistilBert => config.probability("seq_classif_dropout", 0.2)?,
            _ => config.probability("classifier_dropout", encoder.dropout.p)?,
        };
        let class = format!("{}ForSequenceClassification", encoder.family.class_prefix());
        documents.change_config(json!({ "architectures": [class] }))?;
        // These would say that it is a sentence encoder.
        for name in sentence_files::ALL {
            documents.remove(name);
        }
        let mut model = TextClassifier {
            pooler: Linear::new(encoder.width(), encoder.width()),
            dropout: Dropout::new(dropout),
            classifier: labels.head(encoder.width()),
            labels: Setting(labels),
            tokenizer: Setting(Tokenizer::new(&documents, Some(encoder.max_len()))?),
            documents: Setting(documents),
            encoder,
        };
        let file = WeightFile::new(weights);
        let naming = model.naming();
        if !needs_head && !file.contains(&naming("classifier.weight")) {
            return refuse("it has no head that classifies; give it one with load_with_labels");
        }
        let is_new = |name: &str| {
            name.starts_with("classifier.") || (name.starts_with("pooler.") && !file.contains(&naming(name)))
        };
        file.fill(&mut model, |name| (!(needs_head && is_new(name))).then(|| naming(name)))?;
        Ok(model)
    }

    /// Writes a folder that `transformers` and [`load`](TextClassifier::load) read.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        published::save(folder.as_ref(), &self.documents, published::tensors(self, self.naming()))
    }

    fn naming(&self) -> impl Fn(&str) -> String + use<> {
        let parts = self.encoder.family.parts(head_parts(*self.encoder.family));
        move |name| renamed(name, &parts)
    }

    /// Its tokenizer, which cuts a text to the most tokens that the model takes.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The name of each class.
    pub fn labels(&self) -> &[String] {
        &self.labels.names
    }

    /// `[texts, classes]`, for any number of texts. It has no gradient.
    #[track_caller]
    pub fn probabilities(&self, texts: &[impl AsRef<str>]) -> Result<Tensor> {
        self.tokenizer
            .in_batches(texts, self.labels().len(), |tokens| self.labels.probabilities(&self.forward(tokens)))
    }

    /// The likeliest class of each text.
    #[track_caller]
    pub fn classify(&self, texts: &[impl AsRef<str>]) -> Result<Vec<Prediction>> {
        let ranked = self.labels.ranked(&self.probabilities(texts)?)?;
        Ok(ranked.into_iter().map(|mut classes| classes.swap_remove(0)).collect())
    }

    /// The `[batch, classes]` logits.
    #[track_caller]
    pub fn forward(&self, tokens: &Tokens) -> Tensor {
        let first = self.encoder.forward_first(tokens);
        let pooled = match *self.encoder.family {
            Family::Bert => self.pooler.forward(&first).tanh(),
            Family::DistilBert => self.pooler.forward(&first).relu(),
            Family::Roberta | Family::XlmRoberta => self.pooler.forward(&self.dropout.forward(&first)).tanh(),
        };
        self.classifier.forward(&self.dropout.forward(&pooled))
    }
}
