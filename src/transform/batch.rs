//! Turns a graph for one row into one for a batch of rows. What depends on no batched input stays as it is.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::batch_ops::{Batcher, Value};
use super::sum_rows::sum_rows;
use crate::ir::{
    Attributes, Binary, Fingerprint, Function, Graph, Id, Indexing, Op, PerNode, Reduction, Scan, Unary,
};
use crate::target::Routine;
use crate::types::{Axes, DType, Type};

type Outcome<T> = Result<T, String>;

/// The inputs that `is_batched` marks get a first axis of `size`. Also says which outputs have one. It fails only at a limit.
pub fn batch(graph: &Graph, size: usize, is_batched: &[bool]) -> Outcome<(Graph, Vec<bool>)> {
    let outermost = Batcher { graph: Graph::default(), size, bodies: Default::default() };
    outermost.build(graph, is_batched, &[], |batcher, inputs| batcher.push_graph(graph, inputs))
}

fn flags(values: &[Value]) -> Vec<bool> {
    values.iter().map(|value| value.is_batched).collect()
}

/// A kernel that claims the old name knows nothing of the new axis, unless it is a routine's or the function broadcasts.
fn batched_name(Function { name, .. }: &Function) -> String {
    let stays = name == Function::UNKNOWN_GRADIENT || Routine::named(name).is_some();
    if stays { name.clone() } else { format!("{name}_batched") }
}

fn broadcasts(function: &Function) -> bool {
    function.attributes.has_flag(Attributes::BROADCASTS) && !function.has_own_gradient()
}

impl Batcher {
    /// A graph with the inputs of `like`, batched. The first of its outputs are batched too if `forced` marks them.
    fn build(
        &self,
        like: &Graph,
        is_batched: &[bool],
        forced: &[bool],
        body: impl FnOnce(&mut Batcher, &[Value]) -> Outcome<Vec<Value>>,
    ) -> Outcome<(Graph, Vec<bool>)> {
        let size = self.size;
        let mut batcher = Batcher { graph: Graph::default(), size, bodies: self.bodies.clone() };
        let input = |(number, (&id, &is_batched)): (usize, (&Id, &bool))| {
            let ty = if is_batched { like[id].ty.stacked(size) } else { like[id].ty.clone() };
            Ok(Value { id: batcher.graph.try_push(Op::Input(number, ty), &[])?, is_batched })
        };
        let inputs =
            like.inputs().iter().zip(is_batched).enumerate().map(input).collect::<Outcome<Vec<_>>>()?;
        let outputs = body(&mut batcher, &inputs)?;
        let outputs = batcher.forced(&outputs, forced)?;
        batcher.graph.outputs = outputs.iter().map(|output| output.id).collect();
        Ok((batcher.graph, flags(&outputs)))
    }

    fn push_graph(&mut self, graph: &Graph, arguments: &[Value]) -> Outcome<Vec<Value>> {
        let (mut values, mut tuples) =
            (PerNode::<Option<Value>>::new(), FxHashMap::<Id, Vec<Value>>::default());
        for (id, node) in graph.iter() {
            let x: Vec<Value> = node.operands.iter().filter_map(|&operand| values[operand]).collect();
            self.graph.attribute_to(node.origin);
            values.push(match &node.op {
                Op::Input(number, _) => Some(arguments[*number]),
                Op::Result(number, _) => Some(tuples[&node.operands[0]][*number]),
                op if op.is_tuple() => {
                    tuples.insert(id, self.tuple(op, &x)?);
                    None
                }
                op => Some(self.array(op, &x, &node.ty)?),
            });
        }
        Ok(graph.outputs.iter().filter_map(|&output| values[output]).collect())
    }

    fn array(&mut self, op: &Op, x: &[Value], row: &Type) -> Outcome<Value> {
        // A barrier only waits for its second operand.
        let read = if *op == Op::Barrier { &x[..1] } else { x };
        if !flags(read).contains(&true) {
            return Ok(self.push_as_is(op.clone(), x, &[])[0]);
        }
        let ty = row.stacked(self.size);
        ty.check_limits().and(self.check_limits(x))?;
        let id = match op {
            _ if ty.elements() == 0 && !op.is_collective() => self.empty(op, x, ty),
            Op::Call(function) if broadcasts(function) => self.broadcasting_call(function, x)?[0].id,
            Op::Call(function) if function.custom_kernel().is_some() => self.custom_call(function, x)?[0].id,
            Op::Call(function) => {
                let x = self.forced(x, &vec![Routine::named(&function.name).is_some(); x.len()])?;
                self.push_as_is(Op::Call(self.callee(function, &flags(&x))?), &x, &[])[0].id
            }
            _ => self.primitive(op, x, &ty),
        };
        Ok(Value { id, is_batched: true })
    }

