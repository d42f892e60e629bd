//! Finds the op that made a NaN, by running a step again as it was recorded, one op at a time.
//!
//! Each element that is not finite carries its [`blame`]: the earliest fault that it comes from. A fault whose elements are all masked or
//! dropped is so forgotten, and the one to [`report`] is the earliest that a result is blamed on. Values stay on the host. Small ops
//! run on the interpreter, and large ones on the device.

mod blame;
mod report;
mod suspicion;
mod walk;

use rustc_hash::FxHashSet;

use self::blame::Blame;
pub use self::suspicion::Suspicion;
use self::walk::Replay;
use super::Runtime;
use crate::passes::alarm::Watch;
use crate::transform::prune;
use crate::types::{Result, Site};

pub enum Finding {
    Fault(String),
    /// With the numbers of the outputs that hold infinities which the user gave, as a mask's are.
    Harmless {
        masked_outputs: Vec<usize>,
    },
}

impl Runtime {
    pub(crate) fn investigate(&self, suspicion: Suspicion, device: usize) -> Result<Finding> {
        let _span = tracing::debug_span!("replay").entered();
        let mut replay = Replay::new(self, device, &suspicion);
        let outputs = replay.step(&prune(&suspicion.graph).0)?;
        let watched = || (0..outputs.len()).filter(|&number| suspicion.watches[number] != Watch::Nothing);
        let worst = watched().map(|number| outputs[number].worst_blame()).max().unwrap_or(Blame::NONE);
        if worst.is_fault() {
            let reached = Vec::from_iter(watched().filter(|&number| outputs[number].is_blamed_on(worst)));
            return Ok(Finding::Fault(report::of(&replay.faults, worst, &suspicion, &reached)));
        }
        let masked_outputs =
            Vec::from_iter(watched().filter(|&number| outputs[number].worst_blame() != Blame::NONE));
        let magnitude: f64 = watched().map(|number| outputs[number].magnitude()).sum();
        if masked_outputs.is_empty() && magnitude < f64::from(f32::MAX) / 2.0 {
            return Ok(Finding::Fault(report::NOT_REPRODUCED.into()));
        }
        Ok(Finding::Harmless { masked_outputs })
    }

    /// The lines whose results have held infinities on purpose. Only a NaN in those raises the alarm again.
    pub(crate) fn masking_lines(&self) -> FxHashSet<Site> {
        self.0.masking_lines.lock().clone()
    }

    pub(crate) fn add_masking_lines(&self, lines: impl Iterator<Item = Site>) {
        self.0.masking_lines.lock().extend(lines);
    }
}
