//! Eigenvalues and singular values.
//!
//! A vector is fixed only up to its sign, so each is given the one that makes its largest element positive.

use super::matrix::{is_diagonal, matrices, mirrored, pick_rows, rows, squares, unit_of};
use super::repeated::Joined;
use super::{qr, routines};
use crate::target::Routine;
use crate::tensor::{Keep, Order, Tensor, lit};
use crate::trace;

fn sign_of(x: &Tensor) -> Tensor {
    x.lt(lit(0)).if_else(x.filled(-1.0), lit(1))
}

/// For each row, as a column.
fn sign_of_largest(vectors: &Tensor) -> Tensor {
    let last = vectors.rank() - 1;
    sign_of(&vectors.gathered(last, last, &vectors.abs().argmax(Keep(-1))))
}

/// `x.T @ y`, less its transpose.
fn skew(x: &Tensor, y: &Tensor) -> Tensor {
    let product = x.t().precise_matmul(y);
    &product - product.t()
}

/// The differences between a row of `values`, with infinity on the diagonal, since no vector turns into itself.
fn differences(values: &Tensor) -> Tensor {
    off_diagonal(&(values - values.t()))
}

fn off_diagonal(gaps: &Tensor) -> Tensor {
    is_diagonal(gaps).if_else(lit(f64::INFINITY), gaps)
}

/// The eigenvalues of a symmetric matrix in ascending order, and its eigenvectors as columns. It reads only the lower triangle,
/// and its gradient is symmetric.
///
/// Where values repeat, a loss of only the values has its gradient. That of a loss that reads the vectors may be NaN.
#[track_caller]
pub fn eigh(a: &Tensor) -> (Tensor, Tensor) {
    let (wide, _site, size) = (squares("eigh", a), trace::attribute_to_caller(), a.size(-1));
    if size == 0 {
        return (a.sum(-1), a.clone());
    }
    let symmetric = mirrored(&wide.detach());
    let unit = unit_of(&symmetric);
    let packed = routines::call(Routine::Eigh, &(symmetric / &unit));
    let (values, order) = rows(&packed, size, 1).sort(-1, Order::Ascending);
    let vectors = pick_rows(&rows(&packed, 0, size).t(), &order.squeeze(-2));
    let Joined(joined) = Joined::new(&(values * &unit), &(&vectors * sign_of_largest(&vectors)).t());
    let joined = joined.nan_unless(&unit.isfinite()).with_grad([&wide], |grad, joined| {
        let grad = Joined(grad.clone());
        let [values, vectors] = Joined(joined.clone()).parts();
        let [for_values, for_vectors] = grad.split();
        let turning = grad.gaps(&values).divide_pairs(
            &skew(&vectors, &for_vectors),
            &differences(&values),
            &for_vectors,
        );
        [vectors
            .precise_matmul(&is_diagonal(&turning).if_else(for_values, &turning * lit(0.5)))
            .precise_matmul(&vectors.t())]
    });
    let [values, vectors] = Joined(joined).parts();
    (values.squeeze(-2).cast(a.dtype()), vectors.cast(a.dtype()))
}

/// The `u`, `s` and `vh` of `a = u @ diag(s) @ vh`, with `s` in descending order and as long as the shorter axis of `a`. That is
/// PyTorch's `full_matrices=False`. Where values repeat, its gradient is as that of [`eigh`].
#[track_caller]
pub fn svd(a: &Tensor) -> (Tensor, Tensor, Tensor) {
    let (wide, _site) = (matrices("svd", a), trace::attribute_to_caller());
    let (height, width) = (a.size(-2), a.size(-1));
    if height < width {
        let (v, s, uh) = svd(&a.t());
        return (uh.t(), s, v.t());
    }
    if width == 0 {
        return (a.clone(), a.sum(-2), rows(a, 0, 0));
    }
    let unit = unit_of(&wide);
    let (q, r) = qr::factors(&(wide.detach() / &unit));
    let rotation = routines::call(Routine::Jacobi, &r);
    let scaled = rotation.precise_matmul(&r);
    let (s, order) = scaled.norm(-1).sort(-1, Order::Descending);
    // Dividing by `s` would leave no direction where it is 0.
    let (v, diagonal) = qr::factors(&pick_rows(&scaled, &order).t());
    let signs = sign_of_largest(&v.t()).t();
    let u = q.precise_matmul(&pick_rows(&rotation, &order).t())
        * (sign_of(&diagonal.diagonal()).unsqueeze(-2) * &signs);
    let Joined(joined) = Joined::new(&(s.unsqueeze(-2) * unit), &Tensor::cat([u, v * signs], -2));
    let joined = joined
        .with_grad([&wide], |grad, joined| [svd_gradient(Joined(grad.clone()), Joined(joined.clone()))]);
    let [s, vectors] = Joined(joined).parts();
    let [u, v] = left_and_right(&vectors);
    (u.cast(a.dtype()), s.squeeze(-2).cast(a.dtype()), v.t().cast(a.dtype()))
}

/// As [`svd`], with `u` and `vh` both square: PyTorch's `full_matrices=True`.
#[track_caller]
pub fn svd_full(a: &Tensor) -> (Tensor, Tensor, Tensor) {
    let (u, s, vh) = svd(a);
    let _site = trace::attribute_to_caller();
    (qr::completed(&u), s, qr::completed(&vh.t()).t())
}

/// Of singular vectors that lie one above the other. The right ones are a square.
fn left_and_right(vectors: &Tensor) -> [Tensor; 2] {
    let width = vectors.size(-1);
    let height = vectors.size(-2) - width;
    [rows(vectors, 0, height), rows(vectors, height, width)]
}

fn svd_gradient(grad: Joined, result: Joined) -> Tensor {
    let [s, vectors] = result.parts();
    let [for_s, for_vectors] = grad.split();
    let [u, v] = left_and_right(&vectors);
    let [for_u, for_v] = left_and_right(&for_vectors);
    let gaps = grad.gaps(&s);
    let left = skew(&u, &for_u);
    let right = skew(&v, &for_v);
    let together = gaps.divide_pairs(&(&left + &right), &differences(&s), &for_vectors);
    let apart = gaps.divide_pairs(&(left - right), &off_diagonal(&(&s + s.t())), &for_vectors);
    let mut product = u.precise_matmul(&is_diagonal(&v).if_else(for_s, (together + apart) * lit(0.5)));
    if u.size(-2) > u.size(-1) {
        product +=
            gaps.divide_columns(&(&for_u - u.precise_matmul(&u.t().precise_matmul(&for_u))), &s, &for_u);
    }
    product.precise_matmul(&v.t())
}
