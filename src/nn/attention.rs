//! Scaled dot-product attention, for tensors shaped `[.., heads, length, width]`.

use super::activations;
use super::fused_attention::{self, visibility};
use super::heads::Heads;
use super::visibility::pairwise;
use crate::ir::Requirement;
use crate::target::kernel::attention::{Flag, Masks, Operands, Options};
use crate::tensor::{Autocast, Tensor, broadcast_shapes, lit, require, without_autocast};
use crate::types::{DType, Number, Type};

/// Options for scaled dot-product attention.
///
/// A query sees a key only if every option allows it. A query and a key that they keep apart never reach each other's results or
/// gradients, even if they are not finite. In half precision on a GPU, `docs/kernels.md` has the limits of that.
///
/// ```
/// # use markstep::prelude::*;
/// let x = Tensor::randn([1, 4, 6, 8]);
/// // Two documents in one row. Each position sees itself and the two before it, within its own document.
/// let ids = Tensor::new([[0, 0, 0, 0, 1, 1]]);
/// let attended = Attention::new().causal(true).window(3).documents(&ids).attend(&x, &x, &x);
/// assert_eq!(attended.shape(), x.shape());
/// ```
#[derive(Clone, Debug, Default)]
pub struct Attention {
    mask: Option<Tensor>,
    pub(super) key_mask: Option<Tensor>,
    documents: Option<Tensor>,
    causal: bool,
    window: Option<usize>,
    scale: Option<f64>,
    dropout: f64,
}

/// The part of the keys that is new, and to whose positions the queries belong. Those after it are not seen.
#[derive(Clone, Copy)]
pub(super) struct Span {
    /// `None` is 0, and is compiled in.
    pub start: Option<usize>,
    pub len: usize,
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

    /// A sliding window: a query attends only to keys that are fewer than `len` positions from its own. If it is
    /// [`causal`](Attention::causal), those are the last `len`, its own included. Each `len` is a program of its own.
    #[track_caller]
    pub fn window(self, len: usize) -> Attention {
        assert!(len > 0, "attention: a window must hold at least one position");
        Attention { window: Some(len), ..self }
    }

    /// With a window of at most `len`.
    pub(super) fn within(self, len: usize) -> Attention {
        Attention { window: Some(self.window.map_or(len, |own| own.min(len))), ..self }
    }

    /// For documents that are packed in a row: a query attends only to keys with its own id. `ids` are `[batch, keys]` integers,
    /// and each query has that of the key at its position.
    #[track_caller]
    pub fn documents(self, ids: &Tensor) -> Attention {
        require!(
            ids.rank() == 2 && !ids.dtype().is_float(),
            [ids],
            "attention: documents must be [batch, keys] integers"
        );
        Attention { documents: Some(ids.cast(DType::I64)), ..self }
    }

    /// Multiplies the scores; `1 / sqrt(width)` by default.
    pub fn scale(self, scale: f64) -> Attention {
        Attention { scale: Some(scale), ..self }
    }

    /// The probability of dropping each attention weight, to the nearest 1 in 65,536. It applies in evaluation too, unless it
    /// comes from [`Dropout::active_p`](super::Dropout::active_p).
    pub fn dropout(self, dropout: f64) -> Attention {
        Attention { dropout, ..self }
    }

    /// `softmax(query @ key.T * scale) @ value`. If the keys and values have fewer heads than the queries, each
    /// serves a run of neighbouring query heads.
    ///
    /// Neither it nor its gradient holds all the scores of a long sequence at once.
    #[track_caller]
    pub fn attend(&self, query: &Tensor, key: &Tensor, value: &Tensor) -> Tensor {
        self.attend_from(None, query, key, value)
    }

    /// `span` is that of a cache.
    #[track_caller]
    pub(super) fn attend_from(
        &self,
        span: Option<Span>,
        query: &Tensor,
        key: &Tensor,
        value: &Tensor,
    ) -> Tensor {
        if let Some([query, key, value]) = Autocast::Half.cast([query, key, value]) {
            return self.attend_from(span, &query, &key, &value);
        }
        let _own_dtypes = without_autocast();
        require_operands_fit([query, key, value]);
        let _site = crate::trace::attribute_to_caller();
        let heads = Heads::of([query, key, value]);
        let scores = heads.shape([query.size(-2), key.size(-2)]);
        let mut masks = self.masks(span, query.shape(), &scores, heads.rank());
        let wide = query.dtype().widened();
        masks.mask = masks
            .mask
            .map(|it| if it.dtype().is_float() && it.dtype().widened() != wide { it.cast(wide) } else { it });

        let usual_scale = (query.size(-1) as f64).sqrt().recip();
        // Any other is data, so that changing it compiles nothing.
        let factor = self.scale.filter(|&scale| scale != usual_scale);
        let options = self.options(if factor.is_some() { 1.0 } else { usual_scale });
        let options = options.with(Flag::RoundsQuery, factor.is_some() && query.dtype().is_half());
        let scaled = factor.map(|factor| query.widened() * factor);
        let operands = Operands {
            query: heads.for_queries(scaled.as_ref().unwrap_or(query)),
            key: heads.for_keys(key),
            value: heads.for_keys(value),
            masks: masks.map(|mask| heads.for_pairs(mask)),
            dropout: self.dropout_operands(&heads, wide),
        };
        let mut attended = fused_attention::attend(options, &operands);
        if activations::may_be_observed() {
            let weights = || fused_attention::weights(options, &operands).reshaped(&scores);
            let value = operands.value.clone();
            let shape = scores.clone();
            let gradient = move |gradient: &Tensor| pairwise(gradient, &value).reshaped(&shape);
            attended = activations::observed_attention(attended, weights, gradient);
        }
        attended.reshaped(&heads.shape([query.size(-2), value.size(-1)]))
    }

