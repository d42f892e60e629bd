//! Turns checks into primitives, since no device can raise an error.
//!
//! Each check becomes one `f64`, its *status*: `-inf` if all is well, and otherwise an element that is bad. So statuses combine
//! by their maximum, over an array, a loop's iterations or a mesh. A graph gives its statuses as a vector, its *report*, after
//! its own outputs. No later pass needs to know of checks.

use std::sync::Arc;

use indexmap::IndexMap;
use smallvec::{SmallVec, smallvec};

use crate::ir::{Binary, Check, Comparison, Function, Graph, Id, Node, Op, PerNode, Reduction, Requirement};
use crate::types::{Axes, DType, Number, Type};

const PASSED: f64 = f64::NEG_INFINITY;

/// The bad element that a status holds, if any. NaN and the infinities have each moved inwards by one place, to leave room for
/// `PASSED`, and so that no maximum can lose them.
pub fn bad_element(status: f64) -> Option<f64> {
    match status {
        PASSED => None,
        f64::MIN => Some(f64::NEG_INFINITY),
        f64::MAX => Some(f64::INFINITY),
        f64::INFINITY => Some(f64::NAN),
        element => Some(element),
    }
}

/// For each element of a report, the checks that it is the status of. Each has the node of the old graph that is or holds it.
pub type Legend = Vec<Vec<(Id, Check)>>;

pub struct Lowered {
    pub graph: Graph,
    /// For each new node, the one that it came from.
    pub origins: PerNode<Id>,
    /// For each output that has been added.
    pub legends: Vec<Legend>,
}

/// A graph without collectives gets one report. In another, each collective waits for the reports of the checks before it.
pub fn lower_checks(graph: &Graph) -> Lowered {
    let mut new = Lowering::default();
    let mut reports = Reports::default();
    let mut origins = Vec::new();
    let mut latest_collectives = PerNode::<Option<Id>>::with_capacity(graph.len());
    let end_of_checks = end_of_checks(graph);
    for (id, node) in graph.iter() {
        let mut operands = new.operands(node);
        let mut latest_collective = node.operands.iter().filter_map(|&it| latest_collectives[it]).max();
        if node.op.is_collective() {
            for report in reports.write(&mut new.graph) {
                operands[0] = new.graph.push(Op::Barrier, &[operands[0], report]);
            }
            latest_collective = Some(id);
        }
        latest_collectives.push(latest_collective);
        new.push_node(node, &operands);
        for (subject, check) in new.checks.drain(..) {
            let report = reports.unwritten.entry(latest_collective).or_default();
            report.entry((subject, check.requirement)).or_default().push((id, check));
        }
        if Some(id) == end_of_checks {
            reports.write(&mut new.graph);
        }
        origins.resize(new.graph.len(), id);
    }
    new.graph.outputs = [new.outputs(graph), reports.written].concat();
    Lowered { graph: new.graph, origins: origins.into(), legends: reports.legends }
}

/// The node after which the last reports are written. Reading a loss needs them, so they come with it rather than at the end.
fn end_of_checks(graph: &Graph) -> Option<Id> {
    let (last_check, _) = graph.iter().rfind(|(_, node)| node.op.has_checks())?;
    let is_loss = |&id: &Id| id >= last_check && graph[id].ty.rank() == 0 && graph[id].ty.dtype.is_float();
    let (end, _) = graph.iter().next_back()?;
    Some(graph.outputs.iter().copied().filter(is_loss).min().unwrap_or(end))
}

/// What a check has left to be judged.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Subject {
    Elements(Id),
    /// From inside a loop or a branch.
    Status(Id),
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

fn constant(graph: &mut Graph, value: f64, shape: &[usize]) -> Id {
    graph.push(Op::constant(Number::Float(value), Type::new(DType::F64, shape)), &[])
}

