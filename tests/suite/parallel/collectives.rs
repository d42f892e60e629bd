//! Collectives give the right values on every member, or every member an error.

use std::sync::mpsc::channel;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use markstep::internals::{Pipeline, Segment, Target, recorded_step};
use markstep::parallel::{self, Group, ReduceOp, spawn};
use markstep::prelude::*;
use markstep::{BackendKind, Error};

use crate::helpers::*;
use crate::support::properties::runtime;

/// Runs `job` on `ranks` devices of each backend.
fn on_ranks(ranks: usize, job: impl Fn(&Group) + Sync) {
    for backend in [BackendKind::Interpreter, BackendKind::Pjrt] {
        let runtime = runtime(backend, |config| config.cpu_devices = 8);
        runtime.enter(|| spawn(0..ranks, succeeding(&job))).unwrap();
    }
}

/// The message of the error that `job` ends with on each rank.
pub fn errors(ranks: usize, job: impl Fn(&Group) -> markstep::Result<()> + Sync) -> Vec<Option<String>> {
    let messages = Mutex::new(vec![None; ranks]);
    let outcome = on_devices(|_| {
        spawn(0..ranks, |world| {
            let outcome = job(world);
            messages.lock().unwrap()[parallel::device()] = outcome.as_ref().err().map(Error::to_string);
            Ok(outcome?)
        })
    });
    assert!(matches!(outcome, Err(Error::Replica(_))), "{outcome:?}");
    messages.into_inner().unwrap()
}

#[track_caller]
pub fn assert_mentions(message: &Option<String>, parts: &[&str]) {
    assert!(message.as_ref().is_some_and(|text| parts.iter().all(|part| text.contains(part))), "{message:?}");
}

/// Holds in a world of any size.
pub fn check_every_collective(world: &Group) {
    let (rank, size) = (world.rank() as f64, world.size() as f64);
    let total = size * (size - 1.0) / 2.0;
    for dtype in [DType::F32, DType::BF16, DType::F64, DType::I64, DType::U8] {
        let own = || (Tensor::new([rank, 1.0]).cast(dtype), Tensor::new([[2.0 * rank]]).cast(dtype));
        let check = |(a, b): (Tensor, Tensor), expected: [f64; 3]| {
            assert_eq!((a.dtype(), a.shape(), b.shape()), (dtype, &[2][..], &[1, 1][..]));
            assert_eq!([values(&a), values(&b)].concat(), expected, "{dtype}");
        };
        check(world.all_reduce(own(), ReduceOp::Sum), [total, size, 2.0 * total]);
        check(world.all_reduce(own(), ReduceOp::Min), [0.0, 1.0, 0.0]);
        check(world.all_reduce(own(), ReduceOp::Max), [size - 1.0, 1.0, 2.0 * size - 2.0]);
        check(world.broadcast(own(), world.size() - 1), [size - 1.0, 1.0, 2.0 * size - 2.0]);
        let (rows, doubled) = world.all_gather(own());
        assert_eq!((rows.shape(), doubled.shape()), (&[world.size(), 2][..], &[world.size(), 1, 1][..]));
        assert_eq!(values(&rows), (0..world.size()).flat_map(|it| [it as f64, 1.0]).collect::<Vec<_>>());
        // Row i of rank r is 10 r + i.
        let addressed = (Tensor::arange(world.size()) + 10 * world.rank()).cast(dtype);
        let (single, square) = world.all_to_all((addressed.clone(), Tensor::stack([&addressed; 2], 1)));
        let expected = Vec::from_iter((0..world.size()).map(|from| 10.0 * from as f64 + rank));
        assert_eq!([values(&single), values(&square.i((.., 1)))], [expected.clone(), expected]);
        check(world.reduce_scatter((rows, doubled)), [size * rank, size, 2.0 * size * rank]);
    }
    assert_eq!(value(&world.all_reduce(Tensor::new(rank), ReduceOp::Mean)), total / size);
    let is_last = world.rank() == world.size() - 1;
    assert_eq!(
        world.all_reduce(Tensor::new([is_last, false]), ReduceOp::Max).to_vec::<bool>().unwrap(),
        [true, false]
    );
    for op in [ReduceOp::Min, ReduceOp::Max] {
        let own = Tensor::new([
            if is_last { f32::NAN } else { 1.0 },
            if rank == 0.0 { f32::NAN } else { 1.0 },
            3.0,
        ]);
        assert_close(&world.all_reduce(own, op), &[f64::NAN, f64::NAN, 3.0], 0.0);
    }
    let odd = [-0.0, f32::MIN_POSITIVE / 2.0, f32::from_bits(0x7fc0_1234)];
    let sent = (Tensor::new(if rank == 0.0 { odd } else { [1.0; 3] }), Tensor::new(rank == 0.0));
    let (floats, flag) = world.broadcast(sent, 0);
    assert!(floats.to_vec::<f32>().unwrap().iter().map(|it| it.to_bits()).eq(odd.map(f32::to_bits)));
    assert!(flag.item::<bool>().unwrap());
    assert!(values(&world.all_gather(Tensor::zeros([0, 2]))).is_empty());
    let (last, like) = (world.size() - 1, (Tensor::zeros(3), Tensor::new(false)));
    if is_last && last > 0 {
        _ = world.send(&(Tensor::new(odd), Tensor::new(true)), 0);
    } else if rank == 0.0 && last > 0 {
        let (floats, flag) = world.recv(like, last, &());
        assert!(floats.to_vec::<f32>().unwrap().iter().map(|it| it.to_bits()).eq(odd.map(f32::to_bits)));
        assert!(flag.item::<bool>().unwrap());
    }
    world.barrier().unwrap();
}

