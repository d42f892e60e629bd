//! Mistakes and failures give clear messages, and leave the runtime usable.

use markstep::nn::{BceWithLogits, LstmCell, Setting};
use markstep::parallel::{self, Published, on_device, spawn};
use markstep::prelude::*;
use markstep::{BackendKind, Error, Padding, Runtime, internals};
use markstep::{cond, jvp, scan, vmap, vmap_axes, while_loop};

use crate::helpers::*;
use crate::support::properties::config;

type Mistake = Box<dyn Fn() -> Tensor>;

/// Each mistake, on the line that it must be reported at, with what the message must say.
fn mistakes() -> Vec<(u32, &'static str, Mistake)> {
    macro_rules! case {
        ($message:literal, $mistake:expr) => {
            (line!(), $message, Box::new(|| $mistake) as Mistake)
        };
    }
    fn x() -> Tensor {
        Tensor::zeros([2, 3])
    }
    vec![
        case!("add: the shapes do not broadcast, got f32[2, 3] and f32[4]", x() + Tensor::zeros(4)),
        case!("matmul: the inner sizes must be equal, got f32[2, 3] and f32[2, 3]", x().matmul(&x())),
        case!("got f32[2, 3] and f32[5, 4]", Linear::new(4, 5).forward(&x())),
        case!(
            "reshape: [4, 2] must have as many elements as the operand, got f32[2, 3]",
            x().reshape([4, 2])
        ),
        case!("sum: axis 2 is out of range for f32[2, 3]", x().sum(2)),
        case!("got f32[2, 3] and f32[3, 2]", Tensor::cat([x(), x().t()], 0)),
        case!("index: 3 is out of range for axis 1", x().i((0, 3))),
        case!("got f32[2, 3] and i64[3]", cross_entropy(&x(), &Tensor::full(3, 0i64))),
        case!("got f32[2, 3] and f32[3]", mse_loss(&x(), &Tensor::zeros(3), Reduction::Mean)),
        case!(
            "f32[2, 3] and f32[1, 2, 9]",
            x().conv(&Tensor::zeros([1, 2, 9, 1]).squeeze(3), None, &ConvOptions::new())
        ),
        case!("einsum: in \"ij,jk\"", Tensor::einsum("ij,jk", [x(), x()])),
        case!(
            "got bf16[2, 3] and f32[1, 2, 2]",
            x().cast(DType::BF16).conv(&Tensor::zeros([1, 2, 2]), None, &<_>::default())
        ),
        case!(
            "f32[2, 3] and f32[2, 2, 3]",
            BceWithLogits::default().weight(&x().expand([2, 2, 3])).loss(&x(), &x())
        ),
        case!("the state must be two [2, 4]", LstmCell::new(3, 4).forward(&x(), &(x(), x())).0),
        case!("and: not defined for f32", x() & x()),
        case!("300 is out of range for u8", x().cast(DType::U8).eq(300)),
        case!("item: not possible inside vmap", vmap(&x(), |x| x * x.sum(..).item::<f32>().unwrap())),
        case!(
            "mark_step: not possible inside vmap",
            vmap(&x(), |x| mark_step().map(|()| x.clone()).unwrap())
        ),
        case!("the initial weights made at", vmap(&x(), |_| Linear::new(2, 2).weight)),
        case!("`0` is f32[2, 3] and `1` is f32[3, 2]", vmap(&(x(), x().t()), |(x, _)| x.clone())),
        case!("no axis 2", vmap_axes(&x(), &[Some(2)], &[Some(0)], Tensor::clone)),
        case!("None where the rows differ", vmap_axes(&x(), &[Some(0)], &[None], Tensor::clone)),
        case!("vmap: rank 13 is past", vmap(&x(), |x| x.sum(..).expand([1; 12]))),
        case!("first the tensor is f32[2, 3], and then", scan(&x(), &x(), |_, row| (row, ())).0),
        case!("only tensors can", scan(&0usize, &x(), |count, row| (count + 1, row)).1),
        case!("cannot tell whether", scan(&Setting(0), &x(), |count, row| (Setting(*count + 1), row)).1),
        case!("schedule differs", markstep::stack(&[(x(), Sgd::new(0.1)), (x(), Sgd::new(0.5))]).0),
        case!("needs a first axis", scan(&x(), &x().sum(..), |x, _| (x, ())).0),
        case!("must be one bool, got bool[2, 3]", while_loop(&x(), |x| x.lt(1), |x| x)),
        case!("no reverse-mode gradient", grad(&x(), |x| while_loop(&x.sum(..), |x| x.lt(1), |x| x + 1))),
        case!("the branches must give the same", cond(&Tensor::new(true), x, || x().t())),
        case!("but its tangent is f32[3, 2]", jvp(&x(), &x().t(), Tensor::clone).1),
        case!("rows differ in length", Tensor::new(vec![vec![1], vec![]])),
        case!("past the limit of 12", Tensor::zeros([1; 13])),
        case!("past the limit of 12", Tensor::zeros([1; 12]).unsqueeze(0)),
        case!("overflows", Tensor::zeros([usize::MAX, usize::MAX])),
        case!("overflows", Tensor::zeros([0, 1usize << 40, 1 << 40])),
        case!("overflows", x().repeat([usize::MAX, 1])),
        case!("overflows", x().pad([i64::MAX, i64::MAX], Padding::Constant(0.0))),
    ]
}

