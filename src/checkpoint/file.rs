//! Reads single files of any format, and writes those of safetensors.

use std::fs::{File, Metadata};
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::Path;
use std::time::SystemTime;

use super::layout::{Entry, Layout, Loaded, check_memory, invalid, normalized};
use super::names::error;
use super::replace::replace;
use super::{gguf, python, safetensors};
use crate::tensor::Tensor;
use crate::trace;
use crate::types::{Error, Literal, Result};

pub const CHANGED: &str = "it changed while it was being read; try again once it has been written";

#[track_caller]
pub fn write(path: &Path, tensors: Vec<(String, Tensor)>, metadata: &[(&str, &str)]) -> Result<()> {
    if trace::is_dry_run() || tensors.iter().any(|(_, tensor)| tensor.handle().is_uncomputed()) {
        return Err(error(path, "a dry run computes nothing, so its tensors cannot be saved"));
    }
    Tensor::evaluate(tensors.iter().map(|(_, tensor)| tensor), "saving")?;
    let literals = tensors.iter().map(|(_, tensor)| tensor.read("saving")).collect::<Result<Vec<_>>>()?;
    let named = tensors.iter().zip(&literals).map(|((name, _), literal)| (name.as_str(), &**literal));
    let serialize = |staged: &File| safetensors::write(staged, named.collect(), metadata);
    replace(path, serialize).map_err(|cause| error(path, format!("cannot write it: {cause}")))
}

/// What writing to a file changes, and renaming it or replacing it by another does not.
#[derive(PartialEq)]
pub struct Stamp(u64, Option<SystemTime>);

impl Stamp {
    pub fn of(metadata: &Metadata) -> Stamp {
        Stamp(metadata.len(), metadata.modified().ok())
    }
}

/// The tensors in order of name. The file is not mapped, since a map kills the process if the file shrinks.
pub fn read(path: &Path) -> Result<Loaded> {
    let unreadable = |cause| unreadable(path, cause);
    let mut file = BufReader::new(File::open(path).map_err(unreadable)?);
    let (start, before) = (SystemTime::now(), file.get_ref().metadata().map_err(unreadable)?);
    let metadata = |file: &BufReader<File>| file.get_ref().metadata().map_err(unreadable);
    let first = first_bytes(&mut file).map_err(unreadable)?;
    check_memory(before.len()).map_err(unreadable)?;
    // The length that a safetensors file starts with may spell another format's signature.
    if !safetensors::is_start(&first)
        && let Some(loaded) = python::read(&first, &mut file)
    {
        if Stamp::of(&metadata(&file)?) != Stamp::of(&before) {
            return Err(error(path, CHANGED));
        }
        return loaded.map(by_name).map_err(unreadable);
    }
    let contents = Contents::read(path, &mut file, first, before.len());
    let differs = may_hide_a_write(&before, &metadata(&file)?, start)
        && contents.as_ref().is_ok_and(|contents| !contents.are_in(&mut file).unwrap_or(false));
    if differs || Stamp::of(&metadata(&file)?) != Stamp::of(&before) {
        return Err(error(path, CHANGED));
    }
    let Contents { layout, literals } = contents?;
    let named = |(entry, literal): (Entry, Result<Literal, String>)| {
        let stored = literal.map(|literal| match &entry.quantized {
            Some((format, shape)) => Tensor::from_blocks(*format, literal, shape),
            None => Tensor::from_literal(normalized(literal)),
        });
        (entry.name, stored)
    };
    let tensors = layout.entries.into_iter().zip(literals).map(named).collect();
    Ok(by_name(Loaded { tensors, metadata: layout.metadata, packed: Vec::new() }))
}

fn by_name(mut loaded: Loaded) -> Loaded {
    loaded.tensors.sort_unstable_by(|a, b| a.0.cmp(&b.0));
    loaded
}

fn unreadable(path: &Path, cause: io::Error) -> Error {
    match cause.kind() {
        // Nothing is read past the length that the file had when it was opened.
        io::ErrorKind::UnexpectedEof => error(path, CHANGED),
        io::ErrorKind::InvalidData => error(path, cause),
        _ => error(path, format!("cannot read it: {cause}")),
    }
}

