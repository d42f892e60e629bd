//! Composites, which are calls of functions.
//!
//! A warm step spends its time on the host making and hashing nodes. A composite is traced once for each set of types and
//! is then one node, whose primitives appear only when a new step is compiled.

use std::any::TypeId;
use std::hash::Hash;
use std::sync::Arc;

use super::{Tensor, Traced, without_autocast};
use crate::ir::{Attributes, Function, Op};
use crate::trace::{self, Kind, Signature, context};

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
    context::with(|context| context.kinds.add_traced(signature, kind))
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
        let kind = match context::with(|context| context.kinds.of_signature(&signature).cloned()) {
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
}
