//! What each format's bytes mean, in primitives. This is the definition that the kernels are tested against.

use crate::ir::{Function, Op};
use crate::tensor::{Tensor, Traced, lit};
use crate::trace;
use crate::types::{DType, Quantization, Shape};

/// The weights in `blocks`, which is `u8[rows, blocks, bytes]`.
#[track_caller]
pub fn call(format: Quantization, blocks: &Tensor, shape: Shape) -> Tensor {
    let traced =
        Traced::of("", &[blocks.ty()], |x| vec![weights(format, &x[0].flatten(0, 1)).reshaped(&shape)]);
    let function = Function::new(format.function_name(), traced.into_body(), None);
    Tensor::apply(Op::Call(trace::checked(function)), &[blocks])
}

/// A row of weights for each row of bytes.
fn weights(format: Quantization, blocks: &Tensor) -> Tensor {
    let count = blocks.size(0);
    let bytes = |start: usize, len: usize| blocks.sliced(1, start, len, 1).cast(DType::I32);
    let half = |start: usize| from_f16_bits(&(bytes(start, 1) + bytes(start + 1, 1) * lit(256)));
    let signed = |bytes: Tensor| (bytes ^ lit(128)) - lit(128);
    // Each run of weights has a factor of its own.
    let runs = |x: &Tensor, len: usize| x.reshaped(&[count, x.size(1) / len, len]);
    // In each run of `len` bytes, all the lowest fields of `bits` come first.
    let fields = |bytes: Tensor, len: usize, bits: u32| {
        let field = |index: u32| bit_field(&runs(&bytes, len), index * bits, bits);
        Tensor::cat((0..8 / bits).map(field), 2).flatten(1, 2)
    };
    // A bit for each weight, and then its four lower ones.
    let five_bits =
        |start: usize| fields(bytes(start, 4), 1, 1) * lit(16) + fields(bytes(start + 4, 16), 16, 4);
    match format {
        Quantization::Q8_0 => signed(bytes(2, 32)) * half(0),
        Quantization::Q4_0 => (fields(bytes(2, 16), 16, 4) - lit(8)) * half(0),
        Quantization::Q4_1 => fields(bytes(4, 16), 16, 4) * half(0) + half(2),
        Quantization::Q5_0 => (five_bits(2) - lit(16)) * half(0),
        Quantization::Q5_1 => five_bits(4) * half(0) + half(2),
        Quantization::Q4K | Quantization::Q5K => {
            let [scales, minima] = [0, 1].map(|side| {
                let (first, low) = (bytes(4 + 4 * side, 4), bit_field(&bytes(12, 4), 4 * side as u32, 4));
                let last = low + bit_field(&first, 6, 2) * lit(16);
                (Tensor::cat([bit_field(&first, 0, 6), last], 1) * half(2 * side)).unsqueeze(2)
            });
            let mut codes = fields(bytes(format.block_bytes() - 128, 128), 32, 4);
            if format == Quantization::Q5K {
                codes += fields(bytes(16, 32), 32, 1) * lit(16);
            }
            runs(&codes, 32) * scales - minima
        }
        Quantization::Q6K => {
            let codes = fields(bytes(0, 128), 64, 4) + fields(bytes(128, 64), 32, 2) * lit(16);
            runs(&(codes - lit(32)), 16) * (signed(bytes(192, 16)) * half(208)).unsqueeze(2)
        }
    }
}

fn bit_field(x: &Tensor, first: u32, bits: u32) -> Tensor {
    x.floor_div(lit(1 << first)) & lit((1 << bits) - 1)
}

/// The `f32` value of an `f16`, exactly. The IR has no bit cast.
fn from_f16_bits(bits: &Tensor) -> Tensor {
    let (exponent, fraction) = (bit_field(bits, 10, 5), bit_field(bits, 0, 10));
    let significand = exponent.eq(lit(0)).if_else(&fraction * lit(2), &fraction + lit(1024));
    let magnitude = (0..5).fold(significand.cast(DType::F32) * lit(0.5f64.powi(25)), |x, bit| {
        bit_field(&exponent, bit, 1).eq(lit(1)).if_else(&x * lit(2f64.powi(1 << bit)), &x)
    });
    let special = fraction.eq(lit(0)).if_else(magnitude.filled(f64::INFINITY), lit(f64::NAN));
    let magnitude = exponent.eq(lit(31)).if_else(special, magnitude);
    bits.lt(lit(1 << 15)).if_else(&magnitude, -&magnitude)
}
