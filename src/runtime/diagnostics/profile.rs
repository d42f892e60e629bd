//! What a profile reports.

use std::fmt;
use std::time::Duration;

use super::units::bytes;
use crate::types::{DType, Type};

/// How many lines, and how many tensors, the table has.
const SHOWN_LINES: usize = 12;
const SHOWN_TENSORS: usize = 6;

/// Where the device's time and memory went in a [`profile`](crate::profile). Printing it gives a table.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Profile {
    /// How many programs ran.
    pub launches: usize,
    /// How long they took, each timed whole. What a step takes beyond that is the host's, or a collective's.
    pub device_time: Duration,
    /// Slowest first. They share `device_time`, by what each takes when it is timed apart.
    pub lines: Vec<LineTime>,
    /// What the largest step held at its peak, largest first. It is counted from shapes, so XLA's own scratch memory is left out.
    pub tensors_at_peak: Vec<HeldTensors>,
}

/// The device's time for a line of the user's code.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LineTime {
    /// As the compiler names it.
    pub file: &'static str,
    /// From 1.
    pub line: u32,
    /// For the ops that it recorded.
    pub forward: Duration,
    /// For their gradients.
    pub backward: Duration,
}

/// Tensors of one type that one line has made.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct HeldTensors {
    /// As the compiler names it.
    pub file: &'static str,
    /// From 1.
    pub line: u32,
    /// Whether they are of the line's gradient.
    pub is_backward: bool,
    /// How many there are.
    pub count: usize,
    /// That of each.
    pub dtype: DType,
    /// That of each.
    pub shape: Vec<usize>,
    /// Of them all.
    pub bytes: usize,
}

impl Profile {
    /// The size of [`tensors_at_peak`](Profile::tensors_at_peak).
    pub fn peak_bytes(&self) -> usize {
        self.tensors_at_peak.iter().map(|tensors| tensors.bytes).sum()
    }
}

impl LineTime {
    /// Forward and backward.
    pub fn total(&self) -> Duration {
        self.forward + self.backward
    }
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let whole = milliseconds(self.device_time);
        writeln!(f, "the device took {whole:.2} ms in {} launches", self.launches)?;
        writeln!(f, "  share   forward  backward")?;
        for line @ LineTime { file, forward, backward, .. } in self.lines.iter().take(SHOWN_LINES) {
            let share = 100.0 * milliseconds(line.total()) / whole.max(f64::MIN_POSITIVE);
            let [forward, backward] = [*forward, *backward].map(milliseconds);
            writeln!(f, "{share:>6.1}% {forward:>9.2} {backward:>9.2}  {file}:{}", line.line)?;
        }
        write!(f, "at the peak it held {}", bytes(self.peak_bytes() as u64))?;
        self.tensors_at_peak.iter().take(SHOWN_TENSORS).try_for_each(|tensors| write!(f, "\n{tensors}"))
    }
}

impl fmt::Display for HeldTensors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let HeldTensors { file, line, count, .. } = self;
        let ty = Type::new(self.dtype, &self.shape);
        let pass = if self.is_backward { ", backward" } else { "" };
        write!(f, "{:>9}  {count} × {ty} from {file}:{line}{pass}", bytes(self.bytes as u64))
    }
}
