//! The CPU kernels against the interpreter, at sizes that take every path: tiles, threads and views.
//!
//! The values are small whole numbers, so every order of summing gives the same bits.

use markstep::internals::{self, Graph, Literal};
use markstep::prelude::*;
use markstep::{BackendKind, RewriteLevel, Runtime};
use proptest::prelude::*;

use crate::helpers::*;
use crate::support::properties::runtime;

fn whole(seed: usize, shape: &[usize]) -> Tensor {
    let elements: Vec<f32> =
        (0..shape.iter().product()).map(|i: usize| ((i * i + seed * i) % 1009 % 5) as f32 - 2.0).collect();
    Tensor::from_slice(&elements, shape)
}

/// `reference` computes without the kernels.
#[track_caller]
fn assert_agree(reference: &Runtime, compute: impl Fn() -> Vec<Tensor>) {
    assert_agree_at(RewriteLevel::Default, reference, compute);
}

#[track_caller]
fn assert_agree_at(level: RewriteLevel, reference: &Runtime, compute: impl Fn() -> Vec<Tensor>) {
    let read = || {
        let results = compute();
        mark_step().unwrap();
        results.iter().map(values).collect::<Vec<_>>()
    };
    let expected = reference.enter(read);
    let actual = on_xla_with(|config| config.rewrite = level, |_| read());
    for (index, (expected, actual)) in expected.iter().zip(&actual).enumerate() {
        let wrong = expected.iter().zip(actual).position(|(a, b)| a != b && !(a.is_nan() && b.is_nan()));
        assert_eq!(wrong, None, "result {index} differs");
    }
}

fn interpreter() -> Runtime {
    runtime(BackendKind::Interpreter, |_| {})
}

/// For sizes at which the interpreter would take minutes.
fn plain_xla() -> Runtime {
    runtime(BackendKind::Pjrt, |config| config.kernels = false)
}

fn with_gradients(inputs: &[Tensor], f: impl FnOnce(&[Tensor]) -> Tensor) -> Vec<Tensor> {
    let (result, pull) = markstep::vjp(inputs, f);
    [pull(&whole(7, result.shape())), vec![result]].concat()
}

/// A tensor of `shape` that is a view of another, stored in the order that `how` picks.
fn viewed(stored: &Tensor, shape: [usize; 3], how: usize) -> Tensor {
    let [a, b, c] = shape;
    let dense = stored.narrow(0, 0, a * b * c);
    match how {
        0 => dense.reshape(shape),
        1 => dense.reshape([c, a, b]).permute([1, 2, 0]),
        2 => dense.reshape([b, a, c]).transpose(0, 1).flip([1, 2]),
        3 => dense.reshape([c, b * a]).t().reshape(shape),
        _ => stored.reshape([a, b, 2 * c]).chunk(2, -1).remove(1),
    }
}

#[test]
fn products_read_through_any_view() {
    let size = || prop_oneof![1usize..4, 15usize..40];
    for_cases(
        effort(8, 24),
        ([1usize..4, 1..4].prop_map(|[a, b]| a * b), [size(), size(), size()], [0usize..5, 0..5, 0..3]),
        |(batch, [m, n, k], [left, right, form])| {
            assert_agree(&interpreter(), || {
                with_gradients(&[whole(1, &[2 * batch * m * k]), whole(2, &[2 * batch * k * n])], |x| {
                    let (a, b) = (viewed(&x[0], [batch, m, k], left), viewed(&x[1], [batch, k, n], right));
                    Tensor::einsum(["bmk,bkn->bmn", "bmk,bkn->nbm", "bmk,bkn->nm"][form], [&a, &b])
                })
            });
        },
    );
}

#[test]
fn large_products_are_shared_among_threads() {
    let shapes =
        [[1, 301, 70, 260], [1, 70, 301, 260], [3, 130, 140, 150], [16, 64, 70, 64], [1, 1, 3000, 200]];
    assert_agree(&plain_xla(), || {
        let case = |[batch, m, n, k]: [usize; 4]| {
            with_gradients(&[whole(1, &[batch, m, k]), whole(2, &[batch, k, n])], |x| x[0].matmul(&x[1]))
        };
        shapes.into_iter().flat_map(case).collect()
    });
}

