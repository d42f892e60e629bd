//! Checks that stretches which read alike are also wired as the iterations of one loop.

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::listing::{Listing, MIN_ITERATIONS};
use crate::ir::{Id, Op};

/// A value of an iteration.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Local {
    pub statement: usize,
    pub result: usize,
}

/// Where each iteration finds a leaf.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Source {
    Own(Local),
    /// In the iteration before. The first finds it outside the loop.
    Carried(Local),
    /// Outside the loop, and the same for all.
    Shared,
    /// Outside the loop, and another for each.
    Varying,
}

#[derive(Clone)]
pub struct Loop {
    pub start: usize,
    pub period: usize,
    pub count: usize,
    /// For each leaf of an iteration.
    pub sources: Vec<Source>,
    /// Its iterations are independent, and are to run all at once.
    pub is_map: bool,
    /// It is some of the iterations of a longer map.
    pub is_part: bool,
}

impl Loop {
    /// The loops among `count` stretches with the same tokens.
    pub fn among(listing: &Listing, mut start: usize, period: usize, mut count: usize) -> Vec<Loop> {
        let mut loops = Vec::new();
        while count >= MIN_ITERATIONS {
            let mut it = Loop { start, period, count, sources: Vec::new(), is_map: false, is_part: false };
            let [first, second] = [0, 1].map(|iteration| it.leaves(listing, iteration));
            let source = |(first, &second): (&Id, &Id)| match it.locate(listing, second) {
                Some((0, local)) => Source::Carried(local),
                Some((_, local)) => Source::Own(local),
                None if *first == second => Source::Shared,
                None => Source::Varying,
            };
            it.sources = first.iter().zip(second).map(source).collect();
            it.count = (0..count).take_while(|&iteration| it.fits(listing, iteration)).count();
            // Totals do not count.
            it.is_map = !it.sources.iter().any(|source| matches!(source, Source::Carried(_)));
            let is_long = it.count >= MIN_ITERATIONS;
            let done = if is_long { it.count } else { 1 };
            (start, count) = (start + done * period, count - done);
            loops.extend(is_long.then_some(it));
        }
        loops
    }

    fn fits(&self, listing: &Listing, iteration: usize) -> bool {
        let [first, previous, own] =
            [0, iteration.saturating_sub(1), iteration].map(|it| self.leaves(listing, it));
        self.sources.iter().zip(own).enumerate().all(|(number, (&source, &leaf))| {
            match (source, self.locate(listing, leaf)) {
                (Source::Own(local), found) => found == Some((iteration, local)),
                (_, found) if iteration == 0 => found.is_none(),
                (Source::Carried(local), found) => found == Some((iteration - 1, local)),
                (Source::Shared, _) => leaf == first[number],
                // A leaf that comes round again is a sign of a longer period.
                (Source::Varying, found) => {
                    found.is_none() && leaf != first[number] && leaf != previous[number]
                }
            }
        })
    }

    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.count * self.period
    }

    pub fn iteration(&self, number: usize) -> Range<usize> {
        self.start + number * self.period..self.start + (number + 1) * self.period
    }

    pub fn leaves<'a>(&self, listing: &'a Listing, iteration: usize) -> &'a [Id] {
        listing.leaves(self.iteration(iteration))
    }

    /// The leaf with this number, of each iteration in turn.
    pub fn column(&self, listing: &Listing, leaf: usize) -> Vec<Id> {
        (0..self.count).map(|iteration| self.leaves(listing, iteration)[leaf]).collect()
    }

    /// The numbers of the leaves that vary.
    pub fn varying(&self) -> impl Iterator<Item = usize> {
        (0..self.sources.len()).filter(|&leaf| self.sources[leaf] == Source::Varying)
    }

    /// The iteration that gives a value, and which of its values that is.
    pub fn locate(&self, listing: &Listing, id: Id) -> Option<(usize, Local)> {
        let offset = listing.position(id).filter(|it| self.positions().contains(it))? - self.start;
        Some((
            offset / self.period,
            Local { statement: offset % self.period, result: listing.result_number(id) },
        ))
    }

    /// Those of an iteration's varying leaves that are inputs of the step.
    pub fn varying_inputs(&self, listing: &Listing) -> FxHashSet<Id> {
        let leaves = self.leaves(listing, self.count / 2);
        let varying = self.varying().map(|leaf| leaves[leaf]);
        varying.filter(|&leaf| matches!(listing.graph[leaf].op, Op::Input(..))).collect()
    }

    /// A map as `parts` shorter ones, of at most two lengths. Maps that go over the same `rows` are divided at the same ones.
    pub fn in_parts(&self, rows: usize, parts: usize, is_reversed: bool) -> Vec<Loop> {
        let longer = rows % parts;
        let mut lengths = Vec::from_iter((0..parts).map(|part| rows / parts + usize::from(part < longer)));
        if is_reversed {
            lengths.reverse();
        }
        let mut start = self.start;
        let part = |length: usize| {
            let part = Loop { start, count: length * (self.count / rows), is_part: true, ..self.clone() };
            start = part.positions().end;
            part
        };
        lengths.into_iter().map(part).collect()
    }
}
