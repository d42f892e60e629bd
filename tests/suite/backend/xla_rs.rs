//! What is particular to the xla-rs backend. `.ci/xla-rs` also runs the other files' tests on it.

use markstep::parallel::{ReduceOp, spawn};
use markstep::prelude::*;
use markstep::{BackendKind, Runtime};

use crate::helpers::*;
use crate::support::properties::{config, runtime};

#[test]
fn an_exported_function_runs_and_prints_in_the_xla_crate() {
    // The backend starts XLA first, as it must.
    runtime(BackendKind::XlaRs, |_| {});
    let exported = markstep::export(&(), [("speed", &Tensor::zeros(2))], |_, [x]| vec![x * x + 1.0]);
    let computation = exported.unwrap().to_xla_computation().unwrap();
    assert!(computation.proto().to_string().unwrap().contains("speed"));
    assert!(computation.proto().to_stablehlo_string().unwrap().contains("stablehlo.multiply"));
    let program = xla::PjRtClient::cpu().unwrap().compile(&computation).unwrap();
    let outputs = program.execute(&[xla::Literal::vec1(&[2f32, 3.0])]).unwrap();
    assert_eq!(outputs[0][0].to_literal_sync().unwrap().to_vec::<f32>().unwrap(), [5.0, 10.0]);
}

#[test]
fn tensors_move_between_xla_rs_and_a_plugin() {
    let mut plugin = config(BackendKind::Pjrt);
    plugin.backend = BackendKind::Pjrt;
    let runtimes = [Runtime::new(plugin).unwrap(), runtime(BackendKind::XlaRs, |_| {})];
    let mut x = Tensor::new([1f32, 2.0]);
    for runtime in runtimes.iter().cycle().take(4) {
        x *= 2.0;
        runtime.enter(mark_step).unwrap();
    }
    assert_eq!(values(&x), [16.0, 32.0]);
}

#[test]
#[ignore = "run by the last test of this file"]
fn starts_with_two_devices() {
    let flags = std::env::var_os("XLA_FLAGS");
    runtime(BackendKind::XlaRs, |config| config.cpu_devices = 2).enter(|| {
        assert!(value(&Tensor::new([f32::NAN, 1.0, 2.0, 3.0]).max(..)).is_nan());
        let sums =
            spawn(0..2, |world| Ok(value(&world.all_reduce(Tensor::new(4f64).rsqrt(), ReduceOp::Sum))));
        assert_eq!(sums.unwrap(), [1.0; 2]);
    });
    assert_eq!(std::env::var_os("XLA_FLAGS"), flags);
    let mut more = config(BackendKind::XlaRs);
    more.cpu_devices = 3;
    assert!(Runtime::new(more).err().unwrap().to_string().contains("platform_device_count=3"));
}

#[test]
#[ignore = "run by the last test of this file"]
fn starts_after_the_programs_own_client() {
    let _own = xla::PjRtClient::cpu().unwrap();
    runtime(BackendKind::XlaRs, |_| {});
}

#[test]
fn flags_are_set_in_time_or_asked_for() {
    let run = |test, flags| outcome(subprocess(test).env("XLA_FLAGS", flags));
    assert_eq!(run("backend::xla_rs::starts_with_two_devices", ""), (true, String::new()));
    let (late, flag) =
        ("backend::xla_rs::starts_after_the_programs_own_client", "--xla_cpu_enable_fast_min_max=false");
    let (passed, stderr) = run(late, "");
    assert!(!passed && stderr.contains(flag), "{stderr}");
    assert!(run(late, flag).0);
}