fn status(graph: &mut Graph, subject: Subject, requirement: Requirement) -> Id {
    let given = match subject {
        Subject::Elements(given) => given,
        Subject::Status(status) => return status,
    };
    let Type { dtype, shape } = graph[given].ty.clone();
    let elements = graph.push(Op::Convert(DType::F64), &[given]);
    let with_constant = |graph: &mut Graph, op: Op, x: Id, value: f64| {
        let value = constant(graph, value, &shape);
        graph.push(op, &[x, value])
    };
    let mut statuses = elements;
    if dtype.is_float() {
        statuses = with_constant(graph, Op::Binary(Binary::Max), statuses, f64::MIN);
        statuses = with_constant(graph, Op::Binary(Binary::Min), statuses, f64::MAX);
        let is_nan = graph.push(Op::Compare(Comparison::Ne), &[elements, elements]);
        let infinity = constant(graph, f64::INFINITY, &shape);
        statuses = graph.push(Op::Select, &[is_nan, infinity, statuses]);
    }
    for range in requirement.ranges() {
        let is_above = with_constant(graph, Op::Compare(Comparison::Ge), elements, *range.start());
        let is_below = with_constant(graph, Op::Compare(Comparison::Le), elements, *range.end());
        let is_good = graph.push(Op::Binary(Binary::And), &[is_above, is_below]);
        let passed = constant(graph, PASSED, &shape);
        statuses = graph.push(Op::Select, &[is_good, passed, statuses]);
    }
    graph.push(Op::Reduce(Reduction::Max, Axes::all(shape.len())), &[statuses])
}

/// The earliest array that has the same elements as `id`, whatever their places.
fn source_of_elements(graph: &Graph, mut id: Id) -> Id {
    loop {
        let Node { op, operands, ty } = &graph[id];
        let has_the_same = match op {
            Op::Reshape(_) | Op::Transpose(_) | Op::StopGradient => true,
            Op::Broadcast { .. } => ty.elements() > 0,
            Op::Convert(DType::I64) => graph[operands[0]].ty.dtype.is_integer(),
            _ => false,
        };
        if !has_the_same {
            return id;
        }
        id = operands[0];
    }
}

type Arrays = SmallVec<[Id; 1]>;

/// Copies one graph without its checks.
#[derive(Default)]
struct Lowering {
    graph: Graph,
    /// What each old node has become. A tuple has several.
    arrays: PerNode<Arrays>,
    /// Those met so far.
    checks: Vec<(Subject, Check)>,
}

impl Lowering {
    fn operands(&self, node: &Node) -> Vec<Id> {
        match node.op {
            Op::Result(number, _) => vec![self.arrays[node.operands[0]][number]],
            _ => node.operands.iter().map(|&operand| self.arrays[operand][0]).collect(),
        }
    }

    fn outputs(&self, old: &Graph) -> Vec<Id> {
        old.outputs.iter().map(|&output| self.arrays[output][0]).collect()
    }

    fn push_node(&mut self, node: &Node, operands: &[Id]) {
        let arrays = match &node.op {
            Op::Result(..) => smallvec![operands[0]],
            op if !op.has_checks() => self.graph.push_results(op.clone(), operands).into(),
            Op::Check(check) => {
                self.checks.push((Subject::Elements(source_of_elements(&self.graph, operands[0])), *check));
                smallvec![operands[0]]
            }
            Op::Scan(body, scan) => {
                let (body, checks) = with_statuses(body);
                let mut results = self.graph.push_results(Op::Scan(body, *scan), operands);
                for (rows, check) in results.split_off(results.len() - checks.len()).into_iter().zip(checks) {
                    let status = self.graph.push(Op::Reduce(Reduction::Max, Axes::all(1)), &[rows]);
                    self.checks.push((Subject::Status(status), check));
                }
                results.into()
            }
            Op::While(functions) => self.push_while(functions, operands).into(),
            Op::Cond(branches) => self.push_cond(branches, operands).into(),
            call => self.push_body(&call.functions()[0].body, operands).into(),
        };
        self.arrays.push(arrays);
    }

    /// Inlines a function, and gives its results.
    fn push_body(&mut self, body: &Graph, arguments: &[Id]) -> Vec<Id> {
        let outer = std::mem::take(&mut self.arrays);
        for (_, node) in body.iter() {
            match node.op {
                Op::Input(number, _) => _ = self.arrays.push(smallvec![arguments[number]]),
                _ => self.push_node(node, &self.operands(node)),
            }
        }
        let results = self.outputs(body);
        self.arrays = outer;
        results
    }

    /// A graph that has only inputs so far.
    fn with_inputs(types: impl IntoIterator<Item = Type>) -> (Lowering, Vec<Id>) {
        let mut new = Lowering::default();
        let inputs = types.into_iter().map(|ty| new.graph.push_input(ty)).collect();
        (new, inputs)
    }

