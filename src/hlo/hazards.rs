//! The patterns on which XLA's shared passes change a result by more than a rounding.

use rustc_hash::FxHashSet;

use crate::ir::{Binary, Function, Graph, Id, Node, Op, Unary};

/// A search that has not ended after this many nodes assumes the worst.
const MAX_VISITS: usize = 256;

/// The node that computes the elements of `id`. The simplifier moves elementwise ops across what only rearranges them.
fn source(graph: &Graph, mut id: Id) -> Id {
    while let Op::Reshape(_)
    | Op::Broadcast { .. }
    | Op::Transpose(_)
    | Op::StopGradient
    | Op::Check(_)
    | Op::Shard(_) = graph[id].op
    {
        id = graph[id].operands[0];
    }
    id
}

/// Whether the node and its operand on this side match an identity of `algebraic_simplifier.cc` that holds only for real numbers.
pub fn is_real_identity(graph: &Graph, node: &Node, side: usize) -> bool {
    use {Binary::*, Unary::*};
    let operand = |node: &Node, side: usize| &graph[source(graph, node.operands[side])];
    let is_constant = |node: &Node| matches!(node.op, Op::Constant(..));
    let has_constant = |node: &Node| (0..2).any(|side| is_constant(operand(node, side)));
    let own = operand(node, side);
    match (&node.op, &own.op) {
        // `a / b / c` becomes `a / (b * c)`, and `a / (b / c)` becomes `a * c / b`.
        (Op::Binary(Div), Op::Binary(Div)) => true,
        // `a / exp(b)` becomes `a * exp(-b)`, and likewise for a power.
        (Op::Binary(Div), Op::Unary(Exp) | Op::Binary(Pow)) => side == 1,
        // `exp(a) * exp(b)` becomes `exp(a + b)`.
        (Op::Binary(Mul), Op::Unary(Exp)) => side == 1 && operand(node, 0).op == own.op,
        // `log(exp(a))` becomes `a`, and `log(pow(a, b))` becomes `b * log(abs(a))`.
        (Op::Unary(Log), Op::Unary(Exp) | Op::Binary(Pow)) => true,
        // `pow(exp(a), b)` becomes `exp(a * b)`.
        (Op::Binary(Pow), Op::Unary(Exp)) => side == 0,
        // A value that is rounded and widened again is not rounded, unless an option says so. It is then stored wide, too.
        (Op::Convert(_), Op::Convert(narrow)) => {
            narrow.is_half()
                && [node, operand(own, 0)].iter().all(|it| it.ty.dtype.is_float() && !it.ty.dtype.is_half())
        }
        // `(a + 1e10) - 1e10` becomes `a`.
        (Op::Binary(Add | Sub), Op::Binary(Add | Sub)) => has_constant(own) && has_constant(node),
        _ => false,
    }
}

/// Whether the update's operand on this side could be fused with a read of the array that it overwrites.
pub fn reads_updated_array(graph: &Graph, update: &Node, side: usize) -> bool {
    let array = source(graph, update.operands[0]);
    if let Op::Constant(..) = graph[array].op {
        return false;
    }
    let mut visited = FxHashSet::default();
    let mut stack = vec![update.operands[side]];
    while let Some(id) = stack.pop() {
        if id == array || visited.len() == MAX_VISITS {
            return true;
        }
        // The result of a product is stored, and a node before the array cannot read it.
        let is_stored = matches!(graph[id].op, Op::Conv(_) | Op::Result(..))
            || matches!(&graph[id].op, Op::Dot(dot) if !dot.contract[0].is_empty());
        if id > array && !is_stored && visited.insert(id) {
            stack.extend(&graph[id].operands);
        }
    }
    false
}

/// Whether it adds an array to a cast of a product, or of what is computed from one element by element.
pub fn adds_to_cast_product(graph: &Graph, node: &Node) -> bool {
    let is_rearranged = |id: Id| match graph[id].op {
        Op::Reshape(_)
        | Op::Transpose(_)
        | Op::Slice { .. }
        | Op::StopGradient
        | Op::Check(_)
        | Op::Shard(_) => true,
        ref op => graph[id].operands.first().is_some_and(|&x| op.is_identity(&graph[x].ty, &graph[id].ty)),
    };
    // XLA takes one apart again if cuBLAS is quicker, and it may end in a cast.
    let is_fused =
        |id: Id| matches!(&graph[id].op, Op::Call(function) if function.name == Function::FUSED_PRODUCT);
    let is_cast_product = |&(mut id): &Id| {
        while is_rearranged(id) {
            id = graph[id].operands[0];
        }
        let Op::Convert(_) = graph[id].op else { return is_fused(id) };
        let mut visited = FxHashSet::default();
        let mut stack = vec![id];
        while let Some(id) = stack.pop() {
            if matches!(graph[id].op, Op::Dot(_)) || is_fused(id) || visited.len() == MAX_VISITS {
                return true;
            }
            if (graph[id].op.is_elementwise() || is_rearranged(id)) && visited.insert(id) {
                stack.extend(&graph[id].operands);
            }
        }
        false
    };
    node.op == Op::Binary(Binary::Add)
        && node.ty.dtype.is_float()
        && node.operands.iter().any(is_cast_product)
}
