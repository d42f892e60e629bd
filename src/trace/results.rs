//! Where the arrays of an evaluated node are.

use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::{SmallVec, smallvec};

use super::progress::Progress;
use crate::backend::Producer;
use crate::ir::Id;
use crate::runtime::{Buffer, Output, Outputs, Place, RowOf, Rows, Suspect, Verdict};
use crate::types::{Error, Literal};

/// An array that is kept on its own.
pub enum Stored {
    Host(Arc<Literal>),
    /// Host data that is produced only if something needs it.
    Deferred(Arc<Producer>),
    /// Where it was computed, and then each other device that has needed it. It is a suspect if it may depend on bad data.
    Device(SmallVec<[Buffer; 2]>, Option<Suspect>),
    Failed(Arc<Error>),
}

/// It has a lock of its own, since that is held while data is uploaded. No log's lock may be held while it is taken.
pub type SharedStored = Arc<Mutex<Stored>>;

impl Stored {
    /// The one in which it was computed.
    pub fn buffer(&self) -> Option<&Buffer> {
        if let Stored::Device(copies, _) = self { copies.first() } else { None }
    }
}

/// An update may have a hundred thousand results, so all that they share is held once.
pub struct Results {
    slots: SmallVec<[Slot; 1]>,
    /// How many slots are pending.
    pending: usize,
    /// Of the step that has taken the node on, until it has been queued.
    progress: Option<Arc<Progress>>,
    /// Only if one of the slots has been a row.
    pub rows: Option<Rows>,
    pub verdict: Option<Arc<Verdict>>,
    /// Where that step left them.
    pub place: Option<Place>,
}

#[derive(Clone)]
pub enum Slot {
    /// The step did not store it, as only its own ops read it. Another thread may be about to compute one of those too.
    Pending,
    /// It will be the step's output with this number.
    Running(u32),
    /// With what the verdict calls it.
    Row(RowOf, Id),
    Whole(Buffer, Id),
    /// It is data, or has failed, or has been needed outside a step like the one that made it.
    Own(SharedStored),
    /// Nothing can ask for it again.
    Released,
}

/// What nodes have let go of.
#[derive(Default)]
pub struct Garbage {
    #[expect(clippy::vec_box, reason = "they come boxed")]
    results: Vec<Box<Results>>,
    slots: Vec<Slot>,
    rows: Vec<(Rows, Vec<RowOf>)>,
}

impl Results {
    pub fn of_data(stored: Stored) -> Results {
        let slots = smallvec![Slot::Own(Arc::new(stored.into()))];
        Results { slots, pending: 0, progress: None, rows: None, verdict: None, place: None }
    }

    /// `outputs` pairs each result that the step will store with its number there, in order.
    pub fn promised(
        count: usize,
        progress: &Arc<Progress>,
        outputs: impl Iterator<Item = (usize, usize)>,
        is_referenced: impl Fn(usize) -> bool,
    ) -> Results {
        let mut outputs = outputs.peekable();
        let mut pending = 0;
        let slot = |result| match outputs.next_if(|&(stored, _)| stored == result) {
            _ if !is_referenced(result) => Slot::Released,
            Some((_, number)) => Slot::Running(number as u32),
            None => {
                pending += 1;
                Slot::Pending
            }
        };
        let slots = Vec::from_iter((0..count).map(slot)).into();
        Results { slots, pending, progress: Some(progress.clone()), rows: None, verdict: None, place: None }
    }

