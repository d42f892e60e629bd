//! The HLO instructions for each primitive.

use super::builder::{Builder, Value};
use super::proto::{self, int64s};
use super::{
    collective, control_flow, conv, extreme, fusion, guard, indexed, kernel, opcode, quantized, random,
    routine, sort, sum,
};
use crate::ir::{Binary, Function, Graph, Node, Op, PerNode, Reduction};
use crate::types::{DType, Number, Type};

const ZERO: Number = Number::Int(0);

/// Appends the graph's nodes, each within its guards, and gives its outputs.
pub fn graph(b: &mut Builder, graph: &Graph, parameters: &[Value]) -> Vec<Value> {
    let mut values = PerNode::<Value>::with_capacity(graph.len());
    for (_, node) in graph.iter() {
        b.attribute_to(node);
        if let Some(value) = quantized::lower(b, graph, node, &values) {
            values.push(value);
            continue;
        }
        let mut operands: Vec<Value> = node.operands.iter().map(|&operand| values[operand]).collect();
        guard::operands(b, graph, node, &mut operands);
        let types = graph.types_of(&node.operands);
        let mut first_rows = vec![0; operands.len()];
        if let Op::Scan(_, scan) = &node.op {
            // XLA would copy a slice of a stack before the loop.
            for side in (0..operands.len()).filter(|&side| scan.is_stacked(side)) {
                let stack = &graph[node.operands[side]];
                if let Op::Slice { axis: 0, start, stride: 1, .. } = stack.op {
                    operands[side] = values[stack.operands[0]];
                    first_rows[side] = start;
                }
            }
        }
        let value = if let Op::Kernel(it) = &node.op {
            kernel::lower(b, it, &operands)
        } else if let Op::Call(function) = &node.op
            && let Some(fused) = fusion::lower(b, function, &operands, self::node)
        {
            fused
        } else if node.op.is_tuple() {
            let body = |b: &mut Builder, number: usize, own: &[Value]| {
                self::graph(b, &node.op.functions()[number].body, own)
            };
            let results = control_flow::result_types(&node.op);
            control_flow::lower(b, &node.op, (&operands, &first_rows), &types, &results, &body)
        } else if let Some(position) = extreme::position(b, graph, node, &values) {
            position
        } else if let Some(sum) = guard::disguised_sum(b, graph, node, &operands) {
            sum
        } else {
            self::node(b, node, &operands, &types, parameters)
        };
        values.push(guard::result(b, node, value));
    }
    graph.outputs.iter().map(|&output| values[output]).collect()
}

