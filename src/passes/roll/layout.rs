//! How a rolled step's scalars, inputs and outputs stand to those that were recorded.

use indexmap::IndexMap;
use rustc_hash::FxHashMap;

use crate::ir::{Graph, Id, Op};
use crate::passes::alarm::{Watch, push_alarm};
use crate::passes::segment::{Cut, Stack};
use crate::types::Type;

/// Where a rolled graph finds the step's scalars and inputs, and leaves its outputs.
pub struct Layout {
    /// For each run-time scalar, its number in the step.
    pub(super) scalars: Vec<usize>,
    pub(super) stacked_inputs: Vec<Stack>,
    /// For each of the step's outputs, the number of the graph's, and its row there if it has one.
    pub(super) outputs: Vec<(usize, Option<usize>)>,
    pub(super) output_types: Vec<Type>,
}

impl Layout {
    /// `earlier` stacks no input or output.
    pub(super) fn after(self, earlier: &Layout) -> Layout {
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

    /// Gives the rolled `graph` an alarm on the step's first outputs, as the step's next output.
    pub(super) fn add_alarm(&mut self, graph: &mut Graph, watches: &[Watch]) {
        graph.attribute_to(None);
        let mut watched = Vec::new();
        let mut stacks = IndexMap::<Id, Vec<Watch>>::new();
        for (&(number, row), &watch) in self.outputs.iter().zip(watches) {
            let output = graph.outputs[number];
            let unwatched = || vec![Watch::Nothing; graph[output].ty.shape[0]];
            match row {
                Some(row) => stacks.entry(output).or_insert_with(unwatched)[row] = watch,
                None => watched.push((output, watch)),
            }
        }
        for (stack, rows) in stacks {
            let mut start = 0;
            for run in rows.chunk_by(|a, b| a == b) {
                let slice = Op::Slice { axis: 0, start, len: run.len(), stride: 1 };
                watched.push((graph.push(slice, &[stack]), run[0]));
                start += run.len();
            }
        }
        let alarm = push_alarm(graph, &watched);
        self.outputs.insert(watches.len(), (graph.outputs.len(), None));
        self.output_types.push(graph[alarm].ty.clone());
        graph.outputs.push(alarm);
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
