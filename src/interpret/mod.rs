//! The reference evaluator: simple, IEEE-exact and slow. Lowerings and rewrite rules are judged against it.
//!
//! Every elementwise op rounds its exact result once. Sums accumulate in `f64`, in row-major order.

mod array;
mod collective;
mod contract;
mod control_flow;
pub mod mask;
mod opaque;
pub mod scalar;

use array::Array;
pub use collective::exchange;
use rustc_hash::FxHashMap;

use crate::ir::{Binary, Function, Graph, Indexing, Node, Op, PerNode};
use crate::types::{Axes, Error, Literal, Number, Result, Shape, threefry};

/// The graph's outputs, given its inputs and the bit patterns of its run-time scalars.
pub fn evaluate(graph: &Graph, inputs: &[&Literal], scalars: &[u64]) -> Result<Vec<Literal>> {
    let input = |number: usize| Array::collect(inputs[number].ty(), inputs[number].bits());
    let values = evaluate_nodes(graph, &input, scalars)?;
    let literal = |array: &Array| Literal::from_bits(array.ty.clone(), array.bits.iter().copied());
    graph.outputs.iter().map(|&output| literal(&values[output])).collect()
}

type Inputs<'a> = &'a dyn Fn(usize) -> Result<Array>;

fn call(function: &Function, arguments: &[&Array]) -> Result<Vec<Array>> {
    if function.is_opaque() {
        return opaque::call(function, arguments);
    }
    let body = &function.body;
    let values = evaluate_nodes(body, &|number| Ok(arguments[number].clone()), &[])?;
    Ok(body.outputs.iter().map(|&output| values[output].clone()).collect())
}

/// Each value but the outputs is emptied after its last use.
fn evaluate_nodes(graph: &Graph, input: Inputs, scalars: &[u64]) -> Result<PerNode<Array>> {
    let mut last_use = graph.per_node(None);
    for (id, node) in graph.iter() {
        node.operands.iter().for_each(|&operand| last_use[operand] = Some(id));
    }
    graph.outputs.iter().for_each(|&output| last_use[output] = None);

    let (mut values, mut tuples) = (PerNode::<Array>::with_capacity(graph.len()), FxHashMap::default());
    for (id, node) in graph.iter() {
        let operands: Vec<&Array> = node.operands.iter().map(|&operand| &values[operand]).collect();
        let value = match node.op {
            Op::Result(number, _) => Array::clone(&Vec::as_slice(&tuples[&node.operands[0]])[number]),
            ref op if op.is_tuple() && !matches!(op, Op::Kernel(_)) => {
                tuples.insert(id, control_flow::evaluate(op, &operands, &call)?);
                Array { ty: node.ty.clone(), bits: Vec::new() }
            }
            _ => evaluate_node(node, &operands, input, scalars)?,
        };
        values.push(value);
        for &operand in node.operands.iter().filter(|&&operand| last_use[operand] == Some(id)) {
            values[operand].bits = Vec::new();
            tuples.remove(&operand);
        }
    }
    Ok(values)
}

