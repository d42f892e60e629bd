//! The hub's client, against servers on this machine that act as the hub and as the store that it redirects to.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};

use markstep::models::{Hub, LanguageModel, SentenceEncoder, Source};

use super::*;

const TOKEN: &str = "hf_made_up_for_this_test";

struct Request {
    path: String,
    has_token: bool,
}

#[derive(Default)]
struct State {
    files: BTreeMap<String, Vec<u8>>,
    /// Each revision's commit.
    revisions: BTreeMap<String, String>,
    is_gated: bool,
    is_down: bool,
    cuts_downloads_short: bool,
    asked_of_hub: Vec<Request>,
    asked_of_store: Vec<Request>,
}

struct Servers {
    endpoint: String,
    state: Arc<Mutex<State>>,
    cache: TempDir,
}

fn response(status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
    let head = format!(
        "HTTP/1.1 {status} X\r\nContent-Length: {}\r\nConnection: close\r\n{headers}\r\n",
        body.len()
    );
    [head.as_bytes(), body].concat()
}

/// Gives its address.
fn serve(answer: impl Fn(Request) -> Vec<u8> + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = Vec::from_iter(
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()),
            );
            let path = lines[0].split(' ').nth(1).unwrap().into();
            _ = stream.write_all(&answer(Request {
                path,
                has_token: lines.iter().any(|line| line.contains(TOKEN)),
            }));
        }
    });
    address
}

fn commit(digit: char) -> String {
    digit.to_string().repeat(40)
}

impl State {
    /// It has `owner/model`, which used to be called `owner/old`.
    fn as_hub(&self, request: &Request, store: &str) -> Vec<u8> {
        if self.is_down {
            return response(503, "", b"");
        }
        if self.is_gated && !request.has_token {
            return response(401, "", b"");
        }
        if request.path.contains("owner/old") {
            return response(
                307,
                &format!("Location: {}\r\n", request.path.replace("owner/old", "owner/model")),
                b"",
            );
        }
        if let Some(revision) = request.path.strip_prefix("/api/models/owner/model/revision/") {
            let known = self
                .revisions
                .get(revision)
                .map(String::as_str)
                .or((revision.len() == 40).then_some(revision));
            let files = Vec::from_iter(self.files.keys().map(|name| json!({ "rfilename": name })));
            let listing = json!({ "sha": known, "siblings": files }).to_string();
            return response(if known.is_some() { 200 } else { 404 }, "", listing.as_bytes());
        }
        let Some((_, name)) =
            request.path.strip_prefix("/owner/model/resolve/").and_then(|rest| rest.split_once('/'))
        else {
            return response(404, "", b"");
        };
        let etag = self.files.keys().position(|file| file == name).unwrap();
        if name.ends_with(".json") {
            return response(200, &format!("ETag: W/\"{etag:x}\"\r\n"), &self.files[name]);
        }
        response(302, &format!("X-Linked-Etag: \"{etag:x}\"\r\nLocation: {store}/{name}\r\n"), b"")
    }
}

impl Servers {
    fn with(files: BTreeMap<String, Vec<u8>>) -> Servers {
        let state = Arc::new(Mutex::new(State {
            files,
            revisions: [("main".into(), commit('a'))].into(),
            ..State::default()
        }));
        let shared = state.clone();
        let store = serve(move |request| {
            let mut state = shared.lock().unwrap();
            let mut whole = response(200, "ETag: \"abc\"\r\n", &state.files[&request.path[1..]]);
            whole.truncate(whole.len() - usize::from(state.cuts_downloads_short));
            state.asked_of_store.push(request);
            whole
        });
        let shared = state.clone();
        let endpoint = serve(move |request| {
            let mut state = shared.lock().unwrap();
            let answer = state.as_hub(&request, &store);
            state.asked_of_hub.push(request);
            answer
        });
        Servers { endpoint, state, cache: tempfile::tempdir().unwrap() }
    }

    fn with_a_model() -> Servers {
        Servers::with_folder(&on_interpreter(|| folder(&cases("language")[0])))
    }

    fn with_folder(folder: &TempDir) -> Servers {
        let file = |entry: std::fs::DirEntry| {
            (entry.file_name().into_string().unwrap(), std::fs::read(entry.path()).unwrap())
        };
        Servers::with(folder.path().read_dir().unwrap().flatten().map(file).collect())
    }

    fn hub(&self) -> Hub {
        Hub::new(&self.endpoint, self.cache.path())
    }

    fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn error(&self, name: &str, hub: Hub) -> String {
        Source::from(name).on(hub).download().unwrap_err().to_string()
    }
}

