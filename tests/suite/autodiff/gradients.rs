//! Gradients against finite differences, and the ways of taking them.

use markstep::internals::{call, traced};
use markstep::nn::{GroupNorm, Lstm, Rotary, binary_cross_entropy, huber_loss, kl_div};
use markstep::prelude::*;
use markstep::{Order, Padding, remat, vjp};

use crate::helpers::*;
use crate::properties::for_any_bytes;

/// Compares the gradient's component along one direction with a central difference, in `f64`.
#[track_caller]
fn assert_matches_differences(x: &Tensor, f: &dyn Fn(&Tensor) -> Tensor) {
    const STEP: f64 = 1e-6;
    let (x, direction) = (x.cast(DType::F64), wave(0.7, x.shape()).cast(DType::F64));
    let difference = (f(&(&x + &direction * STEP)) - f(&(&x - &direction * STEP))) / (2.0 * STEP);
    assert_close(&(grad(&x, f) * direction).sum(..), &[value(&difference)], 1e-5);
}

fn weighted_sum(x: &Tensor) -> Tensor {
    (x * wave(0.3, x.shape())).sum(..)
}

fn like(x: &Tensor, seed: f64, shape: &[usize]) -> Tensor {
    wave(seed, shape).cast(x.dtype())
}

/// Each maps a `[2, 3, 4]` to another, and is smooth almost everywhere.
const STEPS: &[fn(&Tensor) -> Tensor] = &[
    |x| x.tanh() + x.sin() * x.cos(),
    |x| x.sigmoid() - x.erf() + x.gelu() + x.gelu_tanh() + x.silu() + x.softplus(2.0, 20.0),
    |x| (x.square() + 1.0).log() + (x.square() + 0.5).rsqrt() + x.square().log1p().expm1(),
    |x| x / (x.flip(-1).exp() + 1.0) + (x.square() + 1.0).pow(x.tanh()) + x.atan2(x.square() + 1.0),
    |x| {
        x.maximum(like(x, 2.0, &[4]))
            + x.clamp(-0.31, 0.43)
            + x.elu(1.0)
            + (x + 0.123).relu()
            + (x + 0.0123) % 0.77
    },
    |x| (x.square() + 1.0).log2() + (x.square() + 0.5).log10() + (x.square() + 1.0).pow(-3) + x.sin().pow(9),
    |x| x.std(Keep(-1), 1) * binary_cross_entropy(&x.sigmoid(), &x.flip(0).sigmoid(), Reduction::None),
    |x| x.softmax(1) + x.log_softmax(-1) + x.logsumexp(Keep([0, 2])),
    |x| {
        let mut norm = BatchNorm::new(3).with_eps(0.1);
        (norm.weight, norm.bias) = (x.i((0, .., 0)), x.i((1, .., 1)));
        norm.forward(x)
    },
    |x| x.layer_norm(4, 0.1) + x.rms_norm([3, 4], 0.1) + x.group_norm(3, 0.1),
    |x| x.matmul(&x.t()).matmul(x) * 0.2 + x.linear(&x.i(0).t().matmul(&x.i(1)), None) * 0.2,
    |x| x + Tensor::einsum("bij,cij,ik->kb", [x, x, &like(x, 1.0, &[3, 3])]).t().unsqueeze(-1) * 0.1,
    |x| x * x.prod(Keep(1)) + x.var(Keep(0), 1) + x.cumsum(2) * 0.3 + x.mean(..),
    |x| {
        x + (x + like(x, 5.0, &[2, 3, 4])).max(Keep(-1))
            + (x + like(x, 6.0, &[2, 3, 4])).sort(1, Order::Descending).0
    },
    |x| x.permute([2, 0, 1]).reshape([2, 3, 4]).roll(1, 1) * x,
    |x| x.pad([1, 2], Padding::Reflect).step_by(-1, 2) * x.slice_update(1, 1, &x.i((.., ..1))),
    |x| x.i((.., &Tensor::new([2, 0, 2]))) * x.index_add(0, &Tensor::new([1, 1]), x),
    |x| x.conv(&x.i((0, .., ..3)).unsqueeze(1), None, &ConvOptions::new().groups(3).dilation(2).padding(2)),
    |x| {
        x + x.conv(x, None, &ConvOptions::new().stride(2).padding(2)).conv_transpose(
            x,
            None,
            &ConvOptions::new().stride(2).padding(2),
        ) * 0.05
    },
    |x| x + x.adaptive_avg_pool2d([3, 3]).avg_pool2d(&PoolOptions::new(3).padding(1).stride(1)).sum(Keep(-1)),
    |x| Attention::new().causal(true).attend(&Rotary::new(10.0).apply(x, 2), x, x),
    |x| {
        x + cross_entropy(x, &Tensor::new([[0, 2, 1, -100], [1, 1, 0, 2]]))
            + kl_div(x, &x.softmax(0), Reduction::Mean)
    },
    |x| huber_loss(x, &like(x, 4.0, &[2, 3, 4]), 0.6, Reduction::None),
    |x| x * x.i(0) * x.i((.., 1..2)) + x.narrow(1, 1, 2).sum(Keep(1)).sin(),
    |x| remat(x.clone(), |x| x.sin() * x),
];

