//! The contents of a tape: how an op is added, and how a walk reads it back.
//!
//! An entry is a few numbers, which are hashed as they are written. So a tape that is like an earlier one is known without a walk.

use std::ops::Range;
use std::sync::Arc;

use super::handle::Argument;
use super::handle::{Backward, Entry, Mark};
pub use super::handle::{Contents, Rule};
use super::{Tensor, lineage::Lineage};
use crate::ir::{Digest, Fingerprint};
use crate::trace::{Handle, Kind};

/// An entry, as a walk reads it.
pub struct TapedOp<'a> {
    pub derivative: Derivative<'a>,
    pub operands: &'a [u32],
    pub results: Range<u32>,
}

#[derive(Clone, Copy)]
pub enum Derivative<'a> {
    Of(&'a Kind),
    Custom(&'a Backward),
}

impl Contents {
    /// An empty tape with room for as much as this one holds.
    pub(super) fn like(&self) -> Contents {
        Contents {
            arrays: Vec::with_capacity(self.arrays.len()),
            is_watched: Vec::with_capacity(self.arrays.len()),
            marks: Vec::with_capacity(self.marks.len()),
            entries: Vec::with_capacity(self.entries.len()),
            operands: Vec::with_capacity(self.operands.len()),
            digest: Digest::default(),
            effects: Vec::new(),
        }
    }

    /// Adds an array that no entry gives, and returns its number.
    #[inline]
    pub fn push_input(&mut self, tensor: &Tensor, is_watched: bool) -> u32 {
        self.digest.add((tensor.kind().type_key, is_watched));
        self.push_array(tensor, is_watched)
    }

    #[inline]
    fn push_array(&mut self, tensor: &Tensor, is_watched: bool) -> u32 {
        let number = self.arrays.len() as u32;
        self.arrays.push(tensor.handle.clone());
        self.is_watched.push(is_watched);
        if tensor.is_watched() {
            self.set_marks(number, tensor.marks.clone());
        }
        number
    }

    pub(super) fn set_marks(&mut self, number: u32, marks: Option<Mark>) {
        if self.marks.len() <= number as usize {
            self.marks.resize(number as usize + 1, None);
        }
        self.marks[number as usize] = marks;
    }

    /// Adds an op, and returns the number of its first result. The results that are floats are watched.
    #[inline]
    pub fn push_op(&mut self, rule: Rule, operands: &[u32], results: &[Tensor]) -> u32 {
        let kind = if let Rule::Of(kind) = &rule { kind } else { results[0].kind() };
        let is_custom = matches!(rule, Rule::Custom(_));
        if is_custom || kind.op.is_collective() {
            self.effects.push(self.entries.len());
        }
        let key = if is_custom { results[0].kind().type_key } else { kind.key };
        self.digest.add((key, 2 + u8::from(is_custom), operands.len() as u32));
        operands.iter().for_each(|&number| self.digest.add(number));

        let start = self.operands.len() as u32;
        self.operands.extend_from_slice(operands);
        let first = self.arrays.len() as u32;
        for result in results {
            self.push_array(result, result.dtype().is_float());
        }
        let operands = start..self.operands.len() as u32;
        self.entries.push(Entry { rule, operands, results: first..self.arrays.len() as u32 });
        first
    }

    /// Tapes with one key differ only in their arrays' values and their users' rules.
    pub fn key(&self) -> Fingerprint {
        self.digest.fingerprint()
    }

    /// Tells apart tapes that different lines have recorded.
    pub fn sites_key(&self) -> Fingerprint {
        let mut digest = Digest::default();
        let results = self.entries.iter().map(|entry| self.array(entry.results.start));
        Handle::for_each_site(results, |site| digest.add(std::ptr::from_ref(site)));
        digest.fingerprint()
    }

    /// Those of its arrays that are pending, and that no other tape watches.
    pub(super) fn pending(&self) -> Vec<Tensor> {
        let unmarked = (0..self.arrays.len() as u32).filter(|&number| self.marks(number).is_none());
        Handle::pending_among(unmarked.map(|number| self.array(number)))
            .into_iter()
            .map(Tensor::plain)
            .collect()
    }

    /// The number of entries.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn array_count(&self) -> usize {
        self.arrays.len()
    }

    /// The positions of the entries that only real tensors can be given to: a user's rules, and collectives.
    pub fn effects(&self) -> &[usize] {
        &self.effects
    }

    pub fn op(&self, position: usize) -> TapedOp<'_> {
        let Entry { rule, operands, results } = &self.entries[position];
        let derivative = match rule {
            Rule::OfMaker => Derivative::Of(self.array(results.start).kind()),
            Rule::Of(kind) => Derivative::Of(kind),
            Rule::Custom(backward) => Derivative::Custom(Arc::as_ref(backward)),
        };
        let operands = &self.operands[operands.start as usize..operands.end as usize];
        TapedOp { derivative, operands, results: results.clone() }
    }

    pub fn is_watched(&self, number: u32) -> bool {
        self.is_watched[number as usize]
    }

    #[inline]
    pub fn array(&self, number: u32) -> &Handle {
        &self.arrays[number as usize]
    }

    /// Those of the other tapes that watch the array.
    #[inline]
    fn marks(&self, number: u32) -> Option<&Mark> {
        self.marks.get(number as usize)?.as_ref()
    }

    #[inline]
    pub fn operand(&self, number: u32) -> Argument<'_> {
        Argument { handle: self.array(number), marks: self.marks(number) }
    }

    /// With the marks of the other tapes that watch it.
    #[inline]
    pub fn tensor(&self, number: u32) -> Tensor {
        let marks = self.marks(number).cloned();
        Tensor { handle: self.array(number).clone(), marks, lineage: Lineage::default() }
    }
}

impl Drop for Contents {
    fn drop(&mut self) {
        Handle::drop_all(std::mem::take(&mut self.arrays));
    }
}
