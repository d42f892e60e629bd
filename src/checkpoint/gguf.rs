//! The header of a GGUF file, of version 2 or 3. No count in it is trusted until the bytes that it counts have been read.

use std::io::{self, Read};

use serde_json::Value;

use super::layout::{Entry, Layout, MAX_HEADER_BYTES, Metadata, invalid};
use crate::tensor::Tensor;
use crate::types::{DType, Quantization, Shape, Type};

pub const MAGIC: &[u8] = b"GGUF";
/// A value takes more memory than its bytes. The largest vocabularies need about a million.
const MAX_VALUES: u64 = 1 << 23;
const MAX_TENSORS: u64 = 1 << 20;
const MAX_AXES: u32 = 4;
const MAX_NESTING: usize = 8;
const DEFAULT_ALIGNMENT: u64 = 32;

fn truncated<T>(len: u64) -> io::Result<T> {
    invalid(format!("it is truncated: its header describes more than its {len} bytes"))
}

/// `file` is at its start, and `len` bytes long.
pub fn layout(file: &mut dyn Read, len: u64) -> io::Result<Layout> {
    let mut parser = Parser { file, len, header: Vec::new(), values: 0 };
    parser.take(MAGIC.len() as u64)?;
    match u32::from_le_bytes(parser.bytes()?) {
        2 | 3 => {}
        version if version.swap_bytes() <= 3 => return invalid("it is a GGUF file for big-endian machines"),
        version => return invalid(format!("it has GGUF version {version}, and markstep reads 2 and 3")),
    }
    let (tensors, pairs, mut metadata) = (parser.count()?, parser.count()?, Metadata::new());
    if tensors > MAX_TENSORS {
        return invalid(format!("it has {tensors} tensors, and the limit is {MAX_TENSORS}"));
    }
    parser.admit(pairs)?;
    for _ in 0..pairs {
        let (key, kind) = (parser.text()?, u32::from_le_bytes(parser.bytes()?));
        if metadata.insert(key.clone(), parser.value(kind, 0)?).is_some() {
            return invalid(format!("its metadata has {key:?} twice"));
        }
    }
    let alignment = metadata.get("general.alignment").map_or(Some(DEFAULT_ALIGNMENT), Value::as_u64);
    let Some(alignment) = alignment.filter(|it| it.is_power_of_two()) else {
        return invalid("its general.alignment is not a power of two");
    };
    let mut entries = (0..tensors).map(|_| parser.entry()).collect::<io::Result<Vec<Entry>>>()?;
    let bytes = |entry: &Entry| entry.ty.as_ref().map_or(0, |ty| ty.bytes() as u64);
    entries.sort_by_key(|entry| (entry.start, bytes(entry)));
    let (data, mut end) = ((parser.header.len() as u64).next_multiple_of(alignment), 0);
    for entry in &mut entries {
        entry.start = entry.start.saturating_add(data);
        if entry.start < end {
            return invalid(format!("its tensor {:?} overlaps another", entry.name));
        }
        end = entry.start.saturating_add(bytes(entry));
    }
    if end > len { truncated(len) } else { Ok(Layout { header: parser.header, metadata, entries }) }
}

/// If `name` is that of a part of a split file, such as `model-00002-of-00003.gguf`, those of all the parts.
pub fn part_names(name: &str) -> Option<Vec<String>> {
    let number = |digits: &str| digits.parse::<u16>().ok().filter(|_| digits.len() == 5);
    let (start, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, part) = start.rsplit_once('-')?;
    let parts = 1..=number(count)?;
    parts
        .contains(&number(part)?)
        .then(|| parts.map(|part| format!("{stem}-{part:05}-of-{count}.gguf")).collect())
}

/// How many parts the file says that it is one of. A merged file says 0.
pub fn part_count(metadata: &Metadata) -> u64 {
    metadata.get("split.count").and_then(Value::as_u64).unwrap_or(0).max(1)
}

struct Parser<'a> {
    file: &'a mut dyn Read,
    len: u64,
    header: Vec<u8>,
    values: u64,
}

