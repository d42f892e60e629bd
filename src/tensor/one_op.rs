//! A layer's whole `forward`, recorded as one op.
//!
//! It is a small [macro](super::macros) that is found as a [composite](super::call) is. Unlike a composite, it changes nothing
//! but the cost of recording: its gradient reads its intermediate values, and its checks panic at the user's line.

use std::any::{Any, TypeId};
use std::hash::Hash;

use super::macros::as_function_body;
use super::{Tensor, Traced};
use crate::ir::{Function, Graph, Op};
use crate::trace::{self, Kind, Signature, Tracing, context};

/// `one_op!((settings), [operands], [optional operands], body)` gives what `body` gives: a tensor, or an array of them. An operand
/// is a variable, or `variable = value`.
///
/// The body runs only for new settings, types or autocast, and inside a traced function. So it may depend on nothing else, and may draw
/// no random number and make no tensor from data. Any number in it is compiled in.
macro_rules! one_op {
    (($($setting:expr),*), [$($operand:ident $(= $value:expr)?),*], [$($optional:ident = $maybe:expr),*], $body:expr) => {{
        let operands: [Option<&Tensor>; _] = [$(Some(&one_op!(@first $($value,)? $operand)),)* $($maybe),*];
        let signature = $crate::tensor::one_op::signature(|| (), ($($setting,)*), &operands);
        match $crate::tensor::one_op::apply_known(&signature, &operands) {
            Some(results) => results,
            None => {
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

/// Those that are given, at the start of the array, and their number.
#[inline(always)]
fn given<'a, const N: usize>(operands: &[Option<&'a Tensor>; N]) -> ([&'a Tensor; N], usize) {
    let mut given = [operands[0].expect("the first is not optional"); N];
    let mut count = 0;
    for operand in operands.iter().flatten() {
        given[count] = operand;
        count += 1;
    }
    (given, count)
}

/// `None` inside a traced function.
#[inline(always)]
pub fn signature<F: Any, const N: usize>(
    _place: F,
    setting: impl Hash,
    operands: &[Option<&Tensor>; N],
) -> Option<Signature> {
    let autocast = context::with(|context| context.recorder.makes_macros().then_some(context.autocast))?;
    let presence = operands.iter().fold(0, |bits, operand| 2 * bits + u32::from(operand.is_some()));
    let circumstances = presence << 8 | autocast.map_or(0, |dtype| 1 + dtype as u32);
    let (given, count) = given(operands);
    Some(Signature::new(
        TypeId::of::<F>(),
        (setting, circumstances),
        given[..count].iter().map(|it| it.kind()),
    ))
}

#[track_caller]
#[inline(always)]
pub fn apply_known<R: Results, const N: usize>(
    signature: &Option<Signature>,
    operands: &[Option<&Tensor>; N],
) -> Option<R> {
    let (given, count) = given(operands);
    R::apply_known(signature.as_ref()?, &given[..count])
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
        if traced.is_some() {
            context::with(|context| {
                context.recorder.frame.iter_mut().for_each(|frame| frame.is_shared = true)
            });
        }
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
        let operands = Vec::from_iter(operands.iter().flatten().copied());
        let kind = match only_op(&traced.graph) {
            Some(op) => trace::checked(Kind::new(op.clone(), operands.iter().map(|it| it.kind()))),
            None => {
                let (body, ..) = as_function_body(&traced, |_, _| true);
                let function = trace::checked(Function::new(Function::MACRO, body, None));
                Kind::of_macro(function, results.as_slice().len(), 0)
            }
        };
        let _kept = context::with(|context| context.kinds.add_composite(signature, kind));
        R::apply_known(&signature, &operands).expect("it was just added")
    }
}

/// The op, if the graph is no more than that on all of its inputs.
fn only_op(graph: &Graph) -> Option<&Op> {
    let &[output] = &graph.outputs[..] else { return None };
    let is_alone = graph.len() == graph.inputs().len() + 1 && graph[output].operands[..] == *graph.inputs();
    is_alone.then_some(&graph[output].op)
}

/// What a body can give.
pub trait Results: Sized {
    fn as_slice(&self) -> &[Tensor];

    /// `None` if this thread has not traced the body.
    #[track_caller]
    fn apply_known(signature: &Signature, operands: &[&Tensor]) -> Option<Self>;
}

impl Results for Tensor {
    fn as_slice(&self) -> &[Tensor] {
        std::slice::from_ref(self)
    }

    #[inline(always)]
    fn apply_known(signature: &Signature, operands: &[&Tensor]) -> Option<Tensor> {
        Tensor::apply_known(signature, operands)
    }
}

impl<const N: usize> Results for [Tensor; N] {
    fn as_slice(&self) -> &[Tensor] {
        self
    }

    fn apply_known(signature: &Signature, operands: &[&Tensor]) -> Option<[Tensor; N]> {
        let kind = context::with(|context| context.kinds.of_composite(signature).cloned())?;
        Some(Tensor::apply_tuple_kind(&kind, operands).try_into().expect("the body gave that many"))
    }
}
