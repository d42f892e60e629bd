//! A closed tape, and its backward pass as macros.
//!
//! The [walk](super::backward) over a tape is traced once, and a later tape with the same key records it as one op. A custom gradient
//! may capture anything and a collective has its turn among the ranks, so those are still walked each time, between the macros for
//! the stretches on either side.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::backward::{Cotangents, Seeds, Walk, numbered};
use super::dynamic::TapeFlow;
use crate::ir::{Digest, Fingerprint};
use crate::tensor::tape::Tape;
use crate::tensor::tape_contents::Contents;
use crate::tensor::{Convention, Draft, Macro, Tensor, TensorList, without_autocast};
use crate::trace;
use crate::trace::memo::{Remembered, recall, remember, size_in_memo};

pub struct ClosedTape {
    pub(super) tape: Tape,
    pub(super) contents: Contents,
}

/// The gradients of the first tensors that a tape watched.
pub struct Pulled {
    pub reached: Arc<Reached>,
    pub gradients: TensorList,
}

impl Pulled {
    /// Each gradient has its array's number, in order.
    fn of(gradients: Vec<(u32, Tensor)>) -> Pulled {
        let (numbers, gradients): (_, Vec<Tensor>) =
            gradients.into_iter().map(|(number, it)| (number, it.without_lineage())).unzip();
        Pulled { reached: Reached::of(numbers), gradients: gradients.into() }
    }
}

/// The arrays that have a gradient.
pub struct Reached {
    /// In order.
    pub numbers: Vec<u32>,
    pub key: Fingerprint,
}

impl Reached {
    fn of(numbers: Vec<u32>) -> Arc<Reached> {
        Reached { key: Fingerprint::of_words(&numbers), numbers }.into()
    }
}

/// What a backward pass has done so far.
#[derive(Default)]
struct History {
    /// Covers the tape, and which arrays have a gradient.
    digest: Digest,
    /// What its stretches take in the memo.
    size: usize,
}

impl History {
    /// That of the stretch which comes next.
    fn key(&self, entries: &Range<usize>) -> Fingerprint {
        Fingerprint::of(&(self.digest.fingerprint(), entries))
    }
}

/// The backward pass of some consecutive entries.
struct Stretch {
    /// Its parameters are the sums in `takes`, and then the tape's arrays in `reads`.
    backward: Macro,
    takes: Vec<u32>,
    reads: Vec<u32>,
    /// The array that each result is the gradient of, or a part of that.
    gives: Arc<Reached>,
}

impl Remembered for Stretch {
    fn size(&self) -> usize {
        self.backward.size()
    }
}

impl ClosedTape {
    pub fn new(tape: Tape) -> ClosedTape {
        ClosedTape { contents: tape.close().expect("a tape is closed once"), tape }
    }

    /// The gradient of each of the first `count` tensors that the tape watched, given those of some outputs.
    #[track_caller]
    pub fn pull<'a>(
        &self,
        outputs: impl IntoIterator<Item = (&'a Tensor, Tensor)>,
        count: usize,
    ) -> Vec<Option<Tensor>> {
        let Pulled { reached, gradients } = self.pull_as_list(outputs, count);
        let mut each = vec![None; count];
        for (&number, gradient) in reached.numbers.iter().zip(gradients.into_vec()) {
            each[number as usize] = Some(gradient);
        }
        each
    }

    /// As [`pull`](ClosedTape::pull), but with no handle for each gradient.
    #[track_caller]
    pub fn pull_as_list<'a>(
        &self,
        outputs: impl IntoIterator<Item = (&'a Tensor, Tensor)>,
        count: usize,
    ) -> Pulled {
        let _site = trace::attribute_to_caller();
        let _own_dtypes = without_autocast();
        BackwardPass::of(&self.contents).pull(numbered(&self.tape, outputs), count)
    }
}

struct BackwardPass<'a> {
    contents: &'a Contents,
    /// As for a [walk](Walk::repeats).
    repeats: Vec<u32>,
}

