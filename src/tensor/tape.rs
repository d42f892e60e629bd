//! What a gradient needs to know of the forward pass.
//!
//! A tensor that depends on a differentiated input carries a mark for each tape that is watching it, and an op
//! on marked tensors appends itself to those tapes. Marks live in the `Tensor` and tapes hold their own operands,
//! so evaluating a tensor, or passing it to another thread, cannot cut a gradient. Nested gradients are simply
//! several open tapes.

use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::handle::{Argument, Contents, GradientRule, Mark, TapeSlot, Tensor};
use crate::trace::{self, ExtraHandles, QuickGuard};

pub(super) trait Operands<'a>: Iterator<Item = Argument<'a>> + Clone {}
impl<'a, I: Iterator<Item = Argument<'a>> + Clone> Operands<'a> for I {}

static SPARE_SLOTS: Mutex<Vec<&TapeSlot>> = Mutex::new(Vec::new());

/// One use of a slot.
#[derive(Clone, Copy)]
struct TapeId {
    slot: &'static TapeSlot,
    generation: u32,
}

impl TapeId {
    #[inline]
    fn of(mark: &Mark) -> TapeId {
        TapeId { slot: mark.slot, generation: mark.generation }
    }

    #[inline]
    fn is(self, other: TapeId) -> bool {
        std::ptr::eq(self.slot, other.slot) && self.generation == other.generation
    }

    #[inline]
    fn is_open(self) -> bool {
        self.slot.closed.load(Relaxed) == self.generation
    }

    /// `None` once the tape is closed, which another thread may do at any time.
    #[inline]
    fn contents(self) -> Option<QuickGuard<Contents>> {
        Some(self.slot.contents.lock()).filter(|_| self.is_open())
    }

    #[inline(always)]
    fn number_of(self, marks: &[Mark]) -> Option<u32> {
        marks.iter().find(|mark| TapeId::of(mark).is(self)).map(|mark| mark.number)
    }

    #[inline(always)]
    fn mark(self, number: u32) -> Mark {
        Mark { slot: self.slot, generation: self.generation, number }
    }

    /// The contents, with the operands of the next entry added.
    #[inline(always)]
    fn start_entry<'a>(self, operands: impl Operands<'a>) -> Option<QuickGuard<Contents>> {
        let mut contents = self.contents()?;
        for operand in operands {
            let number = self.number_of(operand.marks).unwrap_or_else(|| contents.push_input(operand, false));
            contents.push_operand(number);
        }
        Some(contents)
    }
}

pub struct Tape(TapeId);

impl Default for Tape {
    fn default() -> Tape {
        let slot = SPARE_SLOTS.lock().pop().unwrap_or_else(|| Box::leak(Box::default()));
        slot.frame.store(trace::frame_id(), Relaxed);
        Tape(TapeId { slot, generation: slot.closed.load(Relaxed) })
    }
}

impl Tape {
    /// `input`, as something to differentiate by.
    pub fn watch(&self, input: &Tensor) -> Tensor {
        let mut watched = input.clone();
        self.watch_in_place(&mut watched);
        watched
    }

    #[inline]
    pub fn watch_in_place(&self, input: &mut Tensor) {
        // Marks of finished gradients are dropped, or a parameter that is never updated would collect them.
        if input.is_watched() {
            if trace::is_tracing() {
                *input = input.imported();
            }
            input.marks.0.retain(|mark| mark.is_open());
        } else {
            input.marks.0.clear();
        }
        let number = self
            .0
            .contents()
            .expect("a tape is open until it is closed")
            .push_input(input.as_argument(), true);
        input.marks.0.push(self.0.mark(number));
    }

    /// Those of the tensors that it has watched so far which are pending, and which no other tape watches.
    pub fn pending_inputs(&self) -> Vec<Tensor> {
        self.0.contents().expect("a tape is open until it is closed").pending()
    }

    #[inline]
    pub fn number_of(&self, tensor: &Tensor) -> Option<u32> {
        self.0.number_of(&tensor.marks.0)
    }

    /// Stops recording, and returns what was recorded.
    pub fn close(&self) -> Option<Contents> {
        let mut contents = self.0.contents()?;
        self.0.slot.closed.fetch_add(1, Relaxed);
        // The next tape is usually as long.
        let next = contents.like();
        let recorded = std::mem::replace(&mut *contents, next);
        drop(contents);
        // If its count wrapped round, old marks would pass for new ones.
        if self.0.generation + 1 < u32::MAX {
            SPARE_SLOTS.lock().push(self.0.slot);
        }
        Some(recorded)
    }
}

