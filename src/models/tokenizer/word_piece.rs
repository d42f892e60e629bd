//! BERT's tokenizer, for a model that has only a `vocab.txt`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::added_token;
use crate::models::documents::Config;
use crate::models::refuse;
use crate::types::Result;

/// What its `tokenizer.json` would be.
pub fn description(vocabulary: &str, settings: &Config) -> Result<Value> {
    settings.one_of(
        "tokenizer_class",
        &["BertTokenizer", "BertTokenizerFast", "DistilBertTokenizer", "DistilBertTokenizerFast"],
    )?;
    let ids: BTreeMap<&str, u32> = vocabulary.lines().zip(0..).collect();
    let mut added = Vec::new();
    for mark in ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"] {
        let Some(&id) = ids.get(mark) else {
            return refuse(format!("it has no tokenizer.json, and its vocab.txt has no {mark}"));
        };
        added.push(added_token::description(id, mark, true));
    }
    Ok(json!({
        "added_tokens": added,
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": true,
            "handle_chinese_chars": settings["tokenize_chinese_chars"] != false,
            "strip_accents": settings["strip_accents"],
            "lowercase": settings["do_lower_case"] != false,
        },
        "pre_tokenizer": { "type": "BertPreTokenizer" },
        "post_processor": { "type": "BertProcessing", "cls": ["[CLS]", ids["[CLS]"]], "sep": ["[SEP]", ids["[SEP]"]] },
        "decoder": { "type": "WordPiece", "prefix": "##", "cleanup": true },
        "model": {
            "type": "WordPiece", "vocab": ids, "unk_token": "[UNK]",
            "continuing_subword_prefix": "##", "max_input_chars_per_word": 100,
        },
    }))
}
