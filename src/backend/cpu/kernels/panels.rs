//! Multiplies matrices that lie any way, by the [tiles](super::tile) of one panel of the right operand at a time.
//!
//! Only that panel is ever copied, and by whole vectors. With AVX-512, `gemm` transposes an element at a time, which for a linear layer's
//! weights can take longer than the product.

use std::cell::RefCell;

use super::matrix::{Indirect, Left, Matrix};
use super::tile::{self, DEPTH_RUN, Scratch};
use super::vector::{Available, LANES};
use crate::target::kernel::Unit;

/// That of the widest tile.
const PANEL_WIDTH: usize = 4 * LANES;
/// So many rows of the left operand, and so much of their depth, stay in the second cache while the panels go by.
pub const BLOCK: [usize; 2] = [384, 3 * DEPTH_RUN];
/// For more rows than this, a panel whose rows are far apart is worth copying together.
const MAX_ROWS_IN_PLACE: usize = 48;

/// Of an operand that stays in the caches. `gemm` streams a larger one better.
const MAX_CACHED_ELEMENTS: usize = 1 << 20;

thread_local! {
    /// For a panel, and for the part of the result that it gives.
    pub(super) static SCRATCH: RefCell<[Scratch; 2]> = RefCell::default();
}

/// The unit to multiply these with, if that is quicker than `gemm`.
pub fn unit_for([rows, columns, depth]: [usize; 3], [a, b, c]: [Matrix; 3]) -> Option<Available> {
    let unit = Available::up_to(Unit::Avx512 as usize);
    // `gemm` has code of its own for a vector, and for a few sums.
    let has_tiles = rows.min(columns) > 1 && rows.max(columns) >= LANES / 2 && depth > 0;
    let is_cached = rows.max(columns) * depth <= MAX_CACHED_ELEMENTS;
    let transposes_the_larger = match c.strides[1] {
        1 => b.strides[1] != 1 && columns > rows,
        _ => a.strides[0] != 1 && rows > columns,
    };
    (unit.unit() == Unit::Avx512 && has_tiles && (is_cached || transposes_the_larger)).then_some(unit)
}

/// Sets `c` to `a @ b`, or with `adds` adds that to it. The sizes are the rows, the columns and the depth, which is not 0.
///
/// # Safety
/// The matrices must have those sizes, and nothing else may touch `c` meanwhile.
pub unsafe fn multiply(
    unit: Available,
    [rows, columns, depth]: [usize; 3],
    [a, b, c]: [Matrix; 3],
    adds: bool,
) {
    let as_it_is = ([rows, columns, depth], [a, b, c]);
    let transposed = ([columns, rows, depth], [b, a, c].map(Matrix::transposed));
    let (sizes, [a, b, c]) = std::cmp::min_by_key(as_it_is, transposed, |&(sizes, it)| effort(sizes, it));
    // SAFETY: the caller's contract.
    unsafe {
        by_blocks(
            unit,
            |unit, sizes, a, [b, c], adds| tile::multiply(unit, sizes, [a, b, c], adds),
            sizes,
            a,
            [b, c],
            adds,
        )
    }
}

/// # Safety
/// As for [`multiply`].
pub unsafe fn multiply_indirect(
    unit: Available,
    sizes: [usize; 3],
    a: Indirect,
    others: [Matrix; 2],
    adds: bool,
) {
    // SAFETY: the caller's contract.
    unsafe { by_blocks(unit, tile::multiply_indirect, sizes, a, others, adds) }
}

/// Multiplies matrices that are in cache.
type Tiles<A> = unsafe fn(Available, [usize; 3], A, [Matrix; 2], bool);

unsafe fn by_blocks<A: Left>(
    unit: Available,
    tiles: Tiles<A>,
    [rows, columns, depth]: [usize; 3],
    a: A,
    [b, c]: [Matrix; 2],
    adds: bool,
) {
    // A result that is copied is copied once.
    let block_depth = if c.strides[1] == 1 { BLOCK[1] } else { depth };
    let block_rows = rows.div_ceil(rows.div_ceil(BLOCK[0]));
    SCRATCH.with_borrow_mut(|scratch| {
        for first in (0..depth).step_by(block_depth) {
            for row in (0..rows).step_by(block_rows) {
                for column in (0..columns).step_by(PANEL_WIDTH) {
                    let sizes = [
                        block_rows.min(rows - row),
                        PANEL_WIDTH.min(columns - column),
                        block_depth.min(depth - first),
                    ];
                    let a = a.rest(row, first);
                    let parts = [b.at(first, column), c.at(row, column)];
                    // SAFETY: the parts lie within the caller's matrices.
                    unsafe { multiply_strip(unit, tiles, sizes, a, parts, adds || first > 0, scratch) };
                }
            }
        }
    });
}

/// In units of one vector's multiply-add, of which a core does two a cycle.
fn effort([rows, columns, depth]: [usize; 3], [_, b, c]: [Matrix; 3]) -> usize {
    let vectors = columns.div_ceil(LANES);
    // For each vector of a matrix.
    let copying = |matrix: Matrix, rows: usize| match matrix.strides {
        [_, 1] if columns.is_multiple_of(LANES) => 0,
        [_, 1] => 4,
        [1, _] if rows.min(columns) >= LANES => 10,
        _ => 2 * LANES.min(columns),
    };
    // A tile that is one vector wide waits for its loads.
    let multiplying = rows * depth * vectors.max(2);
    multiplying + vectors * (depth * copying(b, depth) + rows * copying(c, rows))
}

/// As [`multiply`], for a result that is at most one panel wide.
unsafe fn multiply_strip<A: Left>(
    unit: Available,
    tiles: Tiles<A>,
    [rows, width, depth]: [usize; 3],
    a: A,
    [b, c]: [Matrix; 2],
    adds: bool,
    [panel, strip]: &mut [Scratch; 2],
) {
    // Tiles read and write whole vectors.
    let has_vectors = |matrix: Matrix| matrix.strides[1] == 1 && width.is_multiple_of(LANES);
    let is_near = b.strides[0].unsigned_abs() <= 2 * PANEL_WIDTH || rows <= MAX_ROWS_IN_PLACE;
    // What a vector holds past the last column is never kept, but a subnormal there would be slow.
    let blank = |scratch: &mut Scratch, rows| {
        if width.is_multiple_of(LANES) { scratch.matrix(rows, width) } else { scratch.zeros(rows, width) }
    };
    let sums = if has_vectors(c) { c } else { blank(strip, rows) };
    let packed = (!has_vectors(b) || !is_near).then(|| blank(panel, DEPTH_RUN.min(depth)));
    // SAFETY: the caller's contract, and the scratch matrices have whole vectors.
    unsafe {
        if adds && !has_vectors(c) {
            tile::copy(unit, [rows, width], c, sums);
        }
        for first in (0..depth).step_by(DEPTH_RUN) {
            let len = DEPTH_RUN.min(depth - first);
            if let Some(packed) = packed {
                tile::copy(unit, [len, width], b.at(first, 0), packed);
            }
            let parts = [packed.unwrap_or(b.at(first, 0)), sums];
            tiles(unit, [rows, width, len], a.rest(0, first), parts, adds || first > 0);
        }
        if !has_vectors(c) {
            tile::copy(unit, [rows, width], sums, c);
        }
    }
}
