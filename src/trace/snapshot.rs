//! Walks pending nodes once, to hash them as a step and to find what enters and leaves it.
//!
//! Liveness comes from reference counts. A node with more references than the step accounts for is held by a
//! tensor or by an op outside the step, so it must be an output. An input without such a reference can be
//! donated.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;

use super::context;
use super::node::{Node, State};
use crate::ir::{EntityRef, Fingerprint, Graph, Id, Op, Operands};
use crate::passes::pipeline::Step;
use crate::types::{Sharding, Site};

struct Entry {
    node: Arc<Node>,
    /// Where the node's description starts in the snapshot's code.
    start: u32,
    /// References to the node from the other entries, and from the queue of collectives.
    readers: u32,
    is_input: bool,
    depends_on_input: bool,
}

#[derive(Default)]
pub struct Snapshot {
    entries: Vec<Entry>,
    /// For each entry, its operands, their number and the four words of its kind's key. This is what is hashed.
    code: Vec<u32>,
    /// Tells this snapshot's places from those of other threads. Never 0.
    stamp: u64,
    /// The places of the nodes that another thread's snapshot had reached first.
    contested: FxHashMap<*const Node, Id>,
    inputs: Vec<Id>,
    outputs: Vec<Id>,
    collectives: Vec<Id>,
    donatable: Vec<bool>,
    /// For each input, or empty if none is sharded.
    pub shardings: Vec<Option<Arc<Sharding>>>,
    pub scalars: Vec<u64>,
    /// The line of each entry that is or holds a check.
    pub check_sites: Vec<(Id, Site)>,
}

static STAMPS: AtomicU32 = AtomicU32::new(0);

impl Snapshot {
    /// `nodes` are in recorded order. Each one that is still in use becomes an output, except that a view stays
    /// pending, to be recomputed at no cost, unless `wanted` asks for it. Quantized weights stay pending even then.
    pub fn of(nodes: impl Iterator<Item = Arc<Node>>, wanted: impl Fn(&Arc<Node>) -> bool) -> Snapshot {
        let mut snapshot = Snapshot::default();
        snapshot.stamp = u64::from(STAMPS.fetch_add(1, Relaxed)) | 1 << 31;
        let expected = nodes.size_hint().1.unwrap_or(0);
        snapshot.entries.reserve(expected + expected / 4);
        snapshot.code.reserve(5 * expected);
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
        if Sharding::has_been_made() && snapshot.inputs().any(|input| input.sharding().is_some()) {
            snapshot.shardings = snapshot.inputs().map(|input| input.sharding()).collect();
        }
        snapshot
    }

    #[inline]
    fn find(&self, node: &Arc<Node>) -> Option<Id> {
        match node.place.load(Relaxed) {
            place if place >> 32 == self.stamp => Some(Id::new(place as u32 as usize)),
            _ if self.contested.is_empty() => None,
            _ => self.contested.get(&Arc::as_ptr(node)).copied(),
        }
    }

    /// Adds a node, or puts it on the stack below an operand that must come first.
    #[inline]
    fn visit(&mut self, node: Arc<Node>, stack: &mut Vec<Arc<Node>>) {
        let state = node.state();
        let State::Pending(work) = &*state else {
            drop(state);
            // Only an operand has something below it on the stack.
            if !stack.is_empty() {
                self.push_input(node);
            }
            return;
        };
        for (index, operand) in work.operands().iter().enumerate() {
            match self.find(operand) {
                Some(_) => {}
                None if operand.is_settled() => self.push_input(operand.clone()),
                None => {
                    stack.push(node.clone());
                    return stack.extend(work.operands()[index..].iter().rev().cloned());
                }
            }
        }
        let (start, is_collective) = (self.code.len() as u32, node.kind.op.is_collective());
        let mut depends_on_input = is_collective;
        for operand in work.operands() {
            let id = self.find(operand).expect("the operands were just added");
            self.code.push(id.index() as u32);
            let operand = &mut self.entries[id.index()];
            operand.readers += 1;
            depends_on_input |= operand.depends_on_input;
        }
        self.end_description(work.operands().len(), node.kind.key);
        self.scalars.extend(work.scalar());
        drop(state);
        let id = self.place(&node);
        if node.kind.has_checks {
            self.check_sites.push((id, node.site));
        }
        self.collectives.extend(is_collective.then_some(id));
        let readers = is_collective.into();
        self.entries.push(Entry { node, start, readers, is_input: false, depends_on_input });
    }

    fn push_input(&mut self, node: Arc<Node>) {
        let (id, start) = (self.place(&node), self.code.len() as u32);
        self.end_description(0, node.kind.type_key);
        self.inputs.push(id);
        self.entries.push(Entry { node, start, readers: 0, is_input: true, depends_on_input: true });
    }

