//! A NaN is planted at a marked line, which the report must name.

use markstep::nn::{Lstm, TransformerEncoderLayer};
use markstep::optim::Average;
use markstep::parallel::{Mesh, ReduceOp, spawn};

use super::*;

fn checking<R>(test: impl FnOnce(&Runtime) -> R) -> R {
    on_xla_with(
        |config| {
            config.check_nan = true;
            config.cpu_devices = 4;
        },
        test,
    )
}

/// The report must start with `op`, name the marked line there, and have each of the `details`.
#[track_caller]
fn assert_reported<T: std::fmt::Debug>(outcome: markstep::Result<T>, op: &str, details: &[&str]) {
    let Err(Error::NotFinite(report)) = outcome else { panic!("no NaN was reported: {outcome:?}") };
    let first = report.lines().next().unwrap();
    assert!(
        first.starts_with(op) && first.contains(&format!("{}:", marked_line())),
        "{}: {report}",
        marked_line()
    );
    for detail in details {
        assert!(report.contains(detail), "no {detail:?} in {report}");
    }
}

fn step<M: Module>(
    model: &mut M,
    optimizer: &mut AdamW,
    loss: impl FnOnce(&mut M) -> Tensor,
) -> markstep::Result<f32> {
    let (loss, grads) = value_and_grad(model, loss);
    optimizer.step(model, grads);
    mark_step()?;
    loss.item()
}

fn first_step<M: Module>(mut model: M, loss: impl FnOnce(&mut M) -> Tensor) -> markstep::Result<f32> {
    step(&mut model, &mut AdamW::new(1e-2), loss)
}

/// Ones, but for `value` at one position.
fn ones_but(len: usize, position: usize, value: f32) -> Tensor {
    Tensor::new(Vec::from_iter((0..len).map(|own| if own == position { value } else { 1.0 })))
}

fn contents(module: &impl Module) -> Vec<Vec<f64>> {
    module.named_tensors().iter().map(|(_, tensor)| values(tensor)).collect()
}

#[test]
fn in_a_forward_pass() {
    let test = || {
        let x = Tensor::new([[4f32, -0.5], [1.0, 2.0]]);
        let outcome = first_step(mlp(&[2, 4, 1]), |model| {
            let roots = marked(x.sqrt());
            forward(model, &roots.log1p()).mean(..)
        });
        let details = ["made NaN at [0, 1]", "of f32[2, 2] from -0.5 to 4", "it reaches"];
        assert_reported(outcome, "sqrt at", &details);
    };
    checking(|_| test());
    crate::support::properties::runtime(markstep::BackendKind::Interpreter, |it| it.check_nan = true)
        .enter(test);
}

#[test]
fn in_a_backward_pass_whose_loss_is_finite() {
    checking(|_| {
        let outcome = first_step(Linear::new(3, 3), |layer| {
            let y = layer.forward(&wave(0.0, &[2, 3]));
            let differences = (&y - y.detach()).square();
            marked(differences.sqrt()).sum(..)
        });
        assert_reported(outcome, "div in the backward pass of", &["it reaches `weight`"]);
    });
}

#[test]
fn in_a_backward_rule() {
    checking(|_| {
        let outcome = first_step(Linear::new(3, 3), |layer| {
            let y = layer.forward(&wave(0.0, &[2, 3]));
            let rounded = y.round().with_grad([&y], |gradient, _| {
                let negative = -gradient.abs();
                [marked(negative.log())]
            });
            rounded.sum(..)
        });
        assert_reported(outcome, "log in the backward pass of", &["from -1 to -1"]);
    });
}

