//! The transforms along any axis, and their inverses.

use super::complex::Complex;
use super::options::FftOptions;
use super::routines;
use crate::tensor::{Tensor, lit, require};
use crate::trace;

/// `transform` of `x` with its axis last, in at least `f32`.
#[track_caller]
fn along(op: &str, x: &Complex, options: FftOptions, transform: impl FnOnce(Complex) -> Complex) -> Complex {
    require!(
        x.real.ty() == x.imag.ty(),
        [x.real, x.imag],
        "{op}: the two parts must have one shape and dtype"
    );
    let axis = x.real.axis(op, options.axis);
    require!(x.real.shape()[axis] > 0, [x.real], "{op}: axis {axis} must not be empty");
    let _site = trace::attribute_to_caller();
    let mut x = x.map(|part| part.to_float().widened().movedim(axis, -1));
    if let Some(len) = options.len {
        x = resized(&x, len);
    }
    transform(x).map(|part| part.movedim(-1, axis))
}

fn resized(x: &Complex, len: usize) -> Complex {
    let last = x.real.rank() - 1;
    let missing = len.saturating_sub(x.real.size(-1));
    x.map(|part| part.padded_with(last, [0, missing, 0], 0.0).sliced(last, 0, len, 1))
}

fn divided(x: Complex, divisor: f64) -> Complex {
    if divisor == 1.0 { x } else { x.map(|part| part / lit(divisor)) }
}

fn inverse(x: Complex, options: FftOptions) -> Complex {
    divided(routines::adjoint(&x), options.divisors(x.real.size(-1))[1])
}

/// The discrete Fourier transform. For a real signal, use [`rfft`] or `Complex::from`.
#[track_caller]
pub fn fft(x: &Complex, axis: impl Into<FftOptions>) -> Complex {
    let options = axis.into();
    along("fft", x, options, |x| divided(routines::forward(&x), options.divisors(x.real.size(-1))[0]))
}

/// The inverse of [`fft`].
#[track_caller]
pub fn ifft(x: &Complex, axis: impl Into<FftOptions>) -> Complex {
    let options = axis.into();
    along("ifft", x, options, |x| inverse(x, options))
}

/// The first `len / 2 + 1` frequencies of a real signal. The others are their conjugates.
#[track_caller]
pub fn rfft(x: &Tensor, axis: impl Into<FftOptions>) -> Complex {
    let options = axis.into();
    along("rfft", &x.into(), options, |x| {
        divided(routines::forward_real(&x.real), options.divisors(x.real.size(-1))[0])
    })
}

/// The real signal of `len` elements whose [`rfft`] is `x`. Frequencies that it cannot have are dropped, and missing ones are 0.
#[track_caller]
pub fn irfft(x: &Complex, len: usize, axis: impl Into<FftOptions>) -> Tensor {
    let options = axis.into();
    assert!(len > 0, "irfft: the length must be at least 1");
    assert!(options.len.is_none_or(|n| n == len), "irfft: the options give another length than {len}");
    let count = len / 2 + 1;
    let signal = along("irfft", x, options.n(count), |x| {
        let last = x.real.rank() - 1;
        let negative = x.map(|part| part.sliced(last, 1, len - count, 1).flip(last)).conj();
        let whole = Complex {
            real: Tensor::cat([x.real, negative.real], last),
            imag: Tensor::cat([x.imag, negative.imag], last),
        };
        inverse(whole, options)
    });
    signal.real
}
