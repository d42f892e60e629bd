//! Holds what a warm step of each large workload would do on an H100. `.ci/counts` runs these.

use markstep::Gpu;

use crate::helpers::*;
use crate::workloads::models::large;

/// A test for each row: the most that its workload may count.
macro_rules! bounds {
    ($($test:ident: $workload:literal, $bounds:expr;)*) => {$(
        #[test]
        #[ignore = "needs the CUDA plugin"]
        fn $test() {
            check($workload, $bounds);
        }
    )*};
}

const FIGURES: [&str; 5] = ["launches", "f32 GFLOP", "traffic, GB", "scratch, MiB", "estimate, ms"];

// Products in TF32 count as `f32`.
bounds! {
    //                                 launches  f32 GFLOP  traffic, GB  scratch, MiB estimate, ms
    gpt2:           "gpt2",           [1.0,      0.0,       35.5,        3300.0,      22.3];
    gpt2_bf16:      "gpt2_bf16",      [1.0,      0.0,       32.0,        3300.0,      21.0];
    gpt2_long_bf16: "gpt2_long_bf16", [1.0,      0.0,       32.0,        3300.0,      26.5];
    resnet50:       "resnet50_large", [1.0,      0.0,       50.7,        5200.0,      23.0];
    ensemble:       "ensemble_large", [2.0,      9.5,       2.5,         200.0,       1.05];
    // Its joint weights of queries, keys and values count three times, as each of three kernels reads a slice of them.
    decode:         "decode",         [1.0,      0.0,       3.0,         1.0,         1.29];
    decode_q4:      "decode_q4",      [1.0,      0.0,       0.79,        1.0,         0.61];
}

fn check(name: &str, bounds: [f64; 5]) {
    let counts = on_xla_with(
        |config| config.dry_run = Some(Gpu::H100),
        |runtime| {
            let mut workload = large::named(name).unwrap().expect("it is a large workload");
            markstep::mark_step().unwrap();
            workload.step().unwrap();
            workload.step().unwrap();
            markstep::assert_no_recompile(|| workload.step().unwrap());
            runtime.step_counts().pop().unwrap()
        },
    );
    let figures = [
        counts.launches as f64,
        (counts.f32_flop + counts.tf32_flop) as f64 / 1e9,
        counts.traffic_bytes as f64 / 1e9,
        counts.scratch_bytes as f64 / f64::from(1 << 20),
        counts.estimate.as_secs_f64() * 1e3,
    ];
    println!("counted {name}: {figures:.3?}");
    for ((title, figure), bound) in FIGURES.into_iter().zip(figures).zip(bounds) {
        assert!(figure <= bound, "{name}: {title}: {figure:.3} is over the bound of {bound}\n{counts}");
    }
}
