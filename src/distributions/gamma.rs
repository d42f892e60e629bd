//! The gamma distribution, and those that are ratios of its samples.

use super::gamma_sampler::log_sample;
use super::{Distribution, Reparameterized, for_samples, parameters, positive};
use crate::ir::Requirement;
use crate::tensor::{Ints, Keep, Tensor, lit, require};

/// Samples are kept from 0, where their density may be infinite.
const LEAST_SAMPLE: f64 = f32::MIN_POSITIVE as f64;

/// The gamma distribution.
#[derive(Clone, Debug)]
pub struct Gamma {
    concentration: Tensor,
    rate: Tensor,
}

impl Gamma {
    /// Its mean is `concentration / rate`.
    #[track_caller]
    pub fn new(concentration: &Tensor, rate: &Tensor) -> Gamma {
        let [concentration, rate] = parameters("Gamma", concentration, rate);
        Gamma { concentration: positive("Gamma", &concentration), rate: positive("Gamma", &rate) }
    }
}

impl Distribution for Gamma {
    #[track_caller]
    fn sample(&self, shape: impl Ints) -> Tensor {
        self.rsample(shape).detach()
    }

    #[track_caller]
    fn log_prob(&self, value: &Tensor) -> Tensor {
        let Gamma { concentration, rate } = self;
        let value = value.checked("Gamma", Requirement::NotNegative);
        concentration * rate.log() + (concentration - lit(1)).xlogy(&value)
            - rate * &value
            - concentration.lgamma()
    }

    #[track_caller]
    fn entropy(&self) -> Tensor {
        let Gamma { concentration, rate } = self;
        concentration - rate.log() + concentration.lgamma()
            - (concentration - lit(1)) * concentration.digamma()
    }

    #[track_caller]
    fn kl_divergence(&self, other: &Gamma) -> Tensor {
        let Gamma { concentration, rate } = self;
        &other.concentration * (rate / &other.rate).log() + other.concentration.lgamma()
            - concentration.lgamma()
            + (concentration - &other.concentration) * concentration.digamma()
            + (&other.rate - rate) * concentration / rate
    }
}

impl Reparameterized for Gamma {
    #[track_caller]
    fn rsample(&self, shape: impl Ints) -> Tensor {
        (log_sample(&for_samples(shape, &self.concentration)).exp() / &self.rate).clamp_min(lit(LEAST_SAMPLE))
    }
}

/// A distribution over vectors of probabilities, along the last axis.
#[derive(Clone, Debug)]
pub struct Dirichlet {
    concentration: Tensor,
}

impl Dirichlet {
    /// Its mean is in proportion to `concentration`.
    #[track_caller]
    pub fn new(concentration: &Tensor) -> Dirichlet {
        require!(
            concentration.shape().last() > Some(&0),
            [concentration],
            "Dirichlet: needs at least one outcome"
        );
        Dirichlet { concentration: positive("Dirichlet", &concentration.to_float().widened()) }
    }

    #[track_caller]
    fn log_normalizer(&self) -> Tensor {
        self.concentration.lgamma().sum(-1) - self.concentration.sum(-1).lgamma()
    }

    /// The mean of each probability's logarithm.
    #[track_caller]
    fn mean_logs(&self) -> Tensor {
        self.concentration.digamma() - self.concentration.sum(Keep(-1)).digamma()
    }
}

impl Distribution for Dirichlet {
    #[track_caller]
    fn sample(&self, shape: impl Ints) -> Tensor {
        self.rsample(shape).detach()
    }

    #[track_caller]
    fn log_prob(&self, value: &Tensor) -> Tensor {
        let value = value.checked("Dirichlet", Requirement::Probability);
        (&self.concentration - lit(1)).xlogy(&value).sum(-1) - self.log_normalizer()
    }

    #[track_caller]
    fn entropy(&self) -> Tensor {
        self.log_normalizer() - ((&self.concentration - lit(1)) * self.mean_logs()).sum(-1)
    }

    #[track_caller]
    fn kl_divergence(&self, other: &Dirichlet) -> Tensor {
        other.log_normalizer() - self.log_normalizer()
            + ((&self.concentration - &other.concentration) * self.mean_logs()).sum(-1)
    }
}

impl Reparameterized for Dirichlet {
    #[track_caller]
    fn rsample(&self, shape: impl Ints) -> Tensor {
        let shares = log_sample(&for_samples(shape, &self.concentration)).softmax(-1);
        shares.clamp(lit(LEAST_SAMPLE), lit(1.0 - shares.dtype().widened_epsilon() / 2.0))
    }
}

/// The beta distribution, over one probability.
#[derive(Clone, Debug)]
pub struct Beta(Dirichlet);

impl Beta {
    /// Its mean is `alpha / (alpha + beta)`.
    #[track_caller]
    pub fn new(alpha: &Tensor, beta: &Tensor) -> Beta {
        let concentration = positive("Beta", &Tensor::stack(parameters("Beta", alpha, beta), -1));
        Beta(Dirichlet { concentration })
    }
}

impl Distribution for Beta {
    #[track_caller]
    fn sample(&self, shape: impl Ints) -> Tensor {
        self.rsample(shape).detach()
    }

    #[track_caller]
    fn log_prob(&self, value: &Tensor) -> Tensor {
        self.0.log_prob(&Tensor::stack([value, &(-value + lit(1))], -1))
    }

    #[track_caller]
    fn entropy(&self) -> Tensor {
        self.0.entropy()
    }

    #[track_caller]
    fn kl_divergence(&self, other: &Beta) -> Tensor {
        self.0.kl_divergence(&other.0)
    }
}

impl Reparameterized for Beta {
    #[track_caller]
    fn rsample(&self, shape: impl Ints) -> Tensor {
        self.0.rsample(shape).narrow(-1, 0, 1).squeeze(-1)
    }
}
