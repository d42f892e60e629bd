//! The gradient of a new tape by [dynamic batching](crate::trace::dynamic), which spares tracing a backward pass that will not be met again.

use rustc_hash::FxHashMap;

use super::backward::{pull_each, watch};
use crate::ir::Graph;
use crate::runtime::{Runtime, Trigger};
use crate::tensor::tape_contents::{Contents, Derivative, GradientRule};
use crate::tensor::{Tensor, Traced};
use crate::trace::dynamic::{Dataflow, Operand, Seed, TapeEntry};
use crate::trace::{self, Handle, Kind};

/// A tape with no custom gradient or collective, and the dataflow of its ops.
pub struct TapeFlow<'a> {
    contents: &'a Contents,
    flow: Dataflow,
    /// For each of the tape's arrays.
    values: Vec<usize>,
}

impl TapeFlow<'_> {
    pub fn of(contents: &Contents) -> Option<TapeFlow<'_>> {
        let entry = |position| {
            let op = contents.op(position);
            let Derivative::Of(kind) = op.derivative else { unreachable!("a custom gradient is an effect") };
            TapeEntry { kind, operands: op.operands, results: op.results }
        };
        let (arrays, is_watched) = contents.arrays();
        let (flow, values) = Dataflow::of_tape(arrays, is_watched, (0..contents.len()).map(entry))?;
        Some(TapeFlow { contents, flow, values })
    }

    /// A tape on which each [group](crate::trace::dynamic::Group) is one entry, and the number there of the array `seed`. Its first `count` arrays are this one's.
    pub fn grouped(&self, seed: u32, count: usize) -> Option<(Contents, u32)> {
        let groups = self.flow.groups();
        if groups.is_empty() {
            return None;
        }
        let old = self.contents;
        let watched = (0..old.array_count() as u32).filter(|&number| old.is_watched(number));
        let numbers = FxHashMap::from_iter(watched.map(|number| (self.values[number as usize], number)));
        let number_of =
            |operand: &Option<Operand>| operand.filter(|it| it.is_watched).map(|it| numbers[&it.value]);
        let by_result = FxHashMap::from_iter(
            groups.iter().filter_map(|group| Some((*numbers.get(&group.value)?, group))),
        );
        let mut is_needed = vec![false; old.array_count()];
        is_needed[seed as usize] = true;
        let mut entries = Vec::new();
        for op in (0..old.len()).rev().map(|position| old.op(position)) {
            if !op.results.clone().any(|number| is_needed[number as usize]) {
                continue;
            }
            let group = by_result.get(&op.results.start);
            match group {
                Some(group) => group
                    .operands
                    .iter()
                    .filter_map(|(_, it)| number_of(it))
                    .for_each(|it| is_needed[it as usize] = true),
                None => op.operands.iter().for_each(|&it| is_needed[it as usize] |= old.is_watched(it)),
            }
            entries.push((op, group));
        }

        let mut new = Contents::default();
        let mut renumbered = FxHashMap::default();
        for number in 0..count as u32 {
            renumbered.insert(number, new.push_input(old.operand(number), true));
        }
        for (op, group) in entries.into_iter().rev() {
            let operands: Vec<(Tensor, Option<u32>)> = match group {
                Some(group) => {
                    let operand = |(array, it): &(Handle, _)| match number_of(it) {
                        Some(number) => (old.tensor(number), Some(number)),
                        None => (Tensor::plain(array.clone()), None),
                    };
                    group.operands.iter().map(operand).collect()
                }
                None => op.operands.iter().map(|&number| (old.tensor(number), Some(number))).collect(),
            };
            for (tensor, number) in &operands {
                let known = number.and_then(|number| renumbered.get(&number).copied());
                let number = known.unwrap_or_else(|| new.push_input(tensor.as_argument(), false));
                new.push_operand(number);
            }
            let kind = group.map_or_else(
                || self.kind_of(op.derivative, op.results.start, &operands),
                |group| group.kind.clone(),
            );
            let results = Vec::from_iter(op.results.clone().map(|number| old.tensor(number)));
            renumbered.extend(op.results.zip(new.push_rule(GradientRule::Of(kind), &results)..));
        }
        // If another thread is reading one, the forward pass runs as it was recorded, and gives the same.
        groups.iter().for_each(|group| _ = group.replace(&self.flow));
        Some((new, *renumbered.get(&seed)?))
    }

    /// That of an entry, whose node may have been given other work.
    fn kind_of(
        &self,
        derivative: Derivative,
        result: u32,
        operands: &[(Tensor, Option<u32>)],
    ) -> std::sync::Arc<Kind> {
        let Derivative::Of(kind) = derivative else { unreachable!("a custom gradient is an effect") };
        let own = self.contents.array(result).shared_kind();
        if own.key == kind.key {
            own
        } else {
            Kind::shared(&kind.op, operands.iter().map(|(tensor, _)| tensor.kind()))
        }
    }

    /// The gradients of those of the first `count` arrays that have one, if the tape has run as cells.
    #[track_caller]
    pub fn pull(mut self, seed: u32, gradient: &Tensor, count: usize) -> Option<Vec<(u32, Tensor)>> {
        if !self.flow.is_churning() {
            return None;
        }
        self.flow.find_wanted(&self.values);
        let trigger = Trigger::here("a gradient");
        let evaluate = |arrays: &[Handle]| trace::evaluate_only(arrays.iter(), trigger);
        let seed = Seed {
            value: self.values[seed as usize],
            gradient: gradient.widened().handle().clone(),
            pullback: &pullback,
        };
        // The backward pass of this very tape then says what is wrong, and to which tensors.
        let gradients = self.flow.run(&Runtime::current().ok()?, Some(seed), &evaluate).ok()?;
        let mut gradients = FxHashMap::from_iter(gradients);
        let gradient = |number: u32| {
            let total = Tensor::plain(gradients.remove(&self.values[number as usize])?);
            Some((number, total.cast(self.contents.array(number).kind().ty.dtype)))
        };
        Some((0..count as u32).filter_map(gradient).collect())
    }
}

/// A [`Pullback`](crate::trace::dynamic::Pullback).
fn pullback(graph: &Graph, watched_inputs: &[bool], watched_outputs: &[bool]) -> (Graph, Vec<usize>) {
    let outputs = Vec::from_iter((0..graph.outputs.len()).filter(|&position| watched_outputs[position]));
    let mut types = graph.types_of(graph.inputs());
    types.extend(outputs.iter().map(|&position| &graph[graph.outputs[position]].ty));
    let mut sides = Vec::new();
    let traced = Traced::of("", &types, |parameters| {
        let (inputs, gradients) = parameters.split_at(watched_inputs.len());
        let (tape, inputs) = watch(inputs, watched_inputs);
        let results = Tensor::replay(graph, &Vec::from_iter(&inputs));
        let seeds = outputs.iter().map(|&position| &results[position]).zip(gradients.iter().cloned());
        let watched = Vec::from_iter((0..inputs.len()).filter(|&side| watched_inputs[side]));
        let parts = pull_each(tape, seeds, watched.len());
        let gradients: Vec<Tensor>;
        (sides, gradients) =
            watched.into_iter().zip(parts).filter_map(|(side, part)| Some((side, part?))).unzip();
        gradients
    });
    assert!(traced.captured.is_empty(), "the rules of gradients make no data");
    (traced.into_body(), sides)
}
