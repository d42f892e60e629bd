//! Redirects a library's calls to `getenv` and `__cxa_atexit`, under glibc's loader.

mod objects;
mod stub;

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use libloading::Library;
use parking_lot::Mutex;

/// What a redirected `getenv` gives in place of the process's own values. The last entry for a name counts.
type Variables = Mutex<Vec<(CString, CString)>>;

/// Those of the libraries that [`load`] brings in, and those of one that the program links.
static VARIABLES: [Variables; 2] = [const { Mutex::new(Vec::new()) }; 2];
const LOADED: usize = 0;
#[cfg(feature = "xla-rs")]
const LINKED: usize = 1;

unsafe extern "C" fn getenv<const LIBRARIES: usize>(name: *const c_char) -> *const c_char {
    // SAFETY: the caller meets the contract of C's `getenv`.
    let wanted = unsafe { CStr::from_ptr(name) };
    match VARIABLES[LIBRARIES].lock().iter().rfind(|(name, _)| name.as_c_str() == wanted) {
        // No entry is ever removed, so the text stays where it is.
        Some((_, value)) => value.as_ptr(),
        // SAFETY: as above.
        None => unsafe { libc::getenv(name) },
    }
}

/// Stands in for `__cxa_atexit`. An exit handler of ours could not stop XLA's threads in time: handlers run newest first,
/// and a compile registers more as it goes.
extern "C" fn forget_destructor(
    _destructor: *mut c_void,
    _object: *mut c_void,
    _library: *mut c_void,
) -> c_int {
    0
}

/// Loads a library that sees these `variables`, and whose statics `exit` does not destroy. So it must never be unloaded. One
/// that the process has loaded already is left as it is. `path` is absolute.
///
/// # Safety
/// The library's initialisers run.
pub unsafe fn load(path: &Path, variables: &[(&CStr, &CStr)]) -> Result<Library, libloading::Error> {
    stay_loaded();
    let find = || objects::find(|object| object.name.as_bytes() == path.as_os_str().as_bytes());
    let redirect = || {
        let Some(library) = find() else { return };
        VARIABLES[LOADED].lock().extend(variables.iter().map(|&(name, value)| (name.into(), value.into())));
        // SAFETY: each function has the signature of the one that it replaces, and stays loaded.
        unsafe {
            library.redirect(c"getenv", getenv::<LOADED> as *const ());
            library.redirect(c"__cxa_atexit", forget_destructor as *const ());
        }
    };
    // If the stub fails because of the library, loading that directly gives the reason.
    // SAFETY: the caller's contract.
    let _stub = find().is_none().then(|| unsafe { stub::load(path, &redirect) });
    // SAFETY: as above.
    unsafe { Library::new(path) }
}

/// From now on, the library that defines `symbol` sees this value.
#[cfg(feature = "xla-rs")]
pub fn set_variable_for_library_of(symbol: &CStr, name: &CStr, value: CString) {
    stay_loaded();
    // SAFETY: the name ends in NUL.
    let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, symbol.as_ptr()) };
    if let Some(library) = objects::find(|object| object.contains(address.addr())) {
        VARIABLES[LINKED].lock().push((name.into(), value));
        // SAFETY: the function has the signature of the one that it replaces, and stays loaded.
        unsafe { library.redirect(c"getenv", getenv::<LINKED> as *const ()) };
    }
}

/// The shared library that holds this copy of markstep, unless the program itself does.
pub fn own_library() -> Option<CString> {
    let own = objects::find(|object| object.contains((&raw const VARIABLES).addr()))?;
    Some(own.name).filter(|name| !name.is_empty())
}

/// Keeps `dlclose` from unmapping markstep, whose functions a library that is never unloaded is about to hold.
pub fn stay_loaded() {
    if let Some(name) = own_library() {
        // SAFETY: the name ends in NUL, and nothing new is loaded.
        unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE) };
    }
}
