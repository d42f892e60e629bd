//! Loads XLA into a process that is not ours.
//!
//! XLA reads some of its settings only with `getenv`, and has `exit` destroy its statics under threads that still use them.
//! To set a variable or to define a C function would change the whole process. So these calls are redirected in XLA's own
//! table of imports, which no other library uses.

#[cfg(all(target_os = "linux", target_env = "gnu", target_pointer_width = "64"))]
#[path = "glibc/mod.rs"]
mod platform;
#[cfg(not(all(target_os = "linux", target_env = "gnu", target_pointer_width = "64")))]
#[path = "portable.rs"]
mod platform;

use std::any::TypeId;
use std::sync::LazyLock;

pub use platform::load;
#[cfg(feature = "xla-rs")]
pub use platform::set_variable_for_library_of;
#[cfg(feature = "mpi")]
pub use platform::stay_loaded;
use xxhash_rust::xxh3::xxh3_64;

/// Tells apart the copies of markstep in a process, which share one plugin. It is the same at each run of a program.
pub fn copy_id() -> u64 {
    // Versions that are linked together differ in their types, and any others in the library that holds them.
    struct Marker;
    static ID: LazyLock<u64> = LazyLock::new(|| {
        xxh3_64(format!("{:?} {:?}", TypeId::of::<Marker>(), platform::own_library()).as_bytes())
    });
    *ID
}
