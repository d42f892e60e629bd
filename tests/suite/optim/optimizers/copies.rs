//! Gradients and state among copies of a model, and among weights that are made from others.

use markstep::checkpoint;
use markstep::optim::Muon;
use markstep::prelude::*;
use tempfile::NamedTempFile;

use crate::helpers::*;

module! {
    /// Its loss is a plane, so that its momentum tells whose gradients went into it.
    #[derive(Clone)]
    struct Member { weight: Tensor, slope: f64 }
}

/// How far a member of slope 1 has gone after six steps.
const AFTER_SIX: f64 = -1.782969;

fn member(slope: f64) -> Member {
    Member { weight: Tensor::zeros([2, 2]), slope }
}

fn members(slopes: &[f64]) -> Vec<Member> {
    slopes.iter().copied().map(member).collect()
}

fn gradients(members: &mut [Member]) -> Gradients {
    value_and_grad(members, |members| members.iter().map(|it| it.weight.sum(..) * it.slope).sum()).1
}

fn momentum() -> Sgd {
    Sgd::new(0.1).momentum(0.9)
}

fn train(members: &mut [Member], optimizer: &mut Sgd, steps: usize) {
    for _ in 0..steps {
        let gradients = gradients(members);
        optimizer.step(members, gradients);
        mark_step().unwrap();
    }
}

fn trained(slopes: &[f64]) -> (Vec<Member>, Sgd) {
    let mut members = members(slopes);
    let mut optimizer = momentum();
    train(&mut members, &mut optimizer, 5);
    (members, optimizer)
}

fn resumed<M: Module>(model: &M, optimizer: &Sgd, mut fresh: M) -> (M, Sgd) {
    let file = NamedTempFile::new().unwrap();
    checkpoint::save_training(file.path(), model, optimizer).unwrap();
    let mut optimizer = momentum();
    checkpoint::resume(file.path(), &mut fresh, &mut optimizer).unwrap();
    (fresh, optimizer)
}

#[track_caller]
fn assert_at(member: &Member, expected: f64) {
    assert_close(&member.weight, &[expected; 4], 1e-5);
}

type Change = fn(&mut Vec<Member>);

#[test]
fn gradients_of_a_perturbed_copy_go_by_name() {
    let changes: [Change; 4] = [
        |copy| copy[1].weight = &copy[1].weight + &copy[0].weight,
        |copy| copy[1].weight = copy[1].weight.t(),
        |copy| copy[1].weight = copy[0].weight.clone(),
        |copy| copy[1] = member(1.0),
    ];
    on_interpreter(|| {
        for change in changes {
            let (mut members, mut optimizer) = trained(&[-100.0, 1.0]);
            let mut copy = members.clone();
            change(&mut copy);
            optimizer.step(&mut members, gradients(&mut copy));
            assert_at(&members[0], -100.0 * AFTER_SIX);
            assert_at(&members[1], AFTER_SIX);
        }
    });
}

#[test]
fn a_weight_that_is_moved_along_its_gradient_is_still_itself() {
    let loss = |(first, second): &mut (Tensor, Tensor)| (&*first * &*second).sum(..);
    on_interpreter(|| {
        let mut model = (Tensor::ones(2), Tensor::ones(2));
        let ascent = value_and_grad(&mut model, loss).1;
        let saved = model.0.clone();
        model.0 = &saved + &ascent["0"] * 0.5;
        let descent = value_and_grad(&mut model, loss).1;
        let _perturbed = std::mem::replace(&mut model.0, saved);
        Sgd::new(1.0).step(&mut model, descent);
        assert_close(&Tensor::cat([model.0, model.1], 0), &[0.0, 0.0, -0.5, -0.5], 0.0);
    });
}

#[test]
fn gradients_of_adapted_copies_add_up_by_name() {
    on_interpreter(|| {
        let mut members = members(&[1.0, 1.0]);
        gradients(&mut members);
        let mut copies = [members.clone(), members.clone()];
        let mut total = Gradients::default();
        for copy in &mut copies {
            copy[1].weight = Tensor::ones([2, 2]);
            total += gradients(copy);
        }
        assert_eq!(Vec::from_iter(total.iter().map(|(name, _)| name)), ["0.weight", "1.weight"]);
        drop(copies);
        Sgd::new(0.1).step(&mut members, total);
        assert_at(&members[1], -0.2);
    });
}

#[test]
fn a_member_without_a_gradient_does_not_get_that_of_a_dropped_one() {
    on_interpreter(|| {
        let mut members = members(&[-100.0, 1.0]);
        let (_, gradients) = value_and_grad(&mut members, |members| members[0].weight.sum(..));
        members.remove(0);
        Sgd::new(0.1).step(&mut members, gradients);
        assert_at(&members[0], 0.0);
    });
}

