//! Finds the plugin, and installs it with pip the first time that it is needed.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use xxhash_rust::xxh3::xxh3_128;

use crate::types::{Error, Result};

const OTHER_WAY: &str = "or set MARKSTEP_PLUGIN to the path of a PJRT plugin";

const HAS_CPU_WHEEL: bool =
    cfg!(all(target_os = "linux", target_env = "gnu", any(target_arch = "x86_64", target_arch = "aarch64")));
const CPU_FOLDER: &str = "xla-cpu-pjrt-0.0.1";

/// That of the plugin in `wheels/cuda*-compiler.txt`.
const CUDA_PLUGIN_VERSION: &str = "0.12.1";

/// The [`sample_hash`] of the library in each wheel.
const LIBRARY_SAMPLES: [u128; 2] = [0x5260876b5b0428a153e7a9c63634d653, 0x378136f11b0ca541f0c8add22d82994f];

/// Whether the file is the pinned CPU plugin, wherever it came from.
pub fn is_pinned(library: &Path) -> bool {
    sample_hash(library).is_ok_and(|hash| LIBRARY_SAMPLES.contains(&hash))
}

/// Hashes 1 KiB of each of the first 100 MiB. The library has no build ID, and is too large to hash at every start.
/// The samples lie in its code and constants, which shift in any other build, and which `strip` leaves in place.
fn sample_hash(library: &Path) -> io::Result<u128> {
    let (mut file, mut samples) = (File::open(library)?, vec![0; 100 << 10]);
    for (mebibytes, sample) in (1..).zip(samples.chunks_mut(1 << 10)) {
        file.seek(SeekFrom::Start(mebibytes << 20))?;
        file.read_exact(sample)?;
    }
    Ok(xxh3_128(&samples))
}

/// What pip installs for one platform.
pub struct Package {
    /// For messages, as is the size of the download.
    name: String,
    size: &'static str,
    /// A requirements file that lists every wheel, so that pip has nothing to resolve.
    requirements: String,
    folder: String,
    /// The folder of a larger package, which serves as well if it is installed.
    superset: Option<String>,
    /// Within either folder.
    library: String,
}

impl Package {
    pub fn cpu() -> Result<Package> {
        if !HAS_CPU_WHEEL {
            let ways_on = "XLA's CPU plugin is published only for x86-64 and AArch64 Linux with glibc. Set MARKSTEP_PLUGIN to \
                           the path of a PJRT plugin, or build with the feature `xla-rs` and set MARKSTEP_BACKEND=xla-rs, or set \
                           MARKSTEP_BACKEND=interpreter to run slowly without XLA";
            return Err(Error::Plugin(ways_on.into()));
        }
        Ok(Package {
            name: "xla-cpu-pjrt 0.0.1".into(),
            size: "63 MB",
            requirements: include_str!("wheels/cpu.txt").into(),
            folder: CPU_FOLDER.into(),
            superset: None,
            library: "xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so".into(),
        })
    }

    /// The plugin for CUDA 12 or 13, with NVIDIA's libraries where it looks for them.
    pub fn cuda(major: u32) -> Package {
        let compiler = Package::cuda_compiler(major);
        let (libraries, size) = match major {
            12 => (include_str!("wheels/cuda12-libraries.txt"), "2.2 GB"),
            _ => (include_str!("wheels/cuda13-libraries.txt"), "1.6 GB"),
        };
        Package {
            name: format!("{} with NVIDIA's libraries", compiler.name),
            size,
            requirements: compiler.requirements + libraries,
            folder: whole_cuda_folder(major),
            superset: None,
            library: compiler.library,
        }
    }

