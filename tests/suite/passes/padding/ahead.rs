//! A service compiles for its ranges of sizes ahead, and then refuses to compile.

use std::ops::RangeInclusive;

use markstep::internals::remote_runtime;
use markstep::nn::{Attention, MultiheadAttention};
use markstep::prelude::*;
use markstep::{BackendKind, ConvOptions, Error, Result, Runtime, precompile};

use crate::helpers::*;
use crate::support::properties::{config, runtime};

fn embed(attention: &MultiheadAttention, [rows, tokens]: [usize; 2]) -> Result<Vec<f32>> {
    attention.forward(&wave(0.0, &[rows, tokens, 8]), &Attention::new()).mean(1).to_vec()
}

#[test]
fn every_size_in_the_ranges_finds_its_program_and_any_other_is_refused() {
    let attention = MultiheadAttention::new(8, 2);
    let exact = runtime(BackendKind::Interpreter, |config| config.padding = false);
    // Fewer entries than programs, which stay all the same.
    let service = runtime(BackendKind::Interpreter, |config| config.cache_entries = 2);
    service.enter(|| {
        // Its exact program is not one that the others can use.
        embed(&attention, [3, 7]).unwrap();
        precompile([1..=5, 1..=40], |sizes| embed(&attention, sizes).map(drop)).unwrap();
        service.allow_compiles(false);

        let Err(Error::Compile(message)) = embed(&attention, [2, 49]) else { panic!("it compiled") };
        assert!(
            message
                .starts_with("compiles are not allowed, and to_vec at tests/suite/passes/padding/ahead.rs"),
            "{message}"
        );
        assert!(message.contains("→ 49"), "{message}");
        for sizes in sampled(7, (1..=5).flat_map(|rows| (1..=40).map(move |tokens| [rows, tokens]))) {
            let expected = exact.enter(|| embed(&attention, sizes)).unwrap();
            let actual = embed(&attention, sizes).unwrap_or_else(|error| panic!("{sizes:?}: {error}"));
            assert!(actual.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5), "{sizes:?}");
        }
        service.allow_compiles(true);
        embed(&attention, [2, 49]).unwrap();
    });
}

#[test]
fn it_finds_where_a_derived_size_or_a_branch_changes_the_program() {
    let step = |[len]: [usize; 1]| {
        let x = wave(0.0, &[len / 3 + 5]);
        let x = if len > 77 { x.tanh() } else { x.exp() };
        (x.sum(..) + wave(0.0, &[len]).max(..)).item::<f32>().map(drop)
    };
    on_interpreter(|| {
        precompile([2..=200], step).unwrap();
        Runtime::current().unwrap().allow_compiles(false);
        (2..=200).for_each(|len| step([len]).unwrap_or_else(|error| panic!("{len}: {error}")));
    });
}

fn read_sum(rows: usize, width: usize) -> Result<()> {
    wave(0.0, &[rows, width]).sum(..).item::<f32>().map(drop)
}

#[test]
fn a_refused_step_does_not_change_the_programs_of_the_others() {
    on_interpreter(|| {
        (2..=20).for_each(|rows| read_sum(rows, 3).unwrap());
        Runtime::current().unwrap().allow_compiles(false);
        assert!(matches!(read_sum(5, 4), Err(Error::Compile(_))));
        (2..=20).for_each(|rows| read_sum(rows, 3).unwrap());
    });
}

#[test]
fn a_copy_of_the_disk_cache_serves_a_runtime_that_never_compiles() {
    let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let step = |[len]: [usize; 1]| wave(0.0, &[len]).sum(..).item::<f32>().map(drop);
    let start = |number: usize| {
        runtime(BackendKind::Pjrt, |config| config.cache_dir = Some(folders[number].path().into()))
    };
    start(0).enter(|| precompile([5..=16], step)).unwrap();
    for entry in folders[0].path().read_dir().unwrap().map(Result::unwrap) {
        std::fs::copy(entry.path(), folders[1].path().join(entry.file_name())).unwrap();
    }
    let service = start(1);
    service.allow_compiles(false);
    service.enter(|| {
        precompile([5..=16], step).unwrap();
        (5..=16).for_each(|len| step([len]).unwrap());
    });
    assert_eq!(service.metrics().compiles, 0);
}

/// Gives how many runs `precompile` took.
#[track_caller]
fn assert_all_are_served(ranges: [RangeInclusive<usize>; 2], step: impl Fn([usize; 2]) -> Tensor) -> usize {
    let run = |sizes| step(sizes).to_vec::<f32>().map(drop);
    let mut runs = 0;
    on_interpreter(|| {
        let counted = |sizes| {
            runs += 1;
            run(sizes)
        };
        precompile(ranges.clone(), counted).unwrap();
        Runtime::current().unwrap().allow_compiles(false);
        let [rows, columns] = ranges;
        for sizes in rows.flat_map(|a| columns.clone().map(move |b| [a, b])) {
            run(sizes).unwrap_or_else(|error| panic!("{sizes:?}: {error}"));
        }
    });
    runs
}

