//! Threads and devices: `spawn`, shared tensors and published weights.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use markstep::parallel::{self, Group, Published, ReduceOp, on_device, spawn};
use markstep::prelude::*;
use markstep::{BackendKind, Error};

use crate::helpers::*;
use crate::support::properties::runtime;

#[test]
fn independent_jobs_return_their_results_and_share_one_compile() {
    on_devices(|runtime| {
        let counts = spawn([6, 1, 4, 3], |world| {
            let mut count = Tensor::new(0f32);
            for _ in 0..[1, 2, 3, 50][world.rank()] {
                count += 1.0;
                mark_step()?;
            }
            Ok((count, parallel::device(), world.size()))
        });
        let counts: Vec<_> =
            counts.unwrap().iter().map(|(count, device, size)| (value(count), *device, *size)).collect();
        assert_eq!(counts, [(1.0, 6, 4), (2.0, 1, 4), (3.0, 4, 4), (50.0, 3, 4)]);
        assert_eq!(runtime.metrics().compiles, 1);
        assert_eq!((parallel::world().size(), parallel::device(), parallel::device_count()), (1, 0, Ok(8)));
    });
}

#[test]
fn replicas_with_one_seed_share_weights_but_not_masks() {
    let draw = |reseeds: bool| {
        markstep::seed(7);
        let job = |_: &Group| {
            if reseeds {
                markstep::seed(0);
            }
            Ok((values(&Linear::new(4, 4).weight), values(&Tensor::ones(64).dropout(0.5))))
        };
        [spawn(0..2, job).unwrap(), spawn(0..2, job).unwrap()]
    };
    on_devices(|_| {
        for reseeds in [true, false] {
            let [first, second] = draw(reseeds);
            assert!(first[0].0 == first[1].0 && first[0].1 != first[1].1);
            assert_eq!(first == second, reseeds);
            assert_eq!([first, second], draw(reseeds));
        }
    });
}

#[test]
fn a_wrong_device_is_a_clear_error() {
    on_devices(|_| {
        let message = |devices: &[usize]| spawn(devices.to_vec(), |_| Ok(())).unwrap_err().to_string();
        assert!(message(&[0, 8]).contains("no device 8, as the cpu devices are 0..8; MARKSTEP_CPU_DEVICES"));
        assert!(message(&[1, 1]).contains("listed twice") && message(&[]).contains("at least one"));
        assert!(matches!(spawn(0.., |_| Ok(())), Err(Error::Device(_))));
        assert!(matches!(on_device(8, || ()), Err(Error::Device(_))));
    });
}

#[test]
fn spawn_reports_the_rank_that_failed_first() {
    let job = |world: &Group| {
        if world.rank() == 2 { Ok("x".parse::<u8>().map(drop)?) } else { Ok(world.barrier()?) }
    };
    let error = on_devices(|_| spawn(0..4, job)).unwrap_err();
    assert_eq!(error.to_string(), "rank 2 failed: invalid digit found in string");
}

#[test]
fn spawns_run_at_once_nested_or_side_by_side() {
    let sums = |devices: std::ops::Range<usize>| {
        let job = |world: &Group| {
            let step = |_| value(&world.all_reduce(Tensor::new(parallel::device() as f32), ReduceOp::Sum));
            Ok((0..50).map(step).sum::<f64>() / 50.0)
        };
        spawn(devices, job).unwrap()
    };
    on_devices(|runtime| {
        let results = std::thread::scope(|scope| {
            [0..4, 4..8, 2..6, 2..6]
                .map(|set| scope.spawn(|| runtime.enter(|| sums(set))))
                .map(|it| it.join().unwrap())
        });
        assert_eq!(results, [[6.0; 4], [22.0; 4], [14.0; 4], [14.0; 4]]);
        let nested = spawn([0, 4], |_| Ok(sums(parallel::device()..parallel::device() + 2))).unwrap();
        assert_eq!(nested, [[1.0; 2], [9.0; 2]]);
    });
}

#[test]
fn a_rank_can_join_a_collective_from_another_device() {
    let job = |world: &Group| {
        Ok(on_device(7, || world.all_reduce(Tensor::new(2) * 3, ReduceOp::Sum) + 1)?.item::<i32>()?)
    };
    assert_eq!(on_devices(|_| spawn(0..2, job)).unwrap(), [13, 13]);
}

#[test]
fn cpu_devices_share_one_copy_of_a_tensor() {
    on_devices(|runtime| {
        let data = Tensor::new(vec![1f32; 1 << 20]);
        let sums = spawn(0..8, |world| Ok(value(&(data.sum(..) + world.rank())))).unwrap();
        assert_eq!(sums[7], f64::from((1 << 20) + 7));
        assert!(runtime.metrics().peak_bytes < 6 << 20, "{}", runtime.metrics());
    });
}

#[test]
fn an_update_never_overwrites_what_another_device_reads() {
    on_devices(|_| {
        let mut here = Tensor::new(vec![1f32; 1 << 16]);
        for step in 1..50 {
            // Still queued or running when the next line gives `here` up.
            let there =
                on_device(1, || (0..20).fold(here.clone(), |x, _| x.cumsum(0).minimum(&here))).unwrap();
            here += 1.0;
            mark_step().unwrap();
            assert_eq!(value(&there.max(..)), f64::from(step));
        }
    });
}

#[test]
fn eight_threads_hammer_shared_tensors_and_a_small_cache() {
    let runtime = runtime(BackendKind::Pjrt, |config| (config.cpu_devices, config.cache_entries) = (8, 12));
    let slots: Vec<_> = (0..4).map(|_| std::sync::Mutex::new((Tensor::new([0f32; 3]), 0.0))).collect();
    let job = |world: &Group| {
        for turn in 0..300 {
            // Pending, running or finished, on any device: whatever the last thread left.
            let (shared, expected) = slots[(turn + world.rank()) % 4].lock().unwrap().clone();
            let next = shared + 1.0;
            *slots[turn * 3 % 4].lock().unwrap() = (next.clone(), expected + 1.0);
            if turn % 2 == 0 {
                mark_step().unwrap();
            }
            assert_eq!(values(&next), [expected + 1.0; 3]);
        }
    };
    runtime.enter(|| spawn(0..8, succeeding(job))).unwrap();
}

#[test]
fn readers_see_only_whole_versions_in_order() {
    on_devices(|_| {
        let initial = vec![Tensor::new([0f32; 64]); 6];
        let (published, is_done) = (Published::new(&initial).unwrap(), AtomicBool::new(false));
        let job = |world: &Group| {
            if world.rank() == 0 {
                let mut model = initial.clone();
                for number in 1..=300 {
                    model.iter_mut().for_each(|tensor| *tensor += 1.0);
                    assert_eq!(published.publish(&model), Ok(number));
                }
                return is_done.store(true, Relaxed);
            }
            let (first, mut last) = (published.latest(), 0);
            while !is_done.load(Relaxed) {
                let version = published.latest();
                assert!(std::mem::replace(&mut last, version.number()) <= version.number());
                assert_eq!(values(&Tensor::cat(&*version, 0)), [version.number() as f64; 6 * 64]);
            }
            assert_eq!(values(&first[5]), [first.number() as f64; 64]);
        };
        spawn(0..4, succeeding(job)).unwrap();
    });
}