#[test]
fn in_one_member_of_an_ensemble() {
    checking(|runtime| {
        let mut members = Vec::from_iter((0..200).map(|_| (Linear::new(8, 8), Tensor::ones(8))));
        members[137].1 = ones_but(8, 2, -1.0);
        let x = wave(0.0, &[16, 8]);
        let outcome = first_step(members, |members| {
            let loss = |(layer, variance): &(Linear, Tensor)| {
                let y = layer.forward(&x).tanh();
                (y * marked(variance.rsqrt())).square().mean(..)
            };
            members.iter().map(loss).sum()
        });
        assert_reported(outcome, "rsqrt at", &["made NaN at [2]", "repeat 137 of", "`137.1`"]);
        assert_rolled(runtime);
    });
}

#[test]
fn at_a_late_time_step_of_a_rolled_loop() {
    checking(|runtime| {
        let xs = ones_but(300, 291, -9.0).unsqueeze(1).expand([300, 4]) * 1.0;
        mark_step().unwrap();
        let outcome = first_step(Linear::new(4, 4), |cell| {
            let mut state = Tensor::zeros(4);
            for t in 0..300 {
                state = cell.forward(&state).tanh();
                state = marked((state + xs.i(t) + 1.0).log());
            }
            state.sum(..)
        });
        assert_reported(outcome, "log at", &["repeat 291 of"]);
        assert_rolled(runtime);
    });
}

#[test]
fn in_an_iteration_of_a_scan() {
    checking(|_| {
        let outcome = first_step(Linear::new(1, 1), |cell| {
            let body = |state: Tensor, x: Tensor| {
                let state = cell.forward(&state).tanh();
                (marked(state / x), ())
            };
            scan(&Tensor::zeros(1), &ones_but(50, 49, 0.0), body).0.sum(..)
        });
        assert_reported(outcome, "div at", &["in iteration 49 of the loop", "and f32[1] from 0 to 0"]);
    });
}

#[test]
fn in_a_while_loop_and_a_branch() {
    checking(|_| {
        let body = |(count, x): (Tensor, Tensor)| {
            let x = cond(&count.lt(3), || x.clone(), || marked(x.exp()));
            (count + 1, x)
        };
        let (_, x) = while_loop(&(Tensor::new(0), Tensor::new(1f32)), |(count, _)| count.lt(9), body);
        assert_reported(x.item::<f32>(), "exp at", &["made inf", "in iteration 6 of the loop"]);
    });
}

#[test]
fn in_one_row_of_a_vmap() {
    checking(|_| {
        let rows = ones_but(12, 9, -1.0).reshape([4, 3]);
        let slopes = vmap(&rows, |row| {
            grad(row, |row| {
                let roots = marked(row.sqrt());
                roots.square().sum(..)
            })
        });
        assert_reported(slopes.to_vec::<f32>(), "sqrt at", &["made NaN at [3, 0]"]);
    });
}

#[test]
fn in_what_is_recomputed() {
    checking(|_| {
        let outcome = first_step(Linear::new(3, 3), |layer| {
            let y = recompute(|| {
                let y = layer.forward(&wave(0.0, &[2, 3])).abs() + 2.0;
                marked((-y).log1p())
            });
            y.sum(..)
        });
        assert_reported(outcome, "log1p at", &[]);
    });
}

#[test]
fn in_a_padded_step() {
    checking(|runtime| {
        let mut layer = Linear::new(1, 4);
        let mut optimizer = AdamW::new(1e-2);
        // The logarithm of the padding is not finite either, and is no fault.
        let mut train = |len: usize, last: f32| {
            let x = ones_but(len, len - 1, last).unsqueeze(1);
            step(&mut layer, &mut optimizer, |layer| layer.forward(&marked(x.log())).square().mean(..))
        };
        for len in [32, 17, 31, 29, 18] {
            train(len, 2.0).unwrap();
        }
        let compiles = runtime.metrics().compiles;
        train(23, 2.0).unwrap();
        assert_eq!(runtime.metrics().compiles, compiles);
        assert_reported(train(21, -2.0), "log at", &["made NaN at [20, 0]", "f32[21, 1]"]);
    });
}

