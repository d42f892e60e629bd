//! Decodes quantized blocks with the shifts and bit casts that the IR lacks. `tensor/quantize/decode.rs` defines the formats.
//!
//! A block is groups of bytes, and each byte holds a *field* of bits for several weights that lie a run apart. Every field is
//! decoded as an array of its own, so that a kernel that uses them together loads each byte once. Bytes are read in pairs, as
//! *words*, which every format aligns.

use super::builder::{Builder, Value};
use crate::types::{Axes, DType, Number, Quantization, Type};

/// The weights of a block are in the order `[groups, fields, run]`.
#[derive(Clone, Copy)]
pub struct Layout {
    pub groups: usize,
    pub fields: usize,
    pub run: usize,
}

impl Layout {
    pub fn of(format: Quantization) -> Layout {
        match format {
            Quantization::Q8_0 => Layout { groups: 1, fields: 1, run: 32 },
            Quantization::Q4_0 | Quantization::Q4_1 | Quantization::Q5_0 | Quantization::Q5_1 => {
                Layout { groups: 1, fields: 2, run: 16 }
            }
            Quantization::Q4K | Quantization::Q5K => Layout { groups: 4, fields: 2, run: 32 },
            Quantization::Q6K => Layout { groups: 2, fields: 4, run: 32 },
        }
    }
}

/// The type of the words of `count` blocks.
pub fn words_type(format: Quantization, count: usize) -> Type {
    Type::new(DType::I16, &[count, format.block_bytes() / 2])
}

/// Blocks of the type `stored` as words. Nothing is copied.
pub fn words(b: &mut Builder, format: Quantization, bytes: Value, stored: &Type) -> Value {
    let ty = words_type(format, stored.elements() / format.block_bytes());
    let pairs = b.emit("reshape", &Type::new(DType::U8, &[ty.shape[0], ty.shape[1], 2]), &[bytes]);
    b.emit("bitcast-convert", &ty, &[pairs])
}

/// The weights in the blocks `words`, as the `f32` array `ty`.
pub fn decode(b: &mut Builder, format: Quantization, words: Value, ty: &Type) -> Value {
    let count = ty.elements() / format.block_len();
    let Layout { groups, fields, run } = Layout::of(format);
    let field = Type::new(DType::F32, &[count * groups, run]);
    let parts = decode_fields(b, format, words, count);
    let parts: Vec<Value> = parts.into_iter().map(|part| b.emit("reshape", &field, &[part])).collect();
    let joined = b.emit_along("concatenate", &field.with_size(1, fields * run), &parts, [1].into());
    b.emit("reshape", ty, &[joined])
}

/// For each field, its `f32` weights in the order `[count, groups, run]`.
pub fn decode_fields(b: &mut Builder, format: Quantization, words: Value, count: usize) -> Vec<Value> {
    let Layout { groups, fields, run } = Layout::of(format);
    let grid = Type::new(DType::I32, &[count, groups, run / 2, 2]);
    let mut decoder = Decoder { b, words, grid };
    let decode_field = |field: usize| match format {
        Quantization::Q8_0 => decoder.q8_0(),
        Quantization::Q4_0 => decoder.q4_0(field),
        Quantization::Q4_1 => decoder.q4_1(field),
        Quantization::Q5_0 => decoder.q5_0(field),
        Quantization::Q5_1 => decoder.q5_1(field),
        Quantization::Q4K => decoder.q4_k(field),
        Quantization::Q5K => decoder.q5_k(field),
        Quantization::Q6K => decoder.q6_k(field),
    };
    (0..fields).map(decode_field).collect()
}

/// The axes of the grid, after that of the blocks.
const GROUP: usize = 1;
const WORD: usize = 2;
const BYTE: usize = 3;

/// Every value that it gives has an element for each weight of a field.
struct Decoder<'a> {
    b: &'a mut Builder,
    words: Value,
    /// `i32[blocks, groups, words of a run, 2]`
    grid: Type,
}

