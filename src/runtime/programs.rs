//! Turns a segment into a program, by way of the caches: rewrite, lower, and load or compile.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::BackendKind;
use super::Shared;
use super::cache::disk;
use super::diagnostics::dump::short;
use super::diagnostics::footprint;
use super::plan::{Compiled, Source};
use crate::backend::{Executable, Program};
use crate::hlo;
use crate::hlo::{Partitioning, lower_for, lower_partitioned};
use crate::ir::{Fingerprint, Graph};
use crate::passes::pipeline::Pipeline;
use crate::passes::rewrite::Report;
use crate::passes::segment::Segment;
use crate::target::Target;
use crate::target::kernel::custom;
use crate::types::{Error, Result};

pub(super) const REFUSAL: &str = "compiles are not allowed";

pub(super) fn is_refusal(error: &Error) -> bool {
    matches!(error, Error::Compile(message) if message == REFUSAL)
}

/// Where a program runs.
#[derive(Clone, Copy, Hash)]
pub enum Devices<'a> {
    AnyOne,
    /// Likewise, for a part of a segment that has been through its passes.
    AnyOneAsItIs,
    /// A collective, on the devices with these ids together.
    Replicas(&'a [i64]),
    Partitions(&'a Partitioning),
}

impl Devices<'_> {
    /// That of the segment's program for them.
    pub fn key(self, segment: &Segment) -> Fingerprint {
        Fingerprint::of(&(segment, self))
    }
}

impl Shared {
    /// With a summary, if the program is new.
    pub(super) fn program_for(
        &self,
        segment: &Segment,
        devices: Devices,
    ) -> Result<(Arc<Compiled>, Option<String>)> {
        let key = devices.key(segment);
        let cell = self.caches.program(key);
        let mut summary = None;
        let compiled = cell.get_or_init(|| {
            let (compiled, report) = self.compile(key, segment, devices)?;
            summary = Some(summarize(key, &segment.graph, &report));
            Ok(Arc::new(compiled))
        });
        if compiled.is_err() {
            // Its cause may pass, and meanwhile it must not push a program out.
            self.caches.forget_program(key);
        }
        self.metrics.lock().segment_hits += u64::from(summary.is_none() && compiled.is_ok());
        Ok((compiled.clone()?, summary))
    }

    fn compile(&self, key: Fingerprint, segment: &Segment, devices: Devices) -> Result<(Compiled, Report)> {
        let (target, replicas, partitioning) = match devices {
            Devices::AnyOne | Devices::AnyOneAsItIs => (self.target, Vec::new(), None),
            Devices::Replicas(ids) => (self.target, ids.to_vec(), None),
            Devices::Partitions(it) => (self.target.on_a_mesh(), self.device_ids(&it.devices), Some(it)),
        };
        let (graph, report) = match devices {
            Devices::AnyOneAsItIs => (segment.graph.clone(), Report::default()),
            _ => self.run_passes(&target, |passes| passes.on_segment(&segment.graph)),
        };
        if let Some(function) =
            graph.opaque_callee().filter(|_| self.config.backend != BackendKind::Interpreter)
        {
            return Err(Error::Compile(custom::lack_of_code(function)));
        }
        // On the CPU only a kernel gains by rounding.
        let has_cpu_kernels = target.is_host && !target.kernels.is_empty();
        let target =
            if has_cpu_kernels { Target { precision: Default::default(), ..target } } else { target };
        let lower = || {
            let (hlo, shardings) = match partitioning {
                Some(partitioning) => lower_partitioned(&graph, &segment.donations, &target, partitioning),
                None => (lower_for(&graph, &segment.donations, &target), Vec::new()),
            };
            let is_deterministic = self.config.deterministic;
            let cache_folder = self.caches.disk.as_ref().map(|disk| disk.folder().into());
            let program = Program::of(hlo, graph, &segment.donations);
            (Program { replicas, is_deterministic, cache_folder, ..program }, shardings)
        };
        let (program, shardings) = timed!(self, lower_time, "lower", lower());
        self.dump(key, "segment.ir", || segment.graph.to_string().into())?;
        self.dump(key, "rewritten.ir", || program.graph.to_string().into())?;
        self.dump(key, "hlo.pb", || program.hlo.clone())?;
        let executable = timed!(self, compile_time, "compile", self.load_or_compile(&program))?;
        let mut compiled = Compiled::new(key, executable, &program.graph, &segment.donations);
        self.check_fits(compiled.executable.scratch_bytes(), || "the scratch memory of one segment".into())
            .map_err(|error| footprint::with_largest(error, compiled.footprint.inner.clone()))?;
        for (output, sharding) in compiled.outputs.iter_mut().zip(shardings) {
            output.sharding = Some(sharding);
        }
        let mut metrics = self.metrics.lock();
        metrics.max_segment_inputs = metrics.max_segment_inputs.max(program.graph.parameter_count());
        metrics.max_segment_outputs = metrics.max_segment_outputs.max(program.graph.outputs.len());
        compiled.source = self.config.dump_dir.is_some().then_some(Source { key, hlo: program.hlo });
        Ok((compiled, report))
    }

