//! Rounds weights to blocks, on the host. Each scale is the one that just reaches its run's extremes.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::backend::cpu::cores;
use crate::types::{DType, Literal, Quantization};

/// How many weights are widened at a time.
const PIECE: usize = 1 << 12;
/// Fewer pieces than this take no longer than starting a thread.
const MIN_SHARED_PIECES: usize = 16;

pub fn encode(format: Quantization, weights: &Literal, blocks: &mut [u8]) {
    let (dtype, len, bytes) = (weights.ty().dtype, format.block_len(), format.block_bytes());
    let encode_share = |(weights, blocks): (&[u8], &mut [u8])| {
        for (weights, blocks) in
            weights.chunks(PIECE * dtype.size()).zip(blocks.chunks_mut(PIECE / len * bytes))
        {
            let weights = widened(dtype, weights);
            weights
                .chunks(len)
                .zip(blocks.chunks_mut(bytes))
                .for_each(|(x, block)| encode_block(format, x, block));
        }
    };
    let share = weights.ty().elements().div_ceil(PIECE * cores::count()).max(MIN_SHARED_PIECES) * PIECE;
    let mut shares = weights.bytes().chunks(share * dtype.size()).zip(blocks.chunks_mut(share / len * bytes));
    std::thread::scope(|scope| {
        let own = shares.next();
        shares.for_each(|share| _ = scope.spawn(|| encode_share(share)));
        own.map(encode_share);
    });
}

fn widened(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    use bytemuck::pod_collect_to_vec as elements;
    match dtype {
        DType::F16 => elements::<u8, f16>(bytes).to_f32_vec(),
        DType::BF16 => elements::<u8, bf16>(bytes).to_f32_vec(),
        DType::F32 => elements(bytes),
        _ => elements::<u8, f64>(bytes).into_iter().map(|x| x as f32).collect(),
    }
}

fn encode_block(format: Quantization, x: &[f32], block: &mut [u8]) {
    match format {
        Quantization::Q8_0 => {
            let step = store_half(peak(x).abs() / 127.0, &mut block[..2]);
            block[2..].iter_mut().zip(x).for_each(|(byte, x)| *byte = code(x / step, -127, 127));
        }
        // The codes reach further below zero than above, so the sign of the scale puts the peak there.
        Quantization::Q4_0 | Quantization::Q5_0 => {
            let count = code_count(format);
            let zero = f32::from(count / 2);
            let step = store_half(peak(x) / -zero, &mut block[..2]);
            let codes: [u8; 32] = std::array::from_fn(|i| code(x[i] / step + zero, 0, count - 1));
            pack_small_block(&codes, &mut block[2..]);
        }
        Quantization::Q4_1 | Quantization::Q5_1 => {
            let greatest = code_count(format) - 1;
            let least = store_half(x.iter().copied().fold(f32::INFINITY, f32::min), &mut block[2..4]);
            let heights: [f32; 32] = std::array::from_fn(|i| x[i] - least);
            let step = store_half(peak(&heights) / f32::from(greatest), &mut block[..2]);
            pack_small_block(&heights.map(|height| code(height / step, 0, greatest)), &mut block[4..]);
        }
        Quantization::Q4K | Quantization::Q5K => {
            let greatest = code_count(format) - 1;
            let runs = x.as_chunks::<32>().0;
            let depths: [f32; 8] = std::array::from_fn(|run| -runs[run].into_iter().fold(0.0, f32::min));
            let steps: [f32; 8] =
                std::array::from_fn(|run| peak(&runs[run].map(|x| x + depths[run])) / f32::from(greatest));
            let [steps, depths] = [(0, steps), (1, depths)].map(|(side, wanted)| {
                let unit = store_half(peak(&wanted) / 63.0, &mut block[2 * side..][..2]);
                let codes = wanted.map(|x| code(x / unit, 0, 63));
                for run in 0..4 {
                    block[4 + 4 * side + run] = codes[run] | (codes[run + 4] >> 4) << 6;
                    block[12 + run] |= (codes[run + 4] & 15) << (4 * side);
                }
                codes.map(|code| f32::from(code) * unit)
            });
            let codes: [u8; 256] =
                std::array::from_fn(|i| code((x[i] + depths[i / 32]) / steps[i / 32], 0, greatest));
            let (fifth_bits, nibbles) = block[16..].split_at_mut(format.block_bytes() - 144);
            pack(&codes.map(|code| code >> 4), 32, 1, fifth_bits);
            pack(&codes.map(|code| code & 15), 32, 4, nibbles);
        }
        Quantization::Q6K => {
            let wanted: [f32; 16] = std::array::from_fn(|run| peak(&x[16 * run..][..16]) / -32.0);
            let unit = store_half(peak(&wanted) / -128.0, &mut block[208..]);
            let scales = wanted.map(|x| code(x / unit, -128, 127));
            let step = |i: usize| f32::from(scales[i / 16] as i8) * unit;
            let codes: [u8; 256] = std::array::from_fn(|i| code(x[i] / step(i) + 32.0, 0, 63));
            pack(&codes.map(|code| code & 15), 64, 4, &mut block[..128]);
            pack(&codes.map(|code| code >> 4), 32, 2, &mut block[128..192]);
            block[192..208].copy_from_slice(&scales);
        }
    }
}

/// For the formats of four or five bits.
fn code_count(format: Quantization) -> i16 {
    if matches!(format, Quantization::Q5_0 | Quantization::Q5_1 | Quantization::Q5K) { 32 } else { 16 }
}

/// The codes' fifth bits, if there is room for them, and then their low four.
fn pack_small_block(codes: &[u8; 32], bytes: &mut [u8]) {
    let (fifth_bits, nibbles) = bytes.split_at_mut(bytes.len() - 16);
    pack(&codes.map(|code| code >> 4), 1, 1, fifth_bits);
    pack(&codes.map(|code| code & 15), 16, 4, nibbles);
}

/// The element of the greatest magnitude, or a NaN.
fn peak(x: &[f32]) -> f32 {
    // With the sign last, the bits order as the magnitudes do.
    f32::from_bits(x.iter().fold(0, |peak, x| x.to_bits().rotate_left(1).max(peak)).rotate_right(1))
}

/// Gives the value as it was stored.
fn store_half(x: f32, bytes: &mut [u8]) -> f32 {
    let half = f16::from_f32(x);
    bytes.copy_from_slice(&half.to_le_bytes());
    half.to_f32()
}

/// The nearest integer in the range, as a byte. NaN, which a scale of zero gives, becomes the least.
#[inline]
fn code(x: f32, least: i16, greatest: i16) -> u8 {
    // Adding this leaves the rounded integer in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    let x = if x > least.into() { x } else { least.into() };
    ((if x < greatest.into() { x } else { greatest.into() }) + ROUNDER).to_bits() as u8
}

/// Each run of `len` bytes, which start as zeros, takes `len` codes in its lowest field of `bits`, then `len` in the next.
#[inline]
fn pack(codes: &[u8], len: usize, bits: usize, bytes: &mut [u8]) {
    for (bytes, codes) in bytes.chunks_mut(len).zip(codes.chunks(len * 8 / bits)) {
        for (field, codes) in codes.chunks(len).enumerate() {
            bytes.iter_mut().zip(codes).for_each(|(byte, code)| *byte |= code << (field * bits));
        }
    }
}
