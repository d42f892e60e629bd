//! Attention and its gradients, for a block of queries at a time. Only that block's scores exist, and only for the keys that
//! it sees.
//!
//! Scores have a row for each key and a lane for each query. So keys and values are read where they lie, and the queries of
//! all the heads that share them go together. A few queries, as in decoding, would leave most lanes empty, so their products
//! have a lane for each feature instead.
//!
//! The products give a hidden key a weight of 0, which an infinity turns to NaN. So results that are not finite are computed
//! again, a visible pair at a time.

use std::ops::Range;

use super::dots::dots;
use super::encoded::{GROUP, Rows, decode};
use super::linear::MAX_DOTTED_ROWS;
use super::matrix::{Address, Matrix};
use super::pool::{Pace, Pool, share, share_at};
use super::softmax::{softmax, softmax_gradient};
use super::tile::{Scratch, copy, multiply};
use super::vector::{Available, LANES};
use crate::target::kernel::Encoding;

/// A wider block would compute more of what a causal mask hides.
const BLOCK: usize = 2 * LANES;

/// The operands, as `nn/fused_attention.rs` describes them. Each is dense.
pub struct Attention<'a> {
    pub unit: Available,
    pub heads: usize,
    /// How many queries each head of keys serves, in runs of as many as there are `ends`.
    pub queries: usize,
    pub query: &'a [f32],
    pub key: Rows,
    pub value: Rows,
    pub is_kept: &'a [u8],
    pub ends: &'a [i64],
}

/// One head's keys and values as `f32`s, and memory for its blocks.
struct Head<'a> {
    attention: &'a Attention<'a>,
    number: usize,
    key: Matrix,
    value: Matrix,
    _widened: [Scratch; 2],
    transposed: Scratch,
    scores: Scratch,
}

fn dense(start: *const f32, width: usize) -> Matrix {
    Matrix { start: Address(start.cast_mut()), strides: [width as isize, 1] }
}

/// Of a dense matrix.
unsafe fn row<'a>(matrix: Matrix, number: usize) -> &'a [f32] {
    std::slice::from_raw_parts(matrix.at(number, 0).start.0, matrix.strides[0] as usize)
}

unsafe fn rows_mut<'a>(matrix: Matrix, rows: Range<usize>) -> &'a mut [f32] {
    std::slice::from_raw_parts_mut(matrix.at(rows.start, 0).start.0, rows.len() * matrix.strides[0] as usize)
}

/// It never stops early, and so vectorises.
fn is_finite(elements: &[f32]) -> bool {
    elements.iter().fold(true, |all, element| all & element.is_finite())
}

/// An infinity is added as it is, since a visible weight is 0 only by rounding.
fn add_weighted(sums: &mut [f32], weight: f32, row: &[f32]) {
    for (sum, &element) in sums.iter_mut().zip(row) {
        *sum += if element.is_finite() { weight * element } else { weight + element };
    }
}

/// As `pairwise_gradients` in `nn/visibility.rs` does.
fn add_finite_part(sums: &mut [f32], factor: f32, row: &[f32]) {
    for (sum, &element) in sums.iter_mut().zip(row) {
        *sum += factor * if element.is_finite() { element } else { 0.0 };
    }
}

