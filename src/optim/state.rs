//! What an optimizer keeps for one parameter, and one update of it.

use std::sync::Arc;

use smallvec::SmallVec;

use super::rule::{Layout, Rule, Step};
use crate::tensor::{Tensor, composite, lit, require};
use crate::types::{DType, Sharding, Type};

pub(crate) const REMAINDER: &str = "remainder";

#[derive(Clone, Debug, Default)]
pub(crate) struct ParameterState {
    pub steps: u64,
    pub tensors: Vec<Tensor>,
    /// The master weight less the parameter. Unlike the master weight, it is still of use if the parameter is clamped.
    pub remainder: Option<Tensor>,
}

impl ParameterState {
    /// The next of `tensors`, as [`into_tensors`](ParameterState::into_tensors) gives them.
    pub(super) fn take_from(
        tensors: &mut impl Iterator<Item = Tensor>,
        parts: usize,
        has_remainder: bool,
    ) -> Self {
        let own = tensors.take(parts).collect();
        ParameterState {
            steps: 0,
            tensors: own,
            remainder: if has_remainder { tensors.next() } else { None },
        }
    }

    pub(super) fn into_tensors(self) -> impl Iterator<Item = Tensor> {
        self.tensors.into_iter().chain(self.remainder)
    }

    /// Whether this could be the state of `parameter`.
    pub(super) fn suits(&self, rule: &impl Rule, parameter: &Tensor) -> bool {
        let shape = parameter.shape();
        self.tensors.first().is_none_or(|first| first.shape() == rule.state_shape(0, shape))
            && self.remainder.as_ref().is_none_or(|remainder| remainder.shape() == shape)
    }

    /// Gives the state the parts that the rule needs, in this dtype. If it is of another kind, as when Muon has handed
    /// a matrix to AdamW, it starts again.
    #[track_caller]
    pub(super) fn prepare(&mut self, rule: &impl Rule, layout: Layout, dtype: DType) {
        let parts = rule.__state_names().len();
        self.tensors.truncate(parts);
        let fits = |(part, tensor): (usize, &Tensor)| tensor.shape() == &*rule.__state_shape(part, layout);
        if !self.tensors.iter().enumerate().all(fits) {
            self.steps = 0;
            self.tensors.clear();
        }
        for part in self.tensors.len()..parts {
            self.tensors.push(Tensor::repeating(0, Type::new(dtype, &rule.__state_shape(part, layout))));
        }
        // The model may have been cast, or resumed in another dtype.
        for tensor in self.tensors.iter_mut().filter(|tensor| tensor.dtype() != dtype) {
            *tensor = tensor.cast(dtype);
        }
    }

    /// Shards each tensor like a parameter of this shape. One of another shape goes to all of the same devices.
    #[track_caller]
    pub(super) fn shard_like(&mut self, sharding: Option<&Arc<Sharding>>, shape: &[usize]) {
        let Some(sharding) = sharding else { return };
        for tensor in self.tensors.iter_mut().chain(&mut self.remainder) {
            *tensor = match tensor.shape() == shape {
                true => tensor.sharded(sharding),
                false => tensor.sharded(&Sharding::replicated(tensor.rank(), sharding.devices())),
            };
        }
    }

    /// The parameter after `step`, in the dtype that the rule works in.
    #[track_caller]
    pub(super) fn apply(&mut self, rule: &impl Rule, step: &Step) -> Tensor {
        let type_key = |tensor: &Tensor| tensor.kind().type_key;
        let before: SmallVec<[_; 4]> = self.tensors.iter().chain([step.parameter]).map(type_key).collect();
        let updated = rule.update(step, &mut self.tensors);
        for (new, old) in self.tensors.iter().chain([&updated]).zip(before) {
            require!(
                type_key(new) == old,
                [new],
                "step: the rule must keep the types of {:?}, which is {}, and of its state",
                step.name,
                step.parameter.ty()
            );
        }
        updated
    }
}

/// The parameter and its remainder together. An element that they no longer round to was changed since the last update, and its
/// remainder belongs to the old value.
#[track_caller]
pub(super) fn master_weight(parameter: &Tensor, remainder: &Tensor) -> Tensor {
    composite!("master_weight", (), [parameter, remainder], {
        // A model that has just left half precision takes its remainders along.
        let half = if parameter.dtype().is_half() { parameter.dtype() } else { DType::BF16 };
        let sum = parameter.widened() + remainder;
        sum.cast(half).eq(parameter.cast(half)).if_else(&sum, parameter.widened())
    })
}

#[track_caller]
pub(super) fn remainder(master: &Tensor, parameter: &Tensor) -> Tensor {
    composite!("remainder", (), [master, parameter], {
        parameter.isfinite().if_else(master - parameter.widened(), lit(0))
    })
}
