//! XLA's backend for NVIDIA's GPUs. `docs/performance.md` compares the estimates at these rates with an H100's times.

use super::kernel::custom;
use super::kernel::{self, cudnn, few_queries, half_products, pivot};
use super::options::OptionValue::{Number, Switch, Text};
use super::options::{Compilation, CompileOption, Loops};
use super::{FusionLimits, Guards, Rates, Registration, Target};

/// The first that accepts a call takes it.
const KERNELS: &[Registration] = &[
    Registration::new(kernel::CUSTOM, custom::on_gpu),
    Registration::new(kernel::ATTENTION, few_queries::attention),
    Registration::new(kernel::ATTENTION, cudnn::attention),
    Registration::new(kernel::ATTENTION_GRADIENTS, cudnn::attention_gradients),
    Registration::new(kernel::ATTENTION, half_products::attention).early(),
    Registration::new(kernel::ATTENTION_GRADIENTS, half_products::attention).early(),
    Registration::new(kernel::PIVOT, pivot::of_whole_row).early(),
];

/// About 70% of the data sheet's rates for products, and 90% for a copy.
const H100_RATES: Rates = Rates {
    f32_flop_per_ns: 50_000,
    tf32_flop_per_ns: 350_000,
    half_flop_per_ns: 700_000,
    bytes_per_ns: 3_000,
    ..Target::ACCELERATOR.rates
};

const FUSION_LIMITS: FusionLimits = FusionLimits {
    // A smaller result has too few tiles, and XLA would rather split its sums.
    min_elements: 1 << 20,
    min_side: 64,
    // Shorter rows leave most of a warp idle.
    min_row: 32,
};

impl Target {
    /// `capability` is the major and the minor number of its compute capability: 8.0 for an A100, and 9.0 for an H100.
    pub const fn gpu(capability: [u32; 2]) -> Target {
        Target {
            capability: Some(capability),
            rates: if capability[0] >= 9 { H100_RATES } else { Target::ACCELERATOR.rates },
            guards: Guards {
                approximates_division: true,
                loses_nan_in_topk: true,
                ..Target::ACCELERATOR.guards
            },
            compile_options,
            // Each row adds three instructions for each weight. Past this many, decoding into memory for the tensor cores is less work.
            max_reduced_rows: 8,
            takes_fusions: true,
            misses_fused_biases: true,
            // XLA compiles them with Triton, from Ampere on.
            fusion_limits: if capability[0] >= 8 { Some(FUSION_LIMITS) } else { None },
            kernels: KERNELS,
            ..Target::ACCELERATOR
        }
    }
}

/// The PJRT version of the pinned plugin.
const TUNED_VERSION: i32 = 118;

/// What may go into a CUDA graph: XLA's own list, with loops and convolutions.
const GRAPH_COMMANDS: &str =
    "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,WHILE,CONVOLUTION";

/// An unrolled graph has a node for each kernel of each iteration, which is recorded again whenever a buffer moves. Ops fuse, so
/// this many make some tens of thousands of nodes.
const MAX_UNROLLED_OPS: usize = 1 << 17;

fn compile_options(program: &Compilation) -> Vec<CompileOption> {
    let mut options = vec![CompileOption::round_every_op()];
    if program.is_deterministic {
        options.push(CompileOption::required("xla_gpu_deterministic_ops", Switch(true)));
    }
    if let Some(folder) = program.cuda_folder {
        options.push(CompileOption::preferred("xla_gpu_cuda_data_dir", Text(folder.into())));
    }
    // A deterministic program must not depend on what was quickest once.
    if let Some(folder) = program.autotuning_folder.filter(|_| !program.is_deterministic) {
        options.push(CompileOption::preferred("xla_gpu_per_fusion_autotune_cache_dir", Text(folder.into())));
    }
    if program.plugin_version != TUNED_VERSION || program.loops == Loops::None {
        return options;
    }
    // By default the host launches each iteration of a loop, and waits for each test of a condition.
    options.push(CompileOption::preferred("xla_gpu_enable_command_buffer", Text(GRAPH_COMMANDS.into())));
    options.push(CompileOption::preferred("xla_gpu_graph_min_graph_size", Number(1)));
    // A scan that reads or writes rows joins a graph only if it is unrolled, which fails with a driver older than CUDA 12.9.
    let is_short = matches!(program.loops, Loops::Counted(ops) if ops <= MAX_UNROLLED_OPS);
    if is_short && program.cuda >= Some(13) {
        options.push(CompileOption::preferred("xla_gpu_command_buffer_unroll_loops", Switch(true)));
    }
    options
}
