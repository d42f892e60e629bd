//! The Llama family: Llama 1 to 3, Mistral, SmolLM, and Qwen 2 and 3. Activations are `f32`, however the weights are stored.

use super::block::{attend, split_heads};
use super::projection::Projection;
use super::rotary;
use crate::models::documents::Config;
use crate::models::generation::Decoder;
use crate::models::published::{Parts, WeightFile, renamed};
use crate::models::refuse;
use crate::module;
use crate::nn::{Attention, Embedding, KvCache, Linear, RmsNorm, Rotary, Rotation, Setting};
use crate::tensor::Tensor;
use crate::types::{DType, Result};

pub const FAMILY: [&str; 4] = ["llama", "mistral", "qwen2", "qwen3"];

const PARTS: &Parts = &[
    ("embed_tokens", "model.embed_tokens"),
    ("layers", "model.layers"),
    ("norm", "model.norm"),
    ("q_proj", "self_attn.q_proj"),
    ("k_proj", "self_attn.k_proj"),
    ("v_proj", "self_attn.v_proj"),
    ("o_proj", "self_attn.o_proj"),
    ("q_norm", "self_attn.q_norm"),
    ("k_norm", "self_attn.k_norm"),
    ("gate_proj", "mlp.gate_proj"),
    ("up_proj", "mlp.up_proj"),
    ("down_proj", "mlp.down_proj"),
];

/// In place of Llama 3's rotary scaling, a GGUF file has a divisor for each frequency.
pub const GGUF_DIVISORS: &str = "rope_freqs.weight";

module! {
    #[derive(Clone, Debug)]
    pub struct Llama {
        embed_tokens: Embedding,
        layers: Vec<Layer>,
        norm: RmsNorm,
        /// `None` if it is the embedding.
        lm_head: Option<Linear>,
        frequencies: Setting<Tensor>,
        context: usize,
    }

    #[derive(Clone, Debug)]
    struct Layer {
        input_layernorm: RmsNorm,
        q_proj: Projection,
        k_proj: Projection,
        v_proj: Projection,
        o_proj: Projection,
        q_norm: Option<RmsNorm>,
        k_norm: Option<RmsNorm>,
        post_attention_layernorm: RmsNorm,
        gate_proj: Projection,
        up_proj: Projection,
        down_proj: Projection,
        head_width: usize,
        window: Option<usize>,
    }
}

impl Layer {
    fn forward(
        &self,
        x: &Tensor,
        rotation: &Rotation,
        attention: &Attention,
        cache: Option<&mut KvCache>,
    ) -> Tensor {
        let normalized = self.input_layernorm.forward(x);
        let rotated = |projection: &Projection, norm: &Option<RmsNorm>| {
            let heads = projection.forward(&normalized).unflatten(-1, (-1, self.head_width));
            rotation.apply(&norm.as_ref().map_or(heads.clone(), |norm| norm.forward(&heads)).transpose(1, 2))
        };
        let query = rotated(&self.q_proj, &self.q_norm);
        let key = rotated(&self.k_proj, &self.k_norm);
        let value = split_heads(&self.v_proj.forward(&normalized), self.head_width);
        let attention = self.window.map_or(attention.clone(), |window| attention.clone().window(window));
        let x = x + self.o_proj.forward(&attend(&attention, [&query, &key, &value], cache));
        let normalized = self.post_attention_layernorm.forward(&x);
        let hidden = self.gate_proj.forward(&normalized).silu() * self.up_proj.forward(&normalized);
        x + self.down_proj.forward(&hidden)
    }
}

/// That of the layer with this number, if it has one.
fn window(config: &Config, layer: usize) -> Result<Option<usize>> {
    let slides = match (config["layer_types"][layer].as_str(), config.model_type(&FAMILY)?) {
        (Some(kind), _) => kind == "sliding_attention",
        (None, "llama") => false,
        (None, "mistral") => true,
        (None, _) => {
            config["use_sliding_window"] == true && layer as f64 >= config.number("max_window_layers", 28.0)
        }
    };
    (slides && !config["sliding_window"].is_null()).then(|| config.size("sliding_window")).transpose()
}

