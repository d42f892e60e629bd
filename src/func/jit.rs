//! JAX's `jit`, for a library in which all code is compiled already.
//!
//! Nothing can tell whether a Rust closure would do the same again: it may read a lock, an atomic or the clock. So the closure
//! runs at every call, and the step's hash finds the compiled program, as it does for any other code.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

/// A function that gives what `f` gives, whatever `f` captures. `f` runs at every call, and is compiled with the rest of its step.
///
/// ```
/// # use markstep::prelude::*;
/// let layer = std::sync::RwLock::new(Linear::new(4, 4));
/// let policy = markstep::jit(|x: &Tensor| layer.read().unwrap().forward(x).tanh());
/// assert_eq!(policy(&Tensor::ones([2, 4])).shape(), [2, 4]);
/// ```
pub fn jit<A, R>(f: impl Fn(&A) -> R) -> impl Fn(&A) -> R {
    f
}

/// As [`jit`], for a function that also updates some state, such as a whole training step. If `f` panics, the state is as it was.
///
/// ```
/// # use markstep::prelude::*;
/// let step = markstep::jit_mut(|(model, optimizer): &mut (Linear, AdamW), (x, y): &(Tensor, Tensor)| {
///     let (loss, grads) = value_and_grad(model, |model| cross_entropy(&model.forward(x), y));
///     optimizer.step(model, grads);
///     loss
/// });
/// let mut state = (Linear::new(4, 3), AdamW::new(Schedule::cosine(1e-2, 0.0, 10)));
/// for _ in 0..10 {
///     let loss = step(&mut state, &(Tensor::randn([8, 4]), Tensor::randint(0..3, 8)));
///     mark_step()?;
/// }
/// assert_eq!(state.1.steps(), 10);
/// # Ok::<(), markstep::Error>(())
/// ```
///
/// The old state is kept until `f` returns. So call [`mark_step`](crate::mark_step) after it, and weights are updated in place.
pub fn jit_mut<S: Clone, A, R>(f: impl Fn(&mut S, &A) -> R) -> impl Fn(&mut S, &A) -> R {
    move |state, arguments| {
        let before = state.clone();
        catch_unwind(AssertUnwindSafe(|| f(state, arguments))).unwrap_or_else(|panic| {
            *state = before;
            resume_unwind(panic)
        })
    }
}
