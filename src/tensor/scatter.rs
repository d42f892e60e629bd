//! Writing at positions that a tensor gives.

use super::operand::Value;
use super::{Autocast, Int, Operand, Order, Tensor, lit, require};
use crate::ir::{Indexing, Op, Reduction};
use crate::trace;
use crate::types::{Axes, DType, Shape, Type};

/// How [`Tensor::scatter_reduce`] combines the values that meet at one place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Combine {
    /// Their sum.
    Sum,
    /// Their product.
    Prod,
    /// Their mean, rounded down for integers.
    Mean,
    /// The greatest, or NaN if there is one. Ties share the gradient.
    Max,
    /// As `Max`, for the least.
    Min,
}

/// Scattering. An index out of range is an [`Error::Data`](crate::Error::Data) for all that depends on it.
impl Tensor {
    /// Writes `source`, a tensor or a number, at the places that [`gather`](Tensor::gather) would read. Of several for one place,
    /// the last is kept, and alone gets the gradient.
    #[track_caller]
    pub fn scatter(&self, axis: impl Int, indices: &Tensor, source: impl Operand) -> Tensor {
        let source = match source.value() {
            Value::Tensor(source) if source.rank() > 0 => source.clone(),
            number => self.number("scatter", number).broadcast_to(indices.shape()),
        };
        self.scatter_rows("scatter", axis, [indices, &source], |[x, positions, source]| {
            let (last, writers) = (x.rank() - 1, x.last_writers(positions));
            writers.lt(lit(0)).if_else(x, source.gathered(last, last, &writers))
        })
    }

    /// Adds `source` at the places that [`gather`](Tensor::gather) would read.
    #[track_caller]
    pub fn scatter_add(&self, axis: impl Int, indices: &Tensor, source: &Tensor) -> Tensor {
        self.scatter_rows("scatter_add", axis, [indices, source], |[x, positions, source]| {
            x.scattered(Op::ScatterAdd, positions, source)
        })
    }

    /// Combines the elements of `source` that go to each place, and with `include_self` what was there. A place that gets none
    /// stays as it is.
    #[track_caller]
    pub fn scatter_reduce(
        &self,
        axis: impl Int,
        indices: &Tensor,
        source: &Tensor,
        combine: Combine,
        include_self: bool,
    ) -> Tensor {
        self.scatter_rows("scatter_reduce", axis, [indices, source], |[x, positions, source]| {
            let dtype = if x.dtype() == DType::Bool { DType::I64 } else { x.dtype().widened() };
            let (mut start, source) = (x.cast(dtype), source.cast(dtype));
            let none = Tensor::constant(0.0, x.ty().with_dtype(DType::I64));
            let counts = none.scattered(Op::ScatterAdd, positions, &positions.filled(1.0));
            if !include_self {
                let identity = match combine {
                    Combine::Sum | Combine::Mean => lit(0),
                    Combine::Prod => lit(1),
                    Combine::Max => Value::Constant(Reduction::Max.identity(dtype), dtype),
                    Combine::Min => Value::Constant(Reduction::Min.identity(dtype), dtype),
                };
                start = counts.gt(lit(0)).if_else(identity, start);
            }
            let reversed = |x: &Tensor| if dtype.is_float() { -x } else { !x };
            let sum = || start.scattered(Op::ScatterAdd, positions, &source);
            let terms = (counts + lit(u8::from(include_self))).maximum(lit(1));
            let combined = match combine {
                Combine::Sum => sum(),
                Combine::Prod => &start * start.products(positions, &source),
                Combine::Mean if dtype.is_float() => sum() / terms,
                Combine::Mean => {
                    sum().floor_div(terms.cast(if dtype == DType::U64 { dtype } else { DType::I64 }))
                }
                Combine::Max => start.scattered(Op::ScatterMax, positions, &source),
                Combine::Min => {
                    reversed(&reversed(&start).scattered(Op::ScatterMax, positions, &reversed(&source)))
                }
            };
            combined.cast(x.dtype())
        })
    }

