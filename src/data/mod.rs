//! From a data set to batches: their order, worker threads that make them, and padding.
//!
//! ```
//! use markstep::{Tensor, data};
//!
//! let (padded, is_real) = data::pad_batch([Tensor::new([7, 8, 9]), Tensor::new([5])], 0)?;
//! assert_eq!(padded.to_vec::<i32>()?, [7, 8, 9, 5, 0, 0]);
//! assert_eq!(is_real.to_vec::<bool>()?, [true, true, true, true, false, false]);
//! assert_eq!(data::Batcher::new(10, 4).epoch(0).len(), 3);
//! # Ok::<(), markstep::Error>(())
//! ```

mod batcher;
mod loader;
mod padding;
mod token_file;

pub use batcher::Batcher;
pub use loader::{Batches, Loader, Selection};
pub use padding::{pad_batch, pad_to_bucket};
pub use token_file::TokenFile;
