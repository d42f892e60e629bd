//! Brings a step's inputs to its device.

use std::cmp::Reverse;

use super::logs::Logs;
use super::results::{Slot, Stored};
use super::snapshot::{Input, Snapshot};
use super::{Handle, stored};
use crate::runtime::{Buffer, Evidence, Inputs, Plan, Runtime, Suspect};
use crate::types::{Result, Sharding};

pub struct Gatherer<'a> {
    pub snapshot: &'a Snapshot,
    pub plan: &'a Plan,
    pub runtime: &'a Runtime,
    pub device: usize,
}

impl Gatherer<'_> {
    /// Tells `evidence` of those that may depend on bad data.
    pub fn gather(&self, evidence: &mut Evidence) -> Result<Inputs> {
        let mut inputs = Inputs::blank(self.snapshot.inputs.len());
        let others = self.take_ready(&mut inputs, evidence);
        let others =
            Vec::from_iter(others.into_iter().map(|position| (position, self.snapshot.input(position))));
        if self.plan.mesh.is_none() && !self.runtime.target().is_host {
            self.upload_largest_first(&others)?;
        }
        for (position, array) in &others {
            inputs.set(*position, self.bring(*position, array)?);
            if let Some((_, Some(Suspect { verdict, value }))) = stored::on_device(&stored::settled(array)?) {
                evidence.inherit(*position, &verdict, value);
            }
        }
        Ok(inputs)
    }

    /// Takes the inputs that an earlier step has left where this one needs them, and returns the positions of the others.
    fn take_ready(&self, inputs: &mut Inputs, evidence: &mut Evidence) -> Vec<usize> {
        let Snapshot { entries, inputs: wanted, .. } = self.snapshot;
        let Some(first) = wanted.first().filter(|_| self.plan.mesh.is_none()) else {
            return (0..wanted.len()).collect();
        };
        let mut logs = Logs::starting_at(entries[first.entry as usize].at.log);
        let mut others = Vec::new();
        let mut positions = 0..;
        for run in wanted.chunk_by(|a, b| a.entry == b.entry) {
            let node = logs.node(entries[run[0].entry as usize].at);
            let results = node.results.as_ref().expect("an input has been evaluated");
            let rows = results.rows.as_ref().filter(|rows| rows.are_on(self.runtime, self.device));
            let source = rows.map(|rows| inputs.add_source(rows));
            let verdict = results.verdict.as_ref().filter(|verdict| !verdict.is_known_to_be_clean());
            for (&Input { result, .. }, position) in run.iter().zip(&mut positions) {
                let value = match (results.slot(result as usize), source) {
                    (Slot::Row(row, value), Some(source)) => {
                        inputs.set_row(position, source, *row);
                        value
                    }
                    (Slot::Whole(buffer, value), _) if self.runtime.takes_as_it_is(buffer, self.device) => {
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

    fn bring(&self, position: usize, array: &Handle) -> Result<Buffer> {
        let Some(mesh) = &self.plan.mesh else {
            return stored::to_device(array, self.runtime, self.device, self.plan.rearranges(position));
        };
        let sharding = self.snapshot.shardings.get(position).and_then(Option::as_ref);
        stored::to_mesh(array, self.runtime, mesh, sharding)
    }

    /// A GPU's copies go in order. Only a large one can overlap the step before, and not from behind a small one.
    fn upload_largest_first(&self, inputs: &[(usize, Handle)]) -> Result<()> {
        let mut on_host = Vec::new();
        for (position, array) in inputs {
            if !self.plan.rearranges(*position) && matches!(*stored::settled(array)?.lock(), Stored::Host(_))
            {
                on_host.push(array);
            }
        }
        on_host.sort_by_key(|array| Reverse(array.kind().ty.bytes()));
        on_host
            .iter()
            .try_for_each(|array| stored::to_device(array, self.runtime, self.device, false).map(drop))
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
