//! Turns the `for` loops that a step was recorded by into scans. It reorders sums.
//!
//! Each loop that the [outliner](super::outline) finds becomes the [`body`] of a scan. What one loop hands to another, such as a forward
//! pass to its backward pass, becomes one of the [`stacks`], and so do the step's own inputs and outputs, which are then stored that way
//! ([`mod@rebuild`], [`layout`]). The result is measured ([`trials`], [`memory`]), and built again without the loops that are not [chosen](super::choose).
//!
//! A loop whose iterations are independent is a [map](crate::ir::Function::MAP), which hoisting later turns into batched ops.

mod body;
mod layout;
mod memory;
mod rebuild;
mod stacks;
mod trials;

pub(super) use memory::peak_bytes;
use std::cmp::Reverse;
use std::sync::Arc;

pub use layout::Layout;
use rebuild::{Rebuilt, rebuild};
use trials::Measures;

use super::choose::loops::{Reason, Verdict};
use super::choose::{Chooser, Notes, QUICK_OPS};
use super::outline::listing::Listing;
use super::outline::loops::{self, Found, Stretch};
use super::outline::wiring::Loop;
use super::segment::{Slot, Stack};
use super::step::Step;
use crate::ir::Graph;
use crate::target::Target;
use crate::transform::prune;
use crate::types::Sharding;

/// How deeply loops may nest.
const MAX_LEVELS: usize = 4;
/// How often the verdicts on some loops may change those on others.
const MAX_ATTEMPTS: usize = 12;

/// A step with scans for its loops. What it leaves unread needs pruning.
pub struct Rolled {
    /// Its inputs are the step's, and then the stacked ones.
    pub graph: Graph,
    pub layout: Layout,
    /// Some map runs in parts, to bound its memory.
    pub has_parts: bool,
}

/// `None` if no loop is worth rolling.
pub fn roll(step: &Step, target: &Target, notes: &mut Notes) -> Option<Rolled> {
    if step.watches.is_empty() {
        return roll_levels(&step.graph, &step.shardings, target, notes);
    }
    // An alarm reads every row of the stacked outputs singly, which would make their loops seem not to pay.
    let mut silent = step.graph.clone();
    silent.outputs.remove(step.watches.len());
    let mut rolled = roll_levels(&prune(&silent).0, &step.shardings, target, notes)?;
    rolled.layout.add_alarm(&mut rolled.graph, &step.watches);
    Some(rolled)
}

/// Inner loops go first, so that an outer one finds their scans. Those that need stacked storage go last and outermost first,
/// as a tensor can be a row of only one stack.
fn roll_levels(
    step: &Graph,
    shardings: &[Option<Arc<Sharding>>],
    target: &Target,
    notes: &mut Notes,
) -> Option<Rolled> {
    if step.len() < QUICK_OPS {
        return None;
    }
    let chooser = Chooser::new(step, target);
    let mut rolled: Option<Rolled> = None;
    for level in 1..=MAX_LEVELS {
        let graph = rolled.as_ref().map_or(step, |it| &it.graph);
        let listing = Listing::new(graph);
        let found = loops::find(&listing);
        let mut roller = Roller {
            listing: &listing,
            shardings,
            chooser,
            measures: Measures::default(),
            taken: Vec::new(),
            left: Vec::new(),
        };
        let needs_no_storage = found.loops.iter().filter(|it| it.varying_inputs(&listing).is_empty());
        let inner =
            if level < MAX_LEVELS { roller.roll(needs_no_storage.cloned().collect(), false) } else { None };
        let is_last = inner.is_none();
        let next = inner.or_else(|| roller.outermost(found));
        // A loop that is left may yet be rolled as part of a larger one.
        let left = if is_last { roller.left } else { Vec::new() };
        for note in roller.taken.into_iter().chain(left) {
            *notes.entry(note).or_default() += 1;
        }
        rolled = match (rolled, next) {
            (Some(earlier), Some(next)) => Some(Rolled {
                layout: next.layout.after(&earlier.layout),
                has_parts: earlier.has_parts || next.has_parts,
                ..next
            }),
            (earlier, next) => earlier.or(next),
        };
        if is_last {
            break;
        }
    }
    rolled
}

/// Rolls the loops of one level.
struct Roller<'a> {
    listing: &'a Listing<'a>,

    shardings: &'a [Option<Arc<Sharding>>],
    chooser: Chooser<'a>,
    measures: Measures,
    /// Notes on the loops that were rolled, and on the long ones that were not.
    taken: Vec<String>,
    left: Vec<String>,
}

