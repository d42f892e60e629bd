//! What only a GPU can show: that its own forms of ops give the interpreter's results, at sizes large enough to get those forms.
//!
//! `.ci/gpu` runs these. They pass on any device.

use markstep::nn::{KvCache, RmsNorm};
use markstep::prelude::*;
use markstep::{Order, scan, vjp, while_loop};

use crate::helpers::*;

/// Each result in `bf16` is rounded by up to 0.4%, and a gradient has passed through several.
const HALF: f64 = 0.02;
const SINGLE: f64 = 2e-5;
const EXACT: f64 = 0.0;

/// Collects the cases that disagree, so that one run on a rented machine shows them all.
#[derive(Default)]
struct Cases {
    failures: Vec<String>,
}

impl Cases {
    /// `tolerance` bounds the length of each result's error, as a share of the result's length.
    fn check(&mut self, title: &str, tolerance: f64, body: impl Fn() -> Vec<Tensor>) {
        let evaluate = || {
            let results = Vec::from_iter(body().iter().map(|it| it.cast(DType::F64)));
            mark_step()?;
            results.iter().map(Tensor::to_vec::<f64>).collect::<markstep::Result<Vec<_>>>()
        };
        let expected = on_interpreter(evaluate).unwrap();
        let actual = match on_xla(|_| evaluate()) {
            Ok(actual) => actual,
            Err(error) => return self.failures.push(format!("{title}: {error}")),
        };
        for (number, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
            let error = relative_error(actual, expected);
            if error > tolerance {
                self.failures.push(format!("{title}: result {number} is off by {error:.2e}"));
            }
        }
    }

    #[track_caller]
    fn finish(self) {
        assert!(self.failures.is_empty(), "{}", self.failures.join("\n"));
    }
}

/// Infinite if the two differ in what is not finite.
fn relative_error(actual: &[f64], expected: &[f64]) -> f64 {
    let mut error = 0.0;
    let mut length = f64::MIN_POSITIVE;
    for (a, e) in actual.iter().zip(expected) {
        if a.is_finite() && e.is_finite() {
            error += (a - e).powi(2);
            length += e * e;
        } else if a != e && !(a.is_nan() && e.is_nan()) {
            return f64::INFINITY;
        }
    }
    (error / length).sqrt()
}

