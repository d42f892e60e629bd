//! Factorizations of matrices large enough for every path of their kernels, by what defines them. Also the ops' other edges.

mod degenerate;

use markstep::fft::{self, StftOptions};
use markstep::linalg::{self, Triangle};
use markstep::prelude::*;
use markstep::{jit, seed, vmap};

use crate::helpers::*;

#[track_caller]
fn assert_near(actual: &Tensor, expected: &Tensor, tolerance: f64) {
    let error = value(&((actual - expected).abs().max(..) / expected.abs().max(..)));
    assert!(error <= tolerance, "{actual:?} is off by {error}");
}

#[test]
fn large_systems_are_solved() {
    let cases = [
        (&[300, 300][..], DType::F32, 2e-4),
        (&[3, 41, 41], DType::F64, 1e-11),
        (&[70, 17, 17], DType::F32, 2e-4),
    ];
    on_xla(|_| {
        for (shape, dtype, tolerance) in cases {
            seed(0);
            let (a, b) = (Tensor::randn(shape).cast(dtype), Tensor::randn([shape[1], 99]).cast(dtype));
            let definite = a.matmul(&a.t()) + Tensor::eye(shape[1]);
            let (factor, x) = (linalg::cholesky(&definite), linalg::solve(&a, &b));
            let results = [
                (factor.matmul(&factor.t()), definite.clone()),
                (definite.matmul(&linalg::cholesky_solve(&b, &factor)), b.clone()),
                (a.matmul(&x) / x.abs().max(..), &b / x.abs().max(..)),
                (linalg::slogdet(&definite).1, factor.diagonal().log().sum(-1) * 2),
            ];
            mark_step().unwrap();
            results.iter().for_each(|(actual, expected)| assert_near(actual, expected, 10.0 * tolerance));
        }
    });
}

#[test]
fn vectors_are_orthonormal_whatever_the_rank() {
    on_xla(|_| {
        let a = Tensor::randn([150, 20]).matmul(&Tensor::randn([20, 37]));
        let ((u, s, vh), (q, r), gram) = (linalg::svd(&a), linalg::qr(&a), a.t().matmul(&a));
        let (eigenvalues, vectors) = linalg::eigh(&gram);
        mark_step().unwrap();
        for basis in [&u, &vh, &q, &vectors] {
            assert_near(&basis.t().matmul(basis), &Tensor::eye(37), 2e-5);
        }
        assert_near(&(&u * &s).matmul(&vh), &a, 2e-5);
        assert_near(&q.matmul(&r), &a, 2e-5);
        assert_near(&eigenvalues.flip(0), &s.square(), 2e-5);
    });
}

/// XLA expands its ops in blocks of 128, and with the simplifier off, whatever is empty in them reaches its emitters.
#[test]
fn xlas_own_ops_take_the_sizes_at_their_edges() {
    on_xla_with(
        |config| config.kernels = false,
        |_| {
            for shape in [&[1, 1][..], &[2, 2], &[2, 1, 3, 3], &[129, 129]] {
                let (a, size) = (Tensor::randn(shape), shape[shape.len() - 1]);
                let definite = a.matmul(&a.t()) + Tensor::eye(size) * size;
                let (factor, (q, r), (values, vectors)) =
                    (linalg::cholesky(&definite), linalg::qr(&a), linalg::eigh(&definite));
                let results = [
                    (definite.matmul(&linalg::cholesky_solve(&a, &factor)), &a),
                    (q.matmul(&r), &a),
                    ((&vectors * values.unsqueeze(-2)).matmul(&vectors.t()), &definite),
                ];
                mark_step().unwrap();
                results.iter().for_each(|(actual, expected)| assert_near(actual, expected, 1e-4));
            }
        },
    );
}

#[test]
fn a_tall_least_squares_problem_needs_no_square_of_its_height() {
    on_xla(|_| {
        let (a, x) = (Tensor::randn([200_000, 3]), Tensor::new([1f32, -2.0, 3.0]));
        assert_near(&linalg::lstsq(&a, &a.matmul(&x)), &x, 1e-4);
    });
}

