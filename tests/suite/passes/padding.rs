//! Sizes that keep changing stop compiling, and their padding reaches no value and no gradient.

mod ahead;
mod buckets;
mod convolutions;

use markstep::internals::padding_with_nan;
use markstep::nn::{Attention, Conv, Embedding, Lstm, MultiheadAttention};
use markstep::prelude::*;
use markstep::{BackendKind, Config, ConvOptions, Order, PoolOptions, Runtime};

use crate::helpers::*;
use crate::properties::for_any_bytes;
use crate::support::padding::{changing_sizes_equal_exact_ones, padded_equals_exact};
use crate::support::properties::runtime;

#[test]
fn a_padded_graph_computes_what_the_exact_one_does() {
    for (backend, cases) in
        [(BackendKind::Interpreter, effort(500, 1_500)), (BackendKind::Pjrt, effort(4, 12))]
    {
        let runtime = runtime(backend, |_| {});
        for_any_bytes(cases, 240, |bytes| padded_equals_exact(&runtime, bytes));
    }
}

#[test]
fn random_tensor_code_takes_sizes_that_change_between_steps() {
    let padded = std::cell::Cell::new(0);
    for_any_bytes(40, 40, |bytes| {
        padded.set(padded.get() + changing_sizes_equal_exact_ones(BackendKind::Interpreter, bytes))
    });
    assert!(padded.get() > 15, "only {padded:?} steps were padded");
}

fn with_nan<R>(test: impl FnOnce(&Runtime) -> R) -> R {
    on_xla_with(|config: &mut Config| *config = padding_with_nan(config.clone()), test)
}

/// Sizes from 17 to 32. The second and the third meet both buckets of any multiple of them.
const SIZES: [usize; 8] = [32, 17, 31, 29, 18, 23, 24, 20];

/// Trains on each of the sizes in turn, which must compile nothing after the third and match the interpreter's exact steps.
#[track_caller]
fn assert_trains<M: Module + Clone>(model: M, loss: impl Fn(&M, usize) -> Tensor) {
    on_interpreter(|| mark_step().unwrap());
    let train = |runtime: &Runtime| {
        let (mut model, mut optimizer, mut compiles) = (model.clone(), Sgd::new(0.1), Vec::new());
        markstep::seed(0);
        let step = |size: usize| {
            let (loss, grads) = value_and_grad(&mut model, |model| loss(model, size));
            optimizer.step(&mut model, grads);
            mark_step().unwrap();
            compiles.push(runtime.metrics().compiles);
            value(&loss)
        };
        let mut seen = SIZES.map(step).to_vec();
        seen.extend(model.named_tensors().iter().flat_map(|(_, tensor)| tensor.to_vec::<f64>().unwrap()));
        (seen, compiles, Vec::from_iter(runtime.recompiles().iter().map(ToString::to_string)))
    };
    let exact = runtime(BackendKind::Interpreter, |config| config.padding = false);
    let ((expected, ..), (actual, compiles, reports)) = (exact.enter(|| train(&exact)), with_nan(train));
    assert_close(&Tensor::new(actual), &expected, 1e-5);
    assert_eq!(compiles[2], compiles[SIZES.len() - 1], "{compiles:?}\n{}", reports.join("\n"));
}

fn labels(shape: &[usize], count: usize) -> Tensor {
    let elements = (0..shape.iter().product()).map(|index: usize| (index * index % 101 % count) as i64);
    Tensor::from_slice(&Vec::from_iter(elements), shape)
}

#[test]
fn an_lstm_takes_any_length() {
    assert_trains((Embedding::new(7, 4), Lstm::new(4, 7, 1)), |(embedding, lstm), len| {
        let (states, _) = lstm.forward(&embedding.forward(&labels(&[4, len], 7)), None);
        cross_entropy(&states.flatten(0, 1), &labels(&[4 * len], 7))
    });
}

#[test]
fn a_plain_loop_takes_any_number_of_iterations() {
    assert_trains(mlp(&[4, 4, 4]), |layers, len| {
        let (xs, mut state) = (wave(0.0, &[8 * len, 4]), Tensor::zeros(4));
        let states = (0..8 * len).map(|t| {
            state = (layers[0].forward(&xs.i(t)) + layers[1].forward(&state)).tanh() * 0.5;
            state.clone()
        });
        Tensor::stack(states, 0).square().mean(..)
    });
}

#[test]
fn causal_attention_with_dropout_takes_any_length() {
    assert_trains((MultiheadAttention::new(8, 2), Tensor::randn([40, 8])), |(attention, positions), len| {
        let x = wave(0.0, &[3, len, 8]) + positions.i(..len);
        let y = attention.forward(&x, &Attention::new().causal(true)).dropout(0.25);
        (y.i((.., 1..)) - x.i((.., ..len - 1))).square().mean(..) + y.i((.., -1)).max(..)
    });
}

#[test]
fn a_graph_network_takes_any_number_of_nodes_and_edges() {
    assert_trains(mlp(&[4, 4, 3]), |layers, nodes| {
        let (x, edges) = (wave(0.0, &[nodes, 4]), 4 * (49 - nodes));
        let messages =
            layers[0].forward(&x).index_select(0, &labels(&[edges], nodes)) * wave(1.0, &[edges, 1]);
        let x = x.index_add(0, &labels(&[edges], nodes - 1), &messages).relu();
        cross_entropy(&layers[1].forward(&x), &labels(&[nodes], 3))
    });
}

