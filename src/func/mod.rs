//! Transforms of whole functions of tensors.

mod control_flow;
mod derivatives;
mod jit;
mod log;
mod recompute;
mod stack;
mod vmap;

pub use control_flow::{cond, scan, scan_reverse, while_loop};
pub use derivatives::{hessian, hvp, jacfwd, jacrev, jvp};
pub use jit::{jit, jit_mut};
pub use recompute::{recompute, remat};
pub use stack::{stack, unstack};
pub use vmap::{vmap, vmap_axes};
