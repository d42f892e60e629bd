//! Walks pending nodes once, to hash them as a step and to find what enters and leaves it.
//!
//! Liveness comes from counts of handles. An array with more handles than the step accounts for is held by a
//! tensor or by an op outside the step, so it must be an output. An input without such a handle can be
//! donated.
//!
//! Arrays are numbered as they are met. A step's key holds only those numbers and its ops' keys, so it is the same whether its inputs
//! are nodes of their own or the results of an earlier update.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use rustc_hash::FxHashMap;

use super::node::{Handle, Node, Part, Work};
use super::promise::StepOutputs;
use crate::ir::{Fingerprint, Op};
use crate::types::{Sharding, Site};

pub(super) struct Entry {
    pub node: Arc<Node>,
    /// The number of its first array. The results of a stored tuple have theirs in [`Input`] instead.
    pub first: u32,
    /// Where its operands start in the snapshot's code.
    start: u32,
    /// The handles to a tuple's list that the other entries and this snapshot have.
    list_readers: u32,
    pub is_stored: bool,
    depends_on_input: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Input {
    pub entry: u32,
    /// Which result of a tuple it is.
    pub result: u32,
    pub number: u32,
}

#[derive(Default)]
pub struct Snapshot {
    pub(super) entries: Vec<Entry>,
    /// For each op, its operands' numbers, their count and the four words of its kind's key. This is what is hashed.
    code: Vec<u32>,
    /// For each array, the handles to it that the entries, this snapshot and the queue of collectives have.
    readers: Vec<u32>,
    /// Tells this snapshot's places from those of other threads. Never 0.
    stamp: u64,
    /// The entries of the nodes that another thread's snapshot had reached first.
    contested: FxHashMap<*const Node, usize>,
    /// The inputs that are results of such nodes.
    contested_inputs: FxHashMap<(usize, usize), usize>,
    pub(super) inputs: Vec<Input>,
    /// Handles to the inputs that are results of tuples. Another thread may evaluate their readers, which then let go of them.
    held_results: Vec<Handle>,
    held_lists: Vec<Handle>,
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

impl Snapshot {
    /// `nodes` are in recorded order. Each array that is still in use becomes an output, except that a view stays
    /// pending, to be recomputed at no cost, unless `wanted` asks for it. Quantized weights stay pending even then.
    pub fn of(nodes: impl Iterator<Item = Arc<Node>>, wanted: impl Fn(&Arc<Node>) -> bool) -> Snapshot {
        let mut snapshot = Snapshot::default();
        snapshot.stamp = u64::from(STAMPS.fetch_add(1, Relaxed)) | 1 << 31;
        let expected = nodes.size_hint().1.unwrap_or(0);
        snapshot.entries.reserve(expected + expected / 4);
        snapshot.code.reserve(8 * expected);
        let mut stack = Vec::new();
        for node in nodes {
            snapshot.visit(node, &mut stack);
            while let Some(node) = stack.pop() {
                if snapshot.find(&node).is_none() {
                    snapshot.visit(node, &mut stack);
                }
            }
        }
        snapshot.find_boundary(wanted);
        if Sharding::has_been_made() {
            let shardings =
                Vec::from_iter((0..snapshot.inputs.len()).map(|it| snapshot.input(it).sharding()));
            if shardings.iter().any(Option::is_some) {
                snapshot.shardings = shardings;
            }
        }
        snapshot
    }

    #[inline]
    fn find(&self, node: &Arc<Node>) -> Option<usize> {
        match node.place.load(Relaxed) {
            place if place >> 32 == self.stamp => Some(place as u32 as usize),
            _ if self.contested.is_empty() => None,
            _ => self.contested.get(&Arc::as_ptr(node)).copied(),
        }
    }

    /// Adds a node, or puts it on the stack below an operand that must come first.
    #[inline]
    fn visit(&mut self, node: Arc<Node>, stack: &mut Vec<Arc<Node>>) {
        let state = node.state();
        let Some(work) = state.work() else {
            drop(state);
            // Only an operand has something below it on the stack.
            if !stack.is_empty() {
                self.push_stored(node);
            }
            return;
        };
        for (index, operand) in work.operands().iter().enumerate() {
            match self.find(operand.node()) {
                Some(_) => {}
                None if operand.node().is_settled() => self.push_stored(operand.node().clone()),
                None => {
                    stack.push(node.clone());
                    return stack.extend(work.operands()[index..].iter().rev().map(|it| it.node().clone()));
                }
            }
        }
        let start = self.code.len() as u32;
        let is_collective = node.kind.op.is_collective();
        let depends_on_input = self.describe(&node, work) || is_collective;
        drop(state);

        let index = self.place(&node);
        let first = self.readers.len() as u32;
        match node.kind.results.len() {
            0 => self.readers.push(is_collective.into()),
            results => self.readers.resize(first as usize + results, 0),
        }
        self.check_sites.extend(node.kind.has_checks.then_some(node.site));
        self.collectives.extend(is_collective.then_some(index));
        self.entries.push(Entry { node, first, start, list_readers: 0, is_stored: false, depends_on_input });
    }

