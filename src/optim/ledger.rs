//! What is kept for each parameter of a model, and how it is found again after the model has changed.

use std::cmp::Reverse;
use std::sync::Weak;

use compact_str::CompactString;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::module::{Module, Path, Structure};
use crate::tensor::Tensor;
use crate::tensor::lineage::{Identity, Lineage};

#[derive(Clone, Debug, Default)]
pub struct Ledger<T> {
    entries: Vec<Entry<T>>,
    /// From the address of each owner to its entry.
    by_owner: FxHashMap<usize, usize>,
    /// Counts the calls of `start_round`.
    round: u64,
    /// The model of this round.
    model: u64,
}

#[derive(Clone, Debug)]
pub struct Entry<T> {
    /// The parameter's name when it was last met.
    pub name: CompactString,
    pub value: T,
    /// An entry without one waits for any tensor of its name.
    owner: Option<Weak<Identity>>,
    /// The owner's count of updates, and the ledger's round, when it was last met.
    updates: u32,
    round: u64,
    /// The last round in which a clone of the owner took a copy.
    copied_in: u64,
    /// Shared by parameters that have been met together: the first round of their model, or 0 before any.
    pub model: u64,
}

/// The entry that a tensor has been found to have.
#[derive(Clone, Copy)]
pub struct Match {
    pub entry: usize,
    pub relation: Relation,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Relation {
    Owner,
    /// It has taken the owner's place.
    Successor,
    /// A clone of the owner, which comes earlier in the model.
    Twin,
    /// A clone that the owner has since left behind, or a rearrangement of the owner.
    Snapshot,
}

/// A tensor whose identity leads to no entry.
struct Stranger {
    position: usize,
    name: CompactString,
    tensor: Tensor,
}

/// Between [`Ledger::start_round`] and [`Ledger::end_round`].
pub struct Round {
    /// For each tensor of the model, an entry that no other has.
    pub entries: Vec<Option<usize>>,
    /// The last round in which any of them was met.
    previous: u64,
}

impl<T> Entry<T> {
    /// Whether no tensor of its parameter is left.
    pub fn is_orphan(&self) -> bool {
        self.owner.as_ref().is_some_and(|owner| owner.strong_count() == 0)
    }

    /// The owner has had this many more.
    pub fn count_updates(&mut self, count: u32) {
        self.updates = self.updates.saturating_add(count);
    }

    pub fn is_owned_by(&self, tensor: &Tensor) -> bool {
        self.owner.as_ref().map(Weak::as_ptr) == tensor.lineage.identity()
    }
}

impl<T: Clone + Default> Ledger<T> {
    pub fn entries(&self) -> &[Entry<T>] {
        &self.entries
    }

    pub fn entries_mut(&mut self) -> &mut [Entry<T>] {
        &mut self.entries
    }

    pub fn push(&mut self, name: &str, lineage: &Lineage, value: T) -> usize {
        let index = self.entries.len();
        if let Some(identity) = lineage.identity() {
            self.by_owner.entry(identity.addr()).or_insert(index);
        }
        let owner = lineage.weak_identity();
        let updates = lineage.updates;
        self.entries.push(Entry {
            name: name.into(),
            value,
            owner,
            updates,
            round: 0,
            copied_in: 0,
            model: 0,
        });
        index
    }

    /// Lets any tensor of its name have each entry.
    pub fn forget_owners(&mut self) {
        self.by_owner.clear();
        for entry in &mut self.entries {
            entry.owner = None;
        }
    }

    /// The entry of each tensor of the model that `takes_part`: by its identity, or else, if the entry `fits`, by its source or name.
    pub fn locate(
        &self,
        model: &(impl Module + ?Sized),
        takes_part: impl Fn(&Path, &Tensor) -> bool,
        fits: impl Fn(&T, &Tensor) -> bool,
    ) -> Vec<Option<Match>> {
        let has_waiting_entries = self.by_owner.len() < self.entries.len();
        let mut matches = Vec::with_capacity(self.entries.len());
        let mut is_taken = vec![false; self.entries.len()];
        let mut strangers = Vec::new();
        model.visit(&mut Path::default(), &mut |path, tensor| {
            let position = matches.len();
            if !takes_part(path, tensor) {
                return matches.push(None);
            }
            let found = self.take_by_identity(&tensor.lineage, &mut is_taken);
            let may_go_by_name = || has_waiting_entries || tensor.lineage.goes_by_name();
            if found.is_none() && !self.entries.is_empty() && may_go_by_name() {
                strangers.push(Stranger { position, name: path.name().into(), tensor: tensor.clone() });
            }
            matches.push(found);
        });
        if !strangers.is_empty() {
            self.take_by_source(&strangers, &mut is_taken, &fits, &mut matches);
            strangers.retain(|stranger| matches[stranger.position].is_none());
            self.take_by_name(&strangers, &is_taken, &fits, &mut matches);
            self.give_up_doubtful_names(&strangers, &fits, &mut matches);
        }
        matches
    }

