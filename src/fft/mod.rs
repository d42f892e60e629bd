//! Fourier transforms along one axis. Each takes that axis, or [`FftOptions`]. For several axes, transform each in turn. Half precision
//! and integers are transformed as `f32`.
//!
//! ```
//! use markstep::{Tensor, fft};
//!
//! let spectrum = fft::rfft(&Tensor::new([1f32, 0.0, -1.0, 0.0]), -1);
//! assert_eq!(spectrum.abs().round().to_vec::<f32>()?, [0.0, 2.0, 0.0]);
//! assert_eq!(fft::irfft(&spectrum, 4, -1).round().to_vec::<f32>()?, [1.0, 0.0, -1.0, 0.0]);
//! # Ok::<(), markstep::Error>(())
//! ```

mod complex;
mod options;
mod routines;
mod short_time;
mod transforms;

pub use complex::Complex;
pub use options::{FftOptions, Norm};
pub use short_time::{StftOptions, hann_window, stft};
pub use transforms::{fft, ifft, irfft, rfft};
