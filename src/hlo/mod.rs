//! Lowers a graph to a serialized `HloModuleProto`.
//!
//! The program's parameters are the graph's inputs, then, if it has run-time scalars, one `u64` vector of
//! their bit patterns. Its result is a tuple of the graph's outputs.

mod blocks;
mod builder;
mod collective;
mod control_flow;
mod conv;
mod extreme;
mod fusion;
mod guard;
mod hazards;
mod indexed;
mod instructions;
mod kernel;
mod module;
mod opcode;
mod partition;
pub mod proto;
mod quantized;
mod random;
mod routine;
mod scan;
mod sort;
mod state;
mod sum;
mod wire;

#[cfg(any(test, feature = "internals", feature = "xla-rs"))]
pub use module::lower;
pub use module::{bind, lower_for};
pub use partition::{Partitioning, lower_partitioned};
pub(crate) use proto::messages;
pub use proto::primitive_type;
pub use sum::{MAX_RUN, scatter_total};
pub use wire::{with_targets_renamed, without_metadata};
