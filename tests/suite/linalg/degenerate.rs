//! Matrices that are singular, badly scaled or have repeated values. A derivative is right, or else NaN.

use markstep::linalg::{det, eigh, lstsq, pinv, qr, svd};
use markstep::prelude::*;
use markstep::{jit, jvp};

use crate::helpers::*;

fn diagonal(elements: &[f32]) -> Tensor {
    Tensor::eye(elements.len()) * Tensor::new(elements)
}

fn orthogonal(seed: f64, size: usize) -> Tensor {
    qr(&(wave(seed, &[size, size]).pow(3) + Tensor::eye(size) * 0.3)).0
}

#[track_caller]
fn assert_right_or_nan(actual: &Tensor, expected: &Tensor) {
    assert_close(&actual.isnan().if_else(expected, actual), &values(expected), 1e-4);
}

/// Of a 3 by 3 matrix, written out.
fn triple_product(a: &Tensor) -> Tensor {
    let rolled = |row: i64, by: i64| a.i(row).index_select(0, &((Tensor::arange(3) + by) % 3));
    (a.i(0) * (rolled(1, 1) * rolled(2, 2) - rolled(1, 2) * rolled(2, 1))).sum(..)
}

fn singular_matrices() -> [Tensor; 7] {
    [
        diagonal(&[1e6, 1.0, 0.0]),
        Tensor::new([[1f32, 2.0, 3.0], [4.0, 5.0, 6.0], [7.0, 8.0, 9.0]]),
        Tensor::new([[0f32, 1.0, 2.0], [0.0, 0.0, 3.0], [0.0, 0.0, 0.0]]),
        Tensor::new([[0f32, 1.0, 2.0], [0.0, 4.0, 3.0], [0.0, 5.0, 1.0]]),
        Tensor::new([[1f32, 2.0, 3.0], [2.0, 4.0, 1.0], [4.0, 8.0, 5.0]]),
        Tensor::ones([3, 3]),
        Tensor::zeros([3, 3]),
    ]
}

#[test]
fn the_gradient_of_a_singular_determinant_is_its_cofactors() {
    on_both(|| {
        for a in singular_matrices() {
            assert_close(&grad(&a, det), &values(&grad(&a, triple_product)), 1e-5);
        }
    });
}

#[test]
fn a_determinant_and_its_gradient_overflow_only_if_they_must() {
    on_both(|| {
        let huge = Tensor::eye(3) * 1e13;
        assert_close(&(grad(&huge, det) / 1e26), &values(&Tensor::eye(3)), 1e-6);
        assert_close(&(grad(&(Tensor::eye(3) * 1e-15), det) * 1e30), &values(&Tensor::eye(3)), 1e-6);
        assert_close(&det(&huge), &[f64::INFINITY], 0.0);
        let mixed = diagonal(&[1e30, 1e30, 1e-30, 1e-30]);
        assert_close(&det(&mixed), &[1.0], 1e-6);
        assert_close(&(grad(&mixed, det) * &mixed), &values(&Tensor::eye(4)), 1e-6);
    });
}

#[test]
fn cofactors_survive_a_ratio_of_elements_that_overflows() {
    on_both(|| {
        for [a, b, d] in [[1e-20f32, 1e20, 1.0], [1.0, 1e20, 1e-20], [1e20, 1e-20, 1.0]] {
            let gradient = grad(&Tensor::new([[a, b], [0.0, d]]), det);
            assert_close(&(gradient / Tensor::new([[d, 1.0], [b, a]])), &[1.0, 0.0, -1.0, 1.0], 1e-6);
        }
    });
}

#[test]
fn a_determinant_has_its_higher_derivatives() {
    on_interpreter(|| {
        let along =
            |f: &dyn Fn(&Tensor) -> Tensor, seed: f64, a: &Tensor| (grad(a, f) * wave(seed, &[3, 3])).sum(..);
        let second = |f: fn(&Tensor) -> Tensor, a: &Tensor| grad(a, |a| along(&f, 1.0, a));
        let third = |f: fn(&Tensor) -> Tensor, a: &Tensor| grad(a, |a| along(&|a| along(&f, 1.0, a), 2.0, a));
        for a in singular_matrices() {
            let expected = values(&second(triple_product, &a));
            assert_close(&second(det, &a), &expected, 1e-4);
            assert_close(&jvp(&a, &wave(1.0, &[3, 3]), |a| grad(a, det)).1, &expected, 1e-4);
            assert_right_or_nan(&third(det, &a), &third(triple_product, &a));
        }
        let a = wave(0.0, &[3, 3]) + Tensor::eye(3) * 2;
        assert_close(&third(det, &a), &values(&third(triple_product, &a)), 1e-4);
    });
}

