//! A quick evaluator for graphs that only move and compare numbers, as a mask's does. The host and every device agree on those.

use std::sync::Arc;

use crate::ir::{Binary, Comparison, Graph, Node, Op, PerNode, Reduction, Unary};
use crate::types::{Axes, DType, Literal, strided_offsets};

/// The elements of an array of any dtype.
pub type Numbers = Arc<[f64]>;

/// `None` if an `f64` cannot hold one of them.
pub fn numbers_of(literal: &Literal) -> Option<Numbers> {
    literal.bits().map(|bits| exactly(literal.ty().dtype, bits)).collect()
}

fn exactly(dtype: DType, bits: u64) -> Option<f64> {
    let number = dtype.decode(bits).as_f64();
    (dtype.is_float() || number.abs() < (1u64 << f64::MANTISSA_DIGITS) as f64).then_some(number)
}

/// Whether the op, which gives this dtype, is one that [`evaluate`] takes once it is inlined.
pub fn is_supported(op: &Op, dtype: DType) -> bool {
    match op {
        Op::Scalar(..) | Op::Constant(..) | Op::Broadcast { .. } | Op::Reshape(_) | Op::Transpose(_) => true,
        Op::Slice { .. } | Op::DynamicSlice { .. } | Op::Compare(_) => true,
        Op::Unary(Unary::Not) | Op::Binary(Binary::And | Binary::Or) => dtype == DType::Bool,
        Op::Reduce(Reduction::Max | Reduction::Min, _) => dtype == DType::Bool,
        Op::Call(function) if !function.is_opaque() => {
            let mut nodes = function.body.iter().map(|(_, node)| node);
            nodes.all(|node| matches!(node.op, Op::Input(..)) || is_supported(&node.op, node.ty.dtype))
        }
        _ => false,
    }
}

/// The graph's first output. `None` if an `f64` cannot hold one of its numbers.
pub fn evaluate(graph: &Graph, inputs: &[Numbers], scalars: &[u64]) -> Option<Numbers> {
    let mut values = PerNode::<Numbers>::with_capacity(graph.len());
    for (_, Node { op, operands, ty, .. }) in graph.iter() {
        let x = Vec::from_iter(operands.iter().map(|&operand| &values[operand]));
        let shape = operands.first().map_or(&[][..], |&first| &graph[first].ty.shape);
        let stride = |axis: usize| shape[axis + 1..].iter().product::<usize>();
        let moved = |first: usize, stride: &dyn Fn(usize) -> usize| {
            let axes = ty.shape.iter().enumerate().map(|(axis, &size)| (size, stride(axis)));
            strided_offsets(first, axes).into_iter().map(|offset| x[0][offset]).collect()
        };
        let filled = |bits| Some(std::iter::repeat_n(exactly(ty.dtype, bits)?, ty.elements()).collect());
        let value = match *op {
            Op::Input(number, _) => inputs[number].clone(),
            Op::Scalar(number, _) => filled(scalars[number])?,
            Op::Constant(bits, _) => filled(bits)?,
            Op::Reshape(_) => x[0].clone(),
            Op::Broadcast { axes, .. } => moved(0, &|axis| axes.position(axis).map_or(0, stride)),
            Op::Transpose(order) => moved(0, &|axis| stride(order.at(axis))),
            Op::Slice { axis, start, stride: step, .. } => {
                moved(start * stride(axis), &|other| stride(other) * if other == axis { step } else { 1 })
            }
            Op::DynamicSlice { axis, len } => {
                moved((x[1][0] as usize).min(shape[axis] - len) * stride(axis), &stride)
            }
            Op::Compare(kind) => compare(kind, x[0], x[1]),
            Op::Unary(Unary::Not) => x[0].iter().map(|flag| 1.0 - flag).collect(),
            Op::Binary(Binary::And) => flags(x[0], x[1], |a, b| a + b == 2.0),
            Op::Binary(Binary::Or) => flags(x[0], x[1], |a, b| a + b > 0.0),
            Op::Reduce(kind, axes) => {
                let offsets =
                    |axes: Axes| strided_offsets(0, axes.iter().map(|axis| (shape[axis], stride(axis))));
                let within = offsets(axes);
                // One such element decides the result.
                let deciding = f64::from(kind == Reduction::Max);
                let is_decided = |first: usize| {
                    within.iter().fold(false, |is, offset| is | (x[0][first + offset] == deciding))
                };
                let result = |first| if is_decided(first) { deciding } else { 1.0 - deciding };
                offsets(axes.complement(shape.len())).into_iter().map(result).collect()
            }
            _ => unreachable!("it is not supported"),
        };
        values.push(value);
    }
    Some(values[graph.outputs[0]].clone())
}

fn compare(kind: Comparison, a: &[f64], b: &[f64]) -> Numbers {
    match kind {
        Comparison::Eq => flags(a, b, |a, b| a == b),
        Comparison::Ne => flags(a, b, |a, b| a != b),
        Comparison::Lt => flags(a, b, |a, b| a < b),
        Comparison::Le => flags(a, b, |a, b| a <= b),
        Comparison::Gt => flags(a, b, |a, b| a > b),
        Comparison::Ge => flags(a, b, |a, b| a >= b),
    }
}

fn flags(a: &[f64], b: &[f64], holds: impl Fn(f64, f64) -> bool) -> Numbers {
    a.iter().zip(b).map(|(&a, &b)| f64::from(holds(a, b))).collect()
}
