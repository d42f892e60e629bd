//! Lookup tables.

use super::activations::observed;
use super::init;
use crate::module;
use crate::tensor::{Keep, Tensor, lit};
use crate::trace;

module! {
    /// A table with a row for each index.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Embedding {
        /// `[count, width]`
        pub weight: Tensor,
        /// An index whose row gets no gradient.
        pub padding_index: Option<usize>,
        /// Rows are scaled down to at most this norm as they are read. The table is left as it is.
        pub max_norm: Option<f64>,
        /// The `p` of that norm; 2 at first.
        pub norm_type: f64,
        /// Divides each row's gradient by how often the batch uses it.
        pub scale_grad_by_freq: bool,
    }
}

impl Embedding {
    /// Rows from the standard normal distribution.
    #[track_caller]
    pub fn new(count: usize, width: usize) -> Embedding {
        Embedding {
            weight: init::normal([count, width], 1.0),
            padding_index: None,
            max_norm: None,
            norm_type: 2.0,
            scale_grad_by_freq: false,
        }
    }

    /// Makes the row at `index` zero, and keeps gradients from it.
    #[track_caller]
    pub fn with_padding(self, index: usize) -> Embedding {
        let [count, width] = self.weight.dims();
        assert!(index < count, "Embedding: padding index {index} is out of range for {}", self.weight.ty());
        let weight = self.weight.slice_update(0, index, &self.weight.new_zeros([1, width]));
        Embedding { weight, padding_index: Some(index), ..self }
    }

    /// From integers `[..]` to `[.., width]`. An index out of range is an [`Error::Data`](crate::Error::Data).
    #[track_caller]
    pub fn forward(&self, indices: &Tensor) -> Tensor {
        let _site = trace::attribute_to_caller();
        observed(&self.weight, indices, self.look_up(indices))
    }

    #[track_caller]
    fn look_up(&self, indices: &Tensor) -> Tensor {
        let indices = indices.indices_below("Embedding", self.weight.size(0));
        let rows = self.weight.gathered(0, 0, &indices);
        let mut values = rows.detach();
        if let Some(max_norm) = self.max_norm {
            values = values.rounded_once(|rows| {
                let norms = match self.norm_type {
                    f64::INFINITY if rows.numel() > 0 => rows.abs().max(Keep(-1)),
                    p => rows.abs().pow(p).sum(Keep(-1)).pow(p.recip()),
                };
                norms.gt(max_norm).if_else(rows * (max_norm / (&norms + lit(1e-7))), rows)
            });
        }
        if self.max_norm.is_none() && self.padding_index.is_none() && !self.scale_grad_by_freq {
            return rows;
        }
        let mut surrogate = rows;
        if self.scale_grad_by_freq {
            let (flat, ones) = (indices.reshape(-1), indices.filled(1.0).reshape(-1));
            let counts =
                flat.new_zeros(self.weight.size(0)).added_at(0, &flat, &ones).gathered(0, 0, &indices);
            surrogate = surrogate.rounded_once(|rows| rows / counts.unsqueeze(-1));
        }
        if let Some(padding) = self.padding_index {
            surrogate = indices.ne(padding).unsqueeze(-1).if_else(surrogate, lit(0));
        }
        values.with_grad_of(&surrogate)
    }
}
