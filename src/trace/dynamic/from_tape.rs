//! A tape as a dataflow. The tape holds only what has a gradient, so the rest comes from the log: indices, masks, numbers and their checks.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::dataflow::{Dataflow, Operand, Source};
use crate::ir::Op;
use crate::trace::cursor::LogCursor;
use crate::trace::handle::Recipe;
use crate::trace::node::{PartId, Reference};
use crate::trace::{Handle, Kind};

/// Its operands and results go by their numbers among the tape's arrays.
pub struct TapeEntry<'a> {
    pub kind: &'a Kind,
    pub operands: &'a [u32],
    pub results: Range<u32>,
}

#[derive(Default)]
struct Reader {
    flow: Dataflow,
    /// The first value of each node, and of each array from outside.
    known: FxHashMap<PartId, usize>,
    /// Those of the tape's entries, until one may be looked for. Most tapes have no operand that was detached from another entry.
    unlisted: Vec<(PartId, usize)>,
}

impl Dataflow {
    /// Also gives the value of each of the tape's `arrays`. `None` if it must run as it was recorded.
    pub fn of_tape<'a>(
        arrays: &[Handle],
        is_watched: &[bool],
        entries: impl Iterator<Item = TapeEntry<'a>>,
    ) -> Option<(Dataflow, Vec<usize>)> {
        let mut cursor = LogCursor::default();
        let sites = Vec::from_iter(arrays.iter().map(|array| cursor.node(array.at).origin.site));
        drop(cursor);
        let mut handles = Handle::clone_all(arrays.iter()).into_iter();
        let mut reader = Reader { flow: Dataflow::with_capacity(arrays.len()), ..Reader::default() };
        reader.unlisted.reserve(arrays.len());
        let mut values = Vec::with_capacity(arrays.len());
        for TapeEntry { kind, operands, results } in entries {
            for handle in handles.by_ref().take(results.start as usize - values.len()) {
                values.push(if is_watched[values.len()] {
                    reader.push_parameter(handle)
                } else {
                    reader.value_of(handle)
                });
            }
            let operand = |&number: &u32| Operand {
                value: values[number as usize],
                is_watched: is_watched[number as usize],
            };
            let own =
                reader.flow.push_call(kind, sites[results.start as usize], operands.iter().map(operand));
            let node = arrays[results.start as usize].producer().0;
            if results.clone().all(|number| looks_taped(arrays[number as usize].kind())) {
                reader.unlisted.push((node, own.start));
            } else {
                reader.known.insert(node, own.start);
            }
            for (value, handle) in own.zip(handles.by_ref()) {
                reader.flow.values[value].handle = Some(handle);
                reader.flow.values[value].is_watched = is_watched[values.len()];
                values.push(value);
            }
            if kind.is_spread() {
                return None;
            }
        }
        values.extend(handles.map(|handle| reader.push_parameter(handle)));
        let flow = reader.flow;
        let mut outside = flow.values.iter().filter(|value| value.source == Source::Outside);
        let is_sharded = outside.any(|value| value.handle.as_ref().is_some_and(|it| it.sharding().is_some()));
        (!is_sharded).then_some((flow, values))
    }

    /// Finds the pending arrays that more than the tape and its ops refer to. `held` are the values of the tape's arrays.
    pub fn find_wanted(&mut self, held: &[usize]) {
        let mut cursor = LogCursor::default();
        let mut known_references = vec![1; self.values.len()];
        held.iter().for_each(|&value| known_references[value] += 1);
        for (number, call) in self.calls.iter().enumerate().rev() {
            let mut is_pending = false;
            for value in call.results.clone() {
                let Some(handle) = self.values[value].handle.as_ref() else { continue };
                let node = cursor.node(handle.at);
                is_pending |= node.results.is_none();
                if node.results.is_none() && node.references_to(handle.at.result()) > known_references[value]
                {
                    self.wanted.push((Handle::new(handle.at, node), value));
                }
            }
            // A node that has its value has let go of its operands.
            for operand in self.operands(number).iter().filter(|_| is_pending) {
                known_references[operand.value] += 1;
            }
        }
    }
}

impl Reader {
    fn push_parameter(&mut self, handle: Handle) -> usize {
        let value = self.flow.push_outside(handle);
        self.flow.values[value].is_watched = true;
        value
    }

    fn find(&self, array: &Handle) -> Option<usize> {
        let (node, result) = array.producer();
        let made = self.known.get(&node).map(|first| first + result);
        made.or_else(|| self.known.get(&array.id()).copied())
    }

    /// Adds the pending calls that an unwatched array needs, each just before its first use.
    fn value_of(&mut self, array: Handle) -> usize {
        let mut stack: Vec<(Handle, Option<Recipe>)> = vec![(array, None)];
        let mut value = 0;
        while let Some((array, recipe)) = stack.pop() {
            if looks_taped(array.kind()) {
                self.known.extend(self.unlisted.drain(..));
            }
            value = match (self.find(&array), recipe) {
                (Some(value), _) => value,
                (None, Some(recipe)) => self.push_recipe(array, &recipe),
                (None, None) => match array.recipe().filter(|recipe| is_batchable(&recipe.kind)) {
                    Some(recipe) => {
                        let operands =
                            Vec::from_iter(recipe.operands.iter().rev().map(|it| (it.clone(), None)));
                        stack.push((array, Some(recipe)));
                        stack.extend(operands);
                        continue;
                    }
                    None => {
                        self.known.insert(array.id(), self.flow.values.len());
                        self.flow.push_outside(array)
                    }
                },
            };
        }
        value
    }

    /// Its operands are known.
    fn push_recipe(
        &mut self,
        array: Handle,
        Recipe { kind, operands, scalar, origin, .. }: &Recipe,
    ) -> usize {
        let site = &origin.site;
        let operand = |it| Operand { value: self.find(it).expect("it has been added"), is_watched: false };
        let operands = Vec::from_iter(operands.iter().map(operand));
        let first = match scalar {
            Some(bits) => self.flow.push_scalar(kind, *bits, site),
            None => self.flow.push_call(kind, site, operands).start,
        };
        let (node, result) = array.producer();
        self.known.insert(node, first);
        if !kind.has_parts() {
            self.flow.values[first].handle = Some(array);
            return first;
        }
        // A node gets all of its values at once, so any that is in use may be wanted.
        let mut cursor = LogCursor::default();
        let node = cursor.node(array.at);
        for part in 0..kind.results.len() {
            if node.references_to(part) > 0 {
                let at = Reference { part: part as u32, ..array.at };
                self.flow.values[first + part].handle = Some(Handle::new(at, node));
            }
        }
        drop(cursor);
        first + result
    }
}

/// Whether it is like most results of a tape's entries, and unlike the indices and numbers that they read.
fn looks_taped(kind: &Kind) -> bool {
    kind.ty.dtype.is_float() && !matches!(kind.op, Op::Scalar(..) | Op::Constant(..))
}

/// Any other is left to the first step that reads it. Those of quantized weights must see their blocks.
fn is_batchable(kind: &Kind) -> bool {
    !kind.is_bulk() && !kind.is_spread() && kind.op.dequantizes().is_none()
}
