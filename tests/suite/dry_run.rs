//! Programs on a GPU that is only described. Those that need XLA's CUDA plugin are in `cuda`, which `.ci/run` runs.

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
            let dear = large.matmul(&large);
            (cheap, dear)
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
        let mut command = subprocess("dry_run::computes_in_two_runtimes");
        command.env("XDG_CACHE_HOME", home.path()).env("MARKSTEP_OFFLINE", "1");
        let (succeeded, errors) =
            outcome(command.env("MARKSTEP_DRY_RUN", name).env("MARKSTEP_PLUGIN", plugin));
        assert!(!succeeded);
        errors
    };
    assert!(failure("h10", "".as_ref()).contains("MARKSTEP_DRY_RUN must be one of a100, h100"));
    assert!(failure("H100", "".as_ref()).contains("jax-cuda13-pjrt"));
    let cpu_plugin = crate::setup::cpu_plugin_folder().join("xla_cpu_pjrt.so");
    assert!(failure("a100", &cpu_plugin).contains("a dry run needs XLA's CUDA plugin"));
}

/// The first of these installs the plugin, unless `MARKSTEP_PLUGIN` names it.
mod cuda {
    use super::*;
    use crate::support::generate::Program;

    fn on<R>(gpu: Gpu, test: impl FnOnce(&Runtime) -> R) -> R {
        let settings = |config: &mut Config| {
            config.dry_run = Some(gpu);
            config.visible_devices = Some(vec![0, 1, 2, 3]);
        };
        on_xla_with(settings, test)
    }

    #[test]
    #[ignore = "needs the CUDA plugin"]
    fn a_dry_run_says_so_once_and_reports_on_stderr() {
        let mut command = subprocess("dry_run::computes_in_two_runtimes");
        let (succeeded, errors) =
            outcome(command.env("MARKSTEP_DRY_RUN", "a100").env("MARKSTEP_CACHE", "off"));
        assert!(succeeded, "{errors}");
        assert_eq!(errors.matches("this is a dry run for an A100").count(), 1, "{errors}");
        assert_eq!(errors.matches("it fits in").count(), 2, "{errors}");
    }

    #[test]
    #[ignore = "needs the CUDA plugin"]
    fn a_fusion_is_one_kernel_and_moves_only_what_it_touches() {
        for gpu in [Gpu::A100, Gpu::H100] {
            on(gpu, |runtime| {
                let mut x = array(&[4096, 1024], DType::F32);
                let chain = counts_of(runtime, || x.exp().sin().abs());
                assert_eq!((chain.launches, chain.kernels, chain.traffic_bytes), (1, 1, 2 * (16 << 20)));
                assert_eq!((chain.scratch_bytes, chain.peak_bytes), (0, 2 * (16 << 20)));

                let row = Tensor::new(7i64);
                let update = counts_of(runtime, || x = x.slice_update(0, &row, &Tensor::ones([1, 1024])));
                assert!(update.traffic_bytes < 20_000, "{update}");
                let lookup = counts_of(runtime, || x.index_select(0, &Tensor::new([5i64, 9])));
                assert!(lookup.traffic_bytes < 20_000, "{lookup}");
            });
        }
    }

    #[test]
    #[ignore = "needs the CUDA plugin"]
    fn fusions_compile_between_transposes() {
        on(Gpu::H100, |runtime| {
            let [x, weight, residual] =
                [[64, 1100], [1100, 64], [1100, 1100]].map(|shape| array(&shape, DType::BF16));
            let [query, cache] = [1, 4099].map(|length| array(&[2, length, 4, 72], DType::F16));
            let steps: [&dyn Fn() -> Tensor; 5] = [
                &|| x.t().softmax(-1),
                &|| x.softmax(-1).t(),
                &|| x.t().matmul(&weight.t()) + &residual,
                &|| (weight.matmul(&x) + residual.t()).t(),
                &|| {
                    Attention::new().attend(
                        &query.transpose(1, 2),
                        &cache.transpose(1, 2),
                        &cache.transpose(1, 2),
                    )
                },
            ];
            for step in steps {
                assert!(counts_of(runtime, step).kernels > 0);
            }
        });
    }