    /// The rules need not handle an empty result. It still depends on its float operands, whose gradients are then zero.
    fn empty(&mut self, op: &Op, x: &[Value], ty: Type) -> Id {
        let graph = &mut self.graph;
        let mut empty = graph.push(Op::Constant(0, ty.clone()), &[]);
        for &Value { id, .. } in x.iter().filter(|_| ty.dtype.is_float() && *op != Op::StopGradient) {
            if graph[id].ty.dtype.is_float() {
                let sum = graph.push(Op::Reduce(Reduction::Sum, Axes::all(graph[id].ty.rank())), &[id]);
                let sum = graph.push(Op::Convert(ty.dtype), &[sum]);
                let term =
                    graph.push(Op::Broadcast { axes: Axes::default(), shape: ty.shape.clone() }, &[sum]);
                empty = graph.push(Op::Binary(Binary::Add), &[empty, term]);
            }
        }
        empty
    }

    /// Whether each value could be batched.
    fn check_limits(&self, values: &[Value]) -> Outcome<()> {
        let mut shared = values.iter().filter(|value| !value.is_batched);
        shared.try_for_each(|value| self.graph[value.id].ty.stacked(self.size).check_limits())
    }

    /// `is_batched` is for the first results.
    fn push_as_is(&mut self, op: Op, x: &[Value], is_batched: &[bool]) -> Vec<Value> {
        let results = self.graph.push_results(op, &Vec::from_iter(x.iter().map(|x| x.id)));
        let value = |(number, id)| Value { id, is_batched: is_batched.get(number) == Some(&true) };
        results.into_iter().enumerate().map(value).collect()
    }

    fn forced(&mut self, values: &[Value], forced: &[bool]) -> Outcome<Vec<Value>> {
        let mut values = values.to_vec();
        for (value, _) in values.iter_mut().zip(forced).filter(|(_, is_forced)| **is_forced) {
            self.check_limits(&[*value])?;
            *value = Value { id: self.batched(*value), is_batched: true };
        }
        Ok(values)
    }

    fn body(&self, function: &Function, is_batched: &[bool], forced: &[bool]) -> Outcome<(Graph, Vec<bool>)> {
        let key = Fingerprint::of(&(function, is_batched, forced));
        if let Some(known) = self.bodies.borrow().get(&key) {
            return Ok(known.clone());
        }
        let body = &function.body;
        let built = self.build(body, is_batched, forced, |new, inputs| new.push_graph(body, inputs))?;
        Ok(self.bodies.borrow_mut().entry(key).or_insert(built).clone())
    }

    /// The gradient of an operand that the rows share is the sum of theirs.
    fn callee(&self, function: &Function, is_batched: &[bool]) -> Outcome<Arc<Function>> {
        let gradient = function.gradient.as_ref().map(|gradient| {
            let all = vec![true; gradient.body.outputs.len()];
            let (mut body, _) = self.body(gradient, &[&[true; 2], is_batched].concat(), &all)?;
            for side in (0..all.len()).filter(|&side| !is_batched[side]) {
                body = sum_rows(&body, side);
            }
            Function::new(&gradient.name, body, None)
        });
        let (body, _) = self.body(function, is_batched, &[true])?;
        Function::new(&batched_name(function), body, gradient.transpose()?)
    }

    /// The call stays one of the same name, and of the same kernel.
    fn broadcasting_call(&mut self, function: &Function, x: &[Value]) -> Outcome<Vec<Value>> {
        let all = vec![true; function.body.outputs.len()];
        let (batched, _) = self.body(function, &flags(x), &all)?;
        let mut operands = x.to_vec();
        let mut body = Graph::default();
        let mut arguments = Vec::new();
        for operand in &mut operands {
            let ty = self.graph[operand.id].ty.clone();
            if operand.is_batched {
                arguments.push(body.push_input(ty));
                continue;
            }
            operand.id = self.graph.try_push(Op::Reshape(ty.stacked(1).shape), &[operand.id])?;
            let input = body.push_input(ty.stacked(1));
            arguments.push(body.push(Op::Reshape(ty.shape), &[input]));
        }
        body.outputs = body.push_graph(&batched, |_, op| match op {
            Op::Input(number, _) => Some(arguments[*number]),
            _ => None,
        });
        Ok(self.push_as_is(Op::Call(function.with_body(body)), &operands, &all))
    }

