//! Devices, threads and processes.

pub mod collectives;
mod devices;
mod jobs;
#[cfg(feature = "mpi")]
mod processes;
mod sharding;
