//! Weights in blocks and in half precision: what they round to, that they stay so, and the kernels that read them.

mod reductions;

use markstep::Quantization::{self, Q4_0, Q4_1, Q4K, Q5_0, Q5_1, Q5K, Q6K, Q8_0};
use markstep::internals::{Op, Pipeline, Target, recorded_step};
use markstep::prelude::*;
use markstep::{MatmulPrecision, checkpoint};
use proptest::prelude::*;

use crate::helpers::*;

pub const FORMATS: [Quantization; 8] = [Q8_0, Q4_0, Q4K, Q6K, Q4_1, Q5_0, Q5_1, Q5K];

/// With a different range for each 16 elements, as the formats with several scales in a block expect.
fn weights(shape: &[usize]) -> Tensor {
    let element = |i: usize| ((i * i % 1009) as f32).sin() * (1.0 + (i / 16 % 5) as f32) / 5.0;
    Tensor::from_slice(&Vec::from_iter((0..shape.iter().product()).map(element)), shape)
}

#[test]
fn each_format_rounds_by_no_more_than_its_step() {
    on_interpreter(|| {
        let exact = weights(&[3, 512]);
        // The steps are 1/127, 1/8, 2/15 and 1/32 of the peak, which is 1. Q4_0 and Q6_K lack their last code, and
        // so do the scales of Q6_K, which adds 1/128. Q4_1 has the step of Q4_K, and a fifth bit halves a step.
        for (format, worst, mean) in [
            (Q8_0, 0.0045, 0.002),
            (Q4_0, 0.126, 0.032),
            (Q4K, 0.075, 0.034),
            (Q6K, 0.039, 0.006),
            (Q4_1, 0.068, 0.034),
            (Q5_0, 0.063, 0.016),
            (Q5_1, 0.033, 0.017),
            (Q5K, 0.041, 0.017),
        ] {
            let errors = (exact.quantize(format).unwrap() - &exact).abs();
            let seen = [errors.max(..), errors.mean(..)].map(|it| value(&it));
            assert!(seen[0] <= worst && seen[1] <= mean, "{format:?}: {seen:?}");
        }
    });
}

#[test]
fn zeros_stay_zeros_and_what_is_not_finite_is_not_hidden() {
    on_interpreter(|| {
        for format in FORMATS {
            assert_eq!(values(&Tensor::zeros(256).quantize(format).unwrap()), [0.0; 256]);
            assert!(values(&Tensor::zeros([0, 256]).quantize(format).unwrap()).is_empty());
            for odd in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1e30, -1e30] {
                let stored =
                    Tensor::ones(256).slice_update(0, 5, &Tensor::new([odd])).quantize(format).unwrap();
                assert!(!values(&stored)[5].is_finite(), "{format:?} hides {odd}");
            }
        }
        let message = panic_message(|| Tensor::zeros([2, 48]).quantize(Q4_0));
        assert!(message.contains("a multiple of 32") && message.contains("f32[2, 48]"), "{message}");
    });
}

/// The forward product, and that of the gradient, which reads the weights the other way.
#[test]
fn products_equal_their_bodies_on_every_vector_unit() {
    let units = unit_runtimes();
    let sizes = (prop_oneof![1..6usize, 6..80usize], 1..110usize, 1..800usize);
    for_cases(effort(1, 3), sizes, |(rows, outputs, inputs)| {
        let compute = || {
            let halves = [DType::F16, DType::BF16].map(|dtype| weights(&[outputs, inputs]).cast(dtype));
            let blocks = FORMATS
                .map(|it| weights(&[outputs, inputs.next_multiple_of(it.block_len())]).quantize(it).unwrap());
            mark_step().unwrap();
            let mut results = Vec::new();
            for stored in halves.iter().chain(&blocks) {
                let [outputs, inputs] = stored.dims();
                results.push(wave(0.0, &[rows, inputs]).linear(&stored.cast(DType::F32), None));
                results.push(wave(1.0, &[inputs, 1]).t().linear(&stored.cast(DType::F32), None));
                results.push(wave(2.0, &[outputs, rows]).t().matmul(&stored.cast(DType::F32)));
            }
            results.extend(
                blocks.iter().map(|table| table.index_select(0, &Tensor::new([outputs as i64 - 1, 0, 0]))),
            );
            let stray = blocks[0].index_select(0, &Tensor::new([-1, outputs as i64]));
            assert!(matches!(stray.to_vec::<f32>(), Err(markstep::Error::Data(_))));
            mark_step().unwrap();
            Vec::from_iter(results.iter().flat_map(|result| result.to_vec::<f64>().unwrap()))
        };
        let expected = on_xla_with(|config| config.kernels = false, |_| compute());
        for actual in units.iter().map(|unit| unit.enter(compute)) {
            on_interpreter(|| assert_close(&Tensor::new(actual), &expected, 1e-4));
        }
    });
}

