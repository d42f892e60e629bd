//! Walks pending nodes once, to hash them as a step and to find what enters and leaves it.
//!
//! Liveness comes from reference counts. An array with more references than the step accounts for is held by a
//! tensor or by an op outside the step, so it must be an output. An input without such a reference can be
//! donated.
//!
//! Arrays are numbered as they are met. A step's key holds only those numbers and its ops' keys, so it is the same whether its inputs
//! are nodes of their own or the results of an earlier update.

use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;

use super::Handle;
use super::cursor::{LogCursor, Releases};
use super::node::{Node, PartId, Reference, Visit};
use super::promise::StepOutputs;
use super::recorder::PendingNode;
use crate::ir::{Fingerprint, Op};
use crate::types::{Sharding, Site};

/// A node that the snapshot has pinned: an op of the step, or a node that gives inputs.
pub(super) struct Entry {
    pub at: Reference,
    /// The numbers of its arrays. For a node that gives inputs, they are in [`Input`] instead.
    pub numbers: Range<u32>,
    /// Where its operands are in the snapshot's code.
    operands: Range<u32>,
    pub is_op: bool,
    is_tuple: bool,
    depends_on_input: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Input {
    pub entry: u32,
    /// Which of the node's arrays it is.
    pub result: u32,
    pub number: u32,
}

#[derive(Default)]
pub struct Snapshot {
    pub(super) entries: Vec<Entry>,
    /// For each op, its operands' numbers, their count and the four words of its kind's key. This is what is hashed.
    code: Vec<u32>,
    /// For each array, the references to it that the step does not account for.
    outside: Vec<u32>,
    stamp: Option<NonZeroU32>,
    /// The entries that are not noted in their nodes, which another thread's snapshot had reached first. A tuple that another thread has
    /// stored only in part may have two: one as an op, for the flag `true`, and one that gives inputs.
    contested: FxHashMap<(PartId, bool), usize>,
    /// The positions of the inputs for which a tuple has no hint, by entry and result.
    unhinted_inputs: FxHashMap<(usize, usize), usize>,
    pub(super) inputs: Vec<Input>,
    /// The number of each output.
    pub(super) outputs: Vec<u32>,
    /// Each entry that gives outputs, with their positions.
    output_nodes: Vec<(usize, Range<usize>)>,
    collectives: Vec<usize>,
    /// The positions of the inputs that something can read after the step.
    pub(super) kept_inputs: Vec<u32>,
    /// For each input, or empty if none is sharded.
    pub shardings: Vec<Option<Arc<Sharding>>>,
    pub scalars: Vec<u64>,
    /// The line of each op that is or holds a check.
    pub check_sites: Vec<Site>,
}

static STAMPS: AtomicU32 = AtomicU32::new(0);

/// What the walk reuses from node to node.
#[derive(Default)]
struct Scratch {
    /// Nodes to visit, each pinned.
    stack: Vec<Reference>,
    /// Those of the node that is being visited.
    operands: Vec<Reference>,
}

impl Snapshot {
    /// `nodes` are in recorded order. Each array that is still in use becomes an output, except that a view stays
    /// pending, to be recomputed at no cost, unless `wanted` asks for it. Quantized weights stay pending even then.
    pub fn of(nodes: &[PendingNode], wanted: impl Fn(Reference) -> bool) -> Snapshot {
        let mut snapshot = Snapshot::default();
        snapshot.stamp = NonZeroU32::new(STAMPS.fetch_add(1, Relaxed) | 1 << 31);
        // Room for a training step, which growing would copy several times. Pages that stay unused cost nothing.
        snapshot.entries.reserve(2 * nodes.len());
        snapshot.code.reserve(24 * nodes.len());
        snapshot.outside.reserve(12 * nodes.len());
        snapshot.inputs.reserve(4 * nodes.len());
        let mut cursor = LogCursor::default();
        let mut scratch = Scratch::default();
        for pending in nodes {
            let Some(node) = pending.pending(&mut cursor) else { continue };
            node.pins += 1;
            scratch.stack.push(pending.at);
            while let Some(at) = scratch.stack.pop() {
                snapshot.visit(at, &mut cursor, &mut scratch);
            }
        }
        snapshot.find_boundary(&mut cursor, wanted);
        snapshot
    }

    #[inline(always)]
    fn own_visit(&self, node: &Node) -> Option<usize> {
        node.visit.filter(|visit| Some(visit.stamp) == self.stamp).map(|visit| visit.entry as usize)
    }

