//! Decides which loops are rolled, and how many iterations of a map run at once.

use std::fmt;

use super::{Chooser, Cost, QUICK_OPS};
use crate::passes::outline::listing::{Listing, MIN_ITERATIONS};
use crate::passes::outline::wiring::{Loop, Source};

/// A loop, and what came of rolling it.
pub struct Trial<'a> {
    pub of: &'a Loop,
    /// How many ops an iteration has, and how long they take.
    pub ops: usize,
    pub iteration_ns: u64,
    /// With whatever gathers its stacks, and once hoisted.
    pub rolled: Cost,
    /// What one iteration leaves in stacks for other loops, and its largest value.
    pub stacked_bytes: usize,
    pub largest_bytes: usize,
    pub obstacle: Option<Reason>,
}

impl Trial<'_> {
    /// Before anything is measured.
    pub fn new(of: &Loop) -> Trial<'_> {
        let rolled = Cost::default();
        Trial { of, ops: 0, iteration_ns: 0, rolled, stacked_bytes: 0, largest_bytes: 0, obstacle: None }
    }
}

/// Why a loop is not rolled.
#[derive(Clone, Copy)]
pub enum Reason {
    Short,
    Irregular,
    Scattered,
    UnreadRows,
    PastLimits,
    Collectives,
    Memory,
    Dearer(Estimates),
}

#[derive(Clone, Copy)]
pub struct Estimates {
    rolled: Cost,
    /// Inline or as programs, whichever is less.
    unrolled: Cost,
    steps: u64,
}

/// What to do with a group of loops.
#[derive(Clone, Copy)]
pub enum Verdict {
    Roll(Estimates),
    Leave(Reason),
    /// Try again, with the maps in parts. Each map's length is a multiple of `rows`.
    Divide {
        rows: usize,
        parts: usize,
    },
    /// Try again, with the maps as ordinary loops.
    Serialize,
}

impl Chooser<'_> {
    /// The `group` is of loops that share stacks, as the forward pass, the backward pass and the update of an ensemble do.
    pub fn verdict(&self, listing: &Listing, group: &[&Trial]) -> Verdict {
        if group.iter().map(|it| it.of.positions().len()).sum::<usize>() < QUICK_OPS {
            return Verdict::Leave(Reason::Short);
        }
        let estimates = Estimates {
            rolled: group.iter().map(|it| it.rolled).sum(),
            unrolled: group.iter().map(|it| self.unrolled(listing, it)).sum(),
            steps: self.steps,
        };
        // The parts of a map were chosen as a whole, and share their compile.
        let is_part = group.iter().all(|it| it.of.is_part);
        if !is_part && self.total(estimates.rolled) > self.total(estimates.unrolled) {
            return Verdict::Leave(Reason::Dearer(estimates));
        }
        self.against_memory(group).unwrap_or(Verdict::Roll(estimates))
    }

    fn unrolled(&self, listing: &Listing, trial: &Trial) -> Cost {
        let (count, rates) = (trial.of.count as u64, &self.target.rates);
        let leaves = trial.of.sources.iter().zip(trial.of.leaves(listing, 1));
        let carried = leaves.filter(|(source, _)| matches!(source, Source::Carried(_)));
        let boundary_ns = carried.map(|(_, &leaf)| self.handing_over(listing.graph, leaf)).sum();
        let inline = Cost { compile_ns: rates.compile_op_ns * trial.ops as u64 * count, run_ns: 0 };
        let (_, programs) = self.as_programs(trial.ops, count, boundary_ns);
        // Each input that would have been a row is a buffer.
        let buffers_ns = rates.buffer_ns * trial.of.varying_inputs(listing).len() as u64;
        let work = Cost {
            compile_ns: 0,
            run_ns: trial.iteration_ns.saturating_add(buffers_ns).saturating_mul(count),
        };
        work + std::cmp::min_by_key(inline, programs, |&it| self.total(it))
    }

    /// `None` if the maps fit.
    fn against_memory(&self, group: &[&Trial]) -> Option<Verdict> {
        let maps = || group.iter().filter(|it| it.of.is_map);
        let shortest = maps().map(|it| it.of.count).min()?;
        // A chain holds its stacks in any form.
        let has_chain = group.iter().any(|it| !it.of.is_map);
        let stacked = maps().filter(|_| !has_chain).map(|it| it.stacked_bytes.saturating_mul(it.of.count));
        // An op holds its operand and its result.
        let working = maps().map(|it| it.largest_bytes.saturating_mul(2 * it.of.count)).max()?;
        let parts = stacked.fold(working, usize::saturating_add).div_ceil(self.target.max_batch_bytes());
        let width = shortest / parts.max(1);
        match parts {
            0 | 1 => None,
            _ if has_chain => Some(Verdict::Serialize),
            _ if group.iter().all(|it| it.of.is_part) => None,
            _ if width >= MIN_ITERATIONS && maps().all(|it| it.of.count % shortest == 0) => {
                Some(Verdict::Divide { rows: shortest, parts })
            }
            _ => Some(Verdict::Leave(Reason::Memory)),
        }
    }
}

impl fmt::Display for Estimates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Estimates { rolled, unrolled, steps } = self;
        write!(f, "over {steps} steps, the estimate is {rolled} rolled, and {unrolled} otherwise")
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Reason::Dearer(estimates) => return estimates.fmt(f),
            Reason::Short => "it is short",
            Reason::Irregular => {
                "its iterations are not wired alike, or read further back than the one before"
            }
            Reason::Memory => "its iterations would together hold too much memory",
            Reason::Scattered => "it shares many tensors with code that is not rolled",
            Reason::UnreadRows => "it would stack many values, of which few are read",
            Reason::PastLimits => "its stacks or its body would be past the limits on rank, size or nesting",
            Reason::Collectives => {
                "it needs its tensors stored as stacks, which a step with collectives or shards does not do"
            }
        })
    }
}
