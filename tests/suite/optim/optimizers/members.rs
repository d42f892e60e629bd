//! State belongs to a parameter, wherever in a model that is.

use std::collections::BTreeMap;

use markstep::checkpoint::{self, Weights};
use markstep::optim::{Average, Lbfgs};
use markstep::parallel::{Group, Mesh, Published, spawn, unshard};
use markstep::prelude::*;
use tempfile::NamedTempFile;

use crate::helpers::*;

module! {
    /// Its loss is a line, so that its momentum tells whose gradients went into it.
    #[derive(Clone)]
    struct Member { weight: Tensor, slope: f64 }
}

fn member(slope: f64) -> Member {
    Member { weight: Tensor::new(0f32), slope }
}

fn loss(members: &mut [Member]) -> Tensor {
    members.iter().map(|member| &member.weight * member.slope).sum()
}

fn momentum() -> Sgd {
    Sgd::new(0.1).momentum(0.9)
}

fn train(members: &mut [Member], optimizer: &mut Sgd, steps: usize) {
    for _ in 0..steps {
        let (_, gradients) = value_and_grad(members, loss);
        optimizer.step(members, gradients);
        mark_step().unwrap();
    }
}

/// Members with the slopes -100, 1 and 7, after five steps.
fn trained() -> (Vec<Member>, Sgd) {
    let mut members = vec![member(-100.0), member(1.0), member(7.0)];
    let mut optimizer = momentum();
    train(&mut members, &mut optimizer, 5);
    (members, optimizer)
}

/// Requires each member to be where it would be after its number of steps alone.
#[track_caller]
fn assert_as_if_alone(members: &[Member], steps: &[i32]) {
    assert_eq!(members.len(), steps.len());
    for (member, &steps) in members.iter().zip(steps) {
        let distance: f64 = (1..=steps).map(|step| 1.0 - 0.9f64.powi(step)).sum();
        assert_close(&member.weight, &[-member.slope * distance], 1e-5);
    }
}

fn clamp(members: &mut [Member]) {
    for member in members {
        member.weight = member.weight.clamp(-1e3, 1e3);
    }
}

/// Leaves each weight as it is, but computes it from all of them.
fn mix(members: &mut [Member]) {
    let all = Tensor::stack(members.iter().map(|member| &member.weight), 0);
    for (index, member) in members.iter_mut().enumerate() {
        member.weight = all.i(index);
    }
}

type Change = fn(&mut Vec<Member>);

/// Each with the number of steps that every member has had after one more.
const CHANGES: &[(&str, Change, &[i32])] = &[
    ("removed", |members| drop(members.remove(0)), &[6, 6]),
    ("inserted", |members| members.insert(0, member(3.0)), &[1, 6, 6, 6]),
    ("swapped", |members| members.swap(0, 2), &[6, 6, 6]),
    ("sorted", |members| members.sort_by(|a, b| a.slope.abs().total_cmp(&b.slope.abs())), &[6, 6, 6]),
    ("replaced", |members| members[1] = member(3.0), &[6, 1, 6]),
    ("cloned", |members| members.insert(0, members[2].clone()), &[6, 6, 6, 6]),
    ("overwritten by a clone", |members| members[0] = members[1].clone(), &[6, 6, 6]),
    ("clamped", |members| clamp(members), &[6, 6, 6]),
    ("assigned", |members| assign_and_reverse(members), &[6, 6, 6]),
    ("mixed", |members| mix(members), &[6, 6, 6]),
    ("removed, clamped and evaluated", remove_and_clamp, &[6, 6]),
    ("reversed and cast", reverse_and_cast, &[6, 6, 6]),
    ("reversed and loaded", reverse_and_load, &[6, 6, 6]),
    ("carried through a loop and reversed", carry_and_reverse, &[6, 6, 6]),
];

fn assign_and_reverse(members: &mut [Member]) {
    for member in members.iter_mut() {
        member.weight.assign(Tensor::new(value(&member.weight) as f32));
    }
    members.reverse();
}

fn remove_and_clamp(members: &mut Vec<Member>) {
    members.remove(0);
    clamp(members);
    mark_step().unwrap();
}

fn reverse_and_load(members: &mut Vec<Member>) {
    members.reverse();
    let file = NamedTempFile::new().unwrap();
    checkpoint::save(file.path(), members).unwrap();
    checkpoint::load(file.path(), members).unwrap();
}

