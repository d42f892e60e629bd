//! What is particular to running on the host: the kernels, and what markstep changes in the process.

pub mod batch;
pub mod cores;
pub mod environment;
pub mod kernels;
pub mod tuning;

use std::sync::LazyLock;

use crate::target::Target;

/// Its memory is the physical memory and the swap together.
pub fn target() -> Target {
    static BYTES: LazyLock<Option<usize>> = LazyLock::new(|| {
        let mut system = sysinfo::System::new();
        system.refresh_memory();
        usize::try_from(system.total_memory() + system.total_swap()).ok().filter(|&bytes| bytes > 0)
    });
    Target { memory_bytes: *BYTES, ..Target::CPU }
}
