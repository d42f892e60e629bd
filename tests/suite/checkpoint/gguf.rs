//! GGUF files, against what llama.cpp's own package writes and decodes.

use markstep::checkpoint::Weights;
use markstep::prelude::*;
use markstep::{Quantization, Result};
use serde_json::json;

use crate::helpers::*;
use crate::properties::for_any_bytes;
use crate::support::gguf::{FILE, a_damaged_file_is_read_or_refused};

const FORMATS: [(&str, Quantization); 8] = [
    ("Q8_0", Quantization::Q8_0),
    ("Q4_0", Quantization::Q4_0),
    ("Q4_K", Quantization::Q4K),
    ("Q6_K", Quantization::Q6K),
    ("Q4_1", Quantization::Q4_1),
    ("Q5_0", Quantization::Q5_0),
    ("Q5_1", Quantization::Q5_1),
    ("Q5_K", Quantization::Q5K),
];

fn open(bytes: &[u8]) -> Result<Weights> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("model.bin"), bytes).unwrap();
    Weights::open(folder.path().join("model.bin"))
}

#[test]
fn every_format_decodes_to_the_bits_that_llama_cpp_gives() {
    let check = |read: &dyn Fn(&Tensor) -> Tensor| {
        let weights = open(FILE).unwrap();
        for (name, format) in FORMATS {
            let stored = weights.require(name).unwrap();
            assert_eq!((stored.quantization(), stored.shape()), (Some(format), &[2, 512][..]));
            assert_eq!(
                values(&read(stored)),
                values(weights.require(&format!("{name}.decoded")).unwrap()),
                "{name}"
            );
        }
    };
    on_both(|| check(&Tensor::clone));
    for unit in unit_runtimes() {
        unit.enter(|| check(&|stored| stored.index_select(0, &Tensor::new([0i64, 1]))));
    }
}

#[test]
fn plain_tensors_and_metadata_are_read_and_an_unknown_format_is_named() {
    on_interpreter(|| {
        let weights = open(FILE).unwrap();
        for (name, dtype) in [("F16", DType::F16), ("BF16", DType::BF16)] {
            let tensor = weights.require(name).unwrap();
            assert_eq!((tensor.dtype(), tensor.shape()), (dtype, &[2, 3][..]));
            assert_eq!(values(tensor), [1.0, -2.0, 0.5, 3.0, 0.0, 96.0]);
        }
        let expected = json!({
            "general.architecture": "test", "test.count": 7, "test.offset": -3, "test.ratio": 0.5, "test.flag": true,
            "test.words": ["caf\u{e9}", ""],
        });
        assert_eq!(weights.metadata(), expected.as_object().unwrap());
        assert!(weights.contains("Q2_K") && !weights.contains("absent"));
        assert!(weights.require("Q2_K").unwrap_err().to_string().contains("Q2_K is not supported"));
        assert!(weights.require("absent").unwrap_err().to_string().contains("no tensor absent"));

        let mut layer = Linear::new(512, 2).without_bias();
        weights.rename(|name| (name == "Q4_K").then(|| "weight".into())).load_into(&mut layer).unwrap();
        assert_eq!(layer.weight.quantization(), Some(Quantization::Q4K));
    });
}

#[test]
fn a_truncated_or_hostile_file_is_refused_with_its_cause() {
    let place = |text: &[u8]| FILE.windows(text.len()).position(|it| it == text).unwrap() + text.len();
    let changed = |at: usize, bytes: &[u8]| [&FILE[..at], bytes, &FILE[at + bytes.len()..]].concat();
    let (huge, tensor) = ((1u64 << 60).to_le_bytes(), place(b"Q4_0"));
    let cases = [
        (FILE[..4].to_vec(), "truncated"),
        (FILE[..300].to_vec(), "truncated"),
        (FILE[..FILE.len() / 2].to_vec(), "truncated"),
        (changed(4, &[1]), "GGUF version 1"),
        (changed(4, &[0, 0, 0, 3]), "big-endian"),
        (changed(8, &huge), "tensors, and the limit"),
        (changed(16, &huge), "past the limit"),
        (changed(24, &huge), "truncated"),
        (changed(place(b"test.count"), &[99]), "unknown type 99"),
        (changed(place(b"test.words") + 8, &huge), "past the limit"),
        (changed(place(b"test.count") - 1, &[0xff]), "not UTF-8"),
        (changed(tensor, &[200]), "200 axes"),
        (changed(tensor + 4, &huge), "too large"),
        (changed(tensor + 4, &[1]), "not whole blocks"),
        (changed(tensor + 24, &[0; 8]), "overlaps"),
        (changed(tensor + 24, &[255; 8]), "truncated"),
    ];
    for (bytes, cause) in cases {
        let message = open(&bytes).unwrap_err().to_string();
        assert!(message.contains(cause) && message.contains("model.bin"), "{message} lacks {cause}");
    }
    for_any_bytes(3_000, 14, a_damaged_file_is_read_or_refused);
}

#[test]
fn any_part_of_a_split_file_opens_all_of_it_or_says_what_is_missing() {
    let data = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data");
    let parts = ["split-00001-of-00002.gguf", "split-00002-of-00002.gguf"];
    on_interpreter(|| {
        for part in parts {
            let weights = Weights::open(data.join(part)).unwrap();
            assert_eq!(Vec::from_iter(weights.names()), ["a", "b", "c"]);
            assert_eq!(values(weights.require("c").unwrap()), [2.0, 2.0]);
            assert_eq!(weights.metadata()["general.architecture"], "test");
        }
        let folder = tempfile::tempdir().unwrap();
        let error_with_first_part_as = |name: &str| {
            std::fs::copy(data.join(parts[0]), folder.path().join(name)).unwrap();
            Weights::open(folder.path().join(name)).unwrap_err().to_string()
        };
        assert!(error_with_first_part_as("renamed.gguf").contains("one of 2 parts"));
        assert!(error_with_first_part_as(parts[0]).contains(parts[1]));
        assert!(error_with_first_part_as(parts[1]).contains("hold 4 tensors, and should hold 3"));
    });
}
