//! Lanes in one AVX-512 register, or in two of AVX2.

use std::arch::x86_64::*;

use super::lanes::Vector;

#[derive(Clone, Copy)]
pub struct Avx512(pub __m512);

#[derive(Clone, Copy)]
pub struct Avx2(pub [__m256; 2]);

/// An [`Avx2`] of `$value` for each half.
macro_rules! halves {
    ($half:ident => $value:expr) => {
        Avx2([
            {
                let $half = 0;
                $value
            },
            {
                let $half = 1;
                $value
            },
        ])
    };
}
pub(in super::super) use halves;

impl Vector for Avx512 {
    const TILE_WIDTH: usize = 4;
    const PREFETCH_BYTES: usize = 4096;

    #[inline(always)]
    unsafe fn splat(x: f32) -> Self {
        Avx512(_mm512_set1_ps(x))
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        Avx512(_mm512_loadu_ps(from))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        _mm512_storeu_ps(to, self.0);
    }

    #[inline(always)]
    unsafe fn from_i8(from: *const u8) -> Self {
        Avx512(_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast()))))
    }

    #[inline(always)]
    unsafe fn from_f16(from: *const u8) -> Self {
        Avx512(_mm512_cvtph_ps(_mm256_loadu_si256(from.cast())))
    }

    #[inline(always)]
    unsafe fn from_bf16(from: *const u8) -> Self {
        Avx512(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(
            from.cast(),
        )))))
    }

    #[inline(always)]
    unsafe fn from_masked(from: *const u8, mask: u8) -> Self {
        let bytes = _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()));
        Avx512(_mm512_cvtepi32_ps(_mm512_and_si512(bytes, _mm512_set1_epi32(mask.into()))))
    }

    #[inline(always)]
    unsafe fn from_nibbles(from: *const u8, is_high: bool, scale: f32, shift: f32, offset: f32) -> Self {
        // A permutation looks at only the low four bits of each index.
        const NIBBLES: [f32; 16] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        let table = Self::load(NIBBLES.as_ptr())
            .add(Self::splat(shift))
            .mul_add(Self::splat(scale), Self::splat(offset));
        let bytes = _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()));
        Avx512(_mm512_permutexvar_ps(if is_high { _mm512_srli_epi32::<4>(bytes) } else { bytes }, table.0))
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        Avx512(_mm512_add_ps(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn add_where(self, bits: u16, term: f32) -> Self {
        Avx512(_mm512_mask_add_ps(self.0, bits, self.0, _mm512_set1_ps(term)))
    }

    #[inline(always)]
    unsafe fn sub(self, other: Self) -> Self {
        Avx512(_mm512_sub_ps(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn mul(self, other: Self) -> Self {
        Avx512(_mm512_mul_ps(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, term: Self) -> Self {
        Avx512(_mm512_fmadd_ps(self.0, factor.0, term.0))
    }

    #[inline(always)]
    unsafe fn max(self, other: Self) -> Self {
        Avx512(_mm512_max_ps(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn shifted_to_exponent(self) -> Self {
        Avx512(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0))))
    }

    #[inline(always)]
    unsafe fn interleave(self, other: Self) -> [Self; 2] {
        let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
        let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
        [
            Avx512(_mm512_permutex2var_ps(self.0, low, other.0)),
            Avx512(_mm512_permutex2var_ps(self.0, high, other.0)),
        ]
    }

    #[inline(always)]
    unsafe fn prefetch(address: *const u8) {
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
}

impl Vector for Avx2 {
    const TILE_WIDTH: usize = 1;
    /// Any further, and Zen 3 loses up to a fifth of its bandwidth.
    const PREFETCH_BYTES: usize = 1024;

    #[inline(always)]
    unsafe fn splat(x: f32) -> Self {
        Avx2([_mm256_set1_ps(x); 2])
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        halves!(i => _mm256_loadu_ps(from.add(8 * i)))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        to.cast::<[__m256; 2]>().write_unaligned(self.0);
    }

    #[inline(always)]
    unsafe fn from_i8(from: *const u8) -> Self {
        halves!(i => _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.add(8 * i).cast()))))
    }

    #[inline(always)]
    unsafe fn from_f16(from: *const u8) -> Self {
        halves!(i => _mm256_cvtph_ps(_mm_loadu_si128(from.add(16 * i).cast())))
    }

    #[inline(always)]
    unsafe fn from_bf16(from: *const u8) -> Self {
        halves!(i => {
            let words = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.add(16 * i).cast()));
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words))
        })
    }

    #[inline(always)]
    unsafe fn from_masked(from: *const u8, mask: u8) -> Self {
        halves!(i => {
            let bytes = _mm256_cvtepu8_epi32(_mm_loadl_epi64(from.add(8 * i).cast()));
            _mm256_cvtepi32_ps(_mm256_and_si256(bytes, _mm256_set1_epi32(mask.into())))
        })
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        halves!(i => _mm256_add_ps(self.0[i], other.0[i]))
    }

    #[inline(always)]
    unsafe fn add_where(self, bits: u16, term: f32) -> Self {
        // These shifts make each lane's own bit its sign.
        let shifts = [
            _mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24),
            _mm256_setr_epi32(23, 22, 21, 20, 19, 18, 17, 16),
        ];
        halves!(i => {
            let signs = _mm256_castsi256_ps(_mm256_sllv_epi32(_mm256_set1_epi32(bits.into()), shifts[i]));
            _mm256_blendv_ps(self.0[i], _mm256_add_ps(self.0[i], _mm256_set1_ps(term)), signs)
        })
    }

    #[inline(always)]
    unsafe fn sub(self, other: Self) -> Self {
        halves!(i => _mm256_sub_ps(self.0[i], other.0[i]))
    }

    #[inline(always)]
    unsafe fn mul(self, other: Self) -> Self {
        halves!(i => _mm256_mul_ps(self.0[i], other.0[i]))
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, term: Self) -> Self {
        halves!(i => _mm256_fmadd_ps(self.0[i], factor.0[i], term.0[i]))
    }

    #[inline(always)]
    unsafe fn max(self, other: Self) -> Self {
        halves!(i => _mm256_max_ps(self.0[i], other.0[i]))
    }

    #[inline(always)]
    unsafe fn shifted_to_exponent(self) -> Self {
        halves!(i => _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0[i]))))
    }

    #[inline(always)]
    unsafe fn interleave(self, other: Self) -> [Self; 2] {
        let Avx2(low) = halves!(i => _mm256_unpacklo_ps(self.0[i], other.0[i]));
        let Avx2(high) = halves!(i => _mm256_unpackhi_ps(self.0[i], other.0[i]));
        let Avx2(first) = halves!(i => _mm256_permute2f128_ps::<0x20>(low[i], high[i]));
        let Avx2(second) = halves!(i => _mm256_permute2f128_ps::<0x31>(low[i], high[i]));
        [Avx2([first[0], second[0]]), Avx2([first[1], second[1]])]
    }

    #[inline(always)]
    unsafe fn prefetch(address: *const u8) {
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
}
