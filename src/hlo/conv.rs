//! Convolution, in forms that avoid faults of XLA. Each form is right on any platform.

use super::builder::{Builder, Value};
use super::proto::{self, int64s};
use super::sum;
use crate::ir::{Conv, Window};
use crate::types::{DType, Number, Type};

pub fn lower(b: &mut Builder, conv: &Conv, x: &[Value], types: &[&Type], ty: &Type) -> Value {
    if conv.groups > 1 && ty.dtype == DType::F64 {
        by_group(b, conv, x, types, ty)
    } else {
        emit(b, conv, x, [types[0], types[1]], ty)
    }
}

/// For `f64`, XLA pads the groups' kernels with zeros into one, which spreads a NaN from one group to all.
fn by_group(b: &mut Builder, conv: &Conv, x: &[Value], types: &[&Type], ty: &Type) -> Value {
    let (last, single) = (ty.rank() - 1, Conv { groups: 1, ..conv.clone() });
    let [image, kernel, result] =
        [types[0], types[1], ty].map(|ty| ty.with_size(last, ty.shape[last] / conv.groups));
    let group = |index: usize| {
        let parts =
            [(x[0], &image), (x[1], &kernel)].map(|(x, ty)| b.slice(x, last, index * ty.shape[last], 1, ty));
        emit(b, &single, &parts, [&image, &kernel], &result)
    };
    let groups: Vec<Value> = (0..conv.groups).map(group).collect();
    b.emit_along("concatenate", ty, &groups, [last].into())
}

/// XLA can read outside the image when a window has negative padding, and it folds a negative pad back into the
/// window. So a slice does the cropping.
fn crop(b: &mut Builder, mut image: Value, mut ty: Type, conv: &Conv) -> (Value, Type, Vec<Window>) {
    let mut windows = conv.windows.clone();
    for (axis, window) in (1..).zip(&mut windows).filter(|(_, window)| window.low.min(window.high) < 0) {
        let [low, high] = [window.low, window.high].map(|padding| padding.max(0) as usize);
        let [start, end] = [window.low, window.high].map(|padding| (-padding).max(0) as usize);
        let padded = (ty.shape[axis] - 1) * window.input_dilation + 1 + low + high;
        let zero = b.constant(Number::Int(0), &Type::scalar(ty.dtype));
        let amounts = [low, high, window.input_dilation - 1];
        image = b.pad([image, zero], axis, amounts, &ty.with_size(axis, padded));
        ty = ty.with_size(axis, padded - start - end);
        image = b.slice(image, axis, start, 1, &ty);
        *window = Window { low: 0, high: 0, input_dilation: 1, ..*window };
    }
    (image, ty, windows)
}

fn emit(b: &mut Builder, conv: &Conv, x: &[Value], [image, kernel]: [&Type; 2], ty: &Type) -> Value {
    let spatial = conv.windows.len();
    let (image, cropped, mut windows) = crop(b, x[0], image.clone(), conv);
    let x = &[image, x[1]];
    // XLA's simplifier takes such a window for one that it made itself, and keeps its size when it swaps the operands.
    // That aborts, or gives other numbers. Padding for one more position tells them apart.
    let is_mistaken = |(window, &taps): (&Window, &usize)| {
        let Window { stride, low, high, input_dilation, kernel_dilation } = *window;
        [low, high] == [0; 2] && [kernel_dilation, input_dilation, stride + 1] == [1, taps, taps]
    };
    if let Some(axis) = windows.iter().zip(&kernel.shape).position(is_mistaken) {
        windows[axis].high = windows[axis].stride as i64;
        let longer = ty.with_size(axis + 1, ty.shape[axis + 1] + 1);
        let conv = Conv { windows, ..*conv };
        let result = emit(b, &conv, x, [&cropped, kernel], &longer);
        return b.slice(result, axis + 1, 0, 1, ty);
    }
    let dimensions = windows.iter().zip(&kernel.shape).map(|(window, &taps)| proto::WindowDimension {
        size: taps as i64,
        stride: window.stride as i64,
        padding_low: window.low,
        padding_high: window.high,
        window_dilation: window.kernel_dilation as i64,
        base_dilation: window.input_dilation as i64,
    });
    let last = spatial as i64 + 1;
    let precision = proto::Precision::of(sum::precision(b, conv.numerics, kernel.dtype));
    b.emit_with("convolution", ty, x, |convolution| {
        convolution.window = Some(proto::Window { dimensions: dimensions.collect() });
        convolution.feature_group_count = conv.groups as i64;
        convolution.batch_group_count = 1;
        convolution.precision_config = Some(precision);
        convolution.convolution_dimension_numbers = Some(Box::new(proto::ConvolutionDimensions {
            input_batch: 0,
            input_spatial: int64s(1..=spatial),
            input_feature: last,
            kernel_spatial: int64s(0..spatial),
            kernel_input_feature: last - 1,
            kernel_output_feature: last,
            output_batch: 0,
            output_spatial: int64s(1..=spatial),
            output_feature: last,
        }));
    })
}
