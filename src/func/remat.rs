//! Trades memory for time.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::autodiff::Recording;
use crate::ir::Op;
use crate::module::{Module, replaced, tensors_of};
use crate::tensor::tape::Tape;
use crate::tensor::{Tensor, Traced};
use crate::trace::{self, context};

/// `f(&inputs)`, without keeping what `f` computes on the way: the backward pass computes it again, with the same
/// random numbers. This is PyTorch's `checkpoint`.
///
/// ```
/// # use markstep::prelude::*;
/// # let (layer, x) = (Linear::new(4, 4), Tensor::ones([2, 4]));
/// let y = markstep::remat((layer.clone(), x), |(layer, x)| layer.forward(x).tanh().dropout(0.1));
/// ```
///
/// # Panics
/// If `f` captures a tensor that needs a gradient. Pass it in `inputs` instead.
#[track_caller]
pub fn remat<M>(inputs: M, f: impl Fn(&M) -> Tensor + Send + Sync + 'static) -> Tensor
where
    M: Module + Clone + Send + Sync + 'static,
{
    if trace::is_tracing() {
        let traced = Traced::of("", &[], |_| vec![f(&inputs)]);
        if traced.requests.is_empty() {
            return trace::checked(Tensor::recomputed(traced)).remove(0);
        }
        // Collectives stay where ranks can count them.
        return with_second_run(traced.captured.clone(), move |all| {
            traced.replay(&Vec::from_iter(&all)).remove(0)
        });
    }
    let (generator, is_first) = (context::generator(|it| it.clone()), AtomicBool::new(true));
    with_second_run(tensors_of(&inputs), move |tensors| {
        let _replay = (!is_first.swap(false, Ordering::Relaxed)).then(|| {
            (
                context::scoped(|it| &mut it.generator, Some(generator.clone())),
                context::scoped(|it| &mut it.draws, None),
            )
        });
        f(&replaced(inputs.clone(), tensors))
    })
}

/// As [`remat`], for a closure that may capture anything and return any module, such as the carry of a [`scan`](crate::scan).
/// This is JAX's `checkpoint`.
///
/// ```
/// # use markstep::prelude::*;
/// # let (cell, x) = (markstep::nn::LstmCell::new(4, 4), Tensor::ones([2, 4]));
/// let (hidden, memory) = markstep::recompute(|| cell.forward(&x, &(x.clone(), x.clone())));
/// ```
///
/// # Panics
/// If `f` reads a tensor or holds a collective, as it is traced.
#[track_caller]
pub fn recompute<R: Module>(f: impl Fn() -> R) -> R {
    let (_site, mut result) = (trace::attribute_to_caller(), None);
    let traced = Traced::of("recompute", &[], |_| tensors_of(result.insert(f())));
    replaced(result.expect("the function has run"), trace::checked(Tensor::recomputed(traced)))
}

#[track_caller]
fn with_second_run(inputs: Vec<Tensor>, f: impl Fn(Vec<Tensor>) -> Tensor + Send + Sync + 'static) -> Tensor {
    let output = f(inputs.iter().map(Tensor::detach).collect());
    assert!(
        !output.is_watched(),
        "remat: the function captures a tensor that needs a gradient; pass it as an input"
    );
    let needs_gradient: Vec<bool> = inputs.iter().map(|it| it.is_watched() || it.is_traced()).collect();
    let watched: Vec<Tensor> =
        inputs.iter().zip(&needs_gradient).filter(|it| *it.1).map(|it| it.0.clone()).collect();
    let count = watched.len();
    output.with_rule(&Vec::from_iter(&watched), move |gradient, _| {
        let tape = Tape::default();
        // The barrier stops the optimizers from merging the two computations or running this one early.
        let again = |(input, &needs_gradient): (&Tensor, &bool)| match needs_gradient {
            true => tape.watch(&Tensor::apply(Op::Barrier, &[input, gradient])),
            false => input.clone(),
        };
        let output = f(inputs.iter().zip(&needs_gradient).map(again).collect());
        Recording::new(tape).pull([(&output, gradient.clone())], count)
    })
}
