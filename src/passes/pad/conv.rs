//! Convolution of padded arrays.
//!
//! Zeros in the padding are not enough here, as the window slides them over true elements, and zero times an infinity is NaN. So
//! a branch looks for that case, and then adds up the finite products and counts the others.

use super::builder::{Array, Builder, Extent};
use super::form::passes_the_end;
use crate::ir::{
    Binary, Comparison, Conv, Function, Graph, Id, Numerics, Op, Reduction, Unary, Window, dilated,
};
use crate::types::{Axes, Number, Type};

/// The name of the branches.
const REPAIR: &str = "repair_padded_conv";
const IMAGE: usize = 0;
const KERNEL: usize = 1;

/// Whether it is such a branch, which costs next to nothing unless an operand is not finite.
pub fn is_repair(op: &Op) -> bool {
    matches!(op, Op::Cond([branch, _]) if branch.name == REPAIR)
}

impl Builder<'_> {
    pub fn conv(&mut self, conv: &Conv, x: &[Array], extents: &[Extent]) -> Result<Id, String> {
        let rank = extents.len();
        let [image, kernel] = [&x[IMAGE].extents, &x[KERNEL].extents];
        let channels = [image[rank - 1], kernel[rank - 2], kernel[rank - 1]];
        if conv.groups > 1 && channels.into_iter().any(Extent::varies) {
            return Err("the channels of a grouped `conv` vary".into());
        }
        let window = |(axis, &window): (usize, &Window)| {
            let [size, taps, positions] = [image[axis + 1], kernel[axis], extents[axis + 1]];
            let span = |len: Extent, step: usize| dilated(len.held(), step) as i64;
            let reach = span(positions, window.stride) - 1 + span(taps, window.kernel_dilation);
            let high = reach - window.low - span(size, window.input_dilation);
            if [size, taps, positions].into_iter().any(Extent::varies) {
                Window { high, ..window }
            } else {
                window
            }
        };
        let op = Op::Conv(Conv { windows: conv.windows.iter().enumerate().map(window).collect(), ..*conv });
        let operands =
            [IMAGE, KERNEL].map(|side| Array { id: self.zeroed(&x[side], side), ..x[side].clone() });
        let plain = self.graph.try_push(op.clone(), &[operands[IMAGE].id, operands[KERNEL].id])?;

        let meets_padding = |(window, size): (&Window, &Extent)| size.varies() && passes_the_end(window);
        let witness = match self.ty(plain).dtype.is_float() {
            // A kernel's gradient, which is small.
            true if kernel[..rank - 2].iter().any(|taps| taps.varies()) => plain,
            true if conv.windows.iter().zip(&image[1..]).any(meets_padding) => operands[KERNEL].id,
            _ => return Ok(plain),
        };
        let is_nonfinite = self.is_nonfinite(witness);
        let needs_repair = self.graph.push(Op::Reduce(Reduction::Max, Axes::all(rank)), &[is_nonfinite]);
        Ok(self.repaired(needs_repair, plain, &op, &operands))
    }

    /// An operand with zeros in the padding of each axis that is summed over.
    fn zeroed(&mut self, x: &Array, side: usize) -> Id {
        let rank = x.extents.len();
        self.masked(x, if side == IMAGE { 1..rank } else { 0..rank - 1 }, Number::Int(0))
    }

    /// `plain`, unless `needs_repair`.
    fn repaired(&mut self, needs_repair: Id, plain: Id, op: &Op, x: &[Array; 2]) -> Id {
        // A convolution reads through a transpose for nothing, but a branch would have it written out.
        let sources = x.each_ref().map(|x| match self.graph[x.id].op {
            Op::Transpose(order) => (self.graph[x.id].operands[0], Some(order)),
            _ => (x.id, None),
        });
        let operands = [plain, sources[IMAGE].0, sources[KERNEL].0];
        let mut keep = Graph::default();
        let inputs = operands.map(|id| keep.push_input(self.ty(id)));
        keep.outputs = vec![inputs[0]];

        let mut repair = Builder::new(self.scalars);
        repair.graph = keep.clone();
        let own = [IMAGE, KERNEL].map(|side| {
            let source = inputs[1 + side];
            let id =
                sources[side].1.map_or(source, |order| repair.graph.push(Op::Transpose(order), &[source]));
            Array { id, ..x[side].clone() }
        });
        repair.graph.outputs = vec![repair.without_padding(op, &own)];
        let bodies = [repair.graph, keep];

        let unbuilt = Function::new(REPAIR, Graph::default(), None).expect("it calls nothing");
        let operands = [&[needs_repair], &operands[..]].concat();
        self.control_flow(&Op::Cond([unbuilt.clone(), unbuilt]), &bodies, operands, Extent::fixed(0))[0]
    }

    /// The convolution over only the pairs of true elements.
    fn without_padding(&mut self, op: &Op, x: &[Array; 2]) -> Id {
        let dtype = self.ty(x[IMAGE].id).dtype;
        let signs = x.each_ref().map(|x| self.sign_or_zero(x.id));
        let marks = x.each_ref().map(|x| self.is_nonfinite(x.id));
        // How many products have a factor on this side that is not finite, and the sum of the signs of the infinite ones.
        let tallies = [(IMAGE, KERNEL), (KERNEL, IMAGE)].map(|(side, other)| {
            let marks = self.graph.push(Op::Convert(dtype.widened()), &[marks[side]]);
            let infinities = self.binary(Binary::Mul, marks, signs[side]);
            let ones = Array { id: self.constant(1, signs[other]), ..x[other].clone() };
            let pairs = [[marks, self.zeroed(&ones, other)], [infinities, signs[other]]];
            pairs.map(|pair| self.graph.push(op.map_numerics(Numerics::rounded), &[pair[side], pair[other]]))
        });
        let [count, balance] = [0, 1].map(|kind| {
            let total = self.binary(Binary::Add, tallies[IMAGE][kind], tallies[KERNEL][kind]);
            // A device may convolve by a method that is not exact.
            self.graph.push(Op::Unary(Unary::Round), &[total])
        });
        let finite = [IMAGE, KERNEL].map(|side| {
            let zeros = self.constant(0, x[side].id);
            self.graph.push(Op::Select, &[marks[side], zeros, x[side].id])
        });
        let sum = self.graph.push(op.clone(), &finite);
        self.with_nonfinite(sum, count, balance)
    }

    /// `sum` with `count` more terms that are not finite. They give an infinity if all have its sign, and otherwise NaN.
    fn with_nonfinite(&mut self, sum: Id, count: Id, balance: Id) -> Id {
        let [zero, infinity, nan] =
            [0.0, f64::INFINITY, f64::NAN].map(|value| self.float(value, self.ty(count)));
        let size = self.graph.push(Op::Unary(Unary::Abs), &[balance]);
        let agree = self.compare(Comparison::Eq, size, count);
        let signed = self.binary(Binary::Mul, balance, infinity);
        let nonfinite = self.graph.push(Op::Select, &[agree, signed, nan]);
        let nonfinite = self.graph.push(Op::Convert(self.ty(sum).dtype), &[nonfinite]);
        let is_finite = self.compare(Comparison::Eq, count, zero);
        self.graph.push(Op::Select, &[is_finite, sum, nonfinite])
    }

    /// In at least `f32`, and 0 for NaN.
    fn sign_or_zero(&mut self, x: Id) -> Id {
        let zero = self.constant(0, x);
        let dtype = self.ty(x).dtype.widened();
        let [above, below] = [Comparison::Gt, Comparison::Lt].map(|kind| {
            let holds = self.compare(kind, x, zero);
            self.graph.push(Op::Convert(dtype), &[holds])
        });
        self.binary(Binary::Sub, above, below)
    }

    fn is_nonfinite(&mut self, x: Id) -> Id {
        let size = self.graph.push(Op::Unary(Unary::Abs), &[x]);
        let infinity = self.float(f64::INFINITY, self.ty(x));
        let is_finite = self.compare(Comparison::Lt, size, infinity);
        self.graph.push(Op::Unary(Unary::Not), &[is_finite])
    }

    fn float(&mut self, value: f64, ty: Type) -> Id {
        self.graph.push(Op::constant(Number::Float(value), ty), &[])
    }
}
