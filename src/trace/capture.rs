//! Reads pending nodes as a graph, and runs nothing.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::node::{Node, State, Work};
use crate::ir::{Graph, Id, Operands};

pub struct Captured {
    /// In recorded order. Its inputs are the parameters, and then `nodes`.
    pub graph: Graph,
    /// Those at which the walk stopped: the ones with a value, and the boundary.
    pub nodes: Vec<Arc<Node>>,
    pub scalars: Vec<u64>,
}

/// The graph holds `effects` too, whether or not an output needs them.
pub fn capture(
    parameters: &[&Arc<Node>],
    outputs: &[&Arc<Node>],
    effects: &[Arc<Node>],
    is_boundary: impl Fn(&Arc<Node>) -> bool,
) -> Captured {
    let mut graph = Graph::default();
    let mut ids: FxHashMap<*const Node, Id> =
        parameters.iter().map(|it| (Arc::as_ptr(it), graph.push_input(it.kind.ty.clone()))).collect();
    // The work is copied, since another thread may evaluate a node at any time.
    let (mut seen, mut inside) =
        (ids.keys().copied().collect::<FxHashSet<_>>(), Vec::<(Arc<Node>, Work)>::new());
    let mut stack: Vec<Arc<Node>> = outputs.iter().copied().chain(effects).cloned().collect();
    while let Some(node) = stack.pop() {
        if seen.insert(Arc::as_ptr(&node))
            && !is_boundary(&node)
            && let State::Pending(work) = &*node.state()
        {
            stack.extend(work.operands().iter().cloned());
            inside.push((node.clone(), work.clone()));
        }
    }
    inside.sort_by_key(|(node, _)| node.clock);

    let (mut nodes, mut scalars) = (Vec::new(), Vec::new());
    let mut id_of = |ids: &mut FxHashMap<_, Id>, graph: &mut Graph, node: &Arc<Node>| {
        *ids.entry(Arc::as_ptr(node)).or_insert_with(|| {
            nodes.push(node.clone());
            graph.push_input(node.kind.ty.clone())
        })
    };
    for (node, work) in &inside {
        let operands: Operands = work.operands().iter().map(|it| id_of(&mut ids, &mut graph, it)).collect();
        let op = node.kind.op_with_scalars_from(scalars.len());
        scalars.extend(work.scalar());
        ids.insert(Arc::as_ptr(node), graph.push(op, &operands));
    }
    graph.outputs = outputs.iter().map(|output| id_of(&mut ids, &mut graph, output)).collect();
    Captured { graph, nodes, scalars }
}