fn evaluate_node(node: &Node, x: &[&Array], input: Inputs, scalars: &[u64]) -> Result<Array> {
    let (ty, dtype) = (&node.ty, node.ty.dtype);
    let flat = |element: &dyn Fn(usize) -> u64| Array::collect(ty, (0..ty.elements()).map(element));
    let moved = |source: &dyn Fn(&mut Shape)| {
        Array::build(ty, |mut index| {
            source(&mut index);
            x[0].at(&index)
        })
    };
    match &node.op {
        Op::Input(number, _) => input(*number),
        Op::Scalar(number, _) => flat(&|_| scalars[*number]),
        Op::Scalars(first, _) => flat(&|i| scalars[first + i]),
        Op::Constant(bits, _) => flat(&|_| *bits),
        Op::Iota(axis, _) => Array::build(ty, |index| dtype.encode(Number::Int(index[*axis] as i128))),
        Op::Random(_) => flat(&|i| threefry::block(x[0].bits[0], i as u64) & u64::from(u32::MAX)),
        Op::Unary(kind) => flat(&|i| dtype.encode(scalar::unary(*kind, dtype, x[0].number(i)))),
        Op::Binary(kind) => flat(&|i| dtype.encode(scalar::binary(*kind, x[0].number(i), x[1].number(i)))),
        Op::Compare(kind) => flat(&|i| scalar::compare(*kind, x[0].number(i), x[1].number(i)).into()),
        Op::Select => flat(&|i| if x[0].bits[i] != 0 { x[1].bits[i] } else { x[2].bits[i] }),
        Op::Convert(_) => flat(&|i| dtype.encode(x[0].number(i))),
        Op::Broadcast { axes, .. } => moved(&|index| *index = axes.sizes(index)),
        Op::Reshape(_) | Op::StopGradient | Op::Check(_) | Op::Barrier | Op::Shard(_) => {
            flat(&|i| x[0].bits[i])
        }
        Op::Transpose(order) => {
            let inverse = order.inverse();
            moved(&|index| *index = inverse.sizes(index))
        }
        Op::Reverse(axes) => moved(&|index| axes.iter().for_each(|a| index[a] = ty.shape[a] - 1 - index[a])),
        &Op::Slice { axis, start, stride, .. } => moved(&|index| index[axis] = start + stride * index[axis]),
        &Op::Pad { axis, low, interior, .. } => Array::build(ty, |mut index| {
            match array::undilate(index[axis] as i64 - low as i64, interior + 1, x[0].ty.shape[axis]) {
                Some(position) => index[axis] = position,
                None => return x[1].bits[0],
            }
            x[0].at(&index)
        }),
        &Op::Concat(axis) => {
            let outer: usize = ty.shape[..axis].iter().product();
            let rows = (0..outer).flat_map(|row| {
                x.iter().flat_map(move |part| {
                    part.bits[row * (part.bits.len() / outer)..].iter().take(part.bits.len() / outer)
                })
            });
            Array::collect(ty, rows.copied().take(ty.elements()))
        }
        &Op::DynamicSlice { axis, len } => {
            let start = clamp(x[1].number(0), x[0].ty.shape[axis] - len);
            moved(&|index| index[axis] += start)
        }
        &Op::DynamicUpdate(axis) => {
            let len = x[1].ty.shape[axis];
            let start = clamp(x[2].number(0), ty.shape[axis] - len);
            Array::build(ty, |mut index| {
                if !(start..start + len).contains(&index[axis]) {
                    return x[0].at(&index);
                }
                index[axis] -= start;
                x[1].at(&index)
            })
        }
        &Op::Gather(indexing) => moved(&|index| {
            let chosen = take_choice(indexing, x[1], index);
            index.insert(indexing.axis, clamp(chosen, x[0].ty.shape[indexing.axis] - 1));
        }),
        &Op::ScatterAdd(indexing) => scatter(Binary::Add, indexing, x[0], x[1], x[2]),
        &Op::ScatterMax(indexing) => scatter(Binary::Max, indexing, x[0], x[1], x[2]),
        &Op::Reduce(kind, axes) => contract::reduce(kind, axes, x[0], ty),
        &Op::Cumsum(axis) => map_lines(x[0], axis, node, |line| {
            let sums = line.into_iter().scan(dtype.decode(0), |sum, number| {
                *sum = scalar::binary(Binary::Add, *sum, number);
                Some(dtype.encode(*sum))
            });
            sums.collect()
        }),
        &Op::Argsort { axis, descending, .. } => map_lines(x[0], axis, node, |line| {
            let mut positions: Vec<u64> = (0..line.len() as u64).collect();
            positions.sort_by(|&a, &b| {
                let order = scalar::sort_order(line[a as usize], line[b as usize]);
                if descending { order.reverse() } else { order }
            });
            positions
        }),
        Op::Dot(dot) => contract::dot(dot, x[0], x[1], ty),
        Op::Conv(conv) => contract::conv(conv, x[0], x[1], ty),
        Op::Call(function) => Ok(call(function, x)?.remove(0)),
        Op::Scan(..) | Op::While(_) | Op::Cond(_) | Op::Result(..) => {
            unreachable!("the caller keeps the tuples")
        }
        Op::Kernel(kernel) => Err(Error::Run(format!("the interpreter has no kernel {}", kernel.name))),
        Op::Collective(_) => Err(Error::Run("a collective needs the values of all of its members".into())),
    }
}

fn clamp(index: Number, last: usize) -> usize {
    index.as_int().clamp(0, last as i128) as usize
}

/// Removes from a gathered element's `index` the part that runs over `indices`, and returns their entry.
fn take_choice(Indexing { axis, batch }: Indexing, indices: &Array, index: &mut Shape) -> Number {
    let mut entry = Shape::from_slice(&index[..batch]);
    entry.extend(index.drain(axis..axis + indices.ty.rank() - batch));
    indices.number(indices.offset(&entry))
}

fn scatter(kind: Binary, indexing: Indexing, x: &Array, indices: &Array, updates: &Array) -> Result<Array> {
    let mut places: Vec<Number> = (0..x.bits.len()).map(|i| x.number(i)).collect();
    for (position, mut index) in array::indices(&updates.ty.shape).enumerate() {
        let chosen = take_choice(indexing, indices, &mut index).as_int();
        if (0..x.ty.shape[indexing.axis] as i128).contains(&chosen) {
            index.insert(indexing.axis, chosen as usize);
            let place = &mut places[x.offset(&index)];
            *place = scalar::binary(kind, *place, updates.number(position));
        }
    }
    Array::collect(&x.ty, places.into_iter().map(|place| x.ty.dtype.encode(place)))
}

/// Replaces each line of elements along `axis` by a function of the whole line.
fn map_lines(x: &Array, axis: usize, node: &Node, f: impl Fn(Vec<Number>) -> Vec<u64>) -> Result<Array> {
    let mut result = Array::collect(&node.ty, std::iter::repeat_n(0, node.ty.elements()))?;
    let along = Axes::from([axis]);
    let across = along.complement(x.ty.rank());
    let steps = x.offsets(along);
    // A line of the result may be shorter.
    let result_steps = result.offsets(along);
    for (start, result_start) in x.offsets(across).into_iter().zip(result.offsets(across)) {
        let line = steps.iter().map(|step| x.number(start + step)).collect();
        result_steps.iter().zip(f(line)).for_each(|(step, bits)| result.bits[result_start + step] = bits);
    }
    Ok(result)
}
