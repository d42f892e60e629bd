//! What a file holds and what its header says, in any format.

use std::io::{self, Read};
use std::sync::{LazyLock, Weak};

use crate::backend::cpu;
use crate::tensor::Tensor;
use crate::types::{DType, Literal, Quantization, Shape, Type};

/// That of safetensors.
pub const MAX_HEADER_BYTES: u64 = 100_000_000;

pub type Metadata = serde_json::Map<String, serde_json::Value>;

/// A tensor, or why markstep cannot hold it. That matters only if a model asks for it.
pub type Stored = Result<Tensor, String>;

/// Compressed bytes, which are inflated and checked when they are first used.
pub type Unpack = LazyLock<Result<Vec<u8>, String>, Box<dyn FnOnce() -> Result<Vec<u8>, String> + Send>>;

#[derive(Default)]
pub struct Loaded {
    pub tensors: Vec<(String, Stored)>,
    pub metadata: Metadata,
    /// Each lives as long as a tensor that is made from it.
    pub packed: Vec<Weak<Unpack>>,
}

/// Inflates those that a tensor still needs, so that damage is found now and not at its first use.
pub fn unpack(packed: &[Weak<Unpack>]) -> Result<(), String> {
    packed
        .iter()
        .filter_map(Weak::upgrade)
        .try_for_each(|bytes| (**bytes).as_ref().map(drop).map_err(String::clone))
}

pub struct Layout {
    /// The file's first bytes.
    pub header: Vec<u8>,
    pub metadata: Metadata,
    /// In the file's order. None overlaps another, or the file's end.
    pub entries: Vec<Entry>,
}

pub struct Entry {
    pub name: String,
    pub start: u64,
    /// That of its bytes, or why markstep cannot hold it.
    pub ty: Result<Type, String>,
    /// The weights that the bytes are the blocks of.
    pub quantized: Option<(Quantization, Shape)>,
}

/// A file may spell `true` with any byte but 0.
pub fn normalized(mut literal: Literal) -> Literal {
    if literal.ty().dtype == DType::Bool {
        literal.bytes_mut().iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
    }
    literal
}

pub fn invalid<T>(problem: impl Into<String>) -> io::Result<T> {
    Err(io::Error::new(io::ErrorKind::InvalidData, problem.into()))
}

/// A system would rather end the process than refuse it memory a piece at a time.
pub fn check_memory(bytes: u64) -> io::Result<()> {
    match cpu::target().memory_bytes {
        Some(memory) if bytes > memory as u64 => {
            invalid(format!("it needs {bytes} bytes of memory, and this machine has {memory}"))
        }
        _ => Ok(()),
    }
}

/// Unsigned, little-endian and `width` bytes long.
pub fn number(file: &mut dyn Read, width: usize) -> io::Result<u64> {
    let mut bytes = [0; 8];
    file.read_exact(&mut bytes[..width])?;
    Ok(u64::from_le_bytes(bytes))
}

/// `len` is not trusted: past what is reserved at first, memory is taken only as the bytes arrive.
pub fn read_bytes(file: &mut dyn Read, len: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(len.min(1 << 26) as usize);
    if file.take(len).read_to_end(&mut bytes)? as u64 != len {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    bytes.shrink_to_fit();
    Ok(bytes)
}
