//! Lowering.

mod miscompiles;
mod numbers;
pub mod products;
mod sorting;
