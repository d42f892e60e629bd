//! Values that a careless compiler or gradient rule gets wrong.

mod extremes;

use markstep::bf16;
use markstep::internals::{self, Literal};
use markstep::prelude::*;

use crate::helpers::*;

const NAN: f64 = f64::NAN;

#[test]
fn a_huge_mask_term_is_not_reassociated() {
    on_both(|| {
        let masked = Tensor::new([0.7f32, 0.5]) - 1e30 * (1.0 - Tensor::new(1f32));
        assert_close(&(&masked - masked.max(..)), &[0.0, -0.2], 1e-7);
    });
}

#[test]
fn nan_survives_arithmetic_and_maxima() {
    on_both(|| {
        let (infinity, with_nan) = (Tensor::new(f32::INFINITY), Tensor::new([f32::NAN, 1.0, 2.0, 3.0]));
        let results = [
            &infinity * 0.0,
            infinity.lt(0).cast(DType::F32) * &infinity,
            &infinity - &infinity.clone(),
            with_nan.max(..),
            with_nan.min(..),
            with_nan.relu().sum(..),
        ];
        assert_close(&Tensor::stack(results, 0), &[NAN; 6], 0.0);
    });
}

#[test]
fn ties_share_a_maximums_gradient() {
    on_both(|| {
        assert_eq!(values(&grad(&Tensor::new([3f32, 3.0, 1.0]), |x| x.max(..))), [0.5, 0.5, 0.0]);
        assert_eq!(values(&grad(&Tensor::new(2f32), |x| x.maximum(x))), [1.0]);
    });
}

#[test]
fn a_guarded_branch_has_no_nan_gradient() {
    on_both(|| {
        let derivative =
            grad(&Tensor::new([0f32, 4.0]), |x| x.lt(1).if_else(x, x.lt(1).if_else(1, x).sqrt()).sum(..));
        assert_eq!(values(&derivative), [1.0, 0.25]);
    });
}

#[test]
fn empty_tensors_reduce_and_multiply() {
    on_both(|| {
        let empty = Tensor::zeros([2, 0, 4]);
        assert_close(&Tensor::stack([empty.sum(..), empty.mean(..)], 0), &[0.0, NAN], 0.0);
        assert!(panic_message(|| empty.max(..)).contains("no element"));
        assert_eq!(values(&Tensor::zeros([2, 0]).matmul(&Tensor::zeros([0, 3]))), [0.0; 6]);
    });
}

#[test]
fn a_label_out_of_range_is_an_error_unless_it_is_ignored() {
    on_both(|| {
        let mut logits = Tensor::zeros([2, 4]);
        for (label, is_good) in [(4i64, false), (-1, false), (1 << 40, false), (-100, true), (3, true)] {
            let (loss, grads) =
                value_and_grad(&mut logits, |logits| cross_entropy(logits, &Tensor::new([0, label])));
            assert_eq!(grads[""].to_vec::<f32>().is_ok(), is_good);
            assert_eq!(
                loss.item::<f64>().ok().map(|loss| (loss - 4f64.ln()).abs() < 1e-6),
                is_good.then_some(true)
            );
        }
    });
}

#[test]
fn bf16_sums_and_step_counts_do_not_stall_at_256() {
    on_xla(|_| {
        assert_eq!(value(&Tensor::full(4096, bf16::ONE).sum(..)), 4096.0);
        assert_eq!(value(&grad(&Tensor::new(bf16::ONE), |x| x.expand(4096).sum(..))), 4096.0);
        let (mut weight, mut optimizer) = (Tensor::new(bf16::ONE), AdamW::new(1e-2));
        (0..300).for_each(|_| _ = train(&mut weight, &mut optimizer, |weight| weight.square()));
        assert_eq!((optimizer.steps(), weight.dtype()), (300, DType::BF16));
        assert!(value(&weight).abs() < 0.01);
    });
}

#[test]
fn each_dropout_draws_its_own_mask_and_keeps_it() {
    on_xla(|runtime| {
        let (x, mut masks) = (Tensor::ones(64), Vec::new());
        for _ in 0..3 {
            let pair = [x.dropout(0.5), x.dropout(0.5)];
            mark_step().unwrap();
            masks.extend(pair.map(|mask| mask.to_vec::<f32>().unwrap()));
        }
        assert!((0..6).all(|i| !masks[..i].contains(&masks[i])));
        assert_eq!(runtime.metrics().compiles, 1);
        let mask = x.dropout(0.5);
        assert_eq!(values(&(&mask + 0.0)), values(&mask));
    });
}

