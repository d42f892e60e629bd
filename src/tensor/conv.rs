//! Convolutions in PyTorch's layout. The primitive keeps channels last, as XLA prefers.

use smallvec::smallvec;

use super::arguments::{IntList, per_axis};
use super::{Autocast, Ints, Tensor, require};
use crate::ir::{Conv, Numerics, Op, Window};
use crate::types::Shape;

/// How a kernel moves over its input. Each option takes one value for all spatial axes, or one for each.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct ConvOptions {
    stride: IntList,
    /// `None` keeps the size.
    padding: Option<IntList>,
    dilation: IntList,
    output_padding: IntList,
    pub(crate) groups: usize,
}

impl Default for ConvOptions {
    fn default() -> ConvOptions {
        let (stride, dilation) = (smallvec![1], smallvec![1]);
        ConvOptions { stride, padding: Some(smallvec![0]), dilation, output_padding: smallvec![0], groups: 1 }
    }
}

impl ConvOptions {
    /// Stride 1, no padding, no dilation and one group.
    pub fn new() -> ConvOptions {
        ConvOptions::default()
    }

    /// The distance between the kernel's positions.
    pub fn stride(self, stride: impl Ints) -> ConvOptions {
        ConvOptions { stride: stride.list(), ..self }
    }

    /// Zeros on both sides of the input.
    pub fn padding(self, padding: impl Ints) -> ConvOptions {
        ConvOptions { padding: Some(padding.list()), ..self }
    }

    /// Pads so that the output has the input's size. The stride must be 1.
    pub fn same_padding(self) -> ConvOptions {
        ConvOptions { padding: None, ..self }
    }

    /// The distance between the kernel's taps.
    pub fn dilation(self, dilation: impl Ints) -> ConvOptions {
        ConvOptions { dilation: dilation.list(), ..self }
    }

    /// Splits the channels into independent groups.
    pub fn groups(self, groups: usize) -> ConvOptions {
        ConvOptions { groups, ..self }
    }

    /// For a transposed convolution, extra size at the end of each axis.
    pub fn output_padding(self, output_padding: impl Ints) -> ConvOptions {
        ConvOptions { output_padding: output_padding.list(), ..self }
    }

    #[track_caller]
    fn windows(&self, op: &str, taps: &[usize], transposed: bool) -> Vec<Window> {
        let stride = per_axis(op, "the stride", &self.stride, taps.len(), 1);
        let dilation = per_axis(op, "the dilation", &self.dilation, taps.len(), 1);
        let padding = per_axis(op, "the padding", self.padding.as_deref().unwrap_or(&[0]), taps.len(), 0);
        let extra = per_axis(op, "the output padding", &self.output_padding, taps.len(), 0);
        let is_plain = !transposed && stride.iter().all(|&stride| stride == 1);
        assert!(self.padding.is_some() || is_plain, "{op}: same padding needs stride 1 and no transposition");
        let is_small =
            |axis: usize| extra[axis] < if transposed { stride[axis].max(dilation[axis]) } else { 1 };
        assert!(
            (0..taps.len()).all(is_small),
            "{op}: output padding {extra:?} must be below a transposed stride or dilation"
        );
        let window = |axis: usize| {
            let reach = (dilation[axis] as i64).saturating_mul(taps[axis] as i64 - 1);
            let (padding, kernel_dilation) = (padding[axis] as i64, dilation[axis]);
            if transposed {
                let (low, high) = (reach - padding, (reach - padding).saturating_add(extra[axis] as i64));
                return Window { stride: 1, low, high, input_dilation: stride[axis], kernel_dilation };
            }
            let (low, high) =
                if self.padding.is_some() { (padding, padding) } else { (reach / 2, reach - reach / 2) };
            Window { stride: stride[axis], low, high, input_dilation: 1, kernel_dilation }
        };
        (0..taps.len()).map(window).collect()
    }
}

