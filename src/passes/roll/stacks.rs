//! The new graph, in which a value of the old one may be a row of a stack.

use crate::ir::{Graph, Id, Op, Operands, PerNode};
use crate::passes::outline::listing::Listing;
use crate::types::{Axes, Type};

/// Fewer neighbouring rows than this are taken singly.
const MIN_SLICED_ROWS: usize = 4;

#[derive(Clone, Copy)]
pub struct Row {
    pub stack: usize,
    pub index: usize,
}

pub struct Stack {
    pub id: Id,
    /// The number of the loop that it is there for.
    pub owner: usize,
    pub rows_read: usize,
    /// How many of those were read singly.
    pub single_rows: usize,
}

/// Values put together as one array.
pub struct Gathered {
    pub id: Id,
    /// How many were not among neighbouring rows of a stack.
    pub single_rows: usize,
    /// The owners of the stacks that the others came from.
    pub owners: Vec<usize>,
}

pub struct Stacks<'a> {
    listing: &'a Listing<'a>,
    pub graph: Graph,
    /// For each new node, the old one that it is there for.
    pub served: Vec<Id>,
    pub stacks: Vec<Stack>,
    pub values: PerNode<Option<Id>>,
    pub rows: PerNode<Option<Row>>,
}

impl<'a> Stacks<'a> {
    /// It starts with all of the old inputs.
    pub fn new(listing: &'a Listing) -> Stacks<'a> {
        let (old, mut graph) = (listing.graph, Graph::default());
        let mut values = old.per_node(None);
        old.inputs().iter().for_each(|&input| values[input] = Some(graph.push_input(old[input].ty.clone())));
        let (served, stacks, rows) = (old.inputs().to_vec(), Vec::new(), old.per_node(None));
        Stacks { listing, graph, served, stacks, values, rows }
    }

    /// Gives the stack's number.
    pub fn add(&mut self, id: Id, owner: usize) -> usize {
        self.stacks.push(Stack { id, owner, rows_read: 0, single_rows: 0 });
        self.stacks.len() - 1
    }

    pub fn ty(&self, stack: &Stack) -> &Type {
        &self.graph[stack.id].ty
    }

    /// Recurses only into copied expressions, whose size is bounded.
    pub fn value(&mut self, old: Id) -> Id {
        let new = match (self.values[old], self.rows[old]) {
            (Some(new), _) => return new,
            (None, Some(row)) => {
                self.stacks[row.stack].single_rows += 1;
                let slice = self.slice(row, 1, 1);
                self.graph.push(Op::Reshape(self.listing.graph[old].ty.shape.clone()), &[slice])
            }
            (None, None) => self.copy(old),
        };
        *self.values[old].insert(new)
    }

    pub fn copy(&mut self, old: Id) -> Id {
        let node = &self.listing.graph[old];
        let operands: Operands = node.operands.iter().map(|&operand| self.value(operand)).collect();
        self.graph.push_copy(node, &operands)
    }

    fn slice(&mut self, first: Row, len: usize, stride: usize) -> Id {
        let stack = &mut self.stacks[first.stack];
        stack.rows_read += len;
        if len == self.graph[stack.id].ty.shape[0] {
            return stack.id;
        }
        self.graph.push(Op::Slice { axis: 0, start: first.index, len, stride }, &[stack.id])
    }

    /// The values, which have one type, along a new first axis.
    pub fn gather(&mut self, values: &[Id]) -> Gathered {
        let stack_at = |at: usize| self.rows[values[at]].map(|row| row.stack);
        let middle = values.len() / 2;
        let next = (middle + 1..values.len()).position(|at| stack_at(at) == stack_at(middle));
        // One loop may go through in turn what another made several of in each iteration.
        let ways = next.map_or(1, |between| between + 1);
        let ty = self.listing.graph[values[0]].ty.stacked(values.len());
        let takes_turns =
            ways > 1 && values.len().is_multiple_of(ways) && ty.stacked(1).check_limits().is_ok();
        let (mut single_rows, mut owners) = (0, Vec::new());
        if !takes_turns {
            let id = self.in_order(values, &mut single_rows, &mut owners);
            return Gathered { id, single_rows, owners };
        }
        let way = |first: usize| {
            let own = Vec::from_iter(values[first..].iter().step_by(ways).copied());
            let rows = self.in_order(&own, &mut single_rows, &mut owners);
            self.graph.push(Op::Reshape(ty.with_size(0, 1).stacked(own.len()).shape), &[rows])
        };
        let parts = Vec::from_iter((0..ways).map(way));
        let joined = self.graph.push(Op::Concat(1), &parts);
        Gathered { id: self.graph.push(Op::Reshape(ty.shape), &[joined]), single_rows, owners }
    }

    fn in_order(&mut self, mut values: &[Id], single_rows: &mut usize, owners: &mut Vec<usize>) -> Id {
        let mut parts = Vec::new();
        while let Some(&first) = values.first() {
            let (len, part) = match self.evenly_spaced(values) {
                Some((row, len, step)) => {
                    owners.push(self.stacks[row.stack].owner);
                    let index = row.index.min(row.index.wrapping_add_signed(step * (len as isize - 1)));
                    let slice = self.slice(Row { index, ..row }, len, step.unsigned_abs());
                    (len, if step < 0 { self.graph.push(Op::Reverse(Axes::all(1)), &[slice]) } else { slice })
                }
                None => {
                    *single_rows += 1;
                    let value = self.value(first);
                    (1, self.graph.push(Op::Reshape(self.graph[value].ty.stacked(1).shape), &[value]))
                }
            };
            parts.push(part);
            values = &values[len..];
        }
        if let [only] = parts[..] { only } else { self.graph.push(Op::Concat(0), &parts) }
    }

    /// If the first values are rows of one stack: the first row, their number, and the step between them.
    fn evenly_spaced(&self, values: &[Id]) -> Option<(Row, usize, isize)> {
        let [first, second] = [self.rows[values[0]]?, self.rows[*values.get(1)?]?];
        let step = second.index as isize - first.index as isize;
        let is_next = |&(at, &value): &(isize, &Id)| {
            self.rows[value].is_some_and(|row| {
                row.stack == first.stack && row.index as isize == first.index as isize + at * step
            })
        };
        let len = if step == 0 { 0 } else { (0..).zip(values).take_while(is_next).count() };
        (len >= MIN_SLICED_ROWS).then_some((first, len, step))
    }

    /// A concatenation that mostly joins rows, as `Tensor::stack` of a loop's results does, reads them all at once.
    pub fn concat(&mut self, old: Id, axis: usize) -> Option<Id> {
        let (graph, node) = (self.listing.graph, &self.listing.graph[old]);
        let beneath = |&part: &Id| {
            let operand = |&id: &Id| {
                (matches!(graph[id].op, Op::Reshape(_)) && !self.listing.is_leaf(id))
                    .then(|| graph[id].operands[0])
            };
            std::iter::successors(Some(part), operand).last().unwrap_or(part)
        };
        let sources = Vec::from_iter(node.operands.iter().map(beneath));
        let stacked_type = |ids: &[Id]| {
            let ty = graph[ids[0]].ty.stacked(ids.len());
            (ids.iter().all(|&id| graph[id].ty == graph[ids[0]].ty) && ty.check_limits().is_ok())
                .then_some(ty)
        };
        let rows = sources.iter().filter(|&&id| self.rows[id].is_some()).count();
        if rows < MIN_SLICED_ROWS || 2 * rows < sources.len() {
            return None;
        }
        let parts = stacked_type(&sources).and(stacked_type(&node.operands))?;
        let gathered = self.gather(&sources).id;
        let order = (1..=axis).chain([0]).chain(axis + 1..parts.rank()).collect();
        let parts = self.graph.push(Op::Reshape(parts.shape), &[gathered]);
        let moved = if axis == 0 { parts } else { self.graph.push(Op::Transpose(order), &[parts]) };
        Some(self.graph.push(Op::Reshape(node.ty.shape.clone()), &[moved]))
    }
}
