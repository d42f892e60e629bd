//! Finding, installing and refusing plugins. Each case is a process of its own, with a stand-in for pip.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use markstep::{Config, Runtime, Tensor};

use crate::helpers::*;

#[test]
#[ignore = "run by the other tests of this file"]
fn computes_a_number() {
    // Left to itself, XLA logs a line when it compiles this.
    match (Tensor::new(4f64).rsqrt() + 2).item::<f64>() {
        Ok(sum) => assert_eq!(sum, 2.5),
        Err(error) => panic!("{error}"),
    }
}

/// It keeps only the library path, without which a binary that links xla-rs cannot start.
fn without_settings(test: &str) -> Command {
    let mut command = subprocess(test);
    command.env_clear().envs(std::env::vars_os().filter(|(name, _)| name == "LD_LIBRARY_PATH"));
    command
}

/// A process with an empty cache in `home`, whose `python3`, if any, is the shell script `pip`.
fn newcomer(home: &Path, pip: Option<&str>) -> Command {
    if let Some(script) = pip {
        // Written by another process, so that no fork of this one can hold the file open while it is run.
        Command::new("sh")
            .args(["-c", "printf '#!/bin/sh\\n%s\\n' \"$1\" > \"$2\"", "sh", script])
            .arg(home.join("python3"))
            .status()
            .unwrap();
        std::fs::set_permissions(home.join("python3"), PermissionsExt::from_mode(0o755)).unwrap();
    }
    let mut command = without_settings("backend::setup::computes_a_number");
    command.env("XDG_CACHE_HOME", home).env("PATH", home);
    command
}

#[track_caller]
fn assert_fails_saying(command: &mut Command, phrases: &[&str]) {
    let (passed, stderr) = outcome(command);
    assert!(!passed && phrases.iter().all(|phrase| stderr.contains(phrase)), "{stderr}");
}

#[test]
#[ignore = "run by the next test"]
fn computes_and_leaves_the_environment_alone() {
    unsafe extern "C" {
        static environ: *const *const std::ffi::c_char;
    }
    // SAFETY: no other thread of this process writes to it.
    let environment = || (unsafe { environ }, Vec::from_iter(std::env::vars_os()));
    let before = environment();
    computes_a_number();
    assert!(environment() == before, "the environment has changed");
}

#[test]
fn xla_is_quiet_unless_the_user_asks_and_the_environment_is_not_changed() {
    let log = |setting: Option<(&str, &str)>| {
        let mut command = subprocess("backend::setup::computes_and_leaves_the_environment_alone");
        let (passed, stderr) = outcome(command.env_remove("TF_CPP_MIN_LOG_LEVEL").envs(setting));
        assert!(passed, "{stderr}");
        stderr
    };
    on_xla(|_| ());
    assert_eq!(log(None), "");
    assert!(log(Some(("MARKSTEP_TUNE_PROCESS", "off"))).contains("cpu_device_count"));
    assert!(log(Some(("TF_CPP_MIN_LOG_LEVEL", "0"))).contains("cpu_device_count"));
}

#[test]
fn the_program_defines_no_function_of_the_c_library() {
    let mut nm = Command::new("nm");
    let exported =
        nm.args(["--dynamic", "--defined-only"]).arg(std::env::current_exe().unwrap()).output().unwrap();
    assert!(exported.status.success());
    let exported = String::from_utf8(exported.stdout).unwrap();
    assert!(!exported.contains("atexit") && !exported.contains("getenv"), "{exported}");
}

#[test]
fn what_is_missing_is_named_with_what_to_do() {
    let folder = tempfile::tempdir().unwrap();
    let home = folder.path();
    assert_fails_saying(&mut newcomer(home, None), &["Install Python 3 with pip", "MARKSTEP_PLUGIN"]);
    assert_fails_saying(newcomer(home, None).env("MARKSTEP_OFFLINE", "1"), &["MARKSTEP_OFFLINE forbids"]);
    assert_fails_saying(
        newcomer(home, None).env("MARKSTEP_BACKEND", "gpu"),
        &["MARKSTEP_BACKEND must be one of pjrt, interpreter"],
    );
    assert!(outcome(newcomer(home, None).env("MARKSTEP_BACKEND", "interpreter")).0);
    assert_fails_saying(
        &mut newcomer(home, Some("echo 'ERROR: no route' >&2; exit 1")),
        &["ERROR: no route", "can reach a package index"],
    );
    assert!(!home.join("markstep/xla-cpu-pjrt-0.0.1").exists());
}

