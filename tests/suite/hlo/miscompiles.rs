//! Programs that XLA's own optimisations, or a sum kept in one running total, would get wrong.

use markstep::prelude::*;
use markstep::{RewriteLevel, Runtime};

use crate::helpers::*;

/// With and without the kernels, since each path gives XLA other programs.
fn on_both_paths(test: impl Fn()) {
    for kernels in [true, false] {
        on_xla_with(|config| config.kernels = kernels, |_: &Runtime| test());
    }
}

/// XLA compiles programs of small arrays and of large ones with different emitters.
const LENGTHS: [usize; 2] = [4, 4_000];

fn data(value: f32, shape: &[usize]) -> Tensor {
    Tensor::from_slice(&vec![value; shape.iter().product()], shape)
}

#[test]
fn an_update_reads_its_own_array_before_writing() {
    type Shift = fn(Tensor, usize) -> Tensor;
    let shifts: [Shift; 4] = [
        |x, kept| x.slice_update(0, 1, &x.i(..kept)).unsqueeze(0),
        |x, kept| x.unsqueeze(0).slice_update(1, 1, &x.i(..kept).unsqueeze(0)),
        |x, kept| x.unsqueeze(1).slice_update(0, 1, &(x.i(..kept) * 1.0).unsqueeze(1)),
        |x, kept| {
            let rows = Tensor::cat([x.i(..1), x.i(..kept)], 0) - &x;
            x.unsqueeze(0).index_add(0, &Tensor::new([0i64]), &rows.unsqueeze(0))
        },
    ];
    on_both_paths(|| {
        for (shift, len) in shifts.into_iter().flat_map(|shift| LENGTHS.map(|len| (shift, len))) {
            let counts = || Tensor::new((0..len).map(|i| i as f32).collect::<Vec<_>>());
            let expected =
                |first: usize| (0..len).map(|i| (first + i.saturating_sub(1)) as f64).collect::<Vec<_>>();
            let (of_pending, of_donated) = (shift(counts() + 1.0, len - 1), shift(counts(), len - 1));
            assert_eq!(values(&of_pending), expected(1));
            assert_eq!(values(&of_donated), expected(0));
        }
    });
}

#[test]
fn a_product_is_rounded_for_every_reader() {
    on_both_paths(|| {
        for (len, dtype) in LENGTHS.into_iter().flat_map(|len| [(len, DType::F32), (len, DType::BF16)]) {
            let uniform = vec![1.0 / len as f64; len];
            let masked = data(-3e38, &[len]).cast(dtype) * (1.0 / 32f64.sqrt());
            assert_close(&masked.softmax(0), &uniform, 1e-6);
            let large = wave(0.0, &[len]).cast(dtype) * 1e10;
            assert!(value(&large.softmax(0).max(0)) <= 1.0 && value(&large.logsumexp(0)).is_finite());
        }
        let masked = data(f32::MIN, &[4]) * (1.0 / 32f64.sqrt());
        assert_eq!(values(&masked.softmax(0)), [0.25; 4]);
        let (x, y) = (wave(1.0, &[100]), wave(1.0, &[100]));
        assert_eq!(values(&(&x * &x - &y * &y)), [0.0; 100]);
    });
}

#[test]
fn attention_on_huge_equal_scores_is_a_mean_forward_and_backward() {
    on_both_paths(|| {
        let inputs =
            [data(133_120.0, &[1, 1, 4, 32]), data(133_120.0, &[1, 1, 4, 32]), wave(0.0, &[1, 1, 4, 32])];
        let (y, pull) = markstep::vjp(&inputs, |x| Attention::new().attend(&x[0], &x[1], &x[2]));
        let gradients = pull(&y.ones_like());
        assert_close(&y.i((0, 0, 0)), &values(&inputs[2].mean(2)), 1e-6);
        assert_close(&gradients[2], &[1.0; 128], 1e-6);
        assert!(gradients.iter().flat_map(values).all(f64::is_finite));
    });
}

#[test]
fn floats_are_not_taken_for_real_numbers() {
    let t = |value: f32| data(value, &[3]);
    let cases = || {
        [
            (t(-2.0).pow(t(3.0)).log(), f64::NAN),
            (t(1e30) / t(1e20) / t(1e20) * t(1e10), 1.0),
            (t(1e30) / (t(1e30) / t(1e20)) / t(1e20), 1.0),
            (t(200.0).exp().log(), f64::INFINITY),
            (t(200.0).exp() / t(199.0).exp(), f64::NAN),
            (t(200.0).exp() * t(-200.0).exp(), f64::NAN),
            (t(1e30).square().sqrt(), f64::INFINITY),
            (t(-0.0).zeros_like() + t(1e8).ones_like() * t(1e8) + t(1.0).ones_like() - t(1e8), 0.0),
            ((t(-0.0) + t(0.0).zeros_like()).reciprocal(), f64::INFINITY),
            (t(1.0) / t(1.0).zeros_like(), f64::INFINITY),
            (grad(&t(1e20), |x| (t(1e30) / x).sum(0)) * 1e10, -1.0),
        ]
    };
    for level in [RewriteLevel::Off, RewriteLevel::Default] {
        on_xla_with(
            |config| config.rewrite = level,
            |_| {
                let cases = cases();
                mark_step().unwrap();
                cases.iter().for_each(|(actual, expected)| assert_close(actual, &[*expected; 3], 1e-6));
            },
        );
    }
}

