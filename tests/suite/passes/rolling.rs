//! Plain loops become scans, and their members the rows of stacks, with no change to what a user sees.

use std::cell::Cell;

use markstep::internals::{Target, with_target};
use markstep::parallel::on_device;
use markstep::prelude::*;
use markstep::{BackendKind, Runtime};

use crate::helpers::*;
use crate::properties::for_any_bytes;
use crate::support::loops::{Sharded, rolled_equals_unrolled_on};
use crate::support::properties::runtime;

#[test]
fn rolled_steps_equal_unrolled_ones() {
    let (cases, rolled) = (Cell::new(0), Cell::new(0));
    for_any_bytes(40, 200, |bytes| {
        cases.set(cases.get() + 1);
        if !rolled_equals_unrolled_on(BackendKind::Interpreter, Sharded::Nothing, bytes) {
            return;
        }
        let mut compiled = sampled(5, [Sharded::Nothing; 2].into_iter().chain(Sharded::ON_A_MESH));
        if let Some(sharded) = compiled.nth(rolled.replace(rolled.get() + 1)) {
            rolled_equals_unrolled_on(BackendKind::Pjrt, sharded, bytes);
        }
    });
    assert!(3 * rolled.get() >= cases.get(), "only {rolled:?} of {cases:?} had a loop that was rolled");
}

fn on_two_devices<R>(test: impl FnOnce(&Runtime) -> R) -> R {
    on_xla_with(|config| config.cpu_devices = 2, test)
}

/// After two steps, so that all that it holds is in stacks.
fn trained_ensemble(count: usize) -> (Vec<Mlp>, AdamW) {
    let member = |seed: usize| {
        let mut member = mlp(&[6, 5, 3]);
        for (layer, shape) in member.iter_mut().zip([[5, 6], [3, 5]]) {
            (layer.weight, layer.bias) = (wave(seed as f64, &shape), Some(wave(0.5, &shape[..1])));
        }
        member
    };
    let (mut members, mut optimizer) = ((0..count).map(member).collect(), AdamW::new(1e-2));
    (0..2).for_each(|_| _ = step(&mut members, &mut optimizer));
    (members, optimizer)
}

fn step(members: &mut Vec<Mlp>, optimizer: &mut AdamW) -> f64 {
    let (x, y) = (wave(0.0, &[8, 6]), Tensor::new([0i64, 1, 2, 0, 1, 2, 0, 1]));
    train(members, optimizer, |all| all.iter().map(|one| cross_entropy(&forward(one, &x), &y)).sum())
}

#[test]
fn an_ensemble_of_any_size_is_a_few_launches() {
    for count in [100, 1_013] {
        on_two_devices(|runtime| {
            let (mut members, mut optimizer) = trained_ensemble(count);
            let before = runtime.metrics();
            step(&mut members, &mut optimizer);
            let after = runtime.metrics();
            assert!(after.last_step_segments <= 4 && after.max_segment_inputs <= 40, "{after}");
            assert_eq!((after.compiles, after.live_bytes), (before.compiles, before.live_bytes));
            assert!(after.donations >= before.donations + 12, "weights and moments are overwritten");
        });
    }
}

/// The losses of three steps, and then some of the last member's weights.
fn train_convolutional_members(count: usize) -> Vec<f64> {
    markstep::seed(0);
    let layer = |inputs| (Conv::new(inputs, 4, [3, 3], ConvOptions::new().padding(1)), BatchNorm::new(4));
    let mut members = Vec::from_iter((0..count).map(|_| [layer(2), layer(4)]));
    let images = wave(0.0, &[2, 2, 5, 5]);
    let mut optimizer = Sgd::new(0.1);
    let mut seen = Vec::new();
    for _ in 0..3 {
        let (loss, grads) = value_and_grad(&mut members, |members| {
            let apply =
                |x: Tensor, (conv, norm): &mut (Conv, BatchNorm)| norm.forward(&conv.forward(&x)).tanh();
            members.iter_mut().map(|it| it.iter_mut().fold(images.clone(), apply).square().mean(..)).sum()
        });
        optimizer.step(&mut members, grads);
        mark_step().unwrap();
        seen.push(value(&loss));
    }
    seen.extend(values(&members[count - 1][1].0.weight));
    seen
}

#[test]
fn convolutional_members_are_a_map_on_a_gpu_and_in_parts_where_memory_is_short() {
    let roomy = |_| Target::gpu([9, 0]).without_kernels();
    let cramped = |_| Target { memory_bytes: Some(4 << 20), ..Target::gpu([9, 0]).without_kernels() };
    let plain = runtime(BackendKind::Interpreter, |config| config.rewrite = markstep::RewriteLevel::Off);
    let expected = plain.enter(|| train_convolutional_members(41));
    for (retarget, form) in [(roomy as fn(Target) -> Target, "as a map"), (cramped, "as one part of a map")] {
        let gpu = runtime(BackendKind::Interpreter, |config| *config = with_target(config.clone(), retarget));
        assert_close(&Tensor::new(gpu.enter(|| train_convolutional_members(41))), &expected, 1e-4);
        let notes = Vec::from_iter(gpu.recompiles().into_iter().flat_map(|it| it.loops));
        assert!(notes.len() >= 3 && notes.iter().all(|note| note.contains(form)), "{notes:#?}");
        // The first step gathers the stacks, and the later ones find them in place.
        assert!(gpu.metrics().last_step_segments <= 2 && gpu.metrics().step_hits >= 2, "{}", gpu.metrics());
    }
}

