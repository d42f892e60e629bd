//! Determinants, whose first two derivatives hold for singular matrices too.

use super::lu::Factored;
use super::matrix::{
    column_numbers, for_matrix, identity_like, is_diagonal, pick_rows, row_numbers, squares,
};
use super::routines::{column, repeat_while, row};
use super::spectral::svd;
use super::triangular::{Triangle, substituted};
use crate::tensor::{Keep, Tensor, composite, lit};
use crate::trace;
use crate::types::DType;

/// The determinant.
#[track_caller]
pub fn det(a: &Tensor) -> Tensor {
    let wide = squares("det", a);
    let _site = trace::attribute_to_caller();
    let factored = Factored::new(&wide);
    let determinant = factored.determinant();
    let gradient = move |grad: &Tensor, _: &Tensor| [for_matrix(grad) * cofactors(&factored)];
    determinant.with_grad([&wide], gradient).cast(a.dtype())
}

/// The determinant's sign, and the logarithm of its absolute value, which does not overflow.
#[track_caller]
pub fn slogdet(a: &Tensor) -> (Tensor, Tensor) {
    let wide = squares("slogdet", a);
    let _site = trace::attribute_to_caller();
    let factored = Factored::new(&wide);
    let pivots = factored.factors.diagonal();
    let sign = pivots.sign().prod(-1) * &factored.sign;
    let gradient = move |grad: &Tensor, _: &Tensor| [for_matrix(grad) * factored.transposed_inverse()];
    let logarithm = pivots.abs().log().sum(-1).with_grad([&wide], gradient);
    (sign.cast(a.dtype()), logarithm.cast(a.dtype()))
}

impl Factored {
    /// Without a gradient.
    fn determinant(&self) -> Tensor {
        let (mantissas, exponents) = split_factors(&self.factors.diagonal());
        times_power_of_two(&(mantissas.prod(-1) * &self.sign), &exponents.sum(-1))
    }
}

/// Mantissas and exponents of 2, for which no product of neighbouring mantissas on the last axis is far from 1, unless it is 0 or
/// not finite.
fn split_factors(factors: &Tensor) -> (Tensor, Tensor) {
    let last = factors.rank() - 1;
    let logarithms = factors.abs().log() / lit(std::f64::consts::LN_2);
    let totals = logarithms.isfinite().if_else(&logarithms, lit(0)).cumsum(-1).round();
    let exponents = &totals - totals.padded_with(last, [1, 0, 0], 0.0).sliced(last, 0, factors.size(-1), 1);
    (times_power_of_two(factors, &-&exponents), exponents)
}

/// In three steps, since the power alone may be out of range.
fn times_power_of_two(x: &Tensor, exponent: &Tensor) -> Tensor {
    let limit = if x.dtype() == DType::F64 { f64::MAX_EXP } else { f32::MAX_EXP } - 2;
    let mut product = x.clone();
    let mut rest = exponent.clone();
    for _ in 0..3 {
        let part = rest.minimum(lit(limit)).maximum(lit(-limit));
        product *= part.filled(2.0).pow(&part);
        rest -= part;
    }
    product
}

/// The determinant's gradient. With `U = D T`, where `D` has the pivots and a 1 for each that is 0, the adjugate of `a` is that of
/// `T` times `det(D) D⁻¹ L⁻¹ P`, with the sign of `P`. It works in `f64`, since `T` and `D⁻¹` may overflow where the result does not.
fn cofactors(Factored { a, factors, order, sign }: &Factored) -> Tensor {
    composite!("cofactors", (), [a, factors, order, sign], {
        let factors = &factors.cast(DType::F64);
        let pivots = factors.diagonal();
        let divisors = pivots.eq(lit(0)).if_else(lit(1), &pivots);
        let permutation = pick_rows(&identity_like(factors), &order.squeeze(-2));
        let rest = substituted(factors, &permutation, Triangle::UnitLower) / divisors.unsqueeze(-1);
        let adjugate =
            triangular_adjugate(&(factors.triu(0) / divisors.unsqueeze(-1)).detach()).precise_matmul(&rest);
        let (mantissas, exponents) = split_factors(&divisors);
        let scaled = adjugate.t() * for_matrix(&(mantissas.prod(-1) * sign.cast(DType::F64)));
        let input = a.clone();
        times_power_of_two(&scaled, &for_matrix(&exponents.sum(-1)))
            .cast(a.dtype())
            .with_grad([a], move |grad, _| [Curvature::at(&input).along(grad)])
    })
}

