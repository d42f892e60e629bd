//! Collectives across processes. Each test has `mpirun` start this binary on the ignored test of the same subject.

use std::process::{Command, Output};

use markstep::checkpoint;
use markstep::parallel::{self, Group, ReduceOp, spawn};
use markstep::prelude::*;

use crate::backend::setup::{ask_for_cuda, fake_gpu_and_driver};
use crate::helpers::*;
use crate::parallel::collectives::{assert_mentions, check_every_collective, check_groups, errors};
use crate::scenarios::{actor_learner, data_parallel};

fn mpirun(processes: usize, test: &str) -> Command {
    let (mut command, test) = (Command::new("mpirun"), subprocess(&format!("parallel::processes::{test}")));
    command.args(["--oversubscribe", "--timeout", "240", "--bind-to", "none", "-n", &processes.to_string()]);
    command.args([
        "--mca",
        "btl",
        "self,tcp",
        "--mca",
        "btl_tcp_if_include",
        "lo",
        "--mca",
        "oob_tcp_if_include",
        "lo",
    ]);
    if rustix::process::geteuid().is_root() {
        command.arg("--allow-run-as-root");
    }
    command.arg(test.get_program()).args(test.get_args());
    command
}

/// What the processes printed.
#[track_caller]
fn assert_passes(processes: usize, test: &str) -> String {
    let Output { status, stdout, stderr } = mpirun(processes, test).output().unwrap();
    let printed = String::from_utf8_lossy(&stdout).into_owned();
    let passes = status.success() && printed.matches("1 passed").count() == processes;
    assert!(passes, "{printed}\n{}", String::from_utf8_lossy(&stderr));
    printed
}

#[test]
fn collectives_span_processes() {
    assert_passes(2, "collectives");
}

#[test]
#[ignore = "runs under mpirun"]
fn collectives() {
    on_devices(|_| {
        let process = parallel::process_index().unwrap();
        let ranks = spawn(0..1 + 2 * process, |world| Ok((world.rank(), world.size()))).unwrap();
        assert_eq!(ranks, [&[(0, 4)][..], &[(1, 4), (2, 4), (3, 4)]][process]);
        spawn(process..1 + 2 * process, succeeding(check_every_collective)).unwrap();
        spawn(0..2, succeeding(check_groups)).unwrap();
    });
}

#[test]
fn integers_are_reduced_as_within_a_process() {
    assert_passes(2, "integers");
}

