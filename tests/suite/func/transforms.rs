//! `vmap`, forward mode, and how all the transforms nest.

use std::sync::Arc;

use markstep::parallel::{ReduceOp, spawn};
use markstep::prelude::*;
use markstep::{
    hessian, hvp, jacfwd, jacrev, jit, jvp, remat, scan, seed, stack, unstack, value_and_grad_aux, vmap,
    vmap_axes,
};

use crate::helpers::*;
use crate::support::transforms::{Function, TRANSFORMS, Transform, is_possible, ramp};

/// With a captured weight, a built-in rule and a user's.
fn smooth() -> Function {
    let weight = wave(1.0, &[3, 3]).cast(DType::F64);
    Arc::new(move |x| {
        let kept = x.clone();
        let sine = x.sin().with_grad([x], move |grad, _| [grad * kept.cos()]);
        weight.matmul(&sine).softmax(0) * x + x.tanh()
    })
}

/// As [`Transform::plain`], but with derivatives from central differences.
fn numerically(transform: Transform, f: Function) -> Function {
    const STEP: f64 = 1e-4;
    let along = move |f: &Function, x: &Tensor, direction: Tensor| {
        (f(&(x + &direction * STEP)) - f(&(x - direction * STEP))) / (2.0 * STEP)
    };
    match transform {
        Transform::Jvp => Arc::new(move |x| along(&f, x, ramp(x))),
        Transform::Grad => Arc::new(move |x| {
            Tensor::stack(
                [0, 1, 2]
                    .map(|axis| (along(&f, x, Tensor::eye(3).i(axis).cast(DType::F64)) * ramp(x)).sum(..)),
                0,
            )
        }),
        _ => transform.plain(f),
    }
}

#[test]
fn every_ordered_pair_of_transforms_equals_plain_code() {
    let x = Tensor::new([0.3, -0.7, 0.9]);
    on_xla(|_| {
        for pair in TRANSFORMS
            .iter()
            .flat_map(|&inner| TRANSFORMS.map(|outer| [inner, outer]))
            .filter(|it| is_possible(it))
        {
            println!("{pair:?}");
            let expected =
                on_interpreter(|| values(&numerically(pair[1], numerically(pair[0], smooth()))(&x)));
            let transformed = pair[1].apply(pair[0].apply(smooth()));
            on_interpreter(|| assert_close(&transformed(&x), &expected, 1e-4));
            if pair.iter().all(|it| TRANSFORMS[..6].contains(it)) {
                assert_close(&transformed(&x), &expected, 1e-4);
            }
        }
    });
}

#[test]
fn a_derivative_reaches_what_any_transform_captures() {
    let (x, w) = (Tensor::new([0.3, -0.7, 0.9]), Tensor::new([1.1, 0.2, -0.4]));
    let scaled = |w: &Tensor| -> Function {
        let w = w.clone();
        Arc::new(move |x| (x * &w).sin())
    };
    let inner = TRANSFORMS.into_iter();
    for chain in
        inner.flat_map(|it| [vec![it], vec![it, Transform::Vmap], vec![Transform::Remat, it, Transform::Jit]])
    {
        println!("{chain:?}");
        let [transformed, plain] = [Transform::apply, Transform::plain].map(|how| {
            let (chain, x) = (&chain, &x);
            move |w: &Tensor| chain.iter().fold(scaled(w), |f, &it| how(it, f))(x).sum(..)
        });
        on_interpreter(|| {
            let expected = values(&grad(&w, plain));
            assert_close(&jacfwd(&w, transformed), &expected, 1e-9);
            if !chain.contains(&Transform::While) {
                assert_close(&grad(&w, transformed), &expected, 1e-9);
            }
        });
    }
}