#[test]
fn in_a_sharded_step() {
    checking(|_| {
        let mesh = Mesh::new([("data", 2), ("model", 2)]).unwrap();
        let mut model = mlp(&[4, 8, 4]);
        mesh.fully_shard(&mut model, "model");
        let mut optimizer = AdamW::new(1e-2);
        let loss = |model: &mut Mlp, value: f32| {
            let x = ones_but(32, 29, value).reshape([8, 4]).shard(&mesh, &["data"]);
            forward(model, &marked(x.sqrt())).square().mean(..)
        };
        step(&mut model, &mut optimizer, |model| loss(model, 2.0)).unwrap();
        let before = contents(&(&mut model, &mut optimizer));
        let outcome = step(&mut model, &mut optimizer, |model| loss(model, -2.0));
        assert_reported(outcome, "sqrt at", &["made NaN at [7, 1]"]);
        assert_eq!(contents(&(&mut model, &mut optimizer)), before);
        assert_eq!(model[0].weight.shard_shape(), [4, 4]);
    });
}

#[test]
fn in_the_kernel_of_attention() {
    checking(|_| {
        let x = wave(0.0, &[2, 4, 128, 32]) * 1e20;
        let attended = marked(Attention::new().causal(true).attend(&x, &x, &x));
        assert_reported(attended.to_vec::<f32>(), "dot in attention at", &["from -1.000e20 to 1.000e20"]);
    });
}

#[test]
fn in_a_product_that_overflows_half_precision() {
    checking(|_| {
        let x = Tensor::full([64, 256], 1e4f32);
        let mut model = mlp(&[256, 256, 4]);
        model[0].weight = Tensor::ones([256, 256]);
        let outcome = first_step(model, |model| {
            autocast(DType::F16, || {
                let hidden = marked(model[0].forward(&x));
                model[1].forward(&hidden).mean(..)
            })
        });
        assert_reported(outcome, "", &["made inf", "the nearest parameter before it is `0."]);
    });
}

#[test]
fn in_an_update() {
    checking(|_| {
        let mut layer = Linear::new(2, 2);
        let mut optimizer = AdamW::new(1e-2);
        let (_, grads) = value_and_grad(&mut layer, |layer| layer.weight.sum(..) * 1e30);
        marked(&mut optimizer).step(&mut layer, grads);
        assert_reported(mark_step(), "mul", &["made inf", "the optimizer's state for `weight`"]);
    });
}

#[test]
fn in_the_data() {
    checking(|_| {
        let x = marked(Tensor::new([[1f32, f32::NAN]]));
        let outcome = first_step(Linear::new(2, 2), |layer| layer.forward(&x).sum(..));
        assert_reported(outcome, "the f32[1, 2] that was made at", &["holds NaN at [0, 1]"]);
    });
}

#[test]
fn on_one_rank_of_several() {
    let job = |world: &markstep::parallel::Group| {
        let x = Tensor::new(if world.rank() == 1 { -1f32 } else { 1.0 });
        let root = marked(x.sqrt());
        let total = world.all_reduce(root, ReduceOp::Sum);
        match world.rank() {
            1 => assert_reported(mark_step(), "sqrt at", &[]),
            _ => assert_eq!(
                mark_step().unwrap_err().to_string().split(" at ").next(),
                Some("not finite: all_sum")
            ),
        }
        drop(total);
        assert_eq!(value(&world.all_reduce(Tensor::new(1f32), ReduceOp::Sum)), 2.0);
        Ok(())
    };
    checking(|_| spawn(0..2, job)).unwrap();
}

#[test]
fn one_that_is_masked_out_is_passed_over_for_a_later_one() {
    checking(|_| {
        let x = Tensor::new([-1f32, 0.5, 2.0]);
        let safe = x.gt(0).if_else(x.log(), 0.0);
        assert_close(&safe, &[0.0, 0.5f64.ln(), 2f64.ln()], 1e-6);
        let safe = x.gt(0).if_else(x.log(), 0.0);
        assert_reported(marked(safe.sqrt()).to_vec::<f32>(), "sqrt at", &["made NaN at [1]"]);
    });
}