#[test]
fn products_take_several_blocks_and_ragged_panels_either_way_up() {
    let shapes = [[801, 100, 600], [401, 7, 97], [2, 530, 300], [9, 1100, 1000], [70, 65, 4500]];
    assert_agree(&plain_xla(), || {
        let case = |[m, n, k]: [usize; 3]| {
            let operands = [whole(1, &[m, k]), whole(2, &[n, k])];
            let results = [false, true].map(|is_transposed| {
                with_gradients(&operands, |x| {
                    let product = x[0].matmul(&x[1].t());
                    if is_transposed { product.t() } else { product }
                })
            });
            results.concat()
        };
        shapes.into_iter().flat_map(case).collect()
    });
}

#[test]
fn a_small_batch_meets_wide_weights() {
    let shapes = [[8, 37, 90], [19, 250, 301], [64, 1000, 300], [128, 512, 784]];
    assert_agree(&plain_xla(), || {
        let case = |[batch, outputs, inputs]: [usize; 3]| {
            let operands = [whole(1, &[batch, inputs]), whole(2, &[outputs, inputs])];
            with_gradients(&operands, |x| x[0].linear(&x[1], None))
        };
        shapes.into_iter().flat_map(case).collect()
    });
}

#[test]
fn a_choice_from_a_product_keeps_every_normal_value() {
    let column = [0.0, 1.0, -3.5, f32::MIN_POSITIVE, -f32::MIN_POSITIVE, f32::MAX, f32::INFINITY, f32::NAN];
    let chosen = on_xla(|_| {
        let product = Tensor::from_slice(&column, [8, 1]).matmul(&Tensor::from_slice(&[1f32; 64], [1, 64]));
        Tensor::from_slice(&[true, false].repeat(32), 64).if_else(product, 0).to_vec::<f32>().unwrap()
    });
    let expected = column.iter().flat_map(|&value| [value, 0.0].repeat(32));
    assert!(chosen.iter().map(|it| it.to_bits()).eq(expected.map(f32::to_bits)), "{chosen:?}");
}

fn convolution(image: &[usize], kernel: &[usize], options: &ConvOptions) -> Vec<Tensor> {
    with_gradients(&[whole(1, image), whole(2, kernel)], |x| x[0].conv(&x[1], None, options))
}

#[test]
fn convolutions_and_their_gradients_take_any_window() {
    let axes = prop::collection::vec((1usize..4, 0usize..5), 1..4);
    for_cases(
        effort(8, 40),
        (axes, [1usize..4, 1..5, 1..5], [1usize..4, 0..3, 1..3]),
        |(axes, [batch, inputs, outputs], [stride, padding, dilation])| {
            let sizes = axes.iter().map(|(taps, room)| (taps - 1) * dilation + 1 + room);
            let image: Vec<usize> = [batch, inputs].into_iter().chain(sizes).collect();
            let kernel: Vec<usize> =
                [outputs, inputs].into_iter().chain(axes.iter().map(|axis| axis.0)).collect();
            let options = ConvOptions::new().stride(stride).padding(padding).dilation(dilation);
            assert_agree(&interpreter(), || convolution(&image, &kernel, &options));
        },
    );
}

