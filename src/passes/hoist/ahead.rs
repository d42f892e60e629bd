//! What depends on no carry moves in front of the scan: work on its rows as batched ops, and work on its shared operands alone
//! as it is.

use super::scan::OpenScan;
use crate::ir::{Graph, Id, Node, Op, PerNode};
use crate::target::cost;
use crate::transform::{batch, prune};

/// What a node of the body depends on, at most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Nothing,
    Shared,
    /// With the bytes of the largest row on the way to it that is not stacked yet.
    Rows(usize),
    Iteration,
}

pub fn hoist(outer: &mut Graph, it: &mut OpenScan) {
    let (chosen, mut part) = (everything(it).unwrap_or_else(|| products(it)), it.body.clone());
    if chosen.is_empty() {
        return;
    }
    part.outputs.clone_from(&chosen);
    let is_stacked = Vec::from_iter((0..it.operands.len()).map(|side| it.scan.is_stacked(side)));
    // It fails only if a stack would be past a limit.
    let Ok((part, has_rows)) = batch(&prune(&part).0, it.scan.length, &is_stacked) else { return };
    let values = outer.push_graph(&part, |_, op| match op {
        Op::Input(side, _) => Some(it.operands[*side]),
        _ => None,
    });

    let mut inputs = Vec::from_iter(it.body.inputs().iter().copied().zip(it.operands.iter().copied()));
    for (input, has_rows) in chosen.into_iter().zip(values).zip(has_rows) {
        inputs.insert(if has_rows { it.scan.carries } else { inputs.len() }, input);
        it.scan.stacks += usize::from(has_rows);
    }
    let nodes: Vec<Id>;
    (nodes, it.operands) = inputs.into_iter().unzip();
    it.body = prune(&with_inputs(&it.body, &nodes)).0;
}

fn source_of_input(it: &OpenScan, side: usize) -> Source {
    match side {
        _ if side < it.scan.carries => Source::Iteration,
        _ if it.scan.is_stacked(side) => Source::Rows(0),
        _ => Source::Shared,
    }
}

/// If the carries take part in no product or loop, the iterations are independent but for some bookkeeping, such as a total.
/// Gives all that this reads or that the scan stacks.
fn everything(it: &mut OpenScan) -> Option<Vec<Id>> {
    let (body, mut sources, mut largest) = (&it.body, PerNode::<Source>::new(), 0);
    for (_, node) in body.iter() {
        let of_operands = node.operands.iter().map(|&operand| sources[operand]).max();
        let source = match (&node.op, of_operands.unwrap_or(Source::Nothing)) {
            (&Op::Input(side, _), _) => source_of_input(it, side),
            (Op::Dot(_) | Op::Conv(_) | Op::Scan(..), Source::Iteration) => return None,
            (Op::Conv(_), source) if it.is_map || sources[node.operands[1]] <= Source::Shared => source,
            (op, _) if !batches_well(op) => return None,
            (_, source) => source,
        };
        if matches!(source, Source::Rows(_)) {
            largest = largest_held(node).max(largest);
        }
        sources.push(source);
    }
    let in_place = |&id: &Id| {
        let operand = |&id: &Id| body[id].operands.first().copied().filter(|_| is_free_to_repeat(body, id));
        std::iter::successors(Some(id), operand).last()
    };
    let remaining = body.iter().filter(|&(id, _)| sources[id] == Source::Iteration);
    let read = remaining.flat_map(|(_, node)| &node.operands).filter_map(in_place);
    let is_computed = |&id: &Id| {
        matches!(sources[id], Source::Shared | Source::Rows(_)) && !matches!(body[id].op, Op::Input(..))
    };
    let mut chosen = Vec::from_iter(read.chain(body.outputs.iter().copied()).filter(is_computed));
    chosen.sort_unstable();
    chosen.dedup();
    // An op holds its operand and its result.
    it.reserve(2 * largest).then_some(chosen)
}

/// The bytes of the node's largest value. A batched call loses its kernel, and so holds those of its body too.
fn largest_held(node: &Node) -> usize {
    match &node.op {
        Op::Call(function) => function.body.iter().map(|(_, node)| largest_held(node)).max().unwrap_or(0),
        op if op.is_view() => 0,
        _ => node.ty.bytes(),
    }
}

