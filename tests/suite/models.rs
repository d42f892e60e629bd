//! Published models, on small ones whose results `tests/data/make_models.py` took from `transformers`.

mod encoders;
mod gguf;
mod hub;
mod language;
mod media;

use std::collections::BTreeMap;

use markstep::prelude::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::helpers::*;

fn cases(kind: &str) -> Vec<Value> {
    let all: Vec<Value> = serde_json::from_str(include_str!("../data/models.json")).unwrap();
    let cases = Vec::from_iter(all.into_iter().filter(|case| case["kind"] == kind));
    assert!(!cases.is_empty());
    cases
}

fn formula(seed: usize, len: usize) -> Vec<f32> {
    (0..len).map(|i| ((i * i % 1009 + seed) as f64).sin() as f32).collect()
}

fn weights(case: &Value) -> BTreeMap<String, Tensor> {
    let shapes: BTreeMap<String, Vec<usize>> = serde_json::from_value(case["shapes"].clone()).unwrap();
    let weight = |(seed, (name, shape)): (usize, (String, Vec<usize>))| {
        let is_scale = shape.len() == 1 && !name.ends_with("bias") && !name.ends_with("mean");
        let elements =
            formula(seed, shape.iter().product()).into_iter().map(|x| x * 0.4 + f32::from(is_scale));
        (name, Tensor::from_slice(&Vec::from_iter(elements), shape))
    };
    shapes.into_iter().enumerate().map(weight).collect()
}

/// The case as a model's folder. Its words are `w9` for token 9 and so on, after some special ones.
fn folder(case: &Value) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    markstep::checkpoint::save(folder.path().join("model.safetensors"), &weights(case)).unwrap();
    let special = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "<|startoftranscript|>",
        "<|notimestamps|>",
        "<|endoftext|>",
    ];
    let words =
        Vec::from_iter((0..40).map(|id| special.get(id).map_or(format!("w{id}"), |word| word.to_string())));
    if case["kind"] == "text" {
        std::fs::write(folder.path().join("vocab.txt"), words.join("\n")).unwrap();
    } else {
        let vocabulary: Value = words.iter().zip(0..).collect();
        let model = json!({ "type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]" });
        write(
            &folder,
            "tokenizer.json",
            &json!({ "model": model, "pre_tokenizer": { "type": "WhitespaceSplit" } }),
        );
    }
    let template = "{% for it in messages %}{{ it.content.strip() }} {% endfor %}";
    write(&folder, "tokenizer_config.json", &json!({ "chat_template": template }));
    write(
        &folder,
        "preprocessor_config.json",
        &json!({ "size": 16, "image_mean": [0.5, 0.5, 0.5], "image_std": 0.25 }),
    );
    write(&folder, "config.json", &case["config"]);
    folder
}

fn write(folder: &TempDir, name: &str, json: &Value) {
    let path = folder.path().join(name);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, json.to_string()).unwrap();
}

#[track_caller]
fn assert_matches(actual: &Tensor, expected: &Value) {
    assert_close(actual, &serde_json::from_value::<Vec<f64>>(expected.clone()).unwrap(), 2e-5);
}

/// What `save` wrote has the case's own names and values, and nothing else but counts.
#[track_caller]
fn assert_saved_whole(case: &Value, save: impl FnOnce(&std::path::Path) -> markstep::Result<()>) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    save(folder.path()).unwrap();
    let saved = markstep::checkpoint::Weights::open(folder.path()).unwrap();
    let expected = weights(case);
    assert_eq!(
        Vec::from_iter(saved.names().filter(|name| !name.ends_with("tracked"))),
        Vec::from_iter(expected.keys())
    );
    for (name, tensor) in &expected {
        let stored = saved.require(name).unwrap();
        assert!(stored.shape() == tensor.shape() && values(stored) == values(tensor), "{name}");
    }
    folder
}

/// Ten steps of training take at least a fifth off the loss.
#[track_caller]
fn assert_learns<M: Module>(model: &mut M, loss: impl Fn(&mut M) -> Tensor) {
    markstep::seed(0);
    let mut optimizer = AdamW::new(1e-2);
    let losses = [(); 10].map(|()| train(model, &mut optimizer, &loss));
    assert!(losses[9] < 0.8 * losses[0], "{losses:?}");
}
