//! The members of a zip archive, none of which is trusted to be as small as its compressed bytes.

use std::io::{self, BufReader, Cursor, Read, Seek, SeekFrom};
use std::sync::Arc;

use zip::read::{ZipFile, ZipReadOptions};
use zip::result::ZipError;
use zip::{ZipArchive, ZipWriter};

use super::pickle::{self, Pickle};
use super::storage::{Storage, is_outsized};
use crate::checkpoint::layout::{MAX_HEADER_BYTES, Unpack, check_memory, invalid};

/// A compressed pickle may have these opcodes, and [`MAX_HEADER_BYTES`], beyond [`MAX_INFLATION`] times its size in the file.
const FREE_OPCODES: u64 = 1 << 23;
const MAX_INFLATION: u64 = 16;

pub struct Archive<F> {
    zip: ZipArchive<F>,
    /// The bytes of the file that no storage has claimed. Members could overlap, and so count them many times.
    unclaimed: u64,
}

fn damaged(cause: ZipError) -> io::Error {
    let problem =
        format!("it is a truncated or damaged zip archive, such as PyTorch and NumPy write ({cause})");
    io::Error::new(io::ErrorKind::InvalidData, problem)
}

impl<F: Read + Seek> Archive<F> {
    pub fn new(mut file: F) -> io::Result<Archive<F>> {
        let unclaimed = file.seek(SeekFrom::End(0))?;
        Ok(Archive { zip: ZipArchive::new(file).map_err(damaged)?, unclaimed })
    }

    pub fn names(&self) -> io::Result<Vec<String>> {
        let names = self.zip.file_names().map(|name| name.map(String::from));
        let mut names: Vec<String> = names.collect::<Result<_, _>>().map_err(damaged)?;
        // macOS adds a second file for each that it zips.
        names.retain(|name| !name.starts_with("__MACOSX/") && !name.ends_with('/'));
        Ok(names)
    }

    fn index(&self, name: &str) -> io::Result<usize> {
        self.zip.index_for_name(name).map_or_else(|| invalid(format!("it lacks its member {name:?}")), Ok)
    }

    /// Its size, and that of its bytes in the file.
    fn sizes(&mut self, name: &str) -> io::Result<(u64, u64)> {
        let member = self.zip.by_index_raw(self.index(name)?).map_err(damaged)?;
        if member.compressed_size() > self.unclaimed {
            return invalid("it is truncated or damaged: its members are longer than the archive");
        }
        Ok((member.size(), member.compressed_size()))
    }

    /// Reading to the end compares its checksum.
    pub fn open(&mut self, name: &str) -> io::Result<ZipFile<'_, F>> {
        let index = self.index(name)?;
        // PyTorch writes 0 when it is told to compute none.
        let has_no_checksum = self.zip.by_index_raw(index).map_err(damaged)?.crc32() == 0;
        self.zip
            .by_index_with_options(index, ZipReadOptions::new().ignore_crc32(has_no_checksum))
            .map_err(damaged)
    }

    pub fn pickle(&mut self, name: &str) -> io::Result<Pickle> {
        let (len, stored) = self.sizes(name)?;
        let allowed = stored.saturating_mul(MAX_INFLATION);
        let too_large = |limit: String| {
            invalid(format!(
                "its pickle inflates from {stored} bytes to {len}, past the limit of {limit}; zip it without compression"
            ))
        };
        if len > allowed + MAX_HEADER_BYTES {
            return too_large(format!("{} bytes", allowed + MAX_HEADER_BYTES));
        }
        let max_opcodes = allowed + FREE_OPCODES;
        if len > max_opcodes
            && !pickle::ends_within(&mut BufReader::new(self.open(name)?.take(len)), max_opcodes)?
        {
            return too_large(format!("{max_opcodes} opcodes"));
        }
        let mut member = self.open(name)?;
        let mut pickle = Pickle::read(&mut BufReader::new(member.by_ref().take(len)))?;
        pickle.size = pickle.size.min(stored as usize);
        io::copy(&mut member.take(len), &mut io::sink())?;
        Ok(pickle)
    }

    /// The member's bytes from `start` on.
    pub fn storage(&mut self, name: &str, start: u64) -> io::Result<Storage> {
        let (len, stored) = self.sizes(name)?;
        self.unclaimed -= stored;
        if !is_outsized(len, stored) {
            return self.read(name, start).map(Storage::Read);
        }
        // The file may be gone by the time that the bytes are needed, so they stay compressed, in an archive of their own.
        let mut copy = ZipWriter::new(Cursor::new(Vec::new()));
        copy.raw_copy_file(self.zip.by_index_raw(self.index(name)?).map_err(damaged)?).map_err(damaged)?;
        let mut copy = Archive::new(copy.finish().map_err(damaged)?)?;
        let name = name.to_owned();
        let unpack = move || {
            copy.read(&name, start).map_err(|cause| format!("member {name:?} cannot be read: {cause}"))
        };
        let len = len.saturating_sub(start) as usize;
        Ok(Storage::Packed { len, unpack: Arc::new(Unpack::new(Box::new(unpack))) })
    }

    fn read(&mut self, name: &str, start: u64) -> io::Result<Vec<u8>> {
        let mut member = self.open(name)?;
        let len = member.size().saturating_sub(start);
        check_memory(len)?;
        io::copy(&mut member.by_ref().take(start), &mut io::sink())?;
        // Asked for all at once, memory that is lacking is refused before any is used.
        let mut bytes = Vec::new();
        if bytes.try_reserve_exact(len as usize).is_err() {
            return invalid(format!("its member {name:?} needs {len} bytes of memory, which cannot be had"));
        }
        if member.by_ref().take(len).read_to_end(&mut bytes)? as u64 != len {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if member.read(&mut [0])? > 0 {
            return invalid(format!("its member {name:?} is longer than the archive says"));
        }
        Ok(bytes)
    }
}
