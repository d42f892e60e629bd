//! The inverse and the hyperbolic functions. Each gives its own gradient, since its formula's would be NaN at the ends of its range.

use std::f64::consts::{LN_2, PI};

use super::{Tensor, composite, lit};

/// From here on, `x² + 1` and `x² - 1` both round to `x²`.
const LARGE: f64 = (1 << 28) as f64;

fn one_less_square(x: &Tensor) -> Tensor {
    (-x + lit(1)) * (x + lit(1))
}

/// Half of `e^|x|`, and half of its reciprocal. Neither overflows before its result does.
fn half_powers(x: &Tensor) -> [Tensor; 2] {
    let root = (x.abs() * lit(0.5)).exp();
    [&root * lit(0.5) * &root, root.square().reciprocal() * lit(0.5)]
}

/// Trigonometry.
impl Tensor {
    /// The inverse of [`sin`](Tensor::sin).
    #[track_caller]
    pub fn asin(&self) -> Tensor {
        composite!("asin", (), [x = self], {
            x.with_slope(|x| x.atan2(one_less_square(x).sqrt()), |x| one_less_square(x).rsqrt())
        })
    }

    /// The inverse of [`cos`](Tensor::cos).
    #[track_caller]
    pub fn acos(&self) -> Tensor {
        composite!("acos", (), [x = self], {
            x.with_slope(|x| one_less_square(x).sqrt().atan2(x), |x| -one_less_square(x).rsqrt())
        })
    }

    /// The inverse of [`tan`](Tensor::tan).
    #[track_caller]
    pub fn atan(&self) -> Tensor {
        composite!("atan", (), [x = self], {
            x.with_slope(|x| x.atan2(lit(1)), |x| (x.square() + lit(1)).reciprocal())
        })
    }

    /// The hyperbolic sine.
    #[track_caller]
    pub fn sinh(&self) -> Tensor {
        composite!("sinh", (), [x = self], {
            let value = |x: &Tensor| {
                let [large, small] = half_powers(x);
                x.abs().lt(lit(1)).if_else((x.expm1() - (-x).expm1()) * lit(0.5), (large - small) * x.sign())
            };
            // `cosh` has this function as its own slope, so cannot be used here.
            x.with_slope(value, |x| (x - lit(LN_2)).exp() + (-x - lit(LN_2)).exp())
        })
    }

    /// The hyperbolic cosine.
    #[track_caller]
    pub fn cosh(&self) -> Tensor {
        composite!("cosh", (), [x = self], x.with_slope(|x| half_powers(x).into_iter().sum(), Tensor::sinh))
    }

    /// The inverse of [`sinh`](Tensor::sinh).
    #[track_caller]
    pub fn asinh(&self) -> Tensor {
        composite!("asinh", (), [x = self], {
            let value = |x: &Tensor| {
                let size = x.abs();
                let excess = &size + x.square() / ((x.square() + lit(1)).sqrt() + lit(1));
                size.ge(lit(LARGE)).if_else(size.log() + lit(LN_2), excess.log1p()) * x.sign()
            };
            x.with_slope(value, |x| (x.square() + lit(1)).rsqrt())
        })
    }

    /// The inverse of [`cosh`](Tensor::cosh), and NaN below 1.
    #[track_caller]
    pub fn acosh(&self) -> Tensor {
        composite!("acosh", (), [x = self], {
            let value = |x: &Tensor| {
                let excess = x - lit(1) + (-one_less_square(x)).sqrt();
                x.ge(lit(LARGE)).if_else(x.log() + lit(LN_2), excess.log1p()).nan_unless(&x.ge(lit(1)))
            };
            x.with_slope(value, |x| (x.square() - lit(1)).rsqrt())
        })
    }

    /// The inverse of [`tanh`](Tensor::tanh).
    #[track_caller]
    pub fn atanh(&self) -> Tensor {
        composite!("atanh", (), [x = self], {
            x.with_slope(|x| (x.log1p() - (-x).log1p()) * lit(0.5), |x| one_less_square(x).reciprocal())
        })
    }

    /// `sin(πx) / (πx)`, and 1 at 0.
    #[track_caller]
    pub fn sinc(&self) -> Tensor {
        /// Below this angle, the series is as accurate as an `f64`, and the quotient's gradient loses digits.
        const SMALL: f64 = 0.05;
        composite!("sinc", (), [x = self], {
            x.rounded_once(|x| {
                let angle = x * lit(PI);
                let is_small = angle.abs().lt(lit(SMALL));
                let square = is_small.if_else(&angle, lit(0)).square();
                let series = [72, 42, 20, 6]
                    .into_iter()
                    .fold(square.filled(1.0), |sum, divisor| -(sum * &square / lit(divisor)) + lit(1));
                let angle = is_small.if_else(lit(1), angle);
                is_small.if_else(series, angle.sin() / &angle)
            })
        })
    }

    /// An elementwise function, given its derivative.
    #[track_caller]
    fn with_slope(&self, value: impl FnOnce(&Tensor) -> Tensor, slope: fn(&Tensor) -> Tensor) -> Tensor {
        self.rounded_once(|x| {
            let input = x.clone();
            value(&x.detach()).with_rule(&[x], move |grad, _| vec![Some(grad * slope(&input))])
        })
    }
}
