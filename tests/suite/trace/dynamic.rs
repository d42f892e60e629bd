//! Dynamic batching: steps whose wiring keeps changing, and loops over routed rows.

use markstep::prelude::*;
use markstep::{BackendKind, Error, Runtime};
use proptest::prelude::any;

use crate::helpers::*;
use crate::support::dynamic::{Choices, changing_wiring_equals_recorded, routed_rows_equal_recorded};
use crate::support::properties::runtime;

#[test]
fn random_wiring_gives_what_was_recorded() {
    for_cases(effort(5, 40), any::<[u8; 16]>(), |bytes| {
        changing_wiring_equals_recorded(BackendKind::Interpreter, &bytes, 12)
    });
}

#[test]
fn random_routing_gives_what_was_recorded() {
    for_cases(effort(40, 150), any::<[u8; 16]>(), |bytes| {
        routed_rows_equal_recorded(BackendKind::Interpreter, &bytes, 3)
    });
}

/// The compiles so far after each step, and each step's loss.
fn history<M: Module>(
    runtime: &Runtime,
    steps: usize,
    new: fn() -> M,
    loss: impl Fn(&M, &mut Choices) -> Tensor,
) -> (Vec<u64>, Vec<f64>) {
    markstep::seed(1);
    let mut model = new();
    let mut optimizer = AdamW::new(1e-3);
    let mut choices = Choices::new(&[]);
    let step = |_| {
        let loss = runtime.enter(|| train(&mut model, &mut optimizer, |model| loss(model, &mut choices)));
        (runtime.metrics().compiles, loss)
    };
    (0..steps).map(step).unzip()
}

/// Checks the losses against the recorded steps', and that no step after the first `early` compiles.
#[track_caller]
fn settles<M: Module>(
    backend: BackendKind,
    early: usize,
    new: fn() -> M,
    loss: impl Fn(&M, &mut Choices) -> Tensor,
) -> u64 {
    let steps = early + 15;
    let (compiles, losses) = history(&runtime(backend, |_| {}), steps, new, &loss);
    let (recorded_compiles, expected) =
        history(&runtime(BackendKind::Interpreter, |it| it.dynamic_batching = false), steps, new, &loss);
    assert_close(&Tensor::new(losses), &expected, 1e-4);
    assert_eq!(compiles[early - 1], compiles[steps - 1], "{compiles:?}");
    assert!(recorded_compiles[early - 1] < recorded_compiles[steps - 1], "the recorded steps settle too");
    compiles[steps - 1]
}

fn word(choices: &mut Choices) -> Tensor {
    Tensor::new([choices.below(4) as i64])
}

fn tree((words, inner): &(Embedding, Linear), leaves: usize, choices: &mut Choices) -> Tensor {
    fn grow(words: &Embedding, inner: &Linear, leaves: usize, choices: &mut Choices) -> Tensor {
        if leaves == 1 {
            return words.forward(&word(choices));
        }
        let left = 1 + choices.below(leaves - 1);
        let children = [left, leaves - left].map(|leaves| grow(words, inner, leaves, choices));
        (inner.forward(&Tensor::cat(&children, 1)) + &children[0] + &children[1]).tanh()
    }
    grow(words, inner, leaves, choices)
}

fn tree_model() -> (Embedding, Linear) {
    (Embedding::new(4, 4), Linear::new(8, 4))
}

fn forest(model: &(Embedding, Linear), choices: &mut Choices) -> Tensor {
    (0..10).map(|_| cross_entropy(&tree(model, 3 + choices.below(4), choices), &word(choices))).sum()
}

#[test]
fn new_trees_stop_compiling() {
    settles(BackendKind::Pjrt, 6, tree_model, forest);
}

#[test]
fn ragged_sequences_stop_compiling() {
    settles(
        BackendKind::Interpreter,
        10,
        || (Embedding::new(4, 4), Linear::new(4, 4)),
        |(words, cell), choices| {
            let mut total = Tensor::zeros(());
            for _ in 0..10 {
                let mut state = Tensor::zeros([1, 4]);
                for _ in 0..2 + choices.below(9) {
                    state = (cell.forward(&state) + words.forward(&word(choices))).tanh();
                    total += cross_entropy(&state, &word(choices));
                }
            }
            total
        },
    );
}

#[test]
fn dropped_layers_stop_compiling_and_keep_their_weights() {
    settles(
        BackendKind::Interpreter,
        30,
        || mlp(&[4; 17]),
        |layers, choices| {
            let kept = layers.iter().filter(|_| choices.below(3) > 0);
            kept.fold(wave(0.0, &[2, 4]), |x, layer| &x + layer.forward(&x).tanh()).square().mean(..)
        },
    );
}

#[test]
fn routed_experts_are_one_program_from_the_first_step() {
    let compiles = settles(
        BackendKind::Pjrt,
        2,
        || Vec::from_iter((0..8).map(|_| mlp(&[4, 6, 4]))),
        |experts, choices| {
            let x = wave(0.0, &[40, 4]);
            // The first experts get most, and the last often none.
            let gate =
                Tensor::new(Vec::from_iter((0..40).map(|_| choices.below(8).min(choices.below(9)) as i64)));
            let mut y = x.zeros_like();
            for (number, expert) in experts.iter().enumerate() {
                let mask = gate.eq(number);
                y = y.index_put([&mask], forward(expert, &x.i(&mask)), false);
            }
            (y - x).square().mean(..)
        },
    );
    assert!(compiles <= 3, "{compiles}");
}

