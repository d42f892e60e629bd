//! Scaled dot-product attention, for tensors shaped `[.., heads, length, width]`.

use std::ops::Range;

use super::fused_attention::{self, softmax_or_zeros};
use super::visibility::{Visibility, for_each_head, group_size, pairwise, product};
use crate::ir::Requirement;
use crate::tensor::{Tensor, broadcast_shapes, lit, require};
use crate::types::{DType, Shape, Type};

/// Options for scaled dot-product attention.
///
/// A query and a key that a mask keeps apart never reach each other's results or gradients, even if they are not finite.
#[derive(Clone, Debug, Default)]
pub struct Attention {
    mask: Option<Tensor>,
    pub(super) key_mask: Option<Tensor>,
    causal: bool,
    scale: Option<f64>,
    dropout: f64,
}

impl Attention {
    /// Every query attends to every key.
    pub fn new() -> Attention {
        Attention::default()
    }

    /// A `bool` mask that is true where a query may attend, or a float one that is added to the scores, and hides
    /// where it is `-inf`. It broadcasts to `[.., heads, queries, keys]`. A query that may attend to nothing gives zeros.
    pub fn mask(self, mask: &Tensor) -> Attention {
        Attention { mask: Some(mask.clone()), ..self }
    }

    /// A tokenizer's `[batch, keys]` mask, of any dtype: no query attends to a key that has a zero. A float that is neither 0
    /// nor 1, or a negative integer, is an [`Error::Data`](crate::Error::Data): an additive mask goes to [`mask`](Attention::mask).
    #[track_caller]
    pub fn key_mask(self, mask: &Tensor) -> Attention {
        require!(mask.rank() == 2, [mask], "attention: a key mask must be [batch, keys]");
        let mask = match mask.dtype() {
            DType::Bool => mask.clone(),
            dtype if dtype.is_float() => mask.detach().checked("key_mask", Requirement::Mask),
            _ => mask.minimum(lit(1)).checked("key_mask", Requirement::Mask),
        };
        Attention { key_mask: Some(mask.cast(DType::Bool)), ..self }
    }

    /// Query `i` attends only to keys up to `i`.
    pub fn causal(self, causal: bool) -> Attention {
        Attention { causal, ..self }
    }

    /// Multiplies the scores; `1 / sqrt(width)` by default.
    pub fn scale(self, scale: f64) -> Attention {
        Attention { scale: Some(scale), ..self }
    }

    /// The probability of dropping each attention weight. It applies in evaluation too, unless it comes from
    /// [`Dropout::active_p`](super::Dropout::active_p).
    pub fn dropout(self, dropout: f64) -> Attention {
        Attention { dropout, ..self }
    }

    /// `softmax(query @ key.T * scale) @ value`. If the keys and values have fewer heads than the queries, each
    /// serves a run of neighbouring query heads.
    ///
    /// On the CPU its memory is linear in the length, unless there is dropout, or a [`mask`](Attention::mask) that is of floats
    /// or has an axis of queries.
    #[track_caller]
    pub fn attend(&self, query: &Tensor, key: &Tensor, value: &Tensor) -> Tensor {
        self.attend_from(None, query, key, value)
    }

    /// With `filled`, only that range of the keys is new, and those after it are not seen.
    #[track_caller]
    pub(super) fn attend_from(
        &self,
        filled: Option<Range<usize>>,
        query: &Tensor,
        key: &Tensor,
        value: &Tensor,
    ) -> Tensor {
        let (q, k, v) = (query.ty(), key.ty(), value.ty());
        let fits = q.rank().min(k.rank()).min(v.rank()) >= 2
            && query.size(-1) == key.size(-1)
            && key.size(-2) == value.size(-2);
        assert!(
            fits,
            "attention: queries and keys need one width, and keys and values one length, got {q}, {k} and {v}"
        );
        query.require_float("attention");
        let ends = self.ends(filled, query.size(-2));
        let is_kept = self.kept_keys(query.shape(), key.size(-2));
        // In half precision the products can overflow, and their rounding is magnified by the exponential.
        let query = match self.scale {
            Some(scale) => query.widened() * scale,
            None => query.widened() * lit((query.size(-1) as f64).sqrt().recip()),
        };
        let operands = [&query, key, value];
        match self.fused(operands, &is_kept, &ends) {
            Some(attended) => attended.cast(value.dtype()),
            None => self.unfused(operands, is_kept, ends).cast(value.dtype()),
        }
    }

