//! The graph of strict primitives and calls that every pass reads and writes.
//!
//! Nothing broadcasts or converts implicitly, and operands come before their users. A node is one array, or a tuple that
//! only [`Op::Result`] reads. A [`Graph`] can only be built through [`infer`], so a graph that exists is well typed.

mod attributes;
mod build;
mod check;
mod factors;
mod graph;
mod hash;
mod infer;
mod kernel;
mod labels;
mod op;
mod origin;
mod parse;
mod print;
mod repeats;

pub use attributes::{
    Binary, Collective, Comparison, Conv, Dot, Exchange, Indexing, Numerics, Precision, Reduction, Scan,
    Unary, Window,
};
pub use check::{Check, Requirement};
pub use cranelift_entity::EntityRef;
pub use factors::{Factors, Subscripts, greatest_common_divisor};
pub use graph::{Function, Graph, Id, Node, Op, Operands, PerNode, Readers};
pub use hash::{Digest, Fingerprint};
pub use infer::{dilated, infer};
pub use kernel::{Attributes, Kernel, Settings, mlir_string};
pub use labels::Labels;
pub use origin::Origin;
pub use repeats::Repeats;