#[test]
fn per_sample_gradients_equal_those_of_a_loop() {
    let model = (Conv::new(2, 4, [3, 3], ConvOptions::new()), LayerNorm::new(36), Linear::new(36, 3));
    let (images, labels) = (wave(0.0, &[4, 2, 5, 5]), Tensor::new([0i64, 2, 1, 2]));
    let gradients = |(image, label): &(Tensor, Tensor)| {
        let loss = |(conv, norm, head): &mut (Conv, LayerNorm, Linear)| {
            let features = norm.forward(&conv.forward(&image.unsqueeze(0)).relu().flatten(1, -1));
            cross_entropy(&head.forward(&features), &label.unsqueeze(0))
        };
        value_and_grad(&mut model.clone(), loss).1
    };
    on_xla(|_| {
        let batched = vmap(&(images.clone(), labels.clone()), gradients);
        let looped = stack(&[0, 1, 2, 3].map(|row| gradients(&(images.i(row), labels.i(row)))));
        mark_step().unwrap();
        assert_eq!(batched.iter().len(), 6);
        batched.iter().for_each(|(name, gradient)| assert_close(gradient, &values(&looped[name]), 1e-4));
    });
}

#[test]
fn stacked_members_train_as_they_do_apart() {
    let (mut members, x) = (Vec::from_iter((0..3).map(|_| mlp(&[4, 5, 2]))), wave(0.0, &[6, 4]));
    let (mut stacked, loss) = (stack(&members), |member: &Mlp| forward(member, &x).square().mean(..));
    on_both(|| assert_eq!(values(&unstack(&stack(&members))[2][1].weight), values(&members[2][1].weight)));
    on_xla(|_| {
        train(&mut members, &mut AdamW::new(0.1), |members| members.iter().map(loss).sum());
        train(&mut stacked, &mut AdamW::new(0.1), |stacked| vmap(stacked, loss).sum(..));
        for (apart, row) in members.iter().zip(unstack(&stacked)) {
            assert_close(&row[0].weight, &values(&apart[0].weight), 1e-4);
        }
    });
    assert!(
        panic_message(|| stack(&[Dropout::new(0.1), Dropout::new(0.2)]))
            .contains("members 0 and 1 must be the same")
    );
}

#[test]
fn axes_go_in_and_out_as_asked() {
    let (a, b) = (wave(0.0, &[2, 3]), wave(1.0, &[2]));
    let (sums, same, repeated) =
        vmap_axes(&(a.clone(), b.clone()), &[Some(-1), None], &[Some(1), None, Some(0)], |(a, b)| {
            (a + b, b * 2, b.clone())
        });
    on_interpreter(|| {
        assert_eq!((sums.shape(), same.shape(), repeated.shape()), (&[2, 3][..], &[2][..], &[3, 2][..]));
        assert_eq!(values(&sums), values(&(a + b.unsqueeze(1))));
        assert_eq!(values(&repeated), values(&b.expand([3, 2])));
        assert_eq!(
            vmap(&Tensor::zeros([0, 3]), |row| row.softmax(0).sum(..)).to_vec::<f32>().unwrap(),
            [0f32; 0]
        );
    });
}

#[test]
fn a_transform_draws_the_random_numbers_of_a_plain_loop() {
    let noisy = |x: &Tensor| x.dropout(0.5) + Tensor::rand(x.shape());
    let x = Tensor::ones([2, 3, 4]);
    let each = |x: &Tensor, f: &dyn Fn(&Tensor) -> Tensor| {
        Tensor::stack(Vec::from_iter((0..x.size(0)).map(|row| f(&x.i(row)))), 0)
    };
    let scanned = |x: &Tensor| scan(&(), x, |(), row| ((), noisy(&row))).1;
    let jitted = jit(|x: &Tensor| vmap(x, |x| remat(x.clone(), noisy)));
    on_both(|| {
        let drawn = |f: &dyn Fn() -> Tensor| {
            seed(7);
            (values(&f()), values(&Tensor::rand(2)))
        };
        let expected = drawn(&|| each(&x, &|x| each(x, &noisy)));
        assert_eq!(drawn(&|| vmap(&x, |x| vmap(x, noisy))), expected);
        assert_eq!(drawn(&|| vmap(&x, scanned)), expected);
        assert_eq!(drawn(&|| each(&x, &jitted)), expected);
        assert_eq!(drawn(&|| scan(&(), &x, |(), x| ((), jitted(&x))).1), expected);
    });
}

