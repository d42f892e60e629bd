//! One model's folder in the cache, which Python's programs share.
//!
//! `blobs` has each file's contents once, `snapshots/COMMIT` has links to those under the files' names, and `refs` has the commit
//! that each branch or tag last stood for. `.no_exist/COMMIT` has an empty file for each that the commit is known to lack.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use crate::checkpoint::replace::replace;

/// Whether a name from the user or the hub stays inside the folder that it is joined to.
pub fn is_plain(name: &str) -> bool {
    name.split('/').all(|part| !["", ".", ".."].contains(&part) && !part.contains(['\\', ':', '\0']))
}

pub fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && is_hash(revision)
}

fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Every name that it is given must be [plain](is_plain).
pub struct Cache(PathBuf);

impl Cache {
    pub fn of(root: &Path, model: &str) -> Cache {
        Cache(root.join(format!("models--{}", model.replace('/', "--"))))
    }

    pub fn folder(&self) -> &Path {
        &self.0
    }

    pub fn commit_of(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.into());
        }
        let text = fs::read_to_string(self.0.join("refs").join(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        if self.commit_of(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        replace(&self.0.join("refs").join(revision), |mut file| file.write_all(commit.as_bytes()))
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.0.join("snapshots").join(commit)
    }

    pub fn absence_marker(&self, commit: &str, name: &str) -> PathBuf {
        self.0.join(".no_exist").join(commit).join(name)
    }

    /// The names of the files that it has of this commit.
    pub fn files(&self, commit: &str) -> Vec<String> {
        let mut files = Vec::new();
        let mut folders = vec![String::new()];
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(self.snapshot(commit).join(&folder)).into_iter().flatten().flatten() {
                let name = format!("{folder}{}", entry.file_name().to_string_lossy());
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.push(name + "/");
                } else if entry.path().is_file() {
                    files.push(name);
                }
            }
        }
        files
    }

    /// `contents` is read only if no other commit has the same `etag`. The file appears once it is whole.
    pub fn add(
        &self,
        commit: &str,
        name: &str,
        etag: Option<&str>,
        mut contents: impl Read,
    ) -> io::Result<()> {
        let path = self.snapshot(commit).join(name);
        let write = |mut file: &File| io::copy(&mut contents, &mut file).map(drop);
        let hash =
            etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"')).filter(|hash| is_hash(hash));
        let Some(hash) = hash.filter(|_| cfg!(unix)) else { return replace(&path, write) };
        let blob = self.0.join("blobs").join(hash);
        if !blob.is_file() {
            replace(&blob, write)?;
        }
        fs::create_dir_all(path.parent().expect("it is in a snapshot"))?;
        #[cfg(unix)]
        {
            let target = format!("{}blobs/{hash}", "../".repeat(1 + name.split('/').count()));
            let linked = std::os::unix::fs::symlink(target, &path);
            // Another process may have been first, and some file systems have no links.
            if linked.is_err() && !path.is_file() {
                replace(&path, |mut file| io::copy(&mut File::open(&blob)?, &mut file).map(drop))?;
            }
        }
        Ok(())
    }
}