#[test]
#[ignore = "run by a_mistake_panics_at_the_users_line"]
fn makes_every_mistake() {
    mistakes().into_iter().for_each(|(_, _, mistake)| drop(panic_message(mistake)));
    assert_eq!(on_xla(|_| value(&(Tensor::new(1f32) + 1.0))), 2.0);
}

#[test]
fn a_mistake_panics_at_the_users_line() {
    let (passed, stderr) = outcome(&mut subprocess("runtime::errors::makes_every_mistake"));
    let panics: Vec<&str> = stderr.split("panicked at ").skip(1).collect();
    assert!(passed && panics.len() == mistakes().len(), "{stderr}");
    for ((line, message, _), panic) in mistakes().into_iter().zip(panics) {
        let reported: u32 =
            panic.strip_prefix(file!()).and_then(|rest| rest.split(':').nth(1)?.parse().ok()).expect(panic);
        // rustfmt may spread a case over a few lines.
        assert!(
            (line..line + 4).contains(&reported) && panic.contains(message),
            "expected {message:?} at {line}, got {panic}"
        );
    }
}

#[test]
fn an_allocation_too_large_is_an_error_that_loses_nothing() {
    on_both(|| {
        let huge = [1usize << 20, 1 << 20];
        let (innocent, too_large) = (Tensor::new(1f32) + 1.0, Tensor::new(1f32).expand(huge) + 1.0);
        let error = mark_step().unwrap_err();
        assert!(matches!(error, Error::OutOfMemory(_)) && error.to_string().contains(file!()), "{error}");
        mark_step().unwrap();
        assert_eq!(value(&innocent), 2.0);
        for tensor in [too_large, Tensor::ones(huge), Tensor::rand(huge), Tensor::zeros(huge).sum(..)] {
            assert!(matches!(tensor.to_vec::<f32>(), Err(Error::OutOfMemory(_))));
        }
    });
}

#[test]
fn a_failed_compile_is_an_error_that_loses_nothing() {
    let x = Tensor::new(4f32);
    let (innocent, refused) = (&x + 1.0, x.sqrt());
    internals::refusing_runtime(config(BackendKind::Interpreter), "sqrt").enter(|| {
        assert_eq!(mark_step(), Err(Error::Compile("sqrt is not supported".into())));
        assert!(refused.item::<f32>().is_err());
        assert_eq!(value(&innocent), 5.0);
    });
    assert_eq!(on_xla(|_| value(&refused)), 2.0);
}

/// Records a value of 2 GiB, which fits the machine, but not the process that `on_little_memory` limits.
#[cfg(target_os = "linux")]
fn too_large() -> Tensor {
    (wave(0.0, &[1 << 15, 1]) + wave(1.0, &[1 << 14])).reshape(1 << 29)
}

/// Records 300 iterations of a loop.
#[cfg(target_os = "linux")]
fn long_chain(start: &Tensor) -> Tensor {
    let (weight, days) = (wave(0.0, &[8, 8]), wave(1.0, &[300, 8]));
    (0..300).fold(start.i(0..8), |state, day| (weight.matmul(&state) + days.i(day)).tanh())
}

#[cfg(target_os = "linux")]
fn on_little_memory(test: impl FnOnce(&Runtime)) {
    use rustix::process::{Resource, Rlimit, setrlimit};
    let change = |config: &mut markstep::Config| (config.cpu_devices, config.kernels) = (2, true);
    on_xla_with(change, |runtime| {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let used = status.lines().find_map(|line| line.strip_prefix("VmData:")).unwrap();
        let used = used.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10;
        setrlimit(Resource::Data, Rlimit { current: Some(used + (1900 << 20)), maximum: None }).unwrap();
        test(runtime);
        assert_eq!(value(&(Tensor::new(1f32) + 1.0)), 2.0);
        assert_eq!(mark_step(), Ok(()), "a failure is reported once");
    });
}

#[cfg(target_os = "linux")]
#[track_caller]
fn assert_out_of_memory<T>(outcome: markstep::Result<T>) {
    let error = outcome.err();
    assert!(error.as_ref().is_some_and(|it| it.to_string().contains("out of memory")), "{error:?}");
}

#[cfg(target_os = "linux")]
#[test]
fn a_failure_after_mark_step_is_reported() {
    for name in ["the_next_mark_step", "publish", "spawn"] {
        let (passed, stderr) =
            outcome(&mut subprocess(&format!("runtime::errors::a_late_failure_reaches_{name}")));
        assert!(passed, "{name}: {stderr}");
    }
}

