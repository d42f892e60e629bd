#![doc = include_str!("../README.md")]
#![cfg_attr(not(feature = "internals"), warn(missing_docs))]

#[cfg(not(all(target_pointer_width = "64", target_endian = "little")))]
compile_error!("markstep needs a 64-bit little-endian target");

mod autodiff;
mod backend;
pub mod checkpoint;
pub mod data;
mod distributed;
pub mod distributions;
mod export;
pub mod fft;
mod func;
mod hlo;
mod interpret;
mod ir;
pub mod kernel;
pub mod linalg;
#[cfg(feature = "models")]
pub mod models;
mod module;
pub mod nn;
pub mod optim;
pub mod parallel;
mod passes;
mod runtime;
mod target;
mod tensor;
pub mod tensorboard;
mod trace;
mod transform;
mod types;

pub use autodiff::{Gradients, grad, value_and_grad, value_and_grad_aux, vjp};
pub use backend::Gpu;
pub use export::{Export, Exported, Imported, export};
pub use func::{
    cond, hessian, hvp, jacfwd, jacrev, jit, jit_mut, jvp, recompute, remat, scan, scan_reverse, stack,
    unstack, vmap, vmap_axes, while_loop,
};
pub use half::{bf16, f16};
/// Implements [`Module`] for any struct or enum, with any generics. It needs the feature `derive`.
///
/// A tensor's name has no part for a variant, nor for the only field of a tuple. `#[module(rename = "name")]` gives a field
/// another, and `#[module(skip)]` leaves it out, as [`Setting`](nn::Setting) does.
///
/// ```
/// use markstep::prelude::*;
///
/// #[derive(Module)]
/// enum Norm { Layer(LayerNorm), None }
///
/// #[derive(Module)]
/// struct Stack<M, const DEPTH: usize> {
///     #[module(rename = "h")]
///     layers: [M; DEPTH],
///     norm: Norm,
///     #[module(skip)]
///     source: std::path::PathBuf,
/// }
///
/// let norm = Norm::Layer(LayerNorm::new(4).without_bias());
/// let stack = Stack { layers: [Linear::new(4, 4).without_bias()], norm, source: "run".into() };
/// let names: Vec<String> = stack.named_tensors().into_iter().map(|(name, _)| name).collect();
/// assert_eq!(names, ["h.0.weight", "norm.weight"]);
/// ```
///
/// A field that is neither a module nor skipped is an error at that field:
///
/// ```compile_fail,E0277
/// #[derive(markstep::Module)]
/// struct Run { source: std::path::PathBuf }
/// ```
#[cfg(feature = "derive")]
pub use markstep_derive::Module;
pub use module::Module;
pub use passes::rewrite::RewriteLevel;
pub use runtime::{
    BackendKind, Config, HeldTensors, LineCost, LineTime, Metrics, Platform, Profile, Recompile, Runtime,
    StepCounts,
};
pub use target::MatmulPrecision;
pub use tensor::random::RandomStream;
pub use tensor::{
    Combine, ConvOptions, GridOptions, Index, Indices, Int, Interpolation, Ints, Keep, Operand, Order,
    Padding, PoolOptions, QuantileMethod, ReduceAxes, Repeats, ResizeOptions, Side, Tensor, TensorData,
    Unique, autocast, seed,
};
pub use trace::{assert_no_recompile, mark_step, precompile, profile};
pub use types::{DType, Element, Error, Quantization, Result};

/// What most model code needs.
///
/// ```
/// use markstep::prelude::*;
///
/// assert_eq!(Linear::new(4, 2).forward(&Tensor::zeros([3, 4])).shape(), [3, 2]);
/// ```
pub mod prelude {
    pub use crate::nn::{
        Attention, BatchNorm, Conv, Dropout, Embedding, Frozen, LayerNorm, Linear, MultiheadAttention,
        Reduction, cross_entropy, mse_loss,
    };
    pub use crate::optim::{Adam, AdamW, Schedule, Sgd};
    pub use crate::{
        ConvOptions, DType, Gradients, Keep, Module, PoolOptions, Tensor, autocast, grad, mark_step, module,
        value_and_grad,
    };
}

#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals;

// The package leaves the manual out, so only this repository's tests read it.
#[cfg(all(doctest, feature = "internals"))]
#[doc = include_str!("../docs/evaluation.md")]
struct EvaluationPage;

#[cfg(all(doctest, feature = "internals"))]
#[doc = include_str!("../docs/tutorial.md")]
struct TutorialPage;

#[cfg(all(doctest, feature = "internals"))]
#[doc = include_str!("../docs/gpu.md")]
struct GpuPage;

#[cfg(all(doctest, feature = "internals"))]
#[doc = include_str!("../docs/debugging.md")]
struct DebuggingPage;

#[cfg(all(doctest, feature = "internals"))]
#[doc = include_str!("../docs/serving.md")]
struct ServingPage;

#[cfg(all(doctest, feature = "internals"))]
#[doc = include_str!("../docs/sweeps.md")]
struct SweepsPage;

#[cfg(all(doctest, feature = "internals"))]
#[doc = include_str!("../docs/kernels.md")]
struct KernelsPage;

#[cfg(all(doctest, feature = "internals"))]
#[doc = include_str!("../docs/training.md")]
struct TrainingPage;

#[cfg(all(doctest, feature = "internals", feature = "models"))]
#[doc = include_str!("../docs/models.md")]
struct ModelsPage;
