//! The variables that XLA reads.

use std::ffi::CString;
use std::path::Path;
use std::time::SystemTime;

use xxhash_rust::xxh3::xxh3_128;

/// Names the flags that XLA would read now. A variable holds flags or the name of a file of them, and a flag's value
/// may name a file too, such as one of tuning results.
pub fn compiler_flags() -> String {
    let describe = |name| {
        let Some(flags) = read_flags(name) else {
            // They count as flags never seen before.
            return format!("{:?}", (std::process::id(), SystemTime::now()));
        };
        let text = String::from_utf8_lossy(&flags);
        let files = flag_values(&text).map(Path::new).filter(|path| path.is_file());
        let hashes: Vec<_> = files.map(|path| std::fs::read(path).ok().map(|it| xxh3_128(&it))).collect();
        format!("{:?}", (xxh3_128(&flags), hashes))
    };
    ["XLA_FLAGS", "LIBTPU_INIT_ARGS"].map(describe).concat()
}

/// The flags that `XLA_FLAGS` sets, without their dashes and values.
pub fn flag_names() -> Vec<String> {
    let flags = read_flags("XLA_FLAGS").unwrap_or_default();
    let text = String::from_utf8_lossy(&flags);
    let names = text.split_ascii_whitespace().filter_map(|flag| flag.strip_prefix("--")?.split('=').next());
    names.map(String::from).collect()
}

/// `XLA_FLAGS` with `ours` in front, so that the user's win. If it names a file of flags instead, it stays as it is.
pub fn flags_after(ours: &str) -> CString {
    let theirs = std::env::var_os("XLA_FLAGS").unwrap_or_default().into_encoded_bytes();
    let is_list = theirs.trim_ascii_start().first().is_none_or(|&first| first == b'-');
    let flags = if is_list { [ours.as_bytes(), b" ", &theirs].concat() } else { theirs };
    CString::new(flags).expect("a variable holds no NUL")
}

/// `None` if the variable names a pipe, since reading that would take the flags from XLA.
fn read_flags(variable: &str) -> Option<Vec<u8>> {
    let value = std::env::var_os(variable).unwrap_or_default();
    match Path::new(&value).metadata() {
        Ok(file) => file.is_file().then(|| std::fs::read(&value).unwrap_or_default()),
        Err(_) => Some(value.into_encoded_bytes()),
    }
}

/// What follows each `=`, up to a space or within quotes.
fn flag_values(flags: &str) -> impl Iterator<Item = &str> {
    flags.match_indices('=').map(|(at, _)| &flags[at + 1..]).filter_map(|rest| match rest.chars().next()? {
        quote @ ('"' | '\'') => rest.split(quote).nth(1),
        _ => rest.split_ascii_whitespace().next(),
    })
}
