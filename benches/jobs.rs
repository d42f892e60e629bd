//! Times 256 jobs, each a member of the `ensemble` workload with a rate of its own and 100 to 200 steps. Each reads its loss at every step.
//!
//! `cargo bench --bench jobs` prints a line of JSON: `cold_s` is the first run of them all, without the disk cache, and `warm_s` the median
//! of three more. `benches/peers/jax_jobs.py` prints the same for JAX. `-- --solo` also runs them one by one, and compares their losses.

#[path = "models/workloads.rs"]
#[allow(dead_code, reason = "it uses only the numbers and the layers")]
mod workloads;

use std::time::Instant;

use anyhow::{Result, anyhow};
use markstep::parallel::jobs;
use markstep::prelude::*;
use markstep::{Config, Runtime};
use workloads::research::{floats, hash_weights, indices};
use workloads::trainer::{mlp, through};

const JOBS: usize = 256;

/// Its last loss.
fn train(number: usize, (x, y): &(Tensor, Tensor)) -> markstep::Result<f32> {
    let mut model = std::collections::BTreeMap::from([(number, mlp(&[32, 64, 64, 8]))]);
    hash_weights(&mut model);
    let mut optimizer = AdamW::new(1e-4 * (1 + number % 16) as f64);
    let mut last = 0.0;
    for _ in 0..100 + number * 37 % 101 {
        let (loss, grads) =
            value_and_grad(&mut model, |model| cross_entropy(&through(&model[&number], x, Tensor::relu), y));
        optimizer.step(&mut model, grads);
        mark_step()?;
        last = loss.item()?;
    }
    Ok(last)
}

/// Their losses, and the seconds that they took.
fn train_all(data: &(Tensor, Tensor)) -> Result<(Vec<f32>, f64)> {
    let start = Instant::now();
    let outcomes = jobs(0..JOBS, |number| Ok(train(number, data)?))?;
    let losses = outcomes.into_iter().collect::<Result<_, _>>().map_err(|error| anyhow!(error))?;
    Ok((losses, start.elapsed().as_secs_f64()))
}

fn main() -> Result<()> {
    let mut config = Config::from_env()?;
    config.cache_dir = None;
    let runtime = Runtime::new(config)?;
    runtime.make_default();
    let data = (floats("x", &[64, 32], 1.0), indices("y", &[64], 8));
    let (losses, cold_s) = train_all(&data)?;
    let first = runtime.metrics();
    let mut warm_s = [train_all(&data)?.1, train_all(&data)?.1, train_all(&data)?.1];
    warm_s.sort_by(f64::total_cmp);
    let mut figures = serde_json::json!({
        "peer": "markstep",
        "cold_s": cold_s,
        "warm_s": warm_s[1],
        "losses": losses[..4],
        "launches": first.launches,
        "compiles": first.compiles,
    });
    if std::env::args().any(|argument| argument == "--solo") {
        let start = Instant::now();
        let solo = (0..JOBS).map(|number| train(number, &data)).collect::<markstep::Result<Vec<_>>>()?;
        figures["solo_s"] = start.elapsed().as_secs_f64().into();
        figures["solo_difference"] =
            solo.iter().zip(&losses).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max).into();
    }
    println!("{figures}");
    Ok(())
}
