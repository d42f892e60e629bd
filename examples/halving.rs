//! Searches for good settings by successive halving. Every trial trains for a while, and the better half go on for twice as long.
//!
//! Each trial is a job with a plain training loop, and the steps of those with one width run as one batch.

#[path = "models/digits.rs"]
mod digits;

use anyhow::{Result, ensure};
use clap::Parser;
use digits::Mlp;
use markstep::data::Batcher;
use markstep::parallel::jobs;
use markstep::prelude::*;

#[derive(Parser)]
pub struct Options {
    /// How many settings to try.
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u32).range(2..))]
    trials: u32,
    /// How many steps every trial takes before the first are dropped.
    #[arg(long, default_value_t = 20)]
    steps: usize,
}

type Data = (Tensor, Tensor);

#[derive(Debug)]
struct Settings {
    rate: f64,
    decay: f64,
    width: usize,
}

struct Trial {
    settings: Settings,
    model: Mlp,
    optimizer: AdamW,
    batcher: Batcher,
    /// On the validation set.
    loss: f32,
}

impl Trial {
    /// The rates go from 1e-5 to 1.
    fn new(number: u32, count: u32, rows: usize) -> Trial {
        let settings = Settings {
            rate: 10f64.powf(-5.0 * f64::from(number) / f64::from(count - 1)),
            decay: [0.0, 0.01, 0.1][number as usize % 3],
            width: [32, 64][number as usize % 2],
        };
        Trial {
            model: Mlp::new(settings.width),
            optimizer: AdamW::new(settings.rate).weight_decay(settings.decay),
            batcher: Batcher::new(rows, 64).shuffled(number.into()).drop_last(),
            loss: f32::INFINITY,
            settings,
        }
    }

    /// Goes on until it has taken `steps` in all.
    fn train(mut self, steps: usize, (images, labels): &Data, validation: &Data) -> markstep::Result<Trial> {
        let batches = (0..).flat_map(|epoch| self.batcher.epoch(epoch));
        for batch in batches.take(steps).skip(self.optimizer.steps() as usize) {
            let (_, grads) = value_and_grad(&mut self.model, |model| {
                cross_entropy(&model.forward(&images.i(&batch)), &labels.i(&batch))
            });
            self.optimizer.step(&mut self.model, grads);
            mark_step()?;
        }
        self.loss = cross_entropy(&self.model.forward(&validation.0), &validation.1).item()?;
        Ok(self)
    }
}

pub fn run(options: &Options) -> Result<()> {
    let is_validation = |row| digits::is_test(row + 1);
    let training = digits::load(|row| !digits::is_test(row) && !is_validation(row))?;
    let validation = digits::load(is_validation)?;
    markstep::seed(0);
    let new = |number| Trial::new(number, options.trials, training.0.size(0));
    let mut trials = Vec::from_iter((0..options.trials).map(new));
    let mut steps = options.steps;
    while trials.len() > 1 {
        let count = trials.len();
        let outcomes = jobs(trials, |trial| Ok(trial.train(steps, &training, &validation)?))?;
        trials = outcomes.into_iter().collect::<Result<_, _>>().map_err(anyhow::Error::from_boxed)?;
        trials.retain(|trial| trial.loss.is_finite());
        ensure!(!trials.is_empty(), "every trial has diverged");
        trials.sort_by(|a, b| a.loss.total_cmp(&b.loss));
        trials.truncate(count / 2);
        println!(
            "{count} trials of {steps} steps: the best loss is {:.4}, with {:?}",
            trials[0].loss, trials[0].settings
        );
        steps *= 2;
    }

    let (images, labels) = digits::load(digits::is_test)?;
    let accuracy: f32 = trials[0].model.forward(&images).argmax(-1).eq(labels).mean(..).item()?;
    println!("the winner gets {:.2}% of the test set right", 100.0 * accuracy);
    ensure!(accuracy > 0.9, "the winner has not learned");
    Ok(())
}

fn main() -> Result<()> {
    run(&Options::parse())
}
