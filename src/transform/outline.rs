//! Moves a graph's work into calls that are tuples. The gradient of such a call keeps only its operands, and computes the rest again.

use indexmap::IndexSet;
use rustc_hash::FxHashMap;

use crate::ir::{Function, Graph, Id, Op, Operands};

/// One call for the work before, between and after the collectives. They stay outside, where ranks can count them, and so do the
/// nodes without operands. It fails only at a limit.
pub fn calls_between_collectives(name: &str, graph: &Graph) -> Result<Graph, String> {
    let mut last_readers = graph.per_node(None);
    for (id, node) in graph.iter() {
        node.operands.iter().for_each(|&operand| last_readers[operand] = Some(id));
    }
    let mut is_output = graph.per_node(false);
    graph.outputs.iter().for_each(|&output| is_output[output] = true);

    let mut new = Graph::default();
    let mut renamed = FxHashMap::<Id, Id>::default();
    let mut work = Vec::new();
    for (id, node) in graph.iter() {
        if node.operands.is_empty() {
            renamed.insert(id, new.push_copy(node, &[]));
        } else {
            work.push(id);
        }
    }
    for stretch in work.chunk_by(|&a, &b| !graph[a].op.is_collective() && !graph[b].op.is_collective()) {
        let last = stretch[stretch.len() - 1];
        if graph[last].op.is_collective() {
            renamed.insert(last, new.push_copy(&graph[last], &[renamed[&graph[last].operands[0]]]));
            continue;
        }
        let is_needed_later = |&id: &Id| is_output[id] || last_readers[id] > Some(last);
        let mut results = Vec::from_iter(stretch.iter().copied().filter(is_needed_later));
        // A call with one result would be no tuple.
        if let [only] = results[..] {
            results.push(only);
        }
        new.attribute_to(graph[last].origin);
        let (body, arguments) = body_of(graph, stretch, &results);
        let arguments = Vec::from_iter(arguments.iter().map(|argument| renamed[argument]));
        let values = new.push_results(Op::Call(Function::new(name, body, None)?), &arguments);
        renamed.extend(results.into_iter().zip(values));
    }
    new.outputs = graph.outputs.iter().map(|output| renamed[output]).collect();
    Ok(new)
}

/// The nodes of `stretch` as a graph of their own, and the nodes that its inputs stand for.
fn body_of(graph: &Graph, stretch: &[Id], results: &[Id]) -> (Graph, IndexSet<Id>) {
    let operands = stretch.iter().flat_map(|&id| graph[id].operands.iter().copied());
    let arguments = IndexSet::from_iter(operands.filter(|operand| stretch.binary_search(operand).is_err()));
    let mut body = Graph::default();
    let mut renamed = FxHashMap::<Id, Id>::default();
    for &argument in &arguments {
        renamed.insert(argument, body.push_input(graph[argument].ty.clone()));
    }
    for &id in stretch {
        let operands: Operands = graph[id].operands.iter().map(|operand| renamed[operand]).collect();
        renamed.insert(id, body.push_copy(&graph[id], &operands));
    }
    body.outputs = results.iter().map(|result| renamed[result]).collect();
    (body, arguments)
}
