//! Where the arrays of an evaluated node are.

use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::progress::Progress;
use crate::backend::Producer;
use crate::ir::Id;
use crate::runtime::{Buffer, Output, Outputs, RowOf, Rows, Suspect, Verdict};
use crate::types::{Error, Literal};

pub(super) enum Stored {
    /// A thread is launching the step that computes this, as its output of that number.
    Running(Arc<Progress>, usize),
    Host(Arc<Literal>),
    /// Host data that is produced only if something needs it.
    Deferred(Arc<Producer>),
    /// Where it was computed, and then each other device that has needed it. It is a suspect if it may depend on bad data.
    Device(SmallVec<[Buffer; 2]>, Option<Suspect>),
    Failed(Arc<Error>),
}

impl Stored {
    pub fn of_output(outputs: &Outputs, number: usize) -> Stored {
        let buffer = match outputs.take(number) {
            Output::Whole(buffer) => buffer,
            Output::Row(row) => outputs.rows.take(row),
        };
        Stored::on_device(buffer, &outputs.verdict, outputs.value(number))
    }

    fn on_device(buffer: Buffer, verdict: &Option<Arc<Verdict>>, value: Id) -> Stored {
        Stored::Device(smallvec![buffer], verdict.clone().map(|verdict| Suspect { verdict, value }))
    }

    /// The one in which it was computed.
    pub fn buffer(&self) -> Option<&Buffer> {
        if let Stored::Device(copies, _) = self { copies.first() } else { None }
    }

    pub fn is_promised_by(&self, step: &Arc<Progress>) -> bool {
        matches!(self, Stored::Running(progress, _) if Arc::ptr_eq(progress, step))
    }
}

/// The results of a tuple. An update may have a hundred thousand, so all that they share is held once.
pub(super) struct Results {
    slots: Vec<Slot>,
    /// How many slots are pending.
    pending: usize,
    /// Of the step that first took the tuple on, until it has ended.
    progress: Option<Arc<Progress>>,
    pub rows: Rows,
    pub verdict: Option<Arc<Verdict>>,
}

pub(super) enum Slot {
    /// No step has needed to store it.
    Pending,
    /// It will be the output with this number.
    Running(u32),
    /// With what the verdict calls it.
    Row(RowOf, Id),
    Whole(Buffer, Id),
    /// It has been needed on its own, or has another history than the rest.
    Own(Box<Stored>),
    /// Nothing can ask for it again.
    Released,
}

impl Results {
    /// `outputs` pairs each result that the step will store with its number there, in order.
    pub fn promised(
        count: usize,
        progress: &Arc<Progress>,
        outputs: impl Iterator<Item = (usize, usize)>,
        is_held: impl Fn(usize) -> bool,
    ) -> Results {
        let mut outputs = outputs.peekable();
        let mut pending = 0;
        let slot = |result| match outputs.next_if(|&(stored, _)| stored == result) {
            _ if !is_held(result) => Slot::Released,
            Some((_, number)) => Slot::Running(number as u32),
            None => {
                pending += 1;
                Slot::Pending
            }
        };
        let slots = (0..count).map(slot).collect();
        Results { slots, pending, progress: Some(progress.clone()), rows: Rows::default(), verdict: None }
    }

    /// Promises those of `outputs` that an earlier step left pending.
    pub fn promise_more(&mut self, progress: &Arc<Progress>, outputs: impl Iterator<Item = (usize, usize)>) {
        for (result, number) in outputs {
            if self.is_pending(result) {
                self.slots[result] = Slot::Own(Stored::Running(progress.clone(), number).into());
                self.pending -= 1;
            }
        }
    }

    /// Ends what `step` has promised, with its outputs or its error. The first value stands, since another thread may have read it.
    pub fn settle(
        &mut self,
        step: &Arc<Progress>,
        promised: impl Iterator<Item = (usize, usize)>,
        outcome: Result<&Outputs, &Arc<Error>>,
    ) {
        let is_first = self.progress.take_if(|progress| Arc::ptr_eq(progress, step)).is_some();
        if let (true, Ok(outputs)) = (is_first, outcome) {
            self.rows = outputs.rows.clone();
            self.verdict = outputs.verdict.clone();
        }
        for (result, number) in promised {
            let stored = || match outcome {
                Ok(outputs) => Stored::of_output(outputs, number),
                Err(error) => Stored::Failed(error.clone()),
            };
            let slot = &mut self.slots[result];
            match (&mut *slot, outcome) {
                (Slot::Running(_), Ok(outputs)) if is_first => {
                    *slot = match outputs.take(number) {
                        Output::Row(row) => Slot::Row(row, outputs.value(number)),
                        Output::Whole(buffer) => Slot::Whole(buffer, outputs.value(number)),
                    }
                }
                (Slot::Running(_), Err(_)) if is_first => *slot = Slot::Own(stored().into()),
                (Slot::Own(own), _) if own.is_promised_by(step) => **own = stored(),
                _ => drop(stored()),
            }
        }
    }

    #[inline]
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

    /// The result, which from now on is kept as that of a node with no other is.
    pub fn on_its_own(&mut self, result: usize) -> &mut Stored {
        let slot = &mut self.slots[result];
        let own = match std::mem::replace(slot, Slot::Released) {
            Slot::Own(own) => own,
            Slot::Row(row, value) => Stored::on_device(self.rows.take(row), &self.verdict, value).into(),
            Slot::Whole(buffer, value) => Stored::on_device(buffer, &self.verdict, value).into(),
            Slot::Running(number) => {
                Stored::Running(self.progress.clone().expect("it is running"), number as usize).into()
            }
            Slot::Pending | Slot::Released => unreachable!("the result has been evaluated, and has a handle"),
        };
        *slot = Slot::Own(own);
        let Slot::Own(own) = slot else { unreachable!("it was just set") };
        own
    }

    /// The buffer in which the result was computed, if it has one to itself.
    pub fn buffer(&self, result: usize) -> Option<&Buffer> {
        match &self.slots[result] {
            Slot::Whole(buffer, _) => Some(buffer),
            Slot::Own(own) => own.buffer(),
            _ => None,
        }
    }

    #[inline]
    pub fn release(&mut self, result: usize) {
        if let Some(row) = vacate(&mut self.slots[result], &mut self.pending) {
            self.rows.release(row);
        }
    }

    pub fn release_all(&mut self, results: impl Iterator<Item = usize>) {
        // Dropping a slot may lock a stack too, so that comes first.
        let rows =
            Vec::from_iter(results.filter_map(|result| vacate(&mut self.slots[result], &mut self.pending)));
        self.rows.release_all(&rows);
    }
}

/// Gives the row that the slot held, for the caller to release.
#[inline]
fn vacate(slot: &mut Slot, pending: &mut usize) -> Option<RowOf> {
    match std::mem::replace(slot, Slot::Released) {
        Slot::Row(row, _) => Some(row),
        Slot::Pending => {
            *pending -= 1;
            None
        }
        _ => None,
    }
}

impl Drop for Results {
    fn drop(&mut self) {
        if !self.rows.is_sole_holder() {
            self.release_all(0..self.slots.len());
        }
    }
}
