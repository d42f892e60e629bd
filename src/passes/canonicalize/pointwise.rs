//! Grouped convolutions whose window does not slide, as batched products: those of 1 by 1, and their gradients.
//!
//! XLA does this itself only without groups. With them, it runs a convolution for each group, and so does cuDNN.

use crate::ir::{Conv, Dot, Graph, Id, Op, Window, dilated};
use crate::types::{Axes, Number, Shape, Type};

pub fn as_products(old: &Graph) -> Graph {
    old.map_nodes(|graph, id, renamed| {
        let node = &old[id];
        let product = match &node.op {
            Op::Conv(conv) if conv.groups > 1 && node.ty.elements() > 0 => {
                as_product(graph, conv, [0, 1].map(|side| renamed[node.operands[side]]), &node.ty)
            }
            _ => None,
        };
        product.unwrap_or_else(|| graph.push_renamed(node, renamed))
    })
}

/// What a product does with one spatial axis.
#[derive(Clone, Copy)]
enum Role {
    /// The kernel has one tap, which meets every `stride`th element.
    Kept { stride: usize, len: usize },
    /// It has one tap, and the image is padded or dilated. The result can be instead.
    Padded { low: usize, high: usize, interior: usize },
    /// The result has one position, whose taps meet every `stride`th element.
    Summed { stride: usize, len: usize },
}

impl Role {
    fn of(window: &Window, [size, taps, positions]: [usize; 3]) -> Option<Role> {
        let Window { stride, low, high, input_dilation, kernel_dilation } = *window;
        let stays_inside = |len, stride| low == 0 && input_dilation == 1 && dilated(len, stride) <= size;
        if taps == 1 && stays_inside(positions, stride) {
            Some(Role::Kept { stride, len: positions })
        } else if taps == 1 && stride == 1 && size > 0 {
            Some(Role::Padded {
                low: low.try_into().ok()?,
                high: high.try_into().ok()?,
                interior: input_dilation - 1,
            })
        } else if positions == 1 && stays_inside(taps, kernel_dilation) {
            Some(Role::Summed { stride: kernel_dilation, len: taps })
        } else {
            None
        }
    }
}

/// `None` if the window slides, or if a value would be past a limit.
fn as_product(graph: &mut Graph, conv: &Conv, [mut image, kernel]: [Id; 2], result: &Type) -> Option<Id> {
    let spatial = conv.windows.len();
    let sizes =
        |axis: usize| [graph[image].ty.shape[axis + 1], graph[kernel].ty.shape[axis], result.shape[axis + 1]];
    let roles: Vec<Role> =
        (0..spatial).map(|axis| Role::of(&conv.windows[axis], sizes(axis))).collect::<Option<_>>()?;
    let mut summed = Vec::new();
    for (axis, &role) in (1..).zip(&roles) {
        if let Role::Kept { stride, len } | Role::Summed { stride, len } = role {
            image = graph.try_push(Op::Slice { axis, start: 0, len, stride }, &[image]).ok()?;
        }
        if let Role::Summed { .. } = role {
            summed.push(axis);
        }
    }

    // The image becomes `[batch, spatial.., group, in]`, and the kernel `[summed.., in, group, out]`.
    let inputs = graph[kernel].ty.shape[spatial];
    let outputs = result.shape[spatial + 1] / conv.groups;
    let outer = Shape::from_slice(&graph[image].ty.shape[..=spatial]);
    let taps = Vec::from_iter(summed.iter().map(|&axis| outer[axis]));
    let mut push = |op: Op, operands: &[Id]| graph.try_push(op, operands).ok();
    let image = push(Op::Reshape([&outer[..], &[conv.groups, inputs]].concat().into()), &[image])?;
    let kernel = push(Op::Reshape([&taps[..], &[inputs, conv.groups, outputs]].concat().into()), &[kernel])?;
    let dot = Dot {
        batch: [[spatial + 1].into(), [taps.len() + 1].into()],
        contract: [summed.iter().copied().chain([spatial + 2]).collect(), Axes::all(taps.len() + 1)],
        numerics: conv.numerics,
    };
    let by_group = push(Op::Dot(dot), &[image, kernel])?;
    let free = 1 + spatial - summed.len();
    let by_position = push(Op::Transpose((1..=free).chain([0, free + 1]).collect()), &[by_group])?;
    let unpadded = (0..=spatial).map(|axis| if summed.contains(&axis) { 1 } else { outer[axis] });
    let mut product = push(Op::Reshape(unpadded.chain([conv.groups * outputs]).collect()), &[by_position])?;
    for (axis, &role) in (1..).zip(&roles) {
        if let Role::Padded { low, high, interior } = role {
            let zero = push(Op::constant(Number::Int(0), Type::scalar(result.dtype)), &[])?;
            product = push(Op::Pad { axis, low, high, interior }, &[product, zero])?;
        }
    }
    Some(product)
}
