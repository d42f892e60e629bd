//! Each rewrite rule fires on its case in `tests/data/rules.ir`, and holds there on the interpreter.

use std::sync::atomic::{AtomicUsize, Ordering};

use markstep::internals::rules::{Class, Nested, Pattern, Rule, Term, Terms};
use markstep::internals::*;
use markstep::nn::BatchNorm;
use markstep::{ConvOptions, DType, PoolOptions, RewriteLevel, Tensor};

use crate::helpers::*;
use crate::support::generate::{Generator, Program, Values};
use crate::support::properties::{Match, agree, assert_rules_hold};

fn case(rule: &str) -> &'static str {
    let mut cases =
        include_str!("../../data/rules.ir").split("\n== ").filter_map(|case| case.split_once('\n'));
    cases.find(|(name, _)| *name == rule).unwrap_or_else(|| panic!("{rule} has no case")).1
}

/// `text` with values for its inputs and its scalar.
fn program(text: &str, values: Values, seed: u8) -> Program {
    let (graph, bytes): (Graph, _) = (text.parse().unwrap(), [seed; 8]);
    let mut generator = Generator::new(&bytes, values);
    graph.inputs().iter().for_each(|&input| _ = generator.input(graph[input].ty.clone(), false));
    let scalars = vec![f32::from(seed % 4).to_bits().into()];
    Program { inputs: generator.program.inputs, scalars, graph }
}

fn assert_holds(rule: &Rule, text: &str) {
    let (values, matching) = if rule.level == RewriteLevel::Exact {
        (Values::Any, Match::Bits)
    } else {
        (Values::Finite, Match::Value)
    };
    // Every case has axes of size 3, and is as valid with those empty.
    for text in [text.to_owned(), text.replace("3]", "0]").replace("3,", "0,")] {
        (0..50).for_each(|seed| assert_rules_hold(&program(&text, values, seed), &[rule], matching));
    }
}

#[test]
fn each_rule_fires_and_holds() {
    for rule in rules::all() {
        let (_, report) = rewrite_with(&case(rule.name).parse().unwrap(), &[rule], &Target::CPU);
        assert!(!report.fired.is_empty(), "{} does not fire", rule.name);
        assert_holds(rule, case(rule.name));
    }
}

#[test]
fn a_sum_becomes_a_dot_only_where_sums_are_slow() {
    let fires = |target| {
        let (_, report) = rewrite(&case("sum_as_dot").parse().unwrap(), RewriteLevel::Default, target);
        report.fired.iter().any(|&(name, _)| name == "sum_as_dot")
    };
    assert_eq!([&Target::CPU, &Target::ACCELERATOR].map(fires), [true, false]);
}

#[test]
fn a_planted_wrong_rule_is_caught() {
    /// False for `x = -0`.
    fn add_zero(terms: &mut Terms, term: &Term, _: &Type) -> Option<Class> {
        (term.op == Op::Binary(Binary::Add) && terms.constant_in(term.operands[0])?.as_f64() == 0.0)
            .then(|| term.operands[1])
    }
    let rule = Rule { name: "add_zero", level: RewriteLevel::Exact, pattern: Pattern::Single(add_zero) };
    assert!(
        panic_message(|| assert_holds(&rule, &case("neutral_operand").replace("-0.0", "0.0")))
            .contains("differ")
    );
}

/// The predicted speed-up of the step that computes what `record` returns.
fn predicted_gain<T>(record: impl FnOnce() -> T) -> f64 {
    let _outputs = record();
    let (_, report) = rewrite(&pending_step().graph, RewriteLevel::Default, &Target::CPU);
    report.cost_before_ns as f64 / report.cost_after_ns as f64
}

#[test]
fn rules_compose_into_large_wins() {
    let zeros = |shape: &[usize]| Tensor::zeros(shape);
    let last_token = || {
        (zeros(&[128, 256]).linear(&zeros(&[256, 256]), None).gelu().layer_norm(256, 1e-5))
            .matmul(&zeros(&[256, 9000]))
            .i(-1)
    };
    assert!(predicted_gain(last_token) > 3.0);
    assert!(
        predicted_gain(|| zeros(&[16, 128, 512]).linear(&zeros(&[512, 512]), Some(&zeros(&[512]))).mean(1))
            > 3.0
    );
    assert!(predicted_gain(|| Tensor::full(512, 1i64).one_hot(8192).matmul(&zeros(&[8192, 256]))) > 50.0);
}

#[test]
fn a_value_that_two_gradients_share_is_given_up() {
    let low_rank_gradients = || {
        let (x, w) = (Tensor::zeros([256, 768]), Tensor::zeros([768, 768]));
        let mut factors = (Tensor::zeros([768, 8]), Tensor::zeros([8, 768]));
        markstep::value_and_grad(&mut factors, |(a, b)| x.matmul(&(w + a.matmul(b) * 2.0)).tanh().sum(..))
    };
    assert!(predicted_gain(low_rank_gradients) > 1.7);
}

