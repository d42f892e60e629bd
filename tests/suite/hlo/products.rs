//! The result types and precisions of dots and convolutions.

use markstep::internals::*;
use markstep::nn::Conv;
use markstep::prelude::*;
use markstep::{MatmulPrecision, linalg, vmap};

use crate::helpers::*;
use crate::support::properties::{Match, agree};

/// The dtypes of the operands and of the result, for each product that is pending.
pub fn pending_products() -> Vec<[DType; 2]> {
    products_in(&pending_step().graph)
}

fn products_in(graph: &Graph) -> Vec<[DType; 2]> {
    let mut products = Vec::new();
    for (_, node) in graph.iter() {
        if node.op.numerics().is_some() {
            products.push([graph[node.operands[0]].ty.dtype, node.ty.dtype]);
        }
        products.extend(node.op.functions().iter().flat_map(|function| products_in(&function.body)));
    }
    products
}

#[test]
fn a_layer_with_a_bias_multiplies_in_half_precision_both_ways() {
    for dtype in [DType::BF16, DType::F16] {
        let mut layers = (Conv::new(2, 4, [3], ConvOptions::new()), Linear::new(6, 5));
        let x = Tensor::ones([3, 2, 8]).cast(dtype);
        let _alive = value_and_grad(&mut layers, |(conv, linear)| linear.forward(&conv.forward(&x)).sum(..));
        let forward = [[dtype, DType::F32]; 2];
        let backward = [[dtype, dtype]; 3];
        assert_eq!(pending_products(), [&forward[..], &backward].concat());
    }
}

#[test]
fn a_bias_is_added_before_a_half_precision_sum_is_rounded() {
    let check = || {
        for dtype in [DType::BF16, DType::F16] {
            let ones = |shape: &[usize]| Tensor::ones(shape).cast(dtype);
            let bias = ones(&[2]) * -4096;
            let linear = |x: &Tensor| x.linear(&ones(&[2, 4097]), Some(&bias));
            assert_eq!(values(&linear(&ones(&[3, 4097]))), [1.0; 6]);
            assert_eq!(values(&vmap(&ones(&[3, 4097]), linear)), [1.0; 6]);
            let conv = ones(&[1, 241, 18]).conv(&ones(&[2, 241, 17]), Some(&bias), &ConvOptions::new());
            assert_eq!(values(&conv), [1.0; 4]);
        }
    };
    on_both(check);
    on_xla_with(|config| config.kernels = false, |_| check());
}

#[test]
fn linear_algebra_and_sums_keep_every_bit_at_any_matmul_precision() {
    let compute = |precision: MatmulPrecision| {
        let configure = |config: &mut markstep::Config| {
            config.matmul_precision = precision;
            config.kernels = false;
        };
        on_xla_with(configure, |_| {
            let a = wave(0.3, &[6, 6]) + Tensor::eye(6) * 3;
            let gradient = grad(&a, |a| linalg::inv(a).square().sum(..));
            let column_sums = wave(0.1, &[5000, 4]).sum(0);
            [linalg::qr(&a).0, gradient, column_sums].map(|x| values(&x))
        })
    };
    assert_eq!(compute(MatmulPrecision::Bf16), compute(MatmulPrecision::F32));
}

#[test]
fn the_text_form_holds_a_result_type_and_a_precision() {
    let text = |dtype: &str| {
        format!(
            "%0 = input number=0 : {dtype}[3]\n%1 = dot %0 %0 lhs=0 rhs=0 result=f32 precision=highest : f32[]\nreturn %1\n"
        )
    };
    let graph: Graph = text("bf16").parse().unwrap();
    assert!(
        matches!(graph[graph.outputs[0]].op, Op::Dot(dot) if dot.numerics.precision == Precision::Highest)
    );
    assert_eq!(graph.to_string(), text("bf16"));
    assert!(text("f64").parse::<Graph>().is_err());
}

#[test]
fn a_gpu_gets_the_bias_of_a_convolution_in_the_form_that_its_compiler_fuses() {
    on_interpreter(|| {
        let [image, kernel, rows, weight, bias] =
            [&[1, 2, 8][..], &[256, 2, 3], &[256, 2], &[256, 2], &[256]]
                .map(|shape| Tensor::ones(shape).cast(DType::BF16));
        mark_step().unwrap();
        let _alive =
            [image.conv(&kernel, Some(&bias), &ConvOptions::new()), rows.linear(&weight, Some(&bias))];
        let graph = pending_step().graph;
        let selected = prune(&select_kernels(&graph, &Target::gpu([9, 0]))).0;
        assert_eq!(products_in(&selected), [[DType::BF16; 2], [DType::BF16, DType::F32]]);

        let small_numbers = |ty: &Type| {
            let bits = (0..ty.elements()).map(|at| encode(ty.dtype, Number::Int(at as i128 % 5)));
            Literal::from_bits(ty.clone(), bits).unwrap()
        };
        let inputs = Vec::from_iter(graph.parameter_types().iter().map(small_numbers));
        let [expected, actual] =
            [&graph, &selected].map(|it| interpret(it, &Vec::from_iter(&inputs), &[]).unwrap());
        assert!(expected.iter().zip(&actual).all(|(a, b)| agree(a, b, Match::Bits)));
    });
}
