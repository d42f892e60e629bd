//! A client's devices, and the target that they make.

use super::admission::Admission;
use super::api::{self, Api, Failure};
use super::donated::Donated;
use super::spares::Spares;
use super::sys::{self, Handle};
use crate::backend::cpu;
use crate::target::Target;

/// That of the oldest GPU that XLA supports, for a plugin that does not say.
const OLDEST_CAPABILITY: [u32; 2] = [5, 2];

pub struct Device {
    pub handle: Handle,
    pub id: i64,
    /// Such as a GPU's model.
    pub kind: String,
    capability: Option<[u32; 2]>,
    /// The most that the plugin will allocate on it, which for a GPU follows from the memory fraction.
    memory_bytes: Option<usize>,
    pub donated: Donated,
    pub admission: Admission,
    /// Only a GPU has them.
    pub spares: Option<Spares>,
}

impl Device {
    /// # Safety
    /// `handle` must be a device of `client`, which must live for ever.
    pub unsafe fn describe(
        api: &'static Api,
        client: Handle,
        platform: &str,
        handle: Handle,
    ) -> Result<Device, Failure> {
        // SAFETY: the device owns its description, which owns the string.
        unsafe {
            let described = api.call(sys::DeviceGetDescription { device: handle, ..Default::default() })?;
            let device_description = described.device_description;
            let kind = api.call(sys::DescriptionKind { device_description, ..Default::default() })?;
            // Not every allocator keeps statistics.
            let stats = api.call(sys::DeviceMemoryStats { device: handle, ..Default::default() }).ok();
            let stats = stats.filter(|it| it.bytes_limit_is_set && it.bytes_limit > 0);
            Ok(Device {
                handle,
                id: api.call(sys::DescriptionId { device_description, id: 0 })?.id.into(),
                kind: api::text(kind.device_kind, kind.device_kind_size),
                capability: capability(api, device_description),
                memory_bytes: stats.map(|it| it.bytes_limit as usize),
                donated: Donated::default(),
                admission: Admission::new(api),
                spares: (platform == "cuda").then(|| Spares::new(api, client, handle)),
            })
        }
    }
}

/// # Safety
/// The description must be live.
unsafe fn capability(api: &Api, device_description: Handle) -> Option<[u32; 2]> {
    // SAFETY: the description owns the list and its strings, and a value's type says what its union holds.
    let text = unsafe {
        let listed =
            api.call(sys::DescriptionAttributes { device_description, ..Default::default() }).ok()?;
        let mut attributes = (0..listed.num_attributes).map(|index| &(*listed.attributes.add(index)).fields);
        let found = attributes.find(|it| {
            it.r#type == sys::NAMED_STRING && api::text(it.name.cast(), it.name_size) == "compute_capability"
        })?;
        api::text(std::ptr::with_exposed_provenance(found.int64_value as usize), found.value_size)
    };
    // A letter may follow, as in `9.0a`.
    let (major, minor) = text.trim_end_matches(char::is_alphabetic).split_once('.')?;
    Some([major.parse().ok()?, minor.parse().ok()?])
}

/// A program may run on any of the devices, so it is planned for the oldest and the smallest.
pub fn target(platform: &str, devices: &[Device]) -> Target {
    let capability = devices.iter().map(|it| it.capability.unwrap_or(OLDEST_CAPABILITY)).min();
    let gpu = Target::gpu(capability.unwrap_or(OLDEST_CAPABILITY));
    let target = match platform {
        "cpu" => return cpu::target(),
        "cuda" => gpu,
        // It is the same compiler, without NVIDIA's libraries.
        "rocm" => Target { compile_options: gpu.compile_options, ..Target::ACCELERATOR },
        _ => Target::ACCELERATOR,
    };
    Target { memory_bytes: devices.iter().filter_map(|it| it.memory_bytes).min(), ..target }
}