#[test]
fn every_collective_gives_the_right_values() {
    on_ranks(3, check_every_collective);
    on_interpreter(|| check_every_collective(&parallel::world()));
}

#[test]
fn fifty_tensors_are_reduced_in_order_under_a_limit_of_eight() {
    let runtime = runtime(BackendKind::Pjrt, |config| (config.cpu_devices, config.parameter_limit) = (8, 8));
    let job = |world: &Group| {
        let tensors: Vec<Tensor> =
            (0..50).map(|i| Tensor::new(vec![(i * (world.rank() + 1)) as f32; 1 + i % 2])).collect();
        let sums = world.all_reduce(tensors, ReduceOp::Sum);
        mark_step().unwrap();
        sums.iter()
            .enumerate()
            .for_each(|(i, sum)| assert_eq!(values(sum), vec![36.0 * i as f64; 1 + i % 2]));
    };
    runtime.enter(|| spawn(0..8, succeeding(job))).unwrap();
    let metrics = runtime.metrics();
    assert!(metrics.max_segment_inputs.max(metrics.max_segment_outputs) <= 8, "{metrics}");
}

#[test]
fn large_tensors_and_long_lists_take_several_buckets() {
    let job = |world: &Group| {
        let len = |i: usize| if i == 70 { 1 << 20 } else { 2 };
        let tensors: Vec<Tensor> =
            (0..150).map(|i| Tensor::new(vec![(i + world.rank()) as f32; len(i)])).collect();
        let sums = world.all_reduce(tensors, ReduceOp::Sum);
        mark_step().unwrap();
        sums.iter()
            .enumerate()
            .for_each(|(i, sum)| assert_eq!(values(sum), vec![(2 * i + 1) as f64; len(i)]));
    };
    on_devices(|_| spawn(0..2, succeeding(job))).unwrap();
}

