//! A step's graph, split into its form and the quantities in it. Steps that differ only in sizes have one form.

use std::mem::discriminant;

use smallvec::SmallVec;

use crate::ir::{Fingerprint, Graph, Node, Op, Scan};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Quantity {
    /// The length of an axis or of a scan.
    Size(usize),
    /// Any other number that may follow from a size, such as an offset, or the divisor of a mean.
    Setting(u64),
}

impl Quantity {
    pub fn size(self) -> Option<usize> {
        if let Quantity::Size(size) = self { Some(size) } else { None }
    }
}

/// The sizes of the node's axes, and then those of its op's numbers that may vary.
pub fn quantities_of(node: &Node) -> SmallVec<[Quantity; 8]> {
    let mut quantities = SmallVec::from_iter(node.ty.shape.iter().map(|&size| Quantity::Size(size)));
    match &node.op {
        Op::Scan(_, scan) => quantities.push(Quantity::Size(scan.length)),
        &Op::Constant(bits, _) => quantities.push(Quantity::Setting(bits)),
        &Op::Slice { start: offset, .. } | &Op::Pad { low: offset, .. } => {
            quantities.push(Quantity::Setting(offset as u64));
        }
        _ => {}
    }
    quantities
}

/// The node's own, and those of its functions.
pub fn count_quantities(node: &Node) -> usize {
    let inner = node.op.functions().iter().flat_map(|function| function.body.iter());
    quantities_of(node).len() + inner.map(|(_, node)| count_quantities(node)).sum::<usize>()
}

/// Adds each node's quantities, followed by those of its functions, and gives a hash of all else.
pub fn form_of(graph: &Graph, quantities: &mut Vec<Quantity>) -> Fingerprint {
    let describe = |(_, node): (_, &Node)| {
        quantities.extend(quantities_of(node));
        let functions = Vec::from_iter(node.op.functions().iter().map(|it| form_of(&it.body, quantities)));
        let Node { op, operands, ty } = node;
        Fingerprint::of(&(discriminant(op), fixed_settings(op), functions, operands, ty.dtype, ty.rank()))
    };
    Fingerprint::of(&(Vec::from_iter(graph.iter().map(describe)), &graph.outputs))
}

/// What must stay as it is for a padded program to serve again.
fn fixed_settings(op: &Op) -> Fingerprint {
    match op {
        Op::Scalar(..) | Op::Scalars(..) | Op::Constant(..) | Op::Random(_) | Op::Reshape(_) => {
            Fingerprint(0)
        }
        Op::Call(function) => Fingerprint::of(&(&function.name, &function.attributes)),
        Op::While(_) | Op::Cond(_) => Fingerprint(0),
        Op::Input(number, _) | Op::Iota(number, _) | Op::Result(number, _) => Fingerprint::of(number),
        Op::Broadcast { axes, .. } => Fingerprint::of(axes),
        Op::Slice { axis, stride: step, .. } | Op::Pad { axis, interior: step, .. } => {
            Fingerprint::of(&(axis, step))
        }
        Op::DynamicSlice { axis, .. } => Fingerprint::of(axis),
        Op::Argsort { axis, descending, first } => Fingerprint::of(&(axis, descending, first.is_some())),
        Op::Scan(_, scan) => Fingerprint::of(&Scan { length: 0, ..*scan }),
        Op::Conv(conv) => {
            let windows =
                conv.windows.iter().map(|it| (it.stride, it.low, it.input_dilation, it.kernel_dilation));
            Fingerprint::of(&(conv.groups, conv.numerics, Vec::from_iter(windows)))
        }
        _ => Fingerprint::of(op),
    }
}