    fn take_by_identity(&self, lineage: &Lineage, is_taken: &mut [bool]) -> Option<Match> {
        let Some(&entry) = self.by_owner.get(&lineage.identity()?.addr()) else {
            let &entry = self.by_owner.get(&lineage.original()?.addr())?;
            return Some(Match { entry, relation: Relation::Snapshot });
        };
        let relation = if lineage.updates < self.entries[entry].updates {
            Relation::Snapshot
        } else if is_taken[entry] {
            Relation::Twin
        } else {
            is_taken[entry] = true;
            Relation::Owner
        };
        Some(Match { entry, relation })
    }

    /// A rearranged parameter goes on with its source's entry, unless the source is in the model too.
    fn take_by_source(
        &self,
        strangers: &[Stranger],
        is_taken: &mut [bool],
        fits: impl Fn(&T, &Tensor) -> bool,
        matches: &mut [Option<Match>],
    ) {
        for Stranger { position, name, tensor } in strangers {
            let Some(index) = self.entry_of(tensor.lineage.only_source()) else { continue };
            let entry = &self.entries[index];
            if !is_taken[index] && fits(&entry.value, tensor) {
                is_taken[index] = true;
                // The source may still be trained elsewhere. In a loop's body, it is only the loop's initial value.
                let succeeds = entry.name == name && (entry.is_orphan() || crate::trace::is_tracing());
                let relation = if succeeds { Relation::Successor } else { Relation::Snapshot };
                matches[*position] = Some(Match { entry: index, relation });
            }
        }
    }

    /// Those that the last round did not meet.
    pub fn entries_of_other_models(&self) -> Vec<usize> {
        (0..self.entries.len()).filter(|&index| self.entries[index].round < self.round).collect()
    }

    pub fn entry_of(&self, identity: Option<*const Identity>) -> Option<usize> {
        self.by_owner.get(&identity?.addr()).copied()
    }

    /// The entries may have been named within a part of this model, so a name also matches without its first fields.
    fn take_by_name(
        &self,
        strangers: &[Stranger],
        is_taken: &[bool],
        fits: impl Fn(&T, &Tensor) -> bool,
        matches: &mut [Option<Match>],
    ) {
        let mut free: FxHashMap<&str, Vec<usize>> = FxHashMap::default();
        for (index, entry) in self.entries.iter().enumerate().filter(|(index, _)| !is_taken[*index]) {
            free.entry(&entry.name).or_default().push(index);
        }
        // Of models that take turns, the one that has waited longest is next.
        for namesakes in free.values_mut() {
            namesakes.sort_by_key(|&index| (!self.entries[index].is_orphan(), self.entries[index].round));
        }
        let greatest_depth = strangers.iter().map(|stranger| depth(&stranger.name)).max().unwrap_or(0);
        let mut skips = Vec::from_iter(0..=greatest_depth);
        skips.sort_by_cached_key(|&skip| {
            let names = strangers.iter().filter_map(|stranger| without_first(&stranger.name, skip));
            Reverse(FxHashSet::from_iter(names.filter(|name| free.contains_key(name))).len())
        });
        for skip in skips {
            for Stranger { position, name, tensor } in strangers {
                let lineage = &tensor.lineage;
                let source = self.entry_of(lineage.source());
                // What is made from a parameter that goes on beside it is a new one.
                let is_offspring = lineage.has_living_source() || source.is_some_and(|it| is_taken[it]);
                let may_take = |&index: &usize| {
                    let entry = &self.entries[index];
                    let may_succeed = source == Some(index) || (lineage.goes_by_name() && !is_offspring);
                    (entry.owner.is_none() || may_succeed) && fits(&entry.value, tensor)
                };
                if matches[*position].is_none()
                    && let Some(namesakes) = without_first(name, skip).and_then(|name| free.get_mut(name))
                    && let Some(first) = namesakes.iter().position(may_take)
                {
                    let entry = namesakes.remove(first);
                    matches[*position] = Some(Match { entry, relation: Relation::Successor });
                }
            }
        }
    }

