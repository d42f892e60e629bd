//! Loops and branches whose bodies have been padded. A scan whose length varies becomes a loop that counts to it.

use std::sync::Arc;

use indexmap::IndexSet;

use super::builder::{Builder, Extent};
use super::scalar::{Scalar, Term};
use crate::ir::{Binary, Comparison, Function, Graph, Id, Node, Op, Scan};
use crate::types::{Axes, DType, Type};

impl Builder<'_> {
    /// `bodies` may read run-time scalars, which become further operands. `length` is that of a scan.
    pub fn control_flow(
        &mut self,
        op: &Op,
        bodies: &[Graph],
        mut operands: Vec<Id>,
        length: Extent,
    ) -> Vec<Id> {
        let scalar = |(_, node): (Id, &Node)| match &node.op {
            Op::Scalar(number, ty) => Some((*number, ty.dtype)),
            _ => None,
        };
        let scalars = IndexSet::from_iter(bodies.iter().flat_map(|body| body.iter().filter_map(scalar)));
        let passed = scalars.iter().map(|&(number, dtype)| Op::Scalar(number, Type::scalar(dtype)));
        operands.extend(passed.map(|op| self.graph.push(op, &[])));
        let mut bodies = bodies.iter().map(|body| taking(body, &scalars));
        let op = match op.map_functions(|it| it.with_body(bodies.next().expect("each function has one"))) {
            Op::Scan(function, scan) if length.varies() => {
                return self.counted(
                    &function,
                    Scan { length: length.held(), ..scan },
                    &operands,
                    length.term,
                );
            }
            op => op,
        };
        self.graph.push_results(op, &operands)
    }

    /// The first `count` iterations of the scan. The loop carries its position, the scan's carries and the stacks that it fills.
    fn counted(&mut self, function: &Arc<Function>, scan: Scan, operands: &[Id], count: Term) -> Vec<Id> {
        let (number, (carries, others)) = (Type::scalar(DType::I64), operands.split_at(scan.carries));
        let mut state = [&[self.graph.push(Op::Constant(0, number.clone()), &[])], carries].concat();
        for row in &function.body.output_types()[scan.carries..] {
            state.push(self.graph.push(Op::Constant(0, row.stacked(scan.length)), &[]));
        }
        let carried = state.len();
        state.extend(others.iter().copied().chain([self.scalar(Scalar::Plain(count), number)]));

        let mut condition = Graph::default();
        let own = Vec::from_iter(state.iter().map(|&id| condition.push_input(self.ty(id))));
        let (mut next, [done, count]) = (condition.clone(), [own[0], own[own.len() - 1]]);
        condition.outputs = vec![condition.push(Op::Compare(Comparison::Lt), &[done, count])];

        let one = next.push(Op::Constant(1, next[done].ty.clone()), &[]);
        let after = next.push(Op::Binary(Binary::Add), &[done, one]);
        let index = if scan.reverse { next.push(Op::Binary(Binary::Sub), &[count, after]) } else { done };
        let results = next.push_graph(&function.body, |next, op| {
            let Op::Input(side, ty) = op else { return None };
            let operand = own[if *side < scan.carries { 1 + side } else { carried + side - scan.carries }];
            if !scan.is_stacked(*side) {
                return Some(operand);
            }
            let row = next.push(Op::DynamicSlice { axis: 0, len: 1 }, &[operand, index]);
            Some(next.push(Op::Reshape(ty.shape.clone()), &[row]))
        });
        next.outputs = [&[after], &results[..scan.carries]].concat();
        for (&row, &stack) in results.iter().zip(&own[1..]).skip(scan.carries) {
            let row = next.push(Op::Reshape(next[row].ty.stacked(1).shape), &[row]);
            let stack = next.push(Op::DynamicUpdate(0), &[stack, row, index]);
            next.outputs.push(stack);
        }
        let functions = [condition, next].map(|body| function.with_body(body));
        self.graph.push_results(Op::While(functions), &state).split_off(1)
    }
}

/// `body` with these run-time scalars as further inputs.
fn taking(body: &Graph, scalars: &IndexSet<(usize, DType)>) -> Graph {
    let mut new = Graph::default();
    let types = body.types_of(body.inputs()).into_iter().cloned();
    let types = types.chain(scalars.iter().map(|&(_, dtype)| Type::scalar(dtype)));
    let inputs = Vec::from_iter(types.map(|ty| new.push_input(ty)));
    new.outputs = new.push_graph(body, |new, op| match op {
        Op::Input(number, _) => Some(inputs[*number]),
        Op::Scalar(number, ty) => {
            let input = inputs[body.inputs().len() + scalars.get_index_of(&(*number, ty.dtype))?];
            Some(new.push(Op::Broadcast { axes: Axes::default(), shape: ty.shape.clone() }, &[input]))
        }
        _ => None,
    });
    new
}
