//! Cuts a padded step where the sizes that it depends on change.
//!
//! Branches with sizes of their own, such as experts, would need a program for each combination of their buckets. Apart, each needs
//! one for each of its own.

use std::ops::Range;

use indexmap::IndexMap;
use rustc_hash::FxHashSet;

use super::extract::Sharing;
use super::{extract, order};
use crate::ir::{Fingerprint, Graph, PerNode};
use crate::passes::flow::{Flow, Line};
use crate::passes::pad::Dependence;
use crate::passes::segment::{Cut, Invocation, Segment, Slot, Use};

/// A shorter run of nodes stays with a neighbour that depends on more sizes, and is compiled with each of its buckets.
const MIN_NODES: usize = 32;

/// `None` if some op depends on all of the sizes, so that cutting could not spare their combinations. The segments may break the
/// parameter limit: each is to be cut as a step is, for [`splice`].
pub fn by_sizes(graph: &Graph, dependences: &PerNode<Dependence>, sharing: Sharing) -> Option<Cut> {
    let all = FxHashSet::from_iter(dependences.values().flat_map(|it| &it.sizes));
    if dependences.values().any(|it| it.sizes.len() == all.len()) || all.is_empty() {
        return None;
    }
    // A copy of such a view would bring its operand's sizes to each reader.
    let stored = dependences.iter().filter(|(_, it)| it.drops_a_size).map(|(id, _)| id);
    let flow = Flow::storing(graph, stored);
    let line = Line::new(&flow, order::by_branch(&flow));
    let sizes = Vec::from_iter(line.nodes.iter().map(|&id| &dependences[id].sizes[..]));
    Some(extract::segments(&line, stretches(&sizes).into_iter(), sharing))
}

/// `sizes` are for each node of the line. Within a stretch, some nodes depend on all the sizes that any does, and its *core* runs up to the
/// last of those. With a letter for a node of each size, and a dot for a node of none, `..AA.A..BB` gives `..AA.A..` and `BB`. If the runs of
/// dots outside the core were long, each would be a stretch of its own.
fn stretches(sizes: &[&[u32]]) -> Vec<Range<usize>> {
    let is_within = |few: &[u32], many: &[u32]| few.iter().all(|size| many.binary_search(size).is_ok());
    let mut edges = vec![0];
    // The sizes of the present stretch.
    let mut held: &[u32] = &[];
    let mut end_of_core = 0;
    for (position, &own) in sizes.iter().enumerate() {
        if !is_within(own, held) {
            let has_long_tail = position - end_of_core >= MIN_NODES;
            if has_long_tail {
                edges.push(end_of_core);
            }
            let can_grow = is_within(held, own) && position - edges[edges.len() - 1] < MIN_NODES;
            if !can_grow {
                edges.push(position);
            }
            held = own;
        }
        if own.len() == held.len() {
            end_of_core = position + 1;
        }
    }
    if sizes.len() - end_of_core >= MIN_NODES {
        edges.push(end_of_core);
    }
    edges.push(sizes.len());
    edges.dedup();
    edges.windows(2).map(|pair| pair[0]..pair[1]).collect()
}

/// `outer` with each invocation replaced by those of its segment's cut, which is one of `inner`.
pub fn splice(outer: &Cut, mut inner: Vec<Cut>, inputs: usize, sharing: Sharing) -> Cut {
    let mut distinct = IndexMap::<Fingerprint, Segment>::new();
    for cut in &mut inner {
        let number = |segment: Segment| distinct.insert_full(sharing.key(&segment.graph), segment).0;
        let numbers = Vec::from_iter(cut.segments.drain(..).map(number));
        cut.invocations.iter_mut().for_each(|it| it.segment = numbers[it.segment]);
    }
    let mut spliced = Cut { segments: distinct.into_values().collect(), slots: inputs, ..Cut::default() };
    // The new slot for each of `outer`'s.
    let mut outer_slots = Vec::from_iter(0..outer.slots);
    for call in &outer.invocations {
        let cut = &inner[call.segment];
        let first_new = spliced.slots;
        spliced.slots += cut.slots - call.inputs.len();
        let arguments = call.inputs.iter().map(|input| outer_slots[input.slot]);
        let slots: Vec<Slot> = arguments.chain(first_new..spliced.slots).collect();
        spliced.invocations.extend(cut.invocations.iter().map(|it| Invocation {
            segment: it.segment,
            inputs: it.inputs.iter().map(|input| Use { slot: slots[input.slot], last: false }).collect(),
            scalars: it.scalars.iter().map(|&number| call.scalars[number]).collect(),
            outputs: it.outputs.iter().map(|&slot| slots[slot]).collect(),
        }));
        for (&outer_slot, &inner_slot) in call.outputs.iter().zip(&cut.outputs) {
            outer_slots[outer_slot] = slots[inner_slot];
        }
    }
    spliced.outputs = outer.outputs.iter().map(|&slot| outer_slots[slot]).collect();
    spliced
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stretches_of(runs: &[(&'static [u32], usize)]) -> Vec<Range<usize>> {
        stretches(&Vec::from_iter(runs.iter().flat_map(|&(sizes, len)| std::iter::repeat_n(sizes, len))))
    }

    #[test]
    fn branches_with_sizes_of_their_own_are_apart() {
        assert_eq!(stretches_of(&[(&[], 3), (&[1], 5), (&[], 2), (&[2], 5), (&[2, 3], 1)]), [0..10, 10..16]);
    }

    #[test]
    fn a_long_run_with_fewer_sizes_is_apart_unless_it_is_enclosed() {
        let runs: [(&[u32], _); 6] = [(&[], 40), (&[1], 5), (&[], 40), (&[1], 5), (&[], 40), (&[2], 5)];
        assert_eq!(stretches_of(&runs), [0..40, 40..90, 90..130, 130..135]);
        assert_eq!(stretches_of(&[(&[1], 5), (&[], 40)]), [0..5, 5..45]);
    }
}
