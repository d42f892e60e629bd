//! Chooses the next token from a language model's logits.

use crate::func::while_loop;
use crate::tensor::{Keep, Order, Tensor, lit, require};

/// How to choose tokens. The temperature applies first, then top-k, then top-p, as in `transformers`.
///
/// ```
/// use markstep::{Tensor, nn::Sampler};
///
/// let token = Sampler::new().temperature(0.8).top_k(2).top_p(0.9).sample(&Tensor::new([0f32, 9.0, 1.0]));
/// assert_eq!(token.item::<i64>()?, 1);
/// # Ok::<(), markstep::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampler {
    temperature: f64,
    top_k: usize,
    top_p: f64,
}

impl Default for Sampler {
    fn default() -> Sampler {
        Sampler { temperature: 1.0, top_k: 0, top_p: 1.0 }
    }
}

impl Sampler {
    /// Samples from the softmax of the logits.
    pub fn new() -> Sampler {
        Sampler::default()
    }

    /// Divides the logits. With 0, the likeliest token is always chosen.
    #[track_caller]
    pub fn temperature(self, temperature: f64) -> Sampler {
        let fits = temperature >= 0.0 && temperature.is_finite();
        assert!(fits, "Sampler: the temperature must be finite and at least 0, got {temperature}");
        Sampler { temperature, ..self }
    }

    /// Keeps only so many of the likeliest tokens. With 0 it keeps all.
    pub fn top_k(self, top_k: usize) -> Sampler {
        Sampler { top_k, ..self }
    }

    /// Keeps only the fewest likeliest tokens whose probabilities come to `top_p`, and any that tie with the last.
    #[track_caller]
    pub fn top_p(self, top_p: f64) -> Sampler {
        assert!((0.0..=1.0).contains(&top_p), "Sampler: top_p must be from 0 to 1, got {top_p}");
        Sampler { top_p, ..self }
    }

    /// An `i64` position along the last axis. Unless the temperature is 0, a row that has a NaN, or nothing but `-inf`, is an
    /// [`Error::Data`](crate::Error::Data).
    #[track_caller]
    pub fn sample(&self, logits: &Tensor) -> Tensor {
        logits.require_float("sample");
        require!(logits.shape().last() > Some(&0), [logits], "sample: needs at least one token");
        let (_site, logits) = (crate::trace::attribute_to_caller(), logits.detach().widened());
        // Below this, a temperature is 0 as an `f32`.
        if self.temperature < f32::MIN_POSITIVE.into() {
            return logits.argmax(-1);
        }
        if !(1..logits.size(-1)).contains(&self.top_k) {
            return self.sample_nucleus(&logits);
        }
        let (best, tokens) = logits.topk(self.top_k, -1, Order::Descending);
        let last = tokens.rank() - 1;
        tokens.gathered(last, last, &self.sample_nucleus(&best))
    }

    /// A draw is the token whose logit is greatest once noise has been added. If that token is outside the nucleus, so is every
    /// one that is no likelier, and the same noise chooses among the rest. That takes about `1 - ln(top_p)` passes, and no sort.
    #[track_caller]
    fn sample_nucleus(&self, logits: &Tensor) -> Tensor {
        let logits = logits.below_finite_peak("sample") / self.temperature;
        let (last, noisy) = (logits.rank() - 1, &logits + Tensor::gumbel(logits.shape()));
        let mut tokens = noisy.argmax(-1);
        if self.top_p < 1.0 {
            let probabilities = logits.softmax(-1);
            let is_likelier = |tokens: &Tensor| logits.gt(logits.gathered(last, last, &tokens.unsqueeze(-1)));
            let is_outside = |tokens: &Tensor| {
                let likelier = is_likelier(tokens).if_else(&probabilities, lit(0)).sum(Keep(-1)).squeeze(-1);
                likelier.ge(self.top_p) & likelier.gt(lit(0))
            };
            let first = (is_outside(&tokens), tokens);
            (_, tokens) = while_loop(
                &first,
                |(was_outside, _)| was_outside.any(..),
                |(was_outside, tokens)| {
                    let next = is_likelier(&tokens).if_else(&noisy, lit(f64::NEG_INFINITY)).argmax(-1);
                    let tokens = was_outside.if_else(next, tokens);
                    (is_outside(&tokens), tokens)
                },
            );
        }
        tokens
    }
}
