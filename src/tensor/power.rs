//! Powers, and logarithms to a base.

use super::elementwise::binary;
use super::operand::{Value, common_type, working_dtype};
use super::{Autocast, Operand, Tensor, composite, lit};
use crate::ir::Binary;
use crate::types::{DType, Number};

/// The chain rule passes through higher powers than a gradient has, which overflow sooner. So this many orders of a whole
/// power's gradient are given in closed form.
const CLOSED_FORM_ORDERS: u8 = 3;

/// Powers and logarithms.
impl Tensor {
    /// `x^exponent`. An exponent that is a Rust integer is compiled in, and a small one becomes multiplications.
    #[track_caller]
    pub fn pow(&self, exponent: impl Operand) -> Tensor {
        if let Some([x]) = Autocast::F32.cast([self]) {
            return x.pow(exponent);
        }
        let (base, exponent) = (Value::Tensor(self), exponent.value());
        if let Value::Tensor(exponent) = exponent
            && let Some([exponent]) = Autocast::F32.cast([exponent])
        {
            return self.pow(&exponent);
        }
        let ty = common_type("pow", base, exponent);
        match exponent {
            Value::Data(Number::Int(exponent), _) if ty.dtype.is_float() => {
                self.rounded_once(|x| x.whole_power(exponent, CLOSED_FORM_ORDERS))
            }
            Value::Data(Number::Int(exponent), _) => {
                assert!(exponent >= 0, "pow: {ty} cannot take a negative power");
                self.cast(ty.dtype).multiplied(exponent.unsigned_abs())
            }
            _ if ty.dtype.is_float() => binary(Binary::Pow, base, exponent),
            _ => {
                let working = ty.with_dtype(working_dtype(ty.dtype, base, exponent));
                base.to_type("pow", &working).integer_power(&exponent.to_type("pow", &working)).cast(ty.dtype)
            }
        }
    }

    #[track_caller]
    fn whole_power(&self, exponent: i128, orders: u8) -> Tensor {
        if exponent == 1 {
            return self.clone();
        }
        composite!("whole_power", (exponent, orders), [x = self], {
            // Each multiplication adds to the error. But an exponent that the dtype rounds may lose its parity.
            let is_held = x.dtype().decode(x.dtype().encode(Number::Int(exponent))).as_int() == exponent;
            let y = match exponent {
                ..-2 | 9.. if is_held => x.pow(lit(exponent as f64)),
                ..0 => x.multiplied(exponent.unsigned_abs()).reciprocal(),
                _ => x.multiplied(exponent.unsigned_abs()),
            };
            let (Some(left), input) = (orders.checked_sub(1), x.clone()) else { return y };
            y.with_grad([x], move |grad, _| match exponent {
                0 => [grad.filled(0.0)],
                _ => [grad * (input.whole_power(exponent - 1, left) * lit(exponent as f64))],
            })
        })
    }

    /// The product of `count` copies, by squaring.
    #[track_caller]
    fn multiplied(&self, count: u128) -> Tensor {
        let Some(top_bit) = count.checked_ilog2() else { return self.filled(1.0) };
        let mut power = self.clone();
        for bit in (0..top_bit).rev() {
            power = if count >> bit & 1 == 1 { power.square() * self } else { power.square() };
        }
        power
    }

    /// By squaring, and wrapping as products do. A negative power truncates to 0 unless the base is 1 or -1.
    #[track_caller]
    fn integer_power(&self, exponent: &Tensor) -> Tensor {
        composite!("integer_power", (), [base = self, exponent], {
            let dtype = exponent.dtype();
            let (mut power, mut square) = (base.filled(1.0), base.clone());
            for bit in 0..8 * dtype.size() - usize::from(dtype.is_signed()) {
                let is_set = (exponent & lit(2f64.powi(bit as i32))).ne(lit(0));
                (power, square) = (is_set.if_else(&power * &square, &power), square.square());
            }
            (exponent.lt(lit(0)) & base.abs().ne(lit(1))).if_else(lit(0), power)
        })
    }

    /// The logarithm to base 2, exact at powers of 2.
    #[track_caller]
    pub fn log2(&self) -> Tensor {
        self.logarithm(2)
    }

    /// The logarithm to base 10, exact at powers of 10.
    #[track_caller]
    pub fn log10(&self) -> Tensor {
        self.logarithm(10)
    }

    /// `self * log(y)`, which is 0 where `self` is 0, unless `y` is NaN.
    #[track_caller]
    pub fn xlogy(&self, y: &Tensor) -> Tensor {
        let product = self.to_float() * y.to_float();
        let is_undefined = self.eq(lit(0)) & (y.le(lit(0)) | y.isinf());
        let y = y.cast(product.dtype().widened());
        (self.cast(y.dtype()) * is_undefined.if_else(lit(1), y).log()).cast(product.dtype())
    }

    /// `log(e^self + e^other)`, without overflow.
    #[track_caller]
    pub fn logaddexp(&self, other: &Tensor) -> Tensor {
        let sum = self.to_float() + other.to_float();
        let a = self.cast(sum.dtype()).broadcast_to(sum.shape());
        let b = other.cast(sum.dtype()).broadcast_to(sum.shape());
        Tensor::stack([a, b], 0).logsumexp(0)
    }

    /// `log(x) / log(base)` can fall just short of a whole number, so that is used only for the fraction.
    #[track_caller]
    fn logarithm(&self, base: usize) -> Tensor {
        if let Some([x]) = Autocast::F32.cast([self]) {
            return x.logarithm(base);
        }
        composite!("logarithm", (base), [x = self], {
            x.rounded_once(|x| {
                let ((whole, power), input, scale) =
                    (x.nearest_power(base as f64), x.clone(), (base as f64).ln());
                ((x / power).log() / lit(scale) + whole)
                    .with_grad([x], move |grad, _| [grad / lit(scale) / &input])
            })
        })
    }

    /// The exponent and the value of the nearest power of `base` that is a normal `f32` or `f64`, as is its reciprocal.
    #[track_caller]
    pub(crate) fn nearest_power(&self, base: f64) -> (Tensor, Tensor) {
        let least = if self.dtype() == DType::F64 { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() };
        let limit = (-least.log2() / base.log2()).floor();
        let exponent = (self.log() / lit(base.ln())).round().maximum(lit(-limit)).minimum(lit(limit));
        let power = self.filled(base).pow(&exponent);
        (exponent, power)
    }
}
