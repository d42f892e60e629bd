//! One thread's product of matrices, by [`panels`] or by the `gemm` crate.

use std::ops::Range;

use super::matrix::{Address, Matrix};
use super::panels;
use crate::hlo::MAX_RUN;

/// The elements in a cache line.
const LINE: usize = 16;
/// Fewer rows than this would leave a vector partly empty.
const MIN_TRANSPOSED_ROWS: usize = 8;
/// A result is transposed only while it fits in a core's cache.
const MAX_TRANSPOSED_ELEMENTS: usize = 1 << 16;

/// Sets `c` to the sum of `parts`, each a product with a depth of at most `depth`. `multiply` sets a matrix to one of them, or adds
/// that to it. Long sums are added in halves, so that rounding error grows only with the logarithm of their length.
///
/// # Safety
/// `c` must have the given sizes, and nothing else may touch it meanwhile.
pub unsafe fn sum_of_products(
    [rows, columns, depth]: [usize; 3],
    c: Matrix,
    parts: Range<usize>,
    multiply: &impl Fn(usize, Matrix, bool),
) {
    if parts.len() > 1 && parts.len() * depth > MAX_RUN {
        let middle = parts.start + parts.len() / 2;
        let mut buffer = Vec::with_capacity(rows * columns);
        let is_by_rows = c.strides[0].abs() >= c.strides[1].abs();
        let strides = if is_by_rows { [columns as isize, 1] } else { [1, rows as isize] };
        let second = Matrix { start: Address(buffer.as_mut_ptr()), strides };
        let ([outer, inner], [total, more]) = match is_by_rows {
            true => ([rows, columns], [c, second]),
            false => ([columns, rows], [c.transposed(), second.transposed()]),
        };
        // SAFETY: the caller's contract. The buffer has room for a sum, which sets all of it.
        unsafe {
            sum_of_products([rows, columns, depth], c, parts.start..middle, multiply);
            sum_of_products([rows, columns, depth], second, middle..parts.end, multiply);
            for i in 0..outer {
                (0..inner).for_each(|j| *total.at(i, j).start.0 += *more.at(i, j).start.0);
            }
        }
        return;
    }
    for part in parts.clone() {
        multiply(part, c, part > parts.start);
    }
}

/// A product's depth, in runs that one total can take.
#[derive(Clone, Copy)]
pub struct Runs {
    depth: usize,
    pub count: usize,
    pub len: usize,
}

impl Runs {
    pub fn of(depth: usize) -> Runs {
        let count = depth.div_ceil(MAX_RUN).max(1);
        let len = depth.div_ceil(count).next_multiple_of(if count > 1 { LINE } else { 1 });
        Runs { depth, count, len }
    }

    pub fn get(self, run: usize) -> Range<usize> {
        run * self.len..self.depth.min((run + 1) * self.len)
    }
}

/// Sets `c` to `a @ b`, or with `adds` adds that to it.
///
/// # Safety
/// The matrices must have the given sizes, and nothing else may touch `c` meanwhile.
pub unsafe fn multiply(sizes: [usize; 3], [a, b, c]: [Matrix; 3], adds: bool) {
    // SAFETY: the caller's contract.
    unsafe {
        match panels::unit_for(sizes, [a, b, c]) {
            Some(unit) => panels::multiply(unit, sizes, [a, b, c], adds),
            None => multiply_with_gemm(sizes, [a, b, c], adds),
        }
    }
}

