//! Linear algebra, on the last two axes of float tensors. Any axes before them are a batch.
//!
//! A matrix that is singular, or not positive definite, gives infinities or NaN, as a division by 0 or the root of a negative
//! number does. Half precision is computed in `f32`.
//!
//! ```
//! use markstep::{Tensor, linalg};
//!
//! let a = Tensor::new([[4f32, 2.0], [2.0, 10.0]]);
//! assert_eq!(linalg::cholesky(&a).to_vec::<f32>()?, [2.0, 0.0, 1.0, 3.0]);
//! assert_eq!(linalg::solve(&a, &Tensor::new([8f32, 22.0])).to_vec::<f32>()?, [1.0, 2.0]);
//! # Ok::<(), markstep::Error>(())
//! ```

mod determinant;
mod least_squares;
mod lu;
mod matrix;
mod qr;
mod repeated;
mod routines;
mod spectral;
mod triangular;

pub use determinant::{det, slogdet};
pub use least_squares::{lstsq, lstsq_with_cutoff, pinv, pinv_with_cutoff};
pub use lu::{inv, solve};
pub use qr::{qr, qr_complete};
pub use spectral::{eigh, svd, svd_full};
pub use triangular::{Triangle, cholesky, cholesky_solve, solve_triangular};
