//! Pooling, one axis at a time, from strided slices. XLA fuses those well, and their gradient is far faster
//! than its own for windows.

use smallvec::smallvec;

use super::arguments::{IntList, per_axis};
use super::{Ints, Tensor, lit, one_op, require};
use crate::ir::Fingerprint;
use crate::trace;
use crate::types::{Axes, DType, Type};

/// A pooling window. Each option takes one value for all spatial axes, or one for each.
#[derive(Clone, Debug, PartialEq)]
pub struct PoolOptions {
    kernel: IntList,
    stride: IntList,
    padding: IntList,
    dilation: IntList,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: Option<i64>,
}

impl PoolOptions {
    /// Windows of this size that do not overlap.
    pub fn new(kernel: impl Ints) -> PoolOptions {
        let (kernel, stride, padding, dilation) = (kernel.list(), kernel.list(), smallvec![0], smallvec![1]);
        let (ceil_mode, count_include_pad) = (false, true);
        PoolOptions { kernel, stride, padding, dilation, ceil_mode, count_include_pad, divisor: None }
    }

    /// The distance between windows.
    pub fn stride(self, stride: impl Ints) -> PoolOptions {
        PoolOptions { stride: stride.list(), ..self }
    }

    /// Extends the input on both sides, by at most half a window.
    pub fn padding(self, padding: impl Ints) -> PoolOptions {
        PoolOptions { padding: padding.list(), ..self }
    }

    /// The distance between the elements of a window.
    pub fn dilation(self, dilation: impl Ints) -> PoolOptions {
        PoolOptions { dilation: dilation.list(), ..self }
    }

    /// Whether a last window may run over the end. Off by default.
    pub fn ceil_mode(self, ceil_mode: bool) -> PoolOptions {
        PoolOptions { ceil_mode, ..self }
    }

    /// Whether an average counts padding as zeros. On by default.
    pub fn count_include_pad(self, count_include_pad: bool) -> PoolOptions {
        PoolOptions { count_include_pad, ..self }
    }

    /// Makes an average divide by this, instead of by the size of the window.
    pub fn divisor(self, divisor: i64) -> PoolOptions {
        PoolOptions { divisor: Some(divisor), ..self }
    }

    /// The kernel, stride, padding and dilation of each axis.
    #[track_caller]
    pub(super) fn steps(&self, op: &str, spatial: usize) -> Vec<[usize; 4]> {
        let taps = per_axis(op, "the kernel", &self.kernel, spatial, 1);
        let stride = per_axis(op, "the stride", &self.stride, spatial, 1);
        let padding = per_axis(op, "the padding", &self.padding, spatial, 0);
        let dilation = per_axis(op, "the dilation", &self.dilation, spatial, 1);
        (0..spatial).map(|i| [taps[i], stride[i], padding[i], dilation[i]]).collect()
    }

    /// The last axis comes first, so that ties go to the first element in row-major order.
    #[track_caller]
    fn sweeps(&self, op: &str, x: &Tensor, spatial: usize) -> Vec<Sweep> {
        require!(x.rank() >= spatial, [x], "{op}: needs at least {spatial} axes");
        let mut sweeps = Vec::new();
        for (i, [taps, stride, padding, dilation]) in self.steps(op, spatial).into_iter().enumerate().rev() {
            let (axis, reach) = (x.rank() - spatial + i, (taps - 1) * dilation + 1);
            let (size, slack) = (x.shape()[axis], if self.ceil_mode { stride - 1 } else { 0 });
            let (ty, fits) =
                (x.ty(), size > 0 && 2 * padding <= reach && reach <= size + 2 * padding + slack);
            assert!(
                fits,
                "{op}: a window of {reach} with padding {padding} does not suit axis {axis} of {ty}"
            );
            // A window must start within the input or its leading padding.
            let count =
                ((size + 2 * padding + slack - reach) / stride + 1).min((size + padding).div_ceil(stride));
            sweeps.push(Sweep { axis, count, taps, stride, padding, dilation });
        }
        sweeps
    }
}

/// The windows along one axis.
#[derive(Clone, Copy, Hash)]
struct Sweep {
    axis: usize,
    count: usize,
    taps: usize,
    stride: usize,
    padding: usize,
    dilation: usize,
}

