//! Changes the scores of tokens by what has been said. It runs on the device, so the next step need not wait for this one's token.

use super::Generation;
use super::session::left_padded;
use crate::tensor::{Tensor, lit};
use crate::types::{DType, Type};

pub struct Penalties<'a> {
    options: &'a Generation,
    vocabulary: usize,
    /// `[batch, capacity]` tokens, and -1 where there is none. `None` if no penalty reads them.
    history: Option<Tensor>,
    prompt_len: usize,
    answer_len: usize,
    /// The tokens that are ruled out at present, and a mask of them.
    banned: Option<(Vec<u32>, Tensor)>,
}

impl<'a> Penalties<'a> {
    pub fn new(
        options: &'a Generation,
        vocabulary: usize,
        prompts: &[Vec<u32>],
        capacity: usize,
    ) -> Penalties<'a> {
        let mut rows = left_padded(prompts);
        let prompt_len = rows[0].len();
        for row in &mut rows {
            row.resize(capacity, -1);
        }
        let is_needed =
            options.repetition_penalty != 1.0 || options.counts_tokens() || options.no_repeat_ngram_size > 0;
        let history = is_needed.then(|| Tensor::new(rows));
        Penalties { options, vocabulary, history, prompt_len, answer_len: 0, banned: None }
    }

    /// `scores` is `[batch, vocabulary]`.
    pub fn apply(&mut self, scores: &Tensor) -> Tensor {
        let options = self.options;
        let mut scores = scores.clone();
        if let Some(history) = &self.history {
            if options.repetition_penalty != 1.0 {
                let penalty = options.repetition_penalty;
                let lowered = scores.lt(lit(0)).if_else(&scores * penalty, &scores / penalty);
                scores = self.counts(history).gt(lit(0)).if_else(lowered, scores);
            }
            if options.counts_tokens() {
                let is_answer = Tensor::arange(history.size(1)).ge(self.prompt_len);
                let counts = self.counts(&is_answer.if_else(history, lit(-1)));
                scores =
                    scores - &counts * options.frequency_penalty - counts.sign() * options.presence_penalty;
            }
            if (1..=self.len()).contains(&options.no_repeat_ngram_size) {
                scores = self
                    .counts(&self.repeating_tokens(history))
                    .gt(lit(0))
                    .if_else(lit(f64::NEG_INFINITY), scores);
            }
        }
        match self.banned() {
            Some(is_banned) => is_banned.if_else(lit(f64::NEG_INFINITY), scores),
            None => scores,
        }
    }

    /// Adds a token to each row.
    pub fn push(&mut self, tokens: &Tensor) {
        self.history =
            self.history.as_ref().map(|history| history.slice_update(1, self.len(), &tokens.unsqueeze(1)));
        self.answer_len += 1;
    }

    pub fn select_rows(&mut self, rows: &Tensor) {
        self.history = self.history.as_ref().map(|history| history.index_select(0, rows));
    }

    fn len(&self) -> usize {
        self.prompt_len + self.answer_len
    }

    /// How often each row has each token, as `f32`s.
    fn counts(&self, tokens: &Tensor) -> Tensor {
        let none = Tensor::constant(0.0, Type::new(DType::F32, &[tokens.size(0), self.vocabulary]));
        none.scatter_add(1, &tokens.maximum(lit(0)), &tokens.ge(lit(0)).cast(DType::F32))
    }

    /// Those that have followed the run that a row now ends with, and -1 elsewhere.
    fn repeating_tokens(&self, history: &Tensor) -> Tensor {
        let before = self.options.no_repeat_ngram_size - 1;
        let starts = history.size(1) - before;
        let mut followers = history.narrow(1, before, starts);
        for offset in 0..before {
            let latest = history.narrow(1, self.len() - before + offset, 1);
            followers = (history.narrow(1, offset, starts).eq(&latest) & latest.ge(lit(0)))
                .if_else(followers, lit(-1));
        }
        followers
    }

    /// If any token is ever ruled out, there is a mask at every step, so that they all run one program.
    fn banned(&mut self) -> Option<&Tensor> {
        let options = self.options;
        let mut tokens = options.suppress_tokens.clone();
        if self.answer_len == 0 {
            tokens.extend(&options.begin_suppress_tokens);
        }
        if self.answer_len < options.min_new_tokens {
            tokens.extend(&options.stop_tokens);
        }
        if self.banned.as_ref().map_or(!tokens.is_empty(), |(present, _)| *present != tokens) {
            let mut is_banned = vec![false; self.vocabulary];
            for &token in tokens.iter().filter(|&&token| (token as usize) < self.vocabulary) {
                is_banned[token as usize] = true;
            }
            self.banned = Some((tokens, Tensor::new(is_banned)));
        }
        self.banned.as_ref().map(|(_, mask)| mask)
    }
}

impl Generation {
    fn counts_tokens(&self) -> bool {
        self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }
}