    /// The node's entry as an op, or else as one that gives inputs.
    #[inline(always)]
    fn find(&self, at: Reference, node: &Node, is_op: bool) -> Option<usize> {
        match self.own_visit(node) {
            Some(index) if self.entries[index].is_op == is_op => Some(index),
            _ if self.contested.is_empty() => None,
            _ => self.contested.get(&(at.whole().id(), is_op)).copied(),
        }
    }

    /// The entry that gives an operand, or `None` if that is an op which has yet to be visited.
    #[inline(always)]
    fn entry_for(&mut self, operand: Reference, node: &mut Node) -> Option<usize> {
        // Another thread may have evaluated it since it was visited.
        if let Some(index) = self.find(operand, node, true) {
            return Some(index);
        }
        if node.is_pending(operand.part) {
            return None;
        }
        Some(self.find(operand, node, false).unwrap_or_else(|| self.push_source_of_inputs(operand, node)))
    }

    /// Adds a pinned op, or puts it back on the stack below the operands that must come first.
    #[inline]
    fn visit(&mut self, at: Reference, cursor: &mut LogCursor, Scratch { stack, operands }: &mut Scratch) {
        let node = cursor.node(at);
        if self.find(at, node, true).is_some() {
            node.pins -= 1;
            return;
        }
        operands.clear();
        operands.extend_from_slice(node.operands());
        let start = self.code.len();
        let mut depends_on_input = false;
        for (position, &operand) in operands.iter().enumerate() {
            let node = cursor.node(operand);
            let Some(index) = self.entry_for(operand, node) else {
                self.code.truncate(start);
                stack.push(at);
                return self.push_unvisited(&operands[position..], cursor, stack);
            };
            depends_on_input |= self.entries[index].depends_on_input;
            if operand.part == Reference::LIST {
                self.describe_list(index, node);
            } else {
                let number = self.number_of(index, node, operand.result());
                self.code.push(number);
            }
        }
        for &number in &self.code[start..] {
            self.outside[number as usize] = self.outside[number as usize].saturating_sub(1);
        }
        self.push_op(at, cursor.node(at), start as u32, depends_on_input);
    }

    /// Pins the ops among `operands` that have no entry, and stacks them so that the first is visited next.
    #[cold]
    fn push_unvisited(&self, operands: &[Reference], cursor: &mut LogCursor, stack: &mut Vec<Reference>) {
        for &operand in operands.iter().rev() {
            let node = cursor.node(operand);
            if node.is_pending(operand.part) && self.find(operand, node, true).is_none() {
                node.pins += 1;
                stack.push(operand.whole());
            }
        }
    }

    /// The number of one of a node's arrays. `index` is that of its entry. A stored array becomes an input when it is first read.
    #[inline(always)]
    fn number_of(&mut self, index: usize, node: &mut Node, result: usize) -> u32 {
        let entry = &self.entries[index];
        if !entry.numbers.is_empty() {
            return entry.numbers.start + result as u32;
        }
        if entry.is_tuple {
            return self.input_from_tuple(index, node, result);
        }
        let number = self.push_input(index, 0, node.references);
        self.entries[index].numbers = number..number + 1;
        number
    }

    /// Adds the number of each array in a tuple's list to the code.
    fn describe_list(&mut self, index: usize, node: &mut Node) {
        let listed = node.kind.first_listed..node.kind.results.len();
        let Entry { is_op, numbers, .. } = &self.entries[index];
        if *is_op {
            return self.code.extend(numbers.start + listed.start as u32..numbers.end);
        }
        for result in listed {
            let number = self.input_from_tuple(index, node, result);
            self.code.push(number);
        }
    }

    /// As [`number_of`](Snapshot::number_of), for a stored tuple.
    #[inline(always)]
    fn input_from_tuple(&mut self, index: usize, node: &mut Node, result: usize) -> u32 {
        let has_hints = self.own_visit(node) == Some(index);
        let counts = node.counts.as_mut().expect("it is a tuple");
        let new = self.inputs.len();
        let position = match counts.inputs.get_mut(result).filter(|_| has_hints) {
            Some(hint) => {
                let is_it = |input: &Input| input.entry as usize == index && input.result as usize == result;
                if !self.inputs.get(*hint as usize).is_some_and(is_it) {
                    *hint = new as u32;
                }
                *hint as usize
            }
            None => *self.unhinted_inputs.entry((index, result)).or_insert(new),
        };
        if position < new {
            self.inputs[position].number
        } else {
            self.push_input(index, result, node.references_to(result))
        }
    }

