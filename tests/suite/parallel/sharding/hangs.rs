//! More launches than the CPU plugin admits at once, on as many devices as it has threads.

use markstep::parallel::{Group, Mesh, ReduceOp, spawn};
use markstep::prelude::*;
use markstep::{Runtime, grad};

use crate::helpers::*;

/// With fewer devices than cores, the plugin has threads to spare.
fn device_count() -> usize {
    std::thread::available_parallelism().map_or(4, usize::from).clamp(4, 256)
}

fn in_small_segments(test: impl FnOnce(&Runtime) + Send + 'static) {
    let change = |config: &mut markstep::Config| {
        config.cpu_devices = device_count();
        config.parameter_limit = 8;
    };
    within_a_minute(move || on_xla_with(change, test));
}

fn sharded(x: &Tensor) -> Tensor {
    x.shard(&Mesh::new([("data", device_count())]).unwrap(), &["data"])
}

/// A hundred segments, none of which overwrites an input. One that did would wait for earlier launches.
fn many_sums(x: &Tensor) -> Vec<Tensor> {
    let weights = Vec::from_iter((0..700).map(|seed| wave(seed.into(), &[16, 16])));
    let sums = Vec::from_iter(weights.iter().map(|weight| x.matmul(weight).tanh().square().sum(..)));
    mark_step().unwrap();
    sums
}

fn sharded_sums_are_right() {
    let x = wave(0.0, &[2 * device_count(), 16]);
    let expected = Vec::from_iter(many_sums(&x).iter().map(value));
    let actual = Vec::from_iter(many_sums(&sharded(&x)).iter().map(value));
    assert_close(&Tensor::new(actual), &expected, 1e-4);
}

#[test]
fn a_sharded_step_of_many_segments_ends() {
    in_small_segments(|_| sharded_sums_are_right());
}

#[test]
fn the_gradient_of_a_sharded_recurrence_ends() {
    let gradient = |x: &Tensor| {
        let inputs = Vec::from_iter((0..200).map(|time| wave(time.into(), &[16])));
        // Kept, as a caller who wants the whole sequence would.
        let mut states = vec![x.clone()];
        let gradient = grad(&(wave(0.5, &[16, 16]) * 0.1), |weight| {
            for (time, input) in inputs.iter().enumerate() {
                let state = (states[time].matmul(weight) + input + x).tanh();
                states.push(&state - state.mean(0));
            }
            states[inputs.len()].square().sum(..)
        });
        mark_step().unwrap();
        gradient
    };
    in_small_segments(move |_| {
        let x = wave(0.0, &[2 * device_count(), 16]);
        assert_close(&gradient(&sharded(&x)), &values(&gradient(&x)), 1e-4);
    });
}

#[test]
fn ranks_and_a_sharded_step_share_the_devices() {
    let reduce = |world: &Group| {
        for _ in 0..3 {
            let sums = many_sums(&wave(0.0, &[64, 16]));
            let total = world.all_reduce(sums[699].clone(), ReduceOp::Sum);
            assert_close(&total, &[value(&sums[699]) * world.size() as f64], 1e-4);
        }
    };
    in_small_segments(move |runtime| {
        std::thread::scope(|scope| {
            scope.spawn(|| runtime.enter(sharded_sums_are_right));
            spawn(0..device_count(), succeeding(reduce)).unwrap();
        })
    });
}