impl Roller<'_> {
    fn name(&self, Stretch { positions, period }: &Stretch) -> String {
        let first = &self.listing.graph[self.listing.statements[positions.start + period]];
        let place = first.origin.map(|origin| format!(" {origin}")).unwrap_or_default();
        format!("the loop of {} × {period} ops{place}", positions.len() / period)
    }

    fn leave(&mut self, stretch: &Stretch, reason: Reason) {
        if stretch.positions.len() >= QUICK_OPS {
            self.left.push(format!("{} was not rolled: {reason}", self.name(stretch)));
        }
    }

    fn outermost(&mut self, Found { mut loops, irregular }: Found) -> Option<Rolled> {
        self.left.clear();
        irregular.iter().for_each(|stretch| self.leave(stretch, Reason::Irregular));
        loops.sort_by_key(|it| Reverse(it.positions().len()));
        self.roll(loops, true)
    }

    /// Of `candidates` that overlap, it takes the first.
    fn roll(&mut self, candidates: Vec<Loop>, may_store: bool) -> Option<Rolled> {
        let mut is_taken = vec![false; self.listing.statements.len()];
        let mut loops = Vec::new();
        for it in candidates {
            if !trials::is_within_limits(self.listing, &it) {
                self.leave(&stretch_of(&it), Reason::PastLimits);
            } else if !is_taken[it.positions()].contains(&true) {
                is_taken[it.positions()].fill(true);
                loops.push(it);
            }
        }
        loops.sort_by_key(|it| it.start);
        for _ in 0..MAX_ATTEMPTS {
            if loops.iter().map(|it| it.positions().len()).sum::<usize>() < QUICK_OPS {
                break;
            }
            let rebuilt = match rebuild(self.listing, &loops, may_store.then_some(self.shardings)) {
                Ok(rebuilt) => rebuilt,
                Err(too_deep) => {
                    self.leave(&stretch_of(&loops.remove(too_deep)), Reason::PastLimits);
                    continue;
                }
            };
            let verdicts = self.verdicts(&loops, &rebuilt);
            if verdicts.iter().all(|it| matches!(it, Verdict::Roll(_))) {
                return Some(self.finish(&loops, &verdicts, rebuilt));
            }
            let is_reversed = rebuilt.is_reversed;
            loops = self.revised(&loops, &verdicts, &is_reversed);
        }
        None
    }

    /// Without a loop that it shares stacks with, another may fail next time.
    fn verdicts(&mut self, loops: &[Loop], rebuilt: &Rebuilt) -> Vec<Verdict> {
        let trials = trials::trials(self.listing, loops, rebuilt, self.chooser, &mut self.measures);
        let mut verdicts = vec![Verdict::Leave(Reason::Short); loops.len()];
        for numbers in trials::groups(rebuilt) {
            let group = Vec::from_iter(numbers.iter().map(|&number| &trials[number]));
            let verdict = self.chooser.verdict(&group);
            for number in numbers {
                verdicts[number] = trials[number].obstacle.map_or(verdict, Verdict::Leave);
            }
        }
        verdicts
    }

    /// The loops to try next.
    fn revised(&mut self, loops: &[Loop], verdicts: &[Verdict], is_reversed: &[bool]) -> Vec<Loop> {
        let mut revised = Vec::new();
        for ((it, &verdict), &is_reversed) in loops.iter().zip(verdicts).zip(is_reversed) {
            match verdict {
                Verdict::Roll(_) => revised.push(it.clone()),
                Verdict::Serialize => revised.push(Loop { is_map: false, ..it.clone() }),
                Verdict::Divide { rows, parts } => revised.extend(it.in_parts(rows, parts, is_reversed)),
                Verdict::Leave(reason) => self.leave(&stretch_of(it), reason),
            }
        }
        revised
    }

    fn finish(&mut self, loops: &[Loop], verdicts: &[Verdict], rebuilt: Rebuilt) -> Rolled {
        for (it, verdict) in loops.iter().zip(verdicts) {
            let Verdict::Roll(estimates) = verdict else { continue };
            let form = match it {
                Loop { is_part: true, .. } => "one part of a map, to bound its memory",
                Loop { is_map: true, .. } => "a map",
                _ => "a scan",
            };
            self.taken.push(format!("{} was rolled as {form}: {estimates}", self.name(&stretch_of(it))));
        }
        let Rebuilt { new, scalars, stacked_inputs, outputs, .. } = rebuilt;
        let (old, graph) = (self.listing.graph, new.graph);
        let stack = |(slot, rows): (Slot, Vec<usize>)| Stack {
            slot,
            ty: graph[graph.inputs()[slot]].ty.clone(),
            rows: rows.into_iter().map(Some).collect(),
        };
        let layout = Layout {
            scalars: (0..old.scalar_count()).chain(scalars).collect(),
            stacked_inputs: (old.inputs().len()..).zip(stacked_inputs).map(stack).collect(),
            outputs,
            output_types: graph.output_types(),
        };

        Rolled { graph, layout, has_parts: loops.iter().any(|it| it.is_part) }
    }
}

fn stretch_of(it: &Loop) -> Stretch {
    Stretch { positions: it.positions(), period: it.period }
}
