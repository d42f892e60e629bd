//! What a gradient needs to know of the forward pass.
//!
//! A tensor that depends on a differentiated input carries a mark for each tape that is watching it, and an op
//! on marked tensors appends itself to those tapes. Marks live in the handle and tapes hold their own operands,
//! so evaluating a tensor, or passing it to another thread, cannot cut a gradient. Nested gradients are simply
//! several open tapes.
//!
//! The body of a function is on no tape from outside it. It imports a watched tensor as one more parameter, and the op that
//! runs the body takes that tensor as an operand.

use std::sync::atomic::Ordering::Relaxed;

use indexmap::IndexMap;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::handle::{Argument, Contents, Mark, Marks, Reel, Rule, Tensor};
use super::lineage::Lineage;
use crate::trace::{self, QuickGuard, Spares, context};
use crate::types::Type;

/// Each tensor of an outer tape that a body has used, by one of its marks, and the placeholder that stands for it there.
pub(super) type Imports = IndexMap<(*const Reel, u32, u32), [Tensor; 2]>;

pub(super) trait Operands<'a>: Iterator<Item = Argument<'a>> + Clone {}
impl<'a, I: Iterator<Item = Argument<'a>> + Clone> Operands<'a> for I {}

static SPARE_REELS: Mutex<Vec<&Reel>> = Mutex::new(Vec::new());

/// One use of a reel.
#[derive(Clone, Copy)]
struct TapeId {
    reel: &'static Reel,
    turn: u32,
}

impl TapeId {
    #[inline]
    fn of(mark: &Mark) -> TapeId {
        TapeId { reel: mark.reel, turn: mark.turn }
    }

    #[inline]
    fn is(self, other: TapeId) -> bool {
        std::ptr::eq(self.reel, other.reel) && self.turn == other.turn
    }

    #[inline]
    fn is_open(self) -> bool {
        self.reel.closed.load(Relaxed) == self.turn
    }

    /// `None` once the tape is closed, which another thread may do at any time.
    #[inline]
    fn contents(self) -> Option<QuickGuard<Contents>> {
        Some(self.reel.contents.lock()).filter(|_| self.is_open())
    }

    #[inline(always)]
    fn number_of(self, marks: &[Mark]) -> Option<u32> {
        marks.iter().find(|mark| TapeId::of(mark).is(self)).map(|mark| mark.number)
    }

    #[inline(always)]
    fn mark(self, number: u32) -> Mark {
        Mark { reel: self.reel, turn: self.turn, number }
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
        let reel = SPARE_REELS.lock().pop().unwrap_or_else(|| Box::leak(Box::default()));
        reel.frame.store(trace::frame_id(), Relaxed);
        Tape(TapeId { reel, turn: reel.closed.load(Relaxed) })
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
        self.0.reel.closed.fetch_add(1, Relaxed);
        // The next tape is usually as long.
        let next = contents.like();
        let recorded = std::mem::replace(&mut *contents, next);
        drop(contents);
        // If its count wrapped round, old marks would pass for new ones.
        if self.0.turn + 1 < u32::MAX {
            SPARE_REELS.lock().push(self.0.reel);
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

/// The open tapes that watch any of an op's operands, in the order of their reels' addresses.
#[derive(Default)]
pub(super) struct Watchers(SmallVec<[TapeId; 2]>);

impl Watchers {
    #[inline(always)]
    pub fn add_those_of<'a>(&mut self, operands: impl Operands<'a>) {
        for operand in operands {
            for tape in operand.marks.iter().map(TapeId::of) {
                // A reel may have been closed and opened again since an earlier operand's mark was read.
                if !self.0.iter().any(|known| std::ptr::eq(known.reel, tape.reel)) && tape.is_open() {
                    self.0.push(tape);
                }
            }
        }
        if self.0.len() > 1 {
            self.0.sort_unstable_by_key(|tape| std::ptr::from_ref(tape.reel));
        }
    }

    #[inline(always)]
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Appends the op that made `result` to each, and marks that if it is a float. It has a spare handle for each.
    #[inline(always)]
    pub fn record_op<'a>(&self, operands: impl Operands<'a>, result: &mut Tensor, spares: &mut Spares) {
        let mut push =
            |contents: &mut Contents, _: &[Tensor]| contents.push_op(spares.next().expect("each has one"));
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
        for (offset, result) in (0..).zip(results).filter(|(_, result)| result.dtype().is_float()) {
            for (tape, _, first) in &entries {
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

/// Appends an entry with a rule of its own to each tape that watches one of its operands, and marks the results that are floats.
pub(super) fn record_rule<'a>(rule: &Rule, operands: impl Operands<'a>, results: &mut [Tensor]) {
    if results.iter().any(|result| result.dtype().is_float()) {
        let mut watchers = Watchers::default();
        watchers.add_those_of(operands.clone());
        watchers
            .record_on_each(operands, results, |contents, results| contents.push_rule(rule.clone(), results));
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
        let id = |mark: &Mark| (std::ptr::from_ref(mark.reel), mark.number);
        self.handle.id() == other.handle.id() && self.open_marks().map(id).eq(other.open_marks().map(id))
    }

    /// What stands for this tensor in the body that is being recorded.
    pub(crate) fn imported(&self) -> Tensor {
        let frame = trace::frame_id();
        let is_outside = frame != 0 && self.open_marks().any(|it| it.reel.frame.load(Relaxed) != frame);
        let Some(&Mark { reel, turn, number }) = self.marks.0.last().filter(|_| is_outside) else {
            return self.clone();
        };
        let fresh = Tensor::placeholder(self.ty(), "a tensor in a traced function");
        context::with(|context| {
            let imports = &mut context.recorder.frame.as_mut().expect("it has an id").imports;
            let imports: &mut Imports = imports
                .get_or_insert_with(|| Box::new(Imports::new()))
                .downcast_mut()
                .expect("only this sets them");
            imports.entry((reel, turn, number)).or_insert_with(|| [self.clone(), fresh])[1].clone()
        })
    }

    /// Having no value, it keeps whatever depends on it from being evaluated, and so from being taken for a constant.
    pub(crate) fn placeholder(ty: &Type, what: &str) -> Tensor {
        Tensor {
            handle: trace::placeholder(ty.clone(), what),
            marks: Marks::default(),
            lineage: Lineage::MIXED,
        }
    }

    #[inline]
    pub(super) fn open_marks(&self) -> impl Iterator<Item = &Mark> {
        self.marks.0.iter().filter(|mark| mark.is_open())
    }
}
