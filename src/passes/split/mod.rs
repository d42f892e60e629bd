//! Splits a step into segments that each fit the parameter limit.
//!
//! The nodes are put in a line ([`order`]). That is cut around the repeats that are [chosen](super::choose::programs) to be programs
//! of their own, and wherever the [`limit`], [`memory`] or a collective demands. Each piece becomes a graph of its own ([`extract`]).
//! Any cut of the line computes the same, so the heuristics can cost time but never change a result. Everything here
//! is deterministic and takes O(n log n). A padded step may first be cut between its [`sizes`].

mod extract;
mod limit;
mod memory;
mod narrow;
mod order;
mod overlap;
mod sizes;

use std::ops::Range;

pub use narrow::MAX_OPERANDS;
pub use sizes::{by_sizes, splice};

use super::choose::{Notes, programs};
use super::flow::{Flow, Line};
use super::segment::Cut;
use crate::ir::Graph;
use crate::target::Target;

/// The smallest parameter limit that can be asked for.
pub const MIN_LIMIT: usize = 8;

#[derive(Default, Hash)]
pub struct Hints {
    /// The step's single numbers, such as its loss, can then be read while the rest of it runs.
    pub gives_numbers_early: bool,
    /// The numbers of the outputs that report on checks. Reading a number needs them too.
    pub reports: Vec<usize>,
}

pub fn split(graph: &Graph, target: &Target, hints: &Hints, notes: &mut Notes) -> Cut {
    let Hints { gives_numbers_early, reports } = hints;
    let limit = target.parameter_limit;
    assert!(limit >= MIN_LIMIT, "the configuration enforces the smallest limit");
    let graph = narrow::narrow_wide_ops(graph, limit);
    let flow = Flow::new(&graph);
    let mut order = order::by_branch(&flow);
    overlap::overlap_collectives(&flow, &mut order);
    let early = if *gives_numbers_early { order::numbers_first(&flow, reports, &mut order) } else { 0 };
    let line = Line::new(&flow, order);
    let pieces = programs::pieces(&line, target, notes).into_iter().flat_map(|Range { start, end }| {
        let middle = early.clamp(start, end);
        [start..middle, middle..end]
    });
    let pieces = pieces.flat_map(|piece| line.between_collectives(piece));
    let pieces = pieces.flat_map(|piece| line.around(piece, |id| narrow::is_full_join(&flow, id)));
    let pieces = pieces.flat_map(|piece| memory::split(&line, piece, target.max_fused_bytes));
    extract::segments(&line, pieces.flat_map(|piece| limit::split(&line, piece, limit)))
}

/// Splits a segment so that each part's scratch memory is within the target's bound.
pub fn for_scratch(segment: &Graph, target: &Target) -> Cut {
    let flow = Flow::new(segment);
    let line = Line::new(&flow, flow.work.clone());
    let pieces = memory::split_scratch(&line, 0..line.len(), target.max_scratch_bytes);
    extract::segments(
        &line,
        pieces.into_iter().flat_map(|piece| limit::split(&line, piece, target.parameter_limit)),
    )
}
