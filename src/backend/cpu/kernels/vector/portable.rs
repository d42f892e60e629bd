//! Lanes as an array, which the compiler maps to the architecture's baseline: SSE2, or NEON.

use half::{bf16, f16};

use super::lanes::{LANES, Vector};

#[derive(Clone, Copy)]
pub struct Portable([f32; LANES]);

#[inline(always)]
fn each(lane: impl Fn(usize) -> f32) -> Portable {
    Portable(std::array::from_fn(lane))
}

impl Vector for Portable {
    const TILE_WIDTH: usize = 1;

    #[inline(always)]
    unsafe fn splat(x: f32) -> Self {
        Portable([x; LANES])
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        Portable(from.cast::<[f32; LANES]>().read_unaligned())
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        to.cast::<[f32; LANES]>().write_unaligned(self.0);
    }

    #[inline(always)]
    unsafe fn from_i8(from: *const u8) -> Self {
        each(|i| (*from.add(i) as i8).into())
    }

    #[inline(always)]
    unsafe fn from_f16(from: *const u8) -> Self {
        each(|i| from.cast::<f16>().add(i).read_unaligned().to_f32())
    }

    #[inline(always)]
    unsafe fn from_bf16(from: *const u8) -> Self {
        each(|i| from.cast::<bf16>().add(i).read_unaligned().to_f32())
    }

    #[inline(always)]
    unsafe fn from_masked(from: *const u8, mask: u8) -> Self {
        each(|i| (*from.add(i) & mask).into())
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        each(|i| self.0[i] + other.0[i])
    }

    #[inline(always)]
    unsafe fn add_where(self, bits: u16, term: f32) -> Self {
        each(|i| self.0[i] + if bits & 1 << i == 0 { 0.0 } else { term })
    }

    #[inline(always)]
    unsafe fn sub(self, other: Self) -> Self {
        each(|i| self.0[i] - other.0[i])
    }

    #[inline(always)]
    unsafe fn mul(self, other: Self) -> Self {
        each(|i| self.0[i] * other.0[i])
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, term: Self) -> Self {
        // Without the instruction, `mul_add` is a library call.
        if cfg!(target_arch = "aarch64") {
            each(|i| self.0[i].mul_add(factor.0[i], term.0[i]))
        } else {
            self.mul(factor).add(term)
        }
    }

    #[inline(always)]
    unsafe fn max(self, other: Self) -> Self {
        each(|i| if self.0[i] > other.0[i] { self.0[i] } else { other.0[i] })
    }

    #[inline(always)]
    unsafe fn shifted_to_exponent(self) -> Self {
        each(|i| f32::from_bits(self.0[i].to_bits() << 23))
    }

    #[inline(always)]
    unsafe fn interleave(self, other: Self) -> [Self; 2] {
        [0, LANES / 2]
            .map(|first| each(|i| if i % 2 == 0 { self.0[first + i / 2] } else { other.0[first + i / 2] }))
    }
}