/// An associative op, on an earlier and a later element.
type Combine<const N: usize> = fn([Tensor; N], [Tensor; N]) -> [Tensor; N];

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Sweep {
    /// Combines the elements of each window, in order, for several tensors at once. Each is padded with its own number.
    #[track_caller]
    fn fold<const N: usize>(&self, x: [(&Tensor, f64); N], combine: Combine<N>) -> [Tensor; N] {
        let _site = trace::attribute_to_caller();
        let end = (self.count - 1) * self.stride + (self.taps - 1) * self.dilation + 1;
        let high = end.saturating_sub(self.padding + x[0].0.shape()[self.axis]);
        self.fold_padded(&x.map(|(x, fill)| x.padded_with(self.axis, [self.padding, high, 0], fill)), combine)
    }

    /// A wide window is one of half the width over pairs, so the number of ops grows with the logarithm of its width.
    fn fold_padded<const N: usize>(&self, x: &[Tensor; N], combine: Combine<N>) -> [Tensor; N] {
        let Sweep { axis, count, taps, stride, dilation, .. } = *self;
        let tap = |tap: usize| x.each_ref().map(|x| x.sliced(axis, tap * dilation, count, stride));
        if taps < 4 {
            return (1..taps).map(tap).fold(tap(0), combine);
        }
        // Every pair that some window needs starts at a multiple of this.
        let spacing = if count == 1 { 2 * dilation } else { gcd(stride, 2 * dilation) };
        let last = (count - 1) * stride + (taps / 2 - 1) * 2 * dilation;
        let pairs = Sweep { count: last / spacing + 1, taps: 2, stride: spacing, ..*self };
        let halved = Sweep {
            taps: taps / 2,
            stride: stride.div_ceil(spacing),
            dilation: 2 * dilation / spacing,
            ..*self
        };
        let even = halved.fold_padded(&pairs.fold_padded(x, combine), combine);
        if taps % 2 == 0 { even } else { combine(even, tap(taps - 1)) }
    }

    #[track_caller]
    fn max(&self, x: &Tensor) -> Tensor {
        if self.padding == 0 {
            let [peaks] =
                self.fold([(x, f64::NEG_INFINITY)], |[best], [tap]| [tap.beats(&best).if_else(tap, best)]);
            return peaks;
        }
        // The leading padding would win a tie at `-inf`, and take the gradient.
        let mut line = vec![1; x.rank()];
        line[self.axis] = x.shape()[self.axis];
        let is_inside = Tensor::constant(1.0, Type::new(DType::Bool, &line));
        let [peaks, _] =
            self.fold([(x, f64::NEG_INFINITY), (&is_inside, 0.0)], |[best, was_inside], [tap, is_inside]| {
                [(tap.beats(&best) | !&was_inside).if_else(tap, best), was_inside | is_inside]
            });
        peaks
    }

    #[track_caller]
    fn sum(&self, x: &Tensor) -> Tensor {
        let tiles = self.padding == 0 && self.dilation == 1 && self.count * self.taps == x.shape()[self.axis];
        if tiles && (self.stride == self.taps || self.count == 1) {
            return x
                .with_axes_resized(self.axis..self.axis + 1, &[self.count, self.taps])
                .summed([self.axis + 1].into());
        }
        let [sum] = self.fold([(x, 0.0)], |[a], [b]| [a + b]);
        sum
    }

    /// How many elements each window averages, as a vector.
    #[track_caller]
    fn sizes(&self, x: &Tensor, include_padding: bool) -> Tensor {
        let size = x.shape()[self.axis];
        let (len, padding) =
            if include_padding { (size + 2 * self.padding, 0) } else { (size, self.padding) };
        Sweep { axis: 0, padding, ..*self }.sum(&Tensor::constant(1.0, Type::new(x.dtype(), &[len])))
    }
}

/// Pooling, over the last one or two axes.
impl Tensor {
    /// The greatest element of each window. Its gradient goes to the first of equal ones.
    #[track_caller]
    pub fn max_pool1d(&self, options: &PoolOptions) -> Tensor {
        self.max_pool(&options.sweeps("max_pool1d", self, 1))
    }

    /// As [`max_pool1d`](Tensor::max_pool1d), over two axes.
    #[track_caller]
    pub fn max_pool2d(&self, options: &PoolOptions) -> Tensor {
        self.max_pool(&options.sweeps("max_pool2d", self, 2))
    }

