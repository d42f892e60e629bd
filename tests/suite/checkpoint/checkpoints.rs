//! Saving, resuming, and files as they are really published.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use markstep::checkpoint::{self, Weights};
use markstep::optim::{Optimizer, Rule};
use markstep::prelude::*;

use crate::helpers::*;

type Model = (Linear, BatchNorm);

fn fresh(seed: u64) -> (Model, AdamW) {
    markstep::seed(seed);
    ((Linear::new(3, 2), BatchNorm::new(2)), AdamW::new(Schedule::cosine(0.1, 0.0, 10)))
}

fn run(model: &mut Model, optimizer: &mut AdamW, steps: usize) -> Vec<f64> {
    let loss = |(linear, norm): &mut Model| {
        (norm.forward(&linear.forward(&wave(0.0, &[8, 3]))).dropout(0.3) - 1.0).square().mean(..)
    };
    (0..steps).map(|_| train(model, optimizer, loss)).collect()
}

fn contents(model: &impl Module) -> Vec<(String, Vec<f64>)> {
    model.named_tensors().into_iter().map(|(name, tensor)| (name, values(&tensor))).collect()
}

/// A safetensors file, written by hand so that it can be as odd as published ones.
fn write_raw(path: &Path, header: &str, data: &[u8]) {
    fs::write(path, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()).unwrap();
}

fn failure(result: markstep::Result<impl Sized>) -> String {
    result.err().expect("it should have failed").to_string()
}

#[test]
fn a_resumed_run_continues_bit_for_bit() {
    on_xla(|_| {
        let folder = tempfile::tempdir().unwrap();
        let (path, (mut model, mut optimizer)) = (folder.path().join("new/run.safetensors"), fresh(1));
        run(&mut model, &mut optimizer, 3);
        checkpoint::save_training(&path, &model, &optimizer).unwrap();
        let losses = run(&mut model, &mut optimizer, 3);
        let (mut resumed, mut optimizer) = fresh(2);
        checkpoint::resume(&path, &mut resumed, &mut optimizer).unwrap();
        assert_eq!(markstep::assert_no_recompile(|| run(&mut resumed, &mut optimizer, 3)), losses);
        assert_eq!(contents(&resumed), contents(&model));
        checkpoint::load(&path, &mut resumed).unwrap();
        assert!(failure(checkpoint::resume(&path, &mut model, &mut Sgd::new(0.1))).contains("another kind"));
        assert!(
            failure(checkpoint::resume(&path, &mut model, &mut Sgd::new(0.1).momentum(0.9)))
                .contains("momentum_buffer")
        );
    });
}

/// A step on the sum of the squares of every tensor.
fn shrink(part: &mut impl Module, optimizer: &mut Optimizer<impl Rule>) {
    let loss = |part: &mut _| Module::named_tensors(part).iter().map(|(_, it)| it.square().sum(..)).sum();
    let (_, grads) = value_and_grad(part, loss);
    optimizer.step(part, grads);
    mark_step().unwrap();
}

/// Saves, and requires that `go_on` gives the same bits after a resume into zeros and `fresh` as without.
#[track_caller]
fn assert_resumes<M: Module + Clone, R: Rule>(
    mut model: M,
    [mut optimizer, mut fresh]: [Optimizer<R>; 2],
    go_on: impl Fn(&mut M, &mut Optimizer<R>),
) {
    let file = tempfile::NamedTempFile::new().unwrap();
    checkpoint::save_training(file.path(), &model, &optimizer).unwrap();
    let mut resumed = model.clone();
    resumed.visit_mut(&mut Default::default(), &mut |_, tensor| *tensor = tensor.zeros_like());
    checkpoint::resume(file.path(), &mut resumed, &mut fresh).unwrap();
    for _ in 0..2 {
        go_on(&mut model, &mut optimizer);
        go_on(&mut resumed, &mut fresh);
    }
    assert_eq!((contents(&resumed), fresh.steps()), (contents(&model), optimizer.steps()));
}

