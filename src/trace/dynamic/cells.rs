//! Sorts the runs of the program's [blocks](super::blocks). Each run is an *instance*, and those with the same wiring inside are of one *cell*,
//! such as a tree's inner node.

use std::ops::Range;

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use super::blocks::{APART, Branches};
use super::dataflow::{Dataflow, Operand};
use super::joins::{self, Join, passes_gradient};
use crate::ir::{Fingerprint, Graph, Id};
use crate::transform::expand_macros;
use crate::types::Site;

pub struct Cell {
    pub key: Fingerprint,
    /// The line to report its failed checks at.
    pub site: Site,
    /// These three are of its first instance. A result is watched if a gradient comes back to it.
    calls: Vec<usize>,
    pub operands: Vec<Operand>,
    pub results: Vec<Operand>,
    pub instances: Vec<usize>,
}

impl Cell {
    pub fn graph(&self, flow: &Dataflow) -> Graph {
        let inputs = self.operands.iter().map(|&operand| (operand, flow.ty(operand.value).clone()));
        let push = |graph: &mut Graph, call, operands: &[Id]| {
            graph.push_results(flow.statement(call).op.clone(), operands)
        };
        expand_macros(&flow.graph(&self.calls, inputs, &self.results, push)).0
    }
}

pub enum Work {
    /// Its number.
    Cell(usize),
    /// With its last call.
    Join(Join, usize),
}

pub struct Instance {
    pub work: Work,
    /// Where they are among the values of all.
    operands: Range<usize>,
    results: Range<usize>,
}

pub struct Cells {
    /// By their code: each call's statement and operands, and then the results.
    pub cells: IndexMap<Vec<usize>, Cell, FxBuildHasher>,
    /// In recorded order.
    pub instances: Vec<Instance>,
    values: Vec<usize>,
    /// For each value, the instance that gives it.
    pub makers: Vec<Option<usize>>,
}

impl Cells {
    /// `calls` are those that are needed, and a gradient starts from the value `seed`.
    pub fn of(flow: &Dataflow, calls: &[usize], seed: Option<usize>, branches: &mut Branches) -> Cells {
        let mut is_wanted = vec![false; flow.values.len()];
        flow.wanted.iter().map(|&(_, value)| value).chain(seed).for_each(|value| is_wanted[value] = true);
        let (mut joins, calls) = joins::find(flow, calls, &is_wanted);
        let name =
            |call: &usize| if joins.contains_key(call) { APART } else { flow.statement(*call).name.exact };
        let blocks = branches.blocks(&Vec::from_iter(calls.iter().map(name)));

        let mut makers = vec![None; flow.values.len()];
        // For each value that leaves its instance, whether a gradient comes back.
        let mut exits = Vec::from_iter(is_wanted.iter().map(|&is_wanted| is_wanted.then_some(false)));
        seed.into_iter().for_each(|seed| exits[seed] = Some(true));
        for (instance, block) in blocks.iter().enumerate() {
            for &call in &calls[block.clone()] {
                let mut read = |value: usize, is_watched| {
                    if makers[value] != Some(instance) {
                        *exits[value].get_or_insert(false) |= is_watched && flow.values[value].is_watched;
                    }
                };
                match joins.get(&call) {
                    Some(join) => {
                        join.operands.iter().for_each(|&value| read(value, passes_gradient(flow, call)))
                    }
                    None => flow.operands(call).iter().for_each(|it| read(it.value, it.is_watched)),
                }
                makers[flow.calls[call].results.clone()].fill(Some(instance));
            }
        }

        let mut cells =
            Cells { cells: IndexMap::default(), instances: Vec::new(), values: Vec::new(), makers };
        let mut coder = Coder { places: vec![[0; 2]; flow.values.len()], exits, ..Coder::default() };
        for block in blocks {
            let calls = &calls[block];
            match joins.remove(&calls[0]) {
                Some(join) => {
                    let operands = join.operands.clone();
                    cells.push(Work::Join(join, calls[0]), operands, flow.calls[calls[0]].results.clone());
                }
                None => cells.push_block(flow, calls, &mut coder),
            }
        }
        cells
    }

    pub fn operands(&self, instance: usize) -> &[usize] {
        &self.values[self.instances[instance].operands.clone()]
    }

    pub fn results(&self, instance: usize) -> &[usize] {
        &self.values[self.instances[instance].results.clone()]
    }

    fn push_block(&mut self, flow: &Dataflow, calls: &[usize], coder: &mut Coder) {
        let instance = self.instances.len();
        coder.describe(flow, calls, |value| self.makers[value] == Some(instance));
        let Coder { code, operands, results, .. } = &*coder;
        let cell = self.cells.get_index_of(code).unwrap_or_else(|| {
            let statements = Vec::from_iter(calls.iter().map(|&call| flow.statement(call)));
            let checked = statements.iter().find(|it| it.op.has_checks() && !it.op.functions().is_empty());
            // The code starts with the statements' numbers, which hold only in this step.
            let key = Fingerprint::of(&(
                Vec::from_iter(statements.iter().map(|it| it.key)),
                &code[calls.len() + 1..],
            ));
            let site = checked.unwrap_or(&statements[0]).site;
            let cell = Cell {
                key,
                site,
                calls: calls.to_vec(),
                operands: operands.clone(),
                results: results.clone(),
                instances: Vec::new(),
            };
            self.cells.insert_full(code.clone(), cell).0
        });
        self.cells[cell].instances.push(instance);
        self.push(Work::Cell(cell), operands.iter().map(|it| it.value), results.iter().map(|it| it.value));
    }

    fn push(
        &mut self,
        work: Work,
        operands: impl IntoIterator<Item = usize>,
        results: impl Iterator<Item = usize>,
    ) {
        let start = self.values.len();
        self.values.extend(operands);
        let middle = self.values.len();
        self.values.extend(results);
        self.instances.push(Instance { work, operands: start..middle, results: middle..self.values.len() });
    }
}

/// Describes one instance after another.
#[derive(Default)]
struct Coder {
    code: Vec<usize>,
    operands: Vec<Operand>,
    results: Vec<Operand>,
    /// For each value, detached and watched: its number among those that its instance makes, or else a hint of its number among the operands.
    places: Vec<[usize; 2]>,
    exits: Vec<Option<bool>>,
}

impl Coder {
    fn describe(&mut self, flow: &Dataflow, calls: &[usize], is_own: impl Fn(usize) -> bool) {
        self.code.clear();
        self.operands.clear();
        self.results.clear();
        self.code.push(calls.len());
        self.code.extend(calls.iter().map(|&call| flow.calls[call].statement));
        let mut made = 0..;
        for &call in calls {
            for &operand in flow.operands(call) {
                let is_own = is_own(operand.value);
                let place = &mut self.places[operand.value][usize::from(operand.is_watched)];
                if !is_own && self.operands.get(*place) != Some(&operand) {
                    *place = self.operands.len();
                    self.operands.push(operand);
                }
                self.code.extend([*place, is_own.into(), operand.is_watched.into()]);
            }
            for (value, place) in flow.calls[call].results.clone().zip(made.by_ref()) {
                self.places[value] = [place; 2];
                self.code.push(self.exits[value].map_or(0, |is_watched| 1 + usize::from(is_watched)));
                self.results.extend(self.exits[value].map(|is_watched| Operand { value, is_watched }));
            }
        }
    }
}
