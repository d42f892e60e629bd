//! What a step costs the host. A warm step is timed for each call and each parameter, and the passes for each primitive op.

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use markstep::internals::{self, Pipeline, Step, Target};
use markstep::prelude::*;
use markstep::{Config, Gpu, RewriteLevel};

/// A member makes this many calls: two layers, an activation, the loss and its part of the sum.
const CALLS: usize = 5;
const PARAMETERS: usize = 4;

struct Ensemble {
    members: Vec<[Linear; 2]>,
    /// How many members the loss runs. It takes them in turn, over and over.
    turns: usize,
    optimizer: AdamW,
    x: Tensor,
    y: Tensor,
}

impl Ensemble {
    fn new(members: usize, turns: usize) -> Ensemble {
        Ensemble {
            members: (0..members).map(|_| [Linear::new(64, 32), Linear::new(32, 10)]).collect(),
            turns,
            optimizer: AdamW::new(1e-3),
            x: Tensor::ones([64, 64]),
            y: Tensor::full(64, 1i64),
        }
    }

    /// Records the forward pass, the backward pass and the update.
    fn record(&mut self) -> Tensor {
        let Ensemble { members, turns, x, y, .. } = self;
        let (loss, grads) = value_and_grad(members, |members| loss(members, *turns, x, y));
        self.optimizer.step(&mut self.members, grads);
        loss
    }

    fn time_training(&mut self, steps: u64) -> Duration {
        time(steps, || self.record())
    }
}

fn loss(members: &[[Linear; 2]], turns: usize, x: &Tensor, y: &Tensor) -> Tensor {
    let member_loss = |[hidden, out]: &[Linear; 2]| cross_entropy(&out.forward(&hidden.forward(x).relu()), y);
    members.iter().cycle().take(turns).map(member_loss).sum()
}

/// Of whole steps: recording, hashing, launching, freeing and reading the result.
fn time(steps: u64, mut record: impl FnMut() -> Tensor) -> Duration {
    let start = Instant::now();
    for _ in 0..steps {
        let result = record();
        mark_step().unwrap();
        black_box(result.item::<f32>().unwrap());
    }
    start.elapsed()
}

fn step_of(members: usize) -> Step {
    let mut ensemble = Ensemble::new(members, members);
    let _loss = ensemble.record();
    internals::pending_step()
}

fn ops(step: &Step) -> Throughput {
    Throughput::Elements((step.graph.len() - step.graph.inputs().len()) as u64)
}

const MEMBERS: usize = 100;

const WARM_MEMBERS: usize = 4_096;

/// Each time is in nanoseconds for one call or one parameter. The runtime describes a GPU and runs nothing, so all of it is the host's.
fn warm_path(criterion: &mut Criterion) {
    let runtime = internals::unoptimized_dry_run(Config::default(), Gpu::H100);
    runtime.enter(|| {
        let mut shared = Ensemble::new(1, WARM_MEMBERS);
        let mut separate = Ensemble::new(WARM_MEMBERS, WARM_MEMBERS);
        let Ensemble { members, x, y, .. } = Ensemble::new(1, WARM_MEMBERS);
        let infer = |steps| time(steps, || loss(&members, WARM_MEMBERS, &x, &y));
        shared.time_training(2);
        separate.time_training(2);
        infer(2);

        let mut group = criterion.benchmark_group("warm");
        let mut report = |name, each_member: usize, time_steps: &mut dyn FnMut(u64) -> Duration| {
            let in_a_step = (each_member * WARM_MEMBERS) as u64;
            group.bench_function(name, |bencher| {
                bencher.iter_custom(|count| {
                    let steps = count.div_ceil(in_a_step);
                    time_steps(steps).mul_f64(count as f64 / (steps * in_a_step) as f64)
                })
            });
        };
        report("call", CALLS, &mut |steps| infer(steps));
        report("call_with_its_gradient", CALLS, &mut |steps| shared.time_training(steps));
        // Both make the same calls, so the difference is that of their parameters, each with its gradient and two moments.
        report("parameter", PARAMETERS, &mut |steps| {
            separate.time_training(steps).saturating_sub(shared.time_training(steps))
        });
    });
}

fn cold_path(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("cold");
    let target = Target::CPU.with_kernels();
    // The larger step has over a million nodes.
    for members in [MEMBERS, 10_000] {
        let mut step = step_of(members);
        group.throughput(ops(&step)).sample_size(10);
        group.bench_function(format!("cut/{}_nodes", step.graph.len()), |b| {
            b.iter(|| Pipeline::new(&target, RewriteLevel::Default).on_step(&mut step))
        });
    }
    let member = step_of(1);
    group.throughput(ops(&member));
    group.bench_function("rewrite", |b| {
        b.iter(|| internals::rewrite(black_box(&member.graph), RewriteLevel::Default, &Target::CPU))
    });
    group.bench_function("lower", |b| b.iter(|| internals::lower(black_box(&member.graph), &[])));
}

criterion_group!(benches, warm_path, cold_path);
criterion_main!(benches);
