//! What travels between the host and a device with memory of its own.

use markstep::Config;
use markstep::internals::Traffic::{Download, Launch, Upload, Wait};
use markstep::internals::{Traffic, TrafficLog, padding_with_nan, remote_runtime, unoptimized_dry_run};
use markstep::parallel::{ReduceOp, spawn};
use markstep::prelude::*;

use crate::helpers::*;
use crate::support::properties::config;

fn on_remote<R>(
    change: impl FnOnce(&mut Config),
    test: impl FnOnce(&markstep::Runtime, &TrafficLog) -> R,
) -> R {
    let mut config = padding_with_nan(config(markstep::BackendKind::Pjrt));
    change(&mut config);
    let (runtime, log) = remote_runtime(config).unwrap();
    runtime.enter(|| test(&runtime, &log))
}

/// Unlike `values`, it runs no step.
fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.to_vec().unwrap()
}

#[track_caller]
fn assert_stays_on_the_device(traffic: &[Traffic], max_upload: usize) {
    let is_harmless =
        |it: &Traffic| matches!(*it, Launch | Wait) || matches!(*it, Upload(bytes) if bytes <= max_upload);
    assert!(traffic.iter().all(is_harmless), "{traffic:?}");
}

#[test]
fn a_steps_numbers_all_go_up_before_its_first_launch() {
    on_remote(
        |config| (config.parameter_limit, config.rewrite) = (8, markstep::RewriteLevel::Off),
        |_, log| {
            let terms = Vec::from_iter((0..30).map(|it| Tensor::new([it as f32; 2])));
            let total: Tensor =
                terms.iter().zip(1..).map(|(term, weight)| term * (f64::from(weight) + 0.5)).sum();
            mark_step().unwrap();
            let traffic = log.take();
            let (before, after) = traffic.split_at(traffic.iter().position(|it| *it == Launch).unwrap());
            assert!(before.len() > terms.len() + 1, "it has several packs: {traffic:?}");
            assert!(after.len() > 1 && after.iter().all(|it| *it == Launch), "{traffic:?}");
            assert_eq!(values(&total), [9207.5; 2]);
        },
    );
}

#[test]
fn the_largest_input_goes_up_first() {
    on_remote(
        |_| {},
        |_, log| {
            let total = Tensor::new([1f32, 2.0]).sum(..) + counting(2).sum(..);
            assert_eq!(total.item::<f32>().unwrap(), 103.0);
            assert_eq!(log.take()[..2], [Upload(2 * WIDTH * 4), Upload(8)]);
        },
    );
}

#[test]
fn zeros_that_each_step_makes_anew_stay_on_the_device_and_stay_zero() {
    on_remote(
        |_| {},
        |_, log| {
            let x = counting(4);
            for step in 0..5 {
                log.take();
                // Each result could take over the memory of what it adds to.
                let sums = [Tensor::zeros([4, WIDTH]) + &x, x.zeros_like() - &x, x.ones_like() + &x];
                mark_step().unwrap();
                if step > 1 {
                    assert_stays_on_the_device(&log.take(), 0);
                }
                assert_eq!(sums.each_ref().map(|sum| floats(sum)[3 * WIDTH]), [3.0, -3.0, 4.0]);
            }
        },
    );
}

/// The first three span the range.
const SIZES: [usize; 6] = [32, 17, 23, 29, 18, 31];
const WIDTH: usize = 100;

fn counting(rows: usize) -> Tensor {
    Tensor::from_slice(&Vec::from_iter((0..rows * WIDTH).map(|it| (it / WIDTH) as f32)), [rows, WIDTH])
}

#[test]
fn a_padded_input_goes_up_once_and_stays() {
    on_remote(
        |_| {},
        |runtime, log| {
            let batches = SIZES.map(counting);
            let step = |batch: &Tensor| {
                log.take();
                let total = batch.max(1).sum(0);
                mark_step().unwrap();
                let traffic = log.take();
                assert_eq!(value(&total), (0..batch.size(0)).sum::<usize>() as f64);
                traffic
            };
            batches[..3].iter().for_each(|batch| _ = step(batch));
            let compiles = runtime.metrics().compiles;
            for batch in &batches[3..] {
                let mut traffic = step(batch);
                assert_eq!(traffic.remove(0), Upload(32 * WIDTH * 4));
                traffic.extend(step(batch));
                assert_stays_on_the_device(&traffic, WIDTH);
                assert!(!traffic.contains(&Wait));
                assert_eq!(floats(batch), floats(&counting(batch.size(0))));
            }
            assert_eq!(runtime.metrics().compiles, compiles);
            // This one went up for an exact step.
            assert_stays_on_the_device(&step(&batches[1]), WIDTH);
        },
    );
}

