//! Turns the `for` loops that a step was recorded by into scans. It reorders sums.
//!
//! Statements that repeat back to back ([`listing`], [`find`]) and are wired alike ([`wiring`]) become the body of a scan
//! ([`body`]). What one loop hands to another, such as a forward pass to its backward pass, becomes a stack ([`stacks`]), and so
//! do the step's own inputs and outputs, which are then stored that way ([`rebuild`]). Loops that do not pay are taken out
//! again ([`judge`]). Hoisting later turns a scan whose iterations are independent into batched ops.

mod body;
mod find;
mod judge;
mod listing;
mod rebuild;
mod stacks;
mod sums;
mod wiring;

use std::cmp::Reverse;
use std::ops::Range;

use indexmap::IndexMap;
use judge::{MIN_STATEMENTS, Objection};
use listing::Listing;
use rebuild::{Rebuilt, rebuild};
use rustc_hash::FxHashMap;
use wiring::Repeat;

use super::segment::{Cut, Slot, Stack};
use crate::ir::{Graph, PerNode};
use crate::target::Target;
use crate::types::{Site, Type};

/// How deeply loops may nest.
const MAX_LEVELS: usize = 4;
/// How often the objections to some loops may lead to objections to others.
const MAX_ATTEMPTS: usize = 8;

/// A step with scans for its loops. What it leaves unread needs pruning.
pub struct Rolled {
    /// Its inputs are the step's, and then the stacked ones.
    pub graph: Graph,
    pub layout: Layout,
    sites: PerNode<Site>,
}

/// Where a rolled graph finds the step's scalars and inputs, and leaves its outputs.
pub struct Layout {
    /// For each run-time scalar, its number in the step.
    scalars: Vec<usize>,
    stacked_inputs: Vec<Stack>,
    /// For each of the step's outputs, the number of the graph's, and its row there if it has one.
    outputs: Vec<(usize, Option<usize>)>,
    output_types: Vec<Type>,
}

/// What became of each loop, and how many like it there were.
pub type Notes = IndexMap<String, usize>;

/// Inner loops go first, so that an outer one finds their scans. Those that need stacked storage go last and outermost first,
/// as a tensor can be a row of only one stack.
pub fn roll(step: &Graph, sites: &PerNode<Site>, target: &Target, notes: &mut Notes) -> Option<Rolled> {
    let mut rolled: Option<Rolled> = None;
    for level in 1..=MAX_LEVELS {
        let (graph, sites) = rolled.as_ref().map_or((step, sites), |it| (&it.graph, &it.sites));
        if graph.len() < MIN_STATEMENTS {
            break;
        }
        let listing = Listing::new(graph);
        let found = find::find(&listing);
        let mut attempt = Attempt { listing: &listing, sites, target, notes: Vec::new() };
        let needs_no_storage = found.repeats.iter().filter(|it| !judge::reads_inputs(&listing, it));
        let inner =
            if level < MAX_LEVELS { attempt.roll(needs_no_storage.cloned().collect(), false) } else { None };
        let is_last = inner.is_none();
        let next = inner.or_else(|| attempt.outermost(found));
        for (stretch, period, objection) in attempt.notes {
            if objection.is_none() || (is_last && stretch.len() >= MIN_STATEMENTS) {
                let (site, count) =
                    (sites[listing.statements[stretch.start + period]], stretch.len() / period);
                let fate = objection.map_or("was rolled".into(), |why| format!("was not rolled: {why}"));
                *notes.entry(format!("the loop of {count} × {period} ops at {site} {fate}")).or_default() +=
                    1;
            }
        }
        rolled = match (rolled, next) {
            (Some(earlier), Some(next)) => {
                Some(Rolled { layout: next.layout.after(&earlier.layout), ..next })
            }
            (earlier, next) => earlier.or(next),
        };
        if is_last {
            break;
        }
    }
    rolled
}

struct Attempt<'a> {
    listing: &'a Listing<'a>,
    sites: &'a PerNode<Site>,
    target: &'a Target,
    /// The positions and the period of each loop, and why it was left.
    notes: Vec<(Range<usize>, usize, Option<Objection>)>,
}

