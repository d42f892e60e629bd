//! Remembers the sizes that each form of step has had. That decides which are padded, how far, and for how long.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use lru::LruCache;
use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use super::outline::{Quantity, form_of};
use crate::ir::{Fingerprint, Graph, Op, cost};
use crate::target::Target;

/// So many sets of sizes get exact programs first. A full batch and an epoch's last are two.
const EXACT_SIZES: usize = 2;
const KEPT_FORMS: NonZeroUsize = NonZeroUsize::new(64).unwrap();
const KEPT_BUCKETS: usize = 32;
const MIN_CAPACITY: usize = 8;
const MIN_MEMBER_CAPACITY: usize = 32;
/// With so many sizes that differ, such as those of experts, no combination of them comes back.
const MANY_SIZES: usize = 8;
/// A size has settled if it is that of one padded step in this many.
const SETTLED_SHARE: u64 = 16;
/// Tighter buckets are added only while a form has had so many new padded steps, so that compiling comes to an end.
const TIGHTENING_STEPS: Range<usize> = 12..64;
/// Each must save one part in this many of a mean step...
const SAVED_SHARE: u128 = 25;
/// ...and pay for its compile within this many steps.
const PAYBACK_STEPS: u128 = 10_000;

/// For each quantity of a step, `None` if it is compiled in. Otherwise it is data, and a size is padded to this.
pub type Capacities = Vec<Option<usize>>;

pub(super) struct Advice {
    pub capacities: Capacities,
    pub has_many_sizes: bool,
    pub counts: Arc<Counts>,
}

/// What a form shares with its padded plans.
#[derive(Default)]
pub(super) struct Counts {
    padded_steps: AtomicU64,
    tightenings: AtomicU64,
}

pub struct History(Mutex<LruCache<Fingerprint, Form>>);

struct Form {
    /// The least and the greatest of each quantity.
    ranges: Vec<[Quantity; 2]>,
    exact: Vec<Fingerprint>,
    has_many_sizes: bool,
    /// The capacities in use, each for just the quantities that vary.
    buckets: Vec<Vec<usize>>,
    /// Likewise, the sizes of its padded steps, until it is past tightening.
    sample: Option<Vec<Vec<usize>>>,
    /// In its first step.
    iterations: usize,
    counts: Arc<Counts>,
}

impl Default for History {
    fn default() -> History {
        History(Mutex::new(LruCache::new(KEPT_FORMS)))
    }
}

impl History {
    /// Notes a new step, and says how to pad it, if it should be. Without a target, nothing is compiled just to pad less.
    pub(super) fn meet(&self, graph: &Graph, tightens_for: Option<&Target>) -> Option<Advice> {
        let mut quantities = Vec::new();
        let (key, mut forms) = (form_of(graph, &mut quantities), self.0.lock());
        let form = forms.get_or_insert_mut(key, || Form {
            ranges: quantities.iter().map(|&it| [it; 2]).collect(),
            exact: Vec::new(),
            has_many_sizes: false,
            buckets: Vec::new(),
            sample: None,
            iterations: iterations(graph),
            counts: Arc::default(),
        });
        for ([least, greatest], &quantity) in form.ranges.iter_mut().zip(&quantities) {
            if least == greatest && *least != quantity {
                (form.buckets, form.sample) = (Vec::new(), Some(Vec::new()));
            }
            (*least, *greatest) = (quantity.min(*least), quantity.max(*greatest));
        }
        // A scan runs only its true iterations, so `total` would overstate what padding costs such a step.
        form.sample.take_if(|_| iterations(graph) != form.iterations);
        let sizes = Fingerprint::of(&Vec::from_iter(quantities.iter().map(|&it| size_of(it))));
        let varying = form.varying(&quantities).map(|(_, quantity)| size_of(quantity));
        form.has_many_sizes |= FxHashSet::from_iter(varying).len() > MANY_SIZES;
        if form.exact.len() < EXACT_SIZES && !form.has_many_sizes && !form.exact.contains(&sizes) {
            form.exact.push(sizes);
        }
        let steps_per_compile = || {
            let step_ns = tightens_for.map_or(0, |target| cost::of_graph(graph) / target.speed);
            cost::of_compiling(graph.len()) / step_ns.max(1)
        };
        (!form.exact.contains(&sizes)).then(|| Advice {
            capacities: form.capacities(&quantities, steps_per_compile),
            has_many_sizes: form.has_many_sizes,
            counts: form.counts.clone(),
        })
    }
}

fn iterations(graph: &Graph) -> usize {
    graph.iter().map(|(_, node)| if let Op::Scan(_, scan) = &node.op { scan.length } else { 0 }).sum()
}

fn size_of(quantity: Quantity) -> usize {
    if let Quantity::Size(size) = quantity { size } else { 0 }
}

