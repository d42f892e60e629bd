//! A layer, a backward pass and an update are one node each, and nothing else shows it.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use markstep::internals::{pending_step, recorded_nodes, without_macros};
use markstep::optim::{Average, Optimizer, Rule, Step};
use markstep::parallel::{self, ReduceOp};
use markstep::prelude::*;
use markstep::{BackendKind, Runtime};

use crate::helpers::{on_interpreter, values, wave};
use crate::support::properties::runtime;

fn ensemble(members: usize) -> Vec<[Linear; 2]> {
    (0..members).map(|_| [Linear::new(4, 5), Linear::new(5, 3)]).collect()
}

/// Five calls for each member, but one fewer sum.
fn loss_of(members: &[[Linear; 2]], x: &Tensor, labels: &Tensor) -> Tensor {
    members.iter().map(|[hidden, out]| cross_entropy(&out.forward(&hidden.forward(x).relu()), labels)).sum()
}

#[test]
fn a_step_records_its_calls_and_a_few_nodes_however_many_parameters_it_has() {
    let nodes_beside_the_calls = |count: usize| {
        let (x, labels) = (wave(0.0, &[2, 4]), Tensor::new([0i64, 2]));
        let mut members = ensemble(count);
        let mut optimizer = AdamW::new(0.1);
        let mut average = Average::exponential(&members, 0.9);
        mark_step().unwrap();
        let mut total = Gradients::default();
        for _ in 0..2 {
            total += value_and_grad(&mut members, |members| loss_of(members, &x, &labels)).1;
        }
        total.scale(0.5);
        drop(total.clip_norm(1.0));
        optimizer.step(&mut members, total);
        average.update(&members);
        recorded_nodes() - 2 * (5 * count - 1)
    };
    on_interpreter(|| {
        assert_eq!(nodes_beside_the_calls(2), nodes_beside_the_calls(40));
        assert!(nodes_beside_the_calls(2) <= 12);
    });
}

#[test]
fn a_custom_gradient_costs_a_few_nodes_however_long_the_tape_is() {
    let backward_nodes = |length: usize| {
        let mut forward = 0;
        let chain = |x: &Tensor| (0..length).fold(x.clone(), |x, _| x.sin());
        let _gradient = grad(&wave(0.0, &[3]), |x| {
            let middle = chain(x);
            let loss = chain(&middle.round().with_grad([&middle], |grad, _| [grad * 2.0])).sum(..);
            forward = recorded_nodes();
            loss
        });
        recorded_nodes() - forward
    };
    on_interpreter(|| assert_eq!(backward_nodes(2), backward_nodes(50)));
}

/// How often each op that does work is in a training step whose model applies `inner` and then a batch norm.
fn ops_of_a_step(inner: fn(&Linear, &LayerNorm, &Tensor) -> Tensor) -> BTreeMap<&'static str, usize> {
    let x = wave(0.0, &[2, 4]);
    let mut model = (Linear::new(4, 4), LayerNorm::new(4), BatchNorm::new(4));
    mark_step().unwrap();
    let (_loss, gradients) = value_and_grad(&mut model, |(layer, norm, batch_norm)| {
        cross_entropy(&batch_norm.forward(&inner(layer, norm, &x)), &Tensor::new([0i64, 3]))
    });
    Sgd::new(0.1).momentum(0.9).step(&mut model, gradients);
    let graph = markstep::internals::prune(&pending_step().graph).0;
    let mut counts = BTreeMap::new();
    for (_, node) in graph.iter().filter(|(_, node)| !node.op.is_view()) {
        *counts.entry(node.op.name()).or_insert(0) += 1;
    }
    counts
}

#[test]
fn macros_expand_to_the_ops_that_would_have_been_recorded() {
    let step = || ops_of_a_step(|layer, norm, x| norm.forward(&layer.forward(x).tanh()) - x.i(0));
    on_interpreter(|| assert_eq!(step(), without_macros(step)));
}

