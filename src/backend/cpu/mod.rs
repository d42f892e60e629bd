//! What is particular to running on the host: the kernels, and what markstep changes in the process.

pub mod batch;
pub mod cores;
pub mod environment;
pub mod kernels;
pub mod tuning;

use std::sync::LazyLock;

use crate::target::Target;
use crate::target::kernel::Unit;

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
    let has_avx512 = kernels::Available::up_to(Unit::Avx512 as usize).unit() == Unit::Avx512;
    Target { memory_bytes: *BYTES, ..if has_avx512 { Target::CPU.with_avx512() } else { Target::CPU } }
}
