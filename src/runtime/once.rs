//! Runs single programs outside any plan, and waits for them, as a replay and a profile do.

use super::plan::Compiled;
use super::programs::Devices;
use super::{Buffer, Runtime, compile};
use crate::backend::{Argument, Launched};
use crate::ir::Graph;
use crate::passes::segment::Segment;
use crate::passes::step::Step;
use crate::types::{Literal, Result};

impl Runtime {
    /// The graph has no run-time scalar, and fits the parameter limit. Its checks are not reported.
    pub(super) fn run_once(&self, graph: Graph, inputs: &[&Literal], device: usize) -> Result<Vec<Literal>> {
        let types = graph.output_types();
        let mut step = Step::new(graph, false, std::panic::Location::caller());
        self.0.run_passes(&self.0.target, |passes| passes.lower_calls(&mut step));
        step.graph.outputs.truncate(types.len());
        let segment = Segment { graph: step.graph, donations: Vec::new() };
        let (program, _) = compile::on_large_stack(|| self.0.program_for(&segment, Devices::AnyOne))??;
        let inputs = inputs.iter().map(|input| self.upload(input, device)).collect::<Result<_>>()?;
        let outputs = self.run_and_wait(&program, inputs, device)?;
        outputs.iter().zip(&types).map(|(output, ty)| output.storage().download(ty)).collect()
    }

    /// The arguments end with the program's scalars, if it has any.
    pub(super) fn run_and_wait(
        &self,
        program: &Compiled,
        arguments: Vec<Buffer>,
        device: usize,
    ) -> Result<Vec<Buffer>> {
        let argument = |(number, buffer): (usize, _)| Argument {
            storage: Buffer::storage(buffer),
            expendable: buffer.is_expendable()
                && program.outputs.iter().any(|output| output.overwrites == Some(number)),
        };
        let arguments = Vec::from_iter(arguments.iter().enumerate().map(argument));
        let Launched { outputs, completions } = program.executable.run(&[device], &arguments)?;
        completions.iter().try_for_each(|completion| completion.wait())?;
        let sizes = program.outputs.iter().map(|output| output.bytes);
        Ok(Buffer::outputs(outputs, sizes, device, &self.0.gauge).collect())
    }
}