    /// Returns its number.
    #[inline(always)]
    fn push_input(&mut self, index: usize, result: usize, references: u32) -> u32 {
        let number = self.outside.len() as u32;
        self.outside.push(references);
        self.inputs.push(Input { entry: index as u32, result: result as u32, number });
        number
    }

    /// Its operands' numbers are in the code, from `start` on.
    #[inline(always)]
    fn push_op(&mut self, at: Reference, node: &mut Node, start: u32, depends_on_input: bool) {
        let [a, b, c, d] = bytemuck::cast(node.kind.key.0);
        let operands = start..self.code.len() as u32;
        self.code.extend_from_slice(&[operands.len() as u32, a, b, c, d]);
        if let Some(bits) = node.scalar() {
            self.scalars.push(bits);
        }
        if node.kind.has_checks {
            self.check_sites.push(node.origin.site);
        }
        let is_collective = node.kind.op.is_collective();
        if is_collective {
            self.collectives.push(self.entries.len());
        }
        let first = self.outside.len() as u32;
        match &node.counts {
            Some(counts) => {
                let (separate, listed) = counts.results.values().split_at(node.kind.first_listed);
                self.outside.extend_from_slice(separate);
                self.outside.extend(listed.iter().map(|count| count + counts.list));
            }
            // The queue of collectives refers to each until it runs.
            None => self.outside.push(node.references.saturating_sub(is_collective.into())),
        }
        // A tuple that another thread has stored cannot be stored again, so computing it apart would gain nothing.
        let depends_on_input = depends_on_input || is_collective || node.results.is_some();
        let numbers = first..self.outside.len() as u32;
        let entry = Entry { numbers, operands, depends_on_input, ..self.next_entry(at, node, true) };
        self.entries.push(entry);
    }

    /// Pins a stored node, and returns the index of its entry.
    fn push_source_of_inputs(&mut self, at: Reference, node: &mut Node) -> usize {
        node.pins += 1;
        if let Some(counts) = node.counts.as_mut().filter(|counts| !counts.results.has_shrunk()) {
            counts.inputs.resize(counts.results.values().len(), 0);
        }
        let entry = self.next_entry(at, node, false);
        self.entries.push(entry);
        self.entries.len() - 1
    }

    /// Notes that the node is about to be the next entry, and gives that with no numbers yet.
    #[inline(always)]
    fn next_entry(&mut self, at: Reference, node: &mut Node, is_op: bool) -> Entry {
        let at = at.whole();
        match (node.visit, self.stamp) {
            (None, Some(stamp)) => node.visit = Some(Visit { stamp, entry: self.entries.len() as u32 }),
            _ => _ = self.contested.insert((at.id(), is_op), self.entries.len()),
        }
        let is_tuple = node.counts.is_some();
        Entry { at, numbers: 0..0, operands: 0..0, is_op, is_tuple, depends_on_input: true }
    }

    /// The numbers of an op's operands.
    pub(super) fn operands_of(&self, index: usize) -> &[u32] {
        let Range { start, end } = self.entries[index].operands;
        &self.code[start as usize..end as usize]
    }

    /// The numbers of an op's arrays that are in use.
    #[inline]
    fn outputs_of(&self, entry: &Entry) -> impl Iterator<Item = u32> {
        entry.numbers.clone().filter(|&number| self.outside[number as usize] > 0)
    }

    fn find_boundary(&mut self, cursor: &mut LogCursor, wanted: impl Fn(Reference) -> bool) {
        let mut output_nodes = Vec::new();
        for index in (0..self.entries.len()).rev() {
            let entry = &self.entries[index];
            if !entry.is_op || self.outputs_of(entry).next().is_none() {
                continue;
            }
            let op = &cursor.node(entry.at).kind.op;
            let (is_view, is_quantized) = (op.is_view(), op.dequantizes().is_some());
            if is_quantized || (is_view && !wanted(entry.at) && !is_only_use_of_result(entry.at, cursor)) {
                // What a view reads is in use for as long as that is pending.
                for position in entry.operands.clone() {
                    self.outside[self.code[position as usize] as usize] += 1;
                }
            } else {
                output_nodes.push(index);
            }
        }
        let mut outputs = Vec::new();
        for &index in output_nodes.iter().rev() {
            let entry = &self.entries[index];
            let start = outputs.len();
            outputs.reserve(entry.numbers.len());
            outputs.extend(self.outputs_of(entry));
            self.output_nodes.push((index, start..outputs.len()));
        }
        self.outputs = outputs;

        let is_kept = |input: &Input| self.outside[input.number as usize] > 0;
        self.kept_inputs =
            (0..).zip(&self.inputs).filter(|(_, input)| is_kept(input)).map(|it| it.0).collect();
    }

