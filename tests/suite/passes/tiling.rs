//! Huge products that are computed a block at a time.

use std::cell::Cell;

use markstep::RewriteLevel;
use markstep::internals::{
    Bucket, Dot, Fingerprint, Form, Graph, Literal, Number, Op, Quantity, Reduction, Target, Type, encode,
    interpret, pad_to, pending_step, prune, tile,
};
use markstep::nn::CrossEntropy;
use markstep::prelude::*;

use crate::helpers::*;
use crate::properties::for_any_bytes;
use crate::support::tiling::tiled_equals_original;

const WORDS: usize = 50_000;
const SMALL_DEVICE: Target = Target { block_bytes: 1 << 10, memory_bytes: Some(0), ..Target::CPU };

/// Of logits and labels.
type Loss = fn(&Tensor, &Tensor) -> Tensor;

/// The bytes of the largest array that it computes, in loops too.
fn largest(graph: &Graph) -> usize {
    let computed = graph.iter().map(|(_, node)| node).filter(|node| !node.op.is_view());
    let inner = graph.callees().map(|function| largest(&function.body));
    computed.map(|node| node.ty.bytes()).chain(inner).max().unwrap_or(0)
}

fn scans(graph: &Graph) -> usize {
    graph.iter().filter(|(_, node)| matches!(node.op, Op::Scan(..))).count()
}

/// What is pending, for a GPU with 80 GB. Nothing is run.
fn tiled_step() -> Graph {
    let step = prune(&pending_step().graph).0;
    tile(&step, &Target { memory_bytes: Some(80 << 30), ..Target::gpu([9, 0]) }, 1).unwrap_or(step)
}

/// The loss and the gradients of a head over `[batch, length, 64]`.
fn head_gradients(shape: [usize; 2], loss: Loss) -> (Tensor, Gradients) {
    let mut inputs = (Tensor::randn([shape[0], shape[1], 64]), Linear::new(64, WORDS));
    let labels = Tensor::randint(0..WORDS as i64, shape);
    value_and_grad(&mut inputs, |(x, head)| loss(&head.forward(x), &labels))
}

fn flat_loss(logits: &Tensor, labels: &Tensor) -> Tensor {
    cross_entropy(&logits.flatten(0, 1), &labels.flatten(0, 1))
}

#[test]
fn tiling_keeps_results() {
    let tiled = Cell::new(0);
    for_any_bytes(400, 160, |bytes| tiled.set(tiled.get() + usize::from(tiled_equals_original(bytes))));
    assert!(tiled.get() > 100, "only {} programs were tiled", tiled.get());
}

#[test]
fn a_loss_and_its_gradients_share_one_scan_over_the_logits() {
    let losses: [Loss; 4] = [
        flat_loss,
        |logits, labels| cross_entropy(&logits.transpose(1, 2), labels),
        |logits, labels| flat_loss(&((logits / 30.0).tanh() * 30.0), labels),
        |logits, labels| CrossEntropy::default().label_smoothing(0.1).loss(&logits.transpose(1, 2), labels),
    ];
    for (number, loss) in losses.into_iter().enumerate() {
        for shape in [[8, 512], [1, 4099]] {
            let _alive = head_gradients(shape, loss);
            let step = tiled_step();
            assert_eq!(scans(&step), 1, "loss {number} of {shape:?}");
            assert!(largest(&step) <= 40 << 20, "loss {number} of {shape:?} holds {}", largest(&step));
        }
    }
}

#[test]
fn logits_that_are_shifted_against_their_labels_are_not_held() {
    let _alive =
        head_gradients([1, 4096], |logits, labels| flat_loss(&logits.i((.., ..-1)), &labels.i((.., 1..))));
    assert!(largest(&tiled_step()) <= 40 << 20);
}

#[test]
fn a_gradient_that_waits_for_the_loss_computes_the_logits_again() {
    let _alive = head_gradients([8, 512], |logits, labels| flat_loss(logits, labels).sqrt());
    let step = tiled_step();
    assert_eq!(scans(&step), 2);
    assert!(largest(&step) <= 40 << 20);
}

#[test]
fn attention_written_by_hand_holds_no_scores() {
    let mut inputs = [(); 4].map(|()| Tensor::randn([8, 8192, 64]));
    let _alive = value_and_grad(&mut inputs, |[query, key, value, mixer]| {
        let positions = Tensor::arange(8192);
        let is_seen = positions.unsqueeze(1).ge(&positions);
        let weights = is_seen.if_else(query.matmul(&key.t()) / 8.0, f64::NEG_INFINITY).softmax(-1);
        weights.dropout(0.1).matmul(value).t().matmul(mixer).square().sum(..)
    });
    assert!(largest(&tiled_step()) <= 128 << 20, "{}", largest(&tiled_step()));
}

#[test]
fn a_product_that_is_returned_or_hardly_grows_stays_whole() {
    let logits = Tensor::randn([4096, 64]).matmul(&Tensor::randn([64, WORDS]));
    let best = logits.max(-1);
    assert_eq!(scans(&tiled_step()), 0);
    drop((logits, best));
    let _alive = Tensor::randn([65536, 512]).matmul(&Tensor::randn([512, 2048])).relu().sum(-1);
    assert_eq!(scans(&tiled_step()), 0);
}

