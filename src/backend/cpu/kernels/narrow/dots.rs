//! The dot products of a few rows with weights in blocks, which take longer to widen than to read.

use std::arch::x86_64::*;
use std::marker::PhantomData;

use super::super::dots::{DOTS, Dotted, dots_with};
use super::super::encoded::{GROUP, Rows, for_each_group, prefetch, scales, scales_and_offsets, specialized};
use super::super::matrix::Matrix;
use super::super::vector::LANES;
use super::PEAK_CODE;
use super::codes::{codes, scale_and_offset, zero_code};
use super::integers::Integers;
use crate::target::kernel::Encoding;
use crate::types::Quantization::{self, Q4K, Q5K, Q8_0};

/// A group of activations, with four in each lane.
struct Rounded {
    codes: __m256i,
    scale: __m256,
    /// Each lane's products with weights that are all 0, or in a format with offsets, the sum of its activations.
    baseline: __m256,
}

/// Activations in 8 bits.
pub struct RoundedRows<V> {
    sizes: [usize; 2],
    groups: Vec<Rounded>,
    /// For weights whose blocks have eight scales and eight offsets, what multiplies each: a group's scale, or its sum.
    factors: Vec<[f32; LANES]>,
    unit: PhantomData<fn() -> V>,
}

impl<V: Integers> RoundedRows<V> {
    /// # Safety
    /// The processor must have `V`'s instructions. `x` must have these rows and this depth, and its rows must be dense.
    pub unsafe fn new(sizes @ [rows, depth]: [usize; 2], x: Matrix, format: Quantization) -> Self {
        let mut groups = Vec::with_capacity(rows * depth / GROUP);
        V::enabled(
            #[inline(always)]
            || {
                for row in 0..rows {
                    for numbers in std::slice::from_raw_parts(x.at(row, 0).start.0, depth).as_chunks().0 {
                        groups.push(Rounded::new::<V>(numbers, format));
                    }
                }
            },
        );
        let blocks = if matches!(format, Q4K | Q5K) { groups.as_chunks().0 } else { &[] };
        let factors = blocks.iter().map(factors).collect();
        RoundedRows { sizes, groups, factors, unit: PhantomData }
    }

    /// As [`dots`](super::super::dots::dots), for so many rows of the weights that these were rounded for.
    pub unsafe fn dots(&self, columns: usize, weights: Rows, result: Matrix) {
        V::enabled(
            #[inline(always)]
            || specialized!(weights => dots_with(self, [self.sizes[0], columns], weights, result)),
        );
    }
}

impl<V: Integers> Dotted<V> for RoundedRows<V> {
    #[inline(always)]
    unsafe fn sums(&self, row: usize, encoding: Encoding, starts: [*const u8; DOTS]) -> [V; DOTS] {
        let Encoding::Blocks(format) = encoding else { unreachable!("nothing is rounded for {encoding:?}") };
        let len = self.sizes[1] / GROUP;
        let blocks = self.groups[row * len..][..len].chunks_exact(format.block_len() / GROUP);
        let mut sums = [_mm256_setzero_ps(); DOTS];
        for (index, x) in blocks.enumerate() {
            for (sum, start) in sums.iter_mut().zip(starts) {
                let block = start.add(index * format.block_bytes());
                prefetch::<V, DOTS>(block, format.block_bytes());
                if matches!(format, Q4K | Q5K) {
                    let factors = &self.factors[row * len / x.len() + index];
                    *sum = add_block::<V>(x, factors, format, block, *sum);
                    continue;
                }
                let scales = scales::<V>(encoding, block);
                for_each_group!(number in x.len() => {
                    *sum = x[number].add_products::<V>(format, block, &scales, number, *sum);
                });
            }
        }
        let mut vectors = [V::splat(0.0); DOTS];
        for (vector, sum) in vectors.iter_mut().zip(sums) {
            *vector = V::load([sum, _mm256_setzero_ps()].as_ptr().cast());
        }
        vectors
    }
}

