//! Repeated structure gives a few small programs, however often it repeats.

use markstep::RewriteLevel;
use markstep::internals::{self, Cut, Pipeline, Target};
use markstep::prelude::*;

use crate::helpers::*;

/// The cut of a model's training step on a CPU, with nothing rolled. Nothing is run.
fn cut_of<M: Module>(model: M, clips: bool, loss: impl FnOnce(&mut M) -> Tensor) -> Cut {
    cut_at(RewriteLevel::Off, model, clips, loss)
}

fn cut_at<M: Module>(
    level: RewriteLevel,
    mut model: M,
    clips: bool,
    loss: impl FnOnce(&mut M) -> Tensor,
) -> Cut {
    let mut optimizer = AdamW::new(1e-3);
    let (_loss, mut grads) = value_and_grad(&mut model, loss);
    if clips {
        _ = grads.clip_norm(1.0);
    }
    optimizer.step(&mut model, grads);
    Pipeline::new(&Target::CPU.with_kernels(), level).on_step(&mut internals::pending_step())
}

#[track_caller]
fn assert_compiles_at_most(cut: &Cut, programs: usize, nodes: usize) {
    let sizes: Vec<usize> = cut.segments.iter().map(|segment| segment.graph.len()).collect();
    assert!(
        sizes.len() <= programs && sizes.iter().sum::<usize>() <= nodes,
        "{} calls of programs with {sizes:?} nodes",
        cut.invocations.len()
    );
}

fn batch() -> (Tensor, Tensor) {
    (wave(0.0, &[64, 16]), Tensor::full(64, 1i64))
}

fn members(count: usize, kind: impl Fn(usize) -> usize) -> Vec<Mlp> {
    (0..count).map(|i| mlp([&[16, 32, 4][..], &[16, 8, 8, 4], &[16, 24, 4]][kind(i)])).collect()
}

fn summed_losses(members: &mut impl AsRef<[Mlp]>) -> Tensor {
    let (x, y) = batch();
    members.as_ref().iter().map(|member| cross_entropy(&forward(member, &x), &y)).sum()
}

#[test]
fn an_ensemble_of_any_size_is_a_few_programs() {
    for count in [30, 100, 997] {
        assert_compiles_at_most(&cut_of(members(count, |_| 0), false, summed_losses), 5, 1_000);
    }
}

#[test]
fn members_may_be_joined_by_a_stack_an_average_or_clipping() {
    let (x, y) = batch();
    for count in [211, 997] {
        let ensemble = || members(count, |_| 0);
        let stacked = |all: &mut Vec<Mlp>| {
            Tensor::stack(all.iter().map(|one| cross_entropy(&forward(one, &x), &y)), 0).mean(..)
        };
        let averaged = |all: &mut Vec<Mlp>| cross_entropy(&all.iter().map(|one| forward(one, &x)).sum(), &y);
        assert_compiles_at_most(&cut_of(ensemble(), false, stacked), 8, 1_500);
        assert_compiles_at_most(&cut_of(ensemble(), false, averaged), 10, 1_500);
        assert_compiles_at_most(&cut_of(ensemble(), true, summed_losses), 12, 1_600);
    }
}

#[test]
fn kinds_of_member_may_be_interleaved_in_any_order() {
    let scattered = |i: usize| xxhash_rust::xxh3::xxh3_64(&i.to_le_bytes()) as usize % 3;
    assert_compiles_at_most(&cut_of(members(499, |i| i % 3), false, summed_losses), 10, 2_000);
    assert_compiles_at_most(&cut_of(members(499, scattered), false, summed_losses), 10, 3_000);
    assert_compiles_at_most(&cut_of(members(499, scattered), true, summed_losses), 56, 3_000);
}

#[test]
fn members_may_be_recorded_layer_by_layer() {
    let (x, y) = batch();
    let cut = cut_of(members(211, |_| 0), false, |members| {
        let hidden: Vec<Tensor> = members.iter().map(|member| member[0].forward(&x).relu()).collect();
        members
            .iter()
            .zip(hidden)
            .map(|(member, hidden)| cross_entropy(&member[1].forward(&hidden), &y))
            .sum()
    });
    assert_compiles_at_most(&cut, 7, 1_200);
}

fn rollout(layer: &Linear, features: &Tensor) -> Tensor {
    let (mut action, mut total) = (Tensor::zeros(4), Tensor::zeros(()));
    for t in 0..features.size(0) {
        let next = layer.forward(&Tensor::cat([features.i(t), action.clone()], 0)).tanh();
        total += (&next - action).abs().sum(..) - next.mean(..);
        action = next;
    }
    total
}

#[test]
fn time_steps_that_differ_only_in_an_offset_are_a_few_programs() {
    for steps in [256, 1_009] {
        assert_compiles_at_most(
            &cut_of(Linear::new(20, 4), false, |layer| rollout(layer, &wave(0.0, &[steps, 16]))),
            8,
            1_200,
        );
    }
}

#[test]
fn a_loop_inside_each_member_is_found_too() {
    let (layers, features): (Vec<_>, _) =
        ((0..40).map(|_| Linear::new(20, 4)).collect(), wave(0.0, &[200, 16]));
    assert_compiles_at_most(
        &cut_at(RewriteLevel::Default, layers, false, |layers| {
            layers.iter().map(|layer| rollout(layer, &features)).sum()
        }),
        14,
        2_000,
    );
}

