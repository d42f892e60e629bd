//! Every setting, and the one place that reads `MARKSTEP_*` variables.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::backend::{Gpu, GpuOptions, Package, PluginSource, hardware, processes};
use crate::passes::rewrite::RewriteLevel;
use crate::passes::split::MIN_LIMIT;
use crate::target::kernel::Unit;
use crate::target::{DEFAULT_PARAMETER_LIMIT, MatmulPrecision, Target};
use crate::types::{Error, Result};

/// What runs the compiled programs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum BackendKind {
    /// XLA, through a PJRT plugin.
    #[default]
    Pjrt,
    /// The reference interpreter: exact and slow.
    Interpreter,
    /// XLA on the CPU, through the `xla` crate. Needs the cargo feature `xla-rs`.
    XlaRs,
}

/// The kind of device to compute on, which decides the plugin that is installed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Platform {
    /// The host's cores, unless [`Config::plugin`](field@Config::plugin) names a plugin for something else.
    #[default]
    Cpu,
    /// NVIDIA's GPUs.
    Cuda,
    /// The TPUs of a Cloud TPU machine.
    Tpu,
}

/// The settings of a [`Runtime`](crate::Runtime). Start from [`Config::from_env`] and assign to fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// `MARKSTEP_BACKEND`: `pjrt`, `interpreter` or `xla-rs`.
    pub backend: BackendKind,
    /// `MARKSTEP_PLATFORM`: `cpu`, `cuda` or `tpu`.
    pub platform: Platform,
    /// `MARKSTEP_PLUGIN`: a PJRT plugin to load instead of the one that the platform would install.
    pub plugin: Option<PathBuf>,
    /// `MARKSTEP_DRY_RUN`: `h100` or `a100`. In place of the backend and the platform, XLA's CUDA plugin compiles each step for that
    /// GPU, which need not be there. Nothing is computed: results read as zeros, and saves are refused. Each new step's
    /// [counts](crate::StepCounts) go to stderr, and to [`Runtime::step_counts`](crate::Runtime::step_counts).
    ///
    /// There are as many GPUs as `visible_devices` lists, or else `cpu_devices`.
    pub dry_run: Option<Gpu>,
    /// `MARKSTEP_OFFLINE`: never download a plugin.
    pub offline: bool,
    /// `MARKSTEP_CPU_DEVICES`: how many devices the CPU appears as, from 1 to 256. They share its cores and memory.
    pub cpu_devices: usize,
    /// `MARKSTEP_MEMORY_FRACTION`: the share of each GPU's memory that its plugin may use, above 0 and at most 1.
    pub memory_fraction: Option<f32>,
    /// `MARKSTEP_PREALLOCATE`: whether a GPU plugin takes that share at once, rather than as it is needed.
    pub preallocate: Option<bool>,
    /// `MARKSTEP_VISIBLE_DEVICES`: the GPUs that the plugin may use, such as `0,2`.
    pub visible_devices: Option<Vec<usize>>,
    /// `MARKSTEP_MATMUL_PRECISION`: `f32`, `tf32`, `bf16` or `int8`. The CPU's kernels round only what multiplies weights that
    /// are stored in `bf16` or in blocks.
    pub matmul_precision: MatmulPrecision,
    /// `MARKSTEP_DETERMINISTIC`: have a GPU give the same bits at every run, at some cost in speed.
    pub deterministic: bool,
    /// `MARKSTEP_PARAMETER_LIMIT`: the most inputs, and the most outputs, of one program. At least 8.
    pub parameter_limit: usize,
    /// `MARKSTEP_REWRITE`: `off`, `exact` or `default`.
    pub rewrite: RewriteLevel,
    /// `MARKSTEP_KERNELS`: with the default CPU plugin, use markstep's own products, convolutions and sums.
    pub kernels: bool,
    /// `MARKSTEP_PADDING`: at the default rewrite level, let one program serve steps whose sizes keep changing.
    pub padding: bool,
    /// `MARKSTEP_DYNAMIC_BATCHING`: with padding on, let one set of programs serve steps whose wiring keeps changing.
    pub dynamic_batching: bool,
    /// `MARKSTEP_TUNE_PROCESS`: let markstep tune `malloc`, move XLA's threads between cores and lower XLA's log level.
    /// These affect the whole process, from the first runtime that allows them.
    pub tune_process: bool,
    /// `MARKSTEP_CACHE_ENTRIES`: how many plans, and how many programs, stay in memory. At least 1.
    pub cache_entries: usize,
    /// `MARKSTEP_CACHE_DIR`: where compiled programs are kept between runs. `MARKSTEP_CACHE=off` gives `None`.
    pub cache_dir: Option<PathBuf>,
    /// `MARKSTEP_CACHE_BYTES`: the size past which the least recently used of those are deleted.
    pub cache_bytes: u64,
    /// `MARKSTEP_MAX_PENDING`: the number of pending ops at which a thread evaluates them unasked.
    pub max_pending: usize,
    /// `MARKSTEP_DUMP`: a folder that receives the IR, the HLO and a picture of each new step.
    pub dump_dir: Option<PathBuf>,
    /// `MARKSTEP_EXPLAIN`: print why each new step is new, on stderr.
    pub explain: bool,
    /// `MARKSTEP_CHECK_NAN`: a step in which a NaN or an infinity reaches a result gives [`Error::NotFinite`], which names the op that
    /// made it, and its updates are undone.
    pub check_nan: bool,
    /// Off only to measure what equality saturation gains by itself.
    pub(crate) saturates: bool,
    /// Changes the target, so that tests can reach with small steps what only large ones would.
    pub(crate) retarget: fn(Target) -> Target,
    /// On only to test that no padding reaches a result.
    pub(crate) pads_with_nan: bool,
    /// Lets tests run the kernels on each vector unit.
    pub(crate) widest_unit: Unit,
}