/// It goes back through a layer once for its result and once for the values inside it, so only its sums and their factors may be more.
#[test]
fn a_second_derivative_computes_no_value_of_a_macro_again() {
    let step = || {
        let mut counts = ops_of_a_step(|layer, norm, x| {
            grad(x, |x| norm.forward(&layer.forward(x).tanh()).i(0).square().sum(..))
        });
        counts.retain(|name, _| !["add", "sub", "mul", "reduce_sum"].contains(name));
        counts
    };
    on_interpreter(|| {
        assert!(["dot", "rsqrt", "tanh"].iter().all(|name| step().contains_key(name)));
        assert_eq!(step(), without_macros(step));
    });
}

#[test]
#[should_panic(expected = "the loss depends on no parameter")]
fn a_result_of_a_layer_that_is_detached_inside_it_is_not_watched() {
    let mut model = (Linear::new(2, 2), BatchNorm::new(2));
    let _ = value_and_grad(&mut model, |(layer, norm)| {
        let _y = norm.forward(&layer.forward(&wave(0.0, &[3, 2])));
        norm.running_mean.sum(..)
    });
}

#[test]
fn a_bucket_with_no_watched_tensor_has_no_backward_collective() {
    let job = |world: &parallel::Group| {
        let gradient = grad(&Tensor::new(1f32), |w| {
            let (a, b, bank) = world.all_reduce((w * 2.0, w * 3.0, Tensor::new([1f64, 2.0])), ReduceOp::Sum);
            if world.rank() == 0 { a + b + bank.sum(..).cast(DType::F32) } else { a + b }
        });
        Ok(gradient.item::<f32>()?)
    };
    let two_devices = runtime(BackendKind::Interpreter, |config| config.cpu_devices = 2);
    assert_eq!(two_devices.enter(|| parallel::spawn(0..2, job)).unwrap(), [10.0, 10.0]);
}

#[test]
fn a_users_rule_keeps_what_it_stores_in_itself() {
    #[derive(Clone, Default, PartialEq)]
    struct RepeatsItsFirstStep(OnceLock<u32>);

    impl Rule for RepeatsItsFirstStep {
        const STATE: &[&str] = &[];

        fn update(&self, step: &Step, _: &mut [Tensor]) -> Tensor {
            step.parameter - *self.0.get_or_init(|| step.gradient.item::<f32>().unwrap() as u32)
        }
    }

    on_interpreter(|| {
        let mut x = Tensor::new(8f32);
        let mut optimizer = Optimizer::custom(RepeatsItsFirstStep::default(), 1.0);
        for slope in [1.0, 2.0, 3.0] {
            let (_, gradients) = value_and_grad(&mut x, |x| &*x * slope);
            optimizer.step(&mut x, gradients);
        }
        assert_eq!(values(&x), [5.0]);
    });
}

#[test]
fn a_weight_that_is_kept_from_each_step_keeps_its_value_and_none_of_the_others() {
    on_interpreter(|| {
        let (x, labels) = (wave(0.0, &[2, 4]), Tensor::new([0i64, 2]));
        let mut members = ensemble(40);
        let mut optimizer = AdamW::new(0.1);
        let mut history = Vec::new();
        let mut bytes = Vec::new();
        for _ in 0..6 {
            let (_, gradients) = value_and_grad(&mut members, |members| loss_of(members, &x, &labels));
            optimizer.step(&mut members, gradients);
            let weight = members[7][0].weight.clone();
            mark_step().unwrap();
            history.push((values(&(&weight + 0.0)), weight));
            bytes.push(Runtime::current().unwrap().metrics().live_bytes);
        }
        assert_eq!(bytes[5] - bytes[4], 4 * 5 * size_of::<f32>());
        for (expected, weight) in history {
            assert_eq!(values(&-weight), Vec::from_iter(expected.iter().map(|it| -it)));
        }
    });
}
