//! Models of pictures and of speech, and the files that they read.

use markstep::models::{Audio, Image, ImageClassifier, Whisper};

use super::*;

fn pictures() -> Tensor {
    Tensor::from_slice(&formula(0, 2 * 3 * 16 * 16), [2, 3, 16, 16])
}

#[test]
fn each_classifier_of_pictures_gives_the_logits_that_transformers_does_saves_as_it_came_and_learns() {
    on_interpreter(|| {
        for case in cases("vision") {
            let folder = folder(&case);
            let mut model = ImageClassifier::load(folder.path()).unwrap();
            assert_matches(&model.forward(&pictures()), &case["logits"]);
            assert_saved_whole(&case, |folder| model.save(folder));

            let mut model = ImageClassifier::load_with_labels(folder.path(), &["a", "b", "c", "d"]).unwrap();
            model.set_training(true);
            assert_learns(&mut model, |model| {
                cross_entropy(&model.forward(&pictures()), &Tensor::new([3, 0]))
            });
            let classes = model.classify(&Image::from_rgb(1, 1, vec![0; 3])).unwrap();
            assert!(classes.len() == 4 && classes.is_sorted_by(|a, b| a.probability >= b.probability));
        }
    });
}

#[test]
fn a_picture_is_cropped_to_its_middle_for_a_resnet_and_squeezed_for_a_vit() {
    on_interpreter(|| {
        // Red in its middle third, and blue on either side.
        let pixels =
            (0..20 * 60).flat_map(|at| if (20..40).contains(&(at % 60)) { [255, 0, 0] } else { [0, 0, 255] });
        let image = Image::from_rgb(60, 20, pixels.collect());
        let corner = |case: &Value| {
            ImageClassifier::load(folder(case).path()).unwrap().prepare(std::slice::from_ref(&image)).i((
                0,
                ..,
                0,
                0,
            ))
        };
        assert_close(&corner(&cases("vision")[0]), &[-2.0, -2.0, 2.0], 1e-6);
        assert_close(&corner(&cases("vision")[1]), &[2.0, -2.0, -2.0], 1e-6);
        assert!(Image::open(file!()).unwrap_err().to_string().contains("media.rs"));
    });
}

#[test]
fn whisper_gives_the_features_and_the_logits_that_transformers_does_saves_as_it_came_and_learns_a_text() {
    on_xla(|_| {
        let case = &cases("speech")[0];
        let mut model = Whisper::load(folder(case).path()).unwrap();
        let audio = Audio::from_samples(formula(0, 2500), 16_000);
        let features = model.features(std::slice::from_ref(&audio)).unwrap();
        assert_matches(&features.step_by(2, 6), &case["features"]);
        assert_matches(&model.forward(&features, &Tensor::new([[9, 12, 30]])).i((0, -1)), &case["logits"]);
        assert_saved_whole(case, |folder| model.save(folder));

        let target = Tensor::new(model.target("w20 w31", "en").unwrap());
        let mut optimizer = AdamW::new(1e-2);
        for _ in 0..60 {
            train(&mut model, &mut optimizer, |model| {
                cross_entropy(&model.forward(&features, &target.i(..4).unsqueeze(0)).i(0), &target.i(1..))
            });
        }
        assert_eq!(model.transcribe(&audio).unwrap(), "w20 w31");
        assert_eq!(
            model.transcribe_with(&audio, Some("en"), &model.generation().beams(2)).unwrap(),
            "w20 w31"
        );
        assert!(
            model
                .transcribe_with(&audio, Some("fr"), &model.generation())
                .unwrap_err()
                .to_string()
                .contains("\"fr\"")
        );

        let long = Audio::from_samples(formula(0, 8000), 16_000);
        assert_eq!(model.transcribe(&long).unwrap().matches("w20").count(), 3);
        assert!(model.features(&[long]).unwrap_err().to_string().contains("at most 0.2 s"));
        assert_eq!(model.transcribe(&Audio::from_samples(Vec::new(), 44_100)).unwrap(), "");
    });
}