    /// Enough to compile for a GPU, but not to run anything: the plugin, `ptxas` and libdevice.
    pub fn cuda_compiler(major: u32) -> Package {
        let (requirements, size) = match major {
            12 => (include_str!("wheels/cuda12-compiler.txt"), "230 MB"),
            _ => (include_str!("wheels/cuda13-compiler.txt"), "260 MB"),
        };
        Package {
            name: format!("jax-cuda{major}-pjrt {CUDA_PLUGIN_VERSION}"),
            size,
            requirements: requirements.into(),
            folder: format!("jax-cuda{major}-compiler-{CUDA_PLUGIN_VERSION}"),
            superset: Some(whole_cuda_folder(major)),
            library: format!("jax_plugins/xla_cuda{major}/xla_cuda_plugin.so"),
        }
    }

    pub fn tpu() -> Package {
        Package {
            name: "libtpu 0.0.53".into(),
            size: "a few hundred MB",
            requirements: "libtpu==0.0.53\n".into(),
            folder: "libtpu-0.0.53".into(),
            superset: None,
            library: "libtpu/libtpu.so".into(),
        }
    }

    fn is_cpu(&self) -> bool {
        self.folder == CPU_FOLDER
    }
}

fn whole_cuda_folder(major: u32) -> String {
    format!("jax-cuda{major}-plugin-{CUDA_PLUGIN_VERSION}")
}

pub enum PluginSource {
    File(PathBuf),
    /// Kept under `folder`.
    Installed {
        package: Package,
        folder: Option<PathBuf>,
        offline: bool,
    },
}

impl PluginSource {
    pub fn is_default_cpu(&self) -> bool {
        matches!(self, PluginSource::Installed { package, .. } if package.is_cpu())
    }

    /// The plugin's library, after installing it if need be.
    pub fn locate(&self) -> Result<PathBuf> {
        match self {
            PluginSource::File(path) => Ok(path.clone()),
            PluginSource::Installed { package, folder, offline } => {
                installed(package, folder.as_deref(), *offline).map_err(Error::Plugin)
            }
        }
    }

    /// Stands for the plugin's version, which the CPU's does not report. A package has the same on every machine, so that a
    /// cache of programs can be copied. A user's file may be built again in place.
    pub fn identity(&self, library: &Path) -> String {
        let file = library.metadata().ok();
        let len = file.as_ref().map(|file| file.len());
        match (self, sample_hash(library)) {
            (PluginSource::Installed { package, .. }, Ok(samples)) => {
                format!("{:?}", (&package.folder, len, samples))
            }
            _ => format!("{:?}", (library, len, file.and_then(|file| file.modified().ok()))),
        }
    }

    /// What to do if the file at `path` does not load.
    pub fn remedy(&self, path: &Path) -> String {
        match self {
            PluginSource::File(_) => {
                "Set MARKSTEP_PLUGIN to a PJRT plugin's shared library, or unset it".into()
            }
            PluginSource::Installed { .. } => {
                format!("Delete {} to install it again, {OTHER_WAY}", path.display())
            }
        }
    }
}

/// The major version of CUDA for which a plugin was built, if it lies in its wheel's folder.
pub fn cuda_version(library: &Path) -> Option<u32> {
    library.parent()?.file_name()?.to_str()?.strip_prefix("xla_cuda")?.parse().ok()
}

/// The names and versions of NVIDIA's wheels that pip has put beside a CUDA plugin.
pub fn nvidia_wheels(library: &Path) -> Vec<String> {
    let entries = library.ancestors().nth(3).and_then(|folder| folder.read_dir().ok()).into_iter().flatten();
    let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let mut wheels =
        Vec::from_iter(names.filter(|it| it.starts_with("nvidia_") && it.ends_with(".dist-info")));
    wheels.sort();
    wheels
}

/// Where pip has put `ptxas` and libdevice for a CUDA plugin, if it has.
pub fn cuda_folder(library: &Path) -> Option<String> {
    let nvidia = library.ancestors().nth(3)?.join("nvidia");
    let folder = if cuda_version(library)? == 12 { "cuda_nvcc" } else { "cu13" };
    Some(nvidia.join(folder)).filter(|it| it.join("nvvm").is_dir())?.to_str().map(String::from)
}

