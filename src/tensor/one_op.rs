//! A layer's whole `forward`, recorded as one op.
//!
//! It is a small [macro](super::macros) that is found as a [composite](super::call) is. Unlike a composite, it changes nothing
//! but the cost of recording: its gradient reads its intermediate values, and its checks panic at the user's line.

use std::any::{Any, TypeId};
use std::hash::Hash;
use std::sync::Arc;

use smallvec::SmallVec;

use super::macros::as_function_body;
use super::{Tensor, Traced};
use crate::ir::Function;
use crate::trace::{self, Kind, Signature, Tracing, context};

/// `one_op!((settings), [operands], [optional operands], body)` gives what `body` gives: a tensor, or an array of them. An operand
/// is a variable, or `variable = value`.
///
/// The body runs only for new settings, types or autocast, and inside a traced function. So it may depend on nothing else, and may draw
/// no random number, make no tensor from data and [check](Tensor::checked) none. Any number in it is compiled in.
macro_rules! one_op {
    (($($setting:expr),*), [$($operand:ident $(= $value:expr)?),*], [$($optional:ident = $maybe:expr),*], $body:expr) => {{
        let operands: [Option<&Tensor>; _] = [$(Some(&one_op!(@first $($value,)? $operand)),)* $($maybe),*];
        match $crate::tensor::one_op::find(|| (), ($($setting,)*), &operands) {
            Ok(kind) => $crate::tensor::one_op::Results::apply(kind, &operands),
            Err(signature) => {
                let run = $crate::tensor::one_op::Run::start(signature, &operands);
                let [$(Some($operand),)* $($optional),*] = run.operands(&operands) else { unreachable!("they are given") };
                let results = $body;
                run.finish(results, &operands)
            }
        }
    }};
    (@first $first:expr $(, $rest:expr)?) => { $first };
}
pub(crate) use one_op;

type Operands<'a> = [Option<&'a Tensor>];

#[inline(always)]
fn given<'a>(operands: &Operands<'a>) -> SmallVec<[&'a Tensor; 10]> {
    let mut given = SmallVec::new();
    operands.iter().flatten().for_each(|operand| given.push(*operand));
    given
}

/// The op, if this thread has traced it. Otherwise its signature, unless it is to be recorded op by op.
#[inline(always)]
pub fn find<F: Any>(
    _place: F,
    setting: impl Hash,
    operands: &Operands,
) -> Result<Arc<Kind>, Option<Signature>> {
    let presence = operands.iter().fold(0u16, |bits, operand| 2 * bits + u16::from(operand.is_some()));
    let given = given(operands);
    context::with(|context| {
        if context.recorder.frame.is_some() {
            return Err(None);
        }
        let setting = (setting, presence, context.autocast.map_or(0, |dtype| 1 + dtype as u8));
        let signature = Signature::new(TypeId::of::<F>(), setting, given.iter().map(|it| it.kind()));
        context.kinds.of_composite(&signature).ok_or(Some(signature))
    })
}

/// One run of a body.
pub struct Run {
    traced: Option<(Signature, Tracing)>,
    parameters: Vec<Tensor>,
}

impl Run {
    #[cold]
    pub fn start(signature: Option<Signature>, operands: &Operands) -> Run {
        let traced = signature.map(|signature| (signature, Tracing::start("")));
        let placeholder = |operand: &&Tensor| Tensor::placeholder(operand.ty(), "an operand of a layer");
        let parameters = operands.iter().flatten().filter(|_| traced.is_some()).map(placeholder).collect();
        Run { traced, parameters }
    }

    /// What the body is to use in their place.
    pub fn operands<'a, const N: usize>(
        &'a self,
        operands: &[Option<&'a Tensor>; N],
    ) -> [Option<&'a Tensor>; N] {
        let mut parameters = self.parameters.iter();
        operands.map(|operand| operand.map(|own| parameters.next().unwrap_or(own)))
    }

    #[cold]
    #[track_caller]
    pub fn finish<R: Results>(self, results: R, operands: &Operands) -> R {
        let Some((signature, tracing)) = self.traced else { return results };
        let mut traced = Traced::finish(tracing, &self.parameters, results.as_slice(), &[]);
        assert!(traced.captured.is_empty(), "a layer's op uses only its operands");
        traced.graph = traced.graph.with_scalars(&traced.scalars);
        let (body, ..) = as_function_body(&traced, |_, _| true);
        let function = trace::checked(Function::new(Function::MACRO, body, None));
        let kind = Kind::of_macro(function, results.as_slice().len(), 0);
        R::apply(context::with(|context| context.kinds.add_composite(signature, kind)), operands)
    }
}

/// What a body can give.
pub trait Results {
    fn as_slice(&self) -> &[Tensor];

    #[track_caller]
    fn apply(kind: Arc<Kind>, operands: &Operands) -> Self;
}

impl Results for Tensor {
    fn as_slice(&self) -> &[Tensor] {
        std::slice::from_ref(self)
    }

    #[inline(always)]
    fn apply(kind: Arc<Kind>, operands: &Operands) -> Tensor {
        Tensor::apply_kind(kind, &given(operands))
    }
}

impl<const N: usize> Results for [Tensor; N] {
    fn as_slice(&self) -> &[Tensor] {
        self
    }

    fn apply(kind: Arc<Kind>, operands: &Operands) -> [Tensor; N] {
        Tensor::apply_tuple_kind(kind, &given(operands)).try_into().expect("the body gave that many")
    }
}