fn carry_and_reverse(members: &mut Vec<Member>) {
    (*members, ()) = markstep::scan(members, &Tensor::zeros(2), |members, _| (members, ()));
    members.reverse();
}

fn reverse_and_cast(members: &mut Vec<Member>) {
    members.reverse();
    members.cast_floats(DType::F64);
}

#[test]
fn state_follows_its_parameter() {
    on_interpreter(|| {
        for (name, change, steps) in CHANGES {
            println!("{name}");
            let (mut members, mut optimizer) = trained();
            change(&mut members);
            train(&mut members, &mut optimizer, 1);
            assert_as_if_alone(&members, steps);
            assert_eq!(optimizer.named_tensors().len(), members.len());
            train(&mut members, &mut optimizer, 1);
            assert_as_if_alone(&members, &Vec::from_iter(steps.iter().map(|steps| steps + 1)));
        }
    });
}

#[test]
fn state_stays_with_a_parameter_that_is_scaled_by_a_norm_of_all() {
    on_interpreter(|| {
        let mut weights = vec![Tensor::zeros(2), Tensor::zeros(2)];
        let mut optimizer = momentum();
        let (_, gradients) = value_and_grad(&mut weights, |weights| (&weights[0] * 10 + &weights[1]).sum(..));
        optimizer.step(&mut weights, gradients);
        weights.reverse();
        let largest = Tensor::cat(&weights, 0).abs().max(..);
        for weight in &mut weights {
            *weight /= &largest;
        }
        let (_, gradients) = value_and_grad(&mut weights, |weights| (&weights[0] + &weights[1] * 10).sum(..));
        optimizer.step(&mut weights, gradients);
        assert_close(&Tensor::cat(&weights, 0), &[-0.29, -0.29, -2.9, -2.9], 1e-6);
    });
}

/// What `resume` makes of a save, in members that start from zero.
fn resumed(members: &[Member], optimizer: &Sgd) -> (Vec<Member>, Sgd) {
    let file = NamedTempFile::new().unwrap();
    checkpoint::save_training(file.path(), members, optimizer).unwrap();
    let mut members = Vec::from_iter(members.iter().map(|it| member(it.slope)));
    let mut optimizer = momentum();
    checkpoint::resume(file.path(), &mut members, &mut optimizer).unwrap();
    (members, optimizer)
}

#[test]
fn members_may_change_just_before_a_save_or_just_after_a_resume() {
    on_interpreter(|| {
        for (name, change, steps) in CHANGES {
            println!("{name}");
            let (mut members, optimizer) = trained();
            let (mut changed_later, mut its_optimizer) = resumed(&members, &optimizer);
            change(&mut changed_later);
            train(&mut changed_later, &mut its_optimizer, 1);
            assert_as_if_alone(&changed_later, steps);

            change(&mut members);
            let (mut members, mut optimizer) = resumed(&members, &optimizer);
            train(&mut members, &mut optimizer, 1);
            assert_as_if_alone(&members, steps);
            assert_eq!(optimizer.named_tensors().len(), members.len());
        }
    });
}

#[test]
fn state_follows_a_model_that_is_sharded_published_or_broadcast() {
    on_devices(|_| {
        let (mut members, mut optimizer) = trained();
        Mesh::new([("data", 2)]).unwrap().fully_shard(&mut members, "data");
        members = Published::new(&unshard(members).unwrap()).unwrap().latest().to_vec();
        members.swap(0, 1);
        train(&mut members, &mut optimizer, 1);
        let job = |world: &Group| {
            let mut members = world.broadcast(members.clone(), 0);
            members.swap(1, 2);
            train(&mut members, &mut optimizer.clone(), 1);
            assert_as_if_alone(&members, &[7, 7, 7]);
        };
        spawn(0..2, succeeding(job)).unwrap();
    });
}

#[test]
fn state_stays_with_a_weight_that_is_quantized_between_steps() {
    on_interpreter(|| {
        let mut weight = Tensor::zeros(32);
        let mut optimizer = momentum();
        for _ in 0..2 {
            weight = weight.quantize(markstep::Quantization::Q8_0).unwrap();
            let (_, gradients) = value_and_grad(&mut weight, |weight| weight.sum(..));
            optimizer.step(&mut weight, gradients);
        }
        assert_close(&weight, &[-0.29; 32], 1e-3);
    });
}

