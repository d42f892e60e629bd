//! A model's gradients, by parameter name.

use std::ops::{AddAssign, Index};

use compact_str::CompactString;
use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use crate::module::{Module, Path, Structure};
use crate::tensor::{Tensor, lit};

/// What [`value_and_grad`](crate::value_and_grad) returns and an optimizer consumes. A parameter that the loss
/// does not reach has no entry. Accumulate over batches with `+=`, starting from `Gradients::default()`. A sum of
/// half-precision gradients is `f32`, so that it does not stall.
#[derive(Clone, Debug, Default)]
pub struct Gradients(pub(super) IndexMap<CompactString, Tensor, FxBuildHasher>);

impl Gradients {
    /// The gradient of the parameter with this name.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.0.get(name)
    }

    /// Names and gradients, in the model's order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.0.iter().map(|(name, gradient)| (name.as_str(), gradient))
    }

    /// As [`iter`](Gradients::iter), to change them.
    pub fn iter_mut(&mut self) -> impl ExactSizeIterator<Item = (&str, &mut Tensor)> {
        self.0.iter_mut().map(|(name, gradient)| (name.as_str(), gradient))
    }

    /// Drops the gradients whose names fail `keep`, which freezes those parameters for this step. A dropped
    /// gradient is never computed.
    pub fn retain(&mut self, mut keep: impl FnMut(&str) -> bool) {
        self.0.retain(|name, _| keep(name));
    }

    /// Multiplies every gradient by `factor`.
    #[track_caller]
    pub fn scale(&mut self, factor: f64) {
        for gradient in self.0.values_mut() {
            *gradient *= factor;
        }
    }

    /// Scales the gradients down, if need be, so that their joint Euclidean norm is at most `max_norm`. Returns
    /// the norm that they had.
    #[track_caller]
    pub fn clip_norm(&mut self, max_norm: f64) -> Tensor {
        let _site = crate::trace::attribute_to_caller();
        let norm = self.0.values().map(|gradient| gradient.widened().square().sum(..)).sum::<Tensor>().sqrt();
        let factor = (max_norm / (&norm + lit(1e-6))).minimum(lit(1));
        for gradient in self.0.values_mut() {
            *gradient = gradient.rounded_once(|gradient| gradient * factor.cast(gradient.dtype()));
        }
        norm
    }
}

/// So that gradients can go wherever a model's tensors can: into a collective, or a file.
impl Module for Gradients {
    fn visit(&self, path: &mut Path, visitor: &mut dyn FnMut(&Path, &Tensor)) {
        self.iter().for_each(|(name, gradient)| path.enter(name, |path| visitor(path, gradient)));
    }

    fn visit_mut(&mut self, path: &mut Path, visitor: &mut dyn FnMut(&Path, &mut Tensor)) {
        self.iter_mut().for_each(|(name, gradient)| path.enter(name, |path| visitor(path, gradient)));
    }

    fn set_training(&mut self, _: bool) {}

    fn describe(&self, structure: &mut Structure) {
        structure.note(self.0.len());
        for (name, gradient) in self.iter() {
            structure.note(name);
            gradient.describe(structure);
        }
    }
}

impl FromIterator<(String, Tensor)> for Gradients {
    fn from_iter<I: IntoIterator<Item = (String, Tensor)>>(named: I) -> Gradients {
        Gradients(named.into_iter().map(|(name, gradient)| (name.into(), gradient)).collect())
    }
}

impl Index<&str> for Gradients {
    type Output = Tensor;

    #[track_caller]
    fn index(&self, name: &str) -> &Tensor {
        match self.get(name) {
            Some(gradient) => gradient,
            None => panic!("there is no gradient for {name:?}"),
        }
    }
}

impl AddAssign for Gradients {
    #[track_caller]
    fn add_assign(&mut self, other: Gradients) {
        for (name, gradient) in other.0 {
            match self.0.get_mut(&name) {
                Some(sum) => *sum = sum.widened() + gradient.widened(),
                None => drop(self.0.insert(name, gradient)),
            }
        }
    }
}
