//! Chooses which outputs overwrite which inputs.

use super::segment::Cut;
use crate::ir::{Graph, Node, Op, PerNode};

/// A segment donates an input if most of its invocations can spare it. An invocation that cannot gets a copy at run time,
/// which is far cheaper than a second program.
pub fn donate(cut: &mut Cut, donatable: &[bool]) {
    let mut votes: Vec<Vec<i64>> =
        cut.segments.iter().map(|segment| vec![0; segment.graph.inputs().len()]).collect();
    for invocation in &cut.invocations {
        for (vote, input) in votes[invocation.segment].iter_mut().zip(&invocation.inputs) {
            *vote += if input.last && donatable.get(input.slot) != Some(&false) { 1 } else { -1 };
        }
    }
    for (segment, votes) in cut.segments.iter_mut().zip(votes) {
        segment.donations = pairs(&segment.graph, votes.into_iter().map(|vote| vote > 0).collect());
    }
}

/// Pairs each output with the nearest spare input that it can be computed from in place. Any other pairing
/// would make XLA copy the result.
fn pairs(graph: &Graph, mut spare: Vec<bool>) -> Vec<(usize, usize)> {
    // For each node, the distance to that input and its number.
    let mut origins = PerNode::<Option<(usize, usize)>>::with_capacity(graph.len());
    for (_, node) in graph.iter() {
        let updated = match &node.op {
            op if op.is_update() => &node.operands[..1],
            // A loop updates its carries where they lie.
            &Op::Result(number, _) => match &graph[node.operands[0]] {
                Node { op: Op::While(_), operands, .. } => &operands[number..=number],
                Node { op: Op::Scan(_, scan), operands, .. } if number < scan.carries => {
                    &operands[number..=number]
                }
                _ => &[],
            },
            Op::Shard(_) => &node.operands[..],
            op if op.is_elementwise() => &node.operands[..],
            _ => &[],
        };
        let inherited = updated.iter().filter(|&&id| graph[id].ty == node.ty).filter_map(|&id| origins[id]);
        origins.push(match node.op {
            Op::Input(number, _) if spare[number] && node.ty.elements() > 0 => Some((0, number)),
            _ => inherited.min_by_key(|origin| origin.0).map(|(distance, number)| (distance + 1, number)),
        });
    }
    let mut candidates: Vec<_> =
        graph.outputs.iter().enumerate().filter_map(|(output, &id)| Some((origins[id]?, output))).collect();
    candidates.sort_unstable();
    candidates.retain(|&((_, input), _)| std::mem::take(&mut spare[input]));
    candidates.into_iter().map(|((_, input), output)| (input, output)).collect()
}
