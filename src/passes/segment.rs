//! A step in pieces: what the cutter makes, the later passes refine, and the runtime launches.

use crate::ir::Graph;
use crate::transform::Legend;
use crate::types::Type;

/// Where a value waits between invocations. The step's inputs fill the first slots, in order.
pub type Slot = usize;

#[derive(Clone, Default)]
pub struct Cut {
    /// The distinct programs.
    pub segments: Vec<Segment>,
    /// In the order that they run.
    pub invocations: Vec<Invocation>,
    pub slots: usize,
    /// The step's own, and then the report of each of `legends`.
    pub outputs: Vec<Slot>,
    pub legends: Vec<Legend>,
    /// Put together from the step's inputs, before any invocation.
    pub stacked_inputs: Vec<Stack>,
    /// Handed out as rows, after all of them.
    pub stacked_outputs: Vec<Stack>,
    /// Run-time scalars that are numbered before the step's, such as the true sizes of padded axes.
    pub own_scalars: Vec<u64>,
    pub padded_inputs: Vec<Padding>,
    /// Each with the slot of its padded value.
    pub padded_outputs: Vec<(Slot, Padding)>,
}

/// An input or an output that is larger inside the step than outside it.
#[derive(Clone)]
pub struct Padding {
    pub slot: Slot,
    pub exact: Type,
    pub padded: Type,
}

/// One buffer, whose rows are tensors of their own outside the step.
#[derive(Clone)]
pub struct Stack {
    pub slot: Slot,
    pub ty: Type,
    /// `None` for a row that nothing needs.
    pub rows: Vec<Option<Slot>>,
}

#[derive(Clone, Default, Hash)]
pub struct Segment {
    pub graph: Graph,
    /// Pairs the number of an input with that of the output that overwrites it.
    pub donations: Vec<(usize, usize)>,
}

impl Segment {
    /// A segment that holds a collective holds nothing else but its one input.
    pub fn is_collective(&self) -> bool {
        self.graph.iter().next_back().is_some_and(|(_, node)| node.op.is_collective())
    }
}

#[derive(Clone)]
pub struct Invocation {
    pub segment: usize,
    pub inputs: Vec<Use>,
    /// For each of the segment's run-time scalars, its number in the step.
    pub scalars: Vec<usize>,
    pub outputs: Vec<Slot>,
}

#[derive(Clone)]
pub struct Use {
    pub slot: Slot,
    /// Neither a later invocation nor the step's outputs need the value.
    pub last: bool,
}
