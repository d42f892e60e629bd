//! Decides which repeats get programs of their own. Any cut of the line computes the same, so this needs no check of their wiring.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::time::Duration;

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet, FxHasher};

use super::{Chooser, Cost, Notes, QUICK_OPS};
use crate::ir::{Id, Op};
use crate::passes::flow::Line;
use crate::passes::outline::listing::Listing;
use crate::passes::outline::search::{self, Repeat};
use crate::target::{Target, cost};

/// The most kinds of repeat that are weighed in one stretch.
const MAX_REPEATS: usize = 32;

type Piece = Range<usize>;

/// Pieces that cover the line, in order.
pub fn pieces(line: &Line, target: &Target, notes: &mut Notes) -> Vec<Piece> {
    let graph = line.flow.graph;
    let whole = 0..line.len();
    if line.len() < QUICK_OPS {
        return vec![whole];
    }
    let mut ops_before = vec![0];
    for &id in &line.nodes {
        ops_before.push(ops_before[ops_before.len() - 1] + cost::ops(&graph[id].op).max(1));
    }
    let listing = Listing::in_order(graph, line.nodes.clone());
    let cutter =
        Cutter { chooser: Chooser::new(graph, target), line, listing, ops_before, keys: RefCell::default() };
    let choice = cutter.split(whole, 1);
    for note in choice.notes {
        *notes.entry(note).or_default() += 1;
    }
    choice.pieces
}

struct Cutter<'a> {
    chooser: Chooser<'a>,
    line: &'a Line<'a>,
    listing: Listing<'a>,
    /// For each position, and then for the end.
    ops_before: Vec<usize>,
    /// Of the pieces that have been weighed.
    keys: RefCell<FxHashMap<Piece, u64>>,
}

#[derive(Clone, Default)]
struct Choice {
    pieces: Vec<Piece>,
    /// What the values that pass between the pieces cost, at each step.
    handover_ns: u64,
    notes: Vec<String>,
}

