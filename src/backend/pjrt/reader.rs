//! Copies from a GPU through its driver.
//!
//! The plugin would hear of the end of the run through a callback, start the copy on a second thread, and hear of its end through
//! another callback. The GPU idles all that while, in a loop that reads a loss or a token. Here the reading thread itself waits for the run, and copies.

use super::api::{Api, Failure};
use super::driver;
use super::sys::{self, Handle};

/// `CU_STREAM_PER_THREAD`, so that a read waits for no other thread's.
const OWN_STREAM: isize = 2;

/// That of one device.
pub struct Reader {
    api: &'static Api,
    /// The device's primary context, which is XLA's too.
    context: usize,
}

impl Reader {
    /// `None` if the plugin cannot order a stream of ours behind its runs.
    ///
    /// # Safety
    /// The device must be a live one of the CUDA plugin, which keeps arrays dense and row-major.
    pub unsafe fn new(api: &'static Api, device: Handle) -> Option<Reader> {
        let mut number = 0;
        let mut context = 0;
        // SAFETY: the device is live, and each pointer is to a local.
        unsafe {
            api.extension(sys::WAIT_ON_STREAM)?;
            let ordinal =
                api.call(sys::DeviceHardwareId { device, local_hardware_id: 0 }).ok()?.local_hardware_id;
            driver::device(&raw mut number, ordinal).ok()?;
            driver::retain_context(&raw mut context, number).ok()?;
        }
        Some(Reader { api, context })
    }

    /// Waits for the array.
    ///
    /// # Safety
    /// The buffer must be a live one of this device, and as long as `bytes`.
    pub unsafe fn read(&self, buffer: Handle, bytes: &mut [u8]) -> Result<(), Failure> {
        let mut wait =
            sys::WaitOnStream { struct_size: size_of::<sys::WaitOnStream>(), stream: OWN_STREAM, buffer };
        // SAFETY: the caller's contract. The copy has ended by the time that the stream is synchronized.
        unsafe {
            self.api.call_extension(sys::WAIT_ON_STREAM, (&raw mut wait).cast())?;
            let memory = self.api.call(sys::BufferMemory { buffer, ..Default::default() })?.device_memory_ptr;
            driver::push_context(self.context).map_err(Failure::new)?;
            // A copy into ordinary memory may hold up other threads' calls of the driver while it waits.
            let copied = driver::synchronize(OWN_STREAM)
                .and_then(|()| {
                    driver::copy_to_host(bytes.as_mut_ptr(), memory.addr(), bytes.len(), OWN_STREAM)
                })
                .and_then(|()| driver::synchronize(OWN_STREAM));
            copied.and(driver::pop_context(&mut 0)).map_err(Failure::new)
        }
    }
}
