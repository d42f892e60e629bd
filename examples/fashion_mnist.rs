//! Trains a convolutional network on Fashion-MNIST (H. Xiao, K. Rasul and R. Vollgraf, 2017), and can be stopped
//! and resumed.

mod support;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use markstep::checkpoint;
use markstep::data::{Batcher, Loader};
use markstep::prelude::*;
use markstep::tensorboard::Writer;

/// Trains a CNN on Fashion-MNIST, and prints its test accuracy after each epoch.
#[derive(Parser)]
struct Options {
    /// The folder with the four IDX files, gzipped or not. Debian's dataset-fashion-mnist installs the default
    #[arg(long, default_value = "/usr/share/datasets/fashion-mnist")]
    data: PathBuf,
    /// The number of passes over the training set, in all
    #[arg(long, default_value_t = 2)]
    epochs: u64,
    /// Save to this file as training goes, and resume from it if it exists
    #[arg(long)]
    checkpoint: Option<PathBuf>,
    /// Write the loss and the accuracy to this folder, for TensorBoard
    #[arg(long)]
    log: Option<PathBuf>,
}

const SIDE: usize = 28;
const BATCH: usize = 100;
const SAVE_EVERY: u64 = 100;

module! {
    struct Cnn { stages: Vec<(Conv, BatchNorm)>, hidden: Linear, dropout: Dropout, out: Linear }
}

impl Cnn {
    fn new() -> Cnn {
        let stage = |inputs, outputs| {
            (
                Conv::new(inputs, outputs, [3, 3], ConvOptions::new().padding(1)).without_bias(),
                BatchNorm::new(outputs),
            )
        };
        let stages = vec![stage(1, 16), stage(16, 32)];
        Cnn {
            stages,
            hidden: Linear::new(32 * 7 * 7, 128),
            dropout: Dropout::new(0.2),
            out: Linear::new(128, 10),
        }
    }

    /// From `[batch, 28, 28]` bytes to logits.
    fn forward(&mut self, images: &Tensor) -> Tensor {
        let mut x = images.unsqueeze(1) / 255.0;
        for (conv, norm) in &mut self.stages {
            x = norm.forward(&conv.forward(&x)).max_pool2d(&PoolOptions::new(2)).relu();
        }
        self.out.forward(&self.dropout.forward(&self.hidden.forward(&x.flatten(1, -1)).relu()))
    }
}

/// An IDX file of bytes: `[0, 0, 8, rank]`, each size as a big-endian `u32`, then the items.
fn read_idx(folder: &Path, name: &str, item_shape: &[usize]) -> Result<Tensor> {
    let (plain, zipped, mut bytes) = (folder.join(name), folder.join(format!("{name}.gz")), Vec::new());
    let read = if plain.is_file() {
        std::fs::File::open(&plain).and_then(|mut file| file.read_to_end(&mut bytes))
    } else {
        std::fs::File::open(&zipped)
            .and_then(|file| flate2::read::GzDecoder::new(file).read_to_end(&mut bytes))
    };
    read.with_context(|| {
        format!("cannot read {}[.gz]; install dataset-fashion-mnist or pass --data", plain.display())
    })?;
    let rank = 1 + item_shape.len();
    let (header, items) =
        bytes.split_at_checked(4 + 4 * rank).with_context(|| format!("{name} is truncated"))?;
    let shape: Vec<usize> =
        header[4..].as_chunks().0.iter().map(|size| u32::from_be_bytes(*size) as usize).collect();
    ensure!(
        header[..4] == [0, 0, 8, rank as u8] && shape[1..] == *item_shape,
        "{name} is not an IDX file of {item_shape:?} items"
    );
    ensure!(
        items.len() == shape.iter().product::<usize>(),
        "{name} has {} bytes of data for shape {shape:?}",
        items.len()
    );
    Ok(Tensor::from_slice(items, shape))
}

fn read_split(folder: &Path, split: &str) -> Result<(Tensor, Tensor)> {
    let images = read_idx(folder, &format!("{split}-images-idx3-ubyte"), &[SIDE, SIDE])?;
    let labels = read_idx(folder, &format!("{split}-labels-idx1-ubyte"), &[])?;
    ensure!(
        images.size(0) == labels.size(0) && labels.size(0) > 0,
        "the {split} files must hold equally many items, and some"
    );
    Ok((images, labels))
}

