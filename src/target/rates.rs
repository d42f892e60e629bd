//! How fast a device is. [`cost`](super::cost) turns these into the estimates by which every pass chooses.

/// Each kind of device gives its own, with where each came from.
#[derive(Clone, Copy, Debug)]
pub struct Rates {
    /// Of a large product, at two operations for each multiply-add.
    pub f32_flop_per_ns: u64,
    /// The same, where the operands may lose bits.
    pub tf32_flop_per_ns: u64,
    pub half_flop_per_ns: u64,
    /// How many times slower than that a convolution with groups is.
    pub grouped_slowdown: u64,
    /// Read from or written to memory, in order.
    pub bytes_per_ns: u64,
    /// How many times slower it is to go across the rows, as a transpose does.
    pub strided_slowdown: u64,
    /// Rearranged by the host, and uploaded.
    pub host_bytes_per_ns: u64,
    /// For the host to record an op. No step is shorter than that.
    pub recording_ns: u64,
    /// To start one kernel inside a program.
    pub kernel_ns: u64,
    /// To count one iteration of a loop.
    pub iteration_ns: u64,
    /// To start a program, and then for each buffer that it takes or gives.
    pub launch_ns: u64,
    pub buffer_ns: u64,
    /// To compile a program, and then for each op in it.
    pub compile_ns: u64,
    pub compile_op_ns: u64,
    /// How often a step of a millisecond is taken to run, and so to pay for its compile.
    pub horizon_steps: u64,
}
