//! A classifier's classes, and what it makes of an input.

use serde_json::{Value, json};

use super::documents::{Config, Documents};
use super::refuse;
use crate::nn::{Linear, init};
use crate::tensor::Tensor;
use crate::types::Result;

/// One class, and how likely it is.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Prediction {
    /// Its position among the logits.
    pub class: usize,
    /// Its name.
    pub label: String,
    /// By a softmax or, if the classes do not exclude each other or there is only one, a sigmoid.
    pub probability: f32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Labels {
    pub names: Vec<String>,
    are_exclusive: bool,
}

impl Labels {
    pub fn of(config: &Config) -> Result<Labels> {
        let count = match config["id2label"].as_object() {
            Some(names) if !names.is_empty() => names.len(),
            _ => config.size_or("num_classes", config.size_or("num_labels", 2)?)?,
        };
        let name = |class: usize| {
            let given =
                config["id2label"][class.to_string()].as_str().or(config["label_names"][class].as_str());
            given.map_or(format!("LABEL_{class}"), String::from)
        };
        let are_exclusive = count > 1 && config["problem_type"] != "multi_label_classification";
        Ok(Labels { names: (0..count).map(name).collect(), are_exclusive })
    }

    /// Makes these the classes of `config.json`. Gives whether it had others, so that the model needs a new head.
    pub fn replace(documents: &mut Documents, names: &[impl AsRef<str>]) -> Result<bool> {
        let config = documents.config()?;
        let names = Vec::from_iter(names.iter().map(AsRef::as_ref));
        if names.is_empty() {
            return refuse("a classifier needs at least one label");
        }
        if Labels::of(&config)?.names == names {
            return Ok(false);
        }
        let is_of_timm = config["model_type"].is_null();
        documents.change_config(if is_of_timm {
            json!({ "num_classes": names.len(), "label_names": names })
        } else {
            let by_class: Value = names.iter().enumerate().map(|(class, name)| (class.to_string(), *name)).collect();
            let by_name: Value = names.iter().copied().zip(0..).collect();
            json!({ "id2label": by_class, "label2id": by_name, "num_labels": null, "_num_labels": null, "problem_type": null })
        })?;
        Ok(true)
    }

    /// A last layer for these classes, with the small weights that `transformers` starts one with.
    pub fn head(&self, width: usize) -> Linear {
        let mut head = Linear::new(width, self.names.len());
        head.weight = init::normal(head.weight.shape(), 0.02);
        head.bias = Some(Tensor::zeros(self.names.len()));
        head
    }

    pub fn probabilities(&self, logits: &Tensor) -> Tensor {
        if self.are_exclusive { logits.softmax(-1) } else { logits.sigmoid() }
    }

    /// For each row of `probabilities`, all classes from the likeliest down.
    pub fn ranked(&self, probabilities: &Tensor) -> Result<Vec<Vec<Prediction>>> {
        let rank = |row: &[f32]| {
            let prediction = |(class, label): (usize, &String)| Prediction {
                class,
                label: label.clone(),
                probability: row[class],
            };
            let mut predictions = Vec::from_iter(self.names.iter().enumerate().map(prediction));
            predictions.sort_by(|a, b| b.probability.total_cmp(&a.probability));
            predictions
        };
        Ok(probabilities.to_vec::<f32>()?.chunks(self.names.len()).map(rank).collect())
    }
}
