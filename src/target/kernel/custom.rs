//! The registry of the kernels that [`Kernel`](crate::kernel::Kernel) defines, and how each target calls one.
//!
//! A call is a function named [`CUSTOM`], whose attributes hold a key. A compiled program holds only that key too, so one from the disk
//! cache runs whatever code this process has under it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

use parking_lot::RwLock;
use rustc_hash::FxHashMap;

use super::CUSTOM;
use super::arguments::{ArrayType, Input, Output, Ptx};
use super::call::Call;
use crate::ir::{Fingerprint, Function, Graph, Kernel, Op, Settings, mlir_string};
use crate::target::Target;

/// XLA's own target for a custom call that comes with its PTX.
const PTX: &str = "__gpu$xla.gpu.ptx";

pub type CpuCode = fn(&[Input], &mut [Output]) -> Result<(), String>;
pub type PtxCode = fn(&[ArrayType], &[ArrayType]) -> Ptx;

/// What runs in place of a kernel's body.
#[derive(Debug)]
pub struct Code {
    pub name: &'static str,
    pub accepts: fn(&[ArrayType]) -> bool,
    pub cpu: Option<CpuCode>,
    pub ptx: Option<PtxCode>,
}

/// By the hashes of their keys.
static REGISTRY: LazyLock<RwLock<FxHashMap<Fingerprint, &Code>>> = LazyLock::new(RwLock::default);

/// Gives its [key](crate::ir::Attributes::CUSTOM_KERNEL). Kernels of one name are numbered in the order of their first calls.
pub fn register(code: &'static Code) -> String {
    let mut registry = REGISTRY.write();
    let mut number = 0;
    loop {
        let key = format!("{}#{number}", code.name);
        if std::ptr::eq(*registry.entry(Fingerprint::of(&key.as_str())).or_insert(code), code) {
            return key;
        }
        number += 1;
    }
}

fn hash_of(function: &Function) -> Option<Fingerprint> {
    function.custom_kernel().map(|key| Fingerprint::of(&key))
}

/// That of a call, if it accepts the operands.
pub fn code_for(function: &Function) -> Option<&'static Code> {
    let code = *REGISTRY.read().get(&hash_of(function)?)?;
    let operands = Vec::from_iter(function.body.parameter_types().iter().map(ArrayType::of));
    (code.accepts)(&operands).then_some(code)
}

impl Code {
    /// Neither an error nor a panic gets past it but as a message.
    pub fn run_on_cpu(&self, inputs: &[Input], outputs: &mut [Output]) -> Result<(), String> {
        let cpu = self.cpu.ok_or_else(|| format!("the kernel `{}` has no code for the CPU", self.name))?;
        outputs.iter_mut().for_each(|output| output.bytes.fill(0));
        let outcome = catch_unwind(AssertUnwindSafe(|| cpu(inputs, outputs))).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
            Err(format!("it panicked: {}", text.unwrap_or("with no message")))
        });
        outcome.map_err(|message| format!("the kernel `{}` failed: {message}", self.name))
    }
}

/// An empty array has nothing for a kernel to do, so it goes to the body if there is one.
fn code_to_call(call: &Call) -> Option<&'static Code> {
    let types = [call.operand_types(), call.result_types()].concat();
    let is_left_to_body = types.iter().any(|ty| ty.elements() == 0) && !call.function.is_opaque();
    code_for(call.function).filter(|_| !is_left_to_body)
}

fn calling(call: &Call, kernel: Kernel) -> Graph {
    let mut graph = call.new_graph();
    let operands = graph.inputs().to_vec();
    graph.outputs = graph.push_results(Op::Kernel(kernel.into()), &operands);
    graph
}

/// The description is the hash of the key, and then the rank and the sizes of each operand.
pub fn on_cpu(call: &Call, _: &Target) -> Option<Graph> {
    code_to_call(call)?.cpu?;
    let mut description = bytemuck::cast::<u128, [i64; 2]>(hash_of(call.function)?.0).to_vec();
    for ty in call.operand_types() {
        description.push(ty.rank() as i64);
        description.extend(ty.shape.iter().map(|&size| size as i64));
    }
    Some(calling(call, Kernel::described(CUSTOM, description, call.result_types())))
}

/// The code that a description names, and the shapes of its operands.
pub fn read_description(words: &[usize]) -> Option<(&'static Code, Vec<&[usize]>)> {
    let (hash, mut words) = words.split_first_chunk::<2>()?;
    let code = *REGISTRY.read().get(&Fingerprint(bytemuck::cast(*hash)))?;
    let mut shapes = Vec::new();
    while let Some((&rank, rest)) = words.split_first() {
        let shape;
        (shape, words) = rest.split_at_checked(rank)?;
        shapes.push(shape);
    }
    Some((code, shapes))
}

/// The config is a dictionary of MLIR, with the keys that `KernelCall::Parse` reads.
pub fn on_gpu(call: &Call, _: &Target) -> Option<Graph> {
    let [operands, results] = [call.operand_types(), call.result_types()]
        .map(|types| Vec::from_iter(types.iter().map(ArrayType::of)));
    let Ptx { source, entry, grid, block, shared_bytes } = code_to_call(call)?.ptx?(&operands, &results);
    let along_axes =
        |name: &str, [x, y, z]: [u32; 3]| format!("{name}_x = {x}, {name}_y = {y}, {name}_z = {z}");
    let config = format!(
        "{{name = {}, kernel_type = \"ptx\", kernel_data = {}, {}, {}, shared_mem_bytes = {shared_bytes}}}",
        mlir_string(&entry),
        mlir_string(&source),
        along_axes("grid", grid),
        along_axes("block", block),
    );
    let settings = Settings::Config(config);
    Some(calling(
        call,
        Kernel { name: PTX.into(), settings, results: call.result_types(), layouts: Vec::new() },
    ))
}

/// Why a step cannot run a call of a function that [is opaque](Function::is_opaque).
pub fn lack_of_code(function: &Function) -> String {
    match function.label().strip_prefix(MISSING_GRADIENT) {
        Some(name) => {
            format!("the kernel `{name}` has neither a body nor a gradient rule, so it has no gradient")
        }
        None => format!(
            "the kernel `{}` has no body, and no code for these operands on this device. An export, a sharded step \
             and MARKSTEP_KERNELS=off all need a body",
            function.label()
        ),
    }
}

/// With a kernel's name after it, that of a function which stands for a gradient that it lacks.
pub const MISSING_GRADIENT: &str = "gradient.of.";