#[test]
fn long_sums_do_not_stall() {
    const TERMS: usize = 600_001;
    on_both_paths(|| {
        let (x, ones) = (data(0.7, &[TERMS, 3]), Tensor::from_slice(&vec![1i64; TERMS], TERMS));
        let (column, image) = (x.i((.., 0)), x.reshape([1, 1, TERMS * 3]));
        let options = ConvOptions::new().padding(1);
        let kernel_gradient = grad(&data(1.0, &[1, 1, 3]), |w| (image.conv(w, None, &options) * 0.7).sum(..));
        let sums = [
            x.t().matmul(&x),
            column.matmul(&x),
            Tensor::einsum("abi,abj->ij", [&x.i(1..).reshape([200, 3_000, 3]).flip(1); 2]),
            x.new_zeros([2, 3]).index_add(0, &ones, &x).i(1) * 0.7,
            ones.one_hot(2).t().matmul(&x).i(1) * 0.7,
            column.cumsum(0).i(-1) * 0.7,
            kernel_gradient / 3.0,
        ];
        for sum in sums {
            assert_close(&(&sum / (0.49 * TERMS as f64)), &vec![1.0; sum.numel()], 1e-4);
        }
    });
}

#[test]
fn half_precision_sums_are_rounded_once() {
    on_both_paths(|| {
        for (dtype, terms) in [(DType::BF16, 1_000), (DType::F16, 3_000), (DType::BF16, 40_960)] {
            let (ones, rows) = (data(1.0, &[terms]).cast(dtype), Tensor::new(vec![1i64; terms]));
            let zeros = ones.new_zeros(2);
            let sums = [
                zeros.index_add(0, &rows, &ones).i(1),
                zeros.scatter_add(0, &rows, &ones).i(1),
                grad(&zeros, |table| (table.index_select(0, &rows) * &ones).sum(0)).i(1),
                grad(&zeros.i(0), |x| (x * &ones).sum(0)),
                ones.cumsum(0).i(-1),
                ones.matmul(&ones),
            ];
            mark_step().unwrap();
            assert_eq!(sums.each_ref().map(value), [terms as f64; 6], "{dtype}");
        }
    });
}

/// The input's gradient has a window of 2 on an image dilated by 2, and along the other axis is longer than that image.
#[test]
fn a_convolution_that_xla_would_swap_the_operands_of_compiles() {
    let gradient = || {
        let (kernel, options) =
            (wave(1.0, &[2, 1, 2, 5, 1]), ConvOptions::new().stride([2, 1, 1]).padding([1, 0, 0]));
        grad(&wave(0.0, &[1, 1, 4, 6, 2]), |x| x.conv(&kernel, None, &options).square().sum(..))
    };
    let expected = on_interpreter(|| values(&gradient()));
    on_both_paths(|| assert_close(&gradient(), &expected, 1e-5));
}

#[test]
fn a_nan_that_is_known_while_compiling_survives_an_exponential() {
    use markstep::internals::{Binary, Graph, Literal, Number, Op, Unary, run};
    for (len, kind) in LENGTHS.into_iter().flat_map(|len| [(len, Unary::Exp), (len, Unary::Expm1)]) {
        let (x, mut graph) = (Literal::from_slice(&vec![1f32; len], &[len]), Graph::default());
        let input = graph.push_input(x.ty().clone());
        let nan = graph.push(Op::constant(Number::Float(f64::NAN), x.ty().clone()), &[]);
        let difference = graph.push(Op::Binary(Binary::Sub), &[nan, input]);
        graph.outputs = vec![graph.push(Op::Unary(kind), &[difference])];
        let results = on_xla(|runtime| run(runtime, &graph, &[x], &[]).unwrap());
        assert!(results[0].numbers().all(|number| number.as_f64().is_nan()), "{kind:?} of {len}");
    }
}

#[test]
fn the_angle_of_an_origin_that_is_known_while_compiling_is_a_number() {
    use markstep::internals::{Binary, Graph, Literal, Number, Op, Type, run};
    for len in LENGTHS {
        let (ty, mut graph) = (Type::new(DType::F32, &[len]), Graph::default());
        let zeros = [0.0, -0.0].map(|zero| graph.push(Op::constant(Number::Float(zero), ty.clone()), &[]));
        graph.outputs = zeros.map(|x| graph.push(Op::Binary(Binary::Atan2), &[zeros[0], x])).into();
        let angles: Vec<Literal> = on_xla(|runtime| run(runtime, &graph, &[], &[]).unwrap());
        assert_eq!([0, 1].map(|side| angles[side].number(0).as_f64() as f32), [0.0, std::f32::consts::PI]);
    }
}
