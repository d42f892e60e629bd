//! What runs programs. A backend knows nothing of caches, plans or tensors, and all FFI lives here.

pub mod cpu;
pub mod dry_run;
mod interpreter;
mod loader;
#[cfg(feature = "mpi")]
pub mod mpi;
mod pjrt;
#[cfg(feature = "xla-rs")]
pub mod xla_rs;

use std::any::Any;
use std::borrow::Cow;
use std::path::PathBuf;
use std::sync::Arc;

pub use dry_run::DryRun;
pub use dry_run::gpu::Gpu;
pub use dry_run::work::Work;
pub use interpreter::Interpreter;
pub use pjrt::{Described, GpuOptions, Package, Pjrt, PluginSource, hardware};
use smallvec::SmallVec;

use crate::ir::Graph;
use crate::target::Target;
use crate::types::{Error, Literal, Result, Type};

/// This process's index, and the number of processes.
pub fn processes() -> Result<(usize, usize)> {
    #[cfg(feature = "mpi")]
    return mpi::processes();
    #[cfg(not(feature = "mpi"))]
    Ok((0, 1))
}

/// A segment ready to compile. Each backend reads the form that it understands.
pub struct Program {
    pub graph: Graph,
    /// `graph` as a serialized `HloModuleProto`.
    pub hlo: Vec<u8>,
    /// The inputs whose memory an output may take over.
    pub donated: Vec<usize>,
    /// The [id](Backend::device_id) of each replica's device. Any other program has none, and runs on any one device.
    pub replicas: Vec<i64>,
    /// A GPU must give the same bits at every run.
    pub is_deterministic: bool,
    /// That of the disk cache, in which the compiler may keep what it learns.
    pub cache_folder: Option<PathBuf>,
}

impl Program {
    /// For one device. `donations` are as for [`hlo::lower_for`](crate::hlo::lower_for).
    #[cfg(any(test, feature = "internals"))]
    pub fn new(graph: Graph, donations: &[(usize, usize)]) -> Program {
        Program::of(crate::hlo::lower(&graph, donations), graph, donations)
    }

    /// `hlo` was lowered from the other two.
    pub fn of(hlo: Vec<u8>, graph: Graph, donations: &[(usize, usize)]) -> Program {
        let (donated, replicas) = (donations.iter().map(|pair| pair.0).collect(), Vec::new());
        Program { graph, hlo, donated, replicas, is_deterministic: false, cache_folder: None }
    }
}

pub trait Backend: Send + Sync {
    /// Such as `cpu` or `cuda`. It is for messages only.
    fn platform(&self) -> &str;

    fn target(&self) -> Target;

    /// Names everything apart from the program and its options that decides what `compile` produces.
    fn identity(&self) -> &str;

    /// Those that it would compile the program with, in any encoding.
    fn compile_options(&self, program: &Program) -> Vec<u8> {
        let _ = program;
        Vec::new()
    }

    /// Devices are numbered from 0.
    fn device_count(&self) -> usize;

    /// What a compiled collective calls the device. It differs from its number when only some GPUs are visible.
    fn device_id(&self, device: usize) -> i64 {
        device as i64
    }

    /// Whether a collective's replicas may be on the devices of other processes.
    #[cfg_attr(not(feature = "mpi"), expect(dead_code))]
    fn spans_processes(&self) -> bool {
        false
    }

    fn upload(&self, literal: &Literal, device: usize) -> Result<Box<dyn Storage>>;

    /// For data that has yet to be made, which a dry run need never do.
    fn upload_deferred(&self, produce: &Arc<Producer>, ty: &Type, device: usize) -> Result<Box<dyn Storage>> {
        self.upload(&produce(ty)?, device)
    }

    /// The same array on another device. Where devices share memory, the result borrows from `source`.
    fn transfer(&self, source: Lender, ty: &Type, device: usize) -> Result<Box<dyn Storage>> {
        self.upload(&(*source).as_ref().download(ty)?, device)
    }

    /// Whether `storage` can be passed to this backend's executables.
    fn owns(&self, storage: &dyn Storage) -> bool;

    fn compile(&self, program: &Program) -> Result<Box<dyn Executable>>;

    /// Restores what [`Executable::serialize`] wrote for `program`.
    fn load(&self, program: &Program, bytes: &[u8]) -> Result<Box<dyn Executable>> {
        let _ = (program, bytes);
        Err(Error::Compile("this backend stores no executables".into()))
    }

    /// In a dry run, the most that the device has held since the last call.
    fn take_peak_bytes(&self, _device: usize) -> usize {
        0
    }
}

pub trait Executable: Send + Sync {
    /// Queues a run on one device, or on all of this process's replicas. Arguments and outputs are listed device by
    /// device. A failure that comes later is reported by the outputs, and by the completion.
    fn run(&self, devices: &[usize], arguments: &[Argument]) -> Result<Launched>;

    /// `None` if the backend cannot store executables.
    fn serialize(&self) -> Option<Vec<u8>> {
        None
    }

    /// The memory that a run needs beside its arguments and outputs, if known, or else 0.
    fn scratch_bytes(&self) -> usize {
        0
    }

    /// What a run would do. Only a dry run counts it.
    fn work(&self) -> Work {
        Work::default()
    }
}

pub struct Launched {
    pub outputs: Vec<Box<dyn Storage>>,
    /// For each device, unless the run has ended already.
    pub completions: SmallVec<[Arc<dyn Completion>; 1]>,
}

/// The end of a queued run. Unlike an output, it can be held without keeping any memory from being donated.
pub trait Completion: Send + Sync {
    fn is_ready(&self) -> bool;

    fn wait(&self) -> Result<()>;
}

pub struct Argument<'a> {
    pub storage: &'a dyn Storage,
    /// The program has an output to put in its place, and nothing will use the storage again. The run must then
    /// overwrite it, so this is only for storage that [can be donated](Storage::can_be_donated).
    pub expendable: bool,
}

/// An array on a device.
pub trait Storage: Any + Send + Sync {
    /// Waits for the array to be computed and copies it to the host.
    fn download(&self, ty: &Type) -> Result<Literal>;

    /// Waits for the array to be computed.
    fn wait(&self) -> Result<()>;

    /// The end of whatever computes the array, if the backend computes in the background.
    fn completion(&self) -> Option<Arc<dyn Completion>> {
        None
    }

    /// Waits for the array, and gives its bytes, which are copied only if they are not on the host.
    fn host_bytes(&self, ty: &Type) -> Result<Cow<'_, [u8]>> {
        Ok(self.download(ty)?.bytes().to_vec().into())
    }

    /// Whether the memory is another array's, so that no run may overwrite it.
    fn is_borrowed(&self) -> bool {
        false
    }

    /// Whether a run can put an output in this memory.
    fn can_be_donated(&self) -> bool {
        !self.is_borrowed()
    }
}

/// Makes an array on the host.
pub type Producer = dyn Fn(&Type) -> Result<Literal> + Send + Sync;

/// Repeats the element with these bits.
pub fn filler(bits: u64) -> Arc<Producer> {
    Arc::new(move |ty| match bits {
        0 => Literal::zeros(ty.clone()),
        _ => Literal::from_bits(ty.clone(), std::iter::repeat(bits)),
    })
}

/// Keeps an array alive and unchanged for as long as it is held.
pub type Lender = Arc<dyn AsRef<dyn Storage> + Send + Sync>;

impl dyn Storage {
    fn downcast<T: Storage>(&self) -> Option<&T> {
        (self as &dyn Any).downcast_ref()
    }
}
