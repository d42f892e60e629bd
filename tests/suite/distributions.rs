//! Samples and their gradients, by their moments. `generated.rs` holds densities, entropies and divergences to PyTorch's.

use markstep::Error;
use markstep::distributions::*;
use markstep::prelude::*;

use crate::helpers::*;

const COUNT: usize = 20_000;

/// The mean of `samples` is within five standard errors of `expected`.
#[track_caller]
fn assert_mean(samples: &Tensor, expected: &Tensor) {
    let errors = (samples.mean(0) - expected).abs() / (samples.std(0, 1) / (COUNT as f64).sqrt() + 1e-6);
    assert!(value(&errors.max(..)) < 5.0, "{} is not {expected}", samples.mean(0));
}

/// The entropy is the mean of `-log_prob`, which holds only if the samples follow the density.
#[track_caller]
fn assert_samples_fit(distribution: &impl Distribution, mean: &Tensor) {
    let samples = distribution.sample(COUNT);
    assert_mean(&samples.cast(DType::F32), mean);
    assert_mean(&-distribution.log_prob(&samples), &distribution.entropy());
}

#[test]
fn samples_follow_their_densities() {
    on_xla(|_| {
        markstep::seed(0);
        let a = Tensor::new([0.3f32, 1.0, 7.0]);
        let b = Tensor::new(2f32);
        assert_samples_fit(&Normal::new(&a, &b), &a);
        assert_samples_fit(&Uniform::new(&a, &(&a + 3)), &(&a + 1.5));
        assert_samples_fit(&Gamma::new(&a, &b), &(&a / &b));
        assert_samples_fit(&Beta::new(&a, &b), &(&a / (&a + &b)));
        assert_samples_fit(&Dirichlet::new(&a), &(&a / a.sum(..)));
        assert_samples_fit(&Bernoulli::from_probs(&(&a / 8)), &(&a / 8));
        assert_samples_fit(&Categorical::from_probs(&Tensor::new([1f32, 0.0, 3.0])), &Tensor::new(1.5f32));
    });
}

#[test]
fn the_gradients_of_gamma_samples_are_those_of_its_moments() {
    on_xla(|_| {
        markstep::seed(0);
        let concentrations = Tensor::new([0.3f32, 1.0, 7.0, 99.0, 101.0, 1e5]);
        let slopes = |moment: fn(&Tensor) -> Tensor| {
            grad(&concentrations.expand([COUNT, 6]), |a| {
                moment(&Gamma::new(a, &Tensor::new(1f32)).rsample(())).sum(..)
            })
        };
        assert_mean(&slopes(Tensor::clone), &concentrations.ones_like());
        assert_mean(&slopes(Tensor::square), &(&concentrations * 2 + 1));
        assert_mean(&slopes(Tensor::log), &grad(&concentrations, |a| a.digamma().sum(..)));
    });
}

#[test]
fn extreme_parameters_give_finite_samples_and_bad_ones_an_error() {
    on_interpreter(|| {
        markstep::seed(0);
        let tiny = Tensor::full([50, 3], 1e-4f32);
        let shares = Dirichlet::new(&tiny).rsample(());
        assert_close(&shares.sum(-1), &[1.0; 50], 1e-5);
        assert!(value(&Dirichlet::new(&tiny).log_prob(&shares).sum(..)).is_finite());
        let masked = Tensor::new([0f32, f32::NEG_INFINITY, 1.0]);
        assert!(
            values(&grad(&masked, |logits| Categorical::from_logits(logits).entropy()))
                .iter()
                .all(|x| x.is_finite())
        );

        let [zero, one] = [0f32, 1.0].map(Tensor::new);
        for bad in [
            Normal::new(&one, &zero).sample(()),
            Gamma::new(&-&one, &one).entropy(),
            Tensor::normal(&one, &-&one),
        ] {
            assert!(matches!(bad.item::<f32>(), Err(Error::Data(_))));
        }
    });
}

#[test]
fn random_tensors_are_like_their_models() {
    on_interpreter(|| {
        markstep::seed(0);
        for dtype in [DType::BF16, DType::F16, DType::F32, DType::F64] {
            let uniform = Tensor::zeros(COUNT).cast(dtype).rand_like();
            assert!(
                uniform.dtype() == dtype
                    && value(&uniform.max(..)) < 1.0
                    && uniform.randn_like().dtype() == dtype
            );
            assert_mean(&uniform.cast(DType::F32), &Tensor::new(0.5f32));
        }
        let samples = Tensor::normal(&Tensor::full([COUNT, 1], 3f32), &Tensor::new([0f32, 2.0]));
        assert_mean(&(samples - 3).square(), &Tensor::new([0f32, 4.0]));
        let dropped = Tensor::ones([COUNT, 1, 2, 2]).dropout2d(0.25).flatten(1, 3);
        assert_eq!(values(&dropped.max(1)), values(&dropped.min(1)));
        assert_mean(&dropped.eq(0).cast(DType::F32), &Tensor::new(0.25f32));
        assert_mean(&dropped, &Tensor::new(1f32));
    });
}
