//! Adds up what the launches of a profile have taken. Each program is timed whole as it runs, and before that [by its lines](super::timer).

use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexMap;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::footprint::{self, Footprint, Held};
use super::peak::{tensors_at_peak, total_bytes};
use super::profile::{LineTime, Profile};
use super::timer::{Shares, Timer, estimates, scaled};
use crate::ir::Origin;
use crate::passes::segment::{Invocation, Segment};
use crate::runtime::plan::{Plan, Runnable};
use crate::runtime::{Buffer, Runtime};
use crate::types::Result;

#[derive(Default)]
pub struct Profiler(Mutex<Totals>);

#[derive(Default)]
struct Totals {
    launches: usize,
    device_time: Duration,
    seconds: IndexMap<Origin, f64>,
    peak: Vec<Held>,
    /// Each segment of the step that is running, once it has been through its passes.
    segments: Vec<Arc<Segment>>,
}

/// A step that is being profiled.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub runtime: &'a Runtime,
    pub plan: &'a Plan,
    pub device: usize,
}

impl Profiler {
    /// For the invocation with this number, which has yet to be launched.
    pub fn time_parts(
        &self,
        subject: Subject,
        number: usize,
        inputs: Vec<Buffer>,
        scalars: &[u64],
    ) -> Result<Shares> {
        let Subject { runtime, plan, .. } = subject;
        let is_program =
            |invocation: &Invocation| matches!(plan.runnables[invocation.segment], Runnable::Program(_));
        if !plan.cut.invocations[..number].iter().any(is_program) {
            self.start_step(subject);
        }
        let segment = self.0.lock().segments[plan.cut.invocations[number].segment].clone();
        if plan.mesh.is_some() {
            // Its parts would need shardings of their own.
            return Ok(estimates(runtime.target(), &segment.graph, None));
        }
        Timer::new(runtime, subject.device)?.by_lines(&segment, &inputs, scalars)
    }

    fn start_step(&self, Subject { runtime, plan, .. }: Subject) {
        let target = if plan.mesh.is_some() { runtime.target().on_a_mesh() } else { *runtime.target() };
        let finished = |segment: &Segment| {
            let (graph, _) = runtime.0.run_passes(&target, |passes| passes.on_segment(&segment.graph));
            Arc::new(Segment { graph, donations: segment.donations.clone() })
        };
        let segments = Vec::from_iter(plan.cut.segments.iter().map(finished));
        let footprints = Vec::from_iter(segments.iter().map(|it| Footprint::of(&it.graph, &it.donations)));
        let peak = tensors_at_peak(plan, |segment| footprints.get(segment));
        let mut totals = self.0.lock();
        totals.segments = segments;
        if total_bytes(&peak) > total_bytes(&totals.peak) {
            totals.peak = peak;
        }
    }

    /// The `whole` program has taken so long. Its parts take longer apart, so they only say how to share that.
    pub fn add_launch(&self, parts: Shares, whole: Duration) {
        let mut totals = self.0.lock();
        totals.launches += 1;
        totals.device_time += whole;
        for (origin, seconds) in scaled(parts, whole) {
            *totals.seconds.entry(origin.line()).or_default() += seconds;
        }
    }

    pub fn finish(&self) -> Profile {
        let Totals { launches, device_time, seconds, peak, .. } = std::mem::take(&mut *self.0.lock());
        let mut lines = FxHashMap::default();
        for (Origin { site, is_backward, .. }, seconds) in seconds {
            let blank = LineTime {
                file: site.file(),
                line: site.line(),
                forward: Duration::ZERO,
                backward: Duration::ZERO,
            };
            let line = lines.entry((site.file(), site.line())).or_insert(blank);
            *if is_backward { &mut line.backward } else { &mut line.forward } +=
                Duration::from_secs_f64(seconds);
        }
        let mut lines = Vec::from_iter(lines.into_values());
        lines.sort_by_key(|line| (std::cmp::Reverse(line.total()), line.file, line.line));
        Profile { launches, device_time, lines, tensors_at_peak: footprint::grouped(peak) }
    }
}
