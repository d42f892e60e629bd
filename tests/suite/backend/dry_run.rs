//! Programs on a GPU that is only described. Those that need XLA's CUDA plugin are in `cuda`, which `.ci/run` runs.

mod cuda;

use markstep::internals::unoptimized_dry_run;
use markstep::optim::Lbfgs;
use markstep::parallel::{Mesh, spawn};
use markstep::prelude::*;
use markstep::{
    BackendKind, Config, Error, Gpu, MatmulPrecision, Runtime, StepCounts, checkpoint, scan, while_loop,
};

use crate::helpers::*;
use crate::support::properties::config;

const GIB: usize = 1 << 30;

fn dry_with<R>(change: impl FnOnce(&mut Config), test: impl FnOnce(&Runtime) -> R) -> R {
    let mut config = config(BackendKind::Pjrt);
    change(&mut config);
    let runtime = unoptimized_dry_run(config, Gpu::H100);
    runtime.enter(|| test(&runtime))
}

fn dry<R>(test: impl FnOnce(&Runtime) -> R) -> R {
    dry_with(|_| {}, test)
}

/// Ones, on the device.
fn array(shape: &[usize], dtype: DType) -> Tensor {
    let array = Tensor::zeros(shape).exp().cast(dtype);
    mark_step().unwrap();
    array
}

fn counts_of<R>(runtime: &Runtime, step: impl FnOnce() -> R) -> StepCounts {
    let _results = step();
    mark_step().unwrap();
    runtime.step_counts().pop().unwrap()
}

fn classify(model: &mut Mlp) -> Tensor {
    cross_entropy(&forward(model, &Tensor::ones([4, 4])), &Tensor::new([1i64, 2, 0, 1]))
}

#[test]
fn results_are_zeros_which_fail_no_check_and_each_new_step_is_reported_once() {
    dry(|runtime| {
        let mut model = mlp(&[4, 8, 3]);
        let mut optimizer = AdamW::new(1e-3);
        for _ in 0..5 {
            assert_eq!(train(&mut model, &mut optimizer, classify), 0.0);
        }
        let metrics = runtime.metrics();
        assert!(metrics.step_hits >= 4);
        assert_eq!(runtime.step_counts().len() as u64, metrics.step_misses);
    });
}

#[test]
fn a_line_search_over_zeros_ends() {
    within_a_minute(|| {
        dry(|_| {
            let mut x = Tensor::new([3f32, 4.0]);
            assert_eq!(Lbfgs::new(&x).strong_wolfe(true).step(&mut x, |x| x.square().sum(..)), Ok(0.0));
        })
    });
}

#[test]
fn arithmetic_is_counted_by_the_unit_that_does_it() {
    let flop = 2 * 16 * 32 * 48;
    for (dtype, precision, expected) in [
        (DType::BF16, MatmulPrecision::F32, [flop, 0, 0]),
        (DType::F32, MatmulPrecision::Tf32, [0, flop, 0]),
        (DType::F32, MatmulPrecision::F32, [0, 0, flop]),
        (DType::F64, MatmulPrecision::Tf32, [0, 0, flop]),
    ] {
        let product = |runtime: &Runtime| {
            let [a, b] = [[16, 32], [32, 48]].map(|shape| array(&shape, dtype));
            counts_of(runtime, || a.matmul(&b))
        };
        let counts = dry_with(|config| config.matmul_precision = precision, product);
        assert_eq!(
            [counts.half_flop, counts.tf32_flop, counts.f32_flop],
            expected,
            "{dtype} at {precision:?}"
        );
    }
}

#[test]
fn the_costliest_line_comes_first() {
    dry(|runtime| {
        let [small, large] = [64, 1024].map(|size| array(&[size, size], DType::F32));
        let first_line = line!();
        let counts = counts_of(runtime, || {
            let cheap = small.exp();
            let expensive = large.matmul(&large);
            (cheap, expensive)
        });
        let lines = Vec::from_iter(counts.lines.iter().map(|it| (it.file, it.line - first_line)));
        assert_eq!(lines, [(file!(), 3), (file!(), 2)]);
        assert!(
            counts.lines[0].share > 0.95
                && (counts.lines[0].share + counts.lines[1].share - 1.0).abs() < 1e-9
        );
        assert!(counts.to_string().contains(&format!("{}:{}", file!(), first_line + 3)), "{counts}");
    });
}

