//! Layers against PyTorch's, with the weights and results in `tests/data/pytorch.safetensors`.

use markstep::checkpoint::Weights;
use markstep::nn::{
    GroupNorm, Gru, GruCell, KvCache, Lstm, RmsNorm, Rnn, RnnCell, Rotary, TransformerDecoderLayer,
    TransformerEncoderLayer,
};
use markstep::prelude::*;

use crate::helpers::*;

/// What `tests/data/make_pytorch.py` stored under `prefix`.
pub fn from_pytorch(prefix: &str) -> Weights {
    let all = Weights::open(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/pytorch.safetensors")).unwrap();
    all.rename(|name| name.strip_prefix(prefix)?.strip_prefix('.').map(String::from))
}

#[track_caller]
fn assert_matches<M: Module>(
    name: &str,
    mut layer: M,
    shape: &[usize],
    forward: impl FnOnce(&mut M, &Tensor) -> Vec<Tensor>,
) {
    on_xla(|_| {
        from_pytorch(&format!("{name}.state")).load_into(&mut layer).unwrap();
        let (outputs, expected) =
            (forward(&mut layer, &wave(0.0, shape)), from_pytorch(&format!("{name}.output")));
        mark_step().unwrap();
        assert_eq!(outputs.len(), expected.iter().len());
        for (output, (_, expected)) in outputs.iter().zip(expected.iter()) {
            assert_eq!(output.shape(), expected.shape());
            assert_close(output, &expected.to_vec().unwrap(), 1e-5);
        }
    });
}

#[test]
fn convolutions_and_norms_match() {
    let options = || ConvOptions::new().stride(2).padding(1).groups(2);
    assert_matches("conv1d", Conv::new(4, 6, [3], options().dilation(2)), &[2, 4, 7], |conv, x| {
        vec![conv.forward(x)]
    });
    let transposed = Conv::transposed(4, 2, [3, 2], options().output_padding(1));
    assert_matches("conv_transpose2d", transposed, &[1, 4, 3, 3], |conv, x| vec![conv.forward(x)]);
    assert_matches("group_norm", GroupNorm::new(2, 4), &[2, 4, 3], |norm, x| vec![norm.forward(x)]);
    assert_matches("layer_norm", LayerNorm::new([4, 3]), &[2, 4, 3], |norm, x| vec![norm.forward(x)]);
    assert_matches("rms_norm", RmsNorm::new(3), &[2, 4, 3], |norm, x| vec![norm.forward(x)]);
}

#[test]
fn a_norm_takes_another_eps_and_gives_up_its_bias() {
    on_interpreter(|| {
        let norm = LayerNorm::new(2).with_eps(3.0).without_bias();
        assert_eq!(norm.named_tensors().len(), 1);
        assert_close(&norm.forward(&Tensor::new([1f32, 3.0])), &[-0.5, 0.5], 1e-6);
    });
}

#[test]
fn a_padding_row_starts_as_zeros_and_gets_no_gradient() {
    on_interpreter(|| {
        let (mut table, indices) = (Embedding::new(3, 1).with_padding(1), Tensor::new([0, 1, 1, 2, 2]));
        assert_eq!(value(&table.weight.i(1)), 0.0);
        let (_, grads) = value_and_grad(&mut table, |table| table.forward(&indices).sum(..));
        assert_eq!(values(&grads["weight"]), [1.0, 0.0, 2.0]);
    });
}

#[test]
fn batch_norm_tracks_its_statistics() {
    assert_matches("batch_norm", BatchNorm::new(3), &[4, 3, 2], |norm, x| {
        let trained = [norm.forward(x), norm.forward(&(x * 2.0 + 1.0))];
        norm.set_training(false);
        [
            &trained[..],
            &[norm.forward(x), norm.running_var.0.clone(), norm.num_batches_tracked.cast(DType::F32)],
        ]
        .concat()
    });
}

#[test]
fn a_stacked_bidirectional_lstm_matches() {
    assert_matches("lstm", Lstm::bidirectional(3, 4, 2), &[2, 10, 3], |lstm, x| {
        let (outputs, state) = lstm.forward(x, None);
        vec![outputs, lstm.forward(x, Some(&state)).0, state.0, state.1]
    });
}

#[test]
fn multihead_attention_matches() {
    assert_matches("attention", MultiheadAttention::new(8, 2), &[2, 5, 8], |attention, x| {
        let (memory, visible) = (wave(1.0, &[2, 3, 8]), Tensor::new([true, false, true]));
        vec![
            attention.forward(x, &Attention::new().causal(true)),
            attention.cross(x, &memory, &memory, &Attention::new().mask(&visible)),
        ]
    });
}

#[test]
fn grouped_rotary_attention_matches_with_and_without_a_cache() {
    let layer = MultiheadAttention::grouped(16, 4, 2).without_bias().with_rotary(Rotary::new(100.0));
    assert_matches("grouped", layer, &[2, 6, 16], |layer, x| {
        let (causal, mut cache) = (Attention::new().causal(true), KvCache::new(8));
        let parts = x
            .split_with_sizes([3, 1, 2], 1)
            .into_iter()
            .map(|part| layer.forward_cached(&part, &causal, &mut cache));
        vec![layer.forward(x, &causal), Tensor::cat(parts, 1)]
    });
}

#[test]
fn decoding_with_a_cache_compiles_twice_and_updates_it_in_place() {
    on_xla(|runtime| {
        let (layer, mut cache) =
            (MultiheadAttention::new(8, 2).with_rotary(Rotary::new(100.0)), KvCache::new(20));
        for length in [4].into_iter().chain([1; 16]) {
            let _output =
                layer.forward_cached(&wave(0.0, &[1, length, 8]), &Attention::new().causal(true), &mut cache);
            mark_step().unwrap();
        }
        assert!(
            runtime.metrics().compiles == 2 && runtime.metrics().donations >= 2 * 17,
            "{}",
            runtime.metrics()
        );
        assert!(
            panic_message(|| layer.forward_cached(&wave(0.0, &[1, 1, 8]), &Attention::new(), &mut cache))
                .contains("capacity")
        );
    });
}

#[test]
fn evaluation_mode_reaches_nested_layers() {
    on_interpreter(|| {
        let (mut model, x) = (vec![Some(Frozen(Box::new(Dropout::new(0.5))))], Tensor::ones(64));
        let mut smallest = |training| {
            model.set_training(training);
            value(&model[0].as_ref().unwrap().forward(&x).min(..))
        };
        assert_eq!([smallest(false), smallest(true)], [1.0, 0.0]);
    });
}

#[test]
fn bf16_inputs_compute_in_bf16_and_train_f32_weights() {
    on_xla(|_| {
        markstep::seed(0);
        let (mut model, x) = (mlp(&[4, 8, 2]), wave(0.0, &[6, 4]));
        let mut gradient = |dtype| {
            let (_, grads) = value_and_grad(&mut model, |model| {
                let output = forward(model, &x.cast(dtype));
                assert_eq!(output.dtype(), dtype);
                output.square().mean(..)
            });
            grads["0.weight"].clone()
        };
        let (narrow, wide) = (gradient(DType::BF16), gradient(DType::F32));
        assert_eq!(narrow.dtype(), DType::F32);
        assert_close(&narrow, &values(&wide), 5e-3);
    });
}

#[test]
fn padded_sequences_match_packed_ones_whatever_the_padding_holds() {
    let lengths = Tensor::new([2, 5, 4]);
    let spoilt =
        |x: &Tensor| x.masked_fill(&Tensor::arange(6).ge(lengths.unsqueeze(1)).unsqueeze(2), f64::NAN);
    assert_matches("padded_gru", Gru::bidirectional(3, 4, 2), &[3, 6, 3], |gru, x| {
        let (_, mut gradients) =
            value_and_grad(gru, |gru| gru.forward_padded(&spoilt(x), &lengths, None).0.sum(..));
        assert!(value(&gradients.clip_norm(1.0)).is_finite());
        let (outputs, state) = gru.forward_padded(&spoilt(x), &lengths, None);
        vec![gru.forward(x, Some(&state)).0, outputs, state]
    });
    assert_matches("padded_lstm", Lstm::bidirectional(3, 4, 1), &[3, 6, 3], |lstm, x| {
        let (outputs, state) = lstm.forward_padded(&spoilt(x), &lengths, None);
        vec![lstm.forward(x, Some(&state)).0, outputs, state.0, state.1]
    });
    assert_matches("padded_rnn", Rnn::new(3, 4, 2).with_relu(), &[3, 6, 3], |rnn, x| {
        let (outputs, state) = rnn.forward_padded(&spoilt(x), &lengths, None);
        vec![rnn.forward(x, Some(&state)).0, outputs, state]
    });
}

#[test]
fn cells_match() {
    assert_matches("gru_cell", GruCell::new(3, 4), &[2, 3], |cell, x| {
        vec![cell.forward(x, &wave(1.0, &[2, 4]))]
    });
    assert_matches("rnn_cell", RnnCell::new(3, 4), &[2, 3], |cell, x| {
        vec![cell.forward(x, &wave(1.0, &[2, 4]))]
    });
}

#[test]
fn transformer_layers_match() {
    assert_matches("encoder", TransformerEncoderLayer::new(8, 2, 6), &[2, 5, 8], |layer, x| {
        layer.set_training(false);
        vec![layer.forward(x, &Attention::new().key_mask(&Tensor::new([[1; 5], [1, 1, 1, 0, 0]])))]
    });
    let decoder = TransformerDecoderLayer::new(8, 2, 6)
        .with_dropout(0.0)
        .with_activation(Tensor::gelu)
        .norm_first(true);
    assert_matches("decoder", decoder, &[2, 5, 8], |layer, x| {
        let (memory, own, cross) = (wave(1.0, &[2, 3, 8]), Attention::new().causal(true), Attention::new());
        let mut cache = KvCache::new(5);
        let pieces = [0..3, 3..5]
            .map(|range| layer.forward_cached(&x.i((.., range)), &memory, &own, &cross, &mut cache));
        vec![layer.forward(x, &memory, &own, &cross), Tensor::cat(pieces, 1)]
    });
}
