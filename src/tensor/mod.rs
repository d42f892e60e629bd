//! The tensor DSL, a file for each family of ops. Below this there are only primitives and calls.
//!
//! Each public op checks its arguments under its own name and is `#[track_caller]`, as is everything that it
//! calls, so a mistake panics at the user's line. A closure would break that chain.

mod activation;
mod arguments;
mod autocast;
mod call;
mod check;
mod control_flow;
mod conv;
mod create;
mod cumulative;
mod display;
mod distance;
mod einsum;
mod elementwise;
mod gather;
mod guarded;
mod handle;
mod index;
mod join;
pub(crate) mod keys;
pub(crate) mod lineage;
mod list;
mod macros;
mod matmul;
#[cfg(feature = "ndarray")]
mod ndarray;
mod normalize;
pub(crate) mod one_op;
mod operand;
mod operators;
mod pool;
mod power;
mod precision;
mod quantile;
mod quantize;
pub(crate) mod random;
mod read;
mod record;
mod reduce;
mod resample;
mod scatter;
mod shape;
mod sharding;
mod sort;
mod special;
pub(crate) mod tape;
pub(crate) mod taped;
mod traced;
mod unfold;
mod variance;

pub(crate) use arguments::require;
pub use arguments::{Int, Ints, Keep, ReduceAxes};
pub use autocast::autocast;
pub(crate) use autocast::{Autocast, is_autocasting, without_autocast};
pub(crate) use call::composite;
pub use conv::ConvOptions;
pub use create::TensorData;
pub use handle::Tensor;
pub use index::{Index, Indices};
pub use join::Padding;
pub(crate) use list::TensorList;
pub(crate) use macros::{Arguments, Draft, Macro, NO_OPTIONAL};
pub(crate) use one_op::one_op;
pub use operand::Operand;
pub(crate) use operand::{broadcast_shapes, lit};
pub use pool::PoolOptions;
pub use quantile::Side;
pub use random::seed;
pub use resample::{GridOptions, Interpolation, ResizeOptions};
pub use scatter::Combine;
pub use sort::Order;
pub(crate) use traced::Traced;
