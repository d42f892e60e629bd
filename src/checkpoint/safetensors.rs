//! The header of a safetensors file, and writing one.
//!
//! The format's own library stops at a header of 100 MB, which a million tensors pass. markstep writes longer ones, and
//! reads those that it wrote.

use std::cmp::Reverse;
use std::io::{self, BufWriter, Read, Write};

use safetensors::Dtype;
use safetensors::tensor::{Metadata as Header, TensorInfo};

use super::layout::{Entry, Layout, MAX_HEADER_BYTES, invalid, read_bytes};
use crate::types::{DType, Literal, Type};

/// The metadata key of the format's version. Files from elsewhere have none.
const VERSION_KEY: &str = "markstep_format";
const VERSION: &str = "1";
/// The header's length comes first, in this many bytes. Its end is aligned to them too.
const WORD: usize = size_of::<u64>();

/// What a header of markstep's starts with.
fn signature() -> String {
    format!(r#"{{"__metadata__":{{"{VERSION_KEY}":"#)
}

fn stored_dtype(dtype: DType) -> Dtype {
    match dtype {
        DType::Bool => Dtype::BOOL,
        DType::U8 => Dtype::U8,
        DType::I8 => Dtype::I8,
        DType::I16 => Dtype::I16,
        DType::I32 => Dtype::I32,
        DType::U32 => Dtype::U32,
        DType::I64 => Dtype::I64,
        DType::U64 => Dtype::U64,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
    }
}

pub fn write(
    file: impl Write,
    mut tensors: Vec<(&str, &Literal)>,
    metadata: &[(&str, &str)],
) -> io::Result<()> {
    // With the widest elements first, every tensor is aligned.
    tensors.sort_by_key(|&(name, literal)| (Reverse(literal.ty().dtype.size()), name));
    // `format` tells Python's `transformers` that the layouts are PyTorch's.
    let mut header = format!(r#"{}"{VERSION}","format":"pt""#, signature()).into_bytes();
    for (key, value) in metadata {
        write!(header, ",{}:{}", serde_json::to_string(key)?, serde_json::to_string(value)?)?;
    }
    header.push(b'}');
    let mut start = 0;
    for (name, literal) in &tensors {
        let Type { dtype, shape } = literal.ty();
        let end = start + literal.bytes().len();
        let info =
            TensorInfo { dtype: stored_dtype(*dtype), shape: shape.to_vec(), data_offsets: (start, end) };
        write!(header, ",{}:{}", serde_json::to_string(name)?, serde_json::to_string(&info)?)?;
        start = end;
    }
    header.push(b'}');
    header.resize(header.len().next_multiple_of(WORD), b' ');

    let mut file = BufWriter::with_capacity(1 << 20, file);
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    for (_, literal) in tensors {
        file.write_all(literal.bytes())?;
    }
    file.flush()
}

/// Whether a file's first bytes are the length of a header, and the start of a JSON object.
pub fn is_start(start: &[u8]) -> bool {
    start.split_first_chunk().is_some_and(|(&len, header)| {
        // Any text would spell a longer one.
        let is_length = u64::from_le_bytes(len) < 1 << 40;
        is_length && header.trim_ascii_start().first().is_none_or(|&first| first == b'{')
    })
}

/// `file` is at its start, and `len` bytes long. Its first bytes are `start`, which [`is_start`] has accepted.
pub fn layout(file: &mut dyn Read, start: &[u8], len: u64) -> io::Result<Layout> {
    let (&header_len, header_start) = start.split_first_chunk().expect("it has a length");
    let header_len = u64::from_le_bytes(header_len);
    let truncated = || {
        invalid(format!(
            "it is truncated or has extra bytes: its header does not account for its {len} bytes"
        ))
    };
    let Some(data_len) = len.checked_sub(WORD as u64 + header_len) else { return truncated() };
    if header_len > MAX_HEADER_BYTES && !header_start.starts_with(signature().as_bytes()) {
        return invalid(format!("its header is past the limit of {MAX_HEADER_BYTES} bytes"));
    }
    let bytes = read_bytes(file, WORD as u64 + header_len)?;
    let header: Header = match serde_json::from_slice(&bytes[WORD..]) {
        Ok(header) => header,
        Err(cause) => return invalid(format!("it is not a valid safetensors file ({cause})")),
    };
    if let Some(version) = header.metadata().as_ref().and_then(|metadata| metadata.get(VERSION_KEY))
        && version != VERSION
    {
        return invalid(format!(
            "it has format version {version}, and this markstep reads up to {VERSION}; upgrade markstep"
        ));
    }
    if header.data_len() as u64 != data_len {
        return truncated();
    }
    // Parsing has checked that the tensors lie back to back, and fill their shapes.
    let entry = |name: String| {
        let info = header.info(&name).expect("the name is the header's");
        Entry { start: (bytes.len() + info.data_offsets.0) as u64, ty: ty(info), quantized: None, name }
    };
    let entries = header.offset_keys().into_iter().map(entry).collect();
    let metadata =
        header.metadata().iter().flatten().map(|(key, value)| (key.clone(), value.as_str().into()));
    Ok(Layout { header: bytes, metadata: metadata.collect(), entries })
}

fn ty(info: &TensorInfo) -> Result<Type, String> {
    let dtype = DType::ALL.into_iter().find(|&dtype| stored_dtype(dtype) == info.dtype);
    let ty = Type::new(dtype.ok_or_else(|| format!("dtype {} is not supported", info.dtype))?, &info.shape);
    ty.check_limits().map(|()| ty)
}