    /// How many keys each query may see, unless that is all.
    #[track_caller]
    fn ends(&self, filled: Option<Range<usize>>, queries: usize) -> Option<Tensor> {
        let positions = Tensor::iota(0, &[queries]);
        match (self.causal, filled) {
            (true, None) => Some(&positions + lit(1)),
            (true, Some(filled)) => Some(&positions + (filled.start + 1)),
            (false, filled) => filled.map(|filled| positions.filled(0.0) + filled.end),
        }
    }

    /// The key mask, with as many axes as the queries of this shape.
    #[track_caller]
    fn kept_keys(&self, query: &[usize], keys: usize) -> Option<Tensor> {
        let mask = self.key_mask.as_ref()?;
        let fits = query.len() > 2 && mask.broadcasts_to(&[query[0], keys]);
        require!(
            fits,
            [mask],
            "attention: the key mask must be [batch, keys], for {query:?} and {keys} keys"
        );
        Some(mask.with_axes_resized(1..1, &vec![1; query.len() - 2]))
    }

    /// What the masks leave of scores of this shape. `None` if there is no mask.
    #[track_caller]
    fn visibility(
        &self,
        scores: &[usize],
        is_kept: Option<Tensor>,
        ends: Option<Tensor>,
    ) -> Option<Visibility> {
        if self.mask.is_none() && is_kept.is_none() && ends.is_none() {
            return None;
        }
        let &[.., queries, keys] = scores else { unreachable!("scores are matrices") };
        let ends = ends.unwrap_or_else(|| Tensor::constant(keys as f64, Type::new(DType::I64, &[queries])));
        let mut visibility = Visibility::up_to(&ends, keys);
        for mask in is_kept.iter().chain(&self.mask) {
            require!(
                mask.broadcasts_to(scores),
                [mask],
                "attention: the mask must broadcast to the scores, {scores:?}"
            );
            require!(!mask.dtype().is_integer(), [mask], "attention: the mask must be bool or float");
            let is_allowed =
                if mask.dtype().is_float() { mask.ne(lit(f64::NEG_INFINITY)) } else { mask.clone() };
            visibility = visibility.and(&is_allowed);
        }
        Some(visibility)
    }

    /// Inputs of `[.., length, width]`, yet to be projected to `heads` heads, with zeros in the rows that are in no visible pair.
    /// The gradient of a projection multiplies every row.
    #[track_caller]
    pub(super) fn without_hidden_rows(&self, heads: usize, inputs: [&Tensor; 3]) -> [Tensor; 3] {
        let Some(is_visible) = self.pairs_of_any_head(heads, inputs) else {
            return inputs.map(Tensor::clone);
        };
        let [is_asking, is_seen] = [-1, -2].map(|axis| is_visible.any(axis).unsqueeze(-1));
        let [query, key, value] = inputs;
        [is_asking.if_else(query, lit(0)), is_seen.if_else(key, lit(0)), is_seen.if_else(value, lit(0))]
    }

    /// `None` if there is no mask, or if the inputs do not fit each other, which attending then reports.
    #[track_caller]
    fn pairs_of_any_head(&self, heads: usize, [query, key, value]: [&Tensor; 3]) -> Option<Tensor> {
        if query.rank().min(key.rank()) < 2
            || key.shape()[..key.rank() - 1] != value.shape()[..value.rank().max(1) - 1]
        {
            return None;
        }
        let [own, other] = [query, key].map(|x| &x.shape()[..x.rank() - 2]);
        let pairs = [heads, query.size(-2), key.size(-2)];
        let scores = [&broadcast_shapes(own, other)?[..], &pairs].concat();
        let is_kept =
            self.kept_keys(&[own, &[heads, query.size(-2), query.size(-1) / heads]].concat(), key.size(-2));
        let mask = self.visibility(&scores, is_kept, self.ends(None, query.size(-2)))?.mask();
        Some(if mask.rank() > 2 { mask.any(-3) } else { mask })
    }