#[test]
fn a_new_member_of_a_resumed_run_does_not_get_a_retired_ones_state() {
    on_interpreter(|| {
        for steps in [0, 3] {
            let (mut members, mut optimizer) = trained(&[1.0, -100.0]);
            let _retired = members.pop();
            train(&mut members, &mut optimizer, steps);
            let (mut members, mut optimizer) = resumed(&members, &optimizer, vec![member(1.0)]);
            train(&mut members, &mut optimizer, steps);
            members.push(member(1.0));
            train(&mut members, &mut optimizer, 1);
            assert_at(&members[1], -0.1);
        }
    });
}

#[test]
fn a_member_that_was_replaced_before_a_save_starts_afresh() {
    on_interpreter(|| {
        let (mut model, optimizer) = trained(&[-100.0, 1.0]);
        let _best = model.clone();
        model[0] = member(1.0);
        let (mut model, mut optimizer) = resumed(&model, &optimizer, members(&[1.0, 1.0]));
        train(&mut model, &mut optimizer, 1);
        assert_at(&model[0], -0.1);
        assert_at(&model[1], AFTER_SIX);
    });
}

#[test]
fn state_resumes_in_the_part_that_was_stepped() {
    on_interpreter(|| {
        let (second, optimizer) = trained(&[-100.0]);
        let fresh = (members(&[1.0]), members(&[-100.0]));
        let ((mut first, mut second), mut optimizer) = resumed(&(members(&[1.0]), second), &optimizer, fresh);
        train(&mut first, &mut optimizer, 1);
        train(&mut second, &mut optimizer, 1);
        assert_at(&first[0], -0.1);
        assert_at(&second[0], -100.0 * AFTER_SIX);
    });
}

#[test]
fn a_resumed_run_goes_back_to_its_snapshot_as_it_would_have() {
    on_interpreter(|| {
        let (mut model, mut optimizer) = trained(&[1.0]);
        let best = model.clone();
        train(&mut model, &mut optimizer, 1);
        let mut both = (best, model);
        let (mut again, mut its_optimizer) = resumed(&both, &optimizer, (members(&[1.0]), members(&[1.0])));
        train(&mut both.0, &mut optimizer, 1);
        train(&mut again.0, &mut its_optimizer, 1);
        assert_eq!(values(&again.0[0].weight), values(&both.0[0].weight));
    });
}

#[test]
fn the_state_of_a_model_that_was_saved_elsewhere_waits_for_it() {
    on_interpreter(|| {
        let (mut other, mut optimizer) = trained(&[1.0]);
        let mut weight = Tensor::new(0f32);
        let (_, gradients) = value_and_grad(&mut weight, |weight| weight.sum(..));
        optimizer.step(&mut weight, gradients);
        let (_weight, mut optimizer) = resumed(&weight, &optimizer, Tensor::new(0f32));
        train(&mut other, &mut optimizer, 1);
        assert_at(&other[0], AFTER_SIX);
    });
}

#[test]
fn rejected_steps_and_discarded_clones_leave_no_state_behind() {
    on_interpreter(|| {
        let (mut members, mut optimizer) = trained(&[-100.0, 1.0]);
        for _ in 0..10 {
            let before = members.clone();
            train(&mut members, &mut optimizer, 1);
            members = before;
        }
        // The model's, and that of the last trial, which the next step frees.
        assert_eq!(optimizer.named_tensors().len(), 4);
        for _ in 0..10 {
            train(&mut members.clone(), &mut optimizer, 1);
        }
        assert_eq!(optimizer.named_tensors().len(), 4);
    });
}

#[test]
fn state_follows_a_weight_that_has_moved_and_is_rearranged() {
    let changes: [fn(&Tensor) -> Tensor; 3] = [
        |weight| (weight + weight.t()) / 2,
        |weight| weight.reshape([4]).clamp(-1e3, 1e3).reshape([2, 2]),
        |weight| weight.matmul(&Tensor::eye(2)),
    ];
    on_interpreter(|| {
        for change in changes {
            let (mut members, mut optimizer) = trained(&[-100.0, 1.0]);
            members.remove(0);
            members[0].weight = change(&members[0].weight);
            let (mut again, mut its_optimizer) = resumed(&members, &optimizer, vec![member(1.0)]);
            train(&mut members, &mut optimizer, 1);
            assert_at(&members[0], AFTER_SIX);
            assert_eq!(optimizer.named_tensors().len(), 1);
            train(&mut again, &mut its_optimizer, 1);
            assert_at(&again[0], AFTER_SIX);
        }
    });
}

