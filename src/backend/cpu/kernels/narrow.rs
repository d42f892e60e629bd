//! Products in AVX-512's instructions that multiply several narrow numbers in each lane: two `bf16`s, or four bytes. They round the
//! activations, and never the weights.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::encoded::{GROUP, Rows, decode, prefetch, q4k_scale_and_offset, q6k_scale, scale_at};
use super::linear::Packing;
use super::matrix::Matrix;
use super::tile::{Factors, Floats, add_outer_product, multiply_as};
use super::vector::{Available, Avx512, LANES, Vector};
use crate::target::kernel::{Encoding, Unit};
use crate::types::Quantization;

#[inline(always)]
unsafe fn bits(x: Avx512) -> __m512i {
    _mm512_castps_si512(x.0)
}

#[inline(always)]
unsafe fn from_bits(x: __m512i) -> Avx512 {
    Avx512(_mm512_castsi512_ps(x))
}

/// A word is two `bf16`s.
#[derive(Clone, Copy)]
pub struct Pairs(Available);

impl Pairs {
    /// Intel's processors have the instruction too, but are faster in `f32`. Only AMD's have SSE4a.
    pub fn new(unit: Available, weights: Rows, depth: usize) -> Option<Pairs> {
        let is_fast = is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("sse4a");
        let fits = weights.encoding == Encoding::Bf16 && depth.is_multiple_of(2) && weights.stride % 2 == 0;
        (unit.unit() == Unit::Avx512 && is_fast && fits).then_some(Pairs(unit))
    }
}

impl Factors<Avx512> for Pairs {
    #[inline(always)]
    unsafe fn mul_add(left: Avx512, right: Avx512, sum: Avx512) -> Avx512 {
        let [left, right] = transmute::<[Avx512; 2], [__m512bh; 2]>([left, right]);
        Avx512(_mm512_dpbf16_ps(sum.0, left, right))
    }
}

impl Packing for Pairs {
    fn words(self, depth: usize) -> usize {
        depth / 2
    }

    #[target_feature(enable = "avx512f,avx512bf16")]
    unsafe fn pack_activations(self, [depth, lanes]: [usize; 2], x: Matrix) {
        for word in 0..depth / 2 {
            for lane in (0..lanes).step_by(LANES) {
                let [low, high] = [0, 1].map(|side| {
                    let rounded = _mm512_cvtneps_pbh(Avx512::load(x.at(2 * word + side, lane).start.0).0);
                    _mm512_cvtepu16_epi32(transmute::<__m256bh, __m256i>(rounded))
                });
                from_bits(_mm512_or_si512(low, _mm512_slli_epi32::<16>(high)))
                    .store(x.at(word, lane).start.0);
            }
        }
    }

    unsafe fn pack_weights(self, [rows, depth]: [usize; 2], from: Rows, to: Matrix) {
        decode(
            self.0,
            [rows, depth / 2],
            Rows { encoding: Encoding::F32, stride: from.stride / 2, ..from },
            to,
        );
    }

    #[target_feature(enable = "avx512f,avx512bf16")]
    unsafe fn multiply(self, sizes: [usize; 3], matrices: [Matrix; 3], adds: bool) {
        multiply_as::<Avx512, Pairs>(sizes, matrices, adds);
    }
}

/// Each run of `RUN` numbers is words of four codes, and then two `f32`s. A weight is `code * scale + offset`, with an unsigned
/// code, and those are its two. An activation is `code * scale`, and its two are that scale and the run's sum.
#[derive(Clone, Copy)]
pub struct Bytes<const RUN: usize>(Quantization);

impl<const RUN: usize> Bytes<RUN> {
    const CODE_WORDS: usize = RUN / 4;

    pub fn new(unit: Available, weights: Rows) -> Option<Self> {
        let Encoding::Blocks(format) = weights.encoding else { return None };
        let run = if format == Quantization::Q6K { GROUP / 2 } else { GROUP };
        (unit.unit() == Unit::Avx512 && is_x86_feature_detected!("avx512vnni") && run == RUN)
            .then_some(Bytes(format))
    }
}

impl<const RUN: usize> Factors<Avx512> for Bytes<RUN> {
    const WORDS: usize = Self::CODE_WORDS + 2;

    #[inline(always)]
    unsafe fn mul_add(left: Avx512, right: Avx512, sum: Avx512) -> Avx512 {
        from_bits(_mm512_dpbusd_epi32(bits(sum), bits(left), bits(right)))
    }

    #[inline(always)]
    unsafe fn add_run<const ROWS: usize, const WIDTH: usize>(
        sums: &mut [[Avx512; WIDTH]; ROWS],
        a: Matrix,
        b: Matrix,
    ) {
        let (mut whole, scales) = ([[Avx512::splat(0.0); WIDTH]; ROWS], Self::CODE_WORDS);
        for word in 0..Self::CODE_WORDS {
            add_outer_product::<_, Self, ROWS, WIDTH>(&mut whole, a.at(0, word), b.at(word, 0));
        }
        for (row, sums) in sums.iter_mut().enumerate() {
            for (column, sum) in sums.iter_mut().enumerate() {
                let scale = Avx512::splat(*a.at(row, scales).start.0)
                    .mul(Avx512::load(b.at(scales, column * LANES).start.0));
                *sum = Avx512(_mm512_cvtepi32_ps(bits(whole[row][column]))).mul_add(scale, *sum);
            }
        }
        add_outer_product::<_, Floats, ROWS, WIDTH>(sums, a.at(0, scales + 1), b.at(scales + 1, 0));
    }
}

