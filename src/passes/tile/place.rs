//! Follows the tiled axis from one of an op's arrays to the others.

use crate::ir::{Factors, Graph, Id, Op, Subscripts};
use crate::types::Type;

#[derive(Clone, Copy)]
pub struct Axis {
    pub length: usize,
}

/// Where the tiled axis lies in an array. A reshape may have merged it with others, so that `axis` is `[outer, length, inner]`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub axis: usize,
    pub outer: usize,
}

/// Where it lies in each of an op's arrays. An operand with none is read whole, and a result with none is reduced over it.
pub struct Places {
    pub operands: Vec<Option<Place>>,
    pub result: Option<Place>,
}

impl Axis {
    /// For about `count` blocks. Equal ones need no second copy of the code for the last.
    pub fn block_length(self, count: usize, alignment: usize) -> usize {
        let longest = self.length.div_ceil(count);
        let aligned = if longest > alignment { longest - longest % alignment } else { longest };
        (longest / 2 + 1..=longest).rev().find(|&it| self.length.is_multiple_of(it)).unwrap_or(aligned)
    }

    /// A view of `ty` in which the tiled axis is one of its own, and the number of that.
    pub fn unmerged(self, ty: &Type, place: Place) -> (Type, usize) {
        if ty.shape[place.axis] == self.length {
            return (ty.clone(), place.axis);
        }
        let before = ty.shape[..place.axis].iter().product::<usize>() * place.outer;
        (Type::new(ty.dtype, &[before, self.length, ty.elements() / (before * self.length)]), 1)
    }

    /// The type of a block of this length.
    pub fn block_of(self, ty: &Type, place: Place, length: usize) -> Type {
        ty.with_size(place.axis, ty.shape[place.axis] / self.length * length)
    }

    /// Given the place in the operand on `side`, or else in the result. `None` if the op needs all of that axis at once.
    pub fn through(self, graph: &Graph, id: Id, side: Option<usize>, place: Place) -> Option<Places> {
        let node = &graph[id];
        let types = graph.types_of(&node.operands);
        let factors = Factors::of(node, &types);
        if factors.operands.len() < types.len() || types.iter().any(|ty| ty.elements() == 0) {
            return None;
        }
        let known = side.map_or(&factors.result, |side| &factors.operands[side]);
        let (factor, within) = self.factor_at(&factors, known, place)?;
        let place_in = |subscripts| place_of(&factors, subscripts, factor, within);
        let places = Places {
            operands: factors.operands.iter().map(place_in).collect(),
            result: place_in(&factors.result),
        };
        let is_blockwise = match (&node.op, places.result) {
            // Its indices count from the start of the whole axis.
            (Op::ScatterAdd(indexing) | Op::ScatterMax(indexing), Some(place)) => place.axis != indexing.axis,
            (Op::Dot(_) | Op::Reduce(..), _) => true,
            (_, result) => result.is_some(),
        };
        is_blockwise.then_some(places)
    }

    /// The factor that holds the tiled axis, and the size of its part that lies outside that.
    fn factor_at(self, factors: &Factors, subscripts: &Subscripts, place: Place) -> Option<(usize, usize)> {
        let mut outer = place.outer;
        for &factor in &subscripts[place.axis] {
            let size = factors.sizes[factor];
            if size.is_multiple_of(outer * self.length) {
                return Some((factor, outer));
            }
            outer = outer.is_multiple_of(size).then(|| outer / size)?;
        }
        None
    }
}

fn place_of(factors: &Factors, subscripts: &Subscripts, factor: usize, within: usize) -> Option<Place> {
    subscripts.iter().enumerate().find_map(|(axis, own)| {
        let before = &own[..own.iter().position(|&it| it == factor)?];
        Some(Place { axis, outer: within * before.iter().map(|&it| factors.sizes[it]).product::<usize>() })
    })
}
