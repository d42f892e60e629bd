//! The files that PyTorch and NumPy save, told apart by their contents.

mod archive;
mod literal;
mod numpy;
mod parts;
mod pickle;
mod pytorch;
mod storage;
mod view;
mod walk;

use std::io::{self, BufRead, Read, Seek, SeekFrom};

use archive::Archive;
use indexmap::IndexMap;
use parts::Source;
use pickle::Pickle;
use pytorch::Reference;
use storage::Storage;
use view::View;

use super::layout::{Loaded, invalid, number, read_bytes};

/// Before PyTorch 1.6, a file was a row of pickles, of which the first held this number.
const LEGACY_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

/// `None` if the file, whose first bytes are `start`, is of another kind.
pub fn read<F: BufRead + Seek>(start: &[u8], file: &mut F) -> Option<io::Result<Loaded>> {
    let is_legacy = start.starts_with(b"\x80") && start.windows(12).any(|bytes| bytes == LEGACY_MAGIC);
    let read: fn(&mut F, &mut Loaded) -> io::Result<()> = match start {
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => read_archive,
        _ if is_legacy => |file, loaded| read_legacy(file, loaded),
        _ if start.starts_with(numpy::MAGIC) => read_npy,
        _ => return None,
    };
    let mut loaded = Loaded::default();
    Some(match file.rewind().and_then(|()| read(file, &mut loaded)) {
        Ok(()) => Ok(loaded),
        Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => invalid("it is truncated"),
        Err(cause) => Err(cause),
    })
}

fn read_archive(file: &mut (impl Read + Seek), loaded: &mut Loaded) -> io::Result<()> {
    let mut archive = Archive::new(file)?;
    let names = archive.names()?;
    match names.iter().find_map(|name| name.strip_suffix("/data.pkl")) {
        Some(folder) => read_pt(&mut archive, &names, folder, loaded),
        None => read_npz(&mut archive, &names, loaded),
    }
}

fn read_pt<F: Read + Seek>(
    archive: &mut Archive<F>,
    names: &[String],
    folder: &str,
    loaded: &mut Loaded,
) -> io::Result<()> {
    let order = format!("{folder}/byteorder");
    let is_big_endian = names.contains(&order) && read_bytes(&mut archive.open(&order)?, 3)? == b"big";
    // TorchScript keeps the tensors that its code holds apart from the module's.
    for (stem, root) in [("data", ""), ("constants", "constants")] {
        let member = format!("{folder}/{stem}.pkl");
        if !names.contains(&member) {
            continue;
        }
        let pickle = archive.pickle(&member)?;
        for (key, mut views) in views_outside(&pickle, root, loaded)? {
            views.iter_mut().for_each(|(view, _)| view.is_big_endian = is_big_endian);
            archive.storage(&format!("{folder}/{stem}/{key}"), 0)?.share_out(views, loaded)?;
        }
    }
    Ok(())
}

/// After the magic number, a version and a description of the machine come the object, the keys, and the storages in that order.
fn read_legacy(file: &mut dyn BufRead, loaded: &mut Loaded) -> io::Result<()> {
    for _ in 0..3 {
        Pickle::read(file)?;
    }
    let pickle = Pickle::read(file)?;
    let keys = Pickle::read(file)?;
    let storages = (0..pickle.values.len()).filter_map(|id| Reference::at(&pickle, id));
    let sizes: IndexMap<&str, u64> = storages.map(|storage| (storage.key, storage.element_bytes())).collect();
    let mut wanted = views_outside(&pickle, "", loaded)?;
    for key in keys.items(keys.root).iter().filter_map(|&key| keys.text(key)) {
        let Some(size) = sizes.get(key) else { return invalid("it has a storage that nothing describes") };
        let len = number(file, 8)?.saturating_mul(*size);
        Storage::Read(read_bytes(file, len)?)
            .share_out(wanted.swap_remove(key).unwrap_or_default(), loaded)?;
    }
    match wanted.first() {
        Some((key, _)) => invalid(format!("it lacks the data of its storage {key:?}")),
        None => Ok(()),
    }
}

/// Those of one storage, each with its names.
type Views = Vec<(View, Vec<String>)>;

/// Loads all that lies in the pickle itself, and returns the views of each storage outside it.
fn views_outside<'a>(
    pickle: &'a Pickle,
    root: &str,
    loaded: &mut Loaded,
) -> io::Result<IndexMap<&'a str, Views>> {
    let mut outside = IndexMap::new();
    // Many values could be made from one string of the pickle.
    let mut unclaimed = pickle.bytes;
    for (source, views) in walk::name_everything(pickle, root, loaded)? {
        let views = Views::from_iter(views);
        match source {
            Source::Outside(key) => drop(outside.insert(key, views)),
            Source::Inside(id) => match numpy::bytes(pickle, id).map(Vec::from_iter) {
                Some(bytes) if bytes.len() <= unclaimed => {
                    unclaimed -= bytes.len();
                    Storage::Read(bytes).share_out(views, loaded)?;
                }
                _ => return invalid("it holds an array whose data is malformed"),
            },
        }
    }
    Ok(outside)
}

fn read_npz<F: Read + Seek>(
    archive: &mut Archive<F>,
    names: &[String],
    loaded: &mut Loaded,
) -> io::Result<()> {
    for member in names {
        let Some(name) = member.strip_suffix(".npy") else {
            loaded.metadata.insert(member.clone(), "<a file>".into());
            continue;
        };
        let header = numpy::read_header(&mut archive.open(member)?)?;
        match header.view {
            Ok(view) => add_array(name, view, archive.storage(member, header.len)?, loaded)?,
            Err(why) => loaded.tensors.push((name.into(), Err(why))),
        }
    }
    if loaded.tensors.is_empty() && !names.is_empty() {
        return invalid("it is a zip archive that neither PyTorch nor NumPy wrote; unpack it");
    }
    Ok(())
}

fn read_npy(file: &mut (impl Read + Seek), loaded: &mut Loaded) -> io::Result<()> {
    let header = numpy::read_header(file)?;
    match header.view {
        Ok(view) => {
            let len = file.seek(SeekFrom::End(0))?.saturating_sub(header.len);
            check_array_len(&view, len as usize)?;
            file.seek(SeekFrom::Start(header.len))?;
            add_array("", view, Storage::Read(read_bytes(file, len)?), loaded)
        }
        Err(why) => {
            loaded.tensors.push((String::new(), Err(why)));
            Ok(())
        }
    }
}

fn add_array(name: &str, view: View, data: Storage, loaded: &mut Loaded) -> io::Result<()> {
    check_array_len(&view, data.len())?;
    data.share_out(vec![(view, vec![name.into()])], loaded)
}

fn check_array_len(view: &View, len: usize) -> io::Result<()> {
    match len.cmp(&view.ty.bytes()) {
        std::cmp::Ordering::Less => Err(io::ErrorKind::UnexpectedEof.into()),
        std::cmp::Ordering::Equal => Ok(()),
        std::cmp::Ordering::Greater => {
            invalid("it has bytes after an array; save several arrays with `numpy.savez`")
        }
    }
}
