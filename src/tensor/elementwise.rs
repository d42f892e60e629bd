//! Elementwise arithmetic, comparisons and choices.

use super::operand::{Value, broadcast_shapes, common_type, holding, working_dtype};
use super::{Autocast, Operand, Tensor, composite, lit, require};
use crate::ir::{Binary, Comparison, Op, Requirement, Unary};
use crate::types::{DType, Number, Type};

#[track_caller]
fn apply_pair(op: Op, name: &str, a: Value, b: Value, ty: &Type) -> Tensor {
    Tensor::apply(op, &[&a.to_type(name, ty), &b.to_type(name, ty)])
}

#[track_caller]
pub(super) fn binary(kind: Binary, a: Value, b: Value) -> Tensor {
    // Most ops of a training step take these paths.
    match (a, b) {
        (Value::Tensor(a), Value::Tensor(b)) if a.kind().has_type_of(b.kind()) && a.dtype().is_float() => {
            return Tensor::apply(Op::Binary(kind), &[a, b]);
        }
        (Value::Tensor(a), Value::Data(b, _)) if matches!(a.dtype(), DType::F32 | DType::F64) => {
            return Tensor::apply(Op::Binary(kind), &[a, &Tensor::splat(a.dtype().encode(b), a.ty())]);
        }
        _ => {}
    }
    let mut ty = common_type(kind.name(), a, b);
    let actual = match (kind, ty.dtype) {
        (Binary::Add | Binary::Max, DType::Bool) => Binary::Or,
        (Binary::Mul | Binary::Min, DType::Bool) => Binary::And,
        _ => kind,
    };
    if matches!(kind, Binary::Div | Binary::Atan2) && !ty.dtype.is_float() {
        ty.dtype = DType::F32;
    }
    let dtype = ty.dtype;
    ty.dtype = working_dtype(dtype, a, b);
    let result = apply_pair(Op::Binary(actual), kind.name(), a, b, &ty);
    if ty.dtype == dtype { result } else { result.cast(dtype) }
}

/// Floats are compared after promotion, so that an `f32` 0.1 equals 0.1. Integers are compared exactly.
#[track_caller]
fn compare(kind: Comparison, a: Value, b: Value) -> Tensor {
    let (op, name) = (Op::Compare(kind), kind.name());
    let ty = common_type(name, a, b);
    match (a, b) {
        _ if !ty.dtype.is_integer() => apply_pair(op, name, a, b, &ty),
        (Value::Tensor(x), Value::Tensor(y)) if holding(x.dtype(), y.dtype()).is_none() => {
            // A `u64` and a signed integer. If that is negative, floats are exact enough to order them.
            let is_negative = if x.dtype().is_signed() { x } else { y }.lt(lit(0));
            let as_floats = apply_pair(op.clone(), name, a, b, &ty.with_dtype(DType::F32));
            is_negative.if_else(as_floats, apply_pair(op, name, a, b, &ty.with_dtype(DType::U64)))
        }
        _ => apply_pair(op, name, a, b, &ty.with_dtype(working_dtype(ty.dtype, a, b))),
    }
}

/// The dividend and the divisor in the type to divide in, what truncating their quotient leaves over, and the dtype
/// of the result.
#[track_caller]
fn division(op: &'static str, a: Value, b: Value) -> ([Tensor; 3], DType) {
    let ty = common_type(op, a, b);
    let checked;
    let b = match b {
        _ if ty.dtype.is_float() => b,
        Value::Tensor(divisor) => {
            checked = divisor.checked(op, Requirement::Divisor);
            Value::Tensor(&checked)
        }
        Value::Data(Number::Int(0), _) => panic!("{op}: an integer cannot be divided by 0"),
        _ => b,
    };
    let working = ty.with_dtype(working_dtype(ty.dtype, a, b));
    let (a, b) = (a.to_type(op, &working).widened(), b.to_type(op, &working).widened());
    let left_over = Tensor::apply(Op::Binary(Binary::Rem), &[&a, &b]);
    ([a, b, left_over], ty.dtype)
}

