//! Products with encoded weights. Each weight is read from memory once, and no more than a panel of them is ever widened.

use std::ops::Range;

use super::dots::dots;
use super::encoded::{GROUP, Rows, decode};
use super::matrix::{Address, Matrix};
#[cfg(target_arch = "x86_64")]
use super::narrow::{Bytes, Integers, Pairs, RoundedRows};
use super::packing::{Packing, Widened};
use super::pool::{Pace, Pool, pieces, share, share_at};
use super::tile::{Scratch, copy, multiply};
use super::vector::{Available, LANES};
#[cfg(target_arch = "x86_64")]
use super::vector::{Avx2, Avx512};
use crate::hlo::MAX_RUN;
#[cfg(target_arch = "x86_64")]
use crate::target::kernel::Encoding::Blocks;
use crate::target::kernel::Product;

/// For more rows than this it pays to decode into a panel, and fill a vector's lanes with rows.
pub const MAX_DOTTED_ROWS: usize = 4;
/// The rows that are transposed together: the widest tile.
const BAND: usize = 4 * LANES;
/// A panel stays in the second cache. Its length is a multiple of every block's.
const PANEL_ROWS: usize = 96;
const PANEL_LEN: usize = 768;
/// Reading a weight from memory takes about as long as this many multiplications.
const WORK_PER_WEIGHT: usize = 32;

struct Linear<'a> {
    pool: &'a dyn Pool,
    unit: Available,
    sizes: [usize; 3],
    x: Matrix,
    weights: Rows,
    result: Matrix,
}

/// # Safety
/// The arrays must be those that the description was made for, and it must read whole blocks of the weights.
pub unsafe fn linear(
    pool: &dyn Pool,
    unit: Available,
    product: &Product,
    may_round: bool,
    weights: Rows,
    [x, result]: [Address; 2],
) {
    let Product { offsets, rows, columns, depth } = *product;
    let is_by_depth = depth.strides[1] == 1;
    let linear = Linear {
        pool,
        unit,
        sizes: [rows.size, columns.size, depth.size],
        x: Matrix { start: x.at(offsets[0]), strides: [rows.strides[0], depth.strides[0]] },
        weights: Rows {
            stride: if is_by_depth { columns } else { depth }.strides[1],
            ..weights.offset(offsets[1])
        },
        result: Matrix { start: result, strides: [rows.strides[2], columns.strides[2]] },
    };
    match is_by_depth {
        true if rows.size <= MAX_DOTTED_ROWS && depth.size <= LANES * MAX_RUN => linear.by_dots(may_round),
        true if may_round => linear.rounded(),
        true => linear.with_rows_in_lanes(Widened(unit)),
        false => linear.with_columns_in_lanes(),
    }
}

