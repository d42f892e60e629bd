//! Runtimes and assertions that many tests use.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use markstep::internals::{Pipeline, Target, Unit, on_unit, prune, recorded_step};
use markstep::parallel::{Group, JobError};
use markstep::prelude::*;
use markstep::{BackendKind, Config, Platform, Runtime};
use proptest::prelude::{ProptestConfig, Strategy};
use proptest::test_runner::{RngSeed, TestRunner};

use crate::support::properties::runtime;

/// Runs `test` on a new XLA runtime, whose counters start at zero.
pub fn on_xla<R>(test: impl FnOnce(&Runtime) -> R) -> R {
    on_xla_with(|_| {}, test)
}

pub fn on_xla_with<R>(change: impl FnOnce(&mut Config), test: impl FnOnce(&Runtime) -> R) -> R {
    let runtime = runtime(BackendKind::Pjrt, change);
    runtime.enter(|| test(&runtime))
}

pub fn is_on_a_gpu() -> bool {
    Config::from_env().unwrap().platform == Platform::Cuda
}

pub fn on_devices<R>(test: impl FnOnce(&Runtime) -> R) -> R {
    on_xla_with(|config| config.cpu_devices = 8, test)
}

/// A job that can fail only by panicking.
pub fn succeeding(job: impl Fn(&Group) + Sync) -> impl Fn(&Group) -> Result<(), JobError> + Sync {
    move |world| {
        job(world);
        Ok(())
    }
}

pub fn on_interpreter<R>(test: impl FnOnce() -> R) -> R {
    runtime(BackendKind::Interpreter, |_| {}).enter(test)
}

pub fn on_both(test: impl Fn()) {
    on_interpreter(&test);
    on_xla(|_| test());
}

pub fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.cast(DType::F64).to_vec().unwrap()
}

pub fn value(tensor: &Tensor) -> f64 {
    tensor.item().unwrap()
}

/// The tolerance is both relative and absolute. NaN matches NaN.
#[track_caller]
pub fn assert_close(actual: &Tensor, expected: &[f64], tolerance: f64) {
    let actual = values(actual);
    let is_close = |(a, e): (&f64, &f64)| {
        a == e || (a.is_nan() && e.is_nan()) || (a - e).abs() / (1.0 + e.abs()) <= tolerance
    };
    assert!(
        actual.len() == expected.len() && actual.iter().zip(expected).all(is_close),
        "{actual:?} is not {expected:?}"
    );
}

/// Evenly varied `f32` values that are the same in every language: `sin(seed + i)` for element `i`.
pub fn wave(seed: f64, shape: &[usize]) -> Tensor {
    let elements: Vec<f32> = (0..shape.iter().product()).map(|i| (seed + i as f64).sin() as f32).collect();
    Tensor::from_slice(&elements, shape)
}

pub fn panic_message<R>(body: impl FnOnce() -> R) -> String {
    let payload = catch_unwind(AssertUnwindSafe(body)).err().expect("it should have panicked");
    payload
        .downcast_ref::<String>()
        .cloned()
        .unwrap_or_else(|| payload.downcast_ref::<&str>().unwrap().to_string())
}

/// Runs `test` on a thread of its own, so that a hang fails it.
pub fn within_a_minute(test: impl FnOnce() + Send + 'static) {
    let (running, ended) = channel::<()>();
    let thread = std::thread::spawn(move || {
        let _running = running;
        test()
    });
    assert_eq!(ended.recv_timeout(Duration::from_secs(60)), Err(RecvTimeoutError::Disconnected), "it hangs");
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}

/// This test binary as a process that runs only the ignored test `name`, for what a process does just once.
pub fn subprocess(name: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", name, "--ignored", "--nocapture"]);
    command
}

/// Whether it succeeded, and its stderr.
pub fn outcome(command: &mut Command) -> (bool, String) {
    let output = command.output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("running 1 test"));
    (output.status.success(), String::from_utf8_lossy(&output.stderr).into())
}

pub type Mlp = Vec<Linear>;

pub fn mlp(widths: &[usize]) -> Mlp {
    widths.windows(2).map(|pair| Linear::new(pair[0], pair[1])).collect()
}

pub fn forward(mlp: &Mlp, x: &Tensor) -> Tensor {
    mlp[1..].iter().fold(mlp[0].forward(x), |x, layer| layer.forward(&x.relu()))
}

/// One training step, and its loss.
pub fn train<M: Module>(model: &mut M, optimizer: &mut AdamW, loss: impl FnOnce(&mut M) -> Tensor) -> f64 {
    let (loss, grads) = value_and_grad(model, loss);
    optimizer.step(model, grads);
    mark_step().unwrap();
    value(&loss)
}

/// How much a long test tries: `thorough` if the variable `THOROUGH` is set, as it is in CI, and otherwise `quick`.
pub fn effort(quick: u32, thorough: u32) -> u32 {
    if std::env::var_os("THOROUGH").is_some() { thorough } else { quick }
}

/// All of `cases` in a thorough run, and otherwise one in `stride`.
pub fn sampled<T>(stride: u32, cases: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
    cases.into_iter().step_by(effort(stride, 1) as usize)
}

pub fn for_cases<S: Strategy>(cases: u32, strategy: S, check: impl Fn(S::Value)) {
    let config = ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 30,
        ..Default::default()
    };
    let outcome = TestRunner::new(config).run(&strategy, |case| {
        check(case);
        Ok(())
    });
    outcome.unwrap();
}

/// An XLA runtime for each vector unit. One that the processor lacks runs the next narrower.
pub fn unit_runtimes() -> [Runtime; 3] {
    unit_runtimes_with(|_| {})
}

pub fn unit_runtimes_with(change: impl Fn(&mut Config)) -> [Runtime; 3] {
    Unit::ALL.map(|unit| {
        runtime(BackendKind::Pjrt, |config| {
            *config = on_unit(config.clone(), unit);
            change(config);
        })
    })
}

/// The segments that the CPU would compile for what is pending, as text.
pub fn pending_programs() -> String {
    let target = Target::CPU.with_kernels();
    let mut passes = Pipeline::new(&target, Default::default());
    let cut = passes.on_step(&mut recorded_step());
    cut.segments.iter().map(|segment| prune(&passes.on_segment(&segment.graph).0).0.to_string()).collect()
}