/// # Safety
/// As for [`multiply`].
unsafe fn multiply_with_gemm(sizes: [usize; 3], [a, b, c]: [Matrix; 3], adds: bool) {
    let [rows, columns, depth] = sizes;
    // `gemm` copies the operand whose vectors lie along the result's, and slowly if it has to transpose it, as it does
    // a linear layer's weights. For a small batch it is quicker to transpose the other operand and the result.
    let transposes = !adds
        && [b.strides[0], c.strides[1]] == [1; 2]
        && (MIN_TRANSPOSED_ROWS..columns).contains(&rows)
        && rows * columns <= MAX_TRANSPOSED_ELEMENTS
        && (columns - rows) * depth > 2 * rows * columns;
    if !transposes {
        // SAFETY: the caller's contract.
        return unsafe { call_gemm(sizes, [a, b, c], adds) };
    }
    let mut buffer = Vec::with_capacity(rows * columns);
    let transposed = Matrix { start: Address(buffer.as_mut_ptr()), strides: [1, rows as isize] };
    // SAFETY: the caller's contract. The buffer has room for the product, which sets all of it.
    unsafe {
        call_gemm(sizes, [a, b, transposed], false);
        for first in (0..columns).step_by(LINE) {
            for row in 0..rows {
                (first..columns.min(first + LINE))
                    .for_each(|column| *c.at(row, column).start.0 = *transposed.at(row, column).start.0);
            }
        }
    }
}

/// # Safety
/// As for [`multiply`].
unsafe fn call_gemm([rows, columns, depth]: [usize; 3], [a, b, c]: [Matrix; 3], adds: bool) {
    let [a_row, a_column] = a.strides;
    let [b_row, b_column] = b.strides;
    let [c_row, c_column] = c.strides;
    let (a, b, c, serial) =
        (a.start.0.cast_const(), b.start.0.cast_const(), c.start.0, gemm::Parallelism::None);
    // SAFETY: the caller's contract.
    #[rustfmt::skip]
    unsafe {
        gemm::gemm(
            rows, columns, depth, c, c_column, c_row, adds, a, a_column, a_row, b, b_column, b_row,
            1.0, 1.0, false, false, false, serial,
        );
    };
}

#[cfg(test)]
mod tests {
    use super::super::Available;
    use super::*;

    type Way = unsafe fn([usize; 3], [Matrix; 3], bool);

    /// Small whole numbers, by rows, by columns, or backwards with gaps.
    fn matrix(storage: &mut Vec<f32>, [rows, columns]: [usize; 2], layout: usize) -> Matrix {
        *storage = (0..2 * rows * columns).map(|index| (index * index % 7) as f32 - 3.0).collect();
        let rows = rows as isize;
        let columns = columns as isize;
        let (first, strides) =
            [(0, [columns, 1]), (0, [1, rows]), (2 * rows * columns - 1, [-2 * columns, -2])][layout];
        Matrix { start: Address(storage.as_mut_ptr()).at(first), strides }
    }

    /// A processor takes only one of the two ways for each product.
    #[test]
    fn panels_and_gemm_multiply_matrices_that_lie_any_way() {
        let by_panels = |sizes, matrices, adds| {
            // SAFETY: the matrices have these sizes.
            unsafe { panels::multiply(Available::up_to(usize::MAX), sizes, matrices, adds) }
        };
        let ways: [Way; 2] = [by_panels, multiply_with_gemm];
        for sizes @ [rows, columns, depth] in [[3, 5, 2], [9, 70, 100], [50, 32, 17]] {
            for case in 0..27 * 4 {
                let way = ways[case / 27 % 2];
                let adds = case / 54 == 1;
                let [a, b, c] = &mut [Vec::new(), Vec::new(), Vec::new()];
                let a = matrix(a, [rows, depth], case % 3);
                let b = matrix(b, [depth, columns], case / 3 % 3);
                let c = matrix(c, [rows, columns], case / 9 % 3);
                // SAFETY: every index is within the sizes.
                let read = |matrix: Matrix, row, column| unsafe { *matrix.at(row, column).start.0 };
                let places = || (0..rows).flat_map(|row| (0..columns).map(move |column| (row, column)));
                let expected = Vec::from_iter(places().map(|(row, column)| {
                    let sum: f32 = (0..depth).map(|k| read(a, row, k) * read(b, k, column)).sum();
                    if adds { sum + read(c, row, column) } else { sum }
                }));
                // SAFETY: as above.
                unsafe { way(sizes, [a, b, c], adds) };
                let actual = Vec::from_iter(places().map(|(row, column)| read(c, row, column)));
                assert!(actual == expected, "{sizes:?}, case {case}");
            }
        }
    }
}
