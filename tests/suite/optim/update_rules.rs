//! A user's own rule, Muon, L-BFGS and averages of weights.

use markstep::checkpoint;
use markstep::jit_mut;
use markstep::optim::{Average, Lbfgs, Muon, Optimizer, Rule, Step};
use markstep::prelude::*;

use crate::helpers::*;
use crate::nn::layers::from_pytorch;

#[track_caller]
fn assert_as_in_pytorch(name: &str, module: &impl Module, tolerance: f64) {
    let expected = from_pytorch(name);
    assert_eq!(module.named_tensors().len(), expected.iter().len());
    for (name, tensor) in module.named_tensors() {
        assert_close(&tensor, &values(expected.get(&name).unwrap()), tolerance);
    }
}

fn model() -> Linear {
    let mut model = Linear::new(3, 2);
    (model.weight, model.bias) = (wave(2.0, &[2, 3]), Some(wave(3.0, &[2])));
    model
}

fn step<R: Rule>(model: &mut Linear, optimizer: &mut Optimizer<R>) {
    let loss = |model: &mut Linear| {
        mse_loss(&model.forward(&wave(0.0, &[5, 3])).tanh(), &wave(1.0, &[5, 2]), Reduction::Mean)
    };
    let (_, gradients) = value_and_grad(model, loss);
    optimizer.step(model, gradients);
}

#[derive(Clone, PartialEq)]
struct Adagrad {
    rate_decay: f64,
}

impl Rule for Adagrad {
    const STATE: &[&str] = &["largest", "sum"];

    fn state_shape(&self, part: usize, parameter: &[usize]) -> Vec<usize> {
        parameter[..part * parameter.len()].into()
    }

    fn update(&self, step: &Step, state: &mut [Tensor]) -> Tensor {
        let gradient = step.gradient + step.parameter * step.weight_decay;
        state[0] = state[0].maximum(gradient.max(..));
        state[1] += gradient.square();
        let rate = step.learning_rate / ((step.count - 1) * self.rate_decay + 1);
        step.parameter - gradient * rate / (state[1].sqrt() + 1e-10)
    }
}

/// The model after 20 steps, of which the last 12 are jitted and follow a checkpoint.
fn resumed<R: Rule + Clone + Send + 'static>(fresh: Optimizer<R>) -> Linear {
    let (file, mut first, mut optimizer) = (tempfile::NamedTempFile::new().unwrap(), model(), fresh.clone());
    (0..8).for_each(|_| step(&mut first, &mut optimizer));
    checkpoint::save_training(file.path(), &first, &optimizer).unwrap();
    let mut state = (Linear::new(3, 2), fresh);
    checkpoint::resume(file.path(), &mut state.0, &mut state.1).unwrap();
    let jitted = jit_mut(|(model, optimizer): &mut (Linear, Optimizer<R>), (): &()| step(model, optimizer));
    (0..12).for_each(|_| jitted(&mut state, &()));
    state.0
}

#[test]
fn a_users_rule_resumes_and_jits() {
    let optimizer = Optimizer::custom(Adagrad { rate_decay: 0.05 }, 0.1).weight_decay(0.1);
    on_xla(|_| assert_as_in_pytorch("adagrad", &resumed(optimizer), 1e-5));
}

/// PyTorch orthogonalises in `bf16`, which accounts for a few percent of each step of 0.02.
#[test]
fn muon_matches() {
    let matched = Muon::new(0.02).momentum(0.8).nesterov(false).match_rms_adamw(true);
    for (name, shape, mut optimizer) in [("muon", [6, 3], Muon::new(0.02)), ("muon_rms", [3, 5], matched)] {
        on_interpreter(|| {
            let mut weight = wave(2.0, &shape);
            for step in 0..3 {
                let gradient =
                    (wave(step as f64, &shape) * Tensor::arange(weight.numel()).reshape(shape)).sin();
                optimizer.step(&mut weight, [(String::new(), gradient)].into_iter().collect());
            }
            assert_close(
                &(weight - wave(2.0, &shape)),
                &values(from_pytorch(name).get("change").unwrap()),
                1.5e-3,
            );
        });
    }
}

#[test]
fn muon_resumes_and_leaves_the_rest_to_adamw() {
    on_interpreter(|| {
        let (mut expected, mut optimizer) = (model(), Muon::new(0.05));
        (0..20).for_each(|_| step(&mut expected, &mut optimizer));
        assert_close(&resumed(Muon::new(0.05)).weight, &values(&expected.weight), 1e-4);
        assert_as_in_pytorch("adamw", &resumed(Muon::new(0.05).weight_decay(0.01).adamw_for(|_| true)), 1e-5);
    });
}

/// Three steps of Muon, with gradients that are `scale` times a function of the weights.
fn after_muon<M: Module>(mut model: M, scale: impl Fn(&Tensor) -> Tensor) -> M {
    let mut optimizer = Muon::new(0.05);
    for _ in 0..3 {
        let tensors = model.named_tensors().into_iter();
        let gradients = tensors.map(|(name, tensor)| (name, scale(&(tensor * 9).sin()))).collect();
        optimizer.step(&mut model, gradients);
    }
    model
}