/// A layer on the two ends of each edge, with the gradients of its weights and of the nodes.
fn edge_layer(nodes: Tensor, [sources, targets]: [Tensor; 2]) -> Vec<Tensor> {
    let mut both = (nodes, wave(1.0, &[64, 128]));
    let (loss, grads) = markstep::value_and_grad(&mut both, |(nodes, weights)| {
        let ends = Tensor::cat([nodes.index_select(0, &sources), nodes.index_select(0, &targets)], 1);
        ends.linear(weights, None).tanh().sum(..)
    });
    [loss].into_iter().chain(grads.iter().map(|(_, gradient)| gradient.clone())).collect()
}

/// None is at node 0.
fn edges() -> [Tensor; 2] {
    [7, 11].map(|step| Tensor::new(Vec::from_iter((0..2000i64).map(|edge| 1 + edge * step % 99))))
}

#[test]
fn a_layer_on_edges_multiplies_only_nodes() {
    let _outputs = edge_layer(wave(0.0, &[100, 64]), edges());
    for target in [Target::CPU, Target::CPU.with_avx512()] {
        let (rewritten, _) = rewrite(&pending_step().graph, RewriteLevel::Default, &target);
        for (_, dot) in rewritten.iter().filter(|(_, node)| matches!(node.op, Op::Dot(_))) {
            assert!(rewritten.types_of(&dot.operands).iter().all(|ty| ty.shape[0] < 2000), "{rewritten}");
        }
    }
}

#[test]
fn a_node_on_no_edge_does_not_reach_the_gradients() {
    let results = |level| {
        let results = |_: &_| {
            let nodes = Tensor::cat([Tensor::full([1, 64], f32::NAN), wave(0.0, &[99, 64])], 0);
            Vec::from_iter(edge_layer(nodes, edges()).iter().flat_map(values))
        };
        on_xla_with(|config| config.rewrite = level, results)
    };
    let [plain, rewritten] = [RewriteLevel::Off, RewriteLevel::Default].map(results);
    assert!(plain.iter().all(|it| it.is_finite()));
    on_interpreter(|| assert_close(&Tensor::new(rewritten), &plain, 1e-3));
}

#[test]
fn an_infinite_weight_does_not_reach_a_node_on_no_edge() {
    let received = || {
        let weights = Tensor::cat([Tensor::full([1, 64], f32::INFINITY), wave(1.0, &[63, 64])], 0);
        let [_, targets] = edges();
        wave(0.0, &[100, 64]).index_add(0, &targets, &wave(2.0, &[2000, 64]).matmul(&weights))
    };
    assert!(predicted_gain(received) > 2.0);
    on_xla(|_| assert_eq!(values(&received())[..64], values(&wave(0.0, &[100, 64]))[..64]));
}

#[test]
fn each_block_of_a_residual_chain_is_improved() {
    let chain = || {
        let block =
            |x: Tensor, _| x.matmul(&Tensor::zeros([256, 4]).matmul(&Tensor::zeros([4, 256]))).tanh() + x;
        (0..200).fold(Tensor::zeros([64, 256]), block)
    };
    let _output = chain();
    let (rewritten, _) = rewrite(&pending_step().graph, RewriteLevel::Default, &Target::CPU);
    assert!(rewritten.iter().all(|(_, node)| node.ty.shape[..] != [256, 256]));
}

#[test]
fn an_unused_value_never_replaces_a_cheaper_equal_one() {
    let text = "
        %a = input number=0 : f32[3, 2]
        %b = input number=1 : f32[3, 4]
        %t = transpose %a axes=1,0 : f32[2, 3]
        %unused = dot %t %b lhs=1 rhs=0 : f32[2, 4]
        %y = dot %a %b lhs=0 rhs=0 : f32[2, 4]
        return %y";
    let (_, report) = rewrite(&text.parse().unwrap(), RewriteLevel::Default, &Target::CPU);
    assert!(report.cost_after_ns <= report.cost_before_ns, "{report:?}");
}

#[test]
fn a_sum_is_not_removed_for_a_small_gain() {
    let text = "
        %ids = input number=0 : i64[4]
        %rows = input number=1 : f32[4, 2]
        %repeated = broadcast %ids axes=0 : i64[4, 3]
        %classes = iota axis=1 : i64[4, 3]
        %is_hot = eq %repeated %classes : bool[4, 3]
        %hot = convert %is_hot : f32[4, 3]
        %y = dot %hot %rows lhs=0 rhs=0 : f32[3, 2]
        return %y";
    let (_, report) = rewrite(&text.parse().unwrap(), RewriteLevel::Default, &Target::CPU);
    assert!(!report.fired.is_empty());
    assert_eq!(report.cost_after_ns, report.cost_before_ns);
}

