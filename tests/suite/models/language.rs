//! Language models, and generation.

use markstep::Quantization;
use markstep::models::{Generation, LanguageModel, Message, Storage};
use markstep::nn::{KvCache, Sampler, Trainable};

use super::*;

fn tokens() -> Tensor {
    Tensor::new([Vec::from_iter((0..24).map(|i: i64| i * i % 37))])
}

fn load(number: usize) -> LanguageModel {
    LanguageModel::load(folder(&cases("language")[number]).path()).unwrap()
}

fn generations(model: &LanguageModel) -> [(&'static str, Generation); 3] {
    let plain = model.generation().max_new_tokens(12);
    [
        ("greedy", plain.clone()),
        ("penalized", plain.clone().repetition_penalty(1.5).no_repeat_ngram_size(2).min_new_tokens(4)),
        ("beams", plain.beams(3).length_penalty(0.5).repetition_penalty(1.3)),
    ]
}

fn check_generation(case: &Value) {
    let model = LanguageModel::load(folder(case).path()).unwrap();
    let prompts = [vec![9, 12, 30, 5, 21], vec![17], vec![8, 33, 14]];
    for (name, options) in generations(&model) {
        assert_eq!(
            json!(model.generate_tokens(&prompts, &options).unwrap()),
            case[name],
            "{name} {}",
            case["config"]
        );
    }
}

/// Greedy decoding as its definition has it: with no cache, and with `adjust` given the logits and the answer so far.
fn slowly(
    model: &LanguageModel,
    prompt: &[u32],
    count: usize,
    adjust: impl Fn(&mut [f64], &[u32]),
) -> Vec<u32> {
    let mut tokens = prompt.to_vec();
    for _ in 0..count {
        let mut logits = values(&model.forward(&Tensor::new([&tokens])).i((0, -1)));
        adjust(&mut logits, &tokens[prompt.len()..]);
        tokens.push((0..40).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap() as u32);
    }
    tokens.split_off(prompt.len())
}

#[test]
fn each_kind_gives_the_loss_and_the_tokens_that_transformers_does_and_saves_as_it_came() {
    on_interpreter(|| {
        for case in cases("language") {
            let model = LanguageModel::load(folder(&case).path()).unwrap();
            assert_matches(&model.loss(&tokens()), &json!([case["loss"]]));
            check_generation(&case);
            let saved = assert_saved_whole(&case, |folder| model.save(folder));
            assert_matches(
                &LanguageModel::load(saved.path()).unwrap().loss(&tokens()),
                &json!([case["loss"]]),
            );
        }
    });
}

#[test]
fn xla_generates_the_same_tokens() {
    on_xla(|_| check_generation(&cases("language")[1]));
}

#[test]
fn a_cache_that_slides_attends_as_a_window_does() {
    on_both(|| {
        let [query, key, value] = [0.0, 1.0, 2.0].map(|seed| wave(seed, &[2, 1, 24, 4]));
        let mask = Tensor::new([[1; 24], std::array::from_fn(|i| i32::from(i % 5 != 2))]);
        let causal = Attention::new().causal(true);
        let expected = causal.clone().window(4).key_mask(&mask).attend(&query, &key, &value);
        let mut cache = KvCache::new(6).sliding(4);
        let mut pieces = Vec::new();
        for start in (0..24).step_by(3) {
            let [query, key, value] = [&query, &key, &value].map(|x| x.narrow(2, start, 3));
            pieces.push(cache.attend(
                &causal.clone().key_mask(&mask.narrow(1, start, 3)),
                &query,
                &key,
                &value,
            ));
        }
        assert_close(&Tensor::cat(pieces, 2), &values(&expected), 1e-5);
        cache.truncate(21);
        assert_eq!(cache.position(), 21);
        assert!(panic_message(|| cache.truncate(20)).contains("has been dropped"));
    });
}

#[test]
fn a_long_prompt_passes_through_a_cache_that_slides() {
    on_interpreter(|| {
        let model = load(1);
        let prompt = Vec::from_iter((0..300).map(|i| i * i % 37));
        let count = effort(1, 3) as usize;
        let options = model.generation().stop_tokens(Vec::new()).max_new_tokens(count);
        let answers = model.generate_tokens(std::slice::from_ref(&prompt), &options).unwrap();
        assert_eq!(answers[0], slowly(&model, &prompt, count, |_, _| {}));
    });
}

#[test]
fn presence_and_frequency_count_only_the_answer() {
    on_interpreter(|| {
        let model = load(2);
        let options = model.generation().stop_tokens(Vec::new()).max_new_tokens(15);
        let penalized =
            options.clone().presence_penalty(0.7).frequency_penalty(0.4).suppress_tokens(vec![11]);
        let expected = slowly(&model, &[9, 12], 15, |logits, answer| {
            for (token, logit) in (0..).zip(logits) {
                let count = answer.iter().filter(|&&said| said == token).count() as f64;
                *logit -= 0.4 * count + 0.7 * count.min(1.0) + if token == 11 { f64::INFINITY } else { 0.0 };
            }
        });
        assert_eq!(model.generate_tokens(&[vec![9, 12]], &penalized).unwrap()[0], expected);
        assert_ne!(model.generate_tokens(&[vec![9, 12]], &options).unwrap()[0], expected);
    });
}

#[test]
fn text_streams_in_pieces_and_follows_the_seed() {
    on_interpreter(|| {
        let model = load(0);
        let options = model.generation().sampler(Sampler::new()).stop_tokens(Vec::new()).max_new_tokens(6);
        let mut pieces = Vec::new();
        markstep::seed(3);
        let text = model.stream("w9 w12", &options, |piece| {
            pieces.push(piece.to_owned());
            pieces.len() < 4
        });
        assert_eq!((text.unwrap(), pieces.len()), (pieces.concat(), 4));
        markstep::seed(3);
        assert!(model.generate(&["w9 w12"], &options).unwrap()[0].starts_with(&pieces.concat()));
        assert!(!model.generate(&["w9 w12"], &options).unwrap()[0].starts_with(&pieces.concat()));
    });
}

#[test]
fn a_chat_that_reuses_its_cache_answers_as_a_new_one_does_and_survives_an_error() {
    on_interpreter(|| {
        let model = load(0);
        let options = model.generation().min_new_tokens(5).max_new_tokens(5);
        let mut chat = model.chat().options(options.clone()).system("w20");
        for (turn, text) in ["w9 w12", "w30", "w8 w33"].into_iter().enumerate() {
            if turn == 2 {
                chat.messages[2].content = "w15".into();
                let error = chat.say(&"w9 ".repeat(64)).unwrap_err().to_string();
                assert!(error.contains("no room in the model's context of 64"), "{error}");
            }
            let mut fresh = model.chat().options(options.clone());
            fresh.messages = chat.messages.clone();
            assert_eq!(chat.say(text).unwrap(), fresh.say(text).unwrap());
            assert_eq!(chat.messages.len(), 3 + 2 * turn);
        }
    });
}

#[test]
fn a_chat_gives_its_variables_to_the_template() {
    on_interpreter(|| {
        let folder = folder(&cases("language")[0]);
        let template = "{{ messages[0].content }} {% if enable_thinking is false %}w30 w20 w21{% endif %}";
        std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
        let model = LanguageModel::load(folder.path()).unwrap();
        let messages = [Message::new("user", "w9")];
        let variables = [("enable_thinking", false.into())];
        assert_eq!(model.tokenizer().encode_chat(&messages).unwrap(), [9]);
        assert_eq!(model.tokenizer().encode_chat_with(&messages, &variables).unwrap(), [9, 30, 20, 21]);

        let chat = || model.chat().options(model.generation().min_new_tokens(5).max_new_tokens(5));
        let answer =
            chat().variable("enable_thinking", true).variable("enable_thinking", false).say("w9").unwrap();
        assert_eq!(answer, chat().say("w9 w30 w20 w21").unwrap());
        assert_ne!(answer, chat().say("w9").unwrap());
    });
}

#[test]
fn the_settings_and_stop_tokens_are_those_of_the_generation_config() {
    on_interpreter(|| {
        let case = &cases("language")[0];
        let folder = folder(case);
        let first: Vec<u32> = serde_json::from_value(case["greedy"][0].clone()).unwrap();
        write(&folder, "generation_config.json", &json!({ "eos_token_id": [39, first[1]] }));
        let model = LanguageModel::load(folder.path()).unwrap();
        let expected = first.split(|&token| token == 39 || token == first[1]).next().unwrap();
        assert_eq!(
            model.generate_tokens(&[vec![9, 12, 30, 5, 21]], &model.generation()).unwrap()[0],
            expected
        );
    });
}

#[test]
fn adapters_train_alone_on_quantized_weights_and_are_saved_inside_them() {
    on_xla(|_| {
        let mut model = load(0);
        model.store_as(Storage::Quantized(Quantization::Q5_0)).unwrap();
        model.add_adapters(4);
        assert_learns(&mut model, |model| model.loss(&tokens()));
        let trained = Trainable(&mut model).named_tensors();
        assert_eq!((trained[0].0.as_str(), trained.len()), ("layers.0.q_proj.lora.down.weight", 16));
        assert_eq!(model.named_tensors()[2].1.quantization(), Some(Quantization::Q5_0));
        let saved = tempfile::tempdir().unwrap();
        model.save(saved.path()).unwrap();
        assert_close(
            &LanguageModel::load(saved.path()).unwrap().loss(&tokens()),
            &values(&model.loss(&tokens())),
            1e-4,
        );
    });
}

#[test]
fn a_whole_model_trains() {
    on_interpreter(|| assert_learns(&mut load(4), |model| model.loss(&tokens())));
}

#[test]
fn a_folder_that_does_not_fit_is_refused_with_its_cause() {
    let changes = [
        ("model_type", json!("gemma"), "gemma"),
        ("rope_scaling", json!({ "type": "yarn" }), "yarn"),
        ("hidden_act", json!("gelu"), "hidden_act"),
        ("num_attention_heads", json!(0), "num_attention_heads"),
        ("num_key_value_heads", json!(4), "k_proj.weight (f32[16, 32] in the file"),
        ("num_hidden_layers", json!(3), "missing: model.layers.2"),
        ("num_hidden_layers", json!(1u64 << 40), "from 1 to 1024"),
        ("vocab_size", json!(null), "no vocab_size"),
    ];
    on_interpreter(|| {
        for (key, value, cause) in changes {
            let mut case = cases("language").remove(0);
            case["config"][key] = value;
            let folder = folder(&case);
            let message = LanguageModel::load(folder.path()).unwrap_err().to_string();
            assert!(
                message.contains(cause) && message.contains(&*folder.path().to_string_lossy()),
                "{message}"
            );
        }
        let model = load(0);
        for (prompt, cause) in [(vec![], "empty"), (vec![40], "the token 40")] {
            assert!(
                model
                    .generate_tokens(&[prompt], &model.generation())
                    .unwrap_err()
                    .to_string()
                    .contains(cause)
            );
        }
    });
}

#[test]
fn damaged_weights_give_an_error_and_no_text() {
    on_interpreter(|| {
        let mut model = load(0);
        model.visit_mut(&mut Default::default(), &mut |_, tensor| *tensor = &*tensor * f64::NAN);
        for (_, options) in generations(&model) {
            assert!(matches!(model.generate(&["w9"], &options), Err(markstep::Error::Data(_))));
        }
    });
}

#[test]
fn a_setting_that_markstep_lacks_is_named_and_no_other_models_files_are_saved_among() {
    on_interpreter(|| {
        let folder = folder(&cases("language")[0]);
        write(
            &folder,
            "generation_config.json",
            &json!({ "min_p": 0.1, "typical_p": 1.0, "max_new_tokens": 1 }),
        );
        let model = LanguageModel::load(folder.path()).unwrap();
        assert!(
            model
                .generate(&["w9"], &model.generation())
                .unwrap_err()
                .to_string()
                .contains("asks for min_p, which")
        );
        model.generate(&["w9"], &model.generation().ignore_unsupported()).unwrap();

        model.save(folder.path()).unwrap();
        assert!(
            load(1)
                .save(folder.path())
                .unwrap_err()
                .to_string()
                .contains("the generation_config.json of another model")
        );
    });
}
