//! What a warm step need not work out again, such as the backward pass of a tape that has been seen before. All threads share it.

use std::any::{Any, TypeId};
use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use lru::LruCache;
use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;

use crate::ir::Fingerprint;

/// The memo keeps this many ops, about 50 MB, and more in proportion to its largest entry.
const MIN_CAPACITY: usize = 1 << 18;
/// A step has a few large entries, and a few steps may take turns.
const CAPACITY_PER_LARGEST: usize = 8;
/// What an entry takes however small it is, in ops.
const OVERHEAD: usize = 16;

pub trait Remembered: Any + Send + Sync {
    /// Its memory, as a number of ops.
    fn size(&self) -> usize;
}

struct Memo {
    entries: LruCache<(TypeId, Fingerprint), Entry, FxBuildHasher>,
    size: usize,
    /// How many entries have each whole size.
    sizes: BTreeMap<usize, usize>,
}

struct Entry {
    value: Arc<dyn Any + Send + Sync>,
    size: usize,
    /// That of all which it is a part of.
    whole_size: usize,
}

static MEMO: LazyLock<Mutex<Memo>> = LazyLock::new(|| {
    Mutex::new(Memo {
        entries: LruCache::unbounded_with_hasher(FxBuildHasher),
        size: 0,
        sizes: BTreeMap::new(),
    })
});

/// What `work_out` gave for this key before, or else gives now. The key must cover all that it depends on.
#[inline]
pub fn remembered<T: Remembered>(key: Fingerprint, work_out: impl FnOnce() -> T) -> Arc<T> {
    recall(key).unwrap_or_else(|| remember(key, work_out(), 0))
}

pub fn recall<T: Remembered>(key: Fingerprint) -> Option<Arc<T>> {
    let known = MEMO.lock().entries.get(&(TypeId::of::<T>(), key))?.value.clone();
    Some(known.downcast().expect("its key names its type"))
}

/// The value may be one part of something that is of use only whole. `parts_before` is the [`size_in_memo`] of the others so far.
pub fn remember<T: Remembered>(key: Fingerprint, value: T, parts_before: usize) -> Arc<T> {
    let value = Arc::new(value);
    let size = size_in_memo(&*value);
    let entry = Entry { value: value.clone(), size, whole_size: parts_before + size };
    let evicted = MEMO.lock().insert((TypeId::of::<T>(), key), entry);
    drop(evicted);
    value
}

pub fn size_in_memo(value: &impl Remembered) -> usize {
    OVERHEAD + value.size()
}

impl Memo {
    /// Gives what it has evicted, to be dropped outside the lock.
    fn insert(&mut self, key: (TypeId, Fingerprint), entry: Entry) -> Vec<Entry> {
        if self.entries.contains(&key) {
            return vec![entry];
        }
        self.size += entry.size;
        *self.sizes.entry(entry.whole_size).or_default() += 1;
        self.entries.put(key, entry);
        let mut evicted = Vec::new();
        while self.size > self.capacity() {
            let (_, oldest) = self.entries.pop_lru().expect("an empty memo has no size");
            self.size -= oldest.size;
            match self.sizes.get_mut(&oldest.whole_size) {
                Some(count @ 2..) => *count -= 1,
                _ => _ = self.sizes.remove(&oldest.whole_size),
            }
            evicted.push(oldest);
        }
        evicted
    }

    fn capacity(&self) -> usize {
        let largest = self.sizes.last_key_value().map_or(0, |(&size, _)| size);
        MIN_CAPACITY.max(CAPACITY_PER_LARGEST * largest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Inserts entries of these sizes and whole sizes, and returns how many are evicted.
    fn evictions(sizes: impl Iterator<Item = (usize, usize)>) -> usize {
        let mut memo =
            Memo { entries: LruCache::unbounded_with_hasher(FxBuildHasher), size: 0, sizes: BTreeMap::new() };
        let mut evicted = 0;
        for (key, (size, whole_size)) in (0..).zip(sizes) {
            let entry = Entry { value: Arc::new(()), size, whole_size };
            evicted += memo.insert((TypeId::of::<()>(), Fingerprint(key)), entry).len();
        }
        evicted
    }

    #[test]
    fn it_is_bounded_but_holds_every_part_of_one_pass() {
        let size = MIN_CAPACITY / 64;
        assert_eq!(evictions((0..100).map(|_| (size, size))), 36);
        assert_eq!(evictions((1..=100).map(|count| (size, count * size))), 0);
        assert_eq!(evictions((0..10).map(|_| (MIN_CAPACITY, MIN_CAPACITY))), 10 - CAPACITY_PER_LARGEST);
    }
}
