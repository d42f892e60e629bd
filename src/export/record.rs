//! Records a function at one set of sizes, with no value for its parameters.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::program::RANDOM_KEY;
use crate::ir::{Function, Graph, Op, Requirement};
use crate::module::{Module, Path};
use crate::nn::KvCache;
use crate::runtime::Trigger;
use crate::target::kernel::{self, custom};
use crate::tensor::{Tensor, keys};
use crate::trace::{self, Captured, Handle};
use crate::transform::{expand_macros, inline, prune};
use crate::types::{DType, Error, Literal, Number, Result, Type};

/// Protocol buffers cannot be longer.
const MAX_BYTES: usize = i32::MAX as usize;

pub type UserFunction<'a, M> = &'a mut dyn FnMut(&mut M, &[Tensor], &mut [KvCache]) -> Vec<Tensor>;

/// What a function is recorded with.
pub struct Arguments<'a, M> {
    pub model: &'a M,
    /// The model's tensors and the examples of the inputs, which it must not capture.
    pub originals: &'a [(String, Tensor)],
    /// Those of the inputs.
    pub types: Vec<Type>,
    pub caches: usize,
    pub capacity: usize,
    pub position: usize,
}

/// Its graph is as a [`Program`](super::program::Program)'s.
pub struct Recording {
    pub graph: Graph,
    pub scalars: Vec<u64>,
    pub constants: Vec<Arc<Literal>>,
    pub takes_key: bool,
    /// How many tensors each has.
    pub caches: Vec<u32>,
    /// Their position afterwards.
    pub end: usize,
}

#[track_caller]
fn placeholder(name: &str, ty: &Type) -> Tensor {
    Tensor::placeholder(ty, &format!("`{name}` is a parameter of an exported function, so it"))
}

pub fn check_length(bytes: usize) -> Result<()> {
    let message =
        "an exported program cannot be longer than 2 GiB; pass the tensors that it captures as inputs";
    if bytes > MAX_BYTES { Err(Error::Compile(message.into())) } else { Ok(()) }
}

#[track_caller]
pub fn record<M: Module + Clone>(arguments: &Arguments<M>, function: UserFunction<M>) -> Result<Recording> {
    let &Arguments { model, originals, capacity, position, .. } = arguments;
    let weights = originals.len() - arguments.types.len();
    let types = originals[..weights].iter().map(|(_, weight)| weight.ty()).chain(&arguments.types);
    let mut parameters =
        Vec::from_iter(originals.iter().zip(types).map(|((name, _), ty)| placeholder(name, ty)));
    let key = placeholder(RANDOM_KEY, &Type::scalar(DType::U64));
    // What it prints or asserts has no values here, and no place in the program.
    let _deliveries = trace::discard_deliveries();
    // A collective of placeholders could never run, and would fail the rank at its next step.
    let _collectives = trace::discard_collectives_on_panic();
    let mut run = |caches: &mut [KvCache]| {
        let mut copy = model.clone();
        let mut unused = parameters.iter();
        copy.visit_mut(&mut Path::default(), &mut |_, tensor| {
            *tensor = unused.next().expect("both visits of a module meet the same tensors").clone();
        });
        keys::drawing_from_parameter(&key, || function(&mut copy, &parameters[weights..], caches))
    };
    let mut caches = vec![KvCache::new(capacity); arguments.caches];
    if !caches.is_empty() {
        // Only its use tells the shapes of a cache.
        run(&mut caches);
    }
    let mut state = Vec::new();
    for (number, cache) in caches.iter_mut().enumerate() {
        let tensors =
            Vec::from_iter(cache.tensors().iter().map(|tensor| placeholder("a cache", tensor.ty())));
        assert!(!tensors.is_empty(), "export: the function does not use cache {number}");
        *cache = KvCache::holding(capacity, position, &tensors);
        state.extend(tensors);
    }
    let (mut outputs, has_drawn) = run(&mut caches);
    assert!(!outputs.is_empty(), "export: the function must return at least one tensor");
    let end = caches.first().map_or(0, KvCache::position);
    if !caches.is_empty() {
        assert!(
            caches.iter().all(|cache| cache.position() == end),
            "export: the caches must all end at one position"
        );
        let end = Tensor::splat(DType::I32.encode(Number::Int(end as i128)), &Type::scalar(DType::I32));
        outputs.push(end.checked("KvCache", Requirement::UpTo { noun: "the position", most: capacity }));
        outputs.extend(caches.iter().flat_map(KvCache::tensors));
    }

    let names: FxHashMap<_, _> = originals.iter().map(|(name, it)| (it.handle().id(), name)).collect();
    let outputs = Vec::from_iter(outputs.iter().map(Tensor::handle));
    let capture = |parameters: &[Tensor]| {
        let parameters = Vec::from_iter(parameters.iter().chain(&state).map(Tensor::handle));
        trace::capture(&parameters, &outputs, &[], true, |array| names.contains_key(&array.id()))
    };
    let is_key = |array: &Handle| array.id() == key.handle().id();
    let takes_key = has_drawn && capture(&parameters).arrays.iter().any(is_key);
    parameters.extend(takes_key.then(|| key.clone()));
    let Captured { graph, arrays: captured, scalars } = capture(&parameters);
    if let Some(name) = captured.iter().find_map(|array| names.get(&array.id())) {
        panic!(
            "export: the function captures `{name}`, whose value would be fixed; use the function's arguments"
        );
    }
    let has_collective = graph.iter().any(|(_, node)| node.op.is_collective());
    assert!(!has_collective, "export: the function holds a collective, and a program is for one device");

    // A loop is handed the key even if it draws nothing.
    let unused_key = Tensor::new(0u64);
    let captured =
        Vec::from_iter(captured.iter().map(|array| if is_key(array) { unused_key.handle() } else { array }));
    let (graph, constants) = with_fills_as_constants(&graph, read(&captured)?);
    let caches = caches.iter().map(|cache| cache.tensors().len() as u32).collect();
    Ok(Recording { graph: inlined(&graph)?, scalars, constants, takes_key, caches, end })
}

