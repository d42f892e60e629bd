//! Multiplies and transposes matrices that are in cache, a tile of registers at a time.
//!
//! The left operand is read one element at a time, so it may lie any way and is never copied. That suits weights and a cache of
//! keys, which are read once, and which `gemm` would pack first.

use super::matrix::{Address, Indirect, Left, Matrix};
use super::vector::{LANES, Vector, on_unit};

/// So many rows of the right operand stay in the first cache, while the left one goes by.
pub const DEPTH_RUN: usize = 96;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "it is read through pointers")] [f32; LANES]);

/// Memory for a matrix whose rows are whole vectors.
#[derive(Default)]
pub struct Scratch(Vec<Line>);

impl Scratch {
    /// The matrix is not initialised, and lasts until the next call.
    pub fn matrix(&mut self, rows: usize, columns: usize) -> Matrix {
        self.0.reserve(rows * columns.div_ceil(LANES));
        Matrix {
            start: Address(self.0.as_mut_ptr().cast()),
            strides: [columns.next_multiple_of(LANES) as isize, 1],
        }
    }

    pub fn zeros(&mut self, rows: usize, columns: usize) -> Matrix {
        let matrix = self.matrix(rows, columns);
        // SAFETY: that has reserved the memory.
        unsafe { matrix.start.0.write_bytes(0, rows * matrix.strides[0] as usize) };
        matrix
    }
}

/// What the 32-bit words of a product's operands hold.
pub trait Factors<V: Vector, A: Left = Matrix>: Sized {
    /// How many of them along the depth belong together.
    const WORDS: usize = 1;

    unsafe fn mul_add(left: V, right: V, sum: V) -> V;

    /// Adds the product of the first `WORDS` columns of `a` and rows of `b`.
    #[inline(always)]
    unsafe fn add_run<const ROWS: usize, const WIDTH: usize>(sums: &mut [[V; WIDTH]; ROWS], a: A, b: Matrix) {
        add_outer_product::<V, A, Self, ROWS, WIDTH>(sums, a, b);
    }
}

pub struct Floats;

impl<V: Vector, A: Left> Factors<V, A> for Floats {
    #[inline(always)]
    unsafe fn mul_add(left: V, right: V, sum: V) -> V {
        left.mul_add(right, sum)
    }
}

on_unit! {
    /// Sets `c` to `a @ b`, or with `adds` adds that to it. The sizes are the rows, the columns and the depth.
    ///
    /// # Safety
    /// The matrices must have those sizes, with the rows of `b` and `c` dense and padded to whole vectors.
    pub unsafe fn multiply<V>(sizes: [usize; 3], matrices: [Matrix; 3], adds: bool) {
        let [a, b, c] = matrices;
        multiply_as::<V, _, Floats>(sizes, a, [b, c], adds);
    }
}

on_unit! {
    /// # Safety
    /// As for [`multiply`].
    pub unsafe fn multiply_indirect<V>(sizes: [usize; 3], a: Indirect, others: [Matrix; 2], adds: bool) {
        multiply_as::<V, _, Floats>(sizes, a, others, adds);
    }
}

/// As [`multiply`], with a depth in words.
#[inline(always)]
pub unsafe fn multiply_as<V: Vector, A: Left, F: Factors<V, A>>(
    sizes: [usize; 3],
    a: A,
    [b, c]: [Matrix; 2],
    adds: bool,
) {
    let ([rows, columns, depth], run) = (sizes, DEPTH_RUN - DEPTH_RUN % F::WORDS);
    let mut column = 0;
    while column < columns {
        let width = 1 << (columns - column).div_ceil(LANES).min(V::TILE_WIDTH).ilog2();
        for first in (0..depth.max(1)).step_by(run) {
            let a = a.rest(0, first);
            let parts = [b.at(first, column), c.at(0, column)];
            let (len, adds) = (run.min(depth - first), adds || first > 0);
            match width {
                4 if V::TILE_WIDTH >= 4 => strip::<V, A, F, 4>(rows, len, a, parts, adds),
                2 if V::TILE_WIDTH >= 2 => strip::<V, A, F, 2>(rows, len, a, parts, adds),
                _ => strip::<V, A, F, 1>(rows, len, a, parts, adds),
            }
        }
        column += width * LANES;
    }
}