    #[test]
    #[ignore = "needs the CUDA plugin"]
    fn products_and_convolutions_are_counted_with_their_gradients() {
        on(Gpu::H100, |runtime| {
            let [a, b] = [[256, 512], [512, 128]].map(|shape| array(&shape, DType::BF16));
            let chain = counts_of(runtime, || a.matmul(&b).sum(..));
            assert_eq!([chain.half_flop, chain.f32_flop], [2 * 256 * 512 * 128, 0]);

            let mut both = (array(&[8, 16, 32, 32], DType::F32), array(&[24, 16, 3, 3], DType::F32));
            let options = ConvOptions::new().padding(1);
            let loss = |(x, filter): &mut (Tensor, Tensor)| x.conv(filter, None, &options).square().sum(..);
            let convolution = counts_of(runtime, || value_and_grad(&mut both, loss));
            assert_eq!(convolution.f32_flop, 3 * 2 * (8 * 24 * 32 * 32) * (16 * 3 * 3));
            assert!(convolution.scratch_bytes >= 4 * 8 * 24 * 32 * 32);
        });
    }

    #[test]
    #[ignore = "run by the next test"]
    fn runs_a_loop_of_each_kind() {
        on(Gpu::H100, |runtime| {
            let [x, rows] = [&[64, 64][..], &[50, 64]].map(|shape| array(shape, DType::F32));
            let square = |x: Tensor| x.matmul(&x).tanh();
            counts_of(runtime, || scan(&x, &rows, |x, row| (square(x.clone()) + row, x)));
            counts_of(runtime, || while_loop(&x, |x| x.sum(..).lt(9.0), square));
        });
    }

    #[test]
    #[ignore = "needs the CUDA plugin"]
    fn a_program_with_a_loop_is_one_cuda_graph_unless_the_user_objects() {
        for (flag, is_one_graph) in [("", true), ("--xla_gpu_enable_command_buffer=", false)] {
            let dump = tempfile::tempdir().unwrap();
            let mut command = subprocess("dry_run::cuda::runs_a_loop_of_each_kind");
            command.env("XLA_FLAGS", format!("--xla_dump_to={} {flag}", dump.path().display()));
            let (succeeded, errors) = outcome(command.env("MARKSTEP_CACHE", "off"));
            assert!(succeeded, "{errors}");
            // XLA lists what the host launches, and lists it again if it has made any graph.
            let files = dump.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
            let lists = files.filter(|path| path.to_string_lossy().ends_with("after_thunk_passes.txt"));
            let lists = lists.map(|path| std::fs::read_to_string(path).unwrap());
            let graphs = lists.filter(|list| {
                let launches =
                    list.lines().filter(|line| line.starts_with(|first: char| first.is_ascii_digit()));
                list.contains("kWhile") && list.starts_with("000: kCommandBuffer") && launches.count() == 1
            });
            assert_eq!(graphs.count(), if is_one_graph { 2 } else { 0 });
        }
    }

    #[test]
    #[ignore = "run by the next test"]
    fn adds_to_layers_with_biases() {
        on(Gpu::H100, |runtime| {
            let [x, weight, residual] = [(); 3].map(|()| array(&[256, 256], DType::F16));
            let bias = array(&[256], DType::F16);
            let wide = array(&[256, 256], DType::F32);
            counts_of(runtime, || x.linear(&weight, Some(&bias)) + &residual);
            counts_of(runtime, || &residual + x.linear(&weight, Some(&bias)).relu());
            counts_of(runtime, || (x.matmul(&weight) + &bias).cast(DType::F32) + &wide);
        });
    }

