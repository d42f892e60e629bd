//! Chooses what becomes of each repeat, by the target's [cost model](crate::target::cost), over the times that a step is taken to run.
//!
//! | Form | Compiles | Costs, at each step |
//! |---|---|---|
//! | inline | every occurrence | nothing more |
//! | a [program](programs) of its own | a few occurrences | launches, and the fusions across them |
//! | a [loop](loops) | one occurrence | copies of its rows |
//! | a [map](loops) | one occurrence, batched | the memory of many at once |

pub mod loops;
pub mod programs;

use std::fmt;
use std::iter::Sum;
use std::ops::Add;
use std::time::Duration;

use indexmap::IndexMap;

use crate::ir::{Graph, Id, Op};
use crate::target::{Target, cost};

/// So many ops compile in about a second, which no estimate is good enough to improve on. Fewer are left as they are, and no more
/// than these are joined to save launches.
pub const QUICK_OPS: usize = 256;

/// What was chosen for each repeat and why, and how many like it there were.
pub type Notes = IndexMap<String, usize>;

/// The estimate for one form of a repeat.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub compile_ns: u64,
    /// At each step.
    pub run_ns: u64,
}

impl Add for Cost {
    type Output = Cost;

    fn add(self, other: Cost) -> Cost {
        Cost {
            compile_ns: self.compile_ns.saturating_add(other.compile_ns),
            run_ns: self.run_ns.saturating_add(other.run_ns),
        }
    }
}

impl Sum for Cost {
    fn sum<I: Iterator<Item = Cost>>(parts: I) -> Cost {
        parts.fold(Cost::default(), Add::add)
    }
}

impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [compile, run] = [self.compile_ns, self.run_ns].map(Duration::from_nanos);
        write!(f, "{compile:.1?} to compile and {run:.1?} a step")
    }
}

/// The target, and how often the step is expected to run on it.
#[derive(Clone, Copy)]
pub struct Chooser<'a> {
    pub target: &'a Target,
    pub steps: u64,
}

impl<'a> Chooser<'a> {
    pub fn new(step: &Graph, target: &'a Target) -> Chooser<'a> {
        let step_ns =
            cost::of_graph(target, step).saturating_add(target.rates.recording_ns * step.len() as u64);
        // Longer steps are run fewer times, but for longer in all.
        let steps = target.rates.horizon_steps as f64 / (step_ns.max(1) as f64 / 1e6).sqrt();
        Chooser { target, steps: steps.ceil() as u64 }
    }

    /// Over the whole horizon. Of two forms, the one with less is better.
    pub fn total(&self, cost: Cost) -> u64 {
        cost.run_ns.saturating_mul(self.steps).saturating_add(cost.compile_ns)
    }

    /// What it costs for a value to leave one program and enter another. It takes a pass over memory, where it might have fused.
    pub fn handing_over(&self, graph: &Graph, id: Id) -> u64 {
        let node = &graph[id];
        // An update happens in place, so only the part written costs anything.
        let written = if let Op::DynamicUpdate(_) = node.op { &graph[node.operands[1]] } else { node };
        2 * self.target.rates.buffer_ns + cost::of_pass(self.target, &written.ty).min(1 << 40)
    }

    /// The best number of neighbouring occurrences for one program to hold, and what they then cost beyond their own work. They come in
    /// `runs` of these lengths, `times` times in a step. What is left over of a run goes one at a time.
    fn as_programs(&self, ops: usize, runs: &[usize], times: u64, boundary_ns: u64) -> (usize, Cost) {
        let cost = |batch: usize| {
            let batches: usize = runs.iter().map(|run| run / batch).sum();
            let singles: usize = runs.iter().map(|run| run % batch).sum();
            let of_singles = if singles > 0 { cost::of_compiling(self.target, ops) } else { 0 };
            let launches = times * (batches + singles) as u64;
            Cost {
                compile_ns: cost::of_compiling(self.target, batch * ops) + of_singles,
                run_ns: launches.saturating_mul(self.target.rates.launch_ns + boundary_ns),
            }
        };
        // A power of two divides the counts that people choose.
        let batches = (0..=(QUICK_OPS / ops.max(1)).max(1).ilog2()).map(|power| 1 << power);
        let batch = batches.min_by_key(|&batch| self.total(cost(batch))).unwrap_or(1);
        (batch, cost(batch))
    }
}
