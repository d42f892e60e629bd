//! A model's gradients, by parameter name.

use std::ops::{AddAssign, Index};
use std::sync::Weak;

use compact_str::CompactString;
use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use crate::module::{Module, Path, Structure};
use crate::tensor::lineage::Identity;
use crate::tensor::{Tensor, lit};

/// What [`value_and_grad`](crate::value_and_grad) returns and an optimizer consumes. A parameter that the loss
/// does not reach has no entry. Accumulate over batches with `+=`, starting from `Gradients::default()`. A sum of
/// half-precision gradients is `f32`, so that it does not stall. If members move meanwhile, each gradient still reaches its
/// own parameter. Those of a copy of the model, perturbed or not, go by name.
#[derive(Clone, Debug, Default)]
pub struct Gradients {
    pub(super) by_name: IndexMap<CompactString, Gradient, FxBuildHasher>,
    /// The model's other parameters, which tell a member that has moved from one that belongs to a copy.
    pub(super) unreached: Vec<(CompactString, Weak<Identity>)>,
}

#[derive(Clone, Debug)]
pub(super) struct Gradient {
    pub tensor: Tensor,
    /// The parameter that it was taken by, unless the user made it.
    pub owner: Option<Weak<Identity>>,
}

impl Gradient {
    fn owner(&self) -> Option<*const Identity> {
        self.owner.as_ref().map(Weak::as_ptr)
    }

    fn has_living_owner(&self) -> bool {
        self.owner.as_ref().is_some_and(|owner| owner.strong_count() > 0)
    }
}

/// The name that each of some parameters has now, with its identity.
type Places<'a> = [(&'a str, Option<*const Identity>)];