    /// A user's kernel takes the batch as more rows if it can, and otherwise runs once for each.
    fn custom_call(&mut self, function: &Arc<Function>, x: &[Value]) -> Outcome<Vec<Value>> {
        let all = vec![true; function.body.outputs.len()];
        if let Some([with_rows, _]) = function.rows()
            && !flags(&x[with_rows..]).contains(&true)
        {
            let x = self.forced(x, &vec![true; with_rows])?;
            let (body, _) = self.body(function, &flags(&x), &all)?;
            return Ok(self.push_as_is(Op::Call(function.with_body(body)), &x, &all));
        }
        // A scan takes its stacks first.
        let mut sides = Vec::from_iter(0..x.len());
        sides.sort_by_key(|&side| !x[side].is_batched);
        let types = function.body.parameter_types();
        let mut body = Graph::default();
        let mut arguments = vec![None; x.len()];
        for &side in &sides {
            arguments[side] = Some(body.push_input(types[side].clone()));
        }
        body.outputs =
            body.push_results(Op::Call(function.clone()), &Vec::from_iter(arguments.into_iter().flatten()));
        body.output_types().iter().try_for_each(|row| row.stacked(self.size).check_limits())?;
        let stacks = x.iter().filter(|x| x.is_batched).count();
        let scan = Scan { length: self.size, carries: 0, stacks, reverse: false };
        let operands = Vec::from_iter(sides.iter().map(|&side| x[side]));
        Ok(self.push_as_is(Op::Scan(Function::new("rows", body, None)?, scan), &operands, &all))
    }

    fn tuple(&mut self, op: &Op, x: &[Value]) -> Outcome<Vec<Value>> {
        match op {
            _ if !flags(x).contains(&true) => Ok(self.push_as_is(op.clone(), x, &[])),
            Op::Call(function) if broadcasts(function) => self.broadcasting_call(function, x),
            Op::Call(function) if function.custom_kernel().is_some() => self.custom_call(function, x),
            Op::Scan(body, scan) => self.scan(body, *scan, x),
            Op::While(functions) => self.repeat(functions, x),
            Op::Cond(branches) if x[0].is_batched => self.both_branches(branches, x[0].id, &x[1..]),
            Op::Cond(branches) => {
                let [first, second] = branches.each_ref().map(|it| self.body(it, &flags(&x[1..]), &[]));
                let either: Vec<bool> = first?.1.iter().zip(second?.1).map(|(a, b)| a | b).collect();
                let [first, second] = branches
                    .each_ref()
                    .map(|it| self.body(it, &flags(&x[1..]), &either).map(|new| it.with_body(new.0)));
                Ok(self.push_as_is(Op::Cond([first?, second?]), x, &either))
            }
            _ => {
                let function = &op.functions()[0];
                let (body, is_batched) = self.body(function, &flags(x), &[])?;
                Ok(self.push_as_is(
                    Op::Call(Function::new(&batched_name(function), body, None)?),
                    x,
                    &is_batched,
                ))
            }
        }
    }

    /// Batches each carry that ever depends on a batched operand. Gives the operands, the body and its batched outputs.
    fn settle(
        &mut self,
        body: &Function,
        carries: usize,
        x: &[Value],
    ) -> Outcome<(Vec<Value>, Graph, Vec<bool>)> {
        let mut inputs = flags(x);
        loop {
            let (graph, outputs) = self.body(body, &inputs, &inputs[..carries])?;
            if outputs[..carries] == inputs[..carries] {
                return Ok((self.forced(x, &inputs)?, graph, outputs));
            }
            inputs[..carries].copy_from_slice(&outputs[..carries]);
        }
    }

    /// A stack keeps the scan's axis first, so its batch comes second.
    fn scan(&mut self, body: &Function, scan: Scan, x: &[Value]) -> Outcome<Vec<Value>> {
        let (mut x, graph, is_batched) = self.settle(body, scan.carries, x)?;
        graph.output_types()[scan.carries..]
            .iter()
            .try_for_each(|row| row.stacked(scan.length).check_limits())?;
        self.swap_first_axes(&mut x[scan.carries..][..scan.stacks]);
        let mut results = self.push_as_is(Op::Scan(body.with_body(graph), scan), &x, &is_batched);
        self.swap_first_axes(&mut results[scan.carries..]);
        Ok(results)
    }

    fn swap_first_axes(&mut self, stacks: &mut [Value]) {
        stacks
            .iter_mut()
            .filter(|stack| stack.is_batched)
            .for_each(|stack| stack.id = self.moved(stack.id, 0, 1));
    }