#[test]
fn a_recomputed_mask_is_the_same_under_every_transform() {
    let masked = |x: &Tensor| remat(x.clone(), |x| x.dropout(0.5));
    let x = Tensor::ones([4, 8]);
    on_interpreter(|| {
        let in_scan = |x: &Tensor| scan(&(), x, |(), row| ((), masked(&row))).1;
        for f in [&masked as &dyn Fn(&Tensor) -> Tensor, &|x| vmap(x, masked), &jit(masked), &in_scan] {
            let (y, tangent) = jvp(&x, &x, f);
            assert_eq!(values(&y), values(&tangent));
            let mut y = x.clone();
            let jacobian = jacrev(&x, |x| {
                y = f(x);
                y.clone()
            });
            assert_eq!(values(&jacobian.sum([0, 1])), values(&y));
        }
    });
}

#[test]
fn jacobians_and_hessians_have_their_closed_forms() {
    let (a, x) = (Tensor::new([[1f32, 2.0, 0.0], [0.0, -1.0, 3.0]]), Tensor::new([1f32, 2.0, 3.0]));
    on_both(|| {
        let f = |x: &Tensor| a.matmul(&x.square());
        for jacobian in [jacfwd(&x, f), jacrev(&x, f)] {
            assert_eq!(
                (jacobian.shape(), values(&jacobian)),
                (&[2, 3][..], vec![2.0, 8.0, 0.0, 0.0, -4.0, 18.0])
            );
        }
        let cubic = |x: &Tensor| x.i(0) * x.i(1) * x.i(2) + x.i(0).pow(3);
        assert_eq!(values(&hessian(&x, cubic)), [6.0, 3.0, 2.0, 3.0, 0.0, 1.0, 2.0, 1.0, 0.0]);
        assert_eq!(values(&hvp(&x, &Tensor::new([1f32, 0.0, -1.0]), cubic)), [4.0, 2.0, 2.0]);
    });
}

#[test]
fn derivatives_by_a_module_have_its_names() {
    let (model, x) = ((Linear::new(3, 2), Tensor::new(5i64)), wave(0.0, &[3]));
    let f = |(layer, count): &(Linear, Tensor)| layer.forward(&x).tanh() * count;
    on_interpreter(|| {
        let (forward, reverse) = (jacfwd(&model, f), jacrev(&model, f));
        assert_eq!((forward.0.weight.shape(), values(&reverse.1)), (&[2, 2, 3][..], vec![0.0; 2]));
        assert_close(&forward.0.weight, &values(&reverse.0.weight), 1e-6);

        let ((_, output), mut gradients) =
            value_and_grad_aux(&mut model.clone(), |it| (f(it).sum(..), f(it)));
        assert_eq!(values(&output), values(&f(&model)));
        gradients.retain(|name| name == "0.bias");
        let (_, derivative) = jvp(&model, &gradients, |it| f(it).sum(..));
        assert_close(&derivative, &values(&gradients["0.bias"].square().sum(..)), 1e-6);
    });
}

#[test]
fn a_custom_gradient_that_uses_itself_works_until_it_says_that_it_cannot() {
    fn exp(x: &Tensor) -> Tensor {
        let kept = x.clone();
        x.exp().with_grad([x], move |grad, _| [grad * exp(&kept)])
    }
    fn derivative(order: usize, x: &Tensor) -> Tensor {
        if order == 0 { vmap(x, exp) } else { grad(x, |x| derivative(order - 1, x).sum(..)) }
    }
    let x = Tensor::new([0f32]);
    on_interpreter(|| assert_eq!(values(&derivative(4, &x)), [1.0]));
    assert!(panic_message(|| derivative(5, &x)).contains("more than four deep"));
}

#[test]
fn a_custom_gradient_that_is_not_linear_has_no_tangent_but_works_under_vmap() {
    let clipped = |x: &Tensor| x.with_grad([x], |grad, _| [grad.clamp(-1.0, 1.0)]);
    let x = Tensor::new([1f32, 2.0]);
    on_interpreter(|| {
        assert_eq!(values(&grad(&x, |x| (vmap(x, clipped) * Tensor::new([5f32, 0.5])).sum(..))), [1.0, 0.5])
    });
    assert!(panic_message(|| jvp(&x, &x, clipped)).contains("Only a linear rule has a tangent"));
    assert!(panic_message(|| jvp(&x, &x, |x| vmap(x, clipped))).contains("Only a linear rule has a tangent"));
}

