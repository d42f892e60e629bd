//! What a GPU runs in place of attention: its calls against JAX's, and the graphs round them against the definition. Those run with a
//! model of cuDNN, and on a GPU with cuDNN too.

use std::collections::HashMap;
use std::sync::Arc;

use markstep::internals::{
    Function, Graph, Kernel, Op, Settings, Target, call, inline, lower, prune, select_kernels, traced,
};
use markstep::nn::KvCache;
use markstep::prelude::*;
use markstep::vmap;
use prost::Message;
use serde_json::{Value, json};

use super::masks::{distances, ids, operands, ways_to_hide};
use super::{mask, with_gradients};
use crate::helpers::*;

const H100: Target = Target::gpu([9, 0]);

/// The graph that a target makes of `body`, and its inputs.
fn selected(target: &Target, body: impl FnOnce() -> Tensor) -> (Graph, Vec<Tensor>) {
    let unused = Tensor::zeros(1);
    let (function, captured) = traced(&unused, |_| body());
    let inlined = inline(&function.body, &|it| it.name.starts_with("markstep_attention"));
    let selected = inline(&select_kernels(&prune(&inlined).0, target), &|_| false);
    (prune(&selected).0, [vec![unused], captured].concat())
}

fn in_dtype(x: &[Tensor], dtype: DType) -> Vec<Tensor> {
    x.iter().map(|it| it.cast(dtype)).collect()
}

/// The fields of an `HloModuleProto` that describe its custom calls.
mod hlo {
    #[derive(prost::Message)]
    pub struct Module {
        #[prost(message, repeated, tag = 3)]
        pub computations: Vec<Computation>,
    }

    #[derive(prost::Message)]
    pub struct Computation {
        #[prost(message, repeated, tag = 2)]
        pub instructions: Vec<Instruction>,
    }

    #[derive(prost::Message)]
    pub struct Instruction {
        #[prost(message, required, tag = 3)]
        pub shape: Shape,
        #[prost(string, tag = 28)]
        pub target: String,
        #[prost(bytes, tag = 43)]
        pub config: Vec<u8>,
        #[prost(message, repeated, tag = 57)]
        pub operands: Vec<Shape>,
        #[prost(int32, tag = 77)]
        pub api_version: i32,
    }

    #[derive(prost::Message)]
    pub struct Shape {
        #[prost(int32, tag = 2)]
        pub element_type: i32,
        #[prost(int64, repeated, tag = 3)]
        pub dimensions: Vec<i64>,
        #[prost(message, repeated, tag = 4)]
        pub elements: Vec<Shape>,
        #[prost(message, required, tag = 5)]
        pub layout: Layout,
    }

    #[derive(prost::Message)]
    pub struct Layout {
        #[prost(int64, repeated, tag = 1)]
        pub minor_to_major: Vec<i64>,
    }

    /// As XLA prints it.
    pub fn text(shape: &Shape) -> String {
        let names = [(4, "s32"), (6, "u8"), (10, "f16"), (11, "f32"), (16, "bf16")];
        let (_, name) = names.into_iter().find(|it| it.0 == shape.element_type).unwrap();
        let list = |numbers: &[i64]| Vec::from_iter(numbers.iter().map(i64::to_string)).join(",");
        format!("{name}[{}]{{{}}}", list(&shape.dimensions), list(&shape.layout.minor_to_major))
    }
}

/// In the form of `make_cudnn.py`.
fn custom_calls(graph: &Graph) -> Value {
    let module = hlo::Module::decode(&lower(graph, &[])[..]).unwrap();
    let instructions = module.computations.iter().flat_map(|it| &it.instructions);
    let describe = |it: &hlo::Instruction| {
        json!({
            "target": it.target,
            "api_version": if it.api_version == 2 { "API_VERSION_STATUS_RETURNING" } else { "another" },
            "operands": Vec::from_iter(it.operands.iter().map(hlo::text)),
            "results": Vec::from_iter(it.shape.elements.iter().map(hlo::text)),
            "config": serde_json::from_slice::<Value>(&it.config).unwrap(),
        })
    };
    instructions.filter(|it| !it.target.is_empty()).map(describe).collect()
}

