//! Compiles a sharded step. Each segment is partitioned for the shardings that its inputs have, which decides those of its
//! outputs, so the segments compile in the order that they run.

use std::sync::Arc;

use indexmap::IndexMap;
use rustc_hash::FxHashSet;

use super::Shared;
use super::plan::{Compiled, Output, Runnable};
use super::programs::Devices;
use crate::hlo::Partitioning;
use crate::ir::Op;
use crate::passes::segment::{Cut, Segment};
use crate::passes::step::Step;
use crate::types::{Error, Result, Sharding};

impl Shared {
    /// The devices that the step is spread over, if any.
    pub(super) fn mesh_of(&self, step: &Step) -> Result<Option<Arc<[usize]>>> {
        if !self.target.partitions {
            return Ok(None);
        }
        let of_inputs = step.shardings.iter().flatten().map(|sharding| sharding.devices().clone());
        let mut meshes = of_inputs.chain(step.graph.meshes());
        let Some(mesh) = meshes.next() else { return Ok(None) };
        let count = self.backend.device_count();
        let problem = if let Some(other) = meshes.find(|other| *other != mesh) {
            format!(
                "one step has tensors on the devices {mesh:?} and others on {other:?}. Call mark_step() between the work of \
                 two meshes, and before you move a tensor from one to the other"
            )
        } else if step.graph.iter().any(|(_, node)| node.op.is_collective()) {
            "one step has both sharded tensors and a group's collectives. Call mark_step() between them"
                .into()
        } else if mesh.iter().any(|&device| device >= count) {
            format!("a mesh has the devices {mesh:?}, and this runtime has only 0..{count}")
        } else {
            return Ok(Some(mesh));
        };
        Err(Error::Device(problem))
    }

    /// A runnable for each segment and each way in which its inputs are sharded. The invocations are renumbered to match.
    pub(super) fn partitioned_runnables(
        &self,
        cut: &mut Cut,
        step: &Step,
        devices: &Arc<[usize]>,
    ) -> Result<Vec<(Runnable, Option<String>)>> {
        let mut slots = step.shardings.clone();
        slots.resize(cut.slots, None);
        for stack in &cut.stacked_inputs {
            slots[stack.slot] = stack.rows[0].and_then(|row| Some(slots[row].as_ref()?.stacked()));
        }
        let stacked_outputs = FxHashSet::from_iter(cut.stacked_outputs.iter().map(|stack| stack.slot));
        let mut programs = IndexMap::<_, (Arc<Compiled>, Option<String>)>::new();
        let mut segments = Vec::new();
        for invocation in &mut cut.invocations {
            let segment = &cut.segments[invocation.segment];
            let spread = |(slot, &id): (usize, &_)| {
                slots[slot]
                    .clone()
                    .unwrap_or_else(|| Sharding::replicated(segment.graph[id].ty.rank(), devices))
            };
            let inputs = invocation.inputs.iter().map(|input| input.slot).zip(segment.graph.inputs());
            let is_stack =
                Vec::from_iter(invocation.outputs.iter().map(|slot| stacked_outputs.contains(slot)));
            let key = (invocation.segment, Vec::from_iter(inputs.map(spread)), is_stack);
            if !programs.contains_key(&key) {
                let (segment, partitioning) = partitioned(segment, key.1.clone(), &key.2, devices);
                programs.insert(key.clone(), self.with_whole_rows(&segment, partitioning, &key.2)?);
                segments.push(segment);
            }
            let (number, _, (program, _)) = programs.get_full(&key).expect("it was just added");
            for (&slot, output) in invocation.outputs.iter().zip(&program.outputs) {
                slots[slot].clone_from(&output.sharding);
            }
            invocation.segment = number;
        }
        cut.segments = segments;
        Ok(programs.into_values().map(|(program, summary)| (Runnable::Program(program), summary)).collect())
    }

    /// The segment's program. Each device must have its part of every row of a stack, so one that would be split by rows is replicated.
    fn with_whole_rows(
        &self,
        segment: &Segment,
        mut partitioning: Partitioning,
        is_stack: &[bool],
    ) -> Result<(Arc<Compiled>, Option<String>)> {
        loop {
            let (program, summary) = self.program_for(segment, Devices::Partitions(&partitioning))?;
            let mut is_settled = true;
            for (number, Output { ty, sharding, .. }) in program.outputs.iter().enumerate() {
                if is_stack[number] && sharding.as_deref().is_some_and(splits_rows) {
                    partitioning.outputs[number] =
                        Some(Sharding::replicated(ty.rank(), &partitioning.devices));
                    is_settled = false;
                }
            }
            if is_settled {
                return Ok((program, summary));
            }
        }
    }
}

fn splits_rows(stack: &Sharding) -> bool {
    stack.parts()[0] > 1
}

/// An output that overwrites an input must be sharded like it. That suits an update, unless it would gather a result on every device.
fn partitioned(
    segment: &Segment,
    inputs: Vec<Arc<Sharding>>,
    is_stack: &[bool],
    devices: &Arc<[usize]>,
) -> (Segment, Partitioning) {
    let (graph, mut donations) = (segment.graph.clone(), segment.donations.clone());
    let declared =
        |&id: &_| if let Op::Shard(sharding) = &graph[id].op { Some(sharding.clone()) } else { None };
    let mut outputs = Vec::from_iter(graph.outputs.iter().map(declared));
    donations.retain(|&(input, output)| {
        if is_stack[output] && splits_rows(&inputs[input]) {
            return false;
        }
        if outputs[output].is_none() && !inputs[input].is_replicated() {
            outputs[output] = Some(inputs[input].clone());
        }
        outputs[output].as_ref() == Some(&inputs[input])
    });
    (Segment { graph, donations }, Partitioning { devices: devices.clone(), inputs, outputs })
}
