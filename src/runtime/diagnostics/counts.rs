//! What a dry run reports of a step.

use std::fmt;
use std::time::Duration;

use super::units::{bytes, scaled};
use crate::backend::Gpu;

/// The lines that a report prints.
const SHOWN_LINES: usize = 5;

/// What a step would do on a GPU, counted in a [dry run](crate::Config::dry_run) from the programs that XLA compiled for it.
/// Printing it gives the report. For a step on several GPUs, each figure is that of one.
///
/// Arithmetic is that of products, convolutions and attention, at two operations for each multiply-add.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct StepCounts {
    /// What asked for the evaluation, with its line, such as `mark_step at src/main.rs:20:9`.
    pub trigger: String,
    /// The GPU that was described.
    pub gpu: Gpu,
    /// Programs and collectives that the host starts.
    pub launches: usize,
    /// Kernels that those programs run.
    pub kernels: u64,
    /// Arithmetic on the tensor cores, with operands of at most 16 bits.
    pub half_flop: u64,
    /// Arithmetic on the tensor cores, in TF32.
    pub tf32_flop: u64,
    /// Arithmetic off the tensor cores, which is mostly that in full `f32`.
    pub f32_flop: u64,
    /// What the kernels read from the GPU's memory, and write to it.
    pub traffic_bytes: u64,
    /// The most that one of the programs needs beside its inputs and outputs.
    pub scratch_bytes: usize,
    /// The most that the GPU holds during the step: every live tensor, and the scratch memory of the running program.
    pub peak_bytes: usize,
    /// The [share](crate::Config::memory_fraction) of the GPU's memory that XLA may use.
    pub usable_bytes: usize,
    /// The arithmetic, the traffic and the kernels, added up at fixed rates. It ranks programs, and is not a timing.
    pub estimate: Duration,
    /// The step has a `while_loop`, which is counted for one iteration.
    pub has_open_loop: bool,
    /// The lines that recorded the step's work, costliest first.
    pub lines: Vec<LineCost>,
}

/// A line of the user's code, and its part in a step.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LineCost {
    /// As the compiler names it.
    pub file: &'static str,
    /// From 1.
    pub line: u32,
    /// Roughly how much of the [estimate](StepCounts::estimate) it causes, from 0 to 1.
    pub share: f64,
}

impl StepCounts {
    /// Whether the peak is within what XLA may use.
    pub fn fits(&self) -> bool {
        self.peak_bytes <= self.usable_bytes
    }

    fn verdict(&self) -> String {
        let total_bytes = self.gpu.description().memory_bytes;
        let [usable, total] = [self.usable_bytes, total_bytes].map(|it| bytes(it as u64));
        if self.fits() {
            return format!("it fits in the {usable} that XLA may use of {total}");
        }
        let fraction = (100.0 * self.peak_bytes as f64 / total_bytes as f64).ceil() / 100.0;
        if fraction < 1.0 {
            return format!(
                "it DOES NOT FIT in the {usable} that XLA may use of {total}, and needs MARKSTEP_MEMORY_FRACTION={fraction} or more"
            );
        }
        format!("it DOES NOT FIT in the GPU's {total}")
    }
}

impl fmt::Display for StepCounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [half, tf32, f32] = [self.half_flop, self.tf32_flop, self.f32_flop].map(|it| scaled(it, "FLOP"));
        let [peak, scratch] = [self.peak_bytes, self.scratch_bytes].map(|it| bytes(it as u64));
        writeln!(f, "{}, counted for an {}", self.trigger, self.gpu.description().name)?;
        writeln!(f, "  memory      peak {peak}, with {scratch} of scratch: {}", self.verdict())?;
        writeln!(f, "  launches    {}", self.launches)?;
        writeln!(f, "  kernels     {}", self.kernels)?;
        writeln!(
            f,
            "  arithmetic  {half} in half precision and {tf32} in TF32 on the tensor cores, {f32} off them"
        )?;
        writeln!(f, "  traffic     {}", bytes(self.traffic_bytes))?;
        write!(f, "  estimate    {:.2} ms (a count, not a timing)", self.estimate.as_secs_f64() * 1e3)?;
        if self.has_open_loop {
            write!(f, ", for one iteration of each while_loop")?;
        }
        for LineCost { file, line, share } in
            self.lines.iter().take(SHOWN_LINES).filter(|it| it.share >= 0.01)
        {
            write!(f, "\n  {:>9.0}%  {file}:{line}", share * 100.0)?;
        }
        Ok(())
    }
}