    pub(super) fn device_ids(&self, devices: &[usize]) -> Vec<i64> {
        devices.iter().map(|&device| self.backend.device_id(device)).collect()
    }

    fn load_or_compile(&self, program: &Program) -> Result<Box<dyn Executable>> {
        let options = (self.backend.identity(), self.backend.compile_options(program));
        // Editing a file moves its lines, and must not cost a compile.
        let key = disk::key(&format!("{options:?}"), &hlo::without_metadata(&program.hlo));
        let stored = self.caches.disk.as_ref().and_then(|disk| disk.read(key));
        if let Some(executable) = stored.and_then(|bytes| self.backend.load(program, &bytes).ok()) {
            self.metrics.lock().disk_hits += 1;
            return Ok(executable);
        }
        if !self.allows_compiles.load(Relaxed) {
            return Err(Error::Compile(REFUSAL.into()));
        }
        let executable = self.backend.compile(program)?;
        self.metrics.lock().compiles += 1;
        if let Some(disk) = &self.caches.disk
            && let Some(bytes) = executable.serialize()
            && let Err(error) = disk.write(key, &bytes)
        {
            tracing::warn!(%error, "cannot write to the disk cache");
        }
        Ok(executable)
    }

    pub(super) fn run_passes<'a, R>(
        &self,
        target: &'a Target,
        passes: impl FnOnce(&mut Pipeline<'a>) -> R,
    ) -> R {
        let mut pipeline = Pipeline::new(target, self.config.rewrite);
        pipeline.saturates = self.config.saturates;
        let result = passes(&mut pipeline);
        let mut metrics = self.metrics.lock();
        metrics.rewrite_time += pipeline.rewrite_time;
        metrics.cuts += pipeline.cuts;
        metrics.cut_time += pipeline.cut_time;
        result
    }

    /// A dry run goes on regardless, to say how much the whole step needs.
    pub(super) fn check_fits(&self, bytes: usize, what: impl FnOnce() -> String) -> Result<()> {
        let memory = self.target.memory_bytes.filter(|_| self.config.dry_run.is_none());
        let Some(memory) = memory.filter(|&memory| bytes > memory) else { return Ok(()) };
        let ([needed, memory], what) = ([bytes, memory].map(|bytes| bytes as f64 / 1e9), what());
        let holder = if self.target.is_host { "this machine" } else { "the device" };
        Err(Error::OutOfMemory(format!("{what} needs {needed:.1} GB, and {holder} has {memory:.1} GB")))
    }
}

fn summarize(key: Fingerprint, graph: &Graph, report: &Report) -> String {
    let fired: Vec<String> = report.fired.iter().map(|(rule, count)| format!("{rule} ×{count}")).collect();
    let gain = report.cost_before_ns.max(1) as f64 / report.cost_after_ns.max(1) as f64;
    let rules = if fired.is_empty() { "no rule fired".into() } else { fired.join(", ") };
    let (ops, inputs) = (graph.len() - graph.inputs().len(), graph.parameter_count());
    format!("program {}: {ops} ops, {inputs} inputs; predicted speed-up {gain:.2} ({rules})", short(key))
}
