//! Enforces the parameter limit on single ops, which no cut can divide.

use std::borrow::Cow;

use indexmap::IndexMap;
use rustc_hash::FxHashMap;

use crate::ir::{Function, Graph, Id, Node, Op};
use crate::passes::flow::Flow;
use crate::types::{DType, Type};

/// Wider concatenations compile slowly, and their parts often repeat.
pub const MAX_OPERANDS: usize = 64;

/// A concatenation that could not fit in a segment, beside the scalars, becomes a tree of smaller ones. Any other such
/// op takes and gives its arrays packed into a few vectors.
pub fn narrow_wide_ops(graph: &Graph, limit: usize) -> Cow<'_, Graph> {
    let width = MAX_OPERANDS.min(limit - 1);
    let is_wide = |node: &Node| match node.op.is_tuple() {
        true => node.operands.len() >= limit || node.op.result_type(limit).is_some(),
        false => node.operands.len() > width,
    };
    if !graph.iter().any(|(_, node)| is_wide(node)) {
        return Cow::Borrowed(graph);
    }
    let mut unpacked = FxHashMap::<Id, Vec<Id>>::default();
    Cow::Owned(graph.map_nodes(|new, id, renamed| {
        let node = &graph[id];
        let operands: Vec<Id> = node.operands.iter().map(|&id| renamed[id]).collect();
        match &node.op {
            Op::Result(number, _) if unpacked.contains_key(&node.operands[0]) => {
                unpacked[&node.operands[0]][*number]
            }
            op if !is_wide(node) => new.push(op.clone(), &operands),
            op @ Op::Concat(_) => concat(new, op, operands, width),
            op => unpacked.entry(id).or_insert(packed_call(new, op, &operands, width))[0],
        }
    }))
}

/// Whether the node is one of a tree's widest concatenations, and joins only what is stored already. Each of those is a segment,
/// so that they share one program. In one segment together, they would take time to compile for every operand.
pub fn is_full_join(flow: &Flow, id: Id) -> bool {
    let graph = flow.graph;
    matches!(graph[id].op, Op::Concat(_))
        && graph[id].operands.len() == MAX_OPERANDS
        && flow.sources(id).all(|source| matches!(graph[source].op, Op::Input(..) | Op::Concat(_)))
}

fn concat(graph: &mut Graph, op: &Op, mut parts: Vec<Id>, width: usize) -> Id {
    while parts.len() > width {
        parts = parts.chunks(width).map(|part| graph.push(op.clone(), part)).collect();
    }
    graph.push(op.clone(), &parts)
}

fn packed_call(graph: &mut Graph, op: &Op, operands: &[Id], width: usize) -> Vec<Id> {
    let types_of = |graph: &Graph, ids: &[Id]| Vec::from_iter(ids.iter().map(|&id| graph[id].ty.clone()));
    let (vectors, mut body) = (pack(graph, operands, width), Graph::default());
    let inputs: Vec<Id> = types_of(graph, &vectors).into_iter().map(|ty| body.push_input(ty)).collect();
    let arguments = unpack(&mut body, &inputs, &types_of(graph, operands));
    let results = body.push_results(op.clone(), &arguments);
    let types = types_of(&body, &results);
    // An empty vector more keeps the call a tuple, whose body the later passes visit.
    let empty = body.push(Op::Constant(0, Type::tuple()), &[]);
    body.outputs = [pack(&mut body, &results, width), vec![empty]].concat();
    let call = Op::Call(Function::new("packed", body, None).expect("inlining has made room to nest"));
    let vectors = graph.push_results(call, &vectors);
    unpack(graph, &vectors, &types)
}

/// There are five, which is within any limit.
fn packed_dtype(dtype: DType) -> DType {
    if dtype.is_float() { dtype } else { DType::I64 }
}

fn pack(graph: &mut Graph, arrays: &[Id], width: usize) -> Vec<Id> {
    let mut parts = IndexMap::<DType, Vec<Id>>::new();
    for &array in arrays {
        let (dtype, len) = (packed_dtype(graph[array].ty.dtype), graph[array].ty.elements());
        let flat = graph.push(Op::Reshape([len][..].into()), &[array]);
        parts.entry(dtype).or_default().push(graph.push(Op::Convert(dtype), &[flat]));
    }
    parts.into_values().map(|parts| concat(graph, &Op::Concat(0), parts, width)).collect()
}

fn unpack(graph: &mut Graph, vectors: &[Id], types: &[Type]) -> Vec<Id> {
    let mut ends = IndexMap::<DType, usize>::new();
    let array = |ty: &Type| {
        let (entry, len) = (ends.entry(packed_dtype(ty.dtype)), ty.elements());
        let (vector, end) = (vectors[entry.index()], entry.or_default());
        let start = std::mem::replace(end, *end + len);
        let flat = graph.push(Op::Slice { axis: 0, start, len, stride: 1 }, &[vector]);
        let flat = graph.push(Op::Convert(ty.dtype), &[flat]);
        graph.push(Op::Reshape(ty.shape.clone()), &[flat])
    };
    types.iter().map(array).collect()
}