#[test]
fn a_file_that_is_no_plugin_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let libc = std::fs::read_to_string("/proc/self/maps")
        .unwrap()
        .split_whitespace()
        .find(|word| word.contains("/libc.so"))
        .unwrap()
        .to_owned();
    for (file, reason) in [
        (env!("CARGO_MANIFEST_PATH"), "invalid ELF header"),
        ("/no/such/file", "No such file"),
        (&libc, "GetPjrtApi"),
    ] {
        assert_fails_saying(
            newcomer(folder.path(), None).env("MARKSTEP_PLUGIN", file),
            &[file, reason, "Set MARKSTEP_PLUGIN"],
        );
    }
}

#[test]
fn racing_first_uses_install_once_and_print_one_line() {
    on_xla(|_| ());
    let (folder, real) = (
        tempfile::tempdir().unwrap(),
        dirs::cache_dir().unwrap().join("markstep/xla-cpu-pjrt-0.0.1/xla_plugins"),
    );
    // It runs in the folder that it installs into.
    let pip = r#"case "$*" in *--require-hashes*) /bin/grep -q sha256: requirements.txt && /bin/sleep 0.3 && /bin/ln -s "$REAL" .;; *) exit 1;; esac"#;
    let mut commands =
        [newcomer(folder.path(), Some(pip)), newcomer(folder.path(), None), newcomer(folder.path(), None)];
    let outcomes: Vec<_> = std::thread::scope(|scope| {
        let threads = commands.each_mut().map(|command| scope.spawn(|| outcome(command.env("REAL", &real))));
        threads.map(|thread| thread.join().unwrap()).into()
    });
    let stderr: String = outcomes.iter().map(|(_, stderr)| &**stderr).collect();
    assert!(outcomes.iter().all(|(passed, _)| *passed), "{stderr}");
    assert!(stderr.lines().count() == 1 && stderr.starts_with("markstep: installing XLA"), "{stderr}");
}

/// The folder of the pinned plugin and its header.
pub fn cpu_plugin_folder() -> PathBuf {
    on_xla(|_| ());
    dirs::cache_dir().unwrap().join("markstep/xla-cpu-pjrt-0.0.1/xla_plugins/xla_cpu_pjrt")
}

#[test]
#[ignore = "run by the next test"]
fn lowers_to_kernels_on_each_plugin() {
    for plugin in std::env::split_paths(&std::env::var_os("PLUGINS").unwrap()) {
        let dumps = tempfile::tempdir().unwrap();
        on_xla_with(
            |config| (config.plugin, config.dump_dir) = (Some(plugin), Some(dumps.path().into())),
            |_| {
                assert_eq!(
                    value(&Tensor::ones([64, 64]).matmul(&Tensor::ones([64, 64])).sum(..)),
                    64f64.powi(3)
                )
            },
        );
        let mut dumped =
            dumps.path().read_dir().unwrap().map(|entry| std::fs::read(entry.unwrap().path()).unwrap());
        assert!(dumped.any(|bytes| bytes.windows(11).any(|word| word == b"custom-call")));
    }
}

#[test]
fn a_copy_of_the_pinned_plugin_has_the_kernels() {
    let folder = tempfile::tempdir().unwrap();
    let [copy, link] = ["copy.so", "link.so"].map(|name| folder.path().join(name));
    let original = cpu_plugin_folder().join("xla_cpu_pjrt.so");
    std::fs::copy(&original, &copy).and_then(|_| std::fs::hard_link(&copy, &link)).unwrap();
    let mut command = without_settings("backend::setup::lowers_to_kernels_on_each_plugin");
    command
        .env("MARKSTEP_OFFLINE", "1")
        .env("PLUGINS", std::env::join_paths([copy, link, original]).unwrap());
    assert_eq!(outcome(&mut command), (true, String::new()));
}

const GPU_SETTINGS: [(&str, &str); 3] = [
    ("MARKSTEP_MEMORY_FRACTION", "0.3"),
    ("MARKSTEP_PREALLOCATE", "off"),
    ("MARKSTEP_VISIBLE_DEVICES", "0, 2"),
];

#[test]
#[ignore = "run by the next test"]
fn starts_three_runtimes() {
    let mut config = Config::from_env().unwrap();
    Runtime::new(config.clone()).unwrap();
    Runtime::new(config.clone()).unwrap();
    config.memory_fraction = Some(0.9);
    assert!(Runtime::new(config).err().unwrap().to_string().contains("cannot change within a process"));
}

