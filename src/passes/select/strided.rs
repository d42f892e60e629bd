//! Sees through the ops that only rearrange an array, to where its elements lie.

use smallvec::{SmallVec, smallvec};

use crate::ir::{Graph, Id, Op, PerNode};

pub type Strides = SmallVec<[isize; 6]>;

/// Element `index` is at `offset + index · strides` of the dense value `base`.
#[derive(Clone)]
pub struct Strided {
    pub base: Id,
    pub offset: isize,
    pub strides: Strides,
}

pub fn dense_strides(shape: &[usize]) -> Strides {
    (1..=shape.len()).map(|next| shape[next..].iter().product::<usize>() as isize).collect()
}

impl Strided {
    pub fn dense(graph: &Graph, id: Id) -> Strided {
        Strided { base: id, offset: 0, strides: dense_strides(&graph[id].ty.shape) }
    }
}

/// Where each node lies. `readers` counts each one's uses.
pub fn of_nodes(graph: &Graph, readers: &PerNode<u32>) -> PerNode<Strided> {
    let mut strided = PerNode::<Strided>::with_capacity(graph.len());
    for (id, node) in graph.iter() {
        let rearranged = node.operands.first().filter(|_| node.ty.elements() > 0).and_then(|&operand| {
            let (x, shape) = (&strided[operand], &graph[operand].ty.shape);
            let (mut offset, mut strides) = (x.offset, x.strides.clone());
            let is_product = matches!(graph[operand].op, Op::Dot(_) | Op::Conv(_));
            match node.op {
                // A kernel writes this transposed for the other readers. Seeing through it would multiply twice.
                Op::Transpose(_) if is_product && readers[operand] == 1 && readers[id] > 1 => return None,
                Op::Transpose(order) => strides = order.iter().map(|axis| x.strides[axis]).collect(),
                Op::Reshape(ref new) => strides = reshaped(shape, &x.strides, new)?,
                Op::Reverse(axes) => axes.iter().for_each(|axis| {
                    offset += (shape[axis] as isize - 1) * strides[axis];
                    strides[axis] *= -1;
                }),
                Op::Slice { axis, start, stride, .. } => {
                    offset += start as isize * strides[axis];
                    strides[axis] *= stride as isize;
                }
                _ => return None,
            }
            Some(Strided { base: x.base, offset, strides })
        });
        strided.push(rearranged.unwrap_or_else(|| Strided::dense(graph, id)));
    }
    strided
}

/// `None` if an axis of `new` would span elements that are not evenly spaced.
fn reshaped(shape: &[usize], strides: &[isize], new: &[usize]) -> Option<Strides> {
    let mut old = shape.iter().zip(strides).filter(|&(&size, _)| size > 1).rev();
    // What is left of the evenly spaced run that the axes are being cut from, innermost first.
    let (mut left, mut step) = (1, 1);
    let mut result: Strides = smallvec![0; new.len()];
    for (axis, &size) in new.iter().enumerate().rev() {
        while left % size != 0 {
            let (&more, &stride) = old.next()?;
            if left == 1 {
                step = stride;
            } else if stride != step * left as isize {
                return None;
            }
            left *= more;
        }
        result[axis] = step;
        (left, step) = (left / size, step * size as isize);
    }
    Some(result)
}
