//! The disk cache may miss, but never gives a wrong result.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use markstep::Tensor;

use crate::helpers::*;

/// Runs one program on a new runtime, and returns `(compiles, disk hits)`.
fn run(folder: &Path, size: usize, capacity: u64) -> (u64, u64) {
    on_xla_with(
        |config| (config.cache_dir, config.cache_bytes) = (Some(folder.into()), capacity),
        |runtime| {
            assert_eq!(value(&(Tensor::ones(size) * 3.0).sum(..)), 3.0 * size as f64);
            (runtime.metrics().compiles, runtime.metrics().disk_hits)
        },
    )
}

const ROOMY: u64 = 1 << 30;

fn entries(folder: &Path) -> Vec<PathBuf> {
    folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn a_damaged_or_untrusted_entry_is_replaced() {
    let home = tempfile::tempdir().unwrap();
    let folder = &home.path().join("programs");
    assert_eq!([run(folder, 4, ROOMY), run(folder, 4, ROOMY)], [(1, 0), (0, 1)]);
    let entry = &entries(folder)[0];
    assert_eq!(
        [folder, entry].map(|path| path.metadata().unwrap().permissions().mode() & 0o777),
        [0o700, 0o600]
    );
    let whole = fs::read(entry).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    let key = u128::from_str_radix(entry.file_stem().unwrap().to_str().unwrap(), 16).unwrap();
    for damaged in
        [&whole[..whole.len() / 2], &flipped, &[], &markstep::internals::disk::encode(key, b"no program")]
    {
        fs::write(entry, damaged).unwrap();
        assert_eq!([run(folder, 4, ROOMY), run(folder, 4, ROOMY)], [(1, 0), (0, 1)]);
    }
    fs::set_permissions(entry, PermissionsExt::from_mode(0o666)).unwrap();
    assert_eq!([run(folder, 4, ROOMY), run(folder, 4, ROOMY)], [(1, 0), (0, 1)]);
}

#[test]
fn a_folder_that_cannot_be_written_only_costs_compiles() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for folder in [&file.path().join("below_a_file"), Path::new("/proc")] {
        assert_eq!([run(folder, 4, ROOMY), run(folder, 4, ROOMY)], [(1, 0), (1, 0)]);
    }
}

#[test]
fn writers_at_once_leave_one_whole_entry() {
    let folder = tempfile::tempdir().unwrap();
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| run(folder.path(), 4, ROOMY)))));
    assert_eq!((entries(folder.path()).len(), run(folder.path(), 4, ROOMY)), (1, (0, 1)));
}

#[test]
fn the_least_recently_used_entry_goes_and_other_files_stay() {
    let home = tempfile::tempdir().unwrap();
    let folder = home.path();
    run(folder, 4, ROOMY);
    let capacity = entries(folder)[0].metadata().unwrap().len() * 5 / 2;
    fs::write(folder.join("notes.txt"), vec![0; 2 * capacity as usize]).unwrap();
    assert_eq!([5, 4, 6, 4, 5].map(|size| run(folder, size, capacity).0), [1, 0, 1, 0, 1]);
    assert_eq!(entries(folder).len(), 3);
}

#[test]
#[ignore = "run by the next test, since XLA reads its flags once in a process"]
fn runs_with_flags() {
    let folder = std::env::var_os("PROGRAMS").unwrap();
    if let Some(flags) = std::env::var_os("LATE_FLAGS") {
        on_xla(|_| ());
        fs::write(std::env::var_os("XLA_FLAGS").unwrap(), flags.as_encoded_bytes()).unwrap();
    }
    eprint!("{:?}", run(folder.as_ref(), 4, ROOMY));
}

#[test]
fn a_program_is_found_only_under_the_flags_that_it_was_compiled_with() {
    let home = tempfile::tempdir().unwrap();
    let is_hit = |variables: &[(&str, &str)]| {
        let mut command = subprocess("runtime::disk_cache::runs_with_flags");
        command.env_remove("XLA_FLAGS").env("PROGRAMS", home.path().join("programs")).current_dir(&home);
        let (passed, stderr) = outcome(command.envs(variables.to_vec()));
        assert!(passed, "{stderr}");
        stderr.ends_with("(0, 1)")
    };
    let assert_is_new = |variables: &[(&str, &str)]| {
        assert_eq!([is_hit(variables), is_hit(variables)], [false, true], "{variables:?}");
    };
    let level = |level| format!("--xla_backend_optimization_level={level}");
    assert_is_new(&[]);
    assert_is_new(&[("XLA_FLAGS", &level(0))]);
    assert_is_new(&[("LIBTPU_INIT_ARGS", &level(0))]);
    for flags in [level(1), level(2)] {
        fs::write(home.path().join("flags"), flags).unwrap();
        assert_is_new(&[("XLA_FLAGS", "flags")]);
        assert_is_new(&[("LIBTPU_INIT_ARGS", "--flagfile='flags'")]);
    }
    // XLA has read its flags by the time that a runtime has started, so it never sees these.
    assert!(is_hit(&[("XLA_FLAGS", "flags"), ("LATE_FLAGS", "--no_such_flag")]));
    fs::write(home.path().join("flags"), level(3)).unwrap();
    assert!(!is_hit(&[("XLA_FLAGS", "flags"), ("LATE_FLAGS", "--no_such_flag")]));
    assert!(is_hit(&[]));
}
