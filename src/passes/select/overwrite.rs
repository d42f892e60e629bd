//! An array that one flag may replace with a constant, as a bad index does to a scatter's result. It is left untouched otherwise.

use crate::ir::{Function, Graph, Id, Op, PerNode, Unary};
use crate::target::Target;
use crate::types::{DType, Type};

/// A pass over fewer bytes is quicker than a loop's test.
const MIN_BYTES: usize = 1 << 16;

/// Replaces an output's `select`, which would have nothing to fuse with, by a loop that runs once or never. XLA would copy the
/// operand of a branch, but not that of a loop.
pub fn skip_unless_flagged(
    graph: &Graph,
    target: &Target,
    new: &mut Graph,
    id: Id,
    renamed: &PerNode<Id>,
) -> Option<Id> {
    let node = &graph[id];
    let (Op::Select, &[flags, kept, fill]) = (&node.op, &node.operands[..]) else { return None };
    let Op::Broadcast { axes, .. } = graph[flags].op else { return None };
    let is_stored = matches!(graph[kept].op, Op::Input(..) | Op::ScatterAdd(_) | Op::ScatterMax(_));
    let is_rare_fill = axes.is_empty() && is_stored && matches!(graph[fill].op, Op::Constant(..));
    if !target.has_cheap_loops || !is_rare_fill || node.ty.bytes() < MIN_BYTES || !graph.outputs.contains(&id)
    {
        return None;
    }
    let flag = Type::scalar(DType::Bool);
    let function = |name, outputs: &dyn Fn(&mut Graph, Id) -> Vec<Id>| {
        let mut body = Graph::default();
        let [_, is_done] = [&node.ty, &flag].map(|ty| body.push_input(ty.clone()));
        body.outputs = outputs(&mut body, is_done);
        Function::new(name, body, None).expect("it calls nothing")
    };
    let negated = |body: &mut Graph, flag| body.push(Op::Unary(Unary::Not), &[flag]);
    let continues = function("is_unfilled", &|body, is_done| vec![negated(body, is_done)]);
    let next = function("fill", &|body, is_done| {
        vec![body.push(graph[fill].op.clone(), &[]), negated(body, is_done)]
    });
    Some(
        new.push_results(Op::While([continues, next]), &[renamed[kept], renamed[graph[flags].operands[0]]])
            [0],
    )
}
