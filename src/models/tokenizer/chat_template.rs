//! The Jinja template with which a model writes out a conversation.

use minijinja::{Environment, ErrorKind};
use serde_json::{Value, json};

use crate::models::documents::{Config, Documents, list};
use crate::models::refuse;
use crate::types::Result;

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// Usually `system`, `user` or `assistant`.
    pub role: String,
    /// What was said.
    pub content: String,
}

impl Message {
    /// A turn of this role.
    pub fn new(role: &str, content: &str) -> Message {
        Message { role: role.into(), content: content.into() }
    }
}

pub struct ChatTemplate {
    source: Option<String>,
    /// The special tokens, by the names that a template has for them.
    marks: Value,
}

impl ChatTemplate {
    pub fn new(documents: &Documents, settings: &Config) -> ChatTemplate {
        let given = &settings["chat_template"];
        let default = || list(given).iter().find(|named| named["name"] == "default")?["template"].as_str();
        let source = documents.text("chat_template.jinja").or(given.as_str()).or_else(default);
        let mark = |key| Some((key, settings[key].get("content").unwrap_or(&settings[key]).as_str()?));
        let marks =
            ["bos_token", "eos_token", "pad_token", "unk_token"].into_iter().filter_map(mark).collect();
        ChatTemplate { source: source.map(String::from), marks }
    }

    pub fn end_token(&self) -> Option<&str> {
        self.marks["eos_token"].as_str()
    }

    pub fn render(&self, messages: &[Message], given: &[(&str, Value)]) -> Result<String> {
        let Some(source) = &self.source else {
            return refuse("the model has no chat template, so it can only continue a text");
        };
        let mut jinja = Environment::new();
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |message: String| {
            Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        let mut variables = self.marks.clone();
        variables["tools"] = Value::Null;
        variables["documents"] = Value::Null;
        variables["add_generation_prompt"] = true.into();
        for (name, value) in given {
            variables[*name] = value.clone();
        }
        variables["messages"] =
            messages.iter().map(|it| json!({ "role": it.role, "content": it.content })).collect();
        jinja
            .render_str(source, variables)
            .or_else(|cause| refuse(format!("the model's chat template failed: {cause}")))
    }
}
