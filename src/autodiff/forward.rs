//! The forward walk over a closed tape, and the tangent of each primitive.

use super::backward::{custom_gradient, pull_each, watch};
use super::closed_tape::ClosedTape;
use super::dependence::varying_outputs;
use super::macro_tape::MacroTape;
use super::{collective, control_flow, rules};
use crate::ir::{Binary, Graph, Op, Reduction, Unary};
use crate::tensor::tape_contents::{Contents, Derivative, TapedOp};
use crate::tensor::{Tensor, Traced, lit, without_autocast};
use crate::trace;

impl ClosedTape {
    /// The tangents of `outputs`, given those of the first tensors that the tape watched.
    #[track_caller]
    pub fn push(&self, tangents: Vec<Option<Tensor>>, outputs: &[Tensor]) -> Vec<Option<Tensor>> {
        let _site = trace::attribute_to_caller();
        let _own_dtypes = without_autocast();
        let tangents = walk(&self.contents, tangents);
        outputs.iter().map(|output| tangents[self.tape.number_of(output)? as usize].clone()).collect()
    }
}

/// The tangent of each array on a tape, given those of the first.
#[track_caller]
fn walk(contents: &Contents, mut tangents: Vec<Option<Tensor>>) -> Vec<Option<Tensor>> {
    tangents.resize(contents.array_count(), None);
    for TapedOp { derivative, operands, results } in (0..contents.len()).map(|it| contents.op(it)) {
        let t = Vec::from_iter(operands.iter().map(|&number| tangents[number as usize].clone()));
        if t.iter().all(Option::is_none) {
            continue;
        }
        let x = Vec::from_iter(operands.iter().map(|&number| contents.tensor(number)));
        let y = &contents.tensor(results.start);
        let new = match derivative {
            Derivative::Custom(backward) => vec![transposed(y, &t, &|g| backward(g, y))],
            Derivative::Of(kind) => of_op(&kind.op, &x, y, t),
        };
        for (number, tangent) in results.zip(new).filter(|&(number, _)| contents.is_watched(number)) {
            tangents[number as usize] = tangent;
        }
    }
    tangents
}

/// The tangent of each result. `y` is the first.
#[track_caller]
fn of_op(op: &Op, x: &[Tensor], y: &Tensor, t: Vec<Option<Tensor>>) -> Vec<Option<Tensor>> {
    if let Some(function) = op.as_macro() {
        let inner_tape = MacroTape::of(function, x, &Vec::from_iter(t.iter().map(Option::is_some)));
        let tangents = walk(&inner_tape.contents, t);
        return inner_tape.results.iter().map(|&number| tangents[number as usize].clone()).collect();
    }
    match op {
        _ if op.is_tuple() => control_flow::tangents(op, x, &t, push_through),
        Op::Call(function) => match custom_gradient(function) {
            Some(own) => vec![transposed(y, &t, &|g| {
                let arguments = Vec::from_iter([g, y].into_iter().chain(x));
                Tensor::replay(own, &arguments).into_iter().map(Some).collect()
            })],
            None => push_through(&function.body, x, &t).1,
        },
        _ => vec![tangent(op, x, y, &t)],
    }
}

fn push_through(
    body: &Graph,
    arguments: &[Tensor],
    tangents: &[Option<Tensor>],
) -> (Vec<Tensor>, Vec<Option<Tensor>>) {
    let (tape, arguments) = watch(arguments, &Vec::from_iter(tangents.iter().map(Option::is_some)));
    let results = Tensor::replay(body, &Vec::from_iter(&arguments));
    let tangents =
        ClosedTape::new(tape).push(tangents.iter().filter(|it| it.is_some()).cloned().collect(), &results);
    (results, tangents)
}