/// What `make_cudnn.py` calls by this name.
fn variant(name: &str) -> Graph {
    let dtype = if name == "f16" { DType::F16 } else { DType::BF16 };
    let key_heads = if name == "grouped" { 2 } else { 4 };
    let value_width = if name == "wide_values" { 16 } else { 8 };
    // A cache supplies the rest.
    let keys = if name.starts_with("padding") { 16 } else { 24 };
    let shapes = [[2, 4, 16, 8], [2, key_heads, keys, 8], [2, key_heads, keys, value_width], [1, 4, 16, 24]];
    let mut x = Vec::from(shapes.map(|shape| wave(0.0, &shape)));
    x.truncate(if name == "bias" { 4 } else { 3 });
    if name == "stored" {
        x = in_dtype(&x, dtype);
    }
    let causal = Attention::new().causal(true);
    let attention = match name {
        "plain" | "padding" | "bias" => Attention::new(),
        "window" | "padding_window" => causal.window(5),
        "key_mask" => Attention::new().key_mask(&mask(2, 24).ne(0)),
        "causal_mask" => causal.mask(&mask(16, 24).ne(0)),
        _ => causal,
    };
    let attend = |x: &[Tensor]| match &in_dtype(x, dtype)[..] {
        [query, key, value, bias] => attention.clone().mask(bias).attend(query, key, value),
        x if keys < 24 => KvCache::new(24).attend(&attention, &x[0], &x[1], &x[2]),
        x => attention.attend(&x[0], &x[1], &x[2]),
    };
    selected(&H100, || {
        if name == "inference" { attend(&x) } else { with_gradients(&x, |x| attend(x).cast(DType::F32)) }
    })
    .0
}

#[test]
fn each_call_of_cudnn_is_field_for_field_what_jax_makes() {
    let stored: Value = serde_json::from_str(include_str!("../../../data/cudnn.json")).unwrap();
    on_interpreter(|| {
        for (name, expected) in stored.as_object().unwrap().iter().filter(|(name, _)| *name != "jax") {
            assert_eq!(&custom_calls(&variant(name)), expected, "{name}");
        }
    });
}

/// What cuDNN computes, with its faults: a weight of 0 hides no NaN, and what lies past a length or sees nothing is garbage.
fn model(kernel: &Kernel, operands: &[Tensor]) -> Vec<Tensor> {
    let Settings::Config(config) = &kernel.settings else { panic!("{} is not cuDNN's", kernel.name) };
    let config = &serde_json::from_str::<Value>(config).unwrap()["cudnn_fmha_backend_config"];
    let is_backward = kernel.name.ends_with("Backward");
    let mask_type = config["mask_type"].as_str().unwrap();
    let mut operands = operands.iter().map(|it| it.cast(DType::F32));
    let mut next = || operands.next().unwrap();
    let logical = |x: Tensor| if kernel.layouts[0].is_increasing() { x } else { x.transpose(1, 2) };

    let [query, key, value] = [(); 3].map(|()| logical(next()));
    let given = is_backward.then(|| (next().unsqueeze(3), logical(next())));
    let bias = kernel.name.contains("Bias").then(&mut next);
    let attended = is_backward.then(|| logical(next()));
    let lengths = mask_type.contains("PADDING").then(|| [(); 2].map(|()| next().reshape([-1, 1, 1, 1])));

    let queries = Tensor::arange(query.size(2)).unsqueeze(1);
    let keys = Tensor::arange(key.size(2));
    let mut is_visible = (&queries - &keys).ge(if mask_type.contains("CAUSAL") { 0 } else { -1000 });
    if let Some(window) = config["sliding_window_length"].as_i64().filter(|&it| it > 0) {
        is_visible &= (&queries - &keys).lt(window);
    }
    let mut is_real = keys.unsqueeze(1).ge(0);
    if let Some([query_count, key_count]) = &lengths {
        is_visible = is_visible & queries.lt(query_count) & keys.lt(key_count);
        is_real = keys.unsqueeze(1).lt(key_count);
    }
    let group = query.size(1) / key.size(1);
    let [key, value] = [key, value].map(|x| x.repeat_interleave(group, 1));
    let scale = config["fmha_scale"].as_f64().unwrap();
    let scores = query.matmul(&key.t()) * scale + bias.clone().unwrap_or(Tensor::zeros(()));
    let scores = is_visible.if_else(scores, f32::NEG_INFINITY);
    let results = match given.zip(attended) {
        None => vec![scores.softmax(-1).matmul(&value), scores.logsumexp(-1)],
        Some(((log_sums, gradient), attended)) => {
            let weights = (scores - log_sums).exp();
            let of_scores = &weights * (gradient.matmul(&value.t()) - (&gradient * attended).sum(Keep(-1)));
            let for_keys =
                |x: Tensor| is_real.if_else(x.unflatten(1, [x.size(1) / group, group]).sum(2), f32::NAN);
            let mut results = vec![
                of_scores.matmul(&key) * scale,
                for_keys(of_scores.t().matmul(&query) * scale),
                for_keys(weights.t().matmul(&gradient)),
            ];
            let summed = |bias: Tensor| {
                (0..2).filter(|&axis| bias.size(axis) == 1).fold(of_scores, |x, axis| x.sum(Keep(axis)))
            };
            results.extend(bias.map(summed));
            results
        }
    };
    let workspace = Tensor::zeros(0);
    results.iter().chain([&workspace]).zip(&kernel.results).map(|(x, ty)| x.cast(ty.dtype)).collect()
}