#[test]
fn plain_convolutions_and_their_gradients_take_any_window() {
    let axis = (1usize..4, 0usize..4, [1usize..4, 0..3, 1..4]);
    let case = (prop::collection::vec(axis, 2..4), [1usize..3, 1..3, 1..3], any::<bool>());
    let plain = plain_xla();
    for_cases(1, prop::collection::vec(case, effort(5, 24) as usize), |cases| {
        let compute = || {
            let results = cases.iter().flat_map(|(axes, [batch, inputs, outputs], is_transposed)| {
                let sizes = axes.iter().map(|(taps, room, [.., dilation])| (taps - 1) * dilation + 1 + room);
                let image: Vec<usize> = [*batch, *inputs].into_iter().chain(sizes).collect();
                let channels = if *is_transposed { [*inputs, *outputs] } else { [*outputs, *inputs] };
                let kernel: Vec<usize> = channels.into_iter().chain(axes.iter().map(|axis| axis.0)).collect();
                let [stride, padding, dilation] =
                    [0, 1, 2].map(|at| Vec::from_iter(axes.iter().map(|it| it.2[at])));
                let options = ConvOptions::new().stride(stride).dilation(dilation);
                with_gradients(&[whole(1, &image), whole(2, &kernel)], |x| match is_transposed {
                    true => x[0].conv_transpose(&x[1], None, &options),
                    false => x[0].conv(&x[1], None, &options.padding(padding)),
                })
            });
            let results: Vec<Tensor> = results.collect();
            mark_step().unwrap();
            results.iter().map(values).collect::<Vec<_>>()
        };
        assert!(plain.enter(compute) == on_xla(|_| compute()), "XLA and the kernels differ on {cases:?}");
    });
}

#[test]
fn a_kernel_refuses_strides_that_leave_its_arrays() {
    use internals::{Conv, Dot, Op, Reduction, Window};
    let window = Window { stride: 1, low: 0, high: 0, input_dilation: 1, kernel_dilation: 1 };
    let refuses = |op: Op, shapes: &[&[usize]], described: &[u8], enlarged: usize| {
        let mut graph = Graph::default();
        let ones = |shape: &&[usize]| Literal::from_slice(&vec![1f32; shape.iter().product()], shape);
        let inputs: Vec<Literal> = shapes.iter().map(ones).collect();
        let operands: Vec<_> = inputs.iter().map(|input| graph.push_input(input.ty().clone())).collect();
        let result = graph.push(op, &operands);
        graph.outputs = vec![result];
        let selected = internals::select_kernels(&graph, &internals::Target::CPU.with_kernels());
        let (mut hlo, outputs) = (internals::lower(&selected, &[]), [graph[result].ty.clone()]);
        internals::run_hlo(&hlo, &inputs, &outputs).unwrap();
        // A small number takes one byte of the serialized description.
        let at = hlo.windows(described.len()).position(|bytes| bytes == described).unwrap();
        hlo[at + enlarged] += 1;
        let error = internals::run_hlo(&hlo, &inputs, &outputs).unwrap_err().to_string();
        assert!(error.contains("reach outside its arrays"), "{error}");
    };
    refuses(Op::Dot(Dot::over(1, 0)), &[&[4, 5], &[5, 7]], &[4, 5, 0, 7], 1);
    let conv = Op::Conv(Conv { windows: vec![window], groups: 1, numerics: Default::default() });
    refuses(conv, &[&[1, 9, 2], &[3, 2, 5]], &[1, 9, 1, 1, 2, 18, 2], 6);
    refuses(Op::Reduce(Reduction::Sum, [1].into()), &[&[3, 50, 2]], &[3, 50, 2, 0], 1);
}

#[test]
fn large_convolutions_are_tiled_and_shared_among_threads() {
    let cases = [
        ([3, 40, 19, 19], 33, 3, 1),
        ([2, 3, 70, 70], 24, 7, 2),
        ([2, 130, 5, 5], 200, 3, 1),
        ([2, 150, 21, 21], 160, 1, 2),
    ];
    assert_agree(&plain_xla(), || {
        let case = |(image, outputs, taps, stride): ([usize; 4], _, usize, usize)| {
            convolution(
                &image,
                &[outputs, image[1], taps, taps],
                &ConvOptions::new().stride(stride).padding(taps / 2),
            )
        };
        cases.into_iter().flat_map(case).collect()
    });
}

#[test]
fn convolutions_agree_on_every_vector_unit() {
    // The last window skips more than it meets.
    let cases = [(1, 1, 1), (2, 1, 1), (9, 12, 11)].map(|(stride, padding, dilation)| {
        ConvOptions::new().stride(stride).padding(padding).dilation(dilation)
    });
    let compute = || {
        let results =
            cases.iter().flat_map(|options| convolution(&[2, 20, 13, 11], &[37, 20, 3, 3], options));
        let results = Vec::from_iter(results);
        mark_step().unwrap();
        Vec::from_iter(results.iter().map(values))
    };
    let expected = plain_xla().enter(compute);
    for unit in internals::Unit::ALL {
        let actual = on_xla_with(|config| *config = internals::on_unit(config.clone(), unit), |_| compute());
        assert!(actual == expected, "{unit:?}");
    }
}

