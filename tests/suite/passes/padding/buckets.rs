//! A step's program follows from its sizes and from which of them vary, whatever came before.

use markstep::nn::{Attention, Conv, MultiheadAttention};
use markstep::prelude::*;
use markstep::{BackendKind, ConvOptions, Runtime, assert_no_recompile, checkpoint};

use super::labels;
use crate::helpers::*;
use crate::support::properties::runtime;

/// Gives how many programs `test` has compiled.
fn count_compiles(test: impl FnOnce()) -> u64 {
    let runtime = runtime(BackendKind::Interpreter, |_| {});
    runtime.enter(test);
    runtime.metrics().compiles
}

fn compiles() -> u64 {
    Runtime::current().unwrap().metrics().compiles
}

/// The model with its weights computed, so that they are no part of what a test counts.
fn stored<M>(model: M) -> M {
    on_interpreter(|| mark_step().unwrap());
    model
}

fn total(size: usize) {
    assert_eq!(value(&Tensor::new(vec![1f32; size]).sum(..)), size as f64);
}

fn last_padding() -> Option<String> {
    Runtime::current().unwrap().recompiles().pop().unwrap().padding
}

#[test]
fn each_size_has_its_fixed_bucket_and_the_first_stays_exact() {
    on_interpreter(|| {
        total(100);
        assert_eq!(last_padding(), None);
        for (size, capacity) in
            [(3, 4), (5, 8), (17, 32), (33, 48), (49, 64), (101, 128), (129, 192), (1_025, 1_536)]
        {
            total(size);
            let expected = format!("its sizes keep changing, so they were padded: {size} to {capacity}");
            assert_eq!(last_padding(), Some(expected));
        }
        let misses = Runtime::current().unwrap().metrics().step_misses;
        total(100);
        assert_eq!(Runtime::current().unwrap().metrics().step_misses, misses);
    });
}

#[test]
fn nothing_in_a_compiled_bucket_compiles_however_often_it_comes() {
    let sizes = [128, 127].into_iter().chain(97..128).chain([111; 300]).chain([128; 300]);
    assert_eq!(count_compiles(|| sizes.for_each(total)), 2);
}

#[test]
fn a_new_size_in_a_bucket_is_not_cut_again() {
    let layers = stored(mlp(&[4; 40]));
    let result = |len: usize| {
        let rows = forward(&layers, &wave(0.0, &[len, 4])).flip(0);
        values(&Tensor::cat([rows.i(len / 3..), rows.i(1..), rows], 0).cumsum(0).i(-1))
    };
    let lengths = [80, 66, 72, 70, 67, 69, 68, 71];
    let expected =
        runtime(BackendKind::Interpreter, |config| config.padding = false).enter(|| lengths.map(result));
    let padded = runtime(BackendKind::Interpreter, |_| {});
    padded.enter(|| {
        lengths[..3].iter().for_each(|&len| _ = result(len));
        let before = padded.metrics();
        for (&len, expected) in lengths.iter().zip(&expected).skip(3) {
            assert_close(&Tensor::new(result(len)), expected, 1e-5);
        }
        let after = padded.metrics();
        assert_eq!([after.step_misses - before.step_misses, after.cuts - before.cuts], [5, 0]);
    });
}

#[test]
fn the_switch_turns_padding_off() {
    let runtime = runtime(BackendKind::Interpreter, |config| config.padding = false);
    runtime.enter(|| (17..25).for_each(total));
    assert_eq!(runtime.metrics().compiles, 8);
}

#[test]
fn sizes_that_follow_from_a_length_need_no_buckets_of_their_own() {
    let conv = stored(Conv::new(1, 2, [3], ConvOptions::new().stride(2).padding(1)));
    let step = |len: usize| {
        let x = wave(0.0, &[3, len]);
        let differences = (x.i((.., 1..)) - x.i((.., ..len - 1))).flatten(0, 1).square().mean(..);
        value(&(differences + conv.forward(&x.unsqueeze(1)).max(..)));
    };
    // The first, and those of 48, 64, 96 and 128.
    assert_eq!(count_compiles(|| [128, 100].into_iter().chain(40..=128).for_each(step)), 5);
}

#[test]
fn two_sizes_that_happen_to_be_equal_need_no_other_program() {
    on_interpreter(|| {
        let step = |[rows, columns]: [usize; 2]| {
            let x = wave(0.0, &[rows, columns]);
            value(&(x.reshape([columns, 1, rows]).cumsum(0).sum(..) + x.max(..)));
        };
        [[9, 10], [11, 13]].into_iter().for_each(step);
        assert_no_recompile(|| [[12, 12], [16, 16], [16, 9]].into_iter().for_each(step));
    });
}

#[test]
fn a_service_compiles_the_same_few_programs_in_any_order() {
    let attention = stored(MultiheadAttention::new(8, 2));
    let requests = Vec::from_iter((0..120).map(|it| [1 + it * it / 7 % 2, 4 + it * 7 % 19]));
    let serve = |&[rows, tokens]: &[usize; 2]| {
        values(&attention.forward(&wave(0.0, &[rows, tokens, 8]), &Attention::new()).mean(1));
    };
    let forward = count_compiles(|| requests.iter().for_each(serve));
    let backward = count_compiles(|| requests.iter().rev().for_each(serve));
    assert!(forward <= 10 && backward <= 10, "{forward} and {backward}");
}