    /// Computes the status of each check met so far.
    fn take_statuses(&mut self) -> (Vec<Id>, Vec<Check>) {
        let judged =
            |(subject, check): (Subject, Check)| (status(&mut self.graph, subject, check.requirement), check);
        self.checks.drain(..).map(judged).unzip()
    }

    /// Takes the last results as the statuses of `checks`.
    fn split_statuses(&mut self, mut results: Vec<Id>, checks: Vec<Check>) -> Vec<Id> {
        let statuses = results.split_off(results.len() - checks.len());
        self.checks.extend(statuses.into_iter().map(Subject::Status).zip(checks));
        results
    }

    /// Each branch also gives the statuses of the other, as passed.
    fn push_cond(&mut self, branches: &[Arc<Function>; 2], operands: &[Id]) -> Vec<Id> {
        let [(first, first_checks), (second, second_checks)] =
            branches.each_ref().map(|it| with_statuses(it));
        let with_passed = |branch: &Function, position: usize, count: usize| {
            let mut body = branch.body.clone();
            let passed = constant(&mut body, PASSED, &[]);
            body.outputs.splice(position..position, vec![passed; count]);
            branch.with_body(body)
        };
        let first = with_passed(&first, first.body.outputs.len(), second_checks.len());
        let second = with_passed(&second, branches[1].body.outputs.len(), first_checks.len());
        let results = self.graph.push_results(Op::Cond([first, second]), operands);
        self.split_statuses(results, [first_checks, second_checks].concat())
    }

    /// The statuses become the last carries. The loop stops at the first that fails, since on bad data it might never end.
    fn push_while(&mut self, [condition, body]: &[Arc<Function>; 2], operands: &[Id]) -> Vec<Id> {
        let carries = body.body.outputs.len();
        let (condition_alone, condition_checks) = with_statuses(condition);
        let (body_alone, body_checks) = with_statuses(body);
        let checks = [condition_checks, body_checks].concat();
        let status_positions = carries..carries + checks.len();

        let mut start = operands.to_vec();
        start.splice(carries..carries, vec![constant(&mut self.graph, PASSED, &[]); checks.len()]);
        let types = Vec::from_iter(start.iter().map(|&id| self.graph[id].ty.clone()));

        let (mut continues, mut arguments) = Lowering::with_inputs(types.clone());
        let statuses = Vec::from_iter(arguments.drain(status_positions.clone()));
        let mut flag = continues.push_body(&condition_alone.body, &arguments)[0];
        let passed = constant(&mut continues.graph, PASSED, &[]);
        for status in statuses {
            let has_passed = continues.graph.push(Op::Compare(Comparison::Eq), &[status, passed]);
            flag = continues.graph.push(Op::Binary(Binary::And), &[flag, has_passed]);
        }
        continues.graph.outputs = vec![flag];

        let (mut next, mut arguments) = Lowering::with_inputs(types);
        arguments.drain(status_positions);
        let of_condition = next.push_body(&condition_alone.body, &arguments).split_off(1);
        next.graph.outputs = next.push_body(&body_alone.body, &arguments);
        next.graph.outputs.splice(carries..carries, of_condition);

        let op = Op::While([condition.with_body(continues.graph), body.with_body(next.graph)]);
        let results = self.graph.push_results(op, &start);
        let results = self.split_statuses(results, checks);
        // The body has not seen the condition's last call.
        self.push_body(&condition.body, &[&results, &operands[carries..]].concat());
        results
    }
}

/// The function with the status of each of its checks as one more result, and those checks.
fn with_statuses(function: &Function) -> (Arc<Function>, Vec<Check>) {
    let (mut new, inputs) = Lowering::with_inputs(function.body.parameter_types());
    let results = new.push_body(&function.body, &inputs);
    let (statuses, checks) = new.take_statuses();
    new.graph.outputs = [results, statuses].concat();
    (function.with_body(new.graph), checks)
}

/// For a program that another runtime will run, which has no way to report. If a check fails, every result is NaN, or the least
/// value of a signed dtype, or the greatest of another.
pub fn spoil_results_of_bad_data(graph: &Graph) -> Graph {
    let Lowered { graph: mut new, .. } = lower_checks(graph);
    for report in new.outputs.split_off(graph.outputs.len()) {
        let worst = new.push(Op::Reduce(Reduction::Max, Axes::all(1)), &[report]);
        let passed = constant(&mut new, PASSED, &[]);
        let has_passed = new.push(Op::Compare(Comparison::Eq), &[worst, passed]);
        for position in 0..new.outputs.len() {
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
