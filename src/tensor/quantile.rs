//! Order statistics, and searching what is sorted.

use super::operand::{Value, common_type};
use super::{Int, Operand, Order, ReduceAxes, Tensor, lit, require};
use crate::ir::Requirement;
use crate::types::{DType, Type};

/// Where [`Tensor::searchsorted`] puts a value among equal ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// Before them.
    Left,
    /// After them.
    Right,
}

/// What [`Tensor::quantile_with`] gives for a rank that lies between two elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QuantileMethod {
    /// The point as far between them.
    Linear,
    /// The lesser.
    Lower,
    /// The greater.
    Higher,
    /// The nearer, or the one of even rank.
    Nearest,
    /// Their mean.
    Midpoint,
}

/// Up to this many elements, an `f32` fraction gives its rank in `f32`, where 0.1 of 10 is exactly 1.
const MAX_F32_RANKS: usize = 1 << 16;

/// The point at `weight`, from 0 up to 1, of the way from `below` to `above`.
#[track_caller]
fn between(below: &Tensor, above: &Tensor, weight: &Tensor) -> Tensor {
    let gap = above - below;
    let rest = -weight + lit(1);
    let from_below = below + &gap * weight;
    let from_nearer = weight.lt(lit(0.5)).if_else(&from_below, above - &gap * &rest);
    // An end is infinite, or the ends are too far apart to subtract.
    let blend = weight.eq(lit(0)).if_else(below, below * rest + above * weight);
    gap.isfinite().if_else(from_nearer, blend).with_grad_of(&from_below)
}

/// Order statistics.
impl Tensor {
    /// The middle element along `axis`, and its `i64` position. Of two it is the lesser, and a NaN comes before either.
    #[track_caller]
    pub fn median(&self, axis: impl Int) -> (Tensor, Tensor) {
        let (x, axis) = self.with_axis("median", axis);
        require!(x.shape()[axis] > 0, [self], "median: axis {axis} has no element to choose");
        let (rows, last) = (x.movedim(axis, -1), x.rank() - 1);
        let middle =
            rows.argsort(last, Order::Ascending).window(last, (rows.size(-1) - 1) / 2, 1).squeeze(-1);
        let is_nan = rows.isnan();
        let positions = is_nan.any(-1).if_else(is_nan.cast(DType::U8).argmax(-1), middle);
        (rows.gathered(last, last, &positions), positions)
    }

    /// The value below which the fraction `q` of the elements lie, by linear interpolation, or NaN if one of them is. A vector
    /// `q` adds a first axis. Out of `[0, 1]`, a number panics and a tensor is an [`Error::Data`](crate::Error::Data).
    #[track_caller]
    pub fn quantile(&self, q: impl Operand, axes: impl ReduceAxes) -> Tensor {
        self.quantile_with(q, axes, QuantileMethod::Linear)
    }

    /// As [`quantile`](Tensor::quantile), with another way to read between elements.
    #[track_caller]
    pub fn quantile_with(&self, q: impl Operand, axes: impl ReduceAxes, method: QuantileMethod) -> Tensor {
        self.require_float("quantile");
        let (axes, keep) = self.nonempty_axes("quantile", &axes);
        let rows = self.widened().with_axes_last(axes);
        // A rank must keep its fraction, however many elements there are.
        let q = match q.value() {
            Value::Tensor(q) => {
                let q = q.to_float().checked("quantile", Requirement::Probability);
                if rows.size(-1) <= MAX_F32_RANKS { q.widened() } else { q.cast(DType::F64) }
            }
            Value::Data(q, _) if !(0.0..=1.0).contains(&q.as_f64()) => {
                panic!("quantile: q must be from 0 to 1, got {}", q.as_f64())
            }
            number => number.to_type("quantile", &Type::scalar(DType::F64)).into_owned(),
        };
        require!(q.rank() <= 1, [q], "quantile: q must be a number or a vector");
        let (last, (sorted, _)) = (rows.rank() - 1, rows.sort(-1, Order::Ascending));
        let (fractions, end) = (q.reshaped(&[q.numel()]), lit((rows.size(-1) - 1) as f64));
        let ranks = rows.isnan().any(-1).unsqueeze(-1).if_else(end, &fractions * end);
        let ranks = match method {
            QuantileMethod::Linear => ranks,
            QuantileMethod::Lower => ranks.floor(),
            QuantileMethod::Higher => ranks.ceil(),
            QuantileMethod::Nearest => ranks.round(),
            QuantileMethod::Midpoint => (ranks.floor() + ranks.ceil()) * lit(0.5),
        };
        let below = sorted.gathered(last, last, &ranks.floor().cast(DType::I64));
        let above = sorted.gathered(last, last, &ranks.ceil().cast(DType::I64).minimum(end));
        let values = between(&below, &above, &(&ranks - ranks.floor()).cast(rows.dtype())).movedim(-1, 0);
        let sizes = self.shape().iter().enumerate();
        let kept = sizes
            .filter_map(|(axis, &size)| if axes.contains(axis) { keep.then_some(1) } else { Some(size) });
        values.cast(self.dtype()).reshaped(&Vec::from_iter(q.shape().iter().copied().chain(kept)))
    }

    /// The `i64` positions at which `values` would go into this tensor's last axis, which [`sort`](Tensor::sort) has put in
    /// ascending order. Unless this is a vector, the two must be equal on the other axes.
    #[track_caller]
    pub fn searchsorted(&self, values: impl Operand, side: Side) -> Tensor {
        let values = match values.value() {
            Value::Tensor(values) => values.clone(),
            number => {
                let dtype = common_type("searchsorted", Value::Tensor(self), number).dtype;
                number.to_type("searchsorted", &Type::scalar(dtype)).into_owned()
            }
        };
        let last = self.rank().saturating_sub(1);
        let fits = self.rank() == 1
            || (self.rank() > 1
                && values.rank() == self.rank()
                && values.shape()[..last] == self.shape()[..last]);
        require!(
            fits,
            [self, values],
            "searchsorted: needs a vector, or tensors that differ only on their last axis"
        );
        let (len, mut positions) = (self.size(-1), Tensor::constant(0.0, values.ty().with_dtype(DType::I64)));
        // Each bit of a position is settled in turn, from the highest.
        for bit in (0..usize::BITS - len.leading_zeros()).rev() {
            let further = &positions + lit((1u64 << bit) as f64);
            let passed = self.detach().gathered(last, last, &(&further - lit(1)));
            let is_after = match side {
                Side::Left => passed.lt(&values) | (values.isnan() & !passed.isnan()),
                Side::Right => passed.le(&values) | values.isnan(),
            };
            positions = (is_after & further.le(lit(len as f64))).if_else(further, positions);
        }
        positions
    }

    /// For each element, its `i64` position among the ascending `boundaries`.
    #[track_caller]
    pub fn bucketize(&self, boundaries: &Tensor, side: Side) -> Tensor {
        require!(boundaries.rank() == 1, [boundaries], "bucketize: the boundaries must be a vector");
        boundaries.searchsorted(self, side)
    }

    /// Whether each element equals one of `others`.
    #[track_caller]
    pub fn isin(&self, others: &Tensor) -> Tensor {
        if others.numel() == 0 {
            return Tensor::constant(0.0, self.ty().with_dtype(DType::Bool));
        }
        let (sorted, _) = others.detach().reshape(-1).sort(0, Order::Ascending);
        sorted.gathered(0, 0, &sorted.searchsorted(self, Side::Left)).eq(self)
    }
}
