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

/// `XLA_FLAGS` with `ours` in front, so that the user's win.
pub fn flags_after(ours: &str) -> CString {
    let theirs = std::env::var_os("XLA_FLAGS").unwrap_or_default();
    CString::new(joined(ours, theirs.as_encoded_bytes())).expect("a variable holds no NUL")
}

/// XLA takes any value but an empty one or a list of flags for the name of a file, and aborts if there is none.
fn joined(ours: &str, theirs: &[u8]) -> Vec<u8> {
    let is_list = theirs.trim_ascii_start().first().is_none_or(|&first| first == b'-');
    if is_list { [ours.as_bytes(), b" ", theirs].concat().trim_ascii().to_vec() } else { theirs.to_vec() }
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

#[cfg(test)]
mod tests {
    use super::joined;

    #[test]
    fn joined_flags_are_a_list_or_the_users_file_or_nothing() {
        assert_eq!(joined("--a", b"--b"), b"--a --b");
        assert_eq!(joined("--a", b""), b"--a");
        assert_eq!(joined("--a", b"flags.txt"), b"flags.txt");
        assert_eq!(joined("", b""), b"");
    }
}