#[test]
#[ignore = "runs under mpirun"]
fn integers() {
    // Enough for MPI's vector instructions. The bits vary, so many sums overflow and many values have the top bit.
    let of_rank = |rank: usize, dtype| {
        let bits = (1..=4 * 99).map(|i: u64| (i * (rank as u64 + 7)).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        Tensor::new(Vec::from_iter(bits)).reshape([4, 99]).cast(dtype)
    };
    let job = |world: &Group| {
        for dtype in markstep::internals::DTYPES.into_iter().filter(|dtype| dtype.is_integer()) {
            let (own, all) = (of_rank(world.rank(), dtype), || (0..4).map(|rank| of_rank(rank, dtype)));
            let sum = all().reduce(|a, b| a + b).unwrap();
            let pairs = [
                (world.all_reduce(own.clone(), ReduceOp::Sum), sum.clone()),
                (world.all_reduce(own.clone(), ReduceOp::Max), all().reduce(|a, b| a.maximum(b)).unwrap()),
                (world.all_reduce(own.clone(), ReduceOp::Min), all().reduce(|a, b| a.minimum(b)).unwrap()),
                (world.reduce_scatter(own), sum.i(world.rank())),
            ];
            let bits = |tensor: &Tensor| tensor.cast(DType::U64).to_vec::<u64>().unwrap();
            for (case, (reduced, expected)) in pairs.iter().enumerate() {
                assert!(bits(reduced) == bits(expected), "case {case} of {dtype}");
            }
        }
    };
    on_devices(|_| spawn(0..2, succeeding(job))).unwrap();
}

#[test]
fn failures_reach_other_processes() {
    assert_passes(2, "failures");
}

#[test]
#[ignore = "runs under mpirun"]
fn failures() {
    let is_first = parallel::process_index().unwrap() == 0;
    let differing = |world: &Group| {
        let _ = world.all_reduce(Tensor::zeros(3 + world.rank() / 3), ReduceOp::Sum);
        mark_step()
    };
    errors(2, differing).iter().for_each(|message| assert_mentions(message, &["f32[3]", "f32[4]", "rank 3"]));
    let panicking = |world: &Group| {
        assert!(world.rank() != 3, "broken");
        world.barrier()
    };
    assert_mentions(&errors(2, panicking)[0], &["rank 3 panicked: broken"]);
    let returning = errors(1, |world| if is_first { world.barrier() } else { Ok(()) });
    if is_first {
        assert_mentions(&returning[0], &["rank 1 has returned"]);
        let alone = on_devices(|_| spawn(0..1, |_| Ok(()))).err().map(|error| error.to_string());
        assert_mentions(&alone, &["process 1 is exiting"]);
    }
}

#[test]
fn data_parallel_gives_the_same_on_two_and_four_processes() {
    let accuracies = [2, 4].map(|processes| {
        let printed = assert_passes(processes, "data_parallel_example");
        assert!(printed.contains(&format!("of {} ranks", 8 * processes)), "{printed}");
        printed.lines().filter_map(|line| Some(line.split_once("is right")?.1.to_owned())).collect::<Vec<_>>()
    });
    assert!(accuracies[0].len() == 2 && accuracies[0] == accuracies[1], "{accuracies:?}");
}

#[test]
#[ignore = "runs under mpirun"]
fn data_parallel_example() {
    on_devices(|_| data_parallel::run()).unwrap();
}

#[test]
fn actors_and_learners_can_be_separate_processes() {
    assert!(assert_passes(2, "actor_learner_example").contains("mean return"));
}

#[test]
#[ignore = "runs under mpirun"]
fn actor_learner_example() {
    on_devices(|_| actor_learner::run()).unwrap();
}

const KILLED_AT: usize = 20;

fn counters() -> Vec<Tensor> {
    vec![Tensor::zeros(1 << 18); 4]
}

#[test]
fn a_killed_process_ends_the_job_and_the_checkpoint_is_whole() {
    let folder = tempfile::tempdir().unwrap();
    let output = mpirun(2, "saves_until_killed").current_dir(&folder).output().unwrap();
    let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(!output.status.success() && report.contains("signal 9"), "{report}");
    let mut model = counters();
    checkpoint::load(folder.path().join("model.safetensors"), &mut model).unwrap();
    let saved: Vec<f32> = model.iter().flat_map(|tensor| tensor.to_vec().unwrap()).collect();
    let steps = saved[0] as usize / 2;
    assert!((KILLED_AT - 1..=KILLED_AT).contains(&steps) && saved.iter().all(|&it| it == saved[0]));
}

#[test]
#[ignore = "runs under mpirun"]
fn saves_until_killed() {
    use rustix::process::{Signal, getpid, kill_process};
    let job = |world: &Group| {
        let mut model = counters();
        for step in 1.. {
            let change = world.all_reduce(Tensor::new(1f32), ReduceOp::Sum);
            model.iter_mut().for_each(|tensor| *tensor += &change);
            mark_step().unwrap();
            match world.rank() {
                0 => checkpoint::save("model.safetensors", &model).unwrap(),
                _ if step == KILLED_AT => kill_process(getpid(), Signal::KILL).unwrap(),
                _ => {}
            }
        }
    };
    on_devices(|_| spawn(0..1, succeeding(job))).unwrap();
}

#[test]
fn the_plugins_of_two_processes_exchange_keys_and_values() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = mpirun(2, "starts_a_runtime");
    command.env("MARKSTEP_PLUGIN", fake_gpu_and_driver(folder.path())).env("MARKSTEP_CACHE", "off");
    let Output { status, stdout, stderr } =
        ask_for_cuda(&mut command, folder.path(), "13000 2 9.0").output().unwrap();
    let printed = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
    let lines =
        ["node 0 read 1048576 of b, with errors right", "node 1 read 1048576 of a, with errors right"];
    assert!(status.success() && lines.iter().all(|line| printed.contains(line)), "{printed}");
}

#[test]
#[ignore = "runs under mpirun"]
fn starts_a_runtime() {
    assert_eq!(parallel::device_count().unwrap(), 1);
}