#[test]
fn a_tiled_loss_has_the_gradients_of_a_whole_one() {
    let run = |level| {
        on_xla_with(
            |config| config.rewrite = level,
            |runtime| {
                markstep::seed(0);
                let mut inputs = (Tensor::randn([2, 515, 8]), Tensor::randn([16_000, 8]));
                let labels = Tensor::randint(0..16_000, [2, 515]);
                let (loss, grads) = value_and_grad(&mut inputs, |(x, table)| {
                    flat_loss(&x.linear(table, None).i((.., ..-1)), &labels.i((.., 1..)))
                });
                let results = Vec::from_iter(grads.iter().map(|(_, it)| it.clone()).chain([loss]));
                mark_step().unwrap();
                (results, runtime.metrics().peak_bytes)
            },
        )
    };
    let (whole, whole_bytes) = run(RewriteLevel::Exact);
    let (tiled, tiled_bytes) = run(RewriteLevel::Default);
    assert!(tiled_bytes < whole_bytes / 2, "{tiled_bytes} bytes against {whole_bytes}");
    for (tiled, whole) in tiled.iter().zip(&whole) {
        assert_close(tiled, &values(whole), 1e-5);
    }
}

#[test]
fn weights_that_are_one_number_and_an_output_can_be_tiled() {
    let mut graph = Graph::default();
    let x = graph.push_input(Type::new(DType::F32, &[4096, 64]));
    let weights = graph.push(Op::Scalar(0, Type::new(DType::F32, &[64, WORDS])), &[]);
    let logits = graph.push(Op::Dot(Dot::over(1, 0)), &[x, weights]);
    let peaks = graph.push(Op::Reduce(Reduction::Max, [1].into()), &[logits]);
    graph.outputs = vec![peaks, weights];
    assert_eq!(scans(&tile(&graph, &Target::gpu([9, 0]), 1).unwrap()), 1);
}

#[test]
fn a_padded_step_holds_no_logits() {
    let losses: [Loss; 3] = [
        flat_loss,
        |logits, labels| flat_loss(&logits.i((.., ..-1)), &labels.i((.., 1..))),
        |logits, labels| {
            let capped = (logits / 30.0).tanh() * 30.0;
            CrossEntropy::default().label_smoothing(0.1).loss(&capped.flatten(0, 1), &labels.flatten(0, 1))
        },
    ];
    for (number, loss) in losses.into_iter().enumerate() {
        let (padded, scalars) = on_interpreter(|| {
            let mut inputs = (wave(0.0, &[3, 21, 2]), Linear::new(2, 200));
            let labels = Tensor::randint(0..200, [3, 21]);
            mark_step().unwrap();
            let _alive = value_and_grad(&mut inputs, |(x, head)| loss(&head.forward(x), &labels));
            padded_to_24_positions(&prune(&pending_step().graph).0)
        });
        let tiled = tile(&padded, &SMALL_DEVICE, 1).unwrap();
        assert!(largest(&tiled) < largest(&padded) / 4, "loss {number} holds {}", largest(&tiled));

        let varied = |ty: &Type| {
            let element =
                |at: usize| if ty.dtype.is_float() { (at as f64).sin() } else { (at * 7 % 200) as f64 };
            let bits = (0..ty.elements()).map(|at| encode(ty.dtype, Number::Float(element(at))));
            Literal::from_bits(ty.clone(), bits).unwrap()
        };
        let inputs = Vec::from_iter(padded.types_of(padded.inputs()).into_iter().map(varied));
        let [expected, actual] =
            [&padded, &tiled].map(|it| interpret(it, &Vec::from_iter(&inputs), &scalars).unwrap());
        let floats = |it: &Literal| {
            Vec::from_iter(it.bytes().as_chunks().0.iter().map(|&bytes| f32::from_ne_bytes(bytes)))
        };
        for (actual, expected) in actual.iter().zip(&expected) {
            let agrees = floats(actual).iter().zip(floats(expected)).all(|(a, b)| (a - b).abs() <= 1e-5);
            assert!(agrees, "loss {number}: {actual:?} is not {expected:?}");
        }
    }
}

/// With its scalars, of which those of the `step` itself are 1.
fn padded_to_24_positions(step: &Graph) -> (Graph, Vec<u64>) {
    let quantities = Form::of(step, Fingerprint(0)).quantities;
    let bucket = |quantity: &Quantity| match *quantity {
        Quantity::Size(class @ (20 | 21)) => Some(Bucket { class, capacity: 24 }),
        Quantity::Size(class @ (60 | 63)) => Some(Bucket { class, capacity: 72 }),
        _ => None,
    };
    let padded = pad_to(step, &Vec::from_iter(quantities.iter().map(bucket))).unwrap();
    let mut ones = vec![0; step.scalar_count()];
    for (_, node) in step.iter() {
        if let Op::Scalar(number, _) = node.op {
            ones[number] = encode(node.ty.dtype, Number::Int(1));
        }
    }
    let scalars = padded.scalar_values(&quantities, |number| ones[number]);
    (padded.graph, scalars)
}

#[test]
fn a_product_is_not_computed_again_for_each_edge_that_gathers_its_rows() {
    let _alive = Tensor::randn([64, 2])
        .matmul(&Tensor::randn([2, 200]))
        .index_select(0, &Tensor::randint(0..64, [1000]))
        .sum(-1);
    let tiled = tile(&prune(&pending_step().graph).0, &SMALL_DEVICE, 1).unwrap();
    let graphs = tiled.callees().map(|function| &function.body).chain([&tiled]);
    let mut products = graphs.flat_map(Graph::iter).filter(|(_, node)| matches!(node.op, Op::Dot(_)));
    assert!(products.all(|(_, node)| node.ty.shape[0] == 64), "{tiled}");
}