    #[test]
    #[ignore = "needs the CUDA plugin"]
    fn cublas_is_given_no_residual_beside_a_bias_of_another_type() {
        let dump = tempfile::tempdir().unwrap();
        let mut command = subprocess("dry_run::cuda::adds_to_layers_with_biases");
        // Without a device to time them, XLA would always take Triton's products.
        command.env(
            "XLA_FLAGS",
            format!("--xla_dump_to={} --xla_gpu_enable_triton_gemm=false", dump.path().display()),
        );
        let (succeeded, errors) = outcome(command.env("MARKSTEP_CACHE", "off"));
        assert!(succeeded, "{errors}");
        let files = dump.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
        let programs = files.filter(|path| path.to_string_lossy().ends_with("after_optimizations.txt"));
        let text = String::from_iter(programs.map(|path| std::fs::read_to_string(path).unwrap()));
        let biased = Vec::from_iter(text.lines().filter(|line| line.contains(r#""epilogue":"BIAS"#)));
        assert!(biased.len() == 3 && biased.iter().all(|call| call.contains(r#""beta":0"#)), "{biased:#?}");
    }

    #[test]
    #[ignore = "needs the CUDA plugin"]
    fn a_short_scan_takes_few_kernels_and_its_iterations_stay_apart() {
        on(Gpu::H100, |runtime| {
            let [x, rows] = [&[64][..], &[259, 64]].map(|shape| array(shape, DType::F32));
            let counts = counts_of(runtime, || scan(&x, &rows, |x, row| (x / row, ())));
            // With fewer, XLA has joined the quotients. With one iteration in each turn, the counter would double them.
            assert!((259..400).contains(&counts.kernels), "{counts}");
        });
    }

    #[test]
    #[ignore = "needs the CUDA plugin"]
    fn a_grouped_convolution_is_counted_with_its_gradients() {
        on(Gpu::H100, |runtime| {
            for taps in [1, 3] {
                let mut both =
                    (array(&[8, 32, 20, 20], DType::BF16), array(&[64, 8, taps, taps], DType::BF16));
                let options = ConvOptions::new().padding(taps / 2).groups(4);
                let loss =
                    |(x, filter): &mut (Tensor, Tensor)| x.conv(filter, None, &options).square().sum(..);
                let counts = counts_of(runtime, || value_and_grad(&mut both, loss));
                assert_eq!(counts.half_flop as usize, 3 * 2 * (8 * 64 * 20 * 20) * (8 * taps * taps));
            }
        });
    }

    #[test]
    #[ignore = "needs the CUDA plugin"]
    fn sorts_and_argmax_take_a_few_kernels() {
        on(Gpu::H100, |runtime| {
            let keys = array(&[1_000_000], DType::F32);
            let logits = array(&[16, 100_000], DType::BF16);
            let sort = counts_of(runtime, || keys.argsort(0, markstep::Order::Descending));
            assert!(sort.kernels <= 4, "{sort}");
            let topk = counts_of(runtime, || logits.topk(10, 1, markstep::Order::Ascending));
            assert!(topk.kernels <= 3, "{topk}");
            let argmax = counts_of(runtime, || logits.argmax(1));
            assert!(argmax.traffic_bytes < 3_600_000, "it reads the logits once: {argmax}");
        });
    }

    #[test]
    #[ignore = "needs the CUDA plugin"]
    fn linear_algebra_compiles_without_cusolver_and_rounds_no_product() {
        use markstep::{fft, linalg};
        for dtype in [DType::F32, DType::F64] {
            on(Gpu::H100, |runtime| {
                let a = array(&[2, 6, 6], dtype);
                let all = counts_of(runtime, || {
                    let factors = (linalg::cholesky(&a), linalg::qr(&a), linalg::eigh(&a), linalg::svd(&a));
                    (factors, linalg::solve(&a, &a), fft::rfft(&a, -1))
                });
                assert_eq!([all.half_flop, all.tf32_flop], [0, 0], "{all}");
            });
        }
    }

    #[test]
    #[ignore = "needs the CUDA plugin"]
    fn a_half_precision_layer_with_a_bias_writes_no_f32() {
        on(Gpu::H100, |runtime| {
            let layer = Linear::new(512, 2048);
            let x = array(&[4096, 512], DType::BF16);
            let linear = counts_of(runtime, || layer.forward(&x));
            assert!(linear.f32_flop == 0 && linear.traffic_bytes < 4 * 4096 * 2048, "{linear}");

            let layer = Conv::new(16, 32, [3, 3], ConvOptions::new());
            let images = array(&[8, 16, 32, 32], DType::BF16);
            let conv = counts_of(runtime, || layer.forward(&images));
            assert_eq!(conv.half_flop, 2 * (8 * 32 * 30 * 30) * (16 * 3 * 3));
        });
    }

    #[test]
    #[ignore = "needs the CUDA plugin"]
    fn quantized_weights_are_read_once_for_a_few_rows_and_in_part_for_a_lookup() {
        use markstep::Quantization::{Q4_0, Q4K, Q6K, Q8_0};
        for (gpu, format, rows, bits) in [
            (Gpu::H100, Q4_0, 1, 4.5),
            (Gpu::A100, Q8_0, 3, 8.5),
            (Gpu::A100, Q4K, 1, 4.5),
            (Gpu::H100, Q6K, 8, 6.6),
        ] {
            on(gpu, |runtime| {
                let weights = Tensor::zeros([4096, 2048]).quantize(format).unwrap();
                let x = array(&[rows, 2048], DType::F32);
                let product = counts_of(runtime, || autocast(DType::BF16, || x.linear(&weights, None)));
                assert!((product.traffic_bytes as f64) < 1.1 * 4096.0 * 2048.0 * bits / 8.0, "{product}");
                let lookup = counts_of(runtime, || weights.index_select(0, &Tensor::new([5i64, 9])));
                assert!(lookup.traffic_bytes < 100_000, "{lookup}");
            });
        }
    }

    #[test]
    #[ignore = "needs the CUDA plugin"]
    fn a_norm_or_a_softmax_of_one_row_is_one_kernel() {
        for (gpu, len, dtype) in
            [(Gpu::H100, 16_384, DType::BF16), (Gpu::A100, 896, DType::F16), (Gpu::H100, 3, DType::F32)]
        {
            on(gpu, |runtime| {
                let (layer_norm, rms_norm) = (LayerNorm::new(len), markstep::nn::RmsNorm::new(len));
                let x = array(&[1, 1, len], dtype);
                assert_eq!(counts_of(runtime, || layer_norm.forward(&x)).kernels, 1);
                assert_eq!(counts_of(runtime, || rms_norm.forward(&x)).kernels, 1);
                assert_eq!(counts_of(runtime, || x.softmax(-1)).kernels, 1);
                assert_eq!(counts_of(runtime, || x.log_softmax(-1).gt(-1)).kernels, 1);
            });
        }
    }

    #[test]
    #[ignore = "needs the CUDA plugin"]
    fn cudnns_attention_is_counted_for_the_scores_that_its_mask_leaves() {
        for gpu in [Gpu::A100, Gpu::H100] {
            on(gpu, |runtime| {
                let mut x = array(&[2, 4, 512, 64], DType::BF16);
                let product = 2 * 2 * 4 * 512 * 512 * 64;
                let whole = counts_of(runtime, || Attention::new().attend(&x, &x, &x));
                assert_eq!(whole.half_flop, 2 * product);
                let loss = |x: &mut Tensor| Attention::new().causal(true).attend(x, x, x).sum(..);
                assert_eq!(counts_of(runtime, || value_and_grad(&mut x, loss)).half_flop, 7 * product / 2);
            });
        }
    }

    #[test]
    #[ignore = "needs the CUDA plugin"]
    fn a_scan_counts_for_each_iteration_and_a_while_loop_for_one() {
        on(Gpu::H100, |runtime| {
            let [x, rows] = [&[64, 64][..], &[50, 64]].map(|shape| array(shape, DType::F32));
            let square = |x: Tensor| x.matmul(&x).tanh();
            let scanned = counts_of(runtime, || scan(&x, &rows, |x, row| (square(x) + row, ())));
            assert_eq!((scanned.f32_flop, scanned.has_open_loop), (50 * 2 * 64 * 64 * 64, false));
            let open = counts_of(runtime, || while_loop(&x, |x| x.sum(..).lt(9.0), square));
            assert_eq!((open.f32_flop, open.has_open_loop), (2 * 64 * 64 * 64, true));
        });
    }

    #[test]
    #[ignore = "needs the CUDA plugin"]
    fn sorts_and_factorizations_compile() {
        for gpu in [Gpu::A100, Gpu::H100] {
            on(gpu, |runtime| {
                let [keys, matrix] = [&[1 << 16][..], &[8, 8]].map(|shape| array(shape, DType::F32));
                let counts = counts_of(runtime, || {
                    (keys.argsort(0, markstep::Order::Ascending), markstep::linalg::cholesky(&matrix))
                });
                assert!(counts.kernels > 1);
            });
        }
    }

    #[test]
    #[ignore = "needs the CUDA plugin"]
    fn random_programs_compile() {
        crate::properties::for_any_bytes(2, 256, |bytes| {
            let (programs, _, pack) = crate::support::packs::random_pack(bytes);
            on(Gpu::H100, |runtime| {
                if let Err(error) =
                    markstep::internals::run(runtime, &pack.graph, &pack.inputs, &pack.scalars)
                {
                    // The smallest that fails alone says more.
                    let fails = |it: &&Program| {
                        markstep::internals::run(runtime, &it.graph, &it.inputs, &it.scalars).is_err()
                    };
                    let culprit = programs.iter().filter(fails).min_by_key(|it| it.graph.len());
                    panic!("{error} in\n{}", culprit.unwrap_or(&pack).graph);
                }
            });
        });
    }

    #[test]
    #[ignore = "needs the CUDA plugin"]
    fn collectives_and_meshes_compile() {
        assert!(on(Gpu::H100, works_on_four_gpus).fits());
    }
}