#[test]
fn many_equal_values_take_linear_work() {
    static MATCHES: AtomicUsize = AtomicUsize::new(0);
    fn count(_: &mut Terms, _: Nested) -> Option<Class> {
        MATCHES.fetch_add(1, Ordering::Relaxed);
        None
    }
    const COUNTER: Rule = Rule { name: "count", level: RewriteLevel::Exact, pattern: Pattern::Nested(count) };
    // The rows of a broadcast are all equal, as in the gradient of a sum over stacked values.
    let matches = |rows: usize| {
        let mut graph = Graph::default();
        let x = graph.push_input(Type::new(DType::F32, &[2]));
        let copies = graph.push(Op::Broadcast { axes: [1].into(), shape: [rows, 2][..].into() }, &[x]);
        for start in 0..rows {
            let row = graph.push(Op::Slice { axis: 0, start, len: 1, stride: 1 }, &[copies]);
            let y = graph.push_input(Type::new(DType::F32, &[1, 2]));
            let product = graph.push(Op::Binary(Binary::Mul), &[row, y]);
            graph.outputs.push(product);
        }
        rewrite_with(&graph, &rules::all().chain([&COUNTER]).collect::<Vec<_>>(), &Target::CPU);
        MATCHES.swap(0, Ordering::Relaxed)
    };
    let (few, many) = (matches(200), matches(800));
    assert!(many < 5 * few, "{few} matches grew to {many}");
}

/// Uploaded, so that no rule sees a constant.
fn filled(shape: &[usize], value: f32, dtype: DType) -> Tensor {
    Tensor::from_slice(&vec![value; shape.iter().product()], shape).cast(dtype)
}

#[test]
fn a_half_precision_dot_keeps_its_wide_accumulator() {
    // Adding 1 to `large` changes nothing in its own dtype.
    for (dtype, large) in [(DType::BF16, 256.0), (DType::F16, 2048.0)] {
        on_xla(|_| {
            let rows = Tensor::cat([filled(&[1, 64], large, dtype), filled(&[30, 64], 1.0, dtype)], 0);
            let weights = filled(&[512, 1], 1.0, dtype).expand([512, 31]);
            assert_eq!(values(&weights.matmul(&rows))[0], f64::from(large) + 30.0);
        });
    }
}

#[test]
fn half_precision_counts_by_one_hot_do_not_stall() {
    let text = "
        %ids = input number=0 : i64[4096]
        %rows = input number=1 : bf16[4096, 8]
        %repeated = broadcast %ids axes=0 : i64[4096, 64]
        %classes = iota axis=1 : i64[4096, 64]
        %is_hot = eq %repeated %classes : bool[4096, 64]
        %hot = convert %is_hot : bf16[4096, 64]
        %counts = dot %hot %rows lhs=0 rhs=0 : bf16[64, 8]
        return %counts";
    for text in [text.to_owned(), text.replace("bf16", "f16")] {
        let graph: Graph = text.parse().unwrap();
        let ones =
            |ty: &Type| Literal::from_bits(ty.clone(), std::iter::repeat(encode(ty.dtype, Number::Int(1))));
        let inputs: Vec<_> = graph.inputs().iter().map(|&input| ones(&graph[input].ty).unwrap()).collect();
        let counts = on_xla(|runtime| run(runtime, &graph, &inputs, &[]).unwrap());
        assert_eq!(counts[0].numbers().nth(8).unwrap().as_f64(), 4096.0);
    }
}

#[test]
fn a_scale_that_keeps_an_f16_sum_in_range_stays_inside_it() {
    let filled = |shape: &[usize], value| filled(shape, value, DType::F16);
    on_interpreter(|| {
        let scores = filled(&[256, 4], 8.0).matmul(&filled(&[4, 256], 8.0)) * (1.0 / 256.0);
        assert_eq!(values(&scores.matmul(&filled(&[256, 4], 2.0)))[0], 512.0);
    });
}

#[test]
fn an_f16_product_is_finite_where_the_written_one_is() {
    let filled = |shape: &[usize], value| filled(shape, value, DType::F16);
    on_interpreter(|| {
        let small = filled(&[256, 256], 1.0 / 1024.0);
        let regrouped = small.matmul(&filled(&[256, 256], 32.0)).matmul(&filled(&[256, 1], 16.0));
        assert_eq!(values(&regrouped)[0], 32_768.0);

        let factored =
            small.matmul(&filled(&[256, 256], 32_768.0)) + small.matmul(&filled(&[256, 256], 49_152.0));
        assert_eq!(values(&factored)[0], 20_480.0);

        let change = filled(&[512, 1], 16.0).matmul(&filled(&[1, 512], 16.0));
        let distributed = filled(&[1, 512], 1.0).matmul(&(change - filled(&[512, 512], 255.0)));
        assert_eq!(values(&distributed)[0], 512.0);
    });
}