#[test]
fn first_and_second_derivatives_of_random_programs_match_differences() {
    for_any_bytes(effort(40, 150), 6, |bytes| {
        let f = |x: &Tensor| {
            weighted_sum(
                &bytes[1..]
                    .iter()
                    .fold(x.clone(), |x, &byte| STEPS[usize::from(byte) % STEPS.len()](&x).tanh()),
            )
        };
        let x = wave(bytes[0].into(), &[2, 3, 4]);
        on_interpreter(|| {
            assert_matches_differences(&x, &f);
            assert_matches_differences(&x, &|x| weighted_sum(&grad(x, f)));
        });
    });
}

#[test]
fn each_gradient_on_xla_matches_differences() {
    on_xla(|_| {
        STEPS
            .iter()
            .for_each(|step| assert_matches_differences(&wave(1.0, &[2, 3, 4]), &|x| weighted_sum(&step(x))))
    });
}

#[test]
fn a_traced_function_has_the_derivatives_of_its_code() {
    let detaching: fn(&Tensor) -> Tensor = |x| x.sin() * x.detach();
    let with_own_rule: fn(&Tensor) -> Tensor = |x| {
        let captured = x.cos();
        x.round().with_grad([x], move |grad, y| [grad * y * &captured])
    };
    let with_inner_gradient: fn(&Tensor) -> Tensor = |x| grad(x, |x| (x.sigmoid() * x.detach()).sum(..));
    let x = wave(1.0, &[2, 3, 4]).cast(DType::F64);
    let derivatives = |step: &dyn Fn(&Tensor) -> Tensor| {
        let first = |x: &Tensor| grad(x, |x| weighted_sum(&step(x).tanh()));
        [step(&x), first(&x), grad(&x, |x| weighted_sum(&first(x)))]
    };
    on_interpreter(|| {
        for step in STEPS.iter().chain([&detaching, &with_own_rule, &with_inner_gradient]) {
            let (function, captured) = traced(&x, step);
            let called = |x: &Tensor| call(&function, &[x].into_iter().chain(&captured).collect::<Vec<_>>());
            for (actual, expected) in derivatives(&called).iter().zip(derivatives(step)) {
                assert_close(actual, &values(&expected), 1e-10);
            }
        }
    });
}

#[test]
fn a_users_rule_runs_in_the_backward_pass_and_may_read_its_gradient() {
    on_interpreter(|| {
        let seen = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
        let log = seen.clone();
        let derivative = grad(&Tensor::new(2f32), |x| {
            let hooked = x.with_grad([x], move |grad, _| {
                log.lock().unwrap().push(value(grad));
                [grad.clone()]
            });
            assert!(seen.lock().unwrap().is_empty());
            remat(hooked, |x| x * 6.0)
        });
        assert_eq!((value(&derivative), seen.lock().unwrap().clone()), (6.0, vec![6.0]));
    });
}

#[test]
fn whole_powers_have_gradients_of_every_order() {
    fn derivative(order: u32, x: &Tensor, exponent: i32) -> Tensor {
        if order == 0 { x.pow(exponent) } else { grad(x, |x| derivative(order - 1, x, exponent)) }
    }
    on_interpreter(|| {
        for exponent in [-3, -1, 0, 1, 2, 5, 12] {
            for order in 0..6 {
                let factor: i32 = (0..order).map(|taken| exponent - taken).product();
                let expected = f64::from(factor) * 1.5f64.powi(exponent - order);
                assert_close(&derivative(order as u32, &Tensor::new(1.5f64), exponent), &[expected], 1e-9);
            }
        }
    });
}

/// Checks the gradient of every tensor in `model`.
fn assert_model_matches_differences<M: Module + Clone>(mut model: M, loss: impl Fn(&M) -> Tensor) {
    model.cast_floats(DType::F64);
    let (_, grads) = value_and_grad(&mut model, |model| loss(model));
    for (name, tensor) in model.named_tensors() {
        let with_tensor = |x: &Tensor| {
            let mut changed = model.clone();
            changed.visit_mut(&mut Default::default(), &mut |path, own| {
                *own = if path.name() == name { x.clone() } else { own.clone() }
            });
            loss(&changed)
        };
        assert_matches_differences(&tensor, &with_tensor);
        assert_close(&grads[&name], &values(&grad(&tensor, with_tensor)), 1e-12);
    }
}

#[test]
fn every_weight_of_a_model_gets_its_gradient() {
    markstep::seed(0);
    on_interpreter(|| {
        let x = wave(0.0, &[2, 3, 4]).cast(DType::F64);
        assert_model_matches_differences((Linear::new(4, 5), LayerNorm::new(5)), |(linear, norm)| {
            norm.forward(&linear.forward(&x)).softmax(-1).square().sum(..)
        });
        assert_model_matches_differences(
            (Lstm::bidirectional(4, 2, 1), GroupNorm::new(1, 3)),
            |(lstm, norm)| weighted_sum(&norm.forward(&lstm.forward(&x, None).0)),
        );
    });
}