#[test]
fn a_run_that_steps_a_part_of_its_model_resumes() {
    module! {
        // The head's state is called `weight` too, and has another shape.
        #[derive(Clone)]
        struct Net { weight: Tensor, head: Linear }
    }
    on_interpreter(|| {
        let (mut model, mut optimizer) =
            (Net { weight: wave(0.0, &[5]), head: Linear::new(3, 2) }, Adam::new(0.1));
        shrink(&mut model.head, &mut optimizer);
        assert_resumes(model, [optimizer, Adam::new(0.1)], |model, optimizer| {
            shrink(&mut model.head, optimizer)
        });
    });
}

#[test]
fn a_run_resumes_after_its_members_change() {
    let changes: [fn(&mut Vec<Linear>); 4] = [
        |members| drop(members.pop()),
        |members| drop(members.remove(0)),
        |members| members[2] = Linear::new(4, 4),
        |members| members.push(Linear::new(1, 1)),
    ];
    on_interpreter(|| {
        for change in changes {
            let (mut members, mut optimizer) = (mlp(&[2, 2, 2, 2]), AdamW::new(0.1));
            shrink(&mut members, &mut optimizer);
            change(&mut members);
            assert_resumes(members, [optimizer, AdamW::new(0.1)], |members, optimizer| {
                let mut first = members[..2].to_vec();
                shrink(&mut first, optimizer);
                members.splice(..2, first);
            });
        }
    });
}

#[test]
fn a_run_resumes_after_its_dtype_or_its_momentum_changes() {
    on_interpreter(|| {
        for (before, after) in [(DType::F32, DType::F64), (DType::F64, DType::F32), (DType::F64, DType::BF16)]
        {
            let (mut model, mut optimizer) = (Linear::new(3, 2), Adam::new(0.1));
            model.cast_floats(before);
            shrink(&mut model, &mut optimizer);
            model.cast_floats(after);
            assert_resumes(model, [optimizer, Adam::new(0.1)], shrink);
        }
        for (before, after) in [(0.0, 0.9), (0.9, 0.0)] {
            let (mut model, mut optimizer) = (Linear::new(3, 2), Sgd::new(0.1).momentum(before));
            shrink(&mut model, &mut optimizer);
            assert_resumes(model, [optimizer, Sgd::new(0.1)].map(|it| it.momentum(after)), shrink);
        }
    });
}

#[test]
fn a_checkpoint_may_be_named_like_an_index() {
    on_interpreter(|| {
        let folder = tempfile::tempdir().unwrap();
        let (path, mut loaded) = (folder.path().join("run.json"), Tensor::new(0));
        checkpoint::save_training(&path, &Tensor::new(7), &Sgd::new(0.1)).unwrap();
        checkpoint::resume(&path, &mut loaded, &mut Sgd::new(0.1)).unwrap();
        assert_eq!(values(&loaded), [7.0]);
    });
}

/// The file holds `fresh(1)` after three steps of `run`. It must never be regenerated.
#[test]
fn a_checkpoint_of_format_1_resumes() {
    on_xla(|_| {
        let (mut model, mut optimizer) = fresh(1);
        run(&mut model, &mut optimizer, 3);
        let stored = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/format_1.safetensors");
        let losses = run(&mut model, &mut optimizer, 3);
        let (mut resumed, mut optimizer) = fresh(2);
        checkpoint::resume(stored, &mut resumed, &mut optimizer).unwrap();
        assert_eq!(optimizer.steps(), 3);
        assert_close(&Tensor::new(run(&mut resumed, &mut optimizer, 3)), &losses, 1e-4);
    });
}

/// One scalar, under a name that makes the header `header_len` bytes long.
fn with_header_of(header_len: usize, path: &Path) -> BTreeMap<String, Tensor> {
    let named = |len: usize| BTreeMap::from([("n".repeat(len), Tensor::new(3f32))]);
    let stored_len = || u64::from_le_bytes(*fs::read(path).unwrap().first_chunk().unwrap()) as usize;
    checkpoint::save(path, &named(8)).unwrap();
    let model = named(8 + header_len - stored_len());
    checkpoint::save(path, &model).unwrap();
    assert_eq!(stored_len(), header_len);
    model
}

