//! Where no kernel applies, attention runs in plain HLO on a block of queries at a time.

use markstep::internals::{Graph, Op, Pipeline, Target, prune, recorded_step};
use markstep::prelude::*;
use markstep::vmap;

use super::masks::{additive, distances, operands};
use super::with_gradients;
use crate::helpers::*;

const HEADS: usize = 8;
const LEN: usize = 4096;

/// Calls `visit` with the graph and with the body of each loop in it.
fn for_each_graph(graph: &Graph, visit: &mut dyn FnMut(&Graph)) {
    visit(graph);
    graph.callees().for_each(|function| for_each_graph(&function.body, visit));
}

/// Visits the segments that a target would compile for what is pending.
fn for_each_program(target: &Target, mut visit: impl FnMut(&Graph)) {
    let mut passes = Pipeline::new(target, Default::default());
    for segment in passes.on_step(&mut recorded_step()).segments {
        for_each_graph(&prune(&passes.on_segment(&segment.graph).0).0, &mut visit);
    }
}

#[test]
fn no_target_holds_all_the_scores() {
    let targets = [
        (Target::gpu([9, 0]), DType::F32),
        (Target::gpu([9, 0]), DType::BF16),
        (Target::ACCELERATOR, DType::BF16),
        (Target::CPU, DType::F32),
        (Target::CPU.with_kernels(), DType::F64),
    ];
    on_interpreter(|| {
        for (target, dtype) in targets {
            for number in 0..3 {
                let attention = match number {
                    0 => Attention::new().causal(true),
                    1 => Attention::new()
                        .window(100)
                        .documents(&Tensor::arange(LEN).floor_div(700).unsqueeze(0)),
                    _ => Attention::new().mask(&additive(&distances(LEN).abs().lt(100))),
                };
                let attention = attention.dropout(0.1);
                let x = [HEADS, 2, 2].map(|heads| Tensor::zeros([1, heads, LEN, 64]).cast(dtype));
                let attend = |x: &[Tensor]| match number {
                    0 => vmap(&x[0], |query| attention.attend(query, &x[1].i(0), &x[2].i(0))),
                    _ => attention.attend(&x[0], &x[1], &x[2]),
                };
                let _kept = with_gradients(&x, |x| attend(x).cast(DType::F32));
                for_each_program(&target, |graph| {
                    // The user's mask is as large as one head's scores.
                    let most = if number == 2 { LEN * LEN } else { LEN * LEN - 1 };
                    for (id, node) in graph.iter() {
                        assert!(node.ty.elements() <= most, "{id} of way {number} in {dtype}:\n{graph}");
                    }
                });
            }
        }
    });
}

#[test]
fn an_accelerator_multiplies_half_precision_attention_in_half_precision() {
    on_interpreter(|| {
        let x = Vec::from_iter(operands(9, 8).iter().map(|x| x.cast(DType::BF16)));
        let attention = Attention::new().causal(true).dropout(0.1);
        for target in [Target::gpu([9, 0]), Target::ACCELERATOR] {
            let _kept = with_gradients(&x, |x| attention.attend(&x[0], &x[1], &x[2]).cast(DType::F32));
            let mut dtypes = Vec::new();
            for_each_program(&target, |graph| {
                let dots = graph.iter().filter(|(_, node)| matches!(node.op, Op::Dot(_)));
                dtypes.extend(dots.map(|(_, node)| graph[node.operands[0]].ty.dtype));
            });
            assert!(!dtypes.is_empty() && dtypes.iter().all(|&dtype| dtype == DType::BF16), "{dtypes:?}");
        }
    });
}