#[test]
fn a_convolution_takes_any_batch_and_width() {
    assert_trains(Conv::new(2, 3, [3, 3], ConvOptions::new().padding(1)), |conv, size| {
        let y = conv.forward(&wave(0.0, &[17 + size * 5 % 16, 2, 4, 2 * size]));
        y.max_pool2d(&PoolOptions::new(2)).square().mean(..)
    });
}

#[test]
fn rows_may_be_routed_sorted_and_joined() {
    assert_trains(mlp(&[4, 4, 4]), |experts, first| {
        let parts =
            [(0, first), (1, 49 - first)].map(|(it, rows)| experts[it].forward(&wave(it as f64, &[rows, 4])));
        let (best, _) = parts[0].topk(3, 0, Order::Descending);
        (Tensor::cat(parts, 0).cumsum(0).flip(0) * wave(2.0, &[49, 4])).mean(..) + best.mean(..)
    });
}

#[test]
fn experts_with_many_row_counts_share_their_programs() {
    let experts = Vec::from_iter((0..16).map(|_| mlp(&[6, 10, 6])));
    let train = |runtime: &Runtime| {
        let (mut experts, mut optimizer, mut compiles) = (experts.clone(), Sgd::new(0.01), Vec::new());
        let step = |step: usize| {
            let (loss, grads) = value_and_grad(&mut experts, |experts| {
                let x = wave(0.0, &[101, 6]);
                let routed = experts.iter().enumerate().fold(x.zeros_like(), |mixed, (number, expert)| {
                    let rows = labels(&[2 + (number + 1) * (step + 1) * 17 % 61], 101);
                    mixed.index_add(0, &rows, &forward(expert, &x.index_select(0, &rows)))
                });
                (routed * x).mean(..)
            });
            optimizer.step(&mut experts, grads);
            mark_step().unwrap();
            compiles.push(runtime.metrics().compiles);
            value(&loss)
        };
        (Vec::from_iter((0..16).map(step)), compiles)
    };
    let exact = runtime(BackendKind::Interpreter, |config| config.padding = false);
    let padded = runtime(BackendKind::Interpreter, |config| *config = padding_with_nan(config.clone()));
    let ((expected, _), (actual, compiles)) =
        (exact.enter(|| train(&exact)), padded.enter(|| train(&padded)));
    on_interpreter(|| assert_close(&Tensor::new(actual), &expected, 1e-5));
    assert_eq!(compiles[8], compiles[15], "{compiles:?}");
}

#[test]
fn a_padded_result_is_a_tensor_like_any_other() {
    on_xla_with(
        |config| (*config, config.cpu_devices) = (padding_with_nan(config.clone()), 2),
        |runtime| {
            let mut results = SIZES.map(|size| {
                let y = wave(0.0, &[2, size]).abs().flip(0);
                mark_step().unwrap();
                y
            });
            assert!(runtime.recompiles()[2].to_string().contains("so they were padded"));
            for (y, size) in results.iter_mut().zip(SIZES) {
                let expected =
                    Vec::from_iter((size..2 * size).chain(0..size).map(|it| (it as f64).sin().abs()));
                assert_eq!(y.shape(), [2, size]);
                assert_close(y, &expected, 1e-6);
                markstep::parallel::on_device(1, || assert_close(&(&*y * 1.0), &expected, 1e-6)).unwrap();
                assert_close(&y.sum(..), &[expected.iter().sum()], 1e-5);
            }
        },
    );
}

#[test]
fn a_scan_has_a_program_for_each_bucket_of_its_length() {
    on_xla(|runtime| {
        let weights = wave(1.0, &[256, 256]);
        for len in (0..40).map(|step| 256 - step * 37 % 128) {
            let step = |state: Tensor, x: Tensor| ((state.matmul(&weights) + x).tanh(), ());
            let (state, ()) = markstep::scan(&wave(2.0, &[256]), &wave(0.0, &[len, 256]), step);
            assert!(value(&state.abs().max(..)) <= 1.0);
        }
        assert_eq!(runtime.metrics().compiles, 3);
    });
}

#[test]
fn a_step_that_cannot_be_padded_says_why() {
    on_xla(|runtime| {
        for channels in [2, 3, 4] {
            let kernel = wave(1.0, &[4, channels, 1, 1]);
            values(&wave(0.0, &[1, 2 * channels, 3, 3]).conv(&kernel, None, &ConvOptions::new().groups(2)));
        }
        let reports = Vec::from_iter(runtime.recompiles().into_iter().filter_map(|report| report.padding));
        assert_eq!(
            reports,
            ["its sizes keep changing, but were not padded: the channels of a grouped `conv` vary"; 2]
        );
    });
}

#[test]
fn a_small_step_does_not_take_the_program_of_a_large_one() {
    on_xla(|runtime| {
        let shapes = [[500, 1_000], [501, 1_001], [502, 1_024], [2, 1_010]];
        let [.., last] = shapes.map(|shape| {
            let y = wave(0.0, &shape).tanh();
            mark_step().unwrap();
            (shape[0] == 2).then_some(y)
        });
        assert_eq!((last.is_some(), runtime.metrics().live_bytes), (true, 2 * 1_024 * 4));
    });
}

#[test]
fn a_cache_that_grows_stays_padded_on_the_device() {
    with_nan(|runtime| {
        let mut cache = Tensor::new(vec![0f32; 33]).unsqueeze(1) + 0.0;
        for token in 1..=7 {
            cache = Tensor::cat([&cache, &Tensor::new([[token as f32]])], 0);
            mark_step().unwrap();
        }
        assert!(runtime.metrics().donations >= 3, "{}", runtime.metrics());
        assert_eq!(values(&cache)[32..], [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]);
    });
}
