//! The names of the files that `sentence-transformers` adds to an encoder's folder.

/// The steps from a text to its vector.
pub const MODULES: &str = "modules.json";
pub const POOLING: &str = "1_Pooling/config.json";
/// Where to cut a text, and whether to put it in lower case.
pub const INPUT_SETTINGS: &str = "sentence_bert_config.json";
/// What to put before a text.
pub const PROMPT_SETTINGS: &str = "config_sentence_transformers.json";

pub const ALL: [&str; 4] = [MODULES, POOLING, INPUT_SETTINGS, PROMPT_SETTINGS];
