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

pub use extract::Sharing;
pub use narrow::MAX_OPERANDS;
pub use sizes::{by_sizes, splice};

use super::choose::{Notes, programs};
use super::flow::{Flow, Line};
use super::segment::Cut;
use super::storage;
use crate::ir::Graph;
use crate::ir::{Id, Origin};
use crate::target::Target;

/// The smallest parameter limit that can be asked for.
pub const MIN_LIMIT: usize = 8;

#[derive(Default, Hash)]
pub struct Hints {
    /// The step's single numbers, such as its loss, can then be read while the rest of it runs.
    pub gives_numbers_early: bool,
    /// The numbers of the outputs that report on checks. Reading a number needs them too.
    pub reports: Vec<usize>,
    pub sharing: Sharing,
}

pub fn split(graph: &Graph, target: &Target, hints: &Hints, notes: &mut Notes) -> Cut {
    let Hints { gives_numbers_early, reports, sharing } = hints;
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
    extract::segments(&line, pieces.flat_map(|piece| limit::split(&line, piece, limit)), *sharing)
}

/// Splits a segment so that each part's scratch memory is within the target's bound.
pub fn for_scratch(segment: &Graph, target: &Target, sharing: Sharing) -> Cut {
    let flow = Flow::new(segment);
    let line = Line::new(&flow, flow.work.clone());
    let pieces = memory::split_scratch(&line, 0..line.len(), target.max_scratch_bytes);
    extract::segments(
        &line,
        pieces.into_iter().flat_map(|piece| limit::split(&line, piece, target.parameter_limit)),
        sharing,
    )
}

/// For a profile: splits a segment that has been through all of its passes between the user's lines, but only where XLA would fuse
/// nothing across the cut. Each loop stands alone.
pub fn between_lines(segment: &Graph, target: &Target) -> Cut {
    let flow = Flow::new(segment);
    let line = Line::new(&flow, flow.work.clone());
    let is_stored = storage::stored(segment, &storage::sources(segment));
    let stay_together = |&first: &Id, &second: &Id| {
        let [before, after] = [&segment[first], &segment[second]];
        let is_one_line = before.origin.map(Origin::line) == after.origin.map(Origin::line);
        let may_fuse = !is_stored[first] && !storage::is_kernel(&after.op);
        (is_one_line || may_fuse) && !before.op.is_control_flow() && !after.op.is_control_flow()
    };
    let mut pieces = Vec::new();
    let mut start = 0;
    for nodes in line.nodes.chunk_by(stay_together) {
        pieces.extend(limit::split(&line, start..start + nodes.len(), target.parameter_limit));
        start += nodes.len();
    }
    extract::segments(&line, pieces.into_iter(), Sharing::WithinLines)
}
