//! Ops with code of your own: a Rust function for the CPU, or PTX for an NVIDIA GPU. Start from [`Kernel`].

pub use crate::target::kernel::arguments::{ArrayType, Input, Output, Ptx};
pub use crate::tensor::Kernel;
