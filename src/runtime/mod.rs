//! A backend with its settings, caches and counters. It runs whole steps, and knows nothing of tensors.

/// Evaluates `$body` inside a tracing span, and adds its duration to a field of the metrics.
macro_rules! timed {
    ($shared:expr, $field:ident, $name:literal, $body:expr) => {{
        let (_span, start) = (tracing::debug_span!($name).entered(), std::time::Instant::now());
        let result = $body;
        $shared.metrics.lock().$field += start.elapsed();
        result
    }};
}

mod boundary;
mod buffer;
pub mod cache;
mod compile;
mod config;
mod diagnostics;
mod dry_run;
mod executor;
mod in_flight;
mod inputs;
mod members;
mod once;
mod partition;
mod plan;
mod programs;
mod recompute;
mod replay;
mod replicas;
mod rows;
mod shards;
mod stacks;
mod unstack;
mod verdict;
mod view;

use std::collections::VecDeque;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Once};

pub use buffer::Buffer;
use buffer::{Cropped, Gauge, Sharded};
use cache::Caches;
pub use config::{BackendKind, Config, Platform};
pub use diagnostics::counts::{LineCost, StepCounts};
pub use diagnostics::explain::{Recompile, Trigger};
pub use diagnostics::metrics::Metrics;
pub use diagnostics::profile::{HeldTensors, LineTime, Profile};
pub use diagnostics::profiler::Profiler;
pub use executor::{Contribution, Execution, Outputs};
pub use in_flight::{InFlight, Queued};
pub use inputs::Inputs;
pub use members::{BatchOutputs, Seat};
use parking_lot::Mutex;
pub use plan::Plan;
pub use recompute::Recomputation;
pub use replay::{Finding, Suspicion};
pub use rows::{Output, RowOf, Rows};
use rustc_hash::FxHashSet;
use stacks::{Row, Stacks};
pub use verdict::{Evidence, Suspect, Verdict};

use crate::backend::cpu::tuning;
use crate::backend::dry_run::compiler::Compiler;
use crate::backend::{Backend, Described, DryRun, Gpu, Interpreter, Pjrt, Producer, Storage, filler};
use crate::ir::Fingerprint;
use crate::passes::pad::History;
use crate::target::Target;
use crate::types::{Error, Literal, Result, Site, Type};

/// How many reports of new steps a runtime keeps.
const KEPT_REPORTS: usize = 64;

/// How many runtimes have started.
static RUNTIMES: AtomicU64 = AtomicU64::new(0);

/// Whether a runtime that has started, or the default one, checks its steps for NaN.
static CHECKS_NAN: LazyLock<AtomicBool> =
    LazyLock::new(|| Config::from_env().is_ok_and(|it| it.checks_nan()).into());

/// One device of one runtime.
#[derive(Clone, Copy, PartialEq)]
pub struct Place {
    runtime: u64,
    device: usize,
}

/// A backend with its own settings, caches and metrics. Clones share them.
///
/// Most programs never name one: the first evaluation starts a default runtime from the `MARKSTEP_*`
/// variables.
///
/// ```
/// use markstep::{Config, Runtime, Tensor};
///
/// let mut config = Config::from_env()?;
/// config.parameter_limit = 8;
/// let runtime = Runtime::new(config)?;
/// let sum: Tensor = (0..100).map(Tensor::new).sum();
/// assert_eq!(runtime.enter(|| sum.item::<i32>())?, 4950);
/// assert!(runtime.metrics().max_segment_inputs <= 8);
/// # Ok::<(), markstep::Error>(())
/// ```
#[derive(Clone)]
pub struct Runtime(Arc<Shared>);

impl std::fmt::Debug for Runtime {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Runtime").field("config", &self.0.config).finish_non_exhaustive()
    }
}

struct Shared {
    config: Config,
    id: u64,
    backend: Box<dyn Backend>,
    target: Target,
    caches: Caches,
    allows_compiles: AtomicBool,
    gauge: Arc<Gauge>,
    stacks: Arc<Stacks>,
    metrics: Mutex<Metrics>,
    recompiles: Mutex<VecDeque<Recompile>>,
    step_counts: Mutex<VecDeque<StepCounts>>,
    masking_lines: Mutex<FxHashSet<Site>>,
}

