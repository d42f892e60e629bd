//! Depthwise convolutions as shifted multiply-adds. XLA's CPU kernel runs a whole convolution for each channel,
//! while these fuse into one vectorised loop.
//!
//! Each term is cropped to the image, since an infinity times the padding would be NaN.

use crate::ir::{Binary, Conv, Graph, Id, Op, Reduction, Window, dilated};
use crate::types::{Axes, DType, Number, Type};

pub fn expand(old: &Graph, max_taps: usize) -> Graph {
    old.map_nodes(|graph, id, renamed| {
        let (node, operand) = (&old[id], |side: usize| renamed[old[id].operands[side]]);
        let expanded = match &node.op {
            Op::Conv(conv) => {
                Expander { graph, conv, result: &node.ty, max_taps }.expand(operand(0), operand(1))
            }
            _ => None,
        };
        expanded.unwrap_or_else(|| graph.push_renamed(node, renamed))
    })
}

struct Expander<'a> {
    graph: &'a mut Graph,
    conv: &'a Conv,
    result: &'a Type,
    max_taps: usize,
}

/// Evenly spaced indices.
#[derive(Clone, Copy)]
struct Run {
    start: usize,
    len: usize,
    stride: usize,
}

impl Run {
    fn of(indices: &[usize]) -> Run {
        let start = indices.first().copied().unwrap_or(0);
        Run { start, len: indices.len(), stride: indices.get(1).map_or(1, |second| second - start) }
    }
}

/// Along one axis, where a term meets the image.
#[derive(Clone, Copy)]
struct Overlap {
    /// Among the term's own elements.
    own: Run,
    image: Run,
}

impl Overlap {
    /// `reaches` has each element's distance from the start of the padded image.
    fn of(window: &Window, size: usize, reaches: impl Iterator<Item = usize>) -> Overlap {
        let source = |(index, reach): (usize, usize)| {
            let place = usize::try_from(reach as i64 - window.low).ok()?;
            let is_element =
                place.is_multiple_of(window.input_dilation) && place / window.input_dilation < size;
            is_element.then_some((index, place / window.input_dilation))
        };
        let (own, image): (Vec<usize>, Vec<usize>) = reaches.enumerate().filter_map(source).unzip();
        Overlap { own: Run::of(&own), image: Run::of(&image) }
    }
}

