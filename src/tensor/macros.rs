//! A whole backward pass or update, recorded as one op.
//!
//! Such code is the library's own, and does the same whenever it meets the same types. So it is traced once, and its ops
//! reappear only when a new step is compiled. A composite does that for a few ops; a macro may stand for a million, and it can take and
//! give its arrays as [lists](TensorList).

use std::hash::Hash;
use std::sync::Arc;

use super::handle::{Argument, Mark, Marks};
use super::lineage::Lineage;
use super::tape;
use super::taped::Rule;
use super::{Tensor, TensorList, Traced, without_autocast};
use crate::ir::{Digest, EntityRef, Fingerprint, Function, Graph, Id, Op, PerNode};
use crate::trace::context::Scope;
use crate::trace::memo::{Remembered, remembered};
use crate::trace::{self, Handle, Kind, Tracing};
use crate::types::{Axes, DType, Site, Type};

/// The operands of a macro.
#[derive(Default)]
pub struct Arguments {
    /// Some may be lists.
    handles: Vec<Handle>,
    /// Of each up to the last that a tape watches.
    marks: Vec<Marks>,
    types: Digest,
}

impl Arguments {
    pub fn with_capacity(count: usize) -> Arguments {
        Arguments { handles: Vec::with_capacity(count), marks: Vec::new(), types: Digest::default() }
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
pub type Results = (Vec<Tensor>, TensorList);

/// How many arguments are made only if the body reads them, and what makes each.
pub type Optional<'a> = (usize, &'a dyn Fn(usize) -> Tensor);

pub const NO_OPTIONAL: Optional = (0, &|_| unreachable!("there are none"));

pub struct Macro {
    /// `None` if it gives nothing.
    kind: Option<Arc<Kind>>,
    /// Which of its optional parameters it reads. A call passes only those.
    pub reads: Vec<u32>,
    /// The data that its code made.
    constants: Vec<Tensor>,
    /// Its code's run-time scalars.
    numbers: Vec<(u64, Type)>,
}

impl Macro {
    /// Records `body(arguments ++ optional)` as one op, whose first `separate` results come one by one. The key and the arguments'
    /// types must decide all that the body does; without a key, or inside a traced function, the body just runs.
    #[track_caller]
    pub fn call(
        key: Option<impl Hash>,
        mut arguments: Arguments,
        (optional_count, optional): Optional,
        separate: usize,
        body: impl FnOnce(&[Tensor]) -> Vec<Tensor>,
    ) -> Results {
        let _site = trace::attribute_to_caller();
        let all = |arguments: &Arguments| {
            Vec::from_iter(tensors_of(arguments.iter()).into_iter().chain((0..optional_count).map(optional)))
        };
        let Some(key) = key.filter(|_| trace::makes_macros()) else {
            let _own_dtypes = without_autocast();
            let mut results = body(&all(&arguments));
            let listed = results.split_off(separate);
            return (results, listed.into());
        };
        let traced = remembered(Fingerprint::of(&(key, arguments.types_key())), || {
            let tensors = all(&arguments);
            let draft = Draft::new(tensors.iter().map(Tensor::ty));
            let results = body(&draft.parameters);
            draft.finish(&results, tensors.len() - optional_count, separate, false)
        });
        for &number in &traced.reads {
            arguments.push_of_known_type(&optional(number as usize));
        }
        traced.apply(arguments.iter())
    }

    /// [`call`](Macro::call) for tensors that are handed out one by one. Any of them may come from any parameter.
    #[track_caller]
    pub fn map(
        key: impl Hash,
        tensors: &[Tensor],
        body: impl FnOnce(&[Tensor]) -> Vec<Tensor>,
    ) -> Vec<Tensor> {
        let mut arguments = Arguments::with_capacity(tensors.len());
        tensors.iter().for_each(|tensor| arguments.push(tensor));
        let (_, results) = Macro::call(Some(key), arguments, NO_OPTIONAL, 0, body);
        results.into_vec().into_iter().map(|result| Tensor { lineage: Lineage::MIXED, ..result }).collect()
    }

