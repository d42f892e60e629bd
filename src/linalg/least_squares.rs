//! The pseudoinverse and least squares. Both work in `f64`, since a solution loses as many digits as its matrix is ill-conditioned.

use super::matrix::{batched_as, column_numbers, for_sides, matrices, over, unit_of};
use super::qr;
use super::spectral::svd;
use crate::tensor::{Keep, Tensor, lit};
use crate::trace;
use crate::types::DType;

/// Rounding the elements of even a thin matrix moves its singular values by up to this many epsilons of the largest.
const MIN_NOISE: usize = 4;

/// The pseudoinverse. The rank is judged with the columns scaled to one size, or the rows if there are fewer of those. A singular
/// value then counts as 0 below the largest times the dtype's epsilon times the shorter axis, or 4 if that is more.
#[track_caller]
pub fn pinv(a: &Tensor) -> Tensor {
    let wide = matrices("pinv", a);
    let _site = trace::attribute_to_caller();
    pseudoinverse(&wide, None).cast(a.dtype())
}

/// As [`pinv`], with each singular value up to `cutoff` times the largest taken as 0: PyTorch's `rtol`.
#[track_caller]
pub fn pinv_with_cutoff(a: &Tensor, cutoff: f64) -> Tensor {
    let wide = matrices("pinv", a);
    assert!(cutoff >= 0.0, "pinv: the cutoff must be at least 0, got {cutoff}");
    let _site = trace::attribute_to_caller();
    pseudoinverse(&wide, Some(cutoff)).cast(a.dtype())
}

/// The shortest `x` that brings `a @ x` nearest to `b`, for `b` as in [`solve`](super::solve). `a` may have any shape, and any rank
/// as [`pinv`] judges it.
#[track_caller]
pub fn lstsq(a: &Tensor, b: &Tensor) -> Tensor {
    least_squares(a, b, None)
}

/// As [`lstsq`], with the rank as [`pinv_with_cutoff`] judges it: PyTorch's `rcond`.
#[track_caller]
pub fn lstsq_with_cutoff(a: &Tensor, b: &Tensor, cutoff: f64) -> Tensor {
    assert!(cutoff >= 0.0, "lstsq: the cutoff must be at least 0, got {cutoff}");
    least_squares(a, b, Some(cutoff))
}

#[track_caller]
fn least_squares(a: &Tensor, b: &Tensor, cutoff: Option<f64>) -> Tensor {
    let wide = matrices("lstsq", a);
    for_sides("lstsq", a, b, |b| {
        batched_as(&pseudoinverse(&wide, cutoff), b).precise_matmul(&b.cast(DType::F64))
    })
}

/// In `f64`.
fn pseudoinverse(a: &Tensor, cutoff: Option<f64>) -> Tensor {
    let (height, width) = (a.size(-2), a.size(-1));
    if height < width {
        return pseudoinverse(&a.t(), cutoff).t();
    }
    // The elements have been rounded, and the factorization's own sums round again.
    let tolerance =
        (a.dtype().widened_epsilon() * width.max(MIN_NOISE) as f64).max(f64::EPSILON * height as f64);
    let a = a.cast(DType::F64);
    if a.numel() == 0 {
        return a.t();
    }
    let inverse = match cutoff {
        Some(cutoff) => truncated_inverse(&a.detach(), cutoff),
        None => tall_pseudoinverse(&a.detach(), tolerance),
    };
    // Unlike the gradient through the singular vectors, this holds where singular values are equal.
    inverse.with_grad([&a.clone()], move |grad, inverse| {
        // No product is square in the longer axis.
        let spread = grad.t().precise_matmul(&inverse.precise_matmul(&inverse.t()));
        let mixed = inverse.precise_matmul(&grad.t());
        let within = &mixed - mixed.t() - mixed.precise_matmul(&inverse.precise_matmul(&a));
        [&spread - a.precise_matmul(&inverse.precise_matmul(&spread)) + inverse.t().precise_matmul(&within)]
    })
}

fn truncated_inverse(a: &Tensor, cutoff: f64) -> Tensor {
    let (u, s, vh) = svd(a);
    let kept = s.le(s.max(Keep(-1)) * cutoff).if_else(lit(0), &s);
    over(&vh.t(), &kept.unsqueeze(-2)).precise_matmul(&u.t())
}

fn tall_pseudoinverse(a: &Tensor, tolerance: f64) -> Tensor {
    let units = unit_of(&a.t().unsqueeze(-1)).squeeze(-1);
    let (u, s, vh) = svd(&(a / units.t()));
    let is_null = s.le(s.max(Keep(-1)) * lit(tolerance));
    let directions = vh.t() / units;
    let inverse = over(&directions, &is_null.if_else(lit(0), &s).unsqueeze(-2));
    // That gives the solutions that are shortest in the scaled coordinates. The shortest have no part in the null space.
    let (basis, _) = qr::factors(&directions.flip(-1));
    let null_space = column_numbers(a).lt(is_null.sum(Keep(-1)).unsqueeze(-1)).if_else(basis, lit(0));
    (&inverse - null_space.precise_matmul(&null_space.t().precise_matmul(&inverse))).precise_matmul(&u.t())
}
