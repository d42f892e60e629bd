//! A convolution never multiplies its padding, which an infinity would turn to NaN.

use markstep::prelude::*;
use markstep::{BackendKind, ConvOptions, RewriteLevel, vjp};

use super::{SIZES, with_nan};
use crate::helpers::*;
use crate::support::properties::runtime;

fn on_exact_interpreter<R>(test: impl FnOnce() -> R) -> R {
    runtime(BackendKind::Interpreter, |config| config.rewrite = RewriteLevel::Off).enter(test)
}

/// Whole numbers from -1 to 2, with `special` as the element at `place`.
fn numbers(shape: &[usize], special: Option<(usize, f32)>) -> Tensor {
    let mut elements =
        Vec::from_iter((0..shape.iter().product()).map(|i: usize| (i * i % 7 % 4) as f32 - 1.0));
    if let Some((place, value)) = special {
        elements[place] = value;
    }
    Tensor::from_slice(&elements, shape)
}

/// The result and both gradients, with `special` at the start or the end of the input, the weight or the result's gradient.
fn results(len: usize, groups: usize, dtype: DType, [side, end]: [usize; 2], special: f32) -> Vec<f64> {
    let shapes = [[2, 2, len], [2, 2 / groups, 3], [2, 2, len]];
    let [x, weight, gradient] = [0, 1, 2].map(|number| {
        let place = end * (shapes[number].iter().product::<usize>() - 1);
        numbers(&shapes[number], (number == side).then_some((place, special)))
    });
    let options = ConvOptions::new().padding(1).groups(groups);
    let (y, pull) = vjp(&[x, weight], |x| x[0].cast(dtype).conv(&x[1].cast(dtype), None, &options));
    let all = [pull(&gradient.cast(dtype)), vec![y]].concat();
    mark_step().unwrap();
    all.iter().flat_map(|it| it.to_vec::<f64>().unwrap()).collect()
}

fn assert_as_interpreted(len: usize, groups: usize, dtype: DType) {
    for place in [[0, 0], [0, 1], [1, 0], [1, 1], [2, 0], [2, 1]] {
        for special in [f32::INFINITY, f32::NAN] {
            let compute =
                || format!("{:?}", results(len, groups, dtype, place, special)).replace("-0.0", "0.0");
            assert_eq!(compute(), on_exact_interpreter(compute), "{special} at {place:?} of {len}");
        }
    }
}

#[test]
fn an_infinite_sample_gives_the_gradient_that_it_would_unpadded() {
    with_nan(|_| {
        for len in [9, 8, 7] {
            let mut samples = vec![1f32; len];
            samples[len - 1] = f32::INFINITY;
            let x = Tensor::from_slice(&samples, [1, 1, len]);
            let gradient = grad(&Tensor::ones([1, 1, 3]), |it| x.conv(it, None, &ConvOptions::new()).sum(..));
            let count = (len - 2) as f64;
            assert_close(&gradient, &[count, count, f64::INFINITY], 0.0);
        }
    });
}

#[test]
fn the_border_of_a_depthwise_convolution_is_not_multiplied() {
    on_xla(|_| assert_as_interpreted(7, 2, DType::F32));
}

#[test]
fn the_border_of_a_dense_convolution_is_not_multiplied() {
    on_xla(|_| assert_as_interpreted(7, 1, DType::F32));
}

#[test]
fn lengths_that_change_give_what_exact_ones_do() {
    for groups in [1, 2] {
        with_nan(|runtime| {
            for len in &SIZES[..3] {
                results(*len, groups, DType::F32, [0, 0], 1.0);
            }
            let compiles = runtime.metrics().compiles;
            assert_as_interpreted(SIZES[3], groups, DType::F32);
            assert_eq!(runtime.metrics().compiles, compiles);
        });
    }
}
