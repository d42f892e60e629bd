//! Finds a model's files: in a folder, in one GGUF file, or on the hub.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::documents::{self, Documents};
use super::hub::{Hub, Repository};
use super::{gguf, refuse};
use crate::checkpoint::gguf::part_names;
use crate::checkpoint::{Weights, shards};
use crate::types::{Error, Result};

/// Where a model is. A string or a path converts to this.
///
/// | Write | For |
/// |---|---|
/// | `runs/tuned`, `model.gguf` | a folder or a GGUF file, if there is one |
/// | `owner/name` | a model on the hub |
/// | `owner/name@revision` | that branch, tag or commit of it |
/// | `owner/name/file.gguf`, `owner/name:Q4_K_M` | one of its GGUF files |
#[derive(Clone, Debug)]
pub struct Source {
    place: PathBuf,
    hub: Option<Hub>,
    /// A file whose absence changes results, and that other programs leave out of the cache.
    decisive: Option<&'static str>,
}

impl<P: AsRef<Path>> From<P> for Source {
    fn from(place: P) -> Source {
        Source { place: place.as_ref().into(), hub: None, decisive: None }
    }
}

impl Source {
    /// Looks on this hub, in place of the environment's.
    pub fn on(self, hub: Hub) -> Source {
        Source { hub: Some(hub), ..self }
    }

    /// The model's folder or its GGUF file, downloaded if need be. [`Weights`] opens either, for a model that you write yourself.
    pub fn download(&self) -> Result<PathBuf> {
        self.naming_errors(|| self.local_path())
    }

    pub(super) fn sure_of(self, decisive: &'static str) -> Source {
        Source { decisive: Some(decisive), ..self }
    }

    /// `build` is given all that is there.
    pub(super) fn load<M>(&self, build: impl FnOnce(Documents, Weights) -> Result<M>) -> Result<M> {
        self.naming_errors(|| {
            let path = self.local_path()?;
            if path.is_dir() {
                let documents = Documents::read(&path)?;
                return build(documents, Weights::open(path)?);
            }
            let (documents, weights) = gguf::converted(Weights::open(path)?)?;
            build(documents, weights)
        })
    }

    fn naming_errors<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        body().map_err(|error| match error {
            Error::Model(problem) => Error::Model(format!("{}: {problem}", self.place.display())),
            other => other,
        })
    }

    fn local_path(&self) -> Result<PathBuf> {
        if self.place.exists() {
            return Ok(self.place.clone());
        }
        let place = self.place.to_string_lossy();
        let (place, revision) = place.split_once('@').unwrap_or((&place, "main"));
        let (name, choice) = name_and_choice(place);
        let repository = Repository::open(self.hub.clone().unwrap_or_else(Hub::from_env), name, revision)?;
        if let Some(file) = self.decisive {
            repository.require_known(file)?;
        }
        let path = match choice {
            None if repository.has(documents::CONFIG) => fetch_folder(&repository)?,
            _ => fetch_gguf(&repository, choice.unwrap_or_default())?,
        };
        repository.remember_as(revision);
        Ok(path)
    }
}

/// A model's name, and what says which of its GGUF files is meant.
fn name_and_choice(place: &str) -> (&str, Option<&str>) {
    let second_slash = place.match_indices('/').nth(1).map(|(at, _)| at).filter(|_| place.ends_with(".gguf"));
    match second_slash.or(place.find(':')) {
        Some(at) => (&place[..at], Some(&place[at + 1..])),
        None => (place, None),
    }
}

/// The weights come last, so that a cache which has them has the rest too.
fn fetch_folder(repository: &Repository) -> Result<PathBuf> {
    for name in documents::NAMES.into_iter().filter(|name| repository.has(name)) {
        repository.fetch(name)?;
    }
    let Some(name) = shards::FOLDER_ENTRIES.into_iter().find(|name| repository.has(name)) else {
        return refuse(format!("it has neither {}", shards::FOLDER_ENTRIES.join(" nor ")));
    };
    let entry = repository.fetch(name)?;
    let folder = entry.parent().expect("it is in a snapshot");
    if name.ends_with(".json") {
        let listed = shards::listed(&entry)?;
        for shard in repository.files.iter().filter(|file| listed.contains(&folder.join(file))) {
            repository.fetch(shard)?;
        }
    }
    Ok(folder.into())
}

/// `choice` is a file's name, or the format that it ends with, or nothing.
fn fetch_gguf(repository: &Repository, choice: &str) -> Result<PathBuf> {
    let parts_of = |file: &String| part_names(file).unwrap_or_else(|| vec![file.clone()]);
    let all =
        BTreeSet::from_iter(repository.files.iter().filter(|file| file.ends_with(".gguf")).map(parts_of));
    let is_chosen = |parts: &&Vec<String>| {
        let first = parts[0].to_lowercase();
        let mut words = first.split(['-', '.', '/']);
        choice.is_empty()
            || parts.iter().any(|part| part == choice)
            || words.any(|word| word == choice.to_lowercase())
    };
    let [parts] = Vec::from_iter(all.iter().filter(is_chosen))[..] else {
        let names = Vec::from_iter(all.iter().map(|parts| parts[0].as_str()));
        return refuse(match names[..] {
            [] if choice.is_empty() => "it has no config.json and no GGUF file".into(),
            [] => "it has no GGUF file".into(),
            _ => format!("name one of its GGUF files: {}", names.join(", ")),
        });
    };
    for part in parts[1..].iter().filter(|part| repository.has(part)) {
        repository.fetch(part)?;
    }
    repository.fetch(&parts[0])
}