/// Values from -1 to 1 without a pattern, which would make products cancel.
fn noise(seed: u64, shape: &[usize]) -> Tensor {
    let element = |index: u64| {
        let bits = xxhash_rust::xxh3::xxh3_64_with_seed(&index.to_le_bytes(), seed);
        (bits >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    Tensor::from_slice(&Vec::from_iter((0..shape.iter().product::<usize>() as u64).map(element)), shape)
}

/// The result of `f` on noise of these shapes, and then its gradients.
fn trained(dtype: DType, shapes: &[&[usize]], f: impl FnOnce(&[Tensor]) -> Tensor) -> Vec<Tensor> {
    let inputs = Vec::from_iter((0..).zip(shapes).map(|(seed, shape)| noise(seed, shape).cast(dtype)));
    mark_step().unwrap();
    let (result, pull) = vjp(&inputs, f);
    let gradients = pull(&noise(99, result.shape()).cast(result.dtype()));
    [vec![result], gradients].concat()
}

fn tolerance_of(dtype: DType) -> f64 {
    if dtype == DType::F32 { SINGLE } else { HALF }
}

#[test]
#[ignore = "is for a GPU"]
fn products_with_what_follows_them() {
    type Epilogue = fn(Tensor, &Tensor) -> Tensor;
    let epilogues: [(&str, Epilogue); 4] = [
        ("gelu", |y, _| y.gelu_tanh()),
        ("a residual", |y, residual| y + residual),
        ("a gate", |y, gate| y.silu() * gate),
        ("a transposed residual", |y, residual| (y.relu() + residual.t()).t()),
    ];
    let mut cases = Cases::default();
    for ((name, epilogue), dtype) in epilogues.into_iter().zip([DType::BF16, DType::F16].into_iter().cycle())
    {
        cases.check(name, HALF, || {
            let shapes = [&[1030, 64][..], &[1030, 64], &[1030], &[1030, 1030]];
            trained(dtype, &shapes, |x| epilogue(x[0].linear(&x[1], Some(&x[2])), &x[3]))
        });
    }
    cases.finish();
}

#[test]
#[ignore = "is for a GPU"]
fn products_that_cublas_could_take_with_more() {
    let mut cases = Cases::default();
    for (dtype, side) in [(DType::BF16, 1024), (DType::F16, 1024), (DType::BF16, 24)] {
        // The bias is most of the result, so that a wrong one shows.
        cases.check(&format!("a bias and a residual of {side} in {dtype}"), HALF, || {
            let shapes = [&[side, 64][..], &[side, 64], &[side], &[side, side]];
            let [x, weight, bias, residual] = [0, 1, 2, 3].map(|it| noise(it as u64, shapes[it]).cast(dtype));
            let bias = bias * 20.0;
            let wide = residual.cast(DType::F32);
            mark_step().unwrap();
            let sums = vec![
                x.linear(&weight, Some(&bias)) + &residual,
                (weight.linear(&x, None) + &bias).cast(DType::F32) + wide,
            ];
            mark_step().unwrap();
            sums
        });
    }
    for (dtype, side) in [(DType::BF16, 1024), (DType::F32, 24)] {
        cases.check(&format!("a NaN before a ReLU in {dtype}"), tolerance_of(dtype), || {
            let x = Tensor::arange(side).unsqueeze(1).eq(3).if_else(f32::NAN, noise(0, &[side, 64]));
            let [x, weight, bias] = [x, noise(1, &[side, 64]), noise(2, &[side])].map(|it| it.cast(dtype));
            mark_step().unwrap();
            vec![x.linear(&weight, Some(&bias)).relu()]
        });
    }
    for dtype in [DType::F32, DType::BF16] {
        cases.check("one row", tolerance_of(dtype), || {
            trained(dtype, &[&[1, 2048], &[300, 2048]], |x| x[0].linear(&x[1], None))
        });
    }
    cases.finish();
}

#[test]
#[ignore = "is for a GPU"]
fn norms_and_softmaxes() {
    let mut cases = Cases::default();
    for (dtype, rows, len) in [(DType::BF16, 300, 768), (DType::F32, 70, 897), (DType::F16, 2, 16_384)] {
        type Function<'a> = &'a dyn Fn(&Tensor) -> Tensor;
        let functions: [(&str, Function); 4] = [
            ("layer norm", &|x| LayerNorm::new(len).forward(x)),
            ("RMS norm", &|x| RmsNorm::new(len).forward(x)),
            ("softmax", &|x| (x * 4.0).softmax(-1) * len as f64),
            ("log softmax", &|x| x.log_softmax(-1)),
        ];
        let all = |x: &Tensor| functions.iter().map(|(_, f)| f(x)).collect::<Vec<_>>();
        for (name, function) in functions {
            let title = format!("{name} of {rows} by {len} in {dtype}");
            cases.check(&title, tolerance_of(dtype), || trained(dtype, &[&[rows, len]], |x| function(&x[0])));
        }
        cases.check(&format!("rows of {len} that are not finite"), tolerance_of(dtype), || {
            let firsts = Tensor::new([0.5, f32::NAN, f32::INFINITY, f32::NEG_INFINITY]).unsqueeze(1);
            let x = Tensor::cat([firsts, noise(0, &[4, len - 1])], 1).cast(dtype);
            mark_step().unwrap();
            all(&x)
        });
    }
    cases.check("cross entropy", HALF, || {
        trained(DType::BF16, &[&[256, 64], &[5003, 64]], |x| {
            cross_entropy(&x[0].linear(&x[1], None).cast(DType::F32), &(Tensor::arange(256) * 19))
        })
    });
    cases.finish();
}

#[test]
#[ignore = "is for a GPU"]
fn quantized_weights() {
    let mut cases = Cases::default();
    for format in crate::tensor::quantization::FORMATS {
        let weights = on_interpreter(|| noise(0, &[130, 1024]).quantize(format).unwrap());
        cases.check(&format!("{format:?}"), SINGLE, || {
            let products = [1, 3, 8, 9].map(|rows| noise(1, &[rows, 1024]).linear(&weights, None));
            [&products[..], &[weights.index_select(0, &Tensor::new([5i64, 129]))]].concat()
        });
        cases.check(&format!("{format:?} in bf16"), HALF, || {
            let product = |rows| autocast(DType::BF16, || noise(1, &[rows, 1024]).linear(&weights, None));
            [1, 8, 40].map(product).into()
        });
    }
    cases.finish();
}

#[test]
#[ignore = "is for a GPU"]
fn convolutions_and_pools() {
    let plain = || ConvOptions::new().padding(1);
    let mut cases = Cases::default();
    for dtype in [DType::F32, DType::BF16] {
        for (options, filter) in [
            (plain(), [16, 8, 3, 3]),
            (plain().stride(2).dilation(2), [16, 8, 3, 3]),
            (plain().groups(2), [16, 4, 3, 3]),
            (plain().groups(8), [16, 1, 3, 3]),
            (plain().groups(8).stride(2), [8, 1, 3, 3]),
            (plain().groups(2).stride(2).dilation(2), [16, 4, 3, 3]),
            (ConvOptions::new().groups(2).stride(2), [16, 4, 1, 1]),
        ] {
            cases.check(&format!("{options:?} in {dtype}"), tolerance_of(dtype), || {
                trained(dtype, &[&[2, 8, 14, 15], &filter, &filter[..1]], |x| {
                    x[0].conv(&x[1], Some(&x[2]), &options)
                })
            });
        }
        cases.check(&format!("a NaN before a ReLU in {dtype}"), tolerance_of(dtype), || {
            let image = noise(0, &[2, 8, 14, 15]);
            let image = image.gt(0.995).if_else(f32::NAN, &image);
            let [image, filter, bias] =
                [image, noise(1, &[16, 8, 3, 3]), noise(2, &[16])].map(|it| it.cast(dtype));
            mark_step().unwrap();
            vec![image.conv(&filter, Some(&bias), &plain()).relu()]
        });
        cases.check(&format!("a pool in {dtype}"), tolerance_of(dtype), || {
            let options = PoolOptions::new(3).stride(2).padding(1);
            trained(dtype, &[&[2, 8, 14, 15]], |x| x[0].max_pool2d(&options))
        });
    }
    cases.finish();
}

#[test]
#[ignore = "is for a GPU"]
fn attention_over_many_blocks_and_from_a_cache() {
    let causal = || Attention::new().causal(true);
    let mut cases = Cases::default();
    for (name, attention, len, width) in [
        ("causal", causal(), 300, 64),
        ("an odd length", Attention::new(), 131, 128),
        ("a window", causal().window(100), 300, 32),
        ("wide heads", causal(), 70, 256),
    ] {
        cases.check(name, HALF, || {
            let keys = [1, 2, len, width];
            trained(DType::BF16, &[&[1, 4, len, width], &keys, &keys], |x| {
                attention.attend(&x[0], &x[1], &x[2])
            })
        });
    }
    cases.check("a cache", HALF, || {
        let mut cache = KvCache::new(2048);
        let attend = |(seed, len): (u64, usize)| {
            let [query, key, value] = [(8, 0), (2, 1), (2, 2)]
                .map(|(heads, k)| noise(seed + k, &[1, heads, len, 64]).cast(DType::BF16));
            let attended = cache.attend(&causal(), &query, &key, &value);
            mark_step().unwrap();
            attended
        };
        [(0, 37), (3, 1), (6, 1), (9, 6), (12, 1)].map(attend).into()
    });
    cases.finish();
}

#[test]
#[ignore = "is for a GPU"]
fn attention_whose_length_keeps_changing() {
    let mut cases = Cases::default();
    for is_causal in [false, true] {
        cases.check(&format!("causal is {is_causal}"), HALF, || {
            let step = |len: usize| {
                let shape = [2, 2, len, 16];
                let attention = Attention::new().causal(is_causal);
                let results =
                    trained(DType::BF16, &[&shape[..]; 3], |x| attention.attend(&x[0], &x[1], &x[2]));
                mark_step().unwrap();
                results
            };
            [50, 51, 53, 57, 59, 61, 55].map(step).concat()
        });
    }
    cases.finish();
}

#[test]
#[ignore = "is for a GPU"]
fn long_sorts_keep_ties_in_order() {
    let mut cases = Cases::default();
    for dtype in [DType::F32, DType::BF16, DType::F64, DType::I64] {
        cases.check(&dtype.to_string(), EXACT, || {
            let x = (noise(0, &[3, 20_000]) * 300.0).round();
            // The first row has more NaNs than `topk` gives, and the others have fewer, and infinities.
            let is_rare =
                |seed| noise(seed, &[3, 20_000]).abs().lt(Tensor::new([[0.002f32], [0.0001], [0.0002]]));
            let unusual = is_rare(1).if_else(f32::NAN, is_rare(2).if_else(f32::INFINITY, &x));
            let x = if dtype.is_float() { unusual } else { x }.cast(dtype);
            mark_step().unwrap();
            let mut results = vec![x.argmax(1), x.argmin(1)];
            for order in [Order::Ascending, Order::Descending] {
                let (values, indices) = x.topk(10, 1, order);
                results.extend([values, indices, x.argsort(1, order)]);
            }
            results
        });
    }
    cases.finish();
}

#[test]
#[ignore = "is for a GPU"]
fn loops_give_the_same_at_every_run() {
    let mut cases = Cases::default();
    cases.check("a scan and a while loop", SINGLE, || {
        let step = |seed: u64| {
            let mut results = trained(DType::F32, &[&[4, 32], &[40, 4, 32], &[32, 32]], |x| {
                let cell = |state: Tensor, row: Tensor| ((state.matmul(&x[2]) * 0.2 + row).tanh(), state);
                scan(&(&x[0] + seed as f64), &x[1], cell).1
            });
            results.push(while_loop(&noise(seed, &[64]).abs(), |x| x.sum(..).lt(1000.0), |x| x * 1.5));
            mark_step().unwrap();
            results
        };
        (0..5).flat_map(step).collect()
    });
    cases.finish();
}

#[test]
#[ignore = "is for a GPU"]
fn batches_that_go_up_while_the_device_is_busy_arrive_whole() {
    on_xla(|_| {
        let mut busy = Tensor::zeros([2048, 2048]);
        let mut extremes = Vec::new();
        for step in 0..20 {
            let batch = Tensor::from_slice(&vec![step as f32; 1 << 20], 1 << 20);
            busy = busy.matmul(&busy) * batch.i(0);
            extremes.push(Tensor::stack([batch.min(..), batch.max(..)], 0));
            mark_step().unwrap();
        }
        for (step, extremes) in extremes.iter().enumerate() {
            assert_eq!(values(extremes), [step as f64; 2]);
        }
    });
}
