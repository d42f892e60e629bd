//! Matrices over memory that a kernel was lent.

use std::ops::Range;

use super::panels;
use crate::hlo::MAX_RUN;

/// The elements in a cache line.
const LINE: usize = 16;
/// Fewer rows than this would leave a vector partly empty.
const MIN_TRANSPOSED_ROWS: usize = 8;
/// A result is transposed only while it fits in a core's cache.
const MAX_TRANSPOSED_ELEMENTS: usize = 1 << 16;

/// An element of an array that the threads of one kernel share. They write only to different elements.
#[derive(Clone, Copy)]
pub struct Address(pub *mut f32);

// SAFETY: an address is only a number. Each use of one says why it is sound.
unsafe impl Sync for Address {}

impl Address {
    #[inline(always)]
    pub(super) fn at(self, offset: isize) -> Address {
        Address(self.0.wrapping_offset(offset))
    }
}

#[derive(Clone, Copy)]
pub struct Matrix {
    pub start: Address,
    /// From row to row, and from column to column.
    pub strides: [isize; 2],
}

impl Matrix {
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> Matrix {
        let offset = row as isize * self.strides[0] + column as isize * self.strides[1];
        Matrix { start: self.start.at(offset), ..self }
    }

    pub fn transposed(self) -> Matrix {
        Matrix { strides: [self.strides[1], self.strides[0]], ..self }
    }
}

/// Sets `c` to the sum of `a @ b` over `parts`, where `operands` gives `a`, `b` and a depth of at most `depth`. Long
/// sums are added in halves, so that rounding error grows only with the logarithm of their length.
///
/// # Safety
/// The matrices must have the given sizes, and last until the next call of `operands`. Nothing else may touch `c`
/// meanwhile.
pub unsafe fn sum_of_products(
    [rows, columns, depth]: [usize; 3],
    c: Matrix,
    parts: Range<usize>,
    operands: &mut impl FnMut(usize) -> ([Matrix; 2], usize),
) {
    if parts.len() > 1 && parts.len() * depth > MAX_RUN {
        let (middle, mut buffer) = (parts.start + parts.len() / 2, Vec::with_capacity(rows * columns));
        let is_by_rows = c.strides[0].abs() >= c.strides[1].abs();
        let strides = if is_by_rows { [columns as isize, 1] } else { [1, rows as isize] };
        let second = Matrix { start: Address(buffer.as_mut_ptr()), strides };
        let ([outer, inner], [total, more]) = match is_by_rows {
            true => ([rows, columns], [c, second]),
            false => ([columns, rows], [c.transposed(), second.transposed()]),
        };
        // SAFETY: the caller's contract. The buffer has room for a sum, which sets all of it.
        unsafe {
            sum_of_products([rows, columns, depth], c, parts.start..middle, operands);
            sum_of_products([rows, columns, depth], second, middle..parts.end, operands);
            for i in 0..outer {
                (0..inner).for_each(|j| *total.at(i, j).start.0 += *more.at(i, j).start.0);
            }
        }
        return;
    }
    for part in parts.clone() {
        let ([a, b], depth) = operands(part);
        // SAFETY: the caller's contract.
        unsafe { multiply([rows, columns, depth], [a, b, c], part > parts.start) };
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

    /// The parts of `a` and `b` that one run multiplies, and its length.
    pub fn operands(self, [a, b]: [Matrix; 2], run: usize) -> ([Matrix; 2], usize) {
        let start = run * self.len;
        ([a.at(0, start), b.at(start, 0)], self.len.min(self.depth - start))
    }
}

/// Sets `c` to `a @ b`, or with `adds` adds that to it.
///
/// # Safety
/// The matrices must have the given sizes, and nothing else may touch `c` meanwhile.
unsafe fn multiply(sizes: [usize; 3], [a, b, c]: [Matrix; 3], adds: bool) {
    if let Some(unit) = panels::unit_for(sizes, [a, b, c]) {
        // SAFETY: the caller's contract.
        return unsafe { panels::multiply(unit, sizes, [a, b, c], adds) };
    }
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
    let ([a_row, a_column], [b_row, b_column], [c_row, c_column]) = (a.strides, b.strides, c.strides);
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

/// A matrix whose rows may start anywhere.
pub struct Scattered<'a> {
    start: Address,
    rows: &'a [isize],
    columns: usize,
    column_stride: isize,
}

impl<'a> Scattered<'a> {
    /// `rows` are the offsets in `array` of column 0.
    pub fn new(array: Address, rows: &'a [isize], columns: Range<usize>, column_stride: isize) -> Self {
        let start = array.at(columns.start as isize * column_stride);
        Scattered { start, rows, columns: columns.len(), column_stride }
    }

    /// The matrix where it lies, if its rows are evenly spaced.
    pub fn in_place(&self) -> Option<Matrix> {
        let step = self.rows.get(1).map_or(1, |second| second - self.rows[0]);
        let is_even = self.rows.windows(2).all(|pair| pair[1] - pair[0] == step);
        is_even.then(|| Matrix {
            start: self.start.at(self.rows.first().map_or(0, |&row| row)),
            strides: [step, self.column_stride],
        })
    }

    /// A dense matrix of the same size in `buffer`, in the order that is quicker to copy to or from this one.
    pub fn stand_in(&self, buffer: &mut Vec<f32>) -> Matrix {
        buffer.clear();
        buffer.reserve(self.rows.len() * self.columns);
        let strides =
            if self.is_column_major() { [1, self.rows.len() as isize] } else { [self.columns as isize, 1] };
        Matrix { start: Address(buffer.as_mut_ptr()), strides }
    }

    fn is_column_major(&self) -> bool {
        self.rows.iter().all(|row| (row - self.rows[0]).abs() < self.column_stride.abs())
    }

    /// Calls `copy` with each element and its counterpart in `stand_in`, in the order that they lie here.
    pub fn pair_with(&self, stand_in: Matrix, copy: impl Fn(*mut f32, *mut f32)) {
        if self.is_column_major() {
            for column in 0..self.columns {
                let (own, other) =
                    (self.start.at(column as isize * self.column_stride), stand_in.at(0, column).start);
                (0..).zip(self.rows).for_each(|(index, &row)| copy(own.at(row).0, other.at(index).0));
            }
            return;
        }
        let mut order: Vec<usize> = (0..self.rows.len()).collect();
        order.sort_unstable_by_key(|&row| self.rows[row]);
        for row in order {
            let (own, other) = (self.start.at(self.rows[row]), stand_in.at(row, 0).start);
            (0..self.columns as isize)
                .for_each(|column| copy(own.at(column * self.column_stride).0, other.at(column).0));
        }
    }
}