#[test]
fn a_wav_file_of_any_layout_gives_the_same_sound() {
    let tone = |seconds: f64| 0.5 * (std::f64::consts::TAU * 50.0 * seconds).sin();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tone.wav");
    for (rate, channels, bits) in [(16_000u32, 1u16, 16u16), (44_100, 2, 24), (8_000, 1, 32)] {
        let mut data = Vec::new();
        for frame in 0..rate / 10 {
            let sample = tone(f64::from(frame) / f64::from(rate));
            let bytes = if bits == 32 {
                (sample as f32).to_le_bytes()
            } else {
                ((sample * 2f64.powi(31)) as i32).to_le_bytes()
            };
            data.extend(bytes[4 - usize::from(bits / 8)..].repeat(channels.into()));
        }
        let block = channels * bits / 8;
        let shorts = |pair: [u16; 2]| u32::from(pair[0]) | u32::from(pair[1]) << 16;
        let format = [
            16,
            shorts([if bits == 32 { 3 } else { 1 }, channels]),
            rate,
            rate * u32::from(block),
            shorts([block, bits]),
        ];
        let len = data.len() as u32;
        let header = [
            &b"RIFF"[..],
            &(36 + len).to_le_bytes(),
            b"WAVEfmt ",
            format.map(u32::to_le_bytes).as_flattened(),
            b"data",
            &len.to_le_bytes(),
        ]
        .concat();
        std::fs::write(&path, [&header[..], &data].concat()).unwrap();

        let audio = Audio::open(&path).unwrap();
        assert_eq!(audio.samples().len(), 1600);
        for (at, &sample) in audio.samples().iter().enumerate().take(1300).skip(300) {
            // That allows a shift of two samples.
            assert!(
                (f64::from(sample) - tone(at as f64 / 16_000.0)).abs() < 0.02,
                "{rate} Hz: {sample} at {at}"
            );
        }
        std::fs::write(&path, [&header[..], &data[..100]].concat()).unwrap();
        assert!(
            Audio::open(&path).unwrap_err().to_string().contains("tone.wav: cannot read it as a WAV file")
        );
    }
}

#[test]
fn whisper_is_told_the_language_and_the_task_that_it_was_published_for() {
    on_interpreter(|| {
        let folder = folder(&cases("speech")[0]);
        let names = ["endoftext", "startoftranscript", "en", "hi", "translate", "transcribe", "notimestamps"];
        let vocabulary: Value = names.iter().map(|name| format!("<|{name}|>")).zip(0..).collect();
        write(
            &folder,
            "tokenizer.json",
            &json!({ "model": { "type": "WordLevel", "vocab": vocabulary, "unk_token": "" } }),
        );
        let load = |mut settings: Value| {
            settings["is_multilingual"] = json!(true);
            write(&folder, "generation_config.json", &settings);
            Whisper::load(folder.path()).unwrap()
        };
        assert_eq!(load(json!({})).target("", "hi").unwrap(), [1, 3, 5, 6, 0]);
        for settings in [json!({ "task": "translate" }), json!({ "forced_decoder_ids": [[1, null], [2, 4]] })]
        {
            assert_eq!(load(settings).target("", "en").unwrap(), [1, 2, 4, 6, 0]);
        }
        let silence = Audio::from_samples(vec![0.0; 10], 16_000);
        let error = load(json!({ "language": "french" })).transcribe(&silence).unwrap_err().to_string();
        assert!(error.contains("\"french\"") && error.ends_with("codes: en, hi"), "{error}");
        let hindi = load(json!({ "language": "Hindi" }));
        hindi.transcribe(&silence).unwrap();
        assert_eq!(hindi.target("", "hindi").unwrap(), hindi.target("", "hi").unwrap());
        load(json!({ "language": "<|hi|>" })).transcribe(&silence).unwrap();
        load(json!({})).transcribe(&silence).unwrap();
    });
}
