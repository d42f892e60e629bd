//! One client for each plugin and number of CPU devices, shared by the whole process.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use super::admission::Permit;
use super::api::{self, Api, Failure};
use super::client_options::{self, GpuOptions, NamedValue};
use super::device::{self, Device};
use super::handler_table::HandlerTable;
use super::install::{self, PluginSource};
use super::options::Compiler;
use super::sys::{self, Handle};
use super::{handlers, hardware};
use crate::backend::cpu::{environment, tuning};
use crate::backend::loader;
use crate::target::Target;
use crate::types::{Error, Result};

const NEEDS_GPU: &str = "the memory fraction, preallocation and visible devices are settings for a GPU, and this is a \
                         CPU plugin. Set MARKSTEP_PLATFORM=cuda, or MARKSTEP_PLUGIN to a GPU plugin, or unset them";

pub struct Client {
    pub api: &'static Api,
    pub handle: Handle,
    pub devices: Vec<Device>,
    pub has_kernels: bool,
    pub handler_table: HandlerTable,
    pub spans_processes: bool,
    pub platform: String,
    pub compiler: Compiler,
    pub identity: String,
}

// SAFETY: PJRT clients and devices may be used from any thread, and these handles are never destroyed.
unsafe impl Sync for Client {}

/// A plugin may be initialised only once, however many clients it makes or fails to make.
struct Plugin {
    path: PathBuf,
    api: &'static Api,
    /// It is the pinned CPU plugin, or a copy.
    is_pinned: bool,
    /// The file and XLA's flags as they were when it was loaded, since XLA reads neither again.
    identity: String,
    /// Each with the number of CPU devices and the options that it was asked for.
    clients: Vec<(usize, GpuOptions, &'static Client)>,
}

static PLUGINS: Mutex<Vec<Plugin>> = Mutex::new(Vec::new());

impl Client {
    pub fn is_cpu(&self) -> bool {
        self.platform == "cpu"
    }

    /// Waits until `device` has room for a launch on `devices`. Only a CPU that can run collectives needs a permit.
    pub fn admit(&'static self, device: usize, devices: &[usize]) -> Option<Permit> {
        (self.devices.len() > 1 && self.is_cpu())
            .then(|| self.devices[device].admission.wait_for_room(devices))
    }

    /// Where XLA may keep its timings of kernels, within the disk cache. It leaves it to us to tell versions and GPUs apart.
    pub fn autotuning_folder(&self, cache: &Path) -> Option<String> {
        self.compiler.target.capability?;
        let folder = cache.join(format!("autotuning-{:016x}", xxh3_64(self.identity.as_bytes())));
        std::fs::create_dir_all(&folder).ok()?;
        folder.into_os_string().into_string().ok()
    }

    pub fn shared(source: &PluginSource, cpu_devices: usize, gpu: &GpuOptions) -> Result<&'static Client> {
        if source.is_default_cpu() && gpu.is_set() {
            return Err(Error::Config(NEEDS_GPU.into()));
        }
        let path = source.locate()?;
        let unusable = |why: String| {
            let remedy = source.remedy(&path);
            Error::Plugin(format!("{} is not a usable PJRT plugin: {why}. {remedy}", path.display()))
        };
        let failed = |failure: Failure| {
            Error::Plugin(format!("{} failed to start: {}", path.display(), failure.message))
        };
        let canonical = path.canonicalize().map_err(|error| unusable(error.to_string()))?;
        let mut plugins = PLUGINS.lock();
        let position = plugins.iter().position(|plugin| plugin.path == canonical).unwrap_or(plugins.len());
        if position == plugins.len() {
            let is_pinned = install::is_pinned(&canonical);
            let own_flags = if is_pinned { Target::CPU_FLAGS } else { "" };
            let flags = (own_flags, environment::compiler_flags());
            let api = Box::leak(Box::new(Api::load(&canonical, own_flags).map_err(unusable)?));
            // SAFETY: the call takes no arguments.
            unsafe { api.call(sys::PluginInitialize {}) }.map_err(failed)?;
            let identity = format!("{:?}", (source.identity(&canonical), flags));
            plugins.push(Plugin { path: canonical, api, is_pinned, identity, clients: Vec::new() });
        }
        let plugin = &mut plugins[position];
        if plugin.is_pinned && gpu.is_set() {
            return Err(Error::Config(NEEDS_GPU.into()));
        }
        let serves = |(asked, _, client): &&(usize, _, &Client)| *asked == cpu_devices || !client.is_cpu();
        match plugin.clients.iter().find(serves) {
            Some((_, options, client)) if options == gpu => Ok(client),
            Some((.., client)) if client.is_cpu() => Err(Error::Config(NEEDS_GPU.into())),
            // A second client would compete with the first for the same memory.
            Some((_, options, _)) => Err(Error::Config(format!(
                "{} has started with {options:?}, which cannot change within a process",
                path.display()
            ))),
            None => {
                let client = Client::create(plugin, cpu_devices, gpu).map_err(failed)?;
                if client.has_kernels && plugin.clients.iter().all(|(.., other)| !other.has_kernels) {
                    let _writing = client.handler_table.write();
                    handlers::register_all(client.api).map_err(failed)?;
                }
                tuning::keep_freed_blocks();
                let client = Box::leak(Box::new(client));
                plugin.clients.push((cpu_devices, gpu.clone(), client));
                Ok(client)
            }
        }
    }

