//! Broadcasting and type promotion: how tensors and Rust numbers become the equal types that primitives need.

use std::borrow::Cow;
use std::fmt;

use super::Tensor;
use crate::ir::Op;
use crate::types::{DType, Number, Shape, Type};

/// What an elementwise op accepts: a tensor, a reference to one, or a Rust number or `bool`.
///
/// A number takes the dtype of the tensor that it meets. It is passed to the device as data, so changing it
/// does not recompile.
pub trait Operand: sealed::Operand {}
impl<T: sealed::Operand> Operand for T {}

pub(super) mod sealed {
    pub trait Operand {
        fn value(&self) -> super::Value<'_>;
    }
}

#[derive(Clone, Copy)]
pub enum Value<'a> {
    Tensor(&'a Tensor),
    /// With the dtype that it has on its own.
    Data(Number, DType),
    Constant(Number, DType),
}

/// A number that is part of an op's definition, and so is compiled in. Like an integer, a whole number does
/// not turn an integer tensor into floats.
pub(crate) fn lit(number: impl Into<f64>) -> Value<'static> {
    let number = number.into();
    let dtype = if number.fract() == 0.0 { DType::I64 } else { DType::F32 };
    Value::Constant(Number::Float(number), dtype)
}

/// A number becomes an `f32` on the host.
#[track_caller]
pub(crate) fn number_or_tensor(operand: &impl Operand) -> Tensor {
    match operand.value() {
        Value::Tensor(tensor) => tensor.clone(),
        Value::Data(number, _) | Value::Constant(number, _) => Tensor::new(number.as_f64() as f32),
    }
}

impl sealed::Operand for Value<'_> {
    fn value(&self) -> Value<'_> {
        *self
    }
}

impl sealed::Operand for Tensor {
    fn value(&self) -> Value<'_> {
        Value::Tensor(self)
    }
}

impl sealed::Operand for &Tensor {
    fn value(&self) -> Value<'_> {
        Value::Tensor(self)
    }
}

macro_rules! numbers {
    ($($variant:ident as $wide:ty, $dtype:ident: $($rust:ty),*;)*) => {$($(
        impl sealed::Operand for $rust {
            fn value(&self) -> Value<'_> {
                Value::Data(Number::$variant(*self as $wide), DType::$dtype)
            }
        }
    )*)*};
}
numbers! {
    Float as f64, F32: f32, f64;
    Int as i128, I64: u8, i32, u32, i64, u64, usize;
    Int as i128, Bool: bool;
}

impl<'a> Value<'a> {
    fn shape(self) -> &'a [usize] {
        if let Value::Tensor(tensor) = self { tensor.shape() } else { &[] }
    }

    /// The dtype, and its say in promotion: a tensor with axes outranks a scalar one, which outranks a number.
    fn ranked_dtype(self) -> (DType, u8) {
        match self {
            Value::Tensor(tensor) => (tensor.dtype(), 1 + u8::from(tensor.rank() > 0)),
            Value::Data(_, dtype) | Value::Constant(_, dtype) => (dtype, 0),
        }
    }

    /// This value as a tensor of exactly `ty`, to which it is known to broadcast.
    #[track_caller]
    pub(super) fn to_type(self, op: &str, ty: &Type) -> Cow<'a, Tensor> {
        Cow::Owned(match self {
            Value::Tensor(tensor) if tensor.ty() == ty => return Cow::Borrowed(tensor),
            Value::Tensor(tensor) if tensor.dtype() == ty.dtype => tensor.broadcast_to(&ty.shape),
            Value::Tensor(tensor) => tensor.cast(ty.dtype).broadcast_to(&ty.shape),
            Value::Constant(number, _) => Tensor::apply(Op::constant(number, ty.clone()), &[]),
            Value::Data(number, _) => {
                let bits = ty.dtype.encode(number);
                let is_lost = ty.dtype.is_integer()
                    && (ty.dtype.decode(bits).as_int() != number.as_int() || number.as_f64().is_nan());
                assert!(!is_lost, "{op}: {self} is out of range for {}", ty.dtype);
                Tensor::splat(bits, ty)
            }
        })
    }
}

impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Value::Tensor(tensor) => tensor.ty().fmt(f),
            Value::Data(number, _) | Value::Constant(number, _) => number.as_f64().fmt(f),
        }
    }
}

/// The type that two operands have in common.
#[track_caller]
pub(super) fn common_type(op: &str, a: Value, b: Value) -> Type {
    let Some(shape) = broadcast_shapes(a.shape(), b.shape()) else {
        panic!("{op}: the shapes do not broadcast, got {a} and {b}");
    };
    let ((x, x_say), (y, y_say)) = (a.ranked_dtype(), b.ranked_dtype());
    let dtype = match (category(x), x_say).cmp(&(category(y), y_say)) {
        std::cmp::Ordering::Greater => x,
        std::cmp::Ordering::Less => y,
        std::cmp::Ordering::Equal => promote(op, x, y),
    };
    Type { dtype, shape }
}

/// The dtype in which to compute a result of `dtype`. A number or a scalar tensor has no say in that, which so may not
/// hold it even though it holds the result, as with a loss scale in half precision.
pub(super) fn working_dtype(dtype: DType, a: Value, b: Value) -> DType {
    [a, b].into_iter().fold(dtype, |dtype, value| match value {
        Value::Data(..) => dtype.widened(),
        Value::Tensor(scalar) if scalar.rank() == 0 && scalar.dtype() != dtype => {
            if dtype.is_integer() {
                // Nothing holds both `u64` and a signed type.
                holding(dtype, scalar.dtype()).unwrap_or(if dtype.is_signed() {
                    DType::I64
                } else {
                    DType::U64
                })
            } else {
                dtype.widened()
            }
        }
        _ => dtype,
    })
}

fn category(dtype: DType) -> u8 {
    u8::from(dtype != DType::Bool) + u8::from(dtype.is_float())
}

/// The smallest dtype of the higher category that holds both.
#[track_caller]
pub(super) fn promote(op: &str, a: DType, b: DType) -> DType {
    match holding(a, b) {
        Some(dtype) => dtype,
        None => panic!("{op}: no dtype holds both {a} and {b}; cast one of them"),
    }
}

pub(super) fn holding(a: DType, b: DType) -> Option<DType> {
    if a == b || category(a) != category(b) {
        return Some(std::cmp::max_by_key(a, b, |&dtype| category(dtype)));
    }
    DType::ALL.into_iter().find(|&dtype| category(dtype) == category(a) && dtype.holds(a) && dtype.holds(b))
}

pub(crate) fn broadcast_shapes(a: &[usize], b: &[usize]) -> Option<Shape> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = Shape::from_slice(long);
    for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        if *size == 1 {
            *size = other;
        } else if other != 1 && other != *size {
            return None;
        }
    }
    Some(shape)
}
