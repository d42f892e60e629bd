//! Attention's two products, over only the pairs of a query and a key that the masks leave visible.
//!
//! A weight of 0 does not hide an infinity or a NaN. So the products take only the finite elements, and the others are then
//! added to the queries that see them.

use crate::ir::Reduction;
use crate::tensor::{Tensor, composite, lit};
use crate::trace::checked;
use crate::types::{Axes, DType};

/// The place of a key that no query sees.
const NEVER: i32 = i32::MAX;
/// A weighted sum, its gradient and its tangent are guarded. Further derivatives are plain products.
const GUARDED_ORDERS: u8 = 3;

/// Which keys each query sees. The tensors have at least two axes, and broadcast to `[.., queries, keys]`.
#[derive(Clone)]
pub enum Visibility {
    /// Those whose place is before its end. That covers causal attention and key masks, and needs no array of all the pairs.
    Ordered {
        /// `i32[.., queries, 1]`
        ends: Tensor,
        /// `i32[.., 1, keys]`
        places: Tensor,
    },
    /// Those where this is true.
    Any(Tensor),
}

impl Visibility {
    /// `ends` is a vector, with the number of keys that each query sees.
    #[track_caller]
    pub fn up_to(ends: &Tensor, keys: usize) -> Visibility {
        let places = Tensor::iota(1, &[1, keys]).cast(DType::I32);
        Visibility::Ordered { ends: ends.cast(DType::I32).unsqueeze(1), places }
    }

    /// Without the pairs where `mask` is false.
    #[track_caller]
    pub fn and(self, mask: &Tensor) -> Visibility {
        match self {
            Visibility::Ordered { ends, places } if mask.rank() < 2 || mask.size(-2) == 1 => {
                Visibility::Ordered { ends, places: mask.if_else(places, lit(NEVER)) }
            }
            _ => Visibility::Any(self.mask() & mask),
        }
    }

    /// True for each visible pair.
    #[track_caller]
    pub fn mask(&self) -> Tensor {
        match self {
            Visibility::Ordered { ends, places } => places.lt(ends),
            Visibility::Any(mask) => mask.clone(),
        }
    }

    /// Which queries each key is seen by.
    fn transposed(&self) -> Visibility {
        match self {
            Visibility::Ordered { ends, places } => {
                Visibility::Ordered { ends: -places.t(), places: -ends.t() }
            }
            Visibility::Any(mask) => Visibility::Any(mask.t()),
        }
    }

    fn operands(&self) -> [&Tensor; 2] {
        match self {
            Visibility::Ordered { ends, places } => [ends, places],
            Visibility::Any(mask) => [mask, mask],
        }
    }

    fn of_operands([first, second]: [&Tensor; 2]) -> Visibility {
        match first.dtype() {
            DType::Bool => Visibility::Any(first.clone()),
            _ => Visibility::Ordered { ends: first.clone(), places: second.clone() },
        }
    }

    /// `weights @ rows` over the visible pairs, whose weights are taken to be positive where they meet an infinity.
    #[track_caller]
    pub fn weighted_sum(&self, weights: &Tensor, rows: &Tensor) -> Tensor {
        self.guarded_sum(weights, rows, GUARDED_ORDERS)
    }

    /// The gradients of the weights and the rows, given that of their [`weighted_sum`](Visibility::weighted_sum).
    pub fn weighted_sum_gradients(&self, gradient: &Tensor, operands: [&Tensor; 2]) -> [Tensor; 2] {
        self.guarded_sum_gradients(gradient, operands, GUARDED_ORDERS - 1)
    }

    #[track_caller]
    fn guarded_sum(&self, weights: &Tensor, rows: &Tensor, orders: u8) -> Tensor {
        if orders == 0 {
            return product(&self.mask().if_else(weights, lit(0)), rows);
        }
        let [first, second] = self.operands();
        composite!("weighted_sum", (orders), [weights, rows, first, second], {
            let body = |[weights, rows, first, second]: [&Tensor; 4]| {
                let visibility = Visibility::of_operands([first, second]);
                let sum = visibility.guarded_sum(weights, &finite_part(rows), 0);
                &sum + visibility.sum_of_nonfinite(rows, &sum)
            };
            Tensor::guarded("weighted_sum", [weights, rows, first, second], body, |gradient, operands| {
                let [weights, rows, first, second] = operands;
                let visibility = Visibility::of_operands([first, second]);
                visibility.guarded_sum_gradients(gradient, [weights, rows], orders - 1).into()
            })
        })
    }

