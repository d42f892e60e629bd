//! Cache keys. They are 128 bits wide, so equal keys are taken to mean equal programs: among a billion
//! distinct programs, the chance of any collision is below 10^-20.

use std::hash::{Hash, Hasher};

use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_128;

/// Valid within one process only: it depends on how this build lays out ops.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Fingerprint(pub u128);

/// Collects small writes to hash them at once, which is several times faster than streaming.
#[derive(Default)]
struct Bytes(SmallVec<[u8; 256]>);

impl Hasher for Bytes {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        xxh3_128(&self.0) as u64
    }
}

impl Fingerprint {
    pub fn of(value: &impl Hash) -> Fingerprint {
        let mut bytes = Bytes::default();
        value.hash(&mut bytes);
        Fingerprint(xxh3_128(&bytes.0))
    }

    pub fn of_words(words: &[u32]) -> Fingerprint {
        Fingerprint(xxh3_128(bytemuck::cast_slice(words)))
    }
}