/// Any but a tuple. `x` and `types` are the node's operands; `parameters` are the whole graph's.
pub fn node(b: &mut Builder, node: &Node, x: &[Value], types: &[&Type], parameters: &[Value]) -> Value {
    let ty = &node.ty;
    // XLA's shape rules reject several ops on empty arrays, and none of them has anything to compute.
    if ty.elements() == 0 {
        return b.constant(ZERO, ty);
    }
    // XLA's emitters rely on its simplifier to remove identities and empty operands, and crash or hang on some.
    let has_empty_operand = types.iter().any(|operand| operand.elements() == 0);
    match &node.op {
        op if types.first().is_some_and(|x| op.is_identity(x, ty)) => x[0],
        Op::Dot(_) | Op::Conv(_) if has_empty_operand => b.constant(ZERO, ty),
        op if op.is_update() && has_empty_operand => x[0],
        Op::Reduce(kind, _) if has_empty_operand => b.constant(kind.identity(ty.dtype), ty),
        Op::Pad { .. } if has_empty_operand => b.splat(x[1], ty),
        Op::Barrier if has_empty_operand => x[0],
        Op::Input(number, _) => parameters[*number],
        Op::Scalar(number, _) => {
            let scalar = unpack(b, parameters[parameters.len() - 1], *number, &Type::scalar(ty.dtype));
            b.splat(scalar, ty)
        }
        Op::Scalars(first, _) => unpack(b, parameters[parameters.len() - 1], *first, ty),
        Op::Constant(bits, _) => b.constant_bits(*bits, ty),
        Op::Iota(axis, _) => b.emit_along("iota", ty, &[], [*axis].into()),
        Op::Random(_) => random::bits(b, x[0], ty),
        Op::Unary(kind) => b.emit(opcode::unary(*kind), ty, x),
        Op::Binary(Binary::Threefry) => random::block(b, [x[0], x[1]], ty),
        Op::Binary(kind) => guard::binary(b, *kind, x, ty),
        Op::Compare(kind) => b.compare(kind.name(), &ty.shape, [x[0], x[1]]),
        Op::Select => b.emit("select", ty, x),
        // XLA turns `convert(mask) * x` into a select, which loses the NaN of `0 * x`.
        Op::Convert(dtype) if dtype.is_float() && types[0].dtype == DType::Bool => {
            let (one, zero) = (b.constant(Number::Int(1), ty), b.constant(ZERO, ty));
            b.emit("select", ty, &[x[0], one, zero])
        }
        Op::Convert(_) => b.emit("convert", ty, x),
        Op::Broadcast { axes, .. } => b.emit_along("broadcast", ty, x, *axes),
        Op::Reshape(_) => b.emit("reshape", ty, x),
        Op::Transpose(order) => b.emit_along("transpose", ty, x, *order),
        Op::Reverse(axes) => b.emit_along("reverse", ty, x, *axes),
        &Op::Slice { axis, start, stride, .. } => b.slice(x[0], axis, start, stride, ty),
        &Op::Pad { axis, low, high, interior } => b.pad([x[0], x[1]], axis, [low, high, interior], ty),
        Op::Concat(axis) => {
            let parts = x.iter().zip(types).filter(|(_, part)| part.elements() > 0).map(|(&x, _)| x);
            match parts.collect::<Vec<Value>>()[..] {
                [only] => only,
                ref parts => b.emit_along("concatenate", ty, parts, [*axis].into()),
            }
        }
        Op::DynamicSlice { axis, .. } => {
            let corner = b.corner(x[1], types[1], *axis, ty.rank());
            b.dynamic_slice(x[0], &corner, ty)
        }
        Op::DynamicUpdate(axis) => {
            let corner = b.corner(x[2], types[2], *axis, ty.rank());
            b.emit("dynamic-update-slice", ty, &[&x[..2], &corner].concat())
        }
        &Op::Gather(indexing) => indexed::gather(b, indexing, [x[0], x[1]], [types[0], types[1]], ty),
        // XLA would transpose the one update, and its emitters crash on a transpose of no axes.
        Op::ScatterAdd(_) | Op::ScatterMax(_) if types[2].rank() == 0 => {
            let lists = [1, 2].map(|side| types[side].stacked(1));
            let [index, update] = [1, 2].map(|side| b.emit("reshape", &lists[side - 1], &[x[side]]));
            self::node(b, node, &[x[0], index, update], &[types[0], &lists[0], &lists[1]], parameters)
        }
        &Op::ScatterAdd(indexing) => {
            let counts = [types[1].shape[indexing.batch..].iter().product(), ty.shape[indexing.axis]];
            sum::scatter_add(b, x, [ty, types[2]], counts, indexed::dimensions(indexing, types[1], types[2]))
        }
        &Op::ScatterMax(indexing) => {
            sum::scatter(b, Reduction::Max, x, ty, indexed::dimensions(indexing, types[1], types[2]))
        }
        &Op::Reduce(kind, axes) => sum::widened(b, (x[0], types[0]), ty, |b, x, ty| {
            sum::fold(b, "reduce", kind, x, ty, |reduce| reduce.dimensions = int64s(axes.iter()))
        }),
        &Op::Cumsum(axis) => sum::widened(b, (x[0], ty), ty, |b, x, ty| {
            let mut dimensions = vec![window_of_size(1); ty.rank()];
            dimensions[axis] = window_of_size(ty.shape[axis]);
            dimensions[axis].padding_low = ty.shape[axis] as i64 - 1;
            sum::fold(b, "reduce-window", Reduction::Sum, x, ty, |it| {
                it.window = Some(proto::Window { dimensions })
            })
        }),
        &Op::Argsort { axis, descending, .. } => sort::argsort(b, x[0], types[0], axis, descending, ty),
        Op::Dot(dot) => sum::dot(b, dot, x, types, ty),
        Op::Conv(convolution) => conv::lower(b, convolution, x, types, ty),
        Op::Collective(collective) => collective::lower(b, collective, x[0], types[0], ty),
        Op::StopGradient | Op::Check(_) | Op::Shard(_) => x[0],
        Op::Call(function) if function.name == Function::UNFUSED => guard::unfused(b, x),
        Op::Call(function) => {
            if let Some(routine) = routine::of(function) {
                return routine::lower(b, routine, x, types[0], ty);
            }
            let callee = b.callees.get(function).copied().unwrap_or_else(|| {
                let body = &function.body;
                b.computation(&function.name, &body.parameter_types(), |b, own| graph(b, body, own)[0])
            });
            b.callees.insert(function.clone(), callee);
            b.emit_with("call", ty, x, |call| call.called_computation_ids.push(callee))
        }
        Op::Scan(..) | Op::While(_) | Op::Cond(_) => unreachable!("they are tuples"),
        Op::Result(number, _) => b.element(x[0], *number),
        Op::Kernel(it) => kernel::lower(b, it, x),
        Op::Barrier => guard::barrier(b, x),
    }
}

fn unpack(b: &mut Builder, pack: Value, first: usize, ty: &Type) -> Value {
    let words = b.slice(pack, 0, first, 1, &Type::new(DType::U64, &[ty.elements()]));
    let words = b.emit("reshape", &ty.with_dtype(DType::U64), &[words]);
    let bits = b.emit("convert", &ty.with_dtype(guard::same_width_integer(ty.dtype)), &[words]);
    if ty.dtype.is_float() { b.emit("bitcast-convert", ty, &[bits]) } else { bits }
}

fn window_of_size(size: usize) -> proto::WindowDimension {
    let size = size as i64;
    proto::WindowDimension { size, stride: 1, window_dilation: 1, base_dilation: 1, ..Default::default() }
}