fn installed(package: &Package, folder: Option<&Path>, offline: bool) -> Result<PathBuf, String> {
    let folder = folder.ok_or(format!("there is no cache folder. Set XDG_CACHE_HOME, {OTHER_WAY}"))?;
    let name = &package.name;
    let destination = folder.join(&package.folder);
    let library = destination.join(&package.library);
    let in_superset = package.superset.as_ref().map(|it| folder.join(it).join(&package.library));
    if let Some(found) = in_superset.iter().chain([&library]).find(|it| it.exists()) {
        return Ok(found.clone());
    }
    if offline {
        return Err(format!(
            "{name} is not installed in {} and MARKSTEP_OFFLINE forbids downloading it. Run once \
             without MARKSTEP_OFFLINE, {OTHER_WAY}",
            folder.display()
        ));
    }
    let unwritable = |error: io::Error| {
        format!(
            "cannot write to {}: {error}. Set XDG_CACHE_HOME to a writable folder, {OTHER_WAY}",
            folder.display()
        )
    };
    fs::create_dir_all(folder).map_err(unwritable)?;
    let lock = File::create(folder.join("install.lock")).map_err(unwritable)?;
    lock.lock().map_err(unwritable)?;
    if !library.exists() {
        // The lock makes a fixed name safe, and lets this run clear away one that was interrupted.
        let staging = folder.join("install.partial");
        let requirements = staging.join("requirements.txt");
        remove_folder(&staging).and_then(|()| fs::create_dir(&staging)).map_err(unwritable)?;
        fs::write(&requirements, &package.requirements).map_err(unwritable)?;
        // The system's folder for temporary files is often too small for gigabytes.
        let downloads = staging.join("downloads");
        fs::create_dir(&downloads).map_err(unwritable)?;
        eprintln!("markstep: installing XLA ({name}, {}) into {}", package.size, folder.display());
        let outcome = pip_install(package, &requirements, &downloads, &staging);
        remove_folder(if outcome.is_ok() { &downloads } else { &staging }).map_err(unwritable)?;
        outcome?;
        remove_folder(&destination).and_then(|()| fs::rename(&staging, &destination)).map_err(unwritable)?;
    }
    Ok(library)
}

fn remove_folder(path: &Path) -> io::Result<()> {
    if path.exists() { fs::remove_dir_all(path) } else { Ok(()) }
}

