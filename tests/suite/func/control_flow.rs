//! `scan`, `while_loop` and `cond`.

use std::panic::resume_unwind;

use markstep::internals::{Op, Rates, Target, pending_step, with_target};
use markstep::parallel::{ReduceOp, spawn};
use markstep::prelude::*;
use markstep::{
    assert_no_recompile, cond, export, jit, jvp, recompute, remat, scan, scan_reverse, vmap, while_loop,
};

use crate::helpers::*;

fn recurrent(cell: &Linear, state: &Tensor, x: &Tensor) -> Tensor {
    cell.forward(&Tensor::cat([state, x], -1)).tanh()
}

#[test]
fn a_scanned_network_trains_as_its_loop_does() {
    let (cell, xs, start) = (Linear::new(40, 32), wave(0.0, &[12, 8, 8]), Tensor::zeros([8, 32]));
    let losses = |last: &dyn Fn(&Linear) -> Tensor| {
        let (mut cell, mut optimizer) = (cell.clone(), AdamW::new(1e-2));
        on_xla(|_| {
            [(); 3].map(|()| train(&mut cell, &mut optimizer, |cell| (last(cell) - 0.5).square().mean(..)))
        })
    };
    let expected = losses(&|cell| (0..12).fold(start.clone(), |state, t| recurrent(cell, &state, &xs.i(t))));
    let scanned = losses(&|cell| scan(&start, &xs, |state, x| (recurrent(cell, &state, &x), ())).0);
    let reversed =
        losses(&|cell| scan_reverse(&start, &xs.flip(0), |state, x| (recurrent(cell, &state, &x), ())).0);
    on_interpreter(|| {
        [scanned, reversed].into_iter().for_each(|it| assert_close(&Tensor::new(it), &expected, 1e-5))
    });
}

#[test]
fn a_scan_is_the_same_with_several_iterations_in_each_turn() {
    let slow_turns =
        |target: Target| Target { rates: Rates { iteration_ns: 8_000, ..target.rates }, ..target };
    for (length, is_reversed) in [1, 3, 8, 21].into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let run = || {
            let inputs = [wave(0.0, &[3]), wave(1.0, &[length + 2, 3])];
            let (result, pull) = markstep::vjp(&inputs, |x| {
                let rows = (x[1].i(2..), Tensor::zeros([length, 0]));
                let step = |state: Tensor, (row, _): (Tensor, Tensor)| ((&state * 0.5 + row).sin(), state);
                let (last, all) =
                    if is_reversed { scan_reverse(&x[0], &rows, step) } else { scan(&x[0], &rows, step) };
                all + last
            });
            let gradients = pull(&result);
            Tensor::cat([&result, &gradients[0], &gradients[1]].map(|it| it.reshape(-1)), 0)
        };
        let expected = on_interpreter(|| values(&run()));
        on_xla_with(
            |config| *config = with_target(config.clone(), slow_turns),
            |_| assert_close(&run(), &expected, 1e-5),
        );
    }
}

#[test]
fn a_scan_has_gradients_of_any_order() {
    fn derivative(order: usize, x: &Tensor) -> Tensor {
        let fifth_power = || scan(&Tensor::new(1f32), &Tensor::arange(5), |product, _| (product * x, ())).0;
        if order == 0 { fifth_power() } else { grad(x, |x| derivative(order - 1, x)) }
    }
    on_both(|| {
        assert_eq!(
            [0, 1, 2, 3, 4].map(|order| value(&derivative(order, &Tensor::new(2f32)))),
            [32.0, 80.0, 160.0, 240.0, 240.0]
        )
    });
}

