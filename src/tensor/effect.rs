//! What tensor code does beside computing: printing, asserting, and handing over activations.
//!
//! An effect is only some tensors and what to do with them. Each transform makes those further results of its body, so a scan stacks
//! them and `vmap` batches them. Outside all bodies they are outputs of the step. So no device calls the host, and no pass knows of effects.

use std::rc::Rc;

use super::Tensor;
use crate::trace::context;
use crate::types::{DType, Shape, Site, Type};

#[derive(Clone)]
pub(crate) enum Effect {
    /// It is printed, or raised as an error.
    Message { message: Rc<Message>, shown: Tensor },
    /// Those that happen only if a `bool` is true. If a branch was not taken, their tensors are zeros.
    Conditional { is_on: Tensor, effects: Effects },
    /// The function is given the tensor as soon as that is outside all bodies.
    Handover(Receiver, Tensor),
    /// Those of the iterations of a scan, or of the rows of a batch. Their tensors have one more first axis.
    Repeated { repetition: Repetition, length: usize, effects: Effects },
    /// Those of some iterations of a `while_loop`, likewise. The first `count` rows are in use, and `iterations` says which each is.
    Logged { count: Tensor, iterations: Tensor, effects: Effects },
}

pub(crate) type Receiver = Rc<dyn Fn(Tensor)>;

pub(crate) struct Message {
    pub site: Site,
    pub text: String,
    /// It then shows the position of the first element that is false. Any other shows the elements that printing would.
    pub is_assertion: bool,
    /// That of the user's tensor.
    pub shape: Shape,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Repetition {
    Scan,
    ReverseScan,
    Batch,
}

/// In recorded order.
#[derive(Clone, Default)]
pub(crate) struct Effects(pub Vec<Effect>);

impl Effect {
    pub fn tensor_count(&self) -> usize {
        match self {
            Effect::Message { .. } | Effect::Handover(..) => 1,
            Effect::Conditional { effects, .. } => 1 + effects.tensor_count(),
            Effect::Repeated { effects, .. } => effects.tensor_count(),
            Effect::Logged { effects, .. } => 2 + effects.tensor_count(),
        }
    }
}

impl Effects {
    fn tensor_count(&self) -> usize {
        self.0.iter().map(Effect::tensor_count).sum()
    }

    /// Those of the body that is being recorded. A transform that does not take them drops them.
    pub fn take() -> Effects {
        let taken = context::with(|context| context.recorder.frame.as_mut()?.effects.take());
        taken.and_then(|effects| effects.downcast().ok()).map_or_else(Effects::default, |effects| *effects)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn tensors(&self) -> Vec<Tensor> {
        let mut tensors = Vec::new();
        self.clone().visit(&mut |tensor| tensors.push(tensor.clone()));
        tensors
    }

    /// With the last of `results` in place of their tensors. It removes those.
    pub fn with_last_of(mut self, results: &mut Vec<Tensor>) -> Effects {
        let mut new = results.drain(results.len() - self.tensor_count()..);
        self.visit(&mut |tensor| *tensor = new.next().expect("there are as many"));
        self
    }

    /// Its depth is that of the transforms, which is bounded.
    fn visit(&mut self, visitor: &mut dyn FnMut(&mut Tensor)) {
        for effect in &mut self.0 {
            match effect {
                Effect::Message { shown: tensor, .. } | Effect::Handover(_, tensor) => visitor(tensor),
                Effect::Conditional { is_on, effects } => {
                    visitor(is_on);
                    effects.visit(visitor);
                }
                Effect::Repeated { effects, .. } => effects.visit(visitor),
                Effect::Logged { count, iterations, effects } => {
                    [count, iterations].into_iter().for_each(&mut *visitor);
                    effects.visit(visitor);
                }
            }
        }
    }

    /// As those of a branch. It has none if this has none.
    pub fn only_if(self, is_on: impl FnOnce() -> Tensor) -> Effects {
        if self.is_empty() {
            self
        } else {
            Effects(vec![Effect::Conditional { is_on: is_on(), effects: self }])
        }
    }

    /// Leaves only messages.
    pub fn take_handovers(&mut self) -> Vec<(Receiver, Tensor)> {
        let mut handovers = Vec::new();
        for mut effect in std::mem::take(&mut self.0) {
            match &mut effect {
                Effect::Handover(receiver, tensor) => handovers.push((receiver.clone(), tensor.clone())),
                Effect::Conditional { effects, .. } | Effect::Repeated { effects, .. } => {
                    handovers.extend(effects.take_handovers());
                    if !effects.is_empty() {
                        self.0.push(effect);
                    }
                }
                Effect::Message { .. } | Effect::Logged { .. } => self.0.push(effect),
            }
        }
        handovers
    }

    /// One `bool`: whether any of the messages that `counts` is on.
    pub fn any_message(&self, counts: &dyn Fn(&Message) -> bool) -> Tensor {
        let mut any = Tensor::constant(0.0, Type::scalar(DType::Bool));
        for effect in &self.0 {
            match effect {
                Effect::Message { message, .. } if counts(message) => return any.filled(1.0),
                Effect::Conditional { is_on, effects } => {
                    any |= is_on.any(..) & effects.any_message(counts);
                }
                Effect::Repeated { effects, .. } | Effect::Logged { effects, .. } => {
                    any |= effects.any_message(counts);
                }
                Effect::Message { .. } | Effect::Handover(..) => {}
            }
        }
        any
    }
}