    /// Adds the slices of `source` at the places that [`index_select`](Tensor::index_select) would read.
    #[track_caller]
    pub fn index_add(&self, axis: impl Int, indices: &Tensor, source: &Tensor) -> Tensor {
        if let Some([x, source]) = Autocast::Widest.cast([self, source]) {
            return x.index_add(axis, indices, &source);
        }
        let ((x, axis), (source, _)) = (self.with_axis("index_add", axis), source.with_axis("index_add", 0));
        let (indices, _) = indices.indices_below("index_add", x.shape()[axis]).with_axis("index_add", 0);
        let expected =
            Type::new(x.dtype(), &[&x.shape()[..axis], indices.shape(), &x.shape()[axis + 1..]].concat());
        let fits = *source.ty() == expected;
        require!(fits, [source], "index_add: the source must be {expected} for {}", self.ty());
        x.added_at(axis, &indices, &source).reshaped(self.shape())
    }

    /// With the slices of `source` along `axis` at the positions `indices`. Of several for one position, the last is kept.
    #[track_caller]
    pub fn index_copy(&self, axis: impl Int, indices: &Tensor, source: &Tensor) -> Tensor {
        let axis = self.axis("index_copy", axis);
        let len = self.shape()[axis];
        let indices = indices.indices_below("index_copy", len).reshape(-1);
        let expected = self.ty().with_size(axis, indices.numel());
        require!(
            *source.ty() == expected,
            [source],
            "index_copy: the source must be {expected} for {}",
            self.ty()
        );
        if source.numel() == 0 || len == 0 {
            return self.added_at(axis, &indices, source);
        }
        let writers = Tensor::iota(0, &[len]).last_writers(&indices);
        let is_kept = writers.lt(lit(0)).spread(Axes::from([axis]).complement(self.rank()), self.shape());
        is_kept.if_else(self, source.gathered(axis, 0, &writers))
    }

    /// The primitive, which skips an index out of range.
    #[track_caller]
    pub(crate) fn added_at(&self, axis: usize, indices: &Tensor, source: &Tensor) -> Tensor {
        if self.shape()[axis] == 0 && indices.numel() > 0 {
            // No op can index an empty axis. The result still needs the operands, for their errors and gradients.
            return self + source.sum(..).cast(self.dtype()) + indices.sum(..).cast(self.dtype());
        }
        Tensor::apply(Op::ScatterAdd(Indexing { axis, batch: 0 }), &[self, indices, source])
    }

    /// For each of `0..len`, how often this vector holds it, as an `i64`; or the sum of the `weights` at those positions, in `f64`
    /// unless they are floats. PyTorch reads the length from the data.
    #[track_caller]
    pub fn bincount(&self, weights: Option<&Tensor>, len: usize) -> Tensor {
        let indices = self.indices_below("bincount", len);
        let weights = match weights {
            Some(weights) if weights.dtype().is_float() => weights.clone(),
            Some(weights) => weights.cast(DType::F64),
            None => indices.filled(1.0),
        };
        let fits = self.rank() == 1 && weights.shape() == self.shape();
        require!(fits, [self, weights], "bincount: needs a vector, and a weight for each element");
        Tensor::constant(0.0, Type::new(weights.dtype(), &[len])).added_at(0, &indices, &weights)
    }

    /// How many elements lie in each of `bins` equal bins from `low` to `high`, in this tensor's float dtype. The last bin includes
    /// `high`. If the two are equal, the least and the greatest element stand for them.
    #[track_caller]
    pub fn histc(&self, bins: usize, low: f64, high: f64) -> Tensor {
        self.require_float("histc");
        assert!(bins > 0, "histc: needs at least one bin");
        assert!(low <= high && (high - low).is_finite(), "histc: needs a finite range, got {low} to {high}");
        let x = self.detach().widened().reshape(-1);
        if low < high || x.numel() == 0 {
            let zero = Tensor::constant(0.0, Type::scalar(x.dtype()));
            return x.bin_counts(bins, &(&zero + low), &(&zero + high)).cast(self.dtype());
        }
        let least = x.min(..);
        let greatest = x.max(..);
        let margin = least.eq(&greatest).cast(x.dtype());
        x.bin_counts(bins, &(least - &margin), &(greatest + &margin)).cast(self.dtype())
    }