/// Whole numbers with a peak of 127 in each 16, times a power of two for each 32. No rounding changes them.
fn round_activations(rows: usize, len: usize) -> Tensor {
    let element = |row: usize, i: usize| {
        let code = if (i + row) % 16 == 5 { 127 } else { (i * i + 31 * row) % 128 };
        code as f32 * [1.0, -1.0, -1.0][i % 3] * 0.5f32.powi(7 + ((i / 32 + row) % 4) as i32)
    };
    Tensor::from_slice(&Vec::from_iter((0..rows * len).map(|at| element(at / len, at % len))), [rows, len])
}

#[test]
fn products_that_may_round_equal_their_bodies_where_rounding_changes_nothing() {
    let units = unit_runtimes_with(|config| config.matmul_precision = MatmulPrecision::Int8);
    let sizes = (1..5usize, 5..140usize, 1..110usize, 1..900usize);
    for_cases(effort(1, 4), sizes, |(few_rows, many_rows, outputs, half_inputs)| {
        let compute = || {
            let mut all = vec![weights(&[outputs, 2 * half_inputs]).cast(DType::BF16)];
            all.push(weights(&[outputs, 2 * half_inputs + 1]).cast(DType::BF16));
            let shape =
                |format: Quantization| [outputs, (2 * half_inputs).next_multiple_of(format.block_len())];
            all.extend(FORMATS.map(|it| weights(&shape(it)).quantize(it).unwrap()));
            mark_step().unwrap();
            let product = |stored: &Tensor| {
                [few_rows, many_rows].map(|rows| {
                    round_activations(rows, stored.size(1)).linear(&stored.cast(DType::F32), None)
                })
            };
            let results = Vec::from_iter(all.iter().flat_map(product));
            mark_step().unwrap();
            Vec::from_iter(results.iter().flat_map(|result| result.to_vec::<f64>().unwrap()))
        };
        let expected = on_xla_with(|config| config.kernels = false, |_| compute());
        for actual in units.iter().map(|unit| unit.enter(compute)) {
            on_interpreter(|| assert_close(&Tensor::new(actual), &expected, 1e-4));
        }
    });
}

#[test]
fn the_greatest_codes_do_not_overflow_their_sums() {
    // Each 16 have one weight of -1, so that it is the others that get the greatest code of an unsigned format.
    let row = |sign: f32| Vec::from_iter((0..256).map(|i| if i % 16 == 0 { -sign } else { sign }));
    let compute = || {
        let mut results = Vec::new();
        for stored in FORMATS.map(|it| Tensor::new([row(1.0), row(-1.0)]).quantize(it).unwrap()) {
            mark_step().unwrap();
            for copies in [1, 4] {
                let x = Tensor::cat(vec![Tensor::new([[1f32; 256], [-1.0; 256]]); copies], 0);
                results.extend(values(&x.linear(&stored, None)));
            }
        }
        results
    };
    let expected = on_interpreter(compute);
    for unit in unit_runtimes_with(|config| config.matmul_precision = MatmulPrecision::Int8) {
        let actual = unit.enter(compute);
        on_interpreter(|| assert_close(&Tensor::new(actual), &expected, 1e-5));
    }
}

#[test]
fn activations_are_rounded_only_if_allowed_and_then_to_the_nearest() {
    use MatmulPrecision::{Bf16, F32, Int8};
    // A product with the identity shows each activation as the kernel saw it.
    let seen = |precision, format: Option<Quantization>, rows: usize| {
        let compute = |_: &_| {
            let eye = Tensor::eye(256);
            let stored = format.map_or(eye.cast(DType::BF16), |it| eye.quantize(it).unwrap());
            let x = weights(&[rows, 256]);
            mark_step().unwrap();
            let seen = x.linear(&stored.cast(DType::F32), None) / stored.i((0, 0)).item::<f32>().unwrap();
            let peaks = x.abs().reshape([rows, 8, 32]).max(-1).unsqueeze(-1);
            value(&((seen - &x).abs().reshape([rows, 8, 32]) / peaks).max(..))
        };
        on_xla_with(|config| config.matmul_precision = precision, compute)
    };
    let ([ends_at_avx2, has_vnni, has_pairs], byte) = (narrow_instructions(), 0.5 / 127.0);
    for (precision, format, rows, half_step) in [
        (F32, None, 20, None),
        (F32, Some(Q4_0), 3, None),
        (Bf16, None, 20, has_pairs.then_some(1.0 / 256.0)),
        (Bf16, Some(Q8_0), 20, None),
        (Bf16, Some(Q4_0), 20, None),
        (Bf16, Some(Q4_0), 3, None),
        (Int8, Some(Q8_0), 20, has_vnni.then_some(byte)),
        (Int8, Some(Q4_0), 20, (has_vnni || ends_at_avx2).then_some(byte)),
        (Int8, Some(Q6K), 20, (has_vnni || ends_at_avx2).then_some(byte)),
        (Int8, Some(Q8_0), 3, (has_vnni || ends_at_avx2).then_some(byte)),
        (Int8, Some(Q4K), 1, (has_vnni || ends_at_avx2).then_some(byte)),
    ] {
        let (error, allowed) =
            (seen(precision, format, rows), half_step.map_or(0.0..1e-6, |it| it / 2.0..it + 1e-5));
        assert!(allowed.contains(&error), "{precision:?} with {rows} rows and {format:?}: {error}");
    }
}

