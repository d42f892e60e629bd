//! Takes the checks out of a graph, and brings their statuses out of its loops and branches.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::{SmallVec, smallvec};

use super::status::{PASSED, Subject, constant, has_passed, status};
use crate::ir::{Binary, Check, Function, Graph, Id, Node, Op, PerNode, Reduction};
use crate::types::{Axes, DType, Type};

/// The earliest array that has the same elements as `id`, whatever their places.
fn source_of_elements(graph: &Graph, mut id: Id) -> Id {
    loop {
        let Node { op, operands, ty, .. } = &graph[id];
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
pub struct Lowering {
    pub graph: Graph,
    /// Those met so far.
    pub checks: Vec<(Subject, Check)>,
    old: Progress,
}

/// What is known of the nodes of the graph that is being copied.
#[derive(Default)]
struct Progress {
    /// What each has become. A tuple has several arrays.
    arrays: PerNode<Arrays>,
    /// Those that each is or holds.
    checks: FxHashMap<Id, Vec<(Subject, Check)>>,
    /// For each that holds a `while`, the greatest status of the checks that it depends on.
    statuses_before: FxHashMap<Id, Id>,
}

impl Lowering {
    pub fn operands(&self, node: &Node) -> Vec<Id> {
        match node.op {
            Op::Result(number, _) => vec![self.old.arrays[node.operands[0]][number]],
            _ => node.operands.iter().map(|&operand| self.old.arrays[operand][0]).collect(),
        }
    }

    pub fn outputs(&self, old: &Graph) -> Vec<Id> {
        old.outputs.iter().map(|&output| self.old.arrays[output][0]).collect()
    }

    pub fn push_node(&mut self, old: &Graph, id: Id, operands: &[Id]) {
        let first_check = self.checks.len();
        let op = &old[id].op;
        let arrays = match self.skipped_after_bad_data(old, id, operands) {
            Some((branch, operands)) => self.push_op(&branch, &operands),
            None => self.push_op(op, operands),
        };
        self.old.arrays.push(arrays);
        if self.checks.len() > first_check {
            self.old.checks.insert(id, self.checks[first_check..].to_vec());
        }
    }

    /// On bad data a `while` might never end. So an op that holds one becomes a branch, taken if the checks before it pass.
    fn skipped_after_bad_data(&mut self, old: &Graph, id: Id, operands: &[Id]) -> Option<(Op, Vec<Id>)> {
        if self.old.checks.is_empty() || !old[id].op.may_never_end() {
            return None;
        }
        let before = self.status_before(old, id)?;
        self.old.statuses_before.insert(id, before);
        let (mut taken, arguments) =
            Lowering::with_inputs(operands.iter().map(|&it| self.graph[it].ty.clone()));
        taken.graph.outputs = taken.graph.push_results(old[id].op.clone(), &arguments);
        let skipped = Function::new("skipped", taken.graph.giving_zeros(), None).ok()?;
        let branch = Op::Cond([Function::new("taken", taken.graph, None).ok()?, skipped]);
        Some((branch, [&[has_passed(&mut self.graph, before)], operands].concat()))
    }

    /// The greatest status of the checks that a node's operands depend on, if there are any.
    fn status_before(&mut self, old: &Graph, id: Id) -> Option<Id> {
        let mut statuses = Vec::new();
        let mut seen = FxHashSet::default();
        let mut stack = old[id].operands.to_vec();
        while let Some(earlier) = stack.pop() {
            if !seen.insert(earlier) {
                continue;
            }
            for &(subject, check) in self.old.checks.get(&earlier).into_iter().flatten() {
                statuses.push(status(&mut self.graph, subject, check.requirement));
            }
            match self.old.statuses_before.get(&earlier) {
                Some(&status) => statuses.push(status),
                None => stack.extend(&old[earlier].operands),
            }
        }
        statuses.into_iter().reduce(|a, b| self.graph.push(Op::Binary(Binary::Max), &[a, b]))
    }

    fn push_op(&mut self, op: &Op, operands: &[Id]) -> Arrays {
        match op {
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
        }
    }

    /// Inlines a function, and gives its results.
    fn push_body(&mut self, body: &Graph, arguments: &[Id]) -> Vec<Id> {
        let outer = std::mem::take(&mut self.old);
        for (id, node) in body.iter() {
            if node.origin.is_some() {
                self.graph.attribute_to(node.origin);
            }
            match node.op {
                Op::Input(number, _) => _ = self.old.arrays.push(smallvec![arguments[number]]),
                _ => self.push_node(body, id, &self.operands(node)),
            }
        }
        let results = self.outputs(body);
        self.old = outer;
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
        for status in statuses {
            let has_passed = has_passed(&mut continues.graph, status);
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