    #[inline]
    fn end_description(&mut self, operands: usize, key: Fingerprint) {
        let [a, b, c, d] = bytemuck::cast(key.0);
        self.code.extend_from_slice(&[operands as u32, a, b, c, d]);
    }

    /// Notes that the node is about to be the next entry.
    #[inline]
    fn place(&mut self, node: &Arc<Node>) -> Id {
        let id = Id::new(self.entries.len());
        if node.place.compare_exchange(0, self.stamp << 32 | id.index() as u64, Relaxed, Relaxed).is_err() {
            self.contested.insert(Arc::as_ptr(node), id);
        }
        id
    }

    fn operands_of(&self, index: usize) -> impl Iterator<Item = Id> {
        let end = self.entries.get(index + 1).map_or(self.code.len(), |next| next.start as usize);
        self.code[self.entries[index].start as usize..end - 5]
            .iter()
            .map(|&operand| Id::new(operand as usize))
    }

    fn find_boundary(&mut self, wanted: impl Fn(&Arc<Node>) -> bool) {
        let mut in_use = vec![false; self.entries.len()];
        for (index, entry) in self.entries.iter().enumerate().rev() {
            in_use[index] |= Arc::strong_count(&entry.node) > entry.readers as usize + 1;
            if !in_use[index] || entry.is_input {
                continue;
            }
            // A tuple is in use only if one of its results is outside the step, and is then computed again for that.
            let op = &entry.node.kind.op;
            let is_unwanted_view = op.is_view() && !wanted(&entry.node) && !self.is_only_use_of_result(index);
            if op.is_tuple() || is_unwanted_view || op.dequantizes().is_some() {
                self.operands_of(index).for_each(|operand| in_use[operand.index()] = true);
            } else {
                self.outputs.push(Id::new(index));
            }
        }
        self.outputs.reverse();
        self.donatable = self.inputs.iter().map(|input| !in_use[input.index()]).collect();
    }

    /// Whether the entry reshapes a new value that nothing else reads. It then costs nothing to store in its place.
    fn is_only_use_of_result(&self, index: usize) -> bool {
        matches!(self.entries[index].node.kind.op, Op::Reshape(_))
            && self.operands_of(index).map(|operand| &self.entries[operand.index()]).all(|operand| {
                !operand.is_input && !operand.node.kind.op.is_view() && Arc::strong_count(&operand.node) == 2
            })
    }

    pub fn key(&self) -> Fingerprint {
        Fingerprint::of(&(Fingerprint::of_words(&self.code), &self.outputs, &self.donatable, &self.shardings))
    }

    pub fn inputs(&self) -> impl Iterator<Item = &Arc<Node>> {
        self.inputs.iter().map(|input| &self.entries[input.index()].node)
    }

    pub fn input(&self, number: usize) -> &Arc<Node> {
        &self.entries[self.inputs[number].index()].node
    }

    pub fn outputs(&self) -> impl Iterator<Item = &Arc<Node>> {
        self.outputs.iter().map(|output| &self.entries[output.index()].node)
    }

    pub fn collectives(&self) -> impl Iterator<Item = &Arc<Node>> {
        self.collectives.iter().map(|collective| &self.entries[collective.index()].node)
    }

    /// The outputs that depend on no input, such as random data made before a loop, if there are others too.
    pub fn initial_values(&self) -> Vec<Arc<Node>> {
        let outputs = self.outputs.iter().map(|output| &self.entries[output.index()]);
        let initial: Vec<_> =
            outputs.filter(|entry| !entry.depends_on_input).map(|entry| entry.node.clone()).collect();
        if initial.len() < self.outputs.len() + self.collectives.len() { initial } else { Vec::new() }
    }

    pub fn to_step(&self) -> Step {
        let mut graph = Graph::default();
        for (index, Entry { node, is_input, .. }) in self.entries.iter().enumerate() {
            if *is_input {
                graph.push_input(node.kind.ty.clone());
            } else {
                let op = node.kind.op_with_scalars_from(graph.scalar_count());
                graph.push(op, &self.operands_of(index).collect::<Operands>());
            }
        }
        graph.outputs.clone_from(&self.outputs);
        let sites = self.entries.iter().map(|entry| entry.node.site).collect();
        Step { graph, donatable: self.donatable.clone(), shardings: self.shardings.clone(), sites }
    }
}

/// Readers go before their operands, so each node is freed as it is reached, in one sweep over memory.
impl Drop for Snapshot {
    fn drop(&mut self) {
        context::with(|context| {
            for Entry { node, .. } in self.entries.drain(..).rev() {
                if node.place.load(Relaxed) >> 32 == self.stamp {
                    node.place.store(0, Relaxed);
                }
                context.recorder.spare.recycle(node);
            }
        });
    }
}
