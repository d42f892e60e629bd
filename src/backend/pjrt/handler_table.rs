//! A lock on the plugin's table of handlers, which every copy of markstep in a process shares.
//!
//! XLA's table is a hash map with no lock (`xla/ffi/ffi_api.cc`). It is read when a program is compiled or loaded, and
//! never in a run. One copy may be registering its kernels while another registers or compiles. They share no static, so
//! they lock a file.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

pub struct HandlerTable {
    /// What the copies lock.
    path: PathBuf,
}

/// Holds the lock until it is dropped. It is empty if the system cannot lock files, which does a lone copy no harm.
pub struct Guard(Option<File>);

impl HandlerTable {
    pub fn of(plugin: &Path) -> HandlerTable {
        // The plugin's own file is right too, but other processes that use it would have to take turns with this one.
        let path = if cfg!(target_os = "linux") { Path::new("/proc/self") } else { plugin };
        HandlerTable { path: path.to_owned() }
    }

    pub fn read(&self) -> Guard {
        self.lock(File::lock_shared)
    }

    pub fn write(&self) -> Guard {
        self.lock(File::lock)
    }

    fn lock(&self, acquire: fn(&File) -> io::Result<()>) -> Guard {
        // A lock belongs to one opening of the file, so each guard opens it anew.
        let Ok(file) = File::open(&self.path) else { return Guard(None) };
        while acquire(&file).is_err_and(|error| error.kind() == ErrorKind::Interrupted) {}
        Guard(Some(file))
    }
}

impl Drop for Guard {
    /// Closing would not do, since a child that was forked meanwhile has the file open too.
    fn drop(&mut self) {
        if let Some(file) = &self.0 {
            let _ = file.unlock();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_writer_excludes_everyone_and_a_reader_only_writers() {
        let plugin = tempfile::NamedTempFile::new().unwrap();
        let table = HandlerTable::of(plugin.path());
        let other_copy = File::open(HandlerTable::of(plugin.path()).path).unwrap();

        let writing = table.write();
        assert!(other_copy.try_lock_shared().is_err());
        drop(writing);

        let _reading = table.read();
        assert!(other_copy.try_lock().is_err());
        other_copy.try_lock_shared().unwrap();
    }
}
