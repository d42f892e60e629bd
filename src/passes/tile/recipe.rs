//! What must be computed for one block of some values, and what is taken from outside.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexSet;

use super::block::Block;
use super::place::Place;
use super::region::{MIN_GROWTH, Region};
use crate::ir::{Graph, Id, Op, PerNode};
use crate::passes::flow::Flow;
use crate::types::{DType, Type};

/// A block of a node's value. Without a place it is the whole value, or for a member of the region, the block's share of it.
type Part = (Id, Option<Place>);

pub struct Recipe<'a> {
    pub graph: &'a Graph,
    pub region: &'a Region,
    /// In order. A part that is computed has those of its operands, and any other is taken from `given`.
    parts: BTreeMap<Part, Option<Vec<Part>>>,
    given: IndexSet<Id>,
}

impl<'a> Recipe<'a> {
    /// For the region's exits.
    pub fn new(graph: &'a Graph, region: &'a Region) -> Recipe<'a> {
        let flow = Flow::new(graph);
        let stored = stored_elements(graph);
        let operand_places = |(id, place): Part| {
            if let Some(places) = region.members.get(&id) {
                return Some(places.operands.clone());
            }
            // A mask of all pairs is as much to be avoided as the seed, and so is a second product like it.
            let is_spread = stored[id] * MIN_GROWTH < graph[id].ty.elements();
            let is_free = flow.is_copied(id) || graph.widens(id);
            match place {
                _ if matches!(graph[id].op, Op::Scalar(..)) => Some(Vec::new()),
                Some(place) if is_spread || is_free || region.is_huge(graph, id) => {
                    Some(region.axis.through(graph, id, None, place)?.operands)
                }
                None if flow.is_copied(id) && !matches!(graph[id].op, Op::Scalars(..)) => {
                    Some(vec![None; graph[id].operands.len()])
                }
                _ => None,
            }
        };
        let mut recipe = Recipe { graph, region, parts: BTreeMap::new(), given: IndexSet::new() };
        let mut wanted = BTreeSet::from_iter(region.exits.iter().map(|&exit| (exit, region.place(exit))));
        while let Some(part @ (id, _)) = wanted.pop_last() {
            let node = &graph[id];
            let operands = operand_places(part).map(|places| node.operands.iter().copied().zip(places));
            let operands = operands.map(Vec::from_iter);
            wanted.extend(operands.iter().flatten());
            if operands.is_none() || matches!(node.op, Op::Scalar(..)) {
                recipe.given.insert(id);
            }
            recipe.parts.insert(part, operands);
        }
        recipe
    }

    /// Those that a block computes.
    pub fn nodes(&self) -> impl Iterator<Item = Id> {
        self.parts.iter().filter(|(_, operands)| operands.is_some()).map(|(&(id, _), _)| id)
    }

    /// What every block reads whole.
    pub fn shared_bytes(&self) -> usize {
        let shared = self.parts.iter().filter(|((_, place), operands)| place.is_none() && operands.is_none());
        shared.map(|(&(id, _), _)| self.graph[id].ty.bytes()).sum()
    }

    /// The values from outside, in the `new` graph. A function can hold no run-time scalar, so it is given the one number.
    fn push_given(&self, new: &mut Graph, renamed: impl Fn(Id) -> Id) -> Vec<Id> {
        let mut given = Vec::new();
        for &id in &self.given {
            given.push(match &self.graph[id].op {
                Op::Scalar(number, ty) => new.push(Op::Scalar(*number, Type::scalar(ty.dtype)), &[]),
                _ => renamed(id),
            });
        }
        given
    }

    /// Gives the part of each exit.
    pub fn push_block(&self, block: &mut Block, given: &[Id]) -> Vec<Id> {
        let mut values = BTreeMap::<Part, Id>::new();
        for (&(id, place), operands) in &self.parts {
            let node = &self.graph[id];
            let outside = || given[self.given.get_index_of(&id).expect("it is given")];
            let operands =
                operands.as_ref().map(|parts| Vec::from_iter(parts.iter().map(|part| values[part])));
            let value = match operands {
                None => block.take(outside(), place),
                Some(_) if matches!(node.op, Op::Scalar(..)) => {
                    block.spread(outside(), &[], &block.type_of(&node.ty, place))
                }
                Some(operands) if place.is_none() && self.region.members.contains_key(&id) => {
                    block.share(&node.op, &operands)
                }
                Some(operands) => block.compute(&node.op, &node.ty, place, &operands),
            };
            values.insert((id, place), value);
        }
        self.region.exits.iter().map(|&exit| values[&(exit, self.region.place(exit))]).collect()
    }

    /// If the node widens a sum over the blocks, as for the gradient of an `f32` weight, that sum before it was rounded to `total`.
    fn unrounded(&self, new: &Graph, id: Id, total: Id) -> Option<Id> {
        let node = &self.graph[id];
        let is_sum =
            self.region.exits.contains(&node.operands[0]) && self.region.place(node.operands[0]).is_none();
        let is_undone = matches!((&node.op, &new[total].op), (Op::Convert(DType::F32), Op::Convert(_)));
        (is_sum && is_undone).then(|| new[total].operands[0])
    }

    /// The graph with the values that `push_exits` gives in place of the exits. It is given the values from outside, and
    /// what any node that follows no exit has become. Nodes before the first exit keep their numbers.
    pub fn replace_exits(
        &self,
        push_exits: impl Fn(&mut Graph, &[Id], &dyn Fn(Id) -> Id) -> Vec<Id>,
    ) -> Graph {
        let exits = &self.region.exits;
        let mut new = Graph::default();
        let mut renamed = self.graph.per_node(None::<Id>);
        let mut waiting = Vec::new();
        let mut collective_waits = false;
        let push = |new: &mut Graph, renamed: &PerNode<Option<Id>>, id: Id| {
            let operands = self.graph[id].operands.iter().map(|&operand| renamed[operand]);
            let operands: Vec<Id> = operands.collect::<Option<_>>()?;
            let unrounded = operands.first().and_then(|&total| self.unrounded(new, id, total));
            Some(unrounded.unwrap_or_else(|| new.push_copy(&self.graph[id], &operands)))
        };
        for (id, node) in self.graph.iter() {
            if Some(&id) == exits.last() {
                let earlier = |id: Id| renamed[id].expect("it follows no exit");
                let given = self.push_given(&mut new, earlier);
                let values = push_exits(&mut new, &given, &earlier);
                for (&exit, value) in exits.iter().zip(values) {
                    renamed[exit] = Some(value);
                }
                for id in waiting.drain(..) {
                    renamed[id] = push(&mut new, &renamed, id);
                }
                collective_waits = false;
            } else if exits.binary_search(&id).is_err() {
                if !(collective_waits && node.op.is_collective()) {
                    renamed[id] = push(&mut new, &renamed, id);
                }
                if renamed[id].is_none() {
                    collective_waits |= node.op.is_collective();
                    waiting.push(id);
                }
            }
        }
        new.outputs = self.graph.outputs.iter().filter_map(|&output| renamed[output]).collect();
        new
    }
}

/// For each node, the elements of the largest stored array that it is a cheap function of.
fn stored_elements(graph: &Graph) -> PerNode<usize> {
    let mut stored = PerNode::<usize>::with_capacity(graph.len());
    for (_, node) in graph.iter() {
        let is_cheap = match node.op {
            Op::Scalars(..) | Op::Call(_) => false,
            Op::Transpose(_) => true,
            _ => node.op.is_view() || node.op.is_elementwise(),
        };
        let of_operands = node.operands.iter().map(|&operand| stored[operand]).max().unwrap_or(0);
        stored.push(if is_cheap { of_operands } else { node.ty.elements() });
    }
    stored
}
