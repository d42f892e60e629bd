//! Hands dots, convolutions, reductions and named calls to the target's kernels, where XLA's own are the limit.

mod bias;
mod call;
mod encoded;
mod sparse;
mod strided;

use std::cmp::Reverse;

use call::{Claim, MIN_ELEMENTS, kernel_op};
pub use call::{is_claimed, replace_early_calls};
use strided::{Strided, Strides, dense_strides};

use crate::ir::{Binary, Conv, Dot, Graph, Id, Op, Operands, PerNode, Precision, Reduction, Window};
use crate::target::Target;
use crate::target::kernel::{self, Axis, Convolution, Fold, Grid, Product};
use crate::types::{Axes, DType, Type};

/// Whatever a kernel sees through stays in the graph, and XLA drops it if nothing else reads it.
pub fn select_kernels(graph: &Graph, target: &Target) -> Graph {
    let graph = &call::replace_calls(graph, target);
    let graph = &bias::expose_biases(graph, target);
    let graph = &encoded::widen_products(graph, target);
    let readers = graph.reader_counts();
    let selector = Selector { graph, target, strided: strided::of_nodes(graph, &readers), readers };
    graph.map_nodes(|new, id, renamed| {
        let claimed = selector.claim(new, id, renamed).or_else(|| selector.matrix_product(new, id, renamed));
        claimed.unwrap_or_else(|| new.push_renamed(&graph[id], renamed))
    })
}

struct Selector<'a> {
    graph: &'a Graph,
    target: &'a Target,
    strided: PerNode<Strided>,
    readers: PerNode<u32>,
}