/// Whether equal stamps prove nothing: `cp -p` sets a file's time back, and file times tick as slowly as every 2 s.
#[cfg(unix)]
fn may_hide_a_write(before: &Metadata, after: &Metadata, start: SystemTime) -> bool {
    use std::os::unix::fs::MetadataExt;
    let start = start.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
    before.ctime() != after.ctime() || after.ctime() + 2 >= start as i64
}

#[cfg(not(unix))]
fn may_hide_a_write(_: &Metadata, _: &Metadata, _: SystemTime) -> bool {
    true
}

struct Contents {
    layout: Layout,
    /// For each entry.
    literals: Vec<Result<Literal, String>>,
}

impl Contents {
    fn read(path: &Path, file: &mut BufReader<File>, first: Vec<u8>, len: u64) -> Result<Contents> {
        let unreadable = |cause| unreadable(path, cause);
        file.rewind().map_err(unreadable)?;
        let layout = match first {
            start if start.starts_with(gguf::MAGIC) => gguf::layout(file, len),
            start if safetensors::is_start(&start) => safetensors::layout(file, &start, len),
            start => invalid(diagnose(&start)),
        };
        let layout = layout.map_err(unreadable)?;
        let read = |entry: &Entry| {
            let mut literal = match entry.ty.clone() {
                Ok(ty) => Literal::zeros(ty)?,
                Err(why) => return Ok(Err(why)),
            };
            file.seek(SeekFrom::Start(entry.start))
                .and_then(|_| file.read_exact(literal.bytes_mut()))
                .map_err(unreadable)?;
            Ok(Ok(literal))
        };
        Ok(Contents { literals: layout.entries.iter().map(read).collect::<Result<_>>()?, layout })
    }

    /// Reads the file again, a piece at a time.
    fn are_in(&self, file: &mut BufReader<File>) -> io::Result<bool> {
        let mut buffer = vec![0; 1 << 16];
        let mut follows = |file: &mut BufReader<File>, bytes: &[u8]| -> io::Result<bool> {
            for piece in bytes.chunks(buffer.len()) {
                let again = &mut buffer[..piece.len()];
                file.read_exact(again)?;
                if again != piece {
                    return Ok(false);
                }
            }
            Ok(true)
        };
        file.rewind()?;
        let mut is_same = follows(file, &self.layout.header)?;
        for (entry, literal) in self.layout.entries.iter().zip(&self.literals) {
            file.seek(SeekFrom::Start(entry.start))?;
            is_same = is_same && follows(file, literal.as_ref().map_or(&[], Literal::bytes))?;
        }
        Ok(is_same)
    }
}

/// Whether the file starts as a safetensors file does.
pub fn is_safetensors(path: &Path) -> bool {
    File::open(path)
        .and_then(|mut file| first_bytes(&mut file))
        .is_ok_and(|bytes| safetensors::is_start(&bytes))
}

/// Enough to tell what kind of file it is.
fn first_bytes(file: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(64).read_to_end(&mut bytes).map(|_| bytes)
}

/// Says what a file without a header most likely is.
fn diagnose(start: &[u8]) -> String {
    let pickle = "a Python pickle that `torch.save` did not write; convert it to safetensors";
    let signatures: [(&[u8], &str); 6] = [
        (b"\x80\x02", pickle),
        (b"\x80\x03", pickle),
        (b"\x80\x04", pickle),
        (b"\x80\x05", pickle),
        (b"version https://git-lfs", "a Git LFS pointer; run `git lfs pull` to fetch the real file"),
        (b"<", "a web page, probably from a failed download"),
    ];
    let known = signatures.iter().find(|(signature, _)| start.starts_with(signature)).map(|(_, what)| *what);
    let unknown = if start.is_empty() { "empty" } else { "not a valid safetensors file" };
    format!("it is {}", known.unwrap_or(unknown))
}