impl Cutter<'_> {
    /// `range` runs `times` times in a step.
    fn split(&self, range: Piece, times: u64) -> Choice {
        let handing_over = |id| self.chooser.handing_over(self.listing.graph, id);
        let candidates = search::find(&self.listing, range.clone(), &handing_over);
        let mut best = Choice { pieces: vec![range.clone()], ..Choice::default() };
        let mut least = self.total(&best, times);
        // Most ops saved is usually the best order. It fails when several kinds of submodule share a part,
        // which saves more than any one kind does but splits them all; favouring length avoids that.
        let rankings: [fn(u64, u64) -> u64; 2] = [|len, saved| len * saved, |len, saved| len * len * saved];
        for ranking in rankings {
            let mut taken = Choice::default();
            for own in disjoint(&candidates, &range, ranking).iter().filter_map(|it| self.apart(it, times)) {
                taken.pieces.extend(own.pieces);
                taken.pieces.sort_unstable_by_key(|piece| piece.start);
                taken.handover_ns = taken.handover_ns.saturating_add(own.handover_ns);
                taken.notes.extend(own.notes);
                let choice = Choice { pieces: with_gaps(&taken.pieces, &range), ..taken.clone() };
                let total = self.total(&choice, times);
                if total < least {
                    (least, best) = (total, choice);
                }
            }
        }
        best
    }

    fn ops(&self, piece: &Piece) -> usize {
        self.ops_before[piece.end] - self.ops_before[piece.start]
    }

    /// Pieces with one key will be one program. Those that read alike may yet differ in their wiring, constants or outputs.
    fn key(&self, piece: &Piece) -> u64 {
        let Cutter { line, listing, .. } = self;
        let hash = || {
            let mut hasher = FxHasher::default();
            // Values are numbered as they are met.
            let mut values = IndexSet::<Id, FxBuildHasher>::default();
            for position in piece.clone() {
                listing.tokens[position].hash(&mut hasher);
                for &leaf in listing.leaves(position..position + 1) {
                    match &listing.graph[leaf].op {
                        constant @ (Op::Constant(..) | Op::Iota(..)) => constant.hash(&mut hasher),
                        _ => values.insert_full(leaf).0.hash(&mut hasher),
                    }
                }
                for &value in line.flow.values(&line.nodes[position]) {
                    values.insert(value);
                    (line.last_use(value) >= piece.end).hash(&mut hasher);
                }
            }
            hasher.finish()
        };
        *self.keys.borrow_mut().entry(piece.clone()).or_insert_with(hash)
    }

    /// The work itself is the same in any pieces, and is left out.
    fn total(&self, choice: &Choice, times: u64) -> u64 {
        let target = self.chooser.target;
        let pieces =
            Vec::from_iter(choice.pieces.iter().flat_map(|it| self.line.between_collectives(it.clone())));
        let mut seen = FxHashSet::default();
        let distinct = pieces.iter().filter(|&piece| seen.insert(self.key(piece)));
        self.chooser.total(Cost {
            compile_ns: distinct.map(|piece| cost::of_compiling(target, self.ops(piece))).sum(),
            run_ns: (times * pieces.len() as u64 * target.rates.launch_ns).saturating_add(choice.handover_ns),
        })
    }

    /// The repeat's pieces, unless they would cost more than it does inline. A long one is searched for repeats of its own.
    fn apart(&self, repeat: &Repeat, times: u64) -> Option<Choice> {
        let Repeat { len, ref starts, crossing } = *repeat;
        let typical = starts[starts.len() / 2]..starts[starts.len() / 2] + len;
        let ops = self.ops(&typical);
        let runs = Vec::from_iter(repeat.runs().map(<[usize]>::len));
        let (batch, cost) = self.chooser.as_programs(ops, &runs, times, crossing);
        let inline =
            Cost { compile_ns: cost::of_compiling(self.chooser.target, ops * starts.len()), run_ns: 0 };
        if self.chooser.total(cost) > self.chooser.total(inline) {
            return None;
        }
        let note = format!(
            "a repeat of {} × {ops} ops became a program for {batch} at a time: {cost} more, against {:.1?} to compile inline",
            starts.len(),
            Duration::from_nanos(inline.compile_ns)
        );
        let mut choice = Choice::default();
        if len >= QUICK_OPS {
            // A repeat is at most half of its range, so this nests only logarithmically deep.
            choice = self.split(typical.clone(), times * starts.len() as u64);
            let moved = |start: usize, piece: &Piece| {
                piece.start + start - typical.start..piece.end + start - typical.start
            };
            choice.pieces = starts
                .iter()
                .flat_map(|&start| choice.pieces.iter().map(move |it| moved(start, it)))
                .collect();
        } else {
            choice.pieces = in_batches(repeat, batch);
        }
        let crossings = times * starts.len().min(choice.pieces.len()) as u64;
        choice.handover_ns = choice.handover_ns.saturating_add(crossings.saturating_mul(crossing));
        choice.notes.insert(0, note);
        Some(choice)
    }
}

/// What is left over of a run goes one at a time, so that the programs do not depend on the count.
fn in_batches(repeat: &Repeat, batch: usize) -> Vec<Piece> {
    let len = repeat.len;
    let mut pieces = Vec::new();
    for run in repeat.runs() {
        let batches = run.chunks_exact(batch);
        let singles = batches.remainder().iter().map(|&start| start..start + len);
        pieces.extend(batches.map(|starts| starts[0]..starts[0] + batch * len).chain(singles));
    }
    pieces
}

/// Takes repeats best first, leaving out the occurrences that overlap one already taken. `ranking` scores a
/// length and the number of copies saved.
fn disjoint(candidates: &[Repeat], range: &Piece, ranking: fn(u64, u64) -> u64) -> Vec<Repeat> {
    let score = |len: usize, count: usize| ranking(len as u64, count.saturating_sub(1) as u64);
    let mut queue: BinaryHeap<_> = (candidates.iter().enumerate())
        .map(|(index, repeat)| (score(repeat.len, repeat.starts.len()), Reverse(index)))
        .collect();
    let mut is_taken = vec![false; range.len()];
    let mut taken = Vec::new();
    while taken.len() < MAX_REPEATS
        && let Some((promised, Reverse(index))) = queue.pop()
    {
        let Repeat { len, crossing, ref starts } = candidates[index];
        let is_free = |start: &usize| !is_taken[start - range.start..][..len].contains(&true);
        let starts: Vec<usize> = starts.iter().copied().filter(is_free).collect();
        match score(len, starts.len()) {
            0 => {}
            left if left < promised => queue.push((left, Reverse(index))),
            _ => {
                starts.iter().for_each(|start| is_taken[start - range.start..][..len].fill(true));
                taken.push(Repeat { len, starts, crossing });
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
