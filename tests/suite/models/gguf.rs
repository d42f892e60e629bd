//! Language models from GGUF files, which are written here as llama.cpp's converter does.

use markstep::models::{LanguageModel, Message};

use super::*;

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// GGUF's number for its type, and its bytes.
fn encoded(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::String(words) => (8, text(words)),
        Value::Array(items) => {
            let header =
                [&encoded(&items[0]).0.to_le_bytes()[..], &(items.len() as u64).to_le_bytes()].concat();
            (9, header.into_iter().chain(items.iter().flat_map(|item| encoded(item).1)).collect())
        }
        number if number.is_i64() => (11, number.as_i64().unwrap().to_le_bytes().into()),
        number => (12, number.as_f64().unwrap().to_le_bytes().into()),
    }
}

/// The case with a window, and this tokenizer.
fn file(tokenizer: &Value) -> Vec<u8> {
    let mut metadata = json!({
        "general.architecture": "llama", "llama.embedding_length": 32, "llama.feed_forward_length": 24, "llama.block_count": 2,
        "llama.attention.head_count": 4, "llama.attention.head_count_kv": 2, "llama.context_length": 64,
        "llama.attention.sliding_window": 4,
    });
    for (key, value) in tokenizer.as_object().unwrap() {
        metadata[format!("tokenizer.{key}")] = value.clone();
    }
    let metadata = metadata.as_object().unwrap();
    let tensors = weights(&cases("language")[1]);
    let mut header = [
        &b"GGUF\x03\0\0\0"[..],
        &(tensors.len() as u64).to_le_bytes(),
        &(metadata.len() as u64).to_le_bytes(),
    ]
    .concat();
    for (key, value) in metadata {
        let (kind, bytes) = encoded(value);
        header.extend([text(key), kind.to_le_bytes().into(), bytes].concat());
    }
    let mut data = Vec::new();
    for (name, mut tensor) in tensors {
        if name.contains("q_proj") || name.contains("k_proj") {
            tensor = tensor.unflatten(0, (-1, 2, 4)).transpose(1, 2).flatten(0, 2);
        }
        header.extend(text(&own_name(name)));
        header.extend((tensor.rank() as u32).to_le_bytes());
        header.extend(tensor.shape().iter().rev().flat_map(|&size| (size as u64).to_le_bytes()));
        header.extend([&[0; 4][..], &(data.len() as u64).to_le_bytes()].concat());
        data.extend(tensor.to_vec::<f32>().unwrap().into_iter().flat_map(f32::to_le_bytes));
    }
    header.resize(header.len().next_multiple_of(32), 0);
    [header, data].concat()
}

fn own_name(name: String) -> String {
    let parts = "model.layers=blk model.embed_tokens=token_embd model.norm=output_norm lm_head=output input_layernorm=attn_norm \
                 post_attention_layernorm=ffn_norm self_attn.o_proj=attn_output self_attn.=attn_ mlp.=ffn_ _proj=";
    parts
        .split(' ')
        .filter_map(|pair| pair.split_once('='))
        .fold(name, |name, (theirs, own)| name.replace(theirs, own))
}

fn sentence_piece() -> Value {
    json!({
        "ggml.model": "llama",
        "ggml.tokens": ["<s>", "</s>", "▁", "a", "b", "▁a", "ab", "<0x3C>", "<|im_end|>"],
        "ggml.scores": [0, 0, -9, -9, -9, -2, -1, 0, 0],
        "ggml.token_type": [3, 3, 1, 1, 1, 1, 1, 6, 1],
        "ggml.bos_token_id": 0,
        "ggml.eos_token_id": 1,
        "chat_template": "{% for it in messages %}{{ it.content.strip() + eos_token }}{% endfor %}",
    })
}

fn load(tokenizer: &Value) -> markstep::Result<LanguageModel> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("model.gguf"), file(tokenizer)).unwrap();
    LanguageModel::load(folder.path().join("model.gguf"))
}

