//! Lanes that hold four bytes, or sums of their products.

use std::arch::x86_64::*;

use super::super::vector::{Available, Avx2, Avx512, Vector, halves};
use crate::target::kernel::Unit;

/// # Safety
/// Each method needs a unit for which [`is_in`](Integers::is_in) holds.
pub trait Integers: Vector {
    /// The most that the unsigned factors of one sum may add up to, counting one of each lane's four.
    const MAX_FACTORS: usize;

    fn is_in(unit: Available) -> bool;
    /// Runs a closure, which must be `#[inline(always)]`, with the unit's instructions.
    unsafe fn enabled(body: impl FnOnce());

    /// The greater magnitude. A NaN is the greatest, so that it reaches a product through its run's scale.
    unsafe fn peak(self, other: Self) -> Self;
    unsafe fn reciprocal(self) -> Self;
    /// Drops each lane's first byte, and appends the whole number nearest to `x`.
    unsafe fn push_byte(self, x: Self) -> Self;
    unsafe fn add_products(unsigned: Self, signed: Self, sum: Self) -> Self;
    /// For a result of `add_products`.
    unsafe fn to_floats(self) -> Self;

    /// For one group of bytes, the sum of each four products.
    unsafe fn group_products(unsigned: __m256i, signed: __m256i) -> __m256;
    /// Adds 16 to each byte whose bit is set.
    unsafe fn with_fifth_bits(codes: __m256i, bits: u32) -> __m256i;
}

impl Integers for Avx512 {
    const MAX_FACTORS: usize = i32::MAX as usize / (4 * 127);

    fn is_in(unit: Available) -> bool {
        unit.unit() == Unit::Avx512
            && is_x86_feature_detected!("avx512vnni")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
    }

    #[target_feature(enable = "avx512f,avx512vnni,avx512bw,avx512vl")]
    unsafe fn enabled(body: impl FnOnce()) {
        body();
    }

    #[inline(always)]
    unsafe fn peak(self, other: Self) -> Self {
        let magnitude = _mm512_castps_si512(_mm512_abs_ps(other.0));
        Avx512(_mm512_castsi512_ps(_mm512_max_epi32(_mm512_castps_si512(self.0), magnitude)))
    }

    #[inline(always)]
    unsafe fn reciprocal(self) -> Self {
        Avx512(_mm512_div_ps(_mm512_set1_ps(1.0), self.0))
    }

    #[inline(always)]
    unsafe fn push_byte(self, x: Self) -> Self {
        let rest = _mm512_srli_epi32::<8>(_mm512_castps_si512(self.0));
        Avx512(_mm512_castsi512_ps(_mm512_or_si512(rest, _mm512_slli_epi32::<24>(_mm512_cvtps_epi32(x.0)))))
    }

    #[inline(always)]
    unsafe fn add_products(unsigned: Self, signed: Self, sum: Self) -> Self {
        let (unsigned, signed) = (_mm512_castps_si512(unsigned.0), _mm512_castps_si512(signed.0));
        Avx512(_mm512_castsi512_ps(_mm512_dpbusd_epi32(_mm512_castps_si512(sum.0), unsigned, signed)))
    }

    #[inline(always)]
    unsafe fn to_floats(self) -> Self {
        Avx512(_mm512_cvtepi32_ps(_mm512_castps_si512(self.0)))
    }

    #[inline(always)]
    unsafe fn group_products(unsigned: __m256i, signed: __m256i) -> __m256 {
        _mm256_cvtepi32_ps(_mm256_dpbusd_epi32(_mm256_setzero_si256(), unsigned, signed))
    }

    #[inline(always)]
    unsafe fn with_fifth_bits(codes: __m256i, bits: u32) -> __m256i {
        _mm256_mask_add_epi8(codes, bits, codes, _mm256_set1_epi8(16))
    }
}

/// A lane's sum is in two halves of 16 bits.
impl Integers for Avx2 {
    const MAX_FACTORS: usize = i16::MAX as usize / (2 * 127);

    fn is_in(unit: Available) -> bool {
        unit.unit() == Unit::Avx2
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn enabled(body: impl FnOnce()) {
        body();
    }

    #[inline(always)]
    unsafe fn peak(self, other: Self) -> Self {
        halves!(i => {
            let magnitude = _mm256_and_si256(_mm256_castps_si256(other.0[i]), _mm256_set1_epi32(i32::MAX));
            _mm256_castsi256_ps(_mm256_max_epi32(_mm256_castps_si256(self.0[i]), magnitude))
        })
    }

    #[inline(always)]
    unsafe fn reciprocal(self) -> Self {
        halves!(i => _mm256_div_ps(_mm256_set1_ps(1.0), self.0[i]))
    }

    #[inline(always)]
    unsafe fn push_byte(self, x: Self) -> Self {
        halves!(i => {
            let rest = _mm256_srli_epi32::<8>(_mm256_castps_si256(self.0[i]));
            _mm256_castsi256_ps(_mm256_or_si256(rest, _mm256_slli_epi32::<24>(_mm256_cvtps_epi32(x.0[i]))))
        })
    }

    #[inline(always)]
    unsafe fn add_products(unsigned: Self, signed: Self, sum: Self) -> Self {
        halves!(i => {
            let pairs = _mm256_maddubs_epi16(_mm256_castps_si256(unsigned.0[i]), _mm256_castps_si256(signed.0[i]));
            _mm256_castsi256_ps(_mm256_add_epi16(_mm256_castps_si256(sum.0[i]), pairs))
        })
    }

    #[inline(always)]
    unsafe fn to_floats(self) -> Self {
        halves!(i => _mm256_cvtepi32_ps(_mm256_madd_epi16(_mm256_castps_si256(self.0[i]), _mm256_set1_epi16(1))))
    }

    #[inline(always)]
    unsafe fn group_products(unsigned: __m256i, signed: __m256i) -> __m256 {
        _mm256_cvtepi32_ps(_mm256_madd_epi16(_mm256_maddubs_epi16(unsigned, signed), _mm256_set1_epi16(1)))
    }

    #[inline(always)]
    unsafe fn with_fifth_bits(codes: __m256i, bits: u32) -> __m256i {
        const EIGHT_ONES: i64 = 0x0101_0101_0101_0101;
        let own_byte = _mm256_setr_epi64x(0, EIGHT_ONES, 2 * EIGHT_ONES, 3 * EIGHT_ONES);
        let own_bit = _mm256_set1_epi64x(i64::from_le_bytes([1, 2, 4, 8, 16, 32, 64, 128]));
        let spread = _mm256_shuffle_epi8(_mm256_set1_epi32(bits as i32), own_byte);
        let is_set = _mm256_cmpeq_epi8(_mm256_and_si256(spread, own_bit), own_bit);
        _mm256_or_si256(codes, _mm256_and_si256(is_set, _mm256_set1_epi8(16)))
    }
}
