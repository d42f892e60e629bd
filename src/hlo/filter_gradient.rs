//! The gradient of a grouped convolution by its filter, as cuDNN's kernel for that.
//!
//! The gradient is itself a convolution, whose kernel is as large as the image. XLA recognises it only without groups. With them, it
//! asks cuDNN for a forward pass of that shape, which has no code for the tensor cores.

use serde_json::json;

use super::builder::{Builder, Value};
use super::proto::{self, Shape, int64s};
use super::sum;
use crate::ir::{Conv, Window, dilated};
use crate::target::kernel::FILTER_GRADIENT;
use crate::types::{Axes, DType, Type};

/// `None` if the convolution is not such a gradient, or cuDNN cannot take it.
pub fn lower(b: &mut Builder, conv: &Conv, x: &[Value], types: &[&Type], ty: &Type) -> Option<Value> {
    let [image, gradient] = [types[0], types[1]];
    let spatial = conv.windows.len();
    let positions = &gradient.shape[..spatial];
    let taps = &ty.shape[1..=spatial];
    let is_supported = match ty.dtype {
        DType::BF16 => b.target.capability >= Some([8, 0]),
        dtype => matches!(dtype, DType::F16 | DType::F32),
    };
    if !(b.target.offers(FILTER_GRADIENT) && is_supported && image.dtype == ty.dtype)
        || conv.groups == 1
        || !(1..=3).contains(&spatial)
        || positions.iter().product::<usize>() <= taps.iter().product()
    {
        return None;
    }
    let window =
        |axis: usize| forward_window(&conv.windows[axis], image.shape[axis + 1], taps[axis], positions[axis]);
    let dimensions = (0..spatial).map(window).collect::<Option<_>>()?;

    // The image has a group's channels as its batch, and the batch within each group's channels.
    let last = spatial + 1;
    let batch = gradient.shape[spatial];
    let split = Type::new(ty.dtype, &[&image.shape[..last], &[conv.groups, batch]].concat());
    let order: Axes = [last + 1].into_iter().chain(1..=last).chain([0]).collect();
    let original = image.with_size(0, batch).with_size(last, conv.groups * image.shape[0]);
    let image = b.emit("reshape", &split, &[x[0]]);
    let image = b.transpose(image, &split, order);
    let image = b.emit("reshape", &original, &[image]);

    let precision = proto::Precision::of(sum::precision(b, conv.numerics, ty.dtype));
    // XLA gives the workspace its size.
    let shape = Shape::tuple(vec![Shape::array(ty), Shape::array(&Type::new(DType::U8, &[0]))]);
    let results = b.emit_shaped("custom-call", shape, &[image, x[1]], |call| {
        call.custom_call_target = FILTER_GRADIENT.into();
        call.backend_config =
            json!({ "cudnn_conv_backend_config": { "conv_result_scale": 1 } }).to_string().into();
        call.window = Some(proto::Window { dimensions });
        call.feature_group_count = conv.groups as i64;
        call.precision_config = Some(precision);
        // They name the axes as the forward pass sees them.
        call.convolution_dimension_numbers = Some(Box::new(proto::ConvolutionDimensions {
            input_batch: 0,
            input_spatial: int64s(1..=spatial),
            input_feature: last as i64,
            kernel_input_feature: 0,
            kernel_spatial: int64s(1..=spatial),
            kernel_output_feature: last as i64,
            output_spatial: int64s(0..spatial),
            output_batch: spatial as i64,
            output_feature: last as i64,
        }));
    });
    Some(b.element(results, 0))
}

/// That of the forward pass, along an axis of `size` elements. `None` unless it pads both ends alike, as cuDNN does.
fn forward_window(
    window: &Window,
    size: usize,
    taps: usize,
    positions: usize,
) -> Option<proto::WindowDimension> {
    let padding = usize::try_from(window.low).ok()?;
    let room = (size + 2 * padding).checked_sub(dilated(taps, window.stride))?;
    (window.input_dilation == 1 && room / window.kernel_dilation + 1 == positions).then_some(
        proto::WindowDimension {
            size: taps as i64,
            stride: window.kernel_dilation as i64,
            padding_low: window.low,
            padding_high: window.low,
            window_dilation: window.stride as i64,
            base_dilation: 1,
        },
    )
}
