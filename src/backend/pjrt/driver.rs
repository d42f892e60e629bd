//! The parts of NVIDIA's driver (`cuda.h`) that markstep calls itself.

use std::ffi::c_int;
use std::sync::OnceLock;

use libloading::Library;

const NO_DEVICE: c_int = 100;

/// The error completes a sentence, as do those of the calls.
fn library() -> Result<&'static Library, String> {
    static DRIVER: OnceLock<Option<Library>> = OnceLock::new();
    // SAFETY: it is the driver, which the plugin would load too. It starts threads, so it is never unloaded.
    let driver = DRIVER.get_or_init(|| unsafe { Library::new("libcuda.so.1") }.ok());
    driver.as_ref().ok_or_else(|| "this machine has no NVIDIA driver: libcuda.so.1 does not load".into())
}

pub fn no_device() -> String {
    "NVIDIA's driver finds no GPU".into()
}

fn checked(name: &str, status: Option<c_int>) -> Result<(), String> {
    match status {
        Some(0) => Ok(()),
        Some(NO_DEVICE) => Err(no_device()),
        Some(status) => Err(format!("NVIDIA's driver fails in {name}, with error {status}")),
        None => Err(format!("NVIDIA's driver lacks {name}")),
    }
}

macro_rules! functions {
    ($($name:ident $symbol:literal($($argument:ident: $ty:ty),*);)*) => {$(
        /// # Safety
        /// The arguments must meet the function's contract in `cuda.h`.
        pub unsafe fn $name($($argument: $ty),*) -> Result<(), String> {
            type Function = unsafe extern "C" fn($($ty),*) -> c_int;
            static FUNCTION: OnceLock<Option<Function>> = OnceLock::new();
            let driver = library()?;
            // SAFETY: the signature is the header's, and the caller vouches for the arguments.
            unsafe {
                let function = FUNCTION.get_or_init(|| driver.get::<Function>($symbol).ok().map(|it| *it));
                checked($symbol, function.map(|function| function($($argument),*)))
            }
        }
    )*};
}

functions! {
    init "cuInit"(flags: u32);
    version "cuDriverGetVersion"(version: *mut c_int);
    device_count "cuDeviceGetCount"(count: *mut c_int);
    device "cuDeviceGet"(device: *mut c_int, ordinal: c_int);
    attribute "cuDeviceGetAttribute"(value: *mut c_int, attribute: c_int, device: c_int);
    retain_context "cuDevicePrimaryCtxRetain"(context: *mut usize, device: c_int);
    push_context "cuCtxPushCurrent_v2"(context: usize);
    pop_context "cuCtxPopCurrent_v2"(context: *mut usize);
    copy_to_host "cuMemcpyDtoHAsync_v2"(host: *mut u8, device: usize, bytes: usize, stream: isize);
    synchronize "cuStreamSynchronize"(stream: isize);
}
