//! Programs written the naive way, run on XLA with equality saturation off and on.
//!
//! With `-- --json` it prints each case's speed-up, from interleaved runs, instead of running criterion. A name after
//! that picks the cases that have it in theirs. A `guard` is a shape at which a rule would do harm.

#[path = "models/workloads.rs"]
#[allow(dead_code)]
mod workloads;

use std::time::Instant;

use criterion::Criterion;
use markstep::nn::init;
use markstep::prelude::*;
use markstep::{Config, Runtime};
use workloads::gpt2::{Gpt, GptSize};

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Timing,
    /// A training step also gives every gradient, which a timed one must not keep.
    Checking,
}

type Work = Box<dyn FnMut(Purpose) -> Vec<Tensor>>;
type Case = (&'static str, &'static str, fn() -> Work);

/// A function of fixed random tensors of these shapes.
fn of<const N: usize>(shapes: [&[usize]; N], f: impl Fn(&[Tensor; N]) -> Tensor + 'static) -> Work {
    let inputs = shapes.map(|shape| init::uniform(shape, 0.1));
    Box::new(move |_| vec![f(&inputs)])
}

fn indices(count: i64, below: i64) -> Tensor {
    Tensor::new((0..count).map(|i| i * 37 % below).collect::<Vec<_>>())
}

fn listed((loss, grads): (Tensor, Gradients)) -> Vec<Tensor> {
    [loss].into_iter().chain(grads.iter().map(|(_, gradient)| gradient.clone())).collect()
}

/// A timed result holds an element of every updated tensor beside the loss, because the loss alone is ready before
/// the backward pass has run.
fn training<M: Module + 'static>(mut model: M, loss: impl Fn(&mut M) -> Tensor + 'static) -> Work {
    let mut optimizer = Sgd::new(1e-4);
    Box::new(move |purpose| {
        let (loss, grads) = value_and_grad(&mut model, &loss);
        if purpose == Purpose::Checking {
            return listed((loss, grads));
        }
        optimizer.step(&mut model, grads);
        let samples =
            model.named_tensors().into_iter().map(|(_, tensor)| tensor.reshape(-1).i(0).cast(DType::F32));
        vec![Tensor::stack(samples.chain([loss]), 0)]
    })
}

fn linear_attention(length: usize) -> Work {
    of([&[8, length, 64][..]; 3], |[q, k, v]| q.matmul(&k.t()).matmul(v))
}

fn common_factor(rows: usize) -> Work {
    of([&[rows, 512], &[512, 512], &[512, 512]], |[a, b, c]| a.matmul(b) + a.matmul(c))
}

fn lora_fine_tuning() -> Work {
    let layer = |_| {
        (
            Frozen(init::uniform([768, 768], 0.05)),
            init::uniform([768, 8], 0.05),
            init::uniform([8, 768], 0.05),
        )
    };
    let x = init::uniform([256, 768], 1.0);
    training((0..4).map(layer).collect::<Vec<_>>(), move |layers| {
        layers
            .iter()
            .fold(x.clone(), |x, (w, a, b)| x.matmul(&(&w.0 + a.matmul(b) * 2.0)).gelu_tanh())
            .square()
            .mean(..)
    })
}

fn prefill() -> Work {
    let model = Gpt::new(GptSize { vocabulary: 50_257, positions: 128, width: 768, heads: 12, layers: 6 });
    let tokens = indices(128, 50_257);
    Box::new(move |_| vec![model.forward(&tokens.unsqueeze(0), &mut []).i((0, -1))])
}

fn workload(name: &str) -> Work {
    let mut workload = workloads::named(name, &|_| {}).expect("it is a workload");
    Box::new(move |purpose| match purpose {
        Purpose::Checking => listed(workload.differentiate()),
        // The sum is queued behind the whole step, so reading it waits for the update too.
        Purpose::Timing => vec![Tensor::new(workload.step().expect("the step runs")) + 1.0],
    })
}

fn cnn() -> Work {
    let stage = |channels: &[usize]| {
        (
            Conv::new(channels[0], channels[1], [3, 3], ConvOptions::new().padding(1)),
            BatchNorm::new(channels[1]),
        )
    };
    let images = init::uniform([32, 3, 32, 32], 1.0);
    training([3, 32, 64, 64].windows(2).map(stage).collect::<Vec<_>>(), move |stages| {
        let layer = |x: Tensor, (conv, norm): &mut (Conv, BatchNorm)| {
            norm.forward(&conv.forward(&x)).relu().max_pool2d(&PoolOptions::new(2))
        };
        stages.iter_mut().fold(images.clone(), layer).square().mean(..)
    })
}