impl Default for Config {
    fn default() -> Config {
        Config {
            backend: BackendKind::default(),
            platform: Platform::default(),
            plugin: None,
            dry_run: None,
            offline: false,
            cpu_devices: 1,
            memory_fraction: None,
            preallocate: None,
            visible_devices: None,
            matmul_precision: MatmulPrecision::default(),
            deterministic: false,
            parameter_limit: DEFAULT_PARAMETER_LIMIT,
            rewrite: RewriteLevel::default(),
            kernels: true,
            padding: true,
            dynamic_batching: true,
            tune_process: true,
            cache_entries: 256,
            cache_dir: user_folder().map(|folder| folder.join("programs")),
            cache_bytes: 2 << 30,
            max_pending: 5_000_000,
            dump_dir: None,
            explain: false,
            check_nan: false,
            saturates: true,
            retarget: |target| target,
            pads_with_nan: false,
            widest_unit: Unit::Avx512,
        }
    }
}

fn user_folder() -> Option<PathBuf> {
    dirs::cache_dir().map(|cache| cache.join("markstep"))
}

/// XLA starts several threads for each.
const MAX_CPU_DEVICES: usize = 256;

const SWITCH: &[(&str, bool)] =
    &[("1", true), ("0", false), ("on", true), ("off", false), ("true", true), ("false", false)];