/// Holds in a world of four.
pub fn check_groups(world: &Group) {
    let own = || Tensor::new(1 << world.rank());
    let row = world.subgroup([world.rank(), world.rank() ^ 1]).unwrap();
    let column = world.subgroup([world.rank(), world.rank() ^ 2]).unwrap();
    assert_eq!((row.rank(), column.rank(), row.size()), (world.rank() % 2, world.rank() / 2, 2));
    for _ in 0..20 {
        let in_row = row.all_reduce(own(), ReduceOp::Sum);
        let sums = [
            &in_row,
            &column.all_reduce(own(), ReduceOp::Sum),
            &column.all_reduce(in_row.clone(), ReduceOp::Sum),
        ];
        assert_eq!(sums.map(value), [[3.0, 12.0][world.rank() / 2], [5.0, 10.0][world.rank() % 2], 15.0]);
    }
    match world.subgroup(1..4) {
        Some(rest) => check_every_collective(&rest),
        None => assert_eq!(world.rank(), 0),
    }
}

#[test]
fn groups_may_overlap_and_run_at_once() {
    on_ranks(4, check_groups);
}

#[test]
fn collectives_run_in_order_whatever_each_rank_reads_or_drops() {
    on_ranks(3, |world| {
        for step in 0..3 {
            let own = |scale: usize| Tensor::new((scale * (step + world.rank())) as f32);
            let [a, b, c] = [1, 10, 100].map(|scale| world.all_reduce(own(scale) + 0.0, ReduceOp::Sum));
            let sum = (3 * step + 3) as f64;
            match world.rank() {
                0 => assert_eq!([value(&b), value(&a)], [10.0 * sum, sum]),
                1 => drop((a, b)),
                _ => {}
            }
            mark_step().unwrap();
            assert_eq!(value(&c), 100.0 * sum);
        }
    });
}

#[test]
fn collectives_keep_their_order_among_independent_branches() {
    on_ranks(2, |world| {
        markstep::seed(0);
        let members: Vec<Mlp> = (0..40).map(|_| mlp(&[2, 3, 3, 2])).collect();
        let x = wave(0.0, &[2, 2]);
        let outputs: Vec<Tensor> = members.iter().map(|member| forward(member, &x).tanh().sum(..)).collect();
        // The last member's result is the first that the other rank waits for.
        let own = |output: &Tensor| if world.rank() == 0 { output.clone() } else { Tensor::zeros(()) };
        let sums: Vec<Tensor> =
            outputs.iter().rev().map(|it| world.all_reduce(own(it), ReduceOp::Sum)).collect();
        mark_step().unwrap();
        // The ranks' steps differ, so each may round its own outputs in its own way.
        let own = Vec::from_iter(outputs.iter().rev().map(value));
        let mut sent = Tensor::new(&own);
        world.broadcast(&mut sent, 0);
        assert_eq!(Vec::from_iter(sums.iter().map(value)), values(&sent));
        assert_close(&sent, &own, 1e-6);
    });
}

#[test]
fn gradients_flow_through_collectives() {
    on_ranks(3, |world| {
        let (rank, x) = (world.rank(), Tensor::new([world.rank().min(1) as f32]));
        // Rank r weighs its loss by r + 1, so the weights add up to 6.
        let derivative =
            |f: &dyn Fn(Tensor) -> Tensor| value(&grad(&x, |x| f(x.clone()).sum(..) * (rank + 1)));
        assert_eq!(derivative(&|x| world.all_reduce(x, ReduceOp::Sum)), 6.0);
        assert_eq!(derivative(&|x| world.all_reduce(x, ReduceOp::Mean)), 2.0);
        assert_eq!(derivative(&|x| world.all_reduce(x, ReduceOp::Max)), [0.0, 3.0, 3.0][rank]);
        assert_eq!(derivative(&|x| world.broadcast(x, 1)), [0.0, 6.0, 0.0][rank]);
        assert_eq!(derivative(&|x| world.all_gather(x).i(2)), [0.0, 0.0, 6.0][rank]);
        assert_eq!(derivative(&|x| world.reduce_scatter(x * Tensor::new([1f32, 10.0, 100.0]))), 321.0);
        let swapped = |x: Tensor| world.all_to_all(x * Tensor::new([1f32, 10.0, 100.0])).i(1);
        assert_eq!(derivative(&swapped), [0.0, 321.0, 0.0][rank]);
    });
}

