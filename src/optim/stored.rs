//! An optimizer's state under the names that a checkpoint gives it.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::ledger::{Ledger, Match, Relation, depth, without_first};
use super::{Optimizer, ParameterState, Rule};
use crate::module::{Module, Path};
use crate::tensor::lineage::Lineage;

/// From the name of each state to that of its parameter in the saved model, and then those of any snapshots of it there.
/// The state of another model has none.
pub(crate) type Owners = BTreeMap<String, Vec<String>>;

type NamedState = IndexMap<String, ParameterState, FxBuildHasher>;

/// An entry of the ledger, and its [`Owners`].
struct Placed {
    entry: usize,
    names: Vec<String>,
}

impl<R: Rule> Optimizer<R> {
    /// The state of each parameter that is left, under the name by which the next step would know it. If two parts of `model` are
    /// stepped in turn and have a name in common, all go by their names in `model`.
    pub(crate) fn named_state(&self, model: &(impl Module + ?Sized)) -> (NamedState, Owners) {
        let ledger = self.ledger();
        let entries = ledger.entries();
        let placed = self.placed_in(&ledger, model);
        let step_names =
            Vec::from_iter(placed.iter().map(|it| name_in_a_step(&it.names[0], &entries[it.entry].name)));
        let are_distinct = FxHashSet::from_iter(&step_names).len() == placed.len();
        let mut named = NamedState::default();
        let mut owners = Owners::new();
        for (Placed { entry, names }, step_name) in placed.iter().zip(step_names) {
            let name = if are_distinct { step_name } else { &names[0] };
            if entries[*entry].value.steps > 0 {
                named.insert(name.into(), entries[*entry].value.clone());
                owners.insert(name.into(), names.clone());
            }
        }

        // A parameter that was stepped within what is saved, and is not there now, has left. Any other is saved elsewhere.
        let is_within = |it: &&Placed| depth(&entries[it.entry].name) <= depth(&it.names[0]);
        let mut saved_models =
            FxHashSet::from_iter(placed.iter().filter(is_within).map(|it| entries[it.entry].model));
        let is_placed = FxHashSet::from_iter(placed.iter().map(|it| it.entry));
        let others =
            entries.iter().enumerate().filter(|(index, it)| !is_placed.contains(index) && !it.is_orphan());
        let others = Vec::from_iter(others.map(|(_, entry)| entry));
        // So has all of a model whose names another has taken over.
        saved_models
            .extend(others.iter().filter(|it| named.contains_key(it.name.as_str())).map(|it| it.model));
        for entry in others.iter().filter(|it| it.value.steps > 0 && !saved_models.contains(&it.model)) {
            named.entry(entry.name.to_string()).or_insert_with(|| entry.value.clone());
        }
        (named, owners)
    }

    fn placed_in(&self, ledger: &Ledger<ParameterState>, model: &(impl Module + ?Sized)) -> Vec<Placed> {
        let suits = |state: &ParameterState, it: &_| state.suits(self.rule(), it);
        let names = Vec::from_iter(model.named_tensors().into_iter().map(|(name, _)| name));
        let mut placed = Vec::new();
        let mut position_of = FxHashMap::default();
        let mut spares = Vec::new();
        for (name, found) in names.iter().zip(ledger.locate(model, Path::trains, suits)) {
            match found {
                Some(Match { entry, relation: Relation::Snapshot }) => spares.push((entry, name)),
                Some(Match { entry, .. }) => {
                    position_of.entry(entry).or_insert(placed.len());
                    placed.push(Placed { entry, names: vec![name.clone()] });
                }
                None => {}
            }
        }
        // A copy of the best weights so far, saved beside the model, needs no state of its own.
        for (entry, name) in spares {
            let position = *position_of.entry(entry).or_insert(placed.len());
            match placed.get_mut(position) {
                Some(owner) => owner.names.push(name.clone()),
                None => placed.push(Placed { entry, names: vec![name.clone()] }),
            }
        }
        // A frozen tensor has state if it was trained before, or is given gradients by hand.
        for (name, found) in names.iter().zip(ledger.locate(model, |path, it| !path.trains(it), suits)) {
            if let Some(Match { entry, relation: Relation::Owner }) = found
                && !position_of.contains_key(&entry)
            {
                placed.push(Placed { entry, names: vec![name.clone()] });
            }
        }
        placed
    }

    /// Replaces the state, and hands each to its parameter in `model`. What has none there waits for a step that knows its name.
    /// Older files have no `owners`.
    #[track_caller]
    pub(crate) fn restore(
        &mut self,
        model: &mut (impl Module + ?Sized),
        steps: u64,
        named: Vec<(String, ParameterState)>,
        owners: Option<&Owners>,
    ) {
        let mut ledger = Ledger::default();
        for (name, state) in named {
            ledger.push(&name, &Lineage::default(), state);
        }
        let entries = match owners {
            Some(owners) => entries_by_owner(&ledger, model, owners),
            None => {
                let matches = ledger.locate(model, Path::trains, |state, it| state.suits(self.rule(), it));
                matches.iter().map(|found| found.map(|found| found.entry)).collect()
            }
        };
        ledger.start_round(&[]);
        let mut originals = FxHashMap::default();
        let mut each_entry = entries.iter();
        model.visit_mut(&mut Path::default(), &mut |_, parameter| {
            let Some(entry) = *each_entry.next().expect("every visit meets the same tensors") else { return };
            let name = ledger.entries()[entry].name.clone();
            let state = ledger.claim(Some(entry), &name, &mut parameter.lineage);
            state.shard_like(parameter.sharding().as_ref(), parameter.shape());
            let snapshots = owners.and_then(|owners| owners.get(name.as_str())).into_iter().flatten().skip(1);
            originals.extend(
                snapshots.map(|it| (it.as_str(), parameter.lineage.weak_identity().unwrap_or_default())),
            );
        });

        ledger.start_round(&[]);
        let mut each_entry = entries.iter();
        model.visit_mut(&mut Path::default(), &mut |path, parameter| {
            if each_entry.next().is_some_and(Option::is_some) || !path.trains(parameter) {
                return;
            }
            match originals.remove(path.name()) {
                Some(original) => parameter.lineage.fork_from(original),
                // An empty entry keeps it from taking one that waits for another model.
                None if owners.is_some() => _ = ledger.claim(None, path.name(), &mut parameter.lineage),
                // If two parts have the same names, an older file does not say which was stepped. The next step will.
                None => parameter.lineage.fork(),
            }
        });
        self.progress_mut().steps = steps;
        *self.ledger_mut() = ledger;
    }
}

/// The entry of each tensor of the model.
fn entries_by_owner(
    ledger: &Ledger<ParameterState>,
    model: &(impl Module + ?Sized),
    owners: &Owners,
) -> Vec<Option<usize>> {
    let entries = ledger.entries().iter().enumerate();
    let entry_of = FxHashMap::from_iter(
        entries.filter_map(|(index, entry)| Some((owners.get(entry.name.as_str())?.first()?, index))),
    );
    model.named_tensors().iter().map(|(name, _)| entry_of.get(name).copied()).collect()
}

/// The name that a step would give a parameter that the last one called `old`. Steps may be given more or less than is saved.
fn name_in_a_step<'a>(saved: &'a str, old: &'a str) -> &'a str {
    match depth(saved).checked_sub(depth(old)) {
        Some(outer_fields) => without_first(saved, outer_fields).expect("it has that many"),
        None if without_first(old, depth(old) - depth(saved)) == Some(saved) => old,
        None => saved,
    }
}
