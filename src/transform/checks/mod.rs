//! Turns checks into primitives, since no device can raise an error.
//!
//! Each check becomes one `f64`, its *status*: `-inf` if all is well, and otherwise an element that is bad. So statuses combine
//! by their maximum, over an array, a loop's iterations or a mesh. A graph gives its statuses as a vector, its *report*, after
//! its own outputs. No later pass needs to know of checks.

mod lowering;
mod status;

use indexmap::IndexMap;

use self::lowering::Lowering;
pub use self::status::bad_element;
use self::status::{Subject, has_passed, status};
use crate::ir::{Check, Graph, Id, Op, PerNode, Reduction, Requirement};
use crate::types::{Axes, Number};

/// For each element of a report, the checks that it is the status of. Each has the node of the old graph that is or holds it.
pub type Legend = Vec<Vec<(Id, Check)>>;

pub struct Lowered {
    pub graph: Graph,

    /// For each output that has been added.
    pub legends: Vec<Legend>,
}

/// A graph without collectives gets one report. In another, each collective waits for the reports of the checks before it.
pub fn lower_checks(graph: &Graph) -> Lowered {
    let mut new = Lowering::default();
    let mut reports = Reports::default();

    let mut latest_collectives = PerNode::<Option<Id>>::with_capacity(graph.len());
    let end_of_checks = end_of_checks(graph);
    for (id, node) in graph.iter() {
        new.graph.attribute_to(node.origin);
        let mut operands = new.operands(node);
        let mut latest_collective = node.operands.iter().filter_map(|&it| latest_collectives[it]).max();
        if node.op.is_collective() {
            for report in reports.write(&mut new.graph) {
                operands[0] = new.graph.push(Op::Barrier, &[operands[0], report]);
            }
            latest_collective = Some(id);
        }
        latest_collectives.push(latest_collective);
        new.push_node(graph, id, &operands);
        for (subject, check) in new.checks.drain(..) {
            let report = reports.unwritten.entry(latest_collective).or_default();
            report.entry((subject, check.requirement)).or_default().push((id, check));
        }
        if Some(id) == end_of_checks {
            reports.write(&mut new.graph);
        }
    }
    new.graph.outputs = [new.outputs(graph), reports.written].concat();
    Lowered { graph: new.graph, legends: reports.legends }
}

/// The node after which the last reports are written. Reading a loss needs them, so they come with it rather than at the end.
fn end_of_checks(graph: &Graph) -> Option<Id> {
    let (last_check, _) = graph.iter().rfind(|(_, node)| node.op.has_checks())?;
    let is_loss = |&id: &Id| id >= last_check && graph[id].ty.rank() == 0 && graph[id].ty.dtype.is_float();
    let (end, _) = graph.iter().next_back()?;
    Some(graph.outputs.iter().copied().filter(is_loss).min().unwrap_or(end))
}

/// Equal checks share a status, as those of an ensemble's members on one batch do.
type Report = IndexMap<(Subject, Requirement), Vec<(Id, Check)>>;

#[derive(Default)]
struct Reports {
    /// By the latest collective that their checks depend on. Another thread can so have a value, with its checks, while the
    /// step waits at a later one.
    unwritten: IndexMap<Option<Id>, Report>,
    written: Vec<Id>,
    legends: Vec<Legend>,
}

impl Reports {
    /// Computes all that are unwritten, and gives those.
    fn write(&mut self, graph: &mut Graph) -> Vec<Id> {
        let first = self.written.len();
        for (_, report) in self.unwritten.drain(..) {
            let mut parts = Vec::new();
            for &(subject, requirement) in report.keys() {
                let status = status(graph, subject, requirement);
                parts.push(graph.push(Op::Reshape([1][..].into()), &[status]));
            }
            self.written.push(if let [only] = parts[..] { only } else { graph.push(Op::Concat(0), &parts) });
            self.legends.push(report.into_values().collect());
        }
        self.written[first..].to_vec()
    }
}

/// For a program that another runtime will run, which has no way to report. If a check fails, each of its first `count` results is NaN, or the least
/// value of a signed dtype, or the greatest of another.
pub fn spoil_results_of_bad_data(graph: &Graph, count: usize) -> Graph {
    let Lowered { graph: mut new, .. } = lower_checks(graph);
    for report in new.outputs.split_off(graph.outputs.len()) {
        let worst = new.push(Op::Reduce(Reduction::Max, Axes::all(1)), &[report]);
        let has_passed = has_passed(&mut new, worst);
        for position in 0..count {
            let result = new.outputs[position];
            let ty = new[result].ty.clone();
            let spoilt = match ty.dtype.bounds() {
                _ if ty.dtype.is_float() => Number::Float(f64::NAN),
                (least, _) if ty.dtype.is_signed() => least,
                (_, greatest) => greatest,
            };
            let is_kept =
                new.push(Op::Broadcast { axes: Axes::default(), shape: ty.shape.clone() }, &[has_passed]);
            let spoilt = new.push(Op::constant(spoilt, ty), &[]);
            new.outputs[position] = new.push(Op::Select, &[is_kept, result, spoilt]);
        }
    }
    new
}

/// The graph as it is for good data.
pub fn without_checks(graph: &Graph) -> Graph {
    graph.map_nodes(|new, id, renamed| {
        let mut node = graph[id].clone();
        match &node.op {
            Op::Check(_) => return renamed[node.operands[0]],
            op if op.has_checks() => node.op = op.map_functions(|it| it.with_body(without_checks(&it.body))),
            _ => {}
        }
        new.push_renamed(&node, renamed)
    })
}
