//! The examples that check their own claims.

// Each example has a `main`, and includes the same helpers for itself.
#![allow(dead_code, clippy::duplicate_mod)]

#[path = "../../examples/actor_learner.rs"]
pub mod actor_learner;
#[path = "../../examples/data_parallel.rs"]
pub mod data_parallel;
#[path = "../../examples/halving.rs"]
mod halving;
#[path = "../../examples/kfold.rs"]
mod kfold;
#[path = "../../examples/many_resnets.rs"]
mod many_resnets;
#[path = "../../examples/ode.rs"]
mod ode;
#[path = "../../examples/per_sample.rs"]
mod per_sample;
#[path = "../../examples/pinn.rs"]
mod pinn;
#[path = "../../examples/sharded.rs"]
mod sharded;
#[path = "../../examples/shared_optimizer.rs"]
mod shared_optimizer;

use clap::Parser;

use crate::helpers::{on_devices, on_xla, on_xla_with};

#[test]
fn data_parallel_training_equals_one_device() {
    on_devices(|_| data_parallel::run()).unwrap();
}

#[test]
#[ignore = "slow, so it is left to .ci/run"]
fn every_way_of_sharding_a_transformer_equals_one_device() {
    let options =
        sharded::Options::parse_from(["", "--layers=1", "--head-width=2", "--length=4", "--steps=3"]);
    on_devices(|_| sharded::run(&options)).unwrap();
}

#[test]
fn folds_train_independently() {
    on_devices(|_| kfold::run()).unwrap();
}

#[test]
#[ignore = "slow, so it is left to .ci/run"]
fn successive_halving_finds_good_settings() {
    on_xla(|_| halving::run(&halving::Options::parse_from(["", "--trials=8", "--steps=40"]))).unwrap();
}

#[test]
#[ignore = "slow, so it is left to .ci/run"]
fn actors_feed_learners() {
    on_devices(|_| actor_learner::run()).unwrap();
}

#[test]
fn workers_share_one_optimizer() {
    on_devices(|_| shared_optimizer::run()).unwrap();
}

#[test]
#[ignore = "slow, so it is left to .ci/run"]
fn examples_use_the_devices_that_there_are_or_say_what_they_need() {
    for count in [1, 3] {
        on_xla_with(
            |config| config.cpu_devices = count,
            |_| {
                [data_parallel::run, kfold::run, shared_optimizer::run].iter().for_each(|run| run().unwrap());
                let error = actor_learner::run().unwrap_err().to_string();
                assert!(error.contains(&format!("needs 4 devices, and there are {count}")), "{error}");
            },
        );
    }
}

#[test]
#[ignore = "slow, so it is left to .ci/run"]
fn resnets_share_their_programs() {
    let options =
        many_resnets::Options::parse_from(["", "--arch=resnet18", "--members=4", "--size=32", "--all"]);
    many_resnets::run(&options).unwrap();
}

#[test]
#[ignore = "slow, so it is left to .ci/run"]
fn the_examples_of_transforms_reach_their_results() {
    [per_sample::main, pinn::main, ode::main].iter().for_each(|main| on_xla(|_| main()).unwrap());
}
