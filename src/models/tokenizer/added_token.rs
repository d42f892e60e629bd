//! A token that is matched whole, before a text is normalised or split.

use serde_json::{Value, json};

/// Its entry in the `added_tokens` of a `tokenizer.json`. Decoding leaves out a special one.
pub fn description(id: u32, text: &str, is_special: bool) -> Value {
    json!({
        "id": id, "content": text, "special": is_special,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    })
}
