//! Counts how often each line has recorded each op, which is how a report tells the iterations of a Rust loop apart.

use rustc_hash::FxHashMap;

use super::{Fingerprint, Op};
use crate::types::Site;

#[derive(Default)]
pub struct Repeats(FxHashMap<Fingerprint, u32>);

impl Repeats {
    /// Gives the [repeat](super::Origin::repeat) of one more op. Sizes do not matter, since they may differ among the iterations.
    pub fn count(&mut self, site: Site, op: &Op) -> u32 {
        let function = op.functions().first().map(|function| &function.name);
        let count = self.0.entry(Fingerprint::of(&(site, op.name(), function))).or_default();
        *count += 1;
        *count - 1
    }
}
