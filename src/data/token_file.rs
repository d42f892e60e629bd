//! Files of tokens that may be larger than memory.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use crate::tensor::Tensor;
use crate::types::{Error, Result};

const TOKEN_BYTES: usize = size_of::<u16>();
/// What the header of llm.c's files starts with, and its length.
const LLM_C_MAGIC: i32 = 20_240_520;
const LLM_C_HEADER_BYTES: u64 = 1024;
/// That of its files for Llama 3.
const LLM_C_WIDE_MAGIC: i32 = 20_240_801;

/// A file of little-endian `u16` tokens, as nanoGPT or llm.c writes it. Only the windows that are asked for are read, through the
/// system's cache. It is not mapped, since a map kills the process if the file shrinks.
///
/// ```no_run
/// use markstep::data::{Batcher, Loader, TokenFile};
///
/// let file = TokenFile::open("train.bin")?;
/// let batcher = Batcher::new(file.window_count(1024), 8).shuffled(0).drop_last();
/// let loader = Loader::new(batcher, move |selection| file.windows(&selection.rows, 1024));
/// for tokens in loader.batches(0..1000) {
///     assert_eq!(tokens?.shape(), [8, 1025]);
/// }
/// # Ok::<(), markstep::Error>(())
/// ```
#[derive(Debug)]
pub struct TokenFile {
    path: PathBuf,
    file: Mutex<File>,
    /// The byte of the first token.
    start: u64,
    tokens: usize,
}

impl TokenFile {
    /// # Errors
    /// If it cannot be read, or is plainly of another kind.
    pub fn open(path: impl AsRef<Path>) -> Result<TokenFile> {
        let path = path.as_ref();
        let unreadable = |cause: io::Error| Error::in_file(path, format!("cannot read it: {cause}"));
        let mut file = File::open(path).map_err(unreadable)?;
        let bytes = file.metadata().map_err(unreadable)?.len();
        let mut first = Vec::new();
        file.by_ref().take(8).read_to_end(&mut first).map_err(unreadable)?;
        if first.starts_with(b"\x93NUMPY") {
            return Err(Error::in_file(path, "it is a .npy file; save the array with `tofile`"));
        }
        if first.starts_with(&LLM_C_WIDE_MAGIC.to_le_bytes()) {
            return Err(Error::in_file(path, "its tokens are u32s, and this reads u16s"));
        }
        let start = if first.starts_with(&LLM_C_MAGIC.to_le_bytes()) { LLM_C_HEADER_BYTES } else { 0 };
        match bytes.checked_sub(start).map(|bytes| bytes as usize) {
            Some(bytes) if bytes.is_multiple_of(TOKEN_BYTES) => Ok(TokenFile {
                path: path.into(),
                file: Mutex::new(file),
                start,
                tokens: bytes / TOKEN_BYTES,
            }),
            _ => Err(Error::in_file(path, format!("its {bytes} bytes are not a whole number of u16 tokens"))),
        }
    }

    /// How many tokens it has.
    pub fn token_count(&self) -> usize {
        self.tokens
    }

    /// How many [`windows`](TokenFile::windows) of this length it has.
    #[track_caller]
    pub fn window_count(&self, length: usize) -> usize {
        assert!(length > 0, "TokenFile: a window needs at least one token");
        self.tokens.saturating_sub(1) / length
    }

    /// The windows with these numbers, as `i64[numbers, length + 1]`. Each has `length` inputs and the token after them, with which
    /// the next window starts.
    #[track_caller]
    pub fn windows(&self, numbers: &[usize], length: usize) -> Result<Tensor> {
        let count = self.window_count(length);
        let mut tokens = Vec::new();
        for &number in numbers {
            assert!(number < count, "TokenFile: window {number} is out of range for {count}");
            let window = self.read(number * length, length + 1);
            let window =
                window.map_err(|cause| Error::in_file(&self.path, format!("cannot read it: {cause}")))?;
            tokens.extend(window.into_iter().map(i64::from));
        }
        Ok(Tensor::from_slice(&tokens, [numbers.len(), length + 1]))
    }

    fn read(&self, first: usize, count: usize) -> io::Result<Vec<u16>> {
        let mut tokens = vec![0u16; count];
        let mut file = self.file.lock();
        file.seek(SeekFrom::Start(self.start + (first * TOKEN_BYTES) as u64))?;
        file.read_exact(bytemuck::cast_slice_mut(&mut tokens))?;
        Ok(tokens)
    }
}
