//! The HLO in which a GPU reads weights where they lie, run by XLA on the CPU.

use markstep::internals::*;
use markstep::prelude::*;

use super::FORMATS;
use crate::helpers::*;
use crate::support::properties::{Match, agree};

const REDUCING: Target = Target { takes_fusions: false, ..Target::gpu([9, 0]) };

/// The step that computes what `record` returns from `inputs`, with its quantized weights still in blocks.
fn step_graph<const N: usize>(
    inputs: [Tensor; N],
    record: impl FnOnce(&[Tensor; N]) -> Vec<Tensor>,
) -> Graph {
    mark_step().unwrap();
    let _outputs = record(&inputs);
    let mut step = recorded_step();
    step.inline(&|function| function.dequantizes.is_some());
    step.graph
}

/// Scattered bytes for the blocks, of which `mask` keeps some bits in each pair, and small whole numbers for the rest.
fn arbitrary_inputs(graph: &Graph, mask: [u64; 2]) -> Vec<Literal> {
    let scattered = |at: usize| (at as u64 + 1).pow(2).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56;
    let input = |ty: &Type| {
        let bits = (0..ty.elements()).map(|at| match ty.dtype {
            DType::U8 => scattered(at) & mask[at % 2],
            dtype => encode(dtype, Number::Int((scattered(at) % 5).into())),
        });
        Literal::from_bits(ty.clone(), bits).unwrap()
    };
    graph.parameter_types().iter().map(input).collect()
}

/// The interpreter's results, and XLA's.
fn both_results(graph: &Graph, inputs: &[Literal]) -> Vec<(Literal, Literal)> {
    let types = Vec::from_iter(graph.outputs.iter().map(|&id| graph[id].ty.clone()));
    let expected = interpret(graph, &Vec::from_iter(inputs), &[]).unwrap();
    let actual = run_hlo(&lower_for(graph, &[], &REDUCING), inputs, &types).unwrap();
    expected.into_iter().zip(actual).collect()
}

#[track_caller]
fn assert_products_agree(graph: &Graph) {
    // Every scale is finite, and below 2.
    for (expected, actual) in both_results(graph, &arbitrary_inputs(graph, [0xff, 0xbf])) {
        let [expected, actual] = [expected, actual].map(|it| it.to_vec::<f64>().unwrap());
        let largest = expected.iter().fold(0.0, |largest, it| it.abs().max(largest));
        let is_close = expected.iter().zip(&actual).all(|(a, b)| (a - b).abs() <= 1e-5 * largest);
        assert!(largest > 0.0 && is_close, "{actual:?} is not {expected:?}");
    }
}

/// How often the module names this opcode.
fn count(hlo: &[u8], opcode: &str) -> usize {
    let field = [&[0x12, opcode.len() as u8], opcode.as_bytes()].concat();
    hlo.windows(field.len()).filter(|bytes| *bytes == field).count()
}

#[test]
fn any_bytes_decode_as_they_are_defined_to_whole_or_by_rows() {
    on_interpreter(|| {
        for format in FORMATS {
            let table = Tensor::zeros([15, 2, 256]).quantize(format).unwrap();
            let graph = step_graph([table, Tensor::new([[0i64; 3]; 2])], |[table, indices]| {
                let rounded = table.chunk(3, 0)[1].cast(DType::BF16);
                vec![-table, table.index_select(0, indices), rounded.index_select(0, indices)]
            });
            for (expected, actual) in both_results(&graph, &arbitrary_inputs(&graph, [0xff; 2])) {
                assert!(agree(&expected, &actual, Match::Value), "{format:?}, {}", expected.ty());
            }
        }
    });
}

#[test]
fn products_with_a_few_rows_equal_those_of_the_decoded_weights() {
    on_interpreter(|| {
        for (format, rows) in FORMATS.into_iter().zip([8, 3, 2, 5]) {
            let weights = Tensor::zeros([7, 512]).quantize(format).unwrap();
            let dense = Tensor::zeros([7, 512]).cast(DType::BF16);
            let bias = Tensor::zeros(7).cast(DType::BF16);
            let graph = step_graph(
                [weights, dense, bias, Tensor::zeros([rows, 512])],
                |[weights, dense, bias, x]| {
                    let half = x.cast(DType::BF16);
                    vec![
                        x.linear(weights, None),
                        x.unbind(0)[0].linear(&weights.chunk(3, 0)[1], None),
                        weights.matmul(&x.t()),
                        half.linear(&weights.cast(DType::BF16), Some(&bias.cast(DType::F32))),
                        half.unbind(0)[1].linear(dense, Some(&bias.cast(DType::F32))),
                    ]
                },
            );
            let hlo = lower_for(&graph, &[], &Target::gpu([9, 0]));
            assert_eq!([count(&hlo, "fusion"), count(&hlo, "dot")], [4, 0]);
            assert_products_agree(&graph);
        }
    });
}

#[test]
fn a_product_with_many_rows_decodes_its_weights_for_the_matrix_kernels() {
    on_interpreter(|| {
        let weights = Tensor::zeros([7, 256]).quantize(FORMATS[0]).unwrap();
        let graph =
            step_graph([weights, Tensor::zeros([9, 256])], |[weights, x]| vec![x.linear(weights, None)]);
        let hlo = lower_for(&graph, &[], &Target::gpu([9, 0]));
        assert_eq!([count(&hlo, "fusion"), count(&hlo, "dot")], [1, 1]);
        assert_products_agree(&graph);
    });
}