    fn options(&self, scale: f64) -> Options {
        Options::new(scale, self.window).with(Flag::Causal, self.causal)
    }

    #[track_caller]
    fn dropout_operands(&self, heads: &Heads, dtype: DType) -> Option<[Tensor; 2]> {
        let p = self.dropout;
        assert!((0.0..=1.0).contains(&p), "dropout: the probability must be from 0 to 1, got {p}");
        if p == 0.0 {
            return None;
        }
        let probability = Tensor::splat(dtype.encode(Number::Float(p)), &one_number(dtype, heads.rank()));
        Some([Tensor::random_keys(&heads.grouped([1, 1])), probability])
    }

    /// For a `query` and `scores` of these shapes. Each broadcasts to the scores, but for single numbers, which have `rank` axes.
    #[track_caller]
    fn masks(&self, span: Option<Span>, query: &[usize], scores: &[usize], rank: usize) -> Masks<Tensor> {
        let &[.., queries, keys] = scores else { unreachable!("scores are matrices") };
        if let Some(mask) = &self.mask {
            require!(
                mask.broadcasts_to(scores),
                [mask],
                "attention: the mask must broadcast to the scores, {scores:?}"
            );
            require!(!mask.dtype().is_integer(), [mask], "attention: the mask must be bool or float");
        }
        let Span { start, len } = span.unwrap_or(Span { start: None, len: keys });
        let mut key_mask = None;
        if let Some(mask) = &self.key_mask {
            key_mask = Some(for_each_key("the key mask", mask, query, keys));
        }
        let mut documents = None;
        if let Some(ids) = &self.documents {
            require!(
                queries == len,
                [ids],
                "attention: documents need a query for each new key, not {queries} for {len}"
            );
            let of_keys = for_each_key("documents", ids, query, keys);
            let of_queries =
                if span.is_some() { of_keys.narrow(-1, start.unwrap_or(0), len) } else { of_keys.clone() };
            documents = Some([of_queries.t(), of_keys]);
        }
        let number = one_number(DType::I32, rank);
        Masks {
            mask: self.mask.clone(),
            key_mask,
            documents,
            offset: start.map(|start| Tensor::splat(start as u64, &number)),
            // Padding makes data of these, as of any constant that changes with the sizes.
            lengths: [queries, len].map(|len| Tensor::constant(len as f64, number.clone())),
        }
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
        let hides = self.causal
            || self.window.is_some()
            || [&self.mask, &self.key_mask, &self.documents].iter().any(|it| it.is_some());
        if !hides
            || query.rank().min(key.rank()) < 2
            || key.shape()[..key.rank() - 1] != value.shape()[..value.rank().max(1) - 1]
        {
            return None;
        }
        let [own, other] = [query, key].map(|x| &x.shape()[..x.rank() - 2]);
        let pairs = [query.size(-2), key.size(-2)];
        let scores = [&broadcast_shapes(own, other)?[..], &[heads], &pairs].concat();
        let masks =
            self.masks(None, &[own, &[heads, query.size(-2), query.size(-1) / heads]].concat(), &scores, 0);
        let mask = visibility(self.options(1.0), &masks, pairs).mask();
        Some(if mask.rank() > 2 { mask.any(-3) } else { mask })
    }
}

fn one_number(dtype: DType, rank: usize) -> Type {
    Type { dtype, shape: smallvec::smallvec![1; rank] }
}

/// A `[batch, keys]` tensor, with as many axes as a `query` of this shape.
#[track_caller]
fn for_each_key(name: &str, x: &Tensor, query: &[usize], keys: usize) -> Tensor {
    let fits = query.len() > 2 && x.broadcasts_to(&[query[0], keys]);
    require!(fits, [x], "attention: {name} must be [batch, keys], for {query:?} and {keys} keys");
    x.broadcast_to(&[x.size(0), keys]).with_axes_resized(1..1, &vec![1; query.len() - 2])
}

#[track_caller]
fn require_operands_fit([query, key, value]: [&Tensor; 3]) {
    let [q, k, v] = [query, key, value].map(Tensor::ty);
    let fits = q.rank().min(k.rank()).min(v.rank()) >= 2
        && query.size(-1) == key.size(-1)
        && key.size(-2) == value.size(-2);
    assert!(
        fits,
        "attention: queries and keys need one width, and keys and values one length, got {q}, {k} and {v}"
    );
    query.require_float("attention");
    value.require_float("attention");
    let is_alike = query.dtype().widened() == key.dtype().widened();
    require!(is_alike, [query, key], "attention: queries and keys need one float dtype");
}
