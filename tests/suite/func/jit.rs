//! A jitted function does what the function does, and nothing in it goes stale.

use std::sync::RwLock;

use markstep::nn::Setting;
use markstep::prelude::*;
use markstep::{assert_no_recompile, jit, jit_mut, seed};

use crate::helpers::*;

module! {
    #[derive(Clone)]
    struct Net { hidden: Linear, norm: BatchNorm, dropout: Dropout, head: Linear }
}

fn net() -> Net {
    Net {
        hidden: Linear::new(4, 8).without_bias(),
        norm: BatchNorm::new(8),
        dropout: Dropout::new(0.3),
        head: Linear::new(8, 3),
    }
}

fn gradients(net: &mut Net, x: &Tensor) -> (Tensor, Gradients) {
    value_and_grad(net, |net| {
        let hidden = net.norm.forward(&net.hidden.forward(x)).relu();
        net.head.forward(&net.dropout.forward(&hidden)).square().mean(..)
    })
}

fn step((net, optimizer): &mut (Net, AdamW), x: &Tensor) -> Tensor {
    let (loss, mut grads) = gradients(net, x);
    _ = grads.clip_norm(1.0);
    optimizer.step(net, grads);
    loss
}

#[test]
fn a_whole_training_step_is_the_same_under_jit() {
    let trained = |step: &dyn Fn(&mut (Net, AdamW), &Tensor) -> Tensor| {
        seed(3);
        let mut state = (net(), AdamW::new(Schedule::cosine(0.1, 0.0, 6).with_warmup(2)));
        let losses =
            Vec::from_iter((0..8).map(|number| value(&step(&mut state, &wave(number as f64, &[6, 4])))));
        (losses, values(&state.0.head.weight))
    };
    on_interpreter(|| assert_eq!(trained(&jit_mut(step)), trained(&step)));
}

#[test]
fn a_warm_call_overwrites_its_state_and_compiles_nothing() {
    let (jitted, mut state, x) = (jit_mut(step), (net(), AdamW::new(0.1)), wave(0.0, &[6, 4]));
    on_xla(|runtime| {
        let mut run = || {
            let _loss = jitted(&mut state, &x);
            mark_step().unwrap();
            runtime.metrics()
        };
        let before = [run(), run(), run()][2].clone();
        let after = assert_no_recompile(run);
        assert_eq!((after.launches - before.launches, after.compiles), (1, 1));
        assert!(after.donations - before.donations >= 15);
    });
}

#[test]
fn a_generic_module_may_still_hold_a_setting_that_borrows() {
    module! {
        struct Wrapper<M> { inner: M, apply: Setting<fn(&M) -> Tensor> }
    }
    let mut weight = Tensor::new(1f32);
    let wrapper = Wrapper { inner: &mut weight, apply: Setting(|inner| (**inner).clone()) };
    assert_eq!(wrapper.named_tensors().len(), 1);
}

#[test]
fn weights_and_numbers_behind_a_lock_are_followed() {
    on_interpreter(|| {
        let (layer, scale) = (RwLock::new(Linear::new(1, 1).without_bias()), RwLock::new(0.0));
        let policy = jit(|x: &Tensor| layer.read().unwrap().forward(x) * *scale.read().unwrap());
        let mut replaced = Vec::new();
        for turn in 1..5 {
            replaced
                .push(std::mem::replace(&mut layer.write().unwrap().weight, Tensor::new([[turn as f32]])));
            *scale.write().unwrap() = 10.0 * turn as f64;
            assert_eq!(values(&policy(&Tensor::ones(1))), [10.0 * (turn * turn) as f64]);
        }
    });
}

#[test]
fn another_thread_can_step_with_weights_that_a_call_left_pending() {
    let scaled = jit_mut(|state: &mut (Net, AdamW), x: &Tensor| step(state, &(x * 2.0)));
    let (mut state, x) = ((net(), AdamW::new(0.1)), wave(0.0, &[6, 4]));
    on_xla(|runtime| {
        for _ in 0..3 {
            let _loss = scaled(&mut state, &x);
            let act = || {
                let action = state.0.hidden.forward(&x);
                mark_step().unwrap();
                values(&action)
            };
            let seen = std::thread::scope(|scope| scope.spawn(|| runtime.enter(act)).join()).unwrap();
            mark_step().unwrap();
            assert_close(&state.0.hidden.forward(&x), &seen, 1e-5);
        }
        let folder = tempfile::tempdir().unwrap();
        markstep::checkpoint::save_training(folder.path().join("run"), &state.0, &state.1).unwrap();
    });
}

#[test]
fn a_panic_in_the_function_leaves_the_state_as_it_was() {
    let misfit = jit_mut(|state: &mut (Net, AdamW), x: &Tensor| step(state, x).matmul(x));
    let (mut state, x) = ((net(), AdamW::new(0.1)), wave(0.0, &[6, 4]));
    on_interpreter(|| {
        let before = values(&state.0.head.weight);
        assert!(panic_message(|| misfit(&mut state, &x)).contains("matmul"));
        assert_eq!((values(&state.0.head.weight), state.1.steps()), (before, 0));
        assert!(value(&step(&mut state, &x)) > 0.0);
    });
}

#[test]
fn a_state_with_an_optimizer_is_neither_saved_nor_cast_as_a_model() {
    let (mut state, folder) = ((net(), AdamW::new(0.1)), tempfile::tempdir().unwrap());
    let (_, gradients) = value_and_grad(&mut state.0, |net| net.named_tensors()[0].1.sum(..));
    state.1.step(&mut state.0, gradients);
    let error = markstep::checkpoint::save(folder.path().join("state"), &state).unwrap_err();
    assert!(error.to_string().contains("save_training"), "{error}");
    state.cast_floats(DType::BF16);
    let dtype = |module: &dyn Module| module.named_tensors()[0].1.dtype();
    assert_eq!([dtype(&state.0), dtype(&state.1)], [DType::BF16, DType::F32]);
}
