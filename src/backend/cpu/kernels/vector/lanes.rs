//! What a vector unit must be able to do.

pub const LANES: usize = 16;

/// # Safety
/// Each method needs a processor with the unit, and each pointer must reach sixteen elements. None need be aligned.
pub trait Vector: Copy {
    /// How many of these the registers hold in each of six rows, with room left for operands.
    const TILE_WIDTH: usize;
    /// How far ahead to ask for weights, in all streams together. A core's own prefetcher stops at each page.
    const PREFETCH_BYTES: usize = 0;

    unsafe fn splat(x: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn store(self, to: *mut f32);
    unsafe fn from_i8(from: *const u8) -> Self;
    unsafe fn from_f16(from: *const u8) -> Self;
    unsafe fn from_bf16(from: *const u8) -> Self;
    /// Each byte, with only the bits of `mask`.
    unsafe fn from_masked(from: *const u8, mask: u8) -> Self;

    unsafe fn add(self, other: Self) -> Self;
    unsafe fn sub(self, other: Self) -> Self;
    unsafe fn mul(self, other: Self) -> Self;
    /// `self * factor + term`, rounded once or twice.
    unsafe fn mul_add(self, factor: Self, term: Self) -> Self;
    /// `other` where either is NaN.
    unsafe fn max(self, other: Self) -> Self;
    /// The floats whose exponent fields are the low bits of these.
    unsafe fn shifted_to_exponent(self) -> Self;
    /// The lanes of the two in turn.
    unsafe fn interleave(self, other: Self) -> [Self; 2];

    /// `(nibble + shift) * scale + offset`, for the low or the high nibble of each byte.
    #[inline(always)]
    unsafe fn from_nibbles(from: *const u8, is_high: bool, scale: f32, shift: f32, offset: f32) -> Self {
        let (mask, factor) = if is_high { (0xf0, scale / 16.0) } else { (0x0f, scale) };
        Self::from_masked(from, mask).mul_add(Self::splat(factor), Self::splat(shift * scale + offset))
    }

    /// With `term` added to each lane whose bit is set.
    unsafe fn add_where(self, bits: u16, term: f32) -> Self;

    /// A hint, for any address.
    #[inline(always)]
    unsafe fn prefetch(_: *const u8) {}

    /// For lanes of at most 0. Below -87.7 it gives 0.
    #[inline(always)]
    unsafe fn exp(self) -> Self {
        // Adding this rounds to a whole number, and leaves that in the low bits with an exponent's bias.
        let rounder = Self::splat(12_582_912.0 + 127.0);
        let x = Self::splat(-88.0).max(self);
        let biased = x.mul_add(Self::splat(std::f32::consts::LOG2_E), rounder);
        let power = biased.sub(rounder);
        // The first part of ln 2 is short enough for its product to be exact.
        let rest = power.mul_add(Self::splat(2.121_944_4e-4), power.mul_add(Self::splat(-355.0 / 512.0), x));
        let mut series = Self::splat(1.0 / 5040.0);
        for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
            series = series.mul_add(rest, Self::splat(1.0 / factorial));
        }
        series.mul(biased.shifted_to_exponent())
    }
}