#[test]
fn sums_and_maxima_take_any_axes() {
    for shape in [[3, 5, 37], [2, 4500, 31], [131, 1, 2100]] {
        assert_agree(&plain_xla(), || {
            let (x, y) = (whole(1, &shape), whole(2, &shape));
            let mut spoiled = x.to_vec::<f32>().unwrap();
            spoiled[40] = f32::NAN;
            let spoiled = Tensor::from_slice(&spoiled, shape);
            let all_axes: [&[usize]; 6] = [&[0], &[1], &[2], &[0, 1], &[0, 2], &[0, 1, 2]];
            all_axes
                .into_iter()
                .flat_map(|axes| [x.sum(axes), (&x * &y).sum(axes), spoiled.max(axes)])
                .collect()
        });
    }
}

#[test]
fn a_long_sum_stays_accurate() {
    on_xla(|_| {
        let tenths = Tensor::new(vec![0.1f32; 1 << 24]);
        assert_close(&tenths.sum(..), &[0.1 * f64::from(1 << 24)], 1e-5);
        assert_close(&tenths.reshape([1 << 23, 2]).sum(0), &[0.1 * f64::from(1 << 23); 2], 1e-5);
    });
}

/// At the exact level, repeats become programs of their own.
#[track_caller]
fn assert_agree_rolled_or_not(compute: impl Fn() -> Vec<Tensor>) {
    for level in [RewriteLevel::Exact, RewriteLevel::Default] {
        assert_agree_at(level, &interpreter(), &compute);
    }
}

#[test]
fn members_and_days_give_what_single_ops_give() {
    assert_agree_rolled_or_not(|| {
        let (table, x, mut state) = (whole(1, &[400, 8]), whole(2, &[4, 8]), whole(3, &[8]));
        let mut weights: Vec<Tensor> = (0..200).map(|seed| whole(seed, &[8, 8])).collect();
        let kept = weights[17].clone();
        // The second pass reads what the first left, and overwrites all but one of them.
        for _ in 0..2 {
            for weight in &mut weights {
                *weight = (&*weight + x.matmul(weight).relu().max(0).abs()).clamp(-4.0, 4.0);
            }
            mark_step().unwrap();
            for day in 0..400 {
                state = (state.flip(0) + table.i(day) * (day % 3)).clamp(-9.0, 9.0);
            }
            mark_step().unwrap();
        }
        [weights, vec![kept, state]].concat()
    });
}

#[test]
fn repeats_take_empty_and_bool_tensors_or_none_that_vary() {
    assert_agree_rolled_or_not(|| {
        let (x, w) = (whole(1, &[4, 8]), whole(2, &[8, 8]));
        let work =
            |x: &Tensor| (0..4).fold(x.clone(), |x, _| x.matmul(&w).abs().flip(0).square().minimum(&x));
        let mut results: Vec<Tensor> = (0..300).map(|_| work(&x)).collect();
        mark_step().unwrap();
        results.extend((0..300).map(|_| work(&(&x + Tensor::from_slice::<f32>(&[], [0, 8]).sum(0)))));
        mark_step().unwrap();
        for seed in 0..300 {
            let (mask, empty) = (Tensor::new([seed % 3 == 0; 8]), Tensor::from_slice::<f32>(&[], [0, 8]));
            results.extend([work(&mask.if_else(&x, -&x)).gt(&x), empty.matmul(&w)]);
        }
        results
    });
}

/// Records a step of gradient descent through 200 days, and returns its loss.
fn descend(policy: &mut Linear, days: &Tensor) -> Tensor {
    let (loss, grads) = value_and_grad(policy, |policy| {
        let next = |state: Tensor, day: usize| (policy.forward(&state) + days.i(day)).tanh();
        (0..200).fold(days.i(0), next).square().sum(..)
    });
    Sgd::new(0.05).step(policy, grads);
    loss
}

