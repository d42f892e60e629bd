//! A service compiles for its ranges of sizes ahead, and then refuses to compile.

use markstep::nn::{Attention, MultiheadAttention};
use markstep::{BackendKind, Error, Result, Runtime, precompile};

use crate::helpers::*;
use crate::support::properties::runtime;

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
            message.starts_with("compiles are not allowed, and to_vec at tests/suite/padding/ahead.rs"),
            "{message}"
        );
        assert!(message.contains("→ 49"), "{message}");
        for sizes in (1..=5).flat_map(|rows| (1..=40).map(move |tokens| [rows, tokens])) {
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

#[test]
fn a_refused_step_does_not_change_the_programs_of_the_others() {
    let step = |rows: usize, width: usize| wave(0.0, &[rows, width]).sum(..).item::<f32>().map(drop);
    on_interpreter(|| {
        precompile([2..=20], |[rows]| step(rows, 3)).unwrap();
        Runtime::current().unwrap().allow_compiles(false);
        assert!(matches!(step(5, 4), Err(Error::Compile(_))));
        (2..=20).for_each(|rows| step(rows, 3).unwrap());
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

#[test]
fn what_it_cannot_do_is_refused_before_any_run() {
    fn never<const N: usize>(_: [usize; N]) -> Result<()> {
        panic!("it ran")
    }
    on_interpreter(|| {
        let error = precompile([0..=usize::MAX, 1..=1 << 20, 1..=1 << 20], never).unwrap_err();
        assert!(error.to_string().ends_with("and the limit is 16384; narrow the ranges"), "{error}");
        let (least, greatest) = (3, 2);
        assert_eq!(
            panic_message(|| precompile([least..=greatest], never)),
            "precompile: the range 3..=2 is empty"
        );
    });
    let exact = runtime(BackendKind::Interpreter, |config| config.padding = false);
    assert!(matches!(exact.enter(|| precompile([1..=2], never)), Err(Error::Config(_))));
}
