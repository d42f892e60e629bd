//! Norms and softmaxes, which a GPU gets as one kernel each.

use std::cell::Cell;

use markstep::internals::*;
use markstep::nn::RmsNorm;
use markstep::prelude::{DType, LayerNorm, Tensor, mark_step};
use markstep::{nn::Linear, value_and_grad};

use crate::helpers::*;
use crate::properties::for_any_bytes;
use crate::support::generate::{Generator, LARGE_SIZES, Values};
use crate::support::properties::{Match, agree};

fn is_fused(node: &Node) -> bool {
    matches!(&node.op, Op::Call(function) if function.name == Function::FUSED_ROWS)
}

/// How many kernels of rows a GPU gets for what is pending, and the axes of the reductions that are left.
fn kernels_and_reductions() -> (usize, Vec<Axes>) {
    let target = Target::gpu([9, 0]);
    let mut passes = Pipeline::new(&target, Default::default());
    let cut = passes.on_step(&mut recorded_step());
    let (graph, _) = passes.on_segment(&cut.segments[0].graph);
    let reductions = graph
        .iter()
        .filter_map(|(_, node)| if let Op::Reduce(_, axes) = node.op { Some(axes) } else { None });
    (graph.iter().filter(|(_, node)| is_fused(node)).count(), reductions.collect())
}

#[test]
fn a_norm_or_a_softmax_is_one_kernel_for_any_number_of_rows() {
    for rows in [1, 3, 64, 1000] {
        on_interpreter(|| {
            let layer_norm = LayerNorm::new(64);
            let rms_norm = RmsNorm::new(64);
            let inputs = [(); 3].map(|()| Tensor::ones([1, rows, 64]).cast(DType::BF16));
            mark_step().unwrap();
            let _alive =
                [layer_norm.forward(&inputs[0]), rms_norm.forward(&inputs[1]), inputs[2].softmax(-1)];
            assert_eq!(kernels_and_reductions(), (3, Vec::new()), "of {rows} rows");
        });
    }
}

#[test]
fn a_row_that_reads_the_statistics_of_all_rows_is_not_fused_with_them() {
    on_interpreter(|| {
        let adjacency = Tensor::ones([64, 64]).exp();
        mark_step().unwrap();
        let scaled = {
            let scales = adjacency.sum(-1).rsqrt();
            &adjacency * scales.unsqueeze(1) * scales.unsqueeze(0)
        };
        assert_eq!(kernels_and_reductions().0, 0);
        drop(scaled);
        let _alive = &adjacency / adjacency.sum(-1).unsqueeze(1) * adjacency.i(0);
        assert_eq!(kernels_and_reductions().0, 1);
    });
}

#[test]
fn the_gradient_of_a_norm_by_its_input_is_one_kernel() {
    on_interpreter(|| {
        let layers = [(); 3].map(|()| Linear::new(256, 256).without_bias());
        let mut model = (layers, LayerNorm::new(256), RmsNorm::new(256));
        let x = Tensor::ones([2, 256, 256]).cast(DType::BF16);
        mark_step().unwrap();
        let (_, _alive) = value_and_grad(&mut model, |([first, second, third], layer_norm, rms_norm)| {
            let hidden = second.forward(&layer_norm.forward(&first.forward(&x)));
            third.forward(&rms_norm.forward(&hidden)).square().sum(..)
        });
        let (kernels, reductions) = kernels_and_reductions();
        assert_eq!(kernels, 2);
        // The forward pass takes six statistics of rows, and there are three vectors of weights.
        assert_eq!(reductions, [vec![Axes::from([2]); 6], vec![Axes::all(2); 3]].concat());
    });
}

#[test]
fn fusing_rows_keeps_every_bit() {
    let fused = Cell::new(0);
    for_any_bytes(200, 200, |bytes| {
        let mut generator = Generator::new(bytes, Values::Any);
        generator.sizes = LARGE_SIZES;
        let rank = generator.below(3);
        let rows = generator.sizes(rank);
        let ty = Type::new(DType::F32, &[&rows[..], &[generator.pick(&[32, 35])]].concat());
        for kind in [Reduction::Sum, Reduction::Max] {
            let mut normalize = || {
                let [x, y] = [generator.like(&ty)?, generator.like(&ty)?];
                let terms = generator.push(Op::Binary(Binary::Mul), &[x, y])?;
                let total = generator.push(Op::Reduce(kind, [rank].into()), &[terms])?;
                let repeat = Op::Broadcast { axes: Axes::all(rank), shape: ty.shape.clone() };
                let repeated = generator.push(repeat, &[total])?;
                let normal = generator.push(Op::Binary(Binary::Div), &[x, repeated])?;
                let weight = generator.like(&ty)?;
                generator.push(Op::Binary(Binary::Mul), &[normal, weight])
            };
            normalize();
            generator.grow(4);
        }
        let program = generator.finish();
        let target = Target { min_fused_bytes: 0, ..Target::gpu([9, 0]) };
        let graph = fuse_rows(&program.graph, &target, target.fusion_limits.unwrap());
        let [expected, actual] = [&program.graph, &graph].map(|graph| program.interpret(graph));
        assert!(expected.iter().zip(&actual).all(|(a, b)| agree(a, b, Match::Bits)), "{}", program.graph);
        fused.set(fused.get() + graph.iter().filter(|(_, node)| is_fused(node)).count());
    });
    assert!(fused.get() > 20, "only {} were fused", fused.get());
}

#[test]
fn a_gpu_finds_no_spread_in_equal_elements_however_large() {
    for (value, len) in [(1_000_000.3, 1000), (-3e38, 777), (1e30, 35)] {
        let graph = on_interpreter(|| {
            let x = Tensor::zeros([2, len]);
            mark_step().unwrap();
            let _alive = x.layer_norm(len, 1e-5);
            let target = Target::gpu([9, 0]);
            let mut step = recorded_step();
            let cut = Pipeline::new(&target, Default::default()).on_step(&mut step);
            cut.segments[0].graph.clone()
        });
        let bits = std::iter::repeat(encode(DType::F32, Number::Float(value)));
        let x = Literal::from_bits(Type::new(DType::F32, &[2, len]), bits).unwrap();
        let eps = encode(DType::F32, Number::Float(1e-5));
        let normalized = interpret(&graph, &[&x], &[eps]).unwrap().remove(0);
        assert!(normalized.numbers().all(|it| it.as_f64() == 0.0), "of {value}");
    }
}
