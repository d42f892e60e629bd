//! A program that has been counted. Running it only takes and frees memory.

use std::sync::Arc;

use prost::Message;

use super::compiler::Optimized;
use super::count::count;
use super::memory::{Array, Memory};
use super::work::Work;
use crate::backend::{Argument, Executable, Launched, Program};
use crate::hlo::proto;
use crate::types::{Error, Result};

pub struct Counted {
    optimized: Optimized,
    work: Work,
    /// On each device, where the program is partitioned.
    output_bytes: Vec<usize>,
    memories: Arc<[Arc<Memory>]>,
}

impl Counted {
    pub fn new(program: &Program, optimized: Optimized, memories: Arc<[Arc<Memory>]>) -> Result<Counted> {
        let work = proto::Module::decode(&optimized.module[..]).ok().as_ref().and_then(count);
        let work = work.ok_or_else(|| Error::Compile("XLA's optimized module cannot be read".into()))?;
        let lowered = proto::Module::decode(&program.hlo[..]).expect("markstep wrote the module");
        let outputs = lowered.host_program_shape.unwrap_or_default().result.tuple_shapes;
        let output_bytes = outputs.iter().map(|output| output.bytes() as usize).collect();
        Ok(Counted { optimized, work, output_bytes, memories })
    }
}

impl Executable for Counted {
    fn run(&self, devices: &[usize], arguments: &[Argument]) -> Result<Launched> {
        let donated = arguments.iter().filter(|argument| argument.expendable);
        Array::release_all(donated.filter_map(|argument| Array::of(argument.storage)));
        let mut outputs = Vec::new();
        for &device in devices {
            let memory = &self.memories[device];
            outputs.extend(Array::results(&self.output_bytes, memory).map(|array| Box::new(array) as _));
            memory.touch(self.optimized.scratch_bytes);
        }
        Ok(Launched { outputs, completions: Default::default() })
    }

    /// The module is stored, and not its counts, so that a markstep which counts otherwise finds nothing stale.
    fn serialize(&self) -> Option<Vec<u8>> {
        Some([&self.optimized.scratch_bytes.to_le_bytes()[..], &self.optimized.module].concat())
    }

    fn scratch_bytes(&self) -> usize {
        self.optimized.scratch_bytes
    }

    fn work(&self) -> Work {
        self.work
    }
}

pub fn deserialize(bytes: &[u8]) -> Option<Optimized> {
    let (scratch_bytes, module) = bytes.split_first_chunk()?;
    Some(Optimized { module: module.to_vec(), scratch_bytes: usize::from_le_bytes(*scratch_bytes) })
}
