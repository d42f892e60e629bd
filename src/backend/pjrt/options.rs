//! The compile options, as a serialized `CompileOptionsProto` (OpenXLA's `compile_options.proto`).

use std::collections::BTreeMap;
use std::path::Path;

use prost::Message;

use super::{install, survey};
use crate::backend::Program;
use crate::backend::cpu::{cores, environment};
use crate::hlo::messages;
use crate::target::Target;
use crate::target::options::{Compilation, OptionValue};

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

/// What the options depend on, beside the program.
pub struct Compiler {
    pub target: Target,
    plugin_version: i32,
    cuda: Option<u32>,
    cuda_folder: Option<String>,
    /// The names of those in `XLA_FLAGS`.
    users_flags: Vec<String>,
}

impl Compiler {
    /// For the plugin at `library`, with this minor version of PJRT.
    pub fn new(target: Target, library: &Path, plugin_version: i32) -> Compiler {
        Compiler {
            target,
            plugin_version,
            cuda: install::cuda_version(library),
            cuda_folder: install::cuda_folder(library),
            users_flags: environment::flag_names(),
        }
    }

    pub fn options(&self, program: &Program, autotuning_folder: Option<&str>) -> Vec<u8> {
        let replicas = &program.replicas;
        let device_assignment = (!replicas.is_empty()).then(|| Assignment {
            replica_count: replicas.len() as i32,
            computation_count: 1,
            computation_devices: vec![ComputationDevices { replica_device_ids: replicas.clone() }],
        });
        let options = CompileOptions {
            executable_build_options: BuildOptions {
                device_ordinal: -1,
                num_replicas: replicas.len().max(1) as i64,
                num_partitions: 1,
                device_assignment,
            },
            compile_portable_executable: replicas.is_empty(),
            env_option_overrides: self.overrides(program, autotuning_folder),
        };
        options.encode_to_vec()
    }

    fn overrides(&self, program: &Program, autotuning_folder: Option<&str>) -> BTreeMap<String, Override> {
        let compilation = Compilation {
            plugin_version: self.plugin_version,
            cores: cores::count(),
            cuda: self.cuda,
            cuda_folder: self.cuda_folder.as_deref(),
            autotuning_folder,
            is_deterministic: program.is_deterministic,
            is_light: survey::has_only_small_ops(&program.graph),
            has_work_to_share: survey::has_work_to_share(&program.graph),
            loops: survey::loops(&program.graph),
        };
        let mut overrides = BTreeMap::new();
        for option in (self.target.compile_options)(&compilation) {
            // An override would beat the user's flag.
            if option.is_required || !self.users_flags.iter().any(|flag| flag == option.name) {
                overrides.insert(option.name.into(), option.value.into());
            }
        }
        overrides
    }
}

impl From<OptionValue> for Override {
    fn from(value: OptionValue) -> Override {
        match value {
            OptionValue::Switch(value) => Override { bool_field: Some(value), ..Override::default() },
            OptionValue::Number(value) => Override { int_field: Some(value), ..Override::default() },
            OptionValue::Text(value) => Override { string_field: Some(value), ..Override::default() },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ir::{Function, Graph, Op, Scan, Unary};
    use crate::types::{DType, Type};

    const GRAPHS: &str = "xla_gpu_enable_command_buffer";
    const UNROLLS: &str = "xla_gpu_command_buffer_unroll_loops";
    const AUTOTUNING: &str = "xla_gpu_per_fusion_autotune_cache_dir";

    /// A negation, inside a scan of each of these lengths.
    fn nested_scans(lengths: &[usize]) -> Graph {
        let mut graph = Graph::default();
        let x = graph.push_input(Type::scalar(DType::F32));
        graph.outputs = match *lengths {
            [] => vec![graph.push(Op::Unary(Unary::Neg), &[x])],
            [length, ref inner @ ..] => {
                let body = Function::new("body", nested_scans(inner), None).unwrap();
                graph.push_results(
                    Op::Scan(body, Scan { length, carries: 1, stacks: 0, reverse: false }),
                    &[x],
                )
            }
        };
        graph
    }

    fn gpu(folder: &str, plugin_version: i32) -> Compiler {
        let library = Path::new("/nowhere/jax_plugins").join(folder).join("xla_cuda_plugin.so");
        Compiler { users_flags: Vec::new(), ..Compiler::new(Target::gpu([9, 0]), &library, plugin_version) }
    }

    #[test]
    fn loops_go_into_cuda_graphs_and_only_short_ones_are_unrolled() {
        for (compiler, lengths, expected) in [
            (gpu("xla_cuda13", 118), &[][..], [false, false]),
            (gpu("xla_cuda13", 118), &[1000], [true, true]),
            (gpu("xla_cuda13", 118), &[1000, 1000], [true, false]),
            (gpu("xla_cuda13", 118), &[1 << 30; 4], [true, false]),
            (gpu("xla_cuda12", 118), &[1000], [true, false]),
            (gpu("xla_cuda13", 119), &[1000], [false, false]),
        ] {
            let overrides = compiler.overrides(&Program::new(nested_scans(lengths), &[]), None);
            assert_eq!([GRAPHS, UNROLLS].map(|name| overrides.contains_key(name)), expected, "{lengths:?}");
        }
    }

    #[test]
    fn a_users_flag_wins_unless_results_depend_on_the_option() {
        let users_flags = vec![GRAPHS.into(), "xla_allow_excess_precision".into()];
        let compiler = Compiler { users_flags, ..gpu("xla_cuda13", 118) };
        let overrides = compiler.overrides(&Program::new(nested_scans(&[10]), &[]), None);
        assert!(!overrides.contains_key(GRAPHS) && overrides.contains_key(UNROLLS));
        assert_eq!(overrides["xla_allow_excess_precision"].bool_field, Some(false));
    }

    #[test]
    fn a_deterministic_program_reads_no_timings() {
        for is_deterministic in [false, true] {
            let program = Program { is_deterministic, ..Program::new(nested_scans(&[]), &[]) };
            let overrides = gpu("xla_cuda13", 118).overrides(&program, Some("/timings"));
            assert_eq!(overrides.contains_key(AUTOTUNING), !is_deterministic);
        }
    }
}
