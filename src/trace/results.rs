//! Where the arrays of an evaluated node are.

use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::{SmallVec, smallvec};

use super::parts::Parts;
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
    /// Every element has these bits.
    Filled(u64),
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
pub struct NodeValues {
    states: Parts<ResultState>,
    /// How many are pending.
    pending: usize,
    /// Of the step that has taken the node on, until it has been queued.
    progress: Option<Arc<Progress>>,
    /// Only if a result has been a row.
    pub rows: Option<Rows>,
    pub verdict: Option<Arc<Verdict>>,
    /// Where that step left them.
    pub place: Option<Place>,
}

#[derive(Clone)]
pub enum ResultState {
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
    results: Vec<Box<NodeValues>>,
    states: Vec<ResultState>,
    rows: Vec<(Rows, Vec<RowOf>)>,
}

impl NodeValues {
    pub fn of_data(stored: Stored) -> NodeValues {
        let states = Parts::from_iter([ResultState::Own(Arc::new(stored.into()))]);
        NodeValues { states, pending: 0, progress: None, rows: None, verdict: None, place: None }
    }

    /// `outputs` pairs each result that the step will store with its number there, in order.
    pub fn promised(
        count: usize,
        progress: &Arc<Progress>,
        outputs: impl Iterator<Item = (usize, usize)>,
        is_referenced: impl Fn(usize) -> bool,
    ) -> NodeValues {
        let mut outputs = outputs.peekable();
        let mut pending = 0;
        let state = |result| match outputs.next_if(|&(stored, _)| stored == result) {
            _ if !is_referenced(result) => ResultState::Released,
            Some((_, number)) => ResultState::Running(number as u32),
            None => {
                pending += 1;
                ResultState::Pending
            }
        };
        let states = (0..count).map(state).collect();
        NodeValues {
            states,
            pending,
            progress: Some(progress.clone()),
            rows: None,
            verdict: None,
            place: None,
        }
    }

    /// With these results, in any order, kept on their own.
    pub fn given(
        count: usize,
        values: &[(usize, SharedStored)],
        is_referenced: impl Fn(usize) -> bool,
    ) -> NodeValues {
        let blank = |result| if is_referenced(result) { ResultState::Pending } else { ResultState::Released };
        let mut states = Parts::from_iter((0..count).map(blank));
        for (result, stored) in values {
            states[*result] = ResultState::Own(stored.clone());
        }
        let pending = states.values().iter().filter(|state| matches!(state, ResultState::Pending)).count();
        NodeValues { states, pending, progress: None, rows: None, verdict: None, place: None }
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
                for state in self
                    .states
                    .values_mut()
                    .iter_mut()
                    .filter(|state| is_own && matches!(state, ResultState::Running(_)))
                {
                    *state = ResultState::Own(Arc::new(Stored::Failed(error.clone()).into()));
                }
                return;
            }
        };
        let mut has_rows = false;
        let mut unwanted_rows = Vec::new();
        for (result, number) in promised {
            // Another step's results may have shrunk.
            let state =
                is_own.then(|| &mut self.states[result]).filter(|it| matches!(it, ResultState::Running(_)));
            let value = outputs.value(number);
            match (outputs.take(number), state) {
                (Output::Row(row), Some(state)) => {
                    *state = ResultState::Row(row, value);
                    has_rows = true;
                }
                (Output::Row(row), None) => unwanted_rows.push(row),
                (Output::Whole(buffer), Some(state)) => *state = ResultState::Whole(buffer, value),
                (Output::Whole(buffer), None) => garbage.states.push(ResultState::Whole(buffer, value)),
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
    pub fn state(&self, result: usize) -> &ResultState {
        &self.states[result]
    }

    #[inline]
    pub fn is_pending(&self, result: usize) -> bool {
        matches!(self.states[result], ResultState::Pending)
    }

    #[inline]
    pub fn has_pending(&self) -> bool {
        self.pending > 0
    }

    pub fn is_settled(&self) -> bool {
        self.pending == 0 && self.progress.is_none()
    }

    /// All other results have been released. Rows get buffers, so that the step's other stacks can go.
    pub fn shrink_to(&mut self, kept: &[u32], garbage: &mut Garbage) {
        self.states.shrink_to(kept);
        for &result in kept {
            if matches!(self.states[result as usize], ResultState::Row(..)) {
                drop(self.on_its_own(result as usize));
            }
        }
        garbage.rows.extend(self.rows.take().map(|stacks| (stacks, Vec::new())));
    }

    /// The result, which from now on is kept on its own. If it is still running, the step and its number there instead.
    pub fn on_its_own(&mut self, result: usize) -> Result<SharedStored, (Arc<Progress>, usize)> {
        let (buffer, value) = match &self.states[result] {
            ResultState::Own(stored) => return Ok(stored.clone()),
            ResultState::Running(number) => {
                return Err((self.progress.clone().expect("it runs"), *number as usize));
            }
            ResultState::Row(row, value) => (self.rows.as_ref().expect("it has a row").take(*row), *value),
            ResultState::Whole(buffer, value) => (buffer.clone(), *value),
            ResultState::Pending | ResultState::Released => {
                unreachable!("the result has been evaluated, and has a handle")
            }
        };
        let suspect = self.verdict.clone().map(|verdict| Suspect { verdict, value });
        let stored = SharedStored::new(Stored::Device(smallvec![buffer], suspect).into());
        self.states[result] = ResultState::Own(stored.clone());
        Ok(stored)
    }

    /// Gives a result the value that another thread has computed apart, unless it has one by now.
    pub fn offer(&mut self, result: usize, stored: &SharedStored) {
        if let running @ ResultState::Running(_) = &mut self.states[result] {
            *running = ResultState::Own(stored.clone());
        }
    }

    pub fn release(&mut self, results: impl Iterator<Item = usize>, garbage: &mut Garbage) {
        let mut rows = Vec::new();
        for result in results {
            match std::mem::replace(&mut self.states[result], ResultState::Released) {
                ResultState::Pending => self.pending -= 1,
                ResultState::Row(row, _) => rows.push(row),
                ResultState::Running(_) | ResultState::Released => {}
                stored => garbage.states.push(stored),
            }
        }
        garbage.add_rows(self.rows.as_ref(), rows);
    }
}

impl Drop for NodeValues {
    fn drop(&mut self) {
        if let Some(rows) = &mut self.rows
            && !rows.is_sole_holder()
        {
            let row =
                |state: &ResultState| if let ResultState::Row(row, _) = state { Some(*row) } else { None };
            rows.release_all(&Vec::from_iter(self.states.values().iter().filter_map(row)));
        }
    }
}

impl Garbage {
    pub fn add_results(&mut self, results: Box<NodeValues>) {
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
