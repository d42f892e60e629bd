//! An optimizer's state under the names that a checkpoint gives it.

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use super::ledger::{Entry, Ledger, Match, Relation, depth, without_first};
use super::{Optimizer, ParameterState, Rule};
use crate::module::{Module, Path};
use crate::tensor::lineage::Lineage;

impl<R: Rule> Optimizer<R> {
    /// The state of each parameter that is left, under the name by which the next step would know it. If two parts of `model` are
    /// stepped in turn and have a name in common, all go by their names in `model`.
    pub(crate) fn named_state(
        &self,
        model: &(impl Module + ?Sized),
    ) -> IndexMap<String, &ParameterState, FxBuildHasher> {
        let entries = self.state.entries();
        let matches = self.state.locate(model, Path::trains, |state, it| state.suits(&self.rule, it));
        let mut is_placed = vec![false; entries.len()];
        for found in matches.iter().flatten().filter(|found| found.relation != Relation::Snapshot) {
            is_placed[found.entry] = true;
        }
        let mut placed: Vec<(String, &Entry<_>)> = Vec::new();
        for ((name, _), found) in model.named_tensors().into_iter().zip(matches) {
            let Some(Match { entry, relation }) = found else { continue };
            // A copy of the best weights so far, saved beside the model, needs no state.
            let is_spare = relation == Relation::Snapshot && is_placed[entry];
            is_placed[entry] = true;
            if !is_spare && entries[entry].value.steps > 0 {
                placed.push((name, &entries[entry]));
            }
        }

        let mut named: IndexMap<_, _, _> =
            placed.iter().map(|(name, it)| (name_in_a_step(name, &it.name).into(), &it.value)).collect();
        if named.len() < placed.len() {
            named = placed.into_iter().map(|(name, entry)| (name, &entry.value)).collect();
        }
        for (entry, is_placed) in entries.iter().zip(is_placed) {
            if !is_placed && !entry.is_orphan() && entry.value.steps > 0 {
                named.entry(entry.name.to_string()).or_insert(&entry.value);
            }
        }
        named
    }

    /// Replaces the state, and hands each to its parameter in `model`. What has none there waits for a step that knows its name.
    #[track_caller]
    pub(crate) fn restore(
        &mut self,
        model: &mut (impl Module + ?Sized),
        steps: u64,
        named: Vec<(String, ParameterState)>,
    ) {
        let mut ledger = Ledger::default();
        for (name, state) in named {
            ledger.push(&name, &Lineage::default(), state);
        }
        let matches = ledger.locate(model, Path::trains, |state, it| state.suits(&self.rule, it));
        let mut entries = ledger.start_round(&matches).entries.into_iter();
        model.visit_mut(&mut Path::default(), &mut |path, parameter| {
            match entries.next().expect("every visit meets the same tensors") {
                Some(entry) => {
                    let name = ledger.entries()[entry].name.clone();
                    let state = ledger.claim(Some(entry), &name, &mut parameter.lineage);
                    state.shard_like(parameter.sharding().as_ref(), parameter.shape());
                }
                // If two parts have the same names, the file does not say which was stepped. The next step will.
                None if path.trains(parameter) => parameter.lineage.fork(),
                None => {}
            }
        });
        self.steps = steps;
        self.state = ledger;
    }
}

/// The name that a step would give a parameter that the last one called `old`. Steps may be given more or less than is saved.
fn name_in_a_step<'a>(saved: &'a str, old: &'a str) -> &'a str {
    match depth(saved).checked_sub(depth(old)) {
        Some(outer_fields) => without_first(saved, outer_fields).expect("it has that many"),
        None if without_first(old, depth(old) - depth(saved)) == Some(saved) => old,
        None => saved,
    }
}
