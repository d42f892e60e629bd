//! The names under which this copy of markstep offers its kernels.
//!
//! A plugin has one table of handlers for the process, and silently keeps the first of each name. Another version's
//! programs would then run our kernels, on descriptions that those cannot read.

use crate::backend::loader;
use crate::hlo::with_targets_renamed;
use crate::target::kernel;

pub fn own_name(kernel: &str) -> String {
    format!("{kernel}_{:016x}", loader::copy_id())
}

/// The module, with each call of a kernel going to this copy's.
pub fn with_own_names(hlo: &[u8]) -> Vec<u8> {
    with_targets_renamed(hlo, |target| {
        let kernel = str::from_utf8(target).ok().filter(|name| name.starts_with(kernel::PREFIX));
        kernel.map_or_else(|| target.to_vec(), |name| own_name(name).into())
    })
}
