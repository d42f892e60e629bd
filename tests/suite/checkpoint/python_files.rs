//! The files that PyTorch and NumPy save.

mod limits;

use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};

use markstep::checkpoint::{self, Weights};
use markstep::internals::count_python_tensors;
use markstep::prelude::*;
use proptest::collection::vec;
use proptest::prelude::any;
use serde_json::json;

use crate::helpers::*;
use crate::support::python_files::{FILES, a_damaged_file_is_read_or_refused};

fn file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/python").join(name)
}

fn contents(path: &Path) -> Vec<(String, String, Vec<f64>)> {
    let weights = Weights::open(path).unwrap();
    on_interpreter(|| weights.iter().map(|(name, it)| (name.into(), format!("{it:?}"), values(it))).collect())
}

#[test]
fn each_way_of_saving_gives_the_same_tensors() {
    let (expected, folder) = (contents(&file("expected.safetensors")), tempfile::tempdir().unwrap());
    assert_eq!(expected.len(), 13);
    for name in ["plain.pt", "legacy.pth", "protocol_5.bin", "plain.npz", "swapped.npz"] {
        assert_eq!(contents(&file(name)), expected, "{name}");
    }
    fs::copy(file("plain.pt"), folder.path().join("pytorch_model.bin")).unwrap();
    assert_eq!(contents(folder.path()), expected);
    let lone = checkpoint::load_tensor(file("whole.npy")).unwrap();
    assert_eq!((lone.shape(), on_interpreter(|| values(&lone))), (&[2, 3, 4][..], expected[12].2.clone()));
}

#[test]
fn a_training_checkpoint_opens_and_nothing_in_it_runs() {
    on_interpreter(|| {
        let weights = Weights::open(file("nested.pt")).unwrap();
        assert!(!Path::new("made_by_a_pickle").exists());
        let notes = json!({
            "epoch": 3, "seed": -(1i64 << 40), "note": "größe",
            "arguments": "<argparse.Namespace>", "arguments.rate": 0.1,
            "trap": "<io.open>", "trap.0": "made_by_a_pickle", "trap.1": "w",
        });
        assert_eq!(weights.metadata(), notes.as_object().unwrap());
        assert_eq!(weights.require("moments.0.7").unwrap().to_vec::<u32>().unwrap(), [7, 8, 9, 10]);
        for (name, cause) in [("complex", "ComplexFloat"), ("sparse", "sparse_tensor")] {
            assert!(weights.require(name).unwrap_err().to_string().contains(cause));
        }
        let model = weights.rename(|name| name.strip_prefix("state_dict.").map(String::from));
        model.load_into(&mut Linear::new(3, 2)).unwrap();
    });
}

#[test]
fn a_whole_model_or_a_file_without_checksums_gives_its_state_dict() {
    for name in ["module.pt", "script.pt", "no_checksums.pt"] {
        assert_eq!(contents(&file(name)), contents(&file("module.safetensors")), "{name}");
    }
}

const OBJECTS: [&str; 4] = ["objects_1.pt", "objects_2.pt", "objects_5.pt", "objects_legacy.pth"];

#[test]
fn tensors_and_arrays_load_from_inside_any_object() {
    let expected: [(&str, &[f64]); 15] = [
        ("a.b", &[10.0]),
        ("a.b#2", &[11.0]),
        ("array", &[12.0]),
        ("child.held", &[2.0]),
        ("columns", &[0.0, 1.0, 2.0, 3.0, 4.0, 5.0]),
        ("default.0", &[5.0]),
        ("first.w", &[1.0]),
        ("keyed.0.value", &[9.0]),
        ("loss.weight", &[8.0]),
        ("pair.0", &[3.0]),
        ("queue.0", &[6.0]),
        ("ragged.1.w", &[13.0]),
        ("second.w", &[1.0]),
        ("slotted.held", &[7.0]),
        ("user.w", &[4.0]),
    ];
    for name in OBJECTS {
        let found = contents(&file(name));
        assert_eq!(Vec::from_iter(found.iter().map(|it| (&*it.0, &*it.2))), expected, "{name}");
    }
}