#[test]
fn masks_are_harmless_even_as_results() {
    checking(|runtime| {
        let x = wave(0.0, &[4, 4]);
        let mut hits = 0;
        for _ in 0..3 {
            let scores = x.masked_fill(&x.lt(-0.5), f32::NEG_INFINITY);
            let weights = scores.softmax(-1);
            hits = runtime.metrics().step_hits;
            mark_step().unwrap();
            assert_close(&weights.sum(-1), &[1.0; 4], 1e-6);
        }
        assert!(runtime.metrics().step_hits > hits);
    });
}

#[test]
fn a_check_changes_no_number_of_a_sound_model() {
    let losses = |_: &Runtime| {
        markstep::seed(0);
        let mut model = (Embedding::new(9, 8), TransformerEncoderLayer::new(8, 2, 16), Lstm::new(8, 9, 1));
        let mut optimizer = AdamW::new(1e-2);
        let tokens = Tensor::new([[1i64, 2, 3, 0], [4, 5, 0, 0]]);
        let attention = Attention::new().causal(true).key_mask(&tokens.gt(0));
        let loss = |model: &mut (Embedding, TransformerEncoderLayer, Lstm)| {
            let states = model.1.forward(&model.0.forward(&tokens), &attention);
            cross_entropy(&model.2.forward(&states, None).0.flatten(0, 1), &tokens.flatten(0, 1))
        };
        Vec::from_iter((0..4).map(|_| f64::from(step(&mut model, &mut optimizer, loss).unwrap())))
    };
    assert_close(&Tensor::new(checking(losses)), &on_xla(losses), 1e-5);
}

#[test]
fn training_goes_on_as_if_the_bad_step_had_never_been() {
    let run = |scales: &[f32]| {
        markstep::seed(0);
        let mut model = (Linear::new(4, 4), BatchNorm::new(4));
        let mut optimizer = AdamW::new(Schedule::cosine(1e-1, 0.0, 5));
        let mut average = Average::exponential(&model, 0.9);
        for &scale in scales {
            let x = wave(0.0, &[8, 4]) / scale;
            let (_, grads) =
                value_and_grad(&mut model, |(layer, norm)| norm.forward(&layer.forward(&x)).exp().mean(..));
            optimizer.step(&mut model, grads);
            average.update(&model);
            drop(x);
            match mark_step() {
                Ok(()) => assert_ne!(scale, 0.0),
                Err(error) => assert!(error.to_string().ends_with("as they were before the step"), "{error}"),
            }
        }
        (optimizer.steps(), contents(&(model, optimizer, average)))
    };
    checking(|_| {
        let expected = run(&[1.0, 2.0, 3.0]);
        assert_eq!(run(&[1.0, 0.0, 2.0, 0.0, 0.0, 3.0]), expected);
        assert_eq!(run(&[0.0, 1.0, 2.0, 3.0, 0.0]), expected);
    });
}

#[test]
fn in_the_second_of_two_loops_that_compute_alike() {
    checking(|_| {
        let roots = |(): (), x: Tensor| ((), x.sqrt());
        let same_roots = |(): (), x: Tensor| ((), marked(x.sqrt()));
        first_step(ones_but(5, 3, 4.0), |xs| scan(&(), xs, roots).1.sum(..)).unwrap();
        let loss = |xs: &mut Tensor| scan(&(), xs, same_roots).1.sum(..);
        assert_reported(first_step(ones_but(5, 3, -4.0), loss), "sqrt at", &["in iteration 3"]);
        assert_reported(
            first_step(ones_but(5, 3, 0.0), loss),
            "div in the backward pass of",
            &["in iteration 3"],
        );
    });
}

#[track_caller]
fn assert_rolled(runtime: &Runtime) {
    let notes = Vec::from_iter(runtime.recompiles().into_iter().flat_map(|it| it.loops));
    assert!(notes.iter().any(|note| note.contains("was rolled")), "{notes:?}");
}