    pub fn key(&self) -> Fingerprint {
        let words = [&self.code, &self.outputs, &self.kept_inputs].map(|words| Fingerprint::of_words(words));
        Fingerprint::of(&(words, &self.shardings))
    }

    /// A handle to the input at this position.
    pub fn input(&self, position: usize) -> Handle {
        self.handles_to_inputs(&[position]).remove(0)
    }

    pub fn handles_to_inputs(&self, positions: &[usize]) -> Vec<Handle> {
        handles_to(positions.iter().map(|&position| {
            let Input { entry, result, .. } = self.inputs[position];
            let Entry { at, is_tuple, .. } = self.entries[entry as usize];
            if is_tuple { Reference { part: result, ..at } } else { at }
        }))
    }

    fn handles_to_entries(&self, indices: impl Iterator<Item = usize>) -> Vec<Handle> {
        handles_to(indices.map(|index| self.entries[index].at))
    }

    /// The nodes that give outputs.
    pub fn output_nodes(&self) -> Vec<Handle> {
        self.handles_to_entries(self.output_nodes.iter().map(|(index, _)| *index))
    }

    /// A handle to each output.
    pub fn output_arrays(&self) -> Vec<Handle> {
        handles_to(self.output_nodes.iter().flat_map(|(index, positions)| {
            let Entry { at, numbers, is_tuple, .. } = &self.entries[*index];
            let array = move |number: &u32| {
                if *is_tuple { Reference { part: number - numbers.start, ..*at } } else { *at }
            };
            self.outputs[positions.clone()].iter().map(array)
        }))
    }

    pub fn step_outputs(&self) -> StepOutputs {
        let mut results = Vec::with_capacity(self.outputs.len());
        for (index, positions) in &self.output_nodes {
            let first = self.entries[*index].numbers.start;
            results.extend(self.outputs[positions.clone()].iter().map(|number| number - first));
        }
        let positions = self.output_nodes.iter().map(|(_, positions)| positions.clone());
        StepOutputs { nodes: self.output_nodes().into_iter().zip(positions).collect(), results }
    }

    pub fn collectives(&self) -> Vec<Handle> {
        if self.collectives.is_empty() {
            Vec::new()
        } else {
            self.handles_to_entries(self.collectives.iter().copied())
        }
    }

    /// The nodes that give outputs and depend on no input, such as random data made before a loop, if there are others too.
    pub fn initial_values(&self) -> Vec<Handle> {
        let output_nodes = self.output_nodes.iter().map(|(index, _)| *index);
        let initial = Vec::from_iter(output_nodes.filter(|&index| !self.entries[index].depends_on_input));
        let has_both = (1..self.output_nodes.len() + self.collectives.len()).contains(&initial.len());
        if has_both { self.handles_to_entries(initial.into_iter()) } else { Vec::new() }
    }
}

/// Their nodes are pinned.
fn handles_to(parts: impl Iterator<Item = Reference>) -> Vec<Handle> {
    let mut cursor = LogCursor::default();
    parts.map(|at| Handle::new(at, cursor.node(at))).collect()
}

/// Whether the node reshapes a new value that nothing else reads. It then costs nothing to store in its place.
fn is_only_use_of_result(at: Reference, cursor: &mut LogCursor) -> bool {
    let node = cursor.node(at);
    let (Op::Reshape(_), &[operand]) = (&node.kind.op, node.operands()) else { return false };
    let maker = cursor.node(operand);
    maker.is_pending(operand.part) && !maker.kind.op.is_view() && maker.references_to(operand.result()) == 1
}

/// Readers go before their operands, so each node is freed as it is reached, in one sweep over memory.
impl Drop for Snapshot {
    fn drop(&mut self) {
        let mut cursor = LogCursor::default();
        let mut releases = Releases::default();
        for entry in self.entries.iter().rev() {
            let node = cursor.node(entry.at);
            if self.own_visit(node).is_some() {
                node.visit = None;
            }
            cursor.unpin(entry.at, &mut releases);
        }
        cursor.finish(releases);
    }
}
