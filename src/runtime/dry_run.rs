//! Counts each new step of a dry run, and reports it once it has been through the executor, when its memory is known.

use std::sync::Arc;

use super::diagnostics::counts::StepCounts;
use super::diagnostics::explain::Trigger;
use super::diagnostics::lines;
use super::plan::{Plan, Runnable, Tally};
use super::{Buffer, KEPT_REPORTS, Runtime, Shared};
use crate::backend::{Work, filler};
use crate::passes::segment::Cut;
use crate::passes::step::Step;
use crate::types::{Result, Sharding, Type};

impl Runtime {
    /// Zeros in place of an array's shards, so that the host need not make the array.
    pub(crate) fn blank_shards(&self, ty: &Type, sharding: &Arc<Sharding>) -> Result<Buffer> {
        let zeros = filler(0);
        let shard = |&device: &usize| self.upload_deferred(&zeros, &sharding.tile(ty), device);
        Ok(self.joined(sharding, sharding.devices().iter().map(shard).collect::<Result<_>>()?))
    }
}

impl Shared {
    /// `None` unless this is a dry run.
    pub(super) fn count(
        &self,
        step: &Step,
        cut: &Cut,
        runnables: &[Runnable],
        trigger: Trigger,
    ) -> Option<Tally> {
        let gpu = self.config.dry_run?;
        let rates = &self.target.rates;
        let executables =
            cut.invocations.iter().filter_map(|invocation| match &runnables[invocation.segment] {
                Runnable::Program(program) => Some(&program.executable),
                Runnable::Collective => None,
            });
        let work: Work = executables.clone().map(|executable| executable.work()).sum();
        let counts = StepCounts {
            trigger: trigger.to_string(),
            gpu,
            launches: cut.invocations.len(),
            kernels: work.kernels,
            half_flop: work.half_flop,
            tf32_flop: work.tf32_flop,
            f32_flop: work.f32_flop,
            traffic_bytes: work.bytes,
            scratch_bytes: executables.map(|executable| executable.scratch_bytes()).max().unwrap_or(0),
            peak_bytes: 0,
            usable_bytes: self.target.memory_bytes?,
            estimate: work.estimate(rates),
            has_open_loop: work.has_open_loop,
            lines: lines::costliest(step, &work, rates),
        };
        Some(Tally { counts, has_fitted: Default::default() })
    }

    /// At the end of each run of a plan. It reports the first, and the first that no longer fits.
    pub(super) fn report_counts(&self, plan: &Plan, device: usize) {
        let Some(Tally { counts, has_fitted }) = plan.counts.as_deref() else { return };
        let devices = plan.mesh.as_deref().unwrap_or(std::slice::from_ref(&device));
        let peak_bytes =
            devices.iter().map(|&device| self.backend.take_peak_bytes(device)).max().unwrap_or(0);
        let counts = StepCounts { peak_bytes, ..counts.clone() };
        let mut has_fitted = has_fitted.lock();
        if has_fitted.is_some_and(|has_fitted| counts.fits() || !has_fitted) {
            return;
        }
        *has_fitted = Some(counts.fits());
        eprintln!("markstep: dry run of {counts}");
        let mut reports = self.step_counts.lock();
        if reports.len() == KEPT_REPORTS {
            reports.pop_front();
        }
        reports.push_back(counts);
    }
}
