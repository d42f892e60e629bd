//! Replaces the calls of [macros](crate::ir::Function::MACRO) by their ops, as if those had been recorded one by one.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use crate::ir::Origin;
use crate::ir::{Function, Graph, Id, Op, Operands, PerNode};

/// Leaves out the ops that only the unread results of a macro need. The graph keeps its inputs, and its scalars their numbers. Also
/// gives, for each new node, the one that it came from.
pub fn expand_macros(graph: &Graph) -> (Graph, PerNode<Id>) {
    let mut expander = Expander::default();
    expander.new.outputs = expander.push_graph(graph, None);
    let Expander { new: expanded, sources, .. } = expander;

    let mut is_kept = expanded.needed();
    for &input in expanded.inputs() {
        is_kept[input] = true;
    }
    if is_kept.values().all(|&is_kept| is_kept) {
        return (expanded, sources);
    }
    let pruned = expanded.map_nodes(
        |new, id, renamed| if is_kept[id] { new.push_renamed(&expanded[id], renamed) } else { id },
    );
    (pruned, sources.iter().filter(|&(id, _)| is_kept[id]).map(|(_, &source)| source).collect())
}

#[derive(Clone, Copy)]
struct Place {
    /// The node of the outermost graph.
    source: Id,
    origin: Option<Origin>,
}

#[derive(Default)]
struct Expander<'a> {
    new: Graph,
    sources: PerNode<Id>,
    /// The results of each call so far. The gradient of a macro calls it again to read its values, which are then not computed twice.
    calls: FxHashMap<(&'a Function, Operands), Rc<[Id]>>,
}

impl<'a> Expander<'a> {
    /// Gives the outputs. A macro's body comes with its arguments, and the place of its call.
    fn push_graph(&mut self, graph: &'a Graph, call: Option<(&[Id], Place)>) -> Vec<Id> {
        let mut renamed = PerNode::<Id>::with_capacity(graph.len());
        let mut tuples = FxHashMap::<Id, Rc<[Id]>>::default();
        for (id, node) in graph.iter() {
            let operands: Operands = node.operands.iter().map(|&operand| renamed[operand]).collect();
            let place = match call {
                Some((_, caller)) => Place { origin: node.origin.or(caller.origin), ..caller },
                None => Place { source: id, origin: node.origin },
            };
            if let Some(function) = node.op.as_macro() {
                tuples.insert(id, self.push_call(function, operands, place));
                // Only its results read this, and they look in `tuples`.
                renamed.push(id);
                continue;
            }
            renamed.push(match (&node.op, call) {
                (Op::Input(number, _), Some((arguments, _))) => arguments[*number],
                (Op::Result(number, _), _) if tuples.contains_key(&node.operands[0]) => {
                    tuples[&node.operands[0]][*number]
                }
                // A function takes its own numbers as arguments. Each goes back to where it was recorded.
                (Op::Broadcast { .. }, Some(_)) if node.ty.rank() == 0 && self.is_scalar(operands[0]) => {
                    self.push(self.new[operands[0]].op.clone(), &[], place)
                }
                (op, _) => self.push(op.clone(), &operands, place),
            });
        }
        graph.outputs.iter().map(|&output| renamed[output]).collect()
    }

    fn is_scalar(&self, id: Id) -> bool {
        matches!(self.new[id].op, Op::Scalar(..))
    }

    fn push(&mut self, op: Op, operands: &[Id], place: Place) -> Id {
        self.sources.push(place.source);
        self.new.attribute_to(place.origin);
        self.new.push(op, operands)
    }

    fn push_call(&mut self, function: &'a Function, operands: Operands, place: Place) -> Rc<[Id]> {
        let call = (function, operands);
        if let Some(results) = self.calls.get(&call) {
            return results.clone();
        }

        let results = Rc::<[Id]>::from(self.push_graph(&function.body, Some((&call.1, place))));
        self.calls.insert(call, results.clone());
        results
    }
}