#[test]
fn a_member_of_a_stack_is_a_tensor_of_its_own() {
    let seen = || {
        let (mut members, mut optimizer) = trained_ensemble(40);
        let (snapshot, folder) = (members[7].clone(), tempfile::tempdir().unwrap());
        let mut seen = vec![step(&mut members, &mut optimizer)];
        members[11][0].weight = wave(9.0, &[5, 6]);
        seen.push(step(&mut members, &mut optimizer));
        let path = folder.path().join("members.safetensors");
        markstep::checkpoint::save(&path, &members).unwrap();
        seen.push(step(&mut members, &mut optimizer));
        markstep::checkpoint::load(&path, &mut members).unwrap();
        seen.push(step(&mut members, &mut optimizer));
        let elsewhere = on_device(1, || values(&(&members[3][1].weight + 1.0))).unwrap();
        let on_another_runtime = on_interpreter(|| values(&(&members[4][1].weight + 1.0)));
        [seen, values(&snapshot[0].weight), values(&members[11][0].weight), elsewhere, on_another_runtime]
            .concat()
    };
    let change = |config: &mut markstep::Config| {
        (config.rewrite, config.cpu_devices) = (markstep::RewriteLevel::Off, 2)
    };
    let expected = runtime(BackendKind::Interpreter, change).enter(seen);
    assert_close(&Tensor::new(on_two_devices(|_| seen())), &expected, 1e-4);
}

#[test]
fn the_sizes_of_a_bucket_divide_a_map_alike() {
    let cramped = |target| Target { max_scratch_bytes: 1 << 17, ..target };
    let runtime = runtime(BackendKind::Interpreter, |config| *config = with_target(config.clone(), cramped));
    let (mut members, mut optimizer) = (Vec::from_iter((0..128).map(|_| mlp(&[4, 8, 2]))), Sgd::new(0.1));
    let mut step = |rows: usize| {
        let x = wave(0.0, &[rows, 4]);
        let (_, grads) =
            value_and_grad(&mut members, |all| all.iter().map(|it| forward(it, &x).square().mean(..)).sum());
        optimizer.step(&mut members, grads);
        mark_step().unwrap();
    };
    runtime.enter(|| [34, 35, 36].map(&mut step));
    let before = runtime.metrics().compiles;
    runtime.enter(|| (33..=48).for_each(&mut step));
    let notes = runtime.recompiles().pop().unwrap().loops;
    assert!(notes.iter().any(|note| note.contains("one part of a map")), "{notes:#?}");
    assert_eq!(runtime.metrics().compiles, before);
}

#[test]
fn a_lone_survivor_does_not_keep_its_stack() {
    on_two_devices(|runtime| {
        let (mut members, optimizer) = trained_ensemble(200);
        let (all, survivor) = (runtime.metrics().live_bytes, members.swap_remove(100));
        let before = values(&survivor[0].weight);
        drop((members, optimizer));
        assert_eq!(value(&(Tensor::new(1f32) + 1.0)), 2.0);
        assert!(runtime.metrics().live_bytes < all / 20, "{} of {all} bytes", runtime.metrics().live_bytes);
        assert_eq!(values(&survivor[0].weight), before);
    });
}

#[test]
fn the_report_says_what_was_rolled_and_why_a_loop_was_not() {
    let report = |width: usize| {
        on_xla(|runtime| {
            let weights = Vec::from_iter((0..150).map(|seed| wave(f64::from(seed), &[width, width])));
            values(&weights.iter().fold(wave(0.0, &[width]), |x, weight| weight.matmul(&x).tanh()));
            runtime.recompiles()[0].to_string()
        })
    };
    let [narrow, wide] = [4, 200].map(report);
    assert!(narrow.contains("rolling.rs") && narrow.contains("was rolled as a scan: over"), "{narrow}");
    assert!(wide.contains("was not rolled: over") && wide.contains("a step otherwise"), "{wide}");
}

#[test]
fn gradients_that_are_added_up_do_not_hold_every_batchs_activations() {
    on_xla(|runtime| {
        let mut model = mlp(&[16; 25]);
        let batches = wave(0.0, &[32, 4096, 16]);
        let mut total = Gradients::default();
        for number in 0..32 {
            total += value_and_grad(&mut model, |model| forward(model, &batches.i(number)).mean(..)).1;
        }
        mark_step().unwrap();
        // Each layer keeps 256 KiB for each batch, which is 200 MB in all.
        let metrics = runtime.metrics();
        assert!(metrics.peak_bytes - metrics.live_bytes <= Target::CPU.max_batch_bytes(), "{metrics}");
        assert_eq!(total.iter().count(), 48);
    });
}

#[test]
fn the_terms_of_a_long_sum_are_not_all_held() {
    for count in [6, 40, 200] {
        on_xla(|runtime| {
            let x = wave(0.0, &[4096, 8]);
            let total: Tensor = (0..count).map(|k| x.matmul(&wave(f64::from(k), &[8, 1024])).tanh()).sum();
            mark_step().unwrap();
            let terms = runtime.metrics().peak_bytes / (4 * total.numel());
            assert!(terms <= 12, "{terms} of {count} were held");
        });
    }
}