#[test]
fn a_scan_stacks_only_what_is_read() {
    let (layers, xs) = (mlp(&[4, 64, 64, 4]), wave(0.0, &[100, 4]));
    let stacked_elements = |_alive: Tensor| {
        let graph = pending_step().graph;
        let stacks = graph
            .iter()
            .filter(|(_, node)| matches!(node.op, Op::Result(..)) && node.ty.shape.first() == Some(&100));
        stacks.map(|(_, node)| node.ty.elements()).sum::<usize>() / 100
    };
    let run = |x: &Tensor, step: &dyn Fn(Tensor) -> Tensor| {
        scan(x, &xs, |state, x| (step(state + x), ())).0.sum(..)
    };
    let (x, plain) = (Tensor::ones(4), |x: Tensor| forward(&layers, &x));
    assert_eq!(stacked_elements(run(&x, &plain)), 0);
    assert_eq!(stacked_elements(grad(&x, |x| run(x, &plain))), 64 + 64);
    let recomputed = |x: Tensor| remat((layers.clone(), x), |(layers, x)| forward(layers, x));
    assert_eq!(stacked_elements(grad(&x, |x| run(x, &recomputed))), 4);
    let batched = |x: Tensor| vmap(&x.unsqueeze(0), |x| recompute(|| forward(&layers, x))).squeeze(0);
    assert_eq!(stacked_elements(grad(&x, |x| run(x, &batched))), 4);
}

#[test]
fn a_scan_is_the_same_few_ops_at_any_length() {
    let ops = [10, 100_000].map(|steps| {
        on_xla(|runtime| {
            let count = |x: &Tensor| scan(x, &Tensor::arange(steps), |sum, _| (sum + x, ())).0;
            assert_eq!(
                value(&grad(&Tensor::new(1f64), |x| count(x).square() / 2)).sqrt(),
                f64::from(steps + 1)
            );
            (runtime.metrics().ops, runtime.metrics().compiles)
        })
    });
    assert_eq!(ops[0], ops[1]);
}

#[test]
fn a_carry_that_the_loss_ignores_cannot_make_its_gradient_nan() {
    let step = |(x, spread): (Tensor, Tensor), _| ((&x * 2, spread + (&x - &x).sqrt()), ());
    let loss = |x: &Tensor| scan(&(x.clone(), x.clone()), &Tensor::arange(3), step).0.0;
    on_both(|| assert_eq!(value(&grad(&Tensor::new(1f32), loss)), 8.0));
}

#[test]
fn a_half_precision_weight_gathers_its_gradient_over_a_long_scan() {
    let one = Tensor::new(1f32).cast(DType::BF16);
    let loss = |w: &Tensor| scan(&(), &one.expand([1024]), |(), x| ((), x * w)).1.sum(..);
    on_both(|| assert_eq!(value(&grad(&one, loss)), 1024.0));
}

#[test]
fn an_empty_scan_gives_its_carry() {
    on_both(|| {
        let (last, outputs) = scan(&Tensor::new([1, 2]), &Tensor::arange(0), |carry, _| (&carry * 2, carry));
        assert_eq!((values(&last), outputs.shape(), values(&outputs)), (vec![1.0, 2.0], &[0, 2][..], vec![]));
    });
}

#[test]
fn a_number_in_a_body_may_change_without_a_compile() {
    let decayed = |rate: f64| scan(&Tensor::new(1f32), &Tensor::arange(3), |x, _| (x * rate, ())).0;
    on_xla(|_| {
        assert_eq!(value(&decayed(2.0)), 8.0);
        assert_eq!(assert_no_recompile(|| value(&decayed(0.5))), 0.125);
    });
}

#[test]
fn reading_one_result_of_a_loop_runs_it_once_for_all() {
    on_xla(|runtime| {
        let (last, outputs) =
            scan(&Tensor::new(1), &Tensor::new([1, 2, 3]), |product, x| (&product * x, product));
        assert_eq!(
            (value(&last), outputs.to_vec::<i32>().unwrap(), runtime.metrics().launches),
            (6.0, vec![1, 1, 2], 1)
        );
    });
}

