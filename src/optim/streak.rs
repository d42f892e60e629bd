//! Consecutive steps on one model that has not changed.
//!
//! The first finds each parameter's state in the [ledger](super::ledger), and takes it out. From then on the state is one list
//! that passes from update to update, and a step only checks that the model and the gradients are as they were.

use std::any::TypeId;
use std::sync::Arc;

use indexmap::IndexSet;

use super::group::Group;
use super::ledger::Ledger;
use super::rule::{Rule, Settings};
use super::state::ParameterState;
use super::update::{self, Class, HYPERPARAMETERS, Task, update_all};
use crate::autodiff::{Gradients, Owners};
use crate::ir::{Digest, Fingerprint};
use crate::module::{Module, Path};
use crate::tensor::{Arguments, LazyArguments, Macro, Tensor, TensorList};
use crate::trace::Handle;
use crate::trace::{self, Label, Receipt};

/// An optimizer's settings, as far as they decide what is done to each parameter.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy<R> {
    pub rule: R,
    pub groups: Vec<Group>,
    pub has_master_weights: bool,
}

impl<R: Rule> Policy<R> {
    /// The number of groups, for a parameter that is in none.
    #[inline]
    pub fn group_of(&self, name: &str) -> usize {
        self.groups.iter().take_while(|group| !group.names.matches(name)).count()
    }

    #[inline]
    fn selects(&self, name: &str) -> bool {
        self.rule.__selection().is_some_and(|(_, names)| names.matches(name))
    }
}

#[derive(Clone, Debug)]
pub struct Streak<R> {
    assignment: Arc<Assignment<R>>,
    /// That of each task in turn.
    state: TensorList,
    /// How many steps it has had.
    length: u32,
}

/// What the first step found.
#[derive(Debug)]
struct Assignment<R> {
    policy: Policy<R>,
    tasks: Vec<Task>,
    /// Covers the tasks, and so the ops of the update.
    tasks_key: Fingerprint,
    classes: Vec<Class>,
    /// For each of the model's tensors, whether it has a task.
    is_updated: Vec<bool>,
    /// The ledger's entry for each task.
    entries: Vec<usize>,
    /// Its entries for other models.
    other_entries: Vec<usize>,
    /// False if the update changes which tensors the state has.
    can_repeat: bool,
    model_key: Fingerprint,
    owners: Arc<Owners>,
    gradient_types: Fingerprint,
}

impl<R: Rule> Streak<R> {
    /// Each gradient names a tensor of the model. Also gives the parameters, for the first [`step`](Streak::step).
    #[track_caller]
    pub fn start(
        policy: &Policy<R>,
        ledger: &mut Ledger<ParameterState>,
        model: &mut (impl Module + ?Sized),
        gradients: &Gradients,
    ) -> (Streak<R>, Arguments) {
        let takes_part =
            |path: &Path, it: &Tensor| path.trains(it) || gradients.position_of(path.name()).is_some();
        let matches = ledger.locate(model, takes_part, |state, it| state.suits(&policy.rule, it));
        let round = ledger.start_round(&matches);
        let mut found = round.entries.iter();
        let mut classes = IndexSet::<Class>::default();
        let mut tasks = Vec::new();
        let mut is_updated = Vec::new();
        let mut identities = Vec::new();
        model.visit_mut(&mut Path::default(), &mut |path, parameter| {
            let entry = *found.next().expect("every visit meets the same tensors");
            let gradient = gradients.position_of(path.name());
            is_updated.push(gradient.is_some());
            if let Some(gradient) = gradient {
                let state = ledger.claim(entry, path.name(), &mut parameter.lineage);
                tasks.push(prepare(policy, path, parameter, gradient, state, &mut classes));
                identities.push(parameter.lineage.identity());
            } else if path.trains(parameter) {
                ledger.claim(entry, path.name(), &mut parameter.lineage);
            }
        });
        ledger.end_round(round);

        let entries =
            Vec::from_iter(identities.into_iter().map(|it| ledger.entry_of(it).expect("it was claimed")));
        let mut state = Vec::new();
        for &entry in &entries {
            let own = &mut ledger.entries_mut()[entry].value;
            state.extend(std::mem::take(&mut own.tensors).into_iter().chain(own.remainder.take()));
        }
        let (model_key, parameters) = survey(policy, model, &is_updated, 0);
        let assignment = Assignment {
            policy: policy.clone(),
            tasks_key: Fingerprint::of(&(TypeId::of::<R>(), &tasks)),
            can_repeat: tasks.iter().all(|task| task.reads_remainder == task.writes_remainder),
            tasks,
            classes: classes.into_iter().collect(),
            is_updated,
            entries,
            other_entries: ledger.entries_of_other_models(),
            model_key,
            owners: gradients.owners().clone(),
            gradient_types: gradients.tensors().types_key(),
        };
        (Streak { assignment: assignment.into(), state: state.into(), length: 0 }, parameters)
    }

    /// The parameters, if the next step would find all as the first did.
    pub fn goes_on(
        &self,
        policy: &Policy<R>,
        ledger: &Ledger<ParameterState>,
        model: &(impl Module + ?Sized),
        gradients: &Gradients,
    ) -> Option<Arguments> {
        let first = &*self.assignment;
        let is_same = first.can_repeat
            && self.length < u32::MAX
            && first.policy == *policy
            && first.owners.are(gradients.owners())
            && first.gradient_types == gradients.tensors().types_key()
            && !first.other_entries.iter().any(|&entry| ledger.entries()[entry].is_orphan());
        let (model_key, parameters) =
            is_same.then(|| survey(policy, model, &first.is_updated, self.length))?;
        (model_key == first.model_key).then_some(parameters)
    }

