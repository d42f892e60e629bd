//! Parameter groups, state and the step that every optimizer shares.

use std::fmt;
use std::sync::Arc;

use compact_str::CompactString;
use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::rule::Settings;
use super::{Rule, Schedule};
use crate::autodiff::Gradients;
use crate::module::{Module, Path};
use crate::tensor::{Tensor, composite, lit};
use crate::types::{DType, Sharding};

/// Settings for the parameters whose names match.
#[derive(Clone)]
pub struct Group {
    pub(super) matches: Arc<dyn Fn(&str) -> bool + Send + Sync>,
    pub(super) rate_scale: f64,
    pub(super) weight_decay: Option<f64>,
}

impl Group {
    /// The parameters for whose names `matches` holds.
    pub fn new(matches: impl Fn(&str) -> bool + Send + Sync + 'static) -> Group {
        Group { matches: Arc::new(matches), rate_scale: 1.0, weight_decay: None }
    }

    /// Multiplies the optimizer's learning rate.
    pub fn rate_scale(self, rate_scale: f64) -> Group {
        Group { rate_scale, ..self }
    }

    /// Replaces the optimizer's weight decay.
    pub fn weight_decay(self, weight_decay: f64) -> Group {
        Group { weight_decay: Some(weight_decay), ..self }
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group")
            .field("rate_scale", &self.rate_scale)
            .field("weight_decay", &self.weight_decay)
            .finish_non_exhaustive()
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct ParameterState {
    pub steps: u64,
    pub tensors: Vec<Tensor>,
    /// The master weight less the parameter. Unlike the master weight, it is still of use if the parameter is replaced.
    pub remainder: Option<Tensor>,
}

impl ParameterState {
    /// Shards each tensor like a parameter of this shape. One of another shape goes to all of the same devices.
    #[track_caller]
    pub fn follow(&mut self, sharding: Option<&Arc<Sharding>>, shape: &[usize]) {
        let Some(sharding) = sharding else { return };
        for tensor in self.tensors.iter_mut().chain(&mut self.remainder) {
            *tensor = match tensor.shape() == shape {
                true => tensor.sharded(sharding),
                false => tensor.sharded(&Sharding::replicated(tensor.rank(), sharding.devices())),
            };
        }
    }
}

pub(crate) const REMAINDER: &str = "remainder";

/// What [`Sgd`](super::Sgd), [`AdamW`](super::AdamW) and every other [`Rule`] have in common. It is a [`Module`] of its
/// state tensors.
#[derive(Clone, Debug)]
pub struct Optimizer<R> {
    pub(crate) rule: R,
    pub(super) schedule: Schedule,
    pub(super) weight_decay: f64,
    pub(super) groups: Vec<Group>,
    pub(super) has_master_weights: bool,
    pub(crate) steps: u64,
    pub(crate) state: IndexMap<CompactString, ParameterState, FxBuildHasher>,
}

impl<R: Rule> Optimizer<R> {
    pub(super) fn with_rule(rule: R, schedule: Schedule, weight_decay: f64) -> Self {
        Optimizer {
            rule,
            schedule,
            weight_decay,
            groups: Vec::new(),
            has_master_weights: false,
            steps: 0,
            state: IndexMap::default(),
        }
    }

    /// Sets the weight decay. [`AdamW`](super::AdamW) and [`Muon`](super::Muon) shrink the weights by it; SGD and Adam add it
    /// to the gradient.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Optimizer { weight_decay, ..self }
    }

    /// Updates each parameter in half precision through a copy in `f32`, so that steps too small for it still add up. That
    /// takes four more bytes for each element, which checkpoints hold too.
    pub fn master_weights(self, has_master_weights: bool) -> Self {
        Optimizer { has_master_weights, ..self }
    }

    /// Adds a group. A parameter belongs to the first group that matches it.
    pub fn group(mut self, group: Group) -> Self {
        self.groups.push(group);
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
        self.steps
    }

    /// Updates each parameter of `model` that has a gradient. State goes by name, so give each model an
    /// optimizer of its own, or step several as one tuple.
    ///
    /// # Panics
    /// If a gradient names no tensor of this model, or a gradient or state has another shape than its tensor.
    /// Nothing has changed then.
    #[track_caller]
    pub fn step(&mut self, model: &mut (impl Module + ?Sized), gradients: Gradients) {
        self.check(model, &gradients);
        let _site = crate::trace::attribute_to_caller();
        let rate = self.learning_rate();
        // Parameters with the same settings share their coefficients.
        let mut shared: FxHashMap<_, Tensor> = FxHashMap::default();
        model.visit_mut(&mut Path::default(), &mut |path, parameter| {
            let Some(gradient) = gradients.get(path.name()) else { return };
            let (mut wide, gradient) = (parameter.widened(), gradient.widened());
            let position = self
                .state
                .get_index_of(path.name())
                .unwrap_or_else(|| self.state.insert_full(path.name().into(), ParameterState::default()).0);
            let state = &mut self.state[position];
            let parts = self.rule.state_names().len();
            state.tensors.truncate(parts);
            for part in state.tensors.len()..parts {
                let shape = self.rule.shape_of_part(path.name(), part, wide.shape());
                state.tensors.push(wide.new_zeros(shape.as_deref().unwrap_or(wide.shape())));
            }
            let sharding = parameter.sharding();
            // State is made, and resumed, on the host.
            state.follow(sharding.as_ref(), parameter.shape());
            // The model may have been cast, or resumed in another dtype.
            for tensor in state.tensors.iter_mut().filter(|tensor| tensor.dtype() != wide.dtype()) {
                *tensor = tensor.cast(wide.dtype());
            }
            state.steps += 1;
            let has_master = self.has_master_weights && parameter.dtype().is_half();
            if let Some(remainder) = state.remainder.take().or_else(|| has_master.then(|| wide.zeros_like()))
            {
                wide += sharding.as_ref().map(|it| remainder.sharded(it)).unwrap_or(remainder);
            }
            let group = self.groups.iter().take_while(|group| !(group.matches)(path.name())).count();
            let (dtype, steps) = (wide.dtype(), state.steps);
            let coefficients = shared
                .entry((group, dtype, steps))
                .or_insert_with(|| self.coefficients(rate, group, dtype, steps));
            let decays = self.weight_decay_of(group) != 0.0;
            let updated = self.rule.update(
                path.name(),
                [&wide, &gradient, coefficients],
                &mut self.state[position].tensors,
                decays,
            );
            *parameter = updated.cast(parameter.dtype());
            self.state[position].remainder = has_master.then(|| {
                composite!("remainder", (), [updated, parameter], {
                    parameter.isfinite().if_else(updated - parameter.widened(), lit(0))
                })
            });
            if let Some(sharding) = &sharding {
                *parameter = parameter.sharded(sharding);
                self.state[position].follow(Some(sharding), parameter.shape());
            }
        });
        self.steps += 1;
    }

    fn weight_decay_of(&self, group: usize) -> f64 {
        self.groups.get(group).and_then(|group| group.weight_decay).unwrap_or(self.weight_decay)
    }

    /// The parameter's count of steps includes this one.
    fn coefficients(&self, rate: f64, group: usize, dtype: DType, steps: u64) -> Tensor {
        let numbers = self.rule.coefficients(Settings {
            learning_rate: rate * self.groups.get(group).map_or(1.0, |group| group.rate_scale),
            weight_decay: self.weight_decay_of(group),
            step: steps,
        });
        match dtype {
            DType::F64 => Tensor::new(numbers),
            _ => Tensor::new(numbers.into_iter().map(|number| number as f32).collect::<Vec<_>>()),
        }
    }

    #[track_caller]
    fn check(&self, model: &(impl Module + ?Sized), gradients: &Gradients) {
        let (mut matched, mut mismatch) = (0, None);
        model.visit(&mut Path::default(), &mut |path, parameter| {
            let Some(gradient) = gradients.get(path.name()) else { return };
            matched += 1;
            let state = self.state.get(path.name());
            let parts =
                state.into_iter().flat_map(|state| &state.tensors).take(self.rule.state_names().len());
            let misfit_part = parts.enumerate().find_map(|(part, tensor)| {
                let shape = self.rule.shape_of_part(path.name(), part, parameter.shape());
                (tensor.shape() != shape.as_deref().unwrap_or(parameter.shape())).then_some(tensor)
            });
            let mut others = state.into_iter().flat_map(|state| &state.remainder).chain([gradient]);
            let misfit = misfit_part.or_else(|| others.find(|other| other.shape() != parameter.shape()));
            if let Some((own, other)) = misfit.map(|other| (parameter.ty(), other.ty())) {
                mismatch = Some(format!("{:?} is {own}, but its gradient or state is {other}", path.name()));
            }
        });
        assert!(mismatch.is_none(), "step: {}", mismatch.unwrap_or_default());
        let count = gradients.iter().len();
        assert!(
            matched == count,
            "step: only {matched} of the {count} gradients name a tensor of this model"
        );
    }
}