#[test]
fn a_token_opens_a_gated_model_and_reaches_no_other_server_and_no_message() {
    let servers = Servers::with_a_model();
    servers.state().is_gated = true;
    assert!(servers.error("owner/old", servers.hub()).contains("HF_TOKEN"));
    let source = Source::from("owner/old").on(servers.hub().token(&format!("{TOKEN}\n")));
    assert_eq!(on_interpreter(|| LanguageModel::load(source.clone())).unwrap().vocabulary(), 40);
    assert!(matches!(&servers.state().asked_of_store[..], [Request { has_token: false, .. }]));

    let damaged = servers.hub().token(&format!("{TOKEN}\nmore"));
    let texts = [
        format!("{source:?}"),
        servers.error("owner/model", damaged),
        servers.error("owner/absent", servers.hub().token(TOKEN)),
    ];
    assert!(texts.iter().all(|text| !text.contains(TOKEN)), "{texts:?}");
    assert!(texts[2].contains("owner/absent") && texts[2].contains("does not have it"), "{texts:?}");
}

#[test]
fn the_cache_has_pythons_layout_and_serves_without_the_hub() {
    let servers = Servers::with_a_model();
    assert!(servers.error("owner/model", servers.hub().offline(true)).contains("offline"));
    assert!(servers.state().asked_of_hub.is_empty());

    let download = |hub| Source::from("owner/model").on(hub).download().unwrap();
    let snapshot = download(servers.hub());
    let root = servers.cache.path().join("models--owner--model");
    assert_eq!(snapshot, root.join("snapshots").join(commit('a')));
    assert_eq!(std::fs::read_to_string(root.join("refs/main")).unwrap(), commit('a'));
    assert_eq!(snapshot.join("model.safetensors").read_link().unwrap(), Path::new("../../blobs/1"));

    servers.state().asked_of_hub.clear();
    assert_eq!(download(servers.hub().offline(true)), snapshot);
    assert!(servers.state().asked_of_hub.is_empty());
    assert_eq!(download(servers.hub()), snapshot);
    assert_eq!(servers.state().asked_of_hub.len(), 1);
    servers.state().is_down = true;
    assert_eq!(download(servers.hub()), snapshot);
}

#[test]
fn a_revision_can_be_chosen_and_a_branch_that_moves_is_not_followed() {
    let servers = Servers::with_a_model();
    let commit_of =
        |name: &str| Source::from(name).on(servers.hub()).download().unwrap().file_name().unwrap().to_owned();
    assert_eq!(commit_of("owner/model"), *commit('a'));
    servers.state().revisions = [("main".into(), commit('b')), ("refs%2Fpr%2F1".into(), commit('c'))].into();
    assert_eq!(commit_of("owner/model"), *commit('a'));
    assert_eq!(commit_of("owner/model@refs/pr/1"), *commit('c'));
    assert_eq!(commit_of(&format!("owner/model@{}", commit('d'))), *commit('d'));
    assert!(servers.error("owner/model@v9", servers.hub()).contains("does not have it"));
    assert!(servers.error("owner/model@../x", servers.hub()).contains("not a revision"));
    assert!(servers.error("no/such/folder", servers.hub()).contains("no such folder or file"));
}

#[test]
fn a_slow_hub_delays_no_other_load_and_its_late_answer_does_not_change_the_commit() {
    within_a_minute(|| {
        let servers = Servers::with_a_model();
        let (report_request, requests) = channel();
        let (allow_answer, permissions) = channel();
        // Its branch has moved on, and it knows nothing else.
        let slow = serve(move |request| {
            if !request.path.ends_with("revision/main") {
                return response(404, "", b"");
            }
            report_request.send(()).unwrap();
            permissions.recv().unwrap();
            response(200, "", json!({ "sha": commit('b') }).to_string().as_bytes())
        });
        let download = |hub| Source::from("owner/model").on(hub).download().unwrap();
        std::thread::scope(|scope| {
            let late = scope.spawn(|| download(Hub::new(&slow, servers.cache.path())));
            requests.recv().unwrap();
            let snapshot = download(servers.hub());
            assert!(!late.is_finished());
            allow_answer.send(()).unwrap();
            assert!(snapshot.ends_with(commit('a')));
            assert_eq!(late.join().unwrap(), snapshot);
        });
    });
}

