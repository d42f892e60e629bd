//! The [kinds](Kind) that a thread has recorded. Each call is first checked against the one that followed the same call last time, so a
//! step that repeats the last hashes little.

use std::any::TypeId;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use indexmap::{Equivalent, IndexMap};
use rustc_hash::FxBuildHasher;

use super::kind::{Kind, Operands, types_key};
use crate::ir::Op;

/// A thread first drops the kinds that no node uses at this size, and after that whenever their number has doubled.
const FIRST_EVICTION: usize = 1 << 12;

/// An op with its operands' types. It is looked up with the op borrowed.
#[derive(PartialEq, Eq, Hash)]
struct Use<O>(O, u128);

impl Equivalent<Use<Op>> for Use<&Op> {
    #[inline]
    fn equivalent(&self, key: &Use<Op>) -> bool {
        self.1 == key.1 && *self.0 == key.0
    }
}

/// All that decides what a composite's body records: its place in the source, its setting and its operands' types.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Signature(u128, TypeId, Setting);

/// The very words that a small value writes to a hasher.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Setting {
    words: [u64; 5],
    len: usize,
}

impl Hasher for Setting {
    #[inline(always)]
    fn write(&mut self, bytes: &[u8]) {
        for chunk in bytes.chunks(8) {
            let mut word = [0; 8];
            word[..chunk.len()].copy_from_slice(chunk);
            *self
                .words
                .get_mut(self.len)
                .expect("settings hash at most five words, of which one_op takes one") =
                u64::from_ne_bytes(word);
            self.len += 1;
        }
    }

    fn finish(&self) -> u64 {
        self.words[0]
    }
}

impl Signature {
    #[inline(always)]
    pub fn new<'a>(call_site: TypeId, setting: impl Hash, operands: impl Operands<'a>) -> Signature {
        let mut words = Setting::default();
        setting.hash(&mut words);
        Signature(types_key(operands), call_site, words)
    }
}

struct Table<K> {
    known: IndexMap<K, Known, FxBuildHasher>,
    /// The index of the last that was found.
    last: usize,
}

struct Known {
    kind: Arc<Kind>,
    /// The index of the one that was found after it.
    next: usize,
}

impl<K> Default for Table<K> {
    fn default() -> Table<K> {
        Table { known: IndexMap::default(), last: 0 }
    }
}

impl<K: Hash + Eq> Table<K> {
    #[inline(always)]
    fn find(&mut self, key: &(impl Hash + Equivalent<K>)) -> Option<usize> {
        let expected = self.known.get_index(self.last).map_or(0, |(_, last)| last.next);
        if self.known.get_index(expected).is_some_and(|(known, _)| key.equivalent(known)) {
            self.last = expected;
            return Some(expected);
        }
        self.search(key)
    }

    #[inline(never)]
    fn search(&mut self, key: &(impl Hash + Equivalent<K>)) -> Option<usize> {
        let index = self.known.get_index_of(key)?;
        if let Some((_, last)) = self.known.get_index_mut(self.last) {
            last.next = index;
        }
        self.last = index;
        Some(index)
    }

    #[cold]
    fn insert(&mut self, key: K, kind: Kind) -> usize {
        let entry = self.known.entry(key);
        let index = entry.index();
        entry.or_insert(Known { kind: kind.into(), next: 0 });
        index
    }
}

#[derive(Default)]
pub struct Kinds {
    ops: Table<Use<Op>>,
    traced: Table<Signature>,
    /// How many the last eviction left.
    kept: usize,
}

impl Kinds {
    /// Fails as [`Kind::new`] does.
    #[inline(always)]
    pub fn of_op<'a>(&mut self, op: &Op, operands: impl Operands<'a>) -> Result<&Arc<Kind>, String> {
        let types = types_key(operands.clone());
        let index = match self.ops.find(&Use(op, types)) {
            Some(index) => index,
            None => {
                let kind = Kind::new(op.clone(), operands)?;
                self.evict();
                self.ops.insert(Use(op.clone(), types), kind)
            }
        };
        Ok(&self.ops.known[index].kind)
    }

    #[inline(always)]
    pub fn of_signature(&mut self, signature: &Signature) -> Option<&Arc<Kind>> {
        let index = self.traced.find(signature)?;
        Some(&self.traced.known[index].kind)
    }

    pub fn add_traced(&mut self, signature: Signature, kind: Kind) -> Arc<Kind> {
        self.evict();
        let index = self.traced.insert(signature, kind);
        self.traced.known[index].kind.clone()
    }

    fn evict(&mut self) {
        let len = |kinds: &Kinds| kinds.ops.known.len() + kinds.traced.known.len();
        if len(self) >= FIRST_EVICTION.max(2 * self.kept) {
            self.ops.known.retain(|_, known| Arc::strong_count(&known.kind) > 1);
            self.traced.known.retain(|_, known| Arc::strong_count(&known.kind) > 1);
            self.kept = len(self);
        }
    }
}