impl BackwardPass<'_> {
    fn of(contents: &Contents) -> BackwardPass<'_> {
        BackwardPass { contents, repeats: if trace::checks_nan() { contents.repeats() } else { Vec::new() } }
    }

    #[track_caller]
    fn pull(&self, seeds: Seeds, count: usize) -> Pulled {
        let contents = self.contents;
        let tensor = |number| contents.tensor(number);
        if !trace::makes_macros() {
            let mut walk = Walk::from_seeds(contents, &tensor, seeds);
            walk.through(0..contents.len());
            return Pulled::of(walk.finish(count));
        }
        let mut history = History::default();
        history.digest.add((contents.key(), count, contents.sites_key(), self.repeats.is_empty()));
        seeds.iter().for_each(|(number, _)| history.digest.add(number));
        if let [(seed, gradient)] = &seeds[..]
            && contents.effects().is_empty()
            && recall::<Stretch>(history.key(&(0..contents.len()))).is_none()
            && let Some(pulled) = self.pull_dynamically(*seed, gradient, count)
        {
            return pulled;
        }

        let mut walk = Walk::from_seeds(contents, &tensor, seeds);
        walk.repeats = &self.repeats;
        let mut end = contents.len();
        for &effect in contents.effects().iter().rev() {
            if effect + 1 < end {
                let Pulled { reached, gradients } =
                    self.pull_stretch(effect + 1..end, None, &mut history, &mut walk.sums);
                walk.sums.extend(reached.numbers.iter().copied().zip(gradients.into_vec()));
            }
            walk.through(effect..effect + 1);
            for number in contents.op(effect).operands {
                history.digest.add(walk.sums.get(number).map(Tensor::dtype));
            }
            end = effect;
        }
        self.pull_stretch(0..end, Some(count), &mut history, &mut walk.sums)
    }

    /// `None` if this tape is to have a backward pass of its own.
    #[cold]
    #[track_caller]
    fn pull_dynamically(&self, seed: u32, gradient: &Tensor, count: usize) -> Option<Pulled> {
        // Another tape would have to see the backward pass.
        if self.contents.has_other_watchers() || gradient.is_watched() {
            return None;
        }
        let flow = TapeFlow::of(self.contents)?;
        let Some((contents, seed)) = flow.grouped(seed, count) else {
            return flow.pull(seed, gradient, count).map(Pulled::of);
        };
        drop(flow);
        Some(BackwardPass::of(&contents).pull([(seed, gradient.clone())].into(), count))
    }

    /// Takes the sums that the entries need, and gives what they make of them. The last stretch of the pass is told how many
    /// gradients to finish.
    #[track_caller]
    fn pull_stretch(
        &self,
        entries: Range<usize>,
        count: Option<usize>,
        history: &mut History,
        sums: &mut Cotangents,
    ) -> Pulled {
        let key = history.key(&entries);
        let stretch = match recall(key) {
            Some(stretch) => stretch,
            None => remember(key, self.trace_stretch(entries, count, sums), history.size),
        };
        history.size += size_in_memo(&*stretch);
        let take = |number| sums.remove(number).expect("the key covers which there are");
        let taken = Vec::from_iter(stretch.takes.iter().map(take));
        let read = stretch.reads.iter().map(|&number| self.contents.operand(number));
        let arguments = taken.iter().map(Tensor::as_argument).chain(read);
        Pulled { reached: stretch.gives.clone(), gradients: stretch.backward.apply(arguments).1 }
    }

    #[cold]
    #[track_caller]
    fn trace_stretch(&self, entries: Range<usize>, count: Option<usize>, sums: &Cotangents) -> Stretch {
        let contents = self.contents;
        let ops = entries.clone().map(|position| contents.op(position));
        let mut touched = Vec::from_iter(ops.flat_map(|op| op.operands.iter().copied().chain(op.results)));
        touched.sort_unstable();
        touched.dedup();
        let mut takes = match count {
            Some(_) => Vec::from_iter(sums.keys().copied()),
            None => touched.iter().copied().filter(|number| sums.contains_key(number)).collect(),
        };
        takes.sort_unstable();

        let types_of_sums = takes.iter().map(|number| sums[number].ty());
        let draft = Draft::new(types_of_sums.chain(touched.iter().map(|&it| &contents.array(it).kind().ty)))
            .keeping_origins();
        let (taken, arrays) = draft.parameters.split_at(takes.len());
        let by_number = FxHashMap::from_iter(touched.iter().zip(arrays));
        let tensor = |number| by_number[&number].clone();
        let mut walk =
            Walk::new(contents, &tensor, takes.iter().copied().zip(taken.iter().cloned()).collect());
        walk.repeats = &self.repeats;
        walk.through(entries);
        let given = match count {
            Some(count) => walk.finish(count),
            None => walk.into_sums(),
        };
        let (gives, gradients): (Vec<u32>, Vec<Tensor>) = given.into_iter().unzip();
        let optional = takes.len()..takes.len() + touched.len();

        let convention = Convention { optional, ..Convention::default() };
        let mut finished = draft.finish(&gradients, convention);
        finished.kind.iter_mut().for_each(|kind| kind.is_backward_pass = true);
        let backward = Macro::from(finished);
        let reads = backward.reads.iter().map(|&place| touched[place as usize]).collect();
        Stretch { backward, takes, reads, gives: Reached::of(gives) }
    }
}