#[test]
fn a_model_whose_names_outgrow_the_header_of_safetensors_loads_again() {
    let file = tempfile::NamedTempFile::new().unwrap();
    on_interpreter(|| {
        // It is past 100 MB, and also spells the signature of a zip archive.
        let mut model = with_header_of(u32::from_le_bytes(*b"PK\x05\x06") as usize, file.path());
        model.values_mut().for_each(|tensor| *tensor = Tensor::new(0f32));
        checkpoint::load(file.path(), &mut model).unwrap();
        assert_eq!(Vec::from_iter(model.values().map(value)), [3.0]);

        with_header_of(1000, file.path());
        assert_eq!(safetensors::SafeTensors::deserialize(&fs::read(&file).unwrap()).unwrap().len(), 1);
    });
}

#[test]
fn a_file_past_a_limit_is_refused_before_it_is_read() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, [&200_000_000u64.to_le_bytes()[..], b"{\"weight\":"].concat()).unwrap();
    file.as_file().set_len(200_000_008).unwrap();
    assert!(failure(Weights::open(&file)).contains("past the limit of 100000000 bytes"));

    // Each tensor would fit. The file is sparse, so it takes no room.
    let tensor = |number: u64| {
        let offsets = [number << 30, (number + 1) << 30];
        (
            number.to_string(),
            serde_json::json!({ "dtype": "U8", "shape": [1 << 30], "data_offsets": offsets }),
        )
    };
    let header = serde_json::Value::from_iter((0..8192).map(tensor)).to_string();
    write_raw(file.path(), &header, &[]);
    file.as_file().set_len(8 + header.len() as u64 + (8192 << 30)).unwrap();
    assert!(failure(Weights::open(&file)).contains("this machine has"));
}

#[test]
fn every_dtype_round_trips() {
    on_interpreter(|| {
        let file = tempfile::NamedTempFile::new().unwrap();
        let tensors = markstep::internals::DTYPES.map(|dtype| Tensor::new([[1f32, 0.0, 100.0]]).cast(dtype));
        checkpoint::save(file.path(), &tensors).unwrap();
        let mut loaded = tensors.each_ref().map(Tensor::zeros_like);
        checkpoint::load(file.path(), &mut loaded).unwrap();
        assert_eq!(contents(&loaded), contents(&tensors));
    });
}

#[test]
fn published_files_load_as_they_are() {
    on_interpreter(|| {
        let folder = tempfile::tempdir().unwrap();
        // Misaligned, without metadata, in shards: a bf16 weight stored [in, out], a rank-0 counter and a mask.
        let weight = [1.0, 2.0].map(|value| markstep::bf16::from_f32(value).to_le_bytes()).concat();
        write_raw(
            &folder.path().join("a"),
            r#"{"net.0.weight":{"dtype":"BF16","shape":[2,1],"data_offsets":[0,4]}} "#,
            &weight,
        );
        let header = r#"{"mask":{"dtype":"BOOL","shape":[1],"data_offsets":[0,1]},"net.2":{"dtype":"I64","shape":[],"data_offsets":[1,9]}}"#;
        write_raw(&folder.path().join("b"), header, &[1, 7, 0, 0, 0, 0, 0, 0, 0]);
        fs::write(
            folder.path().join("model.safetensors.index.json"),
            r#"{"weight_map":{"net.0.weight":"a","net.2":"b","mask":"b"}}"#,
        )
        .unwrap();

        let mut model = (Linear::new(2, 1).without_bias(), Embedding::new(1, 2), Tensor::new(0i64));
        let weights =
            Weights::open(folder.path()).unwrap().rename(|name| name.strip_prefix("net.").map(String::from));
        weights.map(|_, tensor| tensor.t()).tie("1.weight", "0.weight").load_into(&mut model).unwrap();
        assert_eq!(
            contents(&model).into_iter().flat_map(|(_, values)| values).collect::<Vec<_>>(),
            [1.0, 2.0, 1.0, 2.0, 7.0]
        );
        assert_eq!(model.0.weight.dtype(), DType::F32);

        fs::remove_file(folder.path().join("b")).unwrap();
        assert!(failure(Weights::open(folder.path())).contains("b: cannot read it"));
    });
}

