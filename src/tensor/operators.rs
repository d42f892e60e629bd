//! Rust's operators on tensors.

use std::borrow::Borrow;
use std::iter::Sum;
use std::ops;

use super::elementwise::{binary, remainder};
use super::operand::Value;
use super::operand::sealed::Operand as _;
use super::{Operand, Tensor};
use crate::ir::{Binary, Unary};

macro_rules! binary_operators {
    ($($operator:ident $method:ident, $assign:ident $assign_method:ident: $function:ident($($kind:expr)?);)*) => {$(
        binary_operators!(@tensor $operator $method $function ($($kind)?) Tensor);
        binary_operators!(@tensor $operator $method $function ($($kind)?) &Tensor);
        // With one float and one integer type on the left, a bare literal there is never ambiguous. With `f32` too,
        // `(2.0 * &x).exp()` would not compile.
        binary_operators!(@number $operator $method $function ($($kind)?) f64, Tensor);
        binary_operators!(@number $operator $method $function ($($kind)?) f64, &Tensor);
        binary_operators!(@number $operator $method $function ($($kind)?) i64, Tensor);
        binary_operators!(@number $operator $method $function ($($kind)?) i64, &Tensor);

        /// Rebinds the variable. Clones of it keep the old value.
        impl<R: Operand> ops::$assign<R> for Tensor {
            #[track_caller]
            fn $assign_method(&mut self, other: R) {
                *self = ops::$operator::$method(&*self, other);
            }
        }
    )*};
    (@tensor $operator:ident $method:ident $function:ident ($($kind:expr)?) $left:ty) => {
        impl<R: Operand> ops::$operator<R> for $left {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, other: R) -> Tensor {
                $function($($kind,)? self.value(), other.value())
            }
        }
    };
    (@number $operator:ident $method:ident $function:ident ($($kind:expr)?) $left:ty, $right:ty) => {
        impl ops::$operator<$right> for $left {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, other: $right) -> Tensor {
                $function($($kind,)? self.value(), other.value())
            }
        }
    };
}

binary_operators! {
    Add add, AddAssign add_assign: binary(Binary::Add);
    Sub sub, SubAssign sub_assign: binary(Binary::Sub);
    Mul mul, MulAssign mul_assign: binary(Binary::Mul);
    Div div, DivAssign div_assign: binary(Binary::Div);
    Rem rem, RemAssign rem_assign: remainder();
    BitAnd bitand, BitAndAssign bitand_assign: binary(Binary::And);
    BitOr bitor, BitOrAssign bitor_assign: binary(Binary::Or);
    BitXor bitxor, BitXorAssign bitxor_assign: binary(Binary::Xor);
}

macro_rules! unary_operators {
    ($($operator:ident $method:ident for $operand:ty,)*) => {$(
        impl ops::$operator for $operand {
            type Output = Tensor;

            #[track_caller]
            fn $method(self) -> Tensor {
                self.unary(Unary::$operator)
            }
        }
    )*};
}

unary_operators! {
    Neg neg for Tensor,
    Neg neg for &Tensor,
    Not not for Tensor,
    Not not for &Tensor,
}

/// Adds from left to right. The sum of nothing is an `f32` zero.
impl<T: Borrow<Tensor>> Sum<T> for Tensor {
    #[track_caller]
    fn sum<I: Iterator<Item = T>>(mut terms: I) -> Tensor {
        let Some(first) = terms.next() else { return Tensor::zeros(()) };
        let mut total = first.borrow().clone();
        let site = total.handle.site();
        for term in terms {
            let _site = crate::trace::attribute_to_line(site);
            total = binary(Binary::Add, Value::Tensor(&total), Value::Tensor(term.borrow()));
        }
        total
    }
}
