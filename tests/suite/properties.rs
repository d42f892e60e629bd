//! Seeded property tests. `PROPTEST_RNG_SEED` tries other cases, and `THOROUGH` or `PROPTEST_CASES` more.

use std::cell::Cell;

use markstep::BackendKind;
use proptest::collection::vec;
use proptest::prelude::any;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::helpers::effort;
use crate::support::generate::{Values, program};
use crate::support::packs::{
    lazy_equals_the_interpreter, training_equals_op_by_op, xla_equals_the_interpreter,
};
use crate::support::properties::*;
use crate::support::transforms::{
    batched_equals_looped, control_flow_survives_the_pipeline, scanned_equals_looped,
    transformed_equals_plain,
};

pub fn for_any_bytes(cases: u32, len: usize, property: impl Fn(&[u8])) {
    let mut config = Config { failure_persistence: None, max_shrink_iters: 400, ..Config::default() };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = cases;
    }
    if cases <= 10 {
        // Such a property is too slow to run again and again, and names the program that failed.
        config.max_shrink_iters = 0;
    }
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(0);
    }
    let outcome = TestRunner::new(config).run(&vec(any::<u8>(), len / 2..len), |bytes| {
        property(&bytes);
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

#[test]
fn xla_computes_what_the_interpreter_does() {
    let (outputs, judged) = (Cell::new(0), Cell::new(0));
    for_any_bytes(effort(4, 10), 256, |bytes| {
        let coverage = xla_equals_the_interpreter(bytes);
        outputs.set(outputs.get() + coverage.outputs);
        judged.set(judged.get() + coverage.judged);
    });
    assert!(
        judged.get() * 10 > outputs.get() * 8,
        "only {judged:?} of {outputs:?} outputs had a right answer"
    );
}

#[test]
fn lazy_tensor_code_computes_what_the_interpreter_does() {
    for_any_bytes(effort(2, 5), 256, lazy_equals_the_interpreter);
}

#[test]
fn a_training_step_that_parts_from_the_last_is_noticed() {
    for_any_bytes(effort(1, 3), 256, training_equals_op_by_op);
}

#[test]
fn rewriting_keeps_results_and_never_costs_more() {
    for_any_bytes(500, 200, rewritten_equals_original);
}

#[test]
fn cutting_at_any_limit_keeps_results() {
    for_any_bytes(effort(50, 150), 1200, cut_equals_uncut);
}

#[test]
fn cutting_around_planted_repeats_keeps_results() {
    for_any_bytes(effort(20, 60), 1600, cut_repeats_equal_uncut);
}

#[test]
fn planted_repeats_are_mostly_found() {
    // Of the ops that run, and of those that are compiled.
    let (run, compiled) = (Cell::new(0), Cell::new(0));
    for_any_bytes(40, 1600, |bytes| {
        let graph = planted_repeats(bytes).graph;
        // A step that is quick to compile is not searched.
        if graph.iter().filter(|(_, node)| !node.operands.is_empty() && !node.op.is_view()).count() < 512 {
            return;
        }
        let cut = cut(markstep::internals::step_of(&graph), 3_200);
        let sizes = Vec::from_iter(cut.segments.iter().map(|it| it.graph.len()));
        run.set(run.get() + cut.invocations.iter().map(|it| sizes[it.segment]).sum::<usize>());
        compiled.set(compiled.get() + sizes.iter().sum::<usize>());
    });
    assert!(run.get() > 2 * compiled.get(), "{run:?} ops ran, and {compiled:?} were compiled");
}

#[test]
fn the_text_form_round_trips() {
    for_any_bytes(300, 400, text_round_trips);
}

#[test]
fn the_parser_accepts_only_valid_graphs() {
    for_any_bytes(500, 100, |bytes| {
        let mut text = program(bytes, Values::Any, 6).graph.to_string().into_bytes();
        let position = (usize::from(bytes[0]) * 256 + usize::from(bytes[1])) % text.len();
        text[position] = b"0123456789%=,:[ "[usize::from(bytes[2] % 16)];
        parser_accepts_only_valid_graphs(&String::from_utf8(text).unwrap());
    });
}

#[test]
fn a_damaged_cache_entry_is_a_miss() {
    for_any_bytes(500, 100, damaged_entries_miss);
}

#[test]
fn lazy_evaluation_matches_eager_arithmetic() {
    for (backend, cases) in [(BackendKind::Interpreter, 300), (BackendKind::Pjrt, 15)] {
        let runtime = runtime(backend, |config| config.parameter_limit = 8);
        for_any_bytes(cases, 80, |bytes| lazy_equals_eager(&runtime, bytes));
    }
}

#[test]
fn batching_a_graph_equals_running_each_row() {
    for_any_bytes(1_000, 240, batched_equals_looped);
}

#[test]
fn loops_and_branches_keep_their_results() {
    for_any_bytes(effort(100, 300), 240, control_flow_survives_the_pipeline);
}

#[test]
fn transforms_compose_as_plain_code_does() {
    for_any_bytes(effort(50, 150), 60, transformed_equals_plain);
}

#[test]
fn hoisting_keeps_a_scans_value_and_gradients() {
    for_any_bytes(effort(20, 60), 20, scanned_equals_looped);
}
