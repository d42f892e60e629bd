//! Replaces a file all at once, and leaves the links to it and its permissions as writing in place would.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64;

/// Linux follows no more.
const MAX_LINKS: usize = 40;
/// What the name of a file starts with while it is being written.
const STAGED: &str = ".markstep-saving-";
/// No save pauses for this long.
const STALE: Duration = Duration::from_secs(3600);

/// `write` fills the new file.
pub fn replace(path: &Path, write: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let destination = follow_links(path)?;
    let old = fs::metadata(&destination).ok();
    let folder = destination.parent().filter(|_| old.as_ref().is_none_or(|old| old.is_file()));
    let folder = folder.ok_or_else(|| io::Error::other("it is not a regular file"))?;
    fs::create_dir_all(folder)?;
    let name = destination.file_name().unwrap_or_default();
    let prefix = format!("{STAGED}{:016x}-", xxh3_64(name.as_encoded_bytes()));
    remove_abandoned(folder, &prefix);
    // Created as any file is, it gets what the umask and the folder give a new one.
    let staged = tempfile::Builder::new().prefix(&prefix).make_in(folder, |path| File::create_new(path))?;
    let file = staged.as_file();
    // Some file systems refuse a lock or a mode, which is no reason to lose the checkpoint.
    let _ = file.lock();
    if let Some(old) = old {
        let _ = file.set_permissions(old.permissions());
        #[cfg(unix)]
        {
            use std::os::unix::fs::{MetadataExt, fchown};
            // Each takes a privilege, without which the file becomes the writer's.
            let _ = fchown(file, None, Some(old.gid()));
            let _ = fchown(file, Some(old.uid()), None);
        }
    }
    write(file)?;
    // Without this, a power cut could leave the new name on unwritten data.
    file.sync_all()?;
    staged.persist(&destination)?;
    // Or it could undo the rename. Not every system can sync a folder.
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
    Ok(())
}

/// Deletes what killed saves have left. A live one locks its file before it writes, but another machine may not see that
/// lock. So a file for another destination, whose name lacks `own_prefix`, must also be stale.
fn remove_abandoned(folder: &Path, own_prefix: &str) {
    let is_abandoned = |entry: &fs::DirEntry| -> io::Result<bool> {
        let name = entry.file_name().into_string().unwrap_or_default();
        if !name.starts_with(STAGED) || !entry.file_type()?.is_file() {
            return Ok(false);
        }
        let metadata = entry.metadata()?;
        let is_stale = metadata.modified()?.elapsed().is_ok_and(|age| age > STALE);
        let is_own = name.starts_with(own_prefix) && metadata.len() > 0;
        Ok((is_own || is_stale) && File::open(entry.path())?.try_lock_shared().is_ok())
    };
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if is_abandoned(&entry).unwrap_or(false) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// Unlike `canonicalize`, this follows a link to a file that does not exist yet.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..=MAX_LINKS {
        let Ok(target) = path.read_link() else { return Ok(path) };
        path.pop();
        path.push(target);
    }
    Err(io::Error::other("too many levels of symbolic links"))
}
