//! The small files beside a model's weights. They are kept as they came, so that a saved model has them too.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{ErrorKind, Write};
use std::ops::Index;
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

use super::{refuse, sentence_files};
use crate::checkpoint::replace::replace;
use crate::checkpoint::text::decoded;
use crate::types::{Error, Result};

pub const CONFIG: &str = "config.json";

pub const NAMES: [&str; 14] = [
    CONFIG,
    "generation_config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "normalizer.json",
    "vocab.txt",
    "chat_template.jinja",
    sentence_files::MODULES,
    sentence_files::POOLING,
    sentence_files::INPUT_SETTINGS,
    sentence_files::PROMPT_SETTINGS,
];

/// No product of two sizes overflows.
const MAX_SIZE: usize = 1 << 21;
/// For numbers of layers, heads and mel bins, which are built one by one or multiply a product of two sizes.
const MAX_SMALL_SIZE: usize = 1 << 10;

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Documents(BTreeMap<&'static str, Arc<str>>);

impl Documents {
    pub fn read(folder: &Path) -> Result<Documents> {
        let mut documents = Documents::default();
        for name in NAMES {
            let bytes = match std::fs::read(folder.join(name)) {
                Ok(bytes) => bytes,
                Err(cause) if cause.kind() == ErrorKind::NotFound => continue,
                Err(cause) => return refuse(format!("cannot read its {name}: {cause}")),
            };
            let text = decoded(&bytes).or_else(|why| refuse(format!("cannot read its {name}: {why}")))?;
            documents.0.insert(name, text.replace("\r\n", "\n").into());
        }
        documents.require(CONFIG)?;
        Ok(documents)
    }

    /// Refuses a folder in which these and their weights would spoil another model, or be spoilt by what it leaves.
    pub fn check_destination(&self, folder: &Path) -> Result<()> {
        let is_in_cache = folder.canonicalize().is_ok_and(|folder| {
            let mut above = folder.iter().rev().skip(1).map(|part| part.to_string_lossy());
            above.next().is_some_and(|part| part == "snapshots")
                && above.next().is_some_and(|part| part.starts_with("models--"))
        });
        if is_in_cache {
            return Err(Error::in_file(folder, "it is part of the hub's cache; save to another folder"));
        }
        match NAMES.iter().find(|name| !self.0.contains_key(*name) && folder.join(name).exists()) {
            Some(name) => Err(Error::in_file(
                folder,
                format!("it has the {name} of another model; remove that, or save to another folder"),
            )),
            None => Ok(()),
        }
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        for (name, text) in &self.0 {
            let path = folder.join(name);
            replace(&path, |mut file| file.write_all(text.as_bytes()))
                .map_err(|cause| Error::in_file(&path, format!("cannot write it: {cause}")))?;
        }
        Ok(())
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|text| &**text)
    }

    pub fn require(&self, name: &str) -> Result<&str> {
        self.text(name).ok_or_else(|| Error::Model(format!("it has no {name}")))
    }

    /// A file that is not there has no keys.
    pub fn json(&self, name: &'static str) -> Result<Config> {
        let json = serde_json::from_str(self.text(name).unwrap_or("{}"));
        json.map(|json| Config { name, json })
            .or_else(|cause| refuse(format!("its {name} is not valid JSON: {cause}")))
    }

    pub fn config(&self) -> Result<Config> {
        self.json(CONFIG)
    }

    pub fn set(&mut self, name: &'static str, json: &Value) {
        self.0.insert(name, json.to_string().into());
    }

    pub fn remove(&mut self, name: &str) {
        self.0.remove(name);
    }

    /// Gives `config.json` the keys of `changes`, and takes away those that are null there.
    pub fn change_config(&mut self, changes: Value) -> Result<()> {
        let (Value::Object(mut config), Value::Object(changes)) = (self.config()?.json, changes) else {
            return refuse("its config.json is not an object");
        };
        for (key, value) in changes {
            if value.is_null() {
                config.remove(&key);
            } else {
                config.insert(key, value);
            }
        }
        self.0.insert(CONFIG, format!("{:#}\n", Value::Object(config)).into());
        Ok(())
    }
}

impl fmt::Debug for Documents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.keys()).finish()
    }
}

/// A JSON file, whose errors name it.
pub struct Config {
    name: &'static str,
    pub json: Value,
}

impl Index<&str> for Config {
    type Output = Value;

    fn index(&self, key: &str) -> &Value {
        &self.json[key]
    }
}

impl Config {
    pub fn size(&self, key: &str) -> Result<usize> {
        self.bounded(key, &self[key], MAX_SIZE)
    }

    pub fn size_or(&self, key: &str, default: usize) -> Result<usize> {
        if self[key].is_null() { Ok(default) } else { self.size(key) }
    }

    pub fn small_size(&self, key: &str) -> Result<usize> {
        self.bounded(key, &self[key], MAX_SMALL_SIZE)
    }

    pub fn sizes(&self, key: &str) -> Result<Vec<usize>> {
        list(&self[key]).iter().map(|value| self.bounded(key, value, MAX_SIZE)).collect()
    }

    pub fn small_sizes(&self, key: &str) -> Result<Vec<usize>> {
        list(&self[key]).iter().map(|value| self.bounded(key, value, MAX_SMALL_SIZE)).collect()
    }

    /// `value` is that of `key`, or a part of it.
    pub fn bounded(&self, key: &str, value: &Value, most: usize) -> Result<usize> {
        match value.as_u64().filter(|size| (1..=most as u64).contains(size)) {
            Some(size) => Ok(size as usize),
            None if value.is_null() => refuse(format!("its {} has no {key}", self.name)),
            None => {
                refuse(format!("the {key} of its {} must be from 1 to {most}, and is {value}", self.name))
            }
        }
    }

    pub fn number(&self, key: &str, default: f64) -> f64 {
        self[key].as_f64().unwrap_or(default)
    }

    pub fn probability(&self, key: &str, default: f64) -> Result<f64> {
        match self.number(key, default) {
            p @ 0.0..=1.0 => Ok(p),
            p => refuse(format!("the {key} of its {} must be from 0 to 1, and is {p}", self.name)),
        }
    }

    /// Refuses a setting that markstep does not have. The first of `known` is the default.
    pub fn one_of<'a>(&self, key: &str, known: &[&'a str]) -> Result<&'a str> {
        match known.iter().find(|&&name| self[key].is_null() || self[key] == name) {
            Some(name) => Ok(name),
            None => refuse(format!(
                "the {key} of its {} is {}, and this takes {}",
                self.name,
                self[key],
                known.join(", ")
            )),
        }
    }

    pub fn model_type<'a>(&self, known: &[&'a str]) -> Result<&'a str> {
        if self["model_type"].is_null() {
            return refuse(format!("its {} has no model_type", self.name));
        }
        self.one_of("model_type", known)
    }

    /// Refuses a flag that changes the model in a way that markstep does not have.
    pub fn require_flag(&self, key: &str, expected: bool) -> Result<()> {
        if self[key] == !expected {
            refuse(format!("its {} has {key}: {}, which is not supported", self.name, !expected))
        } else {
            Ok(())
        }
    }
}

/// A value that is not a list is one of itself.
pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

pub fn token_ids(value: &Value) -> Vec<u32> {
    list(value).iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
}
