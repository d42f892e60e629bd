//! Reads weights in any [`Encoding`] as `f32`s, 32 at a time. `tensor/quantize/decode.rs` defines the block formats.

use std::ops::Range;

use half::f16;

use super::matrix::Matrix;
use super::vector::{LANES, Vector, on_unit};
use crate::target::kernel::Encoding;
use crate::types::Quantization;

/// The weights that are decoded together.
pub const GROUP: usize = 2 * LANES;

/// Every `f16`. Looking a scale up is a load, where converting it would take the ports that decoding is short of.
static HALVES: [f32; 1 << 16] = {
    let (mut all, mut bits) = ([0.0; _], 0);
    while bits < all.len() {
        all[bits] = f16::from_bits(bits as u16).to_f32_const();
        bits += 1;
    }
    all
};

/// Rows of weights. They start, and end, at whole blocks.
#[derive(Clone, Copy)]
pub struct Rows {
    pub start: *const u8,
    pub encoding: Encoding,
    /// In elements.
    pub stride: isize,
}

// SAFETY: nothing writes to the weights while a kernel runs.
unsafe impl Sync for Rows {}

impl Rows {
    #[inline(always)]
    pub fn offset(self, elements: isize) -> Rows {
        let (len, bytes) = self.encoding.block();
        Rows { start: self.start.wrapping_offset(elements / len as isize * bytes as isize), ..self }
    }

    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> Rows {
        self.offset(row as isize * self.stride + column as isize)
    }
}

/// Evaluates `$body` with the encoding of `$rows` as a constant, so that each gets code of its own.
macro_rules! specialized {
    ($rows:ident => $body:expr) => {
        specialized!($rows, $body, Encoding::F32, Encoding::F16, Encoding::Bf16,
            Encoding::Blocks(Quantization::Q8_0), Encoding::Blocks(Quantization::Q4_0),
            Encoding::Blocks(Quantization::Q4_1), Encoding::Blocks(Quantization::Q5_0), Encoding::Blocks(Quantization::Q5_1),
            Encoding::Blocks(Quantization::Q4K), Encoding::Blocks(Quantization::Q5K), Encoding::Blocks(Quantization::Q6K))
    };
    ($rows:ident, $body:expr, $($($part:ident)::+ $(($format:path))?),*) => {
        match $rows.encoding {
            $($($part)::+ $(($format))? => {
                let $rows = Rows { encoding: $($part)::+ $(($format))?, ..$rows };
                $body
            })*
        }
    };
}
pub(super) use specialized;

/// A loop over a block's groups. With its number as a constant, a group's shifts and places are too, but LLVM leaves it rolled.
macro_rules! for_each_group {
    ($number:ident in $count:expr => $body:expr) => {
        for_each_group!($number, $count, $body, 0 1 2 3 4 5 6 7)
    };
    ($number:ident, $count:expr, $body:expr, $($value:literal)*) => {$({
        let $number = $value;
        if $number < $count {
            $body
        }
    })*};
}
#[cfg(target_arch = "x86_64")]
pub(super) use for_each_group;

/// Takes the groups of some rows, a column at a time.
pub trait Sink<V> {
    /// Only a row's last may have fewer than a whole `GROUP`, and is then followed by zeros.
    unsafe fn take(&mut self, row: usize, columns: Range<usize>, weights: [V; 2]);
}

/// For one of so many streams of weights, which is about to read `len` bytes.
#[inline(always)]
pub unsafe fn prefetch<V: Vector, const STREAMS: usize>(bytes: *const u8, len: usize) {
    for line in 0..len.div_ceil(64) {
        V::prefetch(bytes.wrapping_add(V::PREFETCH_BYTES / STREAMS + 64 * line));
    }
}