    /// Ends what `step` has promised. The first value stands, since another thread may have read it.
    pub fn settle(
        &mut self,
        step: &Arc<Progress>,
        promised: impl Iterator<Item = (usize, usize)>,
        outcome: Result<&mut Outputs, &Arc<Error>>,
        garbage: &mut Garbage,
    ) {
        let is_own = self.progress.take_if(|progress| Arc::ptr_eq(progress, step)).is_some();
        let outputs = match outcome {
            Ok(outputs) => outputs,
            Err(error) => {
                for slot in self.slots.iter_mut().filter(|slot| is_own && matches!(slot, Slot::Running(_))) {
                    *slot = Slot::Own(Arc::new(Stored::Failed(error.clone()).into()));
                }
                return;
            }
        };
        let mut has_rows = false;
        let mut unwanted_rows = Vec::new();
        for (result, number) in promised {
            let slot = &mut self.slots[result];
            let is_wanted = is_own && matches!(slot, Slot::Running(_));
            match outputs.take(number) {
                Output::Row(row) if is_wanted => {
                    *slot = Slot::Row(row, outputs.value(number));
                    has_rows = true;
                }
                Output::Row(row) => unwanted_rows.push(row),
                Output::Whole(buffer) if is_wanted => *slot = Slot::Whole(buffer, outputs.value(number)),
                Output::Whole(buffer) => garbage.slots.push(Slot::Whole(buffer, outputs.value(number))),
            }
        }
        garbage.add_rows(Some(&outputs.rows), unwanted_rows);
        if is_own {
            self.rows = has_rows.then(|| outputs.rows.clone());
            self.place = outputs.place;
            self.verdict = outputs.verdict.clone();
        }
    }

    pub fn progress(&self) -> Option<&Arc<Progress>> {
        self.progress.as_ref()
    }

    #[inline]
    pub fn slot(&self, result: usize) -> &Slot {
        &self.slots[result]
    }

    #[inline]
    pub fn is_pending(&self, result: usize) -> bool {
        matches!(self.slots[result], Slot::Pending)
    }

    #[inline]
    pub fn has_pending(&self) -> bool {
        self.pending > 0
    }

    /// The result, which from now on is kept on its own. If it is still running, the step and its number there instead.
    pub fn on_its_own(&mut self, result: usize) -> Result<SharedStored, (Arc<Progress>, usize)> {
        let (buffer, value) = match &self.slots[result] {
            Slot::Own(stored) => return Ok(stored.clone()),
            Slot::Running(number) => return Err((self.progress.clone().expect("it runs"), *number as usize)),
            Slot::Row(row, value) => (self.rows.as_ref().expect("it has a row").take(*row), *value),
            Slot::Whole(buffer, value) => (buffer.clone(), *value),
            Slot::Pending | Slot::Released => unreachable!("the result has been evaluated, and has a handle"),
        };
        let suspect = self.verdict.clone().map(|verdict| Suspect { verdict, value });
        let stored = SharedStored::new(Stored::Device(smallvec![buffer], suspect).into());
        self.slots[result] = Slot::Own(stored.clone());
        Ok(stored)
    }

    /// Gives a result the value that another thread has computed apart, unless it has one by now.
    pub fn offer(&mut self, result: usize, stored: &SharedStored) {
        if let running @ Slot::Running(_) = &mut self.slots[result] {
            *running = Slot::Own(stored.clone());
        }
    }

    pub fn release(&mut self, results: impl Iterator<Item = usize>, garbage: &mut Garbage) {
        let mut rows = Vec::new();
        for result in results {
            match std::mem::replace(&mut self.slots[result], Slot::Released) {
                Slot::Pending => self.pending -= 1,
                Slot::Row(row, _) => rows.push(row),
                Slot::Running(_) | Slot::Released => {}
                stored => garbage.slots.push(stored),
            }
        }
        garbage.add_rows(self.rows.as_ref(), rows);
    }
}

impl Drop for Results {
    fn drop(&mut self) {
        if let Some(rows) = &mut self.rows
            && !rows.is_sole_holder()
        {
            let row = |slot: &Slot| if let Slot::Row(row, _) = slot { Some(*row) } else { None };
            rows.release_all(&Vec::from_iter(self.slots.iter().filter_map(row)));
        }
    }
}

impl Garbage {
    pub fn add_results(&mut self, results: Box<Results>) {
        self.results.push(results);
    }

    fn add_rows(&mut self, stacks: Option<&Rows>, rows: Vec<RowOf>) {
        if !rows.is_empty() {
            self.rows.push((stacks.expect("it has rows").clone(), rows));
        }
    }
}

impl Drop for Garbage {
    fn drop(&mut self) {
        for (stacks, rows) in self.rows.drain(..) {
            stacks.release_all(&rows);
        }
    }
}
