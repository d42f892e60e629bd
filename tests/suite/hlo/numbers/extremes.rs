//! Ops beside infinities, at the points where their formulas fail, and far from the origin.

use markstep::nn::{Conv, GroupNorm, Gru, RmsNorm, Rnn, binary_cross_entropy, huber_loss, smooth_l1_loss};
use markstep::prelude::*;
use markstep::{GridOptions, Interpolation, Padding, ResizeOptions, jvp};

use crate::helpers::*;

const INF: f64 = f64::INFINITY;

fn floats<const N: usize>(elements: [f64; N]) -> Tensor {
    Tensor::new(elements).cast(DType::F32)
}

#[test]
fn a_quantile_beside_an_infinity_is_a_number_or_that_infinity() {
    on_both(|| {
        let fractions = floats([0.0, 0.1, 0.5, 0.9, 1.0]);
        assert_close(&floats([1.0, 2.0, INF]).quantile(&fractions, 0), &[1.0, 1.2, 2.0, INF, INF], 1e-6);
        assert_close(&floats([-INF, 2.0, 3.0]).quantile(&fractions, 0), &[-INF, -INF, 2.0, 2.8, 3.0], 1e-6);
        assert_close(&floats([INF, INF]).quantile(0.3, 0), &[INF], 0.0);
        assert_close(&floats([-3e38, 3e38]).quantile(0.25, 0), &[-1.5e38], 1e-6);
        assert_close(&grad(&floats([1.0, 2.0, INF]), |x| x.quantile(0.75, 0)), &[0.0, 0.5, 0.5], 0.0);
    });
}

#[test]
fn resizing_does_not_read_an_element_whose_weight_is_zero() {
    on_both(|| {
        let x = floats([1.0, INF, 3.0]).reshape([1, 1, 3]);
        let linear = |size: usize| ResizeOptions::size(size).mode(Interpolation::Linear);
        assert_close(&x.interpolate(&linear(5).align_corners(true)), &[1.0, INF, INF, INF, 3.0], 0.0);
        assert_close(&x.interpolate(&linear(6)), &[1.0, INF, INF, INF, INF, 3.0], 0.0);
        let cubic = linear(5).mode(Interpolation::Cubic).align_corners(true);
        assert_close(&x.interpolate(&cubic), &[1.0, INF, INF, INF, 3.0], 0.0);
    });
}

#[test]
fn sampling_does_not_read_an_element_whose_weight_is_zero() {
    on_both(|| {
        let x = floats([1.0, INF, 3.0]).reshape([1, 1, 3]);
        let grid = floats([-INF, -1.0, 0.0, 1.0, 9.0]).reshape([1, 5, 1]);
        let sample = |padding| x.grid_sample(&grid, &GridOptions::new().align_corners(true).padding(padding));
        assert_close(&sample(Padding::Replicate), &[1.0, 1.0, INF, 3.0, 3.0], 0.0);
        assert_close(&sample(Padding::Constant(0.0)), &[0.0, 1.0, INF, 3.0, 0.0], 0.0);
        assert_close(&sample(Padding::Constant(-INF)), &[-INF, 1.0, INF, 3.0, -INF], 0.0);
    });
}

#[test]
fn the_padding_of_a_pooling_window_takes_no_gradient() {
    on_both(|| {
        for taps in [3, 5] {
            let options = PoolOptions::new(taps).stride(4).padding(taps / 2);
            let gradient = grad(&floats([-INF; 3]), |x| x.max_pool1d(&options).sum(..));
            assert_close(&gradient, &[1.0, 0.0, 0.0], 0.0);
        }
    });
}

#[test]
fn a_state_that_waits_past_the_end_does_not_reach_the_gradients() {
    on_interpreter(|| {
        let layer = Rnn::new(2, 1, 1);
        let gradient = |unused: f64| {
            let state = floats([0.5, unused]).reshape([1, 2, 1]);
            let (x, lengths) = (wave(0.0, &[2, 3, 2]), Tensor::new([3, 0]));
            let loss = |layer: &mut Rnn| layer.forward_padded(&x, &lengths, Some(&state)).0.sum(..);
            value_and_grad(&mut layer.clone(), loss).1["weight_hh_l0"].clone()
        };
        assert_close(&gradient(INF), &values(&gradient(0.0)), 0.0);
    });
}

#[test]
fn a_normalization_whose_squares_overflow_gives_no_number() {
    on_both(|| {
        let x = floats([1e20, -1e20, 3e19, 0.0, 1.0, 2.0, 3.0, 1e30, 3e38, -3e38, 3e38, 0.0]).reshape([3, 4]);
        let by_batch = BatchNorm::new(3).forward(&x.t());
        for normalized in [x.layer_norm(4, 1e-5), x.rms_norm(4, 1e-5), x.group_norm(1, 1e-5), by_batch] {
            assert_close(&normalized, &[f64::NAN; 12], 0.0);
        }
    });
}