#[cfg(target_os = "linux")]
#[test]
#[ignore = "run by a_failure_after_mark_step_is_reported"]
fn a_late_failure_reaches_the_next_mark_step() {
    on_little_memory(|_| {
        let failed = too_large();
        mark_step().unwrap();
        drop(failed);
        assert_eq!(value(&(Tensor::new(1f32) + 1.0)), 2.0);
        assert_out_of_memory(mark_step());

        let failed = too_large();
        mark_step().unwrap();
        let _poisoned = failed.sum(..);
        assert_out_of_memory(mark_step());
        assert_eq!(mark_step(), Ok(()));

        let chain = long_chain(&failed);
        mark_step().unwrap();
        assert_out_of_memory(chain.to_vec::<f32>());
        assert_out_of_memory(mark_step());

        // A read reports its own failure.
        assert_out_of_memory(failed.max(..).item::<f32>());
    });
}

#[cfg(target_os = "linux")]
#[test]
#[ignore = "run by a_failure_after_mark_step_is_reported"]
fn a_late_failure_reaches_publish() {
    on_little_memory(|_| {
        let (healthy, failed) = (Tensor::ones(8), too_large());
        let published = Published::new(&healthy).unwrap();
        assert_out_of_memory(published.publish(&failed));
        assert_out_of_memory(Published::new(&failed));
        let chain = long_chain(&failed);
        mark_step().unwrap();
        assert_out_of_memory(published.publish(&healthy));
        assert_out_of_memory(published.publish(&chain));
        assert_eq!((published.latest().number(), published.publish(&healthy)), (0, Ok(1)));
    });
}

#[cfg(target_os = "linux")]
#[test]
#[ignore = "run by a_failure_after_mark_step_is_reported"]
fn a_late_failure_reaches_spawn() {
    on_little_memory(|_| {
        assert_out_of_memory(spawn(0..2, |world| Ok((world.rank() == 1).then(too_large))));
        let failed = too_large();
        assert_out_of_memory(spawn(0..2, |_| Ok(())));
        assert_out_of_memory(spawn([0], |_| Ok(long_chain(&failed))));
    });
}

#[test]
fn a_panic_in_a_closure_leaves_the_thread_as_it_was() {
    fn broken<T>() -> T {
        panic!("broken")
    }
    on_devices(|runtime| {
        let (mut layer, x) = (Linear::new(2, 2), Tensor::new(3f32));
        panic_message(|| on_device(1, broken::<()>));
        panic_message(|| on_interpreter(broken::<()>));
        panic_message(|| markstep::assert_no_recompile(broken::<()>));
        panic_message(|| markstep::export(&layer, [], |layer, []| vec![-&layer.weight, broken()]));
        panic_message(|| value_and_grad(&mut layer, |layer| -&layer.weight + broken::<Tensor>()));
        panic_message(|| grad(&x, |x| x.with_grad([x], |_, _| broken())));
        let (derivative, line) = (grad(&x, |x| x * x), line!());
        mark_step().unwrap();
        assert_eq!((value(&derivative), parallel::device()), (6.0, 0));
        assert_eq!(value(&grad(&Tensor::new(3f64), |x| x * x)), 6.0);
        let report = runtime.recompiles().pop().unwrap();
        assert!(report.location.is_none_or(|it| it.line() >= line), "{report}");
        // A tape that was left open would keep the weight, and all that is computed from it.
        let before = runtime.metrics().live_buffers;
        for _ in 0..3 {
            layer.weight = layer.weight.tanh();
            mark_step().unwrap();
        }
        assert!(runtime.metrics().live_buffers <= before + 1);
    });
}

#[test]
fn a_read_that_would_lose_information_is_an_error() {
    assert!(matches!(Tensor::new(1.5f32).item::<i32>(), Err(Error::Read(_))));
    assert!(matches!(Tensor::new(1.5f64).item::<f32>(), Err(Error::Read(_))));
    assert!(matches!(Tensor::zeros(2).item::<f32>(), Err(Error::Read(_))));
    assert_eq!(Tensor::new(200u8).item::<i16>(), Ok(200));
}

#[test]
fn a_limit_below_eight_is_refused() {
    let mut config = config(BackendKind::Interpreter);
    config.parameter_limit = 7;
    assert_eq!(
        Runtime::new(config).err().unwrap().to_string(),
        "invalid setting: the parameter limit must be at least 8, not 7"
    );
}

#[test]
fn an_optimizer_refuses_another_models_gradients() {
    let (_, grads) = value_and_grad(&mut Linear::new(2, 2), |layer| layer.forward(&Tensor::ones(2)).sum(..));
    assert!(
        panic_message(|| Sgd::new(0.1).step(&mut Linear::new(2, 1), grads.clone())).contains("f32[1], but")
    );
    assert!(
        panic_message(|| Sgd::new(0.1).step(&mut vec![Linear::new(2, 2)], grads)).contains("only 0 of the 2")
    );
}