/// Convolutions over one to three spatial axes, as many as the weight has. The input is
/// `[batch, channels, spatial..]`, or that without the batch.
impl Tensor {
    /// PyTorch's `conv1d`, `conv2d` and `conv3d`. The weight is `[out, in / groups, kernel..]`.
    #[track_caller]
    pub fn conv(&self, weight: &Tensor, bias: Option<&Tensor>, options: &ConvOptions) -> Tensor {
        self.convolve("conv", weight, bias, options, false)
    }

    /// PyTorch's `conv_transpose1d`, `2d` and `3d`. The weight is `[in, out / groups, kernel..]`.
    #[track_caller]
    pub fn conv_transpose(&self, weight: &Tensor, bias: Option<&Tensor>, options: &ConvOptions) -> Tensor {
        self.convolve("conv_transpose", weight, bias, options, true)
    }

    #[track_caller]
    fn convolve(
        &self,
        op: &str,
        weight: &Tensor,
        bias: Option<&Tensor>,
        options: &ConvOptions,
        transposed: bool,
    ) -> Tensor {
        if let Some([x, weight]) = Autocast::Half.cast([self, weight]) {
            return x.convolve(op, &weight, bias, options, transposed);
        }
        let (input, kernel, groups) = (self.ty(), weight.ty(), options.groups);
        let fits =
            (3..=5).contains(&kernel.rank()) && (kernel.rank() - 1..=kernel.rank()).contains(&input.rank());
        require!(
            fits,
            [self, weight],
            "{op}: the input and the weight must have the same 1 to 3 spatial axes"
        );
        let dtypes_fit = input.dtype == kernel.dtype && input.dtype.is_float();
        require!(dtypes_fit, [self, weight], "{op}: the input and the weight must have one float dtype");
        let x = if input.rank() < kernel.rank() { self.unsqueeze(0) } else { self.clone() };
        let channels = if transposed { Some(kernel.shape[0]) } else { kernel.shape[1].checked_mul(groups) };
        let fits = groups > 0 && kernel.shape[0] % groups == 0 && channels == Some(x.shape()[1]);
        require!(fits, [self, weight], "{op}: the channels must match the weight's in {groups} groups");
        let windows = options.windows(op, &kernel.shape[2..], transposed);
        let fits = |(axis, window): (usize, &Window)| {
            window.positions(x.shape()[axis + 2], kernel.shape[axis + 2]).is_ok()
        };
        let fits = windows.iter().enumerate().all(fits);
        require!(fits, [self, weight], "{op}: the kernel must fit in the padded input");
        let taps_first = weight.transposed((2..kernel.rank()).chain([1, 0]).collect());
        let taps_first = if transposed { taps_first.transposed_kernel(groups) } else { taps_first };
        if let Some(bias) = bias {
            assert!(
                bias.shape() == [taps_first.size(-1)],
                "{op}: the bias needs one value for each output channel, got {} and {kernel}",
                bias.ty()
            );
        }
        let conv = Conv { windows, groups, numerics: Numerics::default() };
        let y = x.movedim(1, -1).biased_product(Op::Conv(conv), &taps_first, bias);
        let y = y.movedim(-1, 1);
        if input.rank() < kernel.rank() { y.squeeze(0) } else { y }
    }

    /// From a primitive's kernel, that of its adjoint: mirrored, with inputs and outputs swapped in each group.
    #[track_caller]
    pub(crate) fn transposed_kernel(&self, groups: usize) -> Tensor {
        let spatial = self.rank() - 2;
        let (inputs, outputs) = (self.shape()[spatial], self.shape()[spatial + 1] / groups);
        let mirrored = self.flip(&(0..spatial).collect::<Shape>()[..]);
        if groups == 1 {
            return mirrored.t();
        }
        let swapped =
            mirrored.with_axes_resized(spatial + 1..spatial + 2, &[groups, outputs]).transpose(-3, -1);
        swapped.with_axes_resized(spatial + 1..spatial + 3, &[groups * inputs])
    }
}