#[test]
fn the_device_crops_a_padded_result_for_an_exact_step() {
    on_remote(
        |_| {},
        |_, log| {
            let results = SIZES.map(|rows| {
                let doubled = counting(rows) * 2.0;
                mark_step().unwrap();
                doubled
            });
            log.take();
            let total = results[4].max(1).sum(0);
            mark_step().unwrap();
            let traffic = log.take();
            assert_stays_on_the_device(&traffic, WIDTH);
            assert_eq!(traffic.iter().filter(|it| **it == Launch).count(), 2);
            assert_eq!(value(&total), 17.0 * 18.0);
        },
    );
}

const MEMBERS: usize = 100;

/// Adds each member's square to it, in a loop that is rolled.
fn advance(members: &mut [Tensor]) {
    for member in members {
        *member = (&*member + member.square() * 0.01).tanh();
    }
    mark_step().unwrap();
}

/// Members from the host, then reordered, replaced and thinned out. `check` is called after each of those steps.
fn life_of_an_ensemble(mut check: impl FnMut(&str)) -> Vec<f64> {
    let member =
        |seed: usize| Tensor::new(Vec::from_iter((0..300).map(|it| ((seed * 300 + it) as f32).sin())));
    let mut members = Vec::from_iter((0..MEMBERS).map(member));
    advance(&mut members);
    check("first");
    members.reverse();
    advance(&mut members);
    check("reversed");
    members.rotate_left(7);
    advance(&mut members);
    check("again");
    for place in [3, 50] {
        members[place] = -&members[place + 1];
        mark_step().unwrap();
        advance(&mut members);
        check(if place == 3 { "replaced" } else { "again" });
    }
    members.truncate(3);
    let total = &members[0] + &members[2];
    mark_step().unwrap();
    check("thinned");
    members.iter().chain([&total]).flat_map(values).collect()
}

#[test]
fn the_device_rebuilds_stacks_and_takes_their_rows() {
    let expected = on_interpreter(|| life_of_an_ensemble(|_| {}));
    let actual = on_remote(
        |_| {},
        |runtime, log| {
            let mut compiles = 0;
            life_of_an_ensemble(|stage| {
                let mut traffic = log.take();
                if stage == "first" {
                    assert_eq!(traffic.remove(0), Upload(MEMBERS * 300 * 4));
                }
                // Only numbers go up, of which the most are one for each row.
                assert_stays_on_the_device(&traffic, 8 * MEMBERS);
                assert!(traffic.len() < 20, "{stage}: {traffic:?}");
                let earlier = std::mem::replace(&mut compiles, runtime.metrics().compiles);
                assert!(stage != "again" || compiles == earlier, "other rows take the same programs");
            })
        },
    );
    assert_close(&Tensor::new(actual), &expected, 1e-5);
}

#[test]
fn separate_arrays_join_a_stack_within_the_parameter_limit() {
    let run = || {
        let separate = |seed: usize| {
            let member = counting(2) * 0.1 + Tensor::new(seed as f32 * 0.01);
            mark_step().unwrap();
            member
        };
        let mut members = Vec::from_iter((0..MEMBERS).map(separate));
        members[5] = counting(2);
        advance(&mut members);
        members.iter().flat_map(floats).map(f64::from).collect::<Vec<f64>>()
    };
    let actual = on_remote(
        |config| config.parameter_limit = 16,
        |runtime, log| {
            let actual = run();
            // The one download is of the last stack.
            assert_eq!(log.take().iter().filter(|it| matches!(it, Download(_))).count(), 1);
            assert_eq!(runtime.metrics().max_segment_inputs, 16);
            actual
        },
    );
    assert_close(&Tensor::new(actual), &on_interpreter(run), 1e-5);
}

#[test]
fn a_rank_waits_for_a_collectives_operand_but_not_for_its_result() {
    on_remote(
        |config| config.cpu_devices = 2,
        |_, log| {
            let job = succeeding(|world| {
                let total = world.all_reduce(Tensor::new([world.rank() as f32 + 1.0]), ReduceOp::Sum) * 2.0;
                assert_eq!(values(&total), [6.0]);
            });
            spawn(0..2, job).unwrap();
            let traffic = log.take();
            assert_eq!(traffic.iter().filter(|it| **it == Wait).count(), 2, "{traffic:?}");
        },
    );
}

#[test]
fn a_dry_run_leaves_the_values_of_an_input_that_it_pads() {
    let runtime = unoptimized_dry_run(config(markstep::BackendKind::Pjrt), markstep::Gpu::H100);
    let inputs = Vec::from_iter((17..24).map(Tensor::ones));
    for input in &inputs {
        runtime.enter(|| floats(&input.exp()));
    }
    assert!(runtime.recompiles().iter().any(|step| step.padding.is_some()));
    for input in &inputs {
        assert_eq!(on_xla(|_| value(&input.sum(..))), input.numel() as f64);
    }
}
