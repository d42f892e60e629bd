//! The text files that go with weights, which an editor may have saved in an encoding of its own.

use std::borrow::Cow;

/// From UTF-8, or from UTF-16 with a byte order mark. The mark is dropped.
pub fn decoded(bytes: &[u8]) -> Result<Cow<'_, str>, String> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed { Err(format!("it is not {}; save it as UTF-8", encoding.name())) } else { Ok(text) }
}
