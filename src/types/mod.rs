//! The vocabulary that every other module shares: element types, shapes, host data and errors.

mod axes;
mod dtype;
mod element;
mod error;
mod literal;
mod quantization;
mod shape;
mod sharding;
pub mod threefry;

pub use axes::{Axes, are_distinct};
pub use dtype::{DType, Number};
pub use element::Element;
pub use error::{Error, Result};
pub use literal::Literal;
pub use quantization::Quantization;
pub use shape::{MAX_ELEMENTS, MAX_RANK, Shape, Type, position_at, strided_offsets};
pub use sharding::Sharding;

/// A line of the user's code.
pub type Site = &'static std::panic::Location<'static>;
