//! A whole backward pass or update, recorded as one op. A [layer](super::one_op) is a macro too, but is found in another way.
//!
//! Such code is the library's own, and does the same whenever it meets the same types. So it is traced once and kept in the memo, and its
//! ops reappear only when a new step is compiled. It may stand for a million, and can take and give its arrays as [lists](TensorList).

use std::hash::Hash;
use std::sync::Arc;

use super::draft::{Convention, Draft, Finished};
use super::handle::{Argument, Mark, Marks};
use super::lineage::Lineage;
use super::tape_contents::GradientRule;
use super::{Tensor, TensorList, tape, without_autocast};
use crate::ir::{Digest, Fingerprint};
use crate::trace::memo::{Remembered, remembered};
use crate::trace::{self, Handle, Kind};
use crate::types::Type;

/// The operands of a macro.
#[derive(Default)]
pub struct Arguments {
    /// Some may be lists.
    handles: Vec<Handle>,
    /// Of each up to the last that a tape watches.
    marks: Vec<Marks>,
    types: Digest,
    /// For the macro's [kind](Kind::weights).
    weights: Option<Fingerprint>,
}

impl Arguments {
    pub fn with_capacity(count: usize) -> Arguments {
        Arguments {
            handles: Vec::with_capacity(count),
            marks: Vec::new(),
            types: Digest::default(),
            weights: None,
        }
    }

    #[inline]
    pub fn push(&mut self, tensor: &Tensor) {
        self.types.add(tensor.kind().type_key);
        self.push_of_known_type(tensor);
    }

    #[inline]
    fn push_of_known_type(&mut self, tensor: &Tensor) {
        if tensor.is_watched() {
            self.marks.resize(self.handles.len(), Marks::default());
            self.marks.push(tensor.marks.clone());
        }
        self.handles.push(tensor.handle.clone());
    }

    pub fn extend(&mut self, tensors: &TensorList) {
        self.types.add(tensors.types_key());
        match &tensors.list {
            Some(list) => self.handles.push(list.as_operand().clone()),
            None => tensors.as_slice().iter().for_each(|tensor| self.push_of_known_type(tensor)),
        }
    }

    /// Says that the arguments so far are a model's weights.
    pub fn mark_as_weights(&mut self) {
        self.weights = Some(self.types_key());
    }

    pub fn types_key(&self) -> Fingerprint {
        self.types.fingerprint()
    }

    fn iter(&self) -> impl Iterator<Item = Argument<'_>> + Clone {
        let marks = |position: usize| self.marks.get(position).map_or(&[][..], |marks| &marks.0);
        self.handles
            .iter()
            .enumerate()
            .map(move |(position, handle)| Argument { handle, marks: marks(position) })
    }
}

impl Drop for Arguments {
    fn drop(&mut self) {
        Handle::drop_all(std::mem::take(&mut self.handles));
    }
}

/// With each list as its tensors.
fn tensors_of<'a>(arguments: impl Iterator<Item = Argument<'a>>) -> Vec<Tensor> {
    let mut tensors = Vec::new();
    for Argument { handle, marks } in arguments {
        let tensor = |handle| Tensor { handle, marks: Marks(marks.into()), lineage: Lineage::default() };
        tensors.extend(handle.arrays().into_iter().map(tensor));
    }
    tensors
}

/// What a macro gives: some tensors one by one, and the rest as a list.
pub type MacroOutputs = (Vec<Tensor>, TensorList);

/// The last arguments of a macro, each of which is made only if the body reads it.
pub struct LazyArguments<'a> {
    pub count: usize,
    pub make: &'a dyn Fn(usize) -> Tensor,
}

impl LazyArguments<'_> {
    pub const NONE: Self = LazyArguments { count: 0, make: &|_| unreachable!("there are none") };
}

pub struct Macro {
    /// `None` if it gives nothing.
    kind: Option<Arc<Kind>>,
    /// Which of its optional parameters it reads. A call passes only those.
    pub reads: Vec<u32>,
    /// The data that its code made.
    constants: Vec<Tensor>,
    /// Its code's run-time scalars.
    scalars: Vec<(u64, Type)>,
}