#[test]
fn a_loop_over_more_tensors_than_the_limit_keeps_to_it() {
    let state: Vec<Tensor> = (0..20)
        .map(|number| Tensor::new([number]).cast([DType::F32, DType::U8][number as usize % 2]))
        .collect();
    on_xla_with(
        |config| config.parameter_limit = 8,
        |runtime| {
            let last = scan(&state, &Tensor::arange(3), |state, _| {
                (state.into_iter().map(|it| it + 2).collect(), ())
            })
            .0;
            mark_step().unwrap();
            assert_eq!(Vec::from_iter(last.iter().map(value)), Vec::from_iter((6..26).map(f64::from)));
            assert!(runtime.metrics().max_segment_inputs.max(runtime.metrics().max_segment_outputs) <= 8);
        },
    );
}

fn collatz_steps(start: &Tensor) -> Tensor {
    let next = |x: &Tensor| cond(&(x % 2).eq(0), || x.floor_div(2), || x * 3 + 1);
    while_loop(&(start.clone(), Tensor::new(0)), |(x, _)| x.ne(1), |(x, steps)| (next(&x), steps + 1)).1
}

#[test]
fn each_row_of_a_batched_loop_ends_in_its_own_time() {
    on_both(|| {
        assert_eq!(value(&collatz_steps(&Tensor::new(27))), 111.0);
        assert_eq!(values(&vmap(&Tensor::new([27, 1, 6]), collatz_steps)), [111.0, 0.0, 8.0]);
    });
}

#[test]
fn each_iteration_and_each_call_of_a_while_loop_draws_anew() {
    let tries = |_: &Tensor| {
        let start = (Tensor::new(0), Tensor::new(1f32));
        while_loop(
            &start,
            |(count, draw)| draw.gt(0.1) & count.lt(1_000),
            |(count, _)| (count + 1, Tensor::rand(())),
        )
        .0
    };
    markstep::seed(0);
    let many = jit(|rows: &Tensor| vmap(rows, tries));
    let [first, second] = on_xla(|_| [(); 2].map(|()| values(&many(&Tensor::zeros(1_000)))));
    assert_ne!(first, second);
    assert!((9.0..11.0).contains(&(first.iter().sum::<f64>() / 1e3)), "{first:?}");
}

#[test]
fn a_while_loop_can_be_given_a_gradient() {
    let root = |a: &Tensor| {
        let found = while_loop(&(a + 1), |x| (x.square() - a).abs().gt(1e-5), |x| (&x + a / &x) / 2);
        found.with_grad([a], |grad, root| [grad / (root * 2)])
    };
    on_both(|| {
        assert_close(&grad(&Tensor::new([4f32, 16.0]), |a| vmap(a, root).sum(..)), &[0.25, 0.125], 1e-5)
    });
}

#[test]
fn the_branch_that_is_not_taken_cannot_make_a_gradient_nan() {
    let root = |x: &Tensor| cond(&x.gt(0), || x.sqrt(), || -x);
    on_both(|| {
        assert_eq!(value(&grad(&Tensor::new(-4f32), root)), -1.0);
        let x = Tensor::new([-4f32, 4.0]);
        assert_eq!(values(&grad(&x, |x| vmap(x, root).sum(..))), [-1.0, 0.25]);
        assert_eq!(values(&vmap(&x, |x| grad(x, root))), [-1.0, 0.25]);
    });
}

#[test]
fn loops_and_jitted_functions_export() {
    let doubled = jit(|x: &Tensor| x * 2 + 1);
    let x = Tensor::new([27f32, 1.0, 6.0]);
    let exported = export(&(), [("x", &x)], |(), [x]| {
        vec![scan(&Tensor::new(0f32), &doubled(&vmap(x, collatz_steps)), |sum, x| (&sum + &x, sum + x)).1]
    });
    crate::export::assert_computes(&exported.unwrap(), &[x], &[Tensor::new([223f32, 224.0, 241.0])]);
}