/// The remainder with the sign of the divisor, as in Python.
#[track_caller]
pub(super) fn remainder(a: Value, b: Value) -> Tensor {
    let ([_, divisor, left_over], dtype) = division("remainder", a, b);
    is_negative_fraction(&left_over, &divisor).if_else(&left_over + &divisor, &left_over).cast(dtype)
}

/// Where truncating a quotient rounded it up, given what that left over.
#[track_caller]
fn is_negative_fraction(left_over: &Tensor, divisor: &Tensor) -> Tensor {
    (left_over.lt(lit(0)) ^ divisor.lt(lit(0))) & left_over.ne(lit(0))
}

macro_rules! float_functions {
    ($($(#[$doc:meta])* $name:ident => $kind:ident $(in $policy:ident)?,)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self) -> Tensor {
            $(if let Some([x]) = Autocast::$policy.cast([self]) {
                return x.$name();
            })?
            if self.dtype().is_float() { self.unary(Unary::$kind) } else { self.to_float().unary(Unary::$kind) }
        }
    )*};
}

macro_rules! roundings {
    ($($(#[$doc:meta])* $name:ident => $kind:ident,)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self) -> Tensor {
            if self.dtype().is_float() { self.unary(Unary::$kind) } else { self.clone() }
        }
    )*};
}

macro_rules! comparisons {
    ($($name:ident $symbol:literal => $kind:ident,)*) => {$(
        #[doc = concat!("Elementwise `", $symbol, "`, as a `bool` tensor.")]
        #[track_caller]
        pub fn $name(&self, other: impl Operand) -> Tensor {
            compare(Comparison::$kind, Value::Tensor(self), other.value())
        }
    )*};
}

/// Elementwise ops. The operators `+ - * / % & | ^ !` work too; `/` always gives floats, and `%` has the sign of
/// the divisor.
impl Tensor {
    float_functions! {
        /// `e^x`
        exp => Exp in F32,
        /// The natural logarithm.
        log => Log in F32,
        /// `log(1 + x)`, accurate near 0.
        log1p => Log1p in F32,
        /// The square root.
        sqrt => Sqrt,
        /// `1 / sqrt(x)`
        rsqrt => Rsqrt in F32,
        /// The sine, of radians.
        sin => Sin,
        /// The cosine, of radians.
        cos => Cos,
        /// The hyperbolic tangent.
        tanh => Tanh,
    }

    roundings! {
        /// Rounds down.
        floor => Floor,
        /// Rounds up.
        ceil => Ceil,
        /// Rounds to the nearest whole number, and ties to the even one.
        round => Round,
    }

    comparisons! {
        eq "==" => Eq,
        ne "!=" => Ne,
        lt "<" => Lt,
        le "<=" => Le,
        gt ">" => Gt,
        ge ">=" => Ge,
    }

    /// Converts to another dtype. A float becomes an integer by truncating and saturating, and NaN becomes 0.
    #[track_caller]
    pub fn cast(&self, dtype: DType) -> Tensor {
        if self.dtype() == dtype { self.clone() } else { Tensor::apply(Op::Convert(dtype), &[self]) }
    }

    /// The absolute value.
    #[track_caller]
    pub fn abs(&self) -> Tensor {
        if self.dtype().is_signed() { self.unary(Unary::Abs) } else { self.clone() }
    }

    /// -1, 0 or 1. NaN stays NaN.
    #[track_caller]
    pub fn sign(&self) -> Tensor {
        if self.dtype().is_signed() {
            self.unary(Unary::Sign)
        } else {
            self.cast(DType::Bool).cast(self.dtype())
        }
    }

    /// `e^x - 1`, accurate near 0.
    #[track_caller]
    pub fn expm1(&self) -> Tensor {
        if let Some([x]) = Autocast::F32.cast([self]) {
            return x.expm1();
        }
        // XLA takes several steps for it, in the operand's dtype.
        self.rounded_once(|x| x.unary(Unary::Expm1))
    }

