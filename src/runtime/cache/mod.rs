//! Plans by the hash of their step, and programs by that of their segment.

pub mod disk;
mod fills;

use std::num::NonZeroUsize;
use std::sync::{Arc, OnceLock};

use disk::DiskCache;
use fills::Fills;
use lru::LruCache;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::config::Config;
use super::plan::{Compiled, Plan};
use crate::ir::Fingerprint;
use crate::passes::pad::{BucketCuts, History};
use crate::types::Result;

/// Threads that need the same program wait on one of these, so it is compiled once.
type ProgramCell = Arc<OnceLock<Result<Arc<Compiled>>>>;

pub struct Caches {
    pub plans: Mutex<LruCache<Fingerprint, Arc<Plan>>>,
    programs: Mutex<LruCache<Fingerprint, ProgramCell>>,
    /// Those that were compiled ahead. They are never evicted.
    pinned: Mutex<FxHashMap<Fingerprint, ProgramCell>>,
    pub disk: Option<DiskCache>,
    pub sizes: History,
    pub cuts: BucketCuts,
    pub fills: Mutex<Fills>,
}

impl Caches {
    pub fn new(config: &Config) -> Caches {
        let disk = config.cache_dir.as_ref().and_then(|folder| {
            let opened = DiskCache::open(folder, config.cache_bytes);
            opened.inspect_err(|error| tracing::warn!(%error, ?folder, "running without the disk cache")).ok()
        });
        let entries = NonZeroUsize::new(config.cache_entries).expect("the settings have been checked");
        Caches {
            plans: bounded(entries),
            programs: bounded(entries),
            pinned: Mutex::default(),
            disk,
            sizes: History::default(),
            cuts: BucketCuts(bounded(entries)),
            fills: Mutex::default(),
        }
    }

    pub fn program(&self, key: Fingerprint) -> ProgramCell {
        let pinned = self.pinned.lock().get(&key).cloned();
        pinned.unwrap_or_else(|| self.programs.lock().get_or_insert(key, ProgramCell::default).clone())
    }

    /// The program, unless it has yet to be compiled or loaded.
    pub fn ready_program(&self, key: Fingerprint) -> Option<Arc<Compiled>> {
        let pinned = self.pinned.lock().get(&key).cloned();
        pinned.or_else(|| self.programs.lock().get(&key).cloned())?.get()?.clone().ok()
    }

    pub fn forget_program(&self, key: Fingerprint) {
        self.programs.lock().pop(&key);
    }

    pub fn pin<'a>(&self, programs: impl Iterator<Item = &'a Arc<Compiled>>) {
        for program in programs {
            self.pinned.lock().insert(program.key, Arc::new(OnceLock::from(Ok(program.clone()))));
            self.forget_program(program.key);
        }
    }
}

/// `LruCache::new` would allocate for all of the entries at once, and the setting may be `usize::MAX`.
fn bounded<V>(entries: NonZeroUsize) -> Mutex<LruCache<Fingerprint, V>> {
    let mut cache = LruCache::unbounded();
    cache.resize(entries);
    Mutex::new(cache)
}
