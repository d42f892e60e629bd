//! One commit of a model on the hub.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::PathBuf;

use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use serde_json::Value;

use super::Hub;
use super::cache::{Cache, is_commit, is_plain};
use super::client::Download;
use crate::checkpoint::replace::replace;
use crate::models::refuse;
use crate::types::{Error, Result};

const MAX_LISTING_BYTES: u64 = 1 << 26;

/// The commit that each model's folder and revision first stood for. A branch may move while a program runs, and all that the
/// program loads should be of one model.
static COMMITS: Mutex<BTreeMap<(PathBuf, String), String>> = Mutex::new(BTreeMap::new());

pub struct Repository {
    hub: Hub,
    name: String,
    cache: Cache,
    commit: String,
    /// All that the commit has or, without the hub, all that the cache has of it.
    pub files: Vec<String>,
    is_from_cache: bool,
}

impl Repository {
    /// At the commit that `revision` first stood for in this program.
    pub fn open(hub: Hub, name: &str, revision: &str) -> Result<Repository> {
        let is_name = is_plain(name)
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte));
        if !is_name || name.matches('/').count() > 1 || name.starts_with('.') {
            return refuse("there is no such folder or file, and it is not a name on the hub");
        }
        if !is_plain(revision) {
            return refuse(format!("{revision:?} is not a revision"));
        }
        let key = (Cache::of(&hub.cache, name).folder().to_owned(), revision.to_owned());
        // No request is made under the lock, where a slow hub would delay every other load.
        let known = COMMITS.lock().get(&key).cloned();
        let repository = Repository::at(hub, name, known.as_deref().unwrap_or(revision))?;
        let first = COMMITS.lock().entry(key).or_insert(repository.commit.clone()).clone();
        if first == repository.commit {
            return Ok(repository);
        }
        // Another thread had its answer sooner, and the branch moved in between.
        Repository::at(repository.hub, name, &first)
    }

    /// If the hub gives no listing, the cache's latest commit of `revision` serves.
    fn at(hub: Hub, name: &str, revision: &str) -> Result<Repository> {
        let cache = Cache::of(&hub.cache, name);
        let listing = listing(&hub, name, revision);
        let is_from_cache = listing.is_err();
        let (commit, files) = match listing {
            Ok(listing) => listing,
            Err(why) => match cache.commit_of(revision) {
                Some(commit) if cache.snapshot(&commit).is_dir() => (commit.clone(), cache.files(&commit)),
                _ => {
                    return refuse(format!(
                        "it is no folder or file, and not in {}; {why}",
                        hub.cache.display()
                    ));
                }
            },
        };
        Ok(Repository { hub, name: name.into(), cache, commit, files, is_from_cache })
    }

    pub fn has(&self, file: &str) -> bool {
        self.files.iter().any(|name| name == file)
    }

    /// Fails if only the hub could say whether the commit has this file.
    pub fn require_known(&self, file: &str) -> Result<()> {
        if self.has(file) {
            return Ok(());
        }
        let marker = self.cache.absence_marker(&self.commit, file);
        if !self.is_from_cache {
            // A cache that cannot be written to still serves.
            _ = replace(&marker, |_| Ok(()));
        } else if !marker.exists() {
            return refuse(format!(
                "the cache does not say whether it has a {file}; load it once with the hub in reach"
            ));
        }
        Ok(())
    }

    /// Makes this commit the one that `revision` stands for without the hub. Call it once the model's files are all there.
    pub fn remember_as(&self, revision: &str) {
        // A cache that cannot be written to still serves.
        _ = self.cache.set_commit(revision, &self.commit);
    }

    /// One of its [`files`](Repository::files), downloaded if need be.
    pub fn fetch(&self, file: &str) -> Result<PathBuf> {
        let path = self.cache.snapshot(&self.commit).join(file);
        if path.is_file() {
            return Ok(path);
        }
        let failed = |why: String| Error::Model(format!("cannot download {file}: {why}"));
        let parts = self.name.split('/').chain(["resolve", &self.commit]).chain(file.split('/'));
        let Download { response, etag } = self.hub.get(parts).map_err(failed)?;
        let bytes = response.header("content-length").and_then(|len| len.parse().ok());
        let style = ProgressStyle::with_template("{bar:40} {bytes}/{total_bytes}, {eta} left  {msg}");
        let bar = ProgressBar::new(bytes.unwrap_or(0))
            .with_style(style.expect("it is valid"))
            .with_message(file.to_owned());
        let added =
            self.cache.add(&self.commit, file, etag.as_deref(), bar.wrap_read(response.into_reader()));
        bar.finish_and_clear();
        added.map_err(|cause| failed(cause.to_string()))?;
        Ok(path)
    }
}

/// The commit, and the names of its files.
fn listing(hub: &Hub, name: &str, revision: &str) -> Result<(String, Vec<String>), String> {
    if hub.is_offline {
        return Err("the hub is set to be offline".into());
    }
    let parts = ["api", "models"].into_iter().chain(name.split('/')).chain(["revision", revision]);
    let body = hub.get(parts)?.response.into_reader().take(MAX_LISTING_BYTES);
    let listing: Value = serde_json::from_reader(std::io::BufReader::new(body)).unwrap_or_default();
    let commit = listing["sha"].as_str().filter(|commit| is_commit(commit));
    let commit = commit.ok_or("the hub's answer names no commit")?;
    let files =
        listing["siblings"].as_array().into_iter().flatten().filter_map(|file| file["rfilename"].as_str());
    Ok((commit.into(), files.filter(|file| is_plain(file)).map(String::from).collect()))
}