/// `t` are the tangents of the operands `x`, and at least one is present. The match is exhaustive.
#[track_caller]
fn tangent(op: &Op, x: &[Tensor], y: &Tensor, t: &[Option<Tensor>]) -> Option<Tensor> {
    let sum = |part: &dyn Fn(usize, &Tensor) -> Option<Tensor>| {
        t.iter().enumerate().filter_map(|(side, t)| part(side, t.as_ref()?)).reduce(|a, b| a + b)
    };
    match *op {
        Op::Input(..)
        | Op::Scalar(..)
        | Op::Scalars(..)
        | Op::Constant(..)
        | Op::Iota(..)
        | Op::Random(_) => {
            unreachable!("no float operand")
        }
        Op::Compare(_) | Op::Argsort { .. } => unreachable!("no float result"),
        Op::Kernel(_) => unreachable!("no tensor is made by a kernel"),
        Op::Call(_) | Op::Scan(..) | Op::While(_) | Op::Cond(_) | Op::Result(..) => {
            unreachable!("the walk enters functions")
        }
        // Their Jacobians are diagonal, so are their own transposes.
        Op::Unary(_) | Op::Binary(_) | Op::Select => sum(&|side, t| rules::gradient(op, side, x, y, t)),
        Op::Dot(_) | Op::Conv(_) => {
            sum(&|side, t| Some(Tensor::apply(op.clone(), &if side == 0 { [t, &x[1]] } else { [&x[0], t] })))
        }
        Op::Reduce(Reduction::Max | Reduction::Min, axes) => {
            let (is_chosen, t) = (x[0].eq(y.spread(axes, x[0].shape())), t[0].as_ref()?.widened());
            Some(
                (is_chosen.if_else(&t, lit(0)).summed(axes) / is_chosen.cast(t.dtype()).summed(axes))
                    .cast(y.dtype()),
            )
        }
        Op::ScatterMax(indexing) => {
            let wide = [x[0].widened(), x[1].clone(), x[2].widened()];
            let (is_chosen, ties) = rules::scatter_ties(indexing, &wide, &y.widened());
            let [own, added] = [0, 2].map(|side| match &t[side] {
                Some(t) => t * &is_chosen[side / 2],
                None => wide[side].filled(0.0),
            });
            Some((Tensor::apply(Op::ScatterAdd(indexing), &[&own, &x[1], &added]) / ties).cast(y.dtype()))
        }
        Op::Convert(_)
        | Op::Broadcast { .. }
        | Op::Reshape(_)
        | Op::Transpose(_)
        | Op::Reverse(_)
        | Op::Slice { .. }
        | Op::Pad { .. }
        | Op::Concat(_)
        | Op::DynamicSlice { .. }
        | Op::DynamicUpdate(_)
        | Op::Gather(_)
        | Op::ScatterAdd(_)
        | Op::Reduce(Reduction::Sum, _)
        | Op::Shard(_)
        | Op::Cumsum(_) => {
            // They are linear in their float operands together.
            let absent = |x: &Tensor| if x.dtype().is_float() { x.filled(0.0) } else { x.clone() };
            let operands: Vec<Tensor> =
                x.iter().zip(t).map(|(x, t)| t.clone().unwrap_or_else(|| absent(x))).collect();
            Some(Tensor::apply(op.clone(), &Vec::from_iter(&operands)))
        }
        Op::Barrier | Op::Check(_) => t[0].clone(),
        Op::StopGradient => None,
        Op::Collective(ref forward) => Some(collective::tangent(forward.exchange, &x[0], y, t[0].as_ref()?)),
    }
}

/// A custom gradient multiplies by the transposed Jacobian, so its own gradient multiplies by the Jacobian.
#[track_caller]
fn transposed(
    y: &Tensor,
    t: &[Option<Tensor>],
    backward: &dyn Fn(&Tensor) -> Vec<Option<Tensor>>,
) -> Option<Tensor> {
    let mut tangents = Vec::new();
    let traced = Traced::of("the custom gradient of a jvp", &[y.ty()], |g| {
        let parts;
        (parts, tangents) =
            backward(&g[0]).into_iter().zip(t).filter_map(|(part, t)| part.zip(t.clone())).unzip();
        parts
    });
    if let Some(op) = nonlinearity(&traced.graph) {
        panic!(
            "jvp: a custom gradient applies {op} to the gradient that it is given. Only a linear rule has a tangent"
        );
    }
    let (tape, zeros) = watch(&[y.filled(0.0)], &[true]);
    let parts = traced.replay(&Vec::from_iter(zeros.iter().chain(&traced.captured)));
    pull_each(tape, parts.iter().zip(tangents), 1).remove(0)
}

/// The first op that is not linear in the graph's first input, or that hides it from the transposition.
fn nonlinearity(graph: &Graph) -> Option<&'static str> {
    let (inputs, mut first) = (Vec::from_iter((0..graph.inputs().len()).map(|number| number == 0)), None);
    varying_outputs(graph, &inputs, &mut |node, x| {
        let is_float = node.ty.dtype.is_float();
        let is_linear = match node.op {
            Op::StopGradient | Op::ScatterMax(_) | Op::Kernel(_) => false,
            Op::Compare(_) | Op::Argsort { .. } | Op::Random(_) => false,
            Op::Unary(kind) => kind == Unary::Neg,
            Op::Binary(Binary::Mul) | Op::Dot(_) | Op::Conv(_) => !(x[0] && x[1]),
            Op::Binary(Binary::Div) => !x[1],
            Op::Binary(kind) => matches!(kind, Binary::Add | Binary::Sub),
            Op::Reduce(kind, _) => kind == Reduction::Sum,
            Op::Select | Op::Convert(_) | Op::Broadcast { .. } | Op::Reshape(_) | Op::Transpose(_) => {
                is_float
            }
            Op::Reverse(_) | Op::Slice { .. } | Op::Pad { .. } | Op::Concat(_) | Op::Cumsum(_) => is_float,
            Op::DynamicSlice { .. } | Op::DynamicUpdate(_) | Op::Gather(_) | Op::ScatterAdd(_) => is_float,
            Op::Result(..) | Op::Check(_) | Op::Barrier | Op::Shard(_) | Op::Collective(_) => is_float,
            // Of these, only a call with a gradient of its own gets here, and its rule is trusted.
            Op::Input(..) | Op::Scalar(..) | Op::Scalars(..) | Op::Constant(..) | Op::Iota(..) => is_float,
            Op::Call(_) | Op::Scan(..) | Op::While(_) | Op::Cond(_) => is_float,
        };
        first = first.or((!is_linear).then(|| node.op.name()));
        true
    });
    first
}
