//! An optimizer as a module of its state tensors.

use super::ledger::Entry;
use super::schedule::SameRates;
use super::{Optimizer, REMAINDER, Rule};
use crate::module::{Module, Path, Structure};
use crate::tensor::Tensor;

/// The names are those of the parameters, and then of the parts, such as `head.weight.exp_avg`. All are frozen.
impl<R: Rule> Module for Optimizer<R> {
    fn visit(&self, path: &mut Path, visitor: &mut dyn FnMut(&Path, &Tensor)) {
        for Entry { name, value: state, .. } in self.ledger().entries() {
            for (index, tensor) in state.tensors.iter().enumerate() {
                enter(path, name, self.rule().__state_names().get(index), |path| visitor(path, tensor));
            }
            state
                .remainder
                .iter()
                .for_each(|it| enter(path, name, Some(&REMAINDER), |path| visitor(path, it)));
        }
    }

    fn visit_mut(&mut self, path: &mut Path, visitor: &mut dyn FnMut(&Path, &mut Tensor)) {
        let names = self.rule().__state_names();
        for Entry { name, value: state, .. } in self.ledger_mut().entries_mut() {
            for (index, tensor) in state.tensors.iter_mut().enumerate() {
                enter(path, name, names.get(index), |path| visitor(path, tensor));
            }
            state
                .remainder
                .iter_mut()
                .for_each(|it| enter(path, name, Some(&REMAINDER), |path| visitor(path, it)));
        }
    }

    fn set_training(&mut self, _: bool) {}

    fn describe(&self, structure: &mut Structure) {
        structure.setting(SameRates(self.schedule.clone()));
        structure.note(self.steps());
        structure.setting((self.policy.clone(), self.weight_decay));
        let ledger = self.ledger();
        structure.note(ledger.entries().len());
        for Entry { name, value: state, .. } in ledger.entries() {
            structure.note((name, state.steps, state.tensors.len()));
            state.tensors.iter().for_each(|tensor| tensor.describe(structure));
            state.remainder.describe(structure);
        }
    }
}

/// A part has no name if the rule has since stopped using it.
fn enter(path: &mut Path, parameter: &str, part: Option<&&str>, visit: impl FnOnce(&mut Path)) {
    path.is_optimizer_state = true;
    path.frozen(|path| {
        path.enter_field(parameter, |path| path.enter_field(part.unwrap_or(&"unused"), visit))
    });
    path.is_optimizer_state = false;
}
