//! Master weights, and checkpoints of only what trains.

use markstep::checkpoint::{self, Weights};
use markstep::nn::Trainable;
use markstep::prelude::*;

use crate::helpers::*;

type Model = (Frozen<Tensor>, Tensor);

fn model(dtype: DType) -> Model {
    (Frozen(Tensor::new([1f32, -2.0])), Tensor::ones(2).cast(dtype))
}

fn step((model, optimizer): &mut (Model, AdamW), (): &()) {
    let (_, grads) = value_and_grad(model, |(base, weight)| (weight.cast(DType::F32) * &base.0).sum(..));
    optimizer.step(model, grads);
}

fn trained(
    mut state: (Model, AdamW),
    steps: usize,
    step: impl Fn(&mut (Model, AdamW), &()),
) -> (Model, AdamW) {
    for _ in 0..steps {
        step(&mut state, &());
        mark_step().unwrap();
    }
    state
}

#[test]
fn master_weights_follow_f32_where_bf16_would_stand_still() {
    on_both(|| {
        let after = |dtype, has_master| {
            trained((model(dtype), AdamW::new(1e-3).master_weights(has_master)), 40, step).0.1
        };
        assert_eq!(values(&after(DType::BF16, false)), [1.0, 1.0]);
        let expected = values(&after(DType::F32, false).cast(DType::BF16));
        assert!(expected[0] < 0.97 && expected[1] > 1.03);
        assert_eq!(values(&after(DType::BF16, true)), expected);
        let state = (model(DType::BF16), AdamW::new(1e-3));
        assert_eq!(values(&trained(state, 40, markstep::jit_mut(step)).0.1), expected);
    });
}

/// Takes AdamW's steps of 1e-3 down a slope, and passes the weight through `replace` before each.
fn descend(weight: &mut Tensor, optimizer: &mut AdamW, steps: usize, replace: impl Fn(&Tensor) -> Tensor) {
    for _ in 0..steps {
        *weight = replace(weight);
        let (_, gradients) = value_and_grad(weight, |weight| weight.sum(..));
        optimizer.step(weight, gradients);
        mark_step().unwrap();
    }
}

#[test]
fn half_precision_gets_master_weights_unasked_even_if_it_is_clamped() {
    on_both(|| {
        for dtype in [DType::BF16, DType::F16] {
            let mut weight = Tensor::new(1f32).cast(dtype);
            descend(&mut weight, &mut AdamW::new(1e-3), 100, |weight| weight.clamp(-2, 2));
            assert_close(&weight, &values(&Tensor::new(0.89905f32).cast(dtype)), 0.0);
        }
    });
}

#[test]
fn a_weight_that_is_replaced_loses_the_remainder_of_the_old_one() {
    let replacements: [fn(&Tensor) -> Tensor; 2] =
        [|weight| weight.clamp_max(0), |_| Tensor::new(0f32).cast(DType::BF16)];
    on_both(|| {
        for replace in replacements {
            let mut weight = Tensor::new(100f32).cast(DType::BF16);
            let mut optimizer = AdamW::new(1e-3).weight_decay(0.0).master_weights(true);
            descend(&mut weight, &mut optimizer, 10, Tensor::clone);
            descend(&mut weight, &mut optimizer, 1, replace);
            assert_close(&weight, &[-1e-3], 1e-5);
        }
    });
}

#[test]
fn the_trainable_part_resumes_bit_for_bit_without_its_base() {
    on_xla(|_| {
        let (folder, start) =
            (tempfile::tempdir().unwrap(), || (model(DType::BF16), AdamW::new(1e-3).master_weights(true)));
        let (path, mut first, mut second) = (folder.path().join("run"), trained(start(), 5, step), start());
        checkpoint::save_training(&path, &Trainable(&mut first.0), &first.1).unwrap();
        assert_eq!(Vec::from_iter(Weights::open(&path).unwrap().iter().map(|it| it.0)), ["1"]);
        checkpoint::resume(&path, &mut Trainable(&mut second.0), &mut second.1).unwrap();
        let [first, second] = [first, second].map(|state| {
            let tensors = trained(state, 3, step).named_tensors();
            Vec::from_iter(tensors.into_iter().map(|(name, tensor)| (name, values(&tensor))))
        });
        assert!(first.iter().any(|(name, values)| name == "1.1.remainder" && values[0] != 0.0), "{first:?}");
        assert_eq!(first, second);
    });
}

#[test]
fn a_product_in_half_precision_adds_up_in_f32() {
    on_both(|| {
        for dtype in [DType::BF16, DType::F16] {
            let ones = |rows: usize| Tensor::ones([rows, 4096]).cast(dtype);
            assert_eq!(values(&ones(2).linear(&ones(3), None)), [4096.0; 6]);
        }
    });
}

#[test]
fn products_drop_bits_only_if_the_settings_allow_it() {
    use markstep::MatmulPrecision::{Bf16, F32, Int8};
    let odd = 1.0 + 2f64.powi(-12);
    // The sum has more bits than a `bf16`.
    for (precision, kernels, expected) in
        [(F32, false, 257.0 * odd), (Bf16, false, 257.0), (Int8, false, 257.0), (Bf16, true, 257.0 * odd)]
    {
        on_xla_with(
            |config| {
                (config.matmul_precision, config.kernels, config.deterministic) = (precision, kernels, true)
            },
            |_| {
                let [a, b] = [odd, 1.0].map(|it| Tensor::from_slice(&[it as f32; 514], [2, 257]));
                assert_eq!(values(&a.matmul(&b.t())), [expected; 4]);
            },
        );
    }
}
