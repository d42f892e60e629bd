//! Long loops, long chains and wide steps.

use markstep::prelude::*;
use markstep::{Runtime, remat, scan};

use crate::helpers::*;

#[test]
fn reading_without_ever_stepping_stays_bounded() {
    on_xla(|runtime| {
        let mut x = Tensor::new(0f32);
        for i in 1..=10_000 {
            x += 1.0;
            assert_eq!(value(&x), f64::from(i));
        }
        let metrics = runtime.metrics();
        assert_eq!((metrics.compiles, metrics.ops), (1, 20_000));
    });
}

#[test]
fn reading_a_statistic_of_a_parameter_keeps_nothing() {
    on_xla(|runtime| {
        let w = wave(0.0, &[100]);
        (0..10_000).for_each(|_| assert!(value(&w.abs().max(..)) > 0.99));
        mark_step().unwrap();
        let metrics = runtime.metrics();
        assert_eq!((metrics.live_buffers, metrics.ops), (1, 20_000));
    });
}

#[test]
fn a_sum_of_many_inputs_scalars_and_random_numbers_keeps_the_limit() {
    on_xla_with(
        // A loop would take the terms one at a time, far below the limit.
        |config| {
            (config.parameter_limit, config.kernels, config.rewrite) =
                (8, false, markstep::RewriteLevel::Exact)
        },
        |runtime| {
            let total: Tensor =
                (0..100).map(|i| Tensor::new(i as f32) * 1.0 + Tensor::rand(()).floor()).sum();
            assert_eq!(value(&total), 4950.0);
            assert_eq!(runtime.metrics().max_segment_inputs, 8);
        },
    );
}

#[test]
fn an_op_with_more_operands_than_the_limit_is_split() {
    on_xla_with(
        |config| config.parameter_limit = 8,
        |runtime| {
            let joined = Tensor::cat((0..50).map(|i| Tensor::new([2 * i, 2 * i + 1])), 0);
            assert_eq!(joined.to_vec::<i32>().unwrap(), (0..100).collect::<Vec<_>>());
            let parts = joined.unbind(0);
            mark_step().unwrap();
            assert!(parts.iter().zip(0..).all(|(part, i)| part.item::<i32>().unwrap() == i));
            let metrics = runtime.metrics();
            assert!(metrics.max_segment_inputs <= 8 && metrics.max_segment_outputs <= 8, "{metrics}");
        },
    );
}

#[test]
fn long_chains_need_no_stack() {
    let test = || {
        let one = Tensor::new(1f32);
        drop((0..1_000_000).fold(one.clone(), |sum, _| sum + &one));
        let derivative = grad(&one, |x| (0..100_000).fold(x.clone(), |sum, _| sum + &one) * x);
        assert_eq!(on_xla(|_| value(&derivative)), 100_002.0);
        assert_eq!(
            on_xla(|_| value(&grad(&one, |x| (0..100_000).fold(x.clone(), |sum, _| sum + &one)))),
            1.0
        );
    };
    std::thread::Builder::new().stack_size(256 << 10).spawn(test).unwrap().join().unwrap();
}

/// The weight's gradient and the peak memory, for 64 rows in `parts` micro-batches.
fn accumulate(parts: usize) -> (Vec<f64>, usize) {
    on_xla(|runtime| {
        markstep::seed(0);
        let (mut model, x, mut total) = (mlp(&[32, 64, 1]), wave(0.0, &[64, 32]), Gradients::default());
        for start in (0..64).step_by(64 / parts) {
            total += value_and_grad(&mut model, |model| {
                forward(model, &x.narrow(0, start, 64 / parts)).square().sum(..)
            })
            .1;
            mark_step().unwrap();
        }
        (total["0.weight"].to_vec().unwrap(), runtime.metrics().peak_bytes)
    })
}

#[test]
fn accumulated_gradients_equal_the_whole_batchs_in_flat_memory() {
    let [(whole, _), (by_8, peak_8), (by_64, peak_64)] = [1, 8, 64].map(accumulate);
    for accumulated in [by_8, by_64] {
        on_interpreter(|| assert_close(&Tensor::new(accumulated), &whole, 1e-4));
    }
    assert!(peak_64 <= peak_8, "{peak_8} to {peak_64}");
}

#[test]
fn rematerialising_keeps_the_gradients_and_saves_memory() {
    fn block((weight, x): &(Tensor, Tensor)) -> Tensor {
        (0..3).fold(x.clone(), |x, _| x.matmul(weight).tanh().dropout(0.1))
    }
    let run = |apply: fn((Tensor, Tensor)) -> Tensor| {
        on_xla(|runtime: &Runtime| {
            markstep::seed(0);
            let (mut weights, x) =
                ((0..8).map(|i| wave(i.into(), &[32, 32]) * 0.2).collect::<Vec<_>>(), wave(0.0, &[2048, 32]));
            let (_, grads) = value_and_grad(&mut weights, |weights| {
                weights.iter().fold(x, |x, w| apply((w.clone(), x))).square().mean(..)
            });
            let flat = Tensor::stack(grads.iter().map(|(_, gradient)| gradient), 0);
            (flat.to_vec::<f64>().unwrap(), runtime.metrics().peak_bytes)
        })
    };
    let ((stored, stored_peak), (recomputed, recomputed_peak)) =
        (run(|inputs| block(&inputs)), run(|inputs| remat(inputs, block)));
    let largest = stored.iter().fold(0f64, |largest, x| largest.max(x.abs()));
    assert!(largest > 0.0 && stored.iter().zip(&recomputed).all(|(a, b)| (a - b).abs() < 1e-3 * largest));
    assert!(recomputed_peak < stored_peak * 2 / 3, "{stored_peak} to {recomputed_peak}");
}