#[test]
fn an_index_may_have_a_byte_order_mark_and_relative_paths() {
    on_interpreter(|| {
        let folder = tempfile::tempdir().unwrap();
        let index = folder.path().join("model.safetensors.index.json");
        checkpoint::save(folder.path().join("a"), &[Tensor::new(1), Tensor::new(2)]).unwrap();
        checkpoint::save(folder.path().join("more/b"), &(0, 0, Tensor::new(3))).unwrap();
        let text = r#"{"weight_map":{"0":"./a","1":"a","2":".\\more/b"}}"#;
        let marked = format!("\u{feff}{text}");
        for bytes in [
            text.into(),
            marked.clone().into(),
            Vec::from_iter(marked.encode_utf16().flat_map(u16::to_le_bytes)),
        ] {
            fs::write(&index, bytes).unwrap();
            let mut model = [0; 3].map(Tensor::new);
            checkpoint::load(folder.path(), &mut model).unwrap();
            assert_eq!(model.each_ref().map(value), [1.0, 2.0, 3.0]);
        }
        fs::write(&index, b"{\"weight_map\": {\"0\": \"caf\xe9\"}}").unwrap();
        assert!(failure(Weights::open(&index)).contains("not UTF-8"));
        fs::File::create(&index).unwrap().set_len(1 << 30).unwrap();
        assert!(failure(Weights::open(&index)).contains("past the limit"));
        for shard in ["../a", "more/../../a", "..\\a", folder.path().join("a").to_str().unwrap(), ".", ""] {
            fs::write(&index, serde_json::json!({"weight_map": {"0": shard}}).to_string()).unwrap();
            assert!(failure(Weights::open(&index)).contains("not a file in the index's folder"), "{shard}");
        }
    });
}

#[test]
fn a_tensor_that_markstep_cannot_hold_matters_only_if_it_is_asked_for() {
    on_interpreter(|| {
        let file = tempfile::NamedTempFile::new().unwrap();
        let header = r#"{"f8":{"dtype":"F8_E4M3","shape":[3],"data_offsets":[0,3]},
            "0":{"dtype":"U8","shape":[],"data_offsets":[3,4]},
            "u16":{"dtype":"U16","shape":[],"data_offsets":[4,6]},
            "deep":{"dtype":"U8","shape":[1,1,1,1,1,1,1,1,1,1,1,1,1],"data_offsets":[6,7]},
            "1":{"dtype":"U8","shape":[],"data_offsets":[7,8]}}"#;
        write_raw(file.path(), header, &[0, 1, 2, 3, 4, 5, 6, 7]);
        let weights = Weights::open(file.path()).unwrap();
        assert_eq!(
            Vec::from_iter(weights.iter().map(|(name, it)| (name, value(it)))),
            [("0", 3.0), ("1", 7.0)]
        );
        let dropped = weights.clone().rename(|name| (name.len() == 1).then(|| name.into()));
        for others in [weights.clone().allow_extra(), dropped] {
            let mut model = [0u8; 2].map(Tensor::new);
            others.map(|_, tensor| tensor + 1).load_into(&mut model).unwrap();
            assert_eq!(model.each_ref().map(value), [4.0, 8.0]);
        }
        assert!(
            failure(weights.clone().load_into(&mut [0u8; 2].map(Tensor::new)))
                .contains("extra: deep, f8, u16")
        );
        let asked = weights.tie("2", "f8").allow_missing().allow_extra();
        assert!(
            failure(asked.load_into(&mut [0u8; 3].map(Tensor::new)))
                .contains("2 (dtype F8_E4M3 is not supported)")
        );
    });
}

#[test]
fn mismatches_are_listed_by_name_before_anything_changes() {
    on_interpreter(|| {
        let file = tempfile::NamedTempFile::new().unwrap();
        checkpoint::save(file.path(), &(Linear::new(3, 2), Linear::new(2, 2))).unwrap();
        let mut model = (Linear::new(4, 2), Linear::new(2, 2).without_bias(), Tensor::zeros(1));
        let before = contents(&model);
        let message = failure(checkpoint::load(file.path(), &mut model));
        for part in
            ["missing: 2", "extra: 1.bias", "0.weight (f32[2, 3] in the file, f32[2, 4] in the model)"]
        {
            assert!(message.contains(part), "{message}");
        }
        let open = || Weights::open(file.path()).unwrap().allow_missing().allow_extra();
        assert!(failure(open().rename(|_| Some("2".into())).load_into(&mut model)).contains("named twice"));
        assert_eq!(contents(&model), before);
        open().rename(|name| name.starts_with('1').then(|| name.into())).load_into(&mut model).unwrap();
        assert_ne!(contents(&model), before);
        checkpoint::save(file.path(), &Tensor::new(300i64)).unwrap();
        assert!(failure(checkpoint::load(file.path(), &mut Tensor::new(0u8))).contains("i64[] in the file"));
    });
}

