//! Independent jobs, whose matching steps run as one.

use std::sync::Mutex;
use std::sync::mpsc::channel;

use markstep::parallel::{JobError, Jobs, device, jobs};
use markstep::prelude::*;
use markstep::{BackendKind, checkpoint};
use proptest::prelude::any;

use crate::helpers::*;
use crate::support::dynamic::jobs_equal_solo_runs;
use crate::support::properties::runtime;

struct Run {
    model: Mlp,
    optimizer: AdamW,
}

impl Run {
    fn new(number: usize) -> Run {
        markstep::seed(number as u64);
        Run { model: mlp(&[4, 8, 3]), optimizer: AdamW::new(1e-2 / (1 + number) as f64) }
    }

    /// Its last loss.
    fn train(&mut self, steps: usize) -> f64 {
        let step = |_| {
            let loss = |model: &mut Mlp| {
                cross_entropy(&forward(model, &Tensor::randn([6, 4])), &Tensor::new([0, 1, 2, 0, 1, 2]))
            };
            train(&mut self.model, &mut self.optimizer, loss)
        };
        (0..steps).map(step).last().unwrap()
    }
}

fn unwrapped<T>(outcomes: markstep::Result<Vec<Result<T, JobError>>>) -> Vec<T> {
    outcomes.unwrap().into_iter().map(Result::unwrap).collect()
}

#[test]
fn random_jobs_give_what_each_does_alone() {
    for_cases(30, any::<[u8; 32]>(), |bytes| jobs_equal_solo_runs(BackendKind::Interpreter, &bytes));
}

#[test]
fn jobs_of_any_length_share_launches_and_give_their_own_losses() {
    let job = |number: usize| Ok(Run::new(number).train(10 + number));
    let solo = on_interpreter(|| Vec::from_iter((0..16).map(|number| job(number).unwrap())));
    on_xla(|runtime| {
        assert_close(&Tensor::new(unwrapped(jobs(0..16, job))), &solo, 1e-5);
        let metrics = runtime.metrics();
        // Alone they take 280.
        assert!(metrics.launches < 140 && metrics.donations > 0, "{metrics}");
    });
}

#[test]
fn a_job_that_fails_panics_or_hangs_does_not_stop_the_others() {
    within_a_minute(|| {
        let (ended, all_ended) = channel();
        let all_ended = Mutex::new(all_ended);
        let job = |number: usize| {
            let mut run = Run::new(number);
            run.train(2);
            match number {
                0 => return Err("it gave up".into()),
                1 => panic!("it lost its way"),
                2 => _ = cross_entropy(&Tensor::zeros([1, 3]), &Tensor::new([7])).item::<f32>()?,
                3 => all_ended.lock().unwrap().iter().take(4).for_each(drop),
                _ => {}
            }
            let loss = run.train(5);
            ended.send(()).unwrap();
            Ok(loss)
        };
        let outcomes = on_interpreter(|| jobs(0..8, job)).unwrap();
        let errors =
            Vec::from_iter(outcomes[..3].iter().map(|outcome| outcome.as_ref().unwrap_err().to_string()));
        assert_eq!(errors[..2], ["it gave up", "the job panicked: it lost its way"]);
        assert!(errors[2].contains("label 7 is out of range"), "{}", errors[2]);
        for (number, outcome) in outcomes.into_iter().enumerate().skip(3) {
            assert_close(
                &Tensor::new(outcome.unwrap()),
                &[on_interpreter(|| Run::new(number).train(7))],
                1e-5,
            );
        }
    });
}

#[test]
fn jobs_spread_over_devices_and_report_their_progress() {
    runtime(BackendKind::Interpreter, |config| config.cpu_devices = 3).enter(|| {
        let mut last = None;
        let barrier = std::sync::Barrier::new(4);
        let job = |number| {
            barrier.wait();
            Run::new(number).train(3);
            if number == 5 { Err("no".into()) } else { Ok(device()) }
        };
        let outcomes =
            Jobs::new().on([1, 2]).at_once(2).run_watched(0..8, job, |progress| last = Some(progress));
        let devices = std::collections::BTreeSet::from_iter(outcomes.unwrap().into_iter().flatten());
        assert_eq!(Vec::from_iter(devices), [1, 2]);
        let last = last.unwrap();
        assert_eq!([last.total, last.ended, last.failed, last.steps], [8, 8, 1, 24]);
        assert!(Jobs::new().on([3]).run([()], Ok).is_err());
        assert!(jobs(0..0, Ok).unwrap().is_empty());
    });
}

#[test]
fn each_job_has_a_seed_of_its_own_whatever_runs_beside_it() {
    let draws = |at_once| {
        markstep::seed(3);
        on_interpreter(|| unwrapped(Jobs::new().at_once(at_once).run(0..4, |_| Ok(value(&Tensor::rand(()))))))
    };
    let together = draws(4);
    assert_eq!(together, draws(1));
    assert!(together[1..].iter().all(|&draw| draw != together[0]));
}

#[test]
fn each_job_saves_and_resumes() {
    let folder = tempfile::tempdir().unwrap();
    let path = |number: usize| folder.path().join(format!("{number}.safetensors"));
    on_interpreter(|| {
        let whole = unwrapped(jobs(0..4, |number| Ok(Run::new(number).train(6))));
        unwrapped(jobs(0..4, |number| {
            let mut run = Run::new(number);
            run.train(3);
            Ok(checkpoint::save_training(path(number), &run.model, &run.optimizer)?)
        }));
        let resumed = unwrapped(jobs(0..4, |number| {
            let mut run = Run::new(number);
            checkpoint::resume(path(number), &mut run.model, &mut run.optimizer)?;
            Ok(run.train(3))
        }));
        assert_close(&Tensor::new(resumed), &whole, 1e-6);
    });
}

#[test]
fn a_dataset_that_some_jobs_share_is_not_copied_for_each() {
    on_xla(|runtime| {
        let sets = [0.0, 1.0].map(|phase| wave(phase, &[1 << 18, 4]));
        let job = |number: usize| {
            let mut run = Run::new(number);
            let loss =
                |model: &mut Mlp| forward(model, &sets[number % 2].i(&Tensor::new([3, 9]))).square().mean(..);
            Ok((0..4).map(|_| train(&mut run.model, &mut run.optimizer, loss)).sum::<f64>())
        };
        let losses = Tensor::new(unwrapped(jobs(0..8, job)));
        let peak = runtime.metrics().peak_bytes;
        assert!(peak < 3 * (4 << 20), "{peak}");
        assert_close(&losses, &Vec::from_iter((0..8).map(|number| job(number).unwrap())), 1e-5);
    });
}