    /// The error function.
    #[track_caller]
    pub fn erf(&self) -> Tensor {
        composite!("erf", (), [x = self.to_float()], {
            // XLA's approximation can level off short of 1, and GELU multiplies what is missing by `x`.
            let (y, rounds_to_one) = (x.unary(Unary::Erf), if x.dtype() == DType::F64 { 6 } else { 4 });
            x.abs().ge(lit(rounds_to_one)).if_else(x.sign(), &y).with_grad_of(&y)
        })
    }

    /// The tangent, of radians.
    #[track_caller]
    pub fn tan(&self) -> Tensor {
        if let Some([x]) = Autocast::F32.cast([self]) {
            return x.tan();
        }
        self.rounded_once(|x| x.sin() / x.cos())
    }

    /// `x * x`
    #[track_caller]
    pub fn square(&self) -> Tensor {
        if let Some([x]) = Autocast::F32.cast([self]) {
            return x.square();
        }
        self * self
    }

    /// `1 / x`
    #[track_caller]
    pub fn reciprocal(&self) -> Tensor {
        if let Some([x]) = Autocast::F32.cast([self]) {
            return x.reciprocal();
        }
        binary(Binary::Div, lit(1), Value::Tensor(self))
    }

    /// The angle of the point `(other, self)`.
    #[track_caller]
    pub fn atan2(&self, other: impl Operand) -> Tensor {
        binary(Binary::Atan2, Value::Tensor(self), other.value())
    }

    /// The quotient rounded down, as Python's `//`. For integers, a divisor of 0 panics if it is a number, and
    /// is an [`Error::Data`](crate::Error::Data) if it is in a tensor. So it is for `%`.
    #[track_caller]
    pub fn floor_div(&self, divisor: impl Operand) -> Tensor {
        let ([a, b, left_over], dtype) = division("floor_div", Value::Tensor(self), divisor.value());
        let truncated = Tensor::apply(Op::Binary(Binary::Div), &[&(&a - &left_over), &b]).round();
        let floored = truncated - is_negative_fraction(&left_over, &b);
        if !dtype.is_float() {
            return floored.cast(dtype);
        }
        // The plain quotient has the infinity for a divisor of 0, and the sign for a result of 0.
        let quotient = &a / &b;
        let floored =
            b.eq(lit(0)).if_else(&quotient, floored.eq(lit(0)).if_else(&quotient * lit(0), floored));
        // Its gradient is 0 even where the quotient's is not finite.
        floored.with_grad_of(&(a.floor() + b.floor())).cast(dtype)
    }

    /// The greater of each pair, or NaN if either is. Equal operands share the gradient.
    #[track_caller]
    pub fn maximum(&self, other: impl Operand) -> Tensor {
        binary(Binary::Max, Value::Tensor(self), other.value())
    }

    /// The lesser of each pair, or NaN if either is. Equal operands share the gradient.
    #[track_caller]
    pub fn minimum(&self, other: impl Operand) -> Tensor {
        binary(Binary::Min, Value::Tensor(self), other.value())
    }

    /// Raises elements to at least `low`.
    #[track_caller]
    pub fn clamp_min(&self, low: impl Operand) -> Tensor {
        self.bounded(low.value(), self.ge(low.value()), self.lt(low.value()))
    }

    /// Lowers elements to at most `high`.
    #[track_caller]
    pub fn clamp_max(&self, high: impl Operand) -> Tensor {
        self.bounded(high.value(), self.le(high.value()), self.gt(high.value()))
    }

    /// A NaN on either side is neither within nor beyond. It gives NaN, and no gradient.
    #[track_caller]
    fn bounded(&self, bound: Value, is_within: Tensor, is_beyond: Tensor) -> Tensor {
        let bounded = is_within.if_else(self, bound);
        if bounded.dtype().is_float() { bounded.nan_unless(&(is_within | is_beyond)) } else { bounded }
    }