impl Runtime {
    /// Starts the configured backend, which installs XLA's plugin the first time that it is needed.
    pub fn new(config: Config) -> Result<Runtime> {
        config.check()?;
        if config.tune_process {
            tuning::allow();
        }
        if let Some(gpu) = config.dry_run {
            let compiler =
                Described::new(&config.compiler_plugin(), gpu.description(), config.described_devices())?;
            return Ok(Runtime::dry(config, gpu, Box::new(compiler)));
        }
        let backend: Box<dyn Backend> = match config.backend {
            BackendKind::Pjrt => {
                let (source, options) = config.plugin()?;
                Box::new(Pjrt::connect(&source, config.cpu_devices, &options)?)
            }
            #[cfg(feature = "xla-rs")]
            BackendKind::XlaRs => Box::new(crate::backend::xla_rs::XlaRs::connect(config.cpu_devices)?),
            #[cfg(not(feature = "xla-rs"))]
            BackendKind::XlaRs => {
                return Err(Error::Config(
                    "the backend xla-rs needs markstep's cargo feature `xla-rs`".into(),
                ));
            }
            BackendKind::Interpreter => Box::new(Interpreter { devices: config.cpu_devices, refused: None }),
        };
        Ok(Runtime::with_backend(config, backend))
    }

    pub(crate) fn dry(config: Config, gpu: Gpu, compiler: Box<dyn Compiler>) -> Runtime {
        static NOTICE: Once = Once::new();
        let gpu = gpu.description();
        NOTICE.call_once(|| {
            let name = gpu.name;
            eprintln!("markstep: this is a dry run for an {name}: nothing is computed, results read as zeros, and saves are refused");
        });
        let backend = DryRun::new(gpu, config.described_devices(), config.memory_fraction, compiler);
        Runtime::with_backend(config, Box::new(backend))
    }

    pub(crate) fn with_backend(config: Config, backend: Box<dyn Backend>) -> Runtime {
        let target = Target {
            parameter_limit: config.parameter_limit,
            widest_unit: config.widest_unit,
            precision: config.matmul_precision,
            ..(config.retarget)(backend.target())
        };
        CHECKS_NAN.fetch_or(config.checks_nan(), Relaxed);
        let gauge = Arc::new(Gauge { is_dry_run: config.dry_run.is_some(), ..Gauge::default() });
        Runtime(Arc::new(Shared {
            id: RUNTIMES.fetch_add(1, Relaxed),
            target: if config.kernels { target } else { target.without_kernels() },
            backend,
            caches: Caches::new(&config),
            allows_compiles: true.into(),
            stacks: Stacks::new(gauge.clone()).into(),
            gauge,
            metrics: Mutex::default(),
            recompiles: Mutex::default(),
            step_counts: Mutex::default(),
            masking_lines: Mutex::default(),
            config,
        }))
    }

    /// While this is off, a step whose programs are neither in memory nor in the disk cache gives [`Error::Compile`] at once, in
    /// place of waiting for the compiler. A service turns it off after [`precompile`](crate::precompile).
    pub fn allow_compiles(&self, is_allowed: bool) {
        self.0.allows_compiles.store(is_allowed, Relaxed);
    }

    /// The latest 64 steps that were not in the cache, oldest first.
    pub fn recompiles(&self) -> Vec<Recompile> {
        self.0.recompiles.lock().iter().cloned().collect()
    }

    /// In a [dry run](Config::dry_run), the counts of the latest 64 new steps, oldest first. A step that fitted in memory at first
    /// appears again once it does not.
    pub fn step_counts(&self) -> Vec<StepCounts> {
        self.0.step_counts.lock().iter().cloned().collect()
    }

    pub(crate) fn config(&self) -> &Config {
        &self.0.config
    }

    /// Whether it only plans and compiles, so that all its results are zeros. See [`Config::dry_run`].
    pub fn is_dry_run(&self) -> bool {
        self.0.config.dry_run.is_some()
    }

    pub(crate) fn checks_nan(&self) -> bool {
        self.0.config.checks_nan()
    }

    /// It is quicker to ask than which runtime a thread uses.
    #[inline]
    pub(crate) fn any_may_check_nan() -> bool {
        CHECKS_NAN.load(Relaxed)
    }

    /// What this runtime has done so far.
    pub fn metrics(&self) -> Metrics {
        let Gauge { bytes, peak_bytes, .. } = &*self.0.gauge;
        let [live_bytes, peak_bytes] = [bytes, peak_bytes].map(|it| it.load(Relaxed));
        // The runtime and its stacks hold the other two references.
        let live_buffers = Arc::strong_count(&self.0.gauge) - 2;
        Metrics { live_buffers, live_bytes, peak_bytes, ..self.0.metrics.lock().clone() }
    }

    pub(crate) fn cached_plan(&self, key: Fingerprint) -> Option<Arc<Plan>> {
        let plan = self.0.caches.plans.lock().get(&key).filter(|plan| !plan.lease.has_ended()).cloned();
        let mut metrics = self.0.metrics.lock();
        *if plan.is_some() { &mut metrics.step_hits } else { &mut metrics.step_misses } += 1;
        plan
    }