#[test]
#[ignore = "run by a_forgotten_mark_step_warns_once_and_is_harmless"]
fn never_steps() {
    let x = (0..20_000).fold(Tensor::new(0f32), |x, _| x + 1.0);
    assert!(Runtime::current().unwrap().metrics().ops > 30_000);
    assert_eq!(value(&x), 20_000.0);
}

#[test]
fn a_forgotten_mark_step_warns_once_and_is_harmless() {
    let (passed, stderr) = outcome(
        subprocess("trace::growth::never_steps")
            .env("MARKSTEP_MAX_PENDING", "5000")
            .env("MARKSTEP_CACHE", "off"),
    );
    let warnings: Vec<&str> = stderr.lines().filter(|line| line.contains("warning")).collect();
    assert!(
        passed && warnings.len() == 1 && warnings[0].contains(&format!("pending at {}:", file!())),
        "{stderr}"
    );
}

#[test]
fn inner_gradients_leave_no_trace_on_a_tensor_that_an_outer_one_watches() {
    let derivative = grad(&Tensor::new(3f32), |w| {
        let mut model = w.clone();
        (0..100_000).for_each(|_| drop(value_and_grad(&mut model, |it| it.clone())));
        model.square()
    });
    assert_eq!(on_interpreter(|| value(&derivative)), 6.0);
}

#[test]
fn stacking_more_tensors_compiles_nothing_larger() {
    on_xla(|runtime| {
        for count in [256, 2_048, 5_000] {
            let before = runtime.metrics().compiles;
            let stacked = Tensor::stack((0..count).map(|number| Tensor::new([number as f32, 1.0])), 0);
            assert_eq!(values(&stacked), Vec::from_iter((0..count).flat_map(|number| [number.into(), 1.0])));
            let metrics = runtime.metrics();
            assert!(metrics.compiles - before <= 3 && metrics.max_segment_inputs < 3 * 64, "{metrics:?}");
        }
    });
}

#[test]
#[ignore = "run by the_gradient_of_a_scan_that_fills_an_array_never_copies_it"]
fn fills_arrays_in_scans() {
    type Fill = fn(Tensor, &Tensor, Tensor) -> Tensor;
    let fills: [Fill; 3] = [
        |out, t, row| out.slice_update(0, t, &row.unsqueeze(0)),
        |out, t, row| out.index_put([t], &row, false),
        |out, t, row| out.slice_update(0, t, &(row * out.i(&(t - 1)).cos()).unsqueeze(0)),
    ];
    let gradient = |fill: Fill, rows: &Tensor| {
        grad(rows, |rows| {
            let steps = (Tensor::arange(rows.size(0)), rows.clone());
            scan(&rows.zeros_like(), &steps, |out, (t, row)| (fill(out, &t, row.tanh()), ()))
                .0
                .square()
                .sum(..)
        })
    };
    for fill in fills {
        let short = wave(0.0, &[6, 8]);
        let unrolled = |rows: &Tensor| {
            (0..6)
                .fold(rows.zeros_like(), |out, t| fill(out, &Tensor::new(t), rows.i(t).tanh()))
                .square()
                .sum(..)
        };
        let expected = on_interpreter(|| values(&grad(&short, unrolled)));
        on_xla(|_| assert_close(&gradient(fill, &short), &expected, 1e-5));
        assert!(on_xla(|_| value(&gradient(fill, &wave(0.0, &[300, 8])).sum(..))).is_finite());
    }
}

/// A copy at each iteration would make its time grow as the square of its length.
#[test]
fn the_gradient_of_a_scan_that_fills_an_array_never_copies_it() {
    let folder = tempfile::tempdir().unwrap();
    let flags = format!("--xla_dump_to={}", folder.path().display());
    let (succeeded, errors) =
        outcome(subprocess("trace::growth::fills_arrays_in_scans").env("XLA_FLAGS", flags));
    assert!(succeeded, "{errors}");
    let mut long_loops = 0;
    for file in std::fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path()) {
        if file.to_string_lossy().ends_with("after_optimizations.txt") {
            let program = std::fs::read_to_string(file).unwrap();
            let (inside_loops, _) = program.split_once("\nENTRY ").unwrap();
            assert!(!inside_loops.contains("f32[300,8]{1,0} copy("), "{program}");
            assert!(!program.contains("[300,300,8]"), "{program}");
            long_loops += usize::from(program.contains(" while(") && program.contains("f32[300,8]"));
        }
    }
    assert!(long_loops >= 3);
}