#[track_caller]
fn read(captured: &[&Handle]) -> Result<Vec<Arc<Literal>>> {
    check_length(captured.iter().fold(0, |sum, array| array.kind().ty.bytes().saturating_add(sum)))?;
    let trigger = Trigger::here("export");
    let values = captured.iter().map(|array| trace::read(array, trigger)).collect::<Result<_>>()?;
    if captured.iter().any(|array| array.is_uncomputed()) {
        let problem = "export would fix a captured tensor as zeros, since a dry run computes nothing; pass it as an input";
        return Err(Error::Read(problem.into()));
    }
    Ok(values)
}

/// The graph's last inputs have these values. Those with one element throughout, such as the zeros of a first state, become ops, so that
/// their shapes can vary. Also gives the values of the others.
fn with_fills_as_constants(graph: &Graph, values: Vec<Arc<Literal>>) -> (Graph, Vec<Arc<Literal>>) {
    let first = graph.inputs().len() - values.len();
    let fill = |value: &Literal| {
        let element = value.bits().next().unwrap_or(0);
        value.bits().all(|bits| bits == element).then_some(element)
    };
    let fills = Vec::from_iter(values.iter().map(|value| fill(value)));
    let graph = graph.map_nodes(|new, id, renamed| match &graph[id].op {
        Op::Input(number, ty) => match number.checked_sub(first).and_then(|constant| fills[constant]) {
            Some(bits) => new.push(Op::Constant(bits, ty.clone()), &[]),
            None => new.push_input(ty.clone()),
        },
        Op::Shard(_) => renamed[graph[id].operands[0]],
        _ => new.push_renamed(&graph[id], renamed),
    });
    (
        graph,
        values.into_iter().zip(fills).filter(|(_, fill)| fill.is_none()).map(|(value, _)| value).collect(),
    )
}

/// Only the calls stay that markstep's own kernels claim, for whoever loads the program again.
fn inlined(graph: &Graph) -> Result<Graph> {
    let (graph, _) = expand_macros(graph);
    if let Some(function) = graph.opaque_callee() {
        return Err(Error::Compile(custom::lack_of_code(function)));
    }
    let keeps = |function: &Function| {
        function.dequantizes.is_some()
            || (function.name.starts_with(kernel::PREFIX) && function.custom_kernel().is_none())
    };
    Ok(prune(&inline(&graph, &keeps)).0)
}