impl Selector<'_> {
    /// What replaces the node in the `new` graph. `None` leaves it to XLA.
    fn claim(&self, new: &mut Graph, id: Id, renamed: &PerNode<Id>) -> Option<Id> {
        let node = &self.graph[id];
        if node.ty.dtype != DType::F32 {
            return None;
        }
        if let Some((kind, axes, factors)) = self.as_fold(id) {
            let folded = fold(new, kind, axes, factors.iter().map(|&id| renamed[id]).collect())?;
            return Some(new.push(Op::Reshape(node.ty.shape.clone()), &[folded]));
        }
        if let Some(places) = self.as_outer_product(id) {
            let factors = [0, 1].map(|side| {
                let shape = places[side].sizes(&node.ty.shape);
                let kept = new.push(Op::Reshape(shape), &[renamed[node.operands[side]]]);
                new.push(Op::Broadcast { axes: places[side], shape: node.ty.shape.clone() }, &[kept])
            });
            return Some(new.push(Op::Binary(Binary::Mul), &factors));
        }
        let dense = dense_strides(&node.ty.shape);
        let (name, description, operands) = match node.op {
            Op::Gather(_) => encoded::lookup(self.graph, self.target, id)?,
            Op::ScatterAdd(_) => return sparse::claim(self.graph, self.target, new, id, renamed),
            Op::Select => return self.unmasked_select(new, id, renamed),
            Op::Transpose(order) if self.readers[node.operands[0]] == 1 => {
                self.contraction(node.operands[0], order.inverse().iter().map(|axis| dense[axis]).collect())?
            }
            _ => self.contraction(id, dense)?,
        };
        Some(new.push(kernel_op(name, description, node.ty.clone()), &operands.map(|id| renamed[id])))
    }

    /// A dot that is left to XLA, as one of two matrices, if each operand's summed axes are its first or its last.
    fn matrix_product(&self, new: &mut Graph, id: Id, renamed: &PerNode<Id>) -> Option<Id> {
        let node = &self.graph[id];
        let Op::Dot(dot) = &node.op else { return None };
        let has_more_axes = node.operands.iter().any(|&operand| self.ty(operand).rank() > 2);
        if !self.target.has_slow_tensor_dots || !has_more_axes || !dot.batch[0].is_empty() {
            return None;
        }
        let as_matrix = |side: usize| as_matrix(dot, side, &self.ty(node.operands[side]).shape);
        let ((lhs_axis, lhs_shape), (rhs_axis, rhs_shape)) = (as_matrix(0)?, as_matrix(1)?);
        let matrices = [(0, lhs_shape), (1, rhs_shape)]
            .map(|(side, shape)| new.push(Op::Reshape(shape[..].into()), &[renamed[node.operands[side]]]));
        let product =
            new.push(Op::Dot(Dot { numerics: dot.numerics, ..Dot::over(lhs_axis, rhs_axis) }), &matrices);
        Some(new.push(Op::Reshape(node.ty.shape.clone()), &[product]))
    }

    fn ty(&self, id: Id) -> &Type {
        &self.graph[id].ty
    }

    /// A dot that adds nothing up is a multiplication, which XLA fuses with whatever reads it. Gives the result's axes that each
    /// operand has.
    fn as_outer_product(&self, id: Id) -> Option<[Axes; 2]> {
        let node = &self.graph[id];
        let (Op::Dot(dot), true) = (&node.op, self.target.offers(kernel::PRODUCT)) else { return None };
        let [left, right] = [0, 1].map(|side| &self.ty(node.operands[side]).shape);
        let free = [dot.free(0, left.len()), dot.free(1, right.len())];
        let is_in_order = (0..2).all(|side| dot.batch[side].then(free[side]).is_increasing());
        let (batch, middle) = (dot.batch[0].len(), dot.batch[0].len() + free[0].len());
        (is_in_order && dot.contract[0].iter().all(|axis| left[axis] == 1))
            .then(|| [Axes::all(middle), (0..batch).chain(middle..node.ty.rank()).collect()])
    }

    /// A select that works in place on a product, as in the gradient of a ReLU, is compiled to masked stores, which
    /// AMD's processors take many times longer over. A subtraction in between prevents that.
    fn unmasked_select(&self, new: &mut Graph, id: Id, renamed: &PerNode<Id>) -> Option<Id> {
        let node = &self.graph[id];
        let is_product = |id: Id| self.contraction(id, dense_strides(&self.ty(id).shape)).is_some();
        let side = (1..3).find(|&side| is_product(self.strided[node.operands[side]].base))?;
        let mut operands: Operands = node.operands.iter().map(|&id| renamed[id]).collect();
        let zero = new.push(Op::Constant(0, node.ty.clone()), &[]);
        operands[side] = new.push(Op::Binary(Binary::Sub), &[operands[side], zero]);
        Some(new.push(Op::Select, &operands))
    }

    /// A dot or convolution whose result is written with the strides `result`.
    fn contraction(&self, id: Id, result: Strides) -> Option<Claim> {
        let node = &self.graph[id];
        let operands: [Id; 2] = node.operands[..].try_into().ok()?;
        let is_empty = operands.iter().chain([&id]).any(|&id| self.ty(id).elements() == 0);
        if is_empty || self.as_fold(id).is_some() || self.as_outer_product(id).is_some() {
            return None;
        }
        let claim = match &node.op {
            Op::Dot(dot) => self.product(operands, dot.numerics.precision, |strides| {
                self.dot_axes(dot, operands, strides, &result)
            }),
            Op::Conv(conv) if conv.groups == 1 => self.convolution(conv, operands, self.ty(id), &result),
            _ => return None,
        };
        self.target.offers(claim.0).then_some(claim)
    }

    fn dot_axes(
        &self,
        dot: &Dot,
        operands: [Id; 2],
        [lhs, rhs]: [&[isize]; 2],
        result: &[isize],
    ) -> Vec<Axis> {
        let [left, right] = operands.map(|id| &self.ty(id).shape);
        let paired = |[a, b]: [Axes; 2]| a.iter().zip(b.iter()).map(|(a, b)| (left[a], lhs[a], rhs[b]));
        let kept = paired(dot.batch)
            .chain(dot.free(0, left.len()).iter().map(|a| (left[a], lhs[a], 0)))
            .chain(dot.free(1, right.len()).iter().map(|b| (right[b], 0, rhs[b])));
        let axes = kept.chain(paired(dot.contract)).zip(result.iter().chain(std::iter::repeat(&0)));
        axes.map(|((size, a, b), &c)| Axis { size, strides: [a, b, c] }).collect()
    }

    /// `axes` gives the loops, from the strides of the operands.
    fn product(
        &self,
        operands: [Id; 2],
        precision: Precision,
        axes: impl Fn([&[isize]; 2]) -> Vec<Axis>,
    ) -> Claim {
        let [in_place, dense] =
            [operands.map(|id| self.strided[id].clone()), operands.map(|id| Strided::dense(self.graph, id))]
                .map(|[a, b]| {
                    let (product, loops) = nest([a.offset, b.offset], axes([&a.strides, &b.strides]));
                    let bases = [a.base, b.base];
                    let linear = encoded::linear(self.graph, self.target, product, bases, precision)
                        .filter(|_| loops.is_empty());
                    let words = [bytemuck::cast_slice(&[product]), bytemuck::cast_slice(&loops)].concat();
                    (product.useful_volume(), linear.unwrap_or((kernel::PRODUCT, words, bases)))
                });
        if in_place.0 >= dense.0 { in_place.1 } else { dense.1 }
    }

    fn convolution(&self, conv: &Conv, operands: [Id; 2], ty: &Type, result: &[isize]) -> Claim {
        let ([image, taps], spatial) = (operands.map(|id| &self.ty(id).shape), conv.windows.len());
        // With no padding, and one tap or one position on each axis, it is a plain product.
        let is_product = conv.windows.iter().enumerate().all(|(axis, window)| {
            let is_plain = [window.stride, window.input_dilation, window.kernel_dilation] == [1; 3];
            is_plain && [window.low, window.high] == [0; 2] && taps[axis].min(ty.shape[axis + 1]) == 1
        });
        if is_product {
            return self.product(operands, conv.numerics.precision, |[x, w]| {
                let mut axes = vec![
                    Axis { size: image[0], strides: [x[0], 0, result[0]] },
                    Axis { size: taps[spatial], strides: [x[spatial + 1], w[spatial], 0] },
                    Axis { size: taps[spatial + 1], strides: [0, w[spatial + 1], result[spatial + 1]] },
                ];
                for axis in 0..spatial {
                    axes.push(Axis { size: ty.shape[axis + 1], strides: [x[axis + 1], 0, result[axis + 1]] });
                    axes.push(Axis { size: taps[axis], strides: [x[axis + 1], w[axis], 0] });
                }
                axes
            });
        }
        let [mut x, w] = operands.map(|id| self.strided[id].clone());
        // Each element is read once for each tap, which is slow unless channels or batch entries lie together.
        if ![0, spatial + 1].iter().any(|&axis| x.strides[axis] == 1 && image[axis] > 1) {
            x = Strided::dense(self.graph, operands[0]);
        }
        let each = |missing, get: fn(&Window) -> isize| {
            std::array::from_fn(|axis| conv.windows.get(axis).map_or(missing, get))
        };
        let description = Convolution {
            image: grid(x.offset, image, &x.strides, spatial + 1),
            kernel: grid(w.offset, taps, &w.strides, spatial),
            result: grid(0, &ty.shape, result, spatial + 1),
            stride: each(1, |window| window.stride as isize),
            low: each(0, |window| window.low as isize),
            input_dilation: each(1, |window| window.input_dilation as isize),
            kernel_dilation: each(1, |window| window.kernel_dilation as isize),
            unit: self.target.widest_unit as usize,
        };
        (kernel::CONVOLUTION, bytemuck::cast_slice(&[description]).to_vec(), [x.base, w.base])
    }

    /// A reduction of one array or of the product of two, also in the form of a dot that the rewriter gives it.
    fn as_fold(&self, id: Id) -> Option<(Reduction, Axes, Vec<Id>)> {
        let (node, one) = (&self.graph[id], u64::from(1f32.to_bits()));
        let factors_of = |x: Id| match self.graph[x].op {
            Op::Binary(Binary::Mul) if self.readers[x] == 1 && !self.has_repeated_operand(x) => {
                self.graph[x].operands.to_vec()
            }
            _ => vec![x],
        };
        match node.op {
            _ if !self.target.offers(kernel::FOLD) => None,
            Op::Reduce(Reduction::Sum, axes) => Some((Reduction::Sum, axes, factors_of(node.operands[0]))),
            Op::Reduce(Reduction::Max, axes) => Some((Reduction::Max, axes, node.operands.to_vec())),
            Op::Dot(dot) => (0..2).find_map(|side| {
                let [this, other] = [side, 1 - side].map(|side| node.operands[side]);
                let (summed, rank) = (dot.contract[side], self.ty(this).rank());
                let is_ones = matches!(self.graph[other].op, Op::Constant(bits, _) if bits == one)
                    && self.ty(other).rank() == summed.len();
                let is_pairwise = dot.batch[0] == dot.batch[1]
                    && dot.contract[0] == dot.contract[1]
                    && dot.batch[0].is_increasing()
                    && self.ty(this) == self.ty(other)
                    && dot.free(side, rank).is_empty();
                let factors =
                    if is_ones { factors_of(this) } else { is_pairwise.then(|| vec![this, other])? };
                Some((Reduction::Sum, summed.complement(rank).complement(rank), factors))
            }),
            _ => None,
        }
    }

    /// XLA would have to write such an operand out in full.
    fn has_repeated_operand(&self, id: Id) -> bool {
        let repeats = |op: &Op| op.is_view() && !matches!(op, Op::Reshape(_));
        self.graph[id].operands.iter().any(|&operand| repeats(&self.graph[operand].op))
    }
}

