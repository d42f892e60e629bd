//! A tensor, and where tapes keep the ones that they watch. They share a file because each refers to the other.

use std::ops::Range;
use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::lineage::Lineage;
use crate::trace::{Handle, Kind, QuickLock};
use crate::types::{DType, Type};

/// An immutable array whose value is computed when it is needed. Cloning one is cheap and shares the value.
///
/// Names, broadcasting, type promotion and negative axes follow PyTorch. An op that is given unsuitable
/// shapes or dtypes panics at the caller's line.
#[derive(Clone)]
#[must_use = "an op gives a new tensor, and leaves its operands as they are"]
pub struct Tensor {
    pub(super) handle: Handle,
    pub(super) marks: Marks,
    pub(crate) lineage: Lineage,
}

/// One for each tape that watches a tensor, or once did. A second derivative takes two.
#[derive(Default)]
pub struct Marks(pub SmallVec<[Mark; 2]>);

impl Clone for Marks {
    #[inline]
    fn clone(&self) -> Marks {
        let mut marks = Marks::default();
        self.0.iter().for_each(|&mark| marks.0.push(mark));
        marks
    }
}

#[derive(Clone, Copy)]
pub struct Mark {
    pub slot: &'static TapeSlot,
    /// Which use of that slot the tape is.
    pub generation: u32,
    /// The tensor's number on the tape.
    pub number: u32,
}

/// A borrowed tensor, or list of tensors, with no lineage.
#[derive(Clone, Copy)]
pub struct Argument<'a> {
    pub(super) handle: &'a Handle,
    pub(super) marks: &'a [Mark],
}

/// Where a tape keeps its entries. Slots are reused and never freed, so a mark needs no reference count.
#[derive(Default)]
pub struct TapeSlot {
    /// Counts the tapes that have been closed on this slot.
    pub closed: AtomicU32,
    /// The id of the body that was being recorded when its tape opened.
    pub frame: AtomicU64,
    pub contents: QuickLock<Contents>,
}

/// No user's code runs while it is locked.
impl RefUnwindSafe for TapeSlot {}

/// The ops on a tape, and the arrays that they read and give. Those are known by their numbers.
#[derive(Default)]
pub struct Contents {
    pub(super) arrays: Vec<Handle>,
    /// Whether each depends on what the tape differentiates by.
    pub(super) is_watched: Vec<bool>,
    /// For each array up to the last that another tape watches, where those tapes' marks end in `marks`.
    pub(super) mark_ends: Vec<u32>,
    pub(super) marks: Vec<Mark>,
    pub(super) entries: Vec<Entry>,
    /// Those of each entry in turn.
    pub(super) operands: Vec<u32>,
    /// For each entry, and each array that none gives. With the operands, they decide what a walk over the tape records.
    pub(super) keys: Vec<u128>,
    /// A hash of the entries' lines.
    pub(super) sites: usize,
    /// By position. Any other entry has that of the op which made its one result.
    pub(super) rules: FxHashMap<usize, GradientRule>,
    /// The entries that only real tensors can be given to: custom gradients and collectives.
    pub(super) effects: Vec<usize>,
}

pub(super) struct Entry {
    pub operands: Range<u32>,
    pub results: Range<u32>,
}

#[derive(Clone)]
pub enum GradientRule {
    /// That of this op, which gives the same results.
    Of(Arc<Kind>),
    /// The user's.
    Custom(Arc<Backward>),
}

/// From the result's gradient and the result to each operand's gradient.
pub type Backward = dyn Fn(&Tensor, &Tensor) -> Vec<Option<Tensor>> + Send + Sync;

impl Tensor {
    /// The size of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.ty().shape
    }

    /// The sizes as an array, to destructure: `let [batch, length, width] = x.dims();`.
    #[track_caller]
    pub fn dims<const N: usize>(&self) -> [usize; N] {
        assert!(self.rank() == N, "dims: expected {N} axes, got {}", self.ty());
        std::array::from_fn(|axis| self.shape()[axis])
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.ty().rank()
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.ty().elements()
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.ty().dtype
    }

    /// Gives a parameter a new value, with which it keeps its optimizer's state: PyTorch's `copy_`. A plain `=` does the same if
    /// the value was computed from the parameter, as by `clamp`, and otherwise makes it a new parameter.
    ///
    /// # Panics
    /// If the shapes differ.
    #[track_caller]
    pub fn assign(&mut self, value: Tensor) {
        assert!(
            self.shape() == value.shape(),
            "assign: the shapes of {} and {} differ",
            self.ty(),
            value.ty()
        );
        *self = Tensor { lineage: std::mem::take(&mut self.lineage), ..value };
    }

    /// As [`assign`](Tensor::assign), for an update that is known to keep the type. Gives the old value.
    #[inline]
    pub(crate) fn move_on_to(&mut self, updated: Tensor) -> Handle {
        self.marks = updated.marks;
        self.lineage.updates = self.lineage.updates.saturating_add(1);
        std::mem::replace(&mut self.handle, updated.handle)
    }

    /// The same value, as one that no parameter went into. It keeps none alive, and leaves one that it is added to itself.
    pub(crate) fn without_lineage(self) -> Tensor {
        Tensor { lineage: Lineage::default(), ..self }
    }

    #[inline]
    pub(crate) fn as_argument(&self) -> Argument<'_> {
        Argument { handle: &self.handle, marks: &self.marks.0 }
    }

    #[inline]
    pub(crate) fn ty(&self) -> &Type {
        &self.kind().ty
    }

    /// The op that made this tensor.
    #[inline]
    pub(crate) fn kind(&self) -> &Kind {
        self.handle.kind()
    }

    #[inline]
    pub(crate) fn handle(&self) -> &Handle {
        &self.handle
    }

    /// The array was computed from `operands`. No tape watches the result.
    #[inline]
    pub(crate) fn from_handle(handle: Handle, operands: &[&Tensor]) -> Tensor {
        let lineage = Lineage::of_result(handle.kind(), operands.iter().map(|it| (it.kind(), &it.lineage)));
        Tensor { handle, marks: Marks::default(), lineage }
    }

    /// One that no parameter went into, and that no tape watches.
    #[inline]
    pub(crate) fn plain(handle: Handle) -> Tensor {
        Tensor { handle, marks: Marks::default(), lineage: Lineage::default() }
    }
}
