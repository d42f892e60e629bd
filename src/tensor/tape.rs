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

use parking_lot::{Mutex, MutexGuard};

use indexmap::IndexMap;

pub use super::handle::{Contents, Rule};
use super::handle::{Log, Mark, TapeId, Tensor};
use super::lineage::Lineage;
use crate::trace::{self, context};
use crate::types::Type;

pub struct Entry<'a> {
    pub rule: &'a Rule,
    pub operands: &'a [Tensor],
    pub results: &'a [Tensor],
}

impl Contents {
    /// In recorded order.
    pub fn entries(&self) -> impl DoubleEndedIterator<Item = Entry<'_>> {
        self.entries.iter().map(|(place, rule)| {
            let count = if let Rule::OfTuple(kind) = rule { kind.results.len() } else { 1 };
            let (operands, results) = self.tensors[place.clone()].split_at(place.len() - count);
            Entry { rule, operands, results }
        })
    }

    #[inline]
    fn push(&mut self, rule: &Rule, operands: &[&Tensor], results: &[Tensor]) {
        let start = self.tensors.len();
        // A gradient is no parameter, so the backward pass need not count references to any identity.
        let anonymous = |it: &Tensor| Tensor {
            node: it.node.clone(),
            marks: it.marks.clone(),
            lineage: Lineage::default(),
        };
        self.tensors.extend(operands.iter().copied().chain(results).map(anonymous));
        self.entries.push((start..self.tensors.len(), rule.clone()));
    }
}

/// Each tensor of an outer tape that a body has used, by its newest mark, and the placeholder that stands for it there.
pub(super) type Imports = IndexMap<(*const Log, u64, usize), [Tensor; 2]>;

static SPARE_LOGS: Mutex<Vec<&Log>> = Mutex::new(Vec::new());

impl TapeId {
    fn is(self, other: TapeId) -> bool {
        std::ptr::eq(self.log, other.log) && self.turn == other.turn
    }

    fn is_open(self) -> bool {
        self.log.closed.load(Relaxed) == self.turn
    }

    /// `None` once the tape is closed, which another thread may do at any time.
    fn contents(self) -> Option<MutexGuard<'static, Contents>> {
        Some(self.log.contents.lock()).filter(|_| self.is_open())
    }
}

pub struct Tape(TapeId);

impl Default for Tape {
    fn default() -> Tape {
        let log = SPARE_LOGS.lock().pop().unwrap_or_else(|| Box::leak(Box::default()));
        log.frame.store(trace::frame_id(), Relaxed);
        Tape(TapeId { log, turn: log.closed.load(Relaxed) })
    }
}

impl Tape {
    /// `input`, as something to differentiate by.
    pub fn watch(&self, input: &Tensor) -> Tensor {
        let input = input.imported();
        // Marks of finished gradients are dropped, or a parameter that is never updated would collect them.
        let keep = |next: Option<Mark>, mark: &Mark| Some(Mark { next: next.map(Arc::new), ..*mark });
        let mut watched = Tensor { marks: input.open_marks().fold(None, keep), ..input };
        watched.mark(self.0, &mut self.0.contents().expect("a tape is open until it is closed"));
        watched
    }

    #[inline]
    pub fn number_of(&self, tensor: &Tensor) -> Option<usize> {
        tensor.marks().find(|mark| mark.tape.is(self.0)).map(|mark| mark.number)
    }

    /// Stops recording, and returns what was recorded.
    pub fn close(&self) -> Contents {
        let Some(mut contents) = self.0.contents() else { return Contents::default() };
        self.0.log.closed.fetch_add(1, Relaxed);
        // The next tape is usually as long.
        let (tensors, entries) =
            (Vec::with_capacity(contents.tensors.len()), Vec::with_capacity(contents.entries.len()));
        let recorded = std::mem::replace(&mut *contents, Contents { marked: 0, tensors, entries });
        drop(contents);
        SPARE_LOGS.lock().push(self.0.log);
        recorded
    }
}

impl Drop for Tape {
    fn drop(&mut self) {
        self.close();
    }
}

/// Appends an op to each open tape that watches one of its operands, and marks the results that are floats.
#[inline]
pub(super) fn record(rule: Rule, operands: &[&Tensor], results: &mut [Tensor]) {
    if !results.iter().any(|result| result.dtype().is_float()) {
        return;
    }
    let mark = |results: &mut [Tensor], tape, contents: &mut Contents| {
        results.iter_mut().filter(|it| it.dtype().is_float()).for_each(|result| result.mark(tape, contents));
    };
    let open = || operands.iter().flat_map(|operand| operand.open_marks()).map(|mark| mark.tape);
    let Some(first) = open().next() else { return };
    let mut others = Vec::new();
    open().filter(|tape| !tape.is(first)).for_each(|tape| {
        if !others.iter().any(|other| tape.is(*other)) {
            others.push(tape);
        }
    });
    // Each entry needs the result with all of its marks. The first tape, usually the only one, is locked just once.
    for (tape, mut contents) in others.iter().filter_map(|&tape| Some((tape, tape.contents()?))) {
        mark(results, tape, &mut contents);
    }
    if let Some(mut contents) = first.contents() {
        mark(results, first, &mut contents);
        contents.push(&rule, operands, results);
    }
    for mut contents in others.iter().filter_map(|tape| tape.contents()) {
        contents.push(&rule, operands, results);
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
        let id = |mark: &Mark| (std::ptr::from_ref(mark.tape.log), mark.number);
        Arc::ptr_eq(&self.node, &other.node) && self.open_marks().map(id).eq(other.open_marks().map(id))
    }

    /// What stands for this tensor in the body that is being recorded.
    pub(crate) fn imported(&self) -> Tensor {
        let frame = trace::frame_id();
        let is_outside =
            |_: &&Mark| frame != 0 && self.open_marks().any(|it| it.tape.log.frame.load(Relaxed) != frame);
        let Some(Mark { tape, number, .. }) = self.marks.as_ref().filter(is_outside) else {
            return self.clone();
        };
        let fresh = Tensor::placeholder(self.ty(), "a tensor in a traced function");
        context::with(|context| {
            let imports = &mut context.recorder.frame.as_mut().expect("it has an id").imports;
            let imports: &mut Imports = imports
                .get_or_insert_with(|| Box::new(Imports::new()))
                .downcast_mut()
                .expect("only this sets them");
            imports.entry((tape.log, tape.turn, *number)).or_insert_with(|| [self.clone(), fresh])[1].clone()
        })
    }

    /// Having no value, it keeps whatever depends on it from being evaluated, and so from being taken for a constant.
    pub(crate) fn placeholder(ty: &Type, what: &str) -> Tensor {
        Tensor { node: trace::placeholder(ty.clone(), what), marks: None, lineage: Lineage::MIXED }
    }

    fn marks(&self) -> impl Iterator<Item = &Mark> {
        std::iter::successors(self.marks.as_ref(), |mark| mark.next.as_deref())
    }

    fn open_marks(&self) -> impl Iterator<Item = &Mark> {
        self.marks().filter(|mark| mark.tape.is_open())
    }

    fn mark(&mut self, tape: TapeId, contents: &mut Contents) {
        self.marks = Some(Mark { tape, number: contents.marked, next: self.marks.take().map(Arc::new) });
        contents.marked += 1;
    }
}
