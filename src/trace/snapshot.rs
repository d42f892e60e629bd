//! Walks pending nodes once, to hash them as a step and to find what enters and leaves it.
//!
//! Liveness comes from reference counts. An array with more references than the step accounts for is held by a
//! tensor or by an op outside the step, so it must be an output. An input without such a reference can be
//! donated.
//!
//! Arrays are numbered as they are met. A step's key holds only those numbers and its ops' keys, so it is the same whether its inputs
//! are nodes of their own or the results of an earlier update.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;

use super::Handle;
use super::logs::{Logs, Releases};
use super::node::{Node, Reference};
use super::promise::StepOutputs;
use super::recorder::Listed;
use crate::ir::{Fingerprint, Op};
use crate::types::{Sharding, Site};

/// A node that the snapshot has pinned.
pub(super) struct Entry {
    pub at: Reference,
    /// The number of its first array. A stored node's arrays have theirs in [`Input`] instead.
    pub first: u32,
    /// How many arrays it gives: none if it is stored.
    pub arrays: u32,
    /// Where its operands start in the snapshot's code.
    start: u32,
    /// The references to a tuple's list from outside the step, and the first result that is in the list.
    list_references: u32,
    first_listed: u32,
    pub is_tuple: bool,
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
    /// Tells this snapshot's places from those of other threads. Never 0.
    stamp: u32,
    /// The entries of the nodes that another thread's snapshot had reached first.
    contested: FxHashMap<Reference, usize>,
    /// The inputs that are results of such nodes.
    contested_inputs: FxHashMap<(usize, usize), usize>,
    pub(super) inputs: Vec<Input>,
    /// The number of each output.
    pub(super) outputs: Vec<u32>,
    /// Each entry that gives outputs, with their positions.
    givers: Vec<(usize, Range<usize>)>,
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

/// How many words follow an op's operands in the code.
const TRAILER: usize = 5;

/// What the walk reuses from node to node.
#[derive(Default)]
struct Scratch {
    /// Nodes to visit, each pinned.
    stack: Vec<Reference>,
    /// Those of the node that is being visited, each with its entry once that is known.
    operands: Vec<(Reference, usize)>,
}

impl Snapshot {
    /// `nodes` are in recorded order. Each array that is still in use becomes an output, except that a view stays
    /// pending, to be recomputed at no cost, unless `wanted` asks for it. Quantized weights stay pending even then.
    pub fn of(nodes: &[Listed], wanted: impl Fn(Reference) -> bool) -> Snapshot {
        let mut snapshot = Snapshot::default();
        let Some(first) = nodes.first() else { return snapshot };
        snapshot.stamp = STAMPS.fetch_add(1, Relaxed) | 1 << 31;
        // Room for a training step, which growing would copy several times. Pages that stay unused cost nothing.
        snapshot.entries.reserve(2 * nodes.len());
        snapshot.code.reserve(24 * nodes.len());
        snapshot.outside.reserve(12 * nodes.len());
        snapshot.inputs.reserve(4 * nodes.len());
        let mut logs = Logs::starting_at(first.at.log);
        let mut scratch = Scratch::default();
        for listed in nodes {
            let Some(node) = listed.pending(&mut logs) else { continue };
            node.pins += 1;
            scratch.stack.push(listed.at);
            while let Some(at) = scratch.stack.pop() {
                snapshot.visit(at, &mut logs, &mut scratch);
            }
        }
        snapshot.find_boundary(&mut logs, wanted);
        snapshot
    }

    #[inline]
    fn find(&self, at: Reference, node: &Node) -> Option<usize> {
        match node.place {
            [stamp, index] if stamp == self.stamp => Some(index as usize),
            _ if self.contested.is_empty() => None,
            _ => self.contested.get(&at.whole()).copied(),
        }
    }

    /// Adds a pinned node, or puts it back on the stack below the operands that must come first.
    #[inline]
    fn visit(&mut self, at: Reference, logs: &mut Logs, Scratch { stack, operands }: &mut Scratch) {
        let node = logs.node(at);
        if self.find(at, node).is_some() {
            node.pins -= 1;
            return;
        }
        if node.work.is_none() {
            self.push_stored(at, node);
            return;
        }
        operands.clear();
        operands.extend(node.operands().iter().map(|&operand| (operand, 0)));
        for position in 0..operands.len() {
            let (operand, entry) = &mut operands[position];
            let node = logs.node(*operand);
            *entry = match self.find(*operand, node) {
                Some(index) => index,
                None if node.is_pending() => {
                    stack.push(at);
                    for &(operand, _) in operands[position..].iter().rev() {
                        let node = logs.node(operand);
                        if node.is_pending() && self.find(operand, node).is_none() {
                            node.pins += 1;
                            stack.push(operand.whole());
                        }
                    }
                    return;
                }
                None => {
                    node.pins += 1;
                    self.push_stored(*operand, node)
                }
            };
        }

        let start = self.code.len() as u32;
        let mut depends_on_input = false;
        for &(operand, index) in operands.iter() {
            depends_on_input |= self.entries[index].depends_on_input;
            self.describe_operand(operand, index, logs);
        }
        self.push_op(at, logs.node(at), start, depends_on_input);
    }

