//! The update of every parameter of a model, as tensor code.

use std::sync::Arc;

use compact_str::CompactString;

use super::rule::{Layout, Rule, Settings, Step};
use super::state::{ParameterState, master_weight, remainder};
use crate::tensor::Tensor;
use crate::types::{DType, Sharding};

/// All that an update needs to know of one parameter, but for its tensors.
#[derive(Debug, Hash)]
pub struct Task {
    pub name: CompactString,
    /// Among the gradients.
    pub gradient: usize,
    /// Whose hyperparameters it shares.
    pub class: usize,
    /// How many tensors of state the rule keeps for it.
    pub parts: usize,
    /// Whether a remainder follows those before the update, and after it.
    pub reads_remainder: bool,
    pub writes_remainder: bool,
    pub stacked_axes: usize,
    pub is_kernel: bool,
    pub is_selected: bool,
    pub sharding: Option<Arc<Sharding>>,
}

/// Parameters of one group, dtype and count of steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Class {
    pub group: usize,
    pub dtype: DType,
    pub steps: u64,
}

/// Each class has a learning rate, a weight decay, a count and the rule's coefficients.
pub const HYPERPARAMETERS: usize = 4;

/// The one with this index.
pub fn hyperparameter(rule: &impl Rule, settings: Settings, dtype: DType, index: usize) -> Tensor {
    let scalars = [settings.learning_rate, settings.weight_decay, settings.step as f64];
    if let Some(&scalar) = scalars.get(index) {
        return Tensor::run_time_scalar(scalar, dtype);
    }
    let coefficients = rule.__coefficients(settings);
    match dtype {
        DType::F64 => Tensor::new(coefficients),
        _ => Tensor::new(Vec::from_iter(coefficients.into_iter().map(|number| number as f32))),
    }
}

/// The new parameters, and then the new state. `tensors` are the parameters, the gradients, the state and the hyperparameters.
pub fn update_all(
    rule: &impl Rule,
    tasks: &[Task],
    settings: &[Settings],
    tensors: &[Tensor],
) -> Vec<Tensor> {
    let (parameters, rest) = tensors.split_at(tasks.len());
    let (gradients, rest) = rest.split_at(tasks.len());
    let (state, hyperparameters) = rest.split_at(rest.len() - HYPERPARAMETERS * settings.len());
    let mut state = state.iter().cloned();
    let mut new_parameters = Vec::with_capacity(tensors.len());
    let mut new_state = Vec::new();
    for (task, parameter) in tasks.iter().zip(parameters) {
        let mut own = ParameterState::take_from(&mut state, task.parts, task.reads_remainder);
        let hyperparameters = &hyperparameters.as_chunks().0[task.class];
        let decays = settings[task.class].weight_decay != 0.0;
        new_parameters.push(task.update(
            rule,
            parameter,
            &gradients[task.gradient],
            &mut own,
            hyperparameters,
            decays,
        ));
        new_state.extend(own.into_tensors());
    }
    new_parameters.extend(new_state);
    new_parameters
}

impl Task {
    fn update(
        &self,
        rule: &impl Rule,
        parameter: &Tensor,
        gradient: &Tensor,
        state: &mut ParameterState,
        [learning_rate, weight_decay, count, coefficients]: &[Tensor; HYPERPARAMETERS],
        decays: bool,
    ) -> Tensor {
        let wide = match state.remainder.take() {
            Some(remainder) => master_weight(parameter, &remainder),
            None => parameter.widened(),
        };
        let step = Step {
            name: &self.name,
            parameter: &wide,
            gradient: &gradient.widened(),
            learning_rate,
            weight_decay,
            count,
            layout: self.layout(parameter),
            coefficients,
            decays,
        };
        let master = state.apply(rule, &step);
        let updated = master.cast(parameter.dtype());
        state.remainder = self.writes_remainder.then(|| remainder(&master, &updated));
        state.shard_like(self.sharding.as_ref(), parameter.shape());
        self.sharding.as_ref().map_or(updated.clone(), |sharding| updated.sharded(sharding))
    }

    pub fn layout<'a>(&self, parameter: &'a Tensor) -> Layout<'a> {
        let &Task { stacked_axes, is_kernel, is_selected, .. } = self;
        Layout { shape: parameter.shape(), stacked_axes, is_kernel, is_selected }
    }
}
