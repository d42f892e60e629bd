//! A step's graph, split into its form and the quantities in it. Steps that differ only in sizes have one form.

use std::mem::discriminant;

use smallvec::SmallVec;

use crate::ir::{Digest, Fingerprint, Graph, Node, Op, Scan, Window};

pub struct Form {
    /// Of all but the quantities.
    pub hash: Fingerprint,
    /// Each node's, followed by those of its functions.
    pub quantities: Vec<Quantity>,
    /// Of what else a padded graph depends on: the numbers of its scalars, and whether each window [passes the end](passes_the_end).
    pub(super) rest: Fingerprint,
}

impl Form {
    /// `weights` are [the step's](crate::passes::step::Step::weights).
    pub fn of(graph: &Graph, weights: Fingerprint) -> Form {
        let mut reader = Reader::default();
        reader.form.add(weights);
        reader.read(graph);
        Form {
            hash: reader.form.fingerprint(),
            quantities: reader.quantities,
            rest: reader.rest.fingerprint(),
        }
    }
}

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

    pub fn bits(self) -> u64 {
        match self {
            Quantity::Size(size) => size as u64,
            Quantity::Setting(bits) => bits,
        }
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

/// Whether it may slide past the image. With a dilated one, `high` changes with the size, and the padded graph must not.
pub fn passes_the_end(window: &Window) -> bool {
    window.high > 0 || window.input_dilation > 1
}

#[derive(Default)]
struct Reader {
    form: Digest,
    quantities: Vec<Quantity>,
    rest: Digest,
}

impl Reader {
    fn read(&mut self, graph: &Graph) {
        self.form.add((graph.len(), &graph.outputs));
        for (_, node) in graph.iter() {
            let Node { op, operands, ty, .. } = node;
            self.quantities.extend(quantities_of(node));
            self.form.add((discriminant(op), operands, ty.dtype, ty.rank()));
            self.read_settings(op);
            for function in op.functions() {
                self.read(&function.body);
            }
        }
    }

    /// Those that are no quantities.
    fn read_settings(&mut self, op: &Op) {
        let Reader { form, rest, .. } = self;
        match op {
            Op::Constant(..) | Op::Random(_) | Op::Reshape(_) | Op::While(_) | Op::Cond(_) => {}
            Op::Scalar(number, _) => rest.add(number),
            Op::Scalars(first, ty) => rest.add((first, ty.elements())),
            Op::Call(function) => form.add((&function.name, &function.attributes)),
            Op::Input(number, _) | Op::Iota(number, _) | Op::Result(number, _) => form.add(number),
            Op::Broadcast { axes, .. } => form.add(axes),
            Op::Slice { axis, stride: step, .. } | Op::Pad { axis, interior: step, .. } => {
                form.add((axis, step))
            }
            Op::DynamicSlice { axis, .. } => form.add(axis),
            Op::Argsort { axis, descending, first } => form.add((axis, descending, first.is_some())),
            Op::Scan(_, scan) => form.add(Scan { length: 0, ..*scan }),
            Op::Conv(conv) => {
                form.add((conv.groups, conv.numerics));
                for window in &conv.windows {
                    form.add((window.stride, window.low, window.input_dilation, window.kernel_dilation));
                    rest.add(passes_the_end(window));
                }
            }
            _ => form.add(op),
        }
    }
}