/// The gradients of a small network with a strided depthwise convolution, and upsampling.
fn convolutional_gradients() -> Vec<Tensor> {
    let mut weights = [wave(1.0, &[4, 3, 1, 1]), wave(2.0, &[4, 1, 3, 3]), wave(3.0, &[2, 4, 3, 3])];
    let (_, grads) = markstep::value_and_grad(&mut weights, |[widen, depthwise, narrow]| {
        let x = BatchNorm::new(4)
            .forward(&wave(0.0, &[2, 3, 21, 20]).conv(widen, None, &ConvOptions::new()))
            .relu();
        let x = x
            .conv(depthwise, None, &ConvOptions::new().groups(4).stride(2).padding(1))
            .max_pool2d(&PoolOptions::new(2));
        let x = x.repeat_interleave(2, 2).index_select(3, &Tensor::new([0i64, 0, 3, 1, 4])).tanh();
        x.conv(narrow, None, &ConvOptions::new()).square().mean(..)
    });
    grads.iter().map(|(_, gradient)| gradient.reshape(-1)).collect()
}

#[test]
fn canonicalize_keep_gradients_and_stay_on_their_target() {
    let gradients = |level| {
        on_xla_with(|config| config.rewrite = level, |_| values(&Tensor::cat(convolutional_gradients(), 0)))
    };
    on_interpreter(|| {
        assert_close(&Tensor::new(gradients(RewriteLevel::Default)), &gradients(RewriteLevel::Off), 1e-4)
    });

    let _gradients = convolutional_gradients();
    let step = pending_step().graph;
    let count = |target, wanted: fn(&Node) -> bool| {
        let graph = canonicalize(&step, RewriteLevel::Default, target);
        graph.needed().iter().filter(|&(id, &is_needed)| is_needed && wanted(&graph[id])).count()
    };
    let is_grouped = |node: &Node| matches!(&node.op, Op::Conv(conv) if conv.groups > 1);
    assert_eq!([count(&Target::CPU, is_grouped), count(&Target::ACCELERATOR, is_grouped)], [0, 3]);
    let is_channels_first = |node: &Node| node.op.is_elementwise() && node.ty.shape[..] == [2, 4, 21, 20];
    assert_eq!(
        [count(&Target::CPU, is_channels_first), count(&Target::ACCELERATOR, is_channels_first)],
        [0, 0]
    );
}

/// Checks the canonical form of a grouped convolution under every odd window, with this many outputs for each group. Gives the share of
/// them that are no convolutions afterwards.
fn share_of_odd_windows_replaced(outputs: usize, target: &Target) -> f64 {
    let mut tried = 0;
    let mut replaced = 0;
    for mut code in 0..2 * 3usize.pow(7) {
        let mut choose = |choices: &[i64]| {
            let choice = choices[code % choices.len()];
            code /= choices.len();
            choice
        };
        let [low, high] = [(); 2].map(|()| choose(&[-3, 0, 4]));
        let [stride, input_dilation, kernel_dilation, size, taps] =
            [(); 5].map(|()| choose(&[1, 2, 5]) as usize);
        // Several inputs to a group, with a batch of one, is the shape of a kernel's gradient.
        let inputs = choose(&[1, 3]) as usize;
        let mut generator = Generator::new(&[1, 2], Values::Finite);
        let operands = [[1, size, 2 * inputs], [taps, inputs, 2 * outputs]]
            .map(|shape| generator.input(Type::new(DType::F32, &shape), true).unwrap());
        let windows = vec![Window { stride, low, high, input_dilation, kernel_dilation }];
        if generator
            .push(Op::Conv(Conv { windows, groups: 2, numerics: Default::default() }), &operands)
            .is_some()
        {
            let program = generator.finish();
            let graph = prune(&canonicalize(&program.graph, RewriteLevel::Default, target)).0;
            let [a, b] = [&graph, &program.graph].map(|graph| program.interpret(graph));
            assert!(agree(&a[0], &b[0], Match::Value), "{}", program.graph);
            tried += 1;
            replaced += u32::from(graph.iter().all(|(_, node)| !matches!(node.op, Op::Conv(_))));
        }
    }
    assert!(tried > 1_000);
    f64::from(replaced) / f64::from(tried)
}

#[test]
fn depthwise_forms_hold_for_odd_windows() {
    assert_eq!(share_of_odd_windows_replaced(1, &Target::CPU), 1.0);
}

#[test]
fn grouped_products_hold_for_odd_windows() {
    // Most of them slide.
    assert!(share_of_odd_windows_replaced(3, &Target::gpu([9, 0])) > 0.05);
}
