//! Picks out the repeats that are loops: those that run back to back, and are wired as iterations.

use std::ops::Range;

use indexmap::IndexSet;

use super::listing::{Listing, MIN_ITERATIONS};
use super::search;
use super::wiring::Loop;

/// How many multiples of its period are tried on a stretch whose wiring does not repeat with its tokens.
const MAX_MULTIPLES: usize = 32;

/// Statements whose tokens repeat with a period.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Stretch {
    pub positions: Range<usize>,
    pub period: usize,
}

#[derive(Default)]
pub struct Found {
    /// Nested loops overlap.
    pub loops: Vec<Loop>,
    /// Stretches that read alike, but are not wired as a loop.
    pub irregular: Vec<Stretch>,
}

pub fn find(listing: &Listing) -> Found {
    let mut found = Found::default();
    for stretch in stretches(listing) {
        let Range { start, end } = stretch.positions;
        let periods = (1..=MAX_MULTIPLES).map(|multiple| multiple * stretch.period);
        let mut is_regular = false;
        for period in periods.take_while(|period| end - start >= MIN_ITERATIONS * period) {
            let first = start + phase(listing, &stretch.positions, period);
            let loops = Loop::among(listing, first, period, (end - first) / period);
            is_regular = 2 * loops.iter().map(|it| it.positions().len()).sum::<usize>() >= end - start;
            found.loops.extend(loops);
            if is_regular {
                break;
            }
        }
        found.irregular.extend((!is_regular).then_some(stretch));
    }
    found
}

/// Those that are long enough for a loop, the shortest periods first.
fn stretches(listing: &Listing) -> IndexSet<Stretch> {
    let tokens = &listing.tokens;
    let mut stretches = IndexSet::new();
    for repeat in search::find(listing, 0..tokens.len(), &|_| 1) {
        let period = repeat.len;
        let mut end = 0;
        for pair in repeat.starts.windows(2) {
            if pair[0] + period < end || pair[0] + period != pair[1] {
                continue;
            }
            let repeats = |at: &usize| tokens[*at] == tokens[at + period];
            let start = pair[0] - (0..pair[0]).rev().take_while(repeats).count();
            end = pair[1] + (pair[0]..tokens.len() - period).take_while(repeats).count();
            if end - start >= MIN_ITERATIONS * period {
                stretches.insert(Stretch { positions: start..end, period });
            }
        }
    }
    stretches.sort_by_key(|it| (it.period, it.positions.start));
    stretches
}

/// How far into the stretch an iteration starts: where the fewest values pass from one to the next.
fn phase(listing: &Listing, stretch: &Range<usize>, period: usize) -> usize {
    let third = stretch.start + 3 * period;
    let crossing = search::crossing(listing, third..third + period, 2 * period, &|_| 1);
    let loses_an_iteration = |phase: usize| u64::from(phase > stretch.len() % period);
    (0..period).min_by_key(|&it| (crossing[it] + loses_an_iteration(it), crossing[it])).unwrap_or(0)
}
