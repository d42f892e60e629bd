//! Without glibc's loader nothing is redirected, and XLA sees the process as any library does.

use std::ffi::{CStr, CString};
use std::path::Path;

use libloading::Library;

/// # Safety
/// The library's initialisers run.
pub unsafe fn load(path: &Path, _: &[(&CStr, &CStr)]) -> Result<Library, libloading::Error> {
    // SAFETY: the caller's contract.
    unsafe { Library::new(path) }
}

#[cfg(feature = "xla-rs")]
pub fn set_variable_for_library_of(_: &CStr, _: &CStr, _: CString) {}

pub fn own_library() -> Option<CString> {
    None
}

/// macOS never unloads a library that has thread-locals, and musl never unloads any.
#[cfg(feature = "mpi")]
pub fn stay_loaded() {}