#[test]
fn a_deep_transformer_compiles_no_more_than_a_shallow_one() {
    let nodes = |depth: usize| {
        let blocks: Vec<_> = (0..depth)
            .map(|_| (LayerNorm::new(256), MultiheadAttention::new(256, 4), mlp(&[256, 1024, 256])))
            .collect();
        let cut = cut_of(blocks, false, |blocks| {
            let layer = |x: Tensor, (norm, attention, mlp): &(LayerNorm, MultiheadAttention, Mlp)| {
                let x = attention.forward(&norm.forward(&x), &Attention::new().causal(true)) + x;
                forward(mlp, &x) + x
            };
            blocks.iter().fold(wave(0.0, &[4, 64, 256]), layer).square().mean(..)
        });
        cut.segments.iter().map(|segment| segment.graph.len()).sum::<usize>()
    };
    assert!(2 * nodes(48) <= 3 * nodes(4), "{} against {}", nodes(48), nodes(4));
}

#[test]
fn a_step_without_repetition_stays_whole() {
    let widths: Vec<usize> = (16..60).collect();
    assert_eq!(cut_of(mlp(&widths), false, |model| forward(model, &batch().0).sum(..)).invocations.len(), 1);
}

#[test]
fn members_run_in_parts_whose_activations_die_before_the_next_starts() {
    let excess_bytes = |count: usize| {
        on_xla(|runtime| {
            let (mut ensemble, mut optimizer, x) =
                (members(count, |_| 0), AdamW::new(1e-3), wave(0.0, &[2048, 16]));
            train(&mut ensemble, &mut optimizer, |members| {
                members.iter().map(|member| forward(member, &x).square().mean(..)).sum()
            });
            runtime.metrics().peak_bytes - runtime.metrics().live_bytes
        })
    };
    // All of 200 members' activations would take 59 MB.
    for count in [200, 801] {
        assert!(excess_bytes(count) <= Target::CPU.max_batch_bytes());
    }
}

#[test]
fn a_cut_ensemble_trains_as_the_uncut_graph_does() {
    let losses = || {
        markstep::seed(0);
        let (mut ensemble, mut optimizer) = (members(12, |i| i % 2), AdamW::new(1e-2));
        [(); 4].map(|()| train(&mut ensemble, &mut optimizer, summed_losses))
    };
    // Each member trains on its own here, in a step too small to cut.
    let alone = on_xla(|runtime| {
        markstep::seed(0);
        let mut totals = [0.0; 4];
        for member in members(12, |i| i % 2) {
            let (mut member, mut optimizer) = (vec![member], AdamW::new(1e-2));
            totals.iter_mut().for_each(|total| *total += train(&mut member, &mut optimizer, summed_losses));
            assert_eq!(runtime.metrics().last_step_segments, 1);
        }
        totals
    });
    for limit in [3_200, 16] {
        on_xla_with(
            |config| config.parameter_limit = limit,
            |runtime| {
                let losses = losses();
                assert!(
                    runtime.metrics().last_step_segments > 1 && runtime.metrics().max_segment_inputs <= limit
                );
                assert_close(&Tensor::new(losses), &alone, 1e-5);
            },
        );
    }
}

#[test]
fn a_picture_folds_repeats_and_keeps_its_title_as_text() {
    let picture = internals::graphviz(
        &cut_of(members(101, |_| 0), false, summed_losses),
        "a\"]; \\N <b> &lt;\nc",
        &Target::CPU,
    );
    assert!(picture.contains(r#"label="a\"]; \\N <b> &amp;lt;\nc""#), "{picture}");
    assert!(picture.lines().count() < 20 && picture.contains("box3d"), "{picture}");
}

#[test]
fn gradients_through_slices_of_a_sequence_take_linear_time_and_few_programs() {
    let work = |steps: usize| {
        let sliced = cut_of(Tensor::zeros([steps, 8192]), false, |x| {
            (0..steps).fold(Tensor::zeros(8192), |h, t| (h + x.i(t)).tanh()).sum(..)
        });
        assert_compiles_at_most(&sliced, 8, 1_000);
        let lstm = cut_of(markstep::nn::LstmCell::new(32, 32), false, |cell| {
            let projected = Tensor::zeros([steps, 32, 32]).linear(&cell.weight_ih, Some(&cell.bias_ih));
            let [mut hidden, mut memory] = [0, 1].map(|part| Tensor::zeros([2, 32, 32]).i(part));
            let advance = |t: usize| {
                let gates = (projected.i(t) + hidden.linear(&cell.weight_hh, None)).chunk(4, -1);
                memory = gates[1].sigmoid() * &memory + gates[0].sigmoid() * gates[2].tanh();
                hidden = gates[3].sigmoid() * memory.tanh();
                hidden.clone()
            };
            Tensor::stack((0..steps).map(advance), 0).sum(..)
        });
        // Stacking the outputs takes an input and a reshape for each step.
        assert_compiles_at_most(&lstm, 8, 1_000 + 2 * steps);
        sliced
            .invocations
            .iter()
            .map(|call| internals::cost::of_graph(&Target::CPU, &sliced.segments[call.segment].graph))
            .sum::<u64>()
    };
    assert!(work(512) < 5 * work(128));
}

#[test]
fn a_longer_sequence_or_a_wider_window_is_hardly_more_to_compile() {
    let nodes =
        |cut: Cut| cut.invocations.iter().map(|call| cut.segments[call.segment].graph.len()).sum::<usize>();
    let lstm = |steps: usize| {
        cut_of(markstep::nn::Lstm::new(8, 16, 1), false, |lstm| {
            lstm.forward(&Tensor::randn([4, steps, 8]), None).0.sum(..)
        })
    };
    assert_eq!(nodes(lstm(100)), nodes(lstm(1_000)));
    let pool = |size: usize| {
        cut_of(Tensor::zeros([size, size]), false, |x| x.max_pool2d(&PoolOptions::new(size)).sum(..))
    };
    assert!(nodes(pool(64)) < 2 * nodes(pool(8)));
}