    /// The arguments end with the optional ones that it reads.
    #[track_caller]
    pub fn apply<'a>(&self, arguments: impl Iterator<Item = Argument<'a>> + Clone) -> Results {
        let Some(kind) = &self.kind else { return Results::default() };
        let numbers = Vec::from_iter(self.numbers.iter().map(|(bits, ty)| Tensor::splat(*bits, ty)));
        let own = self.constants.iter().chain(&numbers).map(Tensor::as_argument);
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
        let rule = Rule::Of(kind.clone());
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

/// While it lives, this thread records the body of a macro.
pub struct Draft {
    tracing: Tracing,
    pub parameters: Vec<Tensor>,
    _own_dtypes: Scope<Option<DType>>,
}

impl Draft {
    #[cold]
    pub fn new<'a>(types: impl Iterator<Item = &'a Type>) -> Draft {
        let tracing = Tracing::start("");
        let parameters = types.map(|ty| Tensor::placeholder(ty, "an operand of a macro")).collect();
        Draft { tracing, parameters, _own_dtypes: without_autocast() }
    }

    /// The parameters from `first_optional` on are left out unless the body reads them.
    #[cold]
    #[track_caller]
    pub fn finish(
        self,
        results: &[Tensor],
        first_optional: usize,
        separate: usize,
        keeps_sites: bool,
    ) -> Macro {
        let optional = first_optional..self.parameters.len();
        let traced = Traced::finish(self.tracing, &self.parameters, results, &[]);
        let is_needed = traced.graph.needed();
        let inputs = (0..).zip(&traced.graph.inputs()[optional.clone()]);
        let reads = inputs.filter(|&(_, &input)| is_needed[input]).map(|(number, _)| number).collect();
        let (body, numbers, sites) =
            as_function_body(&traced, |number, id| !optional.contains(&number) || is_needed[id]);
        let kind = (!results.is_empty()).then(|| {
            let function = trace::checked(Function::new(Function::MACRO, body, None));
            let mut kind = Kind::of_macro(function, separate, results.len() - separate);
            if keeps_sites {
                kind.sites = sites;
            }
            Arc::new(kind)
        });
        Macro { kind, reads, constants: traced.captured, numbers }
    }
}

impl Remembered for Macro {
    fn size(&self) -> usize {
        self.kind.as_ref().map_or(0, |kind| kind.op.functions()[0].body.len())
    }
}

/// The traced graph as [`Function::MACRO`] wants it. Its parameters are the inputs that `is_kept` chooses, and then the run-time
/// scalars, which it also gives. So it does the line of each node.
pub(super) fn as_function_body(
    Traced { graph, scalars, sites, .. }: &Traced,
    is_kept: impl Fn(usize, Id) -> bool,
) -> (Graph, Vec<(u64, Type)>, PerNode<Site>) {
    let mut body = Graph::default();
    let mut renamed = graph.per_node(Id::new(0));
    let mut new_sites = Vec::new();
    let mut numbers = Vec::new();
    for (_, &input) in graph.inputs().iter().enumerate().filter(|&(number, &id)| is_kept(number, id)) {
        renamed[input] = body.push_input(graph[input].ty.clone());
        new_sites.push(sites[input]);
    }
    let mut results = Vec::new();
    for (id, node) in graph.iter() {
        renamed[id] = match &node.op {
            Op::Input(..) => continue,
            Op::Scalar(number, ty) => {
                numbers.push((scalars[*number], Type::scalar(ty.dtype)));
                let parameter = body.push_input(Type::scalar(ty.dtype));
                body.push(Op::Broadcast { axes: Axes::default(), shape: ty.shape.clone() }, &[parameter])
            }
            // The gradient of a loop needs all that the loop has stacked.
            op if op.is_control_flow() => {
                let tuple = body.push_renamed(node, &renamed);
                results = op.results().map(|result| body.push(result, &[tuple])).collect();
                tuple
            }
            Op::Result(number, _) if graph[node.operands[0]].op.is_control_flow() => results[*number],
            _ => body.push_renamed(node, &renamed),
        };
        new_sites.resize(body.len(), sites[id]);
    }
    let values = body.iter().filter(|(_, node)| !node.op.is_tuple()).map(|(id, _)| id);
    body.outputs = graph.outputs.iter().map(|&output| renamed[output]).chain(values).collect();
    (body, numbers, new_sites.into())
}
