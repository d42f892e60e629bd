//! Runs a graph op by op, into its calls and round its loops, and notes each op that makes a NaN or an infinity.

use std::sync::Arc;

use smallvec::SmallVec;

use super::blame::{self, Blame, Kind, Value, blames_in, is_finite};
use super::report::{Fault, Iteration};
use super::suspicion::Suspicion;
use crate::interpret;
use crate::ir::{Function, Graph, Node, Op, Origin, PerNode, Scan};
use crate::runtime::Runtime;
use crate::target::{Target, cost};
use crate::types::{DType, Literal, Number, Result, Type};

/// The interpreter takes about a thousand times as long as a CPU's kernel. Past this estimate of the kernel's time, a compile is quicker.
const MAX_INTERPRETED_NS: u64 = 50_000;

pub struct Replay<'a> {
    runtime: &'a Runtime,
    device: usize,
    step: &'a Suspicion<'a>,
    collectives: usize,
    /// The loops that it is in, outermost first.
    iterations: Vec<Iteration>,
    /// In the order in which they were met.
    pub faults: Vec<Fault>,
}

/// What the user knows a node by.
#[derive(Clone, Copy, Default)]
struct Caller<'a> {
    origin: Option<Origin>,
    /// The outermost composite that it is in.
    composite: Option<&'a str>,
}

