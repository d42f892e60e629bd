//! Finds stretches of the line that occur many times, whether back to back or scattered among others.
//!
//! Each node becomes a token. A short run of tokens that recurs is an anchor; the occurrences of an anchor are
//! extended in both directions for as long as most of them agree, and the agreed stretch is trimmed to one
//! period that starts where the least data crosses.

use std::cmp::Reverse;
use std::hash::{BuildHasher, Hash, Hasher};
use std::ops::Range;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHasher};

use crate::ir::Op;
use crate::passes::flow::Line;

const ANCHOR_LEN: usize = 8;
/// A token records how far back its operands are, up to this distance. Longer edges, such as those from a
/// forward pass to its backward pass, differ between repeats.
const NEAR: usize = 12;
/// The search visits at most this many tokens for each one on the line.
const EFFORT: usize = 64;
/// What one more value across a boundary counts as, so that small values count too.
const BYTES_PER_VALUE: i64 = 256;

pub struct Repeat {
    pub len: usize,
    /// In increasing order, and at least `len` apart.
    pub starts: Vec<usize>,
    /// The data that one occurrence takes from the one before.
    pub crossing_bytes: u64,
}

pub fn tokens(line: &Line) -> Vec<u64> {
    let (flow, graph) = (line.flow, line.flow.graph);
    let token = |(position, &id)| {
        let (node, mut hasher) = (&graph[id], FxHasher::default());
        match &node.op {
            Op::Scalar(..) | Op::Scalars(..) => {}
            op => (op, flow.is_output(id)).hash(&mut hasher),
        }
        node.operands.iter().chain([&id]).for_each(|&id| graph[id].ty.hash(&mut hasher));
        for source in flow.sources(id) {
            graph[source].ty.hash(&mut hasher);
            line.position(source).map_or(NEAR, |earlier| NEAR.min(position - earlier)).hash(&mut hasher);
        }
        hasher.finish()
    };
    line.nodes.iter().enumerate().map(token).collect()
}

/// Candidates within `range`. They may overlap one another.
pub fn find(line: &Line, tokens: &[u64], range: Range<usize>) -> Vec<Repeat> {
    let mut anchors: FxHashMap<u64, Vec<usize>> = FxHashMap::default();
    for (position, run) in range.clone().zip(tokens[range.clone()].windows(ANCHOR_LEN)) {
        anchors.entry(FxBuildHasher.hash_one(run)).or_default().push(position);
    }
    let mut anchors: Vec<Vec<usize>> = anchors.into_values().filter(|found| found.len() > 1).collect();
    anchors.sort_unstable_by_key(|found| (Reverse(found.len()), found[0]));

    let mut search = Search { line, tokens, range: range.clone(), effort: EFFORT * range.len() };
    // For each position, the fewest occurrences that a repeat covering it has.
    let mut covered_by = vec![usize::MAX; range.len()];
    let mut repeats = Vec::new();
    for found in anchors {
        let would_be_the_same =
            covered_by[found[found.len() / 2] - range.start] <= found.len() + found.len() / 4;
        if would_be_the_same || search.effort == 0 {
            continue;
        }
        let repeat = search.grow(&found);
        if repeat.starts.len() > 1 {
            for start in &repeat.starts {
                let covered = &mut covered_by[start - range.start..][..repeat.len];
                covered.iter_mut().for_each(|count| *count = repeat.starts.len().min(*count));
            }
            repeats.push(repeat);
        }
    }
    repeats
}

struct Search<'a> {
    line: &'a Line<'a>,
    tokens: &'a [u64],
    range: Range<usize>,
    effort: usize,
}

