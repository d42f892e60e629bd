//! Finds the ops that can follow a seed block by block, and where their values become small.

use std::collections::BTreeMap;

use super::place::{Axis, Place, Places};
use crate::ir::{EntityRef, Graph, Id, Op, PerNode};
use crate::types::Type;

/// A seed has over this many elements for each one of its left operand. A transformer's hidden layer does not.
pub const MIN_GROWTH: usize = 4;
/// The most times that a seed is computed.
pub const MAX_SCANS: usize = 3;

pub struct Region {
    pub axis: Axis,
    /// The seed, and the nodes that can be computed from a block of it.
    pub members: BTreeMap<Id, Places>,
    /// The small members that read a huge one.
    pub exits: Vec<Id>,
    /// A value with this many elements is huge.
    pub huge_elements: usize,
}

impl Region {
    /// Of just `seed`, beside which an array of type `huge` is huge.
    pub fn alone(seed: Id, huge: &Type, axis: Axis, places: Places) -> Region {
        let huge_elements = huge.elements().div_ceil(MIN_GROWTH);
        Region { axis, members: [(seed, places)].into(), exits: Vec::new(), huge_elements }
    }

    /// `None` if it has no exit.
    pub fn of(graph: &Graph, seed: Id, axis: Axis, places: Places) -> Option<Region> {
        let mut region = Region::alone(seed, &graph[seed].ty, axis, places);
        let mut follows_seed = graph.per_node(false);
        follows_seed[seed] = true;
        let mut collective_follows = false;
        for (id, node) in graph.iter().skip(seed.index() + 1) {
            follows_seed[id] = node.operands.iter().any(|&operand| follows_seed[operand]);
            if node.op.is_collective() {
                // They keep their order, so none can go ahead of one that waits for the scan.
                collective_follows |= follows_seed[id];
                follows_seed[id] = collective_follows;
            } else if follows_seed[id] {
                region.admit(graph, id, &follows_seed);
            }
        }
        region.narrow_exits(graph);
        (!region.exits.is_empty()).then_some(region)
    }

    /// Where the tiled axis lies in a member's result.
    pub fn place(&self, member: Id) -> Option<Place> {
        self.members[&member].result
    }

    pub fn is_huge(&self, graph: &Graph, id: Id) -> bool {
        graph[id].ty.elements() >= self.huge_elements
    }

    /// Moves an exit on to a cast that is all that needs it, so that less is stored.
    fn narrow_exits(&mut self, graph: &Graph) {
        let readers = graph.reader_counts();
        // For each member, the exit that only it needs.
        let mut sources =
            BTreeMap::from_iter(self.exits.iter().enumerate().map(|(number, &exit)| (exit, number)));
        for &id in self.members.keys() {
            let node = &graph[id];
            let source = node
                .operands
                .iter()
                .find_map(|operand| sources.get(operand).filter(|_| readers[*operand] == 1));
            let Some(&number) = source.filter(|_| !sources.contains_key(&id) && !self.is_huge(graph, id))
            else {
                continue;
            };
            if matches!(node.op, Op::Convert(_)) && node.ty.bytes() < graph[self.exits[number]].ty.bytes() {
                self.exits[number] = id;
            } else {
                sources.insert(id, number);
            }
        }
        self.exits.sort_unstable();
    }

    /// Makes the node a member, if it needs only the present block of whatever follows the seed.
    fn admit(&mut self, graph: &Graph, id: Id, follows_seed: &PerNode<bool>) {
        let node = &graph[id];
        let sides = || (0..node.operands.len()).filter(|&side| follows_seed[node.operands[side]]);
        let place_of = |side: usize| self.members.get(&node.operands[side])?.result;
        let places =
            sides().next().and_then(|side| self.axis.through(graph, id, Some(side), place_of(side)?));
        let Some(places) = places else { return };
        if !sides().all(|side| place_of(side).is_some() && place_of(side) == places.operands[side]) {
            return;
        }
        let reads_huge = sides().any(|side| self.is_huge(graph, node.operands[side]));
        let is_exit = reads_huge && (places.result.is_none() || !self.is_huge(graph, id));
        // A row's statistics lead back to huge values. The next layer is better off with all rows at once.
        let is_light = places.result.is_some() && !matches!(node.op, Op::Dot(_) | Op::Conv(_));
        if is_exit {
            self.exits.push(id);
        }
        if reads_huge || is_light {
            self.members.insert(id, places);
        }
    }
}
