//! What is particular to running on the host: the kernels, and what markstep changes in the process.

pub mod batch;
pub mod cores;
pub mod environment;
pub mod kernels;
pub mod tuning;

use std::sync::LazyLock;

use crate::target::Target;

/// Its memory is the physical memory, or a container's share of that, and the swap together.
pub fn target() -> Target {
    static BYTES: LazyLock<Option<usize>> = LazyLock::new(|| {
        let mut system = sysinfo::System::new();
        system.refresh_memory();
        // It is 0 if the system does not say, and asking for the limits would then panic.
        let machine = Some(system.total_memory()).filter(|&bytes| bytes > 0)?;
        let physical = system.cgroup_limits().map_or(machine, |limits| limits.total_memory);
        usize::try_from(physical + system.total_swap()).ok()
    });
    Target { memory_bytes: *BYTES, ..Target::CPU }
}
