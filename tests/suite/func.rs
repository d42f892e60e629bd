//! Transforms of whole functions.

mod control_flow;
mod jit;
mod transforms;