fn through_svd(a: &Tensor) -> Tensor {
    let (u, s, vh) = svd(a);
    (u * s).matmul(&vh)
}

fn through_eigh(a: &Tensor) -> Tensor {
    let (values, vectors) = eigh(a);
    (&vectors * values).matmul(&vectors.t())
}

#[test]
fn repeated_singular_values_give_no_wrong_derivative() {
    on_both(|| {
        let tall = Tensor::new([[1f32, 0.0], [0.0, 0.0], [0.0, 0.0]]);
        for a in [Tensor::eye(2), orthogonal(0.0, 3) * 3, Tensor::zeros([2, 2]), tall] {
            let weights = (Tensor::arange(a.numel()) + 1.0).reshape(a.shape());
            assert_right_or_nan(&grad(&a, |a| (through_svd(a) * &weights).sum(..)), &weights);
            assert_right_or_nan(&jvp(&a, &weights, through_svd).1, &weights);
        }
    });
}

#[test]
fn repeated_eigenvalues_give_no_wrong_derivative() {
    on_both(|| {
        let (q, weights) = (orthogonal(0.0, 3), wave(1.0, &[3, 3]) + wave(1.0, &[3, 3]).t());
        let rotated = q.matmul(&diagonal(&[1.0, 1.0, 3.0])).matmul(&q.t());
        for a in [Tensor::eye(3), rotated, Tensor::zeros([3, 3])] {
            let loss = |a: &Tensor| (through_eigh(a) * &weights).sum(..);
            assert_right_or_nan(&grad(&a, loss), &weights);
            assert_right_or_nan(&grad(&a, jit(loss)), &weights);
            let slope = |a: &Tensor| (grad(a, |a| eigh(a).0.square().sum(..)) * &weights).sum(..);
            assert_right_or_nan(&grad(&a, slope), &(&weights * 2));
        }
    });
}

#[test]
fn singular_values_and_vectors_from_two_calls_give_no_wrong_gradient() {
    on_both(|| {
        let weights = Tensor::new([[1f32, 2.0], [3.0, 4.0]]);
        let loss = |a: &Tensor| {
            let (u, _, vh) = svd(a);
            ((u * svd(a).1).matmul(&vh) * &weights).sum(..)
        };
        for a in [Tensor::eye(2), orthogonal(0.0, 2), Tensor::zeros([2, 2])] {
            assert_right_or_nan(&grad(&a, loss), &weights);
        }
        assert_close(&grad(&diagonal(&[2.0, 1.0]), loss), &values(&weights), 1e-5);
    });
}

#[test]
fn eigenvalues_and_vectors_from_two_calls_give_no_wrong_gradient() {
    on_both(|| {
        let weights = wave(1.0, &[3, 3]) + wave(1.0, &[3, 3]).t();
        // A shift by the repeated value leaves its vectors a gradient of exactly 0.
        for shift in [0.0, 1.0] {
            let loss = |a: &Tensor| {
                let vectors = eigh(a).1;
                ((&vectors * (eigh(a).0 - shift)).matmul(&vectors.t()) * &weights).sum(..)
            };
            assert_right_or_nan(&grad(&Tensor::eye(3), loss), &weights);
            assert_right_or_nan(&grad(&diagonal(&[3.0, 1.0, 1.0]), loss), &weights);
            assert_close(&grad(&diagonal(&[3.0, 2.0, 1.0]), loss), &values(&weights), 1e-5);
        }
    });
}

#[test]
fn the_values_alone_keep_their_gradient_where_they_repeat() {
    on_both(|| {
        let identity = Tensor::eye(2);
        assert_close(&grad(&identity, |a| svd(a).1.sum(..)), &[1.0, 0.0, 0.0, 1.0], 1e-6);
        assert_close(&grad(&identity, jit(|a: &Tensor| eigh(a).0.sum(..))), &[1.0, 0.0, 0.0, 1.0], 1e-6);
    });
}

