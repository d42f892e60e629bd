//! Mixed precision. The dtypes are those of PyTorch's lists for CUDA, in `aten/src/ATen/autocast_mode.h`.

use markstep::DType::{BF16, F16, F32, F64, I32};
use markstep::nn::{self, GroupNorm, Gru, GruCell, KvCache, Lstm, LstmCell, RmsNorm, Rnn, RnnCell};
use markstep::optim::Muon;
use markstep::prelude::*;
use markstep::{GridOptions, ResizeOptions, cond, jvp, linalg, recompute, scan, vmap, while_loop};

use crate::helpers::*;
use crate::hlo::products::pending_products;

/// An op, by its text, of a `[2, 4, 4]` tensor.
type Case = (&'static str, fn(&Tensor) -> Tensor);

macro_rules! cases {
    ($x:ident: $($op:expr,)*) => { &[$((stringify!($op), |$x| $op)),*] };
}

fn weight(shape: &[usize]) -> Tensor {
    wave(1.0, shape)
}

fn labels() -> Tensor {
    Tensor::full([2, 4], 1i64)
}

const IN_HALF: &[Case] = cases![x:
    x.matmul(&weight(&[4, 3])),
    x.linear(&weight(&[3, 4]), Some(&weight(&[3]))),
    Tensor::einsum("bij,jk->bik", [x, &weight(&[4, 3])]),
    x.conv(&weight(&[3, 4, 2]), Some(&weight(&[3])), &ConvOptions::new()),
    x.conv_transpose(&weight(&[4, 3, 2]), None, &ConvOptions::new()),
    Linear::new(4, 3).forward(x),
    Conv::new(4, 3, [2], ConvOptions::new()).forward(x),
    Attention::new().causal(true).attend(x, &weight(&[2, 4, 4]), &weight(&[2, 4, 4])),
    Attention::new().mask(&weight(&[4, 4])).attend(x, x, x),
    MultiheadAttention::new(4, 2).forward(x, &Attention::new()),
    LstmCell::new(4, 3).forward(&x.i(0), &(weight(&[4, 3]), weight(&[4, 3]))).1,
    GruCell::new(4, 3).forward(&x.i(0), &weight(&[4, 3])),
    RnnCell::new(4, 3).forward(&x.i(0), &weight(&[4, 3])),
    Lstm::new(4, 3, 2).forward(x, None).1.1,
    Gru::new(4, 3, 1).forward(x, Some(&weight(&[1, 2, 3]))).0,
    Rnn::new(4, 3, 1).forward(x, None).0,
];

const IN_F32: &[Case] = cases![x:
    x.exp(), x.expm1(), x.log(), x.log2(), x.log10(), x.log1p(), x.erfinv(), x.tan(), x.reciprocal(), x.rsqrt(),
    x.square(), x.pow(3), x.pow(0.5), x.pow(x), Tensor::new(2f32).pow(x), x.softplus(1.0, 20.0),
    x.softmax(-1), x.log_softmax(-1), x.logsumexp(-1), x.sum(..), x.prod(0), x.cumsum(1), x.cumprod(1), x.norm(-1),
    x.layer_norm(4, 1e-5), x.group_norm(2, 1e-5), x.rms_norm(4, 1e-5),
    LayerNorm::new(4).forward(x), GroupNorm::new(2, 4).forward(x), RmsNorm::new(4).forward(x),
    x.cdist(&weight(&[3, 4]), 2.0), x.interpolate(&ResizeOptions::scale(2.0)),
    cross_entropy(x, &labels()), nn::nll_loss(x, &labels(), Reduction::Mean), nn::kl_div(x, x, Reduction::None),
    mse_loss(x, x, Reduction::None), nn::l1_loss(x, x, Reduction::Sum), nn::huber_loss(x, x, 1.0, Reduction::Mean),
    nn::smooth_l1_loss(x, x, 1.0, Reduction::Mean), nn::BceWithLogits::default().loss(x, x),
];

/// Each has one operand in `f32`.
const PROMOTING: &[Case] = cases![x:
    x.atan2(weight(&[4])),
    x.scatter_add(1, &labels().unsqueeze(1), &weight(&[2, 1, 4])),
    weight(&[2, 4, 4]).index_add(0, &Tensor::new([1, 0]), x),
    x.index_put([Tensor::new([1])], weight(&[4, 4]), false),
    x.grid_sample(&weight(&[2, 3, 1]), &GridOptions::new()),
    Tensor::cat([x, &weight(&[1, 4, 4])], 0),
    x + weight(&[4]),
];

const UNLISTED: &[Case] = cases![x:
    x.relu(), x.gelu(), x.gelu_tanh(), x.silu(), x.sigmoid(), x.log_sigmoid(), x.elu(1.0), x.tanh(), x.sqrt(), x.erf(),
    x.lgamma(), x.digamma(), x.mean(-1), x.var(-1, 1), x.std(-1, 1), x.max(-1), x * 2.0, x.dropout(0.0),
    x.i((0, 0)).outer(&x.i((0, 1))), BatchNorm::new(4).forward(x), nn::Rotary::new(100.0).apply(x, 1),
    x.index_put([Tensor::new([1])], Tensor::arange(4), false),
    x.scatter_add(1, &labels().unsqueeze(1), x), x.slice_update(0, 1, &x.i(..1)),
];

fn input(dtype: DType) -> Tensor {
    (wave(0.0, &[2, 4, 4]) * 0.4 + 0.5).cast(dtype)
}

/// `expected` gives the result's dtype from autocast's and the input's.
#[track_caller]
fn assert_dtypes(cases: &[Case], expected: fn(DType, DType) -> DType) {
    for (name, op) in cases {
        for half in [BF16, F16] {
            for dtype in [BF16, F16, F32] {
                let result = autocast(half, || op(&input(dtype)));
                assert_eq!(result.dtype(), expected(half, dtype), "{name} of {dtype} under {half}");
            }
        }
    }
}

#[test]
fn each_op_gives_the_dtype_that_pytorch_gives() {
    on_interpreter(|| {
        assert_dtypes(IN_HALF, |half, _| half);
        assert_dtypes(IN_F32, |_, _| F32);
        assert_dtypes(PROMOTING, |_, _| F32);
        assert_dtypes(UNLISTED, |_, dtype| dtype);
    });
}

#[test]
fn an_op_gives_what_it_gives_for_operands_that_were_cast() {
    let same = |(name, op): &Case, given: DType, cast: DType| {
        let x = input(BF16);
        markstep::seed(1);
        let actual = values(&autocast(BF16, || op(&x.cast(given))));
        markstep::seed(1);
        assert_eq!(actual, values(&op(&x.cast(cast))), "{name}");
    };
    on_interpreter(|| {
        IN_F32.iter().for_each(|case| same(case, BF16, F32));
        UNLISTED.iter().for_each(|case| same(case, BF16, BF16));
        let layers = IN_HALF.iter().filter(|(name, _)| name.contains("::new(4") && !name.contains("weight"));
        layers.for_each(|case| same(case, F32, BF16));
    });
}

#[test]
fn doubles_and_integers_are_left_alone() {
    on_interpreter(|| {
        autocast(BF16, || {
            for dtype in [F64, I32] {
                assert_eq!(input(dtype).matmul(&input(dtype)).dtype(), dtype);
            }
            assert_eq!(input(F64).softmax(-1).dtype(), F64);
            assert_eq!(input(I32).pow(2).dtype(), I32);
            assert!(panic_message(|| input(F64).matmul(&input(F32))).contains("the dtypes must be equal"));
        });
    });
}

#[test]
fn it_nests_keeps_to_its_thread_and_ends_with_a_panic() {
    let in_force = || on_interpreter(|| input(F32).matmul(&input(F32)).dtype());
    autocast(BF16, || {
        assert_eq!([autocast(F16, in_force), autocast(None, in_force), in_force()], [F16, F32, BF16]);
        assert_eq!(std::thread::spawn(in_force).join().unwrap(), F32);
        panic_message(|| autocast(F16, || panic!("inside")));
        assert_eq!(in_force(), BF16);
    });
    assert_eq!(in_force(), F32);
    assert!(panic_message(|| autocast(F32, || ())).contains("BF16 or F16"));
}

#[test]
fn gradients_rules_linear_algebra_and_optimizers_ignore_it() {
    let compute = || {
        let mut matrix = weight(&[4, 4]) + Tensor::eye(4) * 3;
        let loss = |a: &Tensor| {
            let solved = linalg::inv(&linalg::qr(a).1);
            let rule = |x: &Tensor| x.detach().with_grad([x], |grad, y| [grad.matmul(y)]);
            let half = vmap(&solved.unsqueeze(0), rule).cast(BF16);
            autocast(None, || rule(a).matmul(a).sum(..) + half.exp().softmax(-1).log().sum(..))
        };
        let (_, tangent) = jvp(&matrix, &weight(&[4, 4]), loss);
        let (_, gradients) = value_and_grad(&mut matrix, |a| loss(a));
        Muon::new(0.1).step(&mut matrix, gradients);
        [values(&tangent), values(&matrix)]
    };
    // Each thread traces its composites anew.
    let inside = std::thread::spawn(move || on_interpreter(|| autocast(BF16, compute))).join().unwrap();
    assert_eq!(inside, on_interpreter(compute));
}

#[test]
fn what_a_rule_returns_is_cast_to_the_precision_of_its_input() {
    let straight_through = |x: &Tensor| {
        autocast(BF16, || x.matmul(&Tensor::eye(2)).round().with_grad([x], |grad, _| [grad * 2.0]))
    };
    on_interpreter(|| {
        let x = weight(&[2, 2]);
        let plain = grad(&x, |x| straight_through(x).sum(..));
        let mapped = grad(&x, |x| vmap(x, straight_through).sum(..));
        let (_, tangent) = jvp(&x, &Tensor::ones([2, 2]), straight_through);
        for (result, dtype) in [(plain, F32), (mapped, F32), (tangent, BF16)] {
            assert_eq!((result.dtype(), values(&result)), (dtype, vec![2.0; 4]));
        }
    });
}

#[test]
fn transforms_keep_what_was_in_force_when_they_ran_their_closure() {
    type Transform = fn(&Tensor, &dyn Fn(&Tensor) -> Tensor) -> Tensor;
    let transforms: [Transform; 4] = [
        |x, f| recompute(|| f(x)),
        |x, f| vmap(x, f),
        |x, f| scan(&x.i(0), x, |carry, row| (f(&(carry + row)), ())).0,
        |x, f| markstep::jit(f)(x),
    ];
    on_interpreter(|| {
        for transform in transforms {
            let mut layer = Linear::new(4, 4);
            let _alive = value_and_grad(&mut layer, |layer| {
                autocast(BF16, || transform(&input(F32), &|x| layer.forward(x).tanh())).sum(..)
            });
            let products = pending_products();
            assert!(
                products.len() >= 2 && products.iter().all(|[operands, _]| *operands == BF16),
                "{products:?}"
            );
        }
    });
}

#[test]
fn a_carry_that_starts_in_f32_stays_so() {
    on_interpreter(|| {
        let halve = |x: Tensor| x.matmul(&(Tensor::eye(2) * 0.5));
        let last = autocast(BF16, || while_loop(&Tensor::ones(2), |x| x.i(0).gt(0.2), halve));
        assert_eq!((last.dtype(), values(&last)), (F32, vec![0.125; 2]));
    });
}

#[test]
fn a_carry_that_a_step_widens_starts_in_f32() {
    // The fraction is lost in half precision. The second tensor is widened only once the first is.
    let step = |(a, _): (Tensor, Tensor)| (a.sum(0).unsqueeze(0) + 1.0 / 1024.0, a);
    on_interpreter(|| {
        let start = (Tensor::ones(1).cast(BF16), Tensor::ones(1).cast(BF16));
        let scanned = autocast(BF16, || scan(&start, &Tensor::arange(4), |carry, _| (step(carry), ())).0);
        let looped = autocast(BF16, || while_loop(&start, |(a, _)| a.lt(1.0035), step));
        for (a, b) in [scanned, looped] {
            assert_eq!([values(&a), values(&b)], [[1.0 + 4.0 / 1024.0], [1.0 + 3.0 / 1024.0]]);
        }
    });
}

#[test]
fn branches_that_differ_in_precision_give_f32() {
    on_interpreter(|| {
        for (flag, expected) in [(true, [2.0, 1.0]), (false, [1.0, 2.0])] {
            let mut x = Tensor::ones([1, 1]);
            let (_, gradients) = value_and_grad(&mut x, |x| {
                let double = || x.matmul(&Tensor::full([1, 1], 2f32));
                let (a, b, both_half) = autocast(BF16, || {
                    cond(
                        &Tensor::new(flag),
                        || (double(), x.clone(), double()),
                        || (x.clone(), double(), double()),
                    )
                });
                assert_eq!([a.dtype(), b.dtype(), both_half.dtype()], [F32, F32, BF16]);
                assert_eq!([value(&a), value(&b)], expected);
                a.sum(..)
            });
            assert_eq!(value(gradients.get("").unwrap()), expected[0]);
        }
    });
}

#[test]
fn a_weight_that_is_used_often_is_cast_once_and_its_gradient_is_summed_in_f32() {
    on_both(|| {
        let mut weight = Tensor::ones([1, 1]);
        let (_, gradients) = value_and_grad(&mut weight, |weight| {
            autocast(BF16, || [256.0, 1.0, 0.5].map(|x| Tensor::new([x as f32]).matmul(weight).sum(..)))
                .iter()
                .sum()
        });
        assert_eq!(values(gradients.get("").unwrap()), [257.5]);
    });
    on_interpreter(|| {
        let (x, weight) = (weight(&[2, 5]), weight(&[5, 5]));
        let _alive = autocast(BF16, || (0..3).fold(x, |x, _| x.matmul(&weight).tanh()));
        let text = pending_programs();
        assert_eq!(text.lines().filter(|line| line.ends_with(": bf16[5, 5]")).count(), 1, "{text}");
    });
}

#[test]
fn a_cache_takes_queries_and_keys_of_any_precision() {
    on_both(|| {
        let (attention, x) = (Attention::new().causal(true), input(BF16).unsqueeze(0));
        let expected = values(&attention.attend(&x, &x, &x).i((.., .., 3..)));
        let (prompt, token) = (x.i((.., .., ..3)), x.i((.., .., 3..)).cast(F32));
        for stored in [BF16, F32] {
            let (mut cache, prompt) = (KvCache::new(8), prompt.cast(stored));
            let _ = cache.attend(&attention, &prompt, &prompt, &prompt);
            let attended = autocast(BF16, || cache.attend(&attention, &token, &token, &token));
            assert_eq!(attended.dtype(), BF16);
            assert_close(&attended, &expected, 1e-2);
        }
    });
}

#[test]
fn a_token_model_with_f32_weights_learns_with_no_casts() {
    on_xla(|_| {
        markstep::seed(0);
        let block = nn::TransformerEncoderLayer::new(16, 2, 32).with_dropout(0.0).norm_first(true);
        let mut model = (Embedding::new(8, 16), block, Linear::new(16, 8));
        let (tokens, mut optimizer) = (Tensor::arange(8).unsqueeze(0), AdamW::new(2e-2));
        let loss = |(table, block, head): &mut (Embedding, nn::TransformerEncoderLayer, Linear)| {
            let x = block.forward(&table.forward(&tokens), &Attention::new().causal(true));
            cross_entropy(&head.forward(&x).i(0), &((&tokens + 1) % 8).i(0))
        };
        let losses =
            Vec::from_iter((0..20).map(|_| autocast(BF16, || train(&mut model, &mut optimizer, loss))));
        assert!(losses[0] > 1.5 && losses[19] < 0.1, "{losses:?}");
        assert!(model.named_tensors().iter().all(|(_, tensor)| tensor.dtype() == F32));
    });
}