    fn create(plugin: &Plugin, cpu_devices: usize, gpu: &GpuOptions) -> Result<Client, Failure> {
        let Plugin { api, is_pinned, .. } = *plugin;
        let (for_cpu, spans_processes) =
            ([client_options::cpu_device_count(cpu_devices)], gpu.node.is_some());
        // Other platforms refuse that option, and only a client can say which platform a plugin is for.
        let (mut handle, mut platform) = if is_pinned {
            open(api, &for_cpu, false)
        } else {
            open(api, &gpu.named_values(), spans_processes)
        }?;
        if platform == "cpu" && !is_pinned {
            // SAFETY: nothing else has seen this client.
            unsafe { api.call(sys::ClientDestroy { client: handle }) }?;
            if gpu.is_set() {
                return Err(Failure::new(NEEDS_GPU));
            }
            (handle, platform) = open(api, &for_cpu, false)?;
        }
        // SAFETY: the client is live, and owns the string and the list.
        let (version, devices) = unsafe {
            let version = api.call(sys::ClientPlatformVersion { client: handle, ..Default::default() })?;
            let listed = api.call(sys::ClientAddressableDevices { client: handle, ..Default::default() })?;
            let devices = (0..listed.num_addressable_devices).map(|index| {
                Device::describe(api, handle, &platform, *listed.addressable_devices.add(index))
            });
            let version = api::text(version.platform_version, version.platform_version_size);
            (version, devices.collect::<Result<Vec<_>, _>>()?)
        };
        if devices.is_empty() {
            return Err(Failure::new("it has no device"));
        }
        let compiler = Compiler::new(device::target(&platform, &devices), &plugin.path, api.minor_version);
        let libraries = (platform == "cuda").then(|| nvidia_libraries(&plugin.path));
        let software = (&platform, version, api.minor_version, &plugin.identity, libraries);
        let kinds = BTreeSet::from_iter(devices.iter().map(|device| &device.kind));
        // A compiled program holds the names of the kernels that it calls.
        let kernels = is_pinned.then(loader::copy_id);
        let identity = format!("{:?}", (software, kernels, kinds, processor_features()));
        Ok(Client {
            api,
            handle,
            devices,
            has_kernels: is_pinned,
            handler_table: HandlerTable::of(&plugin.path),
            spans_processes,
            platform,
            compiler,
            identity,
        })
    }
}

/// A new client, with the name of its platform.
fn open(api: &Api, options: &[NamedValue], spans_processes: bool) -> Result<(Handle, String), Failure> {
    let callbacks = match spans_processes {
        #[cfg(feature = "mpi")]
        true => super::key_values::callbacks(),
        _ => Default::default(),
    };
    let arguments =
        sys::ClientCreate { create_options: options.as_ptr(), num_options: options.len(), ..callbacks };
    // SAFETY: the options outlive the call, and the client owns its name.
    unsafe {
        let client = api.call(arguments)?.client;
        let name = api.call(sys::ClientPlatformName { client, ..Default::default() })?;
        Ok((client, api::text(name.platform_name, name.platform_name_size)))
    }
}

/// Their versions, since a compiled program names algorithms of cuDNN and cuBLAS by numbers that change between them.
fn nvidia_libraries(plugin: &Path) -> String {
    // The plugin prefers the wheels beside it to the system's libraries.
    let wheels = install::nvidia_wheels(plugin);
    let has_wheel = |name: &&str| wheels.iter().any(|wheel| wheel.contains(name));
    let of_system = (!["cudnn", "cublas"].iter().all(has_wheel)).then(hardware::library_versions);
    format!("{wheels:?} {of_system:?}")
}

/// XLA generates code for the exact processor that it runs on.
fn processor_features() -> String {
    let description = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let first_core = description.lines().take_while(|line| !line.is_empty());
    let wanted = ["model name", "flags", "Features", "CPU part"];
    first_core.filter(|line| wanted.iter().any(|name| line.starts_with(name))).collect()
}
