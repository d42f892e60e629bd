//! Writes a region as a call. In the function, every array is [flat](Matrix::flat).

use indexmap::IndexMap;
use rustc_hash::FxHashMap;

use super::matrix::Matrix;
use super::region::Region;
use crate::ir::{Function, Graph, Id, Op, PerNode};
use crate::types::{Axes, Type};

pub fn push(graph: &Graph, region: &Region, new: &mut Graph, renamed: &PerNode<Id>) -> Id {
    let matrix = region.matrix;
    let mut body = Body { graph: Graph::default(), arguments: IndexMap::new(), matrix };
    let mut values = FxHashMap::default();
    for &id in &region.members {
        let node = &graph[id];
        let mut operands = Vec::new();
        for &operand in &node.operands {
            operands.push(*values.entry(operand).or_insert_with(|| body.import(new, renamed[operand])));
        }
        let own = match node.op {
            Op::Reshape(_) => operands[0],
            Op::Broadcast { axes, .. } => {
                let axes = matrix.flat_axes(&graph[node.operands[0]].ty, axes, &node.ty);
                body.repeated(operands[0], axes.expect("each member fits"), &node.ty)
            }
            Op::Reduce(kind, _) => {
                body.graph.push(Op::Reduce(kind, [usize::from(matrix.rows > 1)].into()), &operands)
            }
            _ => body.graph.push(node.op.clone(), &operands),
        };
        values.insert(id, own);
    }
    body.graph.outputs = vec![values[&region.root]];
    let function = Function::new(Function::FUSED_ROWS, body.graph, None).expect("it calls nothing");
    let result =
        new.push(Op::Call(function), &Vec::from_iter(body.arguments.into_values().map(|it| it.outside)));
    new.push(Op::Reshape(graph[region.root].ty.shape.clone()), &[result])
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Source {
    Scalar(usize),
    Array(Id),
}

/// A value that is passed to the call, and the function's input that takes it.
struct Argument {
    outside: Id,
    inside: Id,
}

struct Body {
    graph: Graph,
    /// One for each value. Some versions of XLA abort on a fusion that takes one twice.
    arguments: IndexMap<(Source, Type), Argument>,
    matrix: Matrix,
}

impl Body {
    /// A value of the `outer` graph. A number is repeated only here.
    fn import(&mut self, outer: &mut Graph, id: Id) -> Id {
        let node = outer[id].clone();
        let (source, ty) = match node.op {
            Op::Constant(bits, _) => {
                return self.graph.push(Op::Constant(bits, self.matrix.flat(&node.ty)), &[]);
            }
            Op::Scalar(number, _) => (Source::Scalar(number), Type::scalar(node.ty.dtype)),
            _ => (Source::Array(outer.unreshaped(id)), node.ty.clone()),
        };
        let ty = self.matrix.flat(&ty);
        let add = || {
            let value = match source {
                Source::Scalar(number) => outer.push(Op::Scalar(number, Type::scalar(ty.dtype)), &[]),
                Source::Array(id) => id,
            };
            let outside = outer.push(Op::Reshape(ty.shape.clone()), &[value]);
            Argument { outside, inside: self.graph.push_input(ty.clone()) }
        };
        let input = self.arguments.entry((source, ty.clone())).or_insert_with(add).inside;
        self.repeated(input, Axes::default(), &node.ty)
    }

    /// `x` with as many elements as `ty`.
    fn repeated(&mut self, x: Id, axes: Axes, ty: &Type) -> Id {
        if self.graph[x].ty.elements() == ty.elements() {
            return x;
        }
        self.graph.push(Op::Broadcast { axes, shape: self.matrix.flat(ty).shape }, &[x])
    }
}
