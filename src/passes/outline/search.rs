//! Finds stretches of the listing that occur many times, whether back to back or scattered among others.
//!
//! A short run of tokens that recurs is an anchor. The occurrences of an anchor are extended in both directions for as long as most of
//! them agree, and the agreed stretch is trimmed to one period that starts where the least crosses.

use std::cmp::Reverse;
use std::hash::BuildHasher;
use std::ops::Range;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::listing::Listing;
use crate::ir::Id;

const ANCHOR_LEN: usize = 8;
/// The search visits at most this many tokens for each one on the line.
const EFFORT: usize = 64;

/// What a value counts as, where it crosses a boundary.
pub type Weight<'a> = &'a dyn Fn(Id) -> u64;

pub struct Repeat {
    pub len: usize,
    /// In increasing order, and at least `len` apart.
    pub starts: Vec<usize>,
    /// The weight of what one occurrence takes from the one before.
    pub crossing: u64,
}

impl Repeat {
    /// The starts, in groups that lie back to back.
    pub fn runs(&self) -> impl Iterator<Item = &[usize]> {
        self.starts.chunk_by(|a, b| a + self.len == *b)
    }
}

/// Candidates within `range`. They may overlap one another.
pub fn find(listing: &Listing, range: Range<usize>, weight: Weight) -> Vec<Repeat> {
    let mut anchors: FxHashMap<u64, Vec<usize>> = FxHashMap::default();
    for (position, run) in range.clone().zip(listing.tokens[range.clone()].windows(ANCHOR_LEN)) {
        anchors.entry(FxBuildHasher.hash_one(run)).or_default().push(position);
    }
    let mut anchors: Vec<Vec<usize>> = anchors.into_values().filter(|found| found.len() > 1).collect();
    anchors.sort_unstable_by_key(|found| (Reverse(found.len()), found[0]));

    let mut search = Search { listing, weight, range: range.clone(), effort: EFFORT * range.len() };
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
    listing: &'a Listing<'a>,
    weight: Weight<'a>,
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
            return Repeat { len, starts: Vec::new(), crossing: 0 };
        };
        let first = anchors[typical] - left;
        let crossing = crossing(self.listing, first..first + left + right - len + 1, len, self.weight);
        let least = crossing.iter().copied().min().unwrap_or_default();
        let cheapest = (0..crossing.len()).filter(|&shift| crossing[shift] == least);
        let starts = cheapest.map(starts_at).min_by_key(|starts| Reverse(starts.len())).unwrap_or_default();
        Repeat { len, starts: self.continued(&starts, len), crossing: least }
    }

    /// The last few occurrences of a run may be too short to hold an anchor.
    fn continued(&self, starts: &[usize], len: usize) -> Vec<usize> {
        let tokens = |start: usize| &self.listing.tokens[start..start + len];
        let mut all = Vec::new();
        for (number, &start) in starts.iter().enumerate() {
            let end = starts.get(number + 1).copied().unwrap_or(self.range.end);
            all.extend((start..=end - len).step_by(len).take_while(|&next| tokens(next) == tokens(start)));
        }
        all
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
                position(anchors[i], step)
                    .filter(|at| self.range.contains(at))
                    .map(|at| self.listing.tokens[at])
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
}

/// For a boundary just before each of `positions`, the weight of the values that pass over it to a reader at most `span` later.
pub fn crossing(listing: &Listing, positions: Range<usize>, span: usize, weight: Weight) -> Vec<u64> {
    // For each value, where it is written and where it is last read.
    let mut lives = FxHashMap::<Id, [usize; 2]>::default();
    for reader in positions.start..listing.statements.len().min(positions.end + span) {
        for &leaf in listing.leaves(reader..reader + 1) {
            if let Some(writer) = listing.position(leaf).filter(|writer| reader - writer <= span) {
                lives.insert(leaf, [writer, reader]);
            }
        }
    }
    // What starts to cross at each boundary, and what no longer does.
    let mut changes = vec![[0, 0]; positions.len() + 1];
    for (value, life) in lives {
        for (side, position) in life.into_iter().enumerate() {
            changes[(position + 1).clamp(positions.start, positions.end) - positions.start][side] +=
                weight(value);
        }
    }
    let running_total = |total: &mut u64, [starting, ending]: &[u64; 2]| {
        *total = *total + starting - ending;
        Some(*total)
    };
    changes[..positions.len()].iter().scan(0, running_total).collect()
}

/// The most frequent value; of several, the smallest.
fn commonest(values: impl Iterator<Item = usize>) -> usize {
    let mut values: Vec<usize> = values.collect();
    values.sort_unstable();
    values.chunk_by(|a, b| a == b).min_by_key(|run| Reverse(run.len())).map_or(0, |run| run[0])
}

/// The value that more than half of `values` have, if one does (the Boyer-Moore vote).
fn majority(values: impl Iterator<Item = u32>) -> Option<u32> {
    let vote = |(leader, lead): (Option<u32>, usize), value| match lead {
        0 => (Some(value), 1),
        _ if leader == Some(value) => (leader, lead + 1),
        _ => (leader, lead - 1),
    };
    values.fold((None, 0), vote).0
}
