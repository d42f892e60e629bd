//! A model's function as one XLA program, for other tools to run.

use std::fmt;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::hlo;
use crate::module::{Module, Path};
use crate::passes::tile::tile;
use crate::runtime::Trigger;
use crate::target::Target;
use crate::tensor::{Tensor, keys};
use crate::trace::{self, Captured, Handle};
use crate::transform::{expand_macros, inline, prune, spoil_results_of_bad_data};
use crate::types::{DType, Error, Literal, Result, Type};

/// Protocol buffers cannot be longer.
const MAX_BYTES: usize = i32::MAX as usize;

const RANDOM_KEY: &str = "random_key";

/// A function that [`export`] recorded.
#[derive(Clone)]
pub struct Exported {
    hlo: Vec<u8>,
    parameter_names: Vec<String>,
}

/// Records `function` as an XLA program for the shapes and dtypes of `model` and `inputs`, without running it.
///
/// The program's parameters are the model's tensors, named and ordered as in [`Module::named_tensors`], and then the
/// inputs. If `function` draws random numbers, a last parameter, the `u64` scalar `random_key`, decides them. Its result is a
/// tuple of what `function` returns. Everything else is fixed in the program: numbers and the values of captured tensors.
/// `function` gets a copy of the model, so its changes do not last.
///
/// ```
/// # use markstep::prelude::*;
/// let (layer, x) = (Linear::new(4, 2), Tensor::zeros([8, 4]));
/// let exported = markstep::export(&layer, [("x", &x)], |layer, [x]| vec![layer.forward(x).softmax(-1)])?;
/// assert_eq!(exported.parameter_names(), ["weight", "bias", "x"]);
/// # let folder = tempfile::tempdir()?;
/// std::fs::write(folder.path().join("layer.hlo.pb"), exported.hlo_proto())?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// If a captured tensor cannot be read or is the result of a dry run, or if the program would be longer than 2 GiB.
///
/// # Panics
/// If a name is empty or used twice, or if `function` returns nothing, holds a collective, or captures one of the
/// model's tensors or an input instead of using its arguments.
#[track_caller]
pub fn export<M: Module + Clone, const N: usize>(
    model: &M,
    inputs: [(&str, &Tensor); N],
    function: impl FnOnce(&mut M, [&Tensor; N]) -> Vec<Tensor>,
) -> Result<Exported> {
    trace::refuse_in_a_body("export");
    let mut named = model.named_tensors();
    named.extend(inputs.map(|(name, input)| (name.to_owned(), input.clone())));
    let mut taken = FxHashSet::default();
    for (name, _) in &named {
        assert!(
            !name.is_empty(),
            "export: a tensor has no name; pass it as a named input, or as a model's field"
        );
        assert!(taken.insert(name), "export: two parameters are named `{name}`");
    }

    let parameters: Vec<Tensor> = named.iter().map(|(name, it)| placeholder(name, it.ty())).collect();
    let key = placeholder(RANDOM_KEY, &Type::scalar(DType::U64));
    let (mut copy, mut unused) = (model.clone(), parameters.iter());
    let mut next = || unused.next().expect("both visits of a module meet the same tensors");
    copy.visit_mut(&mut Path::default(), &mut |_, tensor| *tensor = next().clone());
    // What it prints or asserts has no values here, and no place in the program.
    let _deliveries = trace::discard_deliveries();
    // A collective of placeholders could never run, and would fail the rank at its next step.
    let _collectives = trace::discard_collectives_on_panic();
    let (outputs, has_drawn) =
        keys::drawing_from_parameter(&key, || function(&mut copy, std::array::from_fn(|_| next())));
    assert!(!outputs.is_empty(), "export: the function must return at least one tensor");

    let originals: FxHashMap<_, _> = named.iter().map(|(name, it)| (it.handle().id(), name)).collect();
    let mut parameters = Vec::from_iter(parameters.iter().map(Tensor::handle));
    let mut parameter_names = Vec::from_iter(named.iter().map(|(name, _)| name.clone()));
    let outputs = Vec::from_iter(outputs.iter().map(Tensor::handle));
    let capture = |parameters: &[&Handle]| {
        trace::capture(parameters, &outputs, &[], true, |array| originals.contains_key(&array.id()))
    };
    let is_key = |array: &Handle| array.id() == key.handle().id();
    if has_drawn && capture(&parameters).arrays.iter().any(is_key) {
        let is_free = parameter_names.iter().all(|name| name != RANDOM_KEY);
        assert!(is_free, "export: two parameters are named `{RANDOM_KEY}`");
        parameters.push(key.handle());
        parameter_names.push(RANDOM_KEY.into());
    }
    let Captured { graph, arrays: captured, scalars, .. } = capture(&parameters);
    if let Some(name) = captured.iter().find_map(|array| originals.get(&array.id())) {
        panic!(
            "export: the function captures `{name}`, whose value would be fixed; use the function's arguments"
        );
    }
    let has_collective = graph.iter().any(|(_, node)| node.op.is_collective());
    assert!(!has_collective, "export: the function holds a collective, and a program is for one device");

    check_length(captured.iter().fold(0, |sum, array| array.kind().ty.bytes().saturating_add(sum)))?;
    let trigger = Trigger::here("export");
    // A loop is handed the key even if it draws nothing.
    let unused_key = Tensor::new(0u64);
    let read = |array| trace::read(if is_key(array) { unused_key.handle() } else { array }, trigger);
    let constants = captured.iter().map(read).collect::<Result<Vec<_>>>()?;
    if captured.iter().any(Handle::is_uncomputed) {
        let problem = "export would fix a captured tensor as zeros, since a dry run computes nothing; pass it as an input";
        return Err(Error::Read(problem.into()));
    }
    let constants: Vec<&Literal> = constants.iter().map(Arc::as_ref).collect();
    let (graph, _) = expand_macros(&graph);
    // The guards of the lowering look no further than their own graph.
    let graph = prune(&inline(&spoil_results_of_bad_data(&graph), &|_| false)).0.with_scalars(&scalars);
    let graph = tile(&graph, &Target::ACCELERATOR, 1).unwrap_or(graph);
    let hlo = hlo::bind(&hlo::lower(&graph, &[]), &parameter_names, &constants);
    check_length(hlo.len())?;
    Ok(Exported { hlo, parameter_names })
}

#[track_caller]
fn placeholder(name: &str, ty: &Type) -> Tensor {
    Tensor::placeholder(ty, &format!("`{name}` is a parameter of an exported function, so it"))
}

fn check_length(bytes: usize) -> Result<()> {
    let message =
        "an exported program cannot be longer than 2 GiB; pass the tensors that it captures as inputs";
    if bytes > MAX_BYTES { Err(Error::Compile(message.into())) } else { Ok(()) }
}

impl Exported {
    /// The program as a serialized `HloModuleProto`, to write to a file.
    pub fn hlo_proto(&self) -> &[u8] {
        &self.hlo
    }

    /// The name of each of the program's parameters, in order.
    pub fn parameter_names(&self) -> &[String] {
        &self.parameter_names
    }

    /// The program for the `xla` crate, which can run it, or print it as HLO text or StableHLO. Needs the feature
    /// `xla-rs`.
    #[cfg(feature = "xla-rs")]
    pub fn to_xla_computation(&self) -> Result<xla::XlaComputation> {
        crate::backend::xla_rs::computation(&self.hlo)
    }
}

impl fmt::Debug for Exported {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Exported").field("parameter_names", &self.parameter_names).finish_non_exhaustive()
    }
}
