//! Each op on padded arrays. Padding is masked where it is read, so that nothing need keep it clean.

use super::buckets::Bucket;
use super::builder::{Array, Builder, Extent, held};
use super::reshape::is_dense;
use super::scalar::{Scalar, Term};
use crate::ir::{Binary, Comparison, Id, Indexing, Node, Op, Operands, dilated};
use crate::types::{DType, Number, Type};

const ZERO: Number = Number::Int(0);

impl Builder<'_> {
    /// Any op without functions. `extents` are its result's, and `setting` is its offset or its constant if that varies. Fails with the
    /// reason that it has no rule.
    pub fn op(
        &mut self,
        node: &Node,
        x: &[Array],
        extents: &[Extent],
        setting: Option<Term>,
    ) -> Result<Id, String> {
        let ty = Type { dtype: node.ty.dtype, shape: held(extents) };
        let mut ids: Operands = x.iter().map(|it| it.id).collect();
        let op = match node.op {
            Op::Input(number, _) => Op::Input(number, ty),
            Op::Scalar(number, _) => return Ok(self.scalar(Scalar::Old(number), ty)),
            Op::Scalars(first, _) => {
                let (start, flat) = (self.scalars.len(), flattened(extents));
                self.scalars.extend((first..first + flat.size).map(Scalar::Old));
                self.scalars.resize(start + flat.held(), Scalar::Plain(Term::Fixed(0)));
                let id = self.graph.push(Op::Scalars(start, Type::new(ty.dtype, &[flat.held()])), &[]);
                return Ok(self.reshape(&Array { id, extents: [flat][..].into() }, extents));
            }
            Op::Constant(bits, _) => match setting {
                Some(bits) => return Ok(self.scalar(Scalar::Plain(bits), ty)),
                None => Op::Constant(bits, ty),
            },
            Op::Iota(axis, _) => Op::Iota(axis, ty),
            Op::Random(_) if is_dense(extents) => Op::Random(ty.shape),
            Op::Random(_) => return Ok(self.random(ids[0], extents)),
            Op::Broadcast { axes, .. } => Op::Broadcast { axes, shape: ty.shape },
            Op::Reshape(_) => return Ok(self.reshape(&x[0], extents)),
            Op::Reverse(axes) => {
                for axis in axes.iter().filter(|&axis| extents[axis].varies()) {
                    let positions = self.positions(extents[axis].held());
                    let last = self.difference(extents[axis].term, Term::Fixed(1), positions);
                    let sources = self.binary(Binary::Sub, last, positions);
                    ids[0] = self.take(ids[0], axis, sources);
                }
                Op::Reverse(axes.iter().filter(|&axis| !extents[axis].varies()).collect())
            }
            Op::Slice { axis, start, stride, .. } => {
                if let Some(start) = setting {
                    let start = self.offset(Scalar::Plain(start));
                    return Ok(self.slice_at(ids[0], axis, start, extents[axis], stride));
                }
                let len = extents[axis].held();
                let end = start + dilated(len, stride);
                ids[0] = self.extended(ids[0], axis, end);
                Op::Slice { axis, start, len, stride }
            }
            Op::DynamicSlice { axis, .. } => {
                let start = self.clamped(ids[1], [x[0].extents[axis], extents[axis]]);
                return Ok(self.slice_at(ids[0], axis, start, extents[axis], 1));
            }
            Op::DynamicUpdate(axis) => {
                ids[2] = self.clamped(ids[2], [extents[axis], x[1].extents[axis]]);
                if x[1].extents[axis].varies() {
                    return Ok(self.overlaid(ids[0], axis, &x[1], ids[2]));
                }
                Op::DynamicUpdate(axis)
            }
            Op::Pad { axis, low, interior, .. } => {
                return Ok(self.pad(x, axis, [low, interior, ty.shape[axis]], setting));
            }
            Op::Concat(axis) => return Ok(self.concat(x, axis, ty.shape[axis])),
            Op::Gather(Indexing { axis, .. }) if x[0].extents[axis].varies() => {
                let last = self.difference(x[0].extents[axis].term, Term::Fixed(1), ids[1]);
                ids[1] = self.binary(Binary::Min, ids[1], last);
                node.op.clone()
            }
            // An index past the true elements adds only to padding.
            Op::ScatterAdd(Indexing { batch, .. }) | Op::ScatterMax(Indexing { batch, .. }) => {
                ids[1] = self.masked(&x[1], batch..x[1].extents.len(), Number::Int(-1));
                node.op.clone()
            }
            Op::Reduce(kind, axes) => {
                ids[0] = self.masked(&x[0], axes.iter(), kind.identity(ty.dtype));
                node.op.clone()
            }
            // The sort is stable, so padding that ties with the last elements stays behind them.
            Op::Argsort { axis, descending, first } => {
                let dtype = self.ty(ids[0]).dtype;
                let greatest = if dtype.is_float() { Number::Float(f64::NAN) } else { dtype.bounds().1 };
                ids[0] = self.masked(&x[0], [axis], if descending { dtype.bounds().0 } else { greatest });
                let first = first.map(|_| ty.shape[axis].min(x[0].extents[axis].held()));
                let positions = self.graph.push(Op::Argsort { axis, descending, first }, &ids);
                return Ok(self.extended(positions, axis, ty.shape[axis]));
            }
            // Both sides, since zero times NaN is NaN.
            Op::Dot(dot) => {
                ids = (0..2).map(|side| self.masked(&x[side], dot.contract[side].iter(), ZERO)).collect();
                node.op.clone()
            }
            Op::Conv(ref conv) => return self.conv(conv, x, extents),
            Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select | Op::Convert(_) => node.op.clone(),
            Op::Transpose(_)
            | Op::Gather(_)
            | Op::Cumsum(_)
            | Op::StopGradient
            | Op::Check(_)
            | Op::Barrier => node.op.clone(),
            Op::Shard(_) => return Err("it is sharded".into()),
            Op::Collective(_) => {
                return Err(format!("the other ranks need `{}` to be exact", node.op.name()));
            }
            Op::Call(_) | Op::Scan(..) | Op::While(_) | Op::Cond(_) | Op::Result(..) | Op::Kernel(_) => {
                unreachable!("functions are padded apart, and kernels are selected later")
            }
        };
        self.graph.try_push(op, &ids)
    }

    /// Each number follows from its position among the true elements.
    fn random(&mut self, key: Id, extents: &[Extent]) -> Id {
        let ty = Type { dtype: DType::I64, shape: held(extents) };
        let mut positions = self.graph.push(Op::Iota(0, ty.clone()), &[]);
        for (axis, &extent) in extents.iter().enumerate().skip(1) {
            let size = self.size(extent, positions);
            let rows = self.binary(Binary::Mul, positions, size);
            let indices = self.graph.push(Op::Iota(axis, ty.clone()), &[]);
            positions = self.binary(Binary::Add, rows, indices);
        }
        self.graph.push_random_at(key, positions)
    }

    /// `start` as an `i64`, moved so that the part fits within the true elements of the whole.
    fn clamped(&mut self, start: Id, [whole, part]: [Extent; 2]) -> Id {
        if !whole.varies() && !part.varies() {
            return start;
        }
        let start = self.graph.push(Op::Convert(DType::I64), &[start]);
        let first = self.constant(0, start);
        let last = self.difference(whole.term, part.term, start);
        let start = self.binary(Binary::Max, start, first);
        self.binary(Binary::Min, start, last)
    }

    fn slice_at(&mut self, x: Id, axis: usize, start: Id, extent: Extent, stride: usize) -> Id {
        if !extent.varies() && stride == 1 {
            return self.graph.push(Op::DynamicSlice { axis, len: extent.size }, &[x, start]);
        }
        let positions = self.positions(extent.held());
        let (stride, start) = (self.constant(stride as i128, positions), self.repeated(start, positions));
        let (offsets, x) = (self.binary(Binary::Mul, positions, stride), self.extended(x, axis, 1));
        let sources = self.binary(Binary::Add, start, offsets);
        self.take(x, axis, sources)
    }

    /// `x` with the true elements of `part` from `start` on.
    fn overlaid(&mut self, x: Id, axis: usize, part: &Array, start: Id) -> Id {
        let positions = self.positions(self.graph[x].ty.shape[axis]);
        let (start, size) = (self.repeated(start, positions), self.size(part.extents[axis], positions));
        let sources = self.binary(Binary::Sub, positions, start);
        let bounds =
            [self.compare(Comparison::Ge, positions, start), self.compare(Comparison::Lt, sources, size)];
        let (is_inside, part) =
            (self.binary(Binary::And, bounds[0], bounds[1]), self.extended(part.id, axis, 1));
        let moved = self.take(part, axis, sources);
        self.choose(axis, is_inside, moved, x)
    }

    fn pad(
        &mut self,
        x: &[Array],
        axis: usize,
        [low, interior, len]: [usize; 3],
        varying_low: Option<Term>,
    ) -> Id {
        let (extent, fill, mut inner) = (x[0].extents[axis], x[1].id, x[0].id);
        if extent.varies() {
            let fills = self.repeated(fill, inner);
            inner = self.filled(inner, axis, extent, fills);
        }
        let span = dilated(extent.held(), interior + 1);
        let Some(low) = varying_low else {
            let high = len.saturating_sub(low + span);
            let padded = self.graph.push(Op::Pad { axis, low, high, interior }, &[inner, fill]);
            return self.resized(padded, axis, len);
        };
        // With room for any offset, a slice does the shifting.
        let padded = self.graph.push(Op::Pad { axis, low: len, high: len, interior }, &[inner, fill]);
        let start = self.offset(Scalar::Difference(Term::Fixed(len), low, DType::I64));
        self.graph.push(Op::DynamicSlice { axis, len }, &[padded, start])
    }

    fn concat(&mut self, parts: &[Array], axis: usize, len: usize) -> Id {
        let (ids, extents): (Vec<Id>, Vec<Extent>) = parts.iter().map(|it| (it.id, it.extents[axis])).unzip();
        let followed = &extents[..extents.len() - 1];
        if !followed.iter().any(|extent| extent.varies()) {
            let joined = self.graph.push(Op::Concat(axis), &ids);
            return self.resized(joined, axis, len);
        }
        // A cache that grows at its end is written in place.
        if !extents[1..].iter().any(|extent| extent.varies()) {
            let first = self.resized(ids[0], axis, len);
            let rest = self.graph.push(Op::Concat(axis), &ids[1..]);
            let start = self.offset(Scalar::Plain(extents[0].term));
            return self.graph.push(Op::DynamicUpdate(axis), &[first, rest, start]);
        }
        // Each part overwrites the padding of the one before. No op reads two parts, so the step can be cut between their sizes.
        let mut joined = self.resized(ids[0], axis, 2 * len);
        let mut end = Scalar::Plain(extents[0].term);
        for (&part, extent) in ids.iter().zip(&extents).skip(1) {
            let part = self.resized(part, axis, extent.held().min(len));
            let start = self.offset(end);
            joined = self.graph.push(Op::DynamicUpdate(axis), &[joined, part, start]);
            end = Scalar::Sum(Term::Scalar(self.scalars.len() - 1), extent.term);
        }
        self.resized(joined, axis, len)
    }
}

/// One axis with all of the elements. It is of no class that the step has, and no scalar may ask for its size.
fn flattened(extents: &[Extent]) -> Extent {
    let bucket = Bucket { class: usize::MAX, capacity: held(extents).iter().product() };
    let varies = extents.iter().any(|it| it.varies());
    Extent { bucket: varies.then_some(bucket), ..Extent::fixed(extents.iter().map(|it| it.size).product()) }
}
