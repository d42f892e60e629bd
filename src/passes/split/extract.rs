//! Makes each piece of the line a graph of its own. Inputs and scalars are numbered by first use, so pieces
//! that compute alike become the same segment.

use std::ops::Range;

use indexmap::IndexMap;
use rustc_hash::FxHashMap;

use crate::ir::Origin;
use crate::ir::{Fingerprint, Graph, Id, Op, Operands};
use crate::passes::flow::Line;
use crate::passes::segment::{Cut, Invocation, Segment, Slot, Use};

/// Which pieces are invocations of one segment.
#[derive(Clone, Copy, Default, Hash)]
pub enum Sharing {
    /// All that compute alike.
    #[default]
    AcrossLines,
    /// Only those that come from the same lines too, which a profile must tell apart. They still share a program.
    WithinLines,
}

impl Sharing {
    pub fn key(self, piece: &Graph) -> Fingerprint {
        match self {
            Sharing::AcrossLines => piece.fingerprint(),
            Sharing::WithinLines => {
                let lines = Vec::from_iter(piece.iter().map(|(_, node)| node.origin.map(Origin::line)));
                Fingerprint::of(&(piece, lines))
            }
        }
    }
}

pub fn segments(line: &Line, pieces: impl Iterator<Item = Range<usize>>, sharing: Sharing) -> Cut {
    let step = line.flow.graph;
    let mut slots: FxHashMap<Id, Slot> = step.inputs().iter().copied().zip(0..).collect();
    let mut distinct: IndexMap<Fingerprint, Segment> = IndexMap::new();
    let mut invocations = Vec::new();
    for piece in pieces {
        let (graph, copies, inputs, scalars) = Default::default();
        let mut copier = Copier { line, graph, copies, inputs, scalars };
        let mut outputs = Vec::new();
        for node in &line.nodes[piece.clone()] {
            if step[*node].op.is_tuple() {
                copier.copy(*node);
            }
            for &id in line.flow.values(node) {
                let copy = copier.copy(id);
                if line.last_use(id) >= piece.end || step[id].op.is_collective() {
                    copier.graph.outputs.push(copy);
                    outputs.push(slots.len());
                    slots.insert(id, slots.len());
                }
            }
        }
        let Copier { graph, inputs, scalars, .. } = copier;
        let entry = distinct.entry(sharing.key(&graph));
        let inputs = inputs.iter().map(|input| Use { slot: slots[input], last: false }).collect();
        invocations.push(Invocation { segment: entry.index(), inputs, scalars, outputs });
        entry.or_insert(Segment { graph, ..Segment::default() });
    }
    let outputs = step.outputs.iter().map(|output| slots[output]).collect();
    Cut {
        segments: distinct.into_values().collect(),
        invocations,
        slots: slots.len(),
        outputs,
        ..Cut::default()
    }
}

struct Copier<'a> {
    line: &'a Line<'a>,
    graph: Graph,
    copies: FxHashMap<Id, Id>,
    inputs: Vec<Id>,
    scalars: Vec<usize>,
}

impl Copier<'_> {
    /// Recurses only into copied expressions, whose size is bounded.
    fn copy(&mut self, id: Id) -> Id {
        let node = &self.line.flow.graph[id];
        let operands: Operands = node.operands.iter().map(|&operand| self.operand(operand)).collect();
        let op = match &node.op {
            Op::Scalar(number, ty) => {
                self.scalars.push(*number);
                Op::Scalar(self.scalars.len() - 1, ty.clone())
            }
            Op::Scalars(first, ty) => {
                self.scalars.extend(*first..first + ty.elements());
                Op::Scalars(self.scalars.len() - ty.elements(), ty.clone())
            }
            op => op.clone(),
        };
        self.graph.attribute_to(node.origin);
        let copy = self.graph.push(op, &operands);
        self.copies.insert(id, copy);
        copy
    }

    fn operand(&mut self, id: Id) -> Id {
        if let Some(&copy) = self.copies.get(&id) {
            return copy;
        }
        if self.line.flow.is_copied(id) {
            return self.copy(id);
        }
        let input = self.graph.push_input(self.line.flow.graph[id].ty.clone());
        self.inputs.push(id);
        self.copies.insert(id, input);
        input
    }
}