#[test]
fn collectives_are_batched_and_have_tangents() {
    let job = succeeding(|world| {
        let x = Tensor::new([[1f32, 2.0], [3.0, 4.0], [5.0, 6.0]]) * (1 + world.rank());
        let ops: [&dyn Fn(&Tensor) -> Tensor; 5] = [
            &|x| world.all_reduce(x.clone(), ReduceOp::Sum),
            &|x| world.all_reduce(x.clone(), ReduceOp::Max),
            &|x| world.broadcast(x.clone(), 1),
            &|x| world.all_gather(x.clone()),
            &|x| world.reduce_scatter(x.clone()),
        ];
        for op in ops {
            let expected = values(&Tensor::stack([0, 1, 2].map(|row| op(&x.i(row))), 0));
            // Each is homogeneous, so is its own derivative along its argument.
            let (y, tangent) = jvp(&x, &x, |x| vmap(x, op));
            assert_eq!([values(&y), values(&tangent)], [expected.clone(), expected]);
        }
    });
    on_devices(|_| spawn(0..2, job)).unwrap();
}

#[test]
fn a_rule_that_hides_its_gradient_from_the_transposition_is_refused() {
    let x = Tensor::new(1f32);
    let detached = |x: &Tensor| x.with_grad([x], |grad, _| [(grad * 3).detach()]);
    let branched =
        |x: &Tensor| x.with_grad([x], |grad, y| [markstep::cond(&y.gt(0), || grad * grad, || grad.clone())]);
    assert!(panic_message(|| jvp(&x, &x, detached)).contains("Only a linear rule has a tangent"));
    assert!(panic_message(|| jvp(&x, &x, branched)).contains("Only a linear rule has a tangent"));
}

#[test]
fn a_recomputed_function_gives_no_gradient_to_what_it_only_compares() {
    let f = |x: &Tensor| markstep::remat((x.clone(), x.sqrt()), |(x, root)| root.gt(1).if_else(x, x * 2));
    on_interpreter(|| assert_eq!(value(&grad(&Tensor::new(0f32), |x| markstep::recompute(|| f(x)))), 2.0));
}

#[test]
fn an_empty_batch_has_gradients_of_zero() {
    let (mut layer, rows) = (Linear::new(3, 2), Tensor::zeros([0, 3]));
    let (_, gradients) = value_and_grad(&mut layer, |layer| vmap(&rows, |x| layer.forward(x).tanh()).sum(..));
    on_both(|| assert_eq!(values(gradients.get("weight").unwrap()), [0.0; 6]));
}

#[test]
fn a_layer_may_be_made_in_a_transform_to_hold_given_weights() {
    let layer = |weight: &Tensor| {
        let mut layer = Linear::new(2, 1).without_bias();
        layer.weight = weight.clone();
        layer.forward(&Tensor::ones(2))
    };
    on_interpreter(|| {
        assert_eq!(values(&vmap(&Tensor::new([[[1f32, 2.0]], [[3.0, 4.0]]]), layer)), [3.0, 7.0])
    });
}

#[test]
fn a_recomputed_closure_cannot_change_before_the_backward_pass() {
    let scale = std::sync::Arc::new(std::sync::Mutex::new(3.0));
    let gradient = grad(&Tensor::new(1f32), |x| {
        let captured = scale.clone();
        let y = remat(x.clone(), move |x| x.square() * *captured.lock().unwrap());
        *scale.lock().unwrap() = 100.0;
        y
    });
    assert_eq!(on_interpreter(|| value(&gradient)), 6.0);
}

#[test]
fn a_recomputed_closure_may_hold_collectives() {
    let job = succeeding(|world| {
        let sum = |x: Tensor| world.all_reduce(x, markstep::parallel::ReduceOp::Sum);
        let f = |x: &Tensor| {
            let early = x.sin();
            sum(sum(early.exp() * 2).cos()) * early
        };
        let x = Tensor::new([0.3f32, 0.7]) + world.rank() as f64;
        let expected = values(&grad(&x, |x| f(x).sum(..)));
        assert_close(&grad(&x, |x| markstep::recompute(|| f(x)).sum(..)), &expected, 1e-6);
        assert_close(&grad(&x, |x| vmap(x, |x| remat(x.clone(), f)).sum(..)), &expected, 1e-6);
    });
    on_devices(|_| markstep::parallel::spawn(0..2, job)).unwrap();
}
