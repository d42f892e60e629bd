//! A model's files, from a folder or from Hugging Face.

// Each example uses a part of this.
#![allow(dead_code)]

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::support::progress;

/// A file of `model`, which is a folder or the name of a model on huggingface.co.
pub fn model_file(model: &str, name: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        let file = Path::new(model).join(name);
        ensure!(file.exists(), "the folder {model} has no {name}");
        return Ok(file);
    }
    download(model, name)
        .with_context(|| format!("{model} is not a folder, and its {name} could not be downloaded"))
}

/// Fetches a file into Hugging Face's usual cache. `hf-hub`'s own download takes the revision from a ranged
/// request, which some mirrors answer without it, so this asks with `HEAD`, as the Python client does.
fn download(model: &str, name: &str) -> Result<PathBuf> {
    ensure!(
        model.split('/').all(|part| !part.is_empty() && !part.starts_with('.')),
        "it is not a model's name"
    );
    let cache = hf_hub::Cache::from_env().model(model.into());
    if let Some(file) = cache.get(name) {
        return Ok(file);
    }
    let url = hf_hub::api::sync::ApiBuilder::from_env().build()?.model(model.into()).url(name);
    let agent = || ureq::builder().try_proxy_from_env(true);
    let head = agent().redirects(0).build().head(&url).call()?;
    let is_hash = |text: &&str| text.bytes().all(|byte| byte.is_ascii_hexdigit());
    let revision = head.header("x-repo-commit").filter(is_hash).context("the hub names no revision")?;
    let folder = hf_hub::Cache::from_env()
        .path()
        .join(hf_hub::Repo::model(model.into()).folder_name())
        .join("snapshots")
        .join(revision);
    std::fs::create_dir_all(&folder)?;
    let response = agent().build().get(&url).call()?;
    let bar = progress(response.header("content-length").unwrap_or("0").parse()?, "bytes")
        .with_message(name.to_owned());
    // A temporary file would otherwise be private, whatever the umask.
    let mut file = tempfile::Builder::new().make_in(&folder, |path| std::fs::File::create_new(path))?;
    std::io::copy(&mut bar.wrap_read(response.into_reader()), &mut file)?;
    bar.finish_and_clear();
    file.persist(folder.join(name))?;
    cache.create_ref(revision)?;
    Ok(folder.join(name))
}

pub fn model_config(model: &str) -> Result<serde_json::Value> {
    let file = model_file(model, "config.json")?;
    let bytes = std::fs::read(&file)?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "{} is not UTF-8; save it as that", file.display());
    serde_json::from_str(&text).with_context(|| format!("{} is not valid JSON", file.display()))
}
