//! The variables that XLA reads.

use std::path::Path;
use std::time::SystemTime;

use xxhash_rust::xxh3::xxh3_128;

/// Names the flags that XLA would read now. A variable holds flags or the name of a file of them, and a flag's value
/// may name a file too, such as one of tuning results.
pub fn compiler_flags() -> String {
    let describe = |name| {
        let value = std::env::var_os(name).unwrap_or_default();
        let path = Path::new(&value);
        let flags = match path.metadata() {
            Ok(file) if file.is_file() => std::fs::read(path).unwrap_or_default(),
            // Reading a pipe would take the flags from XLA, so they count as ones never seen before.
            Ok(_) => return format!("{:?}", (std::process::id(), SystemTime::now())),
            Err(_) => value.as_encoded_bytes().to_vec(),
        };
        let text = String::from_utf8_lossy(&flags);
        let files = flag_values(&text).map(Path::new).filter(|path| path.is_file());
        let hashes: Vec<_> = files.map(|path| std::fs::read(path).ok().map(|it| xxh3_128(&it))).collect();
        format!("{:?}", (xxh3_128(&flags), hashes))
    };
    ["XLA_FLAGS", "LIBTPU_INIT_ARGS"].map(describe).concat()
}

/// What follows each `=`, up to a space or within quotes.
fn flag_values(flags: &str) -> impl Iterator<Item = &str> {
    flags.match_indices('=').map(|(at, _)| &flags[at + 1..]).filter_map(|rest| match rest.chars().next()? {
        quote @ ('"' | '\'') => rest.split(quote).nth(1),
        _ => rest.split_ascii_whitespace().next(),
    })
}
