//! Recorded calls and the values between them, as plain numbers. No macro is expanded, so it costs little more than recording did.

use std::ops::Range;

use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::churn::Name;
use crate::ir::Origin;
use crate::ir::{Check, Digest, Fingerprint, Graph, Id, Op};
use crate::trace::{Handle, Kind};
use crate::types::{Axes, Site, Type};

/// One op, on operands of certain types, at one line of the user's program.
pub struct Statement {
    pub op: Op,
    pub site: Site,
    pub name: Name,
    /// Covers all of those.
    pub key: Fingerprint,
    /// By their numbers.
    result_types: Vec<usize>,
}

/// One run of a statement.
pub struct Call {
    pub statement: usize,
    operands: Range<usize>,
    /// The numbers of its values.
    pub results: Range<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Operand {
    pub value: usize,
    /// Whether a gradient flows back along it.
    pub is_watched: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Call(usize),
    /// Its handle has it, or can compute it.
    Outside,
    /// A run-time scalar with no axes, and its bits.
    Number(u64),
}

pub struct Value {
    /// Its number among the types.
    pub ty: usize,
    pub source: Source,
    pub is_watched: bool,
    /// Of the recorded array, if there is one.
    pub handle: Option<Handle>,
}

#[derive(Default)]
pub struct Dataflow {
    pub(super) statements: IndexMap<(Fingerprint, usize), Statement, FxBuildHasher>,
    /// In recorded order.
    pub(super) calls: Vec<Call>,
    pub(super) values: Vec<Value>,
    /// Each call that stands for the ops of its body, with their numbers.
    pub(super) opened: Vec<(Name, Range<usize>)>,
    operands: Vec<Operand>,
    types: IndexMap<Fingerprint, Type, FxBuildHasher>,
    /// The pending arrays that something else holds, each with its value.
    pub(super) wanted: Vec<(Handle, usize)>,
}

impl Dataflow {
    /// With room for the work of a tape that has this many arrays.
    pub(super) fn with_capacity(values: usize) -> Dataflow {
        let mut flow = Dataflow::default();
        flow.values.reserve(2 * values);
        flow.calls.reserve(values);
        flow.operands.reserve(2 * values);
        flow
    }

    pub(super) fn statement(&self, call: usize) -> &Statement {
        &self.statements[self.calls[call].statement]
    }

    pub(super) fn operands(&self, call: usize) -> &[Operand] {
        &self.operands[self.calls[call].operands.clone()]
    }

    pub(super) fn ty(&self, value: usize) -> &Type {
        &self.types[self.values[value].ty]
    }

    pub(super) fn maker(&self, value: usize) -> Option<usize> {
        if let Source::Call(call) = self.values[value].source { Some(call) } else { None }
    }

    pub fn handle(&self, value: usize) -> Option<&Handle> {
        self.values[value].handle.as_ref()
    }

    /// Whether it is a number or an array that the user made of data, and gets no gradient.
    pub(super) fn is_data(&self, value: usize) -> bool {
        let Value { source, is_watched, handle, .. } = &self.values[value];
        let is_input = || handle.as_ref().is_some_and(|it| matches!(it.kind().op, Op::Input(..)));
        matches!(source, Source::Number(_)) || (*source == Source::Outside && !is_watched && is_input())
    }

    /// Those of the calls as they were recorded.
    pub(super) fn names(&self) -> Vec<Name> {
        let mut names = Vec::from_iter(self.calls.iter().map(|call| self.statements[call.statement].name));
        for (name, calls) in self.opened.iter().rev() {
            names.splice(calls.clone(), [*name]);
        }
        names
    }

    /// Covers the wiring, and what `name` gives for each call.
    pub(super) fn key(&self, name: fn(&Statement) -> u64) -> Fingerprint {
        let mut digest = Digest::default();
        self.calls.iter().for_each(|call| digest.add(name(&self.statements[call.statement])));
        self.operands.iter().for_each(|operand| digest.add(operand.value as u32));
        digest.fingerprint()
    }

    fn type_number(&mut self, key: Fingerprint, ty: &Type) -> usize {
        let entry = self.types.entry(key);
        let number = entry.index();
        entry.or_insert_with(|| ty.clone());
        number
    }

    fn push_value(&mut self, ty: usize, source: Source) -> usize {
        self.values.push(Value { ty, source, is_watched: false, handle: None });
        self.values.len() - 1
    }

    pub(super) fn push_outside(&mut self, handle: Handle) -> usize {
        let ty = self.type_number(handle.kind().type_key, &handle.kind().ty);
        let value = self.push_value(ty, Source::Outside);
        self.values[value].handle = Some(handle);
        value
    }

    /// The array of a scalar's node.
    pub(super) fn push_scalar(&mut self, kind: &Kind, bits: u64, site: Site) -> usize {
        let ty = Type::scalar(kind.ty.dtype);
        let ty = self.type_number(Fingerprint::of(&ty), &ty);
        let number = self.push_value(ty, Source::Number(bits));
        if kind.ty.rank() == 0 {
            return number;
        }
        let describe = || {
            (
                Op::Broadcast { axes: Axes::default(), shape: kind.ty.shape.clone() },
                vec![kind.ty.clone()],
                None,
            )
        };
        self.push_op(kind.key, site, describe, [Operand { value: number, is_watched: false }]).start
    }

