//! Gradients.

mod gradients;
