//! Trades memory for time.

use crate::module::{Module, replaced, tensors_of};
use crate::tensor::Effects;
use crate::tensor::{Tensor, Traced};
use crate::trace;
use crate::trace::Attribution;
use crate::transform::calls_between_collectives;

/// `f()`, without keeping what `f` computes on the way: the backward pass computes it again from what `f` captures, with the same
/// random numbers. This is `checkpoint` in PyTorch and in JAX. `f` runs once, and is traced.
///
/// ```
/// # use markstep::prelude::*;
/// # let (cell, x) = (markstep::nn::LstmCell::new(4, 4), Tensor::ones([2, 4]));
/// let (hidden, memory) = markstep::recompute(|| cell.forward(&x, &(x.clone(), x.clone())));
/// ```
///
/// A collective in `f` runs only once, so its result is kept, with whatever else is computed before it and used after it.
///
/// # Panics
/// If `f` reads a tensor.
#[track_caller]
pub fn recompute<R: Module>(f: impl Fn() -> R) -> R {
    let outer = Attribution::current();
    let _site = trace::attribute_to_caller();
    let mut effects = Effects::default();
    let mut result = None;
    let mut traced = Traced::of("recompute", &[], |_| {
        let tensors = tensors_of(result.insert(outer.apply(f)));
        effects = Effects::take();
        [tensors, effects.tensors()].concat()
    });
    traced.graph = trace::checked(calls_between_collectives("recompute", &traced.graph));
    let mut results = traced.replay(&Vec::from_iter(&traced.captured));
    effects.with_last_of(&mut results).emit();
    replaced(result.expect("the function has run"), results)
}

/// [`recompute`] of `f(&inputs)`, for a function that takes its tensors as an argument.
///
/// ```
/// # use markstep::prelude::*;
/// # let (layer, x) = (Linear::new(4, 4), Tensor::ones([2, 4]));
/// let y = markstep::remat((layer.clone(), x), |(layer, x)| layer.forward(x).tanh().dropout(0.1));
/// ```
#[track_caller]
pub fn remat<M>(inputs: M, f: impl Fn(&M) -> Tensor) -> Tensor {
    recompute(|| f(&inputs))
}
