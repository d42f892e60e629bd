//! Matrices over memory that a kernel was lent.

use std::ops::Range;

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

/// The left operand of a product, which is read one element at a time.
pub trait Left: Copy {
    /// What is left of it from this element on.
    fn rest(self, row: usize, column: usize) -> Self;

    /// # Safety
    /// It must have a row and a column.
    unsafe fn first(self) -> f32;
}

impl Left for Matrix {
    #[inline(always)]
    fn rest(self, row: usize, column: usize) -> Matrix {
        self.at(row, column)
    }

    #[inline(always)]
    unsafe fn first(self) -> f32 {
        // SAFETY: the caller's contract.
        unsafe { *self.start.0 }
    }
}

/// A matrix whose element lies at the sum of an offset for its row and one for its column, as the patches of an image do.
#[derive(Clone, Copy)]
pub struct Indirect {
    pub start: Address,
    pub rows: *const isize,
    pub columns: *const isize,
}

impl Left for Indirect {
    #[inline(always)]
    fn rest(self, row: usize, column: usize) -> Indirect {
        Indirect { rows: self.rows.wrapping_add(row), columns: self.columns.wrapping_add(column), ..self }
    }

    #[inline(always)]
    unsafe fn first(self) -> f32 {
        // SAFETY: the caller's contract.
        unsafe { *self.start.at(*self.rows).at(*self.columns).0 }
    }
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