    /// Adds its numbers to the code. `index` is that of its entry.
    #[inline(always)]
    fn describe_operand(&mut self, operand: Reference, index: usize, logs: &mut Logs) {
        let entry = &mut self.entries[index];
        if operand.part != Reference::LIST {
            let number = match entry.arrays {
                0 => self.number_of_input(index, logs.node(operand), operand.result()),
                _ => entry.first + operand.result() as u32,
            };
            self.code.push(number);
            self.outside[number as usize] = self.outside[number as usize].saturating_sub(1);
            return;
        }
        entry.list_references -= 1;
        if entry.arrays > 0 {
            return self.code.extend(entry.first + entry.first_listed..entry.first + entry.arrays);
        }
        let node = logs.node(operand);
        let listed = node.kind.first_listed..node.kind.results.len();
        for result in listed {
            let number = self.number_of_input(index, node, result);
            self.code.push(number);
        }
    }

    /// An array of the stored node whose entry is at `index` becomes an input when it is first read.
    #[inline(always)]
    fn number_of_input(&mut self, index: usize, node: &mut Node, result: usize) -> u32 {
        let new = self.inputs.len();
        let is_it = |input: &Input| input.entry as usize == index && input.result as usize == result;
        let (position, references) = match &mut node.counts {
            None if self.entries[index].first != u32::MAX => return self.entries[index].first,
            None => {
                self.entries[index].first = self.outside.len() as u32;
                (new, node.references)
            }
            Some(counts) if node.place[0] != self.stamp => {
                (*self.contested_inputs.entry((index, result)).or_insert(new), counts.results[result])
            }
            Some(counts) => {
                let hint = &mut counts.inputs[result];
                if !self.inputs.get(*hint as usize).is_some_and(is_it) {
                    *hint = new as u32;
                }
                (*hint as usize, counts.results[result])
            }
        };
        if position < new {
            return self.inputs[position].number;
        }
        let number = self.outside.len() as u32;
        self.outside.push(references);
        self.inputs.push(Input { entry: index as u32, result: result as u32, number });
        number
    }

    /// Its operands' numbers are in the code, from `start` on.
    #[inline(always)]
    fn push_op(&mut self, at: Reference, node: &mut Node, start: u32, depends_on_input: bool) {
        let [a, b, c, d] = bytemuck::cast(node.kind.key.0);
        self.code.extend_from_slice(&[self.code.len() as u32 - start, a, b, c, d]);
        self.scalars.extend(node.scalar());
        self.check_sites.extend(node.kind.has_checks.then_some(node.site));
        let is_collective = node.kind.op.is_collective();
        self.collectives.extend(is_collective.then_some(self.entries.len()));
        let first = self.outside.len() as u32;
        match &node.counts {
            Some(counts) => self.outside.extend_from_slice(&counts.results),
            // The queue of collectives refers to each until it runs.
            None => self.outside.push(node.references.saturating_sub(is_collective.into())),
        }
        let arrays = self.outside.len() as u32 - first;
        let depends_on_input = depends_on_input || is_collective;
        let entry = Entry { first, arrays, start, depends_on_input, ..self.place(at, node) };
        self.entries.push(entry);
    }

    /// Returns the index of its entry.
    fn push_stored(&mut self, at: Reference, node: &mut Node) -> usize {
        if let Some(counts) = &mut node.counts {
            counts.inputs.resize(counts.results.len(), 0);
        }
        let entry = self.place(at, node);
        self.entries.push(entry);
        self.entries.len() - 1
    }

    /// Notes that the node is about to be the next entry, and gives the one that it has if it is stored.
    #[inline(always)]
    fn place(&mut self, at: Reference, node: &mut Node) -> Entry {
        let at = at.whole();
        if node.place[0] == 0 {
            node.place = [self.stamp, self.entries.len() as u32];
        } else {
            self.contested.insert(at, self.entries.len());
        }
        let (list_references, first_listed) =
            node.counts.as_ref().map_or((0, 0), |counts| (counts.list, node.kind.first_listed as u32));
        Entry {
            at,
            first: u32::MAX,
            arrays: 0,
            start: self.code.len() as u32,
            list_references,
            first_listed,
            is_tuple: node.counts.is_some(),
            depends_on_input: true,
        }
    }

