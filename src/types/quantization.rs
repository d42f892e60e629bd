//! The block formats in which weights can be stored. They are GGUF's, byte for byte.

use Quantization::{Q4_0, Q4_1, Q4K, Q5_0, Q5_1, Q5K, Q6K, Q8_0};

/// A way to store each row of a tensor in blocks of small integers that share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Quantization {
    /// 8.5 bits a weight, in blocks of 32.
    Q8_0,
    /// 4.5 bits a weight, in blocks of 32.
    Q4_0,
    /// 4.5 bits a weight, in blocks of 256 with a scale and a minimum for each 32. GGUF's `Q4_K`.
    Q4K,
    /// 6.6 bits a weight, in blocks of 256 with a scale for each 16. GGUF's `Q6_K`.
    Q6K,
    /// 5 bits a weight, in blocks of 32 with a scale and a minimum.
    Q4_1,
    /// 5.5 bits a weight, in blocks of 32.
    Q5_0,
    /// 6 bits a weight, in blocks of 32 with a scale and a minimum.
    Q5_1,
    /// 5.5 bits a weight, in blocks of 256 with a scale and a minimum for each 32. GGUF's `Q5_K`.
    Q5K,
}

impl Quantization {
    pub(crate) const ALL: [Quantization; 8] = [Q8_0, Q4_0, Q4K, Q6K, Q4_1, Q5_0, Q5_1, Q5K];

    /// How many weights a block holds. A row must be a whole number of blocks.
    pub const fn block_len(self) -> usize {
        match self {
            Q8_0 | Q4_0 | Q4_1 | Q5_0 | Q5_1 => 32,
            Q4K | Q5K | Q6K => 256,
        }
    }

    pub(crate) const fn block_bytes(self) -> usize {
        match self {
            Q4_0 => 18,
            Q4_1 => 20,
            Q5_0 => 22,
            Q5_1 => 24,
            Q8_0 => 34,
            Q4K => 144,
            Q5K => 176,
            Q6K => 210,
        }
    }

    /// That of the function from `u8[rows, blocks, bytes]` to the `f32` weights.
    pub(crate) const fn function_name(self) -> &'static str {
        match self {
            Q4_0 => "dequantize_q4_0",
            Q4_1 => "dequantize_q4_1",
            Q5_0 => "dequantize_q5_0",
            Q5_1 => "dequantize_q5_1",
            Q8_0 => "dequantize_q8_0",
            Q4K => "dequantize_q4_k",
            Q5K => "dequantize_q5_k",
            Q6K => "dequantize_q6_k",
        }
    }
}
