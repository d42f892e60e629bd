//! Says which free sizes each node of a padded graph depends on, for the [cut](crate::passes::split::by_sizes) between them.

use super::buckets::{Buckets, FreeSizes, add_free_sizes};
use super::form::count_quantities;
use super::variation::Variation;
use crate::ir::{Graph, Id, Op, PerNode};

/// Where a node of the padded graph comes from.
#[derive(Clone, Copy)]
pub struct Source {
    /// In the exact graph.
    pub node: Id,
    /// It has that node's value and axes. Any other only helps to compute it.
    pub is_result: bool,
}

pub struct Dependence {
    /// Those whose capacities decide the node's type, or its operands'.
    pub sizes: FreeSizes,
    /// Its readers do not depend on them all.
    pub drops_a_size: bool,
}

pub fn of_nodes(
    exact: &Graph,
    padded: &Graph,
    sources: &PerNode<Source>,
    variation: &Variation,
    buckets: &Buckets,
) -> PerNode<Dependence> {
    let mut classes = &variation.class_of[..];
    let mut of_exact = PerNode::<FreeSizes>::with_capacity(exact.len());
    for (_, node) in exact.iter() {
        let mut sizes = FreeSizes::new();
        for &class in classes.split_off(..count_quantities(node)).expect("each quantity has its class") {
            add_free_sizes(&mut sizes, &buckets.free_sizes[class as usize]);
        }
        of_exact.push(sizes);
    }
    let mut dependences = PerNode::<Dependence>::with_capacity(padded.len());
    for (id, node) in padded.iter() {
        let own = &of_exact[sources[id].node];
        let mut sizes = own.clone();
        // An update has the type of its first operand, whatever was written to that before.
        let is_update = matches!(node.op, Op::DynamicUpdate(_));
        for &operand in &node.operands[usize::from(is_update)..] {
            let Source { node, is_result } = sources[operand];
            add_free_sizes(&mut sizes, if is_result { &of_exact[node] } else { &dependences[operand].sizes });
        }
        dependences
            .push(Dependence { drops_a_size: sources[id].is_result && sizes.len() > own.len(), sizes });
    }
    dependences
}
