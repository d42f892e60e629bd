//! Distributions over a few outcomes.

use super::{Distribution, for_samples};
use crate::ir::Requirement;
use crate::tensor::{Ints, Keep, Tensor, lit, require};

/// `weight * log`, which is 0 for an impossible outcome of no weight.
#[track_caller]
fn weighted(weight: &Tensor, log: &Tensor) -> Tensor {
    (weight.eq(lit(0)) & log.isinf()).if_else(lit(0), log) * weight
}

/// Kept from 0 and 1, as in PyTorch, so that its logarithms have gradients.
#[track_caller]
fn uncertain(probability: &Tensor) -> Tensor {
    let margin = probability.dtype().widened_epsilon();
    probability.clamp(lit(margin), lit(1.0 - margin))
}

/// A choice among the positions of the last axis. Samples are `i64`s.
#[derive(Clone, Debug)]
pub struct Categorical {
    log_probs: Tensor,
}

impl Categorical {
    /// With the probabilities `logits.softmax(-1)`. A logit of `-inf` rules its outcome out.
    #[track_caller]
    pub fn from_logits(logits: &Tensor) -> Categorical {
        require!(logits.shape().last() > Some(&0), [logits], "Categorical: needs at least one outcome");
        Categorical { log_probs: logits.to_float().widened().log_softmax(-1) }
    }

    /// With probabilities in proportion to `weights`.
    #[track_caller]
    pub fn from_probs(weights: &Tensor) -> Categorical {
        let weights = weights.to_float().widened().checked("Categorical", Requirement::NotNegative);
        let is_possible = weights.gt(lit(0));
        let total = super::positive("Categorical's total", &weights.sum(Keep(-1)));
        Categorical::from_logits(
            &is_possible
                .if_else((is_possible.if_else(&weights, lit(1)) / total).log(), lit(f64::NEG_INFINITY)),
        )
    }
}

impl Distribution for Categorical {
    #[track_caller]
    fn sample(&self, shape: impl Ints) -> Tensor {
        for_samples(shape, &self.log_probs).categorical()
    }

    #[track_caller]
    fn log_prob(&self, value: &Tensor) -> Tensor {
        let outcomes = value.indices_below("Categorical", self.log_probs.size(-1)).unsqueeze(-1);
        let is_chosen = outcomes.eq(Tensor::arange(self.log_probs.size(-1)));
        is_chosen.if_else(&self.log_probs, lit(0)).sum(-1)
    }

    #[track_caller]
    fn entropy(&self) -> Tensor {
        -weighted(&self.log_probs.exp(), &self.log_probs).sum(-1)
    }

    #[track_caller]
    fn kl_divergence(&self, other: &Categorical) -> Tensor {
        let probs = self.log_probs.exp();
        (weighted(&probs, &self.log_probs) - weighted(&probs, &other.log_probs)).sum(-1)
    }
}

/// A choice between 0 and 1. Samples are floats.
#[derive(Clone, Debug)]
pub struct Bernoulli {
    probability: Tensor,
    log_one: Tensor,
    log_zero: Tensor,
}

impl Bernoulli {
    /// 1 has the probability `logits.sigmoid()`.
    #[track_caller]
    pub fn from_logits(logits: &Tensor) -> Bernoulli {
        let logits = logits.to_float().widened();
        Bernoulli {
            probability: logits.sigmoid(),
            log_one: logits.log_sigmoid(),
            log_zero: (-&logits).log_sigmoid(),
        }
    }

    /// 1 has this probability.
    #[track_caller]
    pub fn from_probs(probability: &Tensor) -> Bernoulli {
        let probability = probability.to_float().widened().checked("Bernoulli", Requirement::Probability);
        let uncertain = uncertain(&probability);
        Bernoulli { probability, log_one: uncertain.log(), log_zero: (-uncertain).log1p() }
    }

    /// The mean of `log_prob`, if 1 comes up this often.
    #[track_caller]
    fn mean_log_prob(&self, ones: &Tensor) -> Tensor {
        weighted(ones, &self.log_one) + weighted(&(-ones + lit(1)), &self.log_zero)
    }
}

impl Distribution for Bernoulli {
    #[track_caller]
    fn sample(&self, shape: impl Ints) -> Tensor {
        for_samples(shape, &self.probability).bernoulli().cast(self.probability.dtype())
    }

    #[track_caller]
    fn log_prob(&self, value: &Tensor) -> Tensor {
        self.mean_log_prob(
            &value.cast(self.probability.dtype()).checked("Bernoulli", Requirement::Probability),
        )
    }

    #[track_caller]
    fn entropy(&self) -> Tensor {
        -self.mean_log_prob(&self.probability)
    }

    #[track_caller]
    fn kl_divergence(&self, other: &Bernoulli) -> Tensor {
        self.mean_log_prob(&self.probability) - other.mean_log_prob(&self.probability)
    }
}