/// Whether AVX2 is the widest unit here, and whether AVX-512 multiplies bytes, and pairs of `bf16`.
fn narrow_instructions() -> [bool; 3] {
    #[cfg(target_arch = "x86_64")]
    return [
        is_x86_feature_detected!("avx2") && !is_x86_feature_detected!("avx512f"),
        is_x86_feature_detected!("avx512vnni"),
        is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("sse4a"),
    ];
    #[cfg(not(target_arch = "x86_64"))]
    [false; 3]
}

#[test]
fn rounding_activations_keeps_their_range_and_hides_nothing_that_is_not_finite() {
    let check = || {
        let ones = Tensor::ones([3, 256]);
        for stored in FORMATS.map(|it| ones.quantize(it).unwrap()).into_iter().chain([ones.cast(DType::BF16)])
        {
            let firsts = [0.0, 1e-30, -1e30, f32::NAN, f32::INFINITY, f32::NEG_INFINITY];
            for firsts in [&firsts[..], &firsts[..3], &firsts[3..]] {
                let x =
                    Tensor::zeros([firsts.len(), 256]).slice_update(1, 0, &Tensor::new(firsts).unsqueeze(1));
                mark_step().unwrap();
                let seen = values(&x.linear(&stored.cast(DType::F32), None).i((.., 0)));
                for (first, seen) in firsts.iter().copied().map(f64::from).zip(seen) {
                    let is_kept = if first.is_finite() {
                        (seen - first).abs() <= 0.01 * first.abs()
                    } else {
                        !seen.is_finite()
                    };
                    assert!(is_kept, "{first} became {seen} with {:?}", stored.quantization());
                }
            }
        }
    };
    for unit in unit_runtimes_with(|config| config.matmul_precision = MatmulPrecision::Int8) {
        unit.enter(check);
    }
}

#[test]
fn every_half_is_read_as_the_same_f32() {
    fn check<T: markstep::Element + Into<f64>>(from_bits: fn(u16) -> T) {
        let all = Vec::from_iter((0..=u16::MAX).map(from_bits));
        let read = Tensor::from_slice(&all, all.len()).to_vec::<f32>().unwrap();
        assert_eq!(read.len(), all.len());
        for (half, read) in all.into_iter().map(Into::into).zip(read.into_iter().map(f64::from)) {
            assert!(
                half.to_bits() == read.to_bits() || half.is_nan() && read.is_nan(),
                "{half} became {read}"
            );
        }
    }
    on_interpreter(|| {
        check(markstep::f16::from_bits);
        check(markstep::bf16::from_bits);
    });
}

#[test]
fn large_f32_weights_are_streamed_too() {
    let compute = |rows: usize| wave(0.0, &[rows, 790]).linear(&weights(&[350, 790]), None);
    for rows in [1, 70] {
        let expected =
            on_xla_with(|config| config.kernels = false, |_| compute(rows).to_vec::<f64>().unwrap());
        on_xla(|_| {
            assert_close(&compute(rows), &expected, 1e-4);
            let _kept = compute(rows);
            assert!(pending_programs().contains("markstep_linear"));
        });
    }
}

#[test]
fn slices_of_the_weights_are_read_in_place_or_decoded() {
    let compute = || {
        let stored = weights(&[40, 128]).quantize(Q4_0).unwrap();
        let parts = [
            stored.i(8..24),
            stored.i((.., 32..96)),
            stored.i((.., 8..40)),
            stored.flip(0),
            stored.step_by(1, 2),
        ];
        let products = parts.map(|part| wave(0.0, &[7, part.size(1)]).linear(&part, None).flatten(0, 1));
        Tensor::cat(products, 0)
    };
    let expected = on_interpreter(|| values(&compute()));
    on_xla(|_| assert_close(&compute(), &expected, 1e-5));
}

