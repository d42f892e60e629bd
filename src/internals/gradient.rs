//! Between graphs and tensor code.

use crate::ir::{Function, Graph, Op};
use crate::tensor::{Tensor, Traced};
use crate::transform::{inline, prune};
use crate::vjp;

/// `body` as a function of a tensor like `x`, and then of the tensors that come with it, which it has captured.
pub fn traced(x: &Tensor, body: impl FnOnce(&Tensor) -> Tensor) -> (std::sync::Arc<Function>, Vec<Tensor>) {
    let traced = Traced::of("traced", &[x.ty()], |x| vec![body(&x[0])]);
    let captured = traced.captured.clone();
    (Function::new("traced", traced.into_body(), None).expect("the body can be a function"), captured)
}

pub fn call(function: &std::sync::Arc<Function>, arguments: &[&Tensor]) -> Tensor {
    Tensor::apply(Op::Call(function.clone()), arguments)
}

/// The backward pass of `graph`, whose one output is a float. Its inputs are the nodes of `graph` that have no operands,
/// and then the output's gradient. Its outputs are the gradients of those nodes that are float inputs of `graph`.
pub fn backward_pass(graph: &Graph) -> Graph {
    let leaves: Vec<_> = graph.iter().map(|(_, node)| node).filter(|node| node.operands.is_empty()).collect();
    let body = graph.map_nodes(|new, id, renamed| match &graph[id] {
        leaf if leaf.operands.is_empty() => new.push_input(leaf.ty.clone()),
        node => new.push_renamed(node, renamed),
    });
    let types: Vec<_> = leaves.iter().map(|leaf| &leaf.ty).chain([&graph[graph.outputs[0]].ty]).collect();
    let floats =
        (0..leaves.len()).filter(|&i| matches!(&leaves[i].op, Op::Input(_, ty) if ty.dtype.is_float()));
    let backward = Traced::of("backward_pass", &types, |x| {
        let (_, pull) = vjp(&Vec::from_iter(floats.clone().map(|i| x[i].clone())), |watched| {
            let mut arguments = Vec::from_iter(x);
            floats.zip(watched).for_each(|(i, input)| arguments[i] = input);
            Tensor::replay(&body, &arguments).remove(0)
        });
        pull(&x[leaves.len()])
    });
    prune(&inline(&backward.into_body(), &|_| false)).0
}