#[test]
fn a_bad_file_is_refused_with_its_cause() {
    let file = tempfile::NamedTempFile::new().unwrap();
    checkpoint::save(file.path(), &Tensor::zeros(100)).unwrap();
    let whole = fs::read(file.path()).unwrap();
    assert!(
        failure(checkpoint::resume(file.path(), &mut Tensor::zeros(100), &mut Sgd::new(0.1)))
            .contains("no training state")
    );
    let cases: [(&[u8], &str); 7] = [
        (&whole[..whole.len() - 1], "truncated"),
        (&whole[..20], "truncated"),
        (b"", "empty"),
        (b"PK\x03\x04 archive/data.pkl", "PyTorch"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "web page"),
        (b"some other kind of file", "not a valid safetensors"),
    ];
    for (bytes, cause) in cases {
        fs::write(file.path(), bytes).unwrap();
        let message = failure(Weights::open(file.path()));
        assert!(message.contains(cause) && message.contains(file.path().to_str().unwrap()), "{message}");
    }
    write_raw(file.path(), r#"{"__metadata__":{"markstep_format":"2"}}"#, &[]);
    assert!(failure(Weights::open(file.path())).contains("upgrade markstep"));
    write_raw(file.path(), r#"{"":{"dtype":"U16","shape":[],"data_offsets":[0,2]}}"#, &[0, 0]);
    assert!(
        failure(checkpoint::load(file.path(), &mut Tensor::new(0))).contains("dtype U16 is not supported")
    );
    write_raw(
        file.path(),
        r#"{"":{"dtype":"U8","shape":[1099511627776],"data_offsets":[0,1099511627776]}}"#,
        &[0],
    );
    assert!(failure(Weights::open(file.path())).contains("truncated"));
    write_raw(file.path(), r#"{"":{"dtype":"F32","shape":[],"data_offsets":[0,2]}}"#, &[0, 0]);
    assert!(failure(Weights::open(file.path())).contains("not a valid safetensors"));
}

#[test]
#[ignore = "run and killed by the next test"]
fn saves_again_and_again() {
    if let Some(path) = std::env::var_os("CHECKPOINT") {
        (0..1_000).for_each(|round| checkpoint::save(&path, &Tensor::full(1 << 20, round)).unwrap());
    }
}

#[test]
fn a_kill_during_a_save_loses_nothing_and_the_next_save_cleans_up() {
    for delay in [0, 3, 7, 12] {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.safetensors");
        let mut saver = subprocess("checkpoint::checkpoints::saves_again_and_again")
            .env("CHECKPOINT", &path)
            .stdout(std::process::Stdio::null())
            .spawn()
            .unwrap();
        while !path.exists() && saver.try_wait().unwrap().is_none() {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        std::thread::sleep(std::time::Duration::from_millis(delay));
        saver.kill().unwrap();
        saver.wait().unwrap();
        let stored = Weights::open(&path).unwrap().get("").unwrap().to_vec::<i32>().unwrap();
        assert!(stored.len() == 1 << 20 && stored.iter().all(|&round| round == stored[0]));

        on_interpreter(|| checkpoint::save(&path, &Tensor::new(0))).unwrap();
        let holds_data = |entry: &fs::DirEntry| entry.metadata().unwrap().len() > 0;
        assert_eq!(fs::read_dir(&folder).unwrap().map(Result::unwrap).filter(holds_data).count(), 1);
    }
}

#[test]
fn a_save_goes_through_links_and_replaces_only_regular_files() {
    on_interpreter(|| {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        fs::create_dir(path("runs")).unwrap();
        symlink("runs/best", path("latest")).unwrap();
        symlink("../disk/model", path("runs/best")).unwrap();
        // The chain dangles at first.
        for round in [1, 2] {
            checkpoint::save(path("latest"), &Tensor::new(round)).unwrap();
            assert!(path("latest").is_symlink() && path("runs/best").is_symlink());
            assert_eq!(value(Weights::open(path("disk/model")).unwrap().get("").unwrap()), f64::from(round));
        }
        symlink("loop", path("loop")).unwrap();
        assert!(failure(checkpoint::save(path("loop"), &Tensor::new(1))).contains("symbolic links"));
        assert!(std::process::Command::new("mkfifo").arg(path("pipe")).status().unwrap().success());
        for name in ["pipe", "runs"] {
            assert!(failure(checkpoint::save(path(name), &Tensor::new(1))).contains("not a regular file"));
        }
        assert!(path("loop").is_symlink() && path("pipe").metadata().unwrap().file_type().is_fifo());
    });
}

#[test]
#[ignore = "run by the next test, since a process has one umask"]
fn saves_under_each_umask() {
    let folder = tempfile::tempdir().unwrap();
    let saved_mode = |path: &Path| {
        on_interpreter(|| checkpoint::save(path, &Tensor::new(1))).unwrap();
        path.metadata().unwrap().permissions().mode() & 0o777
    };
    for (umask, mode) in [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)] {
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(umask));
        let path = folder.path().join(umask.to_string());
        assert_eq!(saved_mode(&path), mode);
        for kept in [0o600, 0o660, 0o444] {
            fs::set_permissions(&path, PermissionsExt::from_mode(kept)).unwrap();
            assert_eq!(saved_mode(&path), kept);
        }
    }
}

#[test]
fn a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode() {
    assert_eq!(
        outcome(&mut subprocess("checkpoint::checkpoints::saves_under_each_umask")),
        (true, String::new())
    );
}

/// Opens a file again and again while `overwrite` turns it from one model into another, and gives the errors.
fn errors_while(overwrite: impl Fn(&Path, &[u8]) + Sync) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    let (path, is_over) = (folder.path().join("model"), AtomicBool::new(false));
    let versions = [1u8, 2].map(|version| {
        checkpoint::save(&path, &vec![Tensor::new(vec![version; 1 << 18]); 16]).unwrap();
        fs::read(&path).unwrap()
    });
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for version in versions.iter().cycle().take(60) {
                overwrite(&path, version);
                std::thread::sleep(std::time::Duration::from_millis(2));
            }
            is_over.store(true, Ordering::Relaxed);
        });
        let mut errors = Vec::new();
        while !is_over.load(Ordering::Relaxed) {
            match Weights::open(&path) {
                Ok(weights) => {
                    let rows: Vec<Vec<u8>> = weights.iter().map(|(_, it)| it.to_vec().unwrap()).collect();
                    let whole = vec![rows[0][0]; 1 << 18];
                    assert!(
                        rows.len() == 16 && rows.iter().all(|row| *row == whole),
                        "the weights are mixed"
                    );
                }
                Err(error) => errors.push(error.to_string()),
            }
        }
        errors
    })
}

#[test]
#[ignore = "run by the next test, since a signal would end every test"]
fn opens_while_files_are_overwritten() {
    on_interpreter(|| {
        // As `cp` does, and then as `cp -p` does of files that have the same time.
        for time in [None, Some(std::time::UNIX_EPOCH)] {
            let errors = errors_while(|path, bytes| {
                let mut file = fs::File::create(path).unwrap();
                file.write_all(bytes).unwrap();
                time.into_iter().for_each(|time| file.set_modified(time).unwrap());
            });
            let is_clear = |error: &String| {
                ["changed while", "truncated", "empty"].iter().any(|cause| error.contains(cause))
            };
            assert!(errors.iter().all(is_clear), "{errors:?}");
        }
        let renaming = |path: &Path, bytes: &[u8]| {
            let new = path.with_extension("new");
            fs::write(&new, bytes).and_then(|()| fs::rename(&new, path)).unwrap();
        };
        assert_eq!(errors_while(renaming), [""; 0]);
    });
}

#[test]
fn a_file_that_changes_while_it_is_read_is_whole_or_an_error() {
    assert_eq!(
        outcome(&mut subprocess("checkpoint::checkpoints::opens_while_files_are_overwritten")),
        (true, String::new())
    );
}