impl Llama {
    pub fn load(config: &Config, file: &WeightFile) -> Result<Llama> {
        config.one_of("hidden_act", &["silu"])?;
        let width = config.size("hidden_size")?;
        let inner = config.size("intermediate_size")?;
        let vocabulary = config.size("vocab_size")?;
        let heads = config.small_size("num_attention_heads")?;
        let kv_heads = config.size_or("num_key_value_heads", heads)?;
        let head_width = config.size_or("head_dim", width / heads)?;
        if !heads.is_multiple_of(kv_heads) {
            return refuse(format!("its {kv_heads} heads of keys do not divide its {heads} of queries"));
        }
        if head_width == 0 || !head_width.is_multiple_of(2) {
            return refuse(format!("a head's width must be even, and is {head_width}"));
        }
        let norm = |width: usize| RmsNorm::new(width).with_eps(config.number("rms_norm_eps", 1e-6));
        let layer = |number: usize| {
            let has =
                |name: String| file.contains(&Llama::published_name(&format!("layers.{number}.{name}")));
            let projection =
                |name: &str, inputs, outputs| Projection::new(inputs, outputs, has(format!("{name}.bias")));
            Ok(Layer {
                input_layernorm: norm(width),
                q_proj: projection("q_proj", width, heads * head_width),
                k_proj: projection("k_proj", width, kv_heads * head_width),
                v_proj: projection("v_proj", width, kv_heads * head_width),
                o_proj: projection("o_proj", heads * head_width, width),
                q_norm: has("q_norm.weight".into()).then(|| norm(head_width)),
                k_norm: has("k_norm.weight".into()).then(|| norm(head_width)),
                post_attention_layernorm: norm(width),
                gate_proj: projection("gate_proj", width, inner),
                up_proj: projection("up_proj", width, inner),
                down_proj: projection("down_proj", inner, width),
                head_width,
                window: window(config, number)?,
            })
        };
        let mut frequencies = rotary::frequencies(config, head_width)?;
        if let Some(divisors) = file.get(GGUF_DIVISORS) {
            if divisors.shape() != [frequencies.len()] {
                return refuse(format!("its {GGUF_DIVISORS} does not fit its heads"));
            }
            for (frequency, divisor) in frequencies.iter_mut().zip(divisors.to_vec::<f32>()?) {
                *frequency /= divisor;
            }
        }
        let mut network = Llama {
            embed_tokens: Embedding::new(vocabulary, width),
            layers: (0..config.small_size("num_hidden_layers")?).map(layer).collect::<Result<_>>()?,
            norm: norm(width),
            lm_head: (config["tie_word_embeddings"] != true)
                .then(|| Linear::new(width, vocabulary).without_bias()),
            frequencies: Setting(Tensor::new(frequencies)),
            context: config.bounded(
                "max_position_embeddings",
                &config["max_position_embeddings"],
                i32::MAX as usize,
            )?,
        };
        file.fill(&mut network, |name| Some(Llama::published_name(name)))?;
        Ok(network)
    }

    pub fn published_name(name: &str) -> String {
        renamed(name, &[PARTS])
    }

    /// Those of attention, which are the ones that get adapters.
    pub fn projections(&mut self) -> Vec<&mut Projection> {
        self.layers
            .iter_mut()
            .flat_map(|it| [&mut it.q_proj, &mut it.k_proj, &mut it.v_proj, &mut it.o_proj])
            .collect()
    }
}

impl Decoder for Llama {
    fn vocabulary(&self) -> usize {
        self.embed_tokens.weight.size(0)
    }

    fn context(&self) -> usize {
        self.context
    }

    fn windows(&self) -> Vec<Option<usize>> {
        self.layers.iter().map(|layer| layer.window).collect()
    }

    fn states(
        &self,
        tokens: &Tensor,
        positions: &Tensor,
        attention: &Attention,
        caches: &mut [KvCache],
    ) -> Tensor {
        // The frequencies stand in for its base.
        let rotation = Rotary::new(1.0).rotation(positions, &self.frequencies);
        let mut caches = caches.iter_mut();
        let mut x = self.embed_tokens.forward(tokens).cast(DType::F32);
        for layer in &self.layers {
            x = layer.forward(&x, &rotation, attention, caches.next());
        }
        x
    }

    fn logits(&self, states: &Tensor) -> Tensor {
        let normalized = self.norm.forward(states);
        match &self.lm_head {
            Some(head) => head.forward(&normalized),
            None => normalized.linear(&self.embed_tokens.weight.cast(DType::F32), None),
        }
    }
}
