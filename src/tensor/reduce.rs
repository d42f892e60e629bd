//! Reductions.

use super::Kernel;
use super::operand::Value;
use super::{Autocast, ReduceAxes, Tensor, composite, lit, one_op};
use crate::backend::cpu::kernels;
use crate::ir::{Op, Reduction};
use crate::target::kernel;
use crate::types::{Axes, DType, Number, Shape};

/// Reductions. Each takes an axis, several, or `..` for all; wrap them in [`Keep`](super::Keep) to leave them
/// with size 1. Half-precision floats accumulate in `f32`, and integers and `bool`s in 64 bits.
impl Tensor {
    /// The sum. That of no elements is 0.
    #[track_caller]
    pub fn sum(&self, axes: impl ReduceAxes) -> Tensor {
        let (axes, keep) = self.reduced_axes("sum", &axes);
        one_op!((axes, keep), [x = self], [], {
            let x = Autocast::F32.apply(x);
            x.finish(x.accumulator().reduced(Reduction::Sum, axes), axes, keep)
        })
    }

    /// The mean. That of no elements is NaN.
    #[track_caller]
    pub fn mean(&self, axes: impl ReduceAxes) -> Tensor {
        let (axes, keep) = self.reduced_axes("mean", &axes);
        one_op!((axes, keep), [x = self], [], x.finish(x.to_float().widened().averaged(axes), axes, keep))
    }

    /// The product. That of no elements is 1.
    #[track_caller]
    pub fn prod(&self, axes: impl ReduceAxes) -> Tensor {
        if let Some([x]) = Autocast::F32.cast([self]) {
            return x.prod(axes);
        }
        let (axes, keep) = self.reduced_axes("prod", &axes);
        // A tree of multiplications has exact gradients of every order, also at zeros. Pairing neighbours
        // keeps the factors in order, so large and small ones that alternate cancel before they overflow.
        let mut factors = self.accumulator().with_axes_last(axes);
        let last = factors.rank() - 1;
        while factors.shape()[last] != 1 {
            let half = factors.shape()[last].div_ceil(2).max(1);
            let even = factors.padded_with(last, [0, 2 * half - factors.shape()[last], 0], 1.0);
            factors = even.sliced(last, 0, half, 2) * even.sliced(last, 1, half, 2);
        }
        self.finish(factors.with_axes_resized(last..last + 1, &[]), axes, keep)
    }

    /// The greatest element, or NaN if there is one: PyTorch's `amax`. Ties share the gradient.
    #[track_caller]
    pub fn max(&self, axes: impl ReduceAxes) -> Tensor {
        let (axes, keep) = self.nonempty_axes("max", &axes);
        self.finish(self.reduced(Reduction::Max, axes), axes, keep)
    }

    /// The least element, or NaN if there is one: PyTorch's `amin`. Ties share the gradient.
    #[track_caller]
    pub fn min(&self, axes: impl ReduceAxes) -> Tensor {
        let (axes, keep) = self.nonempty_axes("min", &axes);
        self.finish(self.reduced(Reduction::Min, axes), axes, keep)
    }

    /// The `i64` position of the first greatest element, or of the first NaN. Over several axes, it counts
    /// through them in row-major order.
    #[track_caller]
    pub fn argmax(&self, axes: impl ReduceAxes) -> Tensor {
        self.position_of_extreme("argmax", Reduction::Max, &axes)
    }

    /// As [`argmax`](Tensor::argmax), for the least element.
    #[track_caller]
    pub fn argmin(&self, axes: impl ReduceAxes) -> Tensor {
        self.position_of_extreme("argmin", Reduction::Min, &axes)
    }

