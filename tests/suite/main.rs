//! All tests that need no outside data, in one binary. Unless a test says otherwise, it runs on XLA.

#[path = "../support/mod.rs"]
mod support;

mod accelerators;
mod architecture;
mod attention;
mod autocast;
mod bad_data;
mod caching;
mod checkpoints;
mod collectives;
mod control_flow;
mod derive;
mod devices;
mod disk_cache;
mod dry_run;
mod edge_values;
mod errors;
mod export;
mod functions;
mod generated;
mod gguf;
mod gpu_counts;
mod gpu_results;
mod gradients;
mod growth;
mod helpers;
mod hoisting;
mod jit;
mod kernels;
mod layers;
mod linalg;
mod macros;
mod miscompiles;
mod mixed_precision;
mod numbers;
mod optimizers;
mod padding;
mod passes;
#[cfg(feature = "mpi")]
mod processes;
mod products;
mod properties;
mod python_files;
mod quantization;
mod rolling;
mod rows;
mod rules;
mod sampling;
mod scenarios;
mod setup;
mod sharding;
mod shutdown;
mod sorting;
mod sparse_updates;
mod structure;
mod tensors;
mod tiling;
mod transfers;
mod transforms;
mod update_rules;
mod workloads;
#[cfg(feature = "xla-rs")]
mod xla_rs;
