//! The step as a list of statements in which a `for` loop is a stretch that repeats.
//!
//! A statement is a node that does work, with the views that it reads through. Its leaves are the stored values, constants and
//! run-time scalars beneath those.

use std::borrow::Cow;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::sums::Sums;
use crate::ir::{Graph, Id, Op, PerNode};
use crate::passes::flow::Flow;
use smallvec::SmallVec;

/// A loop of fewer iterations is left as it is.
pub const MIN_ITERATIONS: usize = 8;

pub struct Listing<'a> {
    pub graph: &'a Graph,
    pub flow: Flow<'a>,
    pub sums: Sums,
    pub statements: Vec<Id>,
    /// Two statements have the same token if they differ only in which leaves they read.
    pub tokens: Vec<u32>,
    leaves: Vec<Id>,
    /// Where each statement's leaves start, and then where the last one's end.
    leaf_starts: Vec<usize>,
    positions: PerNode<Option<u32>>,
}

/// Numbers the distinct expressions, and the distinct leaves that are not stored.
#[derive(Default)]
struct Interner<'a> {
    expressions: FxHashMap<(Cow<'a, Op>, SmallVec<[u32; 4]>), u32>,
    constants: FxHashMap<&'a Op, Id>,
}

impl<'a> Interner<'a> {
    fn token(&mut self, op: Cow<'a, Op>, operands: SmallVec<[u32; 4]>) -> u32 {
        let next = self.expressions.len() as u32;
        *self.expressions.entry((op, operands)).or_insert(next)
    }
}

impl<'a> Listing<'a> {
    /// In recorded order, with each long running total as one statement.
    pub fn new(graph: &'a Graph) -> Listing<'a> {
        let sums = Sums::of(graph, MIN_ITERATIONS);
        let summed = sums.totals.iter().flat_map(|(total, sum)| sum.terms.iter().chain([total]));
        let flow = Flow::storing(graph, summed.copied().filter(|&id| !graph[id].operands.is_empty()));
        let mut is_partial = graph.per_node(false);
        sums.additions.iter().for_each(|&(addition, total)| is_partial[addition] = addition != total);
        let mut statements = Vec::from_iter(flow.work.iter().copied().filter(|&id| !is_partial[id]));
        statements.sort_by_key(|&id| (sums.due_at(id), id));
        Listing::of(flow, sums, statements)
    }

    /// With every working node as a statement of its own, in this order.
    pub fn in_order(graph: &'a Graph, order: Vec<Id>) -> Listing<'a> {
        Listing::of(Flow::new(graph), Sums::default(), order)
    }

    fn of(flow: Flow<'a>, sums: Sums, statements: Vec<Id>) -> Listing<'a> {
        let graph = flow.graph;
        let mut listing = Listing {
            graph,
            flow,
            sums,
            statements: Vec::new(),
            tokens: Vec::new(),
            leaves: Vec::new(),
            leaf_starts: vec![0],
            positions: graph.per_node(None),
        };
        let (mut interner, mut leaves) = (Interner::default(), Vec::new());
        for (position, &id) in (0..).zip(&statements) {
            listing.flow.values(&id).iter().for_each(|&value| listing.positions[value] = Some(position));
            let op = &graph[id].op;
            let mut token = listing.expression(id, &mut interner, &mut leaves);
            if op.is_collective() || matches!(op, Op::Scalar(..) | Op::Scalars(..)) {
                // A function can hold neither, so nothing may look like it.
                token = u32::MAX - position;
            }
            listing.tokens.push(token);
            listing.leaf_starts.push(leaves.len());
        }
        Listing { statements, leaves, ..listing }
    }

    /// Recurses only into copied expressions, whose size is bounded.
    fn expression(&self, id: Id, interner: &mut Interner<'a>, leaves: &mut Vec<Id>) -> u32 {
        let graph = self.graph;
        let operand = |&id: &Id| {
            if !self.is_leaf(id) {
                return self.expression(id, interner, leaves);
            }
            let is_constant = self.flow.is_copied(id);
            leaves.push(if is_constant {
                *interner.constants.entry(&graph[id].op).or_insert(id)
            } else {
                id
            });
            interner.token(Cow::Owned(Op::Input(0, graph[id].ty.clone())), SmallVec::new())
        };
        let operands = self.operands(id).iter().map(operand).collect();
        interner.token(Cow::Borrowed(&graph[id].op), operands)
    }

    pub fn operands(&self, id: Id) -> &[Id] {
        self.sums.totals.get(&id).map_or(&self.graph[id].operands, |sum| &sum.terms)
    }

    pub fn is_leaf(&self, id: Id) -> bool {
        !self.flow.is_copied(id) || self.graph[id].operands.is_empty()
    }

    /// Those of the statements at these positions, in order. Equal constants are the same leaf.
    pub fn leaves(&self, positions: Range<usize>) -> &[Id] {
        &self.leaves[self.leaf_starts[positions.start]..self.leaf_starts[positions.end]]
    }

    /// That of the statement which gives the value, if one does.
    pub fn position(&self, id: Id) -> Option<usize> {
        self.positions[id].map(|position| position as usize)
    }

    /// Which of its statement's results the value is.
    pub fn result_number(&self, id: Id) -> usize {
        if let Op::Result(number, _) = self.graph[id].op { number } else { 0 }
    }
}
