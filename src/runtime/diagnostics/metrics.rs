//! Counters of what a runtime has done.

use std::fmt;
use std::time::Duration;

/// Totals since the runtime started. A step is one evaluation, by `mark_step` or by a read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metrics {
    /// Primitive ops evaluated.
    pub ops: u64,
    /// Steps that found their plan in the cache.
    pub step_hits: u64,
    /// Steps that did not.
    pub step_misses: u64,
    /// Those of them that had to be cut into segments. The sizes in one bucket share a cut.
    pub cuts: u64,
    /// Segments of new steps that were already compiled in memory.
    pub segment_hits: u64,
    /// Segments that were loaded from the disk cache.
    pub disk_hits: u64,
    /// Segments that the backend compiled.
    pub compiles: u64,
    /// Segments run.
    pub launches: u64,
    /// The most parameters that any segment has taken.
    pub max_segment_inputs: usize,
    /// The most outputs that any segment has given.
    pub max_segment_outputs: usize,
    /// Parameters that the latest step would have taken uncut.
    pub last_step_inputs: usize,
    /// Segments that the latest step ran.
    pub last_step_segments: usize,
    /// Input buffers that were overwritten by an output.
    pub donations: u64,
    /// Device buffers now alive.
    pub live_buffers: usize,
    /// Their total size.
    pub live_bytes: usize,
    /// The highest that `live_bytes` has been, with the scratch memory of the segment then running.
    pub peak_bytes: usize,
    /// Time spent walking and hashing pending ops.
    pub hash_time: Duration,
    /// Time spent cutting steps into segments.
    pub cut_time: Duration,
    /// Time spent rewriting.
    pub rewrite_time: Duration,
    /// Time spent lowering to HLO.
    pub lower_time: Duration,
    /// Time spent compiling and loading programs, summed over the threads that do so.
    pub compile_time: Duration,
    /// Time spent queueing segments, on any thread, and waiting whenever the queue is full.
    pub launch_time: Duration,
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Metrics { ops, step_misses, launches, compiles, disk_hits, segment_hits, .. } = self;
        let (inputs, outputs) = (self.max_segment_inputs, self.max_segment_outputs);
        let [live, peak] = [self.live_bytes, self.peak_bytes].map(|bytes| bytes as f64 / 1e6);
        writeln!(f, "steps     {} ({step_misses} new), {ops} ops", self.step_hits + step_misses)?;
        write!(f, "segments  {launches} run; {compiles} compiled, {disk_hits} loaded from disk, ")?;
        writeln!(f, "{segment_hits} reused; at most {inputs} inputs and {outputs} outputs")?;
        write!(f, "memory    {live:.1} MB in {} buffers, peak {peak:.1} MB; ", self.live_buffers)?;
        writeln!(f, "{} buffers donated", self.donations)?;
        let Metrics { hash_time, cut_time, rewrite_time, lower_time, compile_time, launch_time, .. } = self;
        write!(f, "time      hash {hash_time:.1?}, cut {cut_time:.1?}, rewrite {rewrite_time:.1?}, ")?;
        write!(f, "lower {lower_time:.1?}, compile {compile_time:.1?}, launch {launch_time:.1?}")
    }
}