#[test]
fn reading_stepping_or_changing_thread_inside_the_closure_keeps_the_gradient() {
    on_xla(|_| {
        let derivative = grad(&Tensor::new(3f32), |x| {
            let square = x * x;
            assert_eq!(value(&square), 9.0);
            let cube = std::thread::scope(|scope| scope.spawn(|| &square * x).join().unwrap());
            mark_step().unwrap();
            cube * x
        });
        assert_eq!(value(&derivative), 108.0);
    });
}

#[test]
fn an_inner_gradient_is_not_confused_with_an_outer_one() {
    on_interpreter(|| {
        let one = Tensor::new(1f32);
        assert_eq!(value(&grad(&one, |x| x * grad(&one, |y| x + y))), 1.0);
        assert_eq!(value(&grad(&one, |x| x * grad(x, |y| x * y))), 2.0);
        assert_eq!(value(&grad(&one, |x| grad(x, |x| grad(x, |x| x.pow(5))))), 60.0);
    });
}

#[test]
fn unreached_frozen_and_detached_parameters_get_no_gradient() {
    on_interpreter(|| {
        let two = || Tensor::new(2f32);
        let mut model = ([two(), two(), two()], Frozen(two()), Tensor::new(5i64));
        let (_, grads) = value_and_grad(&mut model, |(own, frozen, count)| {
            &own[0] * own[1].detach() * &frozen.0 * &*count
        });
        assert_eq!(
            grads.iter().map(|(name, gradient)| (name, value(gradient))).collect::<Vec<_>>(),
            [("0.0", 20.0)]
        );
    });
}

#[test]
fn a_pullback_can_be_used_many_times() {
    on_interpreter(|| {
        let (_, pullback) = vjp(&[Tensor::new([1f32, 2.0]), Tensor::new(0f32)], |inputs| inputs[0].square());
        let rows = [[1f32, 0.0], [0.0, 1.0]]
            .map(|row| pullback(&Tensor::new(row)).iter().flat_map(values).collect::<Vec<_>>());
        assert_eq!(rows, [[2.0, 0.0, 0.0], [0.0, 4.0, 0.0]]);
    });
}

#[test]
fn a_gradient_that_cannot_be_taken_is_a_panic_not_a_zero() {
    let x = Tensor::new([1f32, 2.0]);
    assert!(panic_message(|| grad(&x, |x| x * 2.0)).contains("one float"));
    assert!(panic_message(|| grad(&x, |x| x.argmax(0))).contains("one float"));
    assert!(
        panic_message(|| grad(&x, |x| x.sum(..).with_grad([x], |g, _| [g.clone()])))
            .contains("f32[2] and f32[]")
    );
    assert!(panic_message(|| value_and_grad(&mut x.clone(), |_| x.sum(..))).contains("inside the closure"));
}

#[test]
fn cross_entropy_refuses_labels_for_no_classes_under_its_own_name() {
    let loss = |logits: &Tensor| markstep::nn::cross_entropy(logits, &Tensor::new([0, 0]));
    let message = panic_message(|| grad(&Tensor::zeros([2, 0]), loss));
    assert_eq!(message, "cross_entropy: the logits have no classes, got f32[2, 0]");
}

#[test]
fn the_mean_cross_entropy_has_the_derivatives_of_the_sum_over_its_count() {
    on_interpreter(|| {
        let (labels, direction) = (Tensor::new([2i64, -100, 0, 1]), wave(2.0, &[4, 3]));
        let summed = markstep::nn::CrossEntropy::default().reduction(markstep::nn::Reduction::Sum);
        let derivatives = |loss: &dyn Fn(&Tensor) -> Tensor| {
            let (x, first) = (wave(1.0, &[4, 3]), |x: &Tensor| grad(x, loss));
            [loss(&x), first(&x), grad(&x, |x| (first(x) * &direction).sum(..))]
        };
        let expected = derivatives(&|x| summed.loss(x, &labels) / 3);
        for (actual, expected) in derivatives(&|x| cross_entropy(x, &labels)).iter().zip(&expected) {
            assert!(values(expected).iter().any(|&it| it != 0.0));
            assert_close(actual, &values(expected), 1e-6);
        }
    });
}

#[test]
fn half_precision_gradients_add_up_without_stalling() {
    on_interpreter(|| {
        let mut weight = Tensor::ones(2).cast(DType::BF16);
        let uses: [fn(&Tensor) -> Tensor; 3] = [|w| w.sum(..), |w| w.i(0), |w| w.i(&Tensor::new(0))];
        for used in uses {
            let gradient = grad(&weight, |weight| (0..512).map(|_| used(weight).cast(DType::F32)).sum());
            assert_eq!((gradient.dtype(), values(&gradient)[0]), (DType::BF16, 512.0));
        }
        let mut total = Gradients::default();
        for _ in 0..512 {
            total += value_and_grad(&mut weight, |weight| weight.sum(..)).1;
        }
        assert_eq!(values(&total[""]), [512.0; 2]);
    });
}
