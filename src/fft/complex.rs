//! Complex numbers, as pairs of tensors.

use std::ops::{Add, Mul, Sub};

use crate::module;
use crate::tensor::{Tensor, lit};

module! {
    /// Complex numbers. They are two real tensors, so every op and gradient works on their parts. References to them add,
    /// subtract and multiply.
    #[derive(Clone, Debug)]
    #[must_use]
    pub struct Complex {
        /// The real parts.
        pub real: Tensor,
        /// The imaginary parts, of the same shape and dtype.
        pub imag: Tensor,
    }
}

impl From<&Tensor> for Complex {
    #[track_caller]
    fn from(real: &Tensor) -> Complex {
        Complex { real: real.clone(), imag: real.filled(0.0) }
    }
}

impl Complex {
    /// Applies one op, such as a slice or a scaling, to both parts.
    pub fn map(&self, op: impl Fn(&Tensor) -> Tensor) -> Complex {
        Complex { real: op(&self.real), imag: op(&self.imag) }
    }

    /// The conjugate.
    #[track_caller]
    pub fn conj(&self) -> Complex {
        Complex { real: self.real.clone(), imag: -&self.imag }
    }

    /// The square of [`abs`](Complex::abs), which takes no root.
    #[track_caller]
    pub fn power(&self) -> Tensor {
        self.real.square() + self.imag.square()
    }

    /// The magnitude. Where it is 0, so is its gradient.
    #[track_caller]
    pub fn abs(&self) -> Tensor {
        let _site = crate::trace::attribute_to_caller();
        // In units of the larger part, the squares stay in range.
        let larger = self.real.detach().abs().maximum(self.imag.detach().abs());
        let unit = (larger.eq(lit(0)) | larger.isinf()).if_else(lit(1), larger);
        let magnitude = self.map(|part| part.detach() / &unit).power().sqrt() * unit;
        let parts = [&self.real, &self.imag].map(Tensor::to_float);
        magnitude.with_grad(parts.clone().each_ref(), move |grad, magnitude| {
            let is_zero = magnitude.eq(lit(0));
            let divisor = is_zero.if_else(lit(f64::INFINITY), magnitude);
            parts.each_ref().map(|part| (part / &divisor * grad).at_apex(part, &is_zero))
        })
    }

    /// The phase, in radians.
    #[track_caller]
    pub fn angle(&self) -> Tensor {
        self.imag.atan2(&self.real)
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident: |$a:ident, $b:ident| $real:expr, $imag:expr;)*) => {$(
        impl $operator for &Complex {
            type Output = Complex;

            #[track_caller]
            fn $method(self, $b: &Complex) -> Complex {
                let $a = self;
                Complex { real: $real, imag: $imag }
            }
        }
    )*};
}
operators! {
    Add add: |a, b| &a.real + &b.real, &a.imag + &b.imag;
    Sub sub: |a, b| &a.real - &b.real, &a.imag - &b.imag;
    Mul mul: |a, b| &a.real * &b.real - &a.imag * &b.imag, &a.real * &b.imag + &a.imag * &b.real;
}
