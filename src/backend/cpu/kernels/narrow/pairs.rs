//! Tiles of `bf16`s.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::super::encoded::{Rows, decode};
use super::super::matrix::Matrix;
use super::super::packing::Packing;
use super::super::tile::{Factors, multiply_as};
use super::super::vector::{Available, Avx512, LANES, Vector};
use crate::target::kernel::{Encoding, Unit};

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
                Avx512(_mm512_castsi512_ps(_mm512_or_si512(low, _mm512_slli_epi32::<16>(high))))
                    .store(x.at(word, lane).start.0);
            }
        }
    }

    unsafe fn pack_weights(self, [rows, depth]: [usize; 2], from: Rows, to: Matrix) -> Matrix {
        decode(
            self.0,
            [rows, depth / 2],
            Rows { encoding: Encoding::F32, stride: from.stride / 2, ..from },
            to,
        );
        to
    }

    #[target_feature(enable = "avx512f,avx512bf16")]
    unsafe fn multiply(self, sizes: [usize; 3], matrices: [Matrix; 3], adds: bool) {
        multiply_as::<Avx512, _, Pairs>(sizes, matrices[0], [matrices[1], matrices[2]], adds);
    }
}
