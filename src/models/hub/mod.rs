//! Hugging Face's hub, with the variables and the cache of `huggingface_hub`.

mod cache;
mod client;
mod repository;

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

pub(super) use repository::Repository;

const ENDPOINT: &str = "https://huggingface.co";
const TIMEOUT: Duration = Duration::from_secs(60);

/// Where models are downloaded from, and kept. A [`Source`](super::Source) uses [`Hub::from_env`] unless it is given another.
#[derive(Clone)]
pub struct Hub {
    endpoint: String,
    cache: PathBuf,
    token: Option<String>,
    is_offline: bool,
    /// For a connection, and for each read.
    timeout: Duration,
}

impl Hub {
    /// The hub at this address, with no token.
    pub fn new(endpoint: &str, cache: impl Into<PathBuf>) -> Hub {
        Hub {
            endpoint: endpoint.into(),
            cache: cache.into(),
            token: None,
            is_offline: false,
            timeout: TIMEOUT,
        }
    }

    /// By `HF_ENDPOINT`, `HF_HUB_CACHE`, `HF_HOME`, `HF_HUB_OFFLINE` and `HF_HUB_DOWNLOAD_TIMEOUT`. The token is `HF_TOKEN`, or the one
    /// that `hf auth login` saved, unless `HF_HUB_DISABLE_IMPLICIT_TOKEN` is set.
    pub fn from_env() -> Hub {
        let caches = folder("XDG_CACHE_HOME").unwrap_or_else(|| home().join(".cache"));
        let hf_home = folder("HF_HOME").unwrap_or(caches.join("huggingface"));
        let saved_token =
            || std::fs::read_to_string(folder("HF_TOKEN_PATH").unwrap_or(hf_home.join("token"))).ok();
        let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(saved_token);
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u32>().ok());
        let hub = Hub {
            endpoint: variable("HF_ENDPOINT").unwrap_or(ENDPOINT.into()),
            cache: folder("HF_HUB_CACHE")
                .or_else(|| folder("HUGGINGFACE_HUB_CACHE"))
                .unwrap_or(hf_home.join("hub")),
            token: None,
            is_offline: is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE"),
            timeout: seconds.map_or(TIMEOUT, |seconds| Duration::from_secs(seconds.max(1).into())),
        };
        match token {
            Some(token) if !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") => hub.token(&token),
            _ => hub,
        }
    }

    /// For private and gated models. It is sent to the hub's own address, and to no other that a download is redirected to.
    pub fn token(self, token: &str) -> Hub {
        Hub { token: Some(token.trim().to_owned()).filter(|token| !token.is_empty()), ..self }
    }

    /// Uses only what the cache has.
    pub fn offline(self, is_offline: bool) -> Hub {
        Hub { is_offline, ..self }
    }
}

/// It leaves out the token.
impl fmt::Debug for Hub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hub")
            .field("cache", &self.cache)
            .field("is_offline", &self.is_offline)
            .finish_non_exhaustive()
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "ON", "YES", "TRUE"].contains(&value.to_uppercase().as_str()))
}

fn home() -> PathBuf {
    dirs::home_dir().unwrap_or_default()
}

fn folder(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(std::env::var_os(name).filter(|value| !value.is_empty())?);
    Some(path.strip_prefix("~").map_or(path.clone(), |rest| home().join(rest)))
}
