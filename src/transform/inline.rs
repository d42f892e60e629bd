//! Replaces calls by their bodies, inside loops and branches too. Gradients have been taken by now, so `StopGradient` goes.

use rustc_hash::FxHashMap;

use crate::ir::Origin;
use crate::ir::{Function, Graph, Id, Op, Operands, PerNode};

/// The calls of the functions that `keeps` chooses stay.
pub fn inline(graph: &Graph, keeps: &dyn Fn(&Function) -> bool) -> Graph {
    let mut inliner = Inliner { keeps, new: Graph::default(), views: FxHashMap::default() };
    inliner.new.outputs = inliner.push_graph(graph, None, None).into_vec();
    inliner.new
}

struct Inliner<'a> {
    keeps: &'a dyn Fn(&Function) -> bool,
    new: Graph,
    /// Calls share their views, such as those of an optimizer's coefficients. They share no constant, or the graph's form would
    /// depend on which sizes happen to be equal.
    views: FxHashMap<(&'a Op, Operands), Id>,
}

impl<'a> Inliner<'a> {
    /// Gives the outputs. The outermost graph has no `arguments`, and no `caller`.
    fn push_graph(&mut self, graph: &'a Graph, arguments: Option<&[Id]>, caller: Option<Origin>) -> Operands {
        let mut renamed = PerNode::<Id>::with_capacity(graph.len());
        let mut tuples = FxHashMap::<Id, Operands>::default();
        for (id, node) in graph.iter() {
            let operands: Operands = node.operands.iter().map(|&operand| renamed[operand]).collect();
            let origin = node.origin.or(caller);
            let new = &mut self.new;
            new.attribute_to(origin);
            renamed.push(match (&node.op, arguments) {
                (Op::Input(number, _), Some(arguments)) => arguments[*number],
                (Op::StopGradient, _) => operands[0],
                (Op::Call(function), _) if (self.keeps)(function) => new.push(node.op.clone(), &operands),
                (Op::Call(function), _) if node.op.is_tuple() => {
                    tuples.insert(id, self.push_graph(&function.body, Some(&operands), origin));
                    // Only its results read this, and they look in `tuples`.
                    id
                }
                (Op::Call(function), _) => self.push_graph(&function.body, Some(&operands), origin)[0],
                (Op::Result(number, _), _) if tuples.contains_key(&node.operands[0]) => {
                    tuples[&node.operands[0]][*number]
                }
                (op, _) if op.is_control_flow() => {
                    new.push(op.map_functions(|it| it.with_body(inline(&it.body, self.keeps))), &operands)
                }
                (op, Some(_)) if !operands.is_empty() && (op.is_view() || matches!(op, Op::Slice { .. })) => {
                    *self
                        .views
                        .entry((op, operands.clone()))
                        .or_insert_with(|| new.push(op.clone(), &operands))
                }
                (op, _) => new.push(op.clone(), &operands),
            });
        }
        graph.outputs.iter().map(|&output| renamed[output]).collect()
    }
}
