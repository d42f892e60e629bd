//! Moves work out of scans, where the cost model finds one large op cheaper than a small one in each iteration. A scan whose
//! iterations are independent goes altogether. It reorders sums.

mod ahead;
mod behind;
mod scan;

use rustc_hash::FxHashMap;
use scan::OpenScan;

use crate::ir::{Function, Graph, Id, Op, Scan};
use crate::target::Target;
use crate::transform::prune;

/// The graph must be inlined.
pub fn hoist(graph: &Graph, target: &Target) -> Graph {
    let mut tuples = FxHashMap::<Id, Vec<Id>>::default();
    let new = graph.map_nodes(|new, id, renamed| {
        let node = &graph[id];
        let operands = Vec::from_iter(node.operands.iter().map(|&operand| renamed[operand]));
        match node.op.map_functions(|it| it.with_body(hoist(&it.body, target))) {
            Op::Scan(function, scan) if scan.length > 1 => {
                // Only its results read a tuple, and they look in `tuples`.
                tuples.insert(id, push_scan(new, &function, scan, operands, target));
                id
            }
            Op::Result(number, _) if tuples.contains_key(&node.operands[0]) => {
                tuples[&node.operands[0]][number]
            }
            op => new.push(op, &operands),
        }
    });
    prune(&new).0
}

fn push_scan(
    outer: &mut Graph,
    function: &Function,
    scan: Scan,
    operands: Vec<Id>,
    target: &Target,
) -> Vec<Id> {
    let mut it = OpenScan::new(function, scan, operands, target);
    let mut sums = behind::take_sums(&mut it);
    ahead::hoist(outer, &mut it);
    // Some terms are now rows of a stack.
    sums.extend(behind::take_sums(&mut it));
    let mut results =
        outer.push_results(Op::Scan(function.with_body(it.body.clone()), it.scan), &it.operands);
    // What only passes through needs no loop.
    for (number, &output) in it.body.outputs.iter().enumerate() {
        let Op::Input(side, _) = it.body[output].op else { continue };
        if number < scan.carries {
            if side == number {
                results[number] = it.operands[side];
            }
        } else if it.scan.is_stacked(side) {
            results[number] = it.operands[side];
        } else if side >= scan.carries {
            results[number] = push_repeated(outer, it.operands[side], scan.length);
        }
    }
    sums.iter().for_each(|sum| sum.add_to(outer, &mut results));
    results.truncate(function.body.outputs.len());
    results
}

/// A stack whose every row is `row`.
fn push_repeated(graph: &mut Graph, row: Id, length: usize) -> Id {
    let shape = graph[row].ty.stacked(length).shape;
    graph.push(Op::Broadcast { axes: (1..shape.len()).collect(), shape }, &[row])
}