/// Inverted residual blocks: widen, a depthwise convolution, then narrow.
fn mobilenet_blocks() -> Work {
    let layer = |inputs, outputs, size: usize, groups| {
        let options = ConvOptions::new().padding(size / 2).groups(groups);
        (Conv::new(inputs, outputs, [size, size], options).without_bias(), BatchNorm::new(outputs))
    };
    let blocks: Vec<_> =
        (0..3).map(|_| [layer(24, 96, 1, 1), layer(96, 96, 3, 96), layer(96, 24, 1, 1)]).collect();
    let features = init::uniform([8, 24, 28, 28], 1.0);
    training(blocks, move |blocks| {
        let apply = |(conv, norm): &mut (Conv, BatchNorm), x: &Tensor| norm.forward(&conv.forward(x));
        let block = |x: Tensor, [widen, depthwise, narrow]: &mut [_; 3]| {
            apply(narrow, &apply(depthwise, &apply(widen, &x).relu()).relu()) + x
        };
        blocks.iter_mut().fold(features.clone(), block).square().mean(..)
    })
}

/// Two rounds of messages, each from the two ends of an edge, as in MeshGraphNets and EGNN.
fn message_passing() -> Work {
    let (nodes, edges) = (2_000, 20_000);
    let [sources, targets] =
        [indices(edges, nodes), Tensor::new(Vec::from_iter((0..edges).map(|edge| edge / 10)))];
    let features = init::uniform([nodes as usize, 128], 1.0);
    let round =
        |_| [(256, 128), (128, 128), (256, 128)].map(|(inputs, outputs)| Linear::new(inputs, outputs));
    training(Vec::from_iter((0..2).map(round)), move |rounds| {
        let round = |x: Tensor, [first, second, update]: &[Linear; 3]| {
            let ends = Tensor::cat([x.index_select(0, &sources), x.index_select(0, &targets)], 1);
            let messages = second.forward(&first.forward(&ends).silu());
            let received = x.zeros_like().index_add(0, &targets, &messages);
            update.forward(&Tensor::cat([&x, &received], 1)).silu() + x
        };
        rounds.iter().fold(features.clone(), round).square().mean(..)
    })
}

/// A relation network (Santoro and others, 2017): one MLP sees each pair of objects, and the question.
fn relation_network() -> Work {
    let (objects, questions) = (init::uniform([16, 25, 26], 1.0), init::uniform([16, 128], 1.0));
    let layers =
        [(26, 64), (256, 256), (256, 256), (256, 10)].map(|(inputs, outputs)| Linear::new(inputs, outputs));
    training(layers, move |[embed, first, second, head]| {
        let x = embed.forward(&objects).relu();
        let parts = [x.unsqueeze(1), x.unsqueeze(2), questions.reshape([16, 1, 1, 128])];
        let pairs = Tensor::cat(parts.map(|part| part.expand([16, 25, 25, part.size(3)])), 3);
        let relations = second.forward(&first.forward(&pairs).relu()).relu();
        head.forward(&relations.sum([1, 2])).square().mean(..)
    })
}

const CASES: &[Case] = &[
    ("matrix_chain", "pattern", || {
        of([&[1024, 1024], &[1024, 1024], &[1024]], |[a, b, v]| a.matmul(b).matmul(v))
    }),
    ("low_rank", "pattern", || of([&[256, 768], &[768, 8], &[8, 768]], |[x, a, b]| x.matmul(&a.matmul(b)))),
    ("linear_attention", "pattern", || linear_attention(1024)),
    ("common_factor", "pattern", || common_factor(512)),
    ("sum_of_gram", "pattern", || of([&[1024, 256]], |[x]| x.matmul(&x.t()).sum(..))),
    ("trace_of_product", "pattern", || of([&[512, 512][..]; 2], |[a, b]| a.matmul(b).diagonal().sum(..))),
    ("last_row_of_logits", "pattern", || of([&[128, 768], &[50_257, 768]], |[x, w]| x.linear(w, None).i(-1))),
    ("gathered_rows", "pattern", || {
        let rows = indices(76, 512);
        of([&[512, 768], &[768, 2048]], move |[x, w]| x.matmul(w).i(&rows))
    }),
    ("mean_after_linear", "pattern", || {
        of([&[16, 128, 512], &[512, 512], &[512]], |[x, w, b]| x.linear(w, Some(b)).mean(1))
    }),
    ("one_hot_lookup", "pattern", || {
        let ids = indices(512, 8192);
        of([&[8192, 256]], move |[table]| ids.one_hot(8192).matmul(table))
    }),
    ("grouped_queries", "pattern", || {
        of([&[1, 32, 1, 128], &[1, 4, 2048, 128], &[1, 4, 2048, 128]], |[q, k, v]| {
            Attention::new().attend(q, k, v)
        })
    }),
    ("leading_sum", "pattern", || of([&[4, 56, 56, 256]], |[x]| x.sum([0, 1, 2]))),
    ("short_linear_attention", "guard", || linear_attention(64)),
    ("common_factor_of_one_row", "guard", || common_factor(1)),
    ("gpt2_prefill", "model", prefill),
    ("lora_fine_tuning", "model", lora_fine_tuning),
    ("gpt_training", "model", || workload("gpt")),
    ("message_passing_training", "model", message_passing),
    ("relation_network_training", "model", relation_network),
    ("private_training", "model", || workload("dpsgd")),
    ("embedding_training", "model", || workload("rec")),
    ("cnn_training", "model", cnn),
    ("mobilenet_training", "model", mobilenet_blocks),
];

