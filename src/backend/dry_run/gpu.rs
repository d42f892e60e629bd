//! The GPUs that a dry run can describe, from NVIDIA's data sheets and tuning guides.

/// A GPU to plan and compile for in a [dry run](crate::Config::dry_run).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Gpu {
    /// The A100 SXM with 80 GB.
    A100,
    /// The H100 SXM with 80 GB.
    H100,
}

pub struct Description {
    pub name: &'static str,
    /// As the driver gives it. XLA looks up the scratch memory of a sort by this.
    driver_name: &'static str,
    pub capability: [u32; 2],
    /// What the driver leaves of it.
    pub memory_bytes: usize,
    multiprocessors: u32,
    /// Of each multiprocessor, as is the shared memory.
    f32_units: u32,
    shared_memory_bytes: u32,
    l2_cache_bytes: u32,
    clock_ghz: f32,
    peak_bytes_per_second: u64,
}

const A100: Description = Description {
    name: "A100",
    driver_name: "NVIDIA A100-SXM4-80GB",
    capability: [8, 0],
    memory_bytes: 79 << 30,
    multiprocessors: 108,
    f32_units: 64,
    shared_memory_bytes: 164 << 10,
    l2_cache_bytes: 40 << 20,
    clock_ghz: 1.41,
    peak_bytes_per_second: 2_039_000_000_000,
};

const H100: Description = Description {
    name: "H100",
    driver_name: "NVIDIA H100 80GB HBM3",
    capability: [9, 0],
    memory_bytes: 79 << 30,
    multiprocessors: 132,
    f32_units: 128,
    shared_memory_bytes: 228 << 10,
    l2_cache_bytes: 50 << 20,
    clock_ghz: 1.98,
    peak_bytes_per_second: 3_352_000_000_000,
};

impl Gpu {
    pub(crate) const NAMES: [(&str, Gpu); 2] = [("a100", Gpu::A100), ("h100", Gpu::H100)];

    pub(crate) fn description(self) -> &'static Description {
        match self {
            Gpu::A100 => &A100,
            Gpu::H100 => &H100,
        }
    }
}

impl Description {
    /// A `GpuTargetConfigProto` (OpenXLA's `device_description.proto`) as text. The versions are those of the pinned wheels.
    pub fn target_config(&self) -> String {
        let Description {
            driver_name, memory_bytes, multiprocessors, f32_units, shared_memory_bytes, ..
        } = self;
        let Description {
            l2_cache_bytes, clock_ghz, peak_bytes_per_second, capability: [major, minor], ..
        } = self;
        // CUDA keeps 1 KiB for itself.
        let shared_bytes_of_a_block = shared_memory_bytes - 1024;
        // `sm_90a` has Hopper's own instructions for the tensor cores.
        let features = if *major >= 9 { "ACCELERATED_FEATURES" } else { "NONE" };
        format!(
            r#"platform_name: "CUDA"
            device_description_str: "{driver_name}"
            dnn_version_info {{ major: 9 minor: 29 }}
            gpu_device_info {{
                name: "{driver_name}"
                cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {features} }}
                core_count: {multiprocessors}
                fpus_per_core: {f32_units}
                clock_rate_ghz: {clock_ghz}

                device_memory_size: {memory_bytes}
                device_address_bits: 64
                memory_bandwidth: {peak_bytes_per_second}
                l2_cache_size: {l2_cache_bytes}
                shared_memory_per_core: {shared_memory_bytes}
                shared_memory_per_block: 49152
                shared_memory_per_block_optin: {shared_bytes_of_a_block}
                registers_per_core_limit: 65536
                registers_per_block_limit: 65536

                threads_per_warp: 32
                threads_per_core_limit: 2048
                threads_per_block_limit: 1024
                thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
                block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535

                driver_version: "13.0.0"
                runtime_version: "13.0.0"
                compile_time_toolkit_version: "13.0.0"
                dnn_version: "9.29.0"
                cub_version: "3.1.2"
            }}"#
        )
    }
}
