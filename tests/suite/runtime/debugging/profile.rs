//! Which lines a profile and an error name. `cargo bench --bench workloads -- NAME --profile` checks the times.

use markstep::internals::recorded_step;
use markstep::parallel::Mesh;
use markstep::{Profile, profile};

use super::*;
use crate::workloads::models;

fn slowest_line(profile: &Profile) -> String {
    format!("{}:{}", profile.lines[0].file, profile.lines[0].line)
}

/// One of its lines has thousands of times the arithmetic of the others.
fn lopsided(model: &Mlp, x: &Tensor) -> Tensor {
    let narrow = model[0].forward(x).tanh();
    let wide = marked(model[1].forward(&narrow));
    wide.i((.., ..4)).tanh().mean(..) + wide.mean(..)
}

#[test]
fn it_names_the_line_with_the_work_and_changes_no_result() {
    let run = |is_profiled: bool| {
        markstep::seed(0);
        let mut model = mlp(&[1, 1024, 1024]);
        let mut optimizer = AdamW::new(1e-3);
        let x = wave(0.0, &[1024, 1]);
        let mut step = || train(&mut model, &mut optimizer, |model| lopsided(model, &x));
        let mut losses = vec![step()];
        if is_profiled {
            let (loss, profile) = profile(&mut step).unwrap();
            losses.push(loss);
            assert_eq!(slowest_line(&profile), marked_line(), "{profile}");
            assert!(!profile.lines[0].forward.is_zero() && !profile.lines[0].backward.is_zero());
            assert!(profile.peak_bytes() >= 4 * (4 << 20), "{profile}");
        } else {
            losses.push(step());
        }
        losses.push(step());
        losses
    };
    on_xla(|_| assert_eq!(run(true), run(false)));
}

#[test]
fn it_sees_into_loops_and_sharded_steps() {
    on_devices(|_| {
        let model = mlp(&[1, 512, 512]);
        let xs = wave(0.0, &[4, 512, 1]);
        let looped = || scan(&Tensor::new(0f32), &xs, |sum, x| (lopsided(&model, &(x + &sum)), ())).0;
        let (_, in_a_loop) = profile(looped).unwrap();
        assert_eq!(slowest_line(&in_a_loop), marked_line(), "{in_a_loop}");

        let mesh = Mesh::new([("data", 2)]).unwrap();
        let (_, sharded) = profile(|| lopsided(&model, &xs.i(0).shard(&mesh, &["data"]))).unwrap();
        assert_eq!(slowest_line(&sharded), marked_line(), "{sharded}");
    });
}

#[test]
fn the_peak_names_the_line_of_the_largest_tensor() {
    on_xla(|_| {
        let x = wave(0.0, &[512, 4]);
        let (_, profile) = profile(|| {
            let pairs = marked(x.matmul(&x.t()));
            pairs.softmax(-1).i((.., 7)).tanh().sum(..)
        })
        .unwrap();
        let largest = &profile.tensors_at_peak[0];
        assert_eq!(format!("{}:{}", largest.file, largest.line), marked_line(), "{profile}");
        assert_eq!((&largest.shape[..], largest.bytes), (&[512, 512][..], 1 << 20));
    });
}

#[test]
fn running_out_of_memory_names_the_largest_tensors() {
    on_xla(|_| {
        let x = Tensor::new(vec![1f32; 1 << 20]);
        let pairs = marked((x.unsqueeze(0) * x.unsqueeze(1)).cumsum(0));
        let total = pairs.cumsum(1).sum(..);
        drop(pairs);
        let Err(Error::OutOfMemory(message)) = total.item::<f32>() else { panic!("it has fitted") };
        assert!(message.contains("f32[1048576, 1048576]") && message.contains(&marked_line()), "{message}");
    });
}

#[test]
fn no_op_of_a_workload_is_charged_to_the_library() {
    on_interpreter(|| {
        let mut charged = std::collections::BTreeSet::new();
        for name in models::NAMES.into_iter().filter(|name| !["resnet50", "rec", "gnn"].contains(name)) {
            let _results = models::named(name, &|_| {}).unwrap().differentiate();
            for (_, node) in recorded_step().graph.iter() {
                let site = node.origin.expect("every op of a step has one").site;
                // Rust gives no caller to an activation that is passed as a function pointer.
                let is_the_users = !site.file().starts_with("src") || site.file().ends_with("activation.rs");
                if !is_the_users || site.file().contains("rustc") {
                    charged.insert(format!("{name}: {} at {site}", node.op.name()));
                }
            }
        }
        assert!(charged.is_empty(), "{charged:#?}");
    });
}

#[test]
fn hlo_has_the_lines_and_the_disk_cache_does_not_mind_them() {
    let folder = tempfile::tempdir().unwrap();
    let settings = |config: &mut markstep::Config| {
        config.dump_dir = Some(folder.path().join("dump"));
        config.cache_dir = Some(folder.path().join("cache"));
    };
    on_xla_with(settings, |_| value(&marked(Tensor::new(1f32).tanh())));
    let files = folder.path().join("dump").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let hlo = files
        .filter(|path| path.to_string_lossy().ends_with(".hlo.pb"))
        .flat_map(|path| std::fs::read(path).unwrap());
    let hlo = String::from_utf8_lossy(&Vec::from_iter(hlo)).into_owned();
    let name = marked_line().rsplit('/').next().unwrap().to_owned() + "/tanh";
    assert!(hlo.contains(&name) && hlo.contains(file!()));

    on_xla_with(settings, |runtime| {
        value(&Tensor::new(1f32).tanh());
        assert_eq!((runtime.metrics().compiles, runtime.metrics().disk_hits), (0, 1));
    });
}