/// Half of the images are mirrored. Which ones depends only on the batch's place in the run, so a resumed run sees the same.
fn training_batches(batcher: Batcher, images: &Tensor, labels: &Tensor) -> Result<Loader<(Tensor, Tensor)>> {
    let pixels = images.to_vec::<u8>()?;
    let labels = labels.to_vec::<u8>()?;
    Ok(Loader::new(batcher, move |selection| {
        let rows = &selection.rows;
        let all = pixels.as_chunks::<{ SIDE * SIDE }>().0;
        let images = Tensor::from_slice(
            Vec::from_iter(rows.iter().map(|&row| all[row])).as_flattened(),
            [rows.len(), SIDE, SIDE],
        );
        let is_mirrored = Tensor::rand([rows.len(), 1, 1]).lt(0.5);
        let labels = Tensor::new(Vec::from_iter(rows.iter().map(|&row| labels[row])));
        Ok((is_mirrored.if_else(images.flip(2), &images), labels))
    }))
}

fn accuracy(model: &mut Cnn, (images, labels): &(Tensor, Tensor)) -> Result<f64> {
    model.set_training(false);
    let mut correct = 0;
    for rows in Batcher::new(labels.numel(), 5 * BATCH).epoch(0) {
        let right = model.forward(&images.i(&rows)).argmax(-1).eq(labels.i(&rows)).sum(..);
        correct += right.item::<i64>()?;
    }
    model.set_training(true);
    Ok(correct as f64 / labels.numel() as f64)
}

fn main() -> Result<()> {
    let options = Options::parse();
    let ((images, labels), test) = (read_split(&options.data, "train")?, read_split(&options.data, "t10k")?);
    let batcher = Batcher::new(labels.numel(), BATCH.min(labels.numel())).shuffled(0).drop_last();
    let loader = training_batches(batcher, &images, &labels)?;
    let per_epoch = loader.batches_per_epoch();
    let log = options.log.map(Writer::create).transpose()?;

    markstep::seed(0);
    let mut model = Cnn::new();
    let mut optimizer = AdamW::new(Schedule::cosine(3e-3, 1e-5, options.epochs * per_epoch).with_warmup(20));
    if let Some(path) = options.checkpoint.as_ref().filter(|path| path.exists()) {
        checkpoint::resume(path, &mut model, &mut optimizer)?;
        println!(
            "resumed at step {}, with test accuracy {:.2}%",
            optimizer.steps(),
            100.0 * accuracy(&mut model, &test)?
        );
    }

    for epoch in optimizer.steps() / per_epoch..options.epochs {
        let start = Instant::now();
        let mut batches = loader.batches(optimizer.steps()..(epoch + 1) * per_epoch);
        let progress = support::progress(batches.len(), "batches");
        let mut last_loss = f32::NAN;
        for batch in progress.wrap_iter(&mut batches) {
            let (images, labels) = batch?;
            let (loss, grads) =
                value_and_grad(&mut model, |model| cross_entropy(&model.forward(&images), &labels));
            optimizer.step(&mut model, grads);
            if let Some(log) = &log {
                log.scalar("loss", &loss, optimizer.steps());
            }
            mark_step()?;
            last_loss = loss.item()?;
            progress.set_message(format!("loss {last_loss:.3}"));
            let is_due = optimizer.steps() % SAVE_EVERY == 0 || optimizer.steps() % per_epoch == 0;
            if let Some(path) = options.checkpoint.as_ref().filter(|_| is_due) {
                checkpoint::save_training(path, &model, &optimizer)?;
            }
        }
        progress.finish_and_clear();
        let waiting = 100.0 * batches.waited().div_duration_f64(start.elapsed());
        let accuracy = 100.0 * accuracy(&mut model, &test)?;
        println!(
            "epoch {}: loss {last_loss}, test accuracy {accuracy:.2}%, {waiting:.1}% of the time waiting for data",
            epoch + 1
        );
        if let Some(log) = &log {
            log.scalar("accuracy", accuracy, optimizer.steps());
        }
    }
    log.as_ref().map(Writer::flush).transpose()?;
    Ok(())
}
