//! Pushes the nodes for one block.

use super::place::{Axis, Place};
use crate::ir::{Binary, Dot, Graph, Id, Op};
use crate::types::{DType, Number, Type};

pub struct Block<'a> {
    pub new: &'a mut Graph,
    pub axis: Axis,
    /// Its first position along the tiled axis.
    pub start: Id,
    pub length: usize,
}

impl Block<'_> {
    pub fn type_of(&self, whole: &Type, place: Option<Place>) -> Type {
        place.map_or_else(|| whole.clone(), |place| self.axis.block_of(whole, place, self.length))
    }

    /// The block of an array that exists whole.
    pub fn take(&mut self, whole: Id, place: Option<Place>) -> Id {
        let Some(place) = place else { return whole };
        let ty = self.new[whole].ty.clone();
        let (view, axis) = self.axis.unmerged(&ty, place);
        let view = self.reshape(whole, &view);
        let block = self.new.push(Op::DynamicSlice { axis, len: self.length }, &[view, self.start]);
        self.reshape(block, &self.type_of(&ty, Some(place)))
    }

    /// `whole`, with `block` in its place.
    pub fn put(&mut self, whole: Id, block: Id, place: Place) -> Id {
        let ty = self.new[whole].ty.clone();
        let (view, axis) = self.axis.unmerged(&ty, place);
        let block = self.reshape(block, &view.with_size(axis, self.length));
        let whole = self.reshape(whole, &view);
        let updated = self.new.push(Op::DynamicUpdate(axis), &[whole, block, self.start]);
        self.reshape(updated, &ty)
    }

    /// The block of an op's result, which is of type `whole`, from those of its operands.
    pub fn compute(&mut self, op: &Op, whole: &Type, place: Option<Place>, operands: &[Id]) -> Id {
        let ty = self.type_of(whole, place);
        let is_tiled = |axis: &usize| place.is_some_and(|place| place.axis == *axis);
        let op = match op {
            Op::Iota(axis, _) => return self.indices(*axis, whole, place),
            Op::Random(_) if place.is_some() => return self.random(operands[0], whole, place),
            // Along the tiled axis, these only say where the block lies.
            Op::Slice { axis, .. } | Op::DynamicSlice { axis, .. } if is_tiled(axis) => return operands[0],
            Op::DynamicUpdate(axis) if is_tiled(axis) => return operands[1],
            Op::Constant(bits, _) => Op::Constant(*bits, ty),
            Op::Broadcast { axes, .. } => Op::Broadcast { axes: *axes, shape: ty.shape },
            Op::Reshape(_) => Op::Reshape(ty.shape),
            op => op.clone(),
        };
        self.new.push(op, operands)
    }

    /// The block's share of a dot or a reduction over the tiled axis, in at least `f32`.
    pub fn share(&mut self, op: &Op, operands: &[Id]) -> Id {
        let dtype = self.new[operands[0]].ty.dtype;
        if let &Op::Dot(dot) = op {
            return self.new.push(Op::Dot(Dot { numerics: dot.numerics.widened(dtype), ..dot }), operands);
        }
        let terms = self.new.convert(operands[0], dtype.widened());
        self.new.push(op.clone(), &[terms])
    }

    pub fn spread(&mut self, x: Id, axes: &[usize], ty: &Type) -> Id {
        self.new.push(Op::Broadcast { axes: axes.iter().copied().collect(), shape: ty.shape.clone() }, &[x])
    }

    fn reshape(&mut self, x: Id, ty: &Type) -> Id {
        if self.new[x].ty == *ty { x } else { self.new.push(Op::Reshape(ty.shape.clone()), &[x]) }
    }

    /// Each element's index along `axis` of the whole array.
    fn indices(&mut self, axis: usize, whole: &Type, place: Option<Place>) -> Id {
        let ty = self.type_of(whole, place);
        let Some(place) = place.filter(|place| place.axis == axis) else {
            return self.new.push(Op::Iota(axis, ty), &[]);
        };
        let all = self.new.push(Op::Iota(0, Type::new(ty.dtype, &[whole.shape[axis]])), &[]);
        let own = self.take(all, Some(Place { axis: 0, ..place }));
        self.spread(own, &[axis], &ty)
    }

    /// The bits that the whole array has at these positions.
    fn random(&mut self, key: Id, whole: &Type, place: Option<Place>) -> Id {
        let whole = whole.with_dtype(DType::I64);
        let ty = self.type_of(&whole, place);
        let mut positions = self.indices(0, &whole, place);
        for axis in 1..whole.rank() {
            let size = self.new.push(Op::constant(Number::Int(whole.shape[axis] as i128), ty.clone()), &[]);
            let rows = self.new.push(Op::Binary(Binary::Mul), &[positions, size]);
            let indices = self.indices(axis, &whole, place);
            positions = self.new.push(Op::Binary(Binary::Add), &[rows, indices]);
        }
        self.new.push_random_at(key, positions)
    }
}
