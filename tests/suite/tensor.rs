//! The ops of the DSL.

mod autocast;
pub mod custom_kernels;
mod edge_values;
mod generated;
mod masks;
pub mod quantization;
mod tensors;