    /// Those of [`histc`](Tensor::histc) for a vector, as `i64`s.
    #[track_caller]
    pub(crate) fn bin_counts(&self, bins: usize, low: &Tensor, high: &Tensor) -> Tensor {
        let is_inside = self.ge(low) & self.le(high);
        let position = (self - low) * lit(bins as f64) / (high - low);
        let bin =
            position.gt(lit(0)).if_else(position.minimum(lit(bins as f64 - 1.0)), lit(0)).cast(DType::I64);
        Tensor::constant(0.0, Type::new(DType::I64, &[bins])).added_at(0, &bin, &is_inside.cast(DType::I64))
    }

    /// `write` is given this tensor, the positions and the source, all with `axis` last and equal on the others.
    #[track_caller]
    fn scatter_rows(
        &self,
        op: &'static str,
        axis: impl Int,
        [indices, source]: [&Tensor; 2],
        write: impl FnOnce([&Tensor; 3]) -> Tensor,
    ) -> Tensor {
        if let Some([x, source]) = Autocast::Widest.cast([self, source]) {
            return x.scatter_rows(op, axis, [indices, &source], write);
        }
        let (x, axis) = self.with_axis(op, axis);
        if indices.numel() == 0 {
            return self.clone();
        }
        let (positions, (source, _)) = (x.positions_in(op, axis, indices), source.with_axis(op, 0));
        let covers =
            source.rank() == x.rank() && source.shape().iter().zip(positions.shape()).all(|(a, b)| a >= b);
        let fits = covers && source.dtype() == x.dtype();
        require!(fits, [source, indices], "{op}: the source must be {} and cover the indices", x.dtype());
        let (mut padded, mut source) = (positions.clone(), source.cropped_to(positions.shape(), None));
        for other in (0..x.rank()).filter(|&other| other != axis) {
            let missing = [0, x.shape()[other] - positions.shape()[other], 0];
            (padded, source) =
                (padded.padded_with(other, missing, -1.0), source.padded_with(other, missing, 0.0));
        }
        let (_site, last) = (trace::attribute_to_caller(), x.rank() - 1);
        let written =
            write([&x.movedim(axis, last), &padded.movedim(axis, last), &source.movedim(axis, last)]);
        written.movedim(last, axis).reshaped(self.shape())
    }

    /// A primitive, along each row.
    #[track_caller]
    fn scattered(&self, op: fn(Indexing) -> Op, positions: &Tensor, updates: &Tensor) -> Tensor {
        let last = self.rank() - 1;
        Tensor::apply(op(Indexing { axis: last, batch: last }), &[self, positions, updates])
    }

    /// For each place in this tensor's rows, the last of `positions` that names it, or -1.
    #[track_caller]
    pub(super) fn last_writers(&self, positions: &Tensor) -> Tensor {
        let none = Tensor::constant(-1.0, self.ty().with_dtype(DType::I64));
        none.scattered(Op::ScatterMax, positions, &Tensor::iota(self.rank() - 1, positions.shape()))
    }

    /// For each place, the product of its factors. Sorted by place they lie in runs, and plain multiplications along those have
    /// exact gradients at zeros too.
    #[track_caller]
    fn products(&self, positions: &Tensor, factors: &Tensor) -> Tensor {
        let (last, (places, order)) = (self.rank() - 1, positions.sort(-1, Order::Ascending));
        let lines = Shape::from_slice(&self.shape()[..last]);
        let start =
            [DType::I64, factors.dtype()].map(|dtype| Tensor::constant(1.0, Type::new(dtype, &lines)));
        let [_, running] = Tensor::running(
            last,
            start,
            [&places, &factors.gathered(last, last, &order)],
            |[before, product], [place, factor]| {
                [place.clone(), place.eq(before).if_else(product, lit(1)) * factor]
            },
        );
        let ends = self.last_writers(&places);
        ends.lt(lit(0)).if_else(lit(1), running.gathered(last, last, &ends))
    }
}