    /// If rows may end at different times, the loop goes on until all have, and leaves alone those that have.
    fn repeat(&mut self, [condition, body]: &[Arc<Function>; 2], x: &[Value]) -> Outcome<Vec<Value>> {
        let carries = body.body.outputs.len();
        let (x, next, is_batched) = self.settle(body, carries, x)?;
        let (continues, differs) = self.body(condition, &flags(&x), &[])?;
        if !differs[0] {
            return Ok(self.push_as_is(
                Op::While([condition.with_body(continues), body.with_body(next)]),
                &x,
                &is_batched,
            ));
        }
        let all = vec![true; carries];
        let x = self.forced(&x, &all)?;
        let (mut any, _) = self.body(condition, &flags(&x), &[])?;
        any.outputs = vec![any.push(Op::Reduce(Reduction::Max, Axes::all(1)), &[any.outputs[0]])];
        let (next, _) = self.build(&body.body, &flags(&x), &[], |new, state| {
            let continues = new.push_graph(&condition.body, state)?[0];
            let arguments =
                if can_go_wrong(body) { new.without_idle_rows(continues.id, state) } else { state.to_vec() };
            let next = new.push_graph(&body.body, &arguments)?;
            Ok(next
                .into_iter()
                .zip(state)
                .map(|(next, &last)| new.select_rows(continues.id, next, last))
                .collect())
        })?;
        Ok(self.push_as_is(Op::While([condition.with_body(any), body.with_body(next)]), &x, &all))
    }

    /// Each row takes the results of its own branch.
    fn both_branches(
        &mut self,
        branches: &[Arc<Function>; 2],
        is_first: Id,
        x: &[Value],
    ) -> Outcome<Vec<Value>> {
        self.check_limits(x)?;
        let is_second = self.graph.push(Op::Unary(Unary::Not), &[is_first]);
        let first = self.branch(&branches[0], is_first, x)?;
        let second = self.branch(&branches[1], is_second, x)?;
        Ok(first.into_iter().zip(second).map(|(a, b)| self.select_rows(is_first, a, b)).collect())
    }

    /// Only the results of the rows that `is_active` marks mean anything.
    fn branch(&mut self, branch: &Function, is_active: Id, x: &[Value]) -> Outcome<Vec<Value>> {
        if !can_go_wrong(branch) {
            let arguments = self.without_idle_gradients(is_active, x);
            let results = self.push_graph(&branch.body, &arguments)?;
            return self.check_limits(&results).map(|()| results);
        }
        let arguments = self.without_idle_rows(is_active, x);
        let arguments = self.without_idle_gradients(is_active, &arguments);
        let all = vec![true; branch.body.outputs.len()];
        let (taken, _) = self.body(branch, &flags(&arguments), &all)?;
        let skipped = taken.giving_zeros();
        let any = self.graph.push(Op::Reduce(Reduction::Max, Axes::all(1)), &[is_active]);
        let operands = [&[Value { id: any, is_batched: false }], &arguments[..]].concat();
        Ok(self.push_as_is(Op::Cond([branch.with_body(taken), branch.with_body(skipped)]), &operands, &all))
    }

    /// No gradient comes back from the rows that are not active, where it might be NaN.
    fn without_idle_gradients(&mut self, is_active: Id, values: &[Value]) -> Vec<Value> {
        let guarded = |&x: &Value| {
            if !self.graph[x.id].ty.dtype.is_float() {
                return x;
            }
            let stopped = Value { id: self.graph.push(Op::StopGradient, &[x.id]), ..x };
            self.select_rows(is_active, x, stopped)
        };
        values.iter().map(guarded).collect()
    }

    /// Each row that is not active becomes a copy of one that is. It then fails a check, or loops for ever, only if that one does.
    fn without_idle_rows(&mut self, is_active: Id, values: &[Value]) -> Vec<Value> {
        let (graph, ty) = (&mut self.graph, Type::new(DType::I64, &[self.size]));
        let rows = graph.push(Op::Iota(0, ty.clone()), &[]);
        let zeros = graph.push(Op::Constant(0, ty.clone()), &[]);
        let active_rows = graph.push(Op::Select, &[is_active, rows, zeros]);
        let last_active = graph.push(Op::Reduce(Reduction::Max, Axes::all(1)), &[active_rows]);
        let stand_ins = graph.push(Op::Broadcast { axes: Axes::default(), shape: ty.shape }, &[last_active]);
        let sources = graph.push(Op::Select, &[is_active, rows, stand_ins]);
        let replaced = |&x: &Value| match x.is_batched {
            true => {
                Value { id: graph.push(Op::Gather(Indexing { axis: 0, batch: 0 }), &[x.id, sources]), ..x }
            }
            false => x,
        };
        values.iter().map(replaced).collect()
    }
}

/// Whether running it for a row that should not could do more than waste time.
fn can_go_wrong(function: &Function) -> bool {
    function.body.iter().any(|(_, node)| node.op.has_checks() || node.op.may_never_end())
}
