//! Optimizers.

mod mixed_precision;
mod optimizers;
mod sparse_updates;
mod update_rules;