#[test]
fn a_collective_in_a_loop_is_refused_and_the_rank_goes_on() {
    let job = succeeding(|world| {
        let sum = |x: Tensor| world.all_reduce(x, ReduceOp::Sum);
        let message = panic_message(|| scan(&Tensor::new(1), &Tensor::arange(2), |x, _| (sum(x), ())));
        assert!(message.contains("scan: a collective cannot be inside it"), "{message}");
        assert_eq!(value(&sum(Tensor::new(1))), 2.0);
    });
    on_devices(|_| spawn(0..2, job)).unwrap();
}

#[test]
fn a_while_loop_needs_no_gradient_where_none_reaches_it() {
    let grown = |x: &Tensor| while_loop(x, |x| x.lt(5), |x| x * 2);
    let (one, product) = (Tensor::new(1f32), move |(w, x): &(Tensor, Tensor)| w * grown(x));
    let rematerialized = |pair: &(Tensor, Tensor)| recompute(|| remat(pair.clone(), product));
    let simulated = |w: &Tensor| {
        let step = |(sum, x): (Tensor, Tensor), _| ((sum + w * &x, grown(&x)), ());
        scan(&(one.clone(), one.clone()), &Tensor::arange(2), step).0.0
    };
    on_interpreter(|| {
        assert_eq!(value(&grad(&one, |w| rematerialized(&(w.clone(), one.clone())))), 8.0);
        assert_eq!(value(&jvp(&one, &one, |x| recompute(|| grown(x))).1), 8.0);
        assert_eq!(value(&grad(&one, simulated)), 9.0);
    });
}

#[test]
fn a_long_chain_of_branches_is_transformed_quickly() {
    // Were each level recorded twice, this would never end.
    fn switch(case: i32, index: &Tensor, x: &Tensor) -> Tensor {
        if case == 40 { x.clone() } else { cond(&index.eq(case), || x * case, || switch(case + 1, index, x)) }
    }
    let (index, x) = (Tensor::new(37), Tensor::new(2f32));
    let f = |x: &Tensor| switch(0, &index, x);
    on_interpreter(|| {
        let results = [grad(&x, f), jvp(&x, &x, f).1, vmap(&x.expand(1), f).sum(..)];
        assert_eq!(results.each_ref().map(value), [37.0, 74.0, 74.0]);
    });
}

#[test]
fn a_scan_adds_to_the_gradient_of_a_table_in_place() {
    let (table, rows) = (wave(0.0, &[1000, 2]), Tensor::new([[1i64], [999], [1]]));
    let step = |table: &Tensor, sum: Tensor, row: Tensor| {
        sum + table.index_select(0, &row) + table.narrow(0, row.i(0), 1)
    };
    let gradient = || {
        grad(&table, |table| {
            scan(&Tensor::zeros([1, 2]), &rows, |sum, row| (step(table, sum, row), ())).0.sum(..)
        })
    };
    let pending = gradient();
    let graph = pending_step().graph;
    let bodies = graph.iter().flat_map(|(_, node)| node.op.functions());
    let whole = bodies.flat_map(|it| it.body.iter()).filter(|(_, node)| node.ty.elements() == 2000);
    let ops = Vec::from_iter(whole.map(|(_, node)| &node.op).filter(|op| !matches!(op, Op::Input(..))));
    assert!(matches!(ops[..], [Op::DynamicUpdate(_), Op::ScatterAdd(_)]), "{ops:?}");
    drop(pending);
    on_both(|| {
        assert_eq!(values(&gradient().sum(1).index_select(0, &Tensor::new([0, 1, 999]))), [0.0, 8.0, 4.0])
    });
}

