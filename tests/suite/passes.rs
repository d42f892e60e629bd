//! Each pass, and what they do together.

mod accelerators;
mod hoisting;
mod listings;
mod padding;
mod rolling;
mod rows;
mod rules;
mod structure;
mod tiling;
