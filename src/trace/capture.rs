//! Reads pending nodes as a graph, and runs nothing.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::node::{Handle, HandleId, Node, Part, Work};
use crate::ir::{Graph, Id, Op, Operands, PerNode};
use crate::types::Site;

#[derive(Default)]
pub struct Captured {
    /// In recorded order. Its inputs are the parameters, and then `arrays`.
    pub graph: Graph,
    /// Those at which the walk stopped: the ones with a value, and the boundary.
    pub arrays: Vec<Handle>,
    pub scalars: Vec<u64>,
    pub sites: PerNode<Site>,
}

/// The graph holds `effects` too, whether or not an output needs them.
pub fn capture(
    parameters: &[&Handle],
    outputs: &[&Handle],
    effects: &[Handle],
    is_boundary: impl Fn(&Handle) -> bool,
) -> Captured {
    let mut builder = Builder::default();
    for parameter in parameters {
        builder.push(
            Op::Input(builder.captured.graph.inputs().len(), parameter.kind().ty.clone()),
            &[],
            parameter,
        );
    }
    let mut seen = FxHashSet::from_iter(builder.ids.keys().copied());
    // The work is copied, since another thread may evaluate a node at any time.
    let mut inside = Vec::<(Handle, Work)>::new();
    let mut tuples = FxHashMap::<*const Node, Vec<Handle>>::default();
    let mut stack: Vec<Handle> = outputs.iter().copied().chain(effects).cloned().collect();
    while let Some(array) = stack.pop() {
        if !seen.insert(array.id()) || is_boundary(&array) {
            continue;
        }
        let node = array.node();
        if let Some(results) = tuples.get_mut(&Arc::as_ptr(node)) {
            results.push(array);
            continue;
        }
        let Some(work) = node.state().work().cloned() else { continue };
        stack.extend(work.operands().iter().flat_map(Handle::arrays));
        if node.kind.op.is_tuple() {
            tuples.insert(Arc::as_ptr(node), vec![array.clone()]);
        }
        inside.push((array, work));
    }
    inside.sort_by_key(|(array, _)| array.node().clock);

    for (array, work) in &inside {
        let operands = work.operands().iter().flat_map(Handle::arrays);
        let operands: Operands = operands.map(|operand| builder.id_of(&operand)).collect();
        let op = array.node().kind.op_with_scalars_from(builder.captured.scalars.len());
        builder.captured.scalars.extend(work.scalar());
        let id = builder.push(op, &operands, array);
        let mut results = tuples.remove(&Arc::as_ptr(array.node())).unwrap_or_default();
        results.sort_by_key(Handle::id);
        for result in &results {
            let Part::Result(number) = result.part() else { unreachable!("it is a tuple's") };
            builder.push(Op::Result(number, result.kind().ty.clone()), &[id], result);
        }
    }
    builder.captured.graph.outputs = outputs.iter().map(|output| builder.id_of(output)).collect();
    builder.captured
}

#[derive(Default)]
struct Builder {
    captured: Captured,
    ids: FxHashMap<HandleId, Id>,
}

impl Builder {
    fn push(&mut self, op: Op, operands: &[Id], array: &Handle) -> Id {
        let id = self.captured.graph.push(op, operands);
        self.captured.sites.push(array.node().site);
        self.ids.insert(array.id(), id);
        id
    }

    /// An array that has no node yet becomes an input.
    fn id_of(&mut self, array: &Handle) -> Id {
        self.ids.get(&array.id()).copied().unwrap_or_else(|| {
            self.captured.arrays.push(array.clone());
            self.push(Op::Input(self.captured.graph.inputs().len(), array.kind().ty.clone()), &[], array)
        })
    }
}
