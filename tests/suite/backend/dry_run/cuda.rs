//! What XLA's CUDA plugin makes of programs. The first of these installs it, unless `MARKSTEP_PLUGIN` names it.

use super::*;
use crate::support::generate::Program;

fn on<R>(gpu: Gpu, test: impl FnOnce(&Runtime) -> R) -> R {
    let settings = |config: &mut Config| {
        config.dry_run = Some(gpu);
        config.visible_devices = Some(vec![0, 1, 2, 3]);
    };
    on_xla_with(settings, test)
}

/// Runs this module's `test` in a process with these flags of XLA's, and gives the files that XLA dumped with this ending.
fn dumps(test: &str, flags: &str, ending: &str) -> Vec<String> {
    let dump = tempfile::tempdir().unwrap();
    let mut command = subprocess(&format!("backend::dry_run::cuda::{test}"));
    command.env("XLA_FLAGS", format!("--xla_dump_to={} {flags}", dump.path().display()));
    let (succeeded, errors) = outcome(command.env("MARKSTEP_CACHE", "off"));
    assert!(succeeded, "{errors}");
    let files = dump.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
    let wanted = files.filter(|path| path.to_string_lossy().ends_with(ending));
    wanted.map(|path| std::fs::read_to_string(path).unwrap()).collect()
}

#[test]
#[ignore = "needs the CUDA plugin"]
fn a_dry_run_says_so_once_and_reports_on_stderr() {
    let mut command = subprocess("backend::dry_run::computes_in_two_runtimes");
    let (succeeded, errors) = outcome(command.env("MARKSTEP_DRY_RUN", "a100").env("MARKSTEP_CACHE", "off"));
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
        // XLA lists what the host launches, and lists it again if it has made any graph.
        let lists = dumps("runs_a_loop_of_each_kind", flag, "after_thunk_passes.txt");
        let graphs = lists.iter().filter(|list| {
            let launches = list.lines().filter(|line| line.starts_with(|first: char| first.is_ascii_digit()));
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
    // Without a device to time them, XLA would always take Triton's products.
    let flags = "--xla_gpu_enable_triton_gemm=false";
    let text = dumps("adds_to_layers_with_biases", flags, "after_optimizations.txt").concat();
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
            let mut both = (array(&[8, 32, 20, 20], DType::BF16), array(&[64, 8, taps, taps], DType::BF16));
            let options = ConvOptions::new().padding(taps / 2).groups(4);
            let loss = |(x, filter): &mut (Tensor, Tensor)| x.conv(filter, None, &options).square().sum(..);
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
    use markstep::Quantization::{Q4_0, Q4K, Q5_1, Q5K, Q6K, Q8_0};
    for (gpu, format, rows, bits) in [
        (Gpu::H100, Q4_0, 1, 4.5),
        (Gpu::A100, Q8_0, 3, 8.5),
        (Gpu::A100, Q4K, 1, 4.5),
        (Gpu::H100, Q5_1, 1, 6.0),
        (Gpu::H100, Q5K, 2, 5.5),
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
            if let Err(error) = markstep::internals::run(runtime, &pack.graph, &pack.inputs, &pack.scalars) {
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

#[test]
#[ignore = "needs the CUDA plugin"]
fn a_users_ptx_is_one_kernel_for_a_whole_batch() {
    on(Gpu::H100, |runtime| {
        let x = array(&[8, 512, 256], DType::F32);
        let decay = array(&[], DType::F32);
        let sums =
            || markstep::vmap(&x, |rows| crate::tensor::custom_kernels::example::leaky_sum(rows, &decay));
        let counts = counts_of(runtime, sums);
        assert_eq!((counts.launches, counts.kernels), (1, 1));
    });
}
