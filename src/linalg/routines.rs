//! Each [`Routine`] of matrices in primitives, a row or a column at a time. The interpreter runs these, as does a backend that
//! has neither an op nor a kernel for one.

use super::matrix::{
    batch_of, column_numbers, for_matrix, identity_like, over, pick_rows, row_numbers, rows,
};
use crate::ir::Op;
use crate::target::Routine;
use crate::tensor::{Keep, Tensor, composite, lit};
use crate::trace::checked;
use crate::types::{DType, Type};

/// One with a single operand. No gradient flows through it.
pub fn call(routine: Routine, a: &Tensor) -> Tensor {
    composite!(routine.name(), (routine), [a = a.detach()], {
        match routine {
            Routine::Cholesky => cholesky(a),
            Routine::Lu => lu(a),
            Routine::Householder => householder(a),
            Routine::Jacobi => jacobi(a),
            Routine::Eigh => eigh(a),
            _ => unreachable!("it takes no lone matrix"),
        }
    })
}

/// `b` is not detached, so that `jvp` can see that a gradient which calls this is linear.
pub fn solve(routine: Routine, a: &Tensor, b: &Tensor) -> Tensor {
    composite!(routine.name(), (routine), [a = a.detach(), b], {
        match routine {
            Routine::SolveLower => substitute(a, b),
            _ => substitute(&a.flip([-2, -1]), &b.flip(-2)).flip(-2),
        }
    })
}

/// `next` is also given the count of the iterations before. It goes on while `continues`, and at most `count` times.
pub fn repeat_while<const N: usize>(
    count: usize,
    start: [Tensor; N],
    continues: impl Fn(&[Tensor]) -> Option<Tensor>,
    next: impl Fn(&Tensor, [&Tensor; N]) -> [Tensor; N],
) -> [Tensor; N] {
    if count == 0 {
        return start;
    }
    let end = checked(Tensor::looped(
        &[&start[..], &[Tensor::constant(0.0, Type::scalar(DType::I64))]].concat(),
        |state| continues(state).into_iter().fold(state[N].lt(lit(count as f64)), |a, b| a & b),
        |state| [&next(&state[N], std::array::from_fn(|i| &state[i]))[..], &[&state[N] + lit(1)]].concat(),
    ));
    std::array::from_fn(|i| end[i].clone())
}

fn repeat<const N: usize>(
    count: usize,
    start: [Tensor; N],
    next: impl Fn(&Tensor, [&Tensor; N]) -> [Tensor; N],
) -> [Tensor; N] {
    repeat_while(count, start, |_| None, next)
}

pub fn row(a: &Tensor, number: &Tensor) -> Tensor {
    Tensor::apply(Op::DynamicSlice { axis: a.rank() - 2, len: 1 }, &[a, number])
}

pub fn column(a: &Tensor, number: &Tensor) -> Tensor {
    Tensor::apply(Op::DynamicSlice { axis: a.rank() - 1, len: 1 }, &[a, number])
}

/// A row of `value`s for each matrix.
fn new_row(a: &Tensor, value: f64) -> Tensor {
    Tensor::constant(value, a.ty().with_size(a.rank() - 2, 1))
}

fn cholesky(a: &Tensor) -> Tensor {
    let [factor] = repeat(a.size(-1), [a.clone()], |j, [a]| {
        let own = column(a, j);
        let (root, columns) = (row(&own, j).sqrt(), column_numbers(a));
        let own = row_numbers(a).eq(j).if_else(&root, own / &root);
        [columns.gt(j).if_else(a - &own * own.t(), columns.eq(j).if_else(&own, a))]
    });
    factor
}

fn substitute(a: &Tensor, b: &Tensor) -> Tensor {
    let [x] = repeat(a.size(-1), [b.clone()], |j, [b]| {
        let (factors, rows) = (column(a, j), row_numbers(b));
        let solved = row(b, j) / row(&factors, j);
        [rows.gt(j).if_else(b - factors * &solved, rows.eq(j).if_else(&solved, b))]
    });
    x
}

