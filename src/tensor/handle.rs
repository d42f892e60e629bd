//! A tensor, and where tapes keep the ones that they watch. They share a file because each refers to the other.

use std::ops::Range;
use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;

use super::lineage::Lineage;
use crate::trace::{Kind, Node};
use crate::types::{DType, Type};

/// An immutable array whose value is computed when it is needed. Cloning one is cheap and shares the value.
///
/// Names, broadcasting, type promotion and negative axes follow PyTorch. An op that is given unsuitable
/// shapes or dtypes panics at the caller's line.
#[derive(Clone)]
#[must_use = "an op gives a new tensor, and leaves its operands as they are"]
pub struct Tensor {
    pub(super) node: Arc<Node>,
    /// The first is held inline, since there is rarely a second.
    pub(super) marks: Option<Mark>,
    pub(crate) lineage: Lineage,
}

#[derive(Clone)]
pub struct Mark {
    pub tape: TapeId,
    /// The tensor's number on that tape.
    pub number: usize,
    pub next: Option<Arc<Mark>>,
}

/// One use of a log.
#[derive(Clone, Copy)]
pub struct TapeId {
    pub log: &'static Log,
    pub turn: u64,
}

/// Where a tape keeps its entries. Logs are reused and never freed, so a mark needs no reference count.
#[derive(Default)]
pub struct Log {
    /// Counts the tapes that have been closed on this log.
    pub closed: AtomicU64,
    /// The id of the body that was being recorded when its tape opened.
    pub frame: AtomicU64,
    pub contents: Mutex<Contents>,
}

/// No user's code runs while it is locked.
impl RefUnwindSafe for Log {}

#[derive(Default)]
pub struct Contents {
    /// One more than the highest number.
    pub marked: usize,
    /// Each entry's operands, and then its results.
    pub(super) tensors: Vec<Tensor>,
    /// Each entry's place among those.
    pub(super) entries: Vec<(Range<usize>, Rule)>,
}

#[derive(Clone)]
pub enum Rule {
    /// That of the op which made the one result.
    OfResult,
    /// The user's.
    Custom(Arc<Backward>),
    /// That of this op, whose arrays are the results.
    OfTuple(Arc<Kind>),
}

/// From the result's gradient and the result to each operand's gradient.
pub type Backward = dyn Fn(&Tensor, &Tensor) -> Vec<Option<Tensor>> + Send + Sync;

impl Tensor {
    /// The size of each axis.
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

    /// The same value, as one that no parameter went into. It keeps none alive, and leaves one that it is added to itself.
    pub(crate) fn without_lineage(self) -> Tensor {
        Tensor { lineage: Lineage::default(), ..self }
    }

    pub(crate) fn ty(&self) -> &Type {
        &self.node.kind.ty
    }

    /// The op that made this tensor.
    pub(crate) fn kind(&self) -> &Kind {
        &self.node.kind
    }

    pub(crate) fn node(&self) -> &Arc<Node> {
        &self.node
    }

    /// The node was computed from `operands`. No tape watches the result.
    #[inline]
    pub(crate) fn from_node(node: Arc<Node>, operands: &[&Tensor]) -> Tensor {
        let lineage = Lineage::of_result(&node.kind, operands.iter().map(|it| (it.kind(), &it.lineage)));
        Tensor { node, marks: None, lineage }
    }
}
