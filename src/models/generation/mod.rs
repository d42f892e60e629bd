//! Generating tokens, which every decoder shares.

mod beam_search;
mod decoder;
mod options;
mod penalties;
mod sampling;
mod session;

pub use decoder::Decoder;
pub use options::Generation;
use session::Listener;
pub use session::Session;

use super::refuse;
use crate::types::Result;

impl Session<'_> {
    /// The tokens that follow each prompt, without the one that stops them.
    pub fn generate(
        &mut self,
        prompts: &[Vec<u32>],
        options: &Generation,
        listener: Listener,
    ) -> Result<Vec<Vec<u32>>> {
        let Some(longest) = prompts.iter().map(Vec::len).max() else { return Ok(Vec::new()) };
        let context = self.decoder.context();
        let vocabulary = self.decoder.vocabulary();
        if !options.unsupported.is_empty() {
            let names = options.unsupported.join(" and ");
            return refuse(format!(
                "the model asks for {names}, which markstep lacks; see Generation::ignore_unsupported"
            ));
        }
        if prompts.iter().any(Vec::is_empty) {
            return refuse("a prompt is empty");
        }
        if let Some(token) = prompts.iter().flatten().find(|&&token| token as usize >= vocabulary) {
            return refuse(format!("a prompt has the token {token}, and the model has only {vocabulary}"));
        }
        if longest >= context {
            return refuse(format!(
                "a prompt of {longest} tokens leaves no room in the model's context of {context}"
            ));
        }
        let count = options.max_new_tokens.min(context - longest);
        if count == 0 {
            return Ok(vec![Vec::new(); prompts.len()]);
        }
        if options.beams == 1 {
            return sampling::sample(self, prompts, count, options, listener);
        }
        let answers = beam_search::search(self, prompts, count, options)?;
        for (row, answer) in answers.iter().enumerate() {
            for &token in answer {
                if !listener(row, token)? {
                    break;
                }
            }
        }
        Ok(answers)
    }
}