fn policy_and_days() -> (Linear, Tensor) {
    let mut policy = Linear::new(8, 8);
    (policy.weight, policy.bias) = (whole(1, &[8, 8]) * 0.1, Some(whole(2, &[8]) * 0.1));
    let days = whole(3, &[200, 8]);
    mark_step().unwrap();
    (policy, days)
}

#[test]
fn a_loss_that_is_read_before_its_step_ends_changes_no_result() {
    let train = |runtime: &Runtime| {
        let ((mut policy, days), mut seen) = (policy_and_days(), Vec::new());
        let before = runtime.metrics();
        for step in 0..12 {
            let loss = descend(&mut policy, &days);
            mark_step().unwrap();
            seen.push(value(&loss));
            if step % 3 == 0 {
                // This waits for an update that another thread started.
                let read = || policy.weight.to_vec::<f64>().unwrap();
                seen.extend(std::thread::scope(|scope| scope.spawn(read).join()).unwrap());
            }
        }
        let after = runtime.metrics();
        assert_eq!([after.step_misses - before.step_misses, after.step_hits - before.step_hits], [1, 11]);
        seen
    };
    let reference = interpreter();
    let (expected, actual) = (reference.enter(|| train(&reference)), on_xla(train));
    assert_close(&Tensor::new(actual), &expected, 1e-4);
}

#[test]
fn a_process_may_end_while_its_last_step_runs() {
    for _ in 0..effort(1, 3) {
        let (passed, stderr) = outcome(&mut subprocess("backend::kernels::ends_on_mark_step"));
        assert!(passed, "{stderr}");
    }
}

#[test]
#[ignore = "run by a_process_may_end_while_its_last_step_runs"]
fn ends_on_mark_step() {
    on_xla(|_| {
        let (mut policy, days) = policy_and_days();
        let _loss = descend(&mut policy, &days);
        mark_step().unwrap();
        let _power = (0..20).fold(whole(1, &[1000, 1000]), |x, _| x.matmul(&x).tanh());
        mark_step().unwrap();
    });
}

#[test]
fn the_position_of_each_rows_greatest_is_that_of_its_body() {
    for_cases(40, (1usize..40, 1usize..200, 0usize..1000), |(rows, len, seed)| {
        assert_agree(&interpreter(), || {
            let (x, noise) = (whole(seed, &[rows, len]), wave(seed as f64, &[rows, len]));
            let with = |special: f32, share: f64| noise.gt(1.0 - share).if_else(special, &x);
            let rare =
                [with(f32::NAN, 0.001), with(f32::INFINITY, 0.01), with(f32::NEG_INFINITY, 2.0), &x * 0.0f32];
            rare.iter().chain([&x, &noise]).map(|x| x.argmax(-1)).collect()
        });
    });
}

#[test]
fn a_call_is_claimed_only_by_a_target_that_offers_its_kernel() {
    use internals::{Op, Pipeline, Target, step_of, traced};
    let kernels = |target: Target, x: Tensor, body: fn(&Tensor) -> Tensor| {
        let mut pipeline = Pipeline::new(&target, markstep::RewriteLevel::Default);
        let cut = pipeline.on_step(&mut step_of(&traced(&x, body).0.body));
        let (graph, _) = pipeline.on_segment(&cut.segments[0].graph);
        assert_eq!(graph.callees().count(), 0);
        graph
            .iter()
            .filter(|(_, node)| matches!(&node.op, Op::Kernel(it) if it.name == "markstep_custom"))
            .count()
    };
    let (cpu, x) = (Target::CPU.with_kernels(), || Tensor::zeros([30, 30]));
    assert_eq!(kernels(cpu, x(), |x| x.argmax(-1)), 1);
    assert_eq!(kernels(Target::ACCELERATOR, x(), |x| x.argmax(-1)), 0);
    assert_eq!(kernels(cpu, x().cast(DType::F64), |x| x.argmax(-1)), 0);
    assert_eq!(kernels(cpu, x(), |x| x.argmax(0) + x.argmin(1)), 0);
}

