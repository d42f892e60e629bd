#![no_main]

use markstep::BackendKind;
use markstep_fuzz::dynamic::*;
use markstep_fuzz::properties::runtime;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Compiling takes a hundred times as long as the rest.
    let hash = xxhash_rust::xxh3::xxh3_64(bytes);
    let backend = if (hash >> 8).is_multiple_of(128) { BackendKind::Pjrt } else { BackendKind::Interpreter };
    runtime(backend, |_| {}).enter(|| selections_equal_loops(bytes));
    match hash % 3 {
        0 => changing_wiring_equals_recorded(backend, bytes, 12),
        1 => routed_rows_equal_recorded(backend, bytes, 3),
        _ => jobs_equal_solo_runs(backend, bytes),
    }
});