/// Of an upper triangular matrix whose diagonal has only ones and zeros.
fn triangular_adjugate(upper: &Tensor) -> Tensor {
    let inverse = substituted(upper, &identity_like(upper), Triangle::UnitUpper).detach();
    let is_singular = upper.diagonal().eq(lit(0)).any(..);
    // Each iteration extends the adjugate of a leading block by a row and a column, with no division.
    let extend = |j: &Tensor, [adjugate, determinant]: [&Tensor; 2]| {
        let columns = column_numbers(upper);
        let own = column(upper, j);
        let pivot = row(&own, j);
        let block = columns.lt(j).if_else(adjugate, lit(0));
        let added = row_numbers(upper).eq(j).if_else(determinant, -block.precise_matmul(&own));
        [columns.eq(j).if_else(added, block * &pivot), determinant * pivot]
    };
    let start = [inverse, for_matrix(&upper.diagonal().sum(-1)).filled(1.0)];
    let [adjugate, _] = repeat_while(upper.size(-1), start, |_| Some(is_singular.clone()), extend);
    adjugate
}

/// The second derivative of the determinant. In the bases of its singular vectors a matrix is diagonal, and the derivative is made
/// of the products of all but two of its singular values.
#[derive(Clone)]
struct Curvature {
    a: Tensor,
    u: Tensor,
    vh: Tensor,
    /// With the sign of `det(u @ vh)`, and 0 on the diagonal.
    products: Tensor,
    /// For each matrix, whether products of its inverse keep some digits.
    is_invertible: Tensor,
}

impl Curvature {
    fn at(a: &Tensor) -> Curvature {
        let (u, s, vh) = svd(&a.detach());
        let is_zero = s.eq(lit(0));
        let (mantissas, exponents) = split_factors(&is_zero.if_else(lit(1), &s));
        let without_pair = |x: &Tensor| for_matrix(&x.sum(-1)) - x.unsqueeze(-1) - x.unsqueeze(-2);
        let total = mantissas.prod(-1) * Factored::new(&u.precise_matmul(&vh)).determinant().sign();
        let scaled = for_matrix(&total) / mantissas.unsqueeze(-1) / mantissas.unsqueeze(-2);
        let vanishes = is_diagonal(a) | without_pair(&is_zero.cast(DType::I64)).gt(lit(0));
        let products = vanishes.if_else(lit(0), times_power_of_two(&scaled, &without_pair(&exponents)));
        let least = s.norm(Keep(-1)) * lit(a.dtype().widened_epsilon().sqrt());
        Curvature { a: a.clone(), u, vh, products, is_invertible: for_matrix(&s.gt(least).all(-1)) }
    }

    /// How the cofactors change as the matrix moves in this direction.
    fn along(&self, direction: &Tensor) -> Tensor {
        let Curvature { a, u, vh, products, .. } = self;
        let turned = u.t().precise_matmul(direction).precise_matmul(&vh.t());
        let diagonal = products.precise_matmul(&turned.diagonal().unsqueeze(-1));
        let change =
            u.precise_matmul(&is_diagonal(a).if_else(diagonal, -turned.t() * products)).precise_matmul(vh);
        let this = self.clone();
        let first = direction.clone();
        change.with_grad([a, direction], move |second, _| {
            [this.third_derivative(&first, second), this.along(second)]
        })
    }

    /// Along two directions. It goes through the inverse, so is NaN for a matrix that is nearly singular.
    fn third_derivative(&self, first: &Tensor, second: &Tensor) -> Tensor {
        let factored = Factored::new(&self.a);
        let [p, q] = [first, second].map(|direction| factored.solve(direction, false));
        let trace = |x: &Tensor| for_matrix(&x.diagonal().sum(-1));
        let pq = p.precise_matmul(&q);
        let multiple = identity_like(&p) * (trace(&p) * trace(&q) - trace(&pq));
        let sum = multiple - trace(&p) * &q - trace(&q) * &p + pq + q.precise_matmul(&p);
        let transposed_inverse = factored.transposed_inverse().nan_unless(&self.is_invertible);
        // The rule of `det` would trace this one again, without end.
        let (sign, logarithm) = slogdet(&self.a);
        sum.t().precise_matmul(&(transposed_inverse * for_matrix(&(sign * logarithm.exp()))))
    }
}
