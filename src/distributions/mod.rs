//! Probability distributions, with PyTorch's parameters and results. Parameters are tensors that broadcast, and have gradients.
//!
//! ```
//! use markstep::distributions::{Distribution, Normal, Reparameterized};
//! use markstep::prelude::*;
//!
//! let prior = Normal::new(&Tensor::zeros(8), &Tensor::ones(8));
//! let gradient = grad(&Tensor::ones(8), |mean| {
//!     let posterior = Normal::new(mean, &Tensor::new(0.5f32));
//!     posterior.rsample(100).square().mean(..) + posterior.kl_divergence(&prior).sum(..)
//! });
//! assert!(gradient.min(..).item::<f32>()? > 1.0);
//! # Ok::<(), markstep::Error>(())
//! ```
//!
//! A parameter out of its range is an [`Error::Data`](crate::Error::Data). Half precision is computed in `f32`.

mod continuous;
mod discrete;
mod gamma;
mod gamma_sampler;

pub use continuous::{Normal, Uniform};
pub use discrete::{Bernoulli, Categorical};
pub use gamma::{Beta, Dirichlet, Gamma};

use crate::ir::Requirement;
use crate::tensor::{Ints, Tensor, broadcast_shapes, require};

/// A batch of distributions of one family.
pub trait Distribution {
    /// Samples with no gradient. `shape` goes before the batch's own, so `()` gives one sample of each distribution.
    fn sample(&self, shape: impl Ints) -> Tensor;

    /// The logarithm of the density, or of the probability, at `value`.
    fn log_prob(&self, value: &Tensor) -> Tensor;

    /// In nats.
    fn entropy(&self) -> Tensor;

    /// The Kullback–Leibler divergence `KL(self ‖ other)`.
    fn kl_divergence(&self, other: &Self) -> Tensor;
}

/// A distribution whose samples can be differentiated by its parameters.
pub trait Reparameterized: Distribution {
    /// As [`sample`](Distribution::sample), with that gradient.
    fn rsample(&self, shape: impl Ints) -> Tensor;
}

/// Two parameters in one shape and one float dtype.
#[track_caller]
fn parameters(family: &str, a: &Tensor, b: &Tensor) -> [Tensor; 2] {
    let shape = broadcast_shapes(a.shape(), b.shape());
    require!(shape.is_some(), [a, b], "{family}: the parameters must broadcast");
    let shape = shape.unwrap_or_default();
    let dtype = (a + b).to_float().dtype().widened();
    [a.cast(dtype).broadcast_to(&shape), b.cast(dtype).broadcast_to(&shape)]
}

#[track_caller]
fn positive(family: &'static str, parameter: &Tensor) -> Tensor {
    parameter.checked(family, Requirement::Positive)
}

/// The parameter of each sample.
#[track_caller]
fn for_samples(shape: impl Ints, parameter: &Tensor) -> Tensor {
    let own = parameter.shape().iter().map(|&size| size as i64);
    parameter.expand(Vec::from_iter(shape.list().into_iter().chain(own)))
}
