//! The QR factorization.

use super::matrix::{
    column_numbers, identity_like, is_diagonal, matrices, mirrored, row_numbers, rows, unit_of,
};
use super::routines;
use super::triangular::{Triangle, substituted};
use crate::target::Routine;
use crate::tensor::{Tensor, lit};
use crate::trace;

/// `q` with orthonormal columns and the upper triangular `r` of `a = q @ r`. Their shared axis is the shorter one of `a`. The
/// gradient needs that many of the first columns to be independent.
#[track_caller]
pub fn qr(a: &Tensor) -> (Tensor, Tensor) {
    let (wide, _site) = (matrices("qr", a), trace::attribute_to_caller());
    let (last, height, width) = (a.rank() - 1, a.size(-2), a.size(-1));
    let tall = wide.sliced(last, 0, height.min(width), 1);
    let split = move |both: &Tensor| (rows(both, 0, height), rows(both, height, height.min(width)));
    let (q, r) = factors(&tall);
    let (q, mut r) = split(&Tensor::cat([q, r], -2).with_grad([&tall], move |grad, both| {
        let ((q, r), (for_q, for_r)) = (split(both), split(grad));
        let inner = mirrored(&(r.precise_matmul(&for_r.t()) - for_q.t().precise_matmul(&q)));
        [substituted(&r, &(for_q + q.precise_matmul(&inner)).t(), Triangle::Upper).t()]
    }));
    if width > height {
        r = Tensor::cat([r, q.t().precise_matmul(&wide.sliced(last, height, width - height, 1))], -1);
    }
    (q.cast(a.dtype()), r.cast(a.dtype()))
}

/// As [`qr`], with a square `q` and an `r` of the shape of `a`: PyTorch's `mode="complete"`.
#[track_caller]
pub fn qr_complete(a: &Tensor) -> (Tensor, Tensor) {
    let (q, r) = qr(a);
    let _site = trace::attribute_to_caller();
    (completed(&q), r.padded_with(a.rank() - 2, [0, a.size(-2) - r.size(-2), 0], 0.0))
}

/// Orthonormal columns, followed by more that make them a square. Any such would do, so the gradient turns the new ones no more
/// than keeps them orthogonal to the old.
pub(super) fn completed(q: &Tensor) -> Tensor {
    let last = q.rank() - 1;
    let width = q.size(-1);
    let missing = q.size(-2) - width;
    if missing == 0 {
        return q.clone();
    }
    let wide = q.widened();
    let (square, _) = factors(&wide.detach().padded_with(last, [0, missing, 0], 0.0));
    let rest = square.sliced(last, width, missing, 1);
    let turned = &rest - wide.precise_matmul(&wide.t().precise_matmul(&rest));
    Tensor::cat([q.clone(), rest.with_grad_of(&turned).cast(q.dtype())], -1)
}

/// Of a matrix that is no wider than tall, without a gradient.
///
/// XLA would multiply the reflections out to a square. Their product is also `I - V T V.T`, where the inverse of `T` is the upper
/// triangle of `V.T V`, with the reciprocals of their scales as its diagonal.
pub(super) fn factors(a: &Tensor) -> (Tensor, Tensor) {
    let (height, width, unit) = (a.size(-2), a.size(-1), unit_of(a));
    let packed = routines::call(Routine::Householder, &(a / &unit));
    let (both, scales) = (rows(&packed, 0, height), rows(&packed, height, 1));
    let (is_identity, identity) = (scales.eq(lit(0)), identity_like(a));
    let normals = is_identity.if_else(lit(0), row_numbers(a).gt(column_numbers(a)).if_else(&both, &identity));
    let products = normals.t().precise_matmul(&normals);
    let inverse = is_diagonal(&products).if_else(is_identity.if_else(lit(1), scales).reciprocal(), products);
    let weights = substituted(&inverse, &rows(&normals, 0, width).t(), Triangle::Upper);
    (identity - normals.precise_matmul(&weights), rows(&both, 0, width).triu(0) * unit)
}
