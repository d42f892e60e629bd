//! The [kinds](Kind) that a thread has recorded. Each call is first checked against the one that followed the same call last time, so a
//! step that repeats the last hashes little.

use std::any::TypeId;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use indexmap::{Equivalent, IndexMap};
use rustc_hash::FxBuildHasher;

use super::kind::{Kind, Operands, types_key};
use crate::ir::Op;

/// A table first drops the kinds that no node uses at this size, and after that whenever it has doubled.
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
            *self.words.get_mut(self.len).expect("a composite's settings hash at most five words") =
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
    pub fn new<'a>(place: TypeId, setting: impl Hash, operands: impl Operands<'a>) -> Signature {
        let mut words = Setting::default();
        setting.hash(&mut words);
        Signature(types_key(operands), place, words)
    }
}

struct Table<K> {
    known: IndexMap<K, Known, FxBuildHasher>,
    /// The index of the last that was found.
    last: usize,
    /// How many the last eviction left.
    kept: usize,
}

struct Known {
    kind: Arc<Kind>,
    /// The index of the one that was found after it.
    next: usize,
}

impl<K> Default for Table<K> {
    fn default() -> Table<K> {
        Table { known: IndexMap::default(), last: 0, kept: 0 }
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
        if self.known.len() >= FIRST_EVICTION.max(2 * self.kept) {
            self.known.retain(|_, known| Arc::strong_count(&known.kind) > 1);
            self.kept = self.known.len();
        }
        let entry = self.known.entry(key);
        let index = entry.index();
        entry.or_insert(Known { kind: kind.into(), next: 0 });
        index
    }
}

#[derive(Default)]
pub struct Kinds {
    ops: Table<Use<Op>>,
    composites: Table<Signature>,
}

impl Kinds {
    /// Fails as [`Kind::new`] does.
    #[inline(always)]
    pub fn of_op<'a>(&mut self, op: &Op, operands: impl Operands<'a>) -> Result<&Arc<Kind>, String> {
        let types = types_key(operands.clone());
        let index = match self.ops.find(&Use(op, types)) {
            Some(index) => index,
            None => self.ops.insert(Use(op.clone(), types), Kind::new(op.clone(), operands)?),
        };
        Ok(&self.ops.known[index].kind)
    }

    #[inline(always)]
    pub fn of_composite(&mut self, signature: &Signature) -> Option<&Arc<Kind>> {
        let index = self.composites.find(signature)?;
        Some(&self.composites.known[index].kind)
    }

    pub fn add_composite(&mut self, signature: Signature, kind: Kind) -> Arc<Kind> {
        let index = self.composites.insert(signature, kind);
        self.composites.known[index].kind.clone()
    }
}