#[test]
fn a_pipeline_of_three_ranks_has_the_gradients_of_one() {
    on_ranks(3, |world| {
        let (rank, x) = (world.rank(), wave(0.0, &[2, 4]));
        let mut layers = mlp(&[4; 4]);
        let (_, whole) = value_and_grad(&mut layers, |all| {
            all.iter().fold(x.clone(), |x, it| it.forward(&x).tanh()).sum(..)
        });
        let (_, own) = value_and_grad(&mut layers[rank], |layer| {
            let x = if rank == 0 { x.clone() } else { world.recv(x.clone(), rank - 1, layer) };
            let y = layer.forward(&x).tanh();
            if rank == 2 { y.sum(..) } else { world.send(&y, rank + 1) }
        });
        mark_step().unwrap();
        for (name, gradient) in own.iter() {
            assert_close(gradient, &values(&whole[&format!("{rank}.{name}")]), 1e-6);
        }
        assert_eq!(own.iter().len(), 2);
    });
}

#[test]
fn two_ranks_that_both_send_first_get_an_error() {
    let both =
        errors(2, |world| world.send(&Tensor::new(1f32), 1 - world.rank()).item::<f32>().and(mark_step()));
    assert_mentions(&both[0], &["send(0 to 1)", "send(1 to 0)"]);
}

#[test]
fn overlapped_buckets_are_exchanged_while_the_backward_pass_has_work_queued() {
    let gradients = |world: &Group| {
        markstep::seed(0);
        // Each weight fills a bucket.
        let (mut model, x) = (mlp(&[1024; 6]), wave(world.rank() as f64, &[2, 1024]));
        value_and_grad(&mut model, |model| forward(model, &x).sum(..)).1
    };
    let job = succeeding(|world| {
        let (mut plain, mut overlapped) = (gradients(world), gradients(world));
        world.average_gradients(&mut plain);
        world.average_gradients_overlapped(&mut overlapped);
        mark_step().unwrap();
        for ((name, expected), (same, actual)) in plain.iter().zip(overlapped.iter()) {
            assert!(name == same && expected.eq(actual).all(..).item::<bool>().unwrap());
        }
    });
    on_devices(|_| spawn(0..2, job)).unwrap();
    // The step is taken from the ranks, so its collectives never run.
    let launches = Mutex::new(String::new());
    let _ = on_devices(|_| {
        spawn(0..2, |world| {
            let mut gradients = gradients(world);
            world.average_gradients_overlapped(&mut gradients);
            let cut = Pipeline::new(&Target::CPU, Default::default()).on_step(&mut recorded_step());
            let letter = |segment: &Segment| match segment {
                _ if segment.is_collective() => "c",
                _ if segment.graph.to_string().contains(" dot") => "p",
                _ => "",
            };
            *launches.lock().unwrap() =
                cut.invocations.iter().map(|it| letter(&cut.segments[it.segment])).collect();
            Ok(())
        })
    });
    let launches = launches.into_inner().unwrap();
    assert!(launches.matches("cp").count() >= 3, "products and collectives go in the order {launches}");
}

#[test]
fn losses_that_depend_on_different_collectives_give_an_error() {
    let job = |world: &Group| {
        let loss = |x: &Tensor| {
            [0, 1].map(|index| world.all_reduce(x.i(index), ReduceOp::Sum))[world.rank()].clone()
        };
        grad(&Tensor::new([1f32, 2.0]), loss).to_vec::<f32>().map(drop)
    };
    for message in errors(2, job) {
        assert_mentions(&message, &["backward pass of collective 0", "backward pass of collective 1"]);
    }
}

fn sum_of_zeros(group: &Group, shape: &[usize]) -> markstep::Result<()> {
    _ = group.all_reduce(Tensor::zeros(shape), ReduceOp::Sum);
    mark_step()
}

#[test]
fn a_rank_that_returns_early_is_named() {
    let messages = errors(2, |world| (0..3 - world.rank()).try_for_each(|_| sum_of_zeros(world, &[3])));
    assert_mentions(
        &messages[0],
        &["rank 0 called all_reduce(Sum) of f32[3]", file!(), "rank 1 has returned"],
    );
    assert_eq!(messages[1], None);
}

