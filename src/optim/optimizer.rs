//! The settings and the step that every optimizer shares.

use std::borrow::Cow;
use std::sync::Arc;

use super::ledger::Ledger;
use super::rule::Settings;
use super::state::{ParameterState, REMAINDER};
use super::streak::{Policy, Streak};
use super::{Group, Rule, Schedule};
use crate::autodiff::Gradients;
use crate::module::{Module, Path};
use crate::tensor::{Arguments, without_autocast};
use crate::trace;
use crate::trace::Receipt;

/// What [`Sgd`](super::Sgd), [`AdamW`](super::AdamW) and every other [`Rule`] have in common. It is a [`Module`] of its
/// state tensors.
#[derive(Clone, Debug)]
pub struct Optimizer<R> {
    pub(super) policy: Policy<R>,
    pub(super) schedule: Schedule,
    pub(super) weight_decay: f64,
    /// Whether a step has found a parameter for each group, and for the rule's own choice of names.
    pub(super) has_checked_names: bool,
    progress: Progress<R>,
    /// The progress before each step that a check for NaN may yet undo, oldest first.
    before: Vec<(Receipt, Progress<R>)>,
}

/// All that a step changes.
#[derive(Clone, Debug)]
pub(super) struct Progress<R> {
    pub steps: u64,
    /// It lacks the state that `streak` has taken.
    ledger: Arc<Ledger<ParameterState>>,
    streak: Option<Streak<R>>,
}

impl<R: Rule> Optimizer<R> {
    pub(super) fn with_rule(rule: R, schedule: Schedule, weight_decay: f64) -> Self {
        Optimizer {
            policy: Policy { rule, groups: Vec::new(), has_master_weights: true },
            schedule,
            weight_decay,
            has_checked_names: false,
            progress: Progress { steps: 0, ledger: Arc::default(), streak: None },
            before: Vec::new(),
        }
    }

    pub(crate) fn rule(&self) -> &R {
        &self.policy.rule
    }

    /// Without any steps that have been undone.
    fn progress(&self) -> &Progress<R> {
        self.before
            .iter()
            .find(|(receipt, _)| receipt.is_undone())
            .map_or(&self.progress, |(_, before)| before)
    }

    /// Takes on what has become of the earlier steps.
    fn settle(&mut self) {
        if let Some(first) = self.before.iter().position(|(receipt, _)| receipt.is_undone()) {
            (_, self.progress) = self.before.drain(first..).next().expect("it was found");
        }
        self.before.retain(|(receipt, _)| !receipt.is_kept());
    }

    pub(super) fn progress_mut(&mut self) -> &mut Progress<R> {
        self.settle();
        &mut self.progress
    }

