//! The keys and values of the positions that a model has seen.

use super::Attention;
use super::attention::Span;
use crate::tensor::{Autocast, Tensor, require};
use crate::types::{DType, Type};

/// The keys and values seen so far, in buffers of a fixed length, so that each new token runs the same program. On the CPU,
/// [attending](Attention::attend) costs only as much as is filled.
#[derive(Clone, Debug)]
pub struct KvCache {
    capacity: usize,
    /// How many positions the buffers hold.
    len: usize,
    window: Option<usize>,
    /// How many positions have slid out of the buffers.
    dropped: usize,
    stored: Option<[Tensor; 2]>,
    /// `[batch, capacity]`, once there has been a key mask.
    is_kept: Option<Tensor>,
}

impl KvCache {
    /// An empty cache for up to `capacity` positions.
    pub fn new(capacity: usize) -> KvCache {
        KvCache { capacity, len: 0, window: None, dropped: 0, stored: None, is_kept: None }
    }

    /// Attends only within a [`window`](Attention::window) of so many positions, and when it is full, drops those before that. So it
    /// takes any number of positions, and up to `capacity - window + 1` in one call. A key mask then covers only the new positions.
    #[track_caller]
    pub fn sliding(self, window: usize) -> KvCache {
        let capacity = self.capacity;
        assert!(
            (1..=capacity).contains(&window),
            "KvCache: a window must be from 1 to the capacity of {capacity}, got {window}"
        );
        KvCache { window: Some(window), ..self }
    }

    /// One that holds these [`tensors`](KvCache::tensors), for `len` positions.
    pub(crate) fn holding(capacity: usize, len: usize, tensors: &[Tensor]) -> KvCache {
        KvCache {
            len,
            stored: tensors.first_chunk().cloned(),
            is_kept: tensors.get(2).cloned(),
            ..KvCache::new(capacity)
        }
    }

    /// The keys, the values and any mask, unless it has not been used.
    pub(crate) fn tensors(&self) -> Vec<Tensor> {
        self.stored.iter().flatten().chain(&self.is_kept).cloned().collect()
    }

    /// How many positions it has taken, which is the position of the next.
    pub fn position(&self) -> usize {
        self.dropped + self.len
    }

    /// Forgets all but the first `len` positions, at no cost.
    ///
    /// # Panics
    /// If it [slides](KvCache::sliding), and has dropped a position that the next would see.
    #[track_caller]
    pub fn truncate(&mut self, len: usize) {
        assert!(self.can_truncate(len), "KvCache: the window of position {len} has been dropped");
        if len == 0 {
            self.dropped = 0;
        }
        self.len = self.len.min(len - self.dropped);
    }

    pub(crate) fn can_truncate(&self, len: usize) -> bool {
        len == 0 || self.dropped == 0 || self.window.is_some_and(|window| len >= self.dropped + window - 1)
    }

    /// Moves the positions that the next can see to the start.
    #[track_caller]
    fn slide(&mut self, window: usize) {
        let kept = window - 1;
        let Some(shift) = self.len.checked_sub(kept) else { return };
        for tensor in self.stored.iter_mut().flatten() {
            *tensor = tensor.slice_update(-2, 0, &tensor.narrow(-2, shift, kept));
        }
        if let Some(mask) = &mut self.is_kept {
            *mask = mask.slice_update(1, 0, &mask.narrow(1, shift, kept));
        }
        self.dropped += shift;
        self.len = kept;
    }

    /// Keeps the rows of the batch that the vector `rows` names, in its order. So it reorders or repeats them, as a beam search
    /// does, or drops those that have finished.
    #[track_caller]
    pub fn select_rows(&mut self, rows: &Tensor) {
        require!(rows.rank() == 1, [rows], "select_rows: needs a vector of rows");
        for tensor in self.stored.iter_mut().flatten().chain(&mut self.is_kept) {
            *tensor = tensor.index_select(0, rows);
        }
    }

    /// Appends `key` and `value`, and attends to everything stored. If `attention` is causal, the queries are
    /// those of the new positions.
    ///
    /// A [`key_mask`](Attention::key_mask) covers the new positions, or all so far. The cache remembers it, so later calls need
    /// none. A [`mask`](Attention::mask) and [`documents`](Attention::documents) cover the whole capacity.
    ///
    /// # Panics
    /// If the cache is full.
    #[track_caller]
    pub fn attend(&mut self, attention: &Attention, query: &Tensor, key: &Tensor, value: &Tensor) -> Tensor {
        if let Some([key, value]) = Autocast::Half.cast([key, value]) {
            return self.attend(attention, query, &key, &value);
        }
        let mut attention = attention.clone();
        if let Some(window) = self.window {
            attention = attention.within(window);
            if key.size(-2) > self.capacity - self.len {
                self.slide(window);
            }
        }
        let (start, added, capacity) = (self.len, key.size(-2), self.capacity);
        assert!(
            added <= capacity - start,
            "KvCache: {added} more positions after {start} exceed the capacity of {capacity}"
        );
        let empty = |new: &Tensor| new.new_zeros(&new.ty().with_size(new.rank() - 2, capacity).shape[..]);
        let _site = crate::trace::attribute_to_caller();
        let [keys, values] = self.stored.clone().unwrap_or_else(|| [empty(key), empty(value)]);
        let (keys, values) = (keys.slice_update(-2, start, key), values.slice_update(-2, start, value));
        attention.key_mask = self.with_mask(attention.key_mask, key);
        // The first call is a program of its own anyway, and a kernel may gain by knowing that it starts at 0.
        let span = Span { start: self.stored.is_some().then_some(start), len: added };
        let attended = attention.attend_from(Some(span), query, &keys, &values);
        (self.len, self.stored, self.is_kept) = (start + added, Some([keys, values]), attention.key_mask);
        attended
    }

    /// The mask of the whole capacity, once `key` has been added.
    #[track_caller]
    fn with_mask(&self, given: Option<Tensor>, key: &Tensor) -> Option<Tensor> {
        if given.is_none() && self.is_kept.is_none() {
            return None;
        }
        let (batch, added, end) = (key.size(0), key.size(-2), self.len + key.size(-2));
        let given = given.unwrap_or(Tensor::constant(1.0, Type::new(DType::Bool, &[batch, added])));
        let len = given.size(1);
        let fits = [added, end].contains(&len) && given.broadcasts_to(&[batch, len]);
        require!(fits, [given], "KvCache: the key mask must be [{batch}, {added}] or [{batch}, {end}]");
        let before = self.is_kept.clone().unwrap_or(Tensor::full([batch, self.capacity], true));
        Some(before.slice_update(1, end - len, &given.broadcast_to(&[batch, len])))
    }
}