#[test]
fn state_goes_when_its_parameter_is_dropped() {
    on_interpreter(|| {
        let mut members = BTreeMap::new();
        let mut optimizer = momentum();
        for number in 0..400 {
            members.insert(number, Tensor::new(0f32));
            members.remove(&(number - 4));
            let (_, gradients) = value_and_grad(&mut members, |members| members.values().sum());
            optimizer.step(&mut members, gradients);
            mark_step().unwrap();
        }
        assert_eq!(optimizer.named_tensors().len(), 4);

        members.pop_first();
        let file = NamedTempFile::new().unwrap();
        checkpoint::save_training(file.path(), &members, &optimizer).unwrap();
        assert_eq!(Weights::open(file.path()).unwrap().iter().len(), 3);
        let contents = String::from_utf8_lossy(&std::fs::read(file.path()).unwrap()).into_owned();
        assert_eq!(contents.matches("momentum_buffer").count(), 3);
    });
}

#[test]
fn a_parameter_keeps_its_state_while_it_is_unused_or_set_aside() {
    on_interpreter(|| {
        let (mut members, mut optimizer) = trained();
        let aside = members.remove(0);
        for _ in 0..3 {
            let (_, gradients) = value_and_grad(&mut members, |members| loss(&mut members[1..]));
            optimizer.step(&mut members, gradients);
            clamp(&mut members);
        }
        members.push(aside);
        train(&mut members, &mut optimizer, 1);
        assert_as_if_alone(&members, &[6, 9, 6]);
    });
}

fn step_alone(member: &mut Member, optimizer: &mut Sgd) {
    let (_, gradients) = value_and_grad(member, |member| &member.weight * member.slope);
    optimizer.step(member, gradients);
}

#[test]
fn one_optimizer_steps_parts_with_the_same_names_in_turn() {
    let changes: [fn(&mut [Member]); 3] = [|_| {}, clamp, mix];
    on_interpreter(|| {
        for change in changes {
            let mut members = vec![member(-100.0), member(1.0)];
            let mut optimizer = momentum();
            for round in 0..6 {
                for member in &mut members {
                    step_alone(member, &mut optimizer);
                }
                change(&mut members);
                if round == 3 {
                    (members, optimizer) = resumed(&members, &optimizer);
                }
            }
            assert_as_if_alone(&members, &[6, 6]);
        }
    });
}

#[test]
fn a_part_resumes_beside_a_twin_that_is_not_trained() {
    on_interpreter(|| {
        let mut members = vec![member(-100.0), member(1.0)];
        let mut optimizer = momentum();
        step_alone(&mut members[1], &mut optimizer);
        let (mut members, mut optimizer) = resumed(&members, &optimizer);
        step_alone(&mut members[1], &mut optimizer);
        assert_as_if_alone(&members, &[0, 2]);
    });
}

#[test]
fn a_clone_of_a_model_trains_apart_from_it() {
    on_interpreter(|| {
        let (mut members, mut optimizer) = trained();
        let mut clone = members.clone();
        for _ in 0..3 {
            train(&mut members, &mut optimizer, 1);
            train(&mut clone, &mut optimizer, 1);
        }
        assert_as_if_alone(&members, &[8, 8, 8]);
        assert_eq!(optimizer.named_tensors().len(), 6);
    });
}

#[test]
fn a_model_that_goes_back_to_a_snapshot_keeps_its_state() {
    on_interpreter(|| {
        let mut members = vec![member(1.0)];
        let mut optimizer = momentum();
        let mut average = Average::equal(&members);
        train(&mut members, &mut optimizer, 1);
        average.update(&members);
        let snapshot = members.clone();
        train(&mut members, &mut optimizer, 1);
        members = snapshot;
        train(&mut members, &mut optimizer, 1);
        average.update(&members);
        assert_close(&members[0].weight, &[-0.1 - 0.271], 1e-6);
        assert_close(&average.module[0].weight, &[-0.1 - 0.271 / 2.0], 1e-6);
        assert_eq!(optimizer.named_tensors().len(), 1);
    });
}

#[test]
fn two_optimizers_may_share_a_parameter() {
    on_interpreter(|| {
        let mut members = vec![member(1.0), member(2.0)];
        let mut optimizers = [momentum(), momentum()];
        for _ in 0..2 {
            for optimizer in &mut optimizers {
                train(&mut members, optimizer, 1);
            }
            mix(&mut members);
        }
        assert_close(&members[0].weight, &[-2.0 * 0.29], 1e-6);
    });
}