#[test]
fn a_line_is_charged_for_its_gradients() {
    dry(|runtime| {
        let mut x = array(&[1024, 1024], DType::F32);
        let (product, line) = (|x: &Tensor| x.matmul(x), line!());
        let counts = counts_of(runtime, || value_and_grad(&mut x, |x| product(x).tanh().sum(..)));
        assert!(counts.lines[0].line == line && counts.lines[0].share > 0.8, "{counts}");
    });
}

#[test]
fn a_model_far_larger_than_the_host_is_said_not_to_fit() {
    dry(|runtime| {
        // No host could allocate even one of the layers.
        let model = mlp(&[1 << 22; 4]);
        let counts = counts_of(runtime, || forward(&model, &Tensor::ones([1, 1 << 22])));
        assert_eq!(counts.peak_bytes >> 40, 3 * 64);
        assert!(
            !counts.fits() && counts.to_string().contains("DOES NOT FIT in the GPU's 84.8 GB"),
            "{counts}"
        );
    });
}

#[test]
fn steps_whose_inputs_are_stacked_or_padded_run() {
    dry(|runtime| {
        let mut members = Vec::from_iter((0..64).map(|_| mlp(&[4, 8, 3])));
        let mut optimizer = AdamW::new(1e-3);
        for _ in 0..3 {
            assert_eq!(train(&mut members, &mut optimizer, |all| all.iter_mut().map(classify).sum()), 0.0);
        }
        assert!(runtime.metrics().max_segment_inputs < members.len());
        for len in 17..32 {
            assert_eq!(values(&Tensor::new(vec![1f32; len]).exp()), vec![0.0; len]);
        }
        assert!(runtime.recompiles().iter().any(|step| step.padding.is_some()));
    });
}

#[test]
fn whether_a_step_fits_follows_the_memory_fraction() {
    let fill = |runtime: &Runtime| counts_of(runtime, || Tensor::zeros([GIB, 16]).exp());
    let by_default = dry(fill);
    assert!(
        !by_default.fits() && by_default.to_string().contains("MARKSTEP_MEMORY_FRACTION=0.82"),
        "{by_default}"
    );
    assert!(dry_with(|config| config.memory_fraction = Some(0.82), fill).fits());
}

#[test]
fn an_update_in_place_takes_no_more_memory_and_a_leak_is_reported_when_it_no_longer_fits() {
    dry(|runtime| {
        let mut x = array(&[GIB, 2], DType::F32);
        assert_eq!(counts_of(runtime, || x = x.exp()).peak_bytes / GIB, 8);
        let earlier = runtime.step_counts().len();
        let mut kept = Vec::new();
        for _ in 0..10 {
            kept.push(x.sin());
            mark_step().unwrap();
        }
        let reports = runtime.step_counts().split_off(earlier);
        assert_eq!(
            Vec::from_iter(reports.iter().map(|it| (it.peak_bytes / GIB, it.fits()))),
            [(16, true), (64, false)]
        );
    });
}

#[test]
fn zeros_are_never_stored() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    let is_refused = |outcome: Result<(), Error>| outcome.is_err_and(|it| it.to_string().contains("dry run"));
    let model = dry(|_| {
        let mut model = mlp(&[4, 8, 3]);
        let mut optimizer = AdamW::new(1e-3);
        train(&mut model, &mut optimizer, classify);
        assert!(is_refused(checkpoint::save(&path, &model)));
        assert!(is_refused(checkpoint::save_training(&path, &model, &optimizer)));
        let x = Tensor::new([[1f32; 4]]);
        assert!(is_refused(markstep::export(&(), [("x", &x)], |_, [x]| vec![forward(&model, x)]).map(drop)));
        markstep::export(&model, [("x", &x)], |model, [x]| vec![forward(model, x)]).unwrap();
        model
    });
    on_xla(|_| {
        assert!(is_refused(checkpoint::save(&path, &model)));
        assert!(is_refused(forward(&model, &Tensor::ones([1, 4])).to_vec::<f32>().map(drop)));
    });
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn real_tensors_survive_a_dry_run() {
    on_xla(|_| {
        let given = [Tensor::new([1f32, 2.0]), Tensor::ones(2), array(&[2], DType::F32)];
        dry(|_| assert_eq!((&given[0] + &given[1] + &given[2]).to_vec::<f32>().unwrap(), [0.0, 0.0]));
        assert_eq!(values(&(&given[0] + &given[1] + &given[2])), [3.0, 4.0]);
    });
}