#[test]
fn a_length_takes_values_whose_squares_are_out_of_range() {
    on_both(|| {
        for unit in [1e-30, 1e30] {
            let x = floats([3.0 * unit, 4.0 * unit]);
            assert_close(&(x.norm(0) / unit), &[5.0], 1e-6);
            assert_close(&grad(&x, |x| x.norm(0)), &[0.6, 0.8], 1e-6);
        }
    });
}

fn second_derivatives(x: &Tensor, f: fn(&Tensor) -> Tensor) -> Tensor {
    let direction = floats([1.0, 0.0]);
    let in_reverse = grad(x, |x| (grad(x, f) * &direction).sum(..));
    Tensor::stack([in_reverse.i(0), jvp(x, &direction, |x| grad(x, f)).1.i(0)], 0)
}

#[test]
fn the_huber_losses_curve_where_the_error_is_zero() {
    on_interpreter(|| {
        let zeros = Tensor::zeros(2);
        let huber = |x: &Tensor| huber_loss(x, &x.zeros_like(), 1.0, Reduction::Sum);
        let smooth = |x: &Tensor| smooth_l1_loss(x, &x.zeros_like(), 0.5, Reduction::Sum);
        assert_close(&second_derivatives(&zeros, huber), &[1.0; 2], 0.0);
        assert_close(&second_derivatives(&zeros, smooth), &[2.0; 2], 0.0);
    });
}

#[test]
fn a_length_of_zero_has_no_finite_curvature() {
    on_interpreter(|| {
        let squares: [fn(&Tensor) -> Tensor; 3] = [
            |x| x.norm(0).square(),
            |x| x.std(0, 0).square(),
            |x| markstep::fft::Complex { real: x.i(0), imag: x.i(1) }.abs().square(),
        ];
        for square in squares {
            assert_close(&grad(&Tensor::zeros(2), square), &[0.0; 2], 0.0);
            assert_close(&second_derivatives(&Tensor::zeros(2), square), &[f64::NAN; 2], 0.0);
        }
    });
}

#[test]
fn distances_keep_their_digits_far_from_the_origin() {
    on_xla(|_| {
        for (width, dtype, offset) in [(9, DType::F32, 100.0), (70, DType::F32, 1e4), (70, DType::F64, 1e9)] {
            markstep::seed(0);
            let x = (Tensor::randn([26, width]).cast(DType::F64) * 0.1 + offset).cast(dtype);
            let results = |x: &Tensor, distances: fn(&Tensor) -> Tensor| {
                Tensor::cat([distances(x), grad(x, |x| (distances(x) * wave(0.0, &[26, 26])).sum(..))], 1)
            };
            let actual = results(&x, |x| x.cdist(x, 2.0));
            let expected = results(&x.cast(DType::F64), |x| (x.unsqueeze(1) - x).norm(-1));
            assert_close(&actual.narrow(1, 0, 26).diagonal(), &[0.0; 26], 0.0);
            assert_close(&actual, &values(&expected), 1e-5);
        }
    });
}

#[test]
fn distances_take_points_whose_squares_are_out_of_range() {
    on_both(|| {
        let units = [(DType::F32, 1e20), (DType::F32, 1e-25), (DType::F64, 1e200), (DType::F64, 1e-200)];
        for (dtype, unit) in units {
            for width in [1, 9] {
                let point = Tensor::from_slice(&vec![unit; width], [1, width]).cast(dtype);
                let distance = |x: &Tensor| x.cdist(&x.zeros_like(), 2.0).sum(..);
                let root = (width as f64).sqrt();
                assert_close(&(distance(&point) / unit), &[root], 1e-6);
                assert_close(&grad(&point, distance), &vec![1.0 / root; width], 1e-6);
            }
        }
    });
}

#[test]
fn a_far_point_leaves_the_other_distances_alone() {
    on_both(|| {
        let from_origin = |points: Tensor| points.unsqueeze(1).cdist(&Tensor::zeros([1, 1]), 2.0);
        assert_close(&from_origin(floats([1e-3, 1e20, INF, f64::NAN])), &[1e-3, 1e20, INF, f64::NAN], 1e-6);
        assert_close(&from_origin(floats([1e-3, 3e38])).i(0), &[1e-3], 1e-9);
    });
}

#[test]
fn distances_hold_no_array_of_all_the_differences() {
    on_xla(|_| {
        let points = Tensor::zeros([1_000, 200]);
        let _kept = grad(&points, |x| x.cdist(x, 2.0).sum(..));
        let programs = pending_programs();
        assert!(programs.contains("[1000, 1000]") && !programs.contains("1000, 1000, "), "{programs}");
    });
}

