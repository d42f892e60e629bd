//! Joining or splitting a padded axis moves its true elements, unless the padding comes after them all.

use std::collections::VecDeque;

use super::builder::{Array, Builder, Extent, held};
use crate::ir::{Binary, Id, Op, greatest_common_divisor};
use crate::types::Type;

/// Extents, with neighbouring fixed ones multiplied together and no fixed 1.
type Factors = VecDeque<Extent>;

impl Builder<'_> {
    pub fn reshape(&mut self, x: &Array, extents: &[Extent]) -> Id {
        let shape = held(extents);
        if shape.contains(&0) || held(&x.extents).contains(&0) {
            return self.graph.push(Op::Constant(0, Type::new(self.ty(x.id).dtype, &shape)), &[]);
        }
        let mut sides = [&x.extents[..], extents].map(factors);
        let [outer, inner] = [(); 2].map(|()| {
            let common = take_common_start(&mut sides);
            sides.iter_mut().for_each(|side| side.make_contiguous().reverse());
            common
        });
        let [from, to] = sides.map(Vec::from);
        let [before, after] = [&from, &to].map(|side| held(side).iter().product());
        let mut moved = x.id;
        if before != after || !is_dense(&from) || !is_dense(&to) {
            moved = self.graph.push(Op::Reshape([outer, before, inner][..].into()), &[moved]);
            moved = if is_dense(&from) && is_dense(&to) {
                self.resized(moved, 1, after)
            } else {
                let places = self.positions(after);
                let indices = self.recounted(places, &to, [Count::Held, Count::True]);
                let places = self.recounted(indices, &from, [Count::True, Count::Held]);
                self.take(moved, 1, places)
            };
        }
        self.graph.push(Op::Reshape(shape), &[moved])
    }

    /// Row-major positions in an array with these extents, counted in the second way instead of the first.
    fn recounted(&mut self, mut rest: Id, extents: &[Extent], counts: [Count; 2]) -> Id {
        if is_dense(extents) {
            return rest;
        }
        let mut digits = Vec::new();
        for &extent in extents[1..].iter().rev() {
            let [old, new] = counts.map(|count| match count {
                Count::True => self.size(extent, rest),
                Count::Held => self.constant(extent.held() as i128, rest),
            });
            digits.push((self.binary(Binary::Rem, rest, old), new));
            rest = self.binary(Binary::Div, rest, old);
        }
        digits.into_iter().rev().fold(rest, |position, (digit, base)| {
            let scaled = self.binary(Binary::Mul, position, base);
            self.binary(Binary::Add, scaled, digit)
        })
    }
}

#[derive(Clone, Copy)]
enum Count {
    True,
    Held,
}

/// Whether no padding lies between true elements.
pub fn is_dense(extents: &[Extent]) -> bool {
    !extents.iter().skip(1).any(|extent| extent.varies())
}

fn factors(extents: &[Extent]) -> Factors {
    let mut factors = Factors::new();
    for &extent in extents.iter().filter(|it| it.varies() || it.size != 1) {
        match factors.back_mut() {
            Some(last) if !last.varies() && !extent.varies() => {
                *last = Extent::fixed(last.size * extent.size)
            }
            _ => factors.push_back(extent),
        }
    }
    factors
}

/// Divides both sides by the factors that they start with alike, and gives the padded length of those.
fn take_common_start(sides: &mut [Factors; 2]) -> usize {
    let mut common = 1;
    while let [Some(&a), Some(&b)] = sides.each_ref().map(Factors::front) {
        if a.size == b.size && a.bucket == b.bucket {
            common *= a.held();
            sides.iter_mut().for_each(|side| _ = side.pop_front());
            continue;
        }
        let shared = if a.varies() || b.varies() { 1 } else { greatest_common_divisor(a.size, b.size) };
        if shared == 1 {
            break;
        }
        common *= shared;
        for side in sides.iter_mut() {
            side[0] = Extent::fixed(side[0].size / shared);
            side.drain(..usize::from(side[0].size == 1));
        }
    }
    common
}
