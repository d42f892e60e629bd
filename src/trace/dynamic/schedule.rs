//! Chooses which instances run together, and in what order.
//!
//! An operand that differs among a cell's instances has *lanes*, and comes from a table. Any other, such as a weight, is passed whole, so
//! instances run together only if they share those. They do so in *turns* of one width, and one launch takes as many turns as it can.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

use super::cells::{Cell, Cells};
use super::dataflow::Dataflow;
use super::joins::MAX_SMALL_BYTES;
use super::memory::Memory;
use crate::passes::turns::best_width;
use crate::target::Target;

/// A cell's width is chosen again for a step with this many times the instances.
const GROWTH: usize = 4;

/// How the instances of a cell run together.
pub struct Layout {
    pub has_lanes: Vec<bool>,
    pub width: usize,
}

pub enum Run {
    Alone(usize),
    /// The number of a cell, and the instances of each turn.
    Turns(usize, Vec<Vec<usize>>),
}

pub struct Schedule {
    /// For each cell. `None` if its instances run alone.
    pub layouts: Vec<Option<Layout>>,
    pub runs: Vec<Run>,
}

/// Instances that may run together.
#[derive(Default)]
struct Party {
    /// `None` for one instance alone.
    cell: Option<usize>,
    ready: VecDeque<usize>,
    total_depth: usize,
    count: usize,
}

impl Party {
    /// Those that lie deeper wait, so that more of their instances are ready.
    fn urgency(&self) -> Reverse<usize> {
        Reverse(self.total_depth * 16 / self.count)
    }
}

impl Schedule {
    pub fn of(flow: &Dataflow, cells: &Cells, memory: &mut Memory, target: &Target) -> Schedule {
        let count = cells.instances.len();
        let mut depths = vec![0; count];
        let mut readers = vec![SmallVec::<[usize; 4]>::new(); count];
        let mut awaited = vec![0; count];
        for instance in 0..count {
            for maker in cells.operands(instance).iter().filter_map(|&value| cells.makers[value]) {
                depths[instance] = depths[instance].max(depths[maker] + 1);
                readers[maker].push(instance);
                awaited[instance] += 1;
            }
        }

        let mut parties = Vec::<Party>::new();
        let mut party_of = vec![None; count];
        let mut layouts = Vec::new();
        for (number, cell) in cells.cells.values().enumerate() {
            let chosen = layout(flow, cells, cell, &depths, memory, target);
            let first = parties.len();
            for (&instance, &party) in
                cell.instances.iter().zip(chosen.iter().flat_map(|(_, parties)| parties))
            {
                party_of[instance] = Some(first + party);
                parties.resize_with(parties.len().max(first + party + 1), || Party {
                    cell: Some(number),
                    ..Party::default()
                });
            }
            layouts.push(chosen.map(|(layout, _)| layout));
        }
        let mut own_party = || {
            parties.push(Party::default());
            parties.len() - 1
        };
        let party_of = Vec::from_iter(party_of.into_iter().map(|party| party.unwrap_or_else(&mut own_party)));
        for (instance, &party) in party_of.iter().enumerate() {
            parties[party].total_depth += depths[instance];
            parties[party].count += 1;
            parties[party].ready.extend((awaited[instance] == 0).then_some(instance));
        }

        let ready = parties.iter().enumerate().filter(|(_, party)| !party.ready.is_empty());
        let mut agenda =
            BinaryHeap::from_iter(ready.map(|(number, party)| (party.urgency(), Reverse(number))));
        let mut runs = Vec::new();
        while let Some((_, Reverse(number))) = agenda.pop() {
            let cell = parties[number].cell;
            let width = cell.and_then(|cell| layouts[cell].as_ref()).map_or(1, |layout| layout.width);
            let mut turns = Vec::new();
            while !parties[number].ready.is_empty() {
                let ready = &mut parties[number].ready;
                let turn = Vec::from_iter(ready.drain(..width.min(ready.len())));
                for &reader in turn.iter().flat_map(|&instance| &readers[instance]) {
                    awaited[reader] -= 1;
                    let party = &mut parties[party_of[reader]];
                    if awaited[reader] == 0 {
                        if party.ready.is_empty() && party_of[reader] != number {
                            agenda.push((party.urgency(), Reverse(party_of[reader])));
                        }
                        party.ready.push_back(reader);
                    }
                }
                turns.push(turn);
            }
            runs.push(cell.map_or(Run::Alone(turns[0][0]), |cell| Run::Turns(cell, turns)));
        }
        Schedule { layouts, runs }
    }
}

/// With the number of each instance's party.
fn layout(
    flow: &Dataflow,
    cells: &Cells,
    cell: &Cell,
    depths: &[usize],
    memory: &mut Memory,
    target: &Target,
) -> Option<(Layout, Vec<usize>)> {
    let known = memory.cell(cell.key);
    known.has_lanes.resize(cell.operands.len(), false);
    for (side, has_lanes) in known.has_lanes.iter_mut().enumerate().filter(|(_, has_lanes)| !**has_lanes) {
        let mut values = cell.instances.iter().map(|&instance| cells.operands(instance)[side]);
        let differs = values.clone().any(|value| value != cell.operands[side].value);
        let is_small_data = |value| flow.is_data(value) && flow.ty(value).bytes() <= MAX_SMALL_BYTES;
        *has_lanes = differs
            && (values.clone().any(|value| cells.makers[value].is_some()) || values.all(is_small_data));
    }

    let mut wholes = IndexSet::<SmallVec<[usize; 8]>, FxBuildHasher>::default();
    let mut parties = Vec::new();
    for &instance in &cell.instances {
        let own = cells.operands(instance).iter().zip(&known.has_lanes).filter(|(_, has_lanes)| !**has_lanes);
        parties.push(wholes.insert_full(own.map(|(&value, _)| value).collect()).0);
    }
    if parties.len() >= 2 * wholes.len() && parties.len() >= GROWTH * known.instances {
        let mut waves = FxHashMap::<(usize, usize), usize>::default();
        for (&instance, &party) in cell.instances.iter().zip(&parties) {
            *waves.entry((party, depths[instance])).or_default() += 1;
        }
        known.width =
            best_width(&cell.graph(flow), &known.has_lanes, &Vec::from_iter(waves.into_values()), target);
        known.instances = parties.len();
    }
    Some((Layout { has_lanes: known.has_lanes.clone(), width: known.width? }, parties))
}
