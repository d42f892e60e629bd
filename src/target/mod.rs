//! What a device is like. Passes ask this one value, and never which platform they are compiling for.
//!
//! Each kind of device has a file, with its rates, its guards and its kernels.

mod accelerator;
pub mod cost;
mod cpu;
mod gpu;
mod guards;
pub mod kernel;
pub mod options;
mod rates;
mod routine;

pub use guards::{Guards, Scope};
pub use rates::Rates;
pub use routine::Routine;

use crate::ir::Graph;
use kernel::call::Call;

/// That of a TPU.
pub const DEFAULT_PARAMETER_LIMIT: usize = 3_200;

/// How much of an `f32` a device may drop from the operands of a product or a convolution. Sums stay in `f32`. Linear algebra
/// and Fourier transforms drop nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum MatmulPrecision {
    /// Nothing.
    #[default]
    F32,
    /// All but 10 bits of the mantissa, on a GPU that has TF32. A TPU takes three passes in `bf16`.
    Tf32,
    /// All but 7 bits.
    Bf16,
    /// As much as `Bf16`. Beyond that, what multiplies [quantized](crate::Tensor::quantize) weights may be rounded to whole
    /// numbers from -127 to 127, with a scale for each run of at most 32.
    Int8,
}

impl MatmulPrecision {
    pub(crate) fn allows_bf16(self) -> bool {
        matches!(self, MatmulPrecision::Bf16 | MatmulPrecision::Int8)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// The most inputs, and the most outputs, of one program.
    pub parameter_limit: usize,
    /// The most that a device could hold, where that is known.
    pub memory_bytes: Option<usize>,
    pub rates: Rates,
    /// A smaller value costs less to store and read than the kernel that does so costs to start.
    pub min_fused_bytes: usize,
    /// A program that needs more scratch memory than this gets fresh pages for it at each run.
    pub max_scratch_bytes: usize,
    /// The most that one fused op may need at once, such as the terms of a long sum.
    pub max_fused_bytes: usize,
    /// A product of over twice this size is [computed a block at a time](crate::passes::tile), if it need not be held.
    pub block_bytes: usize,
    /// What each block reads again, such as the weights, may be this many times as large as the block.
    pub max_repeated_ratio: usize,
    /// The devices are the host's own cores, in whatever number is configured.
    pub is_host: bool,
    /// The compute capability of an NVIDIA GPU.
    pub capability: Option<[u32; 2]>,
    /// Elementwise ops cost less than the traffic of their results, even `exp` and `tanh`.
    pub is_bound_by_memory: bool,
    /// A depthwise convolution with up to this many taps is quicker as shifted multiply-adds.
    pub max_shifted_taps: usize,
    /// XLA reads a matrix in place either way up, but copies the operands of a dot with more axes.
    pub has_slow_tensor_dots: bool,
    /// XLA runs the op `topk` as a whole sort, and has its fast code behind a custom call.
    pub has_slow_topk_op: bool,
    /// A `topk` takes a pass for each result, in place of a sort, if those read up to this many elements of a row in all.
    pub max_picked_elements: usize,
    /// XLA has kernels that add a bias to a half-precision convolution before they round it, but finds only one form of that.
    pub misses_fused_biases: bool,
    /// A product of quantized weights with up to this many rows is a reduction that decodes them as it goes. Unless it is 0, that
    /// of any other weights with one row is a reduction too.
    pub max_reduced_rows: usize,
    /// XLA makes one kernel of a fusion that a program comes with.
    pub takes_fusions: bool,
    /// Such a fusion may be a product and the elementwise ops after it, or a norm or a softmax.
    pub fusion_limits: Option<FusionLimits>,
    /// The most ops that one fused kernel is given, or computes again for one value.
    pub max_fused_ops: usize,
    /// One kernel can hold a row of this many elements while it reduces it.
    pub max_held_row: usize,
    /// Its tensor cores or vector units want the sides of a matrix to be multiples of this.
    pub alignment: usize,
    pub guards: Guards,
    pub compile_options: fn(&options::Compilation) -> Vec<options::CompileOption>,
    /// Its registry of [`kernel`]s.
    pub kernels: &'static [Registration],
    pub widest_unit: kernel::Unit,
    pub precision: MatmulPrecision,
    /// One program can run on several devices, each with its own shards.
    pub partitions: bool,
    /// If not, lowering must choose the same instructions at any sizes, for an export whose axes vary.
    pub knows_sizes: bool,
}

/// What is large enough for a fusion of markstep's own.
#[derive(Clone, Copy, Debug)]
pub struct FusionLimits {
    /// Of a product's result.
    pub min_elements: usize,
    /// Of each side of its operands.
    pub min_side: usize,
    /// Of each of several rows that are reduced.
    pub min_row: usize,
}

/// A kernel that a target offers.
#[derive(Clone, Copy, Debug)]
pub struct Registration {
    pub name: &'static str,
    /// For a call of the function with that name: a graph with the function's inputs that gives its results, or `None` to leave
    /// the call to its body.
    pub replace: fn(&Call, &Target) -> Option<Graph>,
    /// The graph is of primitives, and takes the call's place in time to be tiled and rewritten.
    pub is_early: bool,
}

impl Registration {
    pub const fn new(name: &'static str, replace: fn(&Call, &Target) -> Option<Graph>) -> Registration {
        Registration { name, replace, is_early: false }
    }

    pub const fn early(self) -> Registration {
        Registration { is_early: true, ..self }
    }

    /// A kernel that stands in for no function, but for primitives that `passes/select` matches.
    pub const fn for_primitives(name: &'static str) -> Registration {
        Registration::new(name, |_, _| None)
    }
}

impl Target {
    pub fn without_kernels(self) -> Target {
        Target { kernels: &[], fusion_limits: None, ..self }
    }

    /// For a sharded step. XLA cannot split a kernel's work.
    pub fn on_a_mesh(self) -> Target {
        Target { max_scratch_bytes: usize::MAX, ..self.without_kernels() }
    }

    /// The most that the iterations of a map may hold together.
    pub fn max_batch_bytes(&self) -> usize {
        // The weights, their gradients and the optimizer need most of the memory.
        self.memory_bytes.map_or(self.max_fused_bytes, |memory| memory / 8).min(self.max_scratch_bytes)
    }

    pub fn offers(&self, kernel: &str) -> bool {
        self.kernels.iter().any(|it| it.name == kernel)
    }

    /// The first kernel that accepts the call, and what it puts in its place.
    pub fn replacement(&self, call: &Call) -> Option<(&Registration, Graph)> {
        let mut candidates = self.kernels.iter().filter(|it| it.name == call.function.name);
        candidates.find_map(|it| Some((it, (it.replace)(call, self)?)))
    }
}