    /// These floats where they are defined.
    #[track_caller]
    pub(crate) fn nan_unless(&self, is_defined: &Tensor) -> Tensor {
        is_defined.if_else(self, Value::Constant(Number::Float(f64::NAN), self.dtype()))
    }

    /// `clamp_min(low)`, then `clamp_max(high)`.
    #[track_caller]
    pub fn clamp(&self, low: impl Operand, high: impl Operand) -> Tensor {
        self.clamp_min(low).clamp_max(high)
    }

    /// Where the elements are NaN.
    #[track_caller]
    pub fn isnan(&self) -> Tensor {
        self.ne(self)
    }

    /// Where the elements are infinite.
    #[track_caller]
    pub fn isinf(&self) -> Tensor {
        self.detach().abs().eq(lit(f64::INFINITY))
    }

    /// Where the elements are neither infinite nor NaN.
    #[track_caller]
    pub fn isfinite(&self) -> Tensor {
        self.detach().abs().lt(lit(f64::INFINITY))
    }

    /// With `nan` for each NaN. An infinity becomes the number given for its sign, or else the furthest finite one.
    #[track_caller]
    pub fn nan_to_num(&self, nan: f64, positive: Option<f64>, negative: Option<f64>) -> Tensor {
        let greatest = match self.dtype() {
            DType::F16 => half::f16::MAX.into(),
            DType::BF16 => half::bf16::MAX.into(),
            DType::F32 => f32::MAX.into(),
            DType::F64 => f64::MAX,
            _ => return self.clone(),
        };
        self.masked_fill(&self.isnan(), nan)
            .masked_fill(&self.eq(lit(f64::INFINITY)), positive.unwrap_or(greatest))
            .masked_fill(&self.eq(lit(f64::NEG_INFINITY)), negative.unwrap_or(-greatest))
    }

    /// `if_true` where this `bool` tensor holds, and `if_false` elsewhere: PyTorch's `where`.
    #[track_caller]
    pub fn if_else(&self, if_true: impl Operand, if_false: impl Operand) -> Tensor {
        require!(self.dtype() == DType::Bool, [self], "if_else: the condition must be bool");
        let (a, b) = (if_true.value(), if_false.value());
        let dtype_and_shape = common_type("if_else", a, b);
        let Some(shape) = broadcast_shapes(self.shape(), &dtype_and_shape.shape) else {
            panic!("if_else: the shapes do not broadcast, got {}, {a} and {b}", self.ty());
        };
        let ty = Type { shape, ..dtype_and_shape };
        let condition = self.broadcast_to(&ty.shape);
        Tensor::apply(Op::Select, &[&condition, &a.to_type("if_else", &ty), &b.to_type("if_else", &ty)])
    }

    /// Replaces the elements where `mask` holds by `value`, keeping this tensor's dtype.
    #[track_caller]
    pub fn masked_fill(&self, mask: &Tensor, value: impl Operand) -> Tensor {
        let fits = mask.dtype() == DType::Bool && broadcast_shapes(self.shape(), mask.shape()).is_some();
        require!(fits, [self, mask], "masked_fill: the mask must be bool and broadcast");
        match value.value() {
            Value::Tensor(value) => mask.if_else(value.cast(self.dtype()), self),
            number => mask.if_else(&*number.to_type("masked_fill", &Type::scalar(self.dtype())), self),
        }
        .cast(self.dtype())
    }

    #[track_caller]
    pub(super) fn unary(&self, kind: Unary) -> Tensor {
        Tensor::apply(Op::Unary(kind), &[self])
    }

    /// A compiled-in constant of this tensor's type.
    #[track_caller]
    pub(crate) fn filled(&self, value: f64) -> Tensor {
        Tensor::constant(value, self.ty().clone())
    }

    #[track_caller]
    pub(crate) fn constant(value: f64, ty: Type) -> Tensor {
        Tensor::apply(Op::constant(Number::Float(value), ty), &[])
    }
}
