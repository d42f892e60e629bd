//! Recovers the basic blocks of the user's program from the order of its calls: the stretches between the places where it has ever branched.
//!
//! A line may record the same op several times, as `a + b + c` or a helper does. That looks like a branch, but always goes the same way
//! once the calls before it are known. So blocks are first cut at every branch, and then joined across those.

use std::hash::BuildHasher;
use std::ops::Range;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::churn::MAX_REMEMBERED;

/// Stands for the ends of the step, and for a call that is a block by itself. No statement has this name.
pub const APART: u64 = 0;
/// What repeats more often than this is a loop, whose iterations are instances.
const MAX_REPEATS: usize = 4;
/// Fewer occurrences do not show that a branch always goes one way.
const MIN_OCCURRENCES: usize = 4;

/// What has followed each statement, or each run of blocks, and what has come before. `None` if several have.
#[derive(Default)]
pub struct Branches {
    next: FxHashMap<u64, Option<u64>>,
    previous: FxHashMap<u64, Option<u64>>,
}

/// Returns whether `own` has had no other neighbour.
fn note(neighbours: &mut FxHashMap<u64, Option<u64>>, own: u64, other: u64) -> bool {
    let known = neighbours.entry(own).or_insert(Some(other));
    known.take_if(|known| *known != other);
    known.is_some()
}

impl Branches {
    /// The positions of each block's calls, given their exact names.
    pub fn blocks(&mut self, names: &[u64]) -> Vec<Range<usize>> {
        if self.next.len() > MAX_REMEMBERED {
            *self = Branches::default();
        }
        let starts = self.starts(names);
        // A block is known by its first statement.
        let heads = Vec::from_iter(starts.iter().map(|&start| names[start]).chain([APART]));
        let mut occurrences = FxHashMap::<u64, usize>::default();
        for (first, &head) in heads.iter().enumerate() {
            *occurrences.entry(head).or_default() += 1;
            traces(&heads[first..]).all(|(trace, next)| note(&mut self.next, trace, next));
        }
        let mut blocks = Vec::new();
        let mut first = 0;
        while first < starts.len() {
            let end = first
                + if occurrences[&heads[first]] < MIN_OCCURRENCES { 1 } else { self.joined(&heads[first..]) };
            blocks.push(starts[first]..starts.get(end).copied().unwrap_or(names.len()));
            first = end;
        }
        blocks
    }

    /// The position of each call that follows a branch, or that several calls have led to.
    fn starts(&mut self, names: &[u64]) -> Vec<usize> {
        let edges =
            || [APART].into_iter().chain(names.iter().copied()).zip(names.iter().copied().chain([APART]));
        let mut straight = FxHashSet::from_iter(edges());
        for &(from, to) in &straight {
            note(&mut self.next, from, to);
            note(&mut self.previous, to, from);
        }
        straight.retain(|&(from, to)| {
            from != APART && to != APART && self.next[&from].is_some() && self.previous[&to].is_some()
        });
        edges()
            .take(names.len())
            .enumerate()
            .filter(|(_, edge)| !straight.contains(edge))
            .map(|(start, _)| start)
            .collect()
    }

    /// How many of these blocks are one: as many as always follow the first, up to the last that repeats and what only that leads to.
    fn joined(&self, heads: &[u64]) -> usize {
        let certain = 1 + traces(heads)
            .take_while(|(trace, next)| *next != APART && self.next[trace].is_some())
            .count();
        let mut trace = &heads[..certain];
        if let Some(first) = trace.iter().position(|head| count(trace, *head) > MAX_REPEATS) {
            trace = &trace[..first];
        }
        let Some(last) = trace.iter().rposition(|head| count(trace, *head) > 1) else { return 1 };
        last + 1 + trace[last + 1..].iter().take_while(|head| self.previous[head].is_some()).count()
    }
}

/// A name for each run of blocks from the first, with the block that follows it. They end where one block has repeated too often.
fn traces(heads: &[u64]) -> impl Iterator<Item = (u64, u64)> {
    let mut trace = 0;
    let lens = (1..heads.len())
        .take_while(|&len| heads[len - 1] != APART && count(&heads[..len], heads[len - 1]) <= MAX_REPEATS);
    lens.take(MAX_REPEATS * MAX_REPEATS).map(move |len| {
        trace = FxBuildHasher.hash_one((trace, heads[len - 1], len));
        (trace, heads[len])
    })
}

fn count(heads: &[u64], head: u64) -> usize {
    heads.iter().filter(|&&other| other == head).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is a statement.
    fn blocks(calls: &str) -> String {
        let blocks = Branches::default().blocks(&Vec::from_iter(calls.bytes().map(u64::from)));
        Vec::from_iter(blocks.into_iter().map(|block| &calls[block])).join(" ")
    }

    #[test]
    fn blocks_end_where_the_program_branches() {
        assert_eq!(blocks("ababxyabxyababxyxyz"), "ab ab xy ab xy ab ab xy xy z");
    }

    #[test]
    fn a_statement_that_a_block_repeats_does_not_cut_it() {
        let expected = "a a x+y+z a x+y+z a a x+y+z x+y+z a x+y+z";
        assert_eq!(blocks(&expected.replace(' ', "")), expected);
    }

    #[test]
    fn the_iterations_of_a_long_loop_stay_apart() {
        let sentence = "s w w w w w w e";
        assert_eq!(blocks(&sentence.replace(' ', "").repeat(4)), [sentence; 4].join(" "));
    }
}
