//! A model's function as one program, for other tools to run, or for markstep without the model's code.
//!
//! markstep has no symbolic shapes. So a function whose axes vary is [`record`]ed at a few sizes, and each number in which those graphs
//! differ is fitted with a [`formula`]. That gives a [`template`], which is what a saved [`program`] holds. Its lowerings at the same sizes
//! are fitted in the same way, to give [`stablehlo`] with dynamic shapes, which [`jax`] wraps.

mod builder;
mod exported;
mod formula;
mod imported;
mod jax;
mod program;
mod record;
mod stablehlo;
mod template;

pub use builder::{Export, export};
pub use exported::Exported;
pub use imported::Imported;