#[test]
fn whatever_is_no_tensor_has_a_name_in_the_metadata() {
    let expected = json!({
        "rate": 0.25, "step": 7, "best": "inf", "seed": u64::MAX, "flag": true, "counts.3": 1, "tags.0": "x",
        "none": [], "dtype": "<torch.float16>", "raw": "<bytes>", "file": "<bytes>",
        "loss": "<__main__.Loss>", "loss.reduction": "mean", "keyed.0.key.1": 1, "child.parent.child": "<same as child>",
    });
    for name in OBJECTS {
        let weights = Weights::open(file(name)).unwrap();
        for (key, value) in expected.as_object().unwrap() {
            assert_eq!(weights.metadata().get(key), Some(value), "{key} in {name}");
        }
        assert!(weights.names().any(|name| name == "ragged"));
        assert!(weights.require("ragged").unwrap_err().to_string().contains("dtype"));
    }
}

/// An array of format 1.
fn npy(header: &[u8], data: &[u8]) -> Vec<u8> {
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header, data].concat()
}

#[test]
fn an_arrays_header_is_read_as_python_would() {
    let path = tempfile::NamedTempFile::new().unwrap();
    let load = |header: &[u8]| {
        fs::write(&path, npy(header, &[7; 12])).unwrap();
        checkpoint::load_tensor(&path).map(|it| it.shape().to_vec()).map_err(|error| error.to_string())
    };
    let good: [&[u8]; 3] = [
        b"{'descr': '|u1', 'fortran_order': False, 'shape': (12,), }  \n",
        b"{ \"shape\" : ( 12 , ) ,\r\n\t\"descr\":\"u1\",\"fortran_order\":True}",
        b"{u'descr': u'|u1', u'fortran_order': False, u'shape': (12L,)}",
    ];
    for header in good {
        assert_eq!(load(header), Ok(vec![12]), "{}", header.escape_ascii());
    }
    let record =
        b"{'descr': [(\"it's \xe9\", '|u1'), ('\\'(', '<i2', (1,))], 'fortran_order': False, 'shape': (4,)}";
    assert!(load(record).unwrap_err().contains("records is not supported"));
    let nested = [&b"{'descr': "[..], &[b'['; 60_000]].concat();
    let bad: [&[u8]; 5] = [
        b"{'descr': '|u1', 'fortran_order': False, 'shape': (1 2,)}",
        b"{'descr': '|u1', 'fortran_order': false, 'shape': (12,)}",
        b"{'descr': '|u1', 'fortran_order': False, 'shape': (12,)} more",
        b"{'descr': '|u1', 'shape': (12,)}",
        &nested,
    ];
    for header in bad {
        assert!(load(header).unwrap_err().contains("header is malformed"), "{}", header.escape_ascii());
    }
}

#[test]
fn what_cannot_be_read_is_named() {
    let cases = [("objects.npy", "dtype |O"), ("plain.npz", "13 tensors")];
    for (name, cause) in cases {
        let message = checkpoint::load_tensor(file(name)).unwrap_err().to_string();
        assert!(message.contains(cause) && message.contains(name), "{message}");
    }
    let missing = Weights::open(file("missing.pt")).unwrap_err();
    let cause = missing.source().and_then(|cause| cause.downcast_ref::<std::io::Error>());
    assert_eq!(cause.map(std::io::Error::kind), Some(std::io::ErrorKind::NotFound));
    assert!(checkpoint::load_tensor(file("objects.npy")).unwrap_err().source().is_none());
}

#[test]
fn truncated_and_damaged_files_are_refused() {
    for (whole, len) in
        FILES.iter().flat_map(|whole| (32..whole.len()).step_by(7).map(move |len| (whole, len)))
    {
        let message = count_python_tensors(&whole[..len]).unwrap().unwrap_err().to_string();
        assert!(message.contains("truncated"), "{len}: {message}");
    }
    let mut flipped = fs::read(file("plain.pt")).unwrap();
    let place = flipped.windows(4).position(|bytes| bytes == 17f32.to_le_bytes()).unwrap();
    flipped[place] ^= 1;
    assert!(count_python_tensors(&flipped).unwrap().unwrap_err().to_string().contains("checksum"));
    for_cases(300, vec(any::<u8>(), 0..10), |bytes| a_damaged_file_is_read_or_refused(&bytes));
}
