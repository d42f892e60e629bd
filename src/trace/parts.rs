//! Something for each result of a tuple.

use std::ops::{Index, IndexMut};

use smallvec::SmallVec;

/// A program may keep one weight of an update for ever, and must not keep a word for each of the others with it. So this can shrink to a few.
pub struct Parts<T> {
    values: SmallVec<[T; 4]>,
    /// Once it has shrunk, the result that each value is for, in order.
    kept: Option<Box<[u32]>>,
}

impl<T> FromIterator<T> for Parts<T> {
    #[inline]
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Parts<T> {
        let values = values.into_iter();
        // A `Vec` fills faster.
        let values = if values.size_hint().0 > 4 { Vec::from_iter(values).into() } else { values.collect() };
        Parts { values, kept: None }
    }
}

impl<T> Parts<T> {
    /// All that it holds. That is one for each result, unless it has shrunk.
    #[inline]
    pub fn values(&self) -> &[T] {
        &self.values
    }

    pub fn values_mut(&mut self) -> &mut [T] {
        &mut self.values
    }

    pub fn has_shrunk(&self) -> bool {
        self.kept.is_some()
    }

    /// Forgets all but these results, which are in order.
    pub fn shrink_to(&mut self, kept: &[u32]) {
        let values = std::mem::take(&mut self.values).into_iter().zip(0..);
        self.values =
            values.filter(|(_, result)| kept.binary_search(result).is_ok()).map(|(value, _)| value).collect();
        self.kept = Some(kept.into());
    }

    #[inline(always)]
    fn position(&self, result: usize) -> usize {
        let Some(kept) = &self.kept else { return result };
        kept.binary_search(&(result as u32)).expect("a result that has a reference is kept")
    }
}

impl<T> Index<usize> for Parts<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, result: usize) -> &T {
        &self.values[self.position(result)]
    }
}

impl<T> IndexMut<usize> for Parts<T> {
    #[inline(always)]
    fn index_mut(&mut self, result: usize) -> &mut T {
        let position = self.position(result);
        &mut self.values[position]
    }
}
