//! What recompiles and what does not, and that donation is never seen.

use markstep::assert_no_recompile;
use markstep::data::pad_to_bucket;
use markstep::prelude::*;

use crate::helpers::*;

#[test]
fn steps_that_differ_only_in_wiring_are_different_programs() {
    on_xla(|_| {
        let [a, b, c] = [2f32, 3.0, 5.0].map(Tensor::new);
        for (first, second, expected) in [(&b, &c, 11.0), (&c, &b, 13.0)] {
            let _also_alive = [-&a, -&b, -&c];
            let result = &a * first + second;
            mark_step().unwrap();
            assert_eq!(value(&result), expected);
        }
    });
}

#[test]
fn a_step_that_keeps_its_input_does_not_donate_it() {
    on_xla(|runtime| {
        let (a, mut b) = (Tensor::new(1f32), Tensor::new(2f32));
        b += &a;
        mark_step().unwrap();
        let c = &b + &a;
        mark_step().unwrap();
        assert_eq!([value(&b), value(&c)], [3.0, 4.0]);
        assert_eq!(runtime.metrics().donations, 1);
    });
}

#[test]
fn a_backend_that_overwrites_nothing_counts_no_donation() {
    on_interpreter(|| {
        let mut x = Tensor::new(1f32);
        x += 1.0;
        assert_eq!(value(&x), 2.0);
        assert_eq!(markstep::Runtime::current().unwrap().metrics().donations, 0);
    });
}

#[test]
fn an_input_that_cannot_be_donated_leaves_the_others_to_be() {
    on_devices(|runtime| {
        let mut weights = [1f32, 2.0, 3.0].map(|it| Tensor::new(vec![it; 4096]));
        // Another device now holds the first one's memory.
        let _sum = markstep::parallel::on_device(1, || weights[0].sum(..)).unwrap();
        let before = runtime.metrics().donations;
        weights.iter_mut().for_each(|weight| *weight += 1.0);
        mark_step().unwrap();
        assert_eq!(weights.each_ref().map(values), [2.0, 3.0, 4.0].map(|it| vec![it; 4096]));
        assert_eq!(runtime.metrics().donations - before, 2);
    });
}

#[test]
fn a_read_does_not_donate_what_a_pending_op_needs() {
    on_xla(|_| {
        let (a, mut b) = (Tensor::new(1f32), Tensor::new(2f32));
        let c = &a + &b;
        b += 1.0;
        assert_eq!(value(&b), 3.0);
        mark_step().unwrap();
        assert_eq!([value(&b), value(&c)], [3.0, 3.0]);
    });
}

#[test]
fn a_segment_does_not_donate_what_a_later_one_needs() {
    on_xla_with(
        |config| config.parameter_limit = 8,
        |runtime| {
            let (a, b) = (Tensor::new(1f32), Tensor::new(2f32));
            let next = &b + 1.0;
            let _between: Tensor = (0..20).map(|i| Tensor::new(i as f32)).sum();
            let c = a + b;
            mark_step().unwrap();
            assert!(runtime.metrics().last_step_segments > 2);
            assert_eq!([value(&next), value(&c)], [3.0, 3.0]);
        },
    );
}

#[test]
fn a_changing_learning_rate_is_used_and_does_not_recompile() {
    on_xla(|runtime| {
        let (mut w, g, mut expected) = (Tensor::new(0f32), Tensor::new(2f32), 0f32);
        for rate in [1e-3f32, 1e-8, 1.0, 0.0] {
            w -= &g * rate / (g.abs() + 1e-8);
            mark_step().unwrap();
            expected -= rate;
            assert_eq!(w.item::<f32>().unwrap(), expected);
        }
        assert_eq!(runtime.metrics().compiles, 1);
    });
}