    /// Records the update as one op. `settings` gives those of a group and a count of steps. There is a receipt if it may be undone.
    #[track_caller]
    pub fn step(
        &mut self,
        rule: &R,
        model: &mut (impl Module + ?Sized),
        mut arguments: Arguments,
        gradients: Gradients,
        settings: impl Fn(usize, u64) -> Settings,
    ) -> Option<Receipt> {
        let Assignment { tasks, tasks_key, classes, is_updated, .. } = &*self.assignment;
        let steps = u64::from(self.length) + 1;
        let settings = Vec::from_iter(classes.iter().map(|class| settings(class.group, class.steps + steps)));
        let hyperparameter = |index: usize| {
            let class = index / HYPERPARAMETERS;
            update::hyperparameter(rule, settings[class], classes[class].dtype, index % HYPERPARAMETERS)
        };
        let decays = Vec::from_iter(settings.iter().map(|settings| settings.weight_decay != 0.0));
        let key = rule.__form().map(|form| (tasks_key, form, decays));
        arguments.mark_as_weights();
        arguments.extend(gradients.tensors());
        arguments.extend(&self.state);
        drop(gradients);
        let hyperparameters = LazyArguments { count: HYPERPARAMETERS * classes.len(), make: &hyperparameter };
        let updated;
        (updated, self.state) = Macro::call(key, arguments, hyperparameters, tasks.len(), |x| {
            update_all(rule, tasks, &settings, x)
        });
        self.length += 1;

        let new = trace::checks_nan().then(|| updated.clone());
        let mut old = Vec::with_capacity(updated.len());
        let mut updated = updated.into_iter();
        let mut is_updated = is_updated.iter();
        model.visit_mut(&mut Path::default(), &mut |_, parameter| {
            if is_updated.next() == Some(&true) {
                old.push(parameter.move_on_to(updated.next().expect("each task gives a parameter")));
            }
        });
        let receipt = new.map(|new| {
            self.label(&new);
            trace::note_update(new.iter().map(Tensor::handle), &old)
        });
        Handle::drop_all(old);
        receipt
    }

    /// Names what an update has given, for the report of a NaN.
    fn label(&self, parameters: &[Tensor]) {
        let mut state = self.state.to_vec().into_iter();
        for (task, parameter) in self.assignment.tasks.iter().zip(parameters) {
            trace::label(parameter.handle(), Label::Parameter(task.name.clone()));
            for part in state.by_ref().take(task.parts + usize::from(task.writes_remainder)) {
                trace::label(part.handle(), Label::State(task.name.clone()));
            }
        }
    }

    /// Gives the ledger its state back.
    pub fn write_to(&self, ledger: &mut Ledger<ParameterState>) {
        let mut tensors = self.state.to_vec().into_iter();
        for (task, &entry) in self.assignment.tasks.iter().zip(&self.assignment.entries) {
            let entry = &mut ledger.entries_mut()[entry];
            let steps = entry.value.steps + u64::from(self.length);
            let has_remainder = if self.length > 0 { task.writes_remainder } else { task.reads_remainder };
            entry.value = ParameterState {
                steps,
                ..ParameterState::take_from(&mut tensors, task.parts, has_remainder)
            };
            entry.count_updates(self.length);
        }
    }
}

/// Gives a parameter's state the tensors that its update will read.
fn prepare<R: Rule>(
    policy: &Policy<R>,
    path: &Path,
    parameter: &Tensor,
    gradient: usize,
    state: &mut ParameterState,
    classes: &mut IndexSet<Class>,
) -> Task {
    let dtype = parameter.dtype().widened();
    let has_master = policy.has_master_weights && parameter.dtype().is_half();
    let mut task = Task {
        name: path.name().into(),
        gradient,
        class: 0,
        parts: policy.rule.__state_names().len(),
        reads_remainder: has_master || state.remainder.is_some(),
        writes_remainder: has_master,
        stacked_axes: parameter.lineage.stacked_axes.into(),
        is_kernel: path.is_kernel,
        is_selected: policy.selects(path.name()),
        sharding: parameter.sharding(),
    };
    state.prepare(&policy.rule, task.layout(parameter), dtype);
    if has_master {
        state.remainder.get_or_insert_with(|| Tensor::repeating(0, parameter.ty().with_dtype(dtype)));
    }
    // State is made, and resumed, on the host.
    state.shard_like(task.sharding.as_ref(), parameter.shape());
    (task.class, _) =
        classes.insert_full(Class { group: policy.group_of(path.name()), dtype, steps: state.steps });
    task
}

/// A key for all that a streak's first step has read of the model, had it had `updates` fewer, and the parameters to update.
fn survey<R: Rule>(
    policy: &Policy<R>,
    model: &(impl Module + ?Sized),
    is_updated: &[bool],
    updates: u32,
) -> (Fingerprint, Arguments) {
    let mut digest = Digest::default();
    let mut parameters = Arguments::with_capacity(is_updated.len() + 8);
    let mut is_updated = is_updated.iter();
    model.visit(&mut Path::default(), &mut |path, tensor| {
        let Tensor { lineage, .. } = tensor;
        let name = path.name();
        if is_updated.next() == Some(&true) {
            parameters.push(tensor);
            digest.add((path.name_hash(), lineage.address(), lineage.updates.wrapping_sub(updates)));
            digest.add((
                policy.group_of(name) as u32,
                lineage.stacked_axes,
                policy.selects(name),
                path.is_kernel,
            ));
            if let Some(sharding) = tensor.sharding() {
                digest.add(sharding);
            }
        } else {
            digest.add((path.name_hash(), path.trains(tensor).then(|| (lineage.address(), lineage.updates))));
        }
    });
    digest.add(parameters.types_key());
    (digest.fingerprint(), parameters)
}
