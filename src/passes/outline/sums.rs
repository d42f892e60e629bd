//! Finds long running totals, such as the gradient of a weight that every iteration reads.
//!
//! A total has no addition for its first term, so the first iteration would read unlike the rest. Taken as one op with many
//! operands, it leaves the loop that feeds it alone.

use rustc_hash::FxHashMap;

use crate::ir::{Binary, EntityRef, Graph, Id, Op};

pub struct Sum {
    pub terms: Vec<Id>,
    /// The first node that reads the total, or else an id past the last.
    pub first_reader: Id,
}

#[derive(Default)]
pub struct Sums {
    /// By the node that gives the total.
    pub totals: FxHashMap<Id, Sum>,
    /// Each addition with its total, in recorded order.
    pub additions: Vec<(Id, Id)>,
}

impl Sums {
    /// The node before which a statement is listed. A total waits for its first reader.
    pub fn due_at(&self, id: Id) -> Id {
        self.totals.get(&id).map_or(id, |sum| sum.first_reader)
    }

    /// Those of at least `min_terms` whose partial sums nothing else reads.
    pub fn of(graph: &Graph, min_terms: usize) -> Sums {
        let (needed, mut readers) = (graph.needed(), graph.per_node(0u32));
        let mut first_readers = graph.per_node(Id::new(graph.len()));
        graph.outputs.iter().for_each(|&output| readers[output] += 1);
        for (id, node) in graph.iter().rev().filter(|&(id, _)| needed[id]) {
            for &operand in &node.operands {
                (readers[operand], first_readers[operand]) = (readers[operand] + 1, id);
            }
        }
        let is_addition = |id: Id| graph[id].op == Op::Binary(Binary::Add);
        let (mut sums, mut is_partial) = (Sums::default(), graph.per_node(false));
        for (total, _) in graph.iter().rev().filter(|&(id, _)| needed[id] && is_addition(id)) {
            if is_partial[total] {
                continue;
            }
            let before =
                |&id: &Id| Some(graph[id].operands[0]).filter(|&it| is_addition(it) && readers[it] == 1);
            let chain = Vec::from_iter(std::iter::successors(Some(total), before));
            chain.iter().for_each(|&addition| is_partial[addition] = true);
            if chain.len() + 1 >= min_terms {
                let mut terms = vec![graph[chain[chain.len() - 1]].operands[0]];
                terms.extend(chain.iter().rev().map(|&addition| graph[addition].operands[1]));
                sums.totals.insert(total, Sum { terms, first_reader: first_readers[total] });
                sums.additions.extend(chain.into_iter().map(|addition| (addition, total)));
            }
        }
        sums.additions.sort_unstable();
        sums
    }
}
