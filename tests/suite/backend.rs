//! Plugins, kernels and described GPUs.

#[cfg(target_os = "linux")]
mod copies;
mod dry_run;
mod gpu_counts;
mod gpu_results;
mod kernels;
pub mod setup;
mod shutdown;
mod transfers;
#[cfg(feature = "xla-rs")]
mod xla_rs;