#[inline(always)]
pub unsafe fn read<V: Vector, const COUNT: usize>(
    encoding: Encoding,
    starts: [*const u8; COUNT],
    len: usize,
    sink: &mut impl Sink<V>,
) {
    let (block_len, block_bytes) = encoding.block();
    let span = block_len.max(GROUP);
    let (span_bytes, whole) = (span / block_len * block_bytes, len / span);
    for index in 0..whole {
        for (row, start) in starts.iter().enumerate() {
            let bytes = start.add(index * span_bytes);
            prefetch::<V, COUNT>(bytes, span_bytes);
            let scales = scales::<V>(encoding, bytes);
            for_each_group!(number in span / GROUP => {
                let column = index * span + number * GROUP;
                sink.take(row, column..column + GROUP, group(encoding, bytes, &scales, number));
            });
        }
    }
    if block_len == 1 && whole * span < len {
        for (row, start) in starts.iter().enumerate() {
            let mut padded = [0u8; 4 * GROUP];
            padded
                .as_mut_ptr()
                .copy_from_nonoverlapping(start.add(whole * span_bytes), len % span * block_bytes);
            sink.take(row, whole * span..len, group(encoding, padded.as_ptr(), &[0.0; LANES], 0));
        }
    }
}

/// A block's `f16`.
#[inline(always)]
unsafe fn scale_at(bytes: *const u8) -> f32 {
    HALVES[usize::from(bytes.cast::<u16>().read_unaligned())]
}

/// A block's scales, in order. Its offsets, if it has any, start half way.
#[inline(always)]
pub unsafe fn scales<V: Vector>(encoding: Encoding, block: *const u8) -> [f32; LANES] {
    let mut all = [0.0; LANES];
    match encoding {
        Encoding::F32 | Encoding::F16 | Encoding::Bf16 => {}
        Encoding::Blocks(Quantization::Q8_0 | Quantization::Q4_0 | Quantization::Q5_0) => {
            all[0] = scale_at(block)
        }
        Encoding::Blocks(Quantization::Q4_1 | Quantization::Q5_1) => {
            all[0] = scale_at(block);
            all[LANES / 2] = scale_at(block.add(2));
        }
        Encoding::Blocks(Quantization::Q4K | Quantization::Q5K) => {
            scales_and_offsets::<V>(block).store(all.as_mut_ptr());
        }
        Encoding::Blocks(Quantization::Q6K) => {
            V::from_i8(block.add(192)).mul(V::splat(scale_at(block.add(208)))).store(all.as_mut_ptr());
        }
    }
    if encoding.block().0 > GROUP {
        // Filling a vector with one of them is a load while they are in memory, and two shuffles once they are in registers.
        std::hint::black_box(&mut all);
    }
    all
}

/// The eight of each that start a block of `Q4K` or `Q5K`.
#[inline(always)]
pub unsafe fn scales_and_offsets<V: Vector>(block: *const u8) -> V {
    // Each word has four fields of six bits. The last four scales and minima keep their low bits in the third.
    let [scales, minima, lows] = block.add(4).cast::<[u32; 3]>().read_unaligned().map(u32::from_le);
    let last = |first: u32, low: u32| (low & 0x0f0f_0f0f) | (first >> 2 & 0x3030_3030);
    let codes = [scales & 0x3f3f_3f3f, last(scales, lows), minima & 0x3f3f_3f3f, last(minima, lows >> 4)];
    let steps = V::splat(-0.0).add_where(0x00ff, scale_at(block)).add_where(0xff00, -scale_at(block.add(2)));
    V::from_i8(codes.map(u32::to_le).as_ptr().cast()).mul(steps)
}

