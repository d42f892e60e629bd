//! Tiles of bytes, for weights in blocks.

use std::marker::PhantomData;

use super::super::encoded::{GROUP, Rows, prefetch, scales};
use super::super::matrix::Matrix;
use super::super::packing::Packing;
use super::super::tile::{Factors, Floats, add_outer_product, multiply_as};
use super::super::vector::LANES;
use super::PEAK_CODE;
use super::codes::{codes, scale_and_offset};
use super::integers::Integers;
use crate::target::kernel::Encoding;
use crate::types::Quantization;

/// For weights with codes of so many bits. Each run of numbers is words of four codes, and then two `f32`s. For weights those are
/// the scale and the offset. An activation is `code * scale`, and its two are that scale and the run's sum.
#[derive(Clone, Copy)]
pub struct Bytes<V, const BITS: usize>(Quantization, PhantomData<fn() -> V>);

impl<V: Integers, const BITS: usize> Bytes<V, BITS> {
    /// So many weights share a scale.
    const RUN: usize = if BITS == 6 { GROUP / 2 } else { GROUP };
    const CODE_WORDS: usize = Self::RUN / 4;
    /// The products of so many words add up as whole numbers, without overflow.
    pub const SUMMED_WORDS: usize = V::MAX_FACTORS >> BITS;

    /// # Safety
    /// The processor must have `V`'s instructions.
    pub unsafe fn new(format: Quantization) -> Self {
        Bytes(format, PhantomData)
    }

    /// A run down the rows of `from`, for a vector's lanes.
    #[inline(always)]
    unsafe fn round(from: Matrix, to: Matrix) {
        let [mut peak, mut total] = [V::splat(0.0); 2];
        for row in 0..Self::RUN {
            peak = peak.peak(V::load(from.at(row, 0).start.0));
        }
        let scale = peak.mul(V::splat(1.0 / PEAK_CODE));
        let inverse = scale.max(V::splat(f32::MIN_POSITIVE)).reciprocal();
        for word in 0..Self::CODE_WORDS {
            let mut codes = V::splat(0.0);
            for row in 4 * word..4 * word + 4 {
                codes = codes.push_byte(V::load(from.at(row, 0).start.0).mul(inverse));
            }
            total = V::add_products(V::splat(f32::from_ne_bytes([1; 4])), codes, total);
            codes.store(to.at(word, 0).start.0);
        }
        scale.store(to.at(Self::CODE_WORDS, 0).start.0);
        total.to_floats().mul(scale).store(to.at(Self::CODE_WORDS + 1, 0).start.0);
    }

    /// Gives the place of the next block's words.
    #[inline(always)]
    unsafe fn unpack(format: Quantization, block: *const u8, mut place: *mut f32) -> *mut f32 {
        prefetch::<V, 1>(block, format.block_bytes());
        let scales = scales::<V>(Encoding::Blocks(format), block);
        for number in 0..format.block_len() / GROUP {
            let codes = codes::<V>(format, block, number);
            for half in 0..GROUP / Self::RUN {
                let run = (&raw const codes).cast::<f32>().add(half * Self::CODE_WORDS);
                place.copy_from_nonoverlapping(run, Self::CODE_WORDS);
                let factors = scale_and_offset(format, &scales, number, half);
                place.add(Self::CODE_WORDS).cast::<[f32; 2]>().write(factors);
                place = place.add(Self::WORDS);
            }
        }
        place
    }
}

impl<V: Integers, const BITS: usize> Factors<V> for Bytes<V, BITS> {
    const WORDS: usize = Self::CODE_WORDS + 2;

    #[inline(always)]
    unsafe fn mul_add(left: V, right: V, sum: V) -> V {
        V::add_products(left, right, sum)
    }

    #[inline(always)]
    unsafe fn add_run<const ROWS: usize, const WIDTH: usize>(
        sums: &mut [[V; WIDTH]; ROWS],
        a: Matrix,
        b: Matrix,
    ) {
        let (scales, len) = (Self::CODE_WORDS, Self::SUMMED_WORDS.clamp(1, Self::CODE_WORDS));
        for part in 0..Self::CODE_WORDS / len {
            let mut whole = [[V::splat(0.0); WIDTH]; ROWS];
            for word in part * len..(part + 1) * len {
                add_outer_product::<_, _, Self, ROWS, WIDTH>(&mut whole, a.at(0, word), b.at(word, 0));
            }
            for (row, sums) in sums.iter_mut().enumerate() {
                for (column, sum) in sums.iter_mut().enumerate() {
                    let scale = V::splat(*a.at(row, scales).start.0)
                        .mul(V::load(b.at(scales, column * LANES).start.0));
                    *sum = whole[row][column].to_floats().mul_add(scale, *sum);
                }
            }
        }
        add_outer_product::<_, _, Floats, ROWS, WIDTH>(sums, a.at(0, scales + 1), b.at(scales + 1, 0));
    }
}

impl<V: Integers, const BITS: usize> Packing for Bytes<V, BITS> {
    fn words(self, depth: usize) -> usize {
        depth / Self::RUN * Self::WORDS
    }

    unsafe fn pack_activations(self, [depth, lanes]: [usize; 2], x: Matrix) {
        V::enabled(
            #[inline(always)]
            || {
                for run in 0..depth / Self::RUN {
                    for lane in (0..lanes).step_by(LANES) {
                        Self::round(x.at(run * Self::RUN, lane), x.at(run * Self::WORDS, lane));
                    }
                }
            },
        );
    }

    unsafe fn pack_weights(self, [rows, depth]: [usize; 2], from: Rows, to: Matrix) -> Matrix {
        let Bytes(format, _) = self;
        V::enabled(
            #[inline(always)]
            || {
                for row in 0..rows {
                    let (start, mut place) = (from.at(row, 0).start, to.at(row, 0).start.0);
                    for index in 0..depth / format.block_len() {
                        place = Self::unpack(format, start.add(index * format.block_bytes()), place);
                    }
                }
            },
        );
        to
    }

    unsafe fn multiply(self, sizes: [usize; 3], matrices: [Matrix; 3], adds: bool) {
        V::enabled(
            #[inline(always)]
            || multiply_as::<V, _, Self>(sizes, matrices[0], [matrices[1], matrices[2]], adds),
        );
    }
}
