//! What a kernel would read from memory, to compute a value again.

use smallvec::{SmallVec, smallvec};

use crate::ir::{Graph, Id, PerNode};
use crate::passes::stages::is_cheap;
use crate::target::Target;

pub struct Sources {
    /// The large ones, in order. For a value that is kept, it is that value.
    pub arrays: SmallVec<[Id; 4]>,
    /// How many ops, counted as a tree, lead from them to the value.
    ops: usize,
    /// The least depth at which any of those ops is needed, apart from views.
    pub first_needed: usize,
}

impl Sources {
    pub fn is_kept(&self) -> bool {
        self.ops == 0
    }

    /// Of each node, if a cheap one is computed again whenever that `pays`. A small value is kept, and costs nothing.
    pub fn of_nodes(
        graph: &Graph,
        first_needed: &PerNode<usize>,
        target: &Target,
        pays: impl Fn(Id, &[Id]) -> bool,
    ) -> PerNode<Sources> {
        let mut all = PerNode::<Sources>::with_capacity(graph.len());
        for (id, node) in graph.iter() {
            let first_needed = if node.op.is_view() { usize::MAX } else { first_needed[id] };
            let mut again = Sources { arrays: SmallVec::new(), ops: 1, first_needed };
            for &operand in &node.operands {
                again.arrays.extend_from_slice(&all[operand].arrays);
                again.ops += all[operand].ops;
                again.first_needed = again.first_needed.min(all[operand].first_needed);
            }
            again.arrays.sort_unstable();
            again.arrays.dedup();
            let is_large = node.ty.bytes() >= target.min_fused_bytes;
            if is_large && is_cheap(&node.op) && again.ops <= target.max_fused_ops && pays(id, &again.arrays)
            {
                all.push(again);
            } else {
                let arrays = if is_large { smallvec![id] } else { SmallVec::new() };
                all.push(Sources { arrays, ops: 0, first_needed: usize::MAX });
            }
        }
        all
    }
}