/// A step of the case, on a runtime of its own. Both sides have the fixed forms and the kernels.
fn stepper(build: fn() -> Work, saturates: bool) -> impl FnMut(Purpose) -> Vec<Vec<f32>> {
    let config = Config::from_env().unwrap();
    let config = if saturates { config } else { markstep::internals::without_saturation(config) };
    markstep::seed(0);
    let (runtime, mut work) = (Runtime::new(config).unwrap(), build());
    move |purpose| {
        runtime.enter(|| {
            let results = work(purpose);
            mark_step().unwrap();
            results.iter().map(|result| result.to_vec().unwrap()).collect()
        })
    }
}

/// Each result may be off by a thousandth of its length. One that cancels to nearly nothing, such as the gradient of a
/// bias before a norm, is held to a hundred-thousandth of the longest.
fn assert_same(name: &str, plain: &[Vec<f32>], rewritten: &[Vec<f32>]) {
    let length = |x: &mut dyn Iterator<Item = f32>| x.map(|x| f64::from(x).powi(2)).sum::<f64>().sqrt();
    let lengths: Vec<f64> = plain.iter().map(|x| length(&mut x.iter().copied())).collect();
    let longest = lengths.iter().copied().fold(0.0, f64::max);
    for (index, (plain, rewritten)) in plain.iter().zip(rewritten).enumerate() {
        let error = length(&mut plain.iter().zip(rewritten).map(|(a, b)| a - b));
        let allowed = (1e-3 * lengths[index]).max(1e-5 * longest);
        assert!(error <= allowed, "result {index} of {name} moved by {error}, where {allowed} is allowed");
    }
}

fn speedup(name: &str, build: fn() -> Work) -> f64 {
    let mut steps = [false, true].map(|saturates| stepper(build, saturates));
    let [plain, rewritten] = steps.each_mut().map(|step| step(Purpose::Checking));
    assert_same(name, &plain, &rewritten);
    steps.iter_mut().for_each(|step| drop(step(Purpose::Timing)));
    let (began, mut ratios) = (Instant::now(), Vec::new());
    while ratios.len() < 7 || began.elapsed().as_secs_f64() < 1.0 {
        let [off, on] = steps.each_mut().map(|step| {
            // A step may still be running when its result is read, so the one that is timed follows its own kind.
            step(Purpose::Timing);
            let start = Instant::now();
            step(Purpose::Timing);
            start.elapsed().as_secs_f64()
        });
        ratios.push(off / on);
    }
    ratios.sort_by(f64::total_cmp);
    ratios[ratios.len() / 2]
}

fn main() {
    if std::env::args().any(|argument| argument == "--json") {
        let filter = std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
        for &(case, kind, build) in CASES.iter().filter(|case| case.0.contains(&filter)) {
            println!(
                "{}",
                serde_json::json!({ "case": case, "kind": kind, "speedup": speedup(case, build) })
            );
        }
        return;
    }
    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    for &(case, _, build) in CASES {
        for (side, saturates) in [("Off", false), ("Default", true)] {
            let mut step = None;
            criterion.bench_function(&format!("{case}/{side}"), |b| {
                let step = step.get_or_insert_with(|| stepper(build, saturates));
                b.iter(|| step(Purpose::Timing))
            });
        }
    }
    criterion.final_summary();
}