/// Runs what an H100 would, op by op, with the model in place of cuDNN. Also gives how often that was called.
fn as_on_a_gpu(body: impl FnOnce() -> Tensor) -> (Tensor, usize) {
    let (graph, inputs) = selected(&H100, body);
    let mut values = HashMap::<_, Vec<Tensor>>::new();
    let mut calls = 0;
    for (id, node) in graph.iter() {
        let x = Vec::from_iter(node.operands.iter().map(|id| values[id][0].clone()));
        let value = match &node.op {
            Op::Input(number, _) => vec![inputs[*number].clone()],
            Op::Result(number, _) => vec![values[&node.operands[0]][*number].clone()],
            Op::Kernel(kernel) => {
                calls += 1;
                model(kernel, &x)
            }
            op => vec![call(&function_of(op, &graph, &node.operands), &Vec::from_iter(&x))],
        };
        values.insert(id, value);
    }
    (values[&graph.outputs[0]][0].clone(), calls)
}

fn function_of(op: &Op, graph: &Graph, operands: &[markstep::internals::Id]) -> Arc<Function> {
    let mut body = Graph::default();
    let inputs = Vec::from_iter(operands.iter().map(|&id| body.push_input(graph[id].ty.clone())));
    body.outputs = vec![body.push(op.clone(), &inputs)];
    Function::new("op", body, None).unwrap()
}

#[track_caller]
fn assert_as_defined(calls: usize, body: impl Fn() -> Tensor) {
    let (actual, actual_calls) = as_on_a_gpu(&body);
    assert_eq!(actual_calls, calls);
    let expected = values(&body());
    assert_close(&actual, &expected, 0.01);
    if is_on_a_gpu() {
        on_xla(|_| assert_close(&body(), &expected, 0.01));
    }
}

/// The gradients and the result, in `f16`.
fn trained(x: &[Tensor], attend: impl FnOnce(&[Tensor]) -> Tensor) -> Tensor {
    with_gradients(x, |x| attend(&in_dtype(x, DType::F16)).cast(DType::F32))
}

/// With NaN from this position on.
fn spoilt(x: &Tensor, from: usize) -> Tensor {
    Tensor::arange(x.size(-2)).unsqueeze(1).lt(from).if_else(x, f32::NAN)
}

#[test]
fn every_mask_gives_through_cudnn_what_the_body_gives() {
    on_interpreter(|| {
        let x = operands(34, 8);
        let others = [Attention::new(), Attention::new().causal(true), Attention::new().scale(0.3)];
        for attention in sampled(3, ways_to_hide(34).into_iter().map(|way| way.0).chain(others)) {
            assert_as_defined(2, || trained(&x, |x| attention.attend(&x[0], &x[1], &x[2])));
        }
    });
}

#[test]
fn a_bias_shared_keys_and_a_batch_get_their_gradients_through_cudnn() {
    on_interpreter(|| {
        let attend = |x: &[Tensor]| Attention::new().causal(true).mask(&x[3]).attend(&x[0], &x[1], &x[2]);
        for shape in sampled(3, [&[4, 6, 6][..], &[2, 1, 1, 6], &[6, 6]]) {
            let mut x = [operands(6, 8), vec![wave(3.0, shape)]].concat();
            assert_as_defined(2, || trained(&x, attend));
            x[1] = x[1].i(..1);
            x[2] = x[2].i(..1);
            assert_as_defined(2, || trained(&x, attend));
            x[0] = Tensor::stack([&x[0], &x[0].cos()], 0);
            assert_as_defined(2, || {
                trained(&x, |x| vmap(&x[0], |query| attend(&[std::slice::from_ref(query), &x[1..]].concat())))
            });
        }
    });
}

#[test]
fn what_is_hidden_from_cudnn_reaches_nothing() {
    on_interpreter(|| {
        let x = Vec::from_iter(operands(38, 8).iter().map(|x| spoilt(x, 30)));
        let is_real = Tensor::arange(38).lt(30);
        let first_row = ids(38).i(..1);
        let masks = [
            Attention::new().documents(&first_row),
            Attention::new().causal(true).documents(&first_row),
            Attention::new().mask(&(is_real.unsqueeze(1) & &is_real)),
            Attention::new().causal(true).window(3),
        ];
        for attention in masks {
            assert_as_defined(2, || trained(&x, |x| attention.attend(&x[0], &x[1], &x[2])));
        }
        // Causality alone guards the results and the gradients of the queries.
        let query = wave(0.0, x[0].shape());
        assert_as_defined(2, || {
            let [key, value] = [1, 2].map(|i| x[i].cast(DType::F16));
            trained(std::slice::from_ref(&query), |query| {
                Attention::new().causal(true).attend(&query[0], &key, &value)
            })
        });
    });
}

