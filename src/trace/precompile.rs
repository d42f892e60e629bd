//! Compiles ahead all that some code needs for any sizes within given ranges.
//!
//! Code may do anything with a size, so the only way to learn its programs is to run it, and the ranges have too many combinations to run
//! them all. So the search starts from each set of sizes that has needed a new program, and changes one size at a time.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use indicatif::{ProgressBar, ProgressStyle};
use rustc_hash::{FxHashMap, FxHashSet};

use super::context::{self, Probe};
use super::mark_step;
use crate::ir::Fingerprint;
use crate::passes::pad::{Declaration, Lease, fine_capacity};
use crate::runtime::Runtime;
use crate::types::{Error, MAX_ELEMENTS, Result};

/// The most sets of sizes that may need new programs.
const MAX_STARTS: usize = 4096;
/// So many sizes on either side of a start are tried, since a size's remainder may choose the ops, as it does for patches.
const NEIGHBOURS: usize = 16;

/// Compiles the programs that `run` needs for any sizes within `ranges`, so that no later call of the same code waits for the compiler.
///
/// It calls `run` with some of those sizes. Make up inputs of them, and compute and read just what a real call does, on this thread.
/// The thread's random numbers then go on as if nothing had been drawn. On a terminal, a bar shows the progress.
///
/// ```
/// # use markstep::prelude::*;
/// let layer = Linear::new(4, 4);
/// let embed = |x: &Tensor| layer.forward(x).mean(0).to_vec::<f32>();
/// markstep::precompile([2..=30], |[tokens]| embed(&Tensor::from_slice(&vec![0f32; 4 * tokens], [tokens, 4])).map(drop))?;
///
/// markstep::Runtime::current()?.allow_compiles(false);
/// embed(&Tensor::from_slice(&[1f32; 4 * 11], [11, 4]))?;
/// # Ok::<(), markstep::Error>(())
/// ```
///
/// The steps do run. For training, have `run` clone the model and the optimizer and take two steps, since a first step is another
/// program than the later ones.
///
/// # Errors
/// The first that `run` gives. [`Error::Config`] if [padding](crate::Config::padding) is off, if `run` evaluates nothing, or once
/// 4,096 sets of sizes have each needed new programs.
///
/// # Panics
/// If a range is empty, or ends past the limit on a tensor's elements.
#[track_caller]
pub fn precompile<const N: usize, E: From<Error>>(
    ranges: [RangeInclusive<usize>; N],
    mut run: impl FnMut([usize; N]) -> Result<(), E>,
) -> Result<(), E> {
    for range in &ranges {
        assert!(!range.is_empty(), "precompile: the range {range:?} is empty");
        assert!(
            *range.end() as u64 <= MAX_ELEMENTS,
            "precompile: no tensor is as long as the end of {range:?}"
        );
    }
    let runtime = Runtime::current()?;
    if !runtime.config().pads() {
        return Err(refusal("needs padding, and so the default rewrite level"));
    }
    // Whatever is pending is no part of the first run.
    mark_step()?;
    let generator = context::generator(|generator| generator.clone());
    let _same_draws_afterwards = context::scoped(|context| &mut context.generator, Some(generator));
    let style = ProgressStyle::with_template("markstep: compiling {wide_bar} {pos}/{len} {elapsed}");
    let mut search = Search {
        run: &mut run,
        ranges: &ranges,
        declaration: Arc::default(),
        probes: FxHashMap::default(),
        programs: FxHashSet::default(),
        starts: Vec::new(),
        bar: ProgressBar::new(0).with_style(style.expect("the template is well formed")),
    };

    let largest = ranges.each_ref().map(|range| *range.end());
    if search.probe(largest)?.programs.is_empty() {
        return Err(refusal("saw no step; its closure must read a result, on the calling thread"));
    }
    // Every size changes at once, each by another amount. That shows which vary together before much is compiled.
    search.probe(std::array::from_fn(|axis| {
        let (least, greatest) = ranges[axis].clone().into_inner();
        (greatest - (greatest - least) / 3).saturating_sub(axis + 1).max(least)
    }))?;
    // A late run may still show that more sizes vary, which changes the programs of the earlier ones.
    loop {
        search.explore(largest)?;
        let count = search.probes.len();
        search.probes.retain(|_, probe| !probe.leases.iter().any(Lease::has_ended));
        if search.probes.len() == count {
            break;
        }
    }
    runtime.history().declare(&search.declaration);
    search.bar.finish_and_clear();
    Ok(())
}

