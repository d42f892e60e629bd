//! Checks and small pieces that the factorizations share.

use crate::ir::Reduction;
use crate::tensor::{Tensor, broadcast_shapes, lit, require};

/// In at least `f32`.
#[track_caller]
pub fn matrices(op: &str, a: &Tensor) -> Tensor {
    require!(a.rank() >= 2 && a.dtype().is_float(), [a], "{op}: needs float matrices");
    a.widened()
}

#[track_caller]
pub fn squares(op: &str, a: &Tensor) -> Tensor {
    require!(matrices(op, a).size(-2) == a.size(-1), [a], "{op}: needs square matrices");
    a.widened()
}

pub fn batch_of(a: &Tensor) -> &[usize] {
    &a.shape()[..a.rank() - 2]
}

/// `a` with the batch of `like`.
pub fn batched_as(a: &Tensor, like: &Tensor) -> Tensor {
    a.broadcast_to(&[batch_of(like), &[a.size(-2), a.size(-1)]].concat())
}

/// `solve` of the right-hand sides `b`, as matrices with the batch that they and `a` broadcast to. `b` is vectors if it has one
/// axis, or the shape of `a` without its last.
#[track_caller]
pub fn for_sides(op: &str, a: &Tensor, b: &Tensor, solve: impl FnOnce(&Tensor) -> Tensor) -> Tensor {
    let is_vector = b.rank() == 1 || b.shape() == &a.shape()[..a.rank() - 1];
    let sides = if is_vector { b.unsqueeze(-1) } else { b.clone() };
    let fits = b.rank() > 0 && sides.size(-2) == a.size(-2) && a.dtype() == b.dtype();
    let batch = fits.then(|| broadcast_shapes(batch_of(a), batch_of(&sides))).flatten();
    require!(
        batch.is_some(),
        [a, b],
        "{op}: the two sides need one dtype, as many rows, and batches that broadcast"
    );
    let shape = [&batch.unwrap_or_default()[..], &[sides.size(-2), sides.size(-1)]].concat();
    let (_site, sides) = (crate::trace::attribute_to_caller(), sides.widened().broadcast_to(&shape));
    let x = solve(&sides).cast(a.dtype());
    if is_vector { x.squeeze(-1) } else { x }
}

/// The row of each element of a matrix of `a`, as one column.
pub fn row_numbers(a: &Tensor) -> Tensor {
    Tensor::iota(0, &[a.size(-2), 1])
}

pub fn column_numbers(a: &Tensor) -> Tensor {
    Tensor::iota(0, &[a.size(-1)])
}

pub fn is_diagonal(a: &Tensor) -> Tensor {
    row_numbers(a).eq(column_numbers(a))
}

pub fn identity_like(a: &Tensor) -> Tensor {
    is_diagonal(a).cast(a.dtype()).broadcast_to(a.shape())
}

/// The symmetric matrix that has the lower triangle of `a`.
pub fn mirrored(a: &Tensor) -> Tensor {
    row_numbers(a).ge(column_numbers(a)).if_else(a, a.t())
}

/// `count` rows, from `start`.
pub fn rows(a: &Tensor, start: usize, count: usize) -> Tensor {
    a.sliced(a.rank() - 2, start, count, 1)
}

/// For each matrix, the rows that its vector of `order` names.
pub fn pick_rows(a: &Tensor, order: &Tensor) -> Tensor {
    a.gathered(a.rank() - 2, a.rank() - 2, order)
}

/// A value of each matrix, so that it broadcasts to it.
pub fn for_matrix(value: &Tensor) -> Tensor {
    value.unsqueeze(-1).unsqueeze(-1)
}

/// For each matrix, a power of 2 near its largest element, in units of which no square overflows. It is NaN unless all are finite.
pub fn unit_of(a: &Tensor) -> Tensor {
    let largest = a.detach().abs().reduced(Reduction::Max, [a.rank() - 2, a.rank() - 1].into());
    let (_, unit) = largest.gt(lit(0)).if_else(&largest, lit(1)).nearest_power(2.0);
    for_matrix(&unit.nan_unless(&largest.lt(lit(f64::INFINITY))))
}

/// `x / divisor`, and 0 where that is 0.
pub fn over(x: &Tensor, divisor: &Tensor) -> Tensor {
    x / divisor.eq(lit(0)).if_else(lit(f64::INFINITY), divisor)
}
