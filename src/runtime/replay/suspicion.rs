//! What a replay is given.

use std::sync::Arc;

use crate::ir::Graph;
use crate::passes::alarm::Watch;
use crate::runtime::Buffer;
use crate::types::{Literal, Result};

/// A step whose alarm has rung.
pub struct Suspicion<'a> {
    pub graph: Graph,
    pub input: &'a dyn Fn(usize) -> Result<Arc<Literal>>,
    pub scalars: Vec<u64>,
    /// What each of its collectives gave.
    pub received: Vec<Buffer>,
    /// For each output.
    pub watches: &'a [Watch],
    pub input_labels: Vec<Option<String>>,
    pub output_labels: Vec<Option<String>>,
}
