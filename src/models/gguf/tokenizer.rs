//! A GGUF file's vocabulary as a `tokenizer.json`, with the settings that go beside that.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::metadata::Metadata;
use crate::models::documents::{Documents, list, token_ids};
use crate::models::refuse;
use crate::models::tokenizer::added_token;
use crate::types::Result;

/// llama.cpp ends an answer at each of these, whatever the file says of them.
const STOPS: [&str; 9] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<end_of_turn>",
    "<EOT>",
    "_<EOT>",
];
/// The names of Llama 3's way to split words. These also start a text with the first token, and take a word whole if they can.
const LLAMA_3: [&str; 4] = ["llama3", "llama-v3", "llama-bpe", "falcon3"];
/// The kinds of token that are matched whole. The first is not shown.
const CONTROL: u64 = 3;
const USER_DEFINED: u64 = 4;

pub(super) fn add(metadata: &Metadata, documents: &mut Documents) -> Result<()> {
    let get = |key: &str| metadata.get(&format!("tokenizer.ggml.{key}"));
    let tokens = Vec::from_iter(list(get("tokens")).iter().map(|token| token.as_str().unwrap_or_default()));
    let splitting = get("pre").as_str().unwrap_or("default");
    let mut tokenizer = match get("model").as_str() {
        Some("gpt2") => byte_level(splitting, get("merges"))?,
        Some("llama") => sentence_piece(&tokens, list(get("scores")), get("add_space_prefix") != false),
        _ => return refuse(format!("its tokenizer is {}, and markstep reads gpt2 and llama", get("model"))),
    };
    tokenizer["version"] = json!("1.0");
    tokenizer["model"]["vocab"] = tokens.iter().copied().zip(0u32..).collect();

    let mut added = Vec::new();
    let mut stops = ["eos_token_id", "eot_token_id", "eom_token_id"].map(|key| token_ids(get(key))).concat();
    for (id, token) in (0u32..).zip(&tokens) {
        let mut kind = get("token_type")[id as usize].as_u64();
        if STOPS.contains(token) {
            stops.push(id);
            kind = Some(CONTROL);
        }
        if let Some(kind @ (CONTROL | USER_DEFINED)) = kind {
            added.push(added_token::description(id, token, kind == CONTROL));
        }
    }
    tokenizer["added_tokens"] = added.into();

    let text_of = |key: &str| get(key).as_u64().and_then(|id| tokens.get(id as usize));
    let adds_start =
        get("add_bos_token").as_bool().unwrap_or(get("model") == "llama" || LLAMA_3.contains(&splitting));
    if let Some(start) = text_of("bos_token_id").filter(|_| adds_start) {
        tokenizer["post_processor"] = starting_with(start, get("bos_token_id"));
    }
    let settings = json!({
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": text_of("bos_token_id"),
        "eos_token": text_of("eos_token_id"),
        "chat_template": metadata.get("tokenizer.chat_template"),
    });
    documents.set("tokenizer.json", &tokenizer);
    documents.set("tokenizer_config.json", &settings);
    documents.set("generation_config.json", &json!({ "eos_token_id": stops }));
    Ok(())
}

fn starting_with(token: &str, id: &Value) -> Value {
    let start = json!({ "SpecialToken": { "id": token, "type_id": 0 } });
    let text = |name: &str| json!({ "Sequence": { "id": name, "type_id": 0 } });
    json!({
        "type": "TemplateProcessing",
        "single": [start, text("A")],
        "pair": [start, text("A"), start, text("B")],
        "special_tokens": { token: { "id": token, "ids": [id], "tokens": [token] } },
    })
}

/// Byte-pair encoding of bytes. GGUF only names the way that text is first split into words.
fn byte_level(splitting: &str, merges: &Value) -> Result<Value> {
    let bytes = |splits: bool| json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits });
    let words = |digits: &str| {
        let pattern = format!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        );
        json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false })
    };
    let steps = match splitting {
        "gpt-2" | "phi-2" | "mpt" | "olmo" => vec![bytes(true)],
        "smollm" | "starcoder" | "refact" | "command-r" | "codeshell" | "exaone" | "minerva-7b" => {
            vec![json!({ "type": "Digits", "individual_digits": true }), bytes(true)]
        }
        "qwen2" | "deepseek-r1-qwen" | "megrez" | "stablelm2" => vec![words(r"\p{N}"), bytes(false)],
        _ if LLAMA_3.contains(&splitting) || ["dbrx", "smaug-bpe"].contains(&splitting) => {
            vec![words(r"\p{N}{1,3}"), bytes(false)]
        }
        _ => {
            return refuse(format!(
                "it splits words as {splitting:?}, and markstep knows the ways of gpt-2, smollm, llama3 and qwen2"
            ));
        }
    };
    Ok(json!({
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": steps },
        "model": { "type": "BPE", "merges": merges, "ignore_merges": LLAMA_3.contains(&splitting) },
        "decoder": bytes(false),
    }))
}

/// SentencePiece joins whichever two neighbours make the token with the best score, so each way to split a token is a merge.
fn sentence_piece(tokens: &[&str], scores: &[Value], adds_space: bool) -> Value {
    let score_of: HashMap<&str, f64> =
        tokens.iter().copied().zip(scores.iter().filter_map(Value::as_f64)).collect();
    let splits = tokens.iter().flat_map(|token| {
        token.char_indices().skip(1).map(|(at, _)| token.split_at(at)).map(move |it| (token, it))
    });
    let known =
        splits.filter(|(_, (left, right))| score_of.contains_key(left) && score_of.contains_key(right));
    let mut merges = Vec::from_iter(known.filter_map(|(token, pair)| Some((score_of.get(token)?, pair))));
    merges.sort_by(|a, b| b.0.total_cmp(a.0));
    let replace =
        |from: &str, to: &str| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
    let mut normalizers = vec![replace(" ", "▁")];
    let mut decoders = vec![replace("▁", " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })];
    if adds_space {
        normalizers.insert(0, json!({ "type": "Prepend", "prepend": "▁" }));
        decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
    }
    json!({
        "normalizer": { "type": "Sequence", "normalizers": normalizers },
        "model": { "type": "BPE", "merges": Vec::from_iter(merges.iter().map(|merge| merge.1)), "byte_fallback": true },
        "decoder": { "type": "Sequence", "decoders": decoders },
    })
}