/// A batch of kernels makes a grouped convolution, which only a map has been priced for, and a batch of branches would take both.
fn batches_well(op: &Op) -> bool {
    match op {
        Op::Conv(_) | Op::While(_) | Op::Cond(_) | Op::Barrier => false,
        Op::Scan(function, _) => function.body.iter().all(|(_, node)| batches_well(&node.op)),
        _ => true,
    }
}

/// The products that gain by being batched, and what is the same in every iteration.
fn products(it: &mut OpenScan) -> Vec<Id> {
    let (body, mut sources, mut chosen) = (it.body.clone(), PerNode::<Source>::new(), Vec::new());
    for (id, node) in body.iter() {
        let of_operands = node.operands.iter().map(|&operand| sources[operand]).max();
        sources.push(match (&node.op, of_operands.unwrap_or(Source::Nothing)) {
            (&Op::Input(side, _), _) => source_of_input(it, side),
            (op, _) if op.is_tuple() || *op == Op::Barrier => Source::Iteration,
            (Op::Dot(_) | Op::Conv(_), Source::Rows(largest)) => {
                let is_batched = Vec::from_iter(node.operands.iter().map(|&id| sources[id] > Source::Shared));
                if gains(it, id, &is_batched) && it.reserve(largest + node.ty.bytes()) {
                    chosen.push(id);
                    Source::Rows(0)
                } else {
                    Source::Iteration
                }
            }
            // A kernel's call would lose its name.
            (Op::Call(_), Source::Rows(_)) => Source::Iteration,
            (_, Source::Rows(largest)) => Source::Rows(largest.max(node.ty.bytes())),
            (_, Source::Shared) if !is_free_to_repeat(&body, id) => {
                chosen.push(id);
                Source::Shared
            }
            (_, source) => source,
        });
    }
    // A view of rows need not be copied a row at a time.
    let is_view_of_rows = |&&id: &&Id| {
        let viewed = |&id: &Id| body[id].operands.first().copied().filter(|_| is_rearrangement(&body, id));
        let beneath = std::iter::successors(viewed(&id), viewed).last();
        matches!(sources[id], Source::Rows(_))
            && beneath.is_some_and(|id| matches!(body[id].op, Op::Input(..)))
    };
    let mut views = Vec::from_iter(body.outputs[it.scan.carries..].iter().filter(is_view_of_rows).copied());
    views.sort_unstable();
    views.dedup();
    [chosen, views].concat()
}

fn is_rearrangement(body: &Graph, id: Id) -> bool {
    is_free_to_repeat(body, id) || matches!(body[id].op, Op::DynamicSlice { .. })
}

/// Whatever reads such an op's result reads its operand in place.
fn is_free_to_repeat(body: &Graph, id: Id) -> bool {
    let op = &body[id].op;
    op.is_view()
        || body.rounds_quantized(id)
        || matches!(op, Op::Transpose(_) | Op::Slice { .. } | Op::Reverse(_))
}

/// Whether the op costs less for all rows at once, when each row of its result must then be read back.
fn gains(it: &OpenScan, id: Id, is_batched: &[bool]) -> bool {
    let (Node { op, operands, ty, .. }, mut alone) = (&it.body[id], Graph::default());
    let inputs =
        Vec::from_iter(operands.iter().map(|&operand| alone.push_input(it.body[operand].ty.clone())));
    alone.outputs = vec![alone.push(op.clone(), &inputs)];
    let reading = cost::of_op(it.target, &Op::DynamicSlice { axis: 0, len: 1 }, &[], ty);
    batch(&alone, it.scan.length, is_batched).is_ok_and(|(batched, _)| {
        it.gains(
            cost::of_graph(it.target, &batched),
            cost::of_graph(it.target, &alone).saturating_sub(reading),
        )
    })
}

/// The graph with these nodes as its inputs, which must include the old ones.
fn with_inputs(graph: &Graph, nodes: &[Id]) -> Graph {
    let mut inputs = graph.per_node(None);
    graph.map_nodes(|new, id, renamed| {
        if new.is_empty() {
            nodes.iter().for_each(|&node| inputs[node] = Some(new.push_input(graph[node].ty.clone())));
        }
        inputs[id].unwrap_or_else(|| new.push_renamed(&graph[id], renamed))
    })
}