#[test]
fn a_weight_that_is_made_from_others_does_not_get_a_dropped_ones_state() {
    let changes: [Change; 3] = [
        |members| members[0] = Member { weight: members[1].weight.t(), slope: 1.0 },
        |members| members[0] = Member { weight: (&members[1].weight + &members[2].weight) / 2, slope: 1.0 },
        |members| {
            members.remove(0);
            members[0].weight = Tensor::stack([&members[0].weight, &members[1].weight], 0).mean(0);
        },
    ];
    on_interpreter(|| {
        for change in changes {
            let (mut members, mut optimizer) = trained(&[-100.0, 1.0, 1.0]);
            change(&mut members);
            let before = values(&members[0].weight)[0];
            train(&mut members, &mut optimizer, 1);
            assert_at(&members[0], before - 0.1);
            assert_at(&members[1], AFTER_SIX);
        }
    });
}

#[test]
fn weights_that_are_blended_in_place_keep_their_state() {
    let changes: [Change; 2] = [
        |members| members[1].weight = &members[1].weight * 0.75 + &members[0].weight * 0.25,
        |members| {
            members[0].weight = (&members[0].weight + &members[1].weight) / 2;
            members[1].weight = members[0].weight.clone();
        },
    ];
    on_interpreter(|| {
        for change in changes {
            let (mut members, mut optimizer) = trained(&[1.0, 1.0]);
            change(&mut members);
            train(&mut members, &mut optimizer, 1);
            assert_at(&members[0], AFTER_SIX);
            assert_at(&members[1], AFTER_SIX);
        }
    });
}

#[test]
fn a_stack_keeps_its_state_only_if_its_members_keep_their_order() {
    fn restacked(stacked: &Tensor, places: usize) -> Tensor {
        let mut rows = Vec::from_iter(markstep::unstack(stacked).iter().map(|row| row.clamp(-1e3, 1e3)));
        rows.rotate_left(places);
        markstep::stack(&rows)
    }
    let step = |stacked: &mut Tensor, optimizer: &mut Sgd, slopes: [f32; 2]| {
        let (_, gradients) = value_and_grad(stacked, |it| (it.sum(1) * Tensor::new(slopes)).sum(..));
        optimizer.step(stacked, gradients);
    };
    let swaps: [fn(&Tensor) -> Tensor; 3] = [
        |stacked| restacked(stacked, 1),
        |stacked| stacked.index_select(0, &Tensor::new([1, 0])),
        |stacked| Tensor::cat([stacked.i(1..), stacked.i(..1)], 0),
    ];
    on_interpreter(|| {
        for swap in swaps {
            let mut stacked = markstep::stack(&[Tensor::zeros(1), Tensor::zeros(1)]);
            let mut optimizer = momentum();
            for _ in 0..6 {
                stacked = restacked(&stacked, 0);
                step(&mut stacked, &mut optimizer, [-100.0, 1.0]);
            }
            stacked = swap(&stacked);
            step(&mut stacked, &mut optimizer, [1.0, -100.0]);
            assert_close(&stacked, &[AFTER_SIX - 0.1, -100.0 * AFTER_SIX + 10.0], 1e-5);
        }
    });
}

#[test]
fn muon_keeps_the_members_of_a_stack_apart_after_some_are_picked() {
    let stack_of = |count: usize| markstep::stack(&vec![Tensor::zeros(2); count]);
    let after_a_step = |mut stacked: Tensor| {
        let (_, gradients) = value_and_grad(&mut stacked, |it| (&*it * wave(0.0, &[2, 2])).sum(..));
        Muon::new(0.1).step(&mut stacked, gradients);
        values(&stacked)
    };
    on_interpreter(|| {
        let picked = [
            stack_of(3).index_select(0, &Tensor::new([0, 2])),
            stack_of(3).i(1..),
            Tensor::cat([stack_of(1), stack_of(1)], 0),
        ];
        for stacked in picked {
            assert_eq!(after_a_step(stacked), after_a_step(stack_of(2)));
        }
    });
}

#[test]
fn clipping_gives_nan_and_not_zeros_when_the_norm_overflows() {
    on_both(|| {
        let mut gradients = Gradients::from_iter([("w".into(), Tensor::full(2, 1e20f32))]);
        assert!(!value(&gradients.clip_norm(1.0)).is_finite());
        assert!(values(&gradients["w"]).iter().all(|element| element.is_nan()));
    });
}
