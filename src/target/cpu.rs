//! XLA's CPU backend.

use super::guards::{Guards, Scope};
use super::kernel::custom;
use super::kernel::{self, host};
use super::options::OptionValue::{Number, Switch, Text};
use super::options::{Compilation, CompileOption};
use super::{DEFAULT_PARAMETER_LIMIT, MatmulPrecision, Rates, Registration, Target};

const KERNELS: &[Registration] = &[
    Registration::for_primitives(kernel::PRODUCT),
    Registration::for_primitives(kernel::LINEAR),
    Registration::for_primitives(kernel::LOOKUP),
    Registration::for_primitives(kernel::CONVOLUTION),
    Registration::for_primitives(kernel::FOLD),
    Registration::for_primitives(kernel::SPARSE),
    Registration::new(kernel::CUSTOM, custom::on_cpu),
    Registration::new(kernel::ATTENTION, host::attention),
    Registration::new(kernel::ATTENTION_GRADIENTS, host::attention_gradients),
    Registration::new(kernel::CHOLESKY, host::directly),
    Registration::new(kernel::SOLVE_LOWER, host::directly),
    Registration::new(kernel::SOLVE_UPPER, host::directly),
    Registration::new(kernel::LU, host::directly),
    Registration::new(kernel::JACOBI, host::directly),
];

/// Measured on two cores with AVX2, unless a comment says otherwise.
const RATES: Rates = Rates {
    // A product of 1024 by 256 by 1024 reaches 80 to 112, however its operands lie. Half precision is widened first.
    f32_flop_per_ns: 100,
    tf32_flop_per_ns: 100,
    half_flop_per_ns: 100,
    // Assumed: no kernel takes one, and XLA runs a whole convolution for each group.
    grouped_slowdown: 8,
    // An elementwise op on arrays that are larger than the caches.
    bytes_per_ns: 15,
    // XLA's sum over the leading axes of 4 by 56 by 56 by 256 takes 8 ms, where a pass over it takes 1.
    strided_slowdown: 5,
    host_bytes_per_ns: 2,
    // By `benches/pipeline.rs`.
    recording_ns: 100,
    // `scan-100000` takes 190 ns for an iteration with the smallest of products. A kernel that wakes another thread takes microseconds.
    kernel_ns: 500,
    iteration_ns: 100,
    // Between the layers of a language model, whose weights have emptied the caches. Back to back, small segments take a third of it.
    launch_ns: 30_000,
    buffer_ns: 1_500,
    // Fitted to the workloads' programs. A newer core takes half as long.
    compile_ns: 100_000_000,
    compile_op_ns: 4_000_000,
    // Assumed: people try things out here, and wait for the first step. It is a minute of steps of 300 ms.
    horizon_steps: 3_500,
};

impl Target {
    /// On its own, without markstep's kernels.
    pub const CPU: Target = Target {
        parameter_limit: DEFAULT_PARAMETER_LIMIT,
        memory_bytes: None,
        rates: RATES,
        min_fused_bytes: 100_000,
        // glibc keeps no block of 64 MiB.
        max_scratch_bytes: 48 << 20,
        max_fused_bytes: 64 << 20,
        // A few such arrays fit in the scratch memory.
        block_bytes: 16 << 20,
        // Its products take far longer than their traffic.
        max_repeated_ratio: 4,
        is_host: true,
        capability: None,
        is_bound_by_memory: false,
        // XLA runs a whole convolution for each channel. Each tap is compiled, so this stops at 7 by 7.
        max_shifted_taps: 49,
        has_slow_tensor_dots: true,
        has_slow_topk_op: true,
        // The passes are quicker up to about twice this, but each one adds to the time to compile.
        max_picked_elements: 256,
        misses_fused_biases: false,
        max_reduced_rows: 0,
        takes_fusions: false,
        fusion_limits: None,
        max_fused_ops: 0,
        max_held_row: 0,
        // The widest tile of a product.
        alignment: 64,
        guards: Guards {
            scope: Scope::EveryOp,
            contracts_products: true,
            loses_nan_in_exp: true,
            drops_barriers_early: true,
            sums_dots_in_a_row: true,
            approximates_division: false,
            loses_nan_in_topk: false,
            misreads_cast_biases: false,
            lacks_options: false,
        },
        compile_options,
        kernels: &[],
        widest_unit: kernel::Unit::Avx512,
        precision: MatmulPrecision::F32,
        partitions: false,
        knows_sizes: true,
    };

    /// For a program that another runtime will compile, for any device.
    pub const EXPORT: Target = Target {
        has_slow_topk_op: false,
        guards: Guards { lacks_options: true, ..Target::CPU.guards },
        ..Target::CPU
    };

    /// For the pinned plugin, what no compile option can say. LLVM would unroll a loop over up to 64 channels before it vectorises
    /// loops, and so leave it scalar. That takes a tenth longer to compile, too.
    pub const CPU_FLAGS: &str = "--xla_backend_extra_options=xla_cpu_disable_loop_unrolling";

    /// A product of 1024 by 256 by 128 reaches 260 operations a nanosecond on each core of a Zen 5.
    pub fn with_avx512(self) -> Target {
        let flop = 500;
        let rates =
            Rates { f32_flop_per_ns: flop, tf32_flop_per_ns: flop, half_flop_per_ns: flop, ..self.rates };
        Target { rates, ..self }
    }

    /// A CPU whose programs can call back into markstep.
    pub fn with_kernels(self) -> Target {
        Target { kernels: KERNELS, ..self }
    }
}

/// The PJRT version of the pinned plugin.
const TUNED_VERSION: i32 = 81;

fn compile_options(program: &Compilation) -> Vec<CompileOption> {
    // The algebraic simplifier takes floats for real numbers, and no option restrains it. The guards in the HLO stop
    // only the identities that are known.
    let disabled = if program.has_work_to_share { "algsimp" } else { "algsimp,cpu-parallel-task-assigner" };
    let mut options = vec![
        CompileOption::round_every_op(),
        // With fast min and max, XLA's default, a maximum skips NaN.
        CompileOption::required("xla_cpu_enable_fast_min_max", Switch(false)),
        CompileOption::required("xla_disable_hlo_passes", Text(disabled.into())),
    ];
    if program.plugin_version != TUNED_VERSION {
        return options;
    }
    // The older emitters compile a small program in half the time, but do not vectorise a loop that works in place.
    options.push(if program.is_light {
        CompileOption::preferred("xla_cpu_use_fusion_emitters", Switch(false))
    } else {
        // XLA keeps to 256 bits even where vectors are wider.
        CompileOption::preferred("xla_cpu_prefer_vector_width", Number(512))
    });
    let parts = Number(program.cores.min(32) as i64);
    options.push(CompileOption::preferred("xla_cpu_parallel_codegen_split_count", parts));
    options
}
