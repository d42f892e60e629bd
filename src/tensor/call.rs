//! Composites and custom gradients, which are calls of functions.
//!
//! A warm step spends its time on the host making and hashing nodes. A composite is traced once for each set of types and
//! is then one node, whose primitives appear only when a new step is compiled.

use std::any::TypeId;
use std::hash::Hash;
use std::sync::Arc;

use super::handle::Backward;

use super::record::taped;
use super::tape;
use super::taped::Rule;
use super::{Tensor, Traced, is_autocasting, require, without_autocast};
use crate::ir::{Attributes, Function, Graph, Op};
use crate::trace::{self, Handle, Kind, Signature, context};

/// A custom gradient may use itself, so is traced only this deep.
const MAX_RULE_DEPTH: usize = 4;

/// `composite!(name, (settings), [operands], body)` is [`Tensor::composite`], with the same variables inside the body as
/// outside it. An operand may also be given as `variable = value`.
macro_rules! composite {
    ($name:expr, ($($setting:ident),*), [$($operand:ident $(= $value:expr)?),*], $body:expr) => {
        Tensor::composite($name, ($($setting,)*), [$(&composite!(@first $($value,)? $operand)),*], |($($setting,)*), [$($operand),*]| $body)
    };
    (@first $first:expr $(, $rest:expr)?) => { $first };
}
pub(crate) use composite;

/// A call of `body`, which this thread then knows by its signature.
#[track_caller]
#[cold]
fn trace_composite(
    name: &str,
    signature: Signature,
    operands: &[&Tensor],
    body: &dyn Fn(&[Tensor]) -> Vec<Tensor>,
) -> Arc<Kind> {
    let _anew = context::scoped(|context| &mut context.recorder.rule_depth, 0);
    let _own_dtypes = without_autocast();
    let traced = Traced::of("", &Vec::from_iter(operands.iter().map(|it| it.ty())), body);
    let kinds = operands.iter().map(|operand| operand.kind());
    let kind = Function::new(name, traced.into_body(), None).and_then(|it| Kind::new(Op::Call(it), kinds));
    let kind = kind.expect("a composite uses only its operands");
    context::with(|context| context.kinds.add_composite(signature, kind))
}

impl Tensor {
    /// A call of `body(setting, operands)`. The operands must be known to suit it, and whatever numbers it uses are
    /// compiled in. The setting may hash up to five words, and must decide the name.
    #[track_caller]
    #[inline]
    pub(crate) fn composite<const N: usize, S: Hash + Copy, F>(
        name: &str,
        setting: S,
        operands: [&Tensor; N],
        body: F,
    ) -> Tensor
    where
        F: Fn(S, [&Tensor; N]) -> Tensor + 'static,
    {
        const { assert!(size_of::<F>() == 0, "the body may capture nothing") };
        let signature =
            Signature::new(TypeId::of::<F>(), setting, operands.iter().map(|operand| operand.kind()));
        if let Some(result) = Tensor::apply_known(&signature, &operands) {
            return result;
        }
        let trace = |x: &[Tensor]| vec![body(setting, std::array::from_fn(|i| &x[i]))];
        Tensor::apply_kind(&trace_composite(name, signature, &operands, &trace), &operands)
    }

    /// As [`composite`](Tensor::composite), with any number of operands and of results. The gradient of a call with
    /// several results computes its whole body again.
    #[track_caller]
    pub(crate) fn composite_of_lists<S: Hash + Copy, F>(
        name: &str,
        setting: S,
        operands: &[&Tensor],
        body: F,
    ) -> Vec<Tensor>
    where
        F: Fn(S, &[Tensor]) -> Vec<Tensor> + 'static,
    {
        const { assert!(size_of::<F>() == 0, "the body may capture nothing") };
        let signature =
            Signature::new(TypeId::of::<F>(), setting, operands.iter().map(|operand| operand.kind()));
        let kind = match context::with(|context| context.kinds.of_composite(&signature).cloned()) {
            Some(kind) => kind,
            None => trace_composite(name, signature, operands, &|x| body(setting, x)),
        };
        Tensor::apply_any_kind(&kind, operands)
    }

    /// One call of `body`, as a function that a target's kernel may claim by its name and its attributes. The body can capture
    /// no tensor. It is traced each time, so use this inside a composite.
    #[track_caller]
    pub(crate) fn claimable(
        name: &str,
        attributes: Attributes,
        operands: &[&Tensor],
        body: impl FnOnce(&[Tensor]) -> Vec<Tensor>,
    ) -> Vec<Tensor> {
        let traced = Traced::of("", &Vec::from_iter(operands.iter().map(|it| it.ty())), body);
        let function = trace::checked(Function::with_attributes(name, attributes, traced.into_body(), None));
        let kind = trace::checked(Kind::new(Op::Call(function), operands.iter().map(|it| it.kind())));
        Tensor::apply_any_kind(&kind.into(), operands)
    }

    #[track_caller]
    fn apply_any_kind(kind: &Arc<Kind>, operands: &[&Tensor]) -> Vec<Tensor> {
        if kind.op.is_tuple() {
            Tensor::apply_tuple_kind(kind, operands)
        } else {
            vec![Tensor::apply_kind(kind, operands)]
        }
    }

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
            let mut gradients = backward(grad, result);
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
        let [result] = taped!(inputs, Rule::Custom(Arc::new(backward)), {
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
        let traced = (depth < MAX_RULE_DEPTH).then(|| {
            let _deeper = context::scoped(|context| &mut context.recorder.rule_depth, depth + 1);
            let _own_dtypes = without_autocast();
            let types = Vec::from_iter([&[self, self], inputs, &[self]].concat().into_iter().map(Tensor::ty));
            Traced::of("", &types, |x| {
                let given = backward(&x[0], &x[1]).into_iter().zip(inputs);
                given.map(|(gradient, input)| gradient.unwrap_or_else(|| input.filled(0.0))).collect()
            })
        });
        // The tape of a gradient in this very body still has the closure.
        let traced = traced.filter(|traced| traced.requests.is_empty());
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
