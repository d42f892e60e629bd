//! Tensor code as a graph, and back.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::Tensor;
use super::imports::Imports;
use crate::distributed::Request;
use crate::ir::{Function, Graph, Id, Op, PerNode};
use crate::trace::{self, Captured, Frame, Handle, Tracing};
use crate::types::{Axes, Type};

pub(crate) struct Traced {
    /// Its inputs are the parameters, and then stand for `captured`.
    pub graph: Graph,
    /// The older tensors that it uses, and the data that it made.
    pub captured: Vec<Tensor>,
    pub scalars: Vec<u64>,
    /// For each collective.
    pub requests: Vec<Arc<Request>>,
}

impl Traced {
    /// What `f` records for arguments of `types`. `transform` is as for [`Tracing::start`].
    #[cold]
    #[track_caller]
    pub fn of(transform: &'static str, types: &[&Type], f: impl FnOnce(&[Tensor]) -> Vec<Tensor>) -> Traced {
        let tracing = Tracing::start(transform);
        let what = "a tensor that has escaped from a traced function";
        let parameters: Vec<Tensor> = types.iter().map(|ty| Tensor::placeholder(ty, what)).collect();
        let outputs = f(&parameters);
        Traced::finish(tracing, &parameters, &outputs, &[])
    }

    /// It also takes any of `boundary` that it needs as captured.
    #[track_caller]
    pub fn finish(
        tracing: Tracing,
        parameters: &[Tensor],
        outputs: &[Tensor],
        boundary: &[&Tensor],
    ) -> Traced {
        let outputs: Vec<Tensor> = outputs.iter().map(Tensor::imported).collect();
        let start = tracing.start;
        let Frame { collectives, initial_weights, imports, keeps_origins, .. } = tracing.finish();
        let [parameters, outputs] =
            [parameters, &outputs].map(|all| Vec::from_iter(all.iter().map(Tensor::handle)));
        let Captured { graph, arrays, scalars } =
            trace::capture(&parameters, &outputs, &collectives, keeps_origins, |array| {
                // A quantized tensor is captured as its blocks, so that a loop does not hold it decoded.
                let is_older = array.clock() <= start && array.kind().op.dequantizes().is_none();
                is_older || boundary.iter().any(|it| it.handle.id() == array.id())
            });
        let initial_weights: FxHashSet<_> = initial_weights.iter().map(Handle::id).collect();
        if let Some(used) = arrays.iter().find(|array| initial_weights.contains(&array.id())) {
            panic!(
                "the initial weights made at {} are inside vmap or a loop on the device, where they would be the \
                 same each time. Make the layer outside, or replace its tensors",
                used.site()
            );
        }
        let imports = imports.and_then(|imports| imports.downcast::<Imports>().ok()).unwrap_or_default();
        let watched: FxHashMap<_, _> =
            imports.values().map(|[outer, inner]| (inner.handle.id(), outer)).collect();
        let tensor = |array: Handle| watched.get(&array.id()).map_or(Tensor::plain(array), |&it| it.clone());
        let requests = collectives.iter().filter_map(|array| array.kind().request.clone()).collect();
        Traced { graph, captured: arrays.into_iter().map(tensor).collect(), scalars, requests }
    }

    /// The graph, with its numbers compiled in.
    pub fn into_body(self) -> Graph {
        self.graph.with_scalars(&self.scalars)
    }

    /// What a call of [`function`](Traced::function) must pass for the captured tensors and the numbers.
    #[track_caller]
    pub fn operands(&self) -> Vec<Tensor> {
        let dtypes = self
            .graph
            .iter()
            .filter(|(_, node)| matches!(node.op, Op::Scalar(..)))
            .map(|(_, it)| it.ty.dtype);
        let numbers =
            self.scalars.iter().zip(dtypes).map(|(&bits, dtype)| Tensor::splat(bits, &Type::scalar(dtype)));
        self.captured.iter().cloned().chain(numbers).collect()
    }

    /// Its parameters are followed by one for each of `operands`, among which its own start at `first`.
    pub fn function(&self, name: &str, operands: &[Tensor], first: usize) -> Result<Arc<Function>, String> {
        if !self.requests.is_empty() {
            return Err(format!(
                "{name}: a collective cannot be inside it, since ranks could disagree on how often it runs"
            ));
        }
        let (mut body, types) = (Graph::default(), self.graph.types_of(self.graph.inputs()));
        let parameters = types.len() - self.captured.len();
        let mut inputs: Vec<Id> =
            (types[..parameters].iter().copied().chain(operands.iter().map(Tensor::ty)))
                .map(|ty| body.push_input(ty.clone()))
                .collect();
        inputs.drain(parameters..parameters + first);
        body.outputs = body.push_graph(&self.graph, |body, op| match op {
            Op::Input(number, _) => Some(inputs[*number]),
            Op::Scalar(number, ty) => {
                let splat = Op::Broadcast { axes: Axes::default(), shape: ty.shape.clone() };
                Some(body.push(splat, &[inputs[types.len() + number]]))
            }
            _ => None,
        });
        Function::new(name, body, None)
    }

    /// Records the ops again, with a tensor for each input.
    #[track_caller]
    pub fn replay(&self, inputs: &[&Tensor]) -> Vec<Tensor> {
        let mut requests = self.requests.iter();
        Tensor::replay_with(&self.graph, inputs, |_, op, x| match op {
            Op::Scalar(number, ty) => Tensor::splat(self.scalars[*number], ty),
            Op::Collective(it) => x[0].exchanged(it.exchange, requests.next().expect("each has its request")),
            op => Tensor::apply(op.clone(), x),
        })
    }
}

impl Tensor {
    /// Records the ops of a function's body on `arguments`.
    pub(crate) fn replay(body: &Graph, arguments: &[&Tensor]) -> Vec<Tensor> {
        Tensor::replay_with(body, arguments, |_, op, x| Tensor::apply(op.clone(), x))
    }

    /// `apply` records each op that is no input and has nothing to do with a tuple.
    pub(crate) fn replay_with(
        body: &Graph,
        arguments: &[&Tensor],
        mut apply: impl FnMut(Id, &Op, &[&Tensor]) -> Tensor,
    ) -> Vec<Tensor> {
        let mut values = PerNode::<SmallVec<[Tensor; 1]>>::with_capacity(body.len());
        for (id, node) in body.iter() {
            let _origin = node.origin.map(trace::attribute_to);
            let operands = || SmallVec::<[_; 4]>::from_iter(node.operands.iter().map(|&id| &values[id][0]));
            let value = match node.op {
                Op::Input(number, _) => [arguments[number].clone()].into(),
                Op::Result(number, _) => [values[node.operands[0]][number].clone()].into(),
                ref op if op.is_tuple() => {
                    Tensor::apply_tuple(op.clone(), &operands()).expect("it is well typed").into()
                }
                ref op => [apply(id, op, &operands())].into(),
            };
            values.push(value);
        }
        body.outputs.iter().map(|&id| values[id][0].clone()).collect()
    }
}