impl<'a> Replay<'a> {
    pub fn new(runtime: &'a Runtime, device: usize, step: &'a Suspicion) -> Replay<'a> {
        Replay { runtime, device, step, collectives: 0, iterations: Vec::new(), faults: Vec::new() }
    }

    pub fn step(&mut self, graph: &Graph) -> Result<Vec<Value>> {
        self.graph(graph, None, Caller::default())
    }

    /// Only the step itself has no `arguments`.
    fn graph(&mut self, graph: &Graph, arguments: Option<&[Value]>, caller: Caller) -> Result<Vec<Value>> {
        let mut readers = graph.reader_counts();
        let mut values = PerNode::<SmallVec<[Value; 1]>>::with_capacity(graph.len());
        for (_, node) in graph.iter() {
            let caller =
                if node.origin.is_some() { Caller { origin: node.origin, composite: None } } else { caller };
            let results = match (&node.op, arguments) {
                (Op::Input(number, _), Some(arguments)) => vec![arguments[*number].clone()],
                (Op::Result(number, _), _) => vec![values[node.operands[0]][*number].clone()],
                _ => {
                    let operands =
                        Vec::from_iter(node.operands.iter().map(|&operand| values[operand][0].clone()));
                    self.node(node, &operands, caller)?
                }
            };
            values.push(results.into());
            for &operand in &node.operands {
                readers[operand] -= 1;
                if readers[operand] == 0 {
                    values[operand].clear();
                }
            }
        }
        Ok(graph.outputs.iter().map(|&output| values[output][0].clone()).collect())
    }

    fn node(&mut self, node: &Node, x: &[Value], caller: Caller) -> Result<Vec<Value>> {
        let ty = &node.ty;
        let scalars = &self.step.scalars;
        let data = match &node.op {
            Op::Call(function) => return self.call(node, function, x, caller),
            Op::Scan(body, scan) => return self.scan(&body.body, *scan, x, caller),
            Op::While(functions) => return self.repeat(functions, x, caller),
            Op::Cond(branches) => {
                let branch = &branches[usize::from(!is_true(&x[0]))];
                return self.graph(&branch.body, Some(&x[1..]), caller);
            }
            &Op::Input(number, _) => (self.step.input)(number)?,
            &Op::Scalar(number, _) => {
                Literal::from_bits(ty.clone(), std::iter::repeat(scalars[number]))?.into()
            }
            &Op::Constant(bits, _) => Literal::from_bits(ty.clone(), std::iter::repeat(bits))?.into(),
            Op::Collective(_) => {
                self.collectives += 1;
                self.step.received[self.collectives - 1].storage().download(ty)?.into()
            }
            op => self.run(op, x)?.remove(0).into(),
        };
        Ok(vec![self.judged(&node.op, x, data, caller)?])
    }

    /// A large call is first run whole, as its kernel would run it. Only if that gives something which is not finite is it looked into.
    fn call(&mut self, node: &Node, function: &Function, x: &[Value], caller: Caller) -> Result<Vec<Value>> {
        // The report says already that an op is part of a gradient.
        let label = Some(function.label()).filter(|&label| label != "gradient");
        let inner = Caller { composite: caller.composite.or(label), ..caller };
        let has_own_code = function.custom_kernel().is_some();
        if !has_own_code && cost::of_graph(&Target::CPU, &function.body) <= MAX_INTERPRETED_NS {
            return self.graph(&function.body, Some(x), inner);
        }
        let whole = self.run(&node.op, x)?;
        if !whole.iter().all(is_finite) && !has_own_code {
            let results = self.graph(&function.body, Some(x), inner)?;
            if !results.iter().all(|result| is_finite(&result.data)) {
                return Ok(results);
            }
        }
        whole.into_iter().map(|data| self.judged(&node.op, x, data.into(), caller)).collect()
    }

    fn scan(&mut self, body: &Graph, scan: Scan, x: &[Value], caller: Caller) -> Result<Vec<Value>> {
        let mut arguments = x.to_vec();
        let mut rows = vec![Vec::new(); body.outputs.len() - scan.carries];
        for turn in 0..scan.length {
            let index = if scan.reverse { scan.length - 1 - turn } else { turn };
            for side in (0..x.len()).filter(|&side| scan.is_stacked(side)) {
                let Value { data, blames, nearest_label, origin } = &x[side];
                let blames = blames.as_ref().map(|blames| blames.row(index).into());
                arguments[side] = Value {
                    data: data.row(index).into(),
                    blames,
                    nearest_label: *nearest_label,
                    origin: *origin,
                };
            }
            let mut results = self.iteration(body, &arguments, index, caller)?;
            rows.iter_mut().zip(results.split_off(scan.carries)).for_each(|(rows, row)| rows.push(row));
            arguments.splice(..scan.carries, results);
        }
        arguments.truncate(scan.carries);
        for (mut rows, row_type) in rows.into_iter().zip(&body.output_types()[scan.carries..]) {
            if scan.reverse {
                rows.reverse();
            }
            arguments.push(stacked(&rows, row_type)?);
        }
        Ok(arguments)
    }

    fn repeat(
        &mut self,
        [condition, body]: &[Arc<Function>; 2],
        x: &[Value],
        caller: Caller,
    ) -> Result<Vec<Value>> {
        let carries = body.body.outputs.len();
        let mut arguments = x.to_vec();
        let mut index = 0;
        while is_true(&self.iteration(&condition.body, &arguments, index, caller)?[0]) {
            let next = self.iteration(&body.body, &arguments, index, caller)?;
            arguments.splice(..carries, next);
            index += 1;
        }
        arguments.truncate(carries);
        Ok(arguments)
    }

    fn iteration(
        &mut self,
        body: &Graph,
        arguments: &[Value],
        index: usize,
        caller: Caller,
    ) -> Result<Vec<Value>> {
        self.iterations.push(Iteration { index, origin: caller.origin });
        let results = self.graph(body, Some(arguments), caller);
        self.iterations.pop();
        results
    }

    fn run(&self, op: &Op, x: &[Value]) -> Result<Vec<Literal>> {
        let mut graph = Graph::default();
        let inputs = Vec::from_iter(x.iter().map(|x| graph.push_input(x.data.ty().clone())));
        graph.outputs = graph.push_results(op.clone(), &inputs);
        self.evaluate(graph, &Vec::from_iter(x.iter().map(|x| &*x.data)))
    }

    fn evaluate(&self, graph: Graph, inputs: &[&Literal]) -> Result<Vec<Literal>> {
        let target = self.runtime.target();
        let written: u64 = graph.outputs.iter().map(|&id| cost::of_pass(&Target::CPU, &graph[id].ty)).sum();
        let is_large = cost::of_graph(&Target::CPU, &graph) + written > MAX_INTERPRETED_NS;
        let has_own_code = graph.callees().any(|function| function.custom_kernel().is_some());
        if (is_large || has_own_code) && inputs.len() <= target.parameter_limit {
            return self.runtime.run_once(graph, inputs, self.device);
        }
        let results = interpret::evaluate(&graph, inputs, &[])?;
        if target.is_host { results.into_iter().map(flushed).collect() } else { Ok(results) }
    }

    /// What an op has made of `x`, with its blames.
    fn judged(&mut self, op: &Op, x: &[Value], data: Arc<Literal>, caller: Caller) -> Result<Value> {
        let nearest_label = match *op {
            Op::Input(number, _) => self.step.input_labels[number].as_ref().map(|_| (0, number)),
            _ => {
                x.iter().filter_map(|x| x.nearest_label).min().map(|(distance, input)| (distance + 1, input))
            }
        };
        let ty = data.ty().clone();
        let origin = caller.origin;
        if ty.dtype == DType::Bool {
            return Ok(Value {
                blames: self.inherited(op, x, &ty)?.map(Arc::new),
                data,
                nearest_label,
                origin,
            });
        }
        if is_finite(&data) {
            return Ok(Value { data, blames: None, nearest_label, origin });
        }
        let inherited = self.inherited(op, x, &ty)?;
        let inherited = inherited.iter().flat_map(blames_in).chain(std::iter::repeat(Blame::NONE));
        // One for each kind that the op is to blame for.
        let mut own = SmallVec::<[(Kind, Blame); 2]>::new();
        let mut blames = Vec::with_capacity(ty.elements());
        for (offset, (number, earlier)) in data.numbers().zip(inherited).enumerate() {
            let number = number.as_f64();
            let Some(kind) = own_kind(op, number, earlier) else {
                blames.push(if number.is_finite() { Blame::NONE.0 } else { earlier.0 });
                continue;
            };
            if !own.iter().any(|&(known, _)| known == kind) {
                own.push((kind, Blame::new(kind, self.faults.len())));
                self.faults.push(Fault {
                    composite: caller.composite.map(String::from),
                    origin,
                    iterations: self.iterations.clone(),
                    nearest_label: nearest_label.map(|(_, input)| input),
                    given_infinity: (earlier > Blame::NONE).then(|| earlier.number()),
                    ..Fault::at(op, x, &data, offset)
                });
            }
            blames.extend(own.iter().find(|&&(known, _)| known == kind).map(|(_, blame)| blame.0));
        }
        Ok(Value {
            data,
            blames: Some(Literal::from_slice(&blames, &ty.shape).into()),
            nearest_label,
            origin,
        })
    }

    /// `None` if no operand has any blame.
    fn inherited(&self, op: &Op, x: &[Value], ty: &Type) -> Result<Option<Literal>> {
        if x.iter().all(|x| x.blames.is_none()) {
            return Ok(None);
        }
        let graph = blame::inheritance(op, &Vec::from_iter(x.iter().map(|x| x.data.ty())), ty);
        let blames = x.iter().map(blames_or_none).collect::<Result<Vec<_>>>()?;
        let inputs = Vec::from_iter(x.iter().map(|x| &*x.data).chain(blames.iter().map(Arc::as_ref)));
        Ok(self.evaluate(graph, &inputs)?.pop())
    }
}

