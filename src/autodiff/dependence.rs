//! Which values of a function vary with some of its inputs, found without recording anything.

use rustc_hash::FxHashMap;

use crate::ir::{Graph, Id, Node, Op, PerNode, Unary};
use crate::types::Type;

/// Whether a primitive's result varies, given which of its operands do. At least one does.
pub type Varies<'a> = &'a mut dyn FnMut(&Node, &[bool]) -> bool;

/// Whether a primitive's result can have a derivative other than zero.
pub fn is_differentiable(op: &Op, result: &Type) -> bool {
    let is_flat =
        matches!(op, Op::StopGradient | Op::Unary(Unary::Sign | Unary::Floor | Unary::Ceil | Unary::Round));
    result.dtype.is_float() && !is_flat
}

/// Which results of a call, a loop or a branch can have a derivative by the marked operands.
pub fn differentiable_results(op: &Op, operands: &[bool]) -> Vec<bool> {
    varying_results(op, operands, &mut |node, _| is_differentiable(&node.op, &node.ty))
}

/// Which outputs vary with the marked inputs. A call with a gradient of its own counts as a primitive.
pub fn varying_outputs(graph: &Graph, inputs: &[bool], varies: Varies) -> Vec<bool> {
    let (mut flags, mut tuples) = (PerNode::<bool>::new(), FxHashMap::<Id, Vec<bool>>::default());
    for (id, node) in graph.iter() {
        let x: Vec<bool> = node.operands.iter().map(|&operand| flags[operand]).collect();
        flags.push(match &node.op {
            Op::Input(number, _) => inputs[*number],
            _ if !x.contains(&true) => false,
            Op::Result(number, _) => tuples[&node.operands[0]][*number],
            // It only waits for its second operand.
            Op::Barrier => x[0],
            op if op.is_tuple() => {
                tuples.insert(id, varying_results(op, &x, varies));
                true
            }
            Op::Call(function) if !function.has_own_gradient() => varying_results(&node.op, &x, varies)[0],
            _ => varies(node, &x),
        });
    }
    graph.outputs.iter().map(|&output| flags[output]).collect()
}

/// The same for a call, a loop or a branch. A carry varies if it does in any iteration.
fn varying_results(op: &Op, operands: &[bool], varies: Varies) -> Vec<bool> {
    let body = &op.functions().last().expect("it has a function").body;
    let carries = match op {
        Op::Cond(branches) => {
            let [first, second] =
                [0, 1].map(|side| varying_outputs(&branches[side].body, &operands[1..], varies));
            return first.into_iter().zip(second).map(|(a, b)| a | b).collect();
        }
        Op::Scan(_, scan) => scan.carries,
        Op::While(_) => body.outputs.len(),
        _ => 0,
    };
    let mut inputs = operands.to_vec();
    loop {
        let mut outputs = varying_outputs(body, &inputs, varies);
        outputs.iter_mut().zip(&inputs[..carries]).for_each(|(output, input)| *output |= input);
        if outputs[..carries] == inputs[..carries] {
            return outputs;
        }
        inputs[..carries].copy_from_slice(&outputs[..carries]);
    }
}
