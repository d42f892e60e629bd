//! Distinct elements, and runs of equal ones.

use super::{Int, Operand, Order, Tensor, lit};
use crate::types::{Axes, DType, Type};

/// What [`Tensor::unique`] and its kin give. A part that is never used costs nothing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Unique {
    /// The distinct elements, or slices.
    pub values: Tensor,
    /// For each element or slice of the input, the `i64` position of its value.
    pub inverse: Tensor,
    /// How often each value occurs, as an `i64`.
    pub counts: Tensor,
}

/// How many values to give.
enum Size<'a> {
    /// As many as there are. It names the op that reads that.
    Read(&'static str),
    /// With this scalar for those that are missing.
    Fixed(usize, &'a Tensor),
}

/// Distinct values. No NaN equals another. Each value's gradient goes to its first occurrence. As with [`nonzero`](Tensor::nonzero), only
/// the `_static` forms wait for nothing.
impl Tensor {
    /// The distinct elements, in increasing order.
    #[track_caller]
    pub fn unique(&self) -> Unique {
        self.of_elements(true, Size::Read("unique"))
    }

    /// The first element of each run of equal ones, in row-major order.
    #[track_caller]
    pub fn unique_consecutive(&self) -> Unique {
        self.of_elements(false, Size::Read("unique_consecutive"))
    }

    /// The distinct slices along `axis`, in lexicographic order.
    #[track_caller]
    pub fn unique_along(&self, axis: impl Int) -> Unique {
        self.of_slices(self.axis("unique", axis), true, Size::Read("unique"))
    }

    /// The first slice of each run of equal ones along `axis`.
    #[track_caller]
    pub fn unique_consecutive_along(&self, axis: impl Int) -> Unique {
        self.of_slices(self.axis("unique_consecutive", axis), false, Size::Read("unique_consecutive"))
    }

    /// The first `size` values of [`unique`](Tensor::unique). Any that are missing are `fill`, with a count of 0.
    #[track_caller]
    pub fn unique_static(&self, size: usize, fill: impl Operand) -> Unique {
        self.of_elements(true, Size::Fixed(size, &self.number("unique_static", fill)))
    }

    /// As [`unique_static`](Tensor::unique_static), for runs.
    #[track_caller]
    pub fn unique_consecutive_static(&self, size: usize, fill: impl Operand) -> Unique {
        self.of_elements(false, Size::Fixed(size, &self.number("unique_consecutive_static", fill)))
    }

    #[track_caller]
    fn of_elements(&self, sorts: bool, size: Size) -> Unique {
        let unique = self.reshaped(&[self.numel()]).of_slices(0, sorts, size);
        Unique { inverse: unique.inverse.reshaped(self.shape()), ..unique }
    }

    #[track_caller]
    fn of_slices(&self, axis: usize, sorts: bool, size: Size) -> Unique {
        let rows = self.movedim(axis, 0);
        let order = sorts.then(|| rows.detach().lexicographic_order());
        let ordered = match &order {
            Some(order) => rows.rows_at(order),
            None => rows,
        };
        let starts = ordered.detach().starts_of_runs();
        let values = match size {
            Size::Read(op) => ordered.rows_at(&starts.true_positions(op)),
            Size::Fixed(size, fill) => ordered.rows_or(&starts.first_true_positions(size), fill),
        };
        let runs = starts.cumsum(0) - lit(1);
        let counts = Tensor::constant(0.0, Type::new(DType::I64, &values.shape()[..1]));
        let counts = counts.added_at(0, &runs, &runs.filled(1.0));
        let inverse = match &order {
            Some(order) => runs.filled(0.0).added_at(0, order, &runs),
            None => runs,
        };
        Unique { values: values.movedim(0, axis), inverse, counts }
    }

    /// The positions that sort the rows. Each sort is stable, so the first column, which is sorted last, counts most.
    #[track_caller]
    fn lexicographic_order(&self) -> Tensor {
        if self.rank() == 1 {
            return self.argsort(0, Order::Ascending);
        }
        let columns = self.flatten(1, -1);
        let mut order = Tensor::iota(0, &self.shape()[..1]);
        for column in (0..columns.size(1)).rev() {
            order = order.rows_at(&columns.i((.., column)).rows_at(&order).argsort(0, Order::Ascending));
        }
        order
    }

    /// For each row, whether it differs from the one before, or is the first.
    #[track_caller]
    fn starts_of_runs(&self) -> Tensor {
        let rows = Tensor::iota(0, &self.shape()[..1]);
        let differs = self.ne(self.rows_at(&(&rows - lit(1)))).cast(DType::I64);
        differs.summed(Axes::from([0]).complement(self.rank())).gt(lit(0)) | rows.eq(lit(0))
    }
}