#[test]
fn ranks_that_disagree_all_get_an_error() {
    for message in errors(3, |world| sum_of_zeros(world, &[3 + world.rank() / 2])) {
        assert_mentions(&message, &["f32[3]", "f32[4]", "rank 2"]);
    }
    for message in
        errors(2, |world| if world.rank() == 0 { world.barrier() } else { sum_of_zeros(world, &[]) })
    {
        assert_mentions(&message, &["rank 0 called barrier", "rank 1 called all_reduce"]);
    }
    let swapped = |world: &Group| {
        _ = world.broadcast([Tensor::zeros(2 + world.rank()), Tensor::zeros(3 - world.rank())], 0);
        mark_step()
    };
    errors(2, swapped).iter().for_each(|message| assert_mentions(message, &["other names or types"]));
    let lopsided = |world: &Group| {
        world.broadcast(vec![Tensor::new(0); world.rank()], 0);
        mark_step()
    };
    errors(2, lopsided).iter().for_each(|message| assert_mentions(message, &["0 tensors"]));
}

#[test]
fn groups_that_wait_for_each_other_in_a_ring_get_an_error() {
    let messages = errors(3, |world| {
        sum_of_zeros(&world.subgroup([world.rank(), (world.rank() + 1) % 3]).unwrap(), &[1])
    });
    messages.iter().for_each(|message| assert_mentions(message, &["among ranks"]));
}

#[test]
fn a_panic_reaches_the_others_at_once_and_the_process_lives_on() {
    let (done, wait) = channel();
    let wait = Mutex::new(wait);
    let messages = errors(3, |world| {
        assert!(world.rank() != 1, "rank one is broken");
        // Rank 2 turns up only once rank 0 has its error, so no clock is involved.
        if world.rank() == 2 {
            wait.lock().unwrap().recv().unwrap();
        }
        let outcome = sum_of_zeros(world, &[3]);
        done.send(()).unwrap();
        assert!(sum_of_zeros(world, &[3]).is_err());
        outcome
    });
    [0, 2]
        .iter()
        .for_each(|&rank| assert_mentions(&messages[rank], &["rank 1 panicked: rank one is broken"]));
    on_ranks(3, |world| world.barrier().unwrap());
}

#[test]
fn a_step_that_fails_on_one_rank_stops_the_others() {
    let messages = errors(2, |world| {
        let len = if world.rank() == 1 { 1 << 20 } else { 1 };
        _ = world.all_reduce(Tensor::rand([len, len]).sum(..), ReduceOp::Sum);
        mark_step()
    });
    assert_mentions(&messages[0], &["rank 1 failed: out of memory"]);
}

#[test]
fn a_slow_rank_is_waited_for() {
    on_ranks(2, |world| {
        std::thread::sleep(Duration::from_millis(1200 * world.rank() as u64));
        assert_eq!(value(&world.all_reduce(Tensor::new(1), ReduceOp::Sum)), 2.0);
    });
}

#[test]
fn another_thread_cannot_run_a_ranks_collective() {
    on_ranks(2, |world| {
        let sum = world.all_reduce(Tensor::new(1), ReduceOp::Sum);
        let read = || {
            std::thread::scope(|scope| scope.spawn(|| on_interpreter(|| sum.item::<i32>())).join().unwrap())
        };
        assert_mentions(&read().err().map(|error| error.to_string()), &["mark_step"]);
        mark_step().unwrap();
        assert_eq!(read(), Ok(2));
    });
}

#[test]
fn a_rank_that_waits_does_not_keep_a_shared_pending_tensor_from_the_others() {
    let table = OnceLock::new();
    let job = |world: &Group| {
        let table = table.get_or_init(|| Tensor::new([1f32, 2.0]) * 3.0);
        // The other rank is by then waiting in the collective.
        std::thread::sleep(Duration::from_millis(300 * world.rank() as u64));
        let sum = world.all_reduce(table + 1.0, ReduceOp::Sum);
        mark_step().unwrap();
        assert_eq!(values(&sum), [8.0, 14.0]);
    };
    let runtime = runtime(BackendKind::Interpreter, |config| config.cpu_devices = 2);
    runtime.enter(|| spawn(0..2, succeeding(job))).unwrap();
}