/// The plugin. The driver is beside it.
pub fn fake_gpu_and_driver(folder: &Path) -> PathBuf {
    for (source, library) in [("fake_gpu.c", "fake_gpu.so"), ("fake_driver.c", "libcuda.so.1")] {
        let mut cc = Command::new("cc");
        // Bound at once, their tables of imports are read-only, as the CPU plugin's is not.
        cc.args(["-shared", "-fPIC", "-Wl,-z,relro,-z,now"])
            .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(source));
        cc.arg("-I").arg(cpu_plugin_folder().join("include")).arg("-o").arg(folder.join(library));
        assert!(cc.status().unwrap().success());
    }
    folder.join("fake_gpu.so")
}

/// Puts the driver in `folder` first, and has it describe itself as `driver` does.
pub fn ask_for_cuda<'a>(command: &'a mut Command, folder: &Path, driver: &str) -> &'a mut Command {
    let others = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let path =
        std::env::join_paths([folder.into()].into_iter().chain(std::env::split_paths(&others))).unwrap();
    command.env("MARKSTEP_PLATFORM", "cuda").env("LD_LIBRARY_PATH", path).env("DRIVER", driver)
}

#[test]
fn cuda_is_installed_for_the_driver_that_is_present_or_not_at_all() {
    let folder = tempfile::tempdir().unwrap();
    fake_gpu_and_driver(folder.path());
    for (driver, message) in [
        ("13000 2 9.0", "install jax-cuda13-pjrt"),
        ("13000 1 7.0", "install jax-cuda12-pjrt"),
        ("12080 1 9.0", "install jax-cuda12-pjrt"),
        ("11080 1 8.0", "runs only CUDA 11.8, and XLA needs 12.1. Unset MARKSTEP_PLATFORM"),
        ("13000 0 0.0", "finds no GPU. Unset MARKSTEP_PLATFORM"),
    ] {
        let mut command = newcomer(folder.path(), Some("exit 1"));
        let (passed, stderr) = outcome(ask_for_cuda(&mut command, folder.path(), driver));
        assert!(!passed && stderr.contains(message), "{stderr}");
        assert_eq!(stderr.contains("installing XLA"), message.starts_with("install"));
    }
}

#[test]
fn the_progress_of_a_large_download_goes_to_stderr() {
    let folder = tempfile::tempdir().unwrap();
    fake_gpu_and_driver(folder.path());
    let pip = r#"case "$*" in *--quiet*) ;; *) echo Downloading a wheel;; esac; exit 1"#;
    let mut command = newcomer(folder.path(), Some(pip));
    assert_fails_saying(ask_for_cuda(&mut command, folder.path(), "13000 1 9.0"), &["Downloading a wheel"]);
}

#[test]
fn an_accelerator_that_the_machine_lacks_is_named_before_any_download() {
    let folder = tempfile::tempdir().unwrap();
    for (platform, [missing, present]) in
        [("cuda", ["NVIDIA", "install jax-cuda"]), ("tpu", ["has no TPU", "install libtpu"])]
    {
        let (_, stderr) = outcome(newcomer(folder.path(), Some("exit 1")).env("MARKSTEP_PLATFORM", platform));
        assert!(
            stderr.contains(if stderr.contains("installing XLA") { present } else { missing }),
            "{stderr}"
        );
    }
}

#[test]
fn the_processes_of_a_machine_share_out_its_gpus() {
    let folder = tempfile::tempdir().unwrap();
    let plugin = fake_gpu_and_driver(folder.path());
    for (gpus, index, options) in [(8, "1", " visible_devices:[2][3]"), (2, "3", " visible_devices:[1]")] {
        let mut command = without_settings("backend::setup::starts_three_runtimes");
        command.env("MARKSTEP_CACHE", "off").env("MARKSTEP_PLUGIN", &plugin);
        command.env("OMPI_COMM_WORLD_LOCAL_RANK", index).env("OMPI_COMM_WORLD_LOCAL_SIZE", "4");
        let outcome = outcome(ask_for_cuda(&mut command, folder.path(), &format!("13000 {gpus} 9.0")));
        assert_eq!(outcome, (true, format!("initialize\ncreate{options}\n")));
    }
}

