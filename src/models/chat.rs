//! A conversation with a language model.

use serde_json::Value;

use super::generation::Session;
use super::{Generation, LanguageModel, Message};
use crate::types::Result;

/// A conversation. It keeps the model's cache, so a turn costs only its own tokens.
pub struct Chat<'a> {
    model: &'a LanguageModel,
    session: Session<'a>,
    options: Generation,
    variables: Vec<(&'a str, Value)>,
    /// All that has been said. You may change it, for example to drop old turns.
    pub messages: Vec<Message>,
}

impl LanguageModel {
    /// A new conversation, by the model's chat template and its own settings.
    pub fn chat(&self) -> Chat<'_> {
        Chat {
            model: self,
            session: Session::new(self.decoder()),
            options: self.generation(),
            variables: Vec::new(),
            messages: Vec::new(),
        }
    }
}

impl<'a> Chat<'a> {
    /// Adds a message that tells the model how to behave.
    pub fn system(mut self, text: &str) -> Self {
        self.messages.push(Message::new("system", text));
        self
    }

    /// Answers with these settings.
    pub fn options(self, options: Generation) -> Self {
        Chat { options, ..self }
    }

    /// Sets a variable of the model's chat template. One that the template does not use changes nothing.
    ///
    /// ```no_run
    /// # let model = markstep::models::LanguageModel::load("Qwen/Qwen3-0.6B")?;
    /// let answer = model.chat().variable("enable_thinking", false).say("Why is the sky blue?")?;
    /// # Ok::<(), markstep::Error>(())
    /// ```
    pub fn variable(mut self, name: &'a str, value: impl Into<Value>) -> Self {
        self.variables.push((name, value.into()));
        self
    }

    /// The model's answer. After an error, the conversation is as it was.
    pub fn say(&mut self, text: &str) -> Result<String> {
        self.stream(text, |_| true)
    }

    /// As [`say`](Chat::say). `each` is given every piece of the answer as it comes, and ends it by returning false.
    pub fn stream(&mut self, text: &str, each: impl FnMut(&str) -> bool) -> Result<String> {
        let mut messages = self.messages.clone();
        messages.push(Message::new("user", text));
        let prompt = self.model.tokenizer().encode_chat_with(&messages, &self.variables)?;
        let answer = self.model.stream_in(&mut self.session, prompt, &self.options, each)?;
        messages.push(Message::new("assistant", &answer));
        self.messages = messages;
        Ok(answer)
    }
}