impl Form {
    fn varying<'a>(&'a self, quantities: &'a [Quantity]) -> impl Iterator<Item = ([Quantity; 2], Quantity)> {
        self.ranges
            .iter()
            .copied()
            .zip(quantities.iter().copied())
            .filter(|([least, greatest], _)| least != greatest)
    }

    /// Axes that must be equal have had the same sizes, so they get the same capacity. `steps_per_compile` is how many
    /// steps take as long as compiling one.
    fn capacities(&mut self, quantities: &[Quantity], steps_per_compile: impl FnOnce() -> u64) -> Capacities {
        let (sizes, own): (Vec<usize>, Vec<usize>) = (self.varying(quantities))
            .map(|([least, greatest], quantity)| match quantity {
                // The cutter then gives each member a segment, and there should be few kinds of those.
                Quantity::Size(size) if self.has_many_sizes => {
                    (size, size.next_power_of_two().max(MIN_MEMBER_CAPACITY))
                }
                Quantity::Size(size) => (size, capacity(size, size_of(greatest) - size_of(least))),
                Quantity::Setting(_) => (0, 0),
            })
            .unzip();
        let mut bucket = match self.has_many_sizes {
            true => own.into_iter(),
            false => {
                let usual = self.bucket(&sizes, own);
                self.tighten(sizes, steps_per_compile).unwrap_or(usual).into_iter()
            }
        };
        self.ranges.iter().map(|[least, greatest]| (least != greatest).then(|| bucket.next())?).collect()
    }

    /// Sizes that vary independently have too many combinations for a program each. So a bucket also serves smaller steps,
    /// and grows to serve more, while its sizes are at most twice their `own`, and in all at most half as large again.
    fn bucket(&mut self, sizes: &[usize], own: Vec<usize>) -> Vec<usize> {
        let most = total(&own) * 3 / 2;
        let serves = |bucket: &Vec<usize>| {
            let fits =
                |(index, capacity): (usize, &usize)| (sizes[index]..=2 * own[index]).contains(capacity);
            total(bucket) <= most && bucket.iter().enumerate().all(fits)
        };
        if let Some(bucket) = self.buckets.iter().filter(|it| serves(it)).min_by_key(|it| total(it)) {
            return bucket.clone();
        }
        let grown = self.buckets.iter().map(|it| Vec::from_iter(it.iter().zip(&own).map(|(a, b)| *a.max(b))));
        let bucket = grown.filter(serves).max_by_key(|it| total(it)).unwrap_or(own);
        self.keep(bucket)
    }

    /// A new bucket that is close to `sizes`, if the steps so far would have gained enough from it. The roomy ones stay, for
    /// sizes that are rare.
    fn tighten(&mut self, sizes: Vec<usize>, steps_per_compile: impl FnOnce() -> u64) -> Option<Vec<usize>> {
        self.sample.take_if(|sample| sample.len() == TIGHTENING_STEPS.end);
        let (sample, tight) =
            (self.sample.as_mut()?, Vec::from_iter(sizes.iter().map(|&it| tight_capacity(it))));
        sample.push(sizes);
        let holds =
            |bucket: &[usize], sizes: &[usize]| bucket.iter().zip(sizes).all(|(room, size)| room >= size);
        let saving = |sizes: &Vec<usize>| {
            let present = self.buckets.iter().filter(|it| holds(it, sizes)).map(|it| total(it)).min()?;
            present.checked_sub(total(&tight)).filter(|_| holds(&tight, sizes))
        };
        let saved: u128 = sample.iter().filter_map(saving).sum();
        let work: u128 = sample.iter().map(|sizes| total(sizes)).sum();
        let pays = sample.len() >= TIGHTENING_STEPS.start
            && saved * SAVED_SHARE > work
            && saved * PAYBACK_STEPS / work.max(1) > steps_per_compile().into();
        self.counts.tightenings.fetch_add(pays.into(), Relaxed);
        pays.then(|| self.keep(tight))
    }

    fn keep(&mut self, bucket: Vec<usize>) -> Vec<usize> {
        self.buckets.truncate(KEPT_BUCKETS - 1);
        self.buckets.insert(0, bucket.clone());
        bucket
    }
}

/// It stands for the work of a step, as a size is listed once for each op that has it.
fn total(sizes: &[usize]) -> u128 {
    sizes.iter().map(|&it| it as u128).sum()
}

/// One of four in each doubling. It doubles when the size does, so that most reshapes stay plain ones.
fn tight_capacity(size: usize) -> usize {
    let size = size.max(MIN_CAPACITY);
    size.next_multiple_of(size.next_power_of_two() / 8)
}

/// At most the next power of two, and less for a size that has kept within a narrow `spread`.
fn capacity(size: usize, spread: usize) -> usize {
    let power = size.next_power_of_two().max(MIN_CAPACITY);
    size.max(1).next_multiple_of((2 * spread).next_power_of_two().clamp(power / 8, power).max(MIN_CAPACITY))
}

/// Why a padded plan should be made again.
#[derive(Clone, Copy, PartialEq)]
pub enum Revision {
    /// Its sizes deserve an exact one.
    Settled,
    /// Its form has gained a bucket, which may fit it better.
    Tightened,
}

/// Counts the uses of one padded plan, to tell when it is due for a [`Revision`].
pub struct Probation {
    uses: AtomicU64,
    /// The fewest uses that could pay for a compile.
    patience: u64,
    counts: Arc<Counts>,
    first_step: u64,
    tightenings: u64,
}

impl Probation {
    pub(super) fn new(counts: Arc<Counts>, patience: u64) -> Probation {
        let (first_step, tightenings) =
            (counts.padded_steps.fetch_add(1, Relaxed), counts.tightenings.load(Relaxed));
        Probation { uses: 1.into(), patience, counts, first_step, tightenings }
    }

    /// Counts one more use.
    pub fn review(&self) -> Option<Revision> {
        let (uses, steps) = (self.uses.fetch_add(1, Relaxed), self.counts.padded_steps.fetch_add(1, Relaxed));
        if uses >= self.patience && uses * SETTLED_SHARE >= steps - self.first_step {
            return Some(Revision::Settled);
        }
        (self.counts.tightenings.load(Relaxed) > self.tightenings).then_some(Revision::Tightened)
    }
}