    /// The numbers of an op's operands.
    pub(super) fn operands_of(&self, index: usize) -> &[u32] {
        &self.code[self.operand_places(index)]
    }

    fn operand_places(&self, index: usize) -> Range<usize> {
        let end = self.entries.get(index + 1).map_or(self.code.len(), |next| next.start as usize);
        self.entries[index].start as usize..end - TRAILER
    }

    #[inline]
    fn is_in_use(&self, entry: &Entry, result: u32, number: u32) -> bool {
        self.outside[number as usize] > 0 || (entry.list_references > 0 && result >= entry.first_listed)
    }

    fn find_boundary(&mut self, logs: &mut Logs, wanted: impl Fn(Reference) -> bool) {
        let mut givers = Vec::new();
        for index in (0..self.entries.len()).rev() {
            let entry = &self.entries[index];
            if !(0..entry.arrays).any(|result| self.is_in_use(entry, result, entry.first + result)) {
                continue;
            }
            let op = &logs.node(entry.at).kind.op;
            let (is_view, is_quantized) = (op.is_view(), op.dequantizes().is_some());
            if is_quantized || (is_view && !wanted(entry.at) && !is_only_use_of_result(entry.at, logs)) {
                // What a view reads is in use for as long as that is pending.
                for place in self.operand_places(index) {
                    self.outside[self.code[place] as usize] += 1;
                }
            } else {
                givers.push(index);
            }
        }
        let mut outputs = Vec::new();
        for &index in givers.iter().rev() {
            let entry = &self.entries[index];
            let start = outputs.len();
            let numbers = entry.first..entry.first + entry.arrays;
            outputs.reserve(numbers.len());
            outputs.extend(numbers.filter(|&number| self.is_in_use(entry, number - entry.first, number)));
            self.givers.push((index, start..outputs.len()));
        }
        self.outputs = outputs;

        let is_kept =
            |input: &Input| self.is_in_use(&self.entries[input.entry as usize], input.result, input.number);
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
    pub fn givers(&self) -> Vec<Handle> {
        self.handles_to_entries(self.givers.iter().map(|(index, _)| *index))
    }

    pub fn step_outputs(&self) -> StepOutputs {
        let mut results = Vec::with_capacity(self.outputs.len());
        for (index, positions) in &self.givers {
            let first = self.entries[*index].first;
            results.extend(self.outputs[positions.clone()].iter().map(|number| number - first));
        }
        let positions = self.givers.iter().map(|(_, positions)| positions.clone());
        StepOutputs { nodes: self.givers().into_iter().zip(positions).collect(), results }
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
        let givers = self.givers.iter().map(|(index, _)| *index);
        let initial = Vec::from_iter(givers.filter(|&index| !self.entries[index].depends_on_input));
        let has_both = (1..self.givers.len() + self.collectives.len()).contains(&initial.len());
        if has_both { self.handles_to_entries(initial.into_iter()) } else { Vec::new() }
    }
}

/// Their nodes are pinned.
fn handles_to(parts: impl Iterator<Item = Reference>) -> Vec<Handle> {
    let mut parts = parts.peekable();
    let Some(first) = parts.peek() else { return Vec::new() };
    let mut logs = Logs::starting_at(first.log);
    parts.map(|at| Handle::new(at, logs.node(at))).collect()
}

/// Whether the node reshapes a new value that nothing else reads. It then costs nothing to store in its place.
fn is_only_use_of_result(at: Reference, logs: &mut Logs) -> bool {
    let node = logs.node(at);
    let (Op::Reshape(_), &[operand]) = (&node.kind.op, node.operands()) else { return false };
    let maker = logs.node(operand);
    maker.is_pending() && !maker.kind.op.is_view() && maker.references_to(operand.result()) == 1
}

/// Readers go before their operands, so each node is freed as it is reached, in one sweep over memory.
impl Drop for Snapshot {
    fn drop(&mut self) {
        let Some(last) = self.entries.last() else { return };
        let mut logs = Logs::starting_at(last.at.log);
        let mut releases = Releases::default();
        for entry in self.entries.iter().rev() {
            let place = &mut logs.node(entry.at).place;
            if place[0] == self.stamp {
                *place = [0; 2];
            }
            logs.unpin(entry.at, &mut releases);
        }
        logs.finish(releases);
    }
}
