//! What a probe collects, against the same model written out.

use markstep::nn::{GruCell, Probe, TransformerEncoderLayer};

use super::*;

#[test]
fn values_and_gradients_are_those_of_the_model_written_out() {
    on_both(|| {
        let mut model = mlp(&[3, 5, 2]);
        let x = wave(0.0, &[4, 3]);
        let loss = |model: &mut Mlp| forward(model, &x).square().sum(..);
        let (_, plain) = value_and_grad(&mut model, loss);
        let probe = Probe::attach(&model);
        let (_, probed) = value_and_grad(&mut model, loss);
        let seen = probe.finish();

        assert_eq!(Vec::from_iter(seen.names()), ["0.input", "0", "1.input", "1"]);
        let hidden = model[0].forward(&x);
        assert_close(&seen["0"], &values(&hidden), 1e-6);
        assert_close(&seen["1.input"], &values(&hidden.relu()), 1e-6);
        let slopes = grad(&hidden, |hidden| model[1].forward(&hidden.relu()).square().sum(..));
        assert_close(seen.gradient("0").unwrap(), &values(&slopes), 1e-6);
        assert_close(probed.get("0.weight").unwrap(), &values(plain.get("0.weight").unwrap()), 1e-6);
    });
}

#[test]
fn attention_gives_its_weights_and_their_gradient() {
    on_xla(|_| {
        let mut model = vec![MultiheadAttention::new(8, 2).without_bias()];
        let x = wave(0.0, &[1, 20, 8]);
        let probe = Probe::attach(&model);
        _ = value_and_grad(&mut model, |model| {
            model[0].forward(&x, &Attention::new().causal(true)).square().sum(..)
        });
        let seen = probe.finish();

        let parts = x.linear(&model[0].in_proj_weight, None).chunk(3, -1);
        let [q, k, v] = [0, 1, 2].map(|part| parts[part].unflatten(-1, (2, 4)).transpose(1, 2));
        let is_later = Tensor::ones([20, 20]).triu(1).gt(0);
        let weights =
            (q.matmul(&k.transpose(-1, -2)) / 2.0).masked_fill(&is_later, f32::NEG_INFINITY).softmax(-1);
        assert_close(&seen["0.attention_weights"], &values(&weights), 1e-5);
        let slopes = grad(&weights, |weights| {
            model[0].out_proj.forward(&weights.matmul(&v).transpose(1, 2).flatten(2, 3)).square().sum(..)
        });
        assert_close(seen.gradient("0.attention_weights").unwrap(), &values(&slopes), 1e-5);
    });
}

#[test]
fn a_loop_gives_each_call_and_a_scan_stacks_them() {
    on_xla(|_| {
        let model = vec![GruCell::new(3, 4)];
        let xs = wave(0.0, &[5, 2, 3]);
        let probe = Probe::attach(&model);
        let last = (0..5).fold(Tensor::zeros([2, 4]), |state, t| model[0].forward(&xs.i(t), &state));
        let states = Tensor::stack(probe.finish().calls("0").map(|(state, _)| state.clone()), 0);
        assert_close(&states.i(4), &values(&last), 0.0);

        let probe = Probe::attach(&model);
        _ = scan(&Tensor::zeros([2, 4]), &xs, |state, x| (model[0].forward(&x, &state), ()));
        assert_close(&probe.finish()["0"], &values(&states), 1e-5);
    });
}

#[test]
fn what_is_not_read_is_not_computed() {
    on_xla(|runtime| {
        let model = TransformerEncoderLayer::new(8, 2, 16).with_dropout(0.0);
        let x = wave(0.0, &[1, 5, 8]);
        mark_step().unwrap();
        let step = || {
            let y = model.forward(&x, &Attention::new());
            mark_step().unwrap();
            y
        };
        drop(step());
        let probe = Probe::attach(&model);
        let y = model.forward(&x, &Attention::new());
        assert!(probe.finish().get("linear1").is_some());
        let compiles = runtime.metrics().compiles;
        mark_step().unwrap();
        assert_eq!(runtime.metrics().compiles, compiles);
        assert_close(&y, &values(&step()), 0.0);
    });
}

#[test]
fn a_wrong_name_shows_some_right_ones() {
    let model = mlp(&[3, 2]);
    let probe = Probe::attach(&model);
    drop(forward(&model, &Tensor::ones([1, 3])));
    let seen = probe.finish();
    assert!(panic_message(|| seen["hidden"].clone()).ends_with(r#"["0.input", "0"]"#));
}
