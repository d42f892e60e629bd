//! Models as researchers write them, with `for` loops and no transforms.
//!
//! Weights and data come from a hash of their names, so that any framework can start from the same numbers.

use markstep::Order;
use markstep::nn::{GroupNorm, Lstm};
use markstep::prelude::*;

use super::trainer::{State, Workload, mlp, through, trainer};
use super::transformer::Gpt;

const RATE: f64 = 1e-3;

pub fn named(name: &str) -> Option<Workload> {
    Some(match name {
        "lstm" => lstm(vec![text(128)]),
        "lstm_var" => lstm((0..64).map(|step| text(128 - step * 37 % 64)).collect()),
        "gru" => gru(),
        "moe" => moe(every_expert),
        "moe_routed" => moe(routed),
        "dpsgd" => dpsgd(),
        "maml" => maml(),
        "unet" => unet(),
        "gnn" => gnn(),
        "gnn_var" => gnn_var(),
        "gpt_var" => gpt_var(),
        "rec" => rec(),
        _ => return None,
    })
}

/// Numbers in `[0, 1)`: the top 24 bits of SplitMix64, less its last shift, from a counter that starts at the name's hash.
fn hashed<T: markstep::Element>(name: &str, shape: &[usize], convert: impl Fn(f32) -> T) -> Tensor {
    let start = name.bytes().fold(7u64, |hash, byte| hash.wrapping_mul(1_000_003).wrapping_add(byte.into()));
    let number = |position: usize| {
        let mut bits = start.wrapping_add(position as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        for (shift, factor) in [(30, 0xBF58_476D_1CE4_E5B9), (27, 0x94D0_49BB_1331_11EB)] {
            bits = (bits ^ bits >> shift).wrapping_mul(factor);
        }
        convert((bits >> 40) as f32 / (1 << 24) as f32)
    };
    Tensor::from_slice(&Vec::from_iter((0..shape.iter().product()).map(number)), shape)
}

pub fn floats(name: &str, shape: &[usize], bound: f32) -> Tensor {
    hashed(name, shape, |unit| (unit * 2.0 - 1.0) * bound)
}

pub fn indices(name: &str, shape: &[usize], count: u32) -> Tensor {
    hashed(name, shape, |unit| (f64::from(unit) * f64::from(count)) as i64)
}

pub fn hash_weights(model: &mut impl Module) {
    model.visit_mut(&mut Default::default(), &mut |path, tensor| {
        let fan_in = tensor.numel() / tensor.size(0);
        *tensor = match tensor.rank() {
            1 if path.name().ends_with("weight") => Tensor::ones(tensor.shape()),
            1 => floats(path.name(), tensor.shape(), 0.05),
            _ => floats(path.name(), tensor.shape(), (fan_in as f64).powf(-0.5) as f32),
        };
    });
}

pub fn initial<M: Module>(mut model: M) -> State<M> {
    hash_weights(&mut model);
    State::new(model, RATE)
}

pub fn training<M: Module + Clone + 'static, B: Module + Clone + 'static>(
    state: State<M>,
    batches: Vec<B>,
    loss: impl Fn(&M, &B) -> Tensor + Send + Sync + 'static,
) -> Workload {
    trainer(state, batches, move |model, batch| value_and_grad(model, |model| loss(model, batch)))
}

module! {
    #[derive(Clone)]
    struct LstmModel { emb: Embedding, rnn: Lstm, out: Linear }
    #[derive(Clone)]
    struct GruModel { emb: Embedding, ih: Linear, hh: Linear, out: Linear }
    #[derive(Clone)]
    struct Mixture { inp: Linear, gate: Linear, experts: Vec<Vec<Linear>> }
    #[derive(Clone)]
    struct GraphNetwork { own: Vec<Linear>, msg: Vec<Linear>, out: Linear }
    #[derive(Clone)]
    struct Recommender { user: Embedding, item: Embedding }
    #[derive(Clone)]
    struct Residual { n1: GroupNorm, c1: Conv, t: Linear, n2: GroupNorm, c2: Conv, skip: Option<Conv> }
    #[derive(Clone)]
    struct Unet {
        time: Vec<Linear>,
        inp: Conv,
        r: [Residual; 5],
        down: [Conv; 2],
        an: GroupNorm,
        attn: MultiheadAttention,
        on: GroupNorm,
        out: Conv,
    }
}

/// 32 sequences of 64 symbols, and a label for each symbol.
fn text(length: usize) -> (Tensor, Tensor) {
    (indices("x", &[32, length], 64), indices("y", &[32 * length], 64))
}

fn lstm(batches: Vec<(Tensor, Tensor)>) -> Workload {
    let model =
        LstmModel { emb: Embedding::new(64, 64), rnn: Lstm::new(64, 256, 1), out: Linear::new(256, 64) };
    training(initial(model), batches, |model, (symbols, labels)| {
        let (states, _) = model.rnn.forward(&model.emb.forward(symbols), None);
        cross_entropy(&model.out.forward(&states).flatten(0, 1), labels)
    })
}

fn gru() -> Workload {
    let (ih, hh) = (Linear::new(64, 768), Linear::new(256, 768));
    let model = GruModel { emb: Embedding::new(64, 64), ih, hh, out: Linear::new(256, 64) };
    training(initial(model), vec![text(128)], |model, (symbols, labels)| {
        let (inputs, mut state, mut states) =
            (model.emb.forward(symbols), Tensor::zeros([32, 256]), Vec::new());
        for t in 0..inputs.size(1) {
            let [x, h] =
                [model.ih.forward(&inputs.i((.., t))), model.hh.forward(&state)].map(|it| it.chunk(3, -1));
            let (reset, update) = ((&x[0] + &h[0]).sigmoid(), (&x[1] + &h[1]).sigmoid());
            let candidate = (&x[2] + reset * &h[2]).tanh();
            state = (1.0 - &update) * candidate + update * state;
            states.push(state.clone());
        }
        cross_entropy(&model.out.forward(&Tensor::stack(states, 1)).flatten(0, 1), labels)
    })
}

/// 32 experts on 2,048 tokens, weighted by a gate that keeps two. `mix` takes the tokens, and the experts and weights of each.
fn moe(mix: fn(&[Vec<Linear>], [&Tensor; 3]) -> Tensor) -> Workload {
    let experts = (0..32).map(|_| mlp(&[128, 256, 128])).collect();
    let (model, targets) = (
        Mixture { inp: Linear::new(128, 128), gate: Linear::new(128, 32), experts },
        floats("y", &[2048, 128], 1.0),
    );
    let batches = (0..64).map(|number| (floats(&format!("x{number}_"), &[2048, 128], 1.0), targets.clone()));
    training(initial(model), batches.collect(), move |model, (tokens, targets)| {
        let x = model.inp.forward(tokens);
        let (best, chosen) = model.gate.forward(&x).topk(2, -1, Order::Descending);
        mse_loss(&mix(&model.experts, [&x, &chosen, &best.softmax(-1)]), targets, Reduction::Mean)
    })
}

/// Each expert sees every token, and most get a weight of zero.
fn every_expert(experts: &[Vec<Linear>], [x, chosen, weights]: [&Tensor; 3]) -> Tensor {
    let gates = Tensor::zeros([x.size(0), experts.len()]).scatter_add(1, chosen, weights);
    let weighted = |(number, expert): (usize, &Vec<Linear>)| {
        through(expert, x, Tensor::relu) * gates.i((.., number)).unsqueeze(1)
    };
    experts.iter().enumerate().map(weighted).fold(x.zeros_like(), |mixed, part| mixed + part)
}

/// Each expert sees only its own tokens.
fn routed(experts: &[Vec<Linear>], [x, chosen, weights]: [&Tensor; 3]) -> Tensor {
    let mut mixed = x.zeros_like();
    for (number, expert) in experts.iter().enumerate() {
        let is_chosen = chosen.eq(number);
        let is_own = is_chosen.any(-1);
        let outputs = through(expert, &x.i(&is_own), Tensor::relu) * weights.i(&is_chosen).unsqueeze(1);
        mixed = mixed.index_put([&is_own], outputs, true);
    }
    mixed
}

/// A clipped gradient for each of 64 samples. The noise is drawn, but has a scale of 0 so that losses can be compared.
fn dpsgd() -> Workload {
    let batch = (floats("x", &[64, 784], 1.0), indices("y", &[64], 10));
    trainer(initial(mlp(&[784, 128, 10])), vec![batch], |layers, (x, y)| {
        let (count, mut losses, mut total) = (x.size(0), Vec::new(), Gradients::default());
        for i in 0..count {
            let (loss, mut grads) = value_and_grad(layers, |layers| {
                cross_entropy(&through(layers, &x.i(i..i + 1), Tensor::relu), &y.i(i..i + 1))
            });
            _ = grads.clip_norm(1.0);
            total += grads;
            losses.push(loss);
        }
        for (_, gradient) in total.iter_mut() {
            *gradient = (&*gradient + Tensor::randn(gradient.shape()) * 0.0) / count as f64;
        }
        (losses.into_iter().sum::<Tensor>() / count as f64, total)
    })
}

/// 16 sine waves, each fitted by 5 steps through which the gradient flows.
fn maml() -> Workload {
    let (amplitude, phase) = (floats("amp", &[16, 1, 1], 2.0), floats("phase", &[16, 1, 1], 3.0));
    let samples = |name| {
        let x = floats(name, &[16, 10, 1], 5.0);
        (x.clone(), &amplitude * (x + &phase).sin())
    };
    training(
        initial(mlp(&[1, 40, 40, 1])),
        vec![[samples("xs"), samples("xq")]],
        |layers, [support, query]| {
            let error = |layers: &[Linear], (x, y): &(Tensor, Tensor), task: usize| {
                mse_loss(&through(layers, &x.i(task), Tensor::relu), &y.i(task), Reduction::Mean)
            };
            let (tasks, mut total) = (support.0.size(0), Tensor::zeros(()));
            for task in 0..tasks {
                let mut adapted = layers.clone();
                for _ in 0..5 {
                    let (_, grads) = value_and_grad(&mut adapted, |layers| error(layers, support, task));
                    adapted.visit_mut(&mut Default::default(), &mut |path, weight| {
                        *weight -= &grads[path.name()] * 0.01;
                    });
                }
                total += error(&adapted, query, task);
            }
            total / tasks as f64
        },
    )
}

fn conv(inputs: usize, outputs: usize, stride: usize) -> Conv {
    Conv::new(inputs, outputs, [3, 3], ConvOptions::new().stride(stride).padding(1))
}

impl Residual {
    fn new((inputs, outputs): (usize, usize)) -> Residual {
        Residual {
            n1: GroupNorm::new(8, inputs),
            c1: conv(inputs, outputs, 1),
            t: Linear::new(64, outputs),
            n2: GroupNorm::new(8, outputs),
            c2: conv(outputs, outputs, 1),
            skip: (inputs != outputs).then(|| Conv::new(inputs, outputs, [1, 1], ConvOptions::new())),
        }
    }

    fn forward(&self, x: &Tensor, time: &Tensor) -> Tensor {
        let inner =
            self.c1.forward(&self.n1.forward(x).silu()) + self.t.forward(time).unsqueeze(2).unsqueeze(3);
        self.c2.forward(&self.n2.forward(&inner).silu())
            + self.skip.as_ref().map_or(x.clone(), |it| it.forward(x))
    }
}

/// A diffusion model on 16 images of 32 by 32, with a running average of its weights.
fn unet() -> Workload {
    let mut state = initial(Unet {
        time: mlp(&[32, 64, 64]),
        inp: conv(3, 32, 1),
        r: [(32, 32), (32, 64), (64, 64), (128, 64), (96, 32)].map(Residual::new),
        down: [conv(32, 32, 2), conv(64, 64, 2)],
        an: GroupNorm::new(8, 64),
        attn: MultiheadAttention::new(64, 4),
        on: GroupNorm::new(8, 32),
        out: conv(32, 3, 1),
    });
    state.average = Some(state.model.clone());
    let batch = [
        floats("x", &[16, 3, 32, 32], 1.0),
        floats("noise", &[16, 3, 32, 32], 1.0),
        floats("t", &[16, 32], 1.0),
    ];
    training(state, vec![batch], |net, [images, noise, times]| {
        let time = through(&net.time, times, Tensor::silu);
        let fine = net.r[0].forward(&net.inp.forward(&(images * 0.8 + noise * 0.6)), &time);
        let middle = net.r[1].forward(&net.down[0].forward(&fine), &time);
        let mut x = net.r[2].forward(&net.down[1].forward(&middle), &time);
        x +=
            net.attn.forward(&net.an.forward(&x).flatten(2, 3).t(), &Attention::new()).t().reshape(x.shape());
        for (block, skipped) in net.r[3..].iter().zip([middle, fine]) {
            let doubled = x.repeat_interleave(2, 2).repeat_interleave(2, 3);
            x = block.forward(&Tensor::cat([doubled, skipped], 1), &time);
        }
        mse_loss(&net.out.forward(&net.on.forward(&x).silu()), noise, Reduction::Mean)
    })
}

const NODES: usize = 10_000;
const EDGES: usize = 100_000;

/// The nodes' features and labels, and the edges' sources, targets and weights.
fn graph() -> [Tensor; 5] {
    [
        floats("x", &[NODES, 64], 1.0),
        indices("y", &[NODES], 8),
        indices("src", &[EDGES], NODES as u32),
        indices("dst", &[EDGES], NODES as u32),
        floats("w", &[EDGES, 1], 0.3),
    ]
}

/// Three rounds of messages.
impl GraphNetwork {
    fn start() -> State<GraphNetwork> {
        initial(GraphNetwork { own: mlp(&[64; 4]), msg: mlp(&[64; 4]), out: Linear::new(64, 8) })
    }

    fn loss(&self, [features, labels, sources, targets, weights]: &[Tensor; 5]) -> Tensor {
        let mut x = features.clone();
        for (own, message) in self.own.iter().zip(&self.msg) {
            let messages = message.forward(&x).index_select(0, sources) * weights;
            x = (own.forward(&x) + x.zeros_like().index_add(0, targets, &messages)).relu();
        }
        cross_entropy(&self.out.forward(&x), labels)
    }
}

fn gnn() -> Workload {
    training(GraphNetwork::start(), vec![graph()], GraphNetwork::loss)
}

/// Each step gets a graph of new sizes from the host, with half to all of the nodes and of the edges.
fn gnn_var() -> Workload {
    let [features, labels, sources, targets, weights] = graph();
    let [features, weights] = [features, weights].map(|it| it.to_vec::<f32>().expect("it is on the host"));
    let [labels, sources, targets] =
        [labels, sources, targets].map(|it| it.to_vec::<i64>().expect("it is on the host"));
    let sizes =
        (0..1000).map(|step| (NODES - step * 1931 % (NODES / 2), EDGES - step * 13_513 % (EDGES / 2)));
    training(GraphNetwork::start(), sizes.collect(), move |model, &(nodes, edges)| {
        let ends = |all: &[i64]| {
            Tensor::new(Vec::from_iter(all[..edges].iter().map(|&end| i64::from(end as u32 % nodes as u32))))
        };
        let features = Tensor::from_slice(&features[..64 * nodes], [nodes, 64]);
        let weights = Tensor::from_slice(&weights[..edges], [edges, 1]);
        model.loss(&[features, Tensor::new(&labels[..nodes]), ends(&sources), ends(&targets), weights])
    })
}

/// Its length changes at every step, from 33 to 128.
fn gpt_var() -> Workload {
    let batch = |step: usize| ["x", "y"].map(|name| indices(name, &[8, 128 - step * 37 % 96], 4096));
    training(initial(Gpt::new(4)), (0..96).map(batch).collect(), |model, [ids, labels]| {
        model.loss(ids, labels)
    })
}

/// Matrix factorisation, with a million users and 10,000 items.
fn rec() -> Workload {
    let model = Recommender { user: Embedding::new(1_000_000, 32), item: Embedding::new(10_000, 32) };
    let batch = [indices("u", &[1024], 1_000_000), indices("v", &[1024], 10_000), floats("y", &[1024], 1.0)];
    training(initial(model), vec![batch], |model, [users, items, ratings]| {
        mse_loss(&(model.user.forward(users) * model.item.forward(items)).sum(-1), ratings, Reduction::Mean)
    })
}