#[test]
fn a_download_that_is_cut_short_leaves_nothing_behind() {
    let servers = Servers::with_a_model();
    servers.state().cuts_downloads_short = true;
    assert!(servers.error("owner/model", servers.hub()).contains("cannot download model.safetensors"));
    assert!(
        servers
            .error("owner/model", servers.hub().offline(true))
            .contains("it has neither model.safetensors")
    );
    servers.state().cuts_downloads_short = false;
    on_interpreter(|| LanguageModel::load(Source::from("owner/model").on(servers.hub()))).unwrap();
}

#[test]
fn shards_and_the_parts_of_a_gguf_file_all_come() {
    let names = [
        "m-Q4_K_M.gguf",
        "big/m-Q8_0-00001-of-00002.gguf",
        "big/m-Q8_0-00002-of-00002.gguf",
        "../outside.gguf",
    ];
    let servers = Servers::with(names.map(|name| (name.into(), name.into())).into());
    let download = |name: &str| Source::from(name).on(servers.hub()).download().unwrap();
    assert!(download("owner/model:q4_k_m").ends_with(names[0]));
    assert!(download("owner/model/m-Q4_K_M.gguf").ends_with(names[0]));
    let first = download("owner/model:Q8_0");
    assert_eq!(
        std::fs::read_to_string(first.with_file_name("m-Q8_0-00002-of-00002.gguf")).unwrap(),
        names[2]
    );
    for name in ["owner/model", "owner/model:Q4", "owner/model:outside"] {
        assert!(
            servers.error(name, servers.hub()).ends_with(&format!("GGUF files: {}, {}", names[1], names[0]))
        );
    }

    let index = json!({ "weight_map": { "x": "a.safetensors", "y": "b.safetensors" } }).to_string();
    let files = [
        "config.json",
        "model.safetensors.index.json",
        "a.safetensors",
        "b.safetensors",
        "unlisted.safetensors",
    ];
    let servers = Servers::with(files.map(|name| (name.into(), index.clone().into())).into());
    let snapshot = Source::from("owner/model").on(servers.hub()).download().unwrap();
    assert_eq!(files.map(|name| snapshot.join(name).is_file()), [true, true, true, true, false]);
}

#[test]
fn the_environment_gives_the_endpoint_the_cache_the_token_and_offline_mode() {
    let servers = Servers::with_a_model();
    servers.state().is_gated = true;
    let home = servers.cache.path();
    let succeeds = |variables: &[(&str, &str)]| {
        let mut command = subprocess("models::hub::download_by_the_environment");
        for (name, _) in std::env::vars_os()
            .filter(|(name, _)| ["HF_", "HUGGING"].iter().any(|it| name.to_string_lossy().starts_with(it)))
        {
            command.env_remove(name);
        }
        outcome(
            command
                .env("HF_ENDPOINT", &servers.endpoint)
                .env("HF_HOME", home)
                .envs(variables.iter().copied()),
        )
        .0
    };
    let elsewhere = home.join("elsewhere");
    assert!(!succeeds(&[]));
    assert!(succeeds(&[("HF_TOKEN", TOKEN), ("HF_HUB_CACHE", elsewhere.to_str().unwrap())]));
    assert!(elsewhere.join("models--owner--model").is_dir() && !succeeds(&[("HF_HUB_OFFLINE", "1")]));
    std::fs::write(home.join("token"), format!("{TOKEN}\n")).unwrap();
    assert!(!succeeds(&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "true")]));
    assert!(succeeds(&[]) && home.join("hub/models--owner--model").is_dir());
    servers.state().files.clear();
    assert!(succeeds(&[("HF_HUB_OFFLINE", "1")]));
}

#[test]
#[ignore = "runs as a process of its own"]
fn download_by_the_environment() {
    assert!(std::env::var("HF_ENDPOINT").unwrap().starts_with("http://127.0.0.1:"));
    Source::from("owner/model").download().unwrap();
}

#[test]
fn a_cache_that_another_program_filled_in_part_is_not_taken_for_the_whole_and_is_not_saved_over() {
    let folder = on_interpreter(|| folder(&cases("text")[0]));
    let servers = Servers::with_folder(&folder);
    let load = |hub| on_interpreter(|| SentenceEncoder::load(Source::from("owner/model").on(hub)));
    let snapshot = Source::from("owner/model").on(servers.hub()).download().unwrap();
    assert!(
        load(servers.hub().offline(true)).unwrap_err().to_string().contains("whether it has a modules.json")
    );
    load(servers.hub()).unwrap();
    servers.state().is_gated = true;
    let model = load(servers.hub()).unwrap();
    assert!(model.save(snapshot).unwrap_err().to_string().contains("part of the hub's cache"));
}