impl Drop for Tape {
    fn drop(&mut self) {
        if self.0.is_open() {
            self.close();
        }
    }
}

/// The open tapes that watch any of an op's operands, in the order of their slots' addresses.
#[derive(Default)]
pub(super) struct Watchers(SmallVec<[TapeId; 2]>);

impl Watchers {
    #[inline(always)]
    pub fn add_those_of<'a>(&mut self, operands: impl Operands<'a>) {
        for operand in operands {
            for tape in operand.marks.iter().map(TapeId::of) {
                // A slot may have been closed and opened again since an earlier operand's mark was read.
                if !self.0.iter().any(|known| std::ptr::eq(known.slot, tape.slot)) && tape.is_open() {
                    self.0.push(tape);
                }
            }
        }
        if self.0.len() > 1 {
            self.0.sort_unstable_by_key(|tape| std::ptr::from_ref(tape.slot));
        }
    }

    #[inline(always)]
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Appends the op that made `result` to each, and marks that if it is a float. It has an extra handle for each.
    #[inline(always)]
    pub fn record_op<'a>(&self, operands: impl Operands<'a>, result: &mut Tensor, extras: &mut ExtraHandles) {
        let mut push = |contents: &mut Contents, _: &[Tensor]| {
            contents.note_site(extras.site);
            contents.push_op(extras.next().expect("each has one"))
        };
        match self.0[..] {
            [] => {}
            _ if !result.dtype().is_float() => {}
            [tape] => {
                if let Some(mut contents) = tape.start_entry(operands) {
                    result.marks.0.push(tape.mark(push(&mut contents, &[])));
                }
            }
            _ => self.record_on_each(operands, std::slice::from_mut(result), push),
        }
    }

    /// `push` ends an entry, and returns the number of its first result.
    #[inline]
    fn record_on_each<'a>(
        &self,
        operands: impl Operands<'a>,
        results: &mut [Tensor],
        mut push: impl FnMut(&mut Contents, &[Tensor]) -> u32,
    ) {
        // All are locked at once, which is why they are in order.
        let mut entries = SmallVec::<[(TapeId, QuickGuard<Contents>, u32); 2]>::new();
        for &tape in &self.0 {
            if let Some(mut contents) = tape.start_entry(operands.clone()) {
                let first = push(&mut contents, results);
                entries.push((tape, contents, first));
            }
        }
        for (offset, result) in (0..).zip(results) {
            for (tape, _, first) in
                entries.iter().filter(|(_, contents, first)| contents.is_watched(first + offset))
            {
                result.marks.0.push(tape.mark(first + offset));
            }
            // What one tape's backward pass records must go on the others.
            for (tape, contents, first) in &mut entries {
                let others = result.marks.0.iter().filter(|mark| !TapeId::of(mark).is(*tape));
                others.for_each(|&mark| contents.add_mark(*first + offset, mark));
            }
        }
    }
}

/// Appends an entry with a rule of its own to each tape that watches one of its operands, and marks the results that it watches.
pub(super) fn record_rule<'a>(rule: &GradientRule, operands: impl Operands<'a>, results: &mut [Tensor]) {
    if results.iter().any(|result| result.dtype().is_float()) {
        let mut watchers = Watchers::default();
        watchers.add_those_of(operands.clone());
        let site = results[0].handle.site();
        watchers.record_on_each(operands, results, |contents, results| {
            contents.note_site(site);
            contents.push_rule(rule.clone(), results)
        });
    }
}

impl Mark {
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        TapeId::of(self).is_open()
    }
}

impl Tensor {
    /// Whether a gradient is being taken through this tensor.
    #[inline]
    pub(crate) fn is_watched(&self) -> bool {
        self.open_marks().next().is_some()
    }

    /// Whether both are one value, with the same gradients being taken through it.
    pub(crate) fn is(&self, other: &Tensor) -> bool {
        let id = |mark: &Mark| (std::ptr::from_ref(mark.slot), mark.number);
        self.handle.id() == other.handle.id() && self.open_marks().map(id).eq(other.open_marks().map(id))
    }

    #[inline]
    pub(super) fn open_marks(&self) -> impl Iterator<Item = &Mark> {
        self.marks.0.iter().filter(|mark| mark.is_open())
    }
}
