#![no_main]

use markstep::BackendKind;
use markstep_fuzz::loops::{Sharded, rolled_equals_unrolled_on};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Compiling takes a hundred times as long as the rest.
    let (backend, sharded) = match xxhash_rust::xxh3::xxh3_64(bytes) as usize % 96 {
        lot @ 0..3 => (BackendKind::Pjrt, Sharded::ON_A_MESH[lot]),
        3..6 => (BackendKind::Pjrt, Sharded::Nothing),
        _ => (BackendKind::Interpreter, Sharded::Nothing),
    };
    rolled_equals_unrolled_on(backend, sharded, bytes);
});