#[test]
fn it_is_the_model_that_it_was_converted_from_and_saves_as_that() {
    on_interpreter(|| {
        let case = &cases("language")[1];
        let model = load(&sentence_piece()).unwrap();
        let tokens = Tensor::new([Vec::from_iter((0..24).map(|i: i64| i * i % 37))]);
        assert_matches(&model.loss(&tokens), &json!([case["loss"]]));
        let again =
            LanguageModel::load(assert_saved_whole(case, |folder| model.save(folder)).path()).unwrap();
        assert_matches(&again.loss(&tokens), &json!([case["loss"]]));
        assert_eq!(again.tokenizer().encode("ab a"), model.tokenizer().encode("ab a"));
    });
}

#[test]
fn sentence_piece_merges_by_score_and_a_template_keeps_text_as_text() {
    on_interpreter(|| {
        let mut settings = sentence_piece();
        let model = load(&settings).unwrap();
        let tokenizer = model.tokenizer();
        assert_eq!(tokenizer.encode("ab a").unwrap(), [0, 2, 6, 5]);
        assert_eq!(tokenizer.encode_chat(&[Message::new("user", " a< ")]).unwrap(), [5, 7, 1]);
        assert_eq!(tokenizer.decode(&[0, 2, 6, 5, 7]).unwrap(), "ab a<");
        // The file does not say that token 8 ends an answer.
        assert_eq!(model.generation(), model.generation().stop_tokens(vec![1, 8]));

        settings["ggml.add_space_prefix"] = json!(false);
        let model = load(&settings).unwrap();
        assert_eq!(model.tokenizer().encode("ab a").unwrap(), [0, 6, 5]);
        assert_eq!(model.tokenizer().decode(&[5, 4]).unwrap(), " ab");
    });
}

#[test]
fn each_way_to_split_words_goes_by_all_its_names() {
    on_interpreter(|| {
        let encoded = |splitting: &str| {
            let settings = json!({
                "ggml.model": "gpt2", "ggml.pre": splitting, "ggml.bos_token_id": 0,
                "ggml.tokens": ["<s>", "1", "11", "1111"], "ggml.merges": ["1 1", "11 11"],
            });
            load(&settings).and_then(|model| model.tokenizer().encode("1111"))
        };
        assert_eq!(encoded("gpt-2").unwrap(), [3]);
        for name in ["llama3", "llama-v3", "llama-bpe"] {
            assert_eq!(encoded(name).unwrap(), [0, 2, 1, 1]);
        }
        for name in ["qwen2", "deepseek-r1-qwen", "smollm"] {
            assert_eq!(encoded(name).unwrap(), [1; 4]);
        }
        for name in ["pixtral", "default"] {
            assert!(encoded(name).unwrap_err().to_string().contains(name));
        }
    });
}

#[test]
fn an_answer_after_a_character_in_bytes_is_whole_and_a_llamas_special_token_gets_no_space() {
    on_interpreter(|| {
        let mut settings = sentence_piece();
        let bytes = ["<0xF0>", "<0x9F>", "<0x98>", "<0x80>"].map(Value::from);
        settings["ggml.tokens"].as_array_mut().unwrap().extend(bytes);
        let model = load(&settings).unwrap();
        let only_a = model.generation().suppress_tokens((0..40).filter(|&token| token != 5).collect());
        assert_eq!(model.generate(&["😀<"], &only_a.max_new_tokens(2)).unwrap(), [" a a"]);

        let saved = tempfile::tempdir().unwrap();
        model.save(saved.path()).unwrap();
        for (is_legacy, last) in [(true, 5), (false, 3)] {
            write(
                &saved,
                "tokenizer_config.json",
                &json!({ "tokenizer_class": "LlamaTokenizer", "legacy": is_legacy }),
            );
            assert_eq!(
                LanguageModel::load(saved.path()).unwrap().tokenizer().encode("a</s>a").unwrap(),
                [0, 5, 1, last]
            );
        }
    });
}
