//! GPT-2 (Radford and others, 2019).

use super::block::{Activation, attend, head_width, split_heads};
use super::projection::Projection;
use crate::checkpoint::Weights;
use crate::models::documents::Config;
use crate::models::generation::Decoder;
use crate::models::published::{self, WeightFile};
use crate::module;
use crate::module::tensors_of;
use crate::nn::{Attention, Dropout, Embedding, KvCache, LayerNorm, Linear, Setting};
use crate::tensor::Tensor;
use crate::types::{DType, Result};

module! {
    #[derive(Clone, Debug)]
    pub struct Gpt2 { wte: Embedding, wpe: Embedding, dropout: Dropout, h: Vec<Layer>, ln_f: LayerNorm }

    #[derive(Clone, Debug)]
    struct Layer { ln_1: LayerNorm, attn: SelfAttention, ln_2: LayerNorm, mlp: Mlp, dropout: Dropout }

    #[derive(Clone, Debug)]
    struct SelfAttention { c_attn: Projection, c_proj: Projection, dropout: Dropout, head_width: usize }

    #[derive(Clone, Debug)]
    struct Mlp { c_fc: Linear, c_proj: Linear, activation: Setting<Activation> }
}

/// The files have each dense layer as `[inputs, outputs]`.
fn transposed_if_dense(name: &str, tensor: Tensor) -> Tensor {
    if name.contains(".c_") && tensor.rank() == 2 { tensor.t() } else { tensor }
}

fn published_name(name: &str) -> String {
    format!("transformer.{name}")
}

impl Layer {
    fn forward(&self, x: &Tensor, attention: &Attention, cache: Option<&mut KvCache>) -> Tensor {
        let Layer { attn, mlp, .. } = self;
        let parts = attn.c_attn.forward(&self.ln_1.forward(x)).chunk(3, -1);
        let heads = [0, 1, 2].map(|part| split_heads(&parts[part], attn.head_width));
        let attended = attend(&attention.clone().dropout(attn.dropout.active_p()), heads.each_ref(), cache);
        let x = x + self.dropout.forward(&attn.c_proj.forward(&attended));
        let hidden = mlp.activation.apply(&mlp.c_fc.forward(&self.ln_2.forward(&x)));
        x + self.dropout.forward(&mlp.c_proj.forward(&hidden))
    }
}

impl Gpt2 {
    pub fn load(config: &Config, weights: Weights) -> Result<Gpt2> {
        config.require_flag("scale_attn_weights", true)?;
        config.require_flag("scale_attn_by_inverse_layer_idx", false)?;
        config.require_flag("tie_word_embeddings", true)?;
        let width = config.size("n_embd")?;
        let inner = config.size_or("n_inner", 4 * width)?;
        let key = "activation_function";
        let activation =
            if config[key].is_null() { Activation::GeluTanh } else { Activation::of(config, key)? };
        let norm = || LayerNorm::new(width).with_eps(config.number("layer_norm_epsilon", 1e-5));
        let dropout = |key: &str| config.probability(key, 0.1).map(Dropout::new);
        let layer = |_| {
            Ok(Layer {
                ln_1: norm(),
                attn: SelfAttention {
                    c_attn: Projection::new(width, 3 * width, true),
                    c_proj: Projection::new(width, width, true),
                    dropout: dropout("attn_pdrop")?,
                    head_width: head_width(width, config.size("n_head")?)?,
                },
                ln_2: norm(),
                mlp: Mlp {
                    c_fc: Linear::new(width, inner),
                    c_proj: Linear::new(inner, width),
                    activation: Setting(activation),
                },
                dropout: dropout("resid_pdrop")?,
            })
        };
        let mut network = Gpt2 {
            wte: Embedding::new(config.size("vocab_size")?, width),
            wpe: Embedding::new(config.size("n_positions")?, width),
            dropout: dropout("embd_pdrop")?,
            h: (0..config.small_size("n_layer")?).map(layer).collect::<Result<_>>()?,
            ln_f: norm(),
        };
        let file = WeightFile::new(weights.map(transposed_if_dense)).keeping_half_precision();
        file.fill(&mut network, |name| Some(published_name(name)))?;
        // Now, so that the first step is like the second.
        Tensor::evaluate(&tensors_of(&network), "loading")?;
        Ok(network)
    }

    pub fn published_tensors(&self) -> Vec<(String, Tensor)> {
        let stored = |(name, tensor): (String, Tensor)| (name.clone(), transposed_if_dense(&name, tensor));
        published::tensors(self, published_name).into_iter().map(stored).collect()
    }

    /// Those of attention, which are the ones that get adapters.
    pub fn projections(&mut self) -> Vec<&mut Projection> {
        self.h.iter_mut().flat_map(|layer| [&mut layer.attn.c_attn, &mut layer.attn.c_proj]).collect()
    }
}

impl Decoder for Gpt2 {
    fn vocabulary(&self) -> usize {
        self.wte.weight.size(0)
    }

    fn context(&self) -> usize {
        self.wpe.weight.size(0)
    }

    fn windows(&self) -> Vec<Option<usize>> {
        vec![None; self.h.len()]
    }

    fn states(
        &self,
        tokens: &Tensor,
        positions: &Tensor,
        attention: &Attention,
        caches: &mut [KvCache],
    ) -> Tensor {
        let embedded =
            self.wte.forward(tokens).cast(DType::F32) + self.wpe.forward(positions).cast(DType::F32);
        let mut caches = caches.iter_mut();
        let mut x = self.dropout.forward(&embedded);
        for layer in &self.h {
            x = layer.forward(&x, attention, caches.next());
        }
        x
    }

    fn logits(&self, states: &Tensor) -> Tensor {
        self.ln_f.forward(states).linear(&self.wte.weight.cast(DType::F32), None)
    }
}
