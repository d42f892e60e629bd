//! Exports, run by JAX through its public API and with no flag. `JAX_PYTHON` names a Python that has it, and `safetensors`.

use std::collections::BTreeMap;
use std::process::Command;

use markstep::checkpoint::{self, Weights};
use markstep::nn::KvCache;

use super::axes::*;
use super::*;
use crate::workloads::models::gpt2::Gpt;

/// The first result for each value of the export's only input. Any caches go from each call to the next.
fn in_jax(exported: &Exported, model: &impl Module, input: &str, calls: &[Tensor]) -> Vec<Tensor> {
    let folder = tempfile::tempdir().unwrap();
    exported.save(&folder, model).unwrap();
    let named = calls.iter().enumerate().map(|(number, value)| (number.to_string(), value.clone()));
    checkpoint::save(folder.path().join("calls.safetensors"), &BTreeMap::from_iter(named)).unwrap();
    let mut command = Command::new(std::env::var_os("JAX_PYTHON").expect("JAX_PYTHON is set"));
    command
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/run_export.py"))
        .arg(folder.path())
        .arg(input);
    let output = command.env_remove("XLA_FLAGS").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let results = Weights::open(folder.path().join("results.safetensors")).unwrap();
    let result = |number: usize| {
        let result = results.get(&number.to_string()).unwrap();
        Tensor::from_slice(&result.to_vec::<f32>().unwrap(), result.shape())
    };
    (0..calls.len()).map(result).collect()
}

#[track_caller]
fn assert_same(actual: &Tensor, expected: &Tensor) {
    assert_eq!(actual.shape(), expected.shape());
    assert_close(actual, &values(expected), 1e-4);
}

#[test]
#[ignore = "needs JAX"]
fn a_decoder_that_is_exported_once_gives_our_logits_at_any_length() {
    let model = gpt();
    let calls = [tokens(1, 1), tokens(2, 13), tokens(8, 48)];
    let results = in_jax(&export_decoder(&model, 0, Gpt::forward), &model, "tokens", &calls);
    for (logits, tokens) in results.iter().zip(&calls) {
        assert_same(logits, &model.forward(tokens, &mut []));
    }
}

#[test]
#[ignore = "needs JAX"]
fn caches_are_state_that_goes_from_call_to_call() {
    fn check<M: Module + Clone>(model: M, forward: fn(&M, &Tensor, &mut [KvCache]) -> Tensor) {
        let calls = [29, 1, 17, 1].map(|length| tokens(2, length));
        let results = in_jax(&export_decoder(&model, 2, forward), &model, "tokens", &calls);
        let mut caches = vec![KvCache::new(48); 2];
        for (logits, tokens) in results.iter().zip(&calls) {
            assert_same(logits, &forward(&model, tokens, &mut caches));
        }
    }
    check(gpt(), Gpt::forward);
    check(rotated(), rotated_logits);
}

#[test]
#[ignore = "needs JAX"]
fn every_kind_of_instruction_gives_our_results() {
    let calls = [[2, 2], [17, 23], [3, 4_500]].map(|shape| wave(0.0, &shape));
    for &(name, function) in FUNCTIONS {
        println!("{name}");
        let results = in_jax(&export_function(function).unwrap(), &(), "x", &calls);
        for (result, x) in results.iter().zip(&calls) {
            assert_same(result, &function(x));
        }
    }
}

#[test]
#[ignore = "needs JAX"]
fn fixed_shapes_need_no_flag_either() {
    let x = wave(0.0, &[64, 300]);
    let function = |x: &Tensor| Tensor::cat(FUNCTIONS.iter().map(|(_, it)| it(x).reshape(-1)), 0);
    let exported = export(&(), [("x", &x)], |_, [x]| vec![function(x)]).unwrap();
    let all = in_jax(&exported, &(), "x", std::slice::from_ref(&x)).remove(0);
    let mut start = 0;
    for (name, function) in FUNCTIONS {
        println!("{name}");
        let expected = function(&x).reshape(-1);
        assert_same(&all.narrow(0, start, expected.numel()), &expected);
        start += expected.numel();
    }
}

#[test]
#[ignore = "needs JAX"]
fn bad_data_and_a_full_cache_give_nan() {
    let model = gpt();
    let exported = export_decoder(&model, 2, Gpt::forward);
    for calls in [
        vec![Tensor::new([[1, 50]])],
        vec![tokens(1, 40), tokens(1, 9)],
        vec![tokens(1, 40), tokens(1, 9), tokens(1, 1)],
    ] {
        let last = in_jax(&exported, &model, "tokens", &calls).pop().unwrap();
        assert!(values(&last).iter().all(|logit| logit.is_nan()));
    }
}