impl Linear<'_> {
    /// Runs `task` on the result's columns, `piece` at a time.
    fn share_columns(&self, pace: Pace, piece: usize, task: impl Fn(Range<usize>) + Sync) {
        let [rows, columns, depth] = self.sizes;
        let work = rows.max(WORK_PER_WEIGHT).saturating_mul(columns * depth);
        share_at(pace, self.pool, work, columns.div_ceil(piece), &|index| {
            task(index * piece..columns.min((index + 1) * piece))
        });
    }

    unsafe fn by_dots(&self, may_round: bool) {
        let &Linear { unit, sizes: [rows, _, depth], weights, result, .. } = self;
        let mut scratch = Scratch::default();
        let x = scratch.zeros(rows, depth.next_multiple_of(GROUP));
        copy(unit, [rows, depth], self.x, x);
        if may_round {
            #[cfg(target_arch = "x86_64")]
            if let Blocks(format) = weights.encoding {
                if Avx512::is_in(unit) {
                    return self.by_rounded_dots(RoundedRows::<Avx512>::new([rows, depth], x, format));
                } else if Avx2::is_in(unit) {
                    return self.by_rounded_dots(RoundedRows::<Avx2>::new([rows, depth], x, format));
                }
            }
        }
        self.share_dots(|own| {
            dots(unit, [rows, own.len(), depth], x, weights.at(own.start, 0), result.at(0, own.start));
        });
    }

    #[cfg(target_arch = "x86_64")]
    unsafe fn by_rounded_dots<V: Integers>(&self, x: RoundedRows<V>) {
        let &Linear { weights, result, .. } = self;
        self.share_dots(|own| x.dots(own.len(), weights.at(own.start, 0), result.at(0, own.start)));
    }

    fn share_dots(&self, task: impl Fn(Range<usize>) + Sync) {
        let [_, columns, _] = self.sizes;
        // Long runs keep the prefetching useful, and two for each thread let one start late.
        let piece = columns.div_ceil(2 * self.pool.threads()).next_multiple_of(LANES);
        self.share_columns(Pace::Burst, piece, task);
    }

    /// Where the processor has no faster way, nothing is rounded.
    unsafe fn rounded(&self) {
        #[cfg(target_arch = "x86_64")]
        if let Some(pairs) = Pairs::new(self.unit, self.weights, self.sizes[2]) {
            return self.with_rows_in_lanes(pairs);
        } else if Avx512::is_in(self.unit) {
            return self.in_bytes::<Avx512>();
        } else if Avx2::is_in(self.unit) {
            return self.in_bytes::<Avx2>();
        }
        self.with_rows_in_lanes(Widened(self.unit));
    }

    #[cfg(target_arch = "x86_64")]
    unsafe fn in_bytes<V: Integers>(&self) {
        use crate::types::Quantization::{Q4_0, Q4_1, Q4K, Q5_0, Q5_1, Q5K, Q6K, Q8_0};
        match self.weights.encoding {
            Blocks(format @ (Q4_0 | Q4_1 | Q4K)) => self.with_rows_in_lanes(Bytes::<V, 4>::new(format)),
            Blocks(format @ (Q5_0 | Q5_1 | Q5K)) => self.with_rows_in_lanes(Bytes::<V, 5>::new(format)),
            Blocks(Q6K) => self.with_rows_in_lanes(Bytes::<V, 6>::new(Q6K)),
            Blocks(Q8_0) if Bytes::<V, 8>::SUMMED_WORDS > 0 => {
                self.with_rows_in_lanes(Bytes::<V, 8>::new(Q8_0))
            }
            _ => self.with_rows_in_lanes(Widened(self.unit)),
        }
    }

    /// For weights that are `[columns, depth]`, as a layer's are. It computes the result transposed.
    unsafe fn with_rows_in_lanes(&self, packing: impl Packing) {
        let &Linear { unit, sizes: [rows, _, depth], x, weights, result, .. } = self;
        let (mut scratch, bands, lanes) = (Scratch::default(), rows.div_ceil(BAND), rows.min(BAND));
        let transposed = scratch.matrix(bands * depth, lanes);
        share(self.pool, WORK_PER_WEIGHT * rows * depth, bands, &|band| {
            let (to, len) = (transposed.at(band * depth, 0), BAND.min(rows - band * BAND));
            if !len.is_multiple_of(LANES) {
                to.start.0.write_bytes(0, depth * to.strides[0] as usize);
            }
            copy(unit, [len, depth], x.at(band * BAND, 0), to.transposed());
            packing.pack_activations([depth, len], to);
        });
        self.share_columns(Pace::Single, PANEL_ROWS, |own| {
            let [mut panel, mut sums] = <[Scratch; 2]>::default();
            let (panel, sums) = (
                panel.matrix(own.len(), packing.words(PANEL_LEN) + LANES),
                sums.matrix(bands * own.len(), lanes),
            );
            for run in pieces(depth, PANEL_LEN) {
                let panel =
                    packing.pack_weights([own.len(), run.len()], weights.at(own.start, run.start), panel);
                let [first, words] = [run.start, run.len()].map(|it| packing.words(it));
                for (band, rows) in pieces(rows, BAND).enumerate() {
                    let (x, sums) = (transposed.at(band * depth + first, 0), sums.at(band * own.len(), 0));
                    packing.multiply([own.len(), rows.len(), words], [panel, x, sums], run.start > 0);
                    if run.end == depth {
                        copy(
                            unit,
                            [own.len(), rows.len()],
                            sums,
                            result.at(rows.start, own.start).transposed(),
                        );
                    }
                }
            }
        });
    }

    /// For weights that are `[depth, columns]`, as in a layer's gradient.
    unsafe fn with_columns_in_lanes(&self) {
        let &Linear { unit, sizes: [rows, _, depth], x, weights, result, .. } = self;
        self.share_columns(Pace::Single, weights.encoding.block().0.max(BAND), |own| {
            let [mut panel, mut sums] = <[Scratch; 2]>::default();
            let (panel, sums) = (panel.zeros(PANEL_ROWS, own.len()), sums.matrix(rows, own.len()));
            for run in pieces(depth, PANEL_ROWS) {
                decode(unit, [run.len(), own.len()], weights.at(run.start, own.start), panel);
                multiply(
                    unit,
                    [rows, own.len(), run.len()],
                    [x.at(0, run.start), panel, sums],
                    run.start > 0,
                );
            }
            copy(unit, [rows, own.len()], sums, result.at(0, own.start));
        });
    }
}

/// The rows of a table of `count` that `indices` choose. They are clamped into range.
///
/// # Safety
/// The table must have that many rows, as long as those of the result.
pub unsafe fn lookup(unit: Available, table: Rows, count: usize, indices: &[i64], result: &mut [f32]) {
    for (&index, row) in indices.iter().zip(result.chunks_exact_mut(table.stride as usize)) {
        let to = Matrix { start: Address(row.as_mut_ptr()), strides: [0, 1] };
        decode(unit, [1, row.len()], table.at(index.clamp(0, count as i64 - 1) as usize, 0), to);
    }
}
