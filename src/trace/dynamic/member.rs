//! One member of a [group](super::groups): the calls that compute its rows, each apart from the others.

use std::collections::BTreeSet;
use std::sync::Arc;

use indexmap::IndexSet;
use rustc_hash::FxHashMap;

use super::dataflow::{Dataflow, Operand, Source};
use crate::ir::{Digest, Fingerprint, Graph, Id, Indexing, Op};
use crate::trace::memo::{Remembered, remembered};
use crate::transform::{expand_macros, with_rows};
use crate::types::{DType, Type};

/// What a member reads, and does not compute.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Leaf {
    Whole(Operand),
    /// Data with a row for each of the member's.
    Rows(usize),
    /// The positions from this one on, at which the call with this number slices.
    Positions(usize, usize),
}

/// A statement, for a block of rows.
struct ForBlock {
    graph: Graph,
    has_rows: Vec<bool>,
    key: Fingerprint,
}

impl Remembered for Option<ForBlock> {
    fn size(&self) -> usize {
        self.as_ref().map_or(0, |it| it.graph.len())
    }
}

pub struct Member {
    /// The same for members that do the same, whatever their rows.
    pub key: Fingerprint,
    pub leaves: IndexSet<Leaf>,
    pub calls: BTreeSet<usize>,
    outputs: Vec<Operand>,
    /// For those of the calls that have rows, and are no slice.
    for_block: FxHashMap<usize, Arc<Option<ForBlock>>>,
    block: usize,
}

impl Member {
    /// `None` unless each row of the `outputs` follows from one row of data, or of a slice.
    pub fn of(flow: &Dataflow, outputs: &[Operand], block: usize) -> Option<Member> {
        let mut member = Member {
            key: Fingerprint(0),
            leaves: IndexSet::new(),
            calls: BTreeSet::new(),
            outputs: outputs.to_vec(),
            for_block: FxHashMap::default(),
            block,
        };
        let mut digest = Digest::default();
        // Each value that has been met, and whether it has rows. A leaf counts once for each way that it is read.
        let mut met = IndexSet::<(Operand, bool)>::new();
        let mut stack = Vec::from_iter(outputs.iter().map(|&output| (output, true)));
        while let Some((operand, has_rows)) = stack.pop() {
            if [true, false]
                .iter()
                .any(|&is_watched| met.contains(&(Operand { is_watched, ..operand }, !has_rows)))
            {
                return None;
            }
            let (number, is_new) = met.insert_full((operand, has_rows));
            digest.add((number, operand.is_watched));
            if is_new {
                digest.add(member.visit(flow, operand, has_rows, &mut stack)?);
            }
        }
        member.key = digest.fingerprint();
        Some(member)
    }

    /// Puts the operands of the value's call on the stack, and gives a key for what that call does.
    fn visit(
        &mut self,
        flow: &Dataflow,
        operand: Operand,
        has_rows: bool,
        stack: &mut Vec<(Operand, bool)>,
    ) -> Option<Fingerprint> {
        let call =
            flow.maker(operand.value).filter(|&call| has_rows || is_rearrangement(&flow.statement(call).op));
        let Some(call) = call else {
            let leaf = if has_rows {
                flow.is_data(operand.value).then_some(Leaf::Rows(operand.value))?
            } else {
                Leaf::Whole(operand)
            };
            self.leaves.insert(leaf);
            return Some(Fingerprint::of(&(self.type_of(flow, leaf), has_rows)));
        };
        self.calls.insert(call);
        let (statement, operands) = (flow.statement(call), flow.operands(call));
        if !has_rows {
            stack.push((operands[0], false));
            return Some(Fingerprint::of(&statement.op));
        }
        if let Some(start) = start_of_slice(flow, call) {
            self.leaves.insert(Leaf::Positions(start, call));
            stack.push((operands[0], false));
            return Some(Fingerprint::of(&"slice"));
        }
        let for_block = remembered(Fingerprint::of(&(statement.key, self.block)), || {
            ForBlock::of(flow, call, self.block)
        });
        let ForBlock { has_rows, key, .. } = (*for_block).as_ref()?;
        stack.extend(operands.iter().copied().zip(has_rows.iter().copied()));
        let key = *key;
        self.for_block.insert(call, for_block);
        Some(key)
    }

    /// For one block.
    pub fn type_of(&self, flow: &Dataflow, leaf: Leaf) -> Type {
        match leaf {
            Leaf::Whole(operand) => flow.ty(operand.value).clone(),
            Leaf::Rows(value) => flow.ty(value).with_size(0, self.block),
            Leaf::Positions(..) => Type::new(DType::I64, &[self.block]),
        }
    }

    /// From the leaves to the outputs, for one block.
    pub fn graph(&self, flow: &Dataflow) -> Graph {
        let mut inputs = Vec::new();
        for &leaf in &self.leaves {
            let operand = match leaf {
                Leaf::Whole(operand) => operand,
                Leaf::Rows(value) => Operand { value, is_watched: false },
                // No call reads it as an operand.
                Leaf::Positions(_, call) => {
                    Operand { value: flow.calls[call].results.start, is_watched: false }
                }
            };
            inputs.push((operand, self.type_of(flow, leaf)));
        }
        let push = |graph: &mut Graph, call: usize, operands: &[Id]| match (
            self.for_block.get(&call),
            start_of_slice(flow, call),
        ) {
            (Some(for_block), _) => {
                let ForBlock { graph: own, .. } = (**for_block).as_ref().expect("it was found to have one");
                graph.push_graph(
                    own,
                    |_, op| if let Op::Input(side, _) = op { Some(operands[*side]) } else { None },
                )
            }
            (None, Some(start)) => {
                let positions = graph.inputs()
                    [self.leaves.get_index_of(&Leaf::Positions(start, call)).expect("it is a leaf")];
                vec![graph.push(Op::Gather(Indexing { axis: 0, batch: 0 }), &[operands[0], positions])]
            }
            (None, None) => vec![graph.push(flow.statement(call).op.clone(), operands)],
        };
        flow.graph(&Vec::from_iter(self.calls.iter().copied()), inputs.into_iter(), &self.outputs, push)
    }
}

impl ForBlock {
    fn of(flow: &Dataflow, call: usize, block: usize) -> Option<ForBlock> {
        (flow.calls[call].results.len() == 1).then_some(())?;
        let mut graph = Graph::default();
        let inputs =
            Vec::from_iter(flow.operands(call).iter().map(|it| graph.push_input(flow.ty(it.value).clone())));
        graph.outputs = graph.push_results(flow.statement(call).op.clone(), &inputs)[..1].to_vec();
        let (graph, has_rows) = with_rows(&expand_macros(&graph).0, block)?;
        Some(ForBlock { key: graph.fingerprint(), graph, has_rows })
    }
}

/// Each member may record such an op for itself, on an array that all share.
fn is_rearrangement(op: &Op) -> bool {
    matches!(op, Op::Reshape(_) | Op::Transpose(_) | Op::Convert(_) | Op::Broadcast { .. })
}

/// If the call takes consecutive rows from a place that the host knows.
fn start_of_slice(flow: &Dataflow, call: usize) -> Option<usize> {
    match (&flow.statement(call).op, flow.operands(call)) {
        (&Op::Slice { axis: 0, start, stride: 1, .. }, _) => Some(start),
        (Op::DynamicSlice { axis: 0, .. }, [_, start]) => match flow.values[start.value].source {
            Source::Number(start) => Some(start as usize),
            _ => None,
        },
        _ => None,
    }
}