impl Attention<'_> {
    fn keys(&self) -> usize {
        self.is_kept.len() / self.heads
    }

    fn widths(&self) -> [usize; 2] {
        [self.key, self.value].map(|rows| rows.stride as usize)
    }

    /// How many keys the query with this number sees.
    fn end(&self, query: usize) -> usize {
        self.ends[query % self.ends.len()].clamp(0, self.keys() as i64) as usize
    }

    fn seen(&self, queries: Range<usize>) -> usize {
        queries.map(|query| self.end(query)).max().unwrap_or(0)
    }

    fn has_features_in_lanes(&self) -> bool {
        self.queries <= MAX_DOTTED_ROWS && self.widths().iter().all(|width| width.is_multiple_of(GROUP))
    }

    fn blocks(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.queries).step_by(BLOCK).map(|first| first..self.queries.min(first + BLOCK))
    }

    fn work(&self) -> usize {
        let each = self.seen(0..self.ends.len()) * self.widths().iter().sum::<usize>();
        (self.heads * self.queries.next_multiple_of(BLOCK)).saturating_mul(each)
    }

    unsafe fn head(&self, number: usize) -> Head<'_> {
        let (mut widened, seen) = (<[Scratch; 2]>::default(), self.seen(0..self.ends.len()));
        let [key, value] = [(0, self.key), (1, self.value)].map(|(side, rows)| {
            let (rows, width) = (rows.at(number * self.keys(), 0), rows.stride as usize);
            if rows.encoding == Encoding::F32 {
                return dense(rows.start.cast(), width);
            }
            let matrix = widened[side].matrix(seen, width);
            decode(self.unit, [seen, width], rows, matrix);
            matrix
        });
        let (transposed, scores) = Default::default();
        Head { attention: self, number, key, value, _widened: widened, transposed, scores }
    }

    /// # Safety
    /// The keys, the values and `result` must have the sizes that the other fields imply.
    pub unsafe fn attend(&self, pool: &dyn Pool, result: Address) {
        let (unit, [_, width]) = (self.unit, self.widths());
        let splits = (4 * pool.threads()).div_ceil(self.heads).min(self.queries.div_ceil(BLOCK));
        let pace = if self.has_features_in_lanes() { Pace::Burst } else { Pace::Single };
        share_at(pace, pool, self.work(), self.heads * splits, &|task| {
            let (mut head, mut sums) = (self.head(task / splits), Scratch::default());
            let result = dense(result.at((head.number * self.queries * width) as isize).0, width);
            for block in self.blocks().skip(task % splits).step_by(splits) {
                let ((weights, seen), result) = (head.weights(&block), result.at(block.start, 0));
                if self.has_features_in_lanes() {
                    multiply(
                        unit,
                        [block.len(), width, seen],
                        [weights.transposed(), head.value, result],
                        false,
                    );
                } else {
                    let sums = sums.matrix(width, block.len());
                    multiply(
                        unit,
                        [width, block.len(), seen],
                        [head.value.transposed(), weights, sums],
                        false,
                    );
                    copy(unit, [width, block.len()], sums, result.transposed());
                }
                if !is_finite(rows_mut(result, 0..block.len())) {
                    head.sum_visible(&block, weights, result);
                }
            }
        });
    }

    /// Writes the gradients of the queries, the keys and the values, one after another.
    ///
    /// # Safety
    /// As for [`attend`](Attention::attend), and `gradient` must be that of its result.
    pub unsafe fn gradients(&self, pool: &dyn Pool, gradient: &[f32], results: Address) {
        let (unit, keys, widths @ [width, value_width]) = (self.unit, self.keys(), self.widths());
        let starts = [0, self.query.len(), self.query.len() + self.heads * keys * width];
        let result = |side: usize, width: usize| dense(results.at(starts[side] as isize).0, width);
        share(pool, self.work().saturating_mul(2), self.heads, &|number| {
            let (mut head, mut totals) = (self.head(number), <[Scratch; 2]>::default());
            let totals = [0, 1].map(|side| totals[side].zeros(keys, widths[side]));
            let [mut of_scores, mut of_queries, mut padded] = <[Scratch; 3]>::default();
            for block in self.blocks() {
                let (first, len) = (number * self.queries + block.start, block.len());
                let given = [(self.query, width), (gradient, value_width)]
                    .map(|(all, width)| dense(all[first * width..].as_ptr(), width));
                let (weights, seen) = head.weights(&block);
                let (of_scores, of_queries) = (of_scores.matrix(seen, len), of_queries.matrix(width, len));
                let transposed = head.transposed(given[1], [len, value_width]);
                multiply(unit, [seen, len, value_width], [head.value, transposed, of_scores], false);
                softmax_gradient(unit, [seen, len], weights, of_scores);
                multiply(unit, [width, len, seen], [head.key.transposed(), of_scores, of_queries], false);
                copy(unit, [width, len], of_queries, result(0, width).at(first, 0).transposed());
                for (side, factors) in [of_scores, weights].into_iter().enumerate() {
                    let rows = padded.zeros(len, widths[side]);
                    copy(unit, [len, widths[side]], given[side], rows);
                    multiply(unit, [seen, widths[side], len], [factors, rows, totals[side]], true);
                }
            }
            for (side, width) in widths.into_iter().enumerate() {
                copy(unit, [keys, width], totals[side], result(1 + side, width).at(number * keys, 0));
            }
            let own = [(self.queries, width), (keys, width), (keys, value_width)];
            let own = [0, 1, 2].map(|side| {
                let (rows, width) = own[side];
                rows_mut(result(side, width), number * rows..(number + 1) * rows)
            });
            if !own.iter().all(|part| is_finite(part)) {
                head.visible_gradients(&gradient[number * self.queries * value_width..], own);
            }
        });
    }
}

