//! Layers.

mod attention;
pub mod layers;
mod sampling;
