//! The axis, length and scaling of a transform.

use crate::tensor::Int;

/// Which of a transform and its inverse is divided by the length.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Norm {
    /// The inverse.
    #[default]
    Backward,
    /// The transform.
    Forward,
    /// Each, by the length's square root.
    Ortho,
}

/// How to transform. An axis alone converts to this.
///
/// ```
/// use markstep::Tensor;
/// use markstep::fft::{FftOptions, Norm, rfft};
///
/// let spectrum = rfft(&Tensor::ones(5), FftOptions::along(-1).n(8).norm(Norm::Ortho));
/// assert_eq!(spectrum.real.shape(), [5]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FftOptions {
    pub(super) axis: i64,
    pub(super) len: Option<usize>,
    norm: Norm,
}

impl FftOptions {
    /// All of `axis`, with [`Norm::Backward`].
    pub fn along(axis: impl Int) -> FftOptions {
        FftOptions { axis: axis.get(), len: None, norm: Norm::Backward }
    }

    /// Cuts the input to this length first, or adds zeros to it.
    #[track_caller]
    pub fn n(self, len: usize) -> FftOptions {
        assert!(len > 0, "FftOptions: the length must be at least 1");
        FftOptions { len: Some(len), ..self }
    }

    /// The scaling.
    pub fn norm(self, norm: Norm) -> FftOptions {
        FftOptions { norm, ..self }
    }

    /// Those of a transform of `len` elements and of its inverse.
    pub(super) fn divisors(self, len: usize) -> [f64; 2] {
        let len = len as f64;
        match self.norm {
            Norm::Backward => [1.0, len],
            Norm::Forward => [len, 1.0],
            Norm::Ortho => [len.sqrt(); 2],
        }
    }
}

impl<I: Int> From<I> for FftOptions {
    fn from(axis: I) -> FftOptions {
        FftOptions::along(axis)
    }
}