impl Parser<'_> {
    fn take(&mut self, count: u64) -> io::Result<&[u8]> {
        let (start, end) = (self.header.len(), count.saturating_add(self.header.len() as u64));
        if end > self.len {
            return truncated(self.len);
        }
        if end > MAX_HEADER_BYTES {
            return invalid(format!("its header is past the limit of {MAX_HEADER_BYTES} bytes"));
        }
        self.header.resize(end as usize, 0);
        self.file.read_exact(&mut self.header[start..])?;
        Ok(&self.header[start..])
    }

    fn bytes<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        Ok(self.take(N as u64)?.try_into().expect("it took that many"))
    }

    fn count(&mut self) -> io::Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn text(&mut self) -> io::Result<String> {
        let len = self.count()?;
        let start = self.header.len();
        match str::from_utf8(self.take(len)?) {
            Ok(text) => Ok(text.into()),
            Err(_) => invalid(format!("its string at byte {start} is not UTF-8")),
        }
    }

    fn admit(&mut self, values: u64) -> io::Result<()> {
        self.values = self.values.saturating_add(values);
        if self.values > MAX_VALUES {
            return invalid(format!("its metadata is past the limit of {MAX_VALUES} values"));
        }
        Ok(())
    }

    fn value(&mut self, kind: u32, nesting: usize) -> io::Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => u32::from_le_bytes(self.bytes()?).into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => f32::from_le_bytes(self.bytes()?).into(),
            7 => (self.bytes()? != [0]).into(),
            8 => self.text()?.into(),
            9 if nesting == MAX_NESTING => {
                return invalid(format!("its arrays nest over {MAX_NESTING} deep"));
            }
            9 => {
                let (kind, len) = (u32::from_le_bytes(self.bytes()?), self.count()?);
                self.admit(len)?;
                (0..len).map(|_| self.value(kind, nesting + 1)).collect::<io::Result<Vec<Value>>>()?.into()
            }
            10 => self.count()?.into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => f64::from_le_bytes(self.bytes()?).into(),
            _ => return invalid(format!("its metadata has a value of the unknown type {kind}")),
        })
    }

    /// Its start counts from that of the data.
    fn entry(&mut self) -> io::Result<Entry> {
        let (name, rank) = (self.text()?, u32::from_le_bytes(self.bytes()?));
        if rank > MAX_AXES {
            return invalid(format!("its tensor {name:?} has {rank} axes, and GGUF allows {MAX_AXES}"));
        }
        let mut shape = (0..rank).map(|_| Ok(self.count()? as usize)).collect::<io::Result<Shape>>()?;
        shape.reverse();
        if let Err(rule) = Type::new(DType::F32, &shape).check_limits() {
            return invalid(format!("its tensor {name:?} is too large: {rule}"));
        }
        let (number, start) = (u32::from_le_bytes(self.bytes()?), self.count()?);
        let (ty, quantized) = match stored_as(number) {
            Stored::Plain(dtype) => (Ok(Type::new(dtype, &shape)), None),
            Stored::Blocks(format)
                if shape.last().is_some_and(|len| len.is_multiple_of(format.block_len())) =>
            {
                let ty = Tensor::blocks_type(format, &shape);
                (ty.check_limits().map(|()| ty), Some((format, shape)))
            }
            Stored::Blocks(_) => {
                return invalid(format!("the rows of its tensor {name:?} are not whole blocks"));
            }
            Stored::Other(format) => (
                Err(format!("{format} is not supported; floats, Q8_0, Q6_K and the Q4 and Q5 formats are")),
                None,
            ),
        };
        Ok(Entry { name, start, ty, quantized })
    }
}

enum Stored {
    Plain(DType),
    Blocks(Quantization),
    Other(String),
}

/// By the numbers of `ggml_type`.
fn stored_as(number: u32) -> Stored {
    match number {
        0 => Stored::Plain(DType::F32),
        1 => Stored::Plain(DType::F16),
        24 => Stored::Plain(DType::I8),
        25 => Stored::Plain(DType::I16),
        26 => Stored::Plain(DType::I32),
        27 => Stored::Plain(DType::I64),
        28 => Stored::Plain(DType::F64),
        30 => Stored::Plain(DType::BF16),
        2 => Stored::Blocks(Quantization::Q4_0),
        3 => Stored::Blocks(Quantization::Q4_1),
        6 => Stored::Blocks(Quantization::Q5_0),
        7 => Stored::Blocks(Quantization::Q5_1),
        8 => Stored::Blocks(Quantization::Q8_0),
        12 => Stored::Blocks(Quantization::Q4K),
        13 => Stored::Blocks(Quantization::Q5K),
        14 => Stored::Blocks(Quantization::Q6K),
        _ => {
            let common = [(10, "Q2_K"), (11, "Q3_K"), (20, "IQ4_NL"), (23, "IQ4_XS"), (39, "MXFP4")];
            let name = common.into_iter().find(|&(known, _)| known == number);
            Stored::Other(name.map_or(format!("GGUF's type {number}"), |(_, name)| name.into()))
        }
    }
}
