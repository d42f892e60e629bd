//! Running sums, products and extremes.

use super::{Autocast, Int, Tensor, lit};
use crate::ir::Op;
use crate::trace;
use crate::types::{Axes, DType, Type};

/// Running results along one axis. Cotangents and products accumulate as [`sum`](Tensor::sum) does.
impl Tensor {
    /// The running sum.
    #[track_caller]
    pub fn cumsum(&self, axis: impl Int) -> Tensor {
        if let Some([x]) = Autocast::F32.cast([self]) {
            return x.cumsum(axis);
        }
        let (x, axis) = self.with_axis("cumsum", axis);
        let sums = Tensor::apply(Op::Cumsum(axis), &[&x.accumulator()]).reshaped(self.shape());
        self.finish(sums, Axes::default(), false)
    }

    /// Each element along `axis` less the one before it, `times` over. For `bool`s, whether they differ.
    #[track_caller]
    pub fn diff(&self, times: usize, axis: impl Int) -> Tensor {
        let axis = self.axis("diff", axis);
        let mut x = self.clone();
        for len in (0..self.shape()[axis]).rev().take(times) {
            let before = x.sliced(axis, 0, len, 1);
            let after = x.sliced(axis, 1, len, 1);
            x = if x.dtype() == crate::types::DType::Bool { after ^ before } else { after - before };
        }
        x
    }

    /// The running product.
    #[track_caller]
    pub fn cumprod(&self, axis: impl Int) -> Tensor {
        if let Some([x]) = Autocast::F32.cast([self]) {
            return x.cumprod(axis);
        }
        let (x, axis) = self.with_axis("cumprod", axis);
        let x = x.accumulator();
        let ones = Tensor::constant(1.0, x.without_axis(axis));
        let [products] = Tensor::running(axis, [ones], [&x], |[product], [factor]| [product * factor]);
        self.finish(products.reshaped(self.shape()), Axes::default(), false)
    }

    /// The greatest element so far, or NaN once there has been one, and its `i64` position. Of equal ones it is the last.
    #[track_caller]
    pub fn cummax(&self, axis: impl Int) -> (Tensor, Tensor) {
        self.running_extreme("cummax", axis, |x, best| x.ge(best))
    }

    /// As [`cummax`](Tensor::cummax), for the least.
    #[track_caller]
    pub fn cummin(&self, axis: impl Int) -> (Tensor, Tensor) {
        self.running_extreme("cummin", axis, |x, best| x.le(best))
    }

    #[track_caller]
    fn running_extreme(
        &self,
        op: &str,
        axis: impl Int,
        reaches: fn(&Tensor, &Tensor) -> Tensor,
    ) -> (Tensor, Tensor) {
        let (x, axis) = self.with_axis(op, axis);
        let (line, last) = (x.without_axis(axis), x.rank() - 1);
        let start = [Tensor::constant(0.0, line.clone()), Tensor::constant(0.0, line.with_dtype(DType::I64))];
        let [_, positions] = Tensor::running(
            axis,
            start,
            [&x.detach(), &Tensor::iota(axis, x.shape())],
            |[best, place], [x, at]| {
                let wins = reaches(x, best) | x.isnan() | at.eq(lit(0));
                [wins.if_else(x, best), wins.if_else(at, place)]
            },
        );
        let values = x.movedim(axis, last).gathered(last, last, &positions.movedim(axis, last));
        (values.movedim(last, axis).reshaped(self.shape()), positions.reshaped(self.shape()))
    }

    fn without_axis(&self, axis: usize) -> Type {
        Type { dtype: self.dtype(), shape: Axes::from([axis]).complement(self.rank()).sizes(self.shape()) }
    }

    /// The state after each element along `axis`. It goes in order: a product of a later part alone could overflow.
    #[track_caller]
    pub(super) fn running<const N: usize>(
        axis: usize,
        start: [Tensor; N],
        x: [&Tensor; N],
        next: impl Fn([&Tensor; N], [&Tensor; N]) -> [Tensor; N],
    ) -> [Tensor; N] {
        let _site = trace::attribute_to_caller();
        let stacks = x.map(|x| x.movedim(axis, 0));
        let results = Tensor::scanned((stacks[0].size(0), false), &start, &stacks, |state, rows| {
            let state = next(std::array::from_fn(|i| &state[i]), std::array::from_fn(|i| &rows[i]));
            [state.clone(), state].concat()
        });
        let results = trace::checked(results);
        std::array::from_fn(|i| results[N + i].movedim(0, axis))
    }
}
