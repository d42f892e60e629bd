//! BERT and its relatives.

use markstep::models::{SentenceEncoder, TextClassifier};

use super::*;

const TEXTS: [&str; 2] = ["w9 W12 w30", "w17"];

#[test]
fn each_kind_gives_the_logits_and_the_states_that_transformers_does_and_saves_as_it_came() {
    on_both(|| {
        for case in cases("text") {
            let folder = folder(&case);
            let classifier = TextClassifier::load(folder.path()).unwrap();
            let logits = classifier.forward(&classifier.tokenizer().encode_batch(&TEXTS).unwrap());
            assert_matches(&logits, &case["logits"]);
            let best = &classifier.classify(&TEXTS).unwrap()[1];
            assert_close(&logits.softmax(-1).i(1).max(0), &[best.probability.into()], 1e-5);
            assert_eq!(best.label, format!("LABEL_{}", values(&logits.argmax(-1))[1]));
            assert_saved_whole(&case, |folder| classifier.save(folder));
            assert_matches(
                &SentenceEncoder::load(folder.path()).unwrap().embed(&TEXTS).unwrap().i(1),
                &case["mean"],
            );
        }
    });
}

#[test]
fn a_sentence_encoder_pools_cuts_and_normalises_as_its_files_say() {
    on_interpreter(|| {
        let folder = folder(&cases("text")[0]);
        let modules = |last: &str| json!([{ "type": "models.Transformer" }, { "type": "models.Pooling" }, { "type": last }]);
        write(&folder, "modules.json", &modules("models.Normalize"));
        write(
            &folder,
            "1_Pooling/config.json",
            &json!({ "pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false }),
        );
        write(&folder, "sentence_bert_config.json", &json!({ "max_seq_length": 4 }));
        let saved = tempfile::tempdir().unwrap();
        SentenceEncoder::load(folder.path()).unwrap().save(saved.path()).unwrap();
        let encoder = SentenceEncoder::load(saved.path()).unwrap();

        let first = encoder.states(&encoder.tokenizer().encode_batch(&["w9 w12"]).unwrap()).i((0, 0));
        // More than a batch, in no order of length.
        let texts =
            Vec::from_iter((0..40).map(|row| if row == 3 { "w9 w12 w30 w31" } else { ["", "w17"][row % 2] }));
        let vectors = encoder.embed(&texts).unwrap();
        assert_close(&vectors.i(3), &values(&(&first / first.norm(..))), 1e-5);
        assert_close(&vectors.i(39), &values(&vectors.i(1)), 1e-5);
        assert_eq!(encoder.embed(&[""; 0]).unwrap().shape(), [0, 16]);

        write(&folder, "modules.json", &modules("models.Dense"));
        assert!(SentenceEncoder::load(folder.path()).unwrap_err().to_string().contains("models.Dense"));
    });
}

#[test]
fn an_encoder_gets_a_head_learns_and_is_served_from_what_it_saves() {
    on_xla(|_| {
        let [bare, tuned] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        SentenceEncoder::load(folder(&cases("text")[1]).path()).unwrap().save(bare.path()).unwrap();
        assert!(TextClassifier::load(bare.path()).unwrap_err().to_string().contains("load_with_labels"));

        markstep::seed(0);
        let mut classifier =
            TextClassifier::load_with_labels(bare.path(), &["long", "other", "short"]).unwrap();
        let tokens = classifier.tokenizer().encode_batch(&TEXTS).unwrap();
        assert_learns(&mut classifier, |model| cross_entropy(&model.forward(&tokens), &Tensor::new([0, 2])));
        classifier.save(tuned.path()).unwrap();
        let served = TextClassifier::load(tuned.path()).unwrap().classify(&TEXTS).unwrap();
        assert_eq!([&served[0].label, &served[1].label], ["long", "short"]);
    });
}

#[test]
fn pairs_have_segments_and_files_may_come_from_windows() {
    on_interpreter(|| {
        let folder = folder(&cases("text")[0]);
        for name in ["vocab.txt", "config.json"] {
            let text = std::fs::read_to_string(folder.path().join(name)).unwrap();
            std::fs::write(folder.path().join(name), format!("\u{feff}{}\r\n", text.replace('\n', "\r\n")))
                .unwrap();
        }
        let classifier = TextClassifier::load(folder.path()).unwrap();
        let tokens = classifier.tokenizer().encode_pairs(&[("w9", "w12 w30"), ("w8", "w9")]).unwrap();
        assert_eq!(tokens.ids.to_vec::<i64>().unwrap(), [2, 9, 3, 12, 30, 3, 2, 8, 3, 9, 3, 0]);
        assert_eq!(tokens.segments.to_vec::<i64>().unwrap(), [0, 0, 0, 1, 1, 1, 0, 0, 0, 1, 1, 0]);
        assert_eq!(values(&tokens.mask.sum(1)), [6.0, 5.0]);
    });
}

#[test]
fn a_tokenizer_follows_its_settings_or_is_refused() {
    on_interpreter(|| {
        let folder = folder(&cases("text")[0]);
        let encoded =
            || SentenceEncoder::load(folder.path()).and_then(|model| model.tokenizer().encode("W9"));
        write(&folder, "tokenizer_config.json", &json!({ "do_lower_case": false }));
        assert_eq!(encoded().unwrap(), [2, 1, 3]);
        write(&folder, "sentence_bert_config.json", &json!({ "do_lower_case": true }));
        assert_eq!(encoded().unwrap(), [2, 9, 3]);
        write(&folder, "tokenizer_config.json", &json!({ "tokenizer_class": "BertJapaneseTokenizer" }));
        assert!(encoded().unwrap_err().to_string().contains("BertJapaneseTokenizer"));
    });
}

#[test]
fn all_the_tensors_that_do_not_fit_the_config_are_listed_by_their_published_names() {
    on_interpreter(|| {
        let mut case = cases("text").remove(0);
        case["config"]["num_hidden_layers"] = json!(3);
        case["config"]["vocab_size"] = json!(41);
        let error = TextClassifier::load(folder(&case).path()).unwrap_err().to_string();
        assert!(error.contains("missing: bert.encoder.layer.2.attention"), "{error}");
        assert!(error.contains("bert.embeddings.word_embeddings.weight (f32[40, 16] in the file"), "{error}");
    });
}

/// Its network is RoBERTa's. The published `tokenizer.json` names no type of model, and may cut and pad in its own way.
#[test]
fn xlm_roberta_gives_robertas_logits_from_an_early_unigram_tokenizer() {
    on_interpreter(|| {
        let mut case = cases("text").remove(1);
        case["config"]["model_type"] = json!("xlm-roberta");
        let folder = folder(&case);
        let pieces = Vec::from_iter((0..40).map(|id| json!([format!("▁w{id}"), -1.0])));
        let tokenizer = json!({
            "truncation": { "max_length": 4, "strategy": "LongestFirst", "stride": 0 },
            "padding": {
                "strategy": { "Fixed": 8 }, "direction": "Right", "pad_id": 1, "pad_type_id": 0, "pad_token": "▁w1",
            },
            "pre_tokenizer": { "type": "Metaspace", "replacement": "▁", "str_rep": "▁", "add_prefix_space": true },
            "post_processor": { "type": "BertProcessing", "cls": ["▁w2", 2], "sep": ["▁w3", 3] },
            "model": { "unk_id": 0, "vocab": pieces },
        });
        write(&folder, "tokenizer.json", &tokenizer);
        let classifier = TextClassifier::load(folder.path()).unwrap();
        let tokens = classifier.tokenizer().encode_batch(&["w9 w12 w30", "w17"]).unwrap();
        assert_eq!(values(&tokens.mask.sum(1)), [5.0, 3.0]);
        assert_matches(&classifier.forward(&tokens), &case["logits"]);

        let saved = assert_saved_whole(&case, |folder| classifier.save(folder));
        let config = std::fs::read_to_string(saved.path().join("config.json")).unwrap();
        assert!(config.contains("XLMRobertaForSequenceClassification"), "{config}");
    });
}