    #[track_caller]
    fn position_of_extreme(&self, op: &str, kind: Reduction, axes: &impl ReduceAxes) -> Tensor {
        let (axes, keep) = self.nonempty_axes(op, axes);
        let (x, axis) = match axes.len() {
            1 => (self.detach(), axes.at(0)),
            count => (self.detach().with_axes_last(axes), self.rank() - count),
        };
        let positions = composite!(op, (kind, axis), [x], {
            if kind == Reduction::Max && axis + 1 == x.rank() {
                ARGMAX.call(&[x]).remove(0)
            } else {
                x.first_extreme(kind, axis)
            }
        });
        self.finish(positions, axes, keep)
    }

    fn first_extreme(&self, kind: Reduction, axis: usize) -> Tensor {
        let along = Axes::from([axis]);
        let none = Value::Constant(Number::Int(i64::MAX.into()), DType::I64);
        let is_extreme = self.eq(self.reduced(kind, along).spread(along, self.shape())) | self.isnan();
        is_extreme.if_else(Tensor::iota(axis, self.shape()), none).reduced(Reduction::Min, along)
    }

    /// Whether every element is nonzero.
    #[track_caller]
    pub fn all(&self, axes: impl ReduceAxes) -> Tensor {
        let (axes, keep) = self.reduced_axes("all", &axes);
        self.finish(self.cast(DType::Bool).reduced(Reduction::Min, axes), axes, keep)
    }

    /// Whether some element is nonzero.
    #[track_caller]
    pub fn any(&self, axes: impl ReduceAxes) -> Tensor {
        let (axes, keep) = self.reduced_axes("any", &axes);
        self.finish(self.cast(DType::Bool).reduced(Reduction::Max, axes), axes, keep)
    }

    /// The Euclidean norm. Where it is 0, so is its gradient, and its second derivative is NaN.
    #[track_caller]
    pub fn norm(&self, axes: impl ReduceAxes) -> Tensor {
        if let Some([x]) = Autocast::F32.cast([self]) {
            return x.norm(axes);
        }
        let (axes, keep) = self.reduced_axes("norm", &axes);
        let lengths = composite!("norm", (axes), [x = self.to_float().widened()], {
            let factor = x.detach().square().reduced(Reduction::Sum, axes).rescaling();
            let scaled = x * factor.spread(axes, x.shape());
            let lengths = scaled.square().reduced(Reduction::Sum, axes).sqrt() / factor;
            let input = x.clone();
            lengths.with_grad([x], move |grad, lengths| {
                let spread = |it: &Tensor| it.spread(axes, input.shape());
                let is_zero = lengths.eq(lit(0));
                let direction = &input / spread(&is_zero.if_else(lit(f64::INFINITY), lengths));
                [(direction * spread(grad)).at_apex(&input, &spread(&is_zero))]
            })
        });
        self.finish(lengths, axes, keep)
    }

    /// `log(sum(exp(x)))`, without overflow.
    #[track_caller]
    pub fn logsumexp(&self, axes: impl ReduceAxes) -> Tensor {
        if let Some([x]) = Autocast::F32.cast([self]) {
            return x.logsumexp(axes);
        }
        let (axes, keep) = self.reduced_axes("logsumexp", &axes);
        let x = self.to_float().widened();
        let peak = x.detach().reduced(Reduction::Max, axes);
        let greatest = if x.dtype() == DType::F64 { f64::MAX } else { f32::MAX.into() };
        let shift = peak.minimum(lit(greatest)).maximum(lit(-greatest));
        let total = (&x - shift.spread(axes, x.shape())).exp().reduced(Reduction::Sum, axes);
        self.finish(total.log() + shift, axes, keep)
    }

    /// This gradient of a length of `x`, whose own derivative is NaN where the length `is_zero`. Taking it for 0 there would
    /// give the square of a length no curvature.
    pub(crate) fn at_apex(&self, x: &Tensor, is_zero: &Tensor) -> Tensor {
        let steepness = is_zero.if_else(x.filled(f64::NAN), lit(0));
        self.with_grad([self, x], move |grad, _| [grad.clone(), grad * &steepness])
    }

