//! Writes a region as a call. In the function, every array is [flat](super::matrix::Matrix::flat).

use rustc_hash::FxHashMap;

use super::region::Region;
use crate::ir::{Function, Graph, Id, Op, PerNode};
use crate::passes::fusion::Fusion;
use crate::types::{Axes, Type};

pub fn push(graph: &Graph, region: &Region, new: &mut Graph, renamed: &PerNode<Id>) -> Id {
    let matrix = region.matrix;
    let mut fusion = Fusion::default();
    let mut values = FxHashMap::default();
    for &id in &region.members {
        let node = &graph[id];
        let mut operands = Vec::new();
        for &operand in &node.operands {
            let import = || import(&mut fusion, new, renamed[operand], matrix.flat(&graph[operand].ty));
            operands.push(*values.entry(operand).or_insert_with(import));
        }
        let body = &mut fusion.body;
        let own = match node.op {
            Op::Reshape(_) => operands[0],
            Op::Broadcast { axes, .. } => {
                let axes = matrix.flat_axes(&graph[node.operands[0]].ty, axes, &node.ty);
                repeated(body, operands[0], axes.expect("each member fits"), matrix.flat(&node.ty))
            }
            Op::Reduce(kind, _) => {
                body.push(Op::Reduce(kind, [usize::from(matrix.rows > 1)].into()), &operands)
            }
            _ => body.push(node.op.clone(), &operands),
        };
        values.insert(id, own);
    }
    fusion.call(new, Function::FUSED_ROWS, values[&region.root], graph[region.root].ty.shape.clone())
}

/// A value of the `outer` graph, as a `ty`. A number is repeated only here.
fn import(fusion: &mut Fusion, outer: &mut Graph, id: Id, ty: Type) -> Id {
    if let Op::Constant(bits, _) = outer[id].op {
        return fusion.body.push(Op::Constant(bits, ty), &[]);
    }
    let input = fusion.input(outer, id, ty.shape.clone());
    repeated(&mut fusion.body, input, Axes::default(), ty)
}

fn repeated(body: &mut Graph, x: Id, axes: Axes, ty: Type) -> Id {
    if body[x].ty.elements() == ty.elements() {
        x
    } else {
        body.push(Op::Broadcast { axes, shape: ty.shape }, &[x])
    }
}