#[test]
fn a_bad_matrix_spoils_only_its_own_result() {
    on_both(|| {
        let a =
            Tensor::new([[[4f32, 2.0], [2.0, 2.0]], [[1.0, 2.0], [2.0, 4.0]], [[f32::NAN, 0.0], [0.0, 1.0]]]);
        let is_finite = |x: Tensor| x.isfinite().flatten(1, -1).all(1).to_vec::<bool>().unwrap();
        assert_close(&linalg::cholesky(&a).i(1..), &[f64::NAN; 8], 0.0);
        assert_eq!(is_finite(linalg::cholesky(&a)), [true, false, false]);
        assert_eq!(is_finite(linalg::inv(&a)), [true, false, false]);
        assert_eq!(is_finite(linalg::svd(&a).1), [true, true, false]);
        assert_eq!(is_finite(linalg::eigh(&a).0), [true, true, false]);
    });
}

#[test]
fn a_batched_routine_keeps_its_kernel_and_works_under_jit() {
    on_xla(|_| {
        let (a, rows) = (wave(0.0, &[3, 3]) + Tensor::eye(3) * 2, wave(1.0, &[4, 3]));
        let solved = vmap(&rows, |b| linalg::solve_triangular(&a, b, Triangle::Lower));
        assert!(pending_programs().contains("kernel"), "{}", pending_programs());
        assert_near(&solved.matmul(&a.tril(0).t()), &rows, 1e-5);
        let traced = jit(|a: &Tensor| linalg::slogdet(a).1);
        assert_near(&grad(&a, |a| traced(a)), &linalg::inv(&a).t(), 1e-5);
    });
}

#[test]
fn spectrograms_of_changing_lengths_stop_compiling() {
    let power =
        |len: usize| fft::stft(&wave(0.0, &[len]), &StftOptions::new(16).center(None)).power().sum(-1);
    on_xla(|runtime| {
        let mut compiles = Vec::new();
        for len in (0..14).map(|step| 200 + 4 * step) {
            assert_close(&power(len), &on_interpreter(|| values(&power(len))), 1e-4);
            compiles.push(runtime.metrics().compiles);
        }
        assert_eq!(compiles[8], compiles[13], "{compiles:?}");
    });
}

#[test]
fn the_last_write_to_a_place_gets_the_gradient() {
    on_both(|| {
        let x = Tensor::zeros(3);
        assert_eq!(
            values(&grad(&Tensor::ones(2), |it| x.scatter(0, &Tensor::new([1, 1]), it).sum(..))),
            [0.0, 1.0]
        );
    });
}

#[test]
fn misuse_names_the_op() {
    let x = Tensor::zeros([2, 3]);
    let cases: [(&dyn Fn() -> Tensor, &str); 8] = [
        (&|| linalg::cholesky(&x), "cholesky: needs square matrices, got f32[2, 3]"),
        (&|| linalg::solve(&Tensor::eye(3), &x), "solve: the two sides need"),
        (&|| fft::rfft(&x.i((.., ..0)), 1).real, "rfft: axis 1 must not be empty"),
        (&|| x.quantile(1.5, ..), "quantile: q must be from 0 to 1"),
        (&|| x.unfold(1, 4, 1), "unfold: needs"),
        (
            &|| x.index_put([Tensor::new(0)], Tensor::zeros(2), false),
            "index_put: the values must broadcast to [3]",
        ),
        (&|| x.interpolate(&markstep::ResizeOptions::scale(2.0)), "interpolate: needs [batch, channels"),
        (&|| x.squeeze(Keep(0)), "squeeze: Keep is for reductions"),
    ];
    for (misuse, expected) in cases {
        assert!(panic_message(misuse).contains(expected), "{}", panic_message(misuse));
    }
}

#[test]
fn a_full_svd_completes_the_thin_one_and_stays_orthogonal_as_it_moves() {
    on_interpreter(|| {
        for shape in [[5, 2], [2, 4]] {
            let a = wave(0.0, &shape).exp();
            let squares = |a: &Tensor| {
                let (u, _, vh) = linalg::svd_full(a);
                Tensor::cat([u.t().matmul(&u).reshape(-1), vh.matmul(&vh.t()).reshape(-1)], 0)
            };
            let (products, change) = markstep::jvp(&a, &wave(1.0, &shape), squares);
            let identities = Tensor::cat(shape.map(|size| Tensor::eye(size).reshape(-1)), 0);
            assert_close(&products, &values(&identities), 1e-5);
            assert_close(&change, &vec![0.0; change.numel()], 1e-4);
            let (u, s, vh) = linalg::svd_full(&a);
            assert_close(&(u.narrow(1, 0, 2) * s).matmul(&vh.narrow(0, 0, 2)), &values(&a), 1e-5);
        }
    });
}