fn refusal<E: From<Error>>(problem: &str) -> E {
    Error::Config(format!("precompile {problem}")).into()
}

struct Search<'a, const N: usize, E> {
    run: &'a mut dyn FnMut([usize; N]) -> Result<(), E>,
    ranges: &'a [RangeInclusive<usize>; N],
    declaration: Arc<Declaration>,
    probes: FxHashMap<[usize; N], Probe>,
    /// Those that this exploration has met.
    programs: FxHashSet<Fingerprint>,
    /// The sizes at which it met one for the first time.
    starts: Vec<[usize; N]>,
    bar: ProgressBar,
}

impl<const N: usize, E: From<Error>> Search<'_, N, E> {
    fn probe(&mut self, sizes: [usize; N]) -> Result<Probe, E> {
        let probe = Probe { declaration: self.declaration.clone(), ..Probe::default() };
        let _probing = context::scoped(|context| &mut context.probe, Some(probe));
        (self.run)(sizes)?;
        Ok(context::with(|context| context.probe.take()).unwrap_or_default())
    }

    fn explore(&mut self, first: [usize; N]) -> Result<(), E> {
        self.programs.clear();
        self.starts.clear();
        self.visit(first)?;
        let mut done = 0;
        while let Some(&start) = self.starts.get(done) {
            (0..N).try_for_each(|axis| self.vary(start, axis))?;
            done += 1;
            self.bar.set_position(done as u64);
        }
        Ok(())
    }

    /// Tries other sizes on one axis: those near the start's, the ends of the buckets, and where programs change between them.
    fn vary(&mut self, start: [usize; N], axis: usize) -> Result<(), E> {
        let range = &self.ranges[axis];
        let near = start[axis].saturating_sub(NEIGHBOURS)..=start[axis] + NEIGHBOURS;
        let mut visit = |size: usize| {
            let mut sizes = start;
            sizes[axis] = size;
            self.visit(sizes)
        };
        let mut found = BTreeMap::new();
        for size in ends_of_buckets(range).into_iter().chain(near.filter(|size| range.contains(size))) {
            found.insert(size, visit(size)?);
        }
        let mut gaps = Vec::from_iter(found.keys().copied().zip(found.keys().copied().skip(1)));
        while let Some((low, high)) = gaps.pop() {
            if high - low < 2 || found[&low] == found[&high] {
                continue;
            }
            let middle = low.midpoint(high);
            let programs = visit(middle)?;
            // Programs that come back follow a remainder, and differ across every gap.
            let is_cyclic =
                ![found[&low], found[&high]].contains(&programs) && found.values().any(|&it| it == programs);
            found.insert(middle, programs);
            if !is_cyclic {
                gaps.extend([(low, middle), (middle, high)]);
            }
        }
        Ok(())
    }

    /// The result stands for the programs at these sizes.
    fn visit(&mut self, sizes: [usize; N]) -> Result<Fingerprint, E> {
        if !self.probes.contains_key(&sizes) {
            let probe = self.probe(sizes)?;
            self.probes.insert(sizes, probe);
        }
        let programs = &self.probes[&sizes].programs;
        if !programs.iter().all(|program| self.programs.contains(program)) {
            if self.starts.len() == MAX_STARTS {
                return Err(refusal(&format!(
                    "met over {MAX_STARTS} sets of sizes with programs of their own; narrow the ranges"
                )));
            }
            self.programs.extend(programs);
            self.starts.push(sizes);
            self.bar.set_length(self.starts.len() as u64);
        }
        Ok(Fingerprint::of(programs))
    }
}

/// The least and the greatest size of each, within the range.
fn ends_of_buckets(range: &RangeInclusive<usize>) -> Vec<usize> {
    let mut ends = Vec::new();
    let mut least = *range.start();
    loop {
        let greatest = fine_capacity(least).min(*range.end());
        ends.extend([least, greatest]);
        if greatest == *range.end() {
            return ends;
        }
        least = greatest + 1;
    }
}