#[test]
fn the_tasks_of_a_slurm_step_share_out_the_gpus_of_their_node() {
    let folder = tempfile::tempdir().unwrap();
    let plugin = fake_gpu_and_driver(folder.path());
    for (variables, options) in [
        ("STEP_TASKS_PER_NODE=4 NODEID=0 LOCALID=1", " visible_devices:[1]"),
        ("STEP_TASKS_PER_NODE=4(x2),2 NODEID=1 LOCALID=1", " visible_devices:[1]"),
        ("STEP_TASKS_PER_NODE=4(x2),2 NODEID=2 LOCALID=1", " visible_devices:[2][3]"),
        ("STEP_TASKS_PER_NODE=4 NODEID=0 LOCALID=1 GPUS_PER_TASK=4", ""),
        // A batch script that does not call `srun`.
        ("NTASKS_PER_NODE=4 NODEID=0 LOCALID=0", ""),
    ] {
        let mut command = without_settings("backend::setup::starts_three_runtimes");
        command.env("MARKSTEP_CACHE", "off").env("MARKSTEP_PLUGIN", &plugin);
        for (name, value) in variables.split(' ').filter_map(|it| it.split_once('=')) {
            command.env(format!("SLURM_{name}"), value);
        }
        let outcome = outcome(ask_for_cuda(&mut command, folder.path(), "13000 4 9.0"));
        assert_eq!(outcome, (true, format!("initialize\ncreate{options}\n")), "{variables}");
    }
}

#[test]
#[ignore = "run by the next tests"]
fn describes_its_target_and_tries_a_step() {
    let target = markstep::internals::target_of(&Runtime::new(Config::from_env().unwrap()).unwrap());
    eprintln!("{:?} {:?}", target.capability, target.memory_bytes);
    assert!(Tensor::arange(8).cumsum(0).sum(..).item::<i64>().is_err());
}

/// What that test prints on a fake GPU, which has a model, a compute capability and a number of bytes.
fn on_fake_gpu(plugin: &Path, gpu: &str, variables: &[(&str, &Path)]) -> String {
    let mut command = without_settings("backend::setup::describes_its_target_and_tries_a_step");
    command.env("MARKSTEP_PLUGIN", plugin).env("GPU", gpu).envs(variables.to_vec());
    let (passed, stderr) = outcome(&mut command);
    assert!(passed, "{stderr}");
    stderr
}

#[test]
fn a_gpus_capability_and_memory_come_from_its_plugin() {
    let folder = tempfile::tempdir().unwrap();
    let plugin = fake_gpu_and_driver(folder.path());
    for (gpu, target) in [
        ("H100 9.0a 1000000000", "Some([9, 0]) Some(1000000000)\n"),
        ("RTX 12.1 0", "Some([12, 1]) None\n"),
        ("Unknown ? 0", "Some([5, 2]) None\n"),
    ] {
        let stderr = on_fake_gpu(&plugin, gpu, &[("MARKSTEP_CACHE", Path::new("off"))]);
        assert!(stderr.contains(target), "{stderr}");
    }
}

#[test]
fn autotuning_is_not_cached_without_the_disk_cache_or_against_the_users_flag() {
    let folder = tempfile::tempdir().unwrap();
    let plugin = fake_gpu_and_driver(folder.path());
    let flag = "--xla_dump_to=here --xla_gpu_per_fusion_autotune_cache_dir=there";
    for (name, value) in [("MARKSTEP_CACHE", "off"), ("XLA_FLAGS", flag)] {
        let variables = [("MARKSTEP_CACHE_DIR", folder.path()), (name, Path::new(value))];
        let stderr = on_fake_gpu(&plugin, "H100 9.0 0", &variables);
        assert!(stderr.contains("xla_allow_excess_precision") && !stderr.contains("autotun"), "{stderr}");
    }
}

#[test]
fn autotuning_is_cached_apart_for_each_gpu_and_version_of_nvidias_libraries() {
    let folder = tempfile::tempdir().unwrap();
    let [wheels, system, cache] = ["wheels", "system", "cache"].map(|name| folder.path().join(name));
    let plugin_folder = wheels.join("jax_plugins/xla_cuda13");
    std::fs::create_dir_all(&plugin_folder).unwrap();
    std::fs::create_dir(&system).unwrap();
    let plugin = fake_gpu_and_driver(&plugin_folder);
    let folders_after = |model: &str| {
        let variables = [("MARKSTEP_CACHE_DIR", &*cache), ("LD_LIBRARY_PATH", &system)];
        let stderr = on_fake_gpu(&plugin, &format!("{model} 9.0 0"), &variables);
        // The plugin fails, so the second attempt leaves the cache out.
        let compiles = stderr.lines().filter(|line| line.starts_with("compile "));
        let use_cache = Vec::from_iter(compiles.map(|line| line.contains(cache.to_str().unwrap())));
        assert_eq!(use_cache, [true, false], "{stderr}");
        cache.read_dir().unwrap().count()
    };
    assert_eq!(["H100", "H100", "H200"].map(folders_after), [1, 1, 2]);
    std::fs::create_dir(wheels.join("nvidia_cublas-13.1.dist-info")).unwrap();
    assert_eq!(folders_after("H100"), 3);
    let source = system.join("cudnn.c");
    std::fs::write(&source, "unsigned long cudnnGetVersion(void) { return 91200; }").unwrap();
    let built =
        Command::new("cc").arg("-shared").arg(source).arg("-o").arg(system.join("libcudnn.so.9")).status();
    assert!(built.unwrap().success());
    assert_eq!(folders_after("H100"), 4);
}

