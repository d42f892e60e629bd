//! Distributions that shift and scale one standard one.

use std::f64::consts::TAU;

use super::{Distribution, Reparameterized, for_samples, parameters, positive};
use crate::tensor::{Ints, Tensor, lit};

/// The normal distribution.
#[derive(Clone, Debug)]
pub struct Normal {
    mean: Tensor,
    std: Tensor,
}

impl Normal {
    /// With this mean and standard deviation.
    #[track_caller]
    pub fn new(mean: &Tensor, std: &Tensor) -> Normal {
        let [mean, std] = parameters("Normal", mean, std);
        Normal { mean, std: positive("Normal", &std) }
    }
}

impl Distribution for Normal {
    #[track_caller]
    fn sample(&self, shape: impl Ints) -> Tensor {
        self.rsample(shape).detach()
    }

    #[track_caller]
    fn log_prob(&self, value: &Tensor) -> Tensor {
        ((value - &self.mean) / &self.std).square() * lit(-0.5) - self.std.log() - lit(TAU.ln() / 2.0)
    }

    #[track_caller]
    fn entropy(&self) -> Tensor {
        self.std.log() + lit((1.0 + TAU.ln()) / 2.0)
    }

    #[track_caller]
    fn kl_divergence(&self, other: &Normal) -> Tensor {
        let ratio = &self.std / &other.std;
        let distance = (&self.mean - &other.mean) / &other.std;
        (ratio.square() + distance.square() - lit(1)) * lit(0.5) - ratio.log()
    }
}

impl Reparameterized for Normal {
    #[track_caller]
    fn rsample(&self, shape: impl Ints) -> Tensor {
        for_samples(shape, &self.mean).randn_like() * &self.std + &self.mean
    }
}

/// The uniform distribution.
#[derive(Clone, Debug)]
pub struct Uniform {
    low: Tensor,
    high: Tensor,
    width: Tensor,
}

impl Uniform {
    /// From `low` up to `high`.
    #[track_caller]
    pub fn new(low: &Tensor, high: &Tensor) -> Uniform {
        let [low, high] = parameters("Uniform", low, high);
        let width = positive("Uniform's high - low", &(&high - &low));
        Uniform { low, high, width }
    }
}

impl Distribution for Uniform {
    #[track_caller]
    fn sample(&self, shape: impl Ints) -> Tensor {
        self.rsample(shape).detach()
    }

    #[track_caller]
    fn log_prob(&self, value: &Tensor) -> Tensor {
        // A sample may round to `high`.
        (value.ge(&self.low) & value.le(&self.high)).if_else(-self.width.log(), lit(f64::NEG_INFINITY))
    }

    #[track_caller]
    fn entropy(&self) -> Tensor {
        self.width.log()
    }

    #[track_caller]
    fn kl_divergence(&self, other: &Uniform) -> Tensor {
        let is_covered = other.low.le(&self.low) & other.high.ge(&self.high);
        is_covered.if_else((&other.width / &self.width).log(), lit(f64::INFINITY))
    }
}

impl Reparameterized for Uniform {
    #[track_caller]
    fn rsample(&self, shape: impl Ints) -> Tensor {
        for_samples(shape, &self.low).rand_like() * &self.width + &self.low
    }
}
