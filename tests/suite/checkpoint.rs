//! Saving, and reading the files of other programs.

mod checkpoints;
mod gguf;
mod python_files;