/// `None` if an element of the op's result is finite, or is blamed on what was `earlier`.
fn own_kind(op: &Op, number: f64, earlier: Blame) -> Option<Kind> {
    if number.is_finite() || earlier.is_fault() {
        return None;
    }
    match op {
        Op::Input(..) | Op::Scalar(..) | Op::Constant(..) if number.is_infinite() => {
            Some(Kind::GivenInfinity)
        }
        Op::Constant(..) => Some(Kind::ConstantNan),
        _ if earlier > Blame::NONE && number.is_infinite() && !blame::is_sum(op) => None,
        _ => Some(Kind::Made),
    }
}

fn is_true(flag: &Value) -> bool {
    flag.data.number(0).as_int() != 0
}

fn blames_or_none(value: &Value) -> Result<Arc<Literal>> {
    value
        .blames
        .clone()
        .map_or_else(|| Literal::zeros(value.data.ty().with_dtype(DType::I32)).map(Arc::new), Ok)
}

fn stacked(rows: &[Value], row_type: &Type) -> Result<Value> {
    let ty = row_type.stacked(rows.len());
    let joined = |parts: &[Arc<Literal>], ty: Type| {
        Arc::new(Literal::from_bytes(ty, parts.iter().flat_map(|part| part.bytes()).copied().collect()))
    };
    let mut blames = None;
    if rows.iter().any(|row| row.blames.is_some()) {
        let parts = rows.iter().map(blames_or_none).collect::<Result<Vec<_>>>()?;
        blames = Some(joined(&parts, ty.with_dtype(DType::I32)));
    }
    let data = joined(&Vec::from_iter(rows.iter().map(|row| row.data.clone())), ty);
    let nearest_label = rows.iter().filter_map(|row| row.nearest_label).min();
    Ok(Value { data, blames, nearest_label, origin: rows.first().and_then(|row| row.origin) })
}

/// With zeros for its subnormal numbers, as XLA gives on a CPU. A quotient or a logarithm of one is otherwise finite here, and not there.
fn flushed(array: Literal) -> Result<Literal> {
    let dtype = array.ty().dtype;
    if !dtype.is_float() || dtype == DType::F16 {
        return Ok(array);
    }
    let [exponent, sign] = [f64::INFINITY, -0.0].map(|number| dtype.encode(Number::Float(number)));
    Literal::from_bits(
        array.ty().clone(),
        array.bits().map(|bits| if bits & exponent == 0 { bits & sign } else { bits }),
    )
}
