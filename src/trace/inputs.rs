//! Brings a step's inputs to its device.

use std::cmp::Reverse;
use std::sync::Arc;

use super::cursor::LogCursor;
use super::results::{ResultState, SharedStored, Stored};
use super::snapshot::{Input, Snapshot};
use super::stored::Need;
use super::{Handle, stored};
use crate::runtime::{Buffer, Evidence, Inputs, Plan, Runtime, Suspect};
use crate::types::{Result, Sharding};

pub struct Gatherer<'a> {
    pub snapshot: &'a Snapshot,
    pub plan: &'a Arc<Plan>,
    pub runtime: &'a Runtime,
    pub device: usize,
}

impl Gatherer<'_> {
    /// Tells `evidence` of those that may depend on bad data.
    pub fn gather(&self, evidence: &mut Evidence) -> Result<Inputs> {
        let mut inputs = Inputs::new(self.plan.clone(), self.snapshot.inputs.len());
        let mut others = self.take_ready(&mut inputs, evidence);
        others.extend(inputs.take_offers());
        others.sort_unstable();
        others.dedup();
        let mut arrays = Vec::with_capacity(others.len());
        for (position, array) in others.iter().zip(self.snapshot.handles_to_inputs(&others)) {
            arrays.push((*position, stored::settled(&array)?, array));
        }
        if self.plan.mesh.is_none() && !self.runtime.target().is_host {
            self.upload_largest_first(&arrays)?;
        }
        for (position, stored, array) in &arrays {
            inputs.set(*position, self.bring(*position, stored, array)?);
            if let Stored::Device(_, Some(Suspect { verdict, value })) = &*stored.lock() {
                evidence.inherit(*position, verdict, *value);
            }
        }
        Handle::drop_all(arrays.into_iter().map(|(_, _, array)| array).collect());
        Ok(inputs)
    }

    /// Takes the inputs that an earlier step has left where this one needs them, and returns the positions of the others.
    fn take_ready(&self, inputs: &mut Inputs, evidence: &mut Evidence) -> Vec<usize> {
        let Snapshot { entries, inputs: wanted, .. } = self.snapshot;
        if self.plan.mesh.is_some() {
            return (0..wanted.len()).collect();
        }
        let mut cursor = LogCursor::default();
        let mut others = Vec::new();
        let mut positions = 0..;
        for run in wanted.chunk_by(|a, b| a.entry == b.entry) {
            let node = cursor.node(entries[run[0].entry as usize].at);
            let results = node.results.as_ref().expect("an input has been evaluated");
            let is_here = results.place == Some(self.runtime.place(self.device));
            let verdict = results.verdict.as_ref().filter(|verdict| !verdict.is_known_to_be_clean());
            for (&Input { result, .. }, position) in run.iter().zip(&mut positions) {
                let value = match (results.state(result as usize), &results.rows) {
                    (ResultState::Row(row, value), Some(rows))
                        if is_here && inputs.offer_row(position, rows, *row) =>
                    {
                        value
                    }
                    (ResultState::Whole(buffer, value), _) if is_here => {
                        inputs.set(position, buffer.clone());
                        value
                    }
                    _ => {
                        others.push(position);
                        continue;
                    }
                };
                if let Some(verdict) = verdict {
                    evidence.inherit(position, verdict, *value);
                }
            }
        }
        others
    }

    fn bring(&self, position: usize, stored: &SharedStored, array: &Handle) -> Result<Buffer> {
        let Some(mesh) = &self.plan.mesh else {
            let need = match self.plan.rearranges(position) {
                true => Need::Rearranged,
                false if self.plan.has_run() => Need::Recurring,
                false => Need::Plain,
            };
            return stored::to_device(stored, &array.kind().ty, self.runtime, self.device, need);
        };
        let sharding = self.snapshot.shardings.get(position).and_then(Option::as_ref);
        stored::to_mesh(array, self.runtime, mesh, sharding)
    }

    /// A GPU's copies go in order. Only a large one can overlap the step before, and not from behind a small one.
    fn upload_largest_first(&self, inputs: &[(usize, SharedStored, Handle)]) -> Result<()> {
        let mut on_host = Vec::new();
        for (position, stored, array) in inputs {
            if !self.plan.rearranges(*position) && matches!(*stored.lock(), Stored::Host(_)) {
                on_host.push((stored, &array.kind().ty));
            }
        }
        on_host.sort_by_key(|(_, ty)| Reverse(ty.bytes()));
        for (stored, ty) in on_host {
            stored::to_device(stored, ty, self.runtime, self.device, Need::Plain)?;
        }
        Ok(())
    }
}

impl Snapshot {
    /// How a step chooses to spread an output is known only once it has been queued, so this waits for other threads' steps.
    pub fn find_shardings(&mut self) {
        if !Sharding::has_been_made() {
            return;
        }
        let sharding = |position| {
            let array = self.input(position);
            stored::wait_for_launch(&array);
            array.sharding()
        };
        let shardings = Vec::from_iter((0..self.inputs.len()).map(sharding));
        if shardings.iter().any(Option::is_some) {
            self.shardings = shardings;
        }
    }
}
