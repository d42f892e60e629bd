//! The padded graph, and the few moves that its rules are made of.
//!
//! The true elements of a padded axis come first, and the rest may be anything. What is built may depend on capacities, but
//! never on a size that varies: that reaches the graph only as a run-time scalar.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::buckets::Bucket;
use super::scalar::{Scalar, Term};
use crate::ir::{Binary, Comparison, Graph, Id, Indexing, Op};
use crate::types::{Axes, DType, Number, Shape, Type};

#[derive(Clone, Copy)]
pub struct Extent {
    pub size: usize,
    /// How a scalar finds the size.
    pub term: Term,
    /// `None` for a size that is compiled in.
    pub bucket: Option<Bucket>,
}

pub type Extents = SmallVec<[Extent; 4]>;

impl Extent {
    pub fn fixed(size: usize) -> Extent {
        Extent { size, term: Term::Fixed(size), bucket: None }
    }

    pub fn varies(self) -> bool {
        self.bucket.is_some()
    }

    /// The length of the axis in the padded graph.
    pub fn held(self) -> usize {
        self.bucket.map_or(self.size, |bucket| bucket.capacity)
    }
}

pub fn held(extents: &[Extent]) -> Shape {
    extents.iter().map(|extent| extent.held()).collect()
}

#[derive(Clone)]
pub struct Array {
    pub id: Id,
    pub extents: Extents,
}

pub struct Builder<'a> {
    pub graph: Graph,
    /// One list serves a step and all of its functions.
    pub scalars: &'a mut Vec<Scalar>,
    /// By the array, the axis, its bucket and the filling.
    masked: FxHashMap<(Id, usize, Option<Bucket>, u64), Id>,
}

impl Builder<'_> {
    pub fn new(scalars: &mut Vec<Scalar>) -> Builder<'_> {
        Builder { graph: Graph::default(), scalars, masked: FxHashMap::default() }
    }

    pub fn ty(&self, id: Id) -> Type {
        self.graph[id].ty.clone()
    }

    pub fn scalar(&mut self, scalar: Scalar, ty: Type) -> Id {
        self.scalars.push(scalar);
        self.graph.push(Op::Scalar(self.scalars.len() - 1, ty), &[])
    }

    /// As a single `i64`.
    pub fn offset(&mut self, scalar: Scalar) -> Id {
        self.scalar(scalar, Type::scalar(DType::I64))
    }

    /// `a - b` as data, with the type of `like`.
    pub fn difference(&mut self, a: Term, b: Term, like: Id) -> Id {
        let ty = self.ty(like);
        self.scalar(Scalar::Difference(a, b, ty.dtype), ty)
    }

    pub fn constant(&mut self, value: i128, like: Id) -> Id {
        self.graph.push(Op::constant(Number::Int(value), self.ty(like)), &[])
    }

    /// `like` is of `i64`s.
    pub fn size(&mut self, extent: Extent, like: Id) -> Id {
        match extent.term {
            Term::Fixed(size) => self.constant(size as i128, like),
            term => self.scalar(Scalar::Plain(term), self.ty(like)),
        }
    }

    pub fn binary(&mut self, kind: Binary, a: Id, b: Id) -> Id {
        self.graph.push(Op::Binary(kind), &[a, b])
    }

    pub fn compare(&mut self, kind: Comparison, a: Id, b: Id) -> Id {
        self.graph.push(Op::Compare(kind), &[a, b])
    }

    /// 0, 1, 2 and so on.
    pub fn positions(&mut self, len: usize) -> Id {
        self.graph.push(Op::Iota(0, Type::new(DType::I64, &[len])), &[])
    }

    /// The single value `x` in the shape of `like`.
    pub fn repeated(&mut self, x: Id, like: Id) -> Id {
        self.graph.push(Op::Broadcast { axes: Axes::default(), shape: self.ty(like).shape }, &[x])
    }

    /// `a` where `flags`, which has an element for each position along `axis`, holds.
    pub fn choose(&mut self, axis: usize, flags: Id, a: Id, b: Id) -> Id {
        let flags = self.graph.push(Op::Broadcast { axes: [axis].into(), shape: self.ty(a).shape }, &[flags]);
        self.graph.push(Op::Select, &[flags, a, b])
    }

    pub fn take(&mut self, x: Id, axis: usize, positions: Id) -> Id {
        self.graph.push(Op::Gather(Indexing { axis, batch: 0 }), &[x, positions])
    }

    /// `x` with its padding along `axis` taken from `fill`.
    pub fn filled(&mut self, x: Id, axis: usize, extent: Extent, fill: Id) -> Id {
        let positions = self.positions(extent.held());
        let size = self.size(extent, positions);
        let is_true = self.compare(Comparison::Lt, positions, size);
        self.choose(axis, is_true, x, fill)
    }

    /// `x` with `fill` in its padding along these axes.
    pub fn masked(&mut self, x: &Array, axes: impl IntoIterator<Item = usize>, fill: Number) -> Id {
        let varying = axes.into_iter().filter(|&axis| x.extents[axis].varies());
        varying.fold(x.id, |id, axis| self.mask(id, axis, x.extents[axis], fill))
    }

    fn mask(&mut self, x: Id, axis: usize, extent: Extent, fill: Number) -> Id {
        // A product reads through a transpose for nothing, but not through a mask.
        let (source, order) = match self.graph[x].op {
            Op::Transpose(order) => (self.graph[x].operands[0], Some(order)),
            _ => (x, None),
        };
        let (axis, ty) = (order.map_or(axis, |order| order.at(axis)), self.ty(source));
        let key = (source, axis, extent.bucket, ty.dtype.encode(fill));
        let masked = self.masked.get(&key).copied().unwrap_or_else(|| {
            let fill = self.graph.push(Op::constant(fill, ty), &[]);
            self.filled(source, axis, extent, fill)
        });
        self.masked.insert(key, masked);
        order.map_or(masked, |order| self.graph.push(Op::Transpose(order), &[masked]))
    }

    /// `x` with more or less padding along `axis`.
    pub fn resized(&mut self, x: Id, axis: usize, len: usize) -> Id {
        let ty = self.ty(x);
        match len.checked_sub(ty.shape[axis]) {
            None => self.graph.push(Op::Slice { axis, start: 0, len, stride: 1 }, &[x]),
            Some(0) => x,
            Some(high) => {
                let zero = self.graph.push(Op::Constant(0, Type::scalar(ty.dtype)), &[]);
                self.graph.push(Op::Pad { axis, low: 0, high, interior: 0 }, &[x, zero])
            }
        }
    }

    /// `x` with at least `len` elements along `axis`.
    pub fn extended(&mut self, x: Id, axis: usize, len: usize) -> Id {
        self.resized(x, axis, len.max(self.graph[x].ty.shape[axis]))
    }
}
