//! Turns a GGUF file of the Llama family into what the model's folder would hold.

mod metadata;
mod tokenizer;

use metadata::Metadata;
use serde_json::{Value, json};

use super::documents::{CONFIG, Documents};
use super::published::{Parts, renamed};
use super::refuse;
use crate::checkpoint::Weights;
use crate::types::Result;

const PARTS: &Parts = &[
    ("blk", "model.layers"),
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
];

pub fn converted(weights: Weights) -> Result<(Documents, Weights)> {
    let metadata = Metadata(weights.metadata());
    let family = match metadata.get("general.architecture") {
        Value::String(family) if ["llama", "qwen2", "qwen3"].contains(&family.as_str()) => family.clone(),
        Value::Null => {
            return refuse("it is not a GGUF file; for any other, give the folder that has its config.json");
        }
        other => {
            return refuse(format!("its architecture is {other}, and markstep reads llama, qwen2 and qwen3"));
        }
    };
    let mut documents = Documents::default();
    documents.set(CONFIG, &config(&family, &metadata, &weights));
    tokenizer::add(&metadata, &mut documents)?;
    let mut weights = weights.rename(|name| Some(renamed(name, &[PARTS])));
    if family == "llama" {
        let config = documents.config()?;
        let usual_width = config.size("hidden_size")? / config.size("num_attention_heads")?;
        weights = with_heads_in_halves(weights, config.size_or("head_dim", usual_width)?)?;
    }
    Ok((documents, weights))
}

fn config(family: &str, metadata: &Metadata, weights: &Weights) -> Value {
    let get = |key: &str| metadata.get(&format!("{family}.{key}"));
    // Older files give only a factor, and some under another name.
    let factor = get("rope.scaling.factor")
        .as_f64()
        .or(get("rope.scale_linear").as_f64())
        .filter(|&factor| factor > 0.0);
    let scaling = match get("rope.scaling.type").as_str().or(factor.map(|_| "linear")) {
        None | Some("none") => Value::Null,
        Some(kind) => json!({ "rope_type": kind, "factor": factor.unwrap_or(1.0) }),
    };
    let window = get("attention.sliding_window").as_u64().filter(|&window| window > 0);
    let mut config = json!({
        "model_type": if family == "llama" && window.is_some() { "mistral" } else { family },
        "vocab_size": weights.get("token_embd.weight").and_then(|table| table.shape().first()),
        "hidden_size": get("embedding_length"),
        "intermediate_size": get("feed_forward_length"),
        "num_hidden_layers": get("block_count"),
        "num_attention_heads": get("attention.head_count"),
        "num_key_value_heads": get("attention.head_count_kv"),
        "head_dim": get("attention.key_length"),
        "max_position_embeddings": get("context_length"),
        "sliding_window": window,
        "rms_norm_eps": get("attention.layer_norm_rms_epsilon"),
        "rope_theta": get("rope.freq_base"),
        "rope_scaling": scaling,
        "tie_word_embeddings": !weights.contains("output.weight"),
        "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": metadata.get("tokenizer.ggml.eos_token_id"),
    });
    config.as_object_mut().expect("it is one").retain(|_, value| !value.is_null());
    config
}

/// llama.cpp makes neighbours of the two rows of a query or a key that rotate together. They go back to lying half a head apart.
fn with_heads_in_halves(weights: Weights, head_width: usize) -> Result<Weights> {
    let half = head_width / 2;
    let mut outcome = Ok(());
    let weights = weights.map(|name, tensor| {
        let rows = tensor.shape().first().copied().unwrap_or(0);
        let is_rotated = name.contains(".q_proj.") || name.contains(".k_proj.");
        // Building the model refuses a tensor that does not fit.
        if !is_rotated || tensor.numel() == 0 || half == 0 || !rows.is_multiple_of(2 * half) {
            return tensor;
        }
        let source = |row: usize| row - row % (2 * half) + 2 * (row % half) + row / half % 2;
        match tensor.with_rows_in(&Vec::from_iter((0..rows).map(source))) {
            Ok(reordered) => reordered,
            Err(error) => {
                outcome = Err(error);
                tensor
            }
        }
    });
    outcome.map(|()| weights)
}