#[inline(always)]
unsafe fn strip<V: Vector, A: Left, F: Factors<V, A>, const WIDTH: usize>(
    rows: usize,
    depth: usize,
    a: A,
    [b, c]: [Matrix; 2],
    adds: bool,
) {
    let mut row = 0;
    while row < rows {
        let a = a.rest(row, 0);
        let parts = [b, c.at(row, 0)];
        row += match rows - row {
            6 | 7 | 9.. => tile::<V, A, F, 6, WIDTH>(depth, a, parts, adds),
            4.. => tile::<V, A, F, 4, WIDTH>(depth, a, parts, adds),
            _ => tile::<V, A, F, 1, WIDTH>(depth, a, parts, adds),
        };
    }
}

/// Gives the number of rows done.
#[inline(always)]
unsafe fn tile<V: Vector, A: Left, F: Factors<V, A>, const ROWS: usize, const WIDTH: usize>(
    depth: usize,
    a: A,
    [b, c]: [Matrix; 2],
    adds: bool,
) -> usize {
    let mut sums = [[V::splat(0.0); WIDTH]; ROWS];
    for run in 0..depth / F::WORDS {
        F::add_run(&mut sums, a.rest(0, run * F::WORDS), b.at(run * F::WORDS, 0));
    }
    for (row, sums) in sums.iter().enumerate() {
        for (column, &sum) in sums.iter().enumerate() {
            let place = c.at(row, 0).start.0.add(column * LANES);
            (if adds { sum.add(V::load(place)) } else { sum }).store(place);
        }
    }
    ROWS
}

/// That of the first column of `a` and the first row of `b`.
#[inline(always)]
pub unsafe fn add_outer_product<
    V: Vector,
    A: Left,
    F: Factors<V, A>,
    const ROWS: usize,
    const WIDTH: usize,
>(
    sums: &mut [[V; WIDTH]; ROWS],
    a: A,
    b: Matrix,
) {
    let mut right = [V::splat(0.0); WIDTH];
    for (column, right) in right.iter_mut().enumerate() {
        *right = V::load(b.start.0.add(column * LANES));
    }
    for (row, sums) in sums.iter_mut().enumerate() {
        let left = V::splat(a.rest(row, 0).first());
        for column in 0..WIDTH {
            sums[column] = F::mul_add(left, right[column], sums[column]);
        }
    }
}

on_unit! {
    /// # Safety
    /// The matrices must have these rows and columns, and must not overlap.
    pub unsafe fn copy<V>(sizes: [usize; 2], from: Matrix, to: Matrix) {
        let ([rows, columns], from, to) = match from.strides[1] {
            1 => (sizes, from, to),
            _ => ([sizes[1], sizes[0]], from.transposed(), to.transposed()),
        };
        if [from.strides[1], to.strides[1]] == [1; 2] {
            for row in 0..rows {
                to.at(row, 0).start.0.copy_from_nonoverlapping(from.at(row, 0).start.0, columns);
            }
            return;
        }
        let transposes = [from.strides[1], to.strides[0]] == [1; 2];
        let [whole_rows, whole_columns] = if transposes { [rows, columns].map(|it| it - it % LANES) } else { [0; 2] };
        for row in (0..whole_rows).step_by(LANES) {
            for column in (0..whole_columns).step_by(LANES) {
                transpose::<V>(from.at(row, column), to.at(row, column));
            }
        }
        for row in 0..rows {
            for column in (if row < whole_rows { whole_columns } else { 0 })..columns {
                *to.at(row, column).start.0 = *from.at(row, column).start.0;
            }
        }
    }
}

/// Each round of interleaving moves one bit of an element's row number into its lane number.
#[inline(always)]
unsafe fn transpose<V: Vector>(from: Matrix, to: Matrix) {
    let mut lines = [V::splat(0.0); LANES];
    for (row, line) in lines.iter_mut().enumerate() {
        *line = V::load(from.at(row, 0).start.0);
    }
    for _ in 0..LANES.ilog2() {
        let before = lines;
        for pair in 0..LANES / 2 {
            [lines[2 * pair], lines[2 * pair + 1]] = before[pair].interleave(before[pair + LANES / 2]);
        }
    }
    for (column, line) in lines.iter().enumerate() {
        line.store(to.at(0, column).start.0);
    }
}
