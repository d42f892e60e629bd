//! The dot products of a few rows with weights in blocks, which AVX2 takes longer to widen than to read. AVX-512 does not.

use std::arch::x86_64::*;

use super::super::dots::{DOTS, Dotted, dots_with};
use super::super::encoded::{GROUP, Rows, for_each_group, prefetch, scales, specialized};
use super::super::matrix::Matrix;
use super::super::vector::{Available, Avx2, LANES};
use super::PEAK_CODE;
use super::codes::{codes, scale_and_offset, zero_code};
use super::integers::Integers;
use crate::target::kernel::Encoding;
use crate::types::Quantization::{self, Q8_0};

/// A group of activations, with four in each lane.
struct Rounded {
    codes: __m256i,
    scale: __m256,
    /// Each lane's products with weights that are all 0, or in a format with offsets, the sum of its activations.
    baseline: __m256,
}

/// Activations in 8 bits.
pub struct RoundedRows {
    sizes: [usize; 2],
    groups: Vec<Rounded>,
}

impl RoundedRows {
    /// # Safety
    /// `x` must have these rows and this depth, and its rows must be dense.
    pub unsafe fn new(
        unit: Available,
        sizes: [usize; 2],
        x: Matrix,
        weights: Encoding,
    ) -> Option<RoundedRows> {
        let Encoding::Blocks(format) = weights else { return None };
        Avx2::is_in(unit).then(|| RoundedRows::round(sizes, x, format))
    }

    #[target_feature(enable = "avx2,fma")]
    unsafe fn round(sizes @ [rows, depth]: [usize; 2], x: Matrix, format: Quantization) -> RoundedRows {
        let mut groups = Vec::with_capacity(rows * depth / GROUP);
        for row in 0..rows {
            for numbers in std::slice::from_raw_parts(x.at(row, 0).start.0, depth).as_chunks().0 {
                groups.push(Rounded::new(numbers, format));
            }
        }
        RoundedRows { sizes, groups }
    }

    /// As [`dots`](super::super::dots::dots), for so many rows of the weights that these were rounded for.
    #[target_feature(enable = "avx2,fma")]
    pub unsafe fn dots(&self, columns: usize, weights: Rows, result: Matrix) {
        specialized!(weights => dots_with(self, [self.sizes[0], columns], weights, result));
    }
}

impl Dotted<Avx2> for RoundedRows {
    #[inline(always)]
    unsafe fn sums(&self, row: usize, encoding: Encoding, starts: [*const u8; DOTS]) -> [Avx2; DOTS] {
        let Encoding::Blocks(format) = encoding else { unreachable!("nothing is rounded for {encoding:?}") };
        let (len, mut sums) = (self.sizes[1] / GROUP, [_mm256_setzero_ps(); DOTS]);
        for (index, x) in self.groups[row * len..][..len].chunks_exact(format.block_len() / GROUP).enumerate()
        {
            for (sum, start) in sums.iter_mut().zip(starts) {
                let block = start.add(index * format.block_bytes());
                prefetch::<Avx2, DOTS>(block, format.block_bytes());
                let scales = scales::<Avx2>(encoding, block);
                for_each_group!(number in x.len() => *sum = x[number].add_products(format, block, &scales, number, *sum));
            }
        }
        sums.map(|sum| Avx2([sum, std::mem::zeroed()]))
    }
}

impl Rounded {
    #[inline(always)]
    unsafe fn new(numbers: &[f32; GROUP], format: Quantization) -> Rounded {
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
        let sums = _mm256_mul_ps(lane_products(_mm256_set1_epi8(1), codes), factor);
        Rounded { codes, scale, baseline: _mm256_mul_ps(sums, scale) }
    }

    /// With the group of this number, of a block.
    #[inline(always)]
    unsafe fn add_products(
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
        if format == Q8_0 {
            // Pairs of its unsigned codes would overflow, so the signs move to the activations.
            let signed = _mm256_loadu_si256(block.add(2).cast());
            let products = lane_products(_mm256_abs_epi8(signed), _mm256_sign_epi8(self.codes, signed));
            return _mm256_fmadd_ps(_mm256_mul_ps(products, self.scale), scales, sum);
        }
        let products = lane_products(codes(format, block, number), self.codes);
        if zero_code(format).is_none() {
            let offsets = _mm256_mul_ps(self.baseline, _mm256_set1_ps(offset));
            return _mm256_add_ps(_mm256_fmadd_ps(_mm256_mul_ps(products, self.scale), scales, offsets), sum);
        }
        _mm256_fmadd_ps(_mm256_fmsub_ps(products, self.scale, self.baseline), scales, sum)
    }
}

#[inline(always)]
unsafe fn lane_products(unsigned: __m256i, signed: __m256i) -> __m256 {
    _mm256_cvtepi32_ps(_mm256_madd_epi16(_mm256_maddubs_epi16(unsigned, signed), _mm256_set1_epi16(1)))
}