    /// With every parameter's state in it.
    pub(super) fn ledger(&self) -> Cow<'_, Ledger<ParameterState>> {
        let Progress { ledger, streak, .. } = self.progress();
        let mut ledger = Cow::Borrowed(&**ledger);
        if let Some(streak) = streak {
            streak.write_to(ledger.to_mut());
        }
        ledger
    }

    /// As [`ledger`](Optimizer::ledger). It ends the streak.
    pub(super) fn ledger_mut(&mut self) -> &mut Ledger<ParameterState> {
        let Progress { ledger, streak, .. } = self.progress_mut();
        let ledger = Arc::make_mut(ledger);
        if let Some(streak) = streak.take() {
            streak.write_to(ledger);
        }
        ledger
    }

    /// An optimizer with a rule of your own. It takes a learning rate or a [`Schedule`], and has no weight decay by default.
    ///
    /// # Panics
    /// If a name in the rule's `STATE` is repeated, has a dot, or is `steps` or `remainder`, which checkpoints use.
    #[track_caller]
    pub fn custom(rule: R, rate: impl Into<Schedule>) -> Self {
        for (part, name) in R::STATE.iter().enumerate() {
            let is_free = !(name.contains('.')
                || ["steps", REMAINDER].contains(name)
                || R::STATE[..part].contains(name));
            assert!(
                is_free,
                "Optimizer::custom: the state's name {name:?} is repeated, reserved or has a dot"
            );
        }
        Optimizer::with_rule(rule, rate.into(), 0.0)
    }

    /// Sets the weight decay. [`AdamW`](super::AdamW) and [`Muon`](super::Muon) shrink the weights by it; SGD and Adam add it
    /// to the gradient.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Optimizer { weight_decay, ..self }
    }

    /// By default a parameter in half precision is updated through a copy in `f32`, so that steps too small for it still add
    /// up. `false` saves those four bytes for each element, in checkpoints too, and rounds after every step.
    pub fn master_weights(mut self, has_master_weights: bool) -> Self {
        self.policy.has_master_weights = has_master_weights;
        self
    }

    /// Adds a group. A parameter belongs to the first group that matches it, and the next step panics if this one gets none.
    pub fn group(mut self, group: Group) -> Self {
        self.policy.groups.push(group);
        self.has_checked_names = false;
        self
    }

    /// Replaces the learning rate, or its schedule.
    pub fn set_learning_rate(&mut self, rate: impl Into<Schedule>) {
        self.schedule = rate.into();
    }

    /// The learning rate of the next step.
    pub fn learning_rate(&self) -> f64 {
        self.schedule.rate(self.steps())
    }

    /// How many steps have been taken.
    pub fn steps(&self) -> u64 {
        self.progress().steps
    }

    /// Updates each parameter of `model` that has a gradient.
    ///
    /// A parameter's state follows it wherever it moves, and is dropped after it. A tensor that is computed from the parameter,
    /// as by `clamp`, or that is [assigned](crate::Tensor::assign) to it, is still that parameter. Any other starts afresh.
    ///
    /// # Panics
    /// If a gradient names no tensor of this model or has another shape, or if a new group gets no parameter. Nothing has
    /// changed then.
    #[track_caller]
    pub fn step(&mut self, model: &mut (impl Module + ?Sized), mut gradients: Gradients) {
        let _site = trace::attribute_to_caller();
        let _own_dtypes = without_autocast();
        self.settle();
        let before = trace::checks_nan().then(|| self.progress.clone());
        let streak = self.progress.streak.as_ref().filter(|_| self.has_checked_names);
        let parameters =
            match streak.and_then(|it| it.goes_on(&self.policy, &self.progress.ledger, model, &gradients)) {
                Some(parameters) => parameters,
                None => self.start_streak(model, &mut gradients),
            };
        let rate = self.learning_rate();
        let settings = |group: usize, step| {
            let group = self.policy.groups.get(group);
            Settings {
                learning_rate: rate * group.map_or(1.0, |group| group.rate_scale),
                weight_decay: group.and_then(|group| group.weight_decay).unwrap_or(self.weight_decay),
                step,
            }
        };
        let receipt = self.progress.streak.as_mut().expect("it has started").step(
            &self.policy.rule,
            model,
            parameters,
            gradients,
            settings,
        );
        self.progress.steps += 1;
        self.before.extend(receipt.zip(before));
    }

    #[track_caller]
    fn start_streak(&mut self, model: &mut (impl Module + ?Sized), gradients: &mut Gradients) -> Arguments {
        match_gradients(model, gradients);
        if !self.has_checked_names {
            self.check_names(model);
            self.has_checked_names = true;
        }
        let policy = self.policy.clone();
        let (streak, parameters) = Streak::start(&policy, self.ledger_mut(), model, gradients);
        self.progress.streak = Some(streak);
        parameters
    }

    #[track_caller]
    fn check_names(&self, model: &(impl Module + ?Sized)) {
        if self.policy.groups.is_empty() && self.rule().__selection().is_none() {
            return;
        }
        let floats = model.named_tensors().into_iter().filter(|(_, tensor)| tensor.dtype().is_float());
        let mut names = Vec::from_iter(floats.map(|(name, _)| name));
        // A resumed optimizer may know of other parts than this one.
        names.extend(self.progress.ledger.entries().iter().map(|entry| entry.name.to_string()));
        let examples = &names[..names.len().min(4)];
        let mut is_used = vec![false; self.policy.groups.len() + 1];
        for name in &names {
            is_used[self.policy.group_of(name)] = true;
        }
        if let Some(unused) = is_used[..self.policy.groups.len()].iter().position(|is_used| !is_used) {
            panic!(
                "step: group {} of {} matches no parameter that an earlier group has not taken; names are like {examples:?}",
                unused + 1,
                self.policy.groups.len()
            );
        }
        if let Some((setting, selected)) = self.rule().__selection()
            && !names.iter().any(|name| selected.matches(name))
        {
            panic!("step: {setting} matches no parameter; names are like {examples:?}");
        }
    }
}

/// Gives each gradient its parameter's present name.
#[track_caller]
fn match_gradients(model: &(impl Module + ?Sized), gradients: &mut Gradients) {
    let mut fit = Fit::of(model, gradients);
    if fit.unmoved < gradients.iter().len() {
        gradients.follow(model);
        fit = Fit::of(model, gradients);
    }
    let Fit { named, wrong_shape, .. } = fit;
    assert!(wrong_shape.is_none(), "step: {}", wrong_shape.unwrap_or_default());
    let count = gradients.iter().len();
    assert!(named == count, "step: only {named} of the {count} gradients name a tensor of this model");
}

/// How well some gradients suit a model.
#[derive(Default)]
struct Fit {
    /// How many have the name of one of its tensors, and how many of those are not known to be another's.
    named: usize,
    unmoved: usize,
    wrong_shape: Option<String>,
}

impl Fit {
    fn of(model: &(impl Module + ?Sized), gradients: &Gradients) -> Fit {
        let mut fit = Fit::default();
        model.visit(&mut Path::default(), &mut |path, parameter| {
            let name = path.name();
            let Some(position) = gradients.position_of(name) else { return };
            let gradient = &gradients.tensors().as_slice()[position];
            fit.named += 1;
            fit.unmoved += usize::from(gradients.may_be_of(position, parameter));
            if gradient.shape() != parameter.shape() {
                fit.wrong_shape =
                    Some(format!("{name:?} is {}, but its gradient is {}", parameter.ty(), gradient.ty()));
            }
        });
        fit
    }
}
