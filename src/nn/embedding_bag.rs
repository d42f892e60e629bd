//! A lookup table whose rows are combined in groups.

use super::activations::observed;
use super::init;
use crate::ir::Requirement;
use crate::module;
use crate::module::Setting;
use crate::tensor::{Combine, Side, Tensor, lit, require};
use crate::types::{DType, Type};

module! {
    /// Combines the rows of a table that each bag of indices names. An empty bag gives zeros.
    #[derive(Clone, Debug)]
    pub struct EmbeddingBag {
        /// `[count, width]`
        pub weight: Tensor,
        /// An index that is left out of every bag.
        pub padding_index: Option<usize>,
        combine: Setting<Combine>,
    }
}

impl EmbeddingBag {
    /// Rows from the standard normal distribution. PyTorch's default is [`Combine::Mean`].
    #[track_caller]
    pub fn new(count: usize, width: usize, combine: Combine) -> EmbeddingBag {
        EmbeddingBag {
            weight: init::normal([count, width], 1.0),
            padding_index: None,
            combine: Setting(combine),
        }
    }

    /// From integers `[bags, size]` to `[bags, width]`. Any `weights` have that shape, and multiply the rows.
    #[track_caller]
    pub fn forward(&self, indices: &Tensor, weights: Option<&Tensor>) -> Tensor {
        require!(
            indices.rank() == 2,
            [indices],
            "EmbeddingBag: needs [bags, size]; for a vector, use forward_ragged"
        );
        let y = self.combined(indices, weights, &Tensor::iota(0, indices.shape()), indices.size(0));
        observed(&self.weight, indices, y)
    }

    /// For bags of any sizes, which lie one after another in the vector `indices`. `offsets` says where each starts, from 0 up.
    #[track_caller]
    pub fn forward_ragged(&self, indices: &Tensor, offsets: &Tensor, weights: Option<&Tensor>) -> Tensor {
        let (offsets, fits) =
            (offsets.as_indices("EmbeddingBag"), indices.rank() == 1 && offsets.rank() == 1);
        require!(fits, [indices, offsets], "EmbeddingBag: the indices and the offsets must be vectors");
        let up_to = |noun, most| Requirement::UpTo { noun, most };
        let (count, total) = (offsets.numel(), indices.numel());
        let offsets = offsets.checked("EmbeddingBag", up_to("an offset", total));
        let sizes = offsets.padded_with(0, [0, 1, 0], total as f64).sliced(0, 1, count, 1) - &offsets;
        let ends =
            &offsets + sizes.checked("EmbeddingBag", up_to("the step from one offset to the next", total));
        let first =
            offsets.sliced(0, 0, count.min(1), 1).checked("EmbeddingBag", up_to("the first offset", 0));
        let bags = ends.searchsorted(Tensor::arange(total) + first.sum(..), Side::Right);
        let y = self.combined(indices, weights, &bags, count);
        observed(&self.weight, indices, y)
    }

    /// `bags` has the bag of each index.
    #[track_caller]
    fn combined(&self, indices: &Tensor, weights: Option<&Tensor>, bags: &Tensor, count: usize) -> Tensor {
        let flat = [indices.numel()];
        let listed = indices.indices_below("EmbeddingBag", self.weight.size(0)).reshaped(&flat);
        let mut bags = bags.reshaped(&flat);
        let mut rows = self.weight.gathered(0, 0, &listed).widened();
        if let Some(weights) = weights {
            require!(
                weights.shape() == indices.shape(),
                [indices, weights],
                "EmbeddingBag: needs a weight for each index"
            );
            let mut weights = weights.cast(rows.dtype()).reshaped(&flat).unsqueeze(1);
            // Each one's gradient multiplies the other, which may be NaN in the padding.
            if let Some(padding) = self.padding_index {
                let is_padding = listed.eq(padding).unsqueeze(1);
                rows = is_padding.if_else(lit(0), rows);
                weights = is_padding.if_else(lit(0), weights);
            }
            rows *= weights;
        }
        // Padding goes to one more bag, which is dropped.
        if let Some(padding) = self.padding_index {
            bags = listed.eq(padding).if_else(lit(count as f64), bags);
        }
        let zeros = Tensor::constant(0.0, Type::new(rows.dtype(), &[count + 1, rows.size(1)]));
        let combined = match *self.combine {
            Combine::Sum => zeros.added_at(0, &bags, &rows),
            Combine::Mean => {
                let sizes = bags.bincount(None, count + 1).maximum(lit(1)).cast(DType::F32);
                zeros.added_at(0, &bags, &rows) / sizes.unsqueeze(1)
            }
            combine => {
                zeros.scatter_reduce(0, &bags.unsqueeze(1).broadcast_to(rows.shape()), &rows, combine, false)
            }
        };
        combined.sliced(0, 0, count, 1).cast(self.weight.dtype())
    }
}
