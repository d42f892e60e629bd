//! Work that a thread's steps have left running, kept so that its failure is reported even if nothing reads it.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::backend::Completion;
use crate::types::{Error, Result};

/// Launches that may not have ended, oldest first, each with its device.
pub type Queued = SmallVec<[(usize, Arc<dyn Completion>); 4]>;

#[derive(Default)]
pub struct InFlight {
    queued: Queued,
    /// Of the step that is still being recorded.
    early: Queued,
    /// The first, since later ones usually follow from it.
    failure: Option<Error>,
}

impl InFlight {
    pub fn add(&mut self, queued: Queued) {
        // A thread that never asks must not collect launches for ever.
        self.retire(self.queued.iter().take_while(|(_, launch)| launch.is_ready()).count());
        self.queued.extend(queued);
    }

    /// Adds launches that count as part of the next step to [end](InFlight::end_step), which therefore does not wait for them.
    pub fn add_early(&mut self, queued: Queued) {
        let ended = self.early.iter().take_while(|(_, launch)| launch.is_ready()).count();
        let ended = self.early.drain(..ended).collect();
        self.add(ended);
        self.early.extend(queued);
    }

    pub fn end_step(&mut self) {
        self.queued.append(&mut self.early);
    }

    /// Leaves what is still running on other devices, so that one thread can keep several busy, and the early launches.
    pub fn take_on(&mut self, device: usize) -> InFlight {
        let (queued, elsewhere) = self.queued.drain(..).partition(|(on, it)| *on == device || it.is_ready());
        self.queued = elsewhere;
        InFlight { queued, early: Queued::new(), failure: self.failure.take() }
    }

    /// Waits for all of the work, and returns its first failure.
    pub fn wait(&mut self) -> Result<()> {
        self.end_step();
        self.retire(self.queued.len());
        self.failure.take().map_or(Ok(()), Err)
    }

    fn retire(&mut self, count: usize) {
        for error in self.queued.drain(..count).filter_map(|(_, launch)| launch.wait().err()) {
            self.failure.get_or_insert(error);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Is still running until it is waited for, and then fails.
    struct Failing;

    impl Completion for Failing {
        fn is_ready(&self) -> bool {
            false
        }

        fn wait(&self) -> Result<()> {
            Err(Error::Run("it was waited for".into()))
        }
    }

    #[test]
    fn a_step_waits_only_for_its_own_device() {
        let mut in_flight = InFlight::default();
        in_flight.add(smallvec::smallvec![(1, Arc::new(Failing) as _)]);
        assert!(in_flight.take_on(0).wait().is_ok());
        assert!(in_flight.take_on(1).wait().is_err());
        assert!(in_flight.wait().is_ok());
    }

    #[test]
    fn a_step_leaves_its_own_early_launches_to_the_next() {
        let mut in_flight = InFlight::default();
        in_flight.add_early(smallvec::smallvec![(0, Arc::new(Failing) as _)]);
        assert!(in_flight.take_on(0).wait().is_ok());
        in_flight.end_step();
        assert!(in_flight.take_on(0).wait().is_err());
    }
}