#[test]
fn gradients_follow_their_members() {
    let changes: [(Change, &[f64]); 5] = [
        (|members| members.swap(0, 2), &[7.0, 1.0, -100.0]),
        (|members| drop(members.remove(0)), &[1.0, 7.0]),
        (|members| members.insert(0, member(3.0)), &[0.0, -100.0, 1.0, 7.0]),
        (|members| members.insert(2, member(3.0)), &[-100.0, 1.0, 0.0, 7.0]),
        (|members| mix(members), &[-100.0, 1.0, 7.0]),
    ];
    on_interpreter(|| {
        // After the change, this many members have a second gradient.
        for ((change, first), used) in changes.into_iter().flat_map(|it| [0, 2, 3].map(|used| (it, used))) {
            let mut members = vec![member(-100.0), member(1.0), member(7.0)];
            let mut total = value_and_grad(&mut members[..], loss).1;
            mark_step().unwrap();
            change(&mut members);
            let used = used.min(members.len());
            if used > 0 {
                total += value_and_grad(&mut members, |members| loss(&mut members[..used])).1;
            }
            Sgd::new(1.0).step(&mut members, total);
            for (index, member) in members.iter().enumerate() {
                let second = if index < used { member.slope } else { 0.0 };
                assert_eq!(value(&member.weight), -first[index] - second, "{first:?}, {used} used");
            }
        }
    });
}

#[test]
fn gradients_of_another_copy_of_a_model_go_by_name() {
    on_interpreter(|| {
        let mut copies = [(); 3].map(|()| vec![member(1.0), member(2.0)]);
        let mut total = Gradients::default();
        for copy in &mut copies[1..] {
            total += value_and_grad(&mut copy[..], loss).1;
        }
        Sgd::new(1.0).step(&mut copies[0], total);
        assert_eq!([0, 1].map(|index| value(&copies[0][index].weight)), [-2.0, -4.0]);
    });
}

#[test]
fn an_average_may_be_of_separate_runs() {
    on_interpreter(|| {
        let mut average = Average::equal(&vec![member(0.0)]);
        for slope in [1.0, 2.0, 6.0] {
            let mut members = vec![member(slope)];
            train(&mut members, &mut Sgd::new(1.0), 1);
            average.update(&members);
        }
        assert_eq!(value(&average.module[0].weight), -3.0);
    });
}

#[test]
fn an_average_follows_its_members() {
    on_interpreter(|| {
        let mut members = vec![member(-100.0), member(1.0)];
        let mut optimizer = Sgd::new(1.0);
        let mut average = Average::equal(&members);
        let changes: [Change; 4] = [
            |_| {},
            |members| members.swap(0, 1),
            |members| members[1] = member(3.0),
            |members| members.insert(0, members[1].clone()),
        ];
        for change in changes {
            change(&mut members);
            train(&mut members, &mut optimizer, 1);
            average.update(&members);
        }
        let averages = average.module.iter().map(|member| (member.slope, value(&member.weight)));
        assert_eq!(Vec::from_iter(averages), [(3.0, -4.5), (1.0, -2.5), (3.0, -4.5)]);
    });
}

#[test]
fn lbfgs_follows_its_members() {
    let loss = |members: &mut Vec<Member>| -> Tensor {
        members.iter().map(|it| (&it.weight * it.slope).exp() - &it.weight * 5).sum()
    };
    on_interpreter(|| {
        let [still, moved] = [0, 1].map(|places| {
            let mut members = vec![member(1.0), member(2.0), member(3.0)];
            let mut optimizer = Lbfgs::new(&members).iterations(3).history(4).learning_rate(0.5);
            optimizer.step(&mut members, loss).unwrap();
            members.rotate_left(places);
            optimizer.step(&mut members, loss).unwrap();
            members.rotate_right(places);
            Tensor::stack(members.iter().map(|member| &member.weight), 0)
        });
        assert_close(&moved, &values(&still), 1e-5);

        let mut members = vec![member(1.0), member(2.0)];
        let mut optimizer = Lbfgs::new(&members).history(4).strong_wolfe(true);
        optimizer.step(&mut members, loss).unwrap();
        members = vec![member(5.0)];
        members[0].weight += 0.1;
        optimizer.step(&mut members, loss).unwrap();
        assert_close(&members[0].weight, &[0.0], 1e-3);
    });
}