#[test]
fn evaluating_new_trees_stops_compiling_and_takes_few_launches() {
    let runtime = runtime(BackendKind::Interpreter, |_| {});
    let model = tree_model();
    let mut choices = Choices::new(&[]);
    let mut evaluate = || {
        let roots = Vec::from_iter((0..20).map(|_| tree(&model, 3 + choices.below(9), &mut choices)));
        runtime.enter(mark_step).unwrap();
        assert!(roots.iter().all(|root| root.to_vec::<f32>().unwrap().len() == 4));
        runtime.metrics()
    };
    let early = (0..8).map(|_| evaluate()).last().unwrap();
    let late = (0..8).map(|_| evaluate()).last().unwrap();
    assert_eq!(late.compiles, early.compiles);
    assert!(late.launches - early.launches <= 8 * 3, "{late}");
}

#[test]
fn wiring_that_stops_changing_gets_a_program_of_its_own() {
    let runtime = runtime(BackendKind::Interpreter, |_| {});
    history(&runtime, 6, tree_model, forest);
    let mut model = tree_model();
    let mut optimizer = AdamW::new(1e-3);
    let mut launches = || {
        let before = runtime.metrics();
        runtime.enter(|| train(&mut model, &mut optimizer, |model| forest(model, &mut Choices::new(&[7]))));
        let after = runtime.metrics();
        after.step_hits + after.step_misses - before.step_hits - before.step_misses
    };
    let steps = Vec::from_iter((0..10).map(|_| launches()));
    assert!(steps[0] > 4 && steps[9] == 1, "{steps:?}");
}

#[test]
fn a_bad_index_in_a_cell_names_its_line() {
    let runtime = runtime(BackendKind::Interpreter, |_| {});
    history(&runtime, 6, tree_model, forest);
    let mut model = tree_model();
    model.0.weight = Tensor::zeros([3, 4]);
    let (loss, _) =
        runtime.enter(|| value_and_grad(&mut model, |model| forest(model, &mut Choices::new(&[]))));
    let Err(Error::Data(message)) = runtime.enter(|| loss.item::<f32>()) else {
        panic!("the bad index was taken")
    };
    assert!(
        message.contains("dynamic.rs") && message.ends_with("index 3 is out of range for size 3"),
        "{message}"
    );
}

#[test]
fn a_scatter_among_a_members_rows_is_not_grouped() {
    let lens = [3, 5, 7, 9];
    let part = |len| Tensor::zeros([len, 1]).index_add(0, &Tensor::new([0]), &Tensor::ones([1, 1]));
    let expected = Vec::from_iter(lens.iter().flat_map(|&len| (0..len).map(|row| f64::from(row == 0))));
    on_interpreter(|| assert_close(&Tensor::cat(lens.map(part), 0), &expected, 0.0));
}

#[test]
fn a_penalty_on_a_gradient_reaches_routed_experts() {
    let gradients = |is_batched| {
        runtime(BackendKind::Interpreter, |it| it.dynamic_batching = is_batched).enter(|| {
            markstep::seed(1);
            let mut experts = mlp(&[4; 6]);
            let gate = Tensor::new(Vec::from_iter((0..20).map(|row| row * row % 7 % 5)));
            let total = |experts: &Mlp, x: &Tensor| {
                let part = |(number, expert): (usize, &Linear)| expert.forward(&x.i(&gate.eq(number))).tanh();
                Tensor::cat(experts.iter().enumerate().map(part), 0).sum(..)
            };
            let (_, grads) = value_and_grad(&mut experts, |experts| {
                markstep::grad(&wave(0.0, &[20, 4]), |x| total(experts, x)).square().sum(..)
            });
            Vec::from_iter(grads.named_tensors().iter().flat_map(|(_, it)| it.to_vec::<f64>().unwrap()))
        })
    };
    assert_close(&Tensor::new(gradients(true)), &gradients(false), 1e-5);
}

#[test]
fn a_result_that_no_cell_reads_can_still_be_read() {
    let runtime = runtime(BackendKind::Interpreter, |_| {});
    history(&runtime, 6, tree_model, forest);
    runtime.enter(|| {
        let rows = Tensor::new([1f32, 2.0, 3.0]);
        let (last, sums) = markstep::scan(&Tensor::zeros(()), &rows, |sum, row| (&sum + &row, sum + row));
        let _ = value_and_grad(&mut tree_model(), |model| forest(model, &mut Choices::new(&[9])) * &last);
        assert_close(&sums, &[1.0, 3.0, 6.0], 0.0);
    });
}

#[test]
fn jobs_with_the_same_new_trees_stop_compiling() {
    let runtime = runtime(BackendKind::Interpreter, |_| {});
    // Another width, since a tape that any test's thread has traced is compiled as it is.
    let model = || (Embedding::new(4, 5), Linear::new(10, 5));
    let job = |_| Ok(history(&runtime, 50, model, forest).0);
    let compiles = runtime.enter(|| markstep::parallel::jobs(0..2, job)).unwrap().remove(0).unwrap();
    // The jobs' updates may yet meet, or part, for the first time.
    assert!(compiles[49] <= compiles[29] + 2, "{compiles:?}");
}

#[test]
fn experts_that_no_group_takes_are_left_to_padding() {
    let compiles = |is_on| {
        let loss = |experts: &Mlp, choices: &mut Choices| {
            let x = wave(0.0, &[64, 4]);
            let gate = Tensor::new(Vec::from_iter((0..64).map(|_| choices.below(experts.len()) as i64)));
            let part = |(number, expert): (usize, &Linear)| expert.forward(&x.i(&gate.eq(number))).cumsum(0);
            Tensor::cat(experts.iter().enumerate().map(part), 0).square().mean(..)
        };
        history(
            &runtime(BackendKind::Interpreter, |it| it.dynamic_batching = is_on),
            30,
            || mlp(&[4; 9]),
            loss,
        )
        .0
    };
    assert_eq!(compiles(true), compiles(false));
}
