//! Gradients where eigenvalues or singular values repeat.
//!
//! Two vectors turn into each other at a rate that is divided by the gap between their values. With no gap, a loss that has a
//! derivative gives 0 / 0. The quotient depends on how the loss reads the values, which it may take from another call. So the
//! gradient is NaN if the loss reads the vectors at all.
//!
//! Vectors whose gradients are 0 do not turn if there is any gap, however small. With none, even they may: the vectors in
//! `V log(Λ) Vᵀ` have a gradient of 0 at the identity.

use super::matrix::rows;
use crate::tensor::{Tensor, composite, lit};

/// How many epsilons a factorization may be off by.
const NOISE: f64 = 16.0;

/// A factorization's values and vectors as one tensor, so that they have one gradient rule. One more row, the mark, tells that
/// rule whether the loss reads the vectors.
pub struct Joined(pub Tensor);

impl Joined {
    /// `values` is a row, as wide as the `vectors`.
    pub fn new(values: &Tensor, vectors: &Tensor) -> Joined {
        Joined(Tensor::cat([&values.filled(0.0), values, vectors], -2))
    }

    /// The values and the vectors.
    pub fn split(&self) -> [Tensor; 2] {
        [rows(&self.0, 1, 1), rows(&self.0, 2, self.0.size(-2) - 2)]
    }

    /// The same, but any gradient of the vectors also sets that of the mark to 1.
    pub fn parts(&self) -> [Tensor; 2] {
        let [values, vectors] = self.split();
        let mark = rows(&self.0, 0, 1);
        let ty = mark.ty().clone();
        let gradient = move |grad: &Tensor, _: &Tensor| [grad.clone(), Tensor::constant(1.0, ty.clone())];
        [values, vectors.with_grad([&vectors, &mark], gradient)]
    }

    /// Of a gradient: how to divide by the gaps between these `values`.
    pub fn gaps(&self, values: &Tensor) -> Gaps {
        let largest = values.detach().abs().max(-1).unsqueeze(-1);
        Gaps { mark: rows(&self.0, 0, 1), least: largest * lit(NOISE * values.dtype().widened_epsilon()) }
    }
}

pub struct Gaps {
    mark: Tensor,
    /// A gap of no more than this may be only rounding.
    least: Tensor,
}

impl Gaps {
    /// `numerators / gaps`, for each pair of vectors. The numerators are made from `sources`, the vectors' gradients.
    pub fn divide_pairs(&self, numerators: &Tensor, gaps: &Tensor, sources: &Tensor) -> Tensor {
        self.divide(true, numerators, gaps, sources)
    }

    /// The same with a gap for each column, which is that between a singular value and 0.
    pub fn divide_columns(&self, numerators: &Tensor, gaps: &Tensor, sources: &Tensor) -> Tensor {
        self.divide(false, numerators, gaps, sources)
    }

    fn divide(&self, is_pairwise: bool, numerators: &Tensor, gaps: &Tensor, sources: &Tensor) -> Tensor {
        let Gaps { mark, least } = self;
        composite!("over_gaps", (is_pairwise), [numerators, gaps, sources, mark, least], {
            let body = |[numerators, gaps, sources, mark, least]: [&Tensor; 5]| {
                let lengths = |x: &Tensor| x.norm(-2).unsqueeze(-2);
                let noise = lengths(sources) * lit(NOISE * sources.dtype().widened_epsilon());
                let (sizes, noise) = match is_pairwise {
                    true => (numerators.abs(), &noise + noise.t()),
                    false => (lengths(numerators), noise),
                };
                let cancels = gaps.abs().le(least) & sizes.le(&noise);
                let reads_vectors = mark.ne(lit(0)).all([-2, -1]).unsqueeze(-1).unsqueeze(-1);
                let is_lost = reads_vectors & (noise.gt(lit(0)) | gaps.eq(lit(0)));
                cancels.if_else(is_lost.if_else(gaps.filled(f64::NAN), lit(0)), numerators / gaps)
            };
            Tensor::guarded("over_gaps", [numerators, gaps, sources, mark, least], body, |grad, operands| {
                // A tangent cannot know what will read it.
                let [numerators, gaps, _, _, least] = operands;
                let gaps = gaps * gaps.abs().le(least).if_else(gaps.filled(f64::NAN), lit(1));
                let for_gaps = -(grad / &gaps) * (numerators / &gaps);
                vec![grad / &gaps, if is_pairwise { for_gaps } else { for_gaps.sum(-2).unsqueeze(-2) }]
            })
        })
    }
}
