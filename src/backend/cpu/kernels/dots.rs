//! Products of a few rows with weights, straight from their bytes. These wait on memory, so the order of reading is what counts.

use std::ops::Range;

use super::encoded::{Rows, Sink, read, specialized};
use super::matrix::Matrix;
use super::vector::{LANES, Vector, on_unit};
use crate::target::kernel::Encoding;
use crate::types::Quantization;

/// So many sums side by side hide the time that each addition takes.
pub const DOTS: usize = 4;

/// The left operand of a product.
pub trait Dotted<V> {
    /// The products of one of its rows with the rows of weights at `starts`, still to be summed across the lanes.
    unsafe fn sums(&self, row: usize, encoding: Encoding, starts: [*const u8; DOTS]) -> [V; DOTS];
}

struct Exact {
    x: Matrix,
    depth: usize,
}

struct Sums<V> {
    x: *const f32,
    sums: [V; DOTS],
}

impl<V: Vector> Sink<V> for Sums<V> {
    #[inline(always)]
    unsafe fn take(&mut self, row: usize, columns: Range<usize>, [first, second]: [V; 2]) {
        let x = self.x.add(columns.start);
        self.sums[row] = second.mul_add(V::load(x.add(LANES)), first.mul_add(V::load(x), self.sums[row]));
    }
}

impl<V: Vector> Dotted<V> for Exact {
    #[inline(always)]
    unsafe fn sums(&self, row: usize, encoding: Encoding, starts: [*const u8; DOTS]) -> [V; DOTS] {
        let mut sink = Sums { x: self.x.at(row, 0).start.0, sums: [V::splat(0.0); DOTS] };
        read(encoding, starts, self.depth, &mut sink);
        sink.sums
    }
}

on_unit! {
    /// Sets `result` to `x @ weights.T`. The sizes are the rows, the columns and the depth.
    ///
    /// # Safety
    /// All must have those sizes, with the rows of `x` dense and padded to whole groups with zeros.
    pub unsafe fn dots<V>(sizes: [usize; 3], x: Matrix, weights: Rows, result: Matrix) {
        let [rows, columns, depth] = sizes;
        specialized!(weights => dots_with::<V>(&Exact { x, depth }, [rows, columns], weights, result))
    }
}

#[inline(always)]
pub unsafe fn dots_with<V: Vector>(
    x: &impl Dotted<V>,
    [rows, columns]: [usize; 2],
    weights: Rows,
    result: Matrix,
) {
    // Each sum has a run of columns to itself, so that its weights are one stream, however short their rows are.
    let run = columns.div_ceil(DOTS);
    for ahead in (0..V::PREFETCH_BYTES / DOTS).step_by(64) {
        for index in 0..DOTS {
            V::prefetch(weights.at(index * run, 0).start.wrapping_add(ahead));
        }
    }
    for step in 0..run {
        // Past the end, the last column is done again.
        let own: [usize; DOTS] = std::array::from_fn(|index| (index * run + step).min(columns - 1));
        let mut starts = [weights.start; DOTS];
        for index in 0..DOTS {
            starts[index] = weights.at(own[index], 0).start;
        }
        for row in 0..rows {
            for (column, sum) in own.into_iter().zip(totals(x.sums(row, weights.encoding, starts))) {
                *result.at(row, column).start.0 = sum;
            }
        }
    }
}

/// Interleaving lets the four share each addition.
#[inline(always)]
unsafe fn totals<V: Vector>([a, b, c, d]: [V; DOTS]) -> [f32; DOTS] {
    let ([first, second], mut lanes) = ([a.interleave(c), b.interleave(d)], [0f32; LANES]);
    let [low, high] = first[0].add(first[1]).interleave(second[0].add(second[1]));
    low.add(high).store(lanes.as_mut_ptr());
    std::array::from_fn(|index| (lanes[index] + lanes[4 + index]) + (lanes[8 + index] + lanes[12 + index]))
}
