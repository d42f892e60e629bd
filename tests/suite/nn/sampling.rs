//! Tokens are drawn as often as their filtered probabilities say.

mod threads;

use markstep::nn::Sampler;
use markstep::prelude::*;

use crate::helpers::*;

const PROBABILITIES: [f32; 5] = [0.1, 0.4, 0.05, 0.25, 0.2];
const DRAWS: usize = 20_000;

#[test]
fn temperature_top_k_and_top_p_apply_in_that_order() {
    let sampler = Sampler::new();
    let cases = [
        (sampler, [0.1, 0.4, 0.05, 0.25, 0.2]),
        (sampler.temperature(0.0), [0.0, 1.0, 0.0, 0.0, 0.0]),
        (sampler.temperature(1e-37), [0.0, 1.0, 0.0, 0.0, 0.0]),
        (sampler.temperature(0.5), [0.01, 0.16, 0.0025, 0.0625, 0.04]),
        (sampler.top_k(2), [0.0, 0.4, 0.0, 0.25, 0.0]),
        (sampler.top_k(9), [0.1, 0.4, 0.05, 0.25, 0.2]),
        (sampler.top_p(0.7), [0.0, 0.4, 0.0, 0.25, 0.2]),
        (sampler.top_p(0.0), [0.0, 1.0, 0.0, 0.0, 0.0]),
        (sampler.top_k(3).top_p(0.7), [0.0, 0.4, 0.0, 0.25, 0.0]),
        (sampler.temperature(0.5).top_p(0.7), [0.0, 0.16, 0.0, 0.0625, 0.0]),
    ];
    on_xla(|_| {
        markstep::seed(0);
        let logits = (Tensor::new(PROBABILITIES).log() + 100.0).expand([DRAWS, 5]);
        for (sampler, weights) in cases {
            let tokens = sampler.sample(&logits).to_vec::<i64>().unwrap();
            for (token, weight) in (0..).zip(weights) {
                let expected = weight / weights.iter().sum::<f64>();
                let share = tokens.iter().filter(|&&it| it == token).count() as f64 / DRAWS as f64;
                let deviation = (expected * (1.0 - expected) / DRAWS as f64).sqrt();
                assert!((share - expected).abs() <= 4.0 * deviation, "{sampler:?} gave {token} in {share}");
            }
        }
    });
}

#[test]
fn the_vocabulary_is_never_sorted() {
    on_xla(|_| {
        for sampler in [Sampler::new().top_p(0.9), Sampler::new().top_k(40).top_p(0.9)] {
            let _token = sampler.sample(&wave(0.0, &[50_000]));
            let programs = pending_programs();
            assert!(programs.contains("50000"));
            assert!(
                programs
                    .lines()
                    .filter(|line| line.contains("argsort"))
                    .all(|line| line.contains("first=40")),
                "{programs}"
            );
        }
    });
}

#[test]
fn a_row_that_cannot_be_sampled_says_so_and_ends_the_loop() {
    on_both(|| {
        let none = f32::NEG_INFINITY;
        let logits = Tensor::new([[0.0, f32::NAN, 1.0], [none; 3], [none, 2.0, none]]);
        for sampler in [Sampler::new().top_p(0.5), Sampler::new().top_k(2)] {
            let tokens = [0, 1, 2].map(|row| sampler.sample(&logits.i(row)).item::<i64>().ok());
            assert_eq!(tokens, [None, None, Some(1)]);
        }
    });
    assert!(panic_message(|| Sampler::new().temperature(-1.0)).contains("at least 0"));
    assert!(panic_message(|| Sampler::new().top_p(f64::NAN)).contains("from 0 to 1"));
}
