//! The loader, padding and token files.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use markstep::data::{Batcher, Loader, TokenFile, pad_batch};
use markstep::prelude::*;
use markstep::{Error, checkpoint};

use crate::helpers::*;

/// Each batch is its rows, and some noise.
fn noisy(batcher: Batcher) -> Loader<(Tensor, Tensor)> {
    Loader::new(batcher, |selection| {
        let rows = Tensor::new(Vec::from_iter(selection.rows.iter().map(|&row| [row as f32])));
        Ok((rows.clone(), rows.randn_like()))
    })
}

fn read(batches: impl Iterator<Item = markstep::Result<(Tensor, Tensor)>>) -> Vec<[Vec<f64>; 2]> {
    batches.map(Result::unwrap).map(|(rows, noise)| [values(&rows), values(&noise)]).collect()
}

#[test]
fn a_batch_depends_on_its_position_its_seed_and_its_shard_alone() {
    on_interpreter(|| {
        let batcher = Batcher::new(10, 4).shuffled(1);
        let all = read(noisy(batcher.clone()).workers(1).batches(0..9));
        let in_order =
            Vec::from_iter((0..3).flat_map(|epoch| batcher.epoch(epoch)).map(|rows| values(&rows)));
        assert_eq!(Vec::from_iter(all.iter().map(|batch| batch[0].clone())), in_order);
        assert_eq!(read(noisy(batcher.clone()).workers(5).prefetch(1).batches(4..9)), all[4..]);
        assert_eq!(read(noisy(batcher.clone()).epoch(1)), all[3..6]);

        let first_noise = |loader: Loader<_>| read(loader.batches(0..1))[0][1][0];
        let mut noises = Vec::from_iter(all.iter().map(|batch| batch[1][0]));
        noises.extend([first_noise(noisy(batcher.clone()).seed(1)), first_noise(noisy(batcher.shard(1, 2)))]);
        noises.sort_by(f64::total_cmp);
        assert!(noises.is_sorted_by(|a, b| a < b), "{noises:?}");
    });
}

#[test]
fn a_run_that_resumes_in_mid_epoch_has_the_same_losses() {
    on_xla(|_| {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("run.safetensors");
        let run_until = |end: u64| {
            markstep::seed(0);
            let mut model = Linear::new(1, 1);
            let mut optimizer = AdamW::new(0.1);
            if path.exists() {
                checkpoint::resume(&path, &mut model, &mut optimizer).unwrap();
            }
            let mut losses = Vec::new();
            for batch in noisy(Batcher::new(12, 3).shuffled(0)).batches(optimizer.steps()..end) {
                let (x, y) = batch.unwrap();
                losses.push(train(&mut model, &mut optimizer, |model| {
                    mse_loss(&model.forward(&x), &y, Reduction::Mean)
                }));
            }
            checkpoint::save_training(&path, &model, &optimizer).unwrap();
            losses
        };
        let in_parts = [run_until(6), run_until(11)].concat();
        std::fs::remove_file(&path).unwrap();
        assert_eq!(in_parts, run_until(11));
    });
}

#[test]
fn an_error_takes_its_batchs_place_a_panic_reaches_the_loop_and_workers_stop() {
    within_a_minute(|| {
        on_interpreter(|| {
            let made = Arc::new(AtomicUsize::new(0));
            let counter = made.clone();
            let loader = Loader::new(Batcher::new(1000, 1), move |selection| {
                counter.fetch_add(1, Ordering::Relaxed);
                match selection.rows[0] {
                    1 => Err(Error::File("row 1 is damaged".into())),
                    3 => panic!("row 3 is a surprise"),
                    _ => Ok(Tensor::zeros(1)),
                }
            });
            let mut batches = loader.epoch(0);
            assert_eq!([(); 3].map(|()| batches.next().unwrap().is_ok()), [true, false, true]);
            assert_eq!(panic_message(|| batches.next()), "row 3 is a surprise");
            assert!(batches.next().is_none());
            drop(batches);
            assert!(made.load(Ordering::Relaxed) <= 6);
        })
    });
}

#[test]
fn ragged_rows_are_padded_at_their_ends() {
    on_interpreter(|| {
        let rows =
            [Tensor::new([[1f32, 2.0]]), Tensor::zeros([0, 2]), Tensor::new([[3f32, 4.0], [5.0, 6.0]])];
        let (padded, mask) = pad_batch(&rows, -1f32).unwrap();
        assert_eq!(padded.shape(), [3, 2, 2]);
        assert_eq!(values(&padded), [1.0, 2.0, -1.0, -1.0, -1.0, -1.0, -1.0, -1.0, 3.0, 4.0, 5.0, 6.0]);
        assert_eq!(values(&mask), [1.0, 0.0, 0.0, 0.0, 1.0, 1.0]);
        assert!(panic_message(|| pad_batch(&rows, 0i64)).contains("the dtype of the fill"));
    });
}

#[test]
fn a_token_file_gives_windows_or_says_why_not() {
    on_interpreter(|| {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("train.bin");
        let open = |bytes: &[u8]| {
            std::fs::write(&path, bytes).unwrap();
            TokenFile::open(&path)
        };
        let tokens = [5u16, 6, 7, 50_000, 9, 10, 11, 12].map(u16::to_le_bytes).concat();
        let mut header = 20_240_520i32.to_le_bytes().to_vec();
        header.resize(1024, 0);
        for bytes in [&tokens, &[header, tokens.clone()].concat()] {
            let file = open(bytes).unwrap();
            assert_eq!((file.token_count(), file.window_count(3), file.window_count(8)), (8, 2, 0));
            assert_eq!(
                file.windows(&[1, 0], 3).unwrap().to_vec::<i64>().unwrap(),
                [50_000, 9, 10, 11, 5, 6, 7, 50_000]
            );
            std::fs::write(&path, b"").unwrap();
            assert!(file.windows(&[1], 3).unwrap_err().to_string().contains("train.bin: cannot read it"));
        }
        assert!(open(&20_240_801i32.to_le_bytes()).unwrap_err().to_string().contains("u32"));
        assert!(open(&tokens[1..]).unwrap_err().to_string().contains("not a whole number"));
        assert!(open(b"\x93NUMPY\x01\0").unwrap_err().to_string().contains(".npy"));
    });
}