    /// For sums of squares, a power of 2 by which to multiply their terms so that the sums are far from overflowing, and from
    /// vanishing. It is 1 for all but extreme values.
    #[track_caller]
    fn rescaling(&self) -> Tensor {
        composite!("rescaling", (), [squares = self], {
            let [ceiling, floor, lowering, lift] = match squares.dtype() {
                DType::F64 => [1016, -900, -560, 600],
                _ => [120, -80, -80, 90],
            }
            .map(|exponent| lit(2f64.powi(exponent)));
            let factor = squares.gt(ceiling).if_else(lowering, squares.filled(1.0));
            squares.lt(floor).if_else(lift, factor)
        })
    }

    #[track_caller]
    pub(super) fn reduced_axes(&self, op: &str, axes: &impl ReduceAxes) -> (Axes, bool) {
        match axes.axes() {
            (Some(listed), keep) => (self.axis_set(op, &listed), keep),
            (None, keep) => (Axes::all(self.rank()), keep),
        }
    }

    #[track_caller]
    pub(super) fn nonempty_axes(&self, op: &str, axes: &impl ReduceAxes) -> (Axes, bool) {
        let (axes, keep) = self.reduced_axes(op, axes);
        assert!(self.count(axes) > 0.0, "{op}: axes {axes:?} of {} have no element to choose", self.ty());
        (axes, keep)
    }

    pub(crate) fn count(&self, axes: Axes) -> f64 {
        axes.sizes(self.shape()).iter().product::<usize>() as f64
    }

    #[track_caller]
    pub(super) fn accumulator(&self) -> Tensor {
        if self.dtype().is_float() || self.dtype() == DType::U64 {
            self.widened()
        } else {
            self.cast(DType::I64)
        }
    }

    /// Merges `axes` into one new last axis.
    #[track_caller]
    pub(super) fn with_axes_last(&self, axes: Axes) -> Tensor {
        let others = axes.complement(self.rank());
        self.transposed(others.then(axes))
            .with_axes_resized(others.len()..self.rank(), &[self.count(axes) as usize])
    }

    /// Gives a reduction of this tensor its precision back, and its axes if they are kept.
    #[track_caller]
    pub(super) fn finish(&self, reduced: Tensor, axes: Axes, keep: bool) -> Tensor {
        let both_float = self.dtype().is_float() && reduced.dtype().is_float();
        let reduced = if both_float { reduced.cast(self.dtype()) } else { reduced };
        if !keep {
            return reduced;
        }
        let mut shape = Shape::from_slice(self.shape());
        axes.iter().for_each(|axis| shape[axis] = 1);
        reduced.reshaped(&shape)
    }

    #[track_caller]
    pub(crate) fn reduced(&self, kind: Reduction, axes: Axes) -> Tensor {
        if axes.is_empty() { self.clone() } else { Tensor::apply(Op::Reduce(kind, axes), &[self]) }
    }

    /// The sum in this tensor's dtype, accumulated in at least `f32`.
    #[track_caller]
    pub(crate) fn summed(&self, axes: Axes) -> Tensor {
        if axes.is_empty() {
            self.clone()
        } else {
            self.widened().reduced(Reduction::Sum, axes).cast(self.dtype())
        }
    }

    #[track_caller]
    pub(crate) fn averaged(&self, axes: Axes) -> Tensor {
        self.reduced(Reduction::Sum, axes) / lit(self.count(axes))
    }
}

/// Along the last axis.
static ARGMAX: Kernel =
    Kernel::with_body("argmax", |x| vec![x[0].first_extreme(Reduction::Max, x[0].rank() - 1)])
        .rows(1, 1)
        .only_if(|x| x[0].dtype == DType::F32 && x[0].numel() >= kernel::MIN_ELEMENTS)
        .cpu(|x, y| {
            kernels::argmax(x[0].as_slice(), y[0].as_mut_slice());
            Ok(())
        });