/// The summed axis and the shape of an operand as a matrix, if a reshape makes it one.
fn as_matrix(dot: &Dot, side: usize, shape: &[usize]) -> Option<(usize, [usize; 2])> {
    let (summed, free) = (dot.contract[side], dot.free(side, shape.len()));
    let orders = [[summed, free], [free, summed]];
    let axis = orders.iter().position(|[a, b]| a.then(*b) == Axes::all(shape.len()))?;
    (!summed.is_empty()).then(|| (axis, orders[axis].map(|axes| axes.sizes(shape).iter().product())))
}

/// Folds each run of neighbouring axes in turn, innermost first.
fn fold(graph: &mut Graph, kind: Reduction, axes: Axes, mut factors: Vec<Id>) -> Option<Id> {
    let mut ty = graph[factors[0]].ty.clone();
    if axes.is_empty() || ty.elements() < MIN_ELEMENTS {
        return None;
    }
    for run in axes.iter().collect::<Vec<_>>().chunk_by(|a, b| a + 1 == *b).rev() {
        let len = ty.shape.drain(run[0]..run[0] + run.len()).product();
        let [outer, inner] = <[_; 2]>::from(ty.shape.split_at(run[0])).map(|sizes| sizes.iter().product());
        let description = [Fold { outer, len, inner, is_max: (kind == Reduction::Max).into() }];
        let op = kernel_op(kernel::FOLD, bytemuck::cast_slice(&description).to_vec(), ty.clone());
        factors = vec![graph.push(op, &factors)];
    }
    Some(factors[0])
}

