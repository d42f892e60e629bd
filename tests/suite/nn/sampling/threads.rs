//! What `seed` does for the other threads of a program.

use std::collections::BTreeSet;
use std::thread;

use markstep::parallel::spawn;
use markstep::prelude::*;
use markstep::{RandomStream, checkpoint, seed};

use crate::helpers::*;

fn draw() -> i64 {
    on_interpreter(|| Tensor::randint(0..1_000_000, ()).item().unwrap())
}

fn on_a_new_thread<T: Send>(body: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(body).join().unwrap())
}

/// Any other test's `seed` would reach its threads.
#[test]
#[ignore = "run in a process of its own"]
fn seeds_a_whole_program() {
    let program = |number: u64| {
        seed(number);
        let weight = on_a_new_thread(|| Linear::new(1, 1).weight.item::<f32>().unwrap());
        let first = on_a_new_thread(draw);
        on_devices(|_| spawn(0..2, succeeding(|_| seed(5)))).unwrap();
        [weight.to_bits().into(), first, on_a_new_thread(draw), on_a_new_thread(draw), draw()]
    };
    let first = program(1);
    assert_eq!(program(1), first);
    assert_eq!(BTreeSet::from_iter([first, program(2)].concat()).len(), 10);

    // The threads of a resumed run repeat, but not the numbers with which the run began.
    let file = tempfile::NamedTempFile::new().unwrap();
    seed(1);
    let at_the_start = on_a_new_thread(draw);
    draw();
    checkpoint::save_training(file.path(), &Tensor::new(0f32), &Sgd::new(0.1)).unwrap();
    let resumed = [1, 2].map(|number| {
        seed(number);
        checkpoint::resume(file.path(), &mut Tensor::new(0f32), &mut Sgd::new(0.1)).unwrap();
        on_a_new_thread(draw)
    });
    assert_eq!(resumed[0], resumed[1]);
    assert_ne!(resumed[0], at_the_start);
}

#[test]
fn new_threads_follow_the_seed_and_differ_from_each_other() {
    let (has_passed, errors) = outcome(&mut subprocess("nn::sampling::threads::seeds_a_whole_program"));
    assert!(has_passed, "{errors}");
}

#[test]
fn another_threads_seed_leaves_this_one_alone() {
    seed(1);
    let expected = [draw(), draw()];
    seed(1);
    let first = draw();
    on_a_new_thread(|| seed(2));
    assert_eq!([first, draw()], expected);
}

#[test]
fn a_split_stream_is_the_same_on_any_thread_and_in_any_order() {
    let split = || {
        seed(1);
        [RandomStream::split(), RandomStream::split()]
    };
    let [mut first, mut second] = split();
    let expected = [first.enter(|| [draw(), draw()]), second.enter(|| [draw(), draw()])];
    let own = draw();
    assert_eq!(BTreeSet::from_iter([&expected.concat()[..], &[own]].concat()).len(), 5);

    let [mut first, mut second] = split();
    assert_eq!(draw(), own);
    assert_eq!(on_a_new_thread(|| [second.enter(draw), second.enter(draw)]), expected[1]);
    assert_eq!([on_a_new_thread(|| first.enter(draw)), first.enter(draw)], expected[0]);
}

/// The numbers are those that commit 4bac219 draws.
#[test]
fn the_seeding_thread_and_its_ranks_draw_what_they_always_have() {
    on_devices(|_| {
        seed(7);
        assert_eq!(Tensor::randint(0..1_000_000, 2).to_vec::<i64>().unwrap(), [582272, 122028]);
        let ranks = spawn(0..2, |_| Ok(Tensor::randint(0..1_000_000, ()).item::<i64>()?));
        assert_eq!(ranks.unwrap(), [958161, 67406]);
    });
}
