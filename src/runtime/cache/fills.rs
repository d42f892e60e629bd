//! Arrays of one repeated element that steps keep asking for, such as a recurrent network's first state.
//!
//! `Tensor::zeros` is data, so that state which starts as zeros gives the same program in the first step as in the later ones. One that
//! a loop makes anew would be filled on the host and uploaded at every step. They share one array on the device instead.

use lru::LruCache;

use crate::runtime::Buffer;
use crate::types::Type;

/// An element's bits, the array's type, and its device.
pub type Fill = (u64, Type, usize);

pub struct Fills {
    kept: LruCache<Fill, Buffer>,
    bytes: usize,
}

impl Default for Fills {
    fn default() -> Fills {
        Fills { kept: LruCache::unbounded(), bytes: 0 }
    }
}

impl Fills {
    pub fn get(&mut self, fill: &Fill) -> Option<Buffer> {
        self.kept.get(fill).cloned()
    }

    /// Forgets the least recent, beyond `max_count` arrays or `max_bytes`.
    pub fn keep(&mut self, fill: Fill, buffer: Buffer, max_count: usize, max_bytes: usize) {
        let bytes = fill.1.bytes();
        if bytes <= max_bytes && self.kept.put(fill, buffer).is_none() {
            self.bytes += bytes;
        }
        while (self.bytes > max_bytes || self.kept.len() > max_count)
            && let Some(((_, ty, _), _)) = self.kept.pop_lru()
        {
            self.bytes -= ty.bytes();
        }
    }
}