#[test]
fn training_a_fresh_model_compiles_once_and_then_only_runs() {
    on_xla(|runtime| {
        let (mut model, x, y) = (mlp(&[4, 8, 3]), wave(0.0, &[6, 4]), Tensor::new([0i64, 1, 2, 0, 1, 2]));
        let mut optimizer = AdamW::new(Schedule::cosine(0.1, 0.0, 100));
        let mut step = || train(&mut model, &mut optimizer, |model| cross_entropy(&forward(model, &x), &y));
        let (first_loss, cold) = (step(), runtime.metrics());
        let last_loss = (1..100).map(|_| assert_no_recompile(&mut step)).last().unwrap();
        let warm = runtime.metrics();
        assert!(last_loss < first_loss / 2.0, "{first_loss} to {last_loss}");
        assert_eq!((warm.compiles, warm.step_misses, warm.step_hits), (1, 1, 99));
        assert_eq!(
            (warm.cut_time, warm.rewrite_time, warm.lower_time),
            (cold.cut_time, cold.rewrite_time, cold.lower_time)
        );
        assert_eq!(warm.donations, 100 * 12, "every weight and both of its moments");
    });
}

#[test]
fn random_data_and_weights_made_before_the_loop_do_not_change_the_first_step() {
    on_xla(|_| {
        let (mut weight, x) = (Tensor::randn([4, 2]) * 0.1, Tensor::randn([8, 4]));
        let mut optimizer = AdamW::new(0.01);
        let mut step = || train(&mut weight, &mut optimizer, |weight| x.matmul(weight).square().mean(..));
        let first = step();
        assert!(assert_no_recompile(step) < first);
    });
}

#[test]
fn a_moving_slice_does_not_recompile() {
    on_xla(|runtime| {
        let x = Tensor::new((0..16).collect::<Vec<i64>>());
        for i in 0..12 {
            let sum = x.i(i..i + 4).sum(..);
            mark_step().unwrap();
            assert_eq!(sum.item::<i64>().unwrap(), 4 * i + 6);
        }
        assert_eq!(runtime.metrics().compiles, 1);
    });
}

#[test]
fn a_new_seed_changes_the_numbers_and_not_the_program() {
    on_xla(|runtime| {
        let draw = |seed| {
            markstep::seed(seed);
            Tensor::rand(4).to_vec::<f32>().unwrap()
        };
        assert_ne!(draw(1), draw(2));
        assert_eq!(draw(1), draw(1));
        assert_eq!(runtime.metrics().compiles, 1);
    });
}

#[test]
fn a_miss_names_the_axis_the_line_and_the_trigger() {
    on_xla(|runtime| {
        for n in 5..=12 {
            let (x, line) = (Tensor::ones([2, n]), line!());
            assert_eq!(x.sum(..).item::<f32>().unwrap(), 2.0 * n as f32);
            let report = runtime.recompiles().pop().unwrap();
            assert!(report.trigger.starts_with(&format!("item at {}:{}", file!(), line + 1)), "{report}");
            if n > 5 {
                assert_eq!(report.difference, format!("input 0, axis 1: {} → {n}", n - 1));
                assert_eq!(
                    report.location.map(|location| (location.file(), location.line())),
                    Some((file!(), line))
                );
            }
        }
    });
}

#[test]
fn padding_to_buckets_compiles_once_for_each_bucket() {
    on_xla(|runtime| {
        for n in 5..=12 {
            let (padded, is_original) = pad_to_bucket(&Tensor::ones([2, n]), 1, &[8, 16], 7f32).unwrap();
            assert_eq!(value(&is_original.if_else(&padded, 0.0).sum(..)), 2.0 * n as f64);
            assert_eq!(padded.to_vec::<f32>().unwrap()[n], if n == 8 { 1.0 } else { 7.0 });
        }
        assert_eq!(runtime.metrics().compiles, 2);
    });
}

#[test]
fn the_guard_fails_on_a_recompile_and_says_why() {
    on_interpreter(|| {
        value(&Tensor::ones(3).sum(..));
        let message = panic_message(|| assert_no_recompile(|| value(&Tensor::ones(4).sum(..))));
        assert!(message.contains("input 0, axis 0: 3 → 4"), "{message}");
    });
}