/// Runs `job` on two ranks of each backend, which share a cell that starts empty.
fn sharing(job: impl Fn(&Group, &OnceLock<Tensor>) + Send + Sync + 'static) {
    within_a_minute(move || {
        for backend in [BackendKind::Interpreter, BackendKind::Pjrt] {
            let (runtime, cell) = (runtime(backend, |config| config.cpu_devices = 8), OnceLock::new());
            runtime.enter(|| spawn(0..2, succeeding(|world| job(world, &cell)))).unwrap();
        }
    });
}

/// Gives the other rank time to reach its next collective.
fn dawdle() {
    std::thread::sleep(Duration::from_millis(300));
}

#[test]
fn a_shared_pending_tensor_can_be_used_between_two_collectives() {
    sharing(|world, cell| {
        let shared = cell.get_or_init(|| Tensor::new([1f32, 2.0]) * 3.0);
        let first = world.all_reduce(Tensor::new(1f32), ReduceOp::Sum);
        if world.rank() == 1 {
            assert_eq!(value(&first), 2.0);
            dawdle();
        }
        let second = world.all_reduce(shared + 1.0, ReduceOp::Sum);
        mark_step().unwrap();
        assert_eq!([values(&second), values(shared)], [[8.0, 14.0], [3.0, 6.0]]);
    });
}

#[test]
fn a_shared_tensor_can_be_read_while_its_step_waits_at_any_collective() {
    for reads_after in 0..3 {
        sharing(move |world, cell| {
            let mut sums = Vec::new();
            for turn in 0..3 {
                if world.rank() == 1 && turn == reads_after {
                    mark_step().unwrap();
                    cell.wait();
                    dawdle();
                    assert_eq!(values(cell.wait()), [7.0, 13.0]);
                }
                sums.push(world.all_reduce(Tensor::new(1f32), ReduceOp::Sum));
                if world.rank() == 0 && turn == 2 {
                    // Recorded last, so it shares a segment with what needs every collective.
                    cell.get_or_init(|| Tensor::new([1f32, 2.0]) * 6.0 + 1.0);
                }
            }
            let total: Tensor = sums.into_iter().sum();
            mark_step().unwrap();
            assert_eq!((value(&total), values(cell.wait())), (6.0, vec![7.0, 13.0]));
        });
    }
}

#[test]
fn one_members_result_can_be_read_while_its_map_waits_at_a_collective() {
    for reads_after in 0..2 {
        sharing(move |world, cell| {
            let members = Vec::from_iter((0..100).map(|member| Tensor::new([member as f32, 1.0])));
            let mut total = Tensor::new(0f32);
            if reads_after == 1 {
                total = world.all_reduce(total + 1.0, ReduceOp::Sum);
            }
            if world.rank() == 1 {
                mark_step().unwrap();
                cell.wait();
                dawdle();
                assert_eq!(values(cell.wait()), [225.0, 1.0]);
            }
            let _results = (world.rank() == 0).then(|| {
                let chain = |x: &Tensor| (0..20).fold((x * 2.0 - 1.0).square(), |x, _| x.abs());
                let results = Vec::from_iter(members.iter().map(chain));
                cell.get_or_init(|| results[8].clone());
                results
            });
            let total = world.all_reduce(total + 1.0, ReduceOp::Sum);
            mark_step().unwrap();
            assert_eq!(value(&total), [2.0, 6.0][reads_after]);
            if world.rank() == 0 {
                let notes = markstep::Runtime::current().unwrap().recompiles();
                assert!(
                    notes.iter().flat_map(|it| &it.loops).any(|note| note.contains("was rolled as a map"))
                );
            }
        });
    }
}

