//! Compiles with the CUDA plugin for GPUs that are only described. That needs no client, and so no driver.

use std::ptr::null_mut;

use prost::Message;

use super::api::{Api, Failure};
use super::install::{self, PluginSource};
use super::options::{self, CompileOptions, Override};
use super::sys::{self, Handle, Struct};
use crate::backend::Program;
use crate::backend::cpu::environment;
use crate::backend::dry_run::compiler::{Compiler, Optimized};
use crate::backend::dry_run::gpu::Description;
use crate::hlo::{messages, proto};
use crate::target::Target;
use crate::types::{Error, Result};

/// How the names of cuDNN's attention kernels start. XLA would ask a device to build them.
const ATTENTION: &str = "__cudnn$fmha";

messages! {
    ModuleWithConfig { 1 module: Vec<u8> as (bytes) }
}

pub struct Described {
    api: Api,
    topology: Handle,
    options: options::Compiler,
    identity: String,
}

// SAFETY: a topology never changes, and the plugin's functions may be called from any thread.
unsafe impl Send for Described {}
// SAFETY: as above.
unsafe impl Sync for Described {}

impl Described {
    /// For one machine with this many of the GPU.
    pub fn new(source: &PluginSource, gpu: &Description, devices: usize) -> Result<Described> {
        let path = source.locate()?;
        let unusable = |why: String| {
            let remedy = source.remedy(&path);
            Error::Plugin(format!(
                "a dry run needs XLA's CUDA plugin, and cannot use {}: {why}. {remedy}",
                path.display()
            ))
        };
        let canonical = path.canonicalize().map_err(|error| unusable(error.to_string()))?;
        let flags = environment::compiler_flags();
        let api = Api::load(&canonical, "").map_err(unusable)?;
        let target_config = gpu.target_config();
        let topology =
            describe(&api, gpu.name, &target_config, devices).map_err(|failure| unusable(failure.message))?;
        let options = options::Compiler::new(Target::gpu(gpu.capability), &canonical, api.minor_version);
        let wheels = install::nvidia_wheels(&canonical);
        let file = canonical.metadata().ok().map(|file| (file.len(), file.modified().ok()));
        let identity = format!("{:?}", (canonical, file, flags, target_config, wheels));
        Ok(Described { api, topology, options, identity })
    }

    fn compile(&self, hlo: &[u8], options: &[u8]) -> Result<Optimized, Failure> {
        let code = Struct::new(sys::Program::of_hlo(hlo));
        let arguments = sys::Compile {
            topology: self.topology,
            program: &raw const code,
            compile_options: options.as_ptr(),
            compile_options_size: options.len(),
            client: null_mut(),
            executable: null_mut(),
        };
        // SAFETY: every pointer is to what outlives the call, with its true length. The executable is ours until the last call.
        unsafe {
            let executable = self.api.call(arguments)?.executable;
            let optimized = self.inspect(executable);
            self.api.call(sys::ExecutableDestroy { executable })?;
            optimized
        }
    }

    /// # Safety
    /// The executable must be live.
    unsafe fn inspect(&self, executable: Handle) -> Result<Optimized, Failure> {
        let mut program = Struct::<sys::Program>::default();
        // SAFETY: the first call gives the module's size, and the second writes that many bytes.
        let (bytes, memory) = unsafe {
            self.api.call(sys::OptimizedProgram { executable, program: &raw mut program })?;
            let mut bytes = vec![0u8; program.fields.code_size];
            program.fields.code = bytes.as_mut_ptr();
            self.api.call(sys::OptimizedProgram { executable, program: &raw mut program })?;
            (bytes, self.api.call(sys::MemoryStats { executable, ..Default::default() })?)
        };
        let decoded =
            ModuleWithConfig::decode(&bytes[..]).map_err(|error| Failure::new(error.to_string()))?;
        Ok(Optimized { module: decoded.module, scratch_bytes: memory.temp_size_in_bytes as usize })
    }
}

impl Compiler for Described {
    fn identity(&self) -> &str {
        &self.identity
    }

    /// Nothing is timed without a device, so the cache of autotuning must get none of XLA's guesses.
    fn options(&self, program: &Program) -> Vec<u8> {
        self.options.options(program, None)
    }

    fn optimize(&self, program: &Program) -> Result<Optimized> {
        let mut options = self.options(program);
        let disguised = with_attention_disguised(&program.hlo);
        if disguised.is_some() {
            // A message that follows another is merged into it.
            options.extend(skipping_unknown_calls());
        }
        let hlo = disguised.as_ref().unwrap_or(&program.hlo);
        self.compile(hlo, &options).map_err(|failure| failure.into_error(Error::Compile))
    }
}

impl Drop for Described {
    fn drop(&mut self) {
        // SAFETY: we own the topology.
        let _ = unsafe { self.api.call(sys::TopologyDestroy { topology: self.topology }) };
    }
}

fn describe(api: &Api, name: &str, target_config: &str, devices: usize) -> Result<Handle, Failure> {
    // Slices, machines in each, and GPUs in each of those.
    let layout = format!("1x1x{devices}");
    let options = [("target_config", target_config), ("topology", &layout)].map(|(name, text)| {
        Struct::new(sys::NamedValue {
            name: name.as_ptr(),
            name_size: name.len(),
            r#type: sys::NAMED_STRING,
            int64_value: text.as_ptr().expose_provenance() as i64,
            value_size: text.len(),
        })
    });
    let arguments = sys::TopologyCreate {
        topology_name: name.as_ptr(),
        topology_name_size: name.len(),
        create_options: options.as_ptr(),
        num_options: options.len(),
        topology: null_mut(),
    };
    // SAFETY: the name and the options outlive the call. The CUDA plugin may be initialised again, for a client.
    unsafe {
        api.call(sys::PluginInitialize {})?;
        Ok(api.call(arguments)?.topology)
    }
}

/// Under a name that XLA does not know, a call keeps its operands, results and layouts. `None` if the module has no such call.
fn with_attention_disguised(hlo: &[u8]) -> Option<Vec<u8>> {
    let mut module = proto::Module::decode(hlo).expect("markstep wrote the module");
    let mut has_attention = false;
    for instruction in module.computations.iter_mut().flat_map(|computation| &mut computation.instructions) {
        if instruction.custom_call_target.starts_with(ATTENTION) {
            instruction.custom_call_target.insert_str(0, "described");
            has_attention = true;
        }
    }
    has_attention.then(|| module.encode_to_vec())
}

fn skipping_unknown_calls() -> Vec<u8> {
    let on = Override { bool_field: Some(true), ..Override::default() };
    let env_option_overrides = [("xla_gpu_mock_custom_calls".into(), on)].into();
    CompileOptions { env_option_overrides, ..CompileOptions::default() }.encode_to_vec()
}