    /// Gives its results.
    pub(super) fn push_call(
        &mut self,
        kind: &Kind,
        site: Site,
        operands: impl IntoIterator<Item = Operand>,
    ) -> Range<usize> {
        let describe = || {
            let types = Vec::from_iter(kind.results.iter().map(|result| result.ty.clone()));
            (kind.op.clone(), if kind.has_parts() { types } else { vec![kind.ty.clone()] }, kind.weights)
        };
        self.push_op(kind.key, site, describe, operands)
    }

    /// `key` covers the op and its operands' types. For a new statement, `describe` gives the op, its results' types and its layer's weights.
    pub(super) fn push_op(
        &mut self,
        key: Fingerprint,
        site: Site,
        describe: impl FnOnce() -> (Op, Vec<Type>, Option<Fingerprint>),
        operands: impl IntoIterator<Item = Operand>,
    ) -> Range<usize> {
        let identity = (key, std::ptr::from_ref(site).addr());
        let statement = self.statements.get_index_of(&identity).unwrap_or_else(|| {
            let (op, types, weights) = describe();
            let name = Name::new(&op, key, weights, site);
            // It will be inside a function, where no node knows its line.
            let op = if let Op::Check(check) = op {
                Op::Check(Check { site: check.site.or(Some(site)), ..check })
            } else {
                op
            };
            let result_types = types.iter().map(|ty| self.type_number(Fingerprint::of(ty), ty)).collect();
            let statement = Statement { op, site, name, key: Fingerprint::of(&identity), result_types };
            self.statements.insert_full(identity, statement).0
        });
        let first_operand = self.operands.len();
        self.operands.extend(operands);
        let source = Source::Call(self.calls.len());
        let first = self.values.len();
        let types = self.statements[statement].result_types.iter();
        self.values.extend(types.map(|&ty| Value { ty, source, is_watched: false, handle: None }));
        let results = first..self.values.len();
        self.calls.push(Call {
            statement,
            operands: first_operand..self.operands.len(),
            results: results.clone(),
        });
        results
    }

    /// Gives the calls that the wanted values or the `seed` need. From here on, only an operand that gets a gradient is watched.
    pub(super) fn prune(&mut self, seed: Option<usize>) -> Vec<usize> {
        let mut is_needed = vec![false; self.values.len()];
        let mut has_gradient = is_needed.clone();
        for value in self.wanted.iter().map(|&(_, value)| value).chain(seed) {
            is_needed[value] = true;
            has_gradient[value] = seed == Some(value);
        }
        let mut needed = Vec::new();
        for (number, Call { operands, results, .. }) in self.calls.iter().enumerate().rev() {
            if !is_needed[results.clone()].contains(&true) {
                continue;
            }
            needed.push(number);
            let passes_gradient = has_gradient[results.clone()].contains(&true);
            for operand in &mut self.operands[operands.clone()] {
                operand.is_watched &= passes_gradient;
                is_needed[operand.value] = true;
                has_gradient[operand.value] |= operand.is_watched;
            }
        }
        needed.reverse();
        needed
    }

    /// Some calls, in order, as a graph of `inputs`. `push` adds one call's op, and gives its results. It is given the operands up to the
    /// first that the graph lacks.
    pub(super) fn graph(
        &self,
        calls: &[usize],
        inputs: impl Iterator<Item = (Operand, Type)>,
        outputs: &[Operand],
        push: impl Fn(&mut Graph, usize, &[Id]) -> Vec<Id>,
    ) -> Graph {
        let mut graph = Graph::default();
        let inputs = FxHashMap::from_iter(inputs.map(|(operand, ty)| (operand, graph.push_input(ty))));
        let mut results = FxHashMap::<usize, Id>::default();
        let read = |graph: &mut Graph, results: &FxHashMap<usize, Id>, operand: &Operand| match results
            .get(&operand.value)
        {
            None => inputs[operand],
            Some(&id) if operand.is_watched || !graph[id].ty.dtype.is_float() => id,
            Some(&id) => graph.push(Op::StopGradient, &[id]),
        };
        for &call in calls {
            graph.attribute_to(Some(Origin::at(self.statement(call).site)));
            let is_given = |it: &&Operand| results.contains_key(&it.value) || inputs.contains_key(it);
            let given = self.operands(call).iter().take_while(is_given);
            let operands = Vec::from_iter(given.map(|it| read(&mut graph, &results, it)));
            results.extend(self.calls[call].results.clone().zip(push(&mut graph, call, &operands)));
        }
        graph.outputs = outputs.iter().map(|output| read(&mut graph, &results, output)).collect();
        graph
    }
}

impl Drop for Dataflow {
    fn drop(&mut self) {
        Handle::drop_all(self.values.drain(..).filter_map(|value| value.handle).collect());
    }
}