impl Config {
    /// The defaults, overridden by the `MARKSTEP_*` variables that are set and not empty.
    pub fn from_env() -> Result<Config> {
        use {BackendKind as B, MatmulPrecision as M, RewriteLevel as R};
        let default = Config::default();
        let backends = [("pjrt", B::Pjrt), ("interpreter", B::Interpreter), ("xla-rs", B::XlaRs)];
        let platforms = [("cpu", Platform::Cpu), ("cuda", Platform::Cuda), ("tpu", Platform::Tpu)];
        let levels = [("off", R::Off), ("exact", R::Exact), ("default", R::Default)];
        let precisions = [("f32", M::F32), ("tf32", M::Tf32), ("bf16", M::Bf16), ("int8", M::Int8)];
        let cache_dir = variable("MARKSTEP_CACHE_DIR").map(PathBuf::from).or(default.cache_dir);
        let uses_disk = choice("MARKSTEP_CACHE", SWITCH)?.unwrap_or(true);
        Ok(Config {
            backend: choice("MARKSTEP_BACKEND", &backends)?.unwrap_or(default.backend),
            platform: choice("MARKSTEP_PLATFORM", &platforms)?.unwrap_or_default(),
            plugin: variable("MARKSTEP_PLUGIN").map(PathBuf::from),
            dry_run: choice("MARKSTEP_DRY_RUN", &Gpu::NAMES)?,
            offline: choice("MARKSTEP_OFFLINE", SWITCH)?.unwrap_or(default.offline),
            cpu_devices: number("MARKSTEP_CPU_DEVICES")?.unwrap_or(default.cpu_devices),
            memory_fraction: parsed("MARKSTEP_MEMORY_FRACTION", "a number such as 0.5", |it| {
                it.parse().ok()
            })?,
            preallocate: choice("MARKSTEP_PREALLOCATE", SWITCH)?,
            visible_devices: parsed("MARKSTEP_VISIBLE_DEVICES", "a list such as 0,2", |list| {
                list.split(',').map(|id| id.trim().parse().ok()).collect()
            })?,
            matmul_precision: choice("MARKSTEP_MATMUL_PRECISION", &precisions)?.unwrap_or_default(),
            deterministic: choice("MARKSTEP_DETERMINISTIC", SWITCH)?.unwrap_or(default.deterministic),
            parameter_limit: number("MARKSTEP_PARAMETER_LIMIT")?.unwrap_or(default.parameter_limit),
            rewrite: choice("MARKSTEP_REWRITE", &levels)?.unwrap_or(default.rewrite),
            kernels: choice("MARKSTEP_KERNELS", SWITCH)?.unwrap_or(default.kernels),
            padding: choice("MARKSTEP_PADDING", SWITCH)?.unwrap_or(default.padding),
            dynamic_batching: choice("MARKSTEP_DYNAMIC_BATCHING", SWITCH)?
                .unwrap_or(default.dynamic_batching),
            tune_process: choice("MARKSTEP_TUNE_PROCESS", SWITCH)?.unwrap_or(default.tune_process),
            cache_entries: number("MARKSTEP_CACHE_ENTRIES")?.unwrap_or(default.cache_entries),
            cache_dir: cache_dir.filter(|_| uses_disk),
            cache_bytes: number("MARKSTEP_CACHE_BYTES")?.unwrap_or(default.cache_bytes),
            max_pending: number("MARKSTEP_MAX_PENDING")?.unwrap_or(default.max_pending),
            dump_dir: variable("MARKSTEP_DUMP").map(PathBuf::from),
            explain: choice("MARKSTEP_EXPLAIN", SWITCH)?.unwrap_or(default.explain),
            check_nan: choice("MARKSTEP_CHECK_NAN", SWITCH)?.unwrap_or(default.check_nan),
            saturates: default.saturates,
            retarget: default.retarget,
            pads_with_nan: default.pads_with_nan,
            widest_unit: default.widest_unit,
        })
    }

    pub(super) fn check(&self) -> Result<()> {
        if !(1..=MAX_CPU_DEVICES).contains(&self.cpu_devices) {
            let asked = self.cpu_devices;
            return Err(Error::Config(format!(
                "there can be 1 to {MAX_CPU_DEVICES} CPU devices, not {asked}"
            )));
        }
        self.check_plugin_settings().map_err(Error::Config)?;
        let floors = [
            ("the parameter limit", self.parameter_limit, MIN_LIMIT),
            ("the number of cache entries", self.cache_entries, 1),
            ("the number of pending ops", self.max_pending, 1),
        ];
        match floors.into_iter().find(|(_, value, floor)| value < floor) {
            Some((name, value, floor)) => {
                Err(Error::Config(format!("{name} must be at least {floor}, not {value}")))
            }
            None => Ok(()),
        }
    }