#[test]
fn exit_destroys_none_of_a_plugins_statics() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = without_settings("backend::setup::starts_three_runtimes");
    command.env("MARKSTEP_CACHE", "off").env("MARKSTEP_PLUGIN", fake_gpu_and_driver(folder.path()));
    let (passed, stderr) = outcome(&mut command);
    assert!(passed && stderr.contains("initialize") && !stderr.contains("destroyed"), "{stderr}");
}

#[test]
fn a_gpu_plugin_starts_once_with_just_the_options_that_are_set() {
    let folder = tempfile::tempdir().unwrap();
    let plugin = fake_gpu_and_driver(folder.path());
    for (settings, options) in [
        (&[][..], ""),
        (&[("MARKSTEP_PREALLOCATE", "1")], " preallocate:true"),
        (&GPU_SETTINGS, " memory_fraction:0.3 preallocate:false visible_devices:[0][2]"),
    ] {
        let mut command = without_settings("backend::setup::starts_three_runtimes");
        command.env("MARKSTEP_CACHE", "off").env("MARKSTEP_PLUGIN", &plugin);
        assert_eq!(
            outcome(command.envs(settings.to_vec())),
            (true, format!("initialize\ncreate{options}\n"))
        );
    }
}

#[test]
fn a_gpu_setting_that_cannot_apply_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    for (name, value, reason) in [
        ("MARKSTEP_MEMORY_FRACTION", "half", "must be a number"),
        ("MARKSTEP_MEMORY_FRACTION", "0", "above 0 and at most 1"),
        ("MARKSTEP_MEMORY_FRACTION", "75", "above 0 and at most 1"),
        ("MARKSTEP_MEMORY_FRACTION", "NaN", "above 0 and at most 1"),
        ("MARKSTEP_VISIBLE_DEVICES", "0,-1", "a list such as 0,2"),
        ("MARKSTEP_VISIBLE_DEVICES", "1,0", "in increasing order"),
        ("MARKSTEP_VISIBLE_DEVICES", "4294967296", "GPU numbers"),
        ("MARKSTEP_PREALLOCATE", "0", "MARKSTEP_PLUGIN to a GPU plugin"),
    ] {
        assert_fails_saying(newcomer(folder.path(), None).env(name, value), &[reason]);
    }
    let mut command = newcomer(folder.path(), None);
    command.env("MARKSTEP_PLUGIN", cpu_plugin_folder().join("xla_cpu_pjrt.so"));
    assert_eq!(outcome(&mut command), (true, String::new()));
    assert_fails_saying(command.envs(GPU_SETTINGS), &["this is a CPU plugin"]);
    assert_fails_saying(command.env("MARKSTEP_BACKEND", "xla-rs"), &["takes no plugin"]);
}

#[test]
#[cfg(not(feature = "xla-rs"))]
fn xla_rs_names_its_feature() {
    let folder = tempfile::tempdir().unwrap();
    assert_fails_saying(
        newcomer(folder.path(), None).env("MARKSTEP_BACKEND", "xla-rs"),
        &["feature `xla-rs`"],
    );
}

/// The plugin checks the sizes of structs, and the names and types of options, before it looks for a device.
#[test]
#[ignore = "needs CUDA_PLUGIN, the library in the wheel jax-cuda13-pjrt"]
fn the_cuda_plugin_gets_as_far_as_finding_no_device() {
    let (folder, plugin) = (tempfile::tempdir().unwrap(), std::env::var_os("CUDA_PLUGIN").unwrap());
    let mut command = newcomer(folder.path(), None);
    command.env("MARKSTEP_PLUGIN", plugin).env("CUDA_VISIBLE_DEVICES", "");
    assert_fails_saying(&mut command, &["failed to start", "No visible GPU devices"]);
    assert_fails_saying(command.envs(GPU_SETTINGS), &["failed to start", "No visible GPU devices"]);
}