    /// If a parameter has left the model, a tensor that it could have become may have moved, and its name proves nothing.
    fn give_up_doubtful_names(
        &self,
        strangers: &[Stranger],
        fits: impl Fn(&T, &Tensor) -> bool,
        matches: &mut [Option<Match>],
    ) {
        let matched = FxHashSet::from_iter(matches.iter().flatten().map(|found| found.entry));
        let mut left_in: FxHashMap<u64, Vec<&T>> = FxHashMap::default();
        for (index, entry) in self.entries.iter().enumerate() {
            if entry.owner.is_some() && !matched.contains(&index) {
                left_in.entry(entry.round).or_default().push(&entry.value);
            }
        }
        for Stranger { position, tensor, .. } in strangers {
            let Some(Match { entry: index, .. }) = matches[*position] else { continue };
            let entry = &self.entries[index];
            let is_certain = entry.owner.is_none() || self.entry_of(tensor.lineage.source()) == Some(index);
            if !is_certain
                && left_in.get(&entry.round).is_some_and(|left| left.iter().any(|it| fits(it, tensor)))
            {
                matches[*position] = None;
            }
        }
    }

    /// Copies an entry for each clone among the matches. Each tensor should then [`claim`](Ledger::claim) its own.
    pub fn start_round(&mut self, matches: &[Option<Match>]) -> Round {
        self.round += 1;
        let found = || matches.iter().flatten().map(|found| &self.entries[found.entry]);
        let previous = found().map(|entry| entry.round.max(entry.copied_in)).max();
        self.model = found().map(|entry| entry.model).find(|&model| model > 0).unwrap_or(self.round);
        let mut entries = Vec::with_capacity(matches.len());
        for found in matches {
            entries.push(match *found {
                Some(Match { entry, relation: Relation::Twin | Relation::Snapshot }) => {
                    self.entries[entry].copied_in = self.round;
                    let Entry { name, value, .. } = self.entries[entry].clone();
                    Some(self.push(&name, &Lineage::default(), value))
                }
                _ => found.map(|found| found.entry),
            });
        }
        Round { entries, previous: previous.unwrap_or(self.round) }
    }

    /// Makes a parameter the owner of this entry, or of a new one.
    pub fn claim(&mut self, entry: Option<usize>, name: &str, lineage: &mut Lineage) -> &mut T {
        let index = entry.unwrap_or_else(|| self.push(name, &Lineage::default(), T::default()));
        let entry = &mut self.entries[index];
        lineage.identify();
        let owner = entry.owner.as_ref().map(Weak::as_ptr);
        if owner != lineage.identity() {
            if let Some(owner) = owner {
                self.by_owner.remove(&owner.addr());
            }
            if lineage.identity().is_some_and(|identity| self.by_owner.contains_key(&identity.addr())) {
                lineage.fork();
            }
            self.by_owner.extend(lineage.identity().map(|identity| (identity.addr(), index)));
            entry.owner = lineage.weak_identity();
        }
        if entry.name != name {
            entry.name = name.into();
        }
        entry.updates = lineage.updates;
        entry.round = self.round;
        entry.model = self.model;
        &mut entry.value
    }

    /// Drops the entries of parameters that are gone. Those of a model whose turn is still to come may yet have successors.
    pub fn end_round(&mut self, round: Round) {
        let count = self.entries.len();
        self.entries.retain(|entry| entry.round > round.previous || !entry.is_orphan());
        if self.entries.len() < count {
            let owners = self.entries.iter().enumerate();
            self.by_owner =
                owners.filter_map(|(index, it)| Some((it.owner.as_ref()?.as_ptr().addr(), index))).collect();
        }
    }
}

/// It holds no tensor of the module that it is a field of.
impl<T> Module for Ledger<T> {
    fn visit(&self, _: &mut Path, _: &mut dyn FnMut(&Path, &Tensor)) {}

    fn visit_mut(&mut self, _: &mut Path, _: &mut dyn FnMut(&Path, &mut Tensor)) {}

    fn set_training(&mut self, _: bool) {}

    fn describe(&self, _: &mut Structure) {}
}

/// The number of fields and positions in a tensor's name.
pub fn depth(name: &str) -> usize {
    if name.is_empty() { 0 } else { name.split('.').count() }
}

/// A name less its first `count` fields, if it has that many.
pub fn without_first(name: &str, count: usize) -> Option<&str> {
    (count <= depth(name)).then(|| name.splitn(count + 1, '.').nth(count).unwrap_or(""))
}