impl Head<'_> {
    /// The keys that the query with this number sees.
    fn visible(&self, query: usize) -> impl Iterator<Item = usize> {
        let is_kept = &self.attention.is_kept[self.number * self.attention.keys()..];
        (0..self.attention.end(query)).filter(|&key| is_kept[key] != 0)
    }

    /// Sets a block's results, from its `weights`.
    unsafe fn sum_visible(&self, block: &Range<usize>, weights: Matrix, result: Matrix) {
        for (lane, query) in block.clone().enumerate() {
            let sums = rows_mut(result, lane..lane + 1);
            sums.fill(0.0);
            for key in self.visible(query) {
                add_weighted(sums, *weights.at(key, lane).start.0, row(self.value, key));
            }
        }
    }

    /// Sets the gradients of the head's queries, keys and values. `gradient` starts with that of its result.
    unsafe fn visible_gradients(&mut self, gradient: &[f32], mut results: [&mut [f32]; 3]) {
        results.iter_mut().for_each(|result| result.fill(0.0));
        let [of_queries, of_keys, of_values] = results;
        let it = self.attention;
        let [width, value_width] = it.widths();
        for block in it.blocks() {
            let (weights, _) = self.weights(&block);
            for (lane, query) in block.enumerate() {
                let own = &it.query[(self.number * it.queries + query) * width..][..width];
                let given = &gradient[query * value_width..][..value_width];
                let pair = |key: usize| {
                    let of_weight: f32 = given.iter().zip(row(self.value, key)).map(|(a, b)| a * b).sum();
                    (key, *weights.at(key, lane).start.0, of_weight)
                };
                let pairs = Vec::from_iter(self.visible(query).map(pair));
                let mean: f32 = pairs.iter().map(|(_, weight, of_weight)| weight * of_weight).sum();
                for (key, weight, of_weight) in pairs {
                    let of_score = weight * (of_weight - mean);
                    add_finite_part(&mut of_queries[query * width..], of_score, row(self.key, key));
                    add_finite_part(&mut of_keys[key * width..], of_score, own);
                    add_weighted(&mut of_values[key * value_width..], weight, given);
                }
            }
        }
    }

    /// A block's rows as lanes. The matrix lasts until the next call.
    unsafe fn transposed(&mut self, rows: Matrix, [len, width]: [usize; 2]) -> Matrix {
        let transposed = self.transposed.zeros(width, len);
        copy(self.attention.unit, [len, width], rows, transposed.transposed());
        transposed
    }

    /// The attention weights of a block, until the next call, and the number of keys that they are for.
    unsafe fn weights(&mut self, block: &Range<usize>) -> (Matrix, usize) {
        let (it, len) = (self.attention, block.len());
        let (seen, [width, _]) = (it.seen(block.clone()), it.widths());
        let queries = dense(it.query[(self.number * it.queries + block.start) * width..].as_ptr(), width);
        let scores = if it.has_features_in_lanes() {
            let keys =
                Rows { start: self.key.start.0.cast(), encoding: Encoding::F32, stride: self.key.strides[0] };
            let scores = self.scores.zeros(seen, len);
            dots(it.unit, [len, seen, width], queries, keys, scores.transposed());
            scores
        } else {
            let (queries, scores) = (self.transposed(queries, [len, width]), self.scores.matrix(seen, len));
            multiply(it.unit, [seen, len, width], [self.key, queries, scores], false);
            scores
        };
        let hide = |key: usize, lane: usize| *scores.at(key, lane).start.0 = f32::NEG_INFINITY;
        for (lane, query) in block.clone().enumerate() {
            (it.end(query)..seen).for_each(|key| hide(key, lane));
        }
        let is_kept = &it.is_kept[self.number * it.keys()..][..seen];
        for key in (0..seen).filter(|&key| is_kept[key] == 0) {
            (0..len).for_each(|lane| hide(key, lane));
        }
        softmax(it.unit, [seen, len], scores);
        (scores, seen)
    }
}