    /// Adds an op to the code, and returns whether it depends on an input.
    #[inline]
    fn describe(&mut self, node: &Node, work: &Work) -> bool {
        let start = self.code.len();
        let mut depends_on_input = false;
        for operand in work.operands() {
            let index = self.find(operand.node()).expect("the operands were just added");
            depends_on_input |= self.entries[index].depends_on_input;
            match operand.part() {
                Part::Only => self.describe_array(index, operand, 0),
                Part::Result(result) => self.describe_array(index, operand, result),
                Part::List => self.describe_list(index, operand),
            }
        }
        let [a, b, c, d] = bytemuck::cast(node.kind.key.0);
        self.code.extend_from_slice(&[(self.code.len() - start) as u32, a, b, c, d]);
        self.scalars.extend(work.scalar());
        depends_on_input
    }

    #[inline(always)]
    fn describe_array(&mut self, index: usize, operand: &Handle, result: usize) {
        let inputs_before = self.inputs.len();
        let number = self.number_of(index, operand.node(), result);
        self.code.push(number);
        self.readers[number as usize] += 1;
        if self.inputs.len() > inputs_before && operand.node().counts.is_some() {
            self.held_results.push(operand.clone());
            self.readers[number as usize] += 1;
        }
    }

    fn describe_list(&mut self, index: usize, list: &Handle) {
        let tuple = list.node();
        for result in tuple.kind.first_listed..tuple.kind.results.len() {
            let number = self.number_of(index, tuple, result);
            self.code.push(number);
        }
        self.entries[index].list_readers += 1;
        if self.entries[index].is_stored {
            self.held_lists.push(list.clone());
            self.entries[index].list_readers += 1;
        }
    }

    /// The number of a result of the entry at `index`. A stored one becomes an input when it is first read.
    #[inline(always)]
    fn number_of(&mut self, index: usize, node: &Node, result: usize) -> u32 {
        let entry = &mut self.entries[index];
        if !entry.is_stored {
            return entry.first + result as u32;
        }
        let is_it = |input: &&Input| input.entry as usize == index && input.result as usize == result;
        let new = self.inputs.len();
        let position = match &node.counts {
            // It has no number until it is read.
            None if entry.first != u32::MAX => return entry.first,
            None => {
                entry.first = self.readers.len() as u32;
                new
            }
            Some(_) if node.place.load(Relaxed) >> 32 != self.stamp => {
                *self.contested_inputs.entry((index, result)).or_insert(new)
            }
            Some(counts) if self.inputs.get(counts.results[result].hint()).filter(is_it).is_some() => {
                counts.results[result].hint()
            }
            Some(counts) => {
                counts.results[result].set_hint(new);
                new
            }
        };
        if position < new {
            return self.inputs[position].number;
        }
        let number = self.readers.len() as u32;
        self.readers.push(0);
        self.inputs.push(Input { entry: index as u32, result: result as u32, number });
        number
    }

    fn push_stored(&mut self, node: Arc<Node>) {
        self.place(&node);
        let start = self.code.len() as u32;
        let entry =
            Entry { node, first: u32::MAX, start, list_readers: 0, is_stored: true, depends_on_input: true };
        self.entries.push(entry);
    }

    /// Notes that the node is about to be the next entry.
    #[inline]
    fn place(&mut self, node: &Arc<Node>) -> usize {
        let index = self.entries.len();
        if node.place.compare_exchange(0, self.stamp << 32 | index as u64, Acquire, Relaxed).is_err() {
            self.contested.insert(Arc::as_ptr(node), index);
        }
        index
    }

    /// The numbers of an op's operands.
    pub(super) fn operands_of(&self, index: usize) -> &[u32] {
        let end = self.entries.get(index + 1).map_or(self.code.len(), |next| next.start as usize);
        &self.code[self.entries[index].start as usize..end - TRAILER]
    }

    /// Whether a list outside the step holds the entry's listed results.
    #[inline]
    fn is_list_held(entry: &Entry) -> bool {
        entry.node.counts.as_ref().is_some_and(|counts| counts.lists.load(SeqCst) > entry.list_readers)
    }

    /// Whether a handle outside the step holds an array.
    #[inline]
    fn is_held(&self, entry: &Entry, result: u32, number: u32) -> bool {
        let readers = self.readers[number as usize];
        let Some(counts) = &entry.node.counts else {
            return Arc::strong_count(&entry.node) > readers as usize + 1;
        };
        // A list can give a handle and then be dropped, so it is looked at first.
        (result as usize >= entry.node.kind.first_listed && Snapshot::is_list_held(entry))
            || counts.results[result as usize].handles.load(SeqCst) > readers
    }

