//! Products in x86's instructions that multiply several narrow numbers in each lane: two `bf16`s, or four bytes. They round the
//! activations, and never the weights.

mod bytes;
mod codes;
mod dots;
mod integers;
mod pairs;

pub use bytes::Bytes;
pub use dots::RoundedRows;
pub use integers::Integers;
pub use pairs::Pairs;

/// The code of the greatest magnitude among activations that share a scale.
const PEAK_CODE: f32 = 127.0;