    fn check_plugin_settings(&self) -> Result<(), String> {
        let is_for_gpu = self.platform != Platform::Cpu || self.gpu_options().is_set();
        if self.backend == BackendKind::XlaRs && (self.plugin.is_some() || is_for_gpu) {
            return Err("the backend xla-rs runs on the CPU, and takes no plugin and no GPU setting".into());
        }
        if let Some(fraction) = self.memory_fraction.filter(|&it| !(it > 0.0 && it <= 1.0)) {
            return Err(format!("the memory fraction must be above 0 and at most 1, not {fraction}"));
        }
        let Some(ids) = &self.visible_devices else { return Ok(()) };
        // A plugin keeps them as a set of C ints, so any other order would number the devices wrongly.
        if ids.is_sorted_by(|a, b| a < b) && ids.last().is_some_and(|&last| i32::try_from(last).is_ok()) {
            return Ok(());
        }
        Err(format!("the visible devices must be one or more GPU numbers in increasing order, not {ids:?}"))
    }

    fn gpu_options(&self) -> GpuOptions {
        let visible_devices =
            self.visible_devices.as_ref().map(|ids| ids.iter().map(|&id| id as i64).collect());
        GpuOptions {
            memory_fraction: self.memory_fraction,
            preallocate: self.preallocate,
            visible_devices,
            node: None,
        }
    }

    /// Which plugin to start, and with what. It fails if the machine lacks the platform's devices.
    pub(crate) fn plugin(&self) -> Result<(PluginSource, GpuOptions)> {
        let lacking =
            |why: &str| Error::Plugin(format!("{why}. Unset MARKSTEP_PLATFORM to compute on the CPU"));
        let mut options = self.gpu_options();
        let package = match self.platform {
            Platform::Cpu => Package::cpu(),
            Platform::Cuda => {
                let gpus = hardware::Gpus::find().map_err(|why| lacking(&why))?;
                options.visible_devices = options.visible_devices.or_else(|| gpus.own());
                options.node = Some(processes()?).filter(|&(_, count)| count > 1);
                Ok(Package::cuda(gpus.cuda))
            }
            Platform::Tpu if hardware::has_tpu() => Ok(Package::tpu()),
            Platform::Tpu => Err(lacking("this machine has no TPU")),
        };
        let source = match &self.plugin {
            Some(path) => PluginSource::File(path.clone()),
            None => self.installed(package?),
        };
        Ok((source, options))
    }

    /// A dry run has no values to check.
    pub(crate) fn checks_nan(&self) -> bool {
        self.check_nan && self.dry_run.is_none()
    }

    pub(crate) fn pads(&self) -> bool {
        self.padding && self.rewrite >= RewriteLevel::Default
    }

    /// The plugin that compiles for a dry run.
    pub(super) fn compiler_plugin(&self) -> PluginSource {
        self.plugin.clone().map_or_else(|| self.installed(Package::cuda_compiler(13)), PluginSource::File)
    }

    fn installed(&self, package: Package) -> PluginSource {
        PluginSource::Installed { package, folder: user_folder(), offline: self.offline }
    }

    pub(super) fn described_devices(&self) -> usize {
        self.visible_devices.as_ref().map_or(self.cpu_devices, Vec::len)
    }
}

fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

fn parsed<T>(name: &str, expected: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<Option<T>> {
    let read = |value: OsString| {
        parse(value.to_string_lossy().trim())
            .ok_or_else(|| Error::Config(format!("{name} must be {expected}, not {value:?}")))
    };
    variable(name).map(read).transpose()
}

fn choice<T: Copy>(name: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
    let words: Vec<&str> = choices.iter().map(|(word, _)| *word).collect();
    parsed(name, &format!("one of {}", words.join(", ")), |value| {
        choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(value)).map(|&(_, choice)| choice)
    })
}

fn number<T: std::str::FromStr>(name: &str) -> Result<Option<T>> {
    parsed(name, "a whole number", |value| value.parse().ok())
}
