//! Compiles ahead all that some code needs for any sizes within given ranges.
//!
//! Code may do anything with a size, so the only way to learn its programs is to run it. It runs at both ends of each bucket. Where two
//! neighbouring runs used different programs, as when a length is halved or has 1 added, it also runs between them.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use indicatif::{ProgressBar, ProgressStyle};
use rustc_hash::FxHashMap;

use super::context::{self, Probe};
use super::mark_step;
use crate::ir::Fingerprint;
use crate::passes::pad::{Lease, fine_capacity};
use crate::runtime::Runtime;
use crate::types::{Error, Result};

/// Of the ends of buckets. Each takes a run of the user's code, and about one in 2^N a compile.
const MAX_COMBINATIONS: usize = 1 << 14;

/// Compiles the programs that `run` needs for any sizes within `ranges`, so that no later call of the same code waits for the compiler.
///
/// It calls `run` with some of those sizes. Make up inputs of them, and compute and read just what a real call does. The steps do run,
/// so train only a clone. On a terminal, a bar shows the progress.
///
/// ```
/// # use markstep::prelude::*;
/// let layer = Linear::new(4, 4);
/// let embed = |x: &Tensor| layer.forward(x).mean(0).to_vec::<f32>();
/// markstep::precompile([2..=30], |[tokens]| embed(&Tensor::from_slice(&vec![0f32; 4 * tokens], [tokens, 4])).map(drop))?;
///
/// markstep::Runtime::current()?.allow_compiles(false);
/// embed(&Tensor::from_slice(&[1f32; 4 * 11], [11, 4]))?;
/// # markstep::Runtime::current()?.allow_compiles(true);
/// # Ok::<(), markstep::Error>(())
/// ```
///
/// # Errors
/// The first that `run` gives. [`Error::Config`] if [padding](crate::Config::padding) is off, or if the ranges together have more than
/// 16,384 combinations of their buckets' ends.
///
/// # Panics
/// If a range is empty.
#[track_caller]
pub fn precompile<const N: usize, E: From<Error>>(
    ranges: [RangeInclusive<usize>; N],
    mut run: impl FnMut([usize; N]) -> Result<(), E>,
) -> Result<(), E> {
    if let Some(range) = ranges.iter().find(|range| range.is_empty()) {
        panic!("precompile: the range {range:?} is empty");
    }
    if !Runtime::current()?.config().pads() {
        return Err(Error::Config("precompile needs padding, and so the default rewrite level".into()).into());
    }
    let seeds = ranges.each_ref().map(ends_of_buckets);
    let combinations = seeds.iter().fold(1usize, |count, seeds| count.saturating_mul(seeds.len()));
    if combinations > MAX_COMBINATIONS {
        let problem = format!(
            "precompile would run {combinations} combinations of sizes, and the limit is {MAX_COMBINATIONS}; narrow the ranges"
        );
        return Err(Error::Config(problem).into());
    }
    // Whatever is pending is no part of the first run.
    mark_step()?;
    let style = ProgressStyle::with_template("markstep: compiling {wide_bar} {pos}/{len} {elapsed}");
    let bar = ProgressBar::new(combinations as u64).with_style(style.expect("the template is well formed"));
    let mut search = Search { run: &mut run, seeds: &seeds, probes: FxHashMap::default(), bar };

    // Every size changes at once, each by another amount. That shows which vary together before much is compiled.
    let largest = ranges.each_ref().map(|range| *range.end());
    let smaller = std::array::from_fn(|axis| {
        let (least, greatest) = ranges[axis].clone().into_inner();
        (greatest - (greatest - least) / 3).saturating_sub(axis + 1).max(least)
    });
    search.run(largest)?;
    search.run(smaller)?;
    // A late run may still show that more sizes vary, which changes the programs of the earlier ones.
    loop {
        search.along(0, largest)?;
        let count = search.probes.len();
        search.probes.retain(|_, probe| !probe.leases.iter().any(Lease::has_ended));
        if search.probes.len() == count {
            search.bar.finish_and_clear();
            return Ok(());
        }
    }
}

/// The least and the greatest size of each, within the range.
fn ends_of_buckets(range: &RangeInclusive<usize>) -> Vec<usize> {
    let mut ends = Vec::new();
    let mut least = *range.start();
    loop {
        // No tensor is that long, and its capacity would overflow.
        let capacity = if least < usize::MAX / 2 { fine_capacity(least) } else { usize::MAX };
        let greatest = capacity.min(*range.end());
        ends.extend([least, greatest]);
        if greatest == *range.end() {
            ends.dedup();
            return ends;
        }
        least = greatest + 1;
    }
}

struct Search<'a, const N: usize, E> {
    run: &'a mut dyn FnMut([usize; N]) -> Result<(), E>,
    /// For each axis.
    seeds: &'a [Vec<usize>; N],
    probes: FxHashMap<[usize; N], Probe>,
    bar: ProgressBar,
}

impl<const N: usize, E: From<Error>> Search<'_, N, E> {
    fn run(&mut self, sizes: [usize; N]) -> Result<Probe, E> {
        let _probing = context::scoped(|context| &mut context.probe, Some(Probe::default()));
        (self.run)(sizes)?;
        Ok(context::with(|context| context.probe.take()).unwrap_or_default())
    }

    /// Tries the axes from this one on, with the given sizes for those before. The result stands for all the programs that it met.
    fn along(&mut self, axis: usize, mut sizes: [usize; N]) -> Result<Fingerprint, E> {
        if axis == N {
            return self.programs_at(sizes);
        }
        let mut found = BTreeMap::new();
        let mut untried = self.seeds[axis].clone();
        while !untried.is_empty() {
            for size in untried {
                sizes[axis] = size;
                found.insert(size, self.along(axis + 1, sizes)?);
            }
            let neighbours = found.iter().zip(found.iter().skip(1));
            let gaps = neighbours.filter(|((low, below), (high, above))| below != above && *high - *low > 1);
            untried = gaps.map(|((&low, _), (&high, _))| low.midpoint(high)).collect();
        }
        Ok(Fingerprint::of(&found))
    }

    fn programs_at(&mut self, sizes: [usize; N]) -> Result<Fingerprint, E> {
        if !self.probes.contains_key(&sizes) {
            let probe = self.run(sizes)?;
            self.probes.insert(sizes, probe);
            let done = self.probes.len() as u64;
            self.bar.set_length(self.bar.length().unwrap_or(0).max(done));
            self.bar.set_position(done);
        }
        Ok(Fingerprint::of(&self.probes[&sizes].programs))
    }
}