/// An axis of this length fills a kernel's tiles.
const LONG_AXIS: usize = 32;

/// Merges the axes that step evenly, and makes a matrix product of one of each kind: a long one whose elements lie together, or else the longest.
fn nest(offsets: [isize; 2], mut axes: Vec<Axis>) -> (Product, Vec<Axis>) {
    axes.retain(|axis| axis.size > 1);
    let continues = |outer: &Axis, inner: &Axis| {
        outer.strides == inner.strides.map(|stride| stride * inner.size as isize)
    };
    while let Some((outer, inner)) = (0..axes.len())
        .flat_map(|outer| (0..axes.len()).map(move |inner| (outer, inner)))
        .find(|&(outer, inner)| continues(&axes[outer], &axes[inner]))
    {
        axes[inner].size *= axes[outer].size;
        axes.remove(outer);
    }
    axes.sort_by_key(|axis| Reverse((axis.size.min(LONG_AXIS), axis.strides.contains(&1), axis.size)));
    let [columns, rows, depth] =
        [0, 1, 2].map(|absent| match axes.iter().position(|axis| axis.strides[absent] == 0) {
            Some(longest) => axes.remove(longest),
            None => Axis { size: 1, strides: [0; 3] },
        });
    (Product { offsets, rows, columns, depth }, axes)
}

/// Inserts the missing spatial axes before axis `at`.
fn grid(offset: isize, shape: &[usize], strides: &[isize], at: usize) -> Grid {
    let missing = 5 - shape.len();
    let source = |axis: usize| (axis < at).then_some(axis).or((axis >= at + missing).then(|| axis - missing));
    Grid {
        offset,
        sizes: std::array::from_fn(|axis| source(axis).map_or(1, |axis| shape[axis])),
        strides: std::array::from_fn(|axis| source(axis).map_or(0, |axis| strides[axis])),
    }
}
