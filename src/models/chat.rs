//! A conversation with a language model.

use super::generation::Session;
use super::{Generation, LanguageModel, Message};
use crate::types::Result;

/// A conversation. It keeps the model's cache, so a turn costs only its own tokens.
pub struct Chat<'a> {
    model: &'a LanguageModel,
    session: Session<'a>,
    options: Generation,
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
            messages: Vec::new(),
        }
    }
}

impl Chat<'_> {
    /// Adds a message that tells the model how to behave.
    pub fn system(mut self, text: &str) -> Self {
        self.messages.push(Message::new("system", text));
        self
    }

    /// Answers with these settings.
    pub fn options(self, options: Generation) -> Self {
        Chat { options, ..self }
    }

    /// The model's answer. After an error, the conversation is as it was.
    pub fn say(&mut self, text: &str) -> Result<String> {
        self.stream(text, |_| true)
    }

    /// As [`say`](Chat::say). `each` is given every piece of the answer as it comes, and ends it by returning false.
    pub fn stream(&mut self, text: &str, each: impl FnMut(&str) -> bool) -> Result<String> {
        let mut messages = self.messages.clone();
        messages.push(Message::new("user", text));
        let prompt = self.model.tokenizer().encode_chat(&messages)?;
        let answer = self.model.stream_in(&mut self.session, prompt, &self.options, each)?;
        messages.push(Message::new("assistant", &answer));
        self.messages = messages;
        Ok(answer)
    }
}
