//! Decides which loops are rolled, and how many iterations of a map run at once.

use std::fmt;

use super::{Chooser, Cost, QUICK_OPS};
use crate::passes::outline::listing::MIN_ITERATIONS;
use crate::passes::outline::wiring::Loop;

/// A loop, and what came of rolling it.
pub struct Trial<'a> {
    pub of: &'a Loop,
    pub iteration: Iteration,
    /// With whatever gathers its stacks, and once hoisted.
    pub rolled: Cost,
    /// How many of the step's inputs one iteration has to itself.
    pub own_inputs: usize,
    /// What one iteration leaves in stacks for other loops.
    pub stacked_bytes: usize,
    pub obstacle: Option<Reason>,
}

#[derive(Clone, Copy, Default)]
pub struct Iteration {
    pub ops: usize,
    pub run_ns: u64,
    /// What it would cost to hand its carries from one program to the next.
    pub carrying_ns: u64,
    /// How many rows it takes and gives.
    pub rows: usize,
    /// How much more the loop holds once it is hoisted, than one iteration does.
    pub batching_bytes: usize,
}

/// Why a loop is not rolled.
#[derive(Clone, Copy)]
pub enum Reason {
    Short,
    Irregular,
    Scattered,
    UnreadRows,
    PastLimits,
    Memory,
    Slower(Estimates),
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
    pub fn verdict(&self, group: &[&Trial]) -> Verdict {
        let estimates = Estimates {
            rolled: group.iter().map(|it| it.rolled).sum(),
            unrolled: group.iter().map(|it| self.unrolled(it)).sum(),
            steps: self.steps,
        };
        // The parts of a map were chosen as a whole, and share their compile.
        if group.iter().all(|it| it.of.is_part) {
            return Verdict::Roll(estimates);
        }
        if group.iter().map(|it| it.of.positions().len()).sum::<usize>() < QUICK_OPS {
            return Verdict::Leave(Reason::Short);
        }
        if self.total(estimates.rolled) > self.total(estimates.unrolled) {
            return Verdict::Leave(Reason::Slower(estimates));
        }
        self.against_memory(group).unwrap_or(Verdict::Roll(estimates))
    }

    /// Inline or as programs, whichever is less. Either way, what would have been a row of a stack may be a buffer.
    fn unrolled(&self, trial: &Trial) -> Cost {
        let Iteration { ops, run_ns, carrying_ns, rows, .. } = trial.iteration;
        let rates = &self.target.rates;
        let count = trial.of.count as u64;
        let running =
            |buffers: usize| run_ns.saturating_add(rates.buffer_ns * buffers as u64).saturating_mul(count);
        let inline =
            Cost { compile_ns: rates.compile_op_ns * ops as u64 * count, run_ns: running(trial.own_inputs) };
        let programs = self.as_programs(ops, &[trial.of.count], 1, carrying_ns).1
            + Cost { compile_ns: 0, run_ns: running(rows) };
        std::cmp::min_by_key(inline, programs, |&it| self.total(it))
    }

    /// `None` if the maps fit.
    fn against_memory(&self, group: &[&Trial]) -> Option<Verdict> {
        let maps = || group.iter().filter(|it| it.of.is_map);
        let shortest = maps().map(|it| it.of.count).min()?;
        // A chain holds its stacks in any form.
        let has_chain = group.iter().any(|it| !it.of.is_map);
        let stacks = maps().filter(|_| !has_chain).map(|it| it.stacked_bytes.saturating_mul(it.of.count));
        let stacked = stacks.fold(0, usize::saturating_add);
        let held = stacked.saturating_add(maps().map(|it| it.iteration.batching_bytes).max()?);
        let most = self.target.max_batch_bytes();
        // Sizes that differ a little should not divide it differently, since its stacks would then be gathered again.
        let parts = held.div_ceil(most).next_power_of_two();
        let is_divisible =
            !has_chain && shortest / parts >= MIN_ITERATIONS && maps().all(|it| it.of.count % shortest == 0);
        match parts {
            1 => None,
            _ if is_divisible => Some(Verdict::Divide { rows: shortest, parts }),
            _ if stacked <= most => Some(Verdict::Serialize),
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
            Reason::Slower(estimates) => return estimates.fmt(f),
            Reason::Short => "it is short",
            Reason::Irregular => {
                "its iterations are not wired alike, or read further back than the one before"
            }
            Reason::Memory => "its iterations would together hold too much memory",
            Reason::Scattered => "it shares many tensors with code that is not rolled",
            Reason::UnreadRows => "it would stack many values, of which few are read",
            Reason::PastLimits => "its stacks or its body would be past the limits on rank, size or nesting",
        })
    }
}