impl Expander<'_> {
    fn expand(&mut self, x: Id, kernel: Id) -> Option<Id> {
        let (spatial, shape, result) =
            (self.conv.windows.len(), self.graph[kernel].ty.shape.clone(), self.result);
        // Half precision would round each partial sum.
        let is_suitable = matches!(result.dtype, DType::F32 | DType::F64)
            && [x, kernel].iter().all(|&id| self.graph[id].ty.elements() > 0);
        if !is_suitable
            || self.max_taps == 0
            || self.conv.groups == 1
            || shape[spatial + 1] != self.conv.groups
        {
            return None;
        }
        let [x, kernel] = [x, kernel].map(|id| match self.conv.numerics.result {
            Some(dtype) => self.graph.push(Op::Convert(dtype), &[id]),
            None => id,
        });
        let (taps, positions) = (&shape[..spatial], &result.shape[1..=spatial]);
        if shape[spatial] == 1 && taps.iter().product::<usize>() <= self.max_taps {
            self.sum_of_taps(x, kernel, taps)
        } else if result.shape[0] == 1 && positions.iter().product::<usize>() <= self.max_taps {
            self.sum_by_position(x, kernel, taps, positions)
        } else {
            None
        }
    }

    /// The forward pass and the input's gradient.
    fn sum_of_taps(&mut self, x: Id, kernel: Id, taps: &[usize]) -> Option<Id> {
        let (groups, shape) = (self.conv.groups, &self.result.shape);
        let terms = self.overlaps(x, taps, &shape[1..], |window| [window.kernel_dilation, window.stride]);
        let rows = self.push(Op::Reshape([terms.len(), groups][..].into()), &[kernel])?;
        let mut total = None;
        for (start, overlaps) in terms.iter().enumerate() {
            let row = self.push(Op::Slice { axis: 0, start, len: 1, stride: 1 }, &[rows])?;
            let row = self.push(Op::Reshape([groups][..].into()), &[row])?;
            let inside = self.cropped(x, overlaps.iter().map(|it| it.image))?;
            let repeat =
                Op::Broadcast { axes: [shape.len() - 1].into(), shape: self.graph[inside].ty.shape.clone() };
            let weights = self.push(repeat, &[row])?;
            let products = self.push(Op::Binary(Binary::Mul), &[inside, weights])?;
            let term = self.placed(products, overlaps)?;
            total = total.map_or(Some(term), |total| self.push(Op::Binary(Binary::Add), &[total, term]));
        }
        total
    }

    /// The kernel's gradient, whose own kernel is as large as the image. Each group's channels are the batch,
    /// and go back to the front.
    fn sum_by_position(&mut self, x: Id, kernel: Id, taps: &[usize], positions: &[usize]) -> Option<Id> {
        let (Conv { groups, .. }, last) = (self.conv, taps.len() + 1);
        let (image, batch) = (self.graph[x].ty.shape.clone(), self.graph[kernel].ty.shape[last - 1]);
        let x = self.push(Op::Reshape([&image[..last], &[*groups, batch]].concat().into()), &[x])?;
        let x =
            self.push(Op::Transpose([last + 1].into_iter().chain(1..=last).chain([0]).collect()), &[x])?;
        let x = self.push(Op::Reshape([&[batch], &image[1..last], &[*groups]].concat().into()), &[x])?;
        let batch_first = [last - 1].into_iter().chain(0..last - 1).chain([last]).collect();
        let kernel = self.push(Op::Transpose(batch_first), &[kernel])?;
        let mut sums = Vec::new();
        for overlaps in self.overlaps(x, positions, taps, |window| [window.stride, window.kernel_dilation]) {
            let inside = self.cropped(x, overlaps.iter().map(|it| it.image))?;
            let weights = self.cropped(kernel, overlaps.iter().map(|it| it.own))?;
            let products = self.push(Op::Binary(Binary::Mul), &[inside, weights])?;
            sums.push(self.push(Op::Reduce(Reduction::Sum, Axes::all(last)), &[products])?);
        }
        let joined = self.push(Op::Concat(0), &sums)?;
        self.push(Op::Reshape(self.result.shape.clone()), &[joined])
    }

    /// For each index of `counts`, in row-major order, where a term of the sizes `lens` meets the image `x` on each spatial axis.
    /// `steps` gives the distance between terms, and that between the elements of one.
    fn overlaps(
        &self,
        x: Id,
        counts: &[usize],
        lens: &[usize],
        steps: fn(&Window) -> [usize; 2],
    ) -> Vec<Vec<Overlap>> {
        let mut terms = vec![Vec::new()];
        for (axis, window) in self.conv.windows.iter().enumerate() {
            let [shift, stride] = steps(window);
            let size = self.graph[x].ty.shape[axis + 1];
            let overlap = |index: usize| {
                Overlap::of(window, size, (0..lens[axis]).map(|own| index * shift + own * stride))
            };
            let overlaps = Vec::from_iter((0..counts[axis]).map(overlap));
            let extended =
                terms.iter().flat_map(|term| overlaps.iter().map(move |&next| [&term[..], &[next]].concat()));
            terms = extended.collect();
        }
        terms
    }

    /// With a run for each spatial axis.
    fn cropped(&mut self, x: Id, runs: impl Iterator<Item = Run>) -> Option<Id> {
        (1..).zip(runs).try_fold(x, |x, (axis, Run { start, len, stride })| {
            self.push(Op::Slice { axis, start, len, stride }, &[x])
        })
    }

    /// A cropped term in the result's shape, with zeros where it met padding.
    fn placed(&mut self, mut term: Id, overlaps: &[Overlap]) -> Option<Id> {
        let zero = self.push(Op::constant(Number::Int(0), Type::scalar(self.result.dtype)), &[])?;
        for (axis, Overlap { own, .. }) in (1..).zip(overlaps) {
            let high = self.result.shape[axis] - own.start - dilated(own.len, own.stride);
            term =
                self.push(Op::Pad { axis, low: own.start, high, interior: own.stride - 1 }, &[term, zero])?;
        }
        Some(term)
    }

    /// `None` if an intermediate would be past a limit, and then the convolution stays.
    fn push(&mut self, op: Op, operands: &[Id]) -> Option<Id> {
        self.graph.try_push(op, operands).ok()
    }
}