    fn find_boundary(&mut self, wanted: impl Fn(&Arc<Node>) -> bool) {
        // What a view reads is in use too, if the view stays pending.
        let mut is_viewed = vec![false; self.readers.len()];
        let mut outputs = Vec::new();
        let mut givers = Vec::new();
        for (index, entry) in self.entries.iter().enumerate().rev().filter(|(_, entry)| !entry.is_stored) {
            let start = outputs.len();
            for result in (0..entry.node.kind.results.len().max(1) as u32).rev() {
                let number = entry.first + result;
                if is_viewed[number as usize] || self.is_held(entry, result, number) {
                    outputs.push(number);
                }
            }
            if outputs.len() == start {
                continue;
            }
            let op = &entry.node.kind.op;
            let is_unwanted_view = op.is_view() && !wanted(&entry.node) && !self.is_only_use_of_result(index);
            if is_unwanted_view || op.dequantizes().is_some() {
                outputs.pop();
                self.operands_of(index).iter().for_each(|&operand| is_viewed[operand as usize] = true);
            } else {
                givers.push((index, start..outputs.len()));
            }
        }
        outputs.reverse();
        let count = outputs.len();
        self.givers =
            givers.into_iter().rev().map(|(index, at)| (index, count - at.end..count - at.start)).collect();
        self.outputs = outputs;

        let is_kept = |&Input { entry, result, number }: &Input| {
            is_viewed[number as usize] || self.is_held(&self.entries[entry as usize], result, number)
        };
        self.kept_inputs =
            (0..).zip(&self.inputs).filter(|(_, input)| is_kept(input)).map(|it| it.0).collect();
    }

    /// Whether the entry reshapes a new value that nothing else reads. It then costs nothing to store in its place.
    fn is_only_use_of_result(&self, index: usize) -> bool {
        let node = &self.entries[index].node;
        if !matches!(node.kind.op, Op::Reshape(_)) {
            return false;
        }
        let number = self.operands_of(index)[0];
        let state = node.state_now();
        let Some([operand]) = state.work().map(Work::operands) else { return false };
        let entry = &self.entries[self.find(operand.node()).expect("it is an entry")];
        !entry.is_stored
            && !entry.node.kind.op.is_view()
            && self.readers[number as usize] == 1
            && entry.list_readers == 0
            && !self.is_held(entry, number - entry.first, number)
    }

    pub fn key(&self) -> Fingerprint {
        let words = [&self.code, &self.outputs, &self.kept_inputs].map(|words| Fingerprint::of_words(words));
        Fingerprint::of(&(words, &self.shardings))
    }

    /// One more handle to the input at this position.
    pub fn input(&self, position: usize) -> Handle {
        let Input { entry, result, .. } = self.inputs[position];
        Handle::to_result(&self.entries[entry as usize].node, result)
    }

    /// The nodes that give outputs.
    pub fn givers(&self) -> impl Iterator<Item = &Arc<Node>> {
        self.givers.iter().map(|(index, _)| &self.entries[*index].node)
    }

    pub fn step_outputs(&self) -> StepOutputs {
        let mut outputs = StepOutputs { nodes: Vec::new(), results: Vec::with_capacity(self.outputs.len()) };
        for (index, positions) in &self.givers {
            let Entry { node, first, .. } = &self.entries[*index];
            outputs.nodes.push((node.clone(), positions.clone()));
            outputs.results.extend(self.outputs[positions.clone()].iter().map(|number| number - first));
        }
        outputs
    }

    pub fn collectives(&self) -> impl Iterator<Item = &Arc<Node>> {
        self.collectives.iter().map(|&collective| &self.entries[collective].node)
    }

    /// The nodes that give outputs and depend on no input, such as random data made before a loop, if there are others too.
    pub fn initial_values(&self) -> Vec<Arc<Node>> {
        let givers = self.givers.iter().map(|(index, _)| &self.entries[*index]);
        let initial: Vec<_> =
            givers.filter(|entry| !entry.depends_on_input).map(|entry| entry.node.clone()).collect();
        if initial.len() < self.givers.len() + self.collectives.len() { initial } else { Vec::new() }
    }
}

/// Readers go before their operands, so each node is freed as it is reached, in one sweep over memory.
impl Drop for Snapshot {
    fn drop(&mut self) {
        for Entry { node, .. } in self.entries.drain(..).rev() {
            if node.place.load(Relaxed) >> 32 == self.stamp {
                node.place.store(0, Release);
            }
        }
    }
}
