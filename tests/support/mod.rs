//! The generator of programs and the properties checked on them, shared with `fuzz/`.

pub mod dynamic;
pub mod generate;
mod generate_control_flow;
mod generate_ops;
pub mod generate_shardings;
mod generate_steps;
pub mod gguf;
pub mod loops;
mod oracle;
pub mod packs;
pub mod padding;
pub mod properties;
pub mod python_files;
mod scripts;
pub mod sharding;
pub mod tiling;
mod training;
pub mod transforms;
