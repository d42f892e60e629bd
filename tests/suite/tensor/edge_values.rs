//! Half precision, the ends of domains and promotion, against stored PyTorch results.

use markstep::checkpoint::Weights;
use markstep::nn::{
    CrossEntropy, GroupNorm, LstmCell, RmsNorm, binary_cross_entropy, huber_loss, l1_loss, smooth_l1_loss,
};
use markstep::prelude::*;
use markstep::vjp;

use crate::helpers::*;

const INF: f64 = f64::INFINITY;
const NAN: f64 = f64::NAN;

/// Each dtype with the relative error allowed in it, and the size below which a result counts as 0. Half precision is
/// allowed one step. XLA flushes subnormal `f32`s and `f64`s to zero.
const FLOATS: [(DType, f64, f64); 4] = [
    (DType::F16, 1.0 / 1024.0, 6e-8),
    (DType::BF16, 1.0 / 128.0, f32::MIN_POSITIVE as f64),
    (DType::F32, 2e-6, f32::MIN_POSITIVE as f64),
    (DType::F64, 1e-9, f64::MIN_POSITIVE),
];

type Case = (&'static str, fn(&[Tensor]) -> Tensor);

/// Checks values and gradients against what `tests/data/make_edge_values.py` stored for `family`. The error allowed
/// is relative to the greatest result in the row.
fn assert_family_matches(family: &str, cases: &[Case]) {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/edge_values.safetensors");
    on_both(|| {
        let (stored, mut wrong) = (Weights::open(path).unwrap(), Vec::new());
        for (dtype, tolerance, least) in FLOATS {
            let named = |name: &str| stored.get(&format!("{family}.{dtype}.{name}")).cloned();
            let inputs: Vec<Tensor> = (0..).map_while(|index| named(&index.to_string())).collect();
            let results: Vec<_> = cases.iter().map(|(_, op)| with_gradients(&inputs, *op)).collect();
            mark_step().unwrap();
            for ((name, _), parts) in cases.iter().zip(results) {
                let both = named(name).unwrap().to_vec::<f64>().unwrap();
                let (mut theirs, mut exact) = both.split_at(both.len() / 2);
                for (part, tensor) in parts.iter().enumerate() {
                    for (row, actual) in tensor.to_vec::<f64>().unwrap().chunks(tensor.size(-1)).enumerate() {
                        let [theirs, exact] =
                            [&mut theirs, &mut exact].map(|rest| rest.split_off(..actual.len()).unwrap());
                        let size = exact.iter().filter(|it| it.is_finite()).fold(0.0, |a, b| b.abs().max(a));
                        let allowed = tolerance * size + least;
                        if !(0..actual.len()).all(|i| is_as_near(actual[i], theirs[i], exact[i], allowed)) {
                            wrong.push(format!(
                                "{name} in {dtype}, result {part}, row {row}: {actual:?}, not {theirs:?} or {exact:?}"
                            ));
                        }
                    }
                }
                assert!(exact.is_empty(), "{name} has too few results");
            }
        }
        assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    });
}

fn with_gradients(inputs: &[Tensor], op: fn(&[Tensor]) -> Tensor) -> Vec<Tensor> {
    let (y, pullback) = vjp(inputs, op);
    assert_eq!(y.dtype(), inputs[0].dtype());
    let weights: Vec<f32> = (0..y.numel()).map(|i| (i % 3 + 1) as f32 / 2.0).collect();
    let gradients = pullback(&Tensor::from_slice(&weights, y.shape()).cast(y.dtype()));
    [vec![y], gradients].concat()
}

/// Where PyTorch's own formula cancels, and so differs from its result in `f64`, an error of that order passes too.
fn is_as_near(actual: f64, theirs: f64, exact: f64, allowed: f64) -> bool {
    let matches = |expected: f64| {
        actual == expected || (actual.is_nan() && expected.is_nan()) || (actual - expected).abs() <= allowed
    };
    matches(exact)
        || matches(theirs)
        || (theirs.is_finite() && exact.is_finite() && (actual - exact).abs() < 4.0 * (theirs - exact).abs())
}

#[test]
fn functions_of_one_number_match_at_edge_values() {
    assert_family_matches(
        "numbers",
        &[
            ("exp", |x| x[0].exp()),
            ("expm1", |x| x[0].expm1()),
            ("log", |x| x[0].log()),
            ("log1p", |x| x[0].log1p()),
            ("log2", |x| x[0].log2()),
            ("log10", |x| x[0].log10()),
            ("sqrt", |x| x[0].sqrt()),
            ("rsqrt", |x| x[0].rsqrt()),
            ("sin", |x| x[0].sin()),
            ("cos", |x| x[0].cos()),
            ("tan", |x| x[0].tan()),
            ("tanh", |x| x[0].tanh()),
            ("erf", |x| x[0].erf()),
            ("sigmoid", |x| x[0].sigmoid()),
            ("reciprocal", |x| x[0].reciprocal()),
            ("relu", |x| x[0].relu()),
            ("silu", |x| x[0].silu()),
            ("gelu", |x| x[0].gelu()),
            ("log_sigmoid", |x| x[0].log_sigmoid()),
            ("gelu_tanh", |x| x[0].gelu_tanh()),
            ("elu", |x| x[0].elu(1.7)),
            ("leaky_relu", |x| x[0].leaky_relu(0.01)),
            ("softplus", |x| x[0].softplus(100.0, 20.0)),
            ("clamp", |x| x[0].clamp(-1, 3)),
            ("power_0", |x| x[0].pow(0)),
            ("power_3", |x| x[0].pow(3)),
            ("power_-2", |x| x[0].pow(-2)),
            ("power_-5", |x| x[0].pow(-5)),
            ("power_1001", |x| x[0].pow(1001)),
            ("power_2.5", |x| x[0].pow(2.5)),
            ("times_scalar", |x| &x[0] * Tensor::new(100_000f32)),
            ("over_scalar", |x| &x[0] / Tensor::new(100_000i64)),
            ("remainder_number", |x| &x[0] % 70_000),
            ("floor_div_number", |x| x[0].floor_div(70_000)),
        ],
    );
}

#[test]
fn functions_of_two_numbers_match_at_edge_values() {
    assert_family_matches(
        "pairs",
        &[
            ("pow", |x| x[0].pow(&x[1])),
            ("atan2", |x| x[0].atan2(&x[1])),
            ("remainder", |x| &x[0] % &x[1]),
            ("maximum", |x| x[0].maximum(&x[1])),
            ("floor_div", |x| x[0].floor_div(&x[1])),
            ("huber_loss", |x| huber_loss(&x[0], &x[1], 2.5, Reduction::None).cast(x[0].dtype())),
            ("smooth_l1_loss", |x| smooth_l1_loss(&x[0], &x[1], 1e20, Reduction::None).cast(x[0].dtype())),
        ],
    );
}

#[test]
fn a_quotients_gradient_does_not_square_the_divisor() {
    assert_family_matches("pairs", &[("div", |x| &x[0] / &x[1])]);
}

/// XLA has other approximations for long arrays than for short ones.
#[test]
fn functions_that_level_off_reach_their_limits_in_long_arrays() {
    on_both(|| {
        let x = Tensor::new([-1e10f32, 1e10]).repeat(2048);
        let results = [x.erf(), x.tanh(), x.sigmoid(), x.gelu(), x.gelu_tanh(), x.silu(), x.elu(1.0)];
        let limits = [-1.0, 1.0, -1.0, 1.0, 0.0, 1.0, 0.0, 1e10, 0.0, 1e10, 0.0, 1e10, -1.0, 1e10];
        assert_close(&Tensor::stack(results, 0).i((.., ..2)), &limits, 0.0);
    });
}

#[test]
fn binary_cross_entropy_matches_at_the_ends_of_its_domain() {
    let loss = |x: &[Tensor]| binary_cross_entropy(&x[0], &x[1], Reduction::None).cast(x[0].dtype());
    assert_family_matches("probabilities", &[("binary_cross_entropy", loss)]);
}

const SPREADS: [Case; 6] = [
    ("var", |x| x[0].var(Keep(-1), 1)),
    ("std", |x| x[0].std(Keep(-1), 1)),
    ("max", |x| x[0].max(Keep(-1))),
    ("logsumexp", |x| x[0].logsumexp(Keep(-1))),
    ("softmax", |x| x[0].softmax(-1)),
    ("log_softmax", |x| x[0].log_softmax(-1)),
];

fn weight() -> Tensor {
    Tensor::arange(12) * 7.0 + 1.0
}

fn bias() -> Tensor {
    Tensor::arange(12) * -3.0
}

/// With its weights in `f64` if `x` is.
fn suited_to<M: Module>(x: &Tensor, mut layer: M) -> M {
    if x.dtype() == DType::F64 {
        layer.cast_floats(DType::F64);
    }
    layer
}

#[test]
fn statistics_and_norms_match_with_large_offsets_and_outliers() {
    let others: [Case; 7] = [
        ("mean", |x| x[0].mean(Keep(-1))),
        ("norm", |x| x[0].norm(Keep(-1))),
        ("layer_norm", |x| {
            let mut layer = LayerNorm::new(12);
            (layer.weight, layer.bias) = (weight(), Some(bias()));
            suited_to(&x[0], layer).forward(&x[0])
        }),
        ("group_norm", |x| {
            let mut layer = GroupNorm::new(2, 12);
            (layer.weight, layer.bias) = (weight(), bias());
            suited_to(&x[0], layer).forward(&x[0])
        }),
        ("rms_norm", |x| {
            let mut layer = RmsNorm::new(12).with_eps(1e-5);
            layer.weight = weight();
            suited_to(&x[0], layer).forward(&x[0])
        }),
        ("batch_norm", |x| suited_to(&x[0], BatchNorm::new(7)).forward(&x[0].t()).t()),
        ("cross_entropy", |x| {
            let loss = CrossEntropy::default().label_smoothing(0.1).reduction(Reduction::None);
            let dtype = x[0].dtype();
            loss.loss(&x[0], &Tensor::eye(12).i(..7).cast(dtype)).unsqueeze(1).cast(dtype)
        }),
    ];
    assert_family_matches("rows", &[&SPREADS[..], &others].concat());
}

#[test]
fn statistics_match_where_squares_are_out_of_range() {
    assert_family_matches("extremes", &SPREADS);
}

#[test]
fn half_precision_attention_does_not_round_its_scores() {
    on_both(|| {
        for (dtype, tolerance, _) in &FLOATS[..2] {
            let inputs = [0.0, 1.0, 2.0].map(|seed| (wave(seed, &[5, 8]) + 5.0).cast(*dtype));
            let results = |inputs: &[Tensor]| {
                Tensor::cat(with_gradients(inputs, |x| Attention::new().attend(&x[0], &x[1], &x[2])), 0)
            };
            let exact = results(&inputs.each_ref().map(|x| x.cast(DType::F64)));
            assert_close(&results(&inputs), &values(&exact), tolerance / 2.0);
        }
    });
}

#[test]
fn attention_counts_many_weights_that_are_each_too_small_to_change_its_total() {
    const KEYS: usize = 4096;
    const SMALL_SCORE: f64 = -17.0;
    on_xla(|_| {
        let is_first = Tensor::arange(KEYS).eq(0).cast(DType::F32).reshape([KEYS, 1]).expand([KEYS, 16]);
        let keys = (&is_first - 1.0) * (-SMALL_SCORE / 16.0);
        let attended = Attention::new().scale(1.0).attend(&Tensor::ones([16, 16]), &keys, &is_first);
        let first_weight = 1.0 / (1.0 + (KEYS - 1) as f64 * SMALL_SCORE.exp());
        assert_close(&attended, &[first_weight; 16 * 16], 1e-5);
    });
}

#[test]
fn logarithms_are_exact_at_powers_of_their_base() {
    on_both(|| {
        for (dtype, twos, tens) in [(DType::F16, 14, 4), (DType::F32, 126, 37), (DType::F64, 1022, 307)] {
            let [twos, tens] = [twos, tens].map(|limit| Vec::from_iter((-limit..=limit).map(f64::from)));
            let powers = |exponents: &[f64], power: fn(&f64) -> f64| {
                Tensor::new(Vec::from_iter(exponents.iter().map(power))).cast(dtype)
            };
            assert_eq!(values(&powers(&twos, |&n| 2f64.powi(n as i32)).log2()), twos);
            assert_eq!(values(&powers(&tens, |n| format!("1e{n}").parse().unwrap()).log10()), tens);
        }
    });
}

#[test]
fn equal_elements_have_no_spread_however_large() {
    on_both(|| {
        for (value, count) in [(1_000_000.3f32, 1000), (-3e38, 777), (0.1, 40_000)] {
            let (x, mut norm) = (Tensor::full(count, value), BatchNorm::new(1));
            norm.momentum = 1.0;
            let results = [
                x.layer_norm(count, 1e-5),
                x.reshape((1, 1, -1)).group_norm(1, 1e-5),
                norm.forward(&x.unsqueeze(1)),
                &*norm.running_mean - value,
                norm.running_var.0.clone(),
                x.std(.., 1),
                x.var(.., 0),
            ];
            assert_close(&Tensor::stack(results.map(|it| it.abs().max(..)), 0), &[0.0; 7], 0.0);
        }
    });
}

#[test]
fn a_norm_keeps_a_small_spread_beside_an_offset_or_an_outlier() {
    on_both(|| {
        let noise = wave(0.0, &[8192]);
        let x = Tensor::stack(
            [
                &noise + 1e6,
                noise.slice_update(0, 0, &Tensor::new([1e5f32])),
                noise.cumsum(0) + Tensor::arange(8192),
            ],
            0,
        );
        let results = |x: &Tensor| {
            let derivative = grad(x, |x| (x.layer_norm(8192, 1e-5) * noise.flip(0)).sum(..));
            Tensor::cat(
                [
                    x.layer_norm(8192, 1e-5),
                    suited_to(x, BatchNorm::new(3)).forward(&x.t()).t(),
                    derivative,
                    x.std(Keep(1), 1),
                ],
                1,
            )
        };
        assert_close(&results(&x), &values(&results(&x.cast(DType::F64))), 1e-5);
    });
}

#[test]
fn a_bias_is_added_before_the_product_is_rounded() {
    on_both(|| {
        let [x, weight, bias] = [Tensor::new([[256f32, 1.0]]), Tensor::ones([1, 2]), Tensor::new([-256f32])]
            .map(|it| it.cast(DType::BF16));
        assert_close(&x.linear(&weight, Some(&bias)), &[1.0], 0.0);
        assert_close(&x.conv(&weight.unsqueeze(0), Some(&bias), &ConvOptions::new()), &[1.0], 0.0);
        assert_close(&grad(&weight, |weight| x.linear(weight, Some(&bias))), &[256.0, 1.0], 0.0);
    });
}

#[test]
fn overlapping_windows_add_up_their_gradients_in_f32() {
    on_interpreter(|| {
        let x = Tensor::arange(599).eq(299).cast(DType::BF16);
        let derivative = grad(&x, |x| x.max_pool1d(&PoolOptions::new(300).stride(1)).sum(..));
        assert_close(&derivative.i(299), &[300.0], 0.0);
    });
}

#[test]
fn a_product_keeps_its_factors_in_order() {
    on_both(|| assert_close(&Tensor::new([1e30f32, 1e-30, 1e30, 1e-30]).prod(..), &[1.0], 1e-6));
}

#[test]
fn ties_share_a_gradient_even_if_half_precision_cannot_count_them() {
    on_both(|| {
        let derivative = grad(&Tensor::ones(1 << 16).cast(DType::F16), |x| x.max(..) * 1024.0);
        assert_close(&derivative.min(..), &[1.0 / 64.0], 0.0);
    });
}

#[test]
fn integers_compare_exactly_with_a_scalar_of_any_dtype() {
    let scalars = [
        (Tensor::new(-19i8), -19),
        (Tensor::new(257i16), 257),
        (Tensor::new(u32::MAX), u32::MAX.into()),
        (Tensor::new(-1i64), -1),
        (Tensor::new(u64::MAX), i128::from(u64::MAX)),
    ];
    let vectors = [
        (Tensor::new([1u8, 237]), [1, 237]),
        (Tensor::new([-1i8, 1]), [-1, 1]),
        (Tensor::new([0, u32::MAX]), [0, u32::MAX.into()]),
        (Tensor::new([-1, i64::MAX]), [-1, i64::MAX.into()]),
        (Tensor::new([u64::MAX - 1, u64::MAX]), [i128::from(u64::MAX) - 1, u64::MAX.into()]),
    ];
    on_both(|| {
        let (mut actual, mut expected) = (Vec::new(), Vec::new());
        for ((x, elements), (y, scalar)) in vectors.iter().flat_map(|x| scalars.iter().map(move |y| (x, y))) {
            actual.extend([x.le(y), x.eq(y), y.lt(x)]);
            expected.extend(
                [i128::le, i128::eq, i128::gt].iter().flat_map(|op| elements.map(|it| op(&it, scalar))),
            );
        }
        assert_eq!(Tensor::cat(actual, 0).to_vec::<bool>().unwrap(), expected);
    });
}

#[test]
fn a_scalar_out_of_range_does_not_wrap_before_it_is_used() {
    on_both(|| {
        let (x, low, high) = (Tensor::new([1u8, 200]), Tensor::new(-19i8), Tensor::new(300i64));
        let results = [x.maximum(&low), x.minimum(&high), x.clamp(&low, &high), &x % &high];
        assert_eq!(Tensor::cat(results, 0).to_vec::<u8>().unwrap(), [1, 200].repeat(4));
        assert_eq!(x.floor_div(&high).to_vec::<u8>().unwrap(), [0, 0]);
        assert_eq!(x.pow(Tensor::new(256i64)).to_vec::<u8>().unwrap(), [1, 0]);
        assert_close(&l1_loss(&x, &x.flip(0), Reduction::None), &[199.0; 2], 0.0);
        assert!(panic_message(|| x.masked_fill(&x.eq(1), NAN)).contains("NaN is out of range for u8"));
    });
}

#[test]
fn integer_powers_wrap_as_products_do() {
    on_both(|| {
        let powers = Tensor::new([2i64, 3, -7]).pow(Tensor::new([64i64, 100, 1001]));
        assert_eq!(powers.to_vec::<i64>().unwrap(), [0, 3i64.wrapping_pow(100), (-7i64).wrapping_pow(1001)]);
    });
}

#[test]
fn categorical_ignores_an_offset_and_refuses_a_row_without_probabilities() {
    on_both(|| {
        let draw = |logit: f32| {
            markstep::seed(3);
            Tensor::full([64, 4], logit).categorical().to_vec::<i64>()
        };
        assert_eq!([1e9, f32::MIN].map(|it| draw(it).unwrap()), [0.0; 2].map(|it| draw(it).unwrap()));
        assert!(draw(f32::NAN).is_err() && draw(f32::NEG_INFINITY).is_err());
    });
}

#[test]
fn randint_is_uniform_over_a_huge_range() {
    on_both(|| {
        markstep::seed(0);
        let samples = Tensor::randint(i64::MIN..1 << 62, 20_000);
        let shares = [samples.lt(-1i64 << 62), samples.lt(0), samples.lt(1i64 << 62), (&samples % 2).eq(0)];
        assert_close(&Tensor::stack(shares, 0).mean(1), &[1.0 / 3.0, 2.0 / 3.0, 1.0, 0.5], 0.01);
    });
}

#[test]
fn dropout_hides_no_overflow() {
    on_both(|| assert_close(&Tensor::new([INF, NAN, 1.0]).dropout(1.0), &[NAN, NAN, 0.0], 0.0));
}

#[test]
fn clipping_keeps_half_precision_gradients_whose_factor_underflows() {
    on_both(|| {
        let mut grads = Gradients::from_iter([("w".into(), Tensor::full(16, 60_000f32).cast(DType::F16))]);
        assert_close(&grads.clip_norm(1.0 / 256.0), &[240_000.0], 1e-6);
        assert_eq!(grads["w"].dtype(), DType::F16);
        assert_close(&grads["w"], &[1.0 / 1024.0; 16], 0.0);
    });
}

#[test]
fn adam_steps_when_only_the_square_of_the_gradient_overflows() {
    on_both(|| {
        let mut weight = Tensor::new(1f32);
        let (_, grads) = value_and_grad(&mut weight, |weight| &*weight * 1e20);
        Adam::new(0.25).step(&mut weight, grads);
        assert_close(&weight, &[0.75], 1e-6);
    });
}

#[test]
fn an_embedding_scales_rows_and_gradients_in_f32() {
    on_both(|| {
        let mut table = Embedding::new(2, 2);
        table.weight = Tensor::new([[300f32, 400.0], [0.0, 0.0]]).cast(DType::F16);
        table.max_norm = Some(5.0);
        assert_close(&table.forward(&Tensor::new(0)), &[3.0, 4.0], 0.0);
        table.norm_type = INF;
        assert_close(&table.forward(&Tensor::new(0)), &[3.75, 5.0], 0.0);

        (table.max_norm, table.padding_index, table.scale_grad_by_freq) = (None, Some(1), true);
        // The square root's gradient is infinite in the padding row.
        let indices = Tensor::arange(65_537).eq(0).cast(DType::I64);
        let (_, grads) = value_and_grad(&mut table, |table| {
            let rows = table.forward(&indices).cast(DType::F32);
            rows.i(0).sqrt().sum(..) + rows.sum(..)
        });
        assert_close(&grads["weight"], &[1.0, 1.0, 0.0, 0.0], 0.0);
    });
}

#[test]
fn half_precision_state_is_rounded_once_a_step() {
    on_both(|| {
        let (x, half) = (wave(0.0, &[64, 4]).cast(DType::BF16), |x: &Tensor| x.cast(DType::BF16));
        let mut norms = [BatchNorm::new(4), BatchNorm::new(4)];
        let running = half(&(wave(1.0, &[4]) * 100.0));
        (norms[0].running_mean.0, norms[1].running_mean.0) = (running.clone(), running.cast(DType::F32));
        norms.iter_mut().for_each(|norm| _ = norm.forward(&(&x + 77.0)));
        assert_eq!(values(&norms[0].running_mean), values(&half(&norms[1].running_mean)));

        // With these weights the products are exact.
        let mut cell = LstmCell::new(4, 4);
        (cell.weight_ih, cell.weight_hh) = (Tensor::eye(4).repeat([4, 1]), Tensor::eye(4).repeat([4, 1]));
        (cell.bias_ih, cell.bias_hh) = (Tensor::zeros(16), Tensor::zeros(16));
        let step = |x: &Tensor| Tensor::stack(<[_; 2]>::from(cell.forward(x, &(x.flip(0), x.flip(1)))), 0);
        assert_eq!(values(&step(&x)), values(&half(&step(&x.cast(DType::F32)))));
    });
}

#[test]
fn a_norm_rounds_after_its_scale_and_shift() {
    on_interpreter(|| {
        let (mut layer, mut rms) = (LayerNorm::new(12), RmsNorm::new(12));
        (layer.weight, layer.bias, rms.weight) = (weight(), Some(bias()), weight());
        let (x, both) =
            (wave(0.0, &[4, 12]), |x: &Tensor| Tensor::cat([layer.forward(x), rms.forward(x)], 0));
        let x = x.cast(DType::BF16);
        assert_eq!(values(&both(&x)), values(&both(&x.cast(DType::F32)).cast(DType::BF16)));
    });
}

#[test]
fn losses_of_integers_are_exact() {
    on_both(|| {
        let l1 = |a: Tensor, b: Tensor| l1_loss(&a, &b, Reduction::None);
        assert_eq!(
            l1(Tensor::new([16_777_217i64]), Tensor::new([16_777_216i64])).to_vec::<i64>().unwrap(),
            [1]
        );
        assert_eq!(l1(Tensor::new([3u64]), Tensor::new([u64::MAX])).to_vec::<u64>().unwrap(), [u64::MAX - 3]);
    });
}

#[test]
fn a_variance_has_its_curvature_at_zero() {
    on_both(|| {
        let (x, direction) = (Tensor::new([0f32; 4]), Tensor::new([1f32, 0.0, 0.0, 0.0]));
        let product = grad(&x, |x| (grad(x, |x| x.var(.., 1)) * &direction).sum(..));
        assert_close(&product, &[0.5, -1.0 / 6.0, -1.0 / 6.0, -1.0 / 6.0], 1e-6);
    });
}

/// Few distinct numbers, so that many are tied, and runs of NaN and of infinities.
fn tied(len: usize, seed: usize) -> Vec<f32> {
    let number = |index: usize| match ((index / 23 + seed) % 5, (index + seed).pow(2) * 48_271 % 65_521 % 40)
    {
        (0, _) if seed.is_multiple_of(3) => f32::NAN,
        (1, 0) if seed % 3 < 2 => f32::NAN,
        (2, _) if seed.is_multiple_of(2) => f32::NEG_INFINITY,
        (_, 1) => f32::INFINITY,
        (_, number) => (number % 7) as f32 - 3.0,
    };
    (0..len).map(number).collect()
}

#[test]
fn topk_is_the_start_of_its_sort() {
    use markstep::Order::{Ascending, Descending};
    let check = |x: Tensor, k: usize| {
        for order in [Ascending, Descending] {
            assert_eq!(
                values(&x.topk(k, 1, order).1),
                values(&x.argsort(1, order).narrow(1, 0, k)),
                "{k} of {x:?}"
            );
        }
    };
    let rows = |len: usize| Tensor::stack((0..6).map(|seed| Tensor::new(tied(len, seed))), 0);
    on_both(|| [(1_003, 5), (9, 4)].into_iter().for_each(|(len, k)| check(rows(len), k)));
    on_interpreter(|| {
        for (len, k) in [(2, 1), (5, 4), (200, 3), (320, 5), (333, 5), (2_000, 30), (500, 0)] {
            check(rows(len), k);
            check(rows(len).reshape([2, 3, len]).t(), k);
            check(rows(len).gt(2), k);
            check(rows(len).gt(0).cast(DType::U8), k);
        }
        let mut late = vec![f32::NAN; 400];
        late[250] = f32::INFINITY;
        [2, 5].into_iter().for_each(|k| check(Tensor::from_slice(&late, [1, 400]), k));
    });
}

#[test]
fn a_wide_window_pools_as_a_walk_along_it_does() {
    let cases =
        (4..14).flat_map(|taps| (1..6).flat_map(move |stride| [1, 2, 3].map(|it| (taps, stride, it))));
    for (seed, (taps, stride, dilation)) in cases.enumerate() {
        let (padding, len) = (seed % 3, (taps - 1) * dilation + 1 + seed % 4 * 7);
        let (row, options) = (tied(len, seed), PoolOptions::new([1, taps]).stride(stride).dilation(dilation));
        let (options, x) = (options.padding([0, padding]), Tensor::from_slice(&row, [1, len]));
        let (peaks, places) = x.max_pool2d_with_indices(&options);
        let windows = (0..peaks.size(1)).map(|window| {
            let places =
                (0..taps).filter_map(move |tap| (window * stride + tap * dilation).checked_sub(padding));
            places.filter(|&place| place < len)
        });
        let wins = |best: usize, place: usize| {
            if row[place] > row[best] || row[place].is_nan() { place } else { best }
        };
        let expected: Vec<usize> = windows.clone().map(|window| window.reduce(wins).unwrap()).collect();
        let sums: Vec<f64> = windows.map(|window| window.sum::<usize>() as f64).collect();
        on_interpreter(|| {
            assert_eq!(values(&places), Vec::from_iter(expected.iter().map(|&place| place as f64)));
            let expected =
                format!("{:?}", Vec::from_iter(expected.iter().map(|&place| f64::from(row[place]))));
            [peaks, x.max_pool2d(&options)]
                .iter()
                .for_each(|it| assert_eq!(format!("{:?}", values(it)), expected));
            let ramp = Tensor::arange(len).cast(DType::F32).unsqueeze(0);
            assert_eq!(values(&ramp.avg_pool2d(&options.clone().divisor(1))), sums);
        });
    }
}
