//! Two versions of markstep at work side by side. `.ci/guest` builds it.

/// Uses a kernel and some collectives, on the version that the crate `$version` is.
macro_rules! work {
    ($version:ident, $size:expr) => {{
        use $version::parallel::{ReduceOp, spawn};
        use $version::{Config, Runtime, Tensor};

        let size: usize = $size;
        let mut config = Config::from_env().unwrap();
        config.cpu_devices = 2;
        let runtime = Runtime::new(config).unwrap();
        let job = |world: &$version::parallel::Group| {
            for round in 0..20 {
                let value = (size + round) as f32;
                let x = Tensor::from_slice(&vec![value; size * size], &[size, size]);
                let sum = world.all_reduce(x.t().matmul(&x), ReduceOp::Sum);
                assert_eq!(sum.to_vec::<f32>()?, vec![2.0 * size as f32 * value * value; size * size]);
            }
            Ok(())
        };
        runtime.enter(|| spawn(0..2, job)).unwrap();
    }};
}

/// A failure aborts the process.
#[unsafe(no_mangle)]
pub extern "C" fn use_both_versions(size: usize) {
    std::thread::scope(|scope| {
        scope.spawn(|| work!(markstep, size));
        work!(later, size + 1);
    });
}

/// Leaves a thread that compiles and runs for ever.
#[unsafe(no_mangle)]
pub extern "C" fn keep_busy() {
    std::thread::spawn(|| {
        for size in 32.. {
            work!(markstep, 32 + size % 64);
        }
    });
}