#[test]
fn no_matrix_is_widened_in_a_forward_or_a_backward_pass() {
    on_xla(|_| {
        let (blocks, half) =
            (weights(&[96, 64]).quantize(Q4_0).unwrap(), weights(&[96, 64]).cast(DType::BF16));
        mark_step().unwrap();
        for (stored, dtype) in [(&blocks, DType::F32), (&half, DType::F32), (&half, DType::BF16)] {
            let mut layer = Linear::new(64, 96).without_bias();
            layer.weight = stored.clone();
            let x = wave(0.0, &[5, 64]).cast(dtype);
            let _kept =
                (grad(&x, |x| layer.forward(x).tanh().sum(..)), stored.index_select(0, &Tensor::new([3])));
            let programs = pending_programs();
            assert_eq!(programs.matches("markstep_linear").count(), 2, "{programs}");
            assert!(!programs.contains("f32[96, 64]"), "{programs}");
        }
    });
}

#[test]
fn a_quantized_tensor_stays_so_whatever_reads_it() {
    on_both(|| {
        let mut model = (Frozen(weights(&[4, 32]).quantize(Q8_0).unwrap()), wave(0.0, &[32]));
        let decoded = Tensor::from_slice(&model.0.to_vec::<f32>().unwrap(), [4, 32]);
        let loss = |(stored, x): &(Frozen<Tensor>, Tensor)| x.linear(stored, None).square().sum(..);
        let expected = value(&loss(&(Frozen(decoded.clone()), model.1.clone())));
        assert_close(&value_and_grad(&mut model, |model| loss(model)).0, &[expected], 1e-5);
        assert_close(
            &markstep::jit_mut(move |model: &mut _, (): &()| loss(model))(&mut model, &()),
            &[expected],
            1e-5,
        );
        let rows = markstep::vmap(&wave(0.0, &[3, 32]), |x| x.linear(&model.0, None));
        assert_close(&rows, &values(&wave(0.0, &[3, 32]).linear(&decoded, None)), 1e-5);
        let folder = tempfile::tempdir().unwrap();
        checkpoint::save(folder.path().join("saved"), &model).unwrap();
        mark_step().unwrap();
        assert_eq!(model.0.quantization(), Some(Q8_0));
        checkpoint::load(folder.path().join("saved"), &mut model).unwrap();
        assert_eq!((model.0.quantization(), values(&model.0)), (None, values(&decoded)));
    });
}

#[test]
fn a_loop_that_captures_a_quantized_tensor_takes_its_blocks() {
    let stored = on_interpreter(|| weights(&[64, 64]).quantize(Q4_0).unwrap());
    let run = |weights: &Tensor, dtype: DType| {
        let step = |x: Tensor, _| (x.linear(&weights.cast(dtype), None).tanh(), ());
        let mut start = wave(0.0, &[64]).cast(dtype);
        value_and_grad(&mut start, |start| markstep::scan(start, &Tensor::arange(3), step).0.sum(..))
    };
    for dtype in [DType::F32, DType::BF16] {
        on_interpreter(|| {
            let _alive = run(&stored, dtype);
            let target = Target::gpu([9, 0]);
            let mut passes = Pipeline::new(&target, Default::default());
            let cut = passes.on_step(&mut recorded_step());
            let graph = &cut.segments[0].graph;
            let scans = graph.iter().filter(|(_, node)| matches!(node.op, Op::Scan(..)));
            let operands = Vec::from_iter(scans.flat_map(|(_, node)| graph.types_of(&node.operands)));
            assert_eq!(operands.iter().filter(|ty| ty.dtype == DType::U8).count(), 2, "{graph}");
            assert!(operands.iter().all(|ty| ty.elements() < 64 * 64), "{graph}");
        });
        on_both(|| {
            let decoded = Tensor::from_slice(&stored.to_vec::<f32>().unwrap(), [64, 64]);
            let [actual, expected] = [&stored, &decoded].map(|it| run(it, dtype).1.get("").unwrap().clone());
            assert_close(&actual, &values(&expected), 1e-4);
        });
    }
}

#[test]
fn training_a_quantized_tensor_gives_an_ordinary_one() {
    on_xla(|_| {
        let mut model = vec![weights(&[32]).quantize(Q4_0).unwrap()];
        let halved = Vec::from_iter(values(&model[0]).iter().map(|x| x / 2.0));
        let (_, grads) = value_and_grad(&mut model, |model| model[0].square().sum(..));
        Sgd::new(0.25).step(&mut model, grads);
        assert_eq!((model[0].quantization(), values(&model[0])), (None, halved));
    });
}