    fn guarded_sum_gradients(
        &self,
        gradient: &Tensor,
        [weights, rows]: [&Tensor; 2],
        orders: u8,
    ) -> [Tensor; 2] {
        let of_weights = self.mask().if_else(pairwise(gradient, rows), lit(0));
        let of_rows = self.transposed().guarded_sum(&weights.t(), gradient, orders);
        [summed_to(&of_weights, weights), summed_to(&of_rows, rows)]
    }

    /// For each query, the sum of the infinities and NaNs that it sees in each column of `rows`. It broadcasts to `like`.
    fn sum_of_nonfinite(&self, rows: &Tensor, like: &Tensor) -> Tensor {
        let sum = || {
            let rows = for_each_head(rows, like);
            // A NaN counts as both infinities, whose sum it is.
            let [positive, negative] = [f64::INFINITY, f64::NEG_INFINITY].map(|infinity| {
                let is_seen = self.sees_any(&(rows.eq(lit(infinity)) | rows.isnan()));
                is_seen.broadcast_to(like.shape()).if_else(like.filled(infinity), lit(0))
            });
            positive + negative
        };
        if let Visibility::Ordered { .. } = self {
            return sum();
        }
        // Any other mask takes two more products, which finite rows skip.
        let branch = |is_finite| vec![if is_finite { like.filled(0.0) } else { sum() }];
        checked(rows.isfinite().all(..).branched(branch)).remove(0)
    }

    /// For `flags` of `[.., keys, width]`, whether each query sees one in each column.
    fn sees_any(&self, flags: &Tensor) -> Tensor {
        match self {
            Visibility::Ordered { ends, places } => {
                let flagged = flags.if_else(places.t(), lit(NEVER));
                flagged.reduced(Reduction::Min, [flagged.rank() - 2].into()).unsqueeze(-2).lt(ends)
            }
            Visibility::Any(mask) => mask.cast(DType::F32).matmul(&flags.cast(DType::F32)).gt(lit(0)),
        }
    }
}

/// `queries @ keys.T`, for a caller who then masks it. The gradient of a hidden pair is 0, and stays 0.
#[track_caller]
pub fn pairwise(queries: &Tensor, keys: &Tensor) -> Tensor {
    composite!("pairwise", (), [queries, keys], {
        let body = |[queries, keys]: [&Tensor; 2]| queries.matmul(&for_each_head(keys, queries).t());
        Tensor::guarded("pairwise", [queries, keys], body, |gradient, operands| {
            pairwise_gradients(gradient, operands).into()
        })
    })
}

/// A visible query or key that is not finite still shows, through its score and so through that score's gradient.
pub fn pairwise_gradients(gradient: &Tensor, [queries, keys]: [&Tensor; 2]) -> [Tensor; 2] {
    let of_queries = product(gradient, &finite_part(keys));
    let of_keys = product(&gradient.t(), &finite_part(queries));
    [summed_to(&of_queries, queries), summed_to(&of_keys, keys)]
}

fn finite_part(x: &Tensor) -> Tensor {
    x.isfinite().if_else(x, lit(0))
}

#[track_caller]
pub fn product(weights: &Tensor, rows: &Tensor) -> Tensor {
    weights.matmul(&for_each_head(rows, weights))
}

/// How many of the heads of `like` share each head of `grouped`, if its heads neither broadcast nor are as many.
pub fn group_size(grouped: &Tensor, like: &Tensor) -> Option<usize> {
    let has_heads = grouped.rank() >= 3 && like.rank() >= 3;
    (has_heads && (2..like.size(-3)).contains(&grouped.size(-3))).then(|| like.size(-3) / grouped.size(-3))
}

/// Repeats grouped heads. The rewrite stage removes the copies.
#[track_caller]
pub fn for_each_head(grouped: &Tensor, like: &Tensor) -> Tensor {
    match group_size(grouped, like) {
        Some(size) => grouped.repeat_interleave(size, -3),
        None => grouped.clone(),
    }
}

/// The gradient of `operand`, from those of the copies that grouping and broadcasting made of it.
fn summed_to(gradient: &Tensor, operand: &Tensor) -> Tensor {
    let gradient = match group_size(operand, gradient) {
        Some(size) => gradient.unflatten(-3, [operand.size(-3), size]).sum(-3),
        None => gradient.clone(),
    };
    let added = gradient.rank() - operand.rank();
    let is_copied = |&axis: &usize| axis < added || gradient.shape()[axis] != operand.shape()[axis - added];
    gradient.summed(Axes::from_iter((0..gradient.rank()).filter(is_copied))).reshaped(operand.shape())
}
