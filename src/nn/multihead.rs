//! Multi-head attention with its projections.

use super::activations::enter_layer;
use super::activations::observed;
use super::{Attention, Dropout, KvCache, Linear, Rotary, Setting, for_input, init, optional_for_input};
use crate::module;
use crate::tensor::Tensor;

module! {
    /// PyTorch's `MultiheadAttention` with `batch_first`, and optionally grouped queries and rotary positions.
    /// Inputs and outputs are `[.., length, width]`. Each call takes an [`Attention`], with its masks, window and documents.
    #[derive(Clone, Debug)]
    pub struct MultiheadAttention {
        /// The query, key and value projections, one above the other.
        pub in_proj_weight: Tensor,
        /// Their biases.
        pub in_proj_bias: Option<Tensor>,
        /// Mixes the heads.
        pub out_proj: Linear,
        dropout: Dropout,
        heads: usize,
        rotary: Setting<Option<Rotary>>,
    }
}

impl MultiheadAttention {
    /// `heads` must divide `width`.
    #[track_caller]
    pub fn new(width: usize, heads: usize) -> MultiheadAttention {
        MultiheadAttention::grouped(width, heads, heads)
    }

    /// Grouped-query attention, with only `kv_heads` heads of keys and values. They must divide `heads`.
    #[track_caller]
    pub fn grouped(width: usize, heads: usize, kv_heads: usize) -> MultiheadAttention {
        let divides = width > 0 && width.is_multiple_of(heads) && heads.is_multiple_of(kv_heads);
        assert!(
            divides,
            "MultiheadAttention: {kv_heads} key heads must divide {heads} heads, and those the width {width}"
        );
        let rows = width + 2 * kv_heads * (width / heads);
        let mut out_proj = Linear::new(width, width);
        out_proj.bias = Some(Tensor::zeros(width));
        MultiheadAttention {
            in_proj_weight: init::uniform([rows, width], (6.0 / (rows + width) as f64).sqrt()),
            in_proj_bias: Some(Tensor::zeros(rows)),
            out_proj,
            dropout: Dropout::new(0.0),
            heads,
            rotary: Setting(None),
        }
    }

    /// The layer without its biases.
    pub fn without_bias(self) -> MultiheadAttention {
        MultiheadAttention { in_proj_bias: None, out_proj: self.out_proj.without_bias(), ..self }
    }

    /// Drops attention weights in training.
    pub fn with_dropout(self, p: f64) -> MultiheadAttention {
        MultiheadAttention { dropout: Dropout::new(p), ..self }
    }

    /// Rotates queries and keys by their positions.
    pub fn with_rotary(self, rotary: Rotary) -> MultiheadAttention {
        MultiheadAttention { rotary: Setting(Some(rotary)), ..self }
    }

    /// Self-attention.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, attention: &Attention) -> Tensor {
        self.mix(x, self.project_all(x), attention, None)
    }

    /// Self-attention for the positions that follow those in `cache`, which it adds to it.
    #[track_caller]
    pub fn forward_cached(&self, x: &Tensor, attention: &Attention, cache: &mut KvCache) -> Tensor {
        self.mix(x, self.project_all(x), attention, Some(cache))
    }

    /// Attention from `query` to another sequence.
    #[track_caller]
    pub fn cross(&self, query: &Tensor, key: &Tensor, value: &Tensor, attention: &Attention) -> Tensor {
        let weights =
            for_input("MultiheadAttention", &self.in_proj_weight, query).split_with_sizes(self.widths(), 0);
        let bias = optional_for_input("MultiheadAttention", self.in_proj_bias.as_ref(), query);
        let biases = bias.map(|bias| bias.split_with_sizes(self.widths(), 0));
        let mut projected = Vec::new();
        for (part, input) in attention.without_hidden_rows(self.heads, [query, key, value]).iter().enumerate()
        {
            projected.push(input.linear(&weights[part], biases.as_ref().map(|biases| &biases[part])));
        }
        self.mix(query, projected, attention, None)
    }

    fn widths(&self) -> [usize; 3] {
        let [rows, width] = self.in_proj_weight.dims();
        [width, (rows - width) / 2, (rows - width) / 2]
    }

    #[track_caller]
    fn project_all(&self, x: &Tensor) -> Vec<Tensor> {
        let bias = optional_for_input("MultiheadAttention", self.in_proj_bias.as_ref(), x);
        x.linear(&for_input("MultiheadAttention", &self.in_proj_weight, x), bias.as_ref())
            .split_with_sizes(self.widths(), -1)
    }

    #[track_caller]
    fn mix(
        &self,
        input: &Tensor,
        mut projected: Vec<Tensor>,
        attention: &Attention,
        cache: Option<&mut KvCache>,
    ) -> Tensor {
        let (head_width, start) =
            (self.widths()[0] / self.heads, cache.as_ref().map_or(0, |cache| cache.position()));
        for (part, tensor) in projected.iter_mut().enumerate() {
            *tensor = tensor.unflatten(-1, [tensor.size(-1) / head_width, head_width]).transpose(-3, -2);
            if let Some(rotary) = self.rotary.filter(|_| part < 2) {
                *tensor = rotary.apply(tensor, start);
            }
        }
        let attention = match self.dropout.active_p() {
            0.0 => attention.clone(),
            p => attention.clone().dropout(p),
        };
        enter_layer(&self.in_proj_weight);
        let heads = match cache {
            Some(cache) => cache.attend(&attention, &projected[0], &projected[1], &projected[2]),
            None => attention.attend(&projected[0], &projected[1], &projected[2]),
        };
        let y = self.out_proj.forward(&heads.transpose(-3, -2).flatten(-2, -1));
        observed(&self.in_proj_weight, input, y)
    }
}