/// The formats. Places in a block are counted in words.
impl Decoder<'_> {
    fn q8_0(&mut self) -> Value {
        let bytes = self.run_bytes(1, 16, 0);
        let codes = self.signed_byte(bytes);
        let scale = self.half(0);
        self.scaled(codes, scale)
    }

    fn q4_0(&mut self, field: usize) -> Value {
        let bytes = self.run_bytes(1, 8, 0);
        let codes = self.bits(bytes, 4 * field, 4);
        let codes = self.with_number("subtract", codes, 8);
        let scale = self.half(0);
        self.scaled(codes, scale)
    }

    fn q4_1(&mut self, field: usize) -> Value {
        let bytes = self.run_bytes(2, 8, 0);
        let codes = self.bits(bytes, 4 * field, 4);
        self.scaled_and_offset(codes)
    }

    fn q5_0(&mut self, field: usize) -> Value {
        let codes = self.five_bit_codes(1, field);
        let codes = self.with_number("subtract", codes, 16);
        let scale = self.half(0);
        self.scaled(codes, scale)
    }

    fn q5_1(&mut self, field: usize) -> Value {
        let codes = self.five_bit_codes(2, field);
        self.scaled_and_offset(codes)
    }

    /// From `start` on, each field has a word of fifth bits. The four lower bits follow those.
    fn five_bit_codes(&mut self, start: usize, field: usize) -> Value {
        let bytes = self.run_bytes(start + 2, 8, 0);
        let low = self.bits(bytes, 4 * field, 4);
        let fifth_bits = self.group_words(start, 2, field, 1);
        let word = self.position(WORD);
        let byte = self.position(BYTE);
        let even = self.with_number("multiply", word, 2);
        let place = self.b.emit("add", &self.grid, &[even, byte]);
        let shifted = self.b.emit("shift-right-logical", &self.grid, &[fifth_bits, place]);
        let high = self.with_number("and", shifted, 1);
        self.joined(low, high)
    }

    /// For a block that starts with its scale and its offset.
    fn scaled_and_offset(&mut self, codes: Value) -> Value {
        let scale = self.half(0);
        let offset = self.half(1);
        let scaled = self.scaled(codes, scale);
        self.b.emit("add", &self.grid.with_dtype(DType::F32), &[scaled, offset])
    }

    fn q4_k(&mut self, field: usize) -> Value {
        let bytes = self.run_bytes(8, 16, 0);
        let codes = self.bits(bytes, 4 * field, 4);
        self.scaled_by_run(codes, field)
    }

    fn q5_k(&mut self, field: usize) -> Value {
        let bytes = self.run_bytes(24, 16, 0);
        let low = self.bits(bytes, 4 * field, 4);
        // Each group has two bits of the same bytes.
        let shared = self.shared_bytes(8);
        let group = self.position(GROUP);
        let shift = self.with_number("multiply", group, 2);
        let own = self.b.emit("shift-right-logical", &self.grid, &[shared, shift]);
        let high = self.bits(own, field, 1);
        let codes = self.joined(low, high);
        self.scaled_by_run(codes, field)
    }

    /// For `Q4_K` and `Q5_K`, whose blocks start alike.
    fn scaled_by_run(&mut self, codes: Value, field: usize) -> Value {
        let [scale, minimum] = [0, 1].map(|side| {
            let factor = self.run_factor(field, side);
            let unit = self.half(side);
            self.scaled(factor, unit)
        });
        let scaled = self.scaled(codes, scale);
        self.b.emit("subtract", &self.grid.with_dtype(DType::F32), &[scaled, minimum])
    }

    /// The six bits of a run's scale, or on side 1 of its minimum. Those of the first two groups have a byte each, whose spare
    /// bits complete four more for the last two.
    fn run_factor(&mut self, field: usize, side: usize) -> Value {
        let own = self.word_by_parity(2 + 2 * side);
        let early = self.bits(own, 8 * field, 6);
        let high = self.bits(own, 8 * field + 6, 2);
        let shared = self.word_by_parity(6);
        let low = self.bits(shared, 8 * field + 4 * side, 4);
        let late = self.joined(low, high);
        self.select_by_group(1, [early, late])
    }

    fn q6_k(&mut self, field: usize) -> Value {
        let low = self.run_bytes(0, 32, 16 * (field % 2));
        let low = self.bits(low, 4 * (field / 2), 4);
        let high = self.run_bytes(64, 16, 0);
        let high = self.bits(high, 2 * field, 2);
        let codes = self.joined(low, high);
        let codes = self.with_number("subtract", codes, 32);
        // A word has the scales of the two halves of a run.
        let scales = self.group_words(96, 4, field, 1);
        let word = self.position(WORD);
        let shift = self.with_number("and", word, 8);
        let factor = self.b.emit("shift-right-logical", &self.grid, &[scales, shift]);
        let factor = self.signed_byte(factor);
        let unit = self.half(104);
        let scale = self.scaled(factor, unit);
        self.scaled(codes, scale)
    }
}

