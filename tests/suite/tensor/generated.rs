//! Ops against PyTorch's values and gradients, on the cases that `tests/data/make_generated.py` generates. Each is also run under
//! `vmap` and `jvp`, and differentiated twice.

use markstep::checkpoint::Weights;
use markstep::distributions::{
    Bernoulli, Beta, Categorical, Dirichlet, Distribution, Gamma, Normal, Uniform,
};
use markstep::fft::{self, Complex, FftOptions, Norm, StftOptions};
use markstep::linalg::{self, Triangle};
use markstep::nn::{CtcLoss, EmbeddingBag};
use markstep::prelude::*;
use markstep::{
    Combine, GridOptions, Interpolation, Padding, QuantileMethod, ResizeOptions, Side, jvp, vmap,
};
use serde_json::Value;

use crate::helpers::*;

struct Case {
    /// The op's name, and then its options.
    call: Value,
    inputs: Vec<Tensor>,
    results: Vec<Tensor>,
    /// Of each float input, or none at all.
    gradients: Vec<Tensor>,
}

fn cases() -> Vec<Case> {
    let all =
        Weights::open(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/generated.safetensors")).unwrap();
    let calls: Vec<Value> = serde_json::from_str(all.metadata()["cases"].as_str().unwrap()).unwrap();
    let case = |(number, call)| {
        let [inputs, results, gradients] = ["x", "y", "g"]
            .map(|kind| (0..).map_while(|i| all.get(&format!("{number}.{kind}{i}")).cloned()).collect());
        Case { call, inputs, results, gradients }
    };
    assert!(!calls.is_empty());
    calls.into_iter().enumerate().map(case).collect()
}

fn run(call: &Value, x: &[Tensor]) -> Vec<Tensor> {
    let (int, flag) = (|i: usize| call[i].as_i64().unwrap(), |i: usize| call[i] == true);
    let (size, text) = (|i: usize| int(i) as usize, |i: usize| call[i].as_str().unwrap());
    let ints = |i: usize| serde_json::from_value::<Vec<i64>>(call[i].clone()).unwrap();
    let combine = |i: usize| match text(i) {
        "sum" => Combine::Sum,
        "prod" => Combine::Prod,
        "mean" => Combine::Mean,
        "amin" => Combine::Min,
        _ => Combine::Max,
    };
    let mode = |i: usize| match text(i) {
        "nearest" => Interpolation::Nearest,
        "nearest-exact" => Interpolation::NearestExact,
        "bicubic" => Interpolation::Cubic,
        _ => Interpolation::Linear,
    };
    let padding = |i: usize| match text(i) {
        "" => None,
        "border" => Some(Padding::Replicate),
        "reflect" | "reflection" => Some(Padding::Reflect),
        _ => Some(Padding::Constant(0.0)),
    };
    let float = |i: usize| call[i].as_f64().unwrap();
    let side = |i: usize| if text(i) == "left" { Side::Left } else { Side::Right };
    let complex = || Complex { real: x[0].clone(), imag: x[1].clone() };
    let (pair, parts) = (|(a, b): (Tensor, Tensor)| vec![a, b], |z: Complex| vec![z.real, z.imag]);
    vec![match text(0) {
        "scatter" => x[0].scatter(int(1), &x[1], &x[2]),
        "scatter_number" => x[0].scatter(int(1), &x[1], 7),
        "scatter_reduce" => x[0].scatter_reduce(int(1), &x[1], &x[2], combine(2), flag(3)),
        "index_put" => x[0].index_put(&x[1..3], &x[3], flag(1)),
        "bincount" => return vec![x[0].bincount(None, size(1)), x[0].bincount(Some(&x[1]), size(1))],
        "embedding_bag" => {
            let mut bags = EmbeddingBag::new(0, 0, combine(1));
            (bags.weight, bags.padding_index) = (x[0].clone(), Some(1));
            if x[1].rank() == 1 { bags.forward_ragged(&x[1], &x[2], None) } else { bags.forward(&x[1], None) }
        }
        "searchsorted" => x[0].searchsorted(&x[1], side(1)),
        "cumprod" => x[0].cumprod(int(1)),
        "cummax" => return pair(x[0].cummax(int(1))),
        "cummin" => return pair(x[0].cummin(int(1))),
        "median" => return pair(x[0].median(int(1))),
        "quantile" if flag(2) => x[0].quantile(&x[1], Keep(int(1))),
        "quantile" => x[0].quantile(&x[1], int(1)),
        "cdist" => x[0].cdist(&x[1], call[1].as_f64().unwrap_or(f64::INFINITY)),
        "lgamma" => x[0].lgamma(),
        "digamma" => x[0].digamma(),
        "erfinv" => x[0].erfinv(),
        "unfold" => x[0].unfold(int(1), size(2), size(3)),
        "unfold2d" => {
            x[0].unfold2d(&PoolOptions::new(ints(1)).dilation(ints(2)).padding(ints(3)).stride(ints(4)))
        }
        "pixel_shuffle" => x[0].pixel_shuffle(size(1)),
        "pixel_unshuffle" => x[0].pixel_unshuffle(size(1)),
        "interpolate" => {
            let scales =
                || ResizeOptions::scales(&serde_json::from_value::<Vec<f64>>(call[1].clone()).unwrap());
            let goal = if call[1][0].is_f64() { scales() } else { ResizeOptions::size(ints(1)) };
            markstep::nn::Upsample::new(goal.mode(mode(2)).align_corners(flag(3)).antialias(flag(4)))
                .forward(&x[0])
        }
        "grid_sample" => x[0].grid_sample(
            &x[1],
            &GridOptions::new().mode(mode(1)).padding(padding(2).unwrap()).align_corners(flag(3)),
        ),
        "cholesky" => linalg::cholesky(&x[0]),
        "cholesky_solve" => linalg::cholesky_solve(&x[0], &linalg::cholesky(&x[1])),
        "solve_triangular" => {
            let triangles = [[Triangle::Lower, Triangle::UnitLower], [Triangle::Upper, Triangle::UnitUpper]];
            linalg::solve_triangular(&x[0], &x[1], triangles[usize::from(flag(1))][usize::from(flag(2))])
        }
        "solve" => linalg::solve(&x[0], &x[1]),
        "inv" => linalg::inv(&x[0]),
        "det" => linalg::det(&x[0]),
        "slogdet" => return pair(linalg::slogdet(&x[0])),
        "qr" => return pair(linalg::qr(&x[0])),
        "eigh" => return pair(linalg::eigh(&x[0])),
        "eigvalsh" => linalg::eigh(&x[0]).0,
        "svd" => return <[Tensor; 3]>::from(linalg::svd(&x[0])).into(),
        "svdvals" => linalg::svd(&x[0]).1,
        "pinv" => linalg::pinv(&x[0]),
        "lstsq" => linalg::lstsq(&x[0], &x[1]),
        "fft" => return parts(fft::fft(&complex(), int(1))),
        "ifft" => return parts(fft::ifft(&complex(), int(1))),
        "rfft" => return parts(fft::rfft(&x[0], int(1))),
        "irfft" => fft::irfft(&complex(), size(1), int(2)),
        "polar" => return vec![complex().abs(), complex().angle()],
        "stft" => {
            let options = StftOptions::new(size(1)).hop(size(2)).window(&fft::hann_window(size(3)));
            return parts(fft::stft(&x[0], &options.center(padding(4)).normalized(flag(5))));
        }
        "asin" => x[0].asin(),
        "acos" => x[0].acos(),
        "atan" => x[0].atan(),
        "sinh" => x[0].sinh(),
        "cosh" => x[0].cosh(),
        "asinh" => x[0].asinh(),
        "acosh" => x[0].acosh(),
        "atanh" => x[0].atanh(),
        "sinc" => x[0].sinc(),
        "hardswish" => x[0].hardswish(),
        "hardsigmoid" => x[0].hardsigmoid(),
        "xlogy" => x[0].xlogy(&x[1]),
        "logaddexp" => x[0].logaddexp(&x[1]),
        "nan_to_num" => x[0].nan_to_num(float(1), call[2].as_f64(), call[3].as_f64()),
        "glu" => x[0].glu(int(1)),
        "full_like" => x[0].full_like(int(1)),
        "meshgrid" => return Tensor::meshgrid(x),
        "linspace" => Tensor::linspace(float(1), float(2), x[0].numel()) + &x[0],
        "tensor_split" if call[1].is_array() => return x[0].tensor_split_at(ints(1), int(2)),
        "tensor_split" => return x[0].tensor_split(size(1), int(2)),
        "diff" => x[0].diff(size(1), int(2)),
        "histc" => x[0].histc(size(1), float(2), float(3)),
        "baddbmm" => x[0].baddbmm(&x[1], &x[2], float(1), float(2)),
        "index_copy" => x[0].index_copy(int(1), &x[1], &x[2]),
        "isin" => x[0].isin(&x[1]),
        "bucketize" => x[0].bucketize(&x[1], side(1)),
        "adaptive_avg_pool1d" => x[0].adaptive_avg_pool1d(size(1)),
        "fft_with" => {
            let norm = match text(2) {
                "forward" => Norm::Forward,
                "ortho" => Norm::Ortho,
                _ => Norm::Backward,
            };
            let options = FftOptions::along(-1).n(size(1)).norm(norm);
            let spectra =
                [fft::fft(&complex(), options), fft::ifft(&complex(), options), fft::rfft(&x[0], options)];
            return spectra
                .into_iter()
                .flat_map(parts)
                .chain([fft::irfft(&complex(), size(1), options)])
                .collect();
        }
        "quantile_with" => {
            let method = match text(1) {
                "lower" => QuantileMethod::Lower,
                "higher" => QuantileMethod::Higher,
                "nearest" => QuantileMethod::Nearest,
                _ => QuantileMethod::Midpoint,
            };
            x[0].quantile_with(&x[1], 1, method)
        }
        "pinv_with_cutoff" => linalg::pinv_with_cutoff(&x[0], float(1)),
        "lstsq_with_cutoff" => linalg::lstsq_with_cutoff(&x[0], &x[1], float(1)),
        "qr_complete" => return pair(linalg::qr_complete(&x[0])),
        "ctc_loss" => {
            let reduction = match text(2) {
                "none" => Reduction::None,
                "sum" => Reduction::Sum,
                _ => Reduction::Mean,
            };
            let ctc = CtcLoss::default().blank(size(1)).reduction(reduction).zero_infinity(flag(3));
            ctc.loss(&x[0].log_softmax(-1), &x[1], &x[2], &x[3])
        }
        "distribution" => return distribution(text(1), &x[0], &x[1..]),
        other => panic!("there is no op {other}"),
    }]
}

/// `x` has the parameters of two distributions of one family.
fn distribution(family: &str, value: &Tensor, x: &[Tensor]) -> Vec<Tensor> {
    fn measures<D: Distribution>(value: &Tensor, p: D, q: D) -> Vec<Tensor> {
        vec![p.log_prob(value), p.entropy(), p.kl_divergence(&q)]
    }
    match family {
        "Normal" => measures(value, Normal::new(&x[0], &x[1]), Normal::new(&x[2], &x[3])),
        "Uniform" => measures(value, Uniform::new(&x[0], &x[1]), Uniform::new(&x[2], &x[3])),
        "Categorical" => measures(value, Categorical::from_logits(&x[0]), Categorical::from_logits(&x[1])),
        "Bernoulli" => measures(value, Bernoulli::from_logits(&x[0]), Bernoulli::from_logits(&x[1])),
        "Gamma" => measures(value, Gamma::new(&x[0], &x[1]), Gamma::new(&x[2], &x[3])),
        "Beta" => measures(value, Beta::new(&x[0], &x[1]), Beta::new(&x[2], &x[3])),
        "Dirichlet" => measures(value, Dirichlet::new(&x[0]), Dirichlet::new(&x[1])),
        other => panic!("there is no family {other}"),
    }
}

/// The sum of each float times `sin(its tensor's number + its own)`.
fn weighted(tensors: &[Tensor]) -> Tensor {
    let floats = tensors.iter().enumerate().filter(|(_, y)| y.dtype().is_float());
    floats.map(|(number, y)| (y * sines(number, y)).sum(..)).sum()
}

fn sines(start: usize, like: &Tensor) -> Tensor {
    Tensor::new(Vec::from_iter((start..start + like.numel()).map(|i| (i as f64).sin())))
        .reshape(like.shape())
        .cast(like.dtype())
}

impl Case {
    fn floats(&self) -> Vec<Tensor> {
        self.inputs.iter().filter(|x| x.dtype().is_float()).cloned().collect()
    }

    fn objective(&self, floats: &[Tensor]) -> Tensor {
        let mut floats = floats.iter();
        let inputs =
            self.inputs.iter().map(|x| if x.dtype().is_float() { floats.next().unwrap() } else { x });
        weighted(&run(&self.call, &Vec::from_iter(inputs.cloned())))
    }

    fn gradients_at(&self, floats: &[Tensor]) -> Vec<Tensor> {
        let (y, pull) = markstep::vjp(floats, |floats| self.objective(floats));
        pull(&y.ones_like())
    }
}

/// `compute` gives results and what they should be. Many cases run as one step, and all that differ are listed.
fn check(cases: Vec<Case>, compute: impl Fn(&Case) -> [Vec<Tensor>; 2]) {
    let mut wrong = Vec::new();
    for some in cases.chunks(16) {
        let computed = Vec::from_iter(some.iter().map(&compute));
        mark_step().unwrap();
        for (case, [actual, expected]) in some.iter().zip(computed) {
            assert_eq!(actual.len(), expected.len());
            for (number, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
                let [a, e] = [actual, expected].map(values);
                let tolerance = if case.inputs[0].dtype() == DType::F64 { 1e-8 } else { 3e-5 };
                let is_close = |(a, e): (&f64, &f64)| {
                    a == e || (a.is_nan() && e.is_nan()) || (a - e).abs() / (1.0 + e.abs()) <= tolerance
                };
                if (actual.shape(), actual.dtype()) != (expected.shape(), expected.dtype())
                    || !a.iter().zip(&e).all(is_close)
                {
                    wrong.push(format!(
                        "{} of {:?}, {number}: {actual:?} {a:?} is not {expected:?} {e:?}",
                        case.call, case.inputs
                    ));
                }
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

fn values_and_gradients(case: &Case) -> [Vec<Tensor>; 2] {
    let gradients = if case.gradients.is_empty() { Vec::new() } else { case.gradients_at(&case.floats()) };
    [[run(&case.call, &case.inputs), gradients].concat(), [&case.results[..], &case.gradients].concat()]
}

fn differentiable() -> Vec<Case> {
    cases().into_iter().filter(|case| !case.gradients.is_empty()).collect()
}

#[test]
fn the_interpreter_gives_pytorchs_results() {
    on_interpreter(|| check(cases(), values_and_gradients));
}

#[test]
fn xla_gives_pytorchs_results() {
    on_xla(|_| check(sampled(10, cases()).collect(), values_and_gradients));
}

#[test]
fn xla_gives_them_without_kernels() {
    let has_kernel = |case: &Case| ["cholesky_solve", "inv", "svd"].iter().any(|op| case.call[0] == *op);
    let some = sampled(5, cases().into_iter().filter(has_kernel)).collect();
    on_xla_with(|config| config.kernels = false, |_| check(some, values_and_gradients));
}

#[test]
fn vmap_gives_each_row_its_results() {
    on_interpreter(|| {
        check(cases(), |case| {
            let other = |x: &Tensor| if x.dtype().is_float() { x * 0.5 } else { x.clone() };
            let rows = Vec::from_iter(case.inputs.iter().map(|x| Tensor::stack([other(x), x.clone()], 0)));
            let results = vmap(&rows, |x| {
                let case = Case {
                    call: case.call.clone(),
                    inputs: x.clone(),
                    results: vec![],
                    gradients: case.gradients.clone(),
                };
                values_and_gradients(&case)[0].clone()
            });
            [results.iter().map(|y| y.i(1)).collect(), [&case.results[..], &case.gradients].concat()]
        })
    });
}

#[test]
fn jvp_is_the_transpose_of_the_gradient() {
    on_interpreter(|| {
        check(differentiable(), |case| {
            let tangents =
                Vec::from_iter(case.gradients.iter().enumerate().map(|(number, g)| sines(number, g)));
            let (_, tangent) = jvp(&case.floats(), &tangents, |x| case.objective(x));
            [vec![tangent], vec![weighted(&case.gradients)]]
        })
    });
}

#[test]
fn second_derivatives_match_differences_of_gradients() {
    const STEP: f64 = 1e-6;
    let is_smooth = |case: &Case| case.inputs[0].dtype() == DType::F64;
    on_interpreter(|| {
        for case in differentiable().into_iter().filter(is_smooth) {
            // Some ops read one triangle, and give the gradient for a symmetric change.
            let symmetric = |t: Tensor| if t.rank() == 2 && t.size(0) == t.size(1) { &t + t.t() } else { t };
            let (x, tangents) =
                (case.floats(), Vec::from_iter(case.floats().iter().map(|x| symmetric(sines(3, x)))));
            let slope = |x: &[Tensor]| {
                case.gradients_at(x).iter().zip(&tangents).map(|(g, t)| (g * t).sum(..)).sum::<Tensor>()
            };
            let moved = |step: &Tensor| Vec::from_iter(x.iter().zip(&tangents).map(|(x, t)| x + t * step));
            let [ahead, behind] = [STEP, -STEP].map(|step| value(&slope(&moved(&Tensor::new(step)))));
            let second = value(&grad(&Tensor::new(0f64), |step| slope(&moved(step))));
            let expected = (ahead - behind) / (2.0 * STEP);
            assert!(
                (second - expected).abs() <= 1e-5 * (1.0 + expected.abs()),
                "{}: {second} is not {expected}",
                case.call
            );
        }
    });
}
