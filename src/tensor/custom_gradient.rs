//! Gradients that are given in place of those of the ops.

use std::sync::Arc;

use super::effect::Effects;
use super::handle::Backward;
use super::record::taped;
use super::tape_contents::GradientRule;
use super::{Tensor, Traced, composite, is_autocasting, require, tape, without_autocast};
use crate::ir::{Function, Graph, Op};
use crate::trace::{self, Handle, context};

/// A custom gradient may use itself, so is traced only this deep.
const MAX_RULE_DEPTH: usize = 4;

impl Tensor {
    /// This value with a gradient of your own. `backward` is given the gradient of the result, and the result,
    /// and returns the gradient of each of `inputs`. No gradient flows through the ops that made `self`. Under
    /// [`autocast`](crate::autocast), each gradient is cast to the precision of its input.
    ///
    /// ```
    /// # use markstep::prelude::*;
    /// // Rounds on the way forward, and passes the gradient straight through.
    /// let round = |x: &Tensor| x.round().with_grad([x], |grad, _| [grad.clone()]);
    /// let gradient = grad(&Tensor::new(1.4f32), |x| round(x) * 3.0);
    /// assert_eq!(gradient.item::<f32>()?, 3.0);
    /// # Ok::<(), markstep::Error>(())
    /// ```
    #[track_caller]
    pub fn with_grad<const N: usize>(
        &self,
        inputs: [&Tensor; N],
        backward: impl Fn(&Tensor, &Tensor) -> [Tensor; N] + Send + Sync + 'static,
    ) -> Tensor {
        require!(self.dtype().is_float(), [self], "with_grad: only floats have gradients");
        // Autocast chose the dtype of this value, and so of its gradient, which the rule could not foresee.
        let dtypes = is_autocasting().then(|| inputs.map(Tensor::dtype));
        self.with_rule(&inputs, move |grad, result| {
            let own_lines = trace::attribute_to_own_lines();
            let mut gradients = backward(grad, result);
            drop(own_lines);
            for (gradient, &dtype) in gradients.iter_mut().zip(dtypes.iter().flatten()) {
                if gradient.dtype().widened() == dtype.widened() {
                    *gradient = gradient.cast(dtype);
                }
            }
            gradients.map(Some).into()
        })
    }

    /// This value, with the gradient that `surrogate` has.
    #[track_caller]
    pub(crate) fn with_grad_of(&self, surrogate: &Tensor) -> Tensor {
        composite!("with_grad_of", (), [value = self, surrogate], {
            value.with_rule(&[surrogate], |grad, _| vec![Some(grad.clone())])
        })
    }

    /// In a trace, `backward` becomes a function too. Outside one it waits on the tape for the backward pass, since a user's
    /// closure may read its arguments.
    #[track_caller]
    pub(crate) fn with_rule(
        &self,
        inputs: &[&Tensor],
        backward: impl Fn(&Tensor, &Tensor) -> Vec<Option<Tensor>> + Send + Sync + 'static,
    ) -> Tensor {
        let [result] = taped!(inputs, GradientRule::Custom(Arc::new(backward)), {
            [Tensor::from_handle(
                if self.is_traced() { self.call_with_rule(inputs, &backward) } else { self.handle.clone() },
                &[self],
            )]
        });
        result
    }

    /// Its operands are the inputs, this value, and whatever `backward` captures.
    #[track_caller]
    fn call_with_rule(&self, inputs: &[&Tensor], backward: &Backward) -> Handle {
        let depth = context::with(|context| context.recorder.rule_depth);
        let mut prints = false;
        let traced = (depth < MAX_RULE_DEPTH).then(|| {
            let _deeper = context::scoped(|context| &mut context.recorder.rule_depth, depth + 1);
            let _own_dtypes = without_autocast();
            let types = Vec::from_iter([&[self, self], inputs, &[self]].concat().into_iter().map(Tensor::ty));
            Traced::of("", &types, |x| {
                let given = backward(&x[0], &x[1]).into_iter().zip(inputs);
                prints = !Effects::take().is_empty();
                given.map(|(gradient, input)| gradient.unwrap_or_else(|| input.filled(0.0))).collect()
            })
        });
        // The tape of a gradient in this very body still has the closure.
        let traced = traced.filter(|traced| traced.requests.is_empty() && !prints);
        let captured: Vec<Tensor> =
            traced.iter().flat_map(Traced::operands).map(|it| it.imported()).collect();
        let gradient =
            trace::checked(traced.map(|traced| traced.function("gradient", &captured, 0)).transpose());

        let operands: Vec<&Tensor> = inputs.iter().copied().chain([self]).chain(&captured).collect();
        let mut identity = Graph::default();
        let ids: Vec<_> = operands.iter().map(|operand| identity.push_input(operand.ty().clone())).collect();
        identity.outputs = vec![ids[inputs.len()]];
        let name = if gradient.is_some() { "with_grad" } else { Function::UNKNOWN_GRADIENT };
        let call = Op::Call(trace::checked(Function::new(name, identity, gradient)));
        trace::record_op(&call, operands.iter().map(|it| &it.handle))
    }
}
