//! Finds out which accelerators the machine has, before a plugin is fetched for them.

use std::ffi::{c_int, c_uint};

use libloading::Library;

/// What Open MPI and MPICH call a process's index among those of its machine, and their number.
const LOCAL_RANK_VARIABLES: [[&str; 2]; 2] =
    [["OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"], ["MPI_LOCALRANKID", "MPI_LOCALNRANKS"]];

pub struct Gpus {
    count: usize,
    /// The newest major version of CUDA that the driver and all of the GPUs can run.
    pub cuda: u32,
}

impl Gpus {
    /// Asks NVIDIA's driver. The error completes a sentence.
    pub fn find() -> Result<Gpus, String> {
        const NO_DEVICE: c_int = 100;
        const CAPABILITY_ATTRIBUTES: [c_int; 2] = [75, 76];
        // SAFETY: it is the driver, which the plugin would load too. It starts threads, so it is never unloaded.
        let driver = unsafe { Library::new("libcuda.so.1") }
            .map_err(|_| "this machine has no NVIDIA driver: libcuda.so.1 does not load")?;
        let driver = Box::leak(Box::new(driver));
        let checked = |name: &str, status: Option<c_int>| match status {
            Some(0) => Ok(()),
            Some(NO_DEVICE) => Err("NVIDIA's driver finds no GPU".to_string()),
            Some(status) => Err(format!("NVIDIA's driver fails in {name}, with error {status}")),
            None => Err(format!("NVIDIA's driver lacks {name}")),
        };
        macro_rules! call {
            ($name:literal($($argument:expr => $ty:ty),*)) => {
                // SAFETY: the signature is that of `cuda.h`, and each pointer is to a local.
                checked($name, unsafe { driver.get::<unsafe extern "C" fn($($ty),*) -> c_int>($name).ok().map(|it| it($($argument),*)) })?
            };
        }
        let (mut version, mut count, mut oldest) = (0, 0, [c_int::MAX; 2]);
        call!("cuInit"(0 => c_uint));
        call!("cuDriverGetVersion"(&raw mut version => *mut c_int));
        call!("cuDeviceGetCount"(&raw mut count => *mut c_int));
        checked("", Some(if count > 0 { 0 } else { NO_DEVICE }))?;
        for ordinal in 0..count {
            let (mut device, mut capability) = (0, [0; 2]);
            call!("cuDeviceGet"(&raw mut device => *mut c_int, ordinal => c_int));
            for (part, attribute) in capability.iter_mut().zip(CAPABILITY_ATTRIBUTES) {
                call!("cuDeviceGetAttribute"(part => *mut c_int, attribute => c_int, device => c_int));
            }
            oldest = oldest.min(capability);
        }
        let cuda = match version {
            13_000.. if oldest >= [7, 5] => 13,
            12_010.. => 12,
            _ => {
                let (major, minor) = (version / 1000, version % 1000 / 10);
                return Err(format!("NVIDIA's driver runs only CUDA {major}.{minor}, and XLA needs 12.1"));
            }
        };
        Ok(Gpus { count: count as usize, cuda })
    }

    /// This process's share of them, if a launcher has started several on this machine. With too few, they take turns.
    pub fn own(&self) -> Option<Vec<i64>> {
        let under_mpi =
            LOCAL_RANK_VARIABLES.iter().find_map(|[index, count]| number(index).zip(number(count)));
        let (index, processes) = under_mpi.or_else(place_under_slurm)?;
        let each = (self.count / processes.max(1)).max(1);
        (processes > 1).then(|| (0..each).map(|it| ((index * each + it) % self.count) as i64).collect())
    }
}

fn number(variable: &str) -> Option<usize> {
    std::env::var(variable).ok()?.parse().ok()
}

/// This task's index among those of its node, and their number. Only `srun` sets the step's variables, so a batch script's
/// own process keeps every GPU.
fn place_under_slurm() -> Option<(usize, usize)> {
    // Slurm then shows each task only its own GPUs.
    if std::env::var_os("SLURM_GPUS_PER_TASK").is_some() {
        return None;
    }
    let mut node = number("SLURM_NODEID")?;
    // `2(x3),1` is two tasks on each of three nodes, and one on the fourth.
    for group in std::env::var("SLURM_STEP_TASKS_PER_NODE").ok()?.split(',') {
        let (tasks, nodes) = group.trim_end_matches(')').split_once("(x").unwrap_or((group, "1"));
        match node.checked_sub(nodes.parse().ok()?) {
            Some(later) => node = later,
            None => return number("SLURM_LOCALID").zip(tasks.parse().ok()),
        }
    }
    None
}

/// The versions of the cuDNN and the cuBLAS that the system's loader finds.
pub fn library_versions() -> Vec<Option<usize>> {
    let version = |(file, function): (&str, &str)| {
        // SAFETY: the plugin would load the same library, and each function takes nothing and returns a `size_t`.
        unsafe { Some(Library::new(file).ok()?.get::<unsafe extern "C" fn() -> usize>(function).ok()?()) }
    };
    let libraries = [
        ("libcudnn.so.9", "cudnnGetVersion"),
        ("libcublasLt.so.12", "cublasLtGetVersion"),
        ("libcublasLt.so.13", "cublasLtGetVersion"),
    ];
    libraries.map(version).into()
}

pub fn has_tpu() -> bool {
    const GOOGLE: &str = "0x1ae0";
    // Google's virtual network cards and disks have the same vendor.
    const CHIPS: [&str; 7] = ["0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"];
    std::fs::read_dir("/sys/bus/pci/devices").into_iter().flatten().flatten().any(|device| {
        let id = |name| std::fs::read_to_string(device.path().join(name)).unwrap_or_default();
        id("vendor").trim() == GOOGLE && CHIPS.contains(&id("device").trim())
    })
}