impl Gradients {
    /// The gradient of the parameter with this name.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.by_name.get(name).map(|gradient| &gradient.tensor)
    }

    /// Names and gradients, in the model's order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.by_name.iter().map(|(name, gradient)| (name.as_str(), &gradient.tensor))
    }

    /// As [`iter`](Gradients::iter), to change them.
    pub fn iter_mut(&mut self) -> impl ExactSizeIterator<Item = (&str, &mut Tensor)> {
        self.by_name.iter_mut().map(|(name, gradient)| (name.as_str(), &mut gradient.tensor))
    }

    /// Drops the gradients whose names fail `keep`, which freezes those parameters for this step. A dropped
    /// gradient is never computed.
    pub fn retain(&mut self, mut keep: impl FnMut(&str) -> bool) {
        for (name, gradient) in self.by_name.extract_if(.., |name, _| !keep(name)) {
            self.unreached.extend(gradient.owner.map(|owner| (name, owner)));
        }
    }

    /// Multiplies every gradient by `factor`.
    #[track_caller]
    pub fn scale(&mut self, factor: f64) {
        for (_, gradient) in self.iter_mut() {
            *gradient *= factor;
        }
    }

    /// Scales the gradients down, if need be, so that their joint Euclidean norm is at most `max_norm`. Returns
    /// the norm that they had. If the sum of their squares overflows, that is infinite and they become NaN.
    #[track_caller]
    pub fn clip_norm(&mut self, max_norm: f64) -> Tensor {
        let _site = crate::trace::attribute_to_caller();
        let norm =
            self.iter().map(|(_, gradient)| gradient.widened().square().sum(..)).sum::<Tensor>().sqrt();
        // A factor of 0 would pass for a result, and scaling the elements first would take another pass over them.
        let factor = (max_norm / (&norm + lit(1e-6))).minimum(lit(1)).nan_unless(&norm.isfinite());
        for (_, gradient) in self.iter_mut() {
            *gradient = gradient.rounded_once(|gradient| gradient * factor.cast(gradient.dtype()));
        }
        norm
    }

    /// The gradient with this name, and whether nothing says that it is another parameter's than this one's.
    pub(crate) fn get_for(&self, name: &str, parameter: &Tensor) -> Option<(&Tensor, bool)> {
        let gradient = self.by_name.get(name)?;
        Some((&gradient.tensor, gradient.owner().is_none_or(|it| Some(it) == parameter.lineage.identity())))
    }

    /// Renames the gradients of parameters that have moved within `model`, and leaves out those of dropped ones.
    pub(crate) fn follow(&mut self, model: &(impl Module + ?Sized)) {
        let mut names = Vec::new();
        model.visit(&mut Path::default(), &mut |path, tensor| {
            let identity = tensor.lineage.identity().or(tensor.lineage.only_source());
            names.push((CompactString::new(path.name()), identity.filter(|_| path.trains(tensor))));
        });
        let places = Vec::from_iter(names.iter().map(|(name, identity)| (name.as_str(), *identity)));
        if self.rename(&places) {
            let places = FxHashMap::from_iter(places);
            let is_dropped = |it: &Gradient| it.owner.is_some() && !it.has_living_owner();
            self.by_name.retain(|name, gradient| places.contains_key(name.as_str()) || !is_dropped(gradient));
        }
    }

    /// Gives each gradient its parameter's name among `places`, and returns whether any was found. A gradient whose
    /// parameter is not there may be of a copy of the model, so it keeps its name unless another parameter has moved to that.
    fn rename(&mut self, places: &Places) -> bool {
        let owner_at = FxHashMap::from_iter(places.iter().copied());
        let name_of = FxHashMap::from_iter(places.iter().filter_map(|&(name, owner)| Some((owner?, name))));
        let is_unmoved = |name: &str, owner: Option<_>| owner.is_some() && owner_at.get(name) == Some(&owner);
        let is_settled = |name: &str| self.by_name.get(name).is_some_and(|it| is_unmoved(name, it.owner()));
        let new_name = |name: &CompactString, owner: Option<_>| match is_unmoved(name, owner) {
            true => Some(name.clone()),
            false => name_of.get(&owner?).filter(|name| !is_settled(name)).map(CompactString::new),
        };
        let new_names = Vec::from_iter(self.by_name.iter().map(|(name, it)| new_name(name, it.owner())));
        let moved = self
            .unreached
            .iter()
            .filter_map(|(name, it)| new_name(name, Some(it.as_ptr())).filter(|new| new != name));
        let claimed = FxHashSet::from_iter(new_names.iter().flatten().cloned().chain(moved));
        for ((old, gradient), new) in std::mem::take(&mut self.by_name).into_iter().zip(&new_names) {
            let is_displaced = new.is_none() && claimed.contains(&old);
            let mut name = new.clone().unwrap_or(old);
            // It waits for its parameter under a name that no tensor has.
            if is_displaced {
                name.push('\'');
            }
            while self.by_name.contains_key(&name) {
                name.push('\'');
            }
            self.by_name.insert(name, gradient);
        }
        !claimed.is_empty()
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
        structure.note(self.by_name.len());
        for (name, gradient) in self.iter() {
            structure.note(name);
            gradient.describe(structure);
        }
    }
}

impl FromIterator<(String, Tensor)> for Gradients {
    fn from_iter<I: IntoIterator<Item = (String, Tensor)>>(named: I) -> Gradients {
        let by_name = named.into_iter().map(|(name, tensor)| (name.into(), Gradient { tensor, owner: None }));
        Gradients { by_name: by_name.collect(), unreached: Vec::new() }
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
        let stays = |(name, it): (&CompactString, &Gradient)| {
            self.by_name.get(name).is_some_and(|sum| sum.owner() == it.owner())
        };
        if !self.by_name.is_empty() && !other.by_name.iter().all(stays) {
            let reached = other.by_name.iter().map(|(name, it)| (name.as_str(), it.owner()));
            let unreached = other.unreached.iter().map(|(name, it)| (name.as_str(), Some(it.as_ptr())));
            self.rename(&Vec::from_iter(unreached.chain(reached)));
        }
        self.unreached = other.unreached;
        for (name, gradient) in other.by_name {
            match self.by_name.get_mut(&name) {
                Some(sum) => {
                    sum.tensor = sum.tensor.widened() + gradient.tensor.widened();
                    sum.owner = gradient.owner.or(sum.owner.take());
                }
                None => drop(self.by_name.insert(name, gradient)),
            }
        }
    }
}