    /// `None` if the operands broadcast, or an option needs all the scores.
    #[track_caller]
    fn fused(
        &self,
        [query, key, value]: [&Tensor; 3],
        is_kept: &Option<Tensor>,
        ends: &Option<Tensor>,
    ) -> Option<Tensor> {
        let [outer, own, values] = [query, key, value].map(|x| &x.shape()[..x.rank() - 2]);
        let (heads, keys, queries) = (own.iter().product::<usize>(), key.size(-2), query.size(-2));
        let group = outer.iter().product::<usize>().checked_div(heads)?;
        let is_grouped = own == values
            && own.len() == outer.len()
            && own
                .iter()
                .zip(outer)
                .rev()
                .enumerate()
                .all(|(axis, (a, b))| *b == a * if axis == 0 { group } else { 1 });
        let for_keys = [own, &[1, keys]].concat();
        let is_for_keys = |mask: &Tensor| {
            let fits = mask.broadcasts_to(&for_keys) && mask.broadcasts_to(&[outer, &[1, keys]].concat());
            fits && mask.dtype() == DType::Bool
        };
        let masks = self.mask.iter().chain(is_kept);
        let is_plain = [query, key, value].iter().all(|x| x.dtype().widened() == DType::F32 && x.numel() > 0);
        if !(is_grouped && is_plain && self.dropout == 0.0 && masks.clone().all(is_for_keys)) {
            return None;
        }
        let _site = crate::trace::attribute_to_caller();
        let is_kept =
            masks.map(|mask| mask.broadcast_to(&for_keys).reshaped(&[heads, keys])).reduce(|a, b| a & b);
        let attended = fused_attention::attend([
            &query.reshaped(&[heads, group, queries, query.size(-1)]),
            &key.reshaped(&[heads, keys, key.size(-1)]),
            &value.reshaped(&[heads, keys, value.size(-1)]),
            &is_kept.unwrap_or_else(|| Tensor::constant(1.0, Type::new(DType::Bool, &[heads, keys]))),
            &ends.clone().unwrap_or_else(|| Tensor::constant(keys as f64, Type::new(DType::I64, &[queries]))),
        ]);
        Some(attended.reshaped(&[outer, &[queries, value.size(-1)]].concat()))
    }

    #[track_caller]
    fn unfused(
        &self,
        [query, key, value]: [&Tensor; 3],
        is_kept: Option<Tensor>,
        ends: Option<Tensor>,
    ) -> Tensor {
        require_batches_fit([query, key, value]);
        let [key, value] = [key, value].map(Tensor::widened);
        let mut scores = pairwise(query, &key);
        let visibility = self.visibility(scores.shape(), is_kept, ends);
        if let Some(mask) = self.mask.as_ref().filter(|mask| mask.dtype().is_float()) {
            scores += mask;
        }
        if let Some(visibility) = &visibility {
            scores = visibility.mask().if_else(scores, lit(f64::NEG_INFINITY));
        }
        let mut weights = softmax_or_zeros(&scores);
        if self.dropout != 0.0 {
            weights = weights.dropout(self.dropout);
        }
        let weights = weights.cast(value.dtype());
        match visibility {
            Some(visibility) => visibility.weighted_sum(&weights, &value),
            None => product(&weights, &value),
        }
    }
}

#[track_caller]
fn require_batches_fit([query, key, value]: [&Tensor; 3]) {
    let is_alike = query.dtype() == key.dtype().widened();
    require!(is_alike, [query, key], "attention: queries and keys need one float dtype");
    let mut batch = Some(query.shape()[..query.rank() - 2].into());
    for rows in [key, value] {
        let divides = group_size(rows, query).is_none_or(|size| size * rows.size(-3) == query.size(-3));
        require!(divides, [query, rows], "attention: the query heads must be a multiple of the others");
        let rows = for_each_head(rows, query);
        batch = batch.and_then(|batch: Shape| broadcast_shapes(&batch, &rows.shape()[..rows.rank() - 2]));
    }
    require!(batch.is_some(), [query, key, value], "attention: the leading axes must broadcast");
}
