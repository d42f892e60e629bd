//! Runs that earlier releases saved go on as they would have.
//!
//! Each file in `tests/data/runs` was written by the commit that it is named for, from the code below: after `seed(1)` and three
//! steps, with `_later` holding the model four steps on. They must never be regenerated.

use markstep::checkpoint::{self, Weights};
use markstep::optim::{Average, CustomRule, Lbfgs, Muon, Optimizer, Rule, Step};
use markstep::prelude::*;

use crate::helpers::*;

type Model = (Conv, Linear, BatchNorm);

fn model() -> Model {
    (Conv::new(2, 3, [2], ConvOptions::new()), Linear::new(3, 2), BatchNorm::new(2))
}

fn loss((conv, linear, norm): &mut Model) -> Tensor {
    let features = conv.forward(&wave(0.0, &[6, 2, 4]).square()).tanh().mean(-1);
    let output = linear.forward(&features).dropout(0.25).cast(DType::F32);
    (norm.forward(&output) + output - wave(1.0, &[6, 2])).square().mean(..)
}

fn step(model: &mut Model, optimizer: &mut Optimizer<impl Rule>) {
    let (_, gradients) = value_and_grad(model, loss);
    optimizer.step(model, gradients);
}

fn step_linear(model: &mut Model, optimizer: &mut Optimizer<impl Rule>) {
    let (conv, linear, norm) = model;
    let (_, gradients) =
        value_and_grad(linear, |linear| loss(&mut (conv.clone(), linear.clone(), norm.clone())));
    optimizer.step(linear, gradients);
}

fn adamw() -> AdamW {
    AdamW::new(Schedule::cosine(0.05, 0.0, 10))
}

fn momentum() -> Sgd {
    Sgd::new(0.05).momentum(0.9).dampening(0.1)
}

#[derive(Clone, PartialEq)]
struct Adagrad;

impl CustomRule for Adagrad {
    const STATE: &[&str] = &["largest", "sum"];

    fn state_shape(&self, part: usize, parameter: &[usize]) -> Vec<usize> {
        if part == 0 { Vec::new() } else { parameter.to_vec() }
    }

    fn update(&self, step: &Step, state: &mut [Tensor]) -> Tensor {
        state[0] = state[0].maximum(step.gradient.abs().max(..));
        state[1] += step.gradient.square();
        step.parameter - step.gradient * step.learning_rate / (state[1].sqrt() + &state[0] / step.count)
    }
}

fn stored(name: &str) -> String {
    format!("{}/tests/data/runs/{name}.safetensors", env!("CARGO_MANIFEST_DIR"))
}

#[track_caller]
fn assert_reached(name: &str, module: &impl Module) {
    let later = Weights::open(stored(&format!("{name}_later"))).unwrap();
    assert_eq!(module.named_tensors().len(), later.iter().len());
    for (name, tensor) in module.named_tensors() {
        assert_close(&tensor, &values(later.get(&name).unwrap()), 1e-5);
    }
}

#[track_caller]
fn assert_goes_on<R: Rule>(
    name: &str,
    mut model: Model,
    mut optimizer: Optimizer<R>,
    step: fn(&mut Model, &mut Optimizer<R>),
) {
    on_xla(|_| {
        checkpoint::resume(stored(name), &mut model, &mut optimizer).unwrap();
        assert_eq!(optimizer.steps(), 3);
        for _ in 0..4 {
            step(&mut model, &mut optimizer);
            mark_step().unwrap();
        }
        assert_reached(name, &model);
    });
}

#[test]
fn adamw_resumes() {
    assert_goes_on("9a1ab3d_adamw", model(), adamw(), step);
    assert_goes_on("4bac219_adamw", model(), adamw(), step);
}

#[test]
fn momentum_resumes() {
    assert_goes_on("9a1ab3d_momentum", model(), momentum(), step);
    assert_goes_on("4bac219_momentum", model(), momentum(), step);
}

#[test]
fn a_run_that_stepped_one_layer_resumes() {
    assert_goes_on("4bac219_part", model(), adamw(), step_linear);
}

#[test]
fn master_weights_resume() {
    let mut model = model();
    model.0.cast_floats(DType::BF16);
    model.1.cast_floats(DType::BF16);
    assert_goes_on("4bac219_master_weights", model, AdamW::new(1e-3).master_weights(true), step);
}

#[test]
fn muon_resumes() {
    assert_goes_on("4bac219_muon", model(), Muon::new(0.05), step);
}

#[test]
fn a_users_rule_resumes() {
    assert_goes_on("4bac219_custom", model(), Optimizer::custom(Adagrad, 0.1), step);
}

/// This file is two steps in, and two from its `_later`.
#[test]
fn lbfgs_and_an_average_resume() {
    on_xla(|_| {
        let mut model = model();
        let mut average = Average::equal(&model);
        let mut lbfgs = Lbfgs::new(&model).history(3).iterations(2).learning_rate(0.1);
        let name = "4bac219_lbfgs_average";
        checkpoint::load(stored(name), &mut (&mut model, &mut lbfgs, &mut average)).unwrap();
        let with_one_mask = |model: &mut Model| {
            markstep::seed(2);
            loss(model)
        };
        for _ in 0..2 {
            lbfgs.step(&mut model, with_one_mask).unwrap();
            average.update(&model);
        }
        assert_reached(name, &(model, lbfgs, average));
    });
}
