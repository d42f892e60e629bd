//! A layer's whole `forward`, recorded as one op.
//!
//! It is a small [macro](super::macros) that is found as a [composite](super::call) is. Unlike a composite, it changes nothing
//! but the cost of recording: its gradient reads its intermediate values, and its checks panic at the user's line.

use std::any::{Any, TypeId};
use std::hash::Hash;

use super::Tensor;
use super::draft::{Convention, Draft, Finished};
use crate::ir::{Graph, Op};
use crate::trace::{self, Kind, Signature, context};

/// `one_op!((settings), [operands], [optional operands], body)` gives what `body` gives: a tensor, or an array of them. An operand
/// is a variable, or `variable = value`.
///
/// The body runs only for new settings, types or autocast, and inside a traced function. So it may depend on nothing else, and may draw
/// no random number and make no tensor from data. Any number in it is compiled in.
///
/// A layer starts with `weight: VALUE,`, whose type [tells its model from others](Kind::weights).
macro_rules! one_op {
    ($(weight: $weight:expr,)? ($($setting:expr),*), [$($operand:ident $(= $value:expr)?),*], [$($optional:ident = $maybe:expr),*], $body:expr) => {{
        let operands: [Option<&Tensor>; _] = [$(Some(&one_op!(@first $($value,)? $operand)),)* $($maybe),*];
        let signature = $crate::tensor::one_op::signature(|| (), ($($setting,)*), &operands);
        match $crate::tensor::one_op::apply_known(&signature, &operands) {
            Some(results) => results,
            None => {
                let run = $crate::tensor::one_op::Run::start(signature, &operands);
                let [$(Some($operand),)* $($optional),*] = run.operands(&operands) else { unreachable!("they are given") };
                let results = $body;
                run.finish(results, &operands, one_op!(@first $(Some(&$weight),)? None))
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
    _call_site: F,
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
pub fn apply_known<R: BodyOutput, const N: usize>(
    signature: &Option<Signature>,
    operands: &[Option<&Tensor>; N],
) -> Option<R> {
    let (given, count) = given(operands);
    R::apply_known(signature.as_ref()?, &given[..count])
}

/// One run of a body. It is traced if it has a signature, and otherwise recorded op by op.
pub struct Run(Option<(Signature, Draft)>);

impl Run {
    #[cold]
    pub fn start(signature: Option<Signature>, operands: &Operands) -> Run {
        Run(signature.map(|signature| (signature, Draft::new(operands.iter().flatten().map(|it| it.ty())))))
    }

    /// What the body is to use in their place.
    pub fn operands<'a, const N: usize>(
        &'a self,
        operands: &[Option<&'a Tensor>; N],
    ) -> [Option<&'a Tensor>; N] {
        let Run(Some((_, draft))) = self else { return *operands };
        let mut parameters = draft.parameters.iter();
        operands.map(|operand| operand.and_then(|_| parameters.next()))
    }

    #[cold]
    #[track_caller]
    pub fn finish<R: BodyOutput>(self, results: R, operands: &Operands, weight: Option<&Tensor>) -> R {
        let Run(Some((signature, draft))) = self else { return results };
        let separate = results.as_slice().len();
        let convention = Convention { separate, fixes_scalars: true, ..Convention::default() };
        let Finished { kind, constants, .. } = draft.finish(results.as_slice(), convention);
        assert!(constants.is_empty(), "a layer's op uses only its operands");
        let mut kind = kind.expect("a body gives a tensor");
        let operands = Vec::from_iter(operands.iter().flatten().copied());
        if let Some(op) = only_op(&kind.op.functions()[0].body).filter(|_| separate == 1) {
            kind = trace::checked(Kind::new(op.clone(), operands.iter().map(|it| it.kind())));
        }
        kind.weights = weight.map(|weight| weight.kind().type_key);
        context::with(|context| context.kinds.add_traced(signature, kind));
        R::apply_known(&signature, &operands).expect("it was just added")
    }
}

/// The op that gives a body's first result, if the body is no more than that on all of its inputs.
fn only_op(body: &Graph) -> Option<&Op> {
    let result = &body[body.outputs[0]];
    (body.len() == body.inputs().len() + 1 && result.operands[..] == *body.inputs()).then_some(&result.op)
}

/// What a body can give.
pub trait BodyOutput: Sized {
    fn as_slice(&self) -> &[Tensor];

    /// `None` if this thread has not traced the body.
    #[track_caller]
    fn apply_known(signature: &Signature, operands: &[&Tensor]) -> Option<Self>;
}

impl BodyOutput for Tensor {
    fn as_slice(&self) -> &[Tensor] {
        std::slice::from_ref(self)
    }

    #[inline(always)]
    fn apply_known(signature: &Signature, operands: &[&Tensor]) -> Option<Tensor> {
        Tensor::apply_known(signature, operands)
    }
}

impl<const N: usize> BodyOutput for [Tensor; N] {
    fn as_slice(&self) -> &[Tensor] {
        self
    }

    fn apply_known(signature: &Signature, operands: &[&Tensor]) -> Option<[Tensor; N]> {
        let kind = context::with(|context| context.kinds.of_signature(signature).cloned())?;
        Some(Tensor::apply_tuple_kind(&kind, operands).try_into().expect("the body gave that many"))
    }
}
