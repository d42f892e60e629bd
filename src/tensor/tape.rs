//! What a gradient needs to know of the forward pass.
//!
//! A tensor that depends on a differentiated input carries a mark for each tape that is watching it, and an op
//! on marked tensors appends itself to those tapes. Marks live in the handle and tapes hold their own operands,
//! so evaluating a tensor, or passing it to another thread, cannot cut a gradient. Nested gradients are simply
//! several open tapes.
//!
//! The body of a function is on no tape from outside it. It imports a watched tensor as one more parameter, and the op that
//! runs the body takes that tensor as an operand.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use indexmap::IndexMap;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::handle::{Contents, Mark, Reel, Rule, Tensor};
use super::lineage::Lineage;
use crate::trace::{self, QuickGuard, context};
use crate::types::Type;

/// Each tensor of an outer tape that a body has used, by its newest mark, and the placeholder that stands for it there.
pub(super) type Imports = IndexMap<(*const Reel, u32, u32), [Tensor; 2]>;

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

    #[inline]
    fn number_of(self, tensor: &Tensor) -> Option<u32> {
        tensor.marks().find(|mark| TapeId::of(mark).is(self)).map(|mark| mark.number)
    }

    /// Adds an op, and returns the number of its first result.
    #[inline]
    fn push(self, rule: &Rule, operands: &[&Tensor], results: &[Tensor]) -> Option<u32> {
        let mut contents = self.contents()?;
        let mut numbers = SmallVec::<[u32; 8]>::new();
        for operand in operands {
            numbers.push(self.number_of(operand).unwrap_or_else(|| contents.push_input(operand, false)));
        }
        Some(contents.push_op(rule.clone(), &numbers, results))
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
            *input = input.imported();
            let keep = |next: Option<Mark>, mark: &Mark| Some(Mark { next: next.map(Arc::new), ..*mark });
            input.marks = input.open_marks().fold(None, keep);
        } else {
            input.marks = None;
        }
        let number = self.0.contents().expect("a tape is open until it is closed").push_input(input, true);
        input.mark(self.0, number);
    }

    /// Those of the tensors that it has watched so far which are pending, and which no other tape watches.
    pub fn pending_inputs(&self) -> Vec<Tensor> {
        self.0.contents().expect("a tape is open until it is closed").pending()
    }

    #[inline]
    pub fn number_of(&self, tensor: &Tensor) -> Option<u32> {
        self.0.number_of(tensor)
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

/// Appends an op to each open tape that watches one of its operands, and marks the results that are floats.
#[inline]
pub(super) fn record(rule: Rule, operands: &[&Tensor], results: &mut [Tensor]) {
    if !results.iter().any(|result| result.dtype().is_float()) {
        return;
    }
    let mut tapes = SmallVec::<[(TapeId, Option<u32>); 2]>::new();
    for operand in operands {
        for tape in operand.open_marks().map(TapeId::of) {
            if !tapes.iter().any(|(known, _)| known.is(tape)) {
                tapes.push((tape, tape.push(&rule, operands, results)));
            }
        }
    }
    for &(tape, first) in &tapes {
        let Some(first) = first else { continue };
        for (number, result) in (first..).zip(&mut *results).filter(|(_, it)| it.dtype().is_float()) {
            result.mark(tape, number);
        }
    }
    // What one tape's backward pass records must go on the others.
    if tapes.len() > 1 {
        for (tape, first) in tapes {
            let (Some(first), Some(mut contents)) = (first, tape.contents()) else { continue };
            for (number, result) in (first..).zip(&*results) {
                contents.set_marks(number, result.marks.clone());
            }
        }
    }
}

impl Mark {
    #[inline]
    fn and_next(&self) -> impl Iterator<Item = &Mark> {
        std::iter::successors(Some(self), |mark| mark.next.as_deref())
    }

    #[inline]
    pub(super) fn has_open_tape(&self) -> bool {
        self.and_next().any(|mark| TapeId::of(mark).is_open())
    }
}

impl Tensor {
    /// Whether a gradient is being taken through this tensor.
    #[inline]
    pub(crate) fn is_watched(&self) -> bool {
        self.marks.as_ref().is_some_and(Mark::has_open_tape)
    }

    /// Whether both are one value, with the same gradients being taken through it.
    pub(crate) fn is(&self, other: &Tensor) -> bool {
        let id = |mark: &Mark| (std::ptr::from_ref(mark.reel), mark.number);
        self.handle.id() == other.handle.id() && self.open_marks().map(id).eq(other.open_marks().map(id))
    }

    /// What stands for this tensor in the body that is being recorded.
    pub(crate) fn imported(&self) -> Tensor {
        let frame = trace::frame_id();
        let is_outside =
            |_: &&Mark| frame != 0 && self.open_marks().any(|it| it.reel.frame.load(Relaxed) != frame);
        let Some(&Mark { reel, turn, number, .. }) = self.marks.as_ref().filter(is_outside) else {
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
        Tensor { handle: trace::placeholder(ty.clone(), what), marks: None, lineage: Lineage::MIXED }
    }

    #[inline]
    fn marks(&self) -> impl Iterator<Item = &Mark> {
        std::iter::successors(self.marks.as_ref(), |mark| mark.next.as_deref())
    }

    #[inline]
    fn open_marks(&self) -> impl Iterator<Item = &Mark> {
        self.marks().filter(|mark| TapeId::of(mark).is_open())
    }

    #[inline]
    fn mark(&mut self, TapeId { reel, turn }: TapeId, number: u32) {
        self.marks = Some(Mark { reel, turn, number, next: self.marks.take().map(Arc::new) });
    }
}
