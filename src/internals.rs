//! The compiler's passes, for this repository's tests, fuzz targets and benchmarks. Not a stable API.

mod gradient;
mod remote;

use std::sync::Arc;

pub use gradient::{backward_pass, call, traced};
pub use remote::{Traffic, TrafficLog, remote_runtime};

use crate::backend::dry_run::compiler::Unoptimized;
use crate::backend::{Argument, Backend, Interpreter, Pjrt, Program};
pub use crate::hlo::{lower, lower_for, without_metadata};
pub use crate::interpret::evaluate as interpret;
pub use crate::ir::*;
use crate::parallel::Mesh;
pub use crate::passes::canonicalize::canonicalize;
pub use crate::passes::epilogue::fuse_epilogues;
pub use crate::passes::hoist::hoist;
pub use crate::passes::in_place::{read_before_updating, store_lookups};
pub use crate::passes::pad::{Bucket, Form, Padded, Quantity, pad_to};
use crate::passes::pad::{BucketCuts, History, Learning, Padder};
pub use crate::passes::picture::graphviz;
pub use crate::passes::pipeline::Pipeline;
pub use crate::passes::quotients::round_exactly;
pub use crate::passes::rematerialize::rematerialize;
pub use crate::passes::rewrite::audit::equalities;
pub use crate::passes::rewrite::{Report, rewrite, rewrite_with, rules};
pub use crate::passes::roll::roll;
pub use crate::passes::rows::fuse_rows;
pub use crate::passes::segment::{Cut, Segment};
pub use crate::passes::select::select_kernels;
pub use crate::passes::step::Step;
pub use crate::passes::tile::tile;
pub use crate::passes::vectorize::{store_repeated, store_split};
pub use crate::runtime::cache::disk;
use crate::runtime::{Execution, Inputs, Trigger};
pub use crate::target::kernel::Unit;
pub use crate::target::{FusionLimits, Rates, Target, cost};
pub use crate::trace::pending_step as recorded_step;
use crate::trace::plan_for;
pub use crate::transform::{batch, inline, lower_checks, prune};
pub use crate::types::{Axes, Literal, Number, Shape, Sharding, Type};
use crate::{Config, DType, Gpu, Result, Runtime};

pub const DTYPES: [DType; 12] = DType::ALL;

pub fn encode(dtype: DType, number: Number) -> u64 {
    dtype.encode(number)
}

pub fn pending_step() -> Step {
    let mut step = recorded_step();
    step.inline(&|_| false);
    step
}

/// How many nodes this thread has recorded since its last step.
pub fn recorded_nodes() -> usize {
    crate::trace::context::with(|context| context.recorder.pending_count())
}

/// Runs `body` with this thread recording every layer, backward pass and update op by op.
pub fn without_macros<R>(body: impl FnOnce() -> R) -> R {
    let _op_by_op = crate::trace::context::scoped(|context| &mut context.recorder.is_op_by_op, true);
    body()
}

/// `graph` as a step that gives up every input.
#[track_caller]
pub fn step_of(graph: &Graph) -> Step {
    Step::new(graph.clone(), true, std::panic::Location::caller())
}

/// The cut of the last of these steps, which is padded where they differ.
pub fn cut_in_turn(steps: &[Graph], target: &Target) -> Option<Cut> {
    let history = History::default();
    let cuts = BucketCuts(lru::LruCache::unbounded().into());
    let mut pipeline = Pipeline::new(target, Default::default());
    pipeline.padder = Some(Padder { history: &history, learning: Learning::On, cuts: &cuts });
    Vec::from_iter(steps.iter().map(|graph| pipeline.on_step(&mut step_of(graph)))).pop()
}

/// Runs `graph` as a step, through the runtime's whole pipeline. Every input is donated.
#[track_caller]
pub fn run(runtime: &Runtime, graph: &Graph, inputs: &[Literal], scalars: &[u64]) -> Result<Vec<Literal>> {
    run_sharded(runtime, graph, inputs, &[], scalars)
}