impl Macro {
    /// Records `body(arguments ++ lazy)` as one op, whose first `separate` results come one by one. The key and the arguments'
    /// types must decide all that the body does; without a key, or inside a traced function, the body just runs.
    #[track_caller]
    pub fn call(
        key: Option<impl Hash>,
        mut arguments: Arguments,
        lazy: LazyArguments,
        separate: usize,
        body: impl FnOnce(&[Tensor]) -> Vec<Tensor>,
    ) -> MacroOutputs {
        let _site = trace::attribute_to_caller();
        let all = |arguments: &Arguments| {
            Vec::from_iter(tensors_of(arguments.iter()).into_iter().chain((0..lazy.count).map(lazy.make)))
        };
        let Some(key) = key.filter(|_| trace::makes_macros()) else {
            let _own_dtypes = without_autocast();
            let mut results = body(&all(&arguments));
            let listed = results.split_off(separate);
            return (results, listed.into());
        };
        let traced = remembered(Fingerprint::of(&(key, arguments.types_key())), || {
            let tensors = all(&arguments);
            let _own_dtypes = without_autocast();
            let draft = Draft::new(tensors.iter().map(Tensor::ty));
            let results = body(&draft.parameters);
            let optional = tensors.len() - lazy.count..tensors.len();
            let mut finished =
                draft.finish(&results, Convention { optional, separate, ..Convention::default() });
            if let Some(kind) = &mut finished.kind {
                kind.weights = arguments.weights;
            }
            Macro::from(finished)
        });
        for &number in &traced.reads {
            arguments.push_of_known_type(&(lazy.make)(number as usize));
        }
        traced.apply(arguments.iter())
    }

    /// [`call`](Macro::call) for tensors that are handed out one by one. Nothing says which operand a result comes from.
    #[track_caller]
    pub fn map(
        key: impl Hash,
        tensors: &[Tensor],
        body: impl FnOnce(&[Tensor]) -> Vec<Tensor>,
    ) -> Vec<Tensor> {
        let mut arguments = Arguments::with_capacity(tensors.len());
        tensors.iter().for_each(|tensor| arguments.push(tensor));
        let (_, results) = Macro::call(Some(key), arguments, LazyArguments::NONE, 0, body);
        let is_of_parameters =
            tensors.iter().any(|it| it.lineage.is_mixed() || it.lineage.identity().is_some());
        let lineage = if is_of_parameters { Lineage::MIXED } else { Lineage::default() };
        results.into_vec().into_iter().map(|result| Tensor { lineage: lineage.clone(), ..result }).collect()
    }

    /// The arguments end with the optional ones that it reads.
    #[track_caller]
    pub fn apply<'a>(&self, arguments: impl Iterator<Item = Argument<'a>> + Clone) -> MacroOutputs {
        let Some(kind) = &self.kind else { return MacroOutputs::default() };
        let scalars = Vec::from_iter(self.scalars.iter().map(|(bits, ty)| Tensor::splat(*bits, ty)));
        let own = self.constants.iter().chain(&scalars).map(Tensor::as_argument);
        // Each is borrowed again, for no longer than the scalars live.
        #[expect(clippy::map_identity)]
        let operands = arguments.map(|it| -> Argument { it }).chain(own);
        let is_watched = operands.clone().any(|it| it.marks.iter().any(Mark::is_open));
        let (separate, list) = trace::record_results(kind, operands.clone().map(|it| it.handle));
        let separate_count = separate.len();
        let mut results = Vec::from_iter(separate.into_iter().map(Tensor::plain));
        if !is_watched {
            return (results, TensorList::of(list));
        }
        // A mark is part of a tensor, so each needs its own.
        results.extend(TensorList::of(list).into_vec());
        let rule = GradientRule::Of(kind.clone());
        if operands.clone().any(|it| it.handle.is_list()) {
            let operands = tensors_of(operands);
            tape::record_rule(&rule, operands.iter().map(Tensor::as_argument), &mut results);
        } else {
            tape::record_rule(&rule, operands, &mut results);
        }
        let listed = results.split_off(separate_count);
        (results, listed.into())
    }
}

impl From<Finished> for Macro {
    fn from(Finished { kind, reads, constants, scalars }: Finished) -> Macro {
        Macro { kind: kind.map(Arc::new), reads, constants, scalars }
    }
}

impl Remembered for Macro {
    fn size(&self) -> usize {
        self.kind.as_ref().map_or(0, |kind| kind.op.functions()[0].body.len())
    }
}
