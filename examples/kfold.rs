//! Cross-validates with independent jobs, shared out among the devices. Each has its own model, optimizer and number
//! of steps, and all read one copy of the data. The steps of those on one device run as one batch.

#[path = "support/devices.rs"]
mod devices;
#[path = "models/digits.rs"]
mod digits;

use anyhow::{Result, ensure};
use digits::Mlp;
use markstep::data::Batcher;
use markstep::parallel::{Jobs, device_count, on_device};
use markstep::prelude::*;

const FOLDS: usize = 8;

struct Outcome {
    steps: u64,
    accuracy: f32,
}

fn validate(fold: usize, (images, labels): &(Tensor, Tensor)) -> markstep::Result<Outcome> {
    let rows = 0..(images.size(0) / FOLDS * FOLDS) as i64;
    let (held_out, kept): (Vec<i64>, Vec<i64>) = rows.partition(|&row| row as usize % FOLDS == fold);
    let (held_out, kept) = (Tensor::new(held_out), Tensor::new(kept));
    markstep::seed(fold as u64);
    let (mut model, mut optimizer) = (Mlp::new(32), AdamW::new(1e-2));
    let batcher = Batcher::new(kept.size(0), 64).shuffled(fold as u64).drop_last();
    for batch in (0..).flat_map(|epoch| batcher.epoch(epoch)).take(150 + 25 * fold) {
        let (_, grads) = value_and_grad(&mut model, |model| {
            let rows = kept.i(&batch);
            cross_entropy(&model.forward(&images.i(&rows)), &labels.i(&rows))
        });
        optimizer.step(&mut model, grads);
        mark_step()?;
    }
    let is_right = model.forward(&images.i(&held_out)).argmax(-1).eq(labels.i(&held_out));
    Ok(Outcome { steps: optimizer.steps(), accuracy: is_right.mean(..).item()? })
}

pub fn run() -> Result<()> {
    let data = digits::load(|_| true)?;
    let workers = device_count()?.min(FOLDS);
    let outcomes = Jobs::new().on(0..workers).run(0..FOLDS, |fold| Ok(validate(fold, &data)?))?;
    let outcomes = outcomes.into_iter().collect::<Result<Vec<_>, _>>().map_err(anyhow::Error::from_boxed)?;
    for (fold, Outcome { steps, accuracy }) in outcomes.iter().enumerate() {
        println!("fold {fold}: {:.2}% after {steps} steps", 100.0 * accuracy);
        ensure!(*accuracy > 0.9, "fold {fold} has not learned");
    }

    // A job gives the same by itself, but for rounding, which may tip one image.
    let last = workers - 1;
    let again = on_device(last, || validate(2, &data))??;
    ensure!(
        (again.accuracy - outcomes[2].accuracy).abs() < 0.005,
        "fold 2 came out differently on device {last}"
    );
    println!("fold 2 gives the same on device {last}");
    let Err(error) = on_device(device_count()?, || ()) else {
        anyhow::bail!("a missing device was accepted")
    };
    println!("one device too far: {error}");
    Ok(())
}

fn main() -> Result<()> {
    devices::start(2)?;
    run()
}
