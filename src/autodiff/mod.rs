//! Differentiation, in reverse and forward mode. Rules are ordinary tensor code, so gradients are lazy, and can be
//! differentiated again.

mod backward;
mod closed_tape;
mod collective;
mod control_flow;
mod conv;
mod dependence;
mod dynamic;
mod forward;
mod gradients;
mod macro_tape;
mod parameters;
mod rules;

pub use closed_tape::ClosedTape;
use closed_tape::Pulled;
pub use gradients::Gradients;
pub use parameters::Owners;
use parameters::Parameters;

use crate::ir::Digest;
use crate::module::{Module, Path};
use crate::tensor::tape::Tape;
use crate::tensor::{Tensor, require};
use crate::trace::{self, Label};

/// The loss of a model, and its gradient for each parameter that it depends on.
///
/// The model's pending tensors are evaluated first, so that a fresh model's first step is the same program
/// as its second. [`value_and_grad_aux`] also returns other values.
///
/// # Panics
/// Unless the loss is a single float that depends on some parameter.
#[track_caller]
pub fn value_and_grad<M: Module + ?Sized>(
    model: &mut M,
    loss: impl FnOnce(&mut M) -> Tensor,
) -> (Tensor, Gradients) {
    let tape = Tape::default();
    let mut pending = Vec::new();
    let mut shardings = Vec::new();
    let mut count = 0;
    let mut digest = Digest::default();
    model.visit_mut(&mut Path::default(), &mut |path, tensor| {
        if path.trains(tensor) {
            shardings.extend(tensor.sharding().map(|sharding| (count, sharding)));
            tensor.lineage.identify();
            digest.add((path.name_hash(), tensor.lineage.address()));
            tape.watch_in_place(tensor);
            count += 1;
        } else if !tensor.is_watched() && tensor.is_pending() {
            pending.push(tensor.clone());
        }
    });
    pending.extend(tape.pending_inputs());
    let parameters = Parameters::of(model, digest.fingerprint());
    if trace::checks_nan() {
        model.visit(&mut Path::default(), &mut |path, tensor| {
            trace::label(tensor.handle(), Label::Parameter(path.name().into()));
        });
    }
    // They stay pending if this fails, so the next evaluation reports the error.
    let _ = Tensor::evaluate(&pending, "value_and_grad");
    drop(pending);

    let loss = loss(model);
    let (unit, is_reached) = (unit_gradient("value_and_grad", &loss), tape.number_of(&loss).is_some());
    assert!(
        is_reached,
        "value_and_grad: the loss depends on no parameter; run the forward pass inside the closure"
    );
    let Pulled { reached, mut gradients } =
        ClosedTape::new(tape).pull_as_list([(&loss, unit)], count as usize);
    for (number, sharding) in shardings {
        if let Ok(position) = reached.numbers.binary_search(&number) {
            let gradient = &mut gradients.to_mut()[position];
            *gradient = gradient.sharded(&sharding);
        }
    }
    (loss.without_lineage(), Gradients::of(&parameters, &reached, gradients))
}

/// As [`value_and_grad`], for a function that returns something else beside its loss, such as logits or a new state. This is
/// JAX's `has_aux`.
#[track_caller]
pub fn value_and_grad_aux<M: Module + ?Sized, T>(
    model: &mut M,
    loss: impl FnOnce(&mut M) -> (Tensor, T),
) -> ((Tensor, T), Gradients) {
    let mut auxiliary = None;
    let (loss, gradients) = value_and_grad(model, |model| {
        let (loss, other) = loss(model);
        auxiliary = Some(other);
        loss
    });
    ((loss, auxiliary.expect("the function has run")), gradients)
}

/// The gradient of `f` at `x`, which is zero if `f` depends on `x` only through integers or not at all. Calls can be
/// nested, for higher orders.
///
/// ```
/// # use markstep::prelude::*;
/// let derivative = |x: &Tensor| grad(x, |x| x.pow(3));
/// assert_eq!(grad(&Tensor::new(2f32), derivative).item::<f32>()?, 12.0);
/// # Ok::<(), markstep::Error>(())
/// ```
///
/// # Panics
/// Unless `x` is float and `f` returns a single float.
#[track_caller]
pub fn grad(x: &Tensor, f: impl FnOnce(&Tensor) -> Tensor) -> Tensor {
    x.require_float("grad");
    let tape = Tape::default();
    let y = f(&tape.watch(x));
    let gradient = ClosedTape::new(tape).pull([(&y, unit_gradient("grad", &y))], 1).remove(0);
    gradient.unwrap_or_else(|| x.filled(0.0)).without_lineage()
}

/// `f(inputs)`, and a function from a gradient of that result to the gradient of each input. An input that the
/// result does not depend on gets zeros.
///
/// # Panics
/// Unless the inputs and the result are floats.
#[track_caller]
pub fn vjp<F: FnOnce(&[Tensor]) -> Tensor>(
    inputs: &[Tensor],
    f: F,
) -> (Tensor, impl Fn(&Tensor) -> Vec<Tensor> + use<F>) {
    for input in inputs {
        input.require_float("vjp");
    }
    let tape = Tape::default();
    let inputs: Vec<Tensor> = inputs.iter().map(|input| tape.watch(input)).collect();
    let output = f(&inputs);
    output.require_float("vjp");
    let (recording, result, site) = (ClosedTape::new(tape), output.clone(), std::panic::Location::caller());
    let pullback = move |gradient: &Tensor| {
        let (expected, given) = (output.ty(), gradient.ty());
        assert!(
            expected == given,
            "vjp at {site}: the gradient must have the result's type, got {expected} and {given}"
        );
        let gradients = recording.pull([(&output, gradient.clone())], inputs.len());
        inputs
            .iter()
            .zip(gradients)
            .map(|(input, gradient)| gradient.unwrap_or_else(|| input.filled(0.0)).without_lineage())
            .collect()
    };
    (result, pullback)
}

#[track_caller]
pub(crate) fn unit_gradient(op: &str, loss: &Tensor) -> Tensor {
    let fits = loss.numel() == 1 && loss.dtype().is_float();
    require!(fits, [loss], "{op}: the function must return one float");
    loss.filled(1.0)
}
