//! Selecting by a mask. The size of the result depends on data, so each op waits for that, and has a form that is told it instead.

use super::operand::broadcast_shapes;
use super::{Operand, Tensor, lit, require};
use crate::ir::{Binary, Op, Requirement};
use crate::runtime::Trigger;
use crate::trace::{self, context};
use crate::types::{DType, Result, Type};

/// Reading this many flags takes about as long as reading their count.
const MAX_READ_FLAGS: usize = 1 << 18;

/// Selecting by a mask. An op whose size depends on data waits for the device, and panics inside a traced function. Its `_static` form
/// takes the size, and does neither.
///
/// If the wait fails, the result is empty, and whatever reads or uses it gets the error.
impl Tensor {
    /// `i64[count, rank]`: the position of each element that is not zero, in row-major order.
    #[track_caller]
    pub fn nonzero(&self) -> Tensor {
        self.as_flags().true_positions("nonzero").coordinates(self.shape())
    }

    /// The first `size` rows of [`nonzero`](Tensor::nonzero). Any that are missing are `fill` throughout.
    #[track_caller]
    pub fn nonzero_static(&self, size: usize, fill: i64) -> Tensor {
        let positions = self.as_flags().first_true_positions(size);
        positions.lt(lit(0)).unsqueeze(1).if_else(fill, positions.coordinates(self.shape()))
    }

    /// A vector of the elements where `mask` holds. The two broadcast together.
    #[track_caller]
    pub fn masked_select(&self, mask: &Tensor) -> Tensor {
        let [x, mask] = self.with_mask("masked_select", mask);
        x.reshaped(&[x.numel()]).rows_at(&mask.true_positions("masked_select"))
    }

    /// The first `size` elements of [`masked_select`](Tensor::masked_select). Any that are missing are `fill`.
    #[track_caller]
    pub fn masked_select_static(&self, mask: &Tensor, size: usize, fill: impl Operand) -> Tensor {
        let [x, mask] = self.with_mask("masked_select_static", mask);
        let fill = self.number("masked_select_static", fill);
        x.reshaped(&[x.numel()]).rows_or(&mask.first_true_positions(size), &fill)
    }

    /// Replaces the elements where `mask` holds by the first of `source`, in row-major order. It waits for nothing. A source with too
    /// few is an [`Error::Data`](crate::Error::Data).
    #[track_caller]
    pub fn masked_scatter(&self, mask: &Tensor, source: &Tensor) -> Tensor {
        let [x, mask] = self.with_mask("masked_scatter", mask);
        require!(source.dtype() == x.dtype(), [self, source], "masked_scatter: the dtypes must be equal");
        let flags = mask.reshaped(&[x.numel()]);
        let enough = Requirement::UpTo { noun: "the mask's count", most: source.numel() };
        let counts = flags.cumsum(0).checked("masked_scatter", enough);
        let values = source.reshaped(&[source.numel()]).rows_or(&(counts - lit(1)), &x.number("", false));
        mask.if_else(values.reshaped(x.shape()), x)
    }

    /// Both, in the shape that they broadcast to.
    #[track_caller]
    fn with_mask(&self, op: &str, mask: &Tensor) -> [Tensor; 2] {
        let shape = broadcast_shapes(self.shape(), mask.shape()).filter(|_| mask.dtype() == DType::Bool);
        require!(shape.is_some(), [self, mask], "{op}: the mask must be bool and broadcast");
        let shape = shape.unwrap_or_default();
        [self.broadcast_to(&shape), mask.broadcast_to(&shape)]
    }

    #[track_caller]
    fn as_flags(&self) -> Tensor {
        if self.dtype() == DType::Bool { self.clone() } else { self.detach().ne(lit(0)) }
    }

    /// The row-major position of each of these flags that holds.
    #[track_caller]
    pub(super) fn true_positions(&self, op: &'static str) -> Tensor {
        refuse_in_a_body(op);
        if self.numel() > MAX_READ_FLAGS {
            return Tensor::of_size(self.sum(..).read_size(op), |count| self.first_true_positions(count));
        }
        let positions = trace::true_positions(self.handle(), Trigger::here(op));
        Tensor::of_size(positions, |positions| Tensor::from_slice(&positions, positions.len()))
    }

    /// The first `size` of those, and then -1.
    #[track_caller]
    pub(super) fn first_true_positions(&self, size: usize) -> Tensor {
        let flags = self.reshaped(&[self.numel()]);
        let places = flags.if_else(flags.cumsum(0) - lit(1), lit(-1));
        let none = Tensor::constant(-1.0, Type::new(DType::I64, &[size]));
        none.added_at(0, &places, &(Tensor::iota(0, flags.shape()) + lit(1)))
    }

    /// This `i64`, which is not negative.
    #[track_caller]
    pub(super) fn read_size(&self, op: &'static str) -> Result<usize> {
        refuse_in_a_body(op);
        Ok(self.read(op)?.number(0).as_int() as usize)
    }

    /// The vector of positions that `make` gives for what has been read, or else an empty one that holds the error.
    #[track_caller]
    pub(super) fn of_size<T>(read: Result<T>, make: impl FnOnce(T) -> Tensor) -> Tensor {
        let _site = trace::attribute_to_caller();
        read.map_or_else(|error| Tensor::plain(trace::failed(error, Type::new(DType::I64, &[0]))), make)
    }

    /// `[len, rank]`, for these row-major positions in `shape`.
    #[track_caller]
    fn coordinates(&self, shape: &[usize]) -> Tensor {
        let column = self.unsqueeze(1);
        if shape.is_empty() {
            return column.sliced(1, 0, 0, 1);
        }
        let mut columns = Vec::new();
        for (axis, &size) in shape.iter().enumerate() {
            let stride: usize = shape[axis + 1..].iter().product();
            let mut coordinate = column.clone();
            if stride > 1 {
                coordinate =
                    Tensor::apply(Op::Binary(Binary::Div), &[&column, &column.filled(stride as f64)]);
            }
            if axis > 0 {
                coordinate =
                    Tensor::apply(Op::Binary(Binary::Rem), &[&coordinate, &column.filled(size as f64)]);
            }
            columns.push(coordinate);
        }
        Tensor::cat(columns, 1)
    }

    /// The rows at a vector of positions that are known to be in range.
    #[track_caller]
    pub(super) fn rows_at(&self, positions: &Tensor) -> Tensor {
        self.gathered(0, 0, positions)
    }

    /// As [`rows_at`](Tensor::rows_at), with the scalar `fill` where a position is negative.
    #[track_caller]
    pub(super) fn rows_or(&self, positions: &Tensor, fill: &Tensor) -> Tensor {
        // With a row of its own, the fill keeps any gradient from the others.
        self.padded(0, [1, 0, 0], fill).rows_at(&(positions + lit(1)))
    }
}

#[track_caller]
fn refuse_in_a_body(op: &str) {
    if let Some(transform) = context::with(|context| Some(context.recorder.frame.as_ref()?.transform)) {
        let remedy = if op.starts_with("index") { "nonzero" } else { op };
        panic!(
            "{op}: the size of its result depends on data, which {transform} cannot read. Use {remedy}_static"
        );
    }
}
