//! The properties that need XLA. A compile costs far more than a small program, so each runs a pack of them at once.

use std::sync::LazyLock;

use markstep::internals::*;
use markstep::{BackendKind, RewriteLevel, Runtime};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::generate::{Program, Values};
use super::generate_steps::{repeated, step};
use super::oracle::{expose_inexact_ops, judge};
use super::properties::{Match, runtime};
use super::scripts::{self, Observation};
use super::training::training_equals_its_reference;

/// The programs in a pack.
pub const PACK: usize = 64;

/// The training loops for each input.
const LOOPS: usize = 16;

static XLA: LazyLock<Runtime> = LazyLock::new(|| xla(RewriteLevel::Default));
/// The default rewrites may reorder a sum across other ops, which with extreme values can give any result.
static EXACT_XLA: LazyLock<Runtime> = LazyLock::new(|| xla(RewriteLevel::Exact));

/// With the default cuts, loops and kernels. No pack comes back, and its programs are large, so few are kept.
fn xla(level: RewriteLevel) -> Runtime {
    runtime(BackendKind::Pjrt, |config| (config.rewrite, config.cache_entries) = (level, 16))
}

/// The bytes of each program. The first has the fuzzer's own, so that a small change of them is a small change of it.
pub fn unpack(bytes: &[u8]) -> Vec<Vec<u8>> {
    let stream = |program: u64| {
        (0..32).flat_map(|word| xxh3_64_with_seed(bytes, program << 8 | word).to_le_bytes()).collect()
    };
    std::iter::once(bytes.to_vec()).chain((1..PACK as u64).map(stream)).collect()
}

/// How much of a pack was put to the test.
#[derive(Clone, Copy, Debug, Default)]
pub struct Coverage {
    pub outputs: usize,
    /// The outputs that had a right answer to compare with.
    pub judged: usize,
}

/// Random graphs of primitives with their gradients, the values that they are given, and all of them as one program.
pub fn random_pack(bytes: &[u8]) -> (Vec<Program>, Values, Program) {
    let sources = unpack(bytes);
    let [values, sizes, repeats] = sources[1][253..] else { unreachable!("a stream has 256 bytes") };
    let values = if values % 3 == 0 { Values::Finite } else { Values::Any };
    // One large array makes XLA compile the whole segment with its other, slower emitters.
    let mut programs: Vec<Program> =
        sources.iter().map(|bytes| step(bytes, values, sizes % 4 == 0)).collect();
    if repeats % 2 == 0 {
        programs[PACK - 1] = repeated(&step(&sources[PACK - 1], values, false), &sources[2], values);
    }
    let mut pack = Program::default();
    for program in &mut programs {
        if values == Values::Any {
            expose_inexact_ops(&mut program.graph);
        }
        pack.append(program);
    }
    (programs, values, pack)
}

/// A random pack gives on XLA what it gives on the interpreter.
pub fn xla_equals_the_interpreter(bytes: &[u8]) -> Coverage {
    let (programs, values, pack) = random_pack(bytes);
    let runtime = if values == Values::Finite { &XLA } else { &EXACT_XLA };
    let actual = pack.run(runtime);
    check_pack(&programs, values, &actual).unwrap_or_else(|(index, error)| {
        let program = &programs[index];
        let alone = if check(program, values, &program.run(runtime)).is_err() { "also" } else { "not" };
        panic!("{error}, {alone} when run alone, in\n{}", program.graph)
    })
}

/// Returns how many of the outputs could be judged.
pub fn check(program: &Program, values: Values, actual: &[Literal]) -> Result<usize, String> {
    match values {
        Values::Any => judge(program, actual),
        Values::Finite => program.compare(actual, Match::Value).map(|()| actual.len()),
    }
}

/// `actual` are the outputs of each program in turn. An error comes with the position of its program.
pub fn check_pack(
    programs: &[Program],
    values: Values,
    mut actual: &[Literal],
) -> Result<Coverage, (usize, String)> {
    let mut coverage = Coverage { outputs: actual.len(), judged: 0 };
    for (index, program) in programs.iter().enumerate() {
        let own =
            actual.split_off(..program.graph.outputs.len()).expect("the pack has every program's outputs");
        coverage.judged += check(program, values, own).map_err(|error| (index, error))?;
    }
    Ok(coverage)
}

/// Random tensor code gives on XLA what it gives on the interpreter, with no rewrite, no donation and no cache hit.
pub fn lazy_equals_the_interpreter(bytes: &[u8]) {
    let first_error = |sources: &[Vec<u8>], round: u64| {
        let reference = runtime(BackendKind::Interpreter, |config| config.rewrite = RewriteLevel::Off);
        let expected = reference.enter(|| scripts::run(sources, round, true));
        let actual = XLA.enter(|| scripts::run(sources, round, false));
        expected.into_iter().zip(actual).enumerate().find_map(|(index, (expected, actual))| {
            let differs = |(a, b): &(&Observation, &Observation)| !a.matches(b);
            let (wanted, got) = expected.seen.iter().zip(&actual.seen).find(differs)?;
            Some((index, format!("{got:?} should be {wanted:?} in\n{}", actual.log)))
        })
    };
    let sources = unpack(bytes);
    // The second round meets the caches with other values.
    for round in 0..2 {
        if let Some((index, error)) = first_error(&sources, round) {
            let alone = if first_error(&sources[index..=index], round).is_some() { "also" } else { "not" };
            panic!("in round {round}, and {alone} when run alone, {error}");
        }
    }
}

/// Random training loops give what they give op by op. The first runs on XLA, and a few more on the interpreter, which compiles nothing.
pub fn training_equals_op_by_op(bytes: &[u8]) {
    let on_two_devices = |backend, rewrite| {
        runtime(backend, |config| {
            config.cpu_devices = 2;
            config.rewrite = rewrite;
        })
    };
    let reference = on_two_devices(BackendKind::Interpreter, RewriteLevel::Off);
    for (number, source) in unpack(bytes).iter().take(LOOPS).enumerate() {
        let backend = if number == 0 { BackendKind::Pjrt } else { BackendKind::Interpreter };
        training_equals_its_reference(&on_two_devices(backend, RewriteLevel::Default), &reference, source);
    }
}
