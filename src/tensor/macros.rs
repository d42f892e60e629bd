//! A whole backward pass or update, recorded as one op.
//!
//! Such code is the library's own, and does the same whenever it meets the same types. So it is traced once, and its ops
//! reappear only when a new step is compiled. A composite does that for a few ops; a macro may stand for a million, and it can take and
//! give its arrays as [lists](TensorList).

use std::hash::Hash;
use std::sync::Arc;

use super::handle::Mark;
use super::lineage::Lineage;
use super::taped::Rule;
use super::{Tensor, TensorList, Traced, tape, without_autocast};
use crate::ir::{Digest, EntityRef, Fingerprint, Function, Graph, Id, Op, PerNode};
use crate::trace::memo::{Remembered, remembered};
use crate::trace::{self, Handle, Kind};
use crate::types::{Axes, Site, Type};

/// The operands of a macro.
#[derive(Default)]
pub struct Arguments {
    /// Some may be lists.
    handles: Vec<Handle>,
    /// Of those that a tape watches, by position.
    marks: Vec<(usize, Mark)>,
    types: Digest,
}

impl Arguments {
    pub fn with_capacity(count: usize) -> Arguments {
        Arguments { handles: Vec::with_capacity(count), ..Arguments::default() }
    }

    #[inline]
    pub fn push(&mut self, tensor: &Tensor) {
        self.types.add(tensor.kind().type_key);
        self.push_of_known_type(tensor.clone_without_lineage());
    }

    /// For a caller whose key covers the type.
    #[inline]
    pub fn push_of_known_type(&mut self, tensor: Tensor) {
        if tensor.is_watched() {
            self.marks.extend(tensor.marks.map(|marks| (self.handles.len(), marks)));
        }
        self.handles.push(tensor.handle);
    }

    pub fn extend(&mut self, tensors: &TensorList) {
        self.types.add(tensors.types_key());
        match &tensors.list {
            Some(list) => self.handles.push(list.to_operand()),
            None => {
                tensors.as_slice().iter().for_each(|it| self.push_of_known_type(it.clone_without_lineage()))
            }
        }
    }

    pub fn types_key(&self) -> Fingerprint {
        self.types.fingerprint()
    }

    fn tensors(&self) -> Vec<Tensor> {
        let mut marks = self.marks.iter().peekable();
        let mut tensors = Vec::with_capacity(self.handles.len());
        for (position, handle) in self.handles.iter().enumerate() {
            let marks = marks.next_if(|(marked, _)| *marked == position).map(|(_, marks)| marks);
            let tensor = |handle| Tensor { handle, marks: marks.cloned(), lineage: Lineage::default() };
            tensors.extend(handle.arrays().into_iter().map(tensor));
        }
        tensors
    }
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
            Vec::from_iter(arguments.tensors().into_iter().chain((0..optional_count).map(optional)))
        };
        let Some(key) = key.filter(|_| !trace::is_tracing()) else {
            let _own_dtypes = without_autocast();
            let mut results = body(&all(&arguments));
            let listed = results.split_off(separate);
            return (results, listed.into());
        };
        let traced = remembered(Fingerprint::of(&(key, arguments.types_key())), || {
            let tensors = all(&arguments);
            let types = Vec::from_iter(tensors.iter().map(Tensor::ty));
            Macro::trace(&types, types.len() - optional_count, separate, false, body)
        });
        for &number in &traced.reads {
            arguments.push_of_known_type(optional(number as usize));
        }
        traced.apply(arguments)
    }

    /// The parameters from `first_optional` on are left out unless the body reads them.
    #[cold]
    #[track_caller]
    pub fn trace(
        types: &[&Type],
        first_optional: usize,
        separate: usize,
        keeps_sites: bool,
        body: impl FnOnce(&[Tensor]) -> Vec<Tensor>,
    ) -> Macro {
        let _own_dtypes = without_autocast();
        let traced = Traced::of("", types, body);
        let is_needed = traced.graph.needed();
        let optional = (0..).zip(&traced.graph.inputs()[first_optional..types.len()]);
        let reads = optional.filter(|&(_, &input)| is_needed[input]).map(|(number, _)| number).collect();
        let is_passed = |number| !(first_optional..types.len()).contains(&number);
        let (body, numbers, sites) =
            as_function_body(&traced, |number, id| is_passed(number) || is_needed[id]);

        let results = traced.graph.outputs.len();
        let kind = (results > 0).then(|| {
            let function = trace::checked(Function::new(Function::MACRO, body, None));
            let mut kind = Kind::of_macro(function, separate, results - separate);
            if keeps_sites {
                kind.sites = sites;
            }
            Arc::new(kind)
        });
        Macro { kind, reads, constants: traced.captured, numbers }
    }

    /// The arguments end with the optional ones that it reads.
    #[track_caller]
    pub fn apply(&self, mut arguments: Arguments) -> Results {
        let Some(kind) = &self.kind else { return Results::default() };
        arguments.handles.extend(self.constants.iter().map(|constant| constant.handle.clone()));
        arguments.handles.extend(self.numbers.iter().map(|(bits, ty)| trace::scalar(*bits, ty.clone())));
        let watched = (!arguments.marks.is_empty()).then(|| arguments.tensors());
        let (separate, list) = trace::record_results(kind.clone(), arguments.handles);
        let mut results = Vec::from_iter(separate.into_iter().map(Tensor::plain));
        let Some(operands) = watched else { return (results, TensorList::of(list)) };
        // A mark is part of a tensor, so each needs its own.
        results.extend(TensorList::of(list).into_vec());
        tape::record(Rule::OfMaker, &Vec::from_iter(&operands), &mut results);
        let listed = results.split_off(kind.first_listed);
        (results, listed.into())
    }
}

impl Remembered for Macro {
    fn size(&self) -> usize {
        self.kind.as_ref().map_or(0, |kind| kind.op.functions()[0].body.len())
    }
}

/// The traced graph as [`Function::MACRO`] wants it. Its parameters are the inputs that `is_kept` chooses, and then the run-time
/// scalars, which it also gives. So it does the line of each node.
fn as_function_body(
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