#[test]
fn a_product_that_is_stored_transposed_and_read_again_is_computed_once() {
    use markstep::internals::{Graph, Op, Target, select_kernels};
    let graph: Graph = "%a = input number=0 : f32[8, 8]
        %p = dot %a %a lhs=1 rhs=0 : f32[8, 8]
        %t = transpose %p axes=1,0 : f32[8, 8]
        %u = dot %t %a lhs=1 rhs=0 : f32[8, 8]
        return %t %u"
        .parse()
        .unwrap();
    let selected = select_kernels(&graph, &Target::CPU.with_kernels());
    let needed = selected.needed();
    assert_eq!(
        selected.iter().filter(|(id, node)| needed[*id] && matches!(node.op, Op::Kernel(_))).count(),
        2
    );
}

#[test]
fn a_scatter_of_gathered_rows_is_one_sparse_product() {
    let indices = |count: usize, range: usize, step: usize| {
        Tensor::new(Vec::from_iter((0..count).map(|it| (it * step % 1013 % range) as i64)))
    };
    // The second is shared among threads, the third adds in `f64`, and the last reads past its table.
    for (nodes, edges, width, stray) in [(5, 64, 3, 0), (301, 9_000, 33, 0), (2, 9_000, 1, 0), (7, 64, 3, 1)]
    {
        let messages = |inputs: &[Tensor]| {
            let rows = inputs[0].index_select(0, &indices(edges, nodes + stray, 7));
            inputs[1].index_add(0, &indices(edges, nodes, 3), &(rows * whole(2, &[edges, 1])))
        };
        let compute = || with_gradients(&[whole(0, &[nodes, width]), whole(1, &[nodes, width])], messages);
        if stray == 0 {
            assert_agree(&interpreter(), compute);
        } else {
            assert!(matches!(on_xla(|_| compute()[0].to_vec::<f32>()), Err(markstep::Error::Data(_))));
        }
        on_interpreter(|| {
            let _pending = compute();
            assert_eq!(
                pending_programs().matches("name=markstep_sparse").count(),
                2,
                "{}",
                pending_programs()
            );
        });
    }
}

#[test]
fn a_sparse_product_follows_any_masks_and_rounds_each_product() {
    let edges = 200;
    let indices = |step: i64| Tensor::new(Vec::from_iter((0..edges as i64).map(|it| it * step % 11)));
    let column = |seed| wave(seed, &[edges, 1]);
    let chains: [(usize, &dyn Fn(Tensor) -> Tensor); 4] = [
        (1, &|rows| column(0.0).gt(0).if_else(column(1.0), rows * 0.3)),
        (1, &|rows| column(2.0) * column(0.0).gt(0).if_else(rows, 2.0)),
        (0, &|rows| rows * column(0.0) * column(1.0)),
        (0, &|rows| rows * wave(0.0, &[4])),
    ];
    for (kernels, chain) in chains {
        let table = wave(3.0, &[11, 4]);
        let compute = || vec![table.index_add(0, &indices(3), &chain(table.index_select(0, &indices(7))))];
        let exact = runtime(BackendKind::Pjrt, |it| (it.kernels, it.rewrite) = (false, RewriteLevel::Off));
        assert_agree_at(RewriteLevel::Off, &exact, compute);
        on_interpreter(|| {
            let _pending = compute();
            assert_eq!(pending_programs().matches("name=markstep_sparse").count(), kernels);
        });
    }
}

#[test]
fn a_dot_that_is_left_to_xla_is_one_of_matrices() {
    on_interpreter(|| {
        let _pending = whole(0, &[3, 5, 7]).cast(DType::F64).matmul(&whole(1, &[7, 2]).cast(DType::F64));
        let programs = pending_programs();
        let dots = Vec::from_iter(programs.lines().filter(|line| line.contains("= dot ")));
        assert!(dots.len() == 1 && dots[0].ends_with("f64[15, 2]"), "{programs}");
    });
}