fn factors(groups: &[Rounded; LANES / 2]) -> [f32; LANES] {
    let lanes = bytemuck::cast::<__m256, [f32; 8]>;
    let mut factors = [0.0; LANES];
    for (number, group) in groups.iter().enumerate() {
        factors[number] = lanes(group.scale)[0];
        factors[LANES / 2 + number] = lanes(group.baseline).iter().sum();
    }
    factors
}

/// One multiplication by the `factors` does for the scales and the offsets of all its groups.
#[inline(always)]
unsafe fn add_block<V: Integers>(
    x: &[Rounded],
    factors: &[f32; LANES],
    format: Quantization,
    block: *const u8,
    mut sum: __m256,
) -> __m256 {
    let mut scales = [0.0; LANES];
    scales_and_offsets::<V>(block).mul(V::load(factors.as_ptr())).store(scales.as_mut_ptr());
    // As in `scales`, they are quicker to broadcast from memory.
    std::hint::black_box(&mut scales);
    sum = _mm256_add_ps(sum, _mm256_loadu_ps(scales[LANES / 2..].as_ptr()));
    for_each_group!(number in x.len() => {
        let products = V::group_products(codes::<V>(format, block, number), x[number].codes);
        sum = _mm256_fmadd_ps(products, _mm256_set1_ps(scales[number]), sum);
    });
    sum
}

impl Rounded {
    #[inline(always)]
    unsafe fn new<V: Integers>(numbers: &[f32; GROUP], format: Quantization) -> Rounded {
        // As whole numbers, magnitudes have the same order, and a NaN is the greatest.
        let peak = numbers.iter().fold(0, |peak, it| it.abs().to_bits().max(peak));
        let scale = f32::from_bits(peak) / PEAK_CODE;
        let (inverse, mut bytes) = (scale.max(f32::MIN_POSITIVE).recip(), [0u8; GROUP]);
        for (byte, number) in bytes.iter_mut().zip(numbers) {
            // Adding this rounds to a whole number, and leaves that in the low bits.
            *byte = number.mul_add(inverse, 12_582_912.0).to_bits() as u8;
        }
        let (codes, scale) = (_mm256_loadu_si256(bytes.as_ptr().cast()), _mm256_set1_ps(scale));
        let factor = _mm256_set1_ps(zero_code(format).map_or(1.0, f32::from));
        let sums = _mm256_mul_ps(V::group_products(_mm256_set1_epi8(1), codes), factor);
        Rounded { codes, scale, baseline: _mm256_mul_ps(sums, scale) }
    }

    /// With the group of this number, of a block.
    #[inline(always)]
    unsafe fn add_products<V: Integers>(
        &self,
        format: Quantization,
        block: *const u8,
        scales: &[f32; LANES],
        number: usize,
        sum: __m256,
    ) -> __m256 {
        let [scale, offset] = scale_and_offset(format, scales, number, 0);
        let second = scale_and_offset(format, scales, number, 1)[0];
        let scales = _mm256_blend_ps::<0xf0>(_mm256_set1_ps(scale), _mm256_set1_ps(second));
        if format == Q8_0 && V::MAX_FACTORS < usize::from(u8::MAX) {
            // Pairs of its unsigned codes would overflow, so the signs move to the activations.
            let signed = _mm256_loadu_si256(block.add(2).cast());
            let products = V::group_products(_mm256_abs_epi8(signed), _mm256_sign_epi8(self.codes, signed));
            return _mm256_fmadd_ps(_mm256_mul_ps(products, self.scale), scales, sum);
        }
        let products = V::group_products(codes::<V>(format, block, number), self.codes);
        if zero_code(format).is_none() {
            let with_offsets = _mm256_fmadd_ps(self.baseline, _mm256_set1_ps(offset), sum);
            return _mm256_fmadd_ps(_mm256_mul_ps(products, self.scale), scales, with_offsets);
        }
        _mm256_fmadd_ps(_mm256_fmsub_ps(products, self.scale, self.baseline), scales, sum)
    }
}
