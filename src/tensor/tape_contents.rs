//! The contents of a tape: how an op is added, and how a walk reads it back.
//!
//! An entry is a few numbers in flat vectors, so one hash of those tells a tape that is like an earlier one.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::handle::Argument;
use super::handle::{Backward, Entry, Mark, Marks};
pub use super::handle::{Contents, GradientRule};
use super::{Tensor, lineage::Lineage};
use crate::ir::Repeats;
use crate::ir::{Fingerprint, Graph, Op, PerNode};
use crate::trace::{Handle, Kind};
use crate::types::Site;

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
            mark_ends: Vec::with_capacity(self.mark_ends.len()),
            marks: Vec::with_capacity(self.marks.len()),
            entries: Vec::with_capacity(self.entries.len()),
            operands: Vec::with_capacity(self.operands.len()),
            keys: Vec::with_capacity(self.keys.len()),
            sites: 0,
            rules: FxHashMap::default(),
            effects: Vec::new(),
        }
    }

    /// Adds an array that no entry gives, and returns its number.
    #[inline]
    pub fn push_input(&mut self, Argument { handle, marks }: Argument, is_watched: bool) -> u32 {
        // Keys are random, so this tells them from each other and from any op's.
        self.keys.push(handle.kind().type_key.0 ^ (1 + u128::from(is_watched)));
        let number = self.push_array(handle.clone(), is_watched);
        marks.iter().filter(|mark| mark.is_open()).for_each(|&mark| self.add_mark(number, mark));
        number
    }

    #[inline(always)]
    fn push_array(&mut self, array: Handle, is_watched: bool) -> u32 {
        self.arrays.push(array);
        self.is_watched.push(is_watched);
        self.arrays.len() as u32 - 1
    }

    /// Notes that another tape watches an array. No later array has such a mark yet.
    #[inline]
    pub(super) fn add_mark(&mut self, number: u32, mark: Mark) {
        while self.mark_ends.len() <= number as usize {
            self.mark_ends.push(self.marks.len() as u32);
        }
        self.marks.push(mark);
        self.mark_ends[number as usize] += 1;
    }

    /// Adds an operand of the next entry.
    #[inline(always)]
    pub fn push_operand(&mut self, number: u32) {
        self.operands.push(number);
    }

    /// Adds an entry whose derivative is that of the op which made its one result, a float. Returns the result's number.
    #[inline(always)]
    pub(super) fn push_op(&mut self, result: Handle) -> u32 {
        self.keys.push(result.kind().key.0);
        let number = self.push_array(result, true);
        self.end_entry(number);
        number
    }

    /// Adds any other entry, and returns the number of its first result. The floats are watched, but of a macro only those that depend on a
    /// watched operand.
    pub fn push_rule(&mut self, rule: GradientRule, results: &[Tensor]) -> u32 {
        let operands = &self.operands[self.next_operand() as usize..];
        let dependent = match &rule {
            GradientRule::Of(kind) => kind.op.as_macro().map(|function| {
                let is_watched =
                    SmallVec::<[bool; 16]>::from_iter(operands.iter().map(|&it| self.is_watched(it)));
                kind.derived(&is_watched, || dependent_outputs(&function.body, &is_watched))
            }),
            GradientRule::Custom(_) => None,
        };
        let key = match &rule {
            GradientRule::Of(kind) => {
                self.effects.extend(kind.op.is_collective().then_some(self.entries.len()));
                kind.key
            }
            GradientRule::Custom(_) => {
                self.effects.push(self.entries.len());
                let operands = self.operands.len() as u32 - self.next_operand();
                Fingerprint::of(&("custom", results[0].kind().type_key, operands))
            }
        };
        self.keys.push(key.0);
        self.rules.insert(self.entries.len(), rule);
        let first = self.arrays.len() as u32;
        let arrays = Handle::clone_all(results.iter().map(Tensor::handle));
        for (position, (array, result)) in arrays.into_iter().zip(results).enumerate() {
            let is_watched =
                dependent.as_ref().map_or(result.dtype().is_float(), |dependent| dependent[position]);
            let number = self.push_array(array, is_watched);
            result.open_marks().for_each(|&mark| self.add_mark(number, mark));
        }
        self.end_entry(first);
        first
    }

    #[inline(always)]
    fn next_operand(&self) -> u32 {
        self.entries.last().map_or(0, |last| last.operands.end)
    }

    #[inline(always)]
    fn end_entry(&mut self, first_result: u32) {
        let operands = self.next_operand()..self.operands.len() as u32;
        self.entries.push(Entry { operands, results: first_result..self.arrays.len() as u32 });
    }

    /// Tapes with one key differ only in their arrays' values and their users' rules.
    pub fn key(&self) -> Fingerprint {
        Fingerprint::of(&[bytemuck::cast_slice(&self.keys), &self.operands[..]].map(Fingerprint::of_words))
    }

    /// Tells apart tapes that different lines have recorded.
    pub fn sites_key(&self) -> usize {
        self.sites
    }

    /// The [repeat](crate::ir::Origin::repeat) of each entry.
    pub fn repeats(&self) -> Vec<u32> {
        let mut repeats = Repeats::default();
        let mut all = Vec::with_capacity(self.len());
        for entry in &self.entries {
            let maker = self.array(entry.results.start);
            all.push(repeats.count(maker.site(), &maker.shared_kind().op));
        }
        all
    }

    /// The line of the entry that is being added.
    #[inline(always)]
    pub(super) fn note_site(&mut self, site: Site) {
        self.sites = self.sites.wrapping_mul(31).wrapping_add(std::ptr::from_ref(site).addr());
    }

    /// Those of its arrays that are pending, and that no other tape watches.
    pub(super) fn pending(&self) -> Vec<Tensor> {
        let unmarked = (0..self.arrays.len() as u32).filter(|&number| self.marks(number).is_empty());
        Handle::pending_among(unmarked.map(|number| self.array(number)))
            .into_iter()
            .map(Tensor::plain)
            .collect()
    }

    /// The number of entries.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Each of its arrays, and whether each is watched.
    pub fn arrays(&self) -> (&[Handle], &[bool]) {
        (&self.arrays, &self.is_watched)
    }

    pub fn has_other_watchers(&self) -> bool {
        self.marks.iter().any(Mark::is_open)
    }

    pub fn array_count(&self) -> usize {
        self.arrays.len()
    }

    /// The positions of the entries that only real tensors can be given to: custom gradients and collectives.
    pub fn effects(&self) -> &[usize] {
        &self.effects
    }

    pub fn op(&self, position: usize) -> TapedOp<'_> {
        let Entry { operands, results } = &self.entries[position];
        let derivative = match self.rules.get(&position) {
            None => Derivative::Of(self.array(results.start).kind()),
            Some(GradientRule::Of(kind)) => Derivative::Of(kind),
            Some(GradientRule::Custom(backward)) => Derivative::Custom(Arc::as_ref(backward)),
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
    fn marks(&self, number: u32) -> &[Mark] {
        let Some(&end) = self.mark_ends.get(number as usize) else { return &[] };
        let start = number.checked_sub(1).map_or(0, |before| self.mark_ends[before as usize]);
        &self.marks[start as usize..end as usize]
    }

    #[inline]
    pub fn operand(&self, number: u32) -> Argument<'_> {
        Argument { handle: self.array(number), marks: self.marks(number) }
    }

    /// With the marks of the other tapes that watch it.
    #[inline]
    pub fn tensor(&self, number: u32) -> Tensor {
        let marks = Marks(self.marks(number).into());
        Tensor { handle: self.array(number).clone(), marks, lineage: Lineage::default() }
    }
}

/// Which outputs a tape would watch, had it been given the graph's ops one by one.
fn dependent_outputs(graph: &Graph, inputs: &[bool]) -> Vec<bool> {
    let mut is_watched = PerNode::<bool>::with_capacity(graph.len());
    for (_, node) in graph.iter() {
        is_watched.push(match node.op {
            Op::Input(number, _) => inputs[number],
            Op::StopGradient => false,
            _ => {
                (node.op.is_tuple() || node.ty.dtype.is_float())
                    && node.operands.iter().any(|&it| is_watched[it])
            }
        });
    }
    graph.outputs.iter().map(|&output| is_watched[output]).collect()
}

impl Drop for Contents {
    fn drop(&mut self) {
        Handle::drop_all(std::mem::take(&mut self.arrays));
    }
}