impl Attempt<'_> {
    fn note(&mut self, repeat: &Repeat, objection: Option<Objection>) {
        self.notes.push((repeat.positions(), repeat.period, objection));
    }

    fn outermost(&mut self, find::Found { mut repeats, irregular }: find::Found) -> Option<Rolled> {
        self.notes =
            irregular.into_iter().map(|(at, period)| (at, period, Some(Objection::Irregular))).collect();
        if !self.target.stores_stacks || self.listing.graph.iter().any(|(_, node)| node.op.is_collective()) {
            let stored = repeats.iter().filter(|it| judge::reads_inputs(self.listing, it));
            stored.for_each(|repeat| self.note(repeat, Some(Objection::Collectives)));
            return None;
        }
        repeats.sort_by_key(|repeat| Reverse(repeat.positions().len()));
        self.roll(repeats, true)
    }

    /// Of `candidates` that overlap, it takes the first.
    fn roll(&mut self, candidates: Vec<Repeat>, may_store: bool) -> Option<Rolled> {
        let (mut is_taken, mut repeats) = (vec![false; self.listing.statements.len()], Vec::new());
        for repeat in candidates {
            if let Some(objection) = judge::alone(self.listing, &repeat) {
                self.note(&repeat, Some(objection));
            } else if !is_taken[repeat.positions()].contains(&true) {
                is_taken[repeat.positions()].fill(true);
                repeats.push(repeat);
            }
        }
        repeats.sort_by_key(|repeat| repeat.start);
        for _ in 0..MAX_ATTEMPTS {
            if repeats.iter().map(|it| it.positions().len()).sum::<usize>() < MIN_STATEMENTS {
                break;
            }
            let objections = match rebuild(self.listing, &repeats, may_store) {
                Ok(rebuilt) => match judge::together(self.listing, &repeats, &rebuilt, self.target) {
                    objections if objections.iter().any(Option::is_some) => objections,
                    _ => {
                        repeats.iter().for_each(|repeat| self.note(repeat, None));
                        return Some(self.finish(rebuilt));
                    }
                },
                Err(deep) => {
                    (0..repeats.len()).map(|it| (it == deep).then_some(Objection::PastLimits)).collect()
                }
            };
            let mut objections = objections.into_iter();
            repeats
                .retain(|it| objections.next().flatten().inspect(|&why| self.note(it, Some(why))).is_none());
        }
        None
    }

    fn finish(&self, Rebuilt { new, scalars, stacked_inputs, outputs, .. }: Rebuilt) -> Rolled {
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
        Rolled { graph, layout, sites: new.origins.into_iter().map(|origin| self.sites[origin]).collect() }
    }
}

impl Layout {
    /// `earlier` stacks no input or output.
    fn after(self, earlier: &Layout) -> Layout {
        Layout {
            scalars: self.scalars.iter().map(|&number| earlier.scalars[number]).collect(),
            outputs: earlier.outputs.iter().map(|&(number, _)| self.outputs[number]).collect(),
            ..self
        }
    }

    /// The number of the rolled graph's output that holds the step's with this number.
    pub fn output(&self, number: usize) -> usize {
        self.outputs[number].0
    }

    /// For each of the rolled graph's inputs, given it for the step's.
    pub fn donatable(&self, of_step: &[bool]) -> Vec<bool> {
        let of_stacks =
            self.stacked_inputs.iter().map(|it| it.rows.iter().flatten().all(|&row| of_step[row]));
        of_step.iter().copied().chain(of_stacks).collect()
    }

    /// Makes a cut of the rolled graph one of the step.
    pub fn connect(self, cut: &mut Cut) {
        let own = cut.own_scalars.len();
        let numbers = cut.invocations.iter_mut().flat_map(|it| &mut it.scalars).filter(|it| **it >= own);
        numbers.for_each(|it| *it = own + self.scalars[*it - own]);
        let (given, mut stacks) = (std::mem::take(&mut cut.outputs), FxHashMap::<usize, usize>::default());
        for (number, row) in self.outputs {
            let (slot, ty) = (given[number], &self.output_types[number]);
            let Some(row) = row else {
                cut.outputs.push(slot);
                continue;
            };
            let stack = *stacks.entry(number).or_insert_with(|| {
                cut.stacked_outputs.push(Stack { slot, ty: ty.clone(), rows: vec![None; ty.shape[0]] });
                cut.stacked_outputs.len() - 1
            });
            let own = *cut.stacked_outputs[stack].rows[row].get_or_insert(cut.slots);
            cut.slots = cut.slots.max(own + 1);
            cut.outputs.push(own);
        }
        cut.stacked_inputs = self.stacked_inputs;
    }
}