/// As [`run`], with a sharding for each input or for none.
#[track_caller]
pub fn run_sharded(
    runtime: &Runtime,
    graph: &Graph,
    inputs: &[Literal],
    shardings: &[Arc<Sharding>],
    scalars: &[u64],
) -> Result<Vec<Literal>> {
    let step = || Step { shardings: shardings.iter().cloned().map(Some).collect(), ..step_of(graph) };
    let plan = plan_for(runtime, Fingerprint::of(&(graph, shardings)), Trigger::here("run"), step)?;
    let upload = |(number, input): (usize, &Literal)| match (&plan.mesh, shardings.get(number)) {
        (Some(_), Some(sharding)) => runtime.upload_shards(input, sharding),
        (Some(mesh), None) => runtime.upload_shards(input, &Sharding::replicated(input.ty().rank(), mesh)),
        (None, _) => runtime.upload(input, 0),
    };
    let inputs = inputs.iter().enumerate().map(upload).collect::<Result<_>>()?;
    let evidence = plan.blank_evidence();
    let outputs = Execution::new(
        runtime.clone(),
        0,
        Inputs::of(plan, inputs),
        scalars.to_vec(),
        evidence,
        &mut |_, _| {},
    )?
    .run_alone()?
    .0;
    outputs.iter().zip(&graph.outputs).map(|(buffer, &id)| buffer.storage().download(&graph[id].ty)).collect()
}

/// What `spec` means for an array of type `ty`, if it fits.
pub fn sharding_of(mesh: &Mesh, spec: &[&str], ty: &Type) -> Option<Arc<Sharding>> {
    Some(mesh.sharding(&mesh.split(spec, ty).ok()?))
}

pub fn target_of(runtime: &Runtime) -> Target {
    *runtime.target()
}

/// `config`, with every rewrite but equality saturation.
pub fn without_saturation(config: Config) -> Config {
    Config { saturates: false, ..config }
}

/// `config`, with its backend's target changed.
pub fn with_target(config: Config, retarget: fn(Target) -> Target) -> Config {
    Config { retarget, ..config }
}

pub fn padding_with_nan(config: Config) -> Config {
    Config { pads_with_nan: true, ..config }
}

/// `config`, with the kernels kept to `unit`, or to the widest below it that the processor has.
pub fn on_unit(config: Config, unit: Unit) -> Config {
    Config { widest_unit: unit, ..config }
}

/// How many tensors the bytes of a GGUF file describe.
pub fn count_gguf_tensors(mut bytes: &[u8]) -> Result<usize, String> {
    let len = bytes.len() as u64;
    let layout = crate::checkpoint::gguf::layout(&mut bytes, len).map_err(|error| error.to_string())?;
    let bytes: usize = layout.entries.iter().filter_map(|entry| Some(entry.ty.as_ref().ok()?.bytes())).sum();
    assert!(bytes as u64 <= len, "the tensors take more memory than the file");
    Ok(layout.entries.len())
}

/// How many tensors the bytes of a PyTorch or NumPy file hold.
pub fn count_python_tensors(bytes: &[u8]) -> Option<std::io::Result<usize>> {
    let loaded =
        crate::checkpoint::python::read(&bytes[..bytes.len().min(32)], &mut std::io::Cursor::new(bytes));
    Some(loaded?.map(|loaded| loaded.tensors.len()))
}

/// Compiles and runs a serialized `HloModuleProto` on the CPU plugin, which is told nothing else of it.
pub fn run_hlo(hlo: &[u8], inputs: &[Literal], outputs: &[Type]) -> Result<Vec<Literal>> {
    let backend = Pjrt::connect(&Config::from_env()?.plugin()?.0, 1, &Default::default())?;
    let mut graph = Graph::default();
    graph.outputs = outputs.iter().map(|ty| graph.push_input(ty.clone())).collect();
    let program = backend.compile(&Program { hlo: hlo.to_vec(), ..Program::new(graph, &[]) })?;
    let inputs = inputs.iter().map(|input| backend.upload(input, 0)).collect::<Result<Vec<_>>>()?;
    let arguments: Vec<_> = inputs.iter().map(|it| Argument { storage: &**it, expendable: false }).collect();
    let results = program.run(&[0], &arguments)?.outputs;
    results.iter().zip(outputs).map(|(output, ty)| output.download(ty)).collect()
}

/// A dry run that needs no plugin, since it counts each program as markstep wrote it.
pub fn unoptimized_dry_run(config: Config, gpu: Gpu) -> Runtime {
    Runtime::dry(Config { dry_run: Some(gpu), ..config }, gpu, Box::new(Unoptimized))
}

/// An interpreter that refuses to compile any program with the op called `refused`.
pub fn refusing_runtime(config: Config, refused: &'static str) -> Runtime {
    Runtime::with_backend(config, Box::new(Interpreter { devices: 1, refused: Some(refused) }))
}