#[test]
fn it_finds_the_ops_that_a_remainder_chooses() {
    assert_all_are_served([1..=1, 8..=300], |[_, len]| wave(0.0, &[len]).unfold(0, 8, 4).sum(..));
    assert_all_are_served([4..=18, 4..=18], |[a, b]| wave(0.0, &[1, 1, a, b]).adaptive_avg_pool2d([2, 2]));
}

#[test]
fn a_sum_of_sizes_does_not_take_a_run_for_each_pair() {
    let runs = assert_all_are_served([1..=70, 1..=70], |[a, b]| wave(0.0, &[a + b]).max(..));
    assert!(runs < 70 * 70 / 5, "{runs}");
}

#[test]
fn nothing_later_changes_the_programs_of_declared_sizes() {
    on_interpreter(|| {
        precompile([2..=40], |[rows]| read_sum(rows, 3)).unwrap();
        precompile([2..=8], |[rows]| read_sum(rows, 5)).unwrap();
        [(5, 4), (6, 7)].into_iter().for_each(|(rows, width)| read_sum(rows, width).unwrap());
        Runtime::current().unwrap().allow_compiles(false);
        (2..=40).for_each(|rows| read_sum(rows, 3).unwrap());
        (2..=8).for_each(|rows| read_sum(rows, 5).unwrap());
    });
}

#[test]
fn training_that_is_compiled_ahead_draws_the_same_numbers() {
    let step = |(model, optimizer): &mut (Mlp, AdamW), rows: usize| {
        train(model, optimizer, |model| forward(model, &wave(0.0, &[rows, 3])).dropout(0.5).square().mean(..))
    };
    let run = |is_ahead: bool| {
        markstep::seed(0);
        let mut state = (mlp(&[3, 4, 2]), AdamW::new(1e-2));
        if is_ahead {
            let twice = |[rows]: [usize; 1]| -> Result<()> {
                let mut copy = state.clone();
                step(&mut copy, rows);
                step(&mut copy, rows);
                Ok(())
            };
            precompile([5..=20], twice).unwrap();
            Runtime::current().unwrap().allow_compiles(false);
        }
        Vec::from_iter([7, 20, 5, 13, 7].map(|rows| step(&mut state, rows)))
    };
    let [expected, actual] = [false, true].map(|is_ahead| on_interpreter(|| run(is_ahead)));
    on_interpreter(|| assert_close(&Tensor::new(actual), &expected, 1e-5));
}

#[test]
fn an_accelerators_exact_array_is_padded_without_a_new_program() {
    let (service, _) = remote_runtime(config(BackendKind::Pjrt)).unwrap();
    service.enter(|| {
        let total = |x: &Tensor| x.sum(..).item::<f32>();
        precompile([5..=16], |[len]| total(&wave(0.0, &[len])).map(drop)).unwrap();
        let on_device = Tensor::new(vec![1f32; 7]).exp().log();
        mark_step().unwrap();
        service.allow_compiles(false);
        assert!((total(&on_device).unwrap() - 7.0).abs() < 1e-5);
    });
}

#[test]
fn what_it_cannot_do_is_refused() {
    fn never(_: [usize; 1]) -> Result<()> {
        panic!("it ran")
    }
    on_interpreter(|| {
        let (least, greatest) = (3, 2);
        assert_eq!(
            panic_message(|| precompile([least..=greatest], never)),
            "precompile: the range 3..=2 is empty"
        );
        assert!(panic_message(|| precompile([0..=usize::MAX], never)).contains("no tensor is as long"));
        let error = precompile([1..=9], |_| Result::<()>::Ok(())).unwrap_err().to_string();
        assert!(error.contains("precompile saw no step"), "{error}");
        // A stride is compiled in.
        let strided = |[step]: [usize; 1]| {
            wave(0.0, &[1, 1, 2])
                .conv(&wave(1.0, &[1, 1, 1]), None, &ConvOptions::new().stride(step))
                .item::<f32>()
                .map(drop)
        };
        let error = precompile([2..=100_000], strided).unwrap_err().to_string();
        assert!(error.contains("met over 4096 sets of sizes"), "{error}");
    });
    let exact = runtime(BackendKind::Interpreter, |config| config.padding = false);
    assert!(matches!(exact.enter(|| precompile([1..=2], never)), Err(Error::Config(_))));
}