impl Search<'_> {
    fn grow(&mut self, anchors: &[usize]) -> Repeat {
        let period = commonest(anchors.windows(2).map(|pair| pair[1] - pair[0]));
        let (left, lefts) = self.agreement(anchors, period, |anchor, step| anchor.checked_sub(step + 1));
        let (right, rights) = self.agreement(anchors, period, |anchor, step| Some(anchor + step));
        let len = period.min(left + right);
        // The occurrences of the window that begins `shift` after the start of the agreed stretch.
        let starts_at = |shift: usize| {
            let mut starts: Vec<usize> = Vec::new();
            for (i, anchor) in anchors.iter().enumerate() {
                if lefts[i] + shift >= left && rights[i] + left >= shift + len {
                    let start = anchor + shift - left;
                    if starts.last().is_none_or(|previous| previous + len <= start) {
                        starts.push(start);
                    }
                }
            }
            starts
        };
        // An occurrence from the middle is the least likely to be special.
        let typical = (0..anchors.len())
            .filter(|&i| (lefts[i], rights[i]) == (left, right))
            .min_by_key(|i| i.abs_diff(anchors.len() / 2));
        let Some(typical) = typical.filter(|_| len > 0) else {
            return Repeat { len, starts: Vec::new(), crossing_bytes: 0 };
        };
        let first = anchors[typical] - left;
        let crossing = self.crossing_bytes(first..first + left + right - len + 1, len);
        let least = crossing.iter().copied().min().unwrap_or_default();
        let cheapest = (0..crossing.len()).filter(|&shift| crossing[shift] == least);
        let starts = cheapest.map(starts_at).min_by_key(|starts| Reverse(starts.len())).unwrap_or_default();
        Repeat { len, starts, crossing_bytes: least as u64 }
    }

    /// Walks away from all the anchors at once, for at most `limit` steps, while more than half read the same
    /// token. Returns the steps taken, and how many of them each anchor agreed with.
    fn agreement(
        &mut self,
        anchors: &[usize],
        limit: usize,
        position: impl Fn(usize, usize) -> Option<usize>,
    ) -> (usize, Vec<usize>) {
        let mut agreed = vec![0; anchors.len()];
        let mut agreeing: Vec<usize> = (0..anchors.len()).collect();
        for step in 0..limit {
            self.effort = self.effort.saturating_sub(agreeing.len());
            let token = |i: usize| {
                position(anchors[i], step).filter(|at| self.range.contains(at)).map(|at| self.tokens[at])
            };
            let leader = majority(agreeing.iter().filter_map(|&i| token(i)));
            agreeing.retain(|&i| leader.is_some() && token(i) == leader);
            if 2 * agreeing.len() <= anchors.len() {
                return (step, agreed);
            }
            agreeing.iter().for_each(|&i| agreed[i] += 1);
        }
        (limit, agreed)
    }

    /// For a boundary just before each of `positions`, the bytes carried over it by edges no longer than `span`.
    fn crossing_bytes(&self, positions: Range<usize>, span: usize) -> Vec<i64> {
        let Line { flow, nodes, .. } = self.line;
        let mut last_reads: FxHashMap<usize, usize> = FxHashMap::default();
        for (reader, &id) in nodes.iter().enumerate().skip(positions.start).take(positions.len() + span) {
            let writers = flow.sources(id).filter_map(|source| self.line.position(source));
            last_reads
                .extend(writers.filter(|writer| reader - writer <= span).map(|writer| (writer, reader)));
        }
        let mut changes = vec![0; positions.len() + 1];
        let index = |position: usize| position.clamp(positions.start, positions.end) - positions.start;
        for (writer, reader) in last_reads {
            let node = &flow.graph[nodes[writer]];
            // An update happens in place, so only the part written costs anything.
            let written =
                if let Op::DynamicUpdate(_) = node.op { &flow.graph[node.operands[1]] } else { node };
            let bytes = BYTES_PER_VALUE + written.ty.bytes().min(1 << 40) as i64;
            changes[index(writer + 1)] += bytes;
            changes[index(reader + 1)] -= bytes;
        }
        let running_total = |total: &mut i64, change: &i64| {
            *total += change;
            Some(*total)
        };
        changes[..positions.len()].iter().scan(0, running_total).collect()
    }
}

/// The most frequent value; of several, the smallest.
fn commonest(values: impl Iterator<Item = usize>) -> usize {
    let mut values: Vec<usize> = values.collect();
    values.sort_unstable();
    values.chunk_by(|a, b| a == b).min_by_key(|run| Reverse(run.len())).map_or(0, |run| run[0])
}

/// The value that more than half of `values` have, if one does (the Boyer-Moore vote).
fn majority(values: impl Iterator<Item = u64>) -> Option<u64> {
    let vote = |(leader, lead): (Option<u64>, usize), value| match lead {
        0 => (Some(value), 1),
        _ if leader == Some(value) => (leader, lead + 1),
        _ => (leader, lead - 1),
    };
    values.fold((None, 0), vote).0
}