#[test]
fn a_loop_in_a_branch_runs_only_for_the_rows_that_take_it() {
    let doubled = |x: &Tensor| cond(&x.gt(0), || while_loop(x, |x| x.lt(10), |x| x * 2), || -x);
    // Nor may an inner loop run on for a row whose outer one has ended.
    let nested =
        move |x: &Tensor| while_loop(x, |x| x.gt(0), |x| while_loop(&x, |x| x.lt(10), |x| x * 2) - 12);
    within_a_minute(move || {
        on_both(|| {
            assert_eq!(values(&vmap(&Tensor::new([3f32, -1.0]), doubled)), [12.0, 1.0]);
            assert_eq!(values(&vmap(&Tensor::new([-3f32, -1.0]), doubled)), [3.0, 1.0]);
            let table = Tensor::new([[3f32, -1.0], [-2.0, -4.0]]);
            assert_eq!(values(&vmap(&table, |row| vmap(row, doubled))), [12.0, 1.0, 2.0, 4.0]);
            assert_eq!(values(&vmap(&Tensor::new([3f32, -1.0]), nested)), [0.0, -1.0]);
            let ones = Tensor::ones(2);
            assert_eq!(values(&jvp(&table.i(0), &ones, |x| vmap(x, doubled)).1), [4.0, -1.0]);
            assert_eq!(vmap(&Tensor::zeros(0), doubled).to_vec::<f32>().unwrap(), [0.0; 0]);
        })
    });
}

#[test]
fn a_while_loop_on_what_has_no_derivative_lets_a_gradient_pass_by() {
    fn grown(x: &Tensor) -> Tensor {
        while_loop(x, |x| x.lt(10), |x| x * 2)
    }
    type Function = fn(&Tensor) -> Tensor;
    let functions: [Function; 4] = [
        |x| grown(&x.detach()) * x,
        |x| grown(&x.floor()) * x,
        |x| grown(&cond(&x.gt(0), || (x.clone(), x.detach()), || (-x, x.detach())).1) * x,
        |x| while_loop(&(x.clone(), x.detach()), |(_, y)| y.lt(10), |(x, y)| (x.sin(), y * 2)).1 * x,
    ];
    let transforms: [fn(Function, &Tensor) -> Tensor; 4] = [
        |f, x| jit(f)(x),
        |f, x| vmap(x, f),
        |f, x| scan(&(), x, |(), x| ((), f(&x))).1,
        |f, x| recompute(|| f(x)),
    ];
    on_interpreter(|| {
        for (f, transform) in functions.into_iter().flat_map(|f| transforms.map(|it| (f, it))) {
            assert_eq!(values(&grad(&Tensor::new([3f32]), |x| transform(f, x))), [12.0]);
        }
        assert!(panic_message(|| grad(&Tensor::new([3f32]), |x| vmap(x, grown))).contains("no reverse-mode"));
    });
}

#[test]
fn a_traced_tensor_is_refused_on_another_thread_and_after_its_closure() {
    let elsewhere = |op: fn(&Tensor) -> Tensor| {
        move |x: &Tensor| {
            std::thread::scope(|scope| scope.spawn(|| op(x)).join()).unwrap_or_else(|it| resume_unwind(it))
        }
    };
    let x = Tensor::new([3f32]);
    on_interpreter(|| {
        assert_eq!(values(&grad(&x, jit(|x: &Tensor| elsewhere(Tensor::detach)(x) * x))), [3.0]);
        for op in
            [Tensor::detach, Tensor::exp, |x: &Tensor| x.with_grad([x], |grad, _| [-grad])].map(elsewhere)
        {
            assert!(panic_message(|| vmap(&x, op)).contains("on another thread"));
            assert!(panic_message(|| scan(&(), &x, |(), x| ((), op(&x)))).contains("on another thread"));
        }
        let escaped = std::sync::OnceLock::new();
        let rows = vmap(&x, |x| escaped.get_or_init(|| x + 1).clone());
        assert!(panic_message(|| escaped.get().unwrap() * 2).contains("after the closure has returned"));
        mark_step().unwrap();
        assert_eq!(values(&(rows + 1)), [5.0]);
    });
}
