//! A TPU, or the device of any other plugin that is not known. It gets plain HLO, and nothing has been measured on one.

use super::guards::{Guards, Scope};
use super::kernel::{self, half_products};
use super::{DEFAULT_PARAMETER_LIMIT, MatmulPrecision, Rates, Registration, Target};

const KERNELS: &[Registration] = &[
    Registration::new(kernel::ATTENTION, half_products::attention).early(),
    Registration::new(kernel::ATTENTION_GRADIENTS, half_products::attention).early(),
];

/// An A100's. A large product is taken to reach about 70% of its data sheet's rate, and a copy 90%.
const RATES: Rates = Rates {
    f32_flop_per_ns: 14_500,
    tf32_flop_per_ns: 110_000,
    half_flop_per_ns: 220_000,
    // Assumed, and too low: an H100 takes 3.5 times the estimate for a step of ResNets that are batched as groups.
    grouped_slowdown: 1,
    bytes_per_ns: 1_800,
    // A transpose goes by tiles.
    strided_slowdown: 1,
    recording_ns: Target::CPU.rates.recording_ns,
    // This and the next two were measured with an H100. A batch of 38 MB takes 21 ms from a slice to the device.
    host_bytes_per_ns: 2,
    // The smallest kernels of a CUDA graph follow each other at 1.0 to 1.5 µs.
    kernel_ns: 1_500,
    // A loop's counters, its copies of carries and rows, and the gap before the next turn take 7 to 10 µs in `rollout`, `gru` and `lstm`.
    iteration_ns: 8_000,
    // Assumed. `gpt2` takes 1 ms to launch with 900 buffers.
    launch_ns: 30_000,
    buffer_ns: 1_500,
    // On two cores and without autotuning, the CUDA plugin takes 7 s for the 1,069 ops of `gpt2-2`, and 21 s for the 4,419 of `gpt2`.
    compile_ns: 1_000_000_000,
    compile_op_ns: 4_000_000,
    // Assumed: such a device is for long runs. It is a quarter of an hour of steps of 36 ms.
    horizon_steps: 150_000,
};

impl Target {
    pub const ACCELERATOR: Target = Target {
        parameter_limit: DEFAULT_PARAMETER_LIMIT,
        memory_bytes: None,
        rates: RATES,
        min_fused_bytes: 100_000,
        max_scratch_bytes: usize::MAX,
        max_fused_bytes: 2 << 30,
        // A pass over it takes several times as long as starting a kernel, and it fits in an H100's cache.
        block_bytes: 32 << 20,
        max_repeated_ratio: 1,
        is_host: false,
        capability: None,
        is_bound_by_memory: true,
        max_shifted_taps: 0,
        has_slow_tensor_dots: false,
        has_slow_topk_op: false,
        max_picked_elements: 0,
        misses_fused_biases: false,
        max_reduced_rows: 0,
        takes_fusions: false,
        fusion_limits: None,
        // Assumed: room for the gradient of a norm or of GELU.
        max_fused_ops: 96,
        // One block of threads holds it in its registers.
        max_held_row: 16_384,
        alignment: 64,
        guards: Guards {
            scope: Scope::KnownPatterns,
            contracts_products: false,
            loses_nan_in_exp: false,
            drops_barriers_early: false,
            sums_dots_in_a_row: false,
            approximates_division: false,
            loses_nan_in_topk: false,
            // AMD's GPUs share the pass that does it.
            misreads_cast_biases: true,
            lacks_options: false,
        },
        compile_options: |_| Vec::new(),
        kernels: KERNELS,
        widest_unit: kernel::Unit::Avx512,
        precision: MatmulPrecision::F32,
        partitions: false,
        knows_sizes: true,
    };
}