#[test]
fn a_cache_takes_a_prompt_through_cudnn_and_a_token_without_it() {
    on_interpreter(|| {
        let x = operands(14, 8);
        let is_kept = mask(2, 13).ne(0);
        let causal = Attention::new().causal(true);
        let bias = distances(16).i(..1).cast(DType::F16) * 0.1;
        for attention in [Attention::new(), causal.clone(), causal.clone().window(3), causal.mask(&bias)] {
            let generate = |x: &[Tensor]| {
                let mut cache = KvCache::new(16);
                let mut attend = |attention: &Attention, x: &[Tensor], start: usize, len: usize| {
                    let [query, key, value] = [0, 1, 2].map(|i| x[i].narrow(2, start, len));
                    cache.attend(attention, &query, &key, &value)
                };
                let prompt = [attend(&attention, x, 0, 6), attend(&attention, x, 6, 6)];
                let token = attend(&attention.clone().key_mask(&is_kept), x, 12, 1);
                Tensor::cat([&prompt[0], &prompt[1], &token], 2)
            };
            assert_as_defined(2, || {
                trained(&x, |x| KvCache::new(16).attend(&attention, &x[0], &x[1], &x[2]))
            });
            assert_as_defined(2, || generate(&in_dtype(&x, DType::F16)));
        }
    });
}

#[test]
fn a_token_never_multiplies_what_a_cache_has_forgotten() {
    on_interpreter(|| {
        let x = in_dtype(&operands(4, 8), DType::BF16);
        let mut cache = KvCache::new(8);
        _ = cache.attend(&Attention::new(), &x[0], &spoilt(&x[1], 1), &spoilt(&x[2], 1));
        cache.truncate(1);
        let token = || {
            let [query, key, value] = [0, 1, 2].map(|i| x[i].narrow(2, 3, 1));
            cache.clone().attend(&Attention::new().causal(true), &query, &key, &value)
        };
        assert!(values(&token()).iter().all(|it| it.is_finite()));
        assert_as_defined(0, token);
        let program = selected(&H100, token).0.to_string();
        assert!(!program.contains("= dot") && !program.contains("= call"), "{program}");
    });
}

#[test]
fn a_token_sums_a_long_cache_in_runs() {
    on_interpreter(|| {
        let query = wave(0.0, &[1, 2, 1, 4]);
        let key = spoilt(&wave(1.0, &[1, 1, 2100, 4]), 2090);
        let value = spoilt(&(wave(2.0, &[1, 1, 2100, 65]) * 100.0), 2090);
        let attention = Attention::new().key_mask(&Tensor::arange(2100).lt(2090).unsqueeze(0));
        assert_as_defined(0, || attention.attend(&query, &key, &value));
        assert!(
            selected(&H100, || attention.attend(&query, &key, &value)).0.to_string().contains("3, 1024, 65]")
        );
    });
}

#[test]
fn what_cudnn_declines_is_as_defined_with_rounded_weights() {
    on_interpreter(|| {
        let x = operands(9, 4);
        assert_as_defined(0, || trained(&x, |x| Attention::new().window(3).attend(&x[0], &x[1], &x[2])));
    });
}

#[test]
fn cudnn_is_not_asked_for_what_it_cannot_do() {
    on_interpreter(|| {
        let calls = |target: &Target, attention: Attention, [len, width]: [usize; 2], dtype: DType| {
            let x = Tensor::zeros([1, 2, len, width]).cast(dtype);
            selected(target, || attention.attend(&x, &x, &x)).0.to_string().contains("__cudnn")
        };
        let plain = Attention::new;
        let packed = |len: usize| plain().documents(&Tensor::arange(len).unsqueeze(0));
        let ampere = Target::gpu([8, 0]);
        assert!(
            calls(&H100, plain(), [33, 256], DType::BF16)
                && calls(&ampere, packed(32), [32, 128], DType::F16)
        );
        assert!(!calls(&ampere, plain(), [32, 256], DType::BF16));
        assert!(!calls(&Target::gpu([7, 5]), plain(), [32, 64], DType::F16));
        assert!(!calls(&H100, plain(), [32, 64], DType::F32));
        assert!(!calls(&H100, plain(), [32, 12], DType::BF16));
        assert!(!calls(&H100, plain().dropout(0.1), [32, 64], DType::BF16));
        assert!(!calls(&H100, packed(33), [33, 64], DType::BF16));
        assert!(!calls(&H100, packed(1 << 15), [1 << 15, 8], DType::BF16));
    });
}