/// The group with this number, of the block at `bytes`.
#[inline(always)]
unsafe fn group<V: Vector>(
    encoding: Encoding,
    bytes: *const u8,
    scales: &[f32; LANES],
    number: usize,
) -> [V; 2] {
    match encoding {
        Encoding::F32 => [V::load(bytes.cast()), V::load(bytes.add(4 * LANES).cast())],
        Encoding::F16 => [V::from_f16(bytes), V::from_f16(bytes.add(2 * LANES))],
        Encoding::Bf16 => [V::from_bf16(bytes), V::from_bf16(bytes.add(2 * LANES))],
        Encoding::Blocks(Quantization::Q8_0) => {
            let scale = V::splat(scales[0]);
            [V::from_i8(bytes.add(2)).mul(scale), V::from_i8(bytes.add(2 + LANES)).mul(scale)]
        }
        Encoding::Blocks(Quantization::Q4_0) => {
            let (codes, scale) = (bytes.add(2), scales[0]);
            [
                V::from_nibbles(codes, false, scale, -8.0, -0.0),
                V::from_nibbles(codes, true, scale, -8.0, -0.0),
            ]
        }
        Encoding::Blocks(Quantization::Q4_1) => [
            V::from_nibbles(bytes.add(4), false, scales[0], 0.0, scales[LANES / 2]),
            V::from_nibbles(bytes.add(4), true, scales[0], 0.0, scales[LANES / 2]),
        ],
        Encoding::Blocks(Quantization::Q5_0) => {
            let [low, high] = five_bit_codes::<V>(bytes.add(2), -16.0);
            let scale = V::splat(scales[0]);
            [low.mul(scale), high.mul(scale)]
        }
        Encoding::Blocks(Quantization::Q5_1) => {
            let [low, high] = five_bit_codes::<V>(bytes.add(4), 0.0);
            let scale = V::splat(scales[0]);
            let offset = V::splat(scales[LANES / 2]);
            [low.mul_add(scale, offset), high.mul_add(scale, offset)]
        }
        Encoding::Blocks(Quantization::Q5K) => {
            let nibbles = bytes.add(48 + number / 2 * GROUP);
            let mut runs = [V::splat(0.0); 2];
            for (run, weights) in runs.iter_mut().enumerate() {
                let low = V::from_nibbles(nibbles.add(run * LANES), number % 2 == 1, 1.0, 0.0, 0.0);
                let codes = V::from_masked(bytes.add(16 + run * LANES), 1 << number)
                    .mul_add(V::splat(16.0 / (1 << number) as f32), low);
                *weights = codes.mul_add(V::splat(scales[number]), V::splat(scales[LANES / 2 + number]));
            }
            runs
        }
        Encoding::Blocks(Quantization::Q4K) => {
            let (codes, is_high) = (bytes.add(16 + number / 2 * GROUP), number % 2 == 1);
            let (scale, offset) = (scales[number], scales[LANES / 2 + number]);
            [
                V::from_nibbles(codes, is_high, scale, 0.0, offset),
                V::from_nibbles(codes.add(LANES), is_high, scale, 0.0, offset),
            ]
        }
        Encoding::Blocks(Quantization::Q6K) => {
            let (side, quarter) = (number / 4, number % 4);
            let (low, high) = (bytes.add(64 * side + quarter % 2 * GROUP), bytes.add(128 + GROUP * side));
            let mut runs = [V::splat(0.0); 2];
            for (run, weights) in runs.iter_mut().enumerate() {
                // The factors move each field to its place in the code.
                let top = V::from_masked(high.add(run * LANES), 3 << (2 * quarter))
                    .mul_add(V::splat([16.0, 4.0, 1.0, 0.25][quarter]), V::splat(-32.0));
                let codes = V::from_masked(low.add(run * LANES), 15 << (quarter / 2 * 4))
                    .mul_add(V::splat([1.0, 0.0625][quarter / 2]), top);
                *weights = codes.mul(V::splat(scales[2 * number + run]));
            }
            runs
        }
    }
}

/// Each plus `shift`. `bytes` has a fifth bit for each weight, and then the four lower ones.
#[inline(always)]
unsafe fn five_bit_codes<V: Vector>(bytes: *const u8, shift: f32) -> [V; 2] {
    let fifth_bits = bytes.cast::<u16>();
    [
        V::from_nibbles(bytes.add(4), false, 1.0, shift, 0.0).add_where(fifth_bits.read_unaligned(), 16.0),
        V::from_nibbles(bytes.add(4), true, 1.0, shift, 0.0)
            .add_where(fifth_bits.add(1).read_unaligned(), 16.0),
    ]
}

struct Store(*mut f32);

impl<V: Vector> Sink<V> for Store {
    #[inline(always)]
    unsafe fn take(&mut self, _: usize, columns: Range<usize>, [first, second]: [V; 2]) {
        let (mut spare, column, len) = ([0f32; GROUP], columns.start, columns.end - columns.start);
        let to = if len == GROUP { self.0.add(column) } else { spare.as_mut_ptr() };
        first.store(to);
        second.store(to.add(LANES));
        if len < GROUP {
            self.0.add(column).copy_from_nonoverlapping(to, len);
        }
    }
}

on_unit! {
    /// # Safety
    /// Both must have these rows and columns, and the rows of `to` must be dense.
    pub unsafe fn decode<V>(sizes: [usize; 2], from: Rows, to: Matrix) {
        specialized!(from => for row in 0..sizes[0] {
            let mut store = Store(to.at(row, 0).start.0);
            read::<V, 1>(from.encoding, [from.at(row, 0).start], sizes[1], &mut store);
        })
    }
}