/// Reading.
impl Decoder<'_> {
    /// The word at `place` of each block, with its own dtype.
    fn block_word(&mut self, place: usize) -> Value {
        let count = self.grid.shape[0];
        let column = self.b.slice(self.words, 1, place, 1, &Type::new(DType::I16, &[count, 1]));
        let word = self.b.emit("reshape", &Type::new(DType::I16, &[count]), &[column]);
        self.b.emit_along("broadcast", &self.grid.with_dtype(DType::I16), &[word], Axes::all(1))
    }

    /// The `f16` at `place`, as `f32`.
    fn half(&mut self, place: usize) -> Value {
        let word = self.block_word(place);
        let half = self.b.emit("bitcast-convert", &self.grid.with_dtype(DType::F16), &[word]);
        self.b.emit("convert", &self.grid.with_dtype(DType::F32), &[half])
    }

    /// The word at `place` for an even group, and the next for an odd one.
    fn word_by_parity(&mut self, place: usize) -> Value {
        let words = [place, place + 1].map(|place| {
            let word = self.block_word(place);
            self.b.emit("convert", &self.grid, &[word])
        });
        self.select_by_group(0, words)
    }

    /// From `start` on, each group has `stride` words. Gives `len` of them from `offset`: one for each word of a run, or one for all.
    fn group_words(&mut self, start: usize, stride: usize, offset: usize, len: usize) -> Value {
        let count = self.grid.shape[0];
        let groups = self.grid.shape[GROUP];
        let of_shape = |shape: &[usize]| Type::new(DType::I16, shape);
        let region = self.b.slice(self.words, 1, start, 1, &of_shape(&[count, groups * stride]));
        let region = self.b.emit("reshape", &of_shape(&[count, groups, stride]), &[region]);
        let words = self.b.slice(region, WORD, offset, 1, &of_shape(&[count, groups, len]));
        let rank = if len == 1 { WORD } else { WORD + 1 };
        let words = self.b.emit("reshape", &of_shape(&self.grid.shape[..rank]), &[words]);
        let words =
            self.b.emit_along("broadcast", &self.grid.with_dtype(DType::I16), &[words], Axes::all(rank));
        self.b.emit("convert", &self.grid, &[words])
    }

    /// A byte for each weight of a run, in the lowest bits. The arguments are as for [`group_words`](Self::group_words).
    fn run_bytes(&mut self, start: usize, stride: usize, offset: usize) -> Value {
        let words = self.group_words(start, stride, offset, self.grid.shape[WORD]);
        self.own_bytes(words)
    }

    /// As [`run_bytes`](Self::run_bytes), for one run from `start` that all groups share.
    fn shared_bytes(&mut self, start: usize) -> Value {
        let run = Type::new(DType::I16, &[self.grid.shape[0], self.grid.shape[WORD]]);
        let words = self.b.slice(self.words, 1, start, 1, &run);
        let words =
            self.b.emit_along("broadcast", &self.grid.with_dtype(DType::I16), &[words], [0, WORD].into());
        let words = self.b.emit("convert", &self.grid, &[words]);
        self.own_bytes(words)
    }

    /// Moves each weight's byte of its word to the lowest bits.
    fn own_bytes(&mut self, words: Value) -> Value {
        let byte = self.position(BYTE);
        let shift = self.with_number("multiply", byte, 8);
        self.b.emit("shift-right-logical", &self.grid, &[words, shift])
    }
}

/// Arithmetic.
impl Decoder<'_> {
    fn position(&mut self, axis: usize) -> Value {
        self.b.emit_along("iota", &self.grid, &[], [axis].into())
    }

    fn with_number(&mut self, opcode: &str, x: Value, number: usize) -> Value {
        let number = self.b.constant(Number::Int(number as i128), &self.grid);
        self.b.emit(opcode, &self.grid, &[x, number])
    }

    fn bits(&mut self, x: Value, first: usize, count: usize) -> Value {
        let shifted = self.with_number("shift-right-logical", x, first);
        self.with_number("and", shifted, (1 << count) - 1)
    }

    fn signed_byte(&mut self, x: Value) -> Value {
        let highest = self.with_number("shift-left", x, 24);
        self.with_number("shift-right-arithmetic", highest, 24)
    }

    /// `high` above the four bits of `low`.
    fn joined(&mut self, low: Value, high: Value) -> Value {
        let high = self.with_number("shift-left", high, 4);
        self.b.emit("or", &self.grid, &[low, high])
    }

    /// The choice that this bit of the group's number gives.
    fn select_by_group(&mut self, bit: usize, choices: [Value; 2]) -> Value {
        let group = self.position(GROUP);
        let bit = self.bits(group, bit, 1);
        let is_set = self.b.emit("convert", &self.grid.with_dtype(DType::Bool), &[bit]);
        self.b.emit("select", &self.grid, &[is_set, choices[1], choices[0]])
    }

    /// Integers times `f32`s.
    fn scaled(&mut self, codes: Value, scale: Value) -> Value {
        let floats = self.grid.with_dtype(DType::F32);
        let codes = self.b.emit("convert", &floats, &[codes]);
        self.b.emit("multiply", &floats, &[codes, scale])
    }
}
