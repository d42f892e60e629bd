//! Calls of the CPU's kernels in place of named functions.
//!
//! Such a kernel gets dense operands. Its description is a [`Unit`](super::Unit)'s number, any settings of its own, and then
//! the sizes of its operands.

use super::attention::{Operands, Options};
use super::call::Call;
use super::{ATTENTION, ATTENTION_GRADIENTS, ATTENTION_MASK_GRADIENT, MIN_ELEMENTS};
use crate::ir::{Graph, Id, Kernel, Op};
use crate::target::Target;
use crate::types::{DType, Type};

/// Pushes a call of the kernel with this name, and gives its results.
pub fn push_kernel(
    graph: &mut Graph,
    target: &Target,
    (name, settings): (&str, &[i64]),
    operands: &[Id],
    results: Vec<Type>,
) -> Vec<Id> {
    let mut description = vec![target.widest_unit as i64];
    description.extend(settings);
    for &operand in operands {
        description.extend(graph[operand].ty.shape.iter().map(|&size| size as i64));
    }
    graph.push_results(Op::Kernel(Kernel::described(name, description, results).into()), operands)
}

/// A kernel of the function's name that takes its operands as they are, unless one is empty.
pub fn directly(call: &Call, target: &Target) -> Option<Graph> {
    if call.operand_types().iter().any(|ty| ty.elements() == 0) {
        return None;
    }
    let mut graph = call.new_graph();
    let operands = graph.inputs().to_vec();
    graph.outputs =
        push_kernel(&mut graph, target, (&call.function.name, &[]), &operands, call.result_types());
    Some(graph)
}

/// The kernel reads keys, values and a mask in half precision too, and gives `f32`s.
pub fn attention(call: &Call, target: &Target) -> Option<Graph> {
    let (mut graph, options, operands) = attention_operands(call, 0)?;
    let results = call.result_types().iter().map(|ty| ty.with_dtype(DType::F32)).collect();
    let results = push_kernel(&mut graph, target, (ATTENTION, &options), &operands, results);
    Some(giving(graph, &results, call))
}

/// The kernels compute the weights again, and so need neither of the forward results. Heads that share a mask would all add to
/// its gradient, so that has a kernel of its own, which XLA drops if nothing reads it.
pub fn attention_gradients(call: &Call, target: &Target) -> Option<Graph> {
    let (mut graph, options, operands) = attention_operands(call, 1)?;
    let mut types = Vec::from_iter(call.result_types().iter().map(|ty| ty.with_dtype(DType::F32)));
    let of_mask = types.split_off(3);
    let mut results = push_kernel(&mut graph, target, (ATTENTION_GRADIENTS, &options), &operands, types);
    if !of_mask.is_empty() {
        results.extend(push_kernel(
            &mut graph,
            target,
            (ATTENTION_MASK_GRADIENT, &options),
            &operands,
            of_mask,
        ));
    }
    Some(giving(graph, &results, call))
}

/// The start of a replacement, the options as words, and the operands with so many `more` after them. The query and those
/// are `f32`.
fn attention_operands(call: &Call, more: usize) -> Option<(Graph, [i64; 2], Vec<Id>)> {
    let options = Options::of(&call.function.attributes)?;
    let mut graph = call.new_graph();
    let mut inputs = graph.inputs().to_vec().into_iter();
    let mut operands = Operands::take(options, &mut inputs)?;
    let types = graph.types_of(&[operands.query, operands.key, operands.value]);
    let is_suited = types.iter().all(|ty| ty.dtype.widened() == DType::F32 && ty.elements() > 0)
        && call.operand_types().iter().any(|ty| ty.elements() >= MIN_ELEMENTS);
    drop(types);
    if !is_suited {
        return None;
    }
    operands.query = graph.convert(operands.query, DType::F32);
    let mut list = Vec::from_iter(operands.list().into_iter().copied());
    for input in inputs.take(more) {
        list.push(graph.convert(input, DType::F32));
    }
    Some((graph, bytemuck::cast(options), list))
}

/// The graph with these results, in the dtypes of the call's.
fn giving(mut graph: Graph, results: &[Id], call: &Call) -> Graph {
    for (&result, ty) in results.iter().zip(call.result_types()) {
        let output = graph.convert(result, ty.dtype);
        graph.outputs.push(output);
    }
    graph
}
