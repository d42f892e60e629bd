//! Sums and maxima, in loops that stream through memory and that the compiler vectorises.

use parking_lot::Mutex;

use super::pool::{Pool, part, parts_for};
use crate::target::kernel::Fold;

/// How many running totals a fold along a row keeps.
const LANES: usize = 16;
/// No total takes more terms than this in a row, so that rounding error grows only with the logarithm of the length.
const BLOCK: usize = 128;
/// Folding an element takes about as long as this many multiplications in a product.
const WORK_PER_ELEMENT: usize = 16;
/// A part of a slab keeps a row of totals, so it must fold enough rows to be worth that memory.
const MIN_PART_ROWS: usize = 8;

/// With `other`, the terms are the products of the two.
pub fn fold(pool: &dyn Pool, shape: &Fold, x: &[f32], other: Option<&[f32]>, result: &mut [f32]) {
    let add = |a: f32, b: f32| a + b;
    match other {
        Some(y) => {
            Folder { identity: 0.0, join: add, term: |a: f32, b: f32| a * b }.run(pool, shape, [x, y], result)
        }
        None if shape.is_max == 0 => {
            Folder { identity: 0.0, join: add, term: |a, _| a }.run(pool, shape, [x, x], result)
        }
        None => {
            let join = |a: f32, b: f32| if a > b || a.is_nan() { a } else { b };
            Folder { identity: f32::NEG_INFINITY, join, term: |a, _| a }.run(pool, shape, [x, x], result);
        }
    }
}

struct Folder<J, T> {
    identity: f32,
    join: J,
    term: T,
}

impl<J: Fn(f32, f32) -> f32 + Sync, T: Fn(f32, f32) -> f32 + Sync> Folder<J, T> {
    fn run(&self, pool: &dyn Pool, shape: &Fold, terms: [&[f32]; 2], result: &mut [f32]) {
        let Fold { outer, len, inner, .. } = *shape;
        let parts = parts_for(pool, terms[0].len() * WORK_PER_ELEMENT).min(outer.max(len / MIN_PART_ROWS));
        if parts == 1 {
            return self.slabs(terms, len, inner, result);
        }
        if outer >= parts {
            let step = outer.div_ceil(parts) * inner;
            let shares: Vec<_> = result.chunks_mut(step).map(Mutex::new).collect();
            return pool.run(shares.len(), &|task| {
                let mut share = shares[task].lock();
                self.slabs(terms.map(|x| &x[task * step * len..]), len, inner, &mut share);
            });
        }
        for (slab, result) in result.chunks_mut(inner).enumerate() {
            let mut partials = vec![0.0; parts * inner];
            let shares: Vec<_> = partials.chunks_mut(inner).map(Mutex::new).collect();
            pool.run(parts, &|task| {
                let (rows, mut share) = (part(len, parts, task), shares[task].lock());
                let start = (slab * len + rows.start) * inner;
                self.slabs(terms.map(|x| &x[start..]), rows.len(), inner, &mut share);
            });
            drop(shares);
            result.copy_from_slice(&partials[..inner]);
            partials.chunks(inner).skip(1).for_each(|partial| self.join_into(result, partial));
        }
    }

    /// Folds as many slabs of `[len, inner]` as `result` has room for.
    fn slabs(&self, terms: [&[f32]; 2], len: usize, inner: usize, result: &mut [f32]) {
        for (slab, result) in result.chunks_mut(inner).enumerate() {
            let terms = terms.map(|x| &x[slab * len * inner..][..len * inner]);
            match result {
                [only] => *only = self.row(terms),
                _ => self.columns(terms, result),
            }
        }
    }

    fn row(&self, [x, y]: [&[f32]; 2]) -> f32 {
        if x.len() > BLOCK * LANES {
            let half = (x.len() / 2).next_multiple_of(LANES);
            return (self.join)(self.row([&x[..half], &y[..half]]), self.row([&x[half..], &y[half..]]));
        }
        let ((xs, x_rest), (ys, y_rest)) = (x.as_chunks::<LANES>(), y.as_chunks::<LANES>());
        let mut lanes = [self.identity; LANES];
        xs.iter().zip(ys).for_each(|(x, y)| self.add_row(&mut lanes, x, y));
        self.add_row(&mut lanes, x_rest, y_rest);
        for half in (0..LANES.ilog2()).rev().map(|level| 1 << level) {
            let (low, high) = lanes.split_at_mut(half);
            self.join_into(low, high);
        }
        lanes[0]
    }

    fn columns(&self, [x, y]: [&[f32]; 2], totals: &mut [f32]) {
        let inner = totals.len();
        if x.len() > BLOCK * inner {
            let (half, mut second) = (x.len() / inner / 2 * inner, vec![0.0; inner]);
            self.columns([&x[..half], &y[..half]], totals);
            self.columns([&x[half..], &y[half..]], &mut second);
            return self.join_into(totals, &second);
        }
        totals.fill(self.identity);
        // Taking four rows at once spares three of the four trips that a total makes through memory.
        let (xs, ys) = (x.chunks_exact(4 * inner), y.chunks_exact(4 * inner));
        let rest = xs.remainder().chunks_exact(inner).zip(ys.remainder().chunks_exact(inner));
        for (x, y) in xs.zip(ys) {
            let [x, y] = [x, y].map(|rows| [0, 1, 2, 3].map(|row| &rows[row * inner..][..inner]));
            for (column, total) in totals.iter_mut().enumerate() {
                let term = |row: usize| (self.term)(x[row][column], y[row][column]);
                let (first, second) = ((self.join)(term(0), term(1)), (self.join)(term(2), term(3)));
                *total = (self.join)(*total, (self.join)(first, second));
            }
        }
        rest.for_each(|(x, y)| self.add_row(totals, x, y));
    }

    #[inline(always)]
    fn add_row(&self, totals: &mut [f32], x: &[f32], y: &[f32]) {
        for ((total, &a), &b) in totals.iter_mut().zip(x).zip(y) {
            *total = (self.join)(*total, (self.term)(a, b));
        }
    }

    #[inline(always)]
    fn join_into(&self, totals: &mut [f32], more: &[f32]) {
        totals.iter_mut().zip(more).for_each(|(total, &more)| *total = (self.join)(*total, more));
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::super::pool::Pace;
    use super::*;

    /// Has 64 threads, and keeps the largest number of tasks that it was given at once.
    struct Wide(Cell<usize>);

    impl Pool for Wide {
        fn threads(&self) -> usize {
            64
        }

        fn run_at(&self, _: Pace, count: usize, task: &(dyn Fn(usize) + Sync)) {
            self.0.set(self.0.get().max(count));
            (0..count).for_each(task);
        }
    }

    #[test]
    fn partial_totals_take_less_memory_than_the_terms() {
        for len in [2, 40] {
            let (pool, inner) = (Wide(Cell::new(0)), 1 << 18);
            let (shape, mut sums) = (Fold { outer: 1, len, inner, is_max: 0 }, vec![0.0; inner]);
            fold(&pool, &shape, &vec![1.0; len * inner], None, &mut sums);
            assert!(sums.iter().all(|&sum| sum == len as f32));
            assert!(pool.0.get() < len, "{} rows of totals for {len} of terms", pool.0.get());
        }
    }
}