fn lu(a: &Tensor) -> Tensor {
    let order = new_row(a, 0.0) + column_numbers(a);
    let packed = repeat(a.size(-1), [a.clone(), order, new_row(a, 1.0)], |j, [a, order, signs]| {
        let (rows, columns) = (row_numbers(a), column_numbers(a));
        let best = rows.ge(j).if_else(column(a, j).abs(), lit(-1)).argmax(-2);
        let swap = columns.eq(j).if_else(&best, columns.eq(&best).if_else(j, &columns));
        let a = pick_rows(a, &swap);
        let (own, pivot) = (column(&a, j), row(&column(&a, j), j));
        let factors = own / pivot.eq(lit(0)).if_else(lit(1), &pivot);
        let below = columns.gt(j).if_else(&a - &factors * row(&a, j), columns.eq(j).if_else(&factors, &a));
        let is_swapped = (columns.eq(j) & best.ne(j)).unsqueeze(-2);
        [rows.gt(j).if_else(below, a), pick_rows(&order.t(), &swap).t(), is_swapped.if_else(lit(-1), signs)]
    });
    Tensor::cat(packed, -2)
}

fn householder(a: &Tensor) -> Tensor {
    let packed = repeat(a.size(-1), [a.clone(), new_row(a, 0.0)], |j, [a, scales]| {
        let (rows, columns, own) = (row_numbers(a), column_numbers(a), column(a, j));
        let (head, tail) = (row(&own, j), rows.gt(j).if_else(&own, lit(0)));
        let rest = tail.square().sum(Keep(-2));
        let length = (head.square() + &rest).sqrt();
        let image = rest.eq(lit(0)).if_else(&head, head.lt(lit(0)).if_else(&length, -&length));
        let (normal, scale) =
            (rows.eq(j).if_else(lit(1), over(&tail, &(&head - &image))), over(&(&image - &head), &image));
        let reflected = a - &normal * (normal.t().precise_matmul(a) * &scale);
        let own = rows.gt(j).if_else(normal, rows.eq(j).if_else(image, own));
        [
            columns.gt(j).if_else(reflected, columns.eq(j).if_else(own, a)),
            columns.eq(j).if_else(scale, scales),
        ]
    });
    Tensor::cat(packed, -2)
}

/// Each row of the upper half is rotated with one of the lower. They change partners as in a round-robin tournament.
fn jacobi(a: &Tensor) -> Tensor {
    let (size, last) = (a.size(-1), a.rank() - 1);
    if size < 2 {
        return identity_like(a);
    }
    let half = size.div_ceil(2);
    let tolerance = a.dtype().widened_epsilon() * (size as f64).sqrt();
    let both = Tensor::cat([a, &identity_like(a)], -1).padded_with(last - 1, [0, size % 2, 0], 0.0);
    let flag = |value: f64| Tensor::constant(value, Type::new(DType::Bool, batch_of(a)));
    let round = |_: &Tensor, [both, has_rotated]: [&Tensor; 2]| {
        let (upper, lower) = (rows(both, 0, half), rows(both, half, half));
        let dot = |x: &Tensor, y: &Tensor| (x * y).sliced(last, 0, size, 1).sum(Keep(-1));
        let (first, second, product) = (dot(&upper, &upper), dot(&lower, &lower), dot(&upper, &lower));
        let is_skew = product.abs().gt(first.sqrt() * second.sqrt() * lit(tolerance))
            & first.minimum(&second).gt(lit(a.dtype().widened_epsilon().powi(3)));
        let ratio = (second - first) / (product * lit(2));
        let root = (ratio.square() + lit(1)).sqrt();
        let tangent =
            is_skew.if_else((&ratio + ratio.lt(lit(0)).if_else(-&root, &root)).reciprocal(), lit(0));
        let cosine = (tangent.square() + lit(1)).sqrt().reciprocal();
        let (upper, lower) = ((&upper - &lower * &tangent) * &cosine, (&upper * &tangent + &lower) * &cosine);
        let seats = match half {
            1 => vec![upper, lower],
            _ => vec![
                rows(&upper, 0, 1),
                rows(&lower, 0, 1),
                rows(&upper, 1, half - 2),
                rows(&lower, 1, half - 1),
                rows(&upper, half - 1, 1),
            ],
        };
        [Tensor::cat(seats, -2), has_rotated | is_skew.any([-2, -1])]
    };
    let sweep = |_: &Tensor, [both, _]: [&Tensor; 2]| repeat(2 * half - 1, [both.clone(), flag(0.0)], round);
    let [both, _] =
        repeat_while(Routine::MAX_SWEEPS, [both, flag(1.0)], |state| Some(state[1].any(..)), sweep);
    rows(&both, 0, size).sliced(last, size, size, 1)
}

/// Once it has been shifted to be positive definite, its singular vectors are its eigenvectors.
fn eigh(a: &Tensor) -> Tensor {
    let vectors = jacobi(&(a + identity_like(a) * for_matrix(&a.norm([-2, -1])))).t();
    Tensor::cat([&vectors, &(a.precise_matmul(&vectors) * &vectors).sum(Keep(-2))], -2)
}
