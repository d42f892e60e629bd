//! No GGUF header panics the parser, or asks for more memory than its file holds.

use markstep::internals::count_gguf_tensors;

/// Made by `tests/data/make_gguf.py`.
pub const FILE: &[u8] = include_bytes!("../data/formats.gguf");
const HEADER_BYTES: usize = 1280;

/// Each three bytes are a place in the header, and its new value. Any left over shorten the file.
pub fn a_damaged_file_is_read_or_refused(bytes: &[u8]) {
    let (mut file, (changes, rest)) = (FILE.to_vec(), bytes.as_chunks());
    for &[low, high, value] in changes {
        file[usize::from(u16::from_le_bytes([low, high])) % HEADER_BYTES] = value;
    }
    if let [low, high] = *rest {
        file.truncate(u16::from_le_bytes([low, high]).into());
    }
    for file in [&file, bytes] {
        assert!(
            count_gguf_tensors(file)
                .err()
                .is_none_or(|error| error.starts_with("it") || error.starts_with("the "))
        );
    }
}