#[test]
fn the_cache_forgets_the_least_recently_used_step() {
    on_xla_with(
        |config| (config.cache_entries, config.padding) = (2, false),
        |runtime| {
            let compiles_after = |size: usize| {
                value(&Tensor::ones(size).sum(..));
                runtime.metrics().compiles
            };
            assert_eq!([2, 3, 2, 4, 2, 5, 2, 3].map(compiles_after), [1, 2, 2, 3, 3, 4, 4, 5]);
        },
    );
}

#[test]
fn a_cloned_model_is_a_snapshot() {
    on_xla(|_| {
        let (mut model, mut optimizer) = (Linear::new(2, 2), AdamW::new(0.1));
        let loss = |model: &mut Linear| model.forward(&Tensor::ones([1, 2])).sum(..);
        train(&mut model, &mut optimizer, loss);
        let (snapshot, before) = (model.clone(), values(&model.weight));
        train(&mut model, &mut optimizer, loss);
        assert_eq!(values(&snapshot.weight), before);
        assert_ne!(values(&model.weight), before);
    });
}

#[test]
fn threads_that_share_pending_tensors_all_get_right_results() {
    on_xla(|runtime| {
        for round in 0..200i64 {
            let doubled = Tensor::new([round, 1]) * 2;
            let shared = &doubled + 1;
            std::thread::scope(|scope| {
                for thread in 0..8 {
                    let own = (if thread % 2 == 0 { &doubled } else { &shared }).clone();
                    scope.spawn(move || {
                        let sum = runtime.enter(move || (own + thread).to_vec::<i64>().unwrap());
                        assert_eq!(sum, [2 * round, 2].map(|doubled| doubled + thread % 2 + thread));
                    });
                }
                mark_step().unwrap();
            });
        }
    });
}

#[test]
fn dumps_hold_the_ir_the_hlo_and_a_picture() {
    let folder = tempfile::tempdir().unwrap();
    on_xla_with(
        |config| config.dump_dir = Some(folder.path().into()),
        |_| value(&Tensor::ones(3).exp().sum(..)),
    );
    let dumped = |suffix: &str| {
        let mut paths = folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
        String::from_utf8_lossy(
            &std::fs::read(paths.find(|path| path.to_str().unwrap().ends_with(suffix)).unwrap()).unwrap(),
        )
        .into_owned()
    };
    for suffix in ["step.ir", "segment.ir", "rewritten.ir"] {
        assert_eq!(dumped(suffix).parse::<markstep::internals::Graph>().unwrap().len(), 3);
    }
    assert!(dumped("hlo.pb").contains("exponential") && dumped("step.dot").contains("segment 0 × 1"));
}

#[test]
fn dumps_name_the_program_of_each_launch_even_if_it_was_cached() {
    let folder = tempfile::tempdir().unwrap();
    let settings = |config: &mut markstep::Config| {
        config.dump_dir = Some(folder.path().into());
        config.parameter_limit = 8;
    };
    on_xla_with(settings, |runtime| {
        let sum = |count: usize| (0..count).map(|it| Tensor::new([it as f32; 2])).sum::<Tensor>();
        sum(40).to_vec::<f32>().unwrap();
        std::fs::remove_dir_all(folder.path()).unwrap();
        sum(47).to_vec::<f32>().unwrap();
        let metrics = runtime.metrics();
        assert!(metrics.segment_hits > 0 && metrics.last_step_segments > 1);

        let mut paths = folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
        let list = paths.find(|path| path.to_str().unwrap().ends_with(".launches.json")).unwrap();
        let names: Vec<String> = serde_json::from_slice(&std::fs::read(list).unwrap()).unwrap();
        assert_eq!(names.len(), metrics.last_step_segments);
        assert!(names.iter().all(|name| name.ends_with(".hlo.pb") && folder.path().join(name).is_file()));
    });
}