#[test]
fn samplers_have_the_right_distributions_on_both_backends() {
    let statistics = || {
        markstep::seed(7);
        let (count, logits) = (20_000, Tensor::new([0.2f32, 0.3, 0.5]).log());
        let samples = [
            Tensor::rand(count),
            Tensor::randn(count),
            Tensor::randint(-2..4, count).cast(DType::F32),
            Tensor::full(count, 0.3f32).bernoulli().cast(DType::F32),
            logits.expand([count, 3]).categorical().cast(DType::F32),
            Tensor::ones(count).dropout(0.2),
            markstep::nn::init::normal(count, 0.5),
            markstep::nn::init::uniform(count, 1.0),
        ];
        let samples = Tensor::stack(samples, 0);
        Tensor::stack([samples.mean(1), samples.var(1, 0)], 1)
    };
    let expected = [
        0.5,
        1.0 / 12.0,
        0.0,
        1.0,
        0.5,
        35.0 / 12.0,
        0.3,
        0.21,
        1.3,
        0.61,
        1.0,
        0.25,
        0.0,
        0.25,
        0.0,
        1.0 / 3.0,
    ];
    let reference = on_interpreter(|| values(&statistics()));
    on_xla(|_| {
        let on_device = statistics();
        assert_close(&on_device, &expected, 0.02);
        assert_close(&on_device, &reference, 1e-4);
    });
}

#[test]
fn half_precision_overflows_only_if_the_result_does() {
    on_both(|| {
        let half = |values: &[f32]| Tensor::new(values).cast(DType::F16);
        assert_close(&(half(&[0.001, 0.0]) * 65536.0), &[65.56, 0.0], 1e-3);
        assert_close(&(half(&[1000.0]) / 1e5), &[0.01], 1e-5);
        assert_close(
            &mse_loss(&half(&[300.0, 0.0, 0.0, 0.0]), &half(&[0.0; 4]), Reduction::Mean),
            &[22_500.0],
            0.0,
        );
        let large = half(&[40.0]).expand([2, 64]);
        assert_close(&Attention::new().attend(&large, &large, &large).mean(..), &[40.0], 0.0);
    });
}

#[test]
fn the_smaller_losses_and_functions_have_their_textbook_values() {
    use markstep::nn::{binary_cross_entropy, l1_loss, nll_loss, smooth_l1_loss};
    on_interpreter(|| {
        let (p, target, each) =
            (Tensor::new([0.5f32, 0.0, 1.0]), Tensor::new([1f32, 1.0, 1.0]), Reduction::None);
        assert_close(&binary_cross_entropy(&p, &target, each), &[2f64.ln(), 100.0, 0.0], 1e-6);
        assert_close(&smooth_l1_loss(&p, &target, 0.8, each), &[0.15625, 0.6, 0.0], 1e-6);
        assert_close(&l1_loss(&p, &target, Reduction::Sum), &[1.5], 0.0);
        assert_close(
            &nll_loss(&Tensor::new([[-1f32, -2.0]; 2]), &Tensor::new([1, 0]), each),
            &[2.0, 1.0],
            0.0,
        );
        let x = Tensor::new(8f32);
        let results = [x.log2(), x.log10(), x.tan(), (&x / 0.0).isinf().cast(DType::F32)];
        assert_close(&Tensor::stack(results, 0), &[3.0, 8f64.log10(), 8f64.tan(), 1.0], 1e-6);
    });
}

#[test]
fn a_nan_stays_in_its_own_group_of_a_convolution() {
    on_xla_with(
        |config| config.rewrite = markstep::RewriteLevel::Off,
        |_| {
            for (dtype, outputs) in [DType::F16, DType::BF16, DType::F32, DType::F64]
                .into_iter()
                .flat_map(|dtype| [(dtype, 2), (dtype, 4)])
            {
                let (x, weight) = (
                    Tensor::new([[f32::NAN; 3], [1.0; 3]]).cast(dtype),
                    Tensor::ones([outputs, 1, 3]).cast(dtype),
                );
                let expected = [vec![NAN; outputs / 2], vec![3.0; outputs / 2]].concat();
                assert_close(&x.conv(&weight, None, &ConvOptions::new().groups(2)), &expected, 0.0);
            }
        },
    );
}

#[test]
fn a_convolution_with_negative_padding_crops_its_input() {
    let text = "%x = input number=0 : f32[2, 3, 2]
        %kernel = input number=1 : f32[2, 2, 1]
        %y = conv %x %kernel groups=1 stride=1 low=-1 high=1 input_dilation=1 kernel_dilation=1 : f32[2, 2, 1]
        return %y";
    let x: Vec<f32> = (0..12u8).map(f32::from).collect();
    let inputs = [Literal::from_slice(&x, &[2, 3, 2]), Literal::from_slice(&[1f32; 4], &[2, 2, 1])];
    let outputs = on_xla(|runtime| internals::run(runtime, &text.parse().unwrap(), &inputs, &[]).unwrap());
    assert_eq!(outputs[0].to_vec::<f32>().unwrap(), [14.0, 9.0, 38.0, 21.0]);

    // XLA folds the padding of a constant into the window.
    let text = text.replace("input number=0", "constant value=0.0").replace("number=1", "number=0");
    let outputs =
        on_xla(|runtime| internals::run(runtime, &text.parse().unwrap(), &inputs[1..], &[]).unwrap());
    assert_eq!(outputs[0].to_vec::<f32>().unwrap(), [0.0; 4]);
}
