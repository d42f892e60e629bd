//! What a GGUF file says beside its tensors.

use serde_json::{Map, Value};

pub struct Metadata<'a>(pub &'a Map<String, Value>);

impl<'a> Metadata<'a> {
    /// Null if it is not there.
    pub fn get(&self, key: &str) -> &'a Value {
        self.0.get(key).unwrap_or(&Value::Null)
    }
}