    /// As [`max_pool2d`](Tensor::max_pool2d), and also each maximum's `i64` position in its flattened plane.
    #[track_caller]
    pub fn max_pool2d_with_indices(&self, options: &PoolOptions) -> (Tensor, Tensor) {
        let sweeps = options.sweeps("max_pool2d", self, 2);
        let plane = &self.shape()[self.rank() - 2..];
        let mut positions = Tensor::arange(plane[0] * plane[1]).reshaped(plane).broadcast_to(self.shape());
        let mut x = self.widened();
        for sweep in sweeps {
            [x, positions] =
                sweep.fold([(&x, f64::NEG_INFINITY), (&positions, -1.0)], |[best, place], [tap, at]| {
                    let wins = tap.beats(&best) | place.lt(lit(0));
                    [wins.if_else(tap, best), wins.if_else(at, place)]
                });
        }
        (x.cast(self.dtype()), positions)
    }

    #[track_caller]
    fn max_pool(&self, sweeps: &[Sweep]) -> Tensor {
        one_op!((Fingerprint::of(&sweeps)), [input = self], [], {
            // Overlapping windows add up gradients.
            let mut x = input.widened();
            for sweep in sweeps {
                x = sweep.max(&x);
            }
            x.cast(input.dtype())
        })
    }

    #[track_caller]
    fn beats(&self, best: &Tensor) -> Tensor {
        self.gt(best) | self.isnan()
    }

    /// The mean of each window.
    #[track_caller]
    pub fn avg_pool1d(&self, options: &PoolOptions) -> Tensor {
        self.avg_pool("avg_pool1d", 1, options)
    }

    /// As [`avg_pool1d`](Tensor::avg_pool1d), over two axes.
    #[track_caller]
    pub fn avg_pool2d(&self, options: &PoolOptions) -> Tensor {
        self.avg_pool("avg_pool2d", 2, options)
    }

    #[track_caller]
    fn avg_pool(&self, op: &str, spatial: usize, options: &PoolOptions) -> Tensor {
        self.require_float(op);
        assert!(options.divisor != Some(0), "{op}: the divisor must not be 0");
        let mut x = self.widened();
        for sweep in options.sweeps(op, self, spatial) {
            let sizes = sweep.sizes(&x, options.count_include_pad);
            x = sweep.sum(&x);
            if options.divisor.is_none() {
                x /= sizes.spread(Axes::from([sweep.axis]).complement(x.rank()), x.shape());
            }
        }
        (x / lit(options.divisor.unwrap_or(1) as f64)).cast(self.dtype())
    }

    /// Averages over windows chosen so that the last two axes get the sizes `output`.
    #[track_caller]
    pub fn adaptive_avg_pool2d(&self, output: impl Ints) -> Tensor {
        self.adaptive_avg_pool("adaptive_avg_pool2d", 2, output)
    }

    /// As [`adaptive_avg_pool2d`](Tensor::adaptive_avg_pool2d), for the last axis.
    #[track_caller]
    pub fn adaptive_avg_pool1d(&self, output: usize) -> Tensor {
        self.adaptive_avg_pool("adaptive_avg_pool1d", 1, output)
    }

    #[track_caller]
    fn adaptive_avg_pool(&self, op: &str, axes: usize, output: impl Ints) -> Tensor {
        self.require_float(op);
        require!(self.rank() >= axes, [self], "{op}: needs at least {axes} axes");
        let mut x = self.widened();
        for (axis, count) in
            (self.rank() - axes..).zip(per_axis(op, "the output size", &output.list(), axes, 0))
        {
            let size = x.shape()[axis];
            if count > 0 && size.is_multiple_of(count) {
                x = x.with_axes_resized(axis..axis + 1, &[count, size / count]).averaged([axis + 1].into());
                continue;
            }
            // Window i covers from floor(i * size / count) up to ceil((i + 1) * size / count).
            let (count_lit, size_lit) = (lit(count as f64), lit(size as f64));
            let shape = [count, size.div_ceil(count.max(1)) + 1];
            let scaled = Tensor::iota(0, &shape) * size_lit;
            let positions = scaled.floor_div(count_lit) + Tensor::iota(1, &shape);
            let is_inside = (&positions * count_lit).lt(scaled + size_lit);
            let windows = x.movedim(axis, -1).gathered(x.rank() - 1, 0, &positions);
            x = (is_inside.if_else(windows, lit(0)).sum(-1) / is_inside.cast(DType::I64).sum(-1))
                .movedim(-1, axis);
        }
        x.cast(self.dtype())
    }
}
