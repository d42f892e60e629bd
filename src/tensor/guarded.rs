//! Linear maps that look at their operand, to keep a NaN or a cancellation out of their result.
//!
//! `jvp` transposes gradient rules, and so refuses one that compares the gradient that it is given. It does not look into a
//! call that has a gradient of its own.

use super::{Tensor, Traced};
use crate::ir::{Function, Op};
use crate::trace::checked;

impl Tensor {
    /// One call of `body`. `backward` is given the result's gradient and the operands, and returns the gradients of the first
    /// operands. Neither may capture a tensor. Both are traced each time, so use it inside a composite.
    pub(crate) fn guarded<const N: usize>(
        name: &str,
        operands: [&Tensor; N],
        body: impl FnOnce([&Tensor; N]) -> Tensor,
        backward: impl FnOnce(&Tensor, [&Tensor; N]) -> Vec<Tensor>,
    ) -> Tensor {
        let types = operands.map(Tensor::ty);
        let body = Traced::of("", &types, |x| vec![body(std::array::from_fn(|i| &x[i]))]).into_body();
        let result = body.output_types().remove(0);
        // A gradient function takes the result's gradient, the result and the operands.
        let arguments = [&[&result, &result], &types[..]].concat();
        let gradient = Traced::of("", &arguments, |x| backward(&x[0], std::array::from_fn(|i| &x[2 + i])));
        let gradient = checked(Function::new("gradient", gradient.into_body(), None));
        Tensor::apply(Op::Call(checked(Function::new(name, body, Some(gradient)))), &operands)
    }
}