impl<const RUN: usize> Packing for Bytes<RUN> {
    fn words(self, depth: usize) -> usize {
        depth / RUN * Self::WORDS
    }

    #[target_feature(enable = "avx512f")]
    unsafe fn pack_activations(self, [depth, lanes]: [usize; 2], x: Matrix) {
        for run in 0..depth / RUN {
            for lane in (0..lanes).step_by(LANES) {
                let (from, to) = (x.at(run * RUN, lane), x.at(run * Self::WORDS, lane));
                // As whole numbers, a NaN is the greatest, and so reaches the result through the scale.
                let mut peak = _mm512_setzero_si512();
                for row in 0..RUN {
                    let magnitude = Avx512(_mm512_abs_ps(Avx512::load(from.at(row, 0).start.0).0));
                    peak = _mm512_max_epi32(peak, bits(magnitude));
                }
                let scale = from_bits(peak).mul(Avx512::splat(1.0 / 127.0));
                let inverse =
                    _mm512_div_ps(_mm512_set1_ps(1.0), scale.max(Avx512::splat(f32::MIN_POSITIVE)).0);
                let mut total = _mm512_setzero_si512();
                for word in 0..Self::CODE_WORDS {
                    let mut codes = _mm512_setzero_si512();
                    for row in 4 * word..4 * word + 4 {
                        let code =
                            _mm512_cvtps_epi32(Avx512::load(from.at(row, 0).start.0).mul(Avx512(inverse)).0);
                        total = _mm512_add_epi32(total, code);
                        codes = _mm512_or_si512(_mm512_srli_epi32::<8>(codes), _mm512_slli_epi32::<24>(code));
                    }
                    from_bits(codes).store(to.at(word, 0).start.0);
                }
                scale.store(to.at(Self::CODE_WORDS, 0).start.0);
                Avx512(_mm512_cvtepi32_ps(total)).mul(scale).store(to.at(Self::CODE_WORDS + 1, 0).start.0);
            }
        }
    }

    #[target_feature(enable = "avx512f")]
    unsafe fn pack_weights(self, [rows, depth]: [usize; 2], from: Rows, to: Matrix) {
        let Bytes(format) = self;
        for row in 0..rows {
            let (mut block, mut place) = (from.at(row, 0).start, to.at(row, 0).start.0);
            for _ in 0..depth / format.block_len() {
                prefetch::<Avx512, 1>(block, format.block_bytes());
                for number in 0..format.block_len() / GROUP {
                    let (codes, factors) = unpack(format, block, number);
                    for (codes, factors) in codes.as_chunks::<RUN>().0.iter().zip(factors) {
                        place.cast::<[u8; RUN]>().write(*codes);
                        place.add(Self::CODE_WORDS).cast::<[f32; 2]>().write(factors);
                        place = place.add(Self::WORDS);
                    }
                }
                block = block.add(format.block_bytes());
            }
        }
    }

    #[target_feature(enable = "avx512f,avx512vnni")]
    unsafe fn multiply(self, sizes: [usize; 3], matrices: [Matrix; 3], adds: bool) {
        multiply_as::<Avx512, Self>(sizes, matrices, adds);
    }
}

/// The codes of a block's group with this number, and the scale and the offset of each half of them.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn unpack(format: Quantization, block: *const u8, number: usize) -> ([u8; GROUP], [[f32; 2]; 2]) {
    let load = |at: usize| _mm256_loadu_si256(block.add(at).cast());
    let field = |bytes, first: usize, mask: i8| {
        _mm256_and_si256(_mm256_srl_epi16(bytes, _mm_cvtsi32_si128(first as i32)), _mm256_set1_epi8(mask))
    };
    let centred = |scale: f32, zero: f32| [scale, -zero * scale];
    let (codes, factors) = match format {
        Quantization::Q8_0 => {
            (_mm256_xor_si256(load(2), _mm256_set1_epi8(i8::MIN)), [centred(scale_at(block), 128.0); 2])
        }
        Quantization::Q4_0 => {
            let bytes = _mm_loadu_si128(block.add(2).cast());
            let nibbles = _mm256_set_m128i(_mm_srli_epi16::<4>(bytes), bytes);
            (field(nibbles, 0, 15), [centred(scale_at(block), 8.0); 2])
        }
        Quantization::Q4K => (
            field(load(16 + number / 2 * GROUP), number % 2 * 4, 15),
            [q4k_scale_and_offset(block, number); 2],
        ),
        Quantization::Q6K => {
            let (side, quarter) = (number / 4, number % 4);
            let low = field(load(64 * side + quarter % 2 * GROUP), quarter / 2 * 4, 15);
            let high = _mm256_slli_epi16::<4>(field(load(128 + GROUP * side), 2 * quarter, 3));
            (_mm256_or_si256(low, high), [0, 1].map(|run| centred(q6k_scale(block, 2 * number + run), 32.0)))
        }
    };
    (transmute::<__m256i, [u8; GROUP]>(codes), factors)
}
