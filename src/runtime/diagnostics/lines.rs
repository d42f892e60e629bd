//! Shares a step's cost among the lines that recorded it.
//!
//! The passes and XLA merge and move ops, so a kernel has no one line. Instead each line's arithmetic and traffic are worked out
//! from the step as it was recorded, and scaled so that they add up to XLA's.

use indexmap::IndexMap;
use rustc_hash::FxHashSet;

use super::counts::LineCost;
use crate::backend::Work;
use crate::ir::{Graph, Id, Op, PerNode};
use crate::passes::step::Step;
use crate::passes::storage::{is_kernel, sources, stored};
use crate::target::Rates;

/// Multiply-adds in half precision, those in any other dtype, and bytes.
type Cost = [f64; 3];

pub fn costliest(step: &Step, work: &Work, rates: &Rates) -> Vec<LineCost> {
    let line_of = |id: Id| step.site(id).map(|site| (site.file(), site.line()));
    let mut lines = IndexMap::<_, Cost>::new();
    for (id, cost) in costs(&step.graph, &line_of).iter() {
        if let Some(line) = line_of(id) {
            add(lines.entry(line).or_default(), *cost);
        }
    }
    let mut total = Cost::default();
    lines.values().for_each(|&cost| add(&mut total, cost));

    let parts = [
        Work { half_flop: work.half_flop, ..Work::default() },
        Work { tf32_flop: work.tf32_flop, f32_flop: work.f32_flop, ..Work::default() },
        Work { bytes: work.bytes, kernels: work.kernels, ..Work::default() },
    ];
    let seconds = parts.map(|part| part.estimate(rates).as_secs_f64());
    let weigh = |cost: Cost| -> f64 {
        (0..3).filter(|&kind| total[kind] > 0.0).map(|kind| seconds[kind] * cost[kind] / total[kind]).sum()
    };
    let share = |((file, line), cost)| LineCost { file, line, share: weigh(cost) / weigh(total) };
    let mut shares = Vec::from_iter(lines.into_iter().map(share).filter(|line| line.share > 0.0));
    shares.sort_by(|a, b| b.share.total_cmp(&a.share));
    shares
}

fn add(total: &mut Cost, cost: Cost) {
    total.iter_mut().zip(cost).for_each(|(total, part)| *total += part);
}

/// The elementwise ops of one line are taken to be one kernel.
fn costs<Line: Eq + std::hash::Hash>(graph: &Graph, line_of: &dyn Fn(Id) -> Line) -> PerNode<Cost> {
    let is_needed = graph.needed();
    let sources = sources(graph);
    let is_stored = stored(graph, &sources);
    let mut costs = graph.per_node(Cost::default());
    let mut fused_reads = FxHashSet::default();
    for (id, node) in graph.iter().filter(|&(id, _)| is_needed[id] && sources[id] == id) {
        if let Op::Scan(body, scan) = &node.op {
            costs[id] = of_body(&body.body).map(|part| part * scan.length as f64);
            continue;
        }
        if node.op.is_control_flow() {
            node.op.functions().iter().for_each(|function| add(&mut costs[id], of_body(&function.body)));
            continue;
        }
        let is_written = is_stored[id] && !node.op.is_update() && !matches!(node.op, Op::Input(..));
        let mut bytes = if is_written { node.ty.bytes() } else { 0 };
        for (side, &operand) in node.operands.iter().enumerate() {
            let source = sources[operand];
            if side == 0 && graph.reads_a_part(id) {
                bytes += node.ty.bytes().min(graph[source].ty.bytes());
            } else if is_stored[source] && (side > 0 || !node.op.is_update()) {
                let is_first_read = is_kernel(&node.op) || fused_reads.insert((source, line_of(id)));
                bytes += if is_first_read { graph[source].ty.bytes() } else { 0 };
            }
        }
        let is_half = node.operands.first().is_some_and(|&operand| graph[operand].ty.dtype.is_half());
        costs[id][usize::from(!is_half)] = multiply_adds(graph, id);
        costs[id][2] = bytes as f64;
    }
    costs
}

/// A function has no lines of its own.
fn of_body(body: &Graph) -> Cost {
    let mut total = Cost::default();
    costs(body, &|_| ()).values().for_each(|&cost| add(&mut total, cost));
    total
}

fn multiply_adds(graph: &Graph, id: Id) -> f64 {
    let node = &graph[id];
    let for_each_element: usize = match &node.op {
        Op::Dot(dot) => dot.contract[0].sizes(&graph[node.operands[0]].ty.shape).iter().product(),
        Op::Conv(_) => graph[node.operands[1]].ty.shape.iter().rev().skip(1).product(),
        Op::Call(function) => return of_body(&function.body)[..2].iter().sum(),
        _ => 0,
    };
    node.ty.elements() as f64 * for_each_element as f64
}
