//! Several copies of markstep in one process. These tests play the other copy's part; `.ci/guest` builds a real one.

use std::fs::File;
use std::time::Duration;

use markstep::prelude::*;

use crate::helpers::*;

/// `work` must not end while another copy holds the lock on XLA's table of handlers, which it takes by `lock`.
fn assert_waits(lock: fn(&File) -> std::io::Result<()>, work: impl FnOnce() + Send) {
    let other_copy = File::open("/proc/self").unwrap();
    lock(&other_copy).unwrap();
    std::thread::scope(|scope| {
        let worker = scope.spawn(work);
        std::thread::sleep(Duration::from_secs(1));
        let waited = !worker.is_finished();
        other_copy.unlock().unwrap();
        assert!(waited);
    });
}

#[test]
fn no_copy_changes_xlas_table_of_handlers_while_another_uses_it() {
    let (passed, stderr) =
        outcome(&mut subprocess("backend::copies::starts_and_compiles_beside_another_copy"));
    assert!(passed, "{stderr}");
}

#[test]
#[ignore = "another test runs it in a process of its own"]
fn starts_and_compiles_beside_another_copy() {
    let compile = || on_xla(|_| assert_eq!(value(&Tensor::new([1f32, 2.0]).sum(..)), 3.0));
    // The first runtime registers the kernels, and a later one only looks them up.
    assert_waits(File::lock_shared, compile);
    assert_waits(File::lock, compile);
}
