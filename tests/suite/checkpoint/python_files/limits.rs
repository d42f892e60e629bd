//! Files that are large, or that would take far more memory than their size.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::Path;

use markstep::checkpoint::{self, Weights};
use markstep::prelude::*;
use tempfile::NamedTempFile;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use super::npy;
use crate::helpers::*;
use crate::support::python_files::PREAMBLE;

/// The opcodes for a view of the `f32` storage "0", given those for its offset, shape and strides.
fn tensor(view: &[u8]) -> Vec<u8> {
    [b"ctorch._utils\n_rebuild_tensor\n((U\x07storagectorch\nFloatStorage\nU\x010tQ", view, b"tR"].concat()
}

/// A file of the legacy format that holds `other` and then `w`, a view of the one number 2.
fn beside_a_weight(other: &[u8], view: &[u8]) -> NamedTempFile {
    let keys_and_data = b"U\x010\x85.\x01\0\0\0\0\0\0\0\0\0\0\x40";
    let file = NamedTempFile::new().unwrap();
    let parts = [PREAMBLE, b"}(U\x05other", other, b"U\x01w", &tensor(view), b"u.", keys_and_data];
    fs::write(&file, parts.concat()).unwrap();
    file
}

const SCALAR: &[u8] = b"K\0))";

fn open_with_its_weight(file: &NamedTempFile) -> Weights {
    let weights = Weights::open(file).unwrap();
    assert_eq!(on_interpreter(|| value(weights.require("w").unwrap())), 2.0);
    weights
}

#[test]
fn weights_load_beside_a_long_list() {
    let list = [b"](", &b"K\x05".repeat(1_500_000)[..], b"e"].concat();
    let weights = open_with_its_weight(&beside_a_weight(&list, SCALAR));
    assert_eq!(weights.metadata()["other"][1_499_999], 5);
}

#[test]
fn weights_load_beside_values_that_have_no_end_of_names() {
    let holds_itself = b"]q\x00h\x00a".to_vec();
    let doubles = [b"N", &b"q\x00h\x00\x86".repeat(60)[..]].concat();
    let deep = [b"N", &b"\x85".repeat(100_000)[..]].concat();
    for other in [holds_itself, doubles, deep] {
        let weights = open_with_its_weight(&beside_a_weight(&other, SCALAR));
        assert!(weights.metadata().keys().any(|name| name.starts_with("other.0")));
    }
}

#[test]
fn a_view_past_its_data_is_refused() {
    let error = Weights::open(beside_a_weight(b"N", b"K\0K\x02\x85K\x01\x85")).unwrap_err();
    assert!(error.to_string().contains("past its data"), "{error}");
}

/// Each member is given as its name, its first bytes, and a number of mebibytes that repeat one byte.
fn compressed(members: &[(&str, &[u8], usize, u8)]) -> NamedTempFile {
    let mut archive = ZipWriter::new(NamedTempFile::new().unwrap());
    for &(name, start, mebibytes, filling) in members {
        archive.start_file(name, SimpleFileOptions::default().compression_level(Some(1))).unwrap();
        archive.write_all(start).unwrap();
        (0..mebibytes).for_each(|_| archive.write_all(&vec![filling; 1 << 20]).unwrap());
    }
    archive.finish().unwrap()
}

fn bytes_header(len: usize) -> Vec<u8> {
    npy(format!("{{'descr': '|u1', 'fortran_order': False, 'shape': ({len},)}}").as_bytes(), &[])
}

#[test]
fn an_array_that_compresses_well_loads_and_its_damage_is_found_in_time() {
    let file = compressed(&[("w.npy", &bytes_header(1 << 20), 1, 7)]);
    let mut model = BTreeMap::from([("w".to_string(), Tensor::new(vec![0u8; 1 << 20]))]);
    let whole = fs::read(&file).unwrap();
    let mut damaged = whole.clone();
    // The checksum, in the archive's directory.
    let entry = damaged.windows(4).rposition(|bytes| bytes == b"PK\x01\x02").unwrap();
    damaged[entry + 16] ^= 1;
    on_interpreter(|| {
        fs::write(&file, damaged).unwrap();
        assert!(checkpoint::load(&file, &mut model).unwrap_err().to_string().contains("checksum"));
        assert!(checkpoint::load_tensor(&file).unwrap_err().to_string().contains("checksum"));
        assert!(model["w"].to_vec::<u8>().unwrap() == [0; 1 << 20]);
        fs::write(&file, whole).unwrap();
        checkpoint::load(&file, &mut model).unwrap();
        assert!(model["w"].to_vec::<u8>().unwrap() == [7; 1 << 20]);
    });
}

const FILE: &str = "FILE_TO_REFUSE";

#[test]
#[ignore = "run by the next test, in a process whose memory is its own"]
fn prints_why_a_load_fails_and_takes_little_memory() {
    let Some(path) = std::env::var_os(FILE) else { return };
    let peak_kibibytes = || {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse::<usize>().unwrap()
    };
    let before = peak_kibibytes();
    let mut model = BTreeMap::from([("w".to_string(), Tensor::new(0f32))]);
    eprintln!("{}", checkpoint::load(Path::new(&path), &mut model).unwrap_err());
    let taken = peak_kibibytes() - before;
    assert!(taken < 32 << 10, "it took {taken} KiB");
}

#[test]
fn a_small_file_is_refused_before_it_takes_much_memory() {
    let wide = [b"}U\x01w", &tensor(b"K\0J\0\0\0\x01\x85K\x01\x85")[..], b"s."].concat();
    let cases = [
        (compressed(&[("a/data.pkl", b"\x8e\0\0\0\x0a\0\0\0\0", 160, 0)]), "past the limit"),
        (compressed(&[("a/data.pkl", b"(", 10, b'N')]), "past the limit"),
        (compressed(&[("w.npy", &bytes_header(64 << 20), 64, 0)]), "wrong shape"),
        (compressed(&[("a/data.pkl", &wide, 0, 0), ("a/data/0", b"", 64, 0)]), "wrong shape"),
        (beside_a_weight(b"N", b"K\0J\0\0\0\x7f\x85K\0\x85"), "wrong shape"),
    ];
    for (file, cause) in cases {
        let mut process =
            subprocess("checkpoint::python_files::limits::prints_why_a_load_fails_and_takes_little_memory");
        let (passed, stderr) = outcome(process.env(FILE, file.path()));
        assert!(passed && stderr.contains(cause), "{stderr}");
    }
}
