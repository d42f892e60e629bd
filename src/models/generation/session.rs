//! A decoder with its caches, which is fed prompts and then single tokens.
//!
//! Prompts of unequal length are padded at their starts, so that all rows write to the same place in a cache.

use super::decoder::Decoder;
use crate::nn::{Attention, KvCache};
use crate::tensor::{Tensor, lit};
use crate::trace::mark_step;
use crate::types::Result;

/// A prompt goes in as pieces of these lengths, or singly, so that none needs a program of its own.
const LONG_PIECE: usize = 128;
const SHORT_PIECE: usize = 32;
/// Capacities are powers of two from here up to the context, so that runs of about one length share their programs.
const MIN_CAPACITY: usize = 512;

/// Is given the number of a prompt and its next token, and says whether to go on with that prompt.
pub type Listener<'a> = &'a mut dyn FnMut(usize, u32) -> Result<bool>;

pub struct Session<'a> {
    pub(super) decoder: &'a dyn Decoder,
    caches: Vec<KvCache>,
    /// The positions that the caches can take.
    pub(super) capacity: usize,
    /// `[batch, 1]`: how much padding each row starts with, if any does.
    padding: Option<Tensor>,
    /// The tokens that the caches start with, if they have one row. A prompt that starts the same reuses them.
    pub(super) known: Vec<u32>,
}

impl<'a> Session<'a> {
    pub fn new(decoder: &'a dyn Decoder) -> Session<'a> {
        Session { decoder, caches: Vec::new(), capacity: 0, padding: None, known: Vec::new() }
    }

    /// The `[batch, vocabulary]` logits after the prompts, with room for `count` more tokens.
    pub(super) fn start(&mut self, prompts: &[Vec<u32>], count: usize) -> Result<Tensor> {
        let rows = left_padded(prompts);
        let len = rows[0].len();
        let mut done = self.reuse(prompts, len + count + SHORT_PIECE);
        if prompts.iter().any(|prompt| prompt.len() < len) {
            self.padding =
                Some(Tensor::new(Vec::from_iter(prompts.iter().map(|prompt| [(len - prompt.len()) as i64]))));
        }
        loop {
            let size = match len - done {
                1 => 1,
                LONG_PIECE.. => LONG_PIECE,
                _ => SHORT_PIECE,
            };
            let real = size.min(len - done);
            let piece = |row: &Vec<i64>| {
                Vec::from_iter((done..done + size).map(|at| row.get(at).map_or(0, |&token| token.max(0))))
            };
            let state =
                self.feed(&Tensor::new(Vec::from_iter(rows.iter().map(piece)))).narrow(1, real - 1, 1);
            done += real;
            for cache in &mut self.caches {
                cache.truncate(done);
            }
            if size > 1 {
                mark_step()?;
            }
            if done == len {
                if let [prompt] = prompts {
                    self.known.clone_from(prompt);
                }
                return Ok(self.decoder.logits(&state).squeeze(1));
            }
        }
    }

    /// The logits after one more token in each row.
    pub(super) fn next(&mut self, tokens: &Tensor) -> Tensor {
        let states = self.feed(&tokens.unsqueeze(1));
        self.decoder.logits(&states).squeeze(1)
    }

    pub(super) fn select_rows(&mut self, rows: &Tensor) {
        self.known.clear();
        self.padding = self.padding.as_ref().map(|padding| padding.index_select(0, rows));
        for cache in &mut self.caches {
            cache.select_rows(rows);
        }
    }

    /// Keeps what the caches share with the prompts, or else makes new ones. Gives the number of positions that they hold.
    fn reuse(&mut self, prompts: &[Vec<u32>], needed: usize) -> usize {
        let known = std::mem::take(&mut self.known);
        self.padding = None;
        if let [prompt] = prompts
            && !known.is_empty()
            && needed <= self.capacity
        {
            // The last token always runs, for its logits.
            let shared = known.iter().zip(&prompt[..prompt.len() - 1]).take_while(|(a, b)| a == b).count();
            if self.caches.iter().all(|cache| cache.can_truncate(shared)) {
                for cache in &mut self.caches {
                    cache.truncate(shared);
                }
                return shared;
            }
        }
        let capacity = needed.next_power_of_two().max(MIN_CAPACITY).min(self.decoder.context() + SHORT_PIECE);
        let cache = |window: Option<usize>| match window {
            // It slides no more often than once in a window.
            Some(window) if 2 * window + LONG_PIECE < capacity => {
                KvCache::new(2 * window + LONG_PIECE).sliding(window)
            }
            _ => KvCache::new(capacity),
        };
        self.caches = self.decoder.windows().into_iter().map(cache).collect();
        self.capacity = capacity;
        0
    }

    fn feed(&mut self, tokens: &Tensor) -> Tensor {
        let mut positions = Tensor::arange(tokens.size(1)) + self.caches[0].position();
        let mut attention = Attention::new().causal(true);
        if let Some(padding) = &self.padding {
            positions -= padding;
            attention = attention.key_mask(&positions.ge(lit(0)));
        }
        // Only padding lies outside.
        let positions = positions.maximum(lit(0)).minimum(lit(self.decoder.context() as f64 - 1.0));
        self.decoder.states(tokens, &positions, &attention, &mut self.caches)
    }
}

/// Each as long as the longest, with -1 before it.
pub fn left_padded(prompts: &[Vec<u32>]) -> Vec<Vec<i64>> {
    let longest = prompts.iter().map(Vec::len).max().unwrap_or(0);
    let padded = |prompt: &Vec<u32>| {
        std::iter::repeat_n(-1, longest - prompt.len())
            .chain(prompt.iter().map(|&token| token.into()))
            .collect()
    };
    prompts.iter().map(padded).collect()
}
