//! Keeps a convolutional network's activations channels last from its first layer to its last.
//!
//! The DSL transposes around each convolution. Here a transpose only changes a value's pending order; ops that
//! can work in any order follow their operands, and the two transposes between neighbouring convolutions cancel.

use rustc_hash::FxHashMap;

use crate::ir::{Graph, Id, Indexing, Node, Op, PerNode};
use crate::types::{Axes, Type};

/// A value of the old graph is `stored`, in the new one, transposed by `order`.
#[derive(Clone, Copy)]
struct Placed {
    stored: Id,
    order: Axes,
}

struct Sinker<'a> {
    old: &'a Graph,
    new: Graph,
    placed: PerNode<Placed>,
    rearranged: FxHashMap<(Id, Axes), Id>,
}

pub fn sink_transposes(old: &Graph) -> Graph {
    let mut sinker =
        Sinker { old, new: Graph::default(), placed: PerNode::new(), rearranged: FxHashMap::default() };
    for (id, node) in old.iter() {
        sinker.new.attribute_to(node.origin);
        let placed = sinker.place(node);
        sinker.placed.push(placed);
        // Beside its convolution, the transpose of a kernel's gradient costs nothing.
        if moves_batch(placed.order) && matches!(sinker.new[placed.stored].op, Op::Conv(_)) {
            sinker.plain(id);
        }
    }
    sinker.new.outputs = old.outputs.iter().map(|&output| sinker.plain(output)).collect();
    sinker.new
}

/// Such an order is that of a kernel, not of an activation.
fn moves_batch(order: Axes) -> bool {
    order.iter().next().is_some_and(|first| first != 0)
}

/// The order of an image of this rank that is stored with its channels last.
fn channels_last(rank: usize) -> Axes {
    (0..rank).map(|axis| if axis == 1 { rank - 1 } else { axis.saturating_sub(1) }).collect()
}

impl Sinker<'_> {
    fn place(&mut self, node: &Node) -> Placed {
        if let Op::Transpose(order) = node.op {
            let x = self.placed[node.operands[0]];
            return Placed { stored: x.stored, order: order.iter().map(|axis| x.order.at(axis)).collect() };
        }
        if let Some(placed) = self.follow_image(node).or_else(|| self.follow_operands(node)) {
            return placed;
        }
        let operands: Vec<Id> = node.operands.iter().map(|&operand| self.plain(operand)).collect();
        Placed { stored: self.new.push(node.op.clone(), &operands), order: Axes::all(node.ty.rank()) }
    }

    /// An op that only adds, splits or merges the spatial axes of an image, as upsampling and its gradient do, leaves its channels last.
    fn follow_image(&mut self, node: &Node) -> Option<Placed> {
        let &[operand] = &node.operands[..] else { return None };
        let image = self.placed[operand];
        let old_shape = &self.old[operand].ty.shape;
        if old_shape.len() < 3 || image.order != channels_last(old_shape.len()) {
            return None;
        }
        let order = channels_last(node.ty.rank());
        let shape = order.inverse().sizes(&node.ty.shape);
        let op = match node.op {
            Op::Reshape(_) if node.ty.shape.starts_with(&old_shape[..2]) => Op::Reshape(shape),
            Op::Broadcast { axes, .. } if axes.at(1) == 1 => {
                let axes = image.order.inverse().iter().map(|axis| order.at(axes.at(axis))).collect();
                Op::Broadcast { axes, shape }
            }
            _ => return None,
        };
        Some(Placed { stored: self.new.push(op, &[image.stored]), order })
    }

    /// Runs the op in its operands' pending order, if they can agree on one and the op allows it.
    fn follow_operands(&mut self, node: &Node) -> Option<Placed> {
        let rank = self.old[*node.operands.first()?].ty.rank();
        let takes_any_order = |id: Id| {
            let is_repeated =
                matches!(self.old[id].op, Op::Broadcast { .. } | Op::Constant(..) | Op::Scalar(..));
            is_repeated && self.placed[id].order.is_increasing()
        };
        let arrays =
            node.operands.iter().filter(|&&id| self.old[id].ty.rank() == rank && !takes_any_order(id));
        let mut orders = arrays.map(|&id| self.placed[id].order);
        let last = channels_last(rank);
        // An image that is channels last is on its way between convolutions, so the other operands give way.
        let order = match rank > 3 && orders.clone().any(|order| order == last) {
            true => last,
            false => {
                orders.next().filter(|&first| !first.is_increasing() && orders.all(|other| other == first))?
            }
        };
        if moves_batch(order) {
            return None;
        }
        let (mut op, mut result_order) = (node.op.clone(), order);
        match &mut op {
            Op::Slice { axis, .. }
            | Op::Pad { axis, .. }
            | Op::Concat(axis)
            | Op::DynamicSlice { axis, .. } => *axis = order.at(*axis),
            Op::Gather(Indexing { axis, batch: 0 }) | Op::ScatterAdd(Indexing { axis, batch: 0 })
                if self.old[node.operands[1]].ty.rank() == 1 =>
            {
                *axis = order.at(*axis)
            }
            Op::Reduce(_, axes) => {
                let kept: Axes = axes.complement(rank).iter().map(|axis| order.at(axis)).collect();
                *axes = kept.complement(rank);
                result_order = axes.complement(rank).positions(kept);
            }
            op if op.is_elementwise() => {}
            _ => return None,
        }
        let operands: Vec<Id> = node
            .operands
            .iter()
            .map(|&id| if self.old[id].ty.rank() == rank { self.in_order(id, order) } else { self.plain(id) })
            .collect();
        Some(Placed { stored: self.new.push(op, &operands), order: result_order })
    }

    fn plain(&mut self, id: Id) -> Id {
        self.in_order(id, Axes::all(self.old[id].ty.rank()))
    }

    /// What gives the value when transposed by `order`.
    fn in_order(&mut self, id: Id, order: Axes) -> Id {
        let (placed, node) = (self.placed[id], &self.old[id]);
        if placed.order == order {
            return placed.stored;
        }
        if let Some(&known) = self.rearranged.get(&(id, order)) {
            return known;
        }
        let ty = Type { dtype: node.ty.dtype, shape: order.inverse().sizes(&node.ty.shape) };
        let rearranged = match node.op {
            Op::Constant(bits, _) => self.new.push(Op::Constant(bits, ty), &[]),
            Op::Scalar(number, _) => self.new.push(Op::Scalar(number, ty), &[]),
            Op::Broadcast { axes, .. } => {
                let targets: Axes = axes.iter().map(|axis| order.at(axis)).collect();
                let (sorted, x) =
                    (targets.complement(ty.rank()).complement(ty.rank()), self.plain(node.operands[0]));
                let x = if targets == sorted {
                    x
                } else {
                    self.new.push(Op::Transpose(targets.positions(sorted)), &[x])
                };
                self.new.push(Op::Broadcast { axes: sorted, shape: ty.shape }, &[x])
            }
            _ => self.new.push(
                Op::Transpose(order.inverse().iter().map(|axis| placed.order.at(axis)).collect()),
                &[placed.stored],
            ),
        };
        self.rearranged.insert((id, order), rearranged);
        rearranged
    }
}
