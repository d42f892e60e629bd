//! Each benchmark's workload computes what PyTorch does. `tests/data/make_workloads.py` made the losses in
//! `workloads.json`.

#[path = "../../benches/models/workloads.rs"]
#[allow(dead_code, clippy::duplicate_mod)]
pub mod models;

use std::collections::HashMap;

use markstep::prelude::*;

use crate::helpers::*;

/// The same values as the script's, whatever order tensors of different sizes come in.
fn fill(module: &mut dyn Module, classes: usize) {
    let mut seen = HashMap::<usize, usize>::new();
    module.visit_mut(&mut Default::default(), &mut |path, tensor| {
        if path.is_frozen() {
            return;
        }
        let count = tensor.numel();
        let number = *seen.entry(count).and_modify(|it| *it += 1).or_insert(1);
        let noise =
            (0..count).map(|position| ((position + 7919 * number) % 1_000_003).pow(2) * 48_271 % 65_521);
        let spread = 2.0 / ((count / tensor.size(0)) as f64).sqrt();
        let float = |unit: f64| if tensor.rank() == 1 { unit * 0.5 } else { (unit - 0.5) * spread } as f32;
        let values = match tensor.dtype() {
            DType::I64 => Tensor::new(noise.map(|it| (it % classes) as i64).collect::<Vec<_>>()),
            _ => Tensor::new(noise.map(|it| float(it as f64 / 65_521.0)).collect::<Vec<_>>()),
        };
        *tensor = values.reshape(tensor.shape());
    });
}

fn check(name: &str, classes: usize, form: fn(models::Workload) -> models::Workload) {
    let workload = form(models::named(name, &|it| fill(it, classes)).unwrap());
    assert_losses(name, workload, include_str!("../data/workloads.json"));
}

/// The later losses depend on every gradient and on the update, so their fall is checked as well as their size.
fn assert_losses(name: &str, mut workload: models::Workload, stored: &str) {
    let expected = serde_json::from_str::<HashMap<String, [f64; 3]>>(stored).unwrap()[name];
    let losses = on_xla(|_| [(); 3].map(|()| f64::from(workload.step().unwrap())));
    assert!((losses[0] / expected[0] - 1.0).abs() < 1e-4, "{name}: {losses:?} are not {expected:?}");
    for later in [1, 2] {
        let fall = (losses[0] - losses[later]) / (expected[0] - expected[later]);
        assert!((fall - 1.0).abs() < 1e-2, "{name}: {losses:?} are not {expected:?}");
    }
}

/// `research.json` holds the first losses of the same models in PyTorch 2.9.0.
fn check_research(names: &[&str]) {
    for name in names {
        assert_losses(name, models::named(name, &|_| {}).unwrap(), include_str!("../data/research.json"));
    }
}

#[test]
#[ignore = "slow, so it is left to .ci/run"]
fn the_small_workloads_train_as_in_pytorch() {
    for (name, classes) in [("tiny", 4), ("mlp", 10), ("ensemble", 8), ("rollout", 1)] {
        check(name, classes, |plain| plain);
    }
    check("tiny", 4, |plain| plain.jitted());
}

#[test]
fn gpt_trains_as_in_pytorch() {
    check("gpt", 4096, |plain| plain);
}

#[test]
#[ignore = "slow, so it is left to .ci/run"]
fn resnet50_trains_as_in_pytorch() {
    check("resnet50", 1, |plain| plain);
}

#[test]
#[ignore = "slow, so it is left to .ci/run"]
fn the_recurrent_networks_train_as_in_pytorch() {
    check_research(&["lstm", "lstm_var", "gru"]);
}

#[test]
#[ignore = "slow, so it is left to .ci/run"]
fn loops_over_experts_samples_and_tasks_train_as_in_pytorch() {
    check_research(&["moe", "dpsgd", "maml"]);
}

#[test]
#[ignore = "slow, so it is left to .ci/run"]
fn the_models_whose_sizes_change_train_as_in_pytorch() {
    check_research(&["gnn_var", "gpt_var"]);
}

#[test]
#[ignore = "slow, so it is left to .ci/run"]
fn the_unet_trains_as_in_pytorch() {
    check_research(&["unet"]);
}

#[test]
#[ignore = "slow, so it is left to .ci/run"]
fn the_models_that_gather_and_scatter_train_as_in_pytorch() {
    check_research(&["gnn", "rec"]);
}

/// From `benches/peers/torch_eager.py NAME-small`, with PyTorch 2.9. Decoding gives the logit of each token that it chooses.
#[test]
#[ignore = "slow, so it is left to .ci/run"]
fn the_large_workloads_compute_what_their_twins_do() {
    for (name, expected, tolerance) in [
        ("gpt2-small", [5.3838, 5.1744, 4.9763], 1e-3),
        ("ensemble_large-small", [33.29064, 33.27768, 33.26475], 1e-5),
        ("decode-small", [1.3203, 1.7891, 1.6563], 1e-2),
        ("decode_q4-small", [1.3047, 2.0156, 2.0], 1e-2),
    ] {
        on_xla(|_| {
            let mut workload = models::large::named(name).unwrap().unwrap();
            let losses = [(); 3].map(|()| workload.step().unwrap());
            assert_close(&Tensor::new(losses), &expected, tolerance);
        });
    }
}
