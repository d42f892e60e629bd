//! The compile options, as a serialized `CompileOptionsProto` (OpenXLA's `compile_options.proto`).

use std::collections::BTreeMap;

use prost::Message;

use crate::backend::Program;
use crate::backend::cpu::cores;
use crate::hlo::messages;
use crate::ir::{Graph, Id, Op};

messages! {
    CompileOptions {
        3 executable_build_options: BuildOptions as (message, required),
        4 compile_portable_executable: bool as (bool),
        7 env_option_overrides: BTreeMap<String, Override> as (btree_map = "string, message"),
    }
    BuildOptions {
        1 device_ordinal: i64 as (int64),
        4 num_replicas: i64 as (int64),
        5 num_partitions: i64 as (int64),
        9 device_assignment: Option<Assignment> as (message, optional),
    }
    Assignment {
        1 replica_count: i32 as (int32),
        2 computation_count: i32 as (int32),
        3 computation_devices: Vec<ComputationDevices> as (message, repeated),
    }
    ComputationDevices { 1 replica_device_ids: Vec<i64> as (int64, repeated) }
    Override {
        1 string_field: Option<String> as (string, optional),
        2 bool_field: Option<bool> as (bool, optional),
        3 int_field: Option<i64> as (int64, optional),
    }
}

/// The PJRT version of the pinned CPU plugin. A plugin refuses flags that it does not know, and tuning flags come
/// and go, so they are set only for the one that they were measured on.
const TUNED_MINOR_VERSION: i32 = 81;

fn is_light(program: &Program) -> bool {
    !program.is_loop && has_only_small_ops(&program.graph)
}

/// A scan's stacks do not count, as it works on a row at a time.
fn has_only_small_ops(graph: &Graph) -> bool {
    graph.iter().all(|(id, node)| match &node.op {
        Op::Input(..) | Op::Result(..) => true,
        op if op.is_tuple() => op.functions().iter().all(|function| has_only_small_ops(&function.body)),
        _ => node.operands.iter().chain([&id]).all(|&id| graph[id].ty.elements() <= 1024),
    })
}

/// XLA splits even a loop over a thousand elements among its threads. Up to this many, handing one over takes longer than running it.
const MAX_UNSHARED_ELEMENTS: usize = 1 << 14;

/// Kernels share their own work.
fn has_work_to_share(graph: &Graph) -> bool {
    let (is_needed, is_large) = (graph.needed(), |&id: &Id| graph[id].ty.elements() > MAX_UNSHARED_ELEMENTS);
    graph.iter().filter(|&(id, _)| is_needed[id]).any(|(id, node)| match &node.op {
        Op::Input(..) | Op::Result(..) | Op::Kernel(_) | Op::Reshape(_) => false,
        op if op.is_tuple() => op.functions().iter().any(|function| has_work_to_share(&function.body)),
        Op::DynamicUpdate(_) => node.operands[1..].iter().any(is_large),
        _ => node.operands.iter().chain([&id]).any(is_large),
    })
}

/// What the options depend on, beside the program.
pub struct Compiler {
    pub platform: String,
    pub minor_version: i32,
    pub cuda_folder: Option<String>,
}

pub fn encode(
    Compiler { platform, minor_version, cuda_folder }: &Compiler,
    program: Option<&Program>,
) -> Vec<u8> {
    let (platform, replicas) = (platform.as_str(), program.map_or(&[][..], |program| &program.replicas));
    let mut overrides = BTreeMap::new();
    let off = || Override { bool_field: Some(false), ..Override::default() };
    let number = |value| Override { int_field: Some(value), ..Override::default() };
    if ["cpu", "cuda", "rocm"].contains(&platform) {
        // Otherwise one reader of a half-precision value may see it rounded, and another not.
        overrides.insert("xla_allow_excess_precision".into(), off());
    }
    if platform == "cpu" {
        // With fast min and max, XLA's default, a maximum skips NaN.
        overrides.insert("xla_cpu_enable_fast_min_max".into(), off());
        // The algebraic simplifier takes floats for real numbers, and no option restrains it. The guards in the HLO stop
        // only the identities that are known.
        let mut passes = String::from("algsimp");
        if program.is_some_and(|program| !has_work_to_share(&program.graph)) {
            passes += ",cpu-parallel-task-assigner";
        }
        let passes = Override { string_field: Some(passes), ..Override::default() };
        overrides.insert("xla_disable_hlo_passes".into(), passes);
    }
    if platform == "cpu" && *minor_version == TUNED_MINOR_VERSION {
        // The older emitters compile a small program in half the time, but do not vectorise a loop that works in place.
        if program.is_none_or(is_light) {
            overrides.insert("xla_cpu_use_fusion_emitters".into(), off());
        } else {
            // XLA keeps to 256 bits even where vectors are wider.
            overrides.insert("xla_cpu_prefer_vector_width".into(), number(512));
        }
        overrides
            .insert("xla_cpu_parallel_codegen_split_count".into(), number(cores::count().min(32) as i64));
    }
    if cuda_folder.is_some() {
        let folder = Override { string_field: cuda_folder.clone(), ..Override::default() };
        overrides.insert("xla_gpu_cuda_data_dir".into(), folder);
    }
    if ["cuda", "rocm"].contains(&platform) && program.is_some_and(|program| program.is_deterministic) {
        overrides.insert("xla_gpu_deterministic_ops".into(), Override { bool_field: Some(true), ..off() });
    }
    let device_assignment = (!replicas.is_empty()).then(|| Assignment {
        replica_count: replicas.len() as i32,
        computation_count: 1,
        computation_devices: vec![ComputationDevices { replica_device_ids: replicas.to_vec() }],
    });
    let options = CompileOptions {
        executable_build_options: BuildOptions {
            device_ordinal: -1,
            num_replicas: replicas.len().max(1) as i64,
            num_partitions: 1,
            device_assignment,
        },
        compile_portable_executable: replicas.is_empty(),
        env_option_overrides: overrides,
    };
    options.encode_to_vec()
}
