//! Threads and processes that end while XLA is at work.

use std::cell::RefCell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::channel;
use std::time::Duration;

use markstep::parallel::{self, ReduceOp, spawn};
use markstep::prelude::*;
use markstep::{BackendKind, assert_no_recompile};

use crate::helpers::*;
use crate::support::properties::runtime;

/// What the other thread is doing, how the process ends, and how many milliseconds after it began.
const CASE: &str = "SHUTDOWN_CASE";

#[test]
fn a_process_may_end_while_another_thread_starts_compiles_or_runs() {
    for (work, delays) in [("start", [5, 40, 150]), ("compile", [10, 60, 400]), ("run", [0, 10, 50])] {
        for (delay, ending) in delays.into_iter().zip(["return", "exit", "return"]) {
            let mut process = subprocess("backend::shutdown::ends_while_another_thread_works");
            let output = process.env(CASE, format!("{work} {ending} {delay}")).output().unwrap();
            let stderr = String::from_utf8_lossy(&output.stderr);
            let expected = if ending == "exit" { 3 } else { 0 };
            assert_eq!(
                output.status.code(),
                Some(expected),
                "{work}, {delay} ms: {}: {stderr}",
                output.status
            );
            assert_eq!(stderr, "the program's own handler has run\n");
        }
    }
}

#[test]
#[ignore = "run by a_process_may_end_while_another_thread_starts_compiles_or_runs"]
fn ends_while_another_thread_works() {
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
    }
    /// The oldest handler runs last, so the other thread goes on after whatever else `exit` does.
    extern "C" fn linger() {
        std::thread::sleep(Duration::from_millis(200));
        eprintln!("the program's own handler has run");
    }
    let Ok(case) = std::env::var(CASE) else { return };
    let [work, ending, delay] = case.leak().split(' ').collect::<Vec<_>>()[..] else { panic!("a bad case") };
    assert_eq!(atexit(linger), 0);
    let (began, has_begun) = channel();
    let begin = move |what: &str| _ = (what == work).then(|| began.send(()));
    std::thread::spawn(move || {
        begin("start");
        on_xla_with(
            |config| config.kernels = false,
            |_| {
                begin("compile");
                for size in 200.. {
                    let x = wave(0.0, &[if work == "run" { 200 } else { size }; 2]);
                    value(&(0..4).fold(x.clone(), |y, _| y.matmul(&x).softmax(-1)).sum(..));
                    begin("run");
                }
            },
        )
    });
    has_begun.recv().unwrap();
    std::thread::sleep(Duration::from_millis(delay.parse().unwrap()));
    if ending == "exit" {
        std::process::exit(3);
    }
}

/// Touches each of markstep's thread-locals, and those of its kernels.
fn use_everything() {
    markstep::seed(0);
    let (mut layer, x) = (Linear::new(24, 24), Tensor::randn([24, 24]));
    let loss = |layer: &mut Linear| layer.forward(&x).dropout(0.5).softmax(-1).square().sum(..);
    assert!(train(&mut layer, &mut AdamW::new(0.1), loss) > 0.0);
    // Small programs whose inputs are ready run on the calling thread.
    let ones = |shape: &[usize]| Tensor::from_slice(&vec![1f32; shape.iter().product()], shape);
    assert_eq!(values(&ones(&[64, 64]).t().matmul(&ones(&[64, 64]).t())), [64.0; 64 * 64]);
    let image = ones(&[1, 8, 6, 6]).conv(&ones(&[8, 8, 3, 3]), None, &ConvOptions::new());
    assert_eq!(values(&image), [72.0; 8 * 4 * 4]);
    let pending = Tensor::new(1f32) + 1.0;
    mark_step().unwrap();
    assert_eq!(assert_no_recompile(|| pending.item::<f32>()), Ok(2.0));
    assert_eq!(
        value(&parallel::world().all_reduce(pending, ReduceOp::Sum)),
        2.0 * parallel::world().size() as f64
    );
}

static DROPPED: AtomicUsize = AtomicUsize::new(0);

struct UsesTensors(Tensor);

impl Drop for UsesTensors {
    fn drop(&mut self) {
        assert_eq!(value(&self.0), 5.0);
        use_everything();
        DROPPED.fetch_add(1, Relaxed);
    }
}

thread_local! {
    static OLDER: RefCell<Option<UsesTensors>> = const { RefCell::new(None) };
    static NEWER: RefCell<Option<UsesTensors>> = const { RefCell::new(None) };
}

/// Destructors run in the order of first use, or in its reverse, so one of these two outlives markstep's own state.
fn surround(work: impl FnOnce()) {
    OLDER.take();
    work();
    [&OLDER, &NEWER].into_iter().for_each(|local| local.set(Some(UsesTensors(Tensor::new(2f32) + 3.0))));
}

#[test]
fn a_thread_local_may_use_tensors_as_it_is_dropped() {
    let (passed, stderr) = outcome(&mut subprocess("backend::shutdown::drops_thread_locals"));
    assert!(passed, "{stderr}");
}

#[test]
#[ignore = "run by a_thread_local_may_use_tensors_as_it_is_dropped"]
fn drops_thread_locals() {
    runtime(BackendKind::Pjrt, |config| config.kernels = true).make_default();
    std::thread::spawn(|| surround(use_everything)).join().unwrap();
    std::thread::spawn(|| surround(|| ())).join().unwrap();
    // These ranks have devices that the default runtime lacks.
    let ranks = runtime(BackendKind::Interpreter, |config| config.cpu_devices = 4);
    ranks.enter(|| spawn(2..4, succeeding(|_| surround(use_everything)))).unwrap();
    assert_eq!(DROPPED.load(Relaxed), 8);
}
