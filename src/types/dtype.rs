//! Element types, and the bit patterns that stand for their values.

use std::fmt;

use half::{bf16, f16};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum DType {
    /// `bool`
    Bool,
    /// `u8`
    U8,
    /// `i8`
    I8,
    /// `i16`
    I16,
    /// `i32`
    I32,
    /// `u32`
    U32,
    /// `i64`
    I64,
    /// `u64`
    U64,
    /// IEEE half precision
    F16,
    /// bfloat16
    BF16,
    /// `f32`
    F32,
    /// `f64`
    F64,
}

/// A value of any dtype, held without loss. Booleans are the integers 0 and 1.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Number {
    Int(i128),
    Float(f64),
}

impl Number {
    pub fn as_f64(self) -> f64 {
        match self {
            Number::Int(value) => value as f64,
            Number::Float(value) => value,
        }
    }

    /// Truncates toward zero; NaN gives 0.
    pub fn as_int(self) -> i128 {
        match self {
            Number::Int(value) => value,
            Number::Float(value) => value as i128,
        }
    }
}

impl DType {
    pub(crate) const ALL: [DType; 12] = {
        use DType::*;
        [Bool, U8, I8, I16, I32, U32, I64, U64, F16, BF16, F32, F64]
    };

    /// The size of one element in bytes.
    pub const fn size(self) -> usize {
        match self {
            DType::Bool | DType::U8 | DType::I8 => 1,
            DType::I16 | DType::F16 | DType::BF16 => 2,
            DType::I32 | DType::U32 | DType::F32 => 4,
            DType::I64 | DType::U64 | DType::F64 => 8,
        }
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, DType::F16 | DType::BF16 | DType::F32 | DType::F64)
    }

    /// Whether an `f32` holds each of its values exactly.
    pub(crate) fn fits_in_f32(self) -> bool {
        self == DType::F32 || self.size() < 4
    }

    /// Whether this is an integer type. `Bool` is not.
    pub const fn is_integer(self) -> bool {
        !self.is_float() && !matches!(self, DType::Bool)
    }

    pub(crate) const fn is_half(self) -> bool {
        matches!(self, DType::F16 | DType::BF16)
    }

    /// `f32` for half precision, and otherwise this type.
    pub(crate) const fn widened(self) -> DType {
        if self.is_half() { DType::F32 } else { self }
    }

    /// The gap between 1 and the next float, in the [widened](DType::widened) type that this one is computed in.
    pub(crate) fn widened_epsilon(self) -> f64 {
        if self == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() }
    }

    pub(crate) const fn is_signed(self) -> bool {
        !matches!(self, DType::Bool | DType::U8 | DType::U32 | DType::U64)
    }

    pub(crate) const fn name(self) -> &'static str {
        ["bool", "u8", "i8", "i16", "i32", "u32", "i64", "u64", "f16", "bf16", "f32", "f64"][self as usize]
    }

    /// The least and the greatest value; infinities for floats.
    pub(crate) fn bounds(self) -> (Number, Number) {
        let bits = 8 * self.size();
        match self {
            DType::Bool => (Number::Int(0), Number::Int(1)),
            _ if self.is_float() => (Number::Float(f64::NEG_INFINITY), Number::Float(f64::INFINITY)),
            _ if self.is_signed() => (Number::Int(-1 << (bits - 1)), Number::Int((1 << (bits - 1)) - 1)),
            _ => (Number::Int(0), Number::Int((1 << bits) - 1)),
        }
    }

    /// Whether every value of `other` is also a value of this type.
    pub(crate) fn holds(self, other: DType) -> bool {
        match (self.is_float(), other.is_float()) {
            (true, _) => self == other || self.size() > other.size(),
            (false, true) => false,
            (false, false) => self.bounds().0 <= other.bounds().0 && other.bounds().1 <= self.bounds().1,
        }
    }

    /// The bits of `number` cast to this type, as XLA casts: floats round to nearest, integers wrap, and a
    /// float saturates when it becomes an integer.
    pub(crate) fn encode(self, number: Number) -> u64 {
        match (self, number) {
            (DType::Bool, _) => u64::from(number.as_f64() != 0.0),
            (DType::F16, _) => f16::from_f64(number.as_f64()).to_bits().into(),
            (DType::BF16, _) => bf16::from_f64(number.as_f64()).to_bits().into(),
            (DType::F32, Number::Int(value)) => (value as f32).to_bits().into(),
            (DType::F32, Number::Float(value)) => (value as f32).to_bits().into(),
            (DType::F64, _) => number.as_f64().to_bits(),
            (_, Number::Int(value)) => value as u64 & (u64::MAX >> (64 - 8 * self.size())),
            (_, Number::Float(_)) => {
                let (low, high) = self.bounds();
                self.encode(Number::Int(number.as_int().clamp(low.as_int(), high.as_int())))
            }
        }
    }

    pub(crate) fn decode(self, bits: u64) -> Number {
        match self {
            DType::Bool | DType::U8 | DType::U32 | DType::U64 => Number::Int(bits.into()),
            DType::I8 => Number::Int((bits as i8).into()),
            DType::I16 => Number::Int((bits as i16).into()),
            DType::I32 => Number::Int((bits as i32).into()),
            DType::I64 => Number::Int((bits as i64).into()),
            DType::F16 => Number::Float(f16::from_bits(bits as u16).to_f64()),
            DType::BF16 => Number::Float(bf16::from_bits(bits as u16).to_f64()),
            DType::F32 => Number::Float(f32::from_bits(bits as u32).into()),
            DType::F64 => Number::Float(f64::from_bits(bits)),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