#[test]
fn an_ensemble_on_two_ranks_trains_as_on_one_in_a_few_launches() {
    let members = Vec::from_iter((0..100).map(|_| mlp(&[8, 16, 4])));
    let batch = wave(0.0, &[2, 6, 8]);
    let trained = |world: &Group, x: &Tensor| {
        let mut members = members.clone();
        let mut optimizer = Sgd::new(0.1).momentum(0.9);
        for _ in 0..3 {
            let (_, mut grads) = value_and_grad(&mut members, |members| {
                members.iter().map(|member| forward(member, x).square().mean(..)).sum()
            });
            world.average_gradients(&mut grads);
            optimizer.step(&mut members, grads);
            mark_step().unwrap();
        }
        Vec::from_iter(members.named_tensors().iter().flat_map(|(_, it)| it.to_vec::<f32>().unwrap()))
    };
    let expected = on_interpreter(|| values(&Tensor::new(trained(&markstep::parallel::world(), &batch))));
    on_devices(|runtime| {
        let job = |world: &Group| Ok(trained(world, &batch.i(world.rank())));
        let replicas = spawn(0..2, job).unwrap();
        // One for each of a member's four tensors, and the programs before and after them.
        assert!(runtime.metrics().last_step_segments <= 7, "{}", runtime.metrics());
        replicas.into_iter().for_each(|weights| assert_close(&Tensor::new(weights), &expected, 1e-5));
    });
}

#[test]
fn a_shared_result_of_a_collective_is_an_error_until_its_members_have_met() {
    sharing(|world, cell| {
        let first = world.all_reduce(Tensor::new(1f32), ReduceOp::Sum);
        if world.rank() == 1 {
            assert_eq!(value(&first), 2.0);
            dawdle();
            assert_mentions(&cell.wait().item::<f32>().err().map(|it| it.to_string()), &["mark_step"]);
        }
        let second = world.all_reduce(first, ReduceOp::Sum);
        if world.rank() == 0 {
            cell.get_or_init(|| &second + 1.0);
        }
        mark_step().unwrap();
        assert_eq!(value(cell.wait()), 5.0);
    });
}

#[test]
fn an_export_that_panics_leaves_no_collective_behind() {
    on_ranks(2, |world| {
        let x = Tensor::new(1f32);
        let earlier = world.all_reduce(x.clone(), ReduceOp::Sum);
        if world.rank() == 0 {
            let sum = |_: &mut (), [x]: [&Tensor; 1]| vec![world.all_reduce(x.clone(), ReduceOp::Sum)];
            assert!(panic_message(|| markstep::export(&(), [("x", &x)], sum)).contains("holds a collective"));
        }
        let derivative = grad(&x, |x| world.all_reduce(x.clone(), ReduceOp::Sum));
        assert_eq!([value(&derivative), value(&earlier)], [2.0, 2.0]);
    });
}

#[test]
fn too_many_pending_ops_may_be_reached_inside_a_composite() {
    let runtime =
        runtime(BackendKind::Interpreter, |config| (config.cpu_devices, config.max_pending) = (2, 1024));
    for ops in 1012..1024 {
        let job = |world: &Group| {
            let sum = world.all_reduce(Tensor::new(vec![1f32; ops]), ReduceOp::Sum);
            let shares = (0..ops).fold(sum, |x, _| -x).softmax(0);
            mark_step().unwrap();
            assert_close(&shares, &vec![1.0 / ops as f64; ops], 1e-6);
        };
        runtime.enter(|| spawn(0..2, succeeding(job))).unwrap();
    }
}

#[test]
fn misuse_panics_with_the_rule() {
    let world = parallel::world();
    assert!(panic_message(|| world.broadcast(Tensor::new(1), 1)).contains("no rank 1 in a group of 1"));
    assert!(
        panic_message(|| world.all_reduce(Tensor::new(1), ReduceOp::Mean)).contains("Mean is not defined")
    );
    assert!(panic_message(|| world.reduce_scatter(Tensor::zeros(2))).contains("must have size 1"));
}
