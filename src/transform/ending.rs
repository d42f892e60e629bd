//! Which of a graph's inputs decide whether it ends: those that the condition of some `while` depends on.

use crate::ir::{Graph, Op};

/// A flag for each input.
pub fn deciding_inputs(graph: &Graph) -> Vec<bool> {
    inputs_behind(graph, &[])
}

/// With the inputs that the flagged outputs depend on.
fn inputs_behind(graph: &Graph, outputs: &[bool]) -> Vec<bool> {
    let mut decides = graph.per_node(false);
    for (&output, &is_flagged) in graph.outputs.iter().zip(outputs) {
        decides[output] |= is_flagged;
    }
    for (id, node) in graph.iter().rev() {
        if decides[id] {
            node.operands.iter().for_each(|&operand| decides[operand] = true);
        } else if node.op.is_tuple() && node.op.may_never_end() {
            for (&operand, flag) in node.operands.iter().zip(deciding_operands(&node.op, node.operands.len()))
            {
                decides[operand] |= flag;
            }
        }
    }
    graph.inputs().iter().map(|&input| decides[input]).collect()
}

fn deciding_operands(op: &Op, count: usize) -> Vec<bool> {
    match op {
        Op::Call(function) => deciding_inputs(&function.body),
        Op::While([condition, body]) => {
            let mut flags = inputs_behind(&condition.body, &[true]);
            // The carries that decide depend on others in turn.
            loop {
                let behind = inputs_behind(&body.body, &flags);
                let more = Vec::from_iter(flags.iter().zip(behind).map(|(&flag, other)| flag || other));
                if more == flags {
                    return flags;
                }
                flags = more;
            }
        }
        _ => vec![true; count],
    }
}