#[test]
fn dry_and_real_runs_share_a_cache_folder_but_no_entry() {
    let folder = tempfile::tempdir().unwrap();
    let settings = |config: &mut Config| config.cache_dir = Some(folder.path().into());
    let run = |runtime: &Runtime| {
        let result = value(&Tensor::new([0f32; 3]).exp().sum(..));
        (result, runtime.metrics().disk_hits, runtime.step_counts())
    };
    let (_, _, counts) = dry_with(settings, run);
    assert_eq!(on_xla_with(settings, run), (3.0, 0, Vec::new()));
    assert_eq!(dry_with(settings, run), (0.0, 1, counts));
}

/// Gives the counts of a product whose rows are spread over the four GPUs.
fn works_on_four_gpus(runtime: &Runtime) -> StepCounts {
    let job = |world: &markstep::parallel::Group| {
        let mut model = mlp(&[4, 8, 3]);
        world.broadcast(&mut model, 0);
        let (_, mut grads) = value_and_grad(&mut model, classify);
        world.average_gradients(&mut grads);
        AdamW::new(1e-3).step(&mut model, grads);
        mark_step().unwrap();
        assert_eq!(value(&model[0].weight.sum(..)), 0.0);
    };
    spawn(0..4, succeeding(job)).unwrap();

    let mesh = Mesh::new([("data", 4)]).unwrap();
    let weight = array(&[1024, 1024], DType::F32);
    let x = Tensor::ones([GIB / 1024, 1024]).shard(&mesh, &["data"]);
    let counts = counts_of(runtime, || x.matmul(&weight).exp().sum(..));
    assert_eq!(counts.f32_flop, 2 * 1024 * GIB as u64 / 4);
    counts
}

#[test]
fn collectives_and_meshes_work_and_are_counted_for_one_gpu() {
    let counts = dry_with(|config| config.visible_devices = Some(vec![0, 1, 2, 3]), works_on_four_gpus);
    assert_eq!(counts.peak_bytes / GIB, 1);
    let error = dry(|_| spawn(0..2, succeeding(|_| ())).unwrap_err());
    assert!(error.to_string().contains("MARKSTEP_VISIBLE_DEVICES"), "{error}");
}

#[test]
#[ignore = "run by the next test, and by one in `cuda`"]
fn computes_in_two_runtimes() {
    for _ in 0..2 {
        let runtime = Runtime::new(Config::from_env().unwrap()).unwrap();
        assert_eq!(runtime.enter(|| value(&Tensor::ones(3).exp().sum(..))), 0.0);
    }
}

#[test]
fn bad_settings_say_what_a_dry_run_needs() {
    let home = tempfile::tempdir().unwrap();
    let failure = |name: &str, plugin: &std::path::Path| {
        let mut command = subprocess("backend::dry_run::computes_in_two_runtimes");
        command.env("XDG_CACHE_HOME", home.path()).env("MARKSTEP_OFFLINE", "1");
        let (succeeded, errors) =
            outcome(command.env("MARKSTEP_DRY_RUN", name).env("MARKSTEP_PLUGIN", plugin));
        assert!(!succeeded);
        errors
    };
    assert!(failure("h10", "".as_ref()).contains("MARKSTEP_DRY_RUN must be one of a100, h100"));
    assert!(failure("H100", "".as_ref()).contains("jax-cuda13-pjrt"));
    let cpu_plugin = crate::backend::setup::cpu_plugin_folder().join("xla_cpu_pjrt.so");
    assert!(failure("a100", &cpu_plugin).contains("a dry run needs XLA's CUDA plugin"));
}
