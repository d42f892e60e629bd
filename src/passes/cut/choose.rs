//! Decides which repeats get segments of their own, by weighing compile time against run time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use rustc_hash::FxHashSet;

use super::repeats::{self, Repeat};
use crate::ir::cost;
use crate::passes::flow::{Flow, Line};
use crate::passes::segment::Cut;
use crate::target::Target;

/// What an invocation costs as an iteration of a loop, in place of a launch.
const ITERATION_NS: u64 = 1_000;
/// A value that crosses a boundary loses fusion: it is written and read again.
const CROSSING_BYTES_PER_NS: u64 = 8;
/// Run time is counted over this many steps, and compile time once.
const STEPS: u64 = 200;

/// Neighbouring repeats share a segment until it has this many nodes to fuse...
const MIN_NODES: usize = 32;
/// ...and then until it runs for this many times the cost of its launch, which is far more once its work has emptied the caches...
const RUN_PER_LAUNCH: u64 = 256;
/// ...or grows to this size.
const MAX_NODES: usize = 192;
/// A loop makes batching needless, unless a repeat hands more than this to the next one.
const MAX_CARRIED_BYTES: u64 = 4096;
const MAX_REPEATS: usize = 32;

type Piece = Range<usize>;

/// Pieces that cover the line, in order.
pub fn pieces(line: &Line, target: &Target) -> Vec<Piece> {
    let whole = 0..line.len();
    if line.len() < target.max_uncut_nodes {
        return vec![whole];
    }
    Chooser { line, tokens: repeats::tokens(line), target }.split(whole, 1)
}

pub fn saves_compile_time(cut: &Cut, flow: &Flow) -> bool {
    let work = cut.segments.iter().map(|segment| Flow::new(&segment.graph).work.len());
    work.map(cost::of_compiling).sum::<u64>() < cost::of_compiling(flow.work.len())
}

struct Chooser<'a> {
    line: &'a Line<'a>,
    tokens: Vec<u64>,
    target: &'a Target,
}

