//! Twenty steps of each optimizer against PyTorch's.

mod copies;
mod members;
mod stored_runs;

use markstep::optim::{Group, Muon, Optimizer, Rule};
use markstep::prelude::*;

use crate::helpers::*;
use crate::nn::layers::from_pytorch;

#[track_caller]
fn assert_matches(name: &str, mut optimizer: Optimizer<impl Rule>, max_norm: Option<f64>) {
    on_xla(|runtime| {
        let (mut layer, x, y) = (Linear::new(3, 2), wave(0.0, &[5, 3]), wave(1.0, &[5, 2]));
        (layer.weight, layer.bias) = (wave(2.0, &[2, 3]), Some(wave(3.0, &[2])));
        for _ in 0..20 {
            let (_, mut grads) =
                value_and_grad(&mut layer, |layer| mse_loss(&layer.forward(&x).tanh(), &y, Reduction::Mean));
            max_norm.map(|max_norm| grads.clip_norm(max_norm));
            optimizer.step(&mut layer, grads);
            mark_step().unwrap();
        }
        assert_eq!(runtime.metrics().compiles, 1);
        for (tensor_name, tensor) in layer.named_tensors() {
            assert_close(&tensor, &from_pytorch(name).get(&tensor_name).unwrap().to_vec().unwrap(), 2e-6);
        }
    });
}

#[test]
fn sgd_matches() {
    assert_matches("sgd", Sgd::new(0.1), None);
    assert_matches("momentum", Sgd::new(0.1).momentum(0.9).dampening(0.2).weight_decay(0.01), None);
    assert_matches("nesterov", Sgd::new(0.1).momentum(0.9).nesterov(true), None);
}

#[test]
fn adam_and_adamw_match() {
    assert_matches("adam", Adam::new(0.05).betas(0.8, 0.99).eps(1e-3).weight_decay(0.1), None);
    assert_matches("adamw", AdamW::new(0.05), None);
}

#[test]
fn groups_schedules_and_clipping_match() {
    let biases = Group::new(|name| name == "bias").weight_decay(0.0).rate_scale(0.5);
    assert_matches(
        "recipe",
        AdamW::new(Schedule::cosine(0.05, 0.0, 15).with_warmup(5)).weight_decay(0.2).group(biases),
        Some(0.1),
    );
}

#[test]
fn a_group_that_matches_no_parameter_panics() {
    fn step(optimizer: &mut Optimizer<impl Rule>, layer: &mut Linear) {
        let (_, gradients) = value_and_grad(layer, |layer| layer.weight.sum(..));
        optimizer.step(layer, gradients);
    }
    on_interpreter(|| {
        let mut layer = Linear::new(2, 2);
        let biases = || Group::new(|name| name == "bias");
        for second in [Group::new(|name| name == "bais"), biases()] {
            let mut optimizer = Sgd::new(0.1).group(biases()).group(second);
            let message = panic_message(|| step(&mut optimizer, &mut layer));
            assert!(message.contains("group 2 of 2") && message.contains("\"weight\""), "{message}");
            assert_eq!(optimizer.steps(), 0);
        }
        let mut muon = Muon::new(0.1).adamw_for(|name| name == "head");
        assert!(panic_message(|| step(&mut muon, &mut layer)).contains("adamw_for"));

        // Its parameters need no gradient, and may leave later.
        let mut optimizer = Sgd::new(0.1).group(biases());
        step(&mut optimizer, &mut layer);
        step(&mut optimizer, &mut layer.without_bias());
    });
}

#[test]
fn schedules_hold_their_last_rate() {
    assert_eq!(
        [0, 1, 2, 3, 4, 99].map(|step| Schedule::linear(1.0, 0.0, 2).with_warmup(2).rate(step)),
        [0.5, 1.0, 1.0, 0.5, 0.0, 0.0]
    );
    assert_eq!([0, 2, 3, 6].map(|step| Schedule::step_decay(1.0, 0.5, 3).rate(step)), [1.0, 1.0, 0.5, 0.25]);
}

#[test]
fn a_parameter_without_a_gradient_is_left_alone() {
    on_interpreter(|| {
        let mut model = [(); 3].map(|()| Tensor::new(1f32));
        let (_, mut grads) = value_and_grad(&mut model, |[a, b, _]| &*a + &*b);
        grads.retain(|name| name != "1");
        AdamW::new(0.5).weight_decay(1.0).step(&mut model, grads);
        assert_close(&Tensor::stack(model, 0), &[0.0, 1.0, 1.0], 1e-6);
    });
}

#[test]
fn momentum_can_be_turned_on_later_and_reports_name_the_users_line() {
    on_xla(|runtime| {
        let (mut weight, mut optimizer) = (Tensor::new(0f32), Sgd::new(1.0));
        for momentum in [0.0, 0.9, 0.9] {
            optimizer = optimizer.momentum(momentum);
            let (_, grads) = value_and_grad(&mut weight, |weight| weight.sum(..));
            optimizer.step(&mut weight, grads);
            mark_step().unwrap();
        }
        assert_close(&weight, &[-3.9], 1e-6);
        assert_eq!(runtime.recompiles()[1].location.unwrap().file(), file!());
    });
}
