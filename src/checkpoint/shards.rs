//! Reads the files that a path stands for: one, those that an index lists, the parts of a split GGUF file, or those of a model's folder.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::file::{self, Stamp};
use super::gguf;
use super::layout::{Loaded, MAX_HEADER_BYTES, check_memory};
use super::names::error;
use super::text::decoded;
use crate::types::Result;

/// The files that may hold a folder's weights, or list them. The first that is there is read.
pub const FOLDER_ENTRIES: [&str; 4] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
];

pub fn read(path: &Path) -> Result<Loaded> {
    if path.is_dir() {
        let found = FOLDER_ENTRIES.iter().map(|name| path.join(name)).find(|file| file.is_file());
        return read(&found.ok_or_else(|| {
            error(path, format!("the folder holds neither {}", FOLDER_ENTRIES.join(" nor ")))
        })?);
    }
    let is_json = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
    // A checkpoint may have been saved under any name.
    if is_json && !file::is_safetensors(path) {
        return read_together(path, &listed(path)?);
    }
    let parts = path.file_name().and_then(|name| gguf::part_names(name.to_str()?));
    match parts {
        Some(parts) => read_parts(path, &parts),
        None => {
            let loaded = file::read(path)?;
            match gguf::part_count(&loaded.metadata) {
                1 => Ok(loaded),
                count => Err(error(
                    path,
                    format!(
                        "it is one of {count} parts, whose names must end as in -00001-of-{count:05}.gguf"
                    ),
                )),
            }
        }
    }
}

fn read_parts(path: &Path, names: &[String]) -> Result<Loaded> {
    let all = read_together(path, &names.iter().map(|name| path.with_file_name(name)).collect())?;
    let expected = all.metadata.get("split.tensors.count").and_then(serde_json::Value::as_u64);
    match expected.filter(|&count| count != all.tensors.len() as u64) {
        Some(count) => {
            Err(error(path, format!("its parts hold {} tensors, and should hold {count}", all.tensors.len())))
        }
        None => Ok(all),
    }
}

fn read_together(path: &Path, shards: &BTreeSet<PathBuf>) -> Result<Loaded> {
    let stamp = |shard: &PathBuf| shard.metadata().ok().as_ref().map(Stamp::of);
    let stamps: Vec<_> = shards.iter().map(stamp).collect();
    let bytes = shards.iter().filter_map(|shard| shard.metadata().ok()).map(|shard| shard.len()).sum();
    check_memory(bytes).map_err(|cause| error(path, cause))?;
    let mut all = Loaded::default();
    for shard in shards {
        let loaded = file::read(shard)?;
        all.tensors.extend(loaded.tensors);
        all.metadata.extend(loaded.metadata);
        all.packed.extend(loaded.packed);
    }
    // Each shard is whole, but they could still be of different models.
    match shards.iter().zip(stamps).find(|(shard, before)| stamp(shard) != *before) {
        Some((shard, _)) => Err(error(shard, file::CHANGED)),
        None => Ok(all),
    }
}

/// The shards that an index names.
pub fn listed(index: &Path) -> Result<BTreeSet<PathBuf>> {
    let unreadable = |cause| error(index, format!("cannot read it: {cause}"));
    if index.metadata().map_err(unreadable)?.len() > MAX_HEADER_BYTES {
        return Err(error(index, format!("it is past the limit of {MAX_HEADER_BYTES} bytes for an index")));
    }
    let bytes = std::fs::read(index).map_err(unreadable)?;
    let text = decoded(&bytes).map_err(|why| error(index, why))?;
    let json: serde_json::Value = serde_json::from_str(&text)
        .map_err(|cause| error(index, format!("it is not valid JSON: {cause}")))?;
    let shards: Option<BTreeSet<&str>> =
        json["weight_map"].as_object().and_then(|map| map.values().map(|shard| shard.as_str()).collect());
    let shards =
        shards.ok_or_else(|| error(index, "it has no `weight_map` from tensor names to file names"))?;
    let locate = |shard: &str| {
        below_folder(shard)
            .map(|relative| index.with_file_name(relative))
            .ok_or_else(|| error(index, format!("the shard {shard:?} is not a file in the index's folder")))
    };
    shards.into_iter().map(locate).collect()
}

/// A path with either system's separators, unless it could lead out of its folder.
fn below_folder(shard: &str) -> Option<PathBuf> {
    use std::path::Component::{CurDir, Normal};
    let shard = PathBuf::from(shard.replace('\\', "/"));
    let parts = shard.components().filter(|part| *part != CurDir);
    let relative: PathBuf =
        parts.map(|part| matches!(part, Normal(_)).then_some(part)).collect::<Option<_>>()?;
    relative.file_name().is_some().then_some(relative)
}