fn pip_install(
    package: &Package,
    requirements: &Path,
    downloads: &Path,
    target: &Path,
) -> Result<(), String> {
    let output = Command::new("python3")
        .args(["-m", "pip", "install", "--no-input", "--disable-pip-version-check", "--retries=2"])
        .args(["--no-deps", "--only-binary=:all:", "--no-user", "--no-compile", "--no-cache-dir"])
        // The wheels hold C libraries, so the version of Python that is present does not matter.
        .args(["--python-version=3.12", "--ignore-requires-python"])
        .args(package.requirements.contains("--hash").then_some("--require-hashes"))
        // The CPU's wheel arrives in a few seconds. For the others, pip shows its progress.
        .args(package.is_cpu().then_some("--quiet"))
        .args(["--requirement".as_ref(), requirements.as_os_str(), "--target".as_ref(), target.as_os_str()])
        .env("TMPDIR", downloads)
        .env("PIP_REQUIRE_VIRTUALENV", "false")
        // `python3 -m` would prefer a `pip` module in the working directory.
        .current_dir(target)
        .stdin(Stdio::null())
        .stdout(io::stderr())
        .output()
        .map_err(|error| {
            format!("cannot run python3 to fetch XLA: {error}. Install Python 3 with pip, {OTHER_WAY}")
        })?;
    if output.status.success() {
        return Ok(());
    }
    let log = String::from_utf8_lossy(&output.stderr);
    let errors: Vec<&str> = log.lines().map(str::trim).filter(|line| !line.starts_with("WARNING")).collect();
    Err(format!(
        "pip could not install {} ({}). Check that `python3 -m pip` works and can reach a package \
         index, {OTHER_WAY}",
        package.name,
        errors.join(" ").trim()
    ))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    /// Adds a wheel with one file to an index of the simple kind, and returns its line of a requirements file. Like the real
    /// ones, it asks for another Python and for a package that is not wanted.
    fn publish(index: &Path, name: &str, file: &str) -> String {
        let wheel = format!("{name}-1.0-py3-none-any.whl");
        let path = index.join(name).join(&wheel);
        fs::create_dir_all(index.join(name)).unwrap();
        let metadata = format!(
            "Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\nRequires-Python: >=3.99\nRequires-Dist: absent\n"
        );
        let mut archive = zip::ZipWriter::new(File::create(&path).unwrap());
        for (entry, text) in [
            (file.into(), name),
            (format!("{name}-1.0.dist-info/METADATA"), &metadata),
            (format!("{name}-1.0.dist-info/WHEEL"), "Wheel-Version: 1.0\nRoot-Is-Purelib: false\n"),
            (format!("{name}-1.0.dist-info/RECORD"), ""),
        ] {
            archive.start_file(entry, zip::write::SimpleFileOptions::default()).unwrap();
            archive.write_all(text.as_bytes()).unwrap();
        }
        archive.finish().unwrap();
        let link =
            format!("<!DOCTYPE html><a href=\"{wheel}\" data-requires-python=\"&gt;=3.99\">{wheel}</a>");
        fs::write(path.with_file_name("index.html"), link).unwrap();
        let sum = Command::new("sha256sum").arg(&path).output().unwrap().stdout;
        format!("{name}==1.0 --hash=sha256:{}\n", String::from_utf8_lossy(&sum[..64]))
    }

    #[test]
    fn pip_installs_the_listed_wheels_side_by_side_and_refuses_one_that_has_changed() {
        let index = tempfile::tempdir().unwrap();
        let cache = tempfile::tempdir().unwrap();
        let mut package = Package::cuda_compiler(13);
        package.requirements = [
            format!("--index-url file://{}\n", index.path().display()),
            publish(index.path(), "plugin", &package.library),
            publish(index.path(), "nvvm", "nvidia/cu13/nvvm/libdevice.bc"),
            publish(index.path(), "nvcc", "nvidia/cu13/bin/ptxas"),
        ]
        .concat();
        let library = installed(&package, Some(cache.path()), false).unwrap();
        assert!(Path::new(&cuda_folder(&library).unwrap()).join("bin/ptxas").exists());

        publish(index.path(), "nvcc", "nvidia/cu13/bin/other");
        let empty = tempfile::tempdir().unwrap();
        let error = installed(&package, Some(empty.path()), false).unwrap_err();
        assert!(error.contains("DO NOT MATCH THE HASHES"), "{error}");
        assert!(empty.path().read_dir().unwrap().all(|entry| entry.unwrap().file_name() == "install.lock"));
    }

    #[test]
    fn the_whole_of_cuda_serves_for_compiling_but_not_the_reverse() {
        for (present, serves_both) in [(Package::cuda(13), true), (Package::cuda_compiler(13), false)] {
            let cache = tempfile::tempdir().unwrap();
            fs::create_dir_all(cache.path().join(present.folder).join(present.library)).unwrap();
            assert!(installed(&Package::cuda_compiler(13), Some(cache.path()), true).is_ok());
            assert_eq!(installed(&Package::cuda(13), Some(cache.path()), true).is_ok(), serves_both);
        }
    }

    #[test]
    fn every_wheel_of_cuda_has_a_version_and_a_hash_for_each_architecture() {
        for major in [12, 13] {
            let requirements = Package::cuda(major).requirements.replace("\\\n", "");
            assert!(requirements.contains(&format!("jax-cuda{major}-pjrt=={CUDA_PLUGIN_VERSION} ")));
            for line in requirements.lines().filter(|line| !line.starts_with('#')) {
                assert!(line.contains("==") && line.matches("--hash=sha256:").count() == 2, "{line}");
            }
        }
    }
}