impl Chooser<'_> {
    /// `range` runs `times` times in a step.
    fn split(&self, range: Piece, times: u64) -> Vec<Piece> {
        let candidates = repeats::find(self.line, &self.tokens, range.clone());
        // Most nodes saved is usually the best order. It fails when several kinds of submodule share a part,
        // which saves more than any one kind does but splits them all; favouring length avoids that.
        let rankings: [fn(u64, u64) -> u64; 2] = [|len, saved| len * saved, |len, saved| len * len * saved];
        let mut best = (self.cost(std::slice::from_ref(&range), times), vec![range.clone()]);
        for ranking in rankings {
            let (mut taken, mut crossing_ns) = (Vec::new(), 0);
            for repeat in disjoint(&candidates, &range, ranking) {
                let pieces = self.pieces_of(&repeat, times);
                let lost_ns = (pieces.len() as u64 * times * STEPS)
                    .saturating_mul(repeat.crossing_bytes / CROSSING_BYTES_PER_NS);
                if lost_ns > cost::of_compiling(repeat.len * repeat.starts.len()) {
                    continue;
                }
                crossing_ns += lost_ns;
                taken.extend(pieces);
                taken.sort_unstable_by_key(|piece| piece.start);
                let pieces = with_gaps(&taken, &range);
                let cost = self.cost(&pieces, times) + crossing_ns;
                if cost < best.0 {
                    best = (cost, pieces);
                }
            }
        }
        best.1
    }

    fn cost(&self, pieces: &[Piece], times: u64) -> u64 {
        let pieces: Vec<Piece> =
            pieces.iter().flat_map(|piece| self.line.between_collectives(piece.clone())).collect();
        let distinct: FxHashSet<&[u64]> = pieces.iter().map(|piece| &self.tokens[piece.clone()]).collect();
        let compile: u64 = distinct.iter().map(|tokens| cost::of_compiling(tokens.len())).sum();
        let is_looped = |pair: &&[Piece]| {
            self.target.loop_workers > 0 && self.tokens[pair[0].clone()] == self.tokens[pair[1].clone()]
        };
        let looped = pieces.windows(2).filter(is_looped).count() as u64;
        compile
            + times * STEPS * (looped * ITERATION_NS + (pieces.len() as u64 - looped) * self.target.launch_ns)
    }

    /// A long repeat is searched for repeats of its own, and short ones are batched.
    fn pieces_of(&self, repeat: &Repeat, times: u64) -> Vec<Piece> {
        let Repeat { len, ref starts, .. } = *repeat;
        let typical = starts[starts.len() / 2];
        if len >= self.target.max_uncut_nodes {
            // A repeat is at most half of its range, so this nests only logarithmically deep.
            let inner = self.split(typical..typical + len, times * starts.len() as u64);
            let moved =
                |start: usize, piece: &Piece| piece.start + start - typical..piece.end + start - typical;
            return starts
                .iter()
                .flat_map(|&start| inner.iter().map(move |piece| moved(start, piece)))
                .collect();
        }
        let nodes = self.line.nodes[typical..][..len].iter();
        let largest_bytes = nodes.clone().map(|&id| self.line.flow.graph[id].ty.bytes()).max().unwrap_or(0);
        let is_looped =
            repeat.crossing_bytes <= MAX_CARRIED_BYTES && self.target.shares_among_cores(largest_bytes);
        if is_looped {
            return starts.iter().map(|&start| start..start + len).collect();
        }
        let run_ns =
            nodes.fold(1u64, |sum, &id| sum.saturating_add(cost::at_least(self.line.flow.graph, id)));
        let batch = ((RUN_PER_LAUNCH * self.target.launch_ns / run_ns) as usize)
            .min(MAX_NODES / len)
            .max(MIN_NODES.div_ceil(len));
        // A power of two divides the counts that people choose. What is left over runs one at a time, so that
        // the programs do not depend on the count.
        let batch = 1 << batch.ilog2();
        let mut pieces = Vec::new();
        for run in starts.chunk_by(|a, b| a + len == *b) {
            let batches = run.chunks_exact(batch);
            let singles = batches.remainder().iter().map(|&start| start..start + len);
            pieces.extend(batches.map(|starts| starts[0]..starts[0] + batch * len).chain(singles));
        }
        pieces
    }
}

/// Takes repeats best first, leaving out the occurrences that overlap one already taken. `ranking` scores a
/// length and the number of copies saved.
fn disjoint(candidates: &[Repeat], range: &Piece, ranking: fn(u64, u64) -> u64) -> Vec<Repeat> {
    let score = |len: usize, count: usize| ranking(len as u64, count.saturating_sub(1) as u64);
    let mut queue: BinaryHeap<_> = (candidates.iter().enumerate())
        .map(|(index, repeat)| (score(repeat.len, repeat.starts.len()), Reverse(index)))
        .collect();
    let (mut is_taken, mut taken) = (vec![false; range.len()], Vec::new());
    while taken.len() < MAX_REPEATS
        && let Some((promised, Reverse(index))) = queue.pop()
    {
        let Repeat { len, crossing_bytes, ref starts } = candidates[index];
        let is_free = |start: &usize| !is_taken[start - range.start..][..len].contains(&true);
        let starts: Vec<usize> = starts.iter().copied().filter(is_free).collect();
        match score(len, starts.len()) {
            0 => {}
            left if left < promised => queue.push((left, Reverse(index))),
            _ => {
                starts.iter().for_each(|start| is_taken[start - range.start..][..len].fill(true));
                taken.push(Repeat { len, starts, crossing_bytes });
            }
        }
    }
    taken
}

/// Sorted `pieces`, and a piece for each stretch of `range` that they leave.
fn with_gaps(pieces: &[Piece], range: &Piece) -> Vec<Piece> {
    let mut edges = vec![range.start];
    edges.extend(pieces.iter().flat_map(|piece| [piece.start, piece.end]).chain([range.end]));
    edges.dedup();
    edges.windows(2).map(|pair| pair[0]..pair[1]).collect()
}
