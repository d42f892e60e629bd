//! One step for many jobs. Each is a *member* of the batch, and has a row of every input and output that they do not share.

use indexmap::IndexMap;

use super::roll::peak_bytes;
use super::step::Step;
use crate::ir::{Fingerprint, Graph, Op};
use crate::target::{Target, cost};
use crate::transform::batch;
use crate::types::{Axes, DType, Type};

/// A batch that takes as long as this many steps alone spends little on starting its kernels.
const ENOUGH_STEPS: u64 = 8;

/// Which of a step's inputs and run-time scalars differ among the members.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Differences {
    pub inputs: Vec<bool>,
    pub scalars: Vec<bool>,
}

/// A member's step, with the scalars that differ as further inputs.
pub struct MemberStep {
    step: Step,
    is_batched: Vec<bool>,
    /// Each further input is a vector of one dtype, which holds these scalars. The step's own scalar with that number is its position there.
    pub vectors: IndexMap<DType, Vec<usize>>,
}

/// What batching a step gains.
pub struct Estimate {
    /// Which outputs have a row for each member.
    pub has_rows: Vec<bool>,
    /// The most members that a batch may have.
    pub most: usize,
    pub member_ns: u64,
    pub compile_ns: u64,
}

impl MemberStep {
    /// The step is inlined, and has no check.
    pub fn new(solo: &Step, differences: &Differences) -> MemberStep {
        let old = &solo.graph;
        let mut vectors = IndexMap::<DType, Vec<usize>>::new();
        for (_, node) in old.iter() {
            if let Op::Scalar(number, ty) = &node.op
                && differences.scalars[*number]
            {
                vectors.entry(ty.dtype).or_default().push(*number);
            }
        }
        let mut graph = Graph::default();
        let inputs =
            Vec::from_iter(old.inputs().iter().map(|&input| graph.push_input(old[input].ty.clone())));
        let mut further = Vec::new();
        for (&dtype, numbers) in &mut vectors {
            numbers.sort_unstable();
            numbers.dedup();
            further.push(graph.push_input(Type::new(dtype, &[numbers.len()])));
        }
        graph.outputs = graph.push_graph(old, |graph, op| match op {
            Op::Input(number, _) => Some(inputs[*number]),
            Op::Scalar(number, ty) if differences.scalars[*number] => {
                // A position that is data leaves the iterations of a loop alike.
                let position = graph.push(Op::Scalar(*number, Type::scalar(DType::I64)), &[]);
                let vector = further[vectors.get_index_of(&ty.dtype)?];
                let slice = graph.push(Op::DynamicSlice { axis: 0, len: 1 }, &[vector, position]);
                let scalar = graph.push(Op::Reshape([][..].into()), &[slice]);
                Some(graph.push(Op::Broadcast { axes: Axes::default(), shape: ty.shape.clone() }, &[scalar]))
            }
            _ => None,
        });
        let mut is_batched = differences.inputs.clone();
        is_batched.resize(graph.inputs().len(), true);
        let site = solo.graph.iter().rev().find_map(|(id, _)| solo.site(id)).expect("a step has an op");
        let mut step = Step { weights: solo.weights, ..Step::new(graph, false, site) };
        step.donatable[..inputs.len()].copy_from_slice(&solo.donatable);
        MemberStep { step, is_batched, vectors }
    }

    /// `None` if a batch of `capacity` would be past a limit.
    pub fn batched(&self, capacity: usize) -> Option<(Step, Vec<bool>)> {
        let (graph, has_rows) = batch(&self.step.graph, capacity, &self.is_batched).ok()?;
        let site = self.step.graph.iter().find_map(|(id, _)| self.step.site(id))?;
        // The capacity is a bucket already, and must not be taken for a size that varies.
        let weights = Fingerprint::of(&(self.step.weights, capacity));
        Some((
            Step { donatable: self.step.donatable.clone(), weights, ..Step::new(graph, false, site) },
            has_rows,
        ))
    }

    /// For batches of about `count`. `None` if the members are better off alone.
    pub fn estimate(&self, target: &Target, count: usize) -> Option<Estimate> {
        let solo = &self.step.graph;
        // A batch would wait for its slowest member, and might never end on the rows that have none.
        if solo.iter().any(|(_, node)| node.op.may_never_end()) {
            return None;
        }
        let own = solo.inputs().iter().zip(&self.is_batched).filter(|(_, is_batched)| **is_batched);
        let largest_input = own.map(|(&input, _)| solo[input].ty.bytes()).max().unwrap_or(0);
        let fitting = target.max_batch_bytes() / peak_bytes(solo, target).max(largest_input).max(1);
        let most = 1 << fitting.checked_ilog2()?;
        let capacity = count.next_power_of_two().min(most);
        let (batched, has_rows) = self.batched(capacity)?;
        let member_ns = cost::of_graph(target, &batched.graph) / capacity as u64;
        let buffers = (solo.inputs().len() + solo.outputs.len()) as u64;
        let alone_ns =
            cost::of_graph(target, solo) + target.rates.launch_ns + buffers * target.rates.buffer_ns;
        let ops = solo.iter().map(|(_, node)| cost::ops(&node.op)).sum();
        let compile_ns = cost::of_compiling(target, ops);
        // More rows would gain little. Of several batches, one runs while the next is prepared, and one goes once enough jobs have ended.
        let most = most.min(((ENOUGH_STEPS * alone_ns / member_ns.max(1)) as usize).next_power_of_two());
        (most > 1 && member_ns < alone_ns).then_some(Estimate { has_rows, most, member_ns, compile_ns })
    }
}
