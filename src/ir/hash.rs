//! Cache keys. They are 128 bits wide, so equal keys are taken to mean equal programs: among a billion
//! distinct programs, the chance of any collision is below 10^-20.

use std::hash::{Hash, Hasher};

use xxhash_rust::xxh3::xxh3_128;

/// It depends on how this build lays out ops, so another build may give another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Fingerprint(pub u128);

/// Collects small writes to hash them a block at a time, which is several times faster than streaming.
pub struct Digest {
    block: [u8; Digest::BLOCK],
    len: usize,
}

impl Default for Digest {
    fn default() -> Digest {
        Digest { block: [0; Digest::BLOCK], len: 0 }
    }
}

impl Digest {
    const BLOCK: usize = 512;

    #[inline(always)]
    pub fn add(&mut self, value: impl Hash) {
        value.hash(self);
    }

    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint(xxh3_128(&self.block[..self.len]))
    }

    /// The next block starts with the hashes of this one and of `bytes`, which do not fit in it.
    #[inline(never)]
    fn overflow(&mut self, bytes: &[u8]) {
        let hashes = [self.fingerprint().0, xxh3_128(bytes)];
        self.len = 0;
        self.write(bytemuck::bytes_of(&hashes));
    }
}

impl Hasher for Digest {
    #[inline(always)]
    fn write(&mut self, bytes: &[u8]) {
        match self.block.get_mut(self.len..self.len + bytes.len()) {
            Some(free) => {
                free.copy_from_slice(bytes);
                self.len += bytes.len();
            }
            None => self.overflow(bytes),
        }
    }

    fn finish(&self) -> u64 {
        self.fingerprint().0 as u64
    }
}

impl Fingerprint {
    pub fn of(value: &impl Hash) -> Fingerprint {
        let mut digest = Digest::default();
        digest.add(value);
        digest.fingerprint()
    }

    pub fn of_words(words: &[u32]) -> Fingerprint {
        Fingerprint(xxh3_128(bytemuck::cast_slice(words)))
    }
}
