//! Brings a step's inputs to its device.

use std::cmp::Reverse;

use super::node::State;
use super::results::{Slot, Stored};
use super::snapshot::{Input, Snapshot};
use super::stored;
use crate::runtime::{Evidence, Inputs, Plan, Runtime, Suspect};
use crate::types::Result;

pub struct Gatherer<'a> {
    pub snapshot: &'a Snapshot,
    pub plan: &'a Plan,
    pub runtime: &'a Runtime,
    pub device: usize,
}

impl Gatherer<'_> {
    /// Tells `evidence` of those that may depend on bad data.
    pub fn gather(&self, evidence: &mut Evidence) -> Result<Inputs> {
        if self.plan.mesh.is_none() && !self.runtime.target().is_host {
            self.upload_largest_first()?;
        }
        let count = self.snapshot.inputs.len();
        let mut inputs = Inputs::with_capacity(count);
        while inputs.len() < count {
            let before = inputs.len();
            self.push_ready_results(&mut inputs, evidence);
            if inputs.len() == before {
                self.push_any(&mut inputs, evidence)?;
            }
        }
        Ok(inputs)
    }

    /// Under one lock, pushes the next inputs for as long as they are results of one tuple that are where the step needs them.
    fn push_ready_results(&self, inputs: &mut Inputs, evidence: &mut Evidence) {
        let rest = &self.snapshot.inputs[inputs.len()..];
        let node = &self.snapshot.entries[rest[0].entry as usize].node;
        if node.counts.is_none() || self.plan.mesh.is_some() {
            return;
        }
        let State::Tuple(tuple) = &*node.state() else { return };
        let results = &tuple.results;
        let are_rows_ready = results.rows.are_on(self.runtime, self.device);
        let verdict = results.verdict.as_ref().filter(|verdict| !verdict.is_known_to_be_clean());
        for &Input { result, .. } in rest.iter().take_while(|input| input.entry == rest[0].entry) {
            let value = match results.slot(result as usize) {
                Slot::Row(row, value) if are_rows_ready => {
                    inputs.push_row(&results.rows, *row);
                    value
                }
                Slot::Whole(buffer, value) if self.runtime.takes_as_it_is(buffer, self.device) => {
                    inputs.push(buffer.clone());
                    value
                }
                _ => return,
            };
            if let Some(verdict) = verdict {
                evidence.inherit(inputs.len() - 1, verdict, *value);
            }
        }
    }

    fn push_any(&self, inputs: &mut Inputs, evidence: &mut Evidence) -> Result<()> {
        let position = inputs.len();
        let array = &self.snapshot.input(position);
        inputs.push(match &self.plan.mesh {
            Some(mesh) => {
                let sharding = self.snapshot.shardings.get(position).and_then(Option::as_ref);
                stored::to_mesh(array, self.runtime, mesh, sharding)?
            }
            None => stored::to_device(array, self.runtime, self.device, self.plan.rearranges(position))?,
        });
        if let Stored::Device(_, Some(Suspect { verdict, value })) = &*array.stored() {
            evidence.inherit(position, verdict, *value);
        }
        Ok(())
    }

    /// A GPU's copies go in order. Only a large one can overlap the step before, and not from behind a small one.
    fn upload_largest_first(&self) -> Result<()> {
        let mut on_host = Vec::new();
        for (position, input) in self.snapshot.inputs.iter().enumerate() {
            let node = &self.snapshot.entries[input.entry as usize].node;
            if node.counts.is_none()
                && !self.plan.rearranges(position)
                && matches!(*node.state(), State::Single(Stored::Host(_)))
            {
                on_host.push(self.snapshot.input(position));
            }
        }
        on_host.sort_by_key(|array| Reverse(array.kind().ty.bytes()));
        on_host
            .iter()
            .try_for_each(|array| stored::to_device(array, self.runtime, self.device, false).map(drop))
    }
}
