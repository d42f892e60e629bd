//! Reads weights in blocks as bytes, a group at a time. A weight is `code * scale + offset`, with an unsigned code.

use std::arch::x86_64::*;

use super::super::encoded::GROUP;
use super::super::vector::LANES;
use super::integers::Integers;
use crate::types::Quantization::{self, Q4_0, Q4_1, Q4K, Q5_0, Q5_1, Q5K, Q6K, Q8_0};

/// The code of a weight of 0, in the formats that have no offsets of their own.
#[inline(always)]
pub fn zero_code(format: Quantization) -> Option<u8> {
    match format {
        Q8_0 => Some(128),
        Q4_0 => Some(8),
        Q5_0 => Some(16),
        Q6K => Some(32),
        Q4_1 | Q5_1 | Q4K | Q5K => None,
    }
}

/// Those of a block's group with this number.
#[inline(always)]
pub unsafe fn codes<V: Integers>(format: Quantization, block: *const u8, number: usize) -> __m256i {
    match format {
        Q8_0 => _mm256_xor_si256(_mm256_loadu_si256(block.add(2).cast()), _mm256_set1_epi8(i8::MIN)),
        Q4_0 | Q4_1 => nibbles(block.add(format.block_bytes() - 16)),
        Q5_0 | Q5_1 => {
            let end = block.add(format.block_bytes());
            V::with_fifth_bits(nibbles(end.sub(16)), end.sub(20).cast::<u32>().read_unaligned())
        }
        Q4K => field(block.add(16 + number / 2 * GROUP), number % 2 * 4, 15),
        Q5K => {
            let low = field(block.add(48 + number / 2 * GROUP), number % 2 * 4, 15);
            _mm256_or_si256(low, _mm256_slli_epi16::<4>(field(block.add(16), number, 1)))
        }
        Q6K => {
            let (side, quarter) = (number / 4, number % 4);
            let low = field(block.add(64 * side + quarter % 2 * GROUP), quarter / 2 * 4, 15);
            let high = field(block.add(128 + GROUP * side), 2 * quarter, 3);
            _mm256_or_si256(low, _mm256_slli_epi16::<4>(high))
        }
    }
}

/// The low halves of 16 bytes, and then their high halves.
#[inline(always)]
unsafe fn nibbles(bytes: *const u8) -> __m256i {
    let twice = _mm256_broadcastsi128_si256(_mm_loadu_si128(bytes.cast()));
    _mm256_and_si256(_mm256_srlv_epi64(twice, _mm256_setr_epi64x(0, 0, 4, 4)), _mm256_set1_epi8(15))
}

/// The bits of each byte from `first` on.
#[inline(always)]
unsafe fn field(bytes: *const u8, first: usize, mask: i8) -> __m256i {
    let shifted = _mm256_srl_epi16(_mm256_loadu_si256(bytes.cast()), _mm_cvtsi32_si128(first as i32));
    _mm256_and_si256(shifted, _mm256_set1_epi8(mask))
}

/// For one half of that group, from the block's [`scales`](super::super::encoded::scales).
#[inline(always)]
pub fn scale_and_offset(format: Quantization, scales: &[f32; LANES], number: usize, half: usize) -> [f32; 2] {
    let scale = scales[if format == Q6K { 2 * number + half } else { number }];
    [scale, zero_code(format).map_or(scales[LANES / 2 + number], |zero| -f32::from(zero) * scale)]
}