#[test]
fn a_layer_refuses_an_input_in_f64_unless_it_is_in_f64_itself() {
    let x = Tensor::zeros([2, 4, 4]).cast(DType::F64);
    let layers: [(&dyn Fn() -> Tensor, &str); 8] = [
        (&|| Linear::new(4, 4).forward(&x), "Linear"),
        (&|| Conv::new(4, 4, [1], ConvOptions::new()).forward(&x), "Conv"),
        (&|| LayerNorm::new(4).forward(&x), "LayerNorm"),
        (&|| RmsNorm::new(4).forward(&x), "RmsNorm"),
        (&|| GroupNorm::new(2, 4).forward(&x), "GroupNorm"),
        (&|| BatchNorm::new(4).forward(&x), "BatchNorm"),
        (&|| Gru::new(4, 4, 1).forward(&x, None).0, "Gru"),
        (&|| MultiheadAttention::new(4, 2).forward(&x, &Attention::new()), "MultiheadAttention"),
    ];
    for (forward, name) in layers {
        let message = panic_message(forward);
        assert!(message.starts_with(name) && message.contains("f64") && message.contains("f32"), "{message}");
    }
}

#[test]
fn a_mask_or_a_probability_that_is_none_is_an_error() {
    on_both(|| {
        let x = Tensor::arange(3).cast(DType::F32).reshape([1, 3, 1]);
        let attend =
            |mask: Tensor| Attention::new().key_mask(&mask.unsqueeze(0)).attend(&x.zeros_like(), &x, &x);
        assert_close(&attend(floats([1.0, 1.0, 0.0])), &[0.5; 3], 0.0);
        assert_close(&attend(Tensor::new([1, 2, 0])), &[0.5; 3], 0.0);
        let bce = |p: f64, target: f64| binary_cross_entropy(&floats([p]), &floats([target]), Reduction::Sum);
        let cases: [(&dyn Fn() -> Tensor, &str); 6] = [
            (&|| attend(floats([0.0, 0.0, -INF])), "a mask must hold only 0 and 1, got -inf"),
            (&|| attend(Tensor::new([0, 0, -9])), "a mask must hold only 0 and 1, got -9"),
            (&|| bce(1.5, 1.0), "a probability must be from 0 to 1, got 1.5"),
            (&|| bce(0.5, -1.0), "a probability must be from 0 to 1, got -1"),
            (&|| grad(&floats([2.0]), |p| binary_cross_entropy(p, &floats([1.0]), Reduction::Sum)), "got 2"),
            (&|| x.quantile(floats([50.0]), 1), "a probability must be from 0 to 1, got 50"),
        ];
        for (compute, expected) in cases {
            let error = compute().to_vec::<f32>().unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    });
}

#[test]
fn a_power_has_its_mixed_derivative_where_the_exponent_or_the_base_is_zero() {
    on_both(|| {
        let by_base_then_exponent =
            grad(&floats([0.0]), |y| grad(&floats([23.0]), |x| x.pow(y).sum(..)).sum(..));
        assert_close(&by_base_then_exponent, &[1.0 / 23.0], 1e-6);
        let by_exponent_then_base =
            grad(&floats([0.0]), |x| grad(&floats([2.0]), |y| x.pow(y).sum(..)).sum(..));
        assert_close(&by_exponent_then_base, &[0.0], 0.0);
    });
}

#[test]
fn an_ignored_row_of_logits_gets_no_gradient_even_if_it_is_not_finite() {
    on_interpreter(|| {
        let logits = floats([0.0, 0.0, f64::NAN, INF]).reshape([2, 2]);
        for smoothing in [0.0, 0.5] {
            let loss = markstep::nn::CrossEntropy::default().label_smoothing(smoothing);
            let slope = 0.5 * (1.0 - smoothing);
            let gradient = grad(&logits, |x| loss.loss(x, &Tensor::new([0, -100])));
            assert_close(&gradient, &[-slope, slope, 0.0, 0.0], 1e-6);
        }
    });
}

#[test]
fn the_padding_of_a_bag_reaches_no_gradient() {
    on_interpreter(|| {
        let loss = |x: &[Tensor]| {
            let mut bags = markstep::nn::EmbeddingBag::new(2, 1, markstep::Combine::Sum);
            bags.weight = x[0].clone();
            bags.padding_index = Some(1);
            bags.forward(&Tensor::new([[0, 1]]), Some(&x[1])).sum(..)
        };
        let (y, pull) =
            markstep::vjp(&[floats([2.0, INF]).unsqueeze(1), floats([3.0, INF]).unsqueeze(0)], loss);
        let gradients = pull(&y.ones_like());
        assert_close(&gradients[0], &[3.0, 0.0], 0.0);
        assert_close(&gradients[1], &[2.0, 0.0], 0.0);
    });
}