#[track_caller]
fn assert_muon_takes_each_as_if_alone<M: Module + Clone>(members: [M; 2]) {
    let thrice_the_second = |rows: &Tensor| Tensor::stack([rows.i(0), rows.i(1) * 3], 0);
    let mut stacked = markstep::stack(&members);
    stacked.cast_floats(DType::F64);
    let together = after_muon(stacked, thrice_the_second);
    let [first, second] = members;
    let apart = markstep::stack(&[after_muon(first, Tensor::clone), after_muon(second, |it| it * 3)]);
    for ((_, together), (_, apart)) in together.named_tensors().iter().zip(apart.named_tensors()) {
        assert_close(together, &values(&apart), 1e-4);
    }
}

#[test]
fn muon_takes_each_member_of_a_stack_as_if_alone() {
    markstep::seed(0);
    on_interpreter(|| {
        assert_muon_takes_each_as_if_alone([wave(0.0, &[2, 2]), wave(5.0, &[2, 2])]);
        assert_muon_takes_each_as_if_alone([(); 2].map(|()| Linear::new(2, 3)));
        assert_muon_takes_each_as_if_alone([(); 2].map(|()| Conv::new(2, 3, [2], ConvOptions::new())));
        assert_muon_takes_each_as_if_alone([(); 2].map(|()| Conv::new(2, 3, [2, 2], ConvOptions::new())));
        assert_muon_takes_each_as_if_alone([(); 2].map(|()| markstep::stack(&mlp(&[2, 2, 2]))));
    });
}

#[test]
fn muon_takes_three_axes_for_matrices_unless_they_are_a_convolutions() {
    on_interpreter(|| {
        let weight = wave(0.0, &[2, 3, 2]);
        let rows = after_muon([weight.i(0), weight.i(1)], Tensor::clone);
        assert_close(&after_muon(weight.clone(), Tensor::clone), &values(&Tensor::stack(rows, 0)), 1e-4);

        let mut conv = Conv::new(3, 2, [2], ConvOptions::new());
        conv.weight = weight.clone();
        let matrix = after_muon(weight.flatten(1, -1), Tensor::clone);
        assert_close(&after_muon(conv, Tensor::clone).weight, &values(&matrix), 1e-4);
    });
}

#[test]
fn averages_match() {
    on_interpreter(|| {
        let mut model = BatchNorm::new(3);
        let mut averages = [Average::equal(&model), Average::exponential(&model, 0.9)];
        for step in 0..4 {
            (model.weight, *model.running_mean) = (wave(step as f64, &[3]), wave(-step as f64, &[3]));
            averages.iter_mut().for_each(|average| average.update(&model));
        }
        assert_as_in_pytorch("swa", &averages[0], 1e-6);
        assert_as_in_pytorch("ema", &averages[1], 1e-6);
    });
}

#[test]
fn lbfgs_matches_across_a_checkpoint() {
    on_xla(|_| {
        let loss =
            |x: &mut Tensor| (x.exp() + (&*x - x.roll(1, 0) - wave(5.0, &[4])).square()).sum(..) - x.i(0);
        let fresh = || {
            let x = wave(0.0, &[4]).cast(DType::F64);
            (Lbfgs::new(&x).learning_rate(0.5).iterations(4).history(3), x)
        };
        let (file, mut first, mut second) = (tempfile::NamedTempFile::new().unwrap(), fresh(), fresh());
        let start = first.0.step(&mut first.1, loss).unwrap();
        checkpoint::save(file.path(), &first)
            .and_then(|()| checkpoint::load(file.path(), &mut second))
            .unwrap();
        let middle = second.0.step(&mut second.1, loss).unwrap();
        assert_as_in_pytorch("lbfgs", &(Tensor::new([start, middle]), second.1), 1e-9);
    });
}

#[test]
fn a_line_search_finds_the_minimum_of_rosenbrocks_function_and_avoids_nan() {
    on_interpreter(|| {
        let mut model = (Tensor::new(-1.2f64), Tensor::new(1f64), Tensor::new(7f64));
        let mut optimizer =
            Lbfgs::new(&model).strong_wolfe(true).iterations(60).history(10).tolerances(1e-9, 1e-15);
        optimizer
            .step(&mut model, |(x, y, _)| (1.0 - &*x).square() + (&*y - x.square()).square() * 100)
            .unwrap();
        assert_close(&Tensor::stack([model.0, model.1, model.2], 0), &[1.0, 1.0, 7.0], 1e-6);

        let mut x = Tensor::new(0.5f64);
        Lbfgs::new(&x).strong_wolfe(true).step(&mut x, |x| &*x * 100 - x.log()).unwrap();
        assert_close(&x, &[0.01], 1e-6);
    });
}