    pub(crate) fn history(&self) -> &History {
        &self.0.caches.sizes
    }

    pub(crate) fn target(&self) -> &Target {
        &self.0.target
    }

    pub(crate) fn timing_hash<R>(&self, body: impl FnOnce() -> R) -> R {
        timed!(self.0, hash_time, "hash", body())
    }

    pub(crate) fn upload(&self, literal: &Literal, device: usize) -> Result<Buffer> {
        Ok(self.uploaded(self.0.backend.upload(literal, device)?, literal.ty(), device))
    }

    pub(crate) fn upload_deferred(
        &self,
        produce: &Arc<Producer>,
        ty: &Type,
        device: usize,
    ) -> Result<Buffer> {
        Ok(self.uploaded(self.0.backend.upload_deferred(produce, ty, device)?, ty, device))
    }

    /// An array of this element. Later steps may be given the same buffer, so none can overwrite it.
    pub(crate) fn shared_fill(&self, bits: u64, ty: &Type, device: usize) -> Result<Buffer> {
        let Shared { caches, config, target, .. } = &*self.0;
        let fill = (bits, ty.clone(), device);
        if let Some(buffer) = caches.fills.lock().get(&fill) {
            return Ok(buffer);
        }
        let buffer = self.upload_deferred(&filler(bits), ty, device)?;
        let max_bytes = target.memory_bytes.map_or(64 << 20, |memory| memory / 32);
        caches.fills.lock().keep(fill, buffer.clone(), config.cache_entries, max_bytes);
        Ok(buffer)
    }

    fn uploaded(&self, storage: Box<dyn Storage>, ty: &Type, device: usize) -> Buffer {
        let buffer = Buffer::new(storage, device, ty.bytes(), &self.0.gauge);
        self.0.gauge.touch(0);
        buffer
    }

    /// A copy of a buffer that this runtime cannot take as it is.
    pub(crate) fn adopt(&self, buffer: &Buffer, ty: &Type, device: usize) -> Result<Buffer> {
        self.check_is_real(buffer)?;
        self.upload(&buffer.storage().download(ty)?, device)
    }

    /// A real run must not go on from the zeros of a dry one.
    pub(crate) fn check_is_real(&self, buffer: &Buffer) -> Result<()> {
        if buffer.is_uncomputed() && !self.is_dry_run() {
            let problem =
                "a tensor comes from a dry run, which computed nothing. Make it again outside the dry run";
            return Err(Error::Run(problem.into()));
        }
        Ok(())
    }

    /// Whether the buffer is on this runtime's devices.
    pub(crate) fn owns(&self, buffer: &Buffer) -> bool {
        if let Some(sharded) = Sharded::of(buffer) {
            return sharded.shards.iter().all(|shard| self.owns(shard));
        }
        let buffer = Cropped::of(buffer).map_or(buffer, |cropped| &cropped.whole);
        let is_own = || self.0.backend.owns(buffer.storage()) && buffer.device() < self.device_count();
        Row::of(buffer).map_or_else(is_own, |row| self.0.stacks.own(&row.stack))
    }

    pub(crate) fn place(&self, device: usize) -> Place {
        Place { runtime: self.0.id, device }
    }

    /// A buffer of this runtime's, on any of its devices.
    pub(crate) fn transfer(&self, buffer: Buffer, ty: &Type, device: usize) -> Result<Buffer> {
        if buffer.device() == device {
            return Ok(buffer);
        }
        let buffer = self.unstacked(buffer)?;
        if let Some(Cropped { whole, padded, exact }) = Cropped::of(&buffer) {
            return Ok(self.cropped(self.transfer(whole.clone(), padded, device)?, padded, exact));
        }
        let storage = self.0.backend.transfer(buffer.lender(), ty, device)?;
        Ok(Buffer::new(storage, device, ty.bytes(), &self.0.gauge))
    }

    pub(crate) fn device_count(&self) -> usize {
        self.0.backend.device_count()
    }

    pub(crate) fn check_device(&self, device: usize) -> Result<usize> {
        let (count, platform) = (self.device_count(), self.0.backend.platform());
        let remedy = if self.is_dry_run() {
            "; in a dry run, MARKSTEP_VISIBLE_DEVICES=0,1,2,3 describes four"
        } else if self.0.target.is_host {
            "; MARKSTEP_CPU_DEVICES sets their number"
        } else {
            ""
        };
        (device < count).then_some(device).ok_or_else(|| {
            Error::Device(format!(
                "there is no device {device}, as the {platform} devices are 0..{count}{remedy}"
            ))
        })
    }
}