#[test]
fn branches_with_lengths_of_their_own_compile_for_each_bucket_and_not_for_each_combination() {
    let model = stored((Vec::from_iter((0..9).map(|_| mlp(&[2, 3, 2]))), Linear::new(18, 1)));
    let train = |runtime: Runtime| {
        let (mut model, mut optimizer) = (model.clone(), AdamW::new(1e-2));
        let mut step = |lengths: [usize; 9]| {
            train(&mut model, &mut optimizer, |(branches, head)| {
                let last = |(branch, len)| forward(branch, &wave(0.0, &[len, 2])).cumsum(0).i(-1);
                head.forward(&Tensor::cat(branches.iter().zip(lengths).map(last), 0)).square().sum(..)
            })
        };
        runtime.enter(|| {
            // Each branch meets each bucket, but always beside the same buckets of the others.
            let turn =
                |turn: usize| std::array::from_fn(|branch| [10, 40, 70][(turn + branch) % 3] + branch + turn);
            let mut losses = Vec::from_iter((0..6).map(turn).map(&mut step));
            let early = compiles();
            let mixed = |it: usize| std::array::from_fn(|branch| 10 + (it + 3) * (branch + 5) * 37 % 113);
            losses.extend((0..12).map(mixed).map(&mut step));
            (losses, compiles() - early)
        })
    };
    let (expected, _) = train(runtime(BackendKind::Interpreter, |config| config.padding = false));
    let (actual, late_compiles) = train(runtime(BackendKind::Interpreter, |_| {}));
    on_interpreter(|| assert_close(&Tensor::new(actual), &expected, 1e-5));
    assert_eq!(late_compiles, 0);
}

#[test]
fn models_of_other_widths_are_not_padded_to_one_another() {
    let models = stored(Vec::from_iter((0..70).map(|it| mlp(&[2, 3 + it, 2]))));
    let round =
        |rows: usize| models.iter().for_each(|model| _ = values(&forward(model, &wave(0.0, &[rows, 2]))));
    on_interpreter(|| {
        round(9);
        assert_eq!((compiles(), last_padding()), (70, None));
        round(10);
        assert_eq!(last_padding().unwrap(), "its sizes keep changing, so they were padded: 10 to 16");
        assert_no_recompile(|| (9..=16).for_each(round));
    });
}

#[test]
fn nor_are_weights_that_only_an_optimizer_knows_for_such() {
    on_interpreter(|| {
        for width in [5, 6, 7] {
            let mut weight = wave(0.0, &[width]);
            train(&mut weight, &mut AdamW::new(1e-2), |weight| weight.square().sum(..));
            assert_eq!(last_padding(), None);
        }
    });
}

/// The bits of each loss, in steps whose sums round differently when they are padded.
fn train_until(last: u64, model: &mut Mlp, optimizer: &mut AdamW) -> Vec<u64> {
    let first = optimizer.steps();
    let step = |step: u64| {
        let rows = [150, 150, 201, 150, 133, 170][step as usize % 6];
        let (x, y) = (wave(step as f64, &[rows, 4]), labels(&[rows], 3));
        train(model, optimizer, |model| cross_entropy(&forward(model, &x), &y)).to_bits()
    };
    (first..last).map(step).collect()
}

fn seeded_run() -> (Mlp, AdamW) {
    markstep::seed(0);
    (mlp(&[4, 16, 3]), AdamW::new(1e-2))
}

#[test]
#[ignore = "the second process of the next test"]
fn resumes_and_reports() {
    let Some(path) = std::env::var_os("CHECKPOINT") else { return };
    let (mut model, mut optimizer) = seeded_run();
    checkpoint::resume(path, &mut model, &mut optimizer).unwrap();
    on_xla(|_| {
        train_until(optimizer.steps() + 1, &mut model, &mut optimizer);
        eprintln!("{:?}", (last_padding(), train_until(12, &mut model, &mut optimizer)));
    });
}

#[test]
fn a_resumed_run_pads_as_the_whole_one_did() {
    let folder = tempfile::tempdir().unwrap();
    // The first is before any size has changed, and the second before the first size comes again.
    for saved in [2, 3] {
        let path = folder.path().join(saved.to_string());
        let (mut model, mut optimizer) = seeded_run();
        let bits = on_xla(|_| {
            train_until(saved, &mut model, &mut optimizer);
            checkpoint::save_training(&path, &model, &optimizer).unwrap();
            train_until(12, &mut model, &mut optimizer).split_off(1)
        });
        let padding = (saved == 2).then_some("its sizes keep changing, so they were padded: 201 to 256");
        let (is_ok, report) =
            outcome(subprocess("passes::padding::buckets::resumes_and_reports").env("CHECKPOINT", path));
        assert!(is_ok && report.contains(&format!("{:?}", (padding, &bits))), "{report}\n{bits:?}");
    }
}

#[test]
fn a_damaged_record_of_sizes_is_refused() {
    on_interpreter(|| {
        let file = tempfile::NamedTempFile::new().unwrap();
        let (mut model, mut optimizer) = seeded_run();
        train_until(3, &mut model, &mut optimizer);
        checkpoint::save_training(file.path(), &model, &optimizer).unwrap();
        let mut bytes = std::fs::read(file.path()).unwrap();
        let start = bytes.windows(6).position(|it| it == b"false,").unwrap();
        bytes[start..][..5].copy_from_slice(b"true ");
        std::fs::write(file.path(), bytes).unwrap();
        let error = checkpoint::resume(file.path(), &mut model, &mut optimizer).unwrap_err().to_string();
        assert!(error.ends_with("its markstep_sizes is damaged: it does not match its checksum"), "{error}");
    });
}
