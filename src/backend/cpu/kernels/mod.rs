//! The kernels that [`target::kernel`](crate::target::kernel) describes. The `gemm` crate multiplies `f32`s, and `tile` what is
//! encoded or read only once.

mod argmax;
pub mod bounds;
mod convolution;
mod fold;
mod jacobi;
mod matrix;
mod multiply;
mod panels;
mod pool;
mod product;
mod sparse;

// Nearly every line of these uses a vector unit or a pointer, on the terms that its function states.
#[allow(unsafe_op_in_unsafe_fn)]
mod attention;
#[allow(unsafe_op_in_unsafe_fn)]
mod block;
#[allow(unsafe_op_in_unsafe_fn)]
mod dots;
#[allow(unsafe_op_in_unsafe_fn)]
mod encoded;
#[allow(unsafe_op_in_unsafe_fn)]
mod factor;
#[allow(unsafe_op_in_unsafe_fn)]
mod linear;
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_op_in_unsafe_fn)]
mod narrow;
#[allow(unsafe_op_in_unsafe_fn)]
mod packing;
#[allow(unsafe_op_in_unsafe_fn)]
mod softmax;
#[allow(unsafe_op_in_unsafe_fn)]
mod tile;
mod topk;
#[allow(unsafe_op_in_unsafe_fn)]
mod vector;

pub use argmax::argmax;
pub use attention::{Attention, Matrices, attention, attention_gradients, attention_mask_gradient};
pub use block::{Real, for_each_matrix};
pub use convolution::convolution;
pub use encoded::Rows;
pub use factor::{cholesky, lu, solve};
pub use fold::fold;
pub use jacobi::jacobi;
pub use linear::{linear, lookup};
pub use matrix::Address;
pub use pool::{Pace, Pool};
pub use product::product;
pub use sparse::SparseProduct;
pub use topk::topk;
pub use vector::Available;

/// The kernels keep their scratch memory in thread-locals, which a thread that is ending may have destroyed.
pub fn can_run_on_this_thread() -> bool {
    panels::SCRATCH.try_with(|_| ()).is_ok() && gemm_common::gemm::L2_SLAB.try_with(|_| ()).is_ok()
}