#[test]
fn the_vectors_alone_give_no_wrong_gradient_where_values_repeat() {
    on_both(|| {
        let nearest_rotation = |a: &Tensor| {
            let (u, _, vh) = svd(a);
            (u.matmul(&vh) * Tensor::new([[1f32, 2.0], [3.0, 4.0]])).sum(..)
        };
        let turning = Tensor::new([[0f32, -0.5], [0.5, 0.0]]);
        assert_right_or_nan(&grad(&Tensor::eye(2), nearest_rotation), &turning);
        assert_close(&grad(&diagonal(&[1.5, 0.5]), nearest_rotation), &values(&turning), 1e-6);
        let leading = |a: &Tensor| eigh(a).1.i((1, 2));
        let expected = Tensor::new([[0f32, 0.25, 0.0], [0.25, 0.0, 0.0], [0.0, 0.0, 0.0]]);
        assert_right_or_nan(&grad(&diagonal(&[3.0, 1.0, 1.0]), leading), &expected);
        assert_close(&grad(&diagonal(&[3.0, 1.0, 1.0 + f32::EPSILON]), leading), &values(&expected), 1e-6);
    });
}

/// The powers of 0, 1, 2 and so on, as columns.
fn powers(height: usize, width: usize) -> Tensor {
    Tensor::arange(height).unsqueeze(1).pow(Tensor::arange(width)).cast(DType::F32)
}

#[test]
fn least_squares_keep_a_small_column_beside_a_large_one() {
    on_xla(|_| {
        for (height, x) in [(4_000, &[5f32, 2.0][..]), (100_000, &[5.0, 2.0]), (4_000, &[5.0, 2.0, 1.0])] {
            let (a, x) = (powers(height, x.len()), Tensor::new(x));
            assert_close(&lstsq(&a, &a.matmul(&x)), &values(&x), 1e-5);
        }
        let a = powers(4_000, 2);
        assert_close(&pinv(&a).matmul(&a), &[1.0, 0.0, 0.0, 1.0], 1e-3);
    });
}

#[test]
fn dependent_columns_of_any_size_give_the_shortest_solution() {
    on_both(|| {
        let (ones, x) = (Tensor::ones(50), wave(0.0, &[50]) * 100);
        let a = Tensor::stack([&ones, &x, &(&x * 3), &ones.zeros_like()], 1);
        assert_close(&lstsq(&a, &(x * 10 + 5)), &[5.0, 1.0, 3.0, 0.0], 1e-4);
    });
}

#[test]
fn a_truncated_factorization_keeps_its_gradient_beside_values_that_are_nearly_zero() {
    on_xla(|_| {
        markstep::seed(0);
        let a = Tensor::randn([12, 3]).matmul(&Tensor::randn([3, 8]));
        let loss = |a: &Tensor| {
            let (u, s, vh) = svd(a);
            let leading = (u.narrow(1, 0, 2) * s.narrow(0, 0, 2)).matmul(&vh.narrow(0, 0, 2));
            (leading * wave(0.0, &[12, 8])).sum(..)
        };
        let expected = values(&grad(&a.cast(DType::F64), loss));
        assert!(expected.iter().all(|it| it.is_finite()));
        assert_close(&grad(&a, loss), &expected, 1e-4);
    });
}

#[test]
fn the_cofactors_of_a_large_matrix_follow_from_its_inverse() {
    on_xla(|_| {
        markstep::seed(0);
        let a = Tensor::randn([2, 40, 40]).cast(DType::F64) / 4.0;
        let expected = markstep::linalg::inv(&a).t() * det(&a).reshape([2, 1, 1]);
        assert_close(&grad(&a, |a| det(a).sum(..)), &values(&expected), 1e-9);
        // A singular neighbour in the batch makes both go without division.
        let batch = Tensor::stack([a.i(0), a.i(1).zeros_like()], 0);
        assert_close(&grad(&batch, |a| det(a).sum(..)).i(0), &values(&expected.i(0)), 1e-9);
    });
}
